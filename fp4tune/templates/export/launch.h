inline bool usable(const void* pointer, uintptr_t alignment) { return pointer && uintptr_t(pointer) % alignment == 0; }

// With `pdl` (programmatic dependent launch), a kernel may start before the one ahead of it ends. It then waits for
// that one's results itself.
template <class Kernel, class... Arguments>
cudaError_t launch(Kernel kernel, dim3 grid, dim3 block, int shared_bytes, bool pdl, cudaStream_t stream,
                   Arguments&&... arguments) {
  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {grid, block, size_t(shared_bytes), stream, &attribute, pdl ? 1u : 0u};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}


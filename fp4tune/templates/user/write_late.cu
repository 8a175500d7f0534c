// Stands for the kernel ahead of one that is launched with PDL. It lets that one start at once, and only long after
// does it write the inputs and spoil the output and the workspace. So whatever precedes the wait goes wrong.
struct Operands {
  const unsigned* source;
  unsigned *inputs, *scratch, *out, *unused;
  long long input_words, scratch_words, out_words;
};

extern "C" __global__ void write_late(Operands op) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long start = clock64(); clock64() - start < 1000000;) __nanosleep(1000);  // half a millisecond
  const long long first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  for (long long i = first; i < op.input_words; i += step) op.inputs[i] = op.source[i];
  for (long long i = first; i < op.scratch_words; i += step) op.scratch[i] = ~0u;
  for (long long i = first; i < op.out_words; i += step) op.out[i] = ~0u;
}

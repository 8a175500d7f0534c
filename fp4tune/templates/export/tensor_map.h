// Asking the runtime for a driver function saves linking with -lcuda.
inline void* driver_function(const char* name) {
  void* function = nullptr;
  return cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault) ? nullptr : function;
}

// Makes the TMA descriptor of a dense matrix of 16-bit elements, for boxes of 64 columns with the 128-byte swizzle.
inline cudaError_t encode_boxes(TensorMap& boxes, const void* matrix, uint64_t rows, uint64_t columns,
                                uint32_t box_rows) {
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function("cuTensorMapEncodeTiled"));
  if (!encode) return cudaErrorSymbolNotFound;
  const cuuint64_t sizes[] = {columns, rows};
  const cuuint64_t row_bytes[] = {2 * columns};
  const cuuint32_t box[] = {64, box_rows};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(matrix), sizes, row_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
    return cudaErrorInvalidValue;
  memcpy(&boxes, &map, sizeof boxes);
  return cudaSuccess;
}


// What device code takes from <cuda.h>, for NVRTC.
#ifndef FP4TUNE_TENSOR_MAP
#define FP4TUNE_TENSOR_MAP
typedef struct alignas(64) CUtensorMap_st { unsigned long long opaque[16]; } CUtensorMap;
#endif

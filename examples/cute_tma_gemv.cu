// An NVFP4 GEMV on CuTe, whose codes reach shared memory by TMA. It needs sm_90 or later, and CuTe's headers.
//
//   pip install --no-deps nvidia-cutlass
//   fp4tune search --family nvfp4-gemv --shape 7168x16384x1 --kernel examples/cute_tma_gemv.cu
//
// A thread block takes ROWS rows, with a warp for each, and keeps STAGES tiles of 512 columns in flight.
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cute/tensor.hpp>

using namespace cute;

constexpr int ROWS = 8;    // fp4tune values: 8, 16
constexpr int STAGES = 4;  // fp4tune values: 2, 4, 8
constexpr int K = 16384;   // fp4tune set: k
constexpr int ALL = 7168;  // fp4tune set: m * l
constexpr int TILE_BYTES = 256;
constexpr int TILES = K / 2 / TILE_BYTES;
constexpr int BLOCKS = K / 16;  // of 16 codes, in a row

// fp4tune require: m % ROWS == 0 && K % (2 * TILE_BYTES) == 0

using Matrix = Layout<Shape<Int<ALL>, Int<K / 2>>, Stride<Int<K / 2>, _1>>;
using Stage = Layout<Shape<Int<ROWS>, Int<TILE_BYTES>>, Stride<Int<TILE_BYTES>, _1>>;

// A host program would pass what this function returns. The declaration describes the descriptor inside it.
// fp4tune tma: a_map = uint8_t a[m * l][k / 2], box [ROWS][TILE_BYTES]
auto make_a_map(const uint8_t* a) {
  return make_tma_copy(SM90_TMA_LOAD{}, make_tensor(make_gmem_ptr(a), Matrix{}), Stage{});
}
using TmaA = decltype(make_a_map(nullptr));

// Codes i and i + 4 of a word, times 2^-14. The bits of an E2M1 code only have to move to their places in a half.
__device__ __half2 decode(uint32_t word, int i) {
  const uint32_t pair = word >> (4 * i);
  const uint32_t bits = ((pair & 0x00070007) << 9) | ((pair & 0x00080008) << 12);
  return reinterpret_cast<const __half2&>(bits);
}

// The dot product of one block of a with one of b, times 2^-14. Sums of eight such products are exact in a half.
__device__ float block_dot(uint2 a, uint2 b) {
  __half2 sum = __float2half2_rn(0);
  for (int i = 0; i < 8; ++i) {
    const __half2 b_values = __hmul2(decode(i < 4 ? b.x : b.y, i % 4), __float2half2_rn(16384));
    sum = __hfma2(decode(i < 4 ? a.x : a.y, i % 4), b_values, sum);
  }
  return __low2float(sum) + __high2float(sum);
}

// fp4tune launch: gemv<<<dim3(m / ROWS, l), 32 * ROWS, 0, pdl>>>(a_map, b, sfa, sfb, out, alpha, alpha_device)
__global__ void __launch_bounds__(32 * ROWS) gemv(const __grid_constant__ TmaA a_map, const uint2* b,
                                                  const __nv_fp8_e4m3* sfa, const __nv_fp8_e4m3* sfb, __half* out,
                                                  float alpha, const float* alpha_device) {
  __shared__ alignas(128) uint8_t stages[STAGES][ROWS * TILE_BYTES];
  __shared__ uint64_t full[STAGES];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row_tile = blockIdx.y * gridDim.x + blockIdx.x;
  const int64_t row = int64_t(row_tile) * ROWS + warp;

  // The coordinates of this block's tiles: (ROWS, TILE_BYTES, TILES).
  const auto tiles = local_tile(a_map.get_tma_tensor(shape(Matrix{})), shape(Stage{}), make_coord(row_tile, _));
  const auto slice = a_map.get_slice(_0{});
  const auto load = [&](int tile) {
    const int stage = tile % STAGES;
    set_barrier_transaction_bytes(full[stage], ROWS * TILE_BYTES);
    copy(a_map.with(full[stage]), slice.partition_S(tiles(_, _, tile)),
         slice.partition_D(make_tensor(make_smem_ptr(stages[stage]), Stage{})));
  };

  if (threadIdx.x == 0) {
    for (uint64_t& barrier : full) initialize_barrier(barrier, 1);
    tma_store_fence();  // the copies must see the barriers
  }
  __syncthreads();
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");  // any operand may be the result of the kernel ahead
  if (threadIdx.x == 0)
    for (int tile = 0; tile < STAGES && tile < TILES; ++tile) load(tile);

  float sum = 0;
  for (int tile = 0; tile < TILES; ++tile) {
    const int block = 32 * tile + lane;
    const float scale = float(sfa[row * BLOCKS + block]) * float(sfb[blockIdx.y * BLOCKS + block]);
    const uint2 b_codes = b[blockIdx.y * BLOCKS + block];
    wait_barrier(full[tile % STAGES], tile / STAGES % 2);
    const auto staged = recast<uint2>(make_tensor(make_smem_ptr(stages[tile % STAGES]), Stage{}));
    sum += scale * block_dot(staged(warp, lane), b_codes);
    __syncthreads();  // all have read the stage
    if (threadIdx.x == 0 && tile + STAGES < TILES) load(tile + STAGES);
  }

  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (lane == 0) out[row] = __float2half(sum * 16384 * alpha * (alpha_device ? *alpha_device : 1));
}

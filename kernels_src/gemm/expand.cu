// Dequantises MX or NVFP4 tokens to bf16, ahead of a tiled GEMM, which dequantises only its weights.
//
// There, lane t of each four feeds the tensor cores run t of each block of 32 weights, values 8t to 8t + 7, as four
// pairs (gemm/decode.cuh). That permutes K, so this kernel permutes the tokens alike: pair r of run t becomes pair 4r +
// t of the block. A thread writes the 16 bytes of one r.
#include "gemm/decode.cuh"

struct Params {
  Matrix a;
  uint4* out;  // [m, blocks, 4]
  int m, k, blocks;
};

constexpr int THREADS = 256;
constexpr int ROWS = 4;  // that a thread takes, to have more loads in flight

template <class Element, class Scale>
__global__ void __launch_bounds__(THREADS) gemm_expand(const __grid_constant__ Params p) {
  const int chunk = (blockIdx.z * gridDim.y + blockIdx.y) * THREADS + threadIdx.x, block = chunk / 4, r = chunk % 4;
  griddep_wait();
  griddep_launch_dependents();
  if (block >= p.blocks) return;

  constexpr int SCALES = 32 / Scale::BLOCK_K;
  uint4 low[ROWS], high[ROWS] = {};
  u32 codes[ROWS][SCALES];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const int row = min(blockIdx.x * ROWS + i, p.m - 1);
    const uint4* source = reinterpret_cast<const uint4*>(p.a.data + row * p.a.stride) + block * (Element::BITS / 4);
    low[i] = source[0];
    if (Element::BITS == 8 && 32 * block + 16 < p.k) high[i] = source[1];
#pragma unroll
    for (int j = 0; j < SCALES; ++j) {
      const int index = min(SCALES * block + j, p.a.scales.bytes - 1);  // K may end before a block's second scale
      codes[i][j] = scale_row(p.a.scales, row)[scale_byte_offset(p.a.scales, index)];
    }
  }
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const i64 row = blockIdx.x * ROWS + i;
    if (row >= p.m) return;
    // Gathers values r and r + 4 from each of the block's four runs, so that pair t of the result is pair r of run t.
    uint2 gathered;
    if constexpr (Element::BITS == 4) {
      const auto pair = [&](u32 run) { return run >> 4 * r & 0x000F000F; };
      gathered = {pair(low[i].x) | pair(low[i].y) << 4 | pair(low[i].z) << 8 | pair(low[i].w) << 12, 0};
    } else {
      const u32 pick = 0x40 + 0x11 * r;
      gathered = {prmt(prmt(low[i].x, low[i].z, pick), prmt(high[i].x, high[i].z, pick), 0x5410),
                  prmt(prmt(low[i].y, low[i].w, pick), prmt(high[i].y, high[i].w, pick), 0x5410)};
    }
    const Words<4> first = decode_run<Element, Scale>(gathered, codes[i][0]);
    const Words<4> second = decode_run<Element, Scale>(gathered, codes[i][SCALES - 1]);
    p.out[row * p.blocks * 4 + chunk] = {first[0], first[1], second[2], second[3]};
  }
}

// Adds up the planes of partial sums that several clusters have left for a product, and applies its epilogue.
//
// A thread has four adjacent outputs, and every SHARES-th plane of them. The shares are added in a fixed order.
#include "gemm/epilogue.cuh"

struct Params {
  const float4* planes;  // [count, m, n rounded up to 4]
  Epilogue epilogue;
  int count, m, n;
};

constexpr int SHARES = 4;
constexpr int THREADS = 128;

template <bool GATED>
__global__ void __launch_bounds__(THREADS) gemm_sum(const __grid_constant__ Params p) {
  constexpr int QUADS = 32 / SHARES, PARTS = 1 + GATED;  // a warp's quads
  const int lane = threadIdx.x % 32, share = lane / QUADS, n_end = u32(p.n) / PARTS;
  const u32 row_quads = ceil_div(n_end, 4), quads = p.m * row_quads;
  const u32 own = (blockIdx.x * THREADS + threadIdx.x) / 32 * QUADS + lane % QUADS, quad = min(own, quads - 1);
  const int m = quad / row_quads, n = quad % row_quads * 4;
  griddep_wait();
  griddep_launch_dependents();

  const auto columns = load_part_terms<4, PARTS>(p.epilogue, n, n_end);
  Outputs<4> outputs;
  outputs.load(p.epilogue, m, n, n_end);
  Array<Floats<4>, PARTS> totals{};
#pragma unroll(8 / PARTS)
  for (int plane = share; plane < p.count; plane += SHARES) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const Floats<4> sums = to_floats(p.planes[i64(plane) * quads * PARTS + quad + (m * GATED + part) * row_quads]);
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[part][i] += sums[i];
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * PARTS; ++i) {
    float& total = totals[i / 4][i % 4];
#pragma unroll
    for (int distance = QUADS; distance < 32; distance *= 2) total += __shfl_xor_sync(~0u, total, distance);
  }
  if (share == 0 && own < quads) outputs.store(p.epilogue, columns, m, n, n_end, totals);
}

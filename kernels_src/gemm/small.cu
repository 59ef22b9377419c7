// The small-M GEMM: sum[m, n] = a[m, :] . b[n, :], on mma.sync, with both operands loaded straight to registers.
//
// The weights, b, are on the 16-row side of the instruction, and the tokens, a, on its 8-column side. A block's warps
// split K, with no barrier until their sums are added. Where there are too few weight rows to load every SM alike, a
// cluster of two blocks along z shares the rows and splits K further. With a gate, the second half of a block's strips
// are the up rows of the first. K is at least 1.
#include "gemm/small/schedulers.cuh"
#include "gemm/small/strips.cuh"
#include "ptx/cluster.cuh"

// Adds the sums of a cluster's two blocks: the second sends each of its own to the first's shared memory.
template <class T>
struct ClusterReduction {
  u64 barrier;
  float sent[T::M][T::N];

  // Every thread calls this at the start, and cluster_wait before its first `add`.
  DEVICE void prepare(int outputs) {
    if (threadIdx.x == 0) {
      mbarrier_init(shared_address(&barrier), 1);
      mbarrier_arrive_expect_tx(shared_address(&barrier), 4 * outputs);
      fence_mbarrier_init();
    }
    cluster_arrive_relaxed();
  }

  // Returns whether `total` is now the whole sum, which is so in the first block.
  DEVICE bool add(float& total, int token, int column) {
    if (blockIdx.z == 1) {
      st_async(mapa(shared_address(&sent[token][column]), 0), total, mapa(shared_address(&barrier), 0));
      return false;
    }
    mbarrier_wait(shared_address(&barrier), 0);
    total += sent[token][column];
    return true;
  }
};

// T is a Tile, of params.cuh. The launch chooses the number of warps, so that its blocks fill each SM's registers:
// WARPS_PER_SM in all.
template <class T, template <class> class Scheduler, int WARPS_PER_SM, class Terms>
__global__ void __launch_bounds__(32 * WARPS_PER_SM, 1) gemm_small(const __grid_constant__ Params launch) {
  using Strip = Choose<IS_PACKED<typename T::B>, PackedStrip<T>, RawStrip<T>>;
  constexpr int PARTS = 1 + Terms::GATED, COLUMNS = T::N / PARTS;  // of the output
  extern __shared__ float memory[];
  __shared__ ClusterReduction<T> reduction;
  const auto warp_sums = reinterpret_cast<float (*)[T::M][T::N + 4]>(memory);  // the padding avoids bank conflicts
  const bool split = NVKERN_LEVEL >= 90 && gridDim.z > 1;
  const Scheduler<T> tile(launch);
  const Params& p = tile.params;
  if (Scheduler<T>::MAY_BE_EMPTY && tile.count == 0) {
    if (blockIdx.x + blockIdx.y == 0) griddep_wait();  // or this kernel might end before the preceding one
    return;
  }
  const int n0 = blockIdx.x * COLUMNS, n_end = u32(p.n) / PARTS;
  Position<T> at{p};
  Tokens<T> tokens(p, at, tile);
  Array<Strip, T::STRIPS> strips;
#pragma unroll
  for (int i = 0; i < T::STRIPS; ++i) {
    const int offset = STRIP_ROWS * i < COLUMNS ? 0 : p.epilogue.gate.up_row;
    strips[i].start(p, at, offset + n0 + STRIP_ROWS * i % COLUMNS, offset + n_end - 1);
  }
  const auto prefetch = [&](int round) {
#pragma unroll
    for (int i = 0; i < T::STRIPS; ++i) strips[i].prefetch(p, round);
  };
  const auto load_weights = [&] {
#pragma unroll
    for (int i = 0; i < T::STRIPS; ++i) strips[i].load(p, at);
  };

  if (!p.early) {
    if (p.prefetch) prefetch(0);
    griddep_wait();
  }
  load_weights();
#pragma unroll
  for (int i = 0; i < T::STRIPS; ++i) {
    if constexpr (IS_PACKED<typename T::B>) strips[i].load_factors(p);
  }
  if (split) reduction.prepare(tile.count * min(COLUMNS, n_end - n0) * PARTS);
  if (p.early) {
    if (p.prefetch) prefetch(1);
    griddep_wait();
  }
  griddep_launch_dependents();
  tokens.load(p, at);

  // In the epilogue a thread keeps to one column. The terms of its first output load now, to hide their latency.
  const int column = threadIdx.x % COLUMNS, n = n0 + column;
  int token = threadIdx.x / COLUMNS;
  const int token_end = n < n_end ? tile.count : 0;
  const Epilogue epilogue = Terms::only(p.epilogue);
  Array<ColumnTerms<1>, PARTS> column_terms;
  Outputs<1> output;
  if (token < token_end) {
    column_terms = load_part_terms<1, PARTS>(epilogue, n, n_end);
    output.load(epilogue, tile.source(token), n, n_end);
  }

  typename T::Sums sums[T::STRIPS] = {};
#pragma unroll 1
  while (true) {
    const bool more = at.advance();
    tokens.advance(at);
#pragma unroll
    for (int i = 0; i < T::STRIPS; ++i) strips[i].advance(at);
    const Array<Strip, T::STRIPS> present = strips;
    if (T::AHEAD) load_weights();
    // A second launch_dependents does nothing on the GPU. It is here as a compiler barrier, which keeps the loads
    // together and not spread among the arithmetic.
    if (!more) griddep_launch_dependents();
#pragma unroll
    for (int i = 0; i < T::STRIPS; ++i) present[i].multiply(p, sums[i], tokens);
    if (!more) break;
    if (!T::AHEAD) load_weights();
    tokens.load(p, at);
  }

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < T::STRIPS * T::GROUPS * 4; ++i) {
    const int strip = i / (4 * T::GROUPS), group = i / 4 % T::GROUPS;
    warp_sums[warp][8 * group + lane % 4 * 2 + i % 2][STRIP_ROWS * strip + lane / 4 + i / 2 % 2 * 8] =
        sums[strip][group][i % 4];
  }
  if (split) cluster_wait();
  __syncthreads();
  while (token < token_end) {
    Array<Floats<1>, PARTS> totals{};
#pragma unroll 8
    for (int from = 0; from < blockDim.x / 32; ++from) {
#pragma unroll
      for (int i = 0; i < PARTS; ++i) totals[i][0] += warp_sums[from][token][column + i * COLUMNS];
    }
    bool is_whole = true;
#pragma unroll
    for (int i = 0; i < PARTS; ++i) {
      totals[i][0] *= Strip::SUM_FACTOR;
      if (split) is_whole = reduction.add(totals[i][0], token, column + i * COLUMNS);
    }
    if (is_whole) output.store(epilogue, column_terms, tile.row(token), n, n_end, totals);
    token += blockDim.x / COLUMNS;
    if (token < token_end) output.load(epilogue, tile.source(token), n, n_end);
  }
}

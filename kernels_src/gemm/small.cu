// The small-M GEMM: sum[m, n] = a[m, :] . b[n, :], on mma.sync, with both operands loaded straight to registers.
//
// The weights, b, are on the 16-row side of the instruction, and the tokens, a, on its 8-column side. A block's warps
// split K, with no barrier until their sums are added. Where there are too few weight rows to load every SM alike, a
// cluster of two blocks along z shares the rows and splits K further. K is at least 1.
#include "gemm/small/schedulers.cuh"
#include "gemm/small/strips.cuh"
#include "gemm/small/sums.cuh"
#include "ptx/cluster.cuh"
#include "ptx/wgmma.cuh"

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
// WARPS_PER_SM in all. With LEAN, whole K tiles load with no tests. It is not for a tile that loads AHEAD, whose
// arithmetic that branch would make wait for the loads.
template <class T, template <class> class Scheduler, int WARPS_PER_SM, bool LEAN, class Terms>
__global__ void __launch_bounds__(32 * WARPS_PER_SM, 1) gemm_small(const __grid_constant__ Params launch) {
  using Sums = WarpSums<T::M, T::N>;
  constexpr int PARTS = 1 + Terms::GATED, COLUMNS = T::N / PARTS;  // of the output
  constexpr bool SKIPS_TESTS = LEAN && NVKERN_LEVEL == 90;         // the others have no registers for it
  extern __shared__ float memory[];
  __shared__ ClusterReduction<T> reduction;
  const bool split = NVKERN_LEVEL >= 90 && gridDim.z > 1;
  const Scheduler<T> tile(launch);
  const Params& p = tile.params;
  if (Scheduler<T>::MAY_BE_EMPTY && tile.count == 0) {
    if (blockIdx.x + blockIdx.y == 0) griddep_wait();  // or this kernel might end before the preceding one
    return;
  }
  const int n0 = blockIdx.x * COLUMNS, n_end = u32(p.n) / PARTS;
  // The warps of a block, or of a cluster, take the K tiles in turn.
  const int warp = (blockIdx.z * blockDim.x + threadIdx.x) / 32;
  Position<T> at{p, SKIPS_TESTS ? __shfl_sync(~0u, warp, 0) : warp, int(gridDim.z * blockDim.x / 32)};
  Tokens<T> tokens(p, at, tile);
  Strips<T, PARTS> strips;
  strips.start(p, at, n0);
  const Epilogue epilogue = Terms::only(p.epilogue);
  const auto wait = [&](int round) {
    if (NVKERN_LEVEL < 90) return;  // no kernel runs before the preceding one has ended
    if (p.prefetch) strips.prefetch(p, round);
    if (epilogue.addend && threadIdx.x < tile.count) prefetch_l2(addend_at(epilogue, tile.row(threadIdx.x), n0));
    tokens.settle_addresses();
    griddep_wait();
  };

  if (!p.early) wait(0);
  strips.load(p, at);
  strips.load_factors(p);
  if (split) reduction.prepare(tile.count * min(COLUMNS, n_end - n0) * PARTS);
  if (p.early) wait(1);
  griddep_launch_dependents();
  tokens.load(p, at);

  // In the epilogue a thread keeps to one column. The terms of its first output load now, to hide their latency.
  Array<ColumnTerms<1>, PARTS> column_terms;
  Outputs<1> output;
  if (const int token = threadIdx.x / COLUMNS, n = n0 + threadIdx.x % COLUMNS; token < tile.count && n < n_end) {
    column_terms = load_part_terms<1, PARTS>(epilogue, n, n_end);
    output.load(epilogue, tile.source(token), n, n_end);
  }

  Array<typename T::Sums, T::STRIPS> sums{};
#pragma unroll 1
  while (true) {
    at.advance(), tokens.advance(at), strips.advance(at);
    const bool more = at.has_tile();
    const Strips<T, PARTS> present = strips;
    if (T::AHEAD) strips.load(p, at);
    // A second launch_dependents does nothing on the GPU. It is here as a compiler barrier, which keeps the loads
    // together and not spread among the arithmetic.
    if (!more) griddep_launch_dependents();
    present.multiply(p, sums, tokens);
    if (!more) break;
    const auto load = [&](const Position<T>& next) {
      if (!T::AHEAD) strips.load(p, next);
      tokens.load(p, next);
    };
    SKIPS_TESTS && (at.tile + 1) * T::K <= p.k ? load(at.as_whole()) : load(at);
  }

  const Sums warp_sums{reinterpret_cast<typename Sums::OfWarp*>(memory)};
  const u32 thread = thread_again();
  const int column = thread % COLUMNS, n = n0 + column, token_end = n < n_end ? tile.count : 0;
  int token = thread / COLUMNS;
  warp_sums.leave(sums, thread);
  if (split) cluster_wait();
  __syncthreads();
  while (token < token_end) {
    auto totals = warp_sums.template totals<PARTS, 8>(token, column, strips.SUM_FACTOR);
    bool is_whole = true;
#pragma unroll
    for (int i = 0; split && i < PARTS; ++i) is_whole = reduction.add(totals[i][0], token, column + i * COLUMNS);
    if (is_whole) output.store(epilogue, column_terms, tile.row(token), n, n_end, totals);
    token += blockDim.x / COLUMNS;
    if (token < token_end) output.load(epilogue, tile.source(token), n, n_end);
  }
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // This never runs, but makes the kernel take all of its registers. With FP4 it would leave room for one more block.
  if (T::A::BITS == 4 && p.k < 0) setmaxnreg_inc<65536 / 32 / WARPS_PER_SM / 8 * 8>();
#endif
}

// The Hopper GEMM: sum[m, n] = a[m, :] . b[n, :], on wgmma, fed by a ring of TMA stages.
//
// The host names its four parts, which lie in include/gemm/sm90:
//   scheduler  which tiles, and which steps of K, a block has
//   loader     warps 8 and 9 fill the ring with the operands and their block scales
//   main loop  warps 0 to 7 are two consumer warpgroups, each with 64 rows of the tile
//   epilogue   the consumers turn their sums into outputs; with TmaEpilogue, warps 10 and 11 store them
#include "gemm/sm90/epilogue_direct.cuh"
#include "gemm/sm90/epilogue_narrow.cuh"
#include "gemm/sm90/epilogue_split_k.cuh"
#include "gemm/sm90/epilogue_tma.cuh"
#include "gemm/sm90/loader_gathering.cuh"
#include "gemm/sm90/main_loops.cuh"
#include "gemm/sm90/schedulers.cuh"

enum Warp { FIRST_LOADER_WARP = CONSUMER_THREADS / 32, FIRST_STORE_WARP = FIRST_LOADER_WARP + 2 };

template <class C>
DEVICE void consume(const Params& p, const Ring<C>& ring, u32 index) {
  typename C::Scheduler tile(p);
  Consumer<C> consumer{p, ring, tile, index};
  typename C::Sums sums = {};
  pin(sums);  // ptxas serialises a loop of wgmmas whose sums are undefined, even if the first one ignores them
  u32 tiles_done = 0;
  C::Store::before_wait(p, tile);
  wait_for_inputs(p);
  do {
    typename C::Store epilogue(p, ring, tile, tiles_done++);
    // Where a tile leaves this consumer no tokens, the other has the tensor cores to itself.
    if (C::Store::WHOLE_TILES && !C::SWAP && tile.row + 64 * index >= tile.token_end()) {
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step) consumer.release(consumer.acquire());
    } else {
      C::MainLoop::run(consumer, sums);
    }
    if constexpr (C::PACKED) {
#pragma unroll
      for (float& sum : sums) sum *= C::B::template SUM_FACTOR<typename C::A>;
    }
    epilogue.finish(sums, consumer.cursor);
  } while (tile.next());
}

// C is a Gemm, of params.cuh.
template <class C, class Store = typename C::Store>
__global__ void __launch_bounds__(32 * (FIRST_STORE_WARP + 2 * Store::HAS_STORE_WARPS), Store::BLOCKS_PER_SM)
    gemm_wgmma(const __grid_constant__ Params p) {
  // The store warps complete a third warpgroup, which can then give its registers to the consumers.
  constexpr bool MOVES_REGISTERS = Store::HAS_STORE_WARPS;
  extern __shared__ __align__(1024) u8 memory[];
  const Ring<C> ring(p, memory);
  // The shuffle tells the compiler that a whole warp has one value, so that it can use uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  if (!C::Scheduler::has_work(p)) return;
  if (warp < FIRST_LOADER_WARP && elect_one()) {
    ring.init_barriers(p, warp);
    Store::init_barriers(ring, warp);
    fence_mbarrier_init();
  }
  if (warp == FIRST_LOADER_WARP && elect_one()) C::Loader::prefetch_maps(p);
  __syncthreads();
  if (C::Scheduler::is_paired(p))
    cluster_arrive_relaxed(), cluster_wait();  // The other block's barriers are ready too.
  Store::enter(p);

  if (warp < FIRST_LOADER_WARP) {
    if (MOVES_REGISTERS) setmaxnreg_inc<232>();
    if (warp / 4 < C::consumers(p)) consume(p, ring, warp / 4);
  } else {
    if (MOVES_REGISTERS) setmaxnreg_dec<40>();
    if (warp < FIRST_STORE_WARP) {
      C::Loader::run(p, ring, warp - FIRST_LOADER_WARP, lane);
    } else if constexpr (Store::HAS_STORE_WARPS) {
      wait_for_inputs(p);
      if (elect_one()) Store::run_store_thread(p, ring, warp - FIRST_STORE_WARP);
    }
  }
}

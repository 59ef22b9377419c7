// The GEMM for GPUs without wgmma: sum[m, n] = a[m, :] . b[n, :], on mma.sync, fed by a ring of cp.async stages.
//
// It has the Hopper kernel's four parts, in include/gemm/sm80, but every warp takes part in each:
//   scheduler  which tile, and which steps of K, a block has
//   loader     copies the operands and their block scales into the ring
//   main loop  multiplies one slice of K while it fetches the next into registers
//   epilogue   adds up the warps that split K, and turns the sums into outputs
#include "gemm/sm80/epilogue.cuh"
#include "gemm/sm80/loader.cuh"
#include "gemm/sm80/main_loop.cuh"

// T is a Tile, of params.cuh. A thread may take 255 registers, so an SM has room for eight warps.
template <class T, class Order, class Terms>
__global__ void __launch_bounds__(T::THREADS, 256 / T::THREADS) gemm_tiled(const __grid_constant__ Params launch) {
  extern __shared__ __align__(128) u8 memory[];
  Scheduler<T> tile(launch);
  griddep_wait();
  griddep_launch_dependents();
  const Params& p = Order::of_tile(launch, tile);
  if (tile.token >= p.m) return;

  prefetch_terms<T, Terms>(p, tile);
  Loader<T, Terms::GATED * STRIP_ROWS> loader(p, tile, memory);
  typename T::Sums sums = {};
  multiply_tile(p, tile, loader, sums);
  TileStore<T, Terms>{p, tile, reinterpret_cast<float*>(memory)}.run(sums);
}

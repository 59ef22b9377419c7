// Grouped products whose sorted groups have few rows each, with the strips and tokens of gemm/small.cu.
//
// An item is one tile of the table by a block's weight rows. The blocks fill the GPU once, and each takes an equal run
// of the items. A weight may have a very short K, so the weights stream on from one item into the next.
#include "gemm/small/strips.cuh"
#include "gemm/small/sums.cuh"

constexpr int MOST_TOKENS = 16;

struct TableTile {
  const u32* sources;
  int group, first, count;

  DEVICE int source(int i) const { return sources ? sources[first + i] : first + i; }

  // Worked out anew each time, since there are no registers to keep its pointers in.
  DEVICE Params own(Params p) const {
    const int hidden = opaque(group);
    p.b = of_group(p.b, p.groups, hidden), p.epilogue = of_group(p.epilogue, p.groups, hidden);
    return p;
  }
};

// A block's items within one tile: the output's columns from `n0` to `stop`. `item` is the first one's number.
template <class T, class Terms>
DEVICE void run_items(const Params& p, const TableTile& tile, int n0, int stop, u32& item) {
  using Sums = WarpSums<MOST_TOKENS, T::N>;
  constexpr int PARTS = 1 + Terms::GATED, COLUMNS = T::N / PARTS;
  extern __shared__ float memory[];
  const int n_end = u32(p.n) / PARTS;
  // The warps take the K tiles in turn, from the last, since only that may be short.
  const int warps = blockDim.x / 32, last_tile = ceil_div(u32(p.k), T::K) - 1 - __shfl_sync(~0u, threadIdx.x / 32, 0);
  Position<T> at{p, last_tile, -warps};
  Strips<T, PARTS> strips;
  const auto start_item = [&](const Params& own) {
    strips.start(own, at, n0), strips.load(own, at), strips.load_factors(own);
  };
  start_item(tile.own(p));
  Tokens<T> tokens(p, at, tile);
  griddep_wait();
  tokens.load(p, at);

  Array<typename T::Sums, T::STRIPS> sums{};
#pragma unroll 1
  while (true) {
    // Only the first of these has an effect. The rest keep the compiler from spreading the loads among the arithmetic.
    griddep_launch_dependents();
    strips.multiply(p, sums, tokens);
    if (at.tile >= warps) {
      at.advance(), tokens.advance(at), strips.advance(at);
      strips.load(p, at.as_whole()), tokens.load(p, at.as_whole());
      continue;
    }

    // Items take two buffers in turn, so that one barrier each is enough.
    const Sums warp_sums{reinterpret_cast<typename Sums::OfWarp*>(memory) + item++ % 2 * warps};
    const u32 thread = thread_again();
    warp_sums.leave(sums, thread);
    sums = {};
    const Params own = tile.own(p);
    const Epilogue epilogue = Terms::only(own.epilogue);
    const int column = thread % COLUMNS, n = n0 + column, token_end = n < n_end ? tile.count : 0;
    int token = thread / COLUMNS;
    Array<ColumnTerms<1>, PARTS> column_terms;
    if (token < token_end) column_terms = load_part_terms<1, PARTS>(epilogue, n, n_end);
    if ((n0 += COLUMNS) < stop) {
      const Position<T> first{p, last_tile, -warps};
      tokens.move(first.k - at.k), at.tile = first.tile, at.k = first.k;
      start_item(own), tokens.load(p, at);
    }
    __syncthreads();
#pragma unroll 1
    for (; token < token_end; token += blockDim.x / COLUMNS) {
      const Outputs<1> output{1.f};
      output.store(epilogue, column_terms, tile.first + token, n, n_end,
                   warp_sums.template totals<PARTS, 2>(token, column, strips.SUM_FACTOR));
    }
    if (n0 >= stop) return;
  }
}

// Few and Many are the Tiles of params.cuh for a group of up to 8 tokens, and for a larger one. They add up K in
// different orders, so a token's must not depend on which of its group's tiles it was sorted into.
template <class Few, class Many, int WARPS_PER_SM, class Terms>
__global__ void __launch_bounds__(32 * WARPS_PER_SM, 1) gemm_small_grouped(const __grid_constant__ Params p) {
  constexpr int COLUMNS = Few::N >> Terms::GATED;
  if (!p.early) griddep_wait();
  const u32 across = p.across.value, items = __shfl_sync(~0u, p.groups.tiles[0].x, 0) * across;
  const u32 each = items / p.blocks, longer = items - each * gridDim.x;
  u32 item = blockIdx.x * each + min(blockIdx.x, longer);
  const u32 end = item + each + (blockIdx.x < longer);
  if (end == 0) griddep_wait();  // or this kernel might end before the preceding one
  while (item < end) {
    const u32 index = item / p.across, first = item - index * across;
    const int4 entry = p.groups.tiles[1 + index];
    const TableTile tile{p.groups.sources, entry.x, entry.y, entry.z};
    const int n0 = first * COLUMNS, stop = min(first + end - item, across) * COLUMNS;
    if (__all_sync(~0u, tile.count <= Few::M && Band(entry.w).height == 1)) {
      run_items<Few, Terms>(p, tile, n0, stop, item);
    } else {
      run_items<Many, Terms>(p, tile, n0, stop, item);
    }
  }
}

// The quantisers of a column-major input. They give the bytes of quant/quantize.cu, and read through the tiles of
// quant/tiles.cuh.
#include "ptx/cluster.cuh"
#include "quant/tiles.cuh"

// One thread block for each tile. Neighbours in the grid take a band of 2^band_log2 segments, strip by strip. The
// grid's z counts the bands, of which the last may pass the row's end.
template <class Quantizer, int ROWS>
__global__ void __launch_bounds__(4 * ROWS, 256 / ROWS) transposed_blocks(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) u8 tile[];
  const Strip<ROWS> strip(p, (blockIdx.x >> p.band_log2) * ROWS);
  const u32 segment = (blockIdx.z << p.band_log2) + (blockIdx.x & ((1 << p.band_log2) - 1));
  if (blockIdx.z * gridDim.x + blockIdx.x < p.problem.prefetching_blocks) strip.prefetch(segment);
  griddep_wait();
  griddep_launch_dependents();

  strip.copy(tile, segment);
  const Quantizer quantizer(p);
  wait_for_tiles();
  quantize_spans(quantizer, p, strip.spans(segment), strip.values(tile));
}

constexpr int MAX_THREADS = 512, MAX_RANKS = 8;

// Brings together what the threads of a cluster know of the reach of each pair of rows.
template <int ROWS, bool TWO_SIDES>
struct Exchange {
  using Reaches = Array<Reach<TWO_SIDES>, 2>;
  static constexpr u32 PAIRS = ROWS / 2;
  static_assert(MAX_THREADS / (4 * ROWS) <= LANES && MAX_RANKS <= LANES, "a lane reads one team's, or one rank's");

  float4 of_teams[MAX_THREADS / LANES], of_ranks[MAX_RANKS * PAIRS];
  u64 barrier;

  // Every thread calls this at the start.
  DEVICE void prepare(u32 ranks) {
    if (ranks == 1) return;
    if (threadIdx.x == 0) {
      mbarrier_init(shared_address(&barrier), 1);
      mbarrier_arrive_expect_tx(shared_address(&barrier), ranks * PAIRS * sizeof(float4));
      fence_mbarrier_init();
    }
    cluster_arrive_relaxed();
  }

  // No block leaves before it has all the others' reaches, so none is sent to a block that has exited.
  DEVICE Reaches total(Reaches own, u32 rank, u32 ranks) {
    const u32 lane = threadIdx.x % LANES, pair = threadIdx.x / LANES % PAIRS;
    own = over_lanes(own);
    if (const u32 teams = blockDim.x / (4 * ROWS); teams > 1) {
      if (lane == 0) of_teams[threadIdx.x / LANES] = packed(own);
      __syncthreads();
      own = over_lanes(unpacked(of_teams[min(lane, teams - 1) * PAIRS + pair]));
    }
    if (ranks == 1) return own;
    cluster_wait();  // every block's barrier is ready
    if (threadIdx.x < 4 * ROWS && lane < ranks) {
      st_async(mapa(shared_address(&of_ranks[rank * PAIRS + pair]), lane), packed(own),
               mapa(shared_address(&barrier), lane));
    }
    mbarrier_wait(shared_address(&barrier), 0);
    return over_lanes(unpacked(of_ranks[min(lane, ranks - 1) * PAIRS + pair]));
  }

 private:
  static DEVICE float4 packed(const Reaches& r) { return {r[0].below, r[0].above, r[1].below, r[1].above}; }
  static DEVICE Reaches unpacked(float4 v) { return {{{v.x, v.y}, {v.z, v.w}}}; }

  static DEVICE Reaches over_lanes(Reaches r) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) r[0].include_lane(distance), r[1].include_lane(distance);
    return r;
  }
};

// The tiles that a block has in its slots. Its teams take them in turn.
template <class Strip>
struct Round {
  const Strip& strip;
  u8* tiles;
  u32 first, end;  // segments

  // Calls visit(tile, segment) for those of this thread's team.
  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    const int count = min(strip.p.slots, int(end - first));
#pragma unroll 1
    for (int slot = threadIdx.x / Strip::TEAM; slot < count; slot += blockDim.x / Strip::TEAM) {
      visit(tiles + slot * strip.tile_bytes(), first + slot);
    }
  }

  DEVICE void load() const {
    for_each([&](u8* tile, u32 segment) { strip.copy(tile, segment); });
    wait_for_tiles();
  }

  DEVICE void move(int segments) {
    __syncthreads();  // every warp has read the present tiles
    first += segments;
  }
};

// One cluster for each strip's part of a group of more than 128 values, such as the whole row. Each of its
// 2^ranks_log2 blocks has `rank_tiles` of the tiles, and keeps them in shared memory until the scales are known. If
// they are more than its `slots`, all but the last round of them are read twice.
template <class Rule, int ROWS>
__global__ void __launch_bounds__(MAX_THREADS, Rule::WHOLE_ROW ? 2 : 1)
    transposed_rows(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) u8 tiles[];
  __shared__ Exchange<ROWS, Rule::TWO_SIDES> exchange;
  const u32 ranks = NVKERN_LEVEL >= 90 ? 1 << p.ranks_log2 : 1, rank = blockIdx.x & (ranks - 1);
  const u32 strips = ceil_div(u32(p.problem.rows), ROWS), unit = blockIdx.x >> p.ranks_log2;
  const u32 group = Rule::WHOLE_ROW ? 0 : unit / strips;
  const u32 group_tiles = ceil_div(u32(p.group_size), SEGMENT), begin = group * group_tiles + rank * p.rank_tiles;
  const u32 end = min(min(begin + p.rank_tiles, (group + 1) * group_tiles), p.problem.segments);

  const Strip<ROWS> strip(p, (unit - group * strips) * ROWS);
  Round<Strip<ROWS>> round = {strip, tiles, begin, end};
  if (blockIdx.x < p.problem.prefetching_blocks) round.for_each([&](u8*, u32 at) { strip.prefetch(at); });
  exchange.prepare(ranks);
  griddep_wait();
  griddep_launch_dependents();

  Array<Reach<Rule::TWO_SIDES>, 2> reaches;
#pragma unroll 1
  for (;; round.move(p.slots)) {
    round.load();
    round.for_each([&](const u8* tile, u32) {
      const auto extremes = strip.extremes(tile);
      reaches[0].include(extremes[0]), reaches[1].include(extremes[1]);
    });
    if (round.first + p.slots >= end) break;
  }
  reaches = exchange.total(reaches, rank, ranks);
  const Rule rules[2] = {{p, reaches[0]}, {p, reaches[1]}};
  if (rank == 0 && threadIdx.x < strip.TEAM && threadIdx.x % LANES == 0) {
    const auto spans = strip.spans(begin);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (spans[i].count > 0) rules[i].store_scales(p, spans[i].row, group);
    }
  }

#pragma unroll 1
  for (;; round.move(-p.slots), round.load()) {
    round.for_each([&](const u8* tile, u32 segment) {
      const auto spans = strip.spans(segment);
      const auto values = strip.values(tile);
#pragma unroll
      for (int i = 0; i < 2; ++i) rules[i].quantize(p, spans[i], values[i]);
    });
    if (round.first == begin) break;
  }
}

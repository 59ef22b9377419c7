// project.cu's partial sums and pre.cu's layer_input, bit for bit, from one read of the residual. Needs sm_90a.
//
// As in project.cu, a block owns one split, 256 columns of all four streams, and keeps its part of fn in registers
// while tiles of eight tokens pass through a ring of stages. Here a tile stays in its stage until its pre gates are
// known, and is collapsed from there. The gates need the sums of every split, so the blocks exchange those through
// records in global memory. Blocks thus wait for each other, and the launch must be cooperative.
//
// Eight projector warps multiply each tile together. Eight collapser warps take the tiles in turn: each waits for its
// tile's records, collapses the tile, and starts the load of a later one into the stage. So eight exchanges overlap.
//
// A record needs no flag and no fence, since each of its words says whether it has been written: mhc_clear_records
// first sets them all to UNWRITTEN.
#include "mhc/collapse.cuh"
#include "mhc/project.cuh"
#include "ptx/bulk.cuh"
#include "ptx/relaxed.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

constexpr int SPLIT_COLUMNS = 256, TILE_TOKENS = 8;
constexpr int COLLAPSERS = 8;  // warps
constexpr int MAX_STAGES = 16, PREFETCHED_TILES = 3;
constexpr u32 UNWRITTEN = ~0u;  // a NaN

// The bits of one split's fp32 sums for a tile.
struct Record {
  Words<4> dots[TILE_TOKENS];  // of the pre gates
  Words<1> sqrsums[TILE_TOKENS];
  Words<1> collapsed_sqrsums[TILE_TOKENS];  // for the RMSNorm
};

struct Params {
  Projection projection;  // its dot_mix and sqrsum may be null
  Record* records;        // [tiles, splits]
  const float* scale;
  const float* base;
  const uint4* norm_weight;
  uint4* layer_input;
  i64 input_stride;    // between tokens, in vectors
  i64 record_vectors;  // the size of `records`, for mhc_clear_records
  u32 stages;          // COLLAPSERS to MAX_STAGES
  float inverse_k, rms_eps, pre_eps, norm_eps;
};

// mhc_one_pass.py works out the size of this struct too.
template <class Tile>
struct Shared {
  u64 full[MAX_STAGES], projected[MAX_STAGES];  // mbarriers: a stage's tile has landed, and has been multiplied
  float sums[2][WARPS][TILE_TOKENS][SUMS];      // each projector's; two buffers, for alternate tiles
  Tile ring[MAX_STAGES];                        // last, since a launch allocates only its stages
};

// One of a block's tiles, with its stage and that stage's mbarrier phase. The blocks of a split take the tiles in turn.
struct Cursor {
  u32 tile, stage, parity = 0;

  DEVICE explicit Cursor(u32 number) : tile(blockIdx.y + number * gridDim.y), stage(number) {}
  DEVICE u32 first_token() const { return tile * TILE_TOKENS; }

  DEVICE void advance(u32 tiles, u32 stages) {
    tile += tiles * gridDim.y;
    stage += tiles;
    if (stage >= stages) stage -= stages, parity ^= 1;
  }
};

// The lane, read anew at each use, so that the compiler hoists no address that depends on it out of a loop. A collapser
// has no registers to keep those in.
DEVICE u32 fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Polls until `done` holds in every lane of the warp. Under BOUNDED_WAITS, a long wait faults, as in mbarrier_wait.
template <class Done>
DEVICE void poll_until(Done done) {
  const u32 start = BOUNDED_WAITS ? clock() : 0;
#pragma unroll 1
  while (!__all_sync(~0u, done())) {
    if (BOUNDED_WAITS && u32(clock()) - start > 1u << 31) st_relaxed(nullptr, 0);
  }
}

DEVICE void wait_for_phase(const u64& barrier, u32 parity) {
  poll_until([&] { return mbarrier_try_wait(shared_address(&barrier), parity); });
}

// A sum that is the very NaN UNWRITTEN is stored as another NaN.
DEVICE void publish(u32* word, float sum) { st_relaxed(word, min(__float_as_uint(sum), UNWRITTEN - 1)); }

// One member of Record, from every split of a tile. Lane l reads token l % 8 of the eight splits from l / 8 * 8 on.
template <int WORDS>
struct Gathered {
  Array<Words<WORDS>, 8> parts = {};

  // `member` lies in the record of split 0.
  DEVICE void load(const Words<WORDS>* member) {
    const u32 lane = fresh_lane(), first_split = lane / 8 * 8;
    const u8* own = reinterpret_cast<const u8*>(member + lane % 8) + first_split * sizeof(Record);
#pragma unroll
    for (int i = 0; i < 8; ++i) ld_relaxed(parts[i], own + i * sizeof(Record), first_split + i < gridDim.x);
  }

  DEVICE bool is_written() const {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 8 * WORDS; ++i) largest = max(largest, parts[i / WORDS][i % WORDS]);
    return largest != UNWRITTEN;
  }

  // The splits are added as a balanced tree, which is the order of pre.cu's pre_gates and row_sum.
  DEVICE float sum(int word = 0) const {
    const auto pair = [&](int i) { return __uint_as_float(parts[i][word]) + __uint_as_float(parts[i + 1][word]); };
    float total = (pair(0) + pair(2)) + (pair(4) + pair(6));
    total += __shfl_xor_sync(~0u, total, 8);
    return total + __shfl_xor_sync(~0u, total, 16);
  }
};

// Lane l gets the warp's sum of values[l % 8], in the order of lanes_sum. Each of the first three shuffle steps
// halves the number of values that a lane holds.
DEVICE float transposed_sum(Floats<TILE_TOKENS> values) {
#pragma unroll
  for (int step = 1; step < TILE_TOKENS; step *= 2) {
    const bool odd = threadIdx.x & step;
#pragma unroll
    for (int i = 0; i < TILE_TOKENS; i += 2 * step) {
      const float own = odd ? values[i + step] : values[i], given = odd ? values[i] : values[i + step];
      values[i] = own + __shfl_xor_sync(~0u, given, step);
    }
  }
  return lanes_sum(values[0], 32, TILE_TOKENS);
}

// The one sum of each tile that a projector thread adds up over the warps, and where it goes. Warps 0 to 5 write
// dot_mix, warp 6 sqrsum and the record's sqrsums, and warp 7 the record's dots. So stores fill whole sectors.
struct OwnSum {
  u32 slot, sum;  // the token of the tile, and the index among its SUMS
  u32* target;    // null if there is none
  u32 step;       // from one tile's target to the next, in words
  bool in_record;

  DEVICE explicit OwnSum(const Params& p) {
    constexpr u32 DOTS = TILE_TOKENS * LOGITS;
    const u32 i = threadIdx.x, lane = i % 32;
    const bool record_dot = i >= DOTS + 32;
    slot = i < DOTS ? i / LOGITS : record_dot ? lane / 4 : lane % TILE_TOKENS;
    sum = i < DOTS ? i % LOGITS : record_dot ? lane % 4 : LOGITS;
    in_record = i >= DOTS + TILE_TOKENS;
    if (in_record) {
      Record& record = p.records[blockIdx.y * gridDim.x + blockIdx.x];
      target = record_dot ? &record.dots[slot][sum] : lane < 2 * TILE_TOKENS ? &record.sqrsums[slot][0] : nullptr;
      step = gridDim.y * gridDim.x * (sizeof(Record) / 4);
    } else {
      const i64 at = i64(blockIdx.x) * p.projection.tokens + blockIdx.y * TILE_TOKENS + slot;
      float* place = i < DOTS ? p.projection.dot_mix + at * LOGITS + sum : p.projection.sqrsum + at;
      target = p.projection.dot_mix ? reinterpret_cast<u32*>(place) : nullptr;
      step = gridDim.y * TILE_TOKENS * (i < DOTS ? LOGITS : 1);
    }
  }

  // A record is filled for tokens past the end too, so that its readers need not tell them apart.
  DEVICE void store(const float (&sums)[WARPS][TILE_TOKENS][SUMS], u32 tokens_left) {
    float total = sums[0][slot][sum];
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) total += sums[warp][slot][sum];
    if (!target) return;
    if (in_record || slot < tokens_left) publish(target, total);
    target += step;
  }
};

template <class Tile>
DEVICE void project(const Params& params, Shared<Tile>& shared) {
  const Projection& p = params.projection;
  const Weights<Tile> weights(p);
  OwnSum own(params);
  u32 parity = 0;
#pragma unroll 1
  for (Cursor cursor(0); cursor.first_token() < p.tokens; cursor.advance(1, params.stages), parity ^= 1) {
    Tile& tile = shared.ring[cursor.stage];
    wait_for_phase(shared.full[cursor.stage], cursor.parity);
    if constexpr (Tile::X) {
      post_tile(p, cursor.first_token(), tile);
      bar_sync(1, THREADS);  // each warp has updated one token, and will read all eight
    }
    weights.multiply(tile.tokens, shared.sums[parity][threadIdx.x / 32]);
    bar_sync(1, THREADS);  // every warp has left this tile, written its sums, and read those of the previous tile
    own.store(shared.sums[parity], p.tokens - cursor.first_token());
    // The bar_sync would let thread 0 release post_tile's stores for all, but racecheck follows only a writer's own
    // arrival.
    if (Tile::X || threadIdx.x == 0) mbarrier_arrive(shared_address(&shared.projected[cursor.stage]));
  }
}

// A warp starts the copy of a tile into a stage. Each lane copies one stream of one token, and arrives on the stage's
// `full` barrier. Columns and tokens past the arrays' ends are not written.
template <class Tile>
DEVICE void load_tile(const Projection& p, Shared<Tile>& shared, u32 tile, u32 stage) {
  const u32 first = tile * TILE_TOKENS, barrier = shared_address(&shared.full[stage]);
  if (first >= p.tokens) return;
  __syncwarp();                                // every lane has read the stage
  if constexpr (Tile::X) fence_proxy_async();  // post_tile has written to the stage

  const u32 lane = fresh_lane(), slot = lane / STREAMS, stream = lane % STREAMS, token = first + slot;
  const u32 column = blockIdx.x * SPLIT_COLUMNS, bytes = 2 * min(p.hidden - column, SPLIT_COLUMNS);
  const u64 policy = createpolicy_evict_first();
  auto& own = shared.ring[stage].tokens[slot];
  if (token < p.tokens) {
    // With POST, a token's first three lanes also copy its x, post gates and matrix.
    const u32 more_bytes = !Tile::X ? 0 : stream == 0 ? bytes : stream == 1 ? 16 : stream == 2 ? 64 : 0;
    mbarrier_arrive_expect_tx(barrier, bytes + more_bytes);
    const u16* source = p.residual + token * p.residual_stride + (stream * p.hidden + column);
    cp_async_bulk(shared_address(own.arrays[Tile::X + stream]), source, bytes, barrier, policy);
    if (more_bytes) {
      const void* mixes = stream == 1 ? p.post + token : p.comb + i64(token) * STREAMS;
      const void* more = stream == 0 ? p.x + token * p.x_stride + column : mixes;
      const u32 place = stream == 0 ? shared_address(own.arrays[0]) : shared_address(&own.mixes[stream - 1]);
      cp_async_bulk(place, more, more_bytes, barrier, policy);
    }
  } else {
    mbarrier_arrive(barrier);
  }
  __syncwarp();
}

// Lane l gets the gates of the tile's token l % 8.
DEVICE Floats<4> pre_gates(const Params& p, const Record* records) {
  const float scale = p.scale[0];
  const Floats<4> base = {p.base[0], p.base[1], p.base[2], p.base[3]};
  Gathered<4> dots;
  Gathered<1> sqrsums;
  poll_until([&] {
    dots.load(records->dots), sqrsums.load(records->sqrsums);
    return dots.is_written() & sqrsums.is_written();
  });
  const float factor = rsqrtf(fmaf(sqrsums.sum(), p.inverse_k, p.rms_eps)) * scale;
  return gates_of(logits_of({dots.sum(0), dots.sum(1), dots.sum(2), dots.sum(3)}, factor, base), 1.f, p.pre_eps);
}

// A collapser's loop. A lane has eight columns of each of the tile's tokens.
template <bool NORM, class Tile>
DEVICE void collapse_tiles(const Params& p, Shared<Tile>& shared, u32 warp) {
  const u32 lane = threadIdx.x % 32, vector = blockIdx.x * 32 + lane;
  const bool inside = 8 * vector < p.projection.hidden;
  if (warp == COLLAPSERS - 1) {  // one warp fills the ring, so that the tiles are requested in order
#pragma unroll 1
    for (u32 stage = 0; stage < p.stages; ++stage) load_tile(p.projection, shared, Cursor(stage).tile, stage);
  }
  const uint4 weights = NORM && inside ? p.norm_weight[vector] : uint4{};

  // A parity tells only adjacent phases apart, so the wait below must be neither two phases early nor two late. This
  // warp saw the tile COLLAPSERS before this one projected, which is no earlier than the stage's previous tile. And the
  // stage's next tile is loaded by this warp.
#pragma unroll 1
  for (Cursor cursor(warp); cursor.first_token() < p.projection.tokens; cursor.advance(COLLAPSERS, p.stages)) {
    Record* records = p.records + u64(cursor.tile) * gridDim.x;
    const u32 tokens_left = inside ? p.projection.tokens - cursor.first_token() : 0;
    const auto store = [&](int slot, uint4 values) {
      if (slot < tokens_left) p.layer_input[(cursor.first_token() + slot) * p.input_stride + vector] = values;
    };
    wait_for_phase(shared.projected[cursor.stage], cursor.parity);
    const Floats<4> own_gates = pre_gates(p, records);

    Array<uint4, TILE_TOKENS> rounded;
    Floats<TILE_TOKENS> squares;
#pragma unroll
    for (int slot = 0; slot < TILE_TOKENS; ++slot) {
      const auto& token = shared.ring[cursor.stage].tokens[slot];
      Streams streams;
      Floats<4> gates;
#pragma unroll
      for (int j = 0; j < STREAMS; ++j) {
        streams[j] = *reinterpret_cast<const uint4*>(&token.arrays[Tile::X + j][lane]);
        gates[j] = __shfl_sync(~0u, own_gates[j], slot);
      }
      const Floats<8> sums = collapse(streams, gates);
      const uint4 packed = pack8<Bf16>(sums);
      if constexpr (NORM) {
        rounded[slot] = packed;
        squares[slot] = sum_of_squares(sums);
      } else {
        store(slot, packed);
      }
    }
    if constexpr (NORM) {
      const float sum = transposed_sum(squares);
      if (lane < TILE_TOKENS) publish(&records[blockIdx.x].collapsed_sqrsums[lane][0], sum);
    }
    load_tile(p.projection, shared, cursor.tile + p.stages * gridDim.y, cursor.stage);

    if constexpr (NORM) {
      Gathered<1> sqrsums;
      poll_until([&] {
        sqrsums.load(records->collapsed_sqrsums);
        return sqrsums.is_written();
      });
      const float rstd = rsqrtf(fmaf(sqrsums.sum(), STREAMS * p.inverse_k, p.norm_eps));
#pragma unroll
      for (int slot = 0; slot < TILE_TOKENS; ++slot) {
        store(slot, normalise(rounded[slot], weights, __shfl_sync(~0u, rstd, slot)));
      }
    }
  }
}

// blockIdx.x is the split, of at most 32. POST applies mhc_post first, and NORM ends with an RMSNorm.
template <bool POST, bool NORM>
__global__ void __launch_bounds__(THREADS + 32 * COLLAPSERS, 1) mhc_one_pass(const __grid_constant__ Params p) {
  using OwnTile = Tile<SPLIT_COLUMNS, POST>;
  static_assert(OwnTile::TOKENS == TILE_TOKENS && sizeof(Record) == 192);
  constexpr int PROJECTOR_REGISTERS = POST ? 176 : 160;
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<OwnTile>*>(memory);

  if (threadIdx.x < p.stages) {
    mbarrier_init(shared_address(&shared.full[threadIdx.x]), 32);
    mbarrier_init(shared_address(&shared.projected[threadIdx.x]), POST ? THREADS : 1);
    fence_mbarrier_init();
  }
  if ((blockIdx.x + 1) * SPLIT_COLUMNS > p.projection.hidden) {  // columns past the end must multiply as zeros
    uint4* ring = reinterpret_cast<uint4*>(shared.ring);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < p.stages * (sizeof(OwnTile) / 16); i += blockDim.x) ring[i] = {};
    fence_proxy_async();
  }
  __syncthreads();

  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so that the compiler knows that warps do not diverge
  if (warp < WARPS) {
    setmaxnreg_inc<PROJECTOR_REGISTERS>();
    if (blockIdx.y == 0) {
      Weights<OwnTile>::for_each(p.projection, [](int, int, const float* at) { prefetch_line(at, 16); });
    }
#pragma unroll 1
    for (int i = 0; i < PREFETCHED_TILES; ++i) prefetch_tile<OwnTile>(p.projection, Cursor(i).first_token());
    griddep_wait();
    griddep_launch_dependents();
    project(p, shared);
  } else {
    setmaxnreg_dec<256 - PROJECTOR_REGISTERS>();
    griddep_wait();
    griddep_launch_dependents();
    collapse_tiles<NORM>(p, shared, warp - WARPS);
  }
}

// It runs before each mhc_one_pass, since the records are fresh scratch.
__global__ void __launch_bounds__(THREADS) mhc_clear_records(const __grid_constant__ Params p) {
  griddep_wait();
  griddep_launch_dependents();
#pragma unroll 1
  for (i64 i = blockIdx.x * THREADS + threadIdx.x; i < p.record_vectors; i += gridDim.x * THREADS) {
    reinterpret_cast<uint4*>(p.records)[i] = {UNWRITTEN, UNWRITTEN, UNWRITTEN, UNWRITTEN};
  }
}

// A consumer warpgroup's pass along K for one tile: 64 rows by 2 N columns. Each main loop has a `run`.
#pragma once
#include "gemm/sm90/pipeline.cuh"
#include "ptx/wgmma.cuh"

// A consumer warpgroup's side of the ring. All but the cursor stays the same from step to step.
template <class C>
struct Consumer {
  using Scheduler = typename C::Scheduler;

  const Params& p;
  const Ring<C>& ring;
  const Scheduler& tile;
  u32 index;
  u32 lane = threadIdx.x % 32;
  u32 turn = C::turns(p) == 2 ? index : 0, row_group = index - turn;
  u32 strip = threadIdx.x / 32 - 4 * turn;  // this warp's 16 rows within the tile
  Cursor cursor{int(turn)};
  // Lane 0 tells the pair's other block that the warp has read a stage, and lane 1 this block, unless all lanes do.
  u32 is_messenger = opaque(lane == 0 ? tile.is_paired(p) : lane == 1 && !C::SCALED);
  u32 first_empty = Scheduler::MAY_PAIR ? opaque(mapa(ring.empty(0), tile.rank ^ (lane == 0 && tile.is_paired(p)))) : 0;

  // How many of the tile's K steps are this consumer's, and where in K its step of that number lies.
  DEVICE int steps() const { return C::turns(p) == 2 ? (tile.steps + 1 - turn) / 2 : tile.steps; }
  DEVICE u32 k_of(int step) const { return (tile.first_step + turn + step * C::turns(p)) * C::STEP_K; }

  // This thread's upper row within the tile. The lower one is 8 further.
  DEVICE int upper_row() const { return strip * 16 + lane / 4; }

  // A descriptor has no room for the upper bits of an address, which name the block within its cluster.
  DEVICE u32 place_of(int stage) const {
    return (shared_address(ring.base) & 0x3FFFF) / 16 + stage * (u32(ring.stage_bytes) / 16);
  }

  // Waits for the next stage, and returns it.
  DEVICE int acquire() {
    const int stage = cursor.stage;
    mbarrier_wait(ring.full(stage), cursor.phase);
    if (C::Loader::USES_CP_ASYNC) fence_proxy_async();
    C::Store::ADDS_CONSUMERS ? cursor.advance(ring.stages, C::turns(p)) : cursor.advance(ring.stages);
    return stage;
  }

  DEVICE void release(int stage) const {
    if (C::PACKED) __syncwarp();  // every lane has read its weights
    if (C::SCALED || (!Scheduler::MAY_PAIR && is_messenger)) mbarrier_arrive(ring.empty(stage));
    if (Scheduler::MAY_PAIR && is_messenger) mbarrier_arrive_remote(first_empty + 8 * stage);
  }

  // Starts one step with both operands in shared memory.
  template <int N>
  DEVICE void start(Floats<N>& d, int stage, int first_column, bool accumulate) const {
    const u32 columns = place_of(stage) + first_column * 128 / 16;
    const u32 rows = place_of(stage) + (C::COLUMN_BYTES + row_group * 64 * 128) / 16;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u64 left = wgmma_descriptor(rows + 2 * i), right = wgmma_descriptor(columns + 2 * i);
      if constexpr (C::SWAP) {
        wgmma<typename C::B, typename C::A>(d, left, right, accumulate || i > 0);
      } else {
        wgmma<typename C::A, typename C::B>(d, left, right, accumulate || i > 0);
      }
    }
    wgmma_commit();
  }
};

// For 16-bit operands, and FP8 with fast accumulation. While one warpgroup waits for a step, the other keeps the tensor
// cores busy. A narrow step is too short for that, so with OVERLAP one step runs while the next is started.
template <bool OVERLAP>
struct DirectLoop {
  template <class C, int N>
  static DEVICE void run(Consumer<C>& consumer, Floats<N>& sums) {
    int previous = 0;
    if (OVERLAP) sums = {}, pin(sums);  // or ptxas may move them inside the loop, and then serialises it
#pragma unroll 1
    for (int step = 0; step < consumer.steps(); ++step) {
      const int stage = consumer.acquire();
      consumer.start(sums, stage, 0, step > 0);
      wgmma_wait<OVERLAP>();
      if (!OVERLAP || step > 0) consumer.release(OVERLAP ? previous : stage);
      previous = stage;
    }
    if (OVERLAP) wgmma_wait<0>(), consumer.release(previous);
    pin(sums);
  }
};

// FP8 wgmma keeps only about 14 bits of a sum, so each step's result is promoted: added to true fp32 sums, under its
// block scales. That happens for PART columns at a time.
template <class C, int WIDTH, int PART>
struct Promotion {
  using Partial = Floats<PART / 2>;
  static constexpr int SPAN = C::Scale::SPAN;
  static constexpr bool EACH_COLUMN = C::SCALED && SPAN == 1;
  static constexpr int SPANS = SPAN == 1 ? 1 : ceil_div(PART, SPAN << C::GATED) << C::GATED;
  static_assert(!EACH_COLUMN || PART % 16 == 0, "a load has the scales of 16 columns");
  static_assert(PART == WIDTH || PART % SPAN == 0, "a part starts where a scale does");
  static_assert(PART == WIDTH || !C::GATED || SPAN == 1 || PART % 32 == 0);

  // Which of the tile's scales a column has. With a gate, a span of gate rows and its up rows alternate by eights.
  static DEVICE int span_of(int column) { return C::GATED ? column / (2 * SPAN) * 2 + column / 8 % 2 : column / SPAN; }

  // Those of a thread's two rows, and those that a part's columns share.
  struct PartScales {
    Floats<2> of_rows;
    Floats<SPANS> of_spans;
  };

  // A load queues behind the reads of any wgmma that is running, so it has to come long before its use.
  static DEVICE PartScales load_scales(const Consumer<C>& consumer, int stage, int part) {
    if (!C::SCALED) return {{1.f, 1.f}, {1.f}};
    const float* scales = static_cast<const float*>(__builtin_assume_aligned(consumer.ring.scale_words(stage), 16));
    PartScales loaded = {{scales[consumer.upper_row()], scales[consumer.upper_row() + 8]}};
#pragma unroll
    for (int i = 0; i < SPANS; ++i)
      loaded.of_spans[i] = EACH_COLUMN ? 1.f : scales[MAX_TILE_ROWS + span_of(part * PART) + i];
    return loaded;
  }

  // Waits until `partial` is complete and adds it. With `is_last`, it releases the stage as soon as it can.
  template <int STILL_RUNNING>
  static DEVICE void add(const Consumer<C>& consumer, Floats<WIDTH / 2>& sums, Partial& partial,
                         const PartScales& scales, int stage, int part, bool is_last) {
    // A load has a thread's scales for 16 columns. Where there are registers, the first ones come before the wait.
    constexpr int LOADS = EACH_COLUMN ? PART / 16 : 0, EARLY = PART < WIDTH || (!C::SWAP && PART <= 64) ? 2 : 0;
    const float4* words =
        reinterpret_cast<const float4*>(consumer.ring.scale_words(stage) + MAX_TILE_ROWS + part * PART);
    Floats<4> of_columns[PART / 16];
#pragma unroll
    for (int i = 0; i < LOADS && i < EARLY; ++i) of_columns[i] = to_floats(words[4 * i + consumer.lane % 4]);
    wgmma_wait<STILL_RUNNING>();
    pin(partial);
    if (is_last && !EACH_COLUMN) consumer.release(stage);
#pragma unroll
    for (int i = EARLY; i < LOADS; ++i) of_columns[i] = to_floats(words[4 * i + consumer.lane % 4]);
#pragma unroll
    for (int i = 0; i < PART / 2; ++i) {
      const float of_column =
          EACH_COLUMN ? of_columns[i / 8][i % 8 / 4 * 2 + i % 2] : scales.of_spans[SPANS > 1 ? span_of(i / 4 * 8) : 0];
      float& sum = sums[part * PART / 2 + i];
      sum = fmaf(partial[i], scales.of_rows[i / 2 % 2] * of_column, sum);
    }
    if (is_last && EACH_COLUMN) consumer.release(stage);
  }
};

// Of each STEPS steps, each runs while the one before it is promoted. No wgmma may cross a loop's edge, or the compiler
// serialises them all.
template <int STEPS>
struct PromotedLoop {
  template <class C, int N>
  static DEVICE void run(Consumer<C>& consumer, Floats<N>& sums) {
    int step = 0;
    sums = {};
#pragma unroll 1
    for (; STEPS > 1 && step + STEPS <= consumer.steps(); step += STEPS) run_steps<STEPS>(consumer, sums);
#pragma unroll 1
    for (; step < consumer.steps(); ++step) run_steps<1>(consumer, sums);
  }

  template <int COUNT, class C, int N>
  static DEVICE void run_steps(Consumer<C>& consumer, Floats<N>& sums) {
    using P = Promotion<C, 2 * N, 2 * N>;
    typename P::Partial partials[COUNT];
    typename P::PartScales scales[COUNT];
    int stages[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      stages[i] = consumer.acquire();
      scales[i] = P::load_scales(consumer, stages[i], 0);
      consumer.start(partials[i], stages[i], 0, false);
      if (i > 0) P::template add<1>(consumer, sums, partials[i - 1], scales[i - 1], stages[i - 1], 0, true);
    }
    P::template add<0>(consumer, sums, partials[COUNT - 1], scales[COUNT - 1], stages[COUNT - 1], 0, true);
  }
};

// The widest tiles leave registers for only half a step's result, so the time from one half's end to the next one's
// start counts. The next stage and its scales are therefore fetched while the second half runs.
struct PromotedHalvesLoop {
  template <class C, int N>
  static DEVICE void run(Consumer<C>& consumer, Floats<N>& sums) {
    using P = Promotion<C, 2 * N, N>;
    using Both = Array<typename P::PartScales, 2>;
    int stage = consumer.acquire();
    Both scales = {P::load_scales(consumer, stage, 0), P::load_scales(consumer, stage, 1)};
    sums = {};
#pragma unroll 1
    for (int step = 0; step < consumer.steps(); ++step) {
      typename P::Partial partial;
      consumer.start(partial, stage, 0, false);
      P::template add<0>(consumer, sums, partial, scales[0], stage, 0, false);
      consumer.start(partial, stage, N, false);
      const int next = step + 1 < consumer.steps() ? consumer.acquire() : stage;
      const Both next_scales = {P::load_scales(consumer, next, 0), P::load_scales(consumer, next, 1)};
      P::template add<0>(consumer, sums, partial, scales[1], stage, 1, true);
      stage = next, scales = next_scales;
    }
  }
};

// Fetches and decodes one slice of a warp's 16 rows of microscaled weights.
template <class C>
struct RawWeights {
  using B = typename C::B;
  using Scale = typename C::Scale;
  using Bits = Array<Fragments, 2>;

  const Consumer<C>& consumer;

  DEVICE Bits fetch(int stage, int step, int) const { return {of_block(stage, step, 0), of_block(stage, step, 1)}; }
  DEVICE Array<Fragments, 2> decode(const Bits& decoded) const { return decoded; }

  DEVICE Fragments of_block(int stage, int step, int block) const {
    const u8* rows = consumer.ring.stage(stage) + C::COLUMN_BYTES;
    const int t = consumer.lane % 4;
    const u32 k = consumer.k_of(step) % Scale::WORD_K + 32 * block + 8 * t;
    const auto row = [&](int r) {
      const u8* codes = reinterpret_cast<const u8*>(consumer.ring.scale_words(stage) + r);
      const uint2 run = load_run<B>(rows + (2 * r + block) * (32 * B::BITS / 8), t);
      return decode_run<B, Scale>(run, codes[k / Scale::BLOCK_K]);
    };
    return interleave_rows(row(consumer.upper_row()), row(consumer.upper_row() + 8));
  }
};

// The same for packed weights.
template <class C>
struct PackedWeights {
  using B = typename C::B;
  static constexpr int RUN = C::Store::RUN;
  static constexpr bool MIXES = RUN != C::LOADED_RUN;
  using Reader = StripReader<B, typename C::A, C::LINE_BYTES, MIXES>;
  using Bits = Array<typename Reader::Bits, 2>;

  const Params& p;
  const Ring<C>& ring;
  Reader reader;
  u32 record;  // of the upper row, in a stage

  DEVICE PackedWeights(const Consumer<C>& consumer)
      : p(consumer.p), ring(consumer.ring), reader(consumer.strip, consumer.lane) {
    record = C::records_offset(p) + (consumer.strip >> C::GATED) * p.records.strip_bytes;
    if (C::GATED && !MIXES) record += consumer.strip % 2 * C::HALF_RECORDS;
#pragma unroll
    for (int i = 0; B::NORMALIZES && i < 2; ++i) {
      const int place = min(consumer.tile.row + consumer.upper_row() + 8 * i, p.n - 1);
      reader.inverses[i] = inverse_factor(consumer.tile.of_tile(p.records), weight_row<RUN>(p.epilogue.gate, place));
    }
  }

  DEVICE Bits fetch(int stage, int, int slice) const {
    const u8 *lines = ring.stage(stage) + C::COLUMN_BYTES, *upper = ring.stage(stage) + record + slice * p.next_record;
    const u8* lower = upper + MIXES * C::HALF_RECORDS;
    const auto first = reader.fetch(p.records, lines, upper, lower, 2 * slice);
    return {first, reader.fetch(p.records, lines, upper, lower, 2 * slice + 1, &first)};
  }

  DEVICE Array<Fragments, 2> decode(const Bits& bits) const {
    return {reader.decode(p.records, bits[0], 0), reader.decode(p.records, bits[1], 1)};
  }
};

// The weights are decoded into wgmma's register operand. One set of registers is filled while the other is multiplied.
// Decoding for one instruction at a time is up to 10% slower, and making the consumers alternate gains nothing.
struct DecodingLoop {
  template <class C, int N>
  static DEVICE void run(Consumer<C>& consumer, Floats<N>& sums) {
    using Weights = Choose<C::PACKED, PackedWeights<C>, RawWeights<C>>;
    const Weights source{consumer};
    const int steps = consumer.steps();
    int previous = 0;
    Array<Fragments, 2> even, odd;
    const auto multiply = [&](Array<Fragments, 2>& weights, const typename Weights::Bits& bits, int stage, int slice) {
      weights = source.decode(bits);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u64 tokens = wgmma_descriptor(consumer.place_of(stage)) + slice * C::WIDTH * 128 / 16 + 2 * i;
        wgmma<typename C::A>(sums, weights[i / 2][i % 2], tokens);
      }
      wgmma_commit();
      wgmma_wait<1>();
    };
    const auto one_step = [&](Array<Fragments, 2>& weights, int step) {
      constexpr bool FETCHES_BOTH =
          C::DEPTH == 2 && C::WIDTH <= (C::Scheduler::GROUPED ? 32 : 128);  // the widest have no registers for that
      const int stage = consumer.acquire();
      const auto first = source.fetch(stage, step, 0), second = FETCHES_BOTH ? source.fetch(stage, step, 1) : first;
      multiply(weights, first, stage, 0);
      if (step > 0) consumer.release(previous);
      if (C::DEPTH == 2) multiply(odd, FETCHES_BOTH ? second : source.fetch(stage, step, 1), stage, 1);
      previous = stage;
    };
    sums = {};
    pin(sums);
    // A copy of the step for an odd last one saves up to 3%. It is slow to compile with microscaled weights, and the
    // widest tiles have no registers for it. A grouped product has an even number of slices.
    constexpr bool IS_EVEN = C::DEPTH == 2 || C::Scheduler::GROUPED;
    constexpr bool HAS_COPY = !IS_EVEN && C::PACKED && C::WIDTH <= 192;
#pragma unroll 1
    for (int step = 0; step + HAS_COPY < steps; step += 2 / C::DEPTH) {
      one_step(even, step);
      if (!IS_EVEN && !HAS_COPY && step + 1 == steps) break;
      if (C::DEPTH == 1) one_step(odd, step + 1);
      // ptxas gives each copy of this loop registers of its own for what is in flight at the loop's edge.
      if (C::Scheduler::GROUPED && C::WIDTH != 16 && C::WIDTH != 128) wgmma_wait<0>();
    }
    if (HAS_COPY && steps % 2) one_step(even, steps - 1);
    wgmma_wait<0>();
    pin(sums);
    consumer.release(previous);
  }
};

// wgmma's width is a constant, and columns past a tile's end cost as much time and power as real ones. So this has a
// copy of `Loop` for every GRAIN of the last RANGE columns, and runs the narrowest that covers the tile.
template <class Loop, int GRAIN, int RANGE = 32>
struct Trimmed {
  template <int CUT = 0, class C>
  static DEVICE void run(Consumer<C>& consumer, typename C::Sums& sums) {
    constexpr int COLUMNS = C::WIDTH - CUT;
    if constexpr (CUT + GRAIN < RANGE) {
      if (consumer.tile.columns() <= COLUMNS - GRAIN) return run<CUT + GRAIN>(consumer, sums);
    }
    Loop::run(consumer, reinterpret_cast<Floats<COLUMNS / 2>&>(sums));
  }
};

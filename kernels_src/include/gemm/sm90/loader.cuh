// A loader fills the ring, with two warps. Each runs at several clocks an instruction, so their loops must be short.
#pragma once
#include "gemm/sm90/pipeline.cuh"

// This block's part in loading one operand of a tile.
template <class C, bool IS_WEIGHTS>
struct OperandLoader {
  static constexpr bool IS_ROWS = IS_WEIGHTS == C::SWAP;
  static constexpr int LINE_ROWS = IS_WEIGHTS ? C::LINE_ROWS : 1;
  static constexpr int LINE_BYTES = IS_WEIGHTS ? C::LINE_BYTES : 128;
  static constexpr int RUN = IS_WEIGHTS ? C::LOADED_RUN : 0;
  static constexpr bool HAS_RECORDS = IS_WEIGHTS && C::HALF_RECORDS;
  static constexpr int BOXES = IS_WEIGHTS ? 1 : C::DEPTH;
  // The maps count bytes along K, but for that of strips, which counts 8-byte words to stay within the limit on a box.
  static constexpr int STEP_X = LINE_ROWS > 1 ? LINE_BYTES / 8 : LINE_BYTES * BOXES;

  const TensorMap* map;
  bool multicast, has_lines;
  int x, y, offset;
  int bytes;  // that a stage gets, from this block and any other
  // Each block loads all its own records, as 8-byte words. With a gate, those of the up rows are a second box.
  int record_x, first_step;

  DEVICE OperandLoader(const Params& p, const typename C::Scheduler& tile)
      : multicast(tile.shares(p, IS_ROWS ? SAME_ROWS : SAME_COLUMNS)) {
    const int lines = u32(IS_ROWS ? C::tile_rows(p) : C::tile_columns(p)) / LINE_ROWS;
    const int first = u32(IS_ROWS ? tile.row : tile.column) / LINE_ROWS;
    const int box = lines >> multicast, skipped = multicast ? tile.rank * box : 0;
    int end = IS_WEIGHTS ? ceil_div(u32(p.n), LINE_ROWS) : tile.token_end();
    // A group's tokens may end anywhere, so they come in whole boxes.
    if (!IS_WEIGHTS && C::Scheduler::GROUPED) end = first + (end - first > box ? lines : box);
    const Boxes& boxes = IS_WEIGHTS ? p.b : p.a;
    x = tile.first_step * STEP_X, y = first + skipped;
    offset = (IS_ROWS ? C::COLUMN_BYTES : 0) + skipped * LINE_BYTES;
    bytes = min(max(end - first, 0), lines) * LINE_BYTES;
    has_lines = y < end;
    map = y + box <= end ? &boxes.whole : &boxes.last;
    if (IS_WEIGHTS) y += tile.group * p.groups.lines_apart << C::GATED;
    if constexpr (RUN > 0) y = u32(y) / (2 * RUN / LINE_ROWS);
    bytes *= BOXES;
    if (HAS_RECORDS) {
      first_step = tile.first_step, bytes += p.record_bytes << C::GATED;
      record_x = (u32(tile.row) / STRIP_ROWS >> C::GATED) * (p.records.strip_bytes / 8) +
                 tile.group * int(p.groups.scales_bytes / 8);
    }
  }

  DEVICE void load(const Params& p, const Ring<C>& ring, int step, int stage) const {
    const u32 start = shared_address(ring.stage(stage)), barrier = ring.full(stage);
#pragma unroll
    for (int i = 0; i < BOXES; ++i) {
      const u32 destination = start + offset + i * C::WIDTH * 128, along = x + step * STEP_X + i * 128;
      if (has_lines && multicast) tma_load_multicast<(RUN > 0)>(destination, *map, along, y, barrier);
      if (has_lines && !multicast) tma_load<(RUN > 0)>(destination, *map, along, y, barrier);
    }
    if constexpr (HAS_RECORDS) {
      const u32 record = record_of<typename C::B>(p.records, (first_step + step) * C::DEPTH);
      const u32 destination = start + C::records_offset(p);
      const int to_up = u32(p.epilogue.gate.up_row) / STRIP_ROWS * (p.records.strip_bytes / 8);
      tma_load(destination, p.record_map, record_x, record, barrier);
      if (C::GATED) tma_load(destination + C::HALF_RECORDS, p.record_map, record_x + to_up, record, barrier);
    }
  }

  DEVICE void prefetch(int step) const {
    if (has_lines) tma_prefetch_l2<(RUN > 0)>(*map, x + step * STEP_X, y);
  }
};

// The scales that one lane copies of one operand's tile: COUNT of them, one for each SPAN rows, dealt to lanes in turn.
// With a RUN, gate rows and up rows take turns. The host has seen to it that a tile's scales lie within 2^31 bytes.
template <int COUNT, int RUN, int SPAN = 1>
struct LaneScales {
  static constexpr int ROUNDS = ceil_div(COUNT, 32);

  const u8* first;
  int offsets[ROUNDS ? ROUNDS : 1];
  int rounds;  // Rows past the end are left as they are, and never stored.

  DEVICE LaneScales(const Scales& scales, const Gate& gate, int corner, int end, int lane) {
    const int row = corner + (RUN && SPAN > 1 ? lane / 2 * 2 * SPAN + lane % 2 * RUN : lane * SPAN);
    first = scale_row(scales, weight_row<RUN>(gate, row));
    rounds = (end - row + 32 * SPAN - 1) / (32 * SPAN);
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) {
      offsets[i] =
          i * int(scales.band_stride) + (row / 32 % 4 + i) / 4 * int(scales.tile_stride - 4 * scales.band_stride);
      if (RUN) offsets[i] = scale_row(scales, weight_row<RUN>(gate, row + 32 * i)) - first;
    }
    static_assert(SPAN == 1 || ROUNDS == 1, "those offsets step by 32 rows");
  }

  DEVICE void copy_word(const Scales& scales, int word, u32* destination) const {
    const u8* source = first + i64(word) * scales.word_stride;
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) cp_async_4(shared_address(destination + 32 * i), source + offsets[i], i < rounds);
  }

  DEVICE void gather_word(const Scales& scales, int word, u32* destination) const {
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) {
      if (i < rounds) destination[32 * i] = gather_scale_word(scales, first + offsets[i], word);
    }
  }
};

// One warp moves both operands by TMA, and the other copies their block scales, in any layout.
template <class C>
struct TmaLoader {
  using Scheduler = typename C::Scheduler;
  using Store = typename C::Store;
  static constexpr int ARRIVALS = 1 + 32 * C::SCALED;  // on a stage's full barrier
  static constexpr bool USES_CP_ASYNC = false;         // for an operand of wgmma, which then needs a fence

  static DEVICE void prefetch_maps(const Params& p) {
    prefetch_tensormap(p.b_has_whole ? p.b.whole : p.b.last);
    if (C::HALF_RECORDS) prefetch_tensormap(p.record_map);
    if (!C::Loader::USES_CP_ASYNC) prefetch_tensormap(p.a_has_whole ? p.a.whole : p.a.last);
  }

  static DEVICE void run(const Params& p, const Ring<C>& ring, int warp, int lane) {
    if (warp == 1) {
      if constexpr (C::SCALED) load_scales(p, ring, lane);
      Store::leave(p);
    } else if (WHOLE_WARP || elect_one()) {
      load_operands(p, ring);
    }
  }

 protected:
  // One lane issues the loads. It has uniform registers, which are quicker, only if the others have exited or are
  // running with it. After setmaxnreg they cannot exit alone, so the whole warp then stays.
  static constexpr bool WHOLE_WARP = Store::HAS_STORE_WARPS;
  static DEVICE bool leads() { return !WHOLE_WARP || elect_one(); }

  // Of the blocks that will read the same weights, those with the first tokens fetch them.
  static DEVICE bool prefetches(const Params& p, const Scheduler& tile, const OperandLoader<C, true>& weights) {
    return C::SWAP ? tile.column < C::tile_columns(p) << weights.multicast
                   : tile.row < C::tile_rows(p) << weights.multicast;
  }

  static DEVICE void begin(const Params& p) {
    wait_for_inputs(p);
    if (!p.late_trigger) griddep_launch_dependents();
  }

  static DEVICE void end(const Params& p, const Ring<C>& ring, Cursor cursor) {
    if (p.independent) griddep_wait();  // Later kernels wait for this one alone, and need the other part's outputs too.
    if (p.late_trigger) griddep_launch_dependents();
    Store::leave(p);
    // This block must not exit while the other one of its pair can still arrive on its barriers.
#pragma unroll 1
    for (int i = 0; Scheduler::is_paired(p) && i < ring.stages; ++i, cursor.advance(ring.stages)) {
      ring.wait_until_empty(cursor);
    }
  }

 private:
  static DEVICE void load_operands(const Params& p, const Ring<C>& ring) {
    Scheduler tile(p);
    OperandLoader<C, true> weights(p, tile);
    OperandLoader<C, false> tokens(p, tile);
    const auto start_stage = [&](int step, int stage) {
      mbarrier_arrive_expect_tx(ring.full(stage), weights.bytes + tokens.bytes);
      weights.load(p, ring, step, stage);
    };

    int started = p.early ? min(ring.stages, tile.steps) : 0;
#pragma unroll 1
    for (int step = 0; step < started; ++step) {
      if (leads()) start_stage(step, step);
    }
    if (prefetches(p, tile, weights)) {
#pragma unroll 1
      for (int step = started; step < min(started + p.prefetch, tile.steps); ++step) {
        if (leads()) weights.prefetch(step);
      }
    }
    begin(p);

    Cursor cursor;
    while (true) {
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step, cursor.advance(ring.stages)) {
        if (step >= started) ring.wait_until_empty(cursor);
        if (leads()) {
          if (step >= started) start_stage(step, cursor.stage);
          tokens.load(p, ring, step, cursor.stage);
          Store::note_step_loaded(ring);
        }
      }
#pragma unroll 1
      for (int i = 0; i < Store::borrowed_stages(p); ++i, cursor.advance(ring.stages)) {
        ring.wait_until_empty(cursor);
        if (leads()) Store::fill_borrowed(p, ring, tile, i, cursor.stage);
      }
      if (!tile.next()) break;
      started = 0, weights = {p, tile}, tokens = {p, tile};
    }
    end(p, ring, cursor);
  }

  static DEVICE void load_scales(const Params& p, const Ring<C>& ring, int lane) {
    using Scale = typename C::Scale;
    // In large FP8 tiles this warp waits for its copies and arrives a step late, which is quicker there than having the
    // copies arrive. A consumer may then hold one stage and wait for a second, whose scales wait for room in a third.
    constexpr bool ARRIVES_LATE = Store::WHOLE_TILES && !Scale::MICRO;
    constexpr int COLUMN_SCALES = C::HAS_COLUMN_SCALES * ceil_div(C::WIDTH, Scale::SPAN);
    Scheduler tile(p);
    Cursor cursor;
    // Of each 16 columns, the four that one consumer thread has lie together, so that one load reads them.
    const int shuffled = lane & 17 | (lane & 6) << 1 | (lane & 8) >> 2;
    const int column_place = MAX_TILE_ROWS + (Scale::SPAN == 1 ? shuffled - lane : 0);
    int previous = 0;
    const auto arrive = [&](int stage) { mbarrier_arrive(ring.full(stage)); };
    wait_for_inputs(p);
    do {
      const Scales& of_weights = tile.of_tile(p.b_scales);
      const Scales &of_rows = C::SWAP ? of_weights : p.a_scales, &of_columns = C::SWAP ? p.a_scales : of_weights;
      const int row_end = min(C::SWAP ? p.n : tile.token_end(), tile.row + C::tile_rows(p));
      const int column_end = min(C::SWAP ? tile.token_end() : p.n, tile.column + C::tile_columns(p));
      const Gate& gate = p.epilogue.gate;
      const LaneScales<MAX_TILE_ROWS, C::SWAP * C::LOADED_RUN> rows(of_rows, gate, tile.row, row_end, lane);
      const LaneScales<COLUMN_SCALES, !C::SWAP * C::LOADED_RUN, Scale::SPAN> columns(of_columns, gate, tile.column,
                                                                                     column_end, lane);
#pragma unroll 1
      for (u32 step = tile.first_step; step < tile.first_step + tile.steps; ++step, cursor.advance(ring.stages)) {
        const int word = step / (Scale::WORD_K / C::STEP_K);
        u32* words = ring.scale_words(cursor.stage) + lane;
        ring.wait_until_empty(cursor);
        const bool whole = !Scale::MICRO || word < of_rows.whole_words;
        if (whole) {
          rows.copy_word(of_rows, word, words);
          columns.copy_word(of_columns, word, words + column_place);
        } else {
          rows.gather_word(of_rows, word, words);
        }
        if constexpr (ARRIVES_LATE) {
          cp_async_commit();
          cp_async_wait<1>();
          if (step > tile.first_step) arrive(previous);
          previous = cursor.stage;
        } else if (whole) {
          cp_async_mbarrier_arrive(ring.full(cursor.stage));
        } else {
          arrive(cursor.stage);
        }
      }
      if constexpr (ARRIVES_LATE) {
        cp_async_wait<0>();
        arrive(previous);
      }
#pragma unroll 1
      for (int i = 0; i < Store::borrowed_stages(p); ++i, cursor.advance(ring.stages)) {
        ring.wait_until_empty(cursor);
        arrive(cursor.stage);
      }
    } while (tile.next());
    cp_async_commit();
    cp_async_wait<0>();
  }
};

// For operands with no block scales, each of which has a warp. A small tile's step is over before one warp could ask
// for both.
template <class C>
struct TwinTmaLoader : TmaLoader<C> {
  using Base = TmaLoader<C>;
  using Store = typename C::Store;
  static constexpr int ARRIVALS = 2;
  static_assert(!C::SCALED);

  static DEVICE void run(const Params& p, const Ring<C>& ring, int warp, int) {
    if (!Base::WHOLE_WARP && !elect_one()) return;
    typename C::Scheduler tile(p);
    if (warp == 0) {
      const OperandLoader<C, true> weights(p, tile);
      if (!p.early) {
#pragma unroll 1
        for (int step = 0; Base::prefetches(p, tile, weights) && step < min(p.prefetch, tile.steps); ++step) {
          if (Base::leads()) weights.prefetch(step);
        }
        wait_for_inputs(p);
      }
      load_tiles(p, ring, tile, weights);
      Store::leave(p);
    } else {
      const OperandLoader<C, false> tokens(p, tile);
      Base::begin(p);
      Base::end(p, ring, load_tiles(p, ring, tile, tokens));
    }
  }

 private:
  // The tokens' warp also serves the epilogue, since it never runs ahead of the preceding kernel.
  template <bool IS_WEIGHTS>
  static DEVICE Cursor load_tiles(const Params& p, const Ring<C>& ring, typename C::Scheduler& tile,
                                  OperandLoader<C, IS_WEIGHTS> operand) {
    for (Cursor cursor;; operand = {p, tile}) {
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step, cursor.advance(ring.stages)) {
        ring.wait_until_empty(cursor);
        if (Base::leads()) {
          mbarrier_arrive_expect_tx(ring.full(cursor.stage), operand.bytes);
          operand.load(p, ring, step, cursor.stage);
          if (!IS_WEIGHTS) Store::note_step_loaded(ring);
        }
      }
#pragma unroll 1
      for (int i = 0; i < Store::borrowed_stages(p); ++i, cursor.advance(ring.stages)) {
        ring.wait_until_empty(cursor);
        if (Base::leads())
          IS_WEIGHTS ? mbarrier_arrive(ring.full(cursor.stage)) : Store::fill_borrowed(p, ring, tile, i, cursor.stage);
      }
      if (!tile.next()) return cursor;
    }
  }
};

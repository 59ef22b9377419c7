// The Hopper GEMM: sum[m, n] = a[m, :] . b[n, :], on wgmma, fed by a ring of TMA stages.
//
//   warps 0-7    two consumer warpgroups, each with 64 rows of the tile (hopper/main_loops.cuh), then the epilogue
//   warp 8       loads the operands
//   warp 9       copies block scales, in any layout, into the same stages
//   warps 10-11  one slab thread for each consumer, in the wide form only
//
// It has three forms, each with an epilogue of its own.
//   wide    For many tokens. Blocks are persistent, pairs of them share their columns by multicast, and the output
//           leaves by TMA (hopper/slabs.cuh).
//   narrow  For few. A tile has 128 weight rows, and a cluster splits its K (hopper/split_k.cuh).
//   flat    For few, if one wave of tiles with only WIDTH weight rows covers N. K is not split (hopper/direct.cuh).
#include "hopper/direct.cuh"
#include "hopper/main_loops.cuh"
#include "hopper/slabs.cuh"
#include "hopper/split_k.cuh"

enum Warp { PRODUCER = 8, SCALE_COPIER, FIRST_SLAB_THREAD };

// In the flat form, up to 64 tokens leave nothing for the second.
template <class C>
DEVICE int consumers(const Params& p) {
  return C::FLAT && p.m <= 64 ? 1 : 2;
}

// Other blocks may fill that buffer as soon as this one has started. Every warp arrives and waits on the cluster's
// barrier for that, the consumers before they send their sums and the others at their end.
template <class C>
DEVICE bool has_sums_buffer(const Params& p) {
  return C::NARROW && p.own_slabs;
}

// A warp initialises one barrier at a time, however many lanes ask, so each consumer warp takes a few.
template <class C>
DEVICE void init_barriers(const Params& p, const Shared<C>& shared, int warp) {
  static_assert(MAX_STAGES == 2 * MAX_SLABS && MAX_SLABS == CONSUMER_THREADS / 32);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    mbarrier_init(shared.full(2 * warp + i), 1 + 32 * C::SCALED);
    mbarrier_init(shared.empty(2 * warp + i),
                  4 * consumers<C>(p) * (C::OWN_RELEASES + (C::WIDE && p.cluster.value == 2)));
    if constexpr (C::WIDE) {
      const Slabs<C> slabs{p, shared};
      mbarrier_init(slabs.free_barrier(i, warp), 1);
      mbarrier_init(slabs.ready_barrier(i, warp), 4);
    }
  }
  if (warp == 0 && C::WIDE) shared.barriers->steps_loaded = 0;
  if (warp == 0 && !C::WIDE) mbarrier_init(shared_address(&shared.barriers->partials), 1);
  fence_mbarrier_init();
}

// This block's part in loading one operand of a tile.
template <class C, bool IS_WEIGHTS>
struct Feed {
  static constexpr bool IS_ROWS = IS_WEIGHTS == C::SWAP;
  static constexpr int LINE_ROWS = IS_WEIGHTS && C::PACKED ? Packed::ROWS : 1;
  static constexpr int LINES = IS_ROWS ? TILE_ROWS / LINE_ROWS : C::WIDTH;
  static constexpr int LINE_BYTES = IS_ROWS ? C::ROW_BYTES / LINES : 128;
  // The maps count bytes along K, but for Packed's, which counts 8-byte words to stay within the limit on a box.
  static constexpr int STEP_X = LINE_ROWS > 1 ? LINE_BYTES / 8 : LINE_BYTES;

  const TensorMap* map;
  bool multicast, has_lines;
  int x, y, offset;
  int bytes;  // that a stage gets, from this block and any other

  DEVICE Feed(const Params& p, const Schedule<C>& tile) : multicast(!IS_ROWS && tile.multicast()) {
    const int first = (IS_ROWS ? tile.row : tile.column) / LINE_ROWS, end = (IS_WEIGHTS ? p.n : p.m) / LINE_ROWS;
    const int box = LINES >> multicast, skipped = multicast ? tile.rank * box : 0;
    const Boxes& boxes = IS_WEIGHTS ? p.b : p.a;
    x = tile.first_step * STEP_X, y = first + skipped;
    offset = IS_ROWS ? C::COLUMN_BYTES : skipped * LINE_BYTES;
    bytes = min(max(end - first, 0), LINES) * LINE_BYTES;
    has_lines = y < end;
    map = y + box <= end ? &boxes.whole : &boxes.last;
  }

  DEVICE void load(const Shared<C>& shared, int step, int stage) const {
    const u32 destination = shared_address(shared.stage(stage)) + offset;
    if (has_lines && multicast) tma_load_multicast(destination, *map, x + step * STEP_X, y, shared.full(stage));
    if (has_lines && !multicast) tma_load(destination, *map, x + step * STEP_X, y, shared.full(stage));
  }

  DEVICE void prefetch(int step) const {
    if (has_lines) tma_prefetch_l2(*map, x + step * STEP_X, y);
  }
};

// One lane issues the loads. It has uniform registers, which are quicker, only if the others have exited or are running
// with it. After setmaxnreg they cannot exit alone, so in the wide form the whole warp comes here.
template <class C>
DEVICE void produce(const Params& p, const Shared<C>& shared) {
  Schedule<C> tile(p);
  const auto leads = [] { return !C::WIDE || elect_one(); };
  Feed<C, true> weights(p, tile);
  Feed<C, false> tokens(p, tile);
  const auto start_stage = [&](int step, int stage) {
    mbarrier_arrive_expect_tx(shared.full(stage), weights.bytes + tokens.bytes);
    weights.load(shared, step, stage);
  };

  int started = p.early ? min(shared.stages, tile.steps) : 0;
#pragma unroll 1
  for (int step = 0; step < started; ++step) {
    if (leads()) start_stage(step, step);
  }
  // Of the blocks that will read the same weights, those with the first tokens fetch them.
  if (C::SWAP ? tile.column == 0 : tile.row < TILE_ROWS << tile.multicast()) {
#pragma unroll 1
    for (int step = started; step < min(started + p.prefetch, tile.steps); ++step) {
      if (leads()) weights.prefetch(step);
    }
  }
  griddep_wait();
  if (!p.late_trigger) griddep_launch_dependents();

  Cursor cursor;
  const auto wait_until_empty = [&] { mbarrier_wait(shared.empty(cursor.stage), cursor.phase ^ 1); };
  do {
    if (C::WIDE) weights = {p, tile}, tokens = {p, tile};
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, cursor.advance(shared.stages)) {
      if (step >= started) wait_until_empty();
      if (leads()) {
        if (step >= started) start_stage(step, cursor.stage);
        tokens.load(shared, step, cursor.stage);
        if (C::WIDE) atomicAdd(&shared.barriers->steps_loaded, 1);
      }
    }
    started = 0;
    if constexpr (C::WIDE) {
      const Slabs<C> slabs{p, shared};
#pragma unroll 1
      for (int slab = 0; slab < slabs.borrowed(); slab += C::STAGE_SLABS, cursor.advance(shared.stages)) {
        wait_until_empty();
        if (leads()) slabs.fill_stage(tile, slab, cursor.stage);
      }
    }
  } while (tile.next());
  if (p.late_trigger) griddep_launch_dependents();
  if (has_sums_buffer<C>(p)) cluster_wait();

  // This block must not exit while the other one can still arrive on its barriers.
#pragma unroll 1
  for (int i = 0; tile.multicast() && i < shared.stages; ++i, cursor.advance(shared.stages)) wait_until_empty();
}

// One warp alone runs at several clocks an instruction, so this loop has to stay short.
template <class C>
DEVICE void copy_scales(const Params& p, const Shared<C>& shared, int lane) {
  using Scale = typename C::Scale;
  const Scales& of_rows = C::SWAP ? p.b_scales : p.a_scales;
  const Scales& of_columns = C::SWAP ? p.a_scales : p.b_scales;
  Schedule<C> tile(p);
  Cursor cursor;
  // Of each 16 columns, the four that one consumer thread has lie together, so that one load reads them.
  const int shuffled = lane & 17 | (lane & 6) << 1 | (lane & 8) >> 2;
  const int column_place = TILE_ROWS + (SAME<Scale, Fp32Scale> ? shuffled - lane : 0);
  int previous = 0;
  const auto arrive = [&](int stage) { mbarrier_arrive(shared.full(stage)); };
  griddep_wait();
  do {
    // A lane takes the same row of each band of 32. Rows past the end are left as they are, and never stored.
    const int first_column = tile.column + (SAME<Scale, Fp32TileScale> ? 128 * lane : lane);
    const u8* rows = scale_row(of_rows, tile.row + lane);
    const u8* columns = scale_row(of_columns, first_column);
    const int rows_left = tile.rows() - tile.row - lane;
    const int columns_left = min(tile.columns(), tile.column + C::WIDTH) - first_column;
#pragma unroll 1
    for (u32 step = tile.first_step; step < tile.first_step + tile.steps; ++step, cursor.advance(shared.stages)) {
      const int word = step / (Scale::WORD_K / C::STEP_K);
      u32* words = shared.scale_words(cursor.stage) + lane;
      mbarrier_wait(shared.empty(cursor.stage), cursor.phase ^ 1);
      const bool whole = !Scale::MICRO || word < of_rows.whole_words;
      if (whole) {
        const u8* source = rows + i64(word) * of_rows.word_stride;
#pragma unroll
        for (int i = 0; i < TILE_ROWS / 32; ++i, source += of_rows.band_stride) {
          cp_async_4(shared_address(words + 32 * i), source, 32 * i < rows_left);
        }
        source = columns + i64(word) * of_columns.word_stride;
#pragma unroll
        for (int i = 0; i < ceil_div(C::COLUMN_SCALES, 32); ++i, source += of_columns.band_stride) {
          if (i == 4) source += of_columns.tile_stride - 4 * of_columns.band_stride;
          cp_async_4(shared_address(words + column_place + 32 * i), source, 32 * i < columns_left);
        }
      } else {
#pragma unroll 2
        for (int i = 0; i < TILE_ROWS / 32; ++i) {
          if (32 * i < rows_left) words[32 * i] = gather_scale_word(of_rows, rows + i * of_rows.band_stride, word);
        }
      }
      if constexpr (C::LATE_SCALES) {
        cp_async_commit();
        cp_async_wait<1>();
        if (step > 0) arrive(previous);
        previous = cursor.stage;
      } else if (whole) {
        cp_async_mbarrier_arrive(shared.full(cursor.stage));
      } else {
        arrive(cursor.stage);
      }
    }
    cp_async_commit();
    cp_async_wait<0>();
    if (C::LATE_SCALES) arrive(previous);
    if constexpr (C::WIDE) {
#pragma unroll 1
      for (int slab = 0; slab < Slabs<C>{p, shared}.borrowed(); slab += C::STAGE_SLABS, cursor.advance(shared.stages)) {
        mbarrier_wait(shared.empty(cursor.stage), cursor.phase ^ 1);
        arrive(cursor.stage);
      }
    }
  } while (tile.next());
}

template <class C>
DEVICE void consume(const Params& p, const Shared<C>& shared, u32 consumer) {
  Schedule<C> tile(p);
  Cursor cursor;
  MainLoop<C> main_loop{shared, tile, cursor, consumer};
  typename C::Sums sums;
  griddep_wait();
  if constexpr (C::WIDE) {
    const Slabs<C> slabs{p, shared};
    u32 parity = 0;
    do {
      const auto terms = slabs.load_terms(tile);
      main_loop.run(sums);
      slabs.finish(sums, terms, cursor, parity);
      parity ^= 1;
    } while (tile.next());
  } else if constexpr (C::FLAT) {
    const DirectStore<C> epilogue(p, tile);
    main_loop.run(sums);
    epilogue.finish(sums);
  } else {
    SplitK<C> epilogue{p, shared, tile};
    epilogue.prepare();
    main_loop.run(sums);
    epilogue.finish(sums);
  }
}

// Up to 64 tokens wide, two narrow blocks fit an SM, so the next kernel can load its weights beside this one.
template <class A, class B, class Scale, int WIDTH, Form FORM, bool PROMOTE>
__global__ void __launch_bounds__(FORM == WIDE_FORM ? 384 : 320, FORM == NARROW_FORM && WIDTH <= 64 ? 2 : 1)
    gemm_wgmma(const __grid_constant__ Params p) {
  using C = Config<A, B, Scale, WIDTH, FORM, PROMOTE>;
  extern __shared__ __align__(1024) u8 memory[];
  const Shared<C> shared(memory, p.own_slabs);
  // The shuffle tells the compiler that a whole warp has one value, so that it can use uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  if (warp < PRODUCER && elect_one()) init_barriers(p, shared, warp);
  if (warp == PRODUCER && elect_one()) {
    prefetch_tensormap(p.b_has_whole ? p.b.whole : p.b.last);
    prefetch_tensormap(p.a_has_whole ? p.a.whole : p.a.last);
  }
  __syncthreads();
  if (C::WIDE && p.cluster.value == 2) cluster_arrive_relaxed(), cluster_wait();
  if (has_sums_buffer<C>(p)) cluster_arrive_relaxed();

  if (warp < PRODUCER) {
    if (C::WIDE) setmaxnreg_inc<232>();
    if (warp / 4 < consumers<C>(p)) consume(p, shared, warp / 4);
  } else {
    if (C::WIDE) setmaxnreg_dec<40>();
    if (warp == PRODUCER) {
      if (C::WIDE || elect_one()) produce(p, shared);
    } else if (warp == SCALE_COPIER) {
      if constexpr (C::SCALED) copy_scales(p, shared, lane);
      if (has_sums_buffer<C>(p)) cluster_wait();
    } else if constexpr (C::WIDE) {
      griddep_wait();
      if (elect_one()) Slabs<C>{p, shared}.move(warp - FIRST_SLAB_THREAD);
    }
  }
}

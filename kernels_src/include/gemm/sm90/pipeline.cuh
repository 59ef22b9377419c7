// The ring of stages in shared memory, which a loader fills and the consumers empty.
#pragma once
#include "gemm/sm90/params.cuh"

constexpr int MAX_STAGES = 16;
constexpr int MAX_SUBTILES = 8;

struct Barriers {
  u64 full[MAX_STAGES];                // the stage has landed
  u64 empty[MAX_STAGES];               // every consumer that got it has read it
  u64 subtile_free[2][MAX_SUBTILES];   // TmaEpilogue: a buffer holds its addend, or at least nothing still to be stored
  u64 subtile_ready[2][MAX_SUBTILES];  // TmaEpilogue: the consumer has written the subtile
  u64 partials;                        // SplitKEpilogue: every block's sums have arrived
  u32 steps_loaded, padding;           // TmaEpilogue: the loader's progress, by which the store threads pace themselves
};

// A place in the ring. Consumers wait for `phase`, and loaders for the one before it.
struct Cursor {
  int stage = 0;
  u32 phase = 0;

  DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }

  DEVICE void advance(int stages, int count) {
    if ((stage += count) >= stages) stage -= stages, phase ^= 1;
  }
};

// Shared memory is the stages, the epilogue's buffers, the scale words and the barriers.
template <class C>
struct Ring {
  // A consumer warp's arrivals on its own block's empty barrier. Racecheck follows a read of the scales only to the
  // arrival of the lane that made it, so with scales every lane arrives.
  static constexpr int OWN_RELEASES = C::SCALED ? 32 : 1;

  u8* base;
  int stages, stage_bytes;
  Barriers* barriers;
  u32* scales;

  DEVICE Ring(const Params& p, u8* memory)
      : base(memory),
        stages(p.stages),
        stage_bytes(C::Store::WHOLE_TILES ? C::template STAGE_BYTES<2> : p.stage_bytes),
        barriers(reinterpret_cast<Barriers*>(memory + dynamic_shared_bytes()) - 1),
        scales(reinterpret_cast<u32*>(barriers) - stages * C::SCALE_WORDS) {}

  DEVICE u8* stage(int i) const { return base + i * stage_bytes; }
  DEVICE u8* buffers() const { return stage(stages); }
  DEVICE u32* scale_words(int i) const { return scales + i * C::SCALE_WORDS; }
  DEVICE u32 full(int i) const { return shared_address(barriers->full + i); }
  DEVICE u32 empty(int i) const { return shared_address(barriers->empty + i); }
  DEVICE void wait_until_empty(const Cursor& cursor) const { mbarrier_wait(empty(cursor.stage), cursor.phase ^ 1); }

  // A warp initialises one barrier at a time, however many lanes ask, so each consumer warp takes two stages.
  DEVICE void init_barriers(const Params& p, int warp) const {
    static_assert(MAX_STAGES == 2 * CONSUMER_THREADS / 32);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      mbarrier_init(full(2 * warp + i), C::Loader::ARRIVALS);
      mbarrier_init(empty(2 * warp + i), 4 * C::row_groups(p) * (OWN_RELEASES + C::Scheduler::is_paired(p)));
    }
  }
};

// What the kernel asks of every epilogue, with the answers of one that has no part outside the consumers.
// A consumer also constructs it from (p, ring, tile, tiles done) before the main loop, and calls its `finish` after.
template <class C>
struct PlainEpilogue {
  static constexpr bool WHOLE_TILES = false;     // whether a tile has MAX_TILE_ROWS rows, and WIDTH columns unless SWAP
  static constexpr bool ADDS_CONSUMERS = false;  // whether it can add up two consumers' sums for the same rows
  static constexpr bool HAS_STORE_WARPS = false;
  static constexpr int BLOCKS_PER_SM = 1;
  static constexpr int RUN = C::LOADED_RUN;  // in which it wants the sums of gate rows and up rows to alternate

  static DEVICE void init_barriers(const Ring<C>&, int warp) {}
  // Every warp calls `enter` at its start, and the loader's warps call `leave` at their end.
  static DEVICE void enter(const Params&) {}
  static DEVICE void leave(const Params&) {}
  static DEVICE void before_wait(const Params&, const typename C::Scheduler&) {}  // a consumer's, for its inputs
  static DEVICE void note_step_loaded(const Ring<C>&) {}
  // Stages that follow a tile's last K step, and that the loader fills for the epilogue.
  static DEVICE int borrowed_stages(const Params&) { return 0; }
  static DEVICE void fill_borrowed(const Params&, const Ring<C>&, const typename C::Scheduler&, int index, int stage) {}
};

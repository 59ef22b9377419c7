// What the warps of gemm_wgmma.cu agree on: the parameters, the tile's shape, shared memory and the order of tiles.
#pragma once
#include "gemm/decode.cuh"
#include "gemm/epilogue.cuh"
#include "hopper/tma.cuh"

// A division instruction is some 25 others, and the consumers would pay for several between two tiles.
struct Divisor {
  int value;
  i64 inverse;  // 2^62 / value + 1
};

DEVICE u32 operator/(u32 x, const Divisor& d) { return __umul64hi(u64(x) << 2, d.inverse); }

// A unit is one cluster's tile or tiles. They are numbered a band at a time, and down the rows within a band.
struct TileOrder {
  Divisor band_units;
  Divisor last_height;  // the last band's, in units
  int height_log2;      // the other bands'
  int full_bands;
  int units;
  int first_row;  // another launch has those before it
};

// The copy engine is slow to fill rows past a matrix's end with zeros. So the last, short box has a map of its own, and
// the rest of its tile keeps whatever was there. Those rows' sums are never stored.
struct Boxes {
  TensorMap whole, last;
};

struct Params {
  Boxes a, b;
  TensorMap addend, out;  // only in the wide form
  Scales a_scales, b_scales;
  Epilogue epilogue;
  TileOrder order;
  int m, n, k;
  int a_has_whole, b_has_whole;  // whether the operand fills a box, and so has that map
  Divisor cluster;               // blocks that share their columns (wide form), or that split K (narrow form)
  int own_slabs;     // pairs of 8 KB buffers beside the ring; the wide form needs one, and the narrow all or none
  int pace;          // K steps between a slab thread's transfers
  int early;         // whether the first weights load before the preceding kernel has finished
  int prefetch;      // further steps of them that go to L2 by then, which is safe for any weight
  int late_trigger;  // whether the next kernel starts only once this one has asked for all its data
};

constexpr int TILE_ROWS = 128;  // 64 for each of the two consumer warpgroups
constexpr int CONSUMER_THREADS = 256;
constexpr int MAX_STAGES = 16;
constexpr int SLAB_BYTES = 8192;
constexpr int MAX_SLABS = 8;

enum Form { WIDE_FORM, NARROW_FORM, FLAT_FORM };

// "Rows" and "columns" are wgmma's: TILE_ROWS rows of one operand meet WIDTH rows of the other.
template <class A_, class B_, class Scale_, int WIDTH_, Form FORM, bool PROMOTE_>
struct Config {
  using A = A_;
  using B = B_;
  using Scale = Scale_;
  static constexpr int WIDTH = WIDTH_;
  static constexpr bool WIDE = FORM == WIDE_FORM, NARROW = FORM == NARROW_FORM, FLAT = FORM == FLAT_FORM;
  static constexpr bool PROMOTE = PROMOTE_;

  static constexpr bool PACKED = SAME<B, Packed>;
  static constexpr bool DEQUANTISE = A::BITS == 16 && B::BITS < 16;
  static constexpr bool SWAP = DEQUANTISE || NARROW;  // whether the weights are the rows
  static constexpr int STEP_K = 128 * 8 / A::BITS;

  // A stage holds the columns' tile and then the rows'. Its scale words lie apart, those of the rows first.
  static constexpr int COLUMN_BYTES = WIDTH * 128;
  static constexpr int ROW_BYTES =
      PACKED ? TILE_ROWS / Packed::ROWS * 2 * Packed::BLOCK_BYTES : TILE_ROWS * STEP_K * B::BITS / 8;
  static constexpr int STAGE_BYTES = COLUMN_BYTES + ceil_div(ROW_BYTES, 1024) * 1024;
  static constexpr bool SCALED = !SAME<Scale, NoScale>;
  static constexpr int COLUMN_SCALES = SAME<Scale, Fp32TileScale> ? 2 : SAME<Scale, Fp32Scale> ? WIDTH : 0;
  static constexpr int SCALE_WORDS = SCALED ? TILE_ROWS + COLUMN_SCALES : 0;
  // In wide FP8 tiles the scale copier waits for its copies and arrives a step late. Elsewhere the copies arrive.
  static constexpr bool LATE_SCALES = WIDE && !DEQUANTISE;
  // A consumer may hold a stage while it waits for the next, whose late scales wait for room in a third.
  static constexpr int LEAST_STAGES = SCALED && LATE_SCALES ? 3 : 2;
  // A consumer warp's arrivals on its own block's empty barrier. Racecheck follows a read of the scales only to the
  // arrival of the lane that made it, so with scales every lane arrives.
  static constexpr int OWN_RELEASES = SCALED ? 32 : 1;
  static constexpr int STAGE_SLABS = STAGE_BYTES / (2 * SLAB_BYTES);  // a consumer's, in a borrowed stage

  using Sums = Floats<WIDTH / 2>;

  static DEVICE Epilogue epilogue(const Params& p) { return settle<A, B, Scale>(p.epilogue); }
};

struct Barriers {
  u64 full[MAX_STAGES];          // the stage has landed
  u64 empty[MAX_STAGES];         // every consumer that got it has read it
  u64 slab_free[2][MAX_SLABS];   // an own buffer holds its addend, or at least nothing still to be stored
  u64 slab_ready[2][MAX_SLABS];  // the consumer has written the slab
  u64 partials;                  // every rank's sums have arrived
  u32 steps_loaded, padding;     // the producer's progress, by which the slab threads pace themselves
};

// Shared memory is the ring, the own slab buffers, the scale words and the barriers. The ring takes what is left over.
template <class C>
struct Shared {
  u8* base;
  int stages;
  u32* scales;
  Barriers* barriers;

  DEVICE Shared(u8* memory, int own_slabs) : base(memory) {
    const u32 bytes = dynamic_shared_bytes() - u32(sizeof(Barriers));
    stages = min((bytes - 2 * own_slabs * SLAB_BYTES) / (C::STAGE_BYTES + 4 * C::SCALE_WORDS), MAX_STAGES);
    barriers = reinterpret_cast<Barriers*>(memory + bytes);
    scales = reinterpret_cast<u32*>(barriers) - stages * C::SCALE_WORDS;
  }

  DEVICE u8* stage(int i) const { return base + i * C::STAGE_BYTES; }
  DEVICE u32* scale_words(int i) const { return scales + i * C::SCALE_WORDS; }
  DEVICE u32 full(int i) const { return shared_address(barriers->full + i); }
  DEVICE u32 empty(int i) const { return shared_address(barriers->empty + i); }
};

// A place in the ring. Consumers wait for `phase`, and producers for the one before it.
struct Cursor {
  int stage = 0;
  u32 phase = 0;

  DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

// Every role walks the same tiles in the same order. A narrow or flat grid has a cluster for each tile.
template <class C>
struct Schedule {
  int rank, first_step, steps;
  int row, column;  // of the present tile's corner

  DEVICE explicit Schedule(const Params& p) : p(p) {
    const u32 first = blockIdx.x / p.cluster, all_steps = ceil_div(u32(p.k), C::STEP_K);
    rank = blockIdx.x - first * p.cluster.value;
    first_step = C::WIDE ? 0 : all_steps * rank / p.cluster;
    steps = C::WIDE ? all_steps : all_steps * (rank + 1) / p.cluster - first_step;
    move_to(first);
  }

  DEVICE int rows() const { return C::SWAP ? p.n : p.m; }
  DEVICE int columns() const { return C::SWAP ? p.m : p.n; }
  DEVICE bool multicast() const { return C::WIDE && p.cluster.value == 2; }

  DEVICE bool next() {
    if (!C::WIDE) return false;
    const u32 following = index + (gridDim.x >> multicast());
    if (following >= p.order.units) return false;
    move_to(following);
    return true;
  }

 private:
  const Params& p;
  u32 index;

  DEVICE void move_to(u32 unit) {
    const TileOrder& order = p.order;
    const u32 band = unit / order.band_units, within = unit - band * order.band_units.value;
    const bool full = !C::WIDE || band < order.full_bands;
    const u32 across = full ? within >> order.height_log2 : within / order.last_height;
    const u32 down = within - (full ? across << order.height_log2 : across * order.last_height.value);
    index = unit;
    row = ((((band << order.height_log2) + down) << multicast()) + (multicast() ? rank : 0)) * TILE_ROWS;
    if (C::WIDE) row += order.first_row;
    column = across * C::WIDTH;
  }
};

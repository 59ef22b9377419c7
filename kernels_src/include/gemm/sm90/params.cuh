// The parameters of gemm/wgmma.cu, and the shape of its tile.
//
// "Rows" and "columns" are wgmma's: 64 or 128 rows of one operand meet up to WIDTH rows of the other. The tokens are
// the rows, unless the operands are swapped.
#pragma once
#include "gemm/groups.cuh"
#include "ptx/tma.cuh"
#include "weights/reader.cuh"

// A unit is the tile, or the pair of tiles, that one cluster works on. Units are numbered a band of rows at a time, and
// down the rows within a band, so that those which run together share their operands in L2.
struct TileOrder {
  Divisor band_units;
  Divisor last_height;  // the last band's, in units
  int height_log2;      // the other bands'
  int full_bands;
  int units;
};

// The tensor maps of one matrix: for its whole boxes, and for a last, smaller one. TMA is slow to fill the rows past an
// operand's end with zeros, so the rest of that tile keeps whatever was there. Those rows' sums are never stored.
struct Boxes {
  TensorMap whole, last;
};

// The operand that the two blocks of a cluster have in common. Each loads half of it for both.
enum Multicast { NO_MULTICAST, SAME_COLUMNS, SAME_ROWS };

struct Params {
  Boxes a, b;
  Boxes addend, out;  // for TmaEpilogue
  TensorMap record_map;
  Scales a_scales, b_scales;
  Records records;
  Groups groups;
  Epilogue epilogue;
  float* planes;  // null, or where SplitKEpilogue leaves its sums for gemm/sum.cu: [gridDim.y, m, n rounded up to 4]
  TileOrder order;
  Divisor cluster;  // its number of blocks
  int m, n;
  int tile_rows, tile_columns;    // multiples of 8
  int row_groups;                 // of 64 rows, in a stage: 1 or 2
  int stages, stage_bytes;        // Tile::STAGE_BYTES of that many groups
  int steps, longer_splits;       // K steps of each split of K; the first few splits have one more
  int record_bytes, next_record;  // of a box of record_map, and to its second row; 0 if it has one
  int multicast;                  // a Multicast
  int a_has_whole, b_has_whole;   // whether the operand fills a box, and so has that map
  int buffers;                    // the epilogue's own, of BUFFER_BYTES each, beside the ring
  int pace;                       // K steps between the transfers of a TmaEpilogue's store thread
  int early;                      // whether the first weights load before the preceding kernel has finished
  int prefetch;                   // further steps of them that go to L2 by then, which is safe for any weight
  int late_trigger;               // whether the next kernel starts only once this one has asked for all its data
  int independent;                // whether the preceding kernel is another part of the same product
};

// Such a part started the present kernel only after all earlier ones had finished, and writes other outputs. So the two
// may overlap, as long as this one ends last.
DEVICE void wait_for_inputs(const Params& p) {
  if (!p.independent) griddep_wait();
}

constexpr int CONSUMER_THREADS = 256;  // two warpgroups
constexpr int MAX_TILE_ROWS = 128;
constexpr int BUFFER_BYTES = 16384;

// A_ and B_ are the formats of the tokens and the weights. With SWAP_ the weights are the rows.
// A step has DEPTH_ slices, each 128 bytes of a token. With two, a narrow tile spends less time on its barriers.
template <class A_, class B_, class Scale_, int WIDTH_, bool SWAP_, int DEPTH_ = 1>
struct Tile {
  using A = A_;
  using B = B_;
  using Scale = Scale_;
  using Sums = Floats<WIDTH_ / 2>;  // a consumer thread's
  static constexpr int WIDTH = WIDTH_, DEPTH = DEPTH_;
  static constexpr bool SWAP = SWAP_;
  static constexpr bool PACKED = IS_PACKED<B>;
  static constexpr bool SCALED = !SAME<Scale, NoScale>;
  static constexpr int STEP_K = DEPTH * 128 * 8 / A::BITS;
  static_assert(SWAP || B::BITS == A::BITS, "only wgmma's rows can come from registers, where weights are decoded");
  static_assert(!SWAP || Scale::SPAN == 1, "only the columns' scales are loaded by spans");

  // TMA counts the weights' lines.
  static constexpr int LINE_ROWS = Lines<B>::ROWS, LINE_BYTES = Lines<B>::STEP_BYTES * STEP_K / 64;
  static constexpr int GROUP_BYTES = 64 / LINE_ROWS * LINE_BYTES;
  static constexpr int HALF_RECORDS = ceil_div(4 * DEPTH * Lines<B>::RECORD_BYTES, 128) * 128;  // bytes, for 64 rows

  // A stage holds the columns' tile, the rows', and a packed weight's records. Its scale words lie apart, those of the
  // rows first.
  static constexpr int COLUMN_BYTES = DEPTH * WIDTH * 128;
  template <int ROW_GROUPS>
  static constexpr int STAGE_BYTES = COLUMN_BYTES + ceil_div(ROW_GROUPS * GROUP_BYTES + 2 * HALF_RECORDS, 1024) * 1024;
  static constexpr bool HAS_COLUMN_SCALES = SCALED && !Scale::MICRO;
  static constexpr int SCALE_WORDS =
      SCALED ? MAX_TILE_ROWS + HAS_COLUMN_SCALES * ceil_div(ceil_div(WIDTH, Scale::SPAN), 4) * 4 : 0;
};

// One variant of the kernel, as the host names it. Each part takes this as its `C`, and finds the others through it.
template <class Tile, template <class> class Scheduler_, template <class> class Loader_, class MainLoop_,
          template <class> class Store_, class Terms_>
struct Gemm : Tile {
  using Scheduler = Scheduler_<Gemm>;
  using Loader = Loader_<Gemm>;
  using MainLoop = MainLoop_;
  using Store = Store_<Gemm>;  // the epilogue
  using Terms = Terms_;

  // With a gate, TMA brings gate rows and their up rows in turn, this many of each (gemm/groups.cuh).
  static constexpr bool GATED = Terms::GATED;
  static constexpr int LOADED_RUN = GATED ? (Tile::PACKED ? STRIP_ROWS : 8) : 0;

  static DEVICE u32 records_offset(const Params& p) { return Tile::COLUMN_BYTES + row_groups(p) * Tile::GROUP_BYTES; }
  static DEVICE int rows(const Params& p) { return Tile::SWAP ? p.n : p.m; }
  static DEVICE int columns(const Params& p) { return Tile::SWAP ? p.m : p.n; }
  static DEVICE int tile_rows(const Params& p) { return Store::WHOLE_TILES ? MAX_TILE_ROWS : p.tile_rows; }
  static DEVICE int tile_columns(const Params& p) {
    return Store::WHOLE_TILES && !Tile::SWAP ? Tile::WIDTH : p.tile_columns;
  }
  static DEVICE int row_groups(const Params& p) { return Store::WHOLE_TILES ? 2 : p.row_groups; }

  // With one row group, the two consumers take its K steps in turn if the epilogue can add up their sums. Else the
  // second has nothing to do.
  static DEVICE int turns(const Params& p) { return Store::ADDS_CONSUMERS ? 3 - row_groups(p) : 1; }
  static DEVICE int consumers(const Params& p) { return Store::ADDS_CONSUMERS ? 2 : row_groups(p); }
};

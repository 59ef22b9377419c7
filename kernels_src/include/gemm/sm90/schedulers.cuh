// Schedulers hand out the work. Every role in a block makes its own, and so walks the same tiles in the same order.
//
// A scheduler gives the present tile's corner (`row`, `column`) and its range of K steps (`first_step`, `steps`), and
// `next()` moves on to the block's next tile, if it has one.
#pragma once
#include "gemm/sm90/params.cuh"

// What else the kernel asks of a scheduler, with the answers of one that has a single weight for all tokens.
template <class C>
struct OneWeight {
  static constexpr bool GROUPED = false;
  static constexpr int group = 0;

  const Params& p;

  static DEVICE bool has_work(const Params&) { return true; }
  DEVICE int token_end() const { return p.m; }  // the tile's tokens from here on are not its to store
  DEVICE int columns() const { return p.tile_columns; }

  // The scales, records or epilogue of the tile's weight.
  template <class Part>
  DEVICE const Part& of_tile(const Part& part) const {
    return part;
  }
};

// A cluster is one block, or a pair that shares an operand by multicast.
template <bool MAY_PAIR_>
struct Pairs {
  static constexpr bool MAY_PAIR = MAY_PAIR_;

  static DEVICE bool is_paired(const Params& p) { return MAY_PAIR && p.multicast != NO_MULTICAST; }
  static DEVICE bool shares(const Params& p, Multicast operand) { return MAY_PAIR && p.multicast == operand; }
  static DEVICE u32 first_unit(const Params& p) { return blockIdx.x >> is_paired(p); }
  static DEVICE u32 clusters(const Params& p) { return gridDim.x >> is_paired(p); }
};

// As many clusters as fit the GPU take the units in turn, each with all of K.
template <class C>
struct Persistent : OneWeight<C>, Pairs<true> {
  using OneWeight<C>::p;
  static constexpr int first_step = 0;

  int rank, steps, row, column;

  DEVICE explicit Persistent(const Params& p) : OneWeight<C>{p}, rank(blockIdx.x & is_paired(p)), steps(p.steps) {
    move_to(first_unit(p));
  }

  DEVICE bool next() {
    const u32 following = unit + clusters(p);
    if (following >= p.order.units) return false;
    move_to(following);
    return true;
  }

 private:
  u32 unit;

  DEVICE void move_to(u32 index) {
    const TileOrder& order = p.order;
    const u32 band = index / order.band_units, within = index - band * order.band_units.value;
    const bool full = band < order.full_bands;
    const u32 across = full ? within >> order.height_log2 : within / order.last_height;
    const u32 down =
        (band << order.height_log2) + within - (full ? across << order.height_log2 : across * order.last_height.value);
    unit = index;
    row = (shares(p, SAME_COLUMNS) ? 2 * down + rank : down) * C::tile_rows(p);
    column = (shares(p, SAME_ROWS) ? 2 * across + rank : across) * C::tile_columns(p);
  }
};

// The same for the tiles of tokens in the table of gemm/groups.cuh. Bands of wide ones go across the weights' rows,
// where `order.units` counts the units of one tile. A pair shares its tokens. Each entry is fetched a tile ahead of its
// use.
template <class C>
struct Grouped : Pairs<(C::WIDTH > 64)> {
  using Base = Pairs<(C::WIDTH > 64)>;
  using Base::clusters, Base::first_unit, Base::is_paired;
  static constexpr bool GROUPED = true, HAS_BANDS = C::WIDTH > 64;
  static constexpr int first_step = 0;

  int rank, steps, row, column, group;

  // A block with none still waits, so that this kernel cannot end before the preceding one.
  static DEVICE bool has_work(const Params& p) {
    if (!p.early) griddep_wait();
    const bool has_unit = first_unit(p) < p.groups.tiles[0].x * p.order.units;
    if (!has_unit && blockIdx.x == 0) griddep_wait();
    return has_unit;
  }

  DEVICE explicit Grouped(const Params& p) : rank(blockIdx.x & is_paired(p)), steps(p.steps), p(p) {
    band_word = band_of(first_unit(p));
    fetch(first_unit(p));
    next();
  }

  DEVICE bool next() {
    if (unit >= units()) return false;
    const int weights = ((across << is_paired(p)) + rank) * (C::SWAP ? C::tile_rows(p) : C::tile_columns(p));
    group = entry.x, tokens = entry.z;
    row = C::SWAP ? weights : entry.y, column = C::SWAP ? entry.y : weights;
    fetch(unit + clusters(p));
    return true;
  }

  DEVICE int token_end() const { return (C::SWAP ? column : row) + tokens; }
  DEVICE int columns() const { return tokens; }

  template <class Part>
  DEVICE Part of_tile(const Part& part) const {
    return of_group(part, p.groups, group);
  }

 private:
  const Params& p;
  int tokens;
  u32 unit, across;  // these, and `entry`, are of the next tile
  u32 band_word;     // of the tile after that
  int4 entry;

  // Loaded each time, since a register for it would be spilled.
  DEVICE u32 units() const { return p.groups.tiles[0].x * p.order.units; }

  // A band has the same units as its tiles would have one by one.
  DEVICE u32 band_of(u32 index) const {
    return HAS_BANDS && index < units() ? p.groups.tiles[1 + index / p.order.band_units].w : 0;
  }

  DEVICE void fetch(u32 index) {
    unit = index;
    if (unit >= units()) return;
    u32 tile = unit / p.order.band_units;
    across = unit - tile * p.order.units;
    if constexpr (HAS_BANDS) {
      const Band band(band_word);
      const u32 within = across + band.place * p.order.units;
      // The tiles differ in width. If a block always had the same place, it would drift away from those that read the
      // same weights.
      across = within / band.height, tile += (within + across) % band.height - band.place;
      band_word = band_of(unit + clusters(p));
    }
    entry = p.groups.tiles[1 + tile];
  }
};

// A cluster has one tile, and its blocks split K. With gridDim.y above 1, that many clusters split the tile's K.
// The tiles of one row lie side by side in the grid, so `order` has bands of height 1.
template <class C>
struct SplitK : OneWeight<C>, Pairs<false> {
  int rank, first_step, steps, row, column;

  DEVICE explicit SplitK(const Params& p) : OneWeight<C>{p} {
    const u32 unit = blockIdx.x / p.cluster, down = unit / p.order.band_units;
    rank = blockIdx.x - unit * p.cluster.value;
    const int split = blockIdx.y * p.cluster.value + rank;
    first_step = split * p.steps + min(split, p.longer_splits);
    steps = p.steps + (split < p.longer_splits);
    row = down * C::tile_rows(p);
    column = (unit - down * p.order.band_units.value) * C::tile_columns(p);
  }

  DEVICE bool next() const { return false; }
};

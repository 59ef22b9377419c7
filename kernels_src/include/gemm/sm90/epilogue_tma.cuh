// The epilogue for large tiles. The addend comes in and the output leaves by TMA, under the main loop of the next tile.
//
// A consumer's 64 rows are cut into subtiles of 8 KB, 64 columns of a 16-bit type or 32 of fp32, each combined in
// place. The last may be narrower. The last `buffers` subtiles have buffers of their own. The others borrow ring stages
// that follow the tile's last K step, and are combined and stored first, so that the ring gets them back soon.
//
// With a gate the output has 16 bits, and half as many columns. With SWAP a subtile is then 32 outputs of 128 tokens.
//
// Each consumer has a store thread, which stores its subtiles and fetches the next tile's addend. It spreads that
// traffic over the tile: every block finishes at the same time, and a burst from all of them starves the main loop.
#pragma once
#include "gemm/sm90/pipeline.cuh"

// Where a tile's subtiles lie, which the loader, the consumers and the store threads agree on.
template <class C>
struct Subtiles {
  using Scheduler = typename C::Scheduler;
  static constexpr int BYTES = BUFFER_BYTES / 2;
  static constexpr int PER_STAGE = C::template STAGE_BYTES<2> / BUFFER_BYTES;  // a consumer's, in a borrowed stage
  static constexpr int WIDTH = C::WIDTH >> C::GATED;  // as if a consumer had 64 rows of outputs
  static_assert(PER_STAGE > 0 && WIDTH % 16 == 0);

  const Params& p;
  const Ring<C>& ring;
  const Epilogue e = C::Terms::only(p.epilogue);

  static DEVICE int count(int type) { return type == FP32 ? ceil_div(WIDTH, 32) : ceil_div(WIDTH, 64); }
  static DEVICE int whole_columns(int type) { return type == FP32 ? 32 : 64; }

  static DEVICE int columns(int type, int subtile) {
    const int rest = type == FP32 ? WIDTH % 32 : WIDTH % 64;
    return rest && subtile == count(type) - 1 ? rest : whole_columns(type);
  }

  DEVICE int count() const { return count(e.out_type); }
  DEVICE int borrowed() const { return count() - p.buffers; }
  // With SWAP a tile may end before WIDTH does, but within its last subtile.
  DEVICE int bytes(int subtile) const {
    return min((C::tile_columns(p) * (64 >> C::GATED) << size_log2(e.out_type)) - subtile * BYTES, BYTES);
  }
  DEVICE bool ends_stage(int subtile) const {
    return subtile % PER_STAGE == PER_STAGE - 1 || subtile == borrowed() - 1;
  }

  DEVICE const TensorMap& map(const Boxes& boxes, int subtile) const {
    return bytes(subtile) == BYTES ? boxes.whole : boxes.last;
  }

  DEVICE u8* buffer(int consumer, int subtile, int stage) const {
    if (subtile < borrowed()) return ring.stage(stage) + (subtile % PER_STAGE * 2 + consumer) * BYTES;
    return ring.buffers() + ((subtile - borrowed()) * 2 + consumer) * BYTES;
  }

  DEVICE u32 free_barrier(int consumer, int subtile) const {
    return shared_address(&ring.barriers->subtile_free[consumer][subtile]);
  }
  DEVICE u32 ready_barrier(int consumer, int subtile) const {
    return shared_address(&ring.barriers->subtile_ready[consumer][subtile]);
  }

  // The subtile's (n, m) in the output, for the tile at (row, column).
  DEVICE int2 corner(int row, int column, int consumer, int subtile) const {
    row += 64 * consumer, column += subtile * whole_columns(e.out_type) << C::GATED;
    return C::SWAP ? int2{row >> C::GATED, column} : int2{column >> C::GATED, row};
  }

  DEVICE void load_addend(const Scheduler& tile, int consumer, int subtile, int stage, u32 barrier) const {
    const int2 at = corner(tile.row, tile.column, consumer, subtile);
    tma_load(shared_address(buffer(consumer, subtile, stage)), map(p.addend, subtile), at.x, at.y, barrier);
  }

  DEVICE void run_store_thread(int consumer) const {
    Scheduler tile(p);
    int stage = 0, last_row = 0, last_column = 0, last_end = 0;
    u32 tiles_done = 0;
    const auto store = [&](int subtile) {
      const int2 at = corner(last_row, last_column, consumer, subtile);
      mbarrier_wait(ready_barrier(consumer, subtile), ~tiles_done & 1);
      const u32 source = shared_address(buffer(consumer, subtile, stage));
      if constexpr (Scheduler::GROUPED) {
        const int tokens = C::SWAP ? whole_columns(e.out_type) << C::GATED : 64;
        tma_store_rows(map(p.out, subtile), at.x, at.y, min(max(last_end - at.y, 0), tokens), tokens, source);
      } else {
        tma_store(map(p.out, subtile), at.x, at.y, source);
      }
    };
    prefetch_tensormap(p.out.whole);
    if (bytes(count() - 1) != BYTES) prefetch_tensormap(p.out.last);
    do {
      u32 due = tiles_done * tile.steps;
      const auto take_turn = [&] {
        due += p.pace;
        while (int(atomicAdd(&ring.barriers->steps_loaded, 0) - due) < 0) __nanosleep(200);
      };
#pragma unroll 1
      for (int subtile = borrowed(); subtile < count(); ++subtile) {
        take_turn();
        if (tiles_done) store(subtile), tma_store_wait_read();
        mbarrier_arrive_expect_tx(free_barrier(consumer, subtile), e.addend ? bytes(subtile) : 0);
        if (e.addend) load_addend(tile, consumer, subtile, 0, free_barrier(consumer, subtile));
      }
#pragma unroll 1
      for (int subtile = 0; e.addend && subtile < borrowed(); ++subtile) {
        take_turn();
        const int2 at = corner(tile.row, tile.column, consumer, subtile);
        tma_prefetch_l2(p.addend.whole, at.x, at.y);
      }

      ++tiles_done, last_row = tile.row, last_column = tile.column, last_end = tile.token_end();
      stage = (stage + tile.steps) % ring.stages;
#pragma unroll 1
      for (int subtile = 0; subtile < borrowed(); ++subtile) {
        store(subtile);
        if (!ends_stage(subtile)) continue;
        tma_store_wait_read();
        mbarrier_arrive(ring.empty(stage), 4 * Ring<C>::OWN_RELEASES);
        if (tile.is_paired(p)) mbarrier_arrive_remote(mapa(ring.empty(stage), tile.rank ^ 1), 4);
        stage = stage + 1 == ring.stages ? 0 : stage + 1;
      }
    } while (tile.next());
#pragma unroll 1
    for (int subtile = borrowed(); subtile < count(); ++subtile) store(subtile);
    tma_store_wait_read();
  }
};

// The scales and biases of a tile, and their step from sums to values. A thread has those of its own two rows. Of each
// 64 columns it fetches two, for its whole warp.
template <class C>
struct TileTerms {
  static constexpr int GROUPS = ceil_div(C::WIDTH, 64), RUN = 8 * C::GATED;

  Floats<2> row_scales;
  Words<2> row_biases;
  Floats<2> column_scales[GROUPS];
  u32 column_biases[GROUPS];

  static DEVICE const Vector& along_columns(const Epilogue& e) { return C::SWAP ? e.scale_m : e.scale_n; }

  DEVICE TileTerms(const Params& p, const Epilogue& e, int tile_row, int tile_column) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = min(tile_row + int(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) + 8 * i, C::rows(p) - 1);
      if constexpr (C::SWAP) {
        const ColumnTerms<1> loaded = load_column_terms<1>(e, weight_row<RUN>(e.gate, row), 1 << 30);
        row_scales[i] = loaded.scales[0], row_biases[i] = loaded.biases[0];
      } else {
        row_scales[i] = load_scale(e.scale_m, row);
      }
    }
    const int column = tile_column + threadIdx.x % 32 * 2;
    if (along_columns(e).stride) {
#pragma unroll
      for (int i = 0; i < 2 * GROUPS; ++i) {
        const int place = min(column + i / 2 * 64 + i % 2, C::columns(p) - 1);
        const u8* source = entry(along_columns(e), weight_row<!C::SWAP * RUN>(e.gate, place));
        column_scales[i / 2][i % 2] = *reinterpret_cast<const float*>(source);
      }
    } else {
      column_scales[0][0] = load_scale(along_columns(e), 0);
    }
    // A bias along the columns is contiguous and aligned, and has 16 bits. N is even.
    if constexpr (!C::SWAP) {
      const int left = e.bias.data ? p.n - column : 0;
#pragma unroll
      for (int i = 0; i < GROUPS; ++i)
        column_biases[i] =
            load_or_zeros<4>(entry(e.bias, weight_row<RUN>(e.gate, column)) + (128 >> C::GATED) * i, 64 * i < left)[0];
    }
  }

  // The tensor cores wait for this, so each usual case has a pass with no more instructions than it needs.
  DEVICE void apply(const Epilogue& e, typename C::Sums& sums) {
    if (e.alpha != 1.f) take_in_alpha(e, sums);
    if (along_columns(e).stride) {
      apply<true, !C::SWAP>(e, sums);
    } else if (!C::SWAP && e.bias.data) {
      apply<false, true>(e, sums);
    } else if (e.scale_m.data || e.scale_n.data || e.alpha != 1.f || e.bias.data) {
      apply<false, false>(e, sums);
    }
  }

 private:
  // Sums 4 j to 4 j + 3 are of the two columns that one lane fetched for group j / 8.
  template <class T>
  static DEVICE T from_lane(T value, int j) {
    return __shfl_sync(~0u, value, j % 8 * 4 + threadIdx.x % 4);
  }

  // The tokens' scales become their RowFactors.
  DEVICE void take_in_alpha(const Epilogue& e, typename C::Sums& sums) {
    constexpr int COUNT = C::SWAP ? 2 * GROUPS : 2;
    const float first = column_scales[0][0];
    Floats<COUNT> rests;
    bool has_rest = false;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      float& scale = C::SWAP ? column_scales[i / 2][i % 2] : row_scales[i];
      const RowFactor factor(e.alpha, C::SWAP && !e.scale_m.stride ? first : scale);
      scale = factor.main, rests[i] = factor.rest, has_rest |= factor.rest != 1.f;
    }
    if (!__any_sync(~0u, has_rest)) return;
#pragma unroll
    for (int i = 0; i < C::WIDTH / 4; ++i) {
      const int j = i / 2;
      const float of_column = C::SWAP ? from_lane(rests[j / 8 * 2 + i % 2], j) : 0.f;
      sums[4 * j + i % 2] *= C::SWAP ? of_column : rests[0], sums[4 * j + 2 + i % 2] *= C::SWAP ? of_column : rests[1];
    }
  }

  template <bool COLUMN_SCALES, bool COLUMN_BIASES>
  DEVICE void apply(const Epilogue& e, typename C::Sums& sums) const {
#pragma unroll
    for (int j = 0; j < C::WIDTH / 8; ++j) {
      Floats<2> scales = {column_scales[0][0], column_scales[0][0]};
      float2 biases = {-0.f, -0.f};
      if (COLUMN_SCALES) scales = {from_lane(column_scales[j / 8][0], j), from_lane(column_scales[j / 8][1], j)};
      if (COLUMN_BIASES && e.bias.data) {
        const u32 bits = from_lane(column_biases[j / 8], j);
        biases = e.bias_type == FP16 ? Fp16::unpack(bits) : Bf16::unpack(bits);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float bias = C::SWAP ? bits_to_float(row_biases[i / 2], e.bias_type) : i % 2 ? biases.y : biases.x;
        sums[4 * j + i] = fmaf(sums[4 * j + i], row_scales[i / 2] * scales[i % 2], bias);
      }
    }
  }
};

template <class C>
struct TmaEpilogue : PlainEpilogue<C> {
  using Sums = typename C::Sums;
  static constexpr bool WHOLE_TILES = true, HAS_STORE_WARPS = true;
  static constexpr int RUN = TileTerms<C>::RUN;

  static DEVICE void init_barriers(const Ring<C>& ring, int warp) {
    static_assert(MAX_SUBTILES == CONSUMER_THREADS / 32);
#pragma unroll
    for (int consumer = 0; consumer < 2; ++consumer) {
      mbarrier_init(shared_address(&ring.barriers->subtile_free[consumer][warp]), 1);
      mbarrier_init(shared_address(&ring.barriers->subtile_ready[consumer][warp]), 4);
    }
    if (warp == 0) ring.barriers->steps_loaded = 0;
  }

  static DEVICE void note_step_loaded(const Ring<C>& ring) { atomicAdd(&ring.barriers->steps_loaded, 1); }

  static DEVICE int borrowed_stages(const Params& p) {
    return ceil_div(u32(Subtiles<C>::count(C::Terms::only(p.epilogue).out_type) - p.buffers), Subtiles<C>::PER_STAGE);
  }

  static DEVICE void fill_borrowed(const Params& p, const Ring<C>& ring, const typename C::Scheduler& tile, int index,
                                   int stage) {
    const Subtiles<C> subtiles{p, ring};
    const int first = index * subtiles.PER_STAGE;
    const int loads = subtiles.e.addend ? 2 * min(subtiles.PER_STAGE, subtiles.borrowed() - first) : 0;
    mbarrier_arrive_expect_tx(ring.full(stage), loads * subtiles.BYTES);
#pragma unroll 1
    for (int i = 0; i < loads; ++i) subtiles.load_addend(tile, i % 2, first + i / 2, stage, ring.full(stage));
  }

  static DEVICE void run_store_thread(const Params& p, const Ring<C>& ring, int consumer) {
    Subtiles<C>{p, ring}.run_store_thread(consumer);
  }

  DEVICE TmaEpilogue(const Params& p, const Ring<C>& ring, const typename C::Scheduler& tile, u32 tiles_done)
      : subtiles{p, ring}, terms(p, tile.of_tile(subtiles.e), tile.row, tile.column), parity(tiles_done & 1) {}

  DEVICE void finish(Sums& sums, Cursor& cursor) {
    terms.apply(subtiles.e, sums);
    if constexpr (C::GATED) is_plain(subtiles.e.gate) ? activate_all<true>(sums) : activate_all<false>(sums);
    if (subtiles.e.out_type == USUAL_TYPE) {
      write_groups<USUAL_TYPE>(sums, cursor);
    } else {
      write_groups<ANY_TYPE>(sums, cursor);
    }
  }

 private:
  static constexpr int USUAL_TYPE = C::Terms::OUT_TYPE == ANY_TYPE ? BF16 : C::Terms::OUT_TYPE;
  // A consumer goes through its sums in groups of 64 columns.
  static constexpr int WIDTH = Subtiles<C>::WIDTH, GROUPS = ceil_div(WIDTH, 64);
  using Group = Floats<32>;

  const Subtiles<C> subtiles;
  TileTerms<C> terms;
  const u32 parity;

  // Leaves the results in the first half of the sums. A gate's up is 8 rows further with SWAP, and else 8 columns.
  template <bool PLAIN>
  DEVICE void activate_all(Sums& sums) const {
    constexpr int APART = C::SWAP ? 2 : 4;
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) {
      const int gate = i / APART * 2 * APART + i % APART;
      sums[i] = activate<PLAIN>(subtiles.e.gate, sums[gate], sums[gate + APART]);
    }
  }

  // Registers have no run-time index, so each group has a branch. The asm keeps these from becoming selections.
  template <int CASE = 0>
  static DEVICE Group take_group(const Sums& sums, int group) {
    if constexpr (CASE + 1 < GROUPS) {
      if (group != CASE) return take_group<CASE + 1>(sums, group);
    }
    Group values{};
#pragma unroll
    for (int i = 0; i < 32 && 32 * CASE + i < WIDTH / 2; ++i) {
      asm volatile("mov.f32 %0, %1;" : "=f"(values[i]) : "f"(sums[32 * CASE + i]));
    }
    return values;
  }

  // Only the usual type is worth the time that its unrolled loop takes to compile. The others are fp16 and fp32.
  template <int TYPE>
  DEVICE void write_groups(const Sums& sums, Cursor& cursor) const {
    const Ring<C>& ring = subtiles.ring;
    const int type = TYPE == ANY_TYPE ? subtiles.e.out_type : TYPE, borrowed = subtiles.borrowed();
    const int consumer = __shfl_sync(~0u, threadIdx.x / 128, 0);  // uniform, or the ring's cursor would not be
    const auto acquire = [&](int subtile) {
      const bool in_ring = subtile < borrowed;
      mbarrier_wait(in_ring ? ring.full(cursor.stage) : subtiles.free_barrier(consumer, subtile),
                    in_ring ? cursor.phase : parity);
      return subtiles.buffer(consumer, subtile, cursor.stage);
    };
    const auto publish = [&](int subtile) {
      fence_proxy_async();
      __syncwarp();
      if (threadIdx.x % 32 == 0) mbarrier_arrive(subtiles.ready_barrier(consumer, subtile));
      if (subtile < borrowed && subtiles.ends_stage(subtile)) cursor.advance(ring.stages);
    };
    // This also shows that the store thread has seen the last tile's borrowed subtiles, whose barriers flip next.
    mbarrier_wait(subtiles.free_barrier(consumer, borrowed), parity);
#pragma unroll(TYPE == ANY_TYPE ? 1 : GROUPS)
    for (int group = 0; group < GROUPS; ++group) {
      const Group values = take_group(sums, group);
      int subtile = type == FP32 ? 2 * group : group;
      u8* place = acquire(subtile);
      if (type == FP32) {
        combine_fp32(place, values, 0, subtiles.columns(FP32, subtile));
        if (WIDTH % 64 == 0 || subtile + 1 < subtiles.count(FP32)) {
          publish(subtile++);
          combine_fp32(acquire(subtile), values, 16, subtiles.columns(FP32, subtile));
        }
      } else {
        combine_half<Choose<TYPE == BF16, Bf16, Fp16>>(place, values, subtiles.columns(BF16, subtile));
      }
      publish(subtile);
    }
  }

  // The subtile's lines are tokens, of 128 bytes and swizzled. A narrower subtile has fewer of them with SWAP, and else
  // shorter ones, with no swizzle.
  template <class Half>
  DEVICE void combine_half(u8* subtile, Group values, int columns) const {
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    const bool swizzled = C::SWAP || columns == 64;
    const auto address = [&](int j) {
      // These lines have 64 bytes, and that swizzle.
      if (C::SWAP && C::GATED) return shared_address(subtile) + (32 * j + lane) * 64 + ((warp ^ lane / 2 % 4) << 4);
      const int token = C::SWAP ? 16 * j + lane / 16 * 8 + lane % 8 : 16 * warp + lane % 16;
      const int chunk = C::SWAP ? 2 * warp + lane / 8 % 2 : 2 * j + lane / 16;
      return shared_address(subtile) +
             (swizzled ? token * 128 + ((chunk ^ lane % 8) << 4) : token * 2 * columns + 16 * chunk);
    };
    if (subtiles.e.addend) {
      Words<4> pairs[4] = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (16 * j < columns) pairs[j] = ldmatrix_x4<C::SWAP>(address(j));
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float2 addend = Half::unpack(pairs[i / 8][i / 2 % 4]);
        values[i] = fmaf(subtiles.e.beta, i % 2 ? addend.y : addend.x, values[i]);
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto pair = [&](int q) { return Half::pack(values[8 * j + 2 * q], values[8 * j + 2 * q + 1]); };
      if (16 * j < columns) stmatrix_x4<C::SWAP>(address(j), {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  // The same for fp32, but with SWAP a token has 256 bytes and no swizzle.
  DEVICE void combine_fp32(u8* subtile, const Group& values, int first, int columns) const {
    const int warp = threadIdx.x / 32 % 4, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    constexpr int NEXT_COLUMN = C::SWAP ? 64 : 1;
    const auto pair_at = [&](int i) {
      const int row = 16 * warp + g + i / 2 % 2 * 8, column = i / 4 * 8 + 2 * t;
      const int index = C::SWAP ? column * 64 + row : row * columns + (columns == 32 ? column ^ 4 * g : column);
      return static_cast<float*>(__builtin_assume_aligned(reinterpret_cast<float*>(subtile) + index, C::SWAP ? 4 : 8));
    };
    Floats<16> addends{};
    if (subtiles.e.addend) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (i < 8 || columns == 32) addends[i] = pair_at(i)[i % 2 * NEXT_COLUMN];
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i < 8 || columns == 32)
        pair_at(i)[i % 2 * NEXT_COLUMN] = fmaf(subtiles.e.beta, addends[i], values[first + i]);
    }
  }
};

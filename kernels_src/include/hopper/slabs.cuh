// The wide form's epilogue. The addend comes in and the output leaves by TMA, under the main loop of the next tile.
//
// A consumer's 64 rows are cut into slabs of 8 KB, 64 columns of a 16-bit type or 32 of fp32, each combined in place.
// Its last `own_slabs` have buffers of their own. The others borrow ring stages that follow the tile's last K step, and
// are combined and stored first, so that the ring gets them back soon.
//
// Each consumer has a slab thread, which stores its slabs and fetches the next tile's addend. It spreads that traffic
// over the tile: every block finishes at the same time, and a burst from all of them starves the main loop.
#pragma once
#include "hopper/pipeline.cuh"

template <class C>
struct Slabs {
  using Sums = typename C::Sums;

  const Params& p;
  const Shared<C>& shared;
  const Epilogue e = C::epilogue(p);

  DEVICE int slab_columns() const { return e.out_type == FP32 ? 32 : 64; }
  DEVICE int count() const { return e.out_type == FP32 ? C::WIDTH / 32 : C::WIDTH / 64; }
  DEVICE int borrowed() const { return count() - p.own_slabs; }
  DEVICE bool ends_stage(int slab) const {
    return slab % C::STAGE_SLABS == C::STAGE_SLABS - 1 || slab == borrowed() - 1;
  }

  DEVICE u8* buffer(int consumer, int slab, int stage) const {
    if (slab < borrowed()) return shared.stage(stage) + (slab % C::STAGE_SLABS * 2 + consumer) * SLAB_BYTES;
    return shared.stage(shared.stages) + ((slab - borrowed()) * 2 + consumer) * SLAB_BYTES;
  }

  DEVICE u32 free_barrier(int consumer, int slab) const {
    return shared_address(&shared.barriers->slab_free[consumer][slab]);
  }
  DEVICE u32 ready_barrier(int consumer, int slab) const {
    return shared_address(&shared.barriers->slab_ready[consumer][slab]);
  }

  // The slab's (n, m) in the output, for the tile at (row, column).
  DEVICE int2 corner(int row, int column, int consumer, int slab) const {
    row += 64 * consumer, column += slab * slab_columns();
    return C::SWAP ? int2{row, column} : int2{column, row};
  }

  DEVICE void load_addend(const Schedule<C>& tile, int consumer, int slab, int stage, u32 barrier) const {
    const int2 at = corner(tile.row, tile.column, consumer, slab);
    tma_load(shared_address(buffer(consumer, slab, stage)), p.addend, at.x, at.y, barrier);
  }

  // The producer fills a borrowed stage, from slab `first` on.
  DEVICE void fill_stage(const Schedule<C>& tile, int first, int stage) const {
    const int slabs = e.addend ? 2 * min(C::STAGE_SLABS, borrowed() - first) : 0;
    mbarrier_arrive_expect_tx(shared.full(stage), slabs * SLAB_BYTES);
#pragma unroll 1
    for (int i = 0; i < slabs; ++i) load_addend(tile, i % 2, first + i / 2, stage, shared.full(stage));
  }

  // The slab thread.
  DEVICE void move(int consumer) const {
    Schedule<C> tile(p);
    int stage = 0, last_row = 0, last_column = 0;
    u32 tiles_done = 0;
    const auto store = [&](int slab) {
      const int2 at = corner(last_row, last_column, consumer, slab);
      mbarrier_wait(ready_barrier(consumer, slab), ~tiles_done & 1);
      tma_store(p.out, at.x, at.y, shared_address(buffer(consumer, slab, stage)));
    };
    do {
      u32 due = tiles_done * tile.steps;
      const auto take_turn = [&] {
        due += p.pace;
        while (int(atomicAdd(&shared.barriers->steps_loaded, 0) - due) < 0) __nanosleep(200);
      };
#pragma unroll 1
      for (int slab = borrowed(); slab < count(); ++slab) {
        take_turn();
        if (tiles_done) store(slab), tma_store_wait_read();
        mbarrier_arrive_expect_tx(free_barrier(consumer, slab), e.addend ? SLAB_BYTES : 0);
        if (e.addend) load_addend(tile, consumer, slab, 0, free_barrier(consumer, slab));
      }
#pragma unroll 1
      for (int slab = 0; e.addend && slab < borrowed(); ++slab) {
        take_turn();
        const int2 at = corner(tile.row, tile.column, consumer, slab);
        tma_prefetch_l2(p.addend, at.x, at.y);
      }

      ++tiles_done, last_row = tile.row, last_column = tile.column;
      stage = (stage + tile.steps) % shared.stages;
#pragma unroll 1
      for (int slab = 0; slab < borrowed(); ++slab) {
        store(slab);
        if (!ends_stage(slab)) continue;
        tma_store_wait_read();
        mbarrier_arrive(shared.empty(stage), 4 * C::OWN_RELEASES);
        if (tile.multicast()) mbarrier_arrive_remote(mapa(shared.empty(stage), tile.rank ^ 1), 4);
        stage = stage + 1 == shared.stages ? 0 : stage + 1;
      }
    } while (tile.next());
#pragma unroll 1
    for (int slab = borrowed(); slab < count(); ++slab) store(slab);
    tma_store_wait_read();
  }

  // A consumer goes through its sums in groups of 64 columns.
  static constexpr int GROUPS = C::WIDTH / 64;
  using Group = Floats<32>;

  // The terms of a consumer thread's two rows. Of the two scale vectors, the columns' gives only its first entry there.
  // If the weights are the columns, each lane also fetches the terms of two columns a group, for its whole warp.
  struct Terms {
    Floats<2> scales;
    float uniform_scale;
    Words<2> biases;
    Words<2> column_scales[GROUPS];
    u32 column_biases[GROUPS];
  };

  DEVICE Terms load_terms(const Schedule<C>& tile) const {
    const Vector across = C::SWAP ? e.scale_m : e.scale_n;
    Terms terms{{}, across.stride ? 1.f : load_scale(across, 0)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = min(tile.row + int(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) + 8 * i, tile.rows() - 1);
      if constexpr (C::SWAP) {
        const ColumnTerms<1> loaded = load_column_terms<1>(e, row, p.n);
        terms.scales[i] = loaded.scales[0], terms.biases[i] = loaded.biases[0];
      } else {
        terms.scales[i] = load_scale(e.scale_m, row);
      }
    }
    // Vectors along the columns are contiguous and aligned, N is even, and a bias there has 16 bits.
    if constexpr (!C::SWAP) {
      const int n = tile.column + threadIdx.x % 32 * 2;
      const int scales_left = e.scale_n.stride ? p.n - n : 0, biases_left = e.bias.data ? p.n - n : 0;
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) {
        terms.column_scales[i] = load_or_zeros<8>(entry(e.scale_n, n) + 256 * i, 64 * i < scales_left);
        terms.column_biases[i] = load_or_zeros<4>(entry(e.bias, n) + 128 * i, 64 * i < biases_left)[0];
      }
    }
    return terms;
  }

  // A consumer's side. `parity` is that of the number of tiles that it has finished.
  DEVICE void finish(Sums& sums, const Terms& terms, Cursor& cursor, u32 parity) const {
    apply(terms, sums);
    if (e.out_type == USUAL_TYPE) {
      write_groups<USUAL_TYPE>(sums, cursor, parity);
    } else {
      write_groups<ANY_TYPE>(sums, cursor, parity);
    }
  }

 private:
  static constexpr int USUAL_TYPE = SAME<typename C::A, Fp16> ? FP16 : BF16;

  DEVICE void apply(const Terms& terms, Sums& sums) const {
    if (e.scale_m.data || e.scale_n.data || e.alpha != 1.f || (C::SWAP && e.bias.data)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float scale = e.alpha * terms.uniform_scale * terms.scales[row];
        const float bias = C::SWAP ? bits_to_float(terms.biases[row], e.bias_type) : -0.f;
#pragma unroll
        for (int i = 0; i < C::WIDTH / 4; ++i) {
          float& sum = sums[i / 2 * 4 + 2 * row + i % 2];
          sum = fmaf(sum, scale, bias);
        }
      }
    }
    // Sums 4 j to 4 j + 3 are of the two columns that this lane fetched for group j / 8.
    const auto from_lane = [](u32 value, int j) { return __shfl_sync(~0u, value, j % 8 * 4 + threadIdx.x % 4); };
    if (!C::SWAP && e.scale_n.stride) {
#pragma unroll
      for (int j = 0; j < C::WIDTH / 8; ++j) {
        const Words<2> pair = {from_lane(terms.column_scales[j / 8][0], j),
                               from_lane(terms.column_scales[j / 8][1], j)};
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[4 * j + i] *= __uint_as_float(pair[i % 2]);
      }
    }
    if (!C::SWAP && e.bias.data) {
#pragma unroll
      for (int j = 0; j < C::WIDTH / 8; ++j) {
        const u32 bits = from_lane(terms.column_biases[j / 8], j);
        const float2 pair = e.bias_type == FP16 ? Fp16::unpack(bits) : Bf16::unpack(bits);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[4 * j + i] += i % 2 ? pair.y : pair.x;
      }
    }
  }

  // Registers have no run-time index, so each group has a branch. The asm keeps these from becoming selections.
  template <int CASE = 0>
  static DEVICE Group take_group(const Sums& sums, int group) {
    if constexpr (CASE + 1 < GROUPS) {
      if (group != CASE) return take_group<CASE + 1>(sums, group);
    }
    Group values;
#pragma unroll
    for (int i = 0; i < 32; ++i) asm volatile("mov.f32 %0, %1;" : "=f"(values[i]) : "f"(sums[32 * CASE + i]));
    return values;
  }

  // Only the usual type is worth the time that its unrolled loop takes to compile.
  template <int TYPE>
  DEVICE void write_groups(const Sums& sums, Cursor& cursor, u32 parity) const {
    const int type = TYPE == ANY_TYPE ? e.out_type : TYPE;
    const int consumer = __shfl_sync(~0u, threadIdx.x / 128, 0);  // uniform, or the ring's cursor would not be
    const auto acquire = [&](int slab) {
      const bool in_ring = slab < borrowed();
      mbarrier_wait(in_ring ? shared.full(cursor.stage) : free_barrier(consumer, slab),
                    in_ring ? cursor.phase : parity);
      return buffer(consumer, slab, cursor.stage);
    };
    const auto publish = [&](int slab) {
      fence_proxy_async();
      __syncwarp();
      if (threadIdx.x % 32 == 0) mbarrier_arrive(ready_barrier(consumer, slab));
      if (slab < borrowed() && ends_stage(slab)) cursor.advance(shared.stages);
    };
    // This also shows that the slab thread has seen the last tile's borrowed slabs, whose barriers are about to flip.
    mbarrier_wait(free_barrier(consumer, borrowed()), parity);
#pragma unroll(TYPE == ANY_TYPE ? 1 : GROUPS)
    for (int group = 0; group < GROUPS; ++group) {
      const Group values = take_group(sums, group);
      int slab = type == FP32 ? 2 * group : group;
      u8* place = acquire(slab);
      if (type == FP32) {
        combine_fp32(place, values, 0);
        publish(slab++);
        combine_fp32(acquire(slab), values, 16);
      } else if (TYPE != BF16) {
        combine_half<Fp16>(place, values);
      } else {
        combine_half<Bf16>(place, values);
      }
      publish(slab);
    }
  }

  // The slab is 64 tokens of 128 bytes, swizzled.
  template <class Half>
  DEVICE void combine_half(u8* slab, Group values) const {
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    const auto address = [&](int j) {
      const int token = C::SWAP ? 16 * j + lane / 16 * 8 + lane % 8 : 16 * warp + lane % 16;
      const int chunk = C::SWAP ? 2 * warp + lane / 8 % 2 : 2 * j + lane / 16;
      return shared_address(slab) + token * 128 + ((chunk ^ lane % 8) << 4);
    };
    if (e.addend) {
      Words<4> pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = ldmatrix_x4<C::SWAP>(address(j));
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float2 addend = Half::unpack(pairs[i / 8][i / 2 % 4]);
        values[i] = fmaf(e.beta, i % 2 ? addend.y : addend.x, values[i]);
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto pair = [&](int q) { return Half::pack(values[8 * j + 2 * q], values[8 * j + 2 * q + 1]); };
      stmatrix_x4<C::SWAP>(address(j), {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  // The slab is 64 tokens of 128 bytes, swizzled; or with SWAP, 32 tokens of 256 bytes, plain.
  DEVICE void combine_fp32(u8* slab, const Group& values, int first) const {
    const int warp = threadIdx.x / 32 % 4, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    constexpr int NEXT_COLUMN = C::SWAP ? 64 : 1;
    const auto pair_at = [&](int i) {
      const int row = 16 * warp + g + i / 2 % 2 * 8, column = i / 4 * 8 + 2 * t;
      const int index = C::SWAP ? column * 64 + row : row * 32 + (column ^ 4 * g);
      return static_cast<float*>(__builtin_assume_aligned(reinterpret_cast<float*>(slab) + index, C::SWAP ? 4 : 8));
    };
    Floats<16> addends{};
    if (e.addend) {
#pragma unroll
      for (int i = 0; i < 16; ++i) addends[i] = pair_at(i)[i % 2 * NEXT_COLUMN];
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) pair_at(i)[i % 2 * NEXT_COLUMN] = fmaf(e.beta, addends[i], values[first + i]);
  }
};

// The epilogue for a cluster whose blocks hold partial sums of one tile, of weight rows by tokens.
//
// Pairs of tokens are dealt to the blocks in turn. Each block sends its sums to the owner's buffers, or to the owner's
// ring once that is idle. The owner adds them in rank order, so the bits never vary. One warp finishes a pair, four n a
// lane. With a gate, the lanes with gate rows finish the pair's first token, and those with their up rows the second.
#pragma once
#include "gemm/sm90/pipeline.cuh"
#include "ptx/wgmma.cuh"

template <class C>
struct SplitKEpilogue : PlainEpilogue<C> {
  static constexpr bool ADDS_CONSUMERS = true;
  // Up to 64 tokens wide, two blocks fit an SM, so the next kernel can load its weights beside this one.
  static constexpr int BLOCKS_PER_SM = C::WIDTH <= 64 ? 2 : 1;
  static constexpr int WARPS = CONSUMER_THREADS / 32;
  static constexpr int WARP_BYTES = 16 * 2 * 4, PAIR_BYTES = WARPS * WARP_BYTES;  // of one pair's sums
  static constexpr bool HAS_SPARE_REGISTERS = C::WIDTH < 48 || (BLOCKS_PER_SM == 1 && C::WIDTH <= 128);
  static constexpr int RUN = C::LOADED_RUN;
  static_assert(C::SWAP);

  static DEVICE void init_barriers(const Ring<C>& ring, int warp) {
    if (warp == 0) mbarrier_init(shared_address(&ring.barriers->partials), 1);
  }

  // Other blocks may fill this one's buffers as soon as it has started. Every warp arrives and waits on the cluster's
  // barrier for that, the consumers before they send their sums and the others at their end.
  static DEVICE void enter(const Params& p) {
    if (p.buffers) cluster_arrive_relaxed();
  }
  static DEVICE void leave(const Params& p) {
    if (p.buffers) cluster_wait();
  }

  // Fetches the terms before the main loop, so that the end does not wait for device memory. Unlike loads, a warp's
  // prefetches are not merged, so no two threads ask for the same sector.
  DEVICE SplitKEpilogue(const Params& p, const Ring<C>& ring, const typename C::Scheduler& tile, u32)
      : p(p), ring(ring), tile(tile) {
    const Epilogue e = C::Terms::only(p.epilogue);
    const int i = threadIdx.x;
    if constexpr (HAS_SPARE_REGISTERS) {
      columns = load_columns(e);
    } else if (const int n = tile.row + 4 * i; n < n_end()) {
      if (e.scale_n.data && (e.scale_n.stride || i == 0)) prefetch_l1(entry(e.scale_n, weight_row<RUN>(e.gate, n)));
      if (e.bias.data) prefetch_l1(entry(e.bias, weight_row<RUN>(e.gate, n)));
    }
    if (const int m = tile.column + 8 * i; m < m_end() && e.scale_m.data && (e.scale_m.stride || i == 0)) {
      prefetch_l1(entry(e.scale_m, m));
    }
    if (HAS_SPARE_REGISTERS) load_pair(e, token(i / 32), first_outputs);
  }

  static DEVICE void before_wait(const Params& p, const typename C::Scheduler& tile) {
    prefetch_addend<false>(p, tile);
  }

  DEVICE void finish(const typename C::Sums& sums, Cursor&) {
    const Epilogue e = C::Terms::only(p.epilogue);
    if (C::WIDTH > 16) prefetch_addend<true>(p, tile);
    send(sums);
    if (!HAS_SPARE_REGISTERS) columns = load_columns(e);
    // With two warps a scheduler, each instruction costs several clocks, so the usual outputs get loops of their own.
    if (e.vectorized && e.out_type == BF16 && !p.planes) {
      add_and_store<BF16>();
    } else if (e.vectorized && e.out_type == FP16 && !p.planes) {
      add_and_store<FP16>();
    } else {
      add_and_store<ANY_TYPE>();
    }
  }

 private:
  const Params& p;
  const Ring<C>& ring;
  const typename C::Scheduler& tile;
  ColumnTerms<4> columns;
  Outputs<4> first_outputs[2] = {{1.f}, {1.f}};  // of the warp's first pair

  DEVICE int splits() const { return p.cluster.value; }
  DEVICE int m_end() const { return min(p.m, tile.column + p.tile_columns); }
  DEVICE int n_end() const { return min(p.n, tile.row + p.tile_rows); }
  DEVICE int token(int slot) const { return token(p, tile, slot); }
  static DEVICE int token(const Params& p, const typename C::Scheduler& tile, int slot) {
    return tile.column + 2 * (slot * p.cluster.value + tile.rank);
  }
  DEVICE u32 barrier() const { return shared_address(&ring.barriers->partials); }

  DEVICE int first_n() const {
    const int lane = threadIdx.x % 32;
    return tile.row + lane / 4 * 16 + lane % 2 * 8 + lane / 2 % 2 * 4;
  }

  template <bool TO_L1>
  static DEVICE void prefetch_addend(const Params& p, const typename C::Scheduler& tile) {
    const Epilogue e = C::Terms::only(p.epilogue);
    const int m_end = min(p.m, tile.column + p.tile_columns);
    if (const int n = tile.row + threadIdx.x % 8 * 16; e.addend && n < min(p.n, tile.row + p.tile_rows)) {
#pragma unroll 1
      for (int j = threadIdx.x / 8, m; (m = token(p, tile, j / 2) + j % 2) < m_end; j += CONSUMER_THREADS / 8) {
        const u8* sector = addend_at(e, m, output_column<RUN>(n));
        TO_L1 ? prefetch_l1(sector) : prefetch_l2(sector);
      }
    }
  }

  template <int TYPE>
  DEVICE void load_pair(const Epilogue& e, int m, Outputs<4, TYPE> (&outputs)[2]) const {
    if (!e.addend && !e.scale_m.data) return;
    const int n = first_n(), end = n < n_end() ? m_end() : 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (m + i < end) outputs[i].load(e, m + i, output_column<RUN>(n), p.n >> C::GATED);
    }
  }

  DEVICE ColumnTerms<4> load_columns(const Epilogue& e) const {
    if (!C::GATED) return load_column_terms<4>(e, first_n(), n_end());
    const int row = weight_row<RUN>(e.gate, min(first_n(), p.n - 4));
    return load_column_terms<4>(e, row, row + 4);
  }

  // It holds [slot][rank][PAIR_BYTES], where the slot counts this block's pairs.
  DEVICE u8* buffer() const { return p.buffers ? ring.buffers() : ring.base; }

  // Where the four sums of a pair go that one thread of `warp` holds. The XOR spreads both the stores and the loads
  // over the banks.
  static DEVICE u32 place_in_pair(u32 warp, u32 g, u32 pair) {
    return WARP_BYTES * warp + 16 * (g ^ warp % 4 ^ pair % 4 * 2);
  }

  DEVICE void send(const typename C::Sums& sums) const {
    const u32 warp = threadIdx.x / 32, t = threadIdx.x % 4;
    const u32 inverse = (p.cluster.inverse >> 46) + 1;  // 16 bits are enough here
    const auto divide = [&](u32 x) { return x * inverse >> 16; };
    u8* mine = buffer() + tile.rank * PAIR_BYTES + place_in_pair(warp, threadIdx.x % 32 / 4, t);
    const auto values = [&](int j) { return float4{sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]}; };
    if (splits() > 1) {
      const u32 pairs = ceil_div(m_end() - tile.column, 2), strips = ceil_div(u32(p.tile_rows), 16);
      const u32 own_pairs = divide(pairs + splits() - 1 - tile.rank);
      const u32 pairs_to_send = (warp & 4 * p.row_groups - 1) < strips ? pairs : 0;
      if (!p.buffers) cluster_arrive_relaxed();
      if (threadIdx.x == 0) {
        mbarrier_arrive_expect_tx(barrier(), own_pairs * (splits() - 1) * strips * C::turns(p) * WARP_BYTES);
      }
      cluster_wait();  // Every block has started, and none still reads operands from its buffer.
#pragma unroll
      for (int j = 0; j < C::WIDTH / 8; ++j) {
        const u32 pair = 4 * j + t, owner = pair - divide(pair) * splits();
        u8* place = mine + (pair - owner) * PAIR_BYTES;
        if (pair < pairs_to_send && owner != tile.rank) {
          st_async(mapa(shared_address(place), owner), values(j), mapa(barrier(), owner));
        }
        if (owner == tile.rank) *reinterpret_cast<float4*>(place) = values(j);
      }
    } else {
      bar_sync(1, CONSUMER_THREADS);
#pragma unroll
      for (int j = 0; j < C::WIDTH / 8; ++j) *reinterpret_cast<float4*>(mine + (4 * j + t) * PAIR_BYTES) = values(j);
    }
    bar_sync(1, CONSUMER_THREADS);
  }

  template <int TYPE>
  DEVICE void add_and_store() const {
    const Epilogue e = C::Terms::only(p.epilogue);
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int n = first_n(), end = n < n_end() ? m_end() : 0, m_step = 2 * WARPS * splits();
    const int column = output_column<RUN>(n), column_end = p.n >> C::GATED;
    const bool is_up = n & RUN;
    const u32 active = C::GATED ? __ballot_sync(~0u, n < n_end()) : 0;
    Outputs<4, TYPE> outputs[2] = {{first_outputs[0].scale, first_outputs[0].addends},
                                   {first_outputs[1].scale, first_outputs[1].addends}};
    const auto store = [&](const Outputs<4, TYPE>& loaded, int m, const Floats<4>& totals) {
      if (TYPE != ANY_TYPE || !p.planes) return loaded.store(e, m, n, p.n, loaded.values(e, columns, totals));
      store_in_plane(p.planes, blockIdx.y, p.m, p.n, m, column + is_up * column_end, totals);
    };
    int m = token(warp);
    if (!HAS_SPARE_REGISTERS) load_pair(e, m, outputs);
    // A warp's pairs are a multiple of 8 apart, so they all have the same places.
    const u8* arrived = buffer() + warp * splits() * PAIR_BYTES + lane % 2 * 8;
    u32 places[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) places[i] = place_in_pair(lane / 4, lane / 2 % 2 * 4 + i, u32(m) / 2);
    // Where the consumers took turns, each half of a block's bytes is a part of its own.
    const int parts = splits() * C::turns(p), part_bytes = PAIR_BYTES / 2 * p.row_groups;
    if (splits() > 1) mbarrier_wait(barrier(), 0);

#pragma unroll 1
    for (; m < end; m += m_step, arrived += (WARPS - 1) * splits() * PAIR_BYTES) {
      const Outputs<4, TYPE> first = outputs[0], second = outputs[1];
      load_pair(e, m + m_step, outputs);
      Floats<4> totals[2] = {{-0.f, -0.f, -0.f, -0.f}, {-0.f, -0.f, -0.f, -0.f}};
#pragma unroll 1
      for (int part = 0; part < parts; ++part, arrived += part_bytes) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 two = *reinterpret_cast<const float2*>(arrived + places[i]);
          totals[0][i] += two.x, totals[1][i] += two.y;
        }
      }
      if (C::GATED && (TYPE != ANY_TYPE || !p.planes)) {
        Floats<4> gates = first.values(e, columns, totals[0]), ups = second.values(e, columns, totals[1]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float received = __shfl_xor_sync(active, is_up ? gates[i] : ups[i], RUN == 8 ? 1 : 4);
          gates[i] = is_up ? received : gates[i], ups[i] = is_up ? ups[i] : received;
        }
        const Outputs<4, TYPE> own = is_up ? second : first;
        if (m + is_up < end) own.store(e, m + is_up, column, column_end, own.activated(e, gates, ups));
      } else {
        store(first, m, totals[0]);
        if (m + 1 < end) store(second, m + 1, totals[1]);
      }
    }
  }
};

// The narrow form's epilogue. The blocks of a cluster hold partial sums of one tile, of 128 weight rows by WIDTH
// tokens.
//
// Pairs of tokens are dealt to the blocks in turn. Each block sends its sums to a buffer of the owner's, or to its
// ring once that is idle. The owner adds them in rank order, so the bits never vary. One warp finishes a pair, four n a
// lane.
#pragma once
#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"

template <class C>
struct SplitK {
  static constexpr int PAIR_BYTES = TILE_ROWS * 2 * 4;
  static constexpr int WARPS = CONSUMER_THREADS / 32;
  static constexpr bool HAS_SPARE_REGISTERS = C::WIDTH != 64;

  const Params& p;
  const Shared<C>& shared;
  const Schedule<C>& tile;
  ColumnTerms<4> columns;

  DEVICE int splits() const { return p.cluster.value; }
  DEVICE int m_end() const { return min(p.m, tile.column + C::WIDTH); }
  DEVICE int token(int slot) const { return tile.column + 2 * (slot * splits() + tile.rank); }

  DEVICE int first_n() const {
    const int lane = threadIdx.x % 32;
    return tile.row + lane / 4 * 16 + lane % 2 * 8 + lane / 2 % 2 * 4;
  }

  // Where the four sums of a pair go that one thread of `warp` holds. The XOR spreads both the stores and the loads
  // over the banks.
  static DEVICE u32 place_in_pair(u32 warp, u32 g, u32 pair) { return 128 * warp + 16 * (g ^ warp % 4 ^ pair % 4 * 2); }

  // Fetches the terms before the main loop, so that the end does not wait for device memory. Unlike loads, a warp's
  // prefetches are not merged, so no two threads ask for the same sector.
  DEVICE void prepare() {
    const Epilogue e = C::epilogue(p);
    const int i = threadIdx.x;
    if constexpr (HAS_SPARE_REGISTERS) {
      columns = load_column_terms<4>(e, first_n(), p.n);
    } else if (const int n = tile.row + 4 * i; i < TILE_ROWS / 4 && n < p.n) {
      if (e.scale_n.data && (e.scale_n.stride || i == 0)) prefetch_l1(entry(e.scale_n, n));
      if (e.bias.data) prefetch_l1(entry(e.bias, n));
    }
    if (const int m = tile.column + 8 * i; m < m_end() && e.scale_m.data && (e.scale_m.stride || i == 0)) {
      prefetch_l1(entry(e.scale_m, m));
    }
    if (const int n = tile.row + i % 8 * 16; e.addend && n < p.n) {
#pragma unroll 1
      for (int j = i / 8, m; (m = token(j / 2) + j % 2) < m_end(); j += CONSUMER_THREADS / 8) {
        prefetch_l2(e.addend + i64(m) * e.addend_stride + (i64(n) << size_log2(e.out_type)));
      }
    }
  }

  DEVICE void finish(const typename C::Sums& sums) {
    const Epilogue e = C::epilogue(p);
    send(sums);
    if (!HAS_SPARE_REGISTERS) columns = load_column_terms<4>(e, first_n(), p.n);
    // With two warps a scheduler, each instruction costs several clocks, so the usual outputs get loops of their own.
    if (e.by_fours && e.out_type == BF16) {
      add_and_store<BF16>();
    } else if (e.by_fours && e.out_type == FP16) {
      add_and_store<FP16>();
    } else {
      add_and_store<ANY_TYPE>();
    }
  }

 private:
  DEVICE u32 barrier() const { return shared_address(&shared.barriers->partials); }

  // It holds [slot][rank][PAIR_BYTES], where the slot counts this block's pairs.
  DEVICE u8* buffer() const { return shared.stage(p.own_slabs ? shared.stages : 0); }

  DEVICE void send(const typename C::Sums& sums) const {
    const u32 pairs = ceil_div(m_end() - tile.column, 2), t = threadIdx.x % 4;
    const u32 inverse = (p.cluster.inverse >> 46) + 1;  // 16 bits are enough here
    const auto divide = [&](u32 x) { return x * inverse >> 16; };
    u8* mine = buffer() + tile.rank * PAIR_BYTES + place_in_pair(threadIdx.x / 32, threadIdx.x % 32 / 4, t);
    const auto values = [&](int j) { return float4{sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]}; };
    if (splits() > 1) {
      if (!p.own_slabs) cluster_arrive_relaxed();
      const u32 bytes = divide(pairs + splits() - 1 - tile.rank) * (splits() - 1) * PAIR_BYTES;
      if (threadIdx.x == 0) mbarrier_arrive_expect_tx(barrier(), bytes);
      cluster_wait();  // Every block has started, and none still reads operands from its buffer.
#pragma unroll
      for (int j = 0; j < C::WIDTH / 8; ++j) {
        const u32 pair = 4 * j + t, owner = pair - divide(pair) * splits();
        u8* place = mine + (pair - owner) * PAIR_BYTES;
        if (pair < pairs && owner != tile.rank)
          st_async(mapa(shared_address(place), owner), values(j), mapa(barrier(), owner));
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
    const Epilogue e = C::epilogue(p);
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int n = first_n(), end = n < p.n ? m_end() : 0, m_step = 2 * WARPS * splits();
    Outputs<4, TYPE> outputs[2] = {{1.f}, {1.f}};
    const auto load = [&](int m) {
      if (!e.addend && !e.scale_m.data) return;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (m + i < end) outputs[i].load(e, m + i, n, p.n);
      }
    };
    int m = token(warp);
    load(m);
    // A warp's pairs are a multiple of 8 apart, so they all have the same places.
    const u8* arrived = buffer() + warp * splits() * PAIR_BYTES + lane % 2 * 8;
    u32 places[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) places[i] = place_in_pair(lane / 4, lane / 2 % 2 * 4 + i, u32(m) / 2);
    if (splits() > 1) mbarrier_wait(barrier(), 0);

#pragma unroll 1
    for (; m < end; m += m_step, arrived += (WARPS - 1) * splits() * PAIR_BYTES) {
      const Outputs<4, TYPE> first = outputs[0], second = outputs[1];
      load(m + m_step);
      Floats<4> totals[2] = {};
#pragma unroll 1
      for (int rank = 0; rank < splits(); ++rank, arrived += PAIR_BYTES) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 part = *reinterpret_cast<const float2*>(arrived + places[i]);
          totals[0][i] += part.x, totals[1][i] += part.y;
        }
      }
      first.store(e, columns, m, n, p.n, totals[0]);
      if (m + 1 < end) second.store(e, columns, m + 1, n, p.n, totals[1]);
    }
  }
};

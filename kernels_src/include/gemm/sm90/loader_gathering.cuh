// For a narrow grouped tile whose 16-bit tokens lie anywhere in `a`. TMA cannot gather rows, so the tokens' warp copies
// them by cp.async, with TMA's swizzle. That saves a sorted copy of them, which for wide tiles is the quicker way.
#pragma once
#include "gemm/sm90/loader.cuh"

template <class C>
struct GatheringLoader : TwinTmaLoader<C> {
  static constexpr int ARRIVALS = 1 + 32;
  static constexpr bool USES_CP_ASYNC = true;
  static_assert(C::SWAP && C::A::BITS == 16 && !C::Store::HAS_STORE_WARPS);

  static DEVICE void run(const Params& p, const Ring<C>& ring, int warp, int lane) {
    if (warp == 0) return TwinTmaLoader<C>::run(p, ring, warp, lane);
    typename C::Scheduler tile(p);
    TmaLoader<C>::begin(p);
    Cursor cursor;
    do {
      gather_tile(p, ring, tile, lane, cursor);
    } while (tile.next());
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  // In a pass each lane copies 16 bytes. Passes go by eight tokens, the last of which may repeat.
  static constexpr int CHUNKS = 8 * C::DEPTH, PASS_TOKENS = 32 / CHUNKS, PASSES = C::WIDTH / PASS_TOKENS;

  static DEVICE void gather_tile(const Params& p, const Ring<C>& ring, const typename C::Scheduler& tile, u32 lane,
                                 Cursor& cursor) {
    const u32 chunk = lane % CHUNKS, first = lane / CHUNKS;
    u32 sources[PASSES];
#pragma unroll
    for (int i = 0; i < PASSES; ++i) {
      sources[i] = p.groups.sources[min(tile.column + first + i * PASS_TOKENS, tile.token_end() - 1)];
    }
#pragma unroll 1
    for (u32 step = 0; step < tile.steps; ++step, cursor.advance(ring.stages)) {
      const u32 offset = 16 * (step * CHUNKS + chunk);
      const u32 slice = shared_address(ring.stage(cursor.stage)) + chunk / 8 * C::WIDTH * 128;
      const u32 place = slice + first * 128 + (chunk % 8 ^ first) * 16;
      ring.wait_until_empty(cursor);
#pragma unroll
      for (int i = 0; i < PASSES; ++i) {
        const int token = i * PASS_TOKENS;
        if (token % 8 == 0 && token >= tile.columns()) break;
        cp_async_16_or_zeros((place ^ token % 8 * 16) + token * 128,
                             p.groups.tokens + offset + sources[i] * p.groups.token_stride,
                             offset < p.groups.token_bytes);
      }
      cp_async_mbarrier_arrive(ring.full(cursor.stage));
    }
  }
};

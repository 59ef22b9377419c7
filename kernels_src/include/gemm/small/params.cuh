// The parameters of gemm/small.cu and gemm/small_grouped.cu, and the shape of a warp's K tile.
#pragma once
#include "gemm/groups.cuh"
#include "weights/traits.cuh"

struct Params {
  Matrix a, b;
  Epilogue epilogue;
  Groups groups;
  Divisor across, blocks;  // with groups: the items of one tile, and the blocks that share all items
  int m, n, k;
  int early;     // whether each warp's first weights load before the PDL wait
  int prefetch;  // whether its next weights go to L2 before that wait, which is safe even if they still change
};

// A block has STRIPS of 16 weight rows, and GROUPS of 8 tokens. A K tile is UNITS units. In a unit a thread loads 16
// bytes of each of its lines of weights, and so has RUNS runs (gemm/decode.cuh) of each row.
template <class A_, class B_, class Scale_, int STRIPS_, int GROUPS_, int UNITS_, bool AHEAD_>
struct Tile {
  using A = A_;
  using B = B_;
  using Scale = Scale_;
  using Sums = Array<Floats<4>, GROUPS_>;  // a thread's, of one strip
  static constexpr int STRIPS = STRIPS_, GROUPS = GROUPS_, UNITS = UNITS_;
  static constexpr bool AHEAD = AHEAD_;  // whether the next K tile's weights load under this one's arithmetic
  static constexpr int M = 8 * GROUPS, N = STRIP_ROWS * STRIPS;

  static constexpr int LINE_ROWS = Lines<B>::ROWS, LINES = LINE_ROWS == 1 ? 2 : 1;  // a thread's, in a strip
  static constexpr int RUNS = 8 * LINES / B::BITS, UNIT_K = 32 * RUNS, K = UNITS * UNIT_K;
  static constexpr int UNIT_BYTES = Lines<B>::STEP_BYTES * UNIT_K / 64, BYTES = UNITS * UNIT_BYTES;
  // A row's 16 bytes are adjacent runs. A strip's are one run of each block.
  static constexpr int RUN_STEP = LINE_ROWS == 1 ? 8 : 32, LANE_STEP = LINE_ROWS == 1 ? 8 * RUNS : 8;

  static constexpr int SCALES = ceil_div(8 * RUNS, Scale::BLOCK_K);  // in a thread's part of a row in a unit
  static constexpr bool FP32_SCALES = SAME<Scale, Fp32Scale>;
  static_assert(!FP32_SCALES || K == Scale::BLOCK_K, "a K tile has one fp32 scale a row, which its first unit loads");
};

// Where a thread is along K. Its warp is at K tile `tile`, and moves by `stride` of them.
template <class T>
struct Position {
  const Params& p;
  int tile, stride;
  int k = tile * T::K + T::LANE_STEP * (threadIdx.x % 4);
  bool is_whole = false;  // whether the K tile is known to lie within K

  DEVICE void advance() { tile += stride, k += stride * T::K; }
  DEVICE Position as_whole() const { return {p, tile, stride, k, true}; }
  DEVICE bool has_tile() const { return u32(k) / T::K * T::K < p.k; }

  // What lies past K loads as zeros, with the last block's scale.
  DEVICE bool is_within_k(int offset_k) const { return is_whole || k < p.k - offset_k; }
  DEVICE u32 clamped(int offset_k) const { return is_whole ? k + offset_k : min(k + offset_k, p.k - 1); }

  DEVICE u32 load_scale(const Scales& scales, const u8* row, int offset_k) const {
    const int block = clamped(offset_k) / T::Scale::BLOCK_K;
    if (T::FP32_SCALES) return *reinterpret_cast<const u32*>(row + i64(block) * scales.word_stride);
    return row[scale_byte_offset(scales, block)];
  }
};

// Has an address worked out here, before a wait. The compiler would do that after it, at the first use.
DEVICE void settle(const u8*& address) {
  u64 global = __cvta_generic_to_global(address);
  asm volatile("" : "+l"(global));
  address = static_cast<const u8*>(__cvta_global_to_generic(global));
}

// One run of an operand that is not packed, as 16-bit pairs. FOLDED is for MXFP4.
template <class Element, class Scale, bool FOLDED, int WORDS>
DEVICE Words<4> run_of(const Words<WORDS>& words, int run, u32 scale) {
  if constexpr (Element::BITS == 16) {
    return {words[4 * run], words[4 * run + 1], words[4 * run + 2], words[4 * run + 3]};
  } else if constexpr (Element::BITS == 8) {
    return decode_run<Element, Scale>({words[2 * run], words[2 * run + 1]}, scale);
  } else if constexpr (SAME<Scale, NvScale>) {
    return nvfp4_to_fp16(words[run], scale);
  } else {
    return FOLDED ? mxfp4_to_bf16_folded(words[run], scale) : decode_run<Element, Scale>({words[run], 0}, scale);
  }
}

// Decodes a strip of packed weights from shared memory, for mma and wgmma alike.
#pragma once
#include "weights/traits.cuh"

// The lines are LINE_BYTES apart, and rows are swizzled as TMA does it. With MIXES, strips 2i and 2i + 1 hold gate rows
// and their up rows, and each of the two readers takes 8 rows of both: a thread then has a gate and its up.
template <class B, class Half, int LINE_BYTES, bool MIXES = false>
struct StripReader {
  static constexpr bool BY_ROWS = B::LINE_ROWS == 1;
  static constexpr int STRIP_BYTES = STRIP_ROWS / B::LINE_ROWS * LINE_BYTES;

  Floats<2> inverses;  // for the caller to set, if B::NORMALIZES

  StripReader() = default;
  DEVICE StripReader(u32 strip, u32 lane) : row(lane / 4 + MIXES * strip % 2 * 8) {
    const u32 first = MIXES ? strip & ~1 : strip,
              line = MIXES ? lane / 8 % 2 * 16 + strip % 2 * 8 + lane % 8 : lane % 16;
    constexpr int SWIZZLED = LINE_BYTES < 128 ? LINE_BYTES : 128;
    const u32 of_lane = BY_ROWS ? line * LINE_BYTES + (lane / 16 * 16 ^ lane % 8 * SWIZZLED / 128 * 16)
                                : chunk_offset(lane % 8, lane / 8);
    strip_offset = first * STRIP_BYTES, lane_offset = opaque(strip_offset + of_lane);
    selector = (B::BITS == 8 ? 0x5410 : 0x6240) + strip % 2 * (B::BITS == 8 ? 0x2222 : 0x1111);
  }

  // All that a thread needs to decode a block.
  struct Bits {
    Words<4> codes;
    typename B::Scales scales;
  };

  // The whole warp calls this. `upper` and `lower` are the records of the strips that hold those rows. For the second
  // block of 64 values, `first` may be what the first one gave.
  DEVICE Bits fetch(const Records& records, const u8* lines, const u8* upper, const u8* lower, u32 block,
                    const Bits* first = nullptr) const {
    const u32 cell_offset = block * 32 / B::CELL_K * B::CELL_BYTES;
    if (!B::RECORD_BYTES) upper = lines + strip_offset + cell_offset, lower = upper + MIXES * STRIP_BYTES;
    return {first && B::CELL_K == 64 ? first->codes : fetch_codes(lines, cell_offset),
            first && B::RECORD_BYTES ? first->scales : B::load_scales(records, RowPlaces<MIXES>{upper, lower, row})};
  }

  DEVICE Fragments decode(const Records& records, const Bits& bits, u32 block) const {
    return decode_block(typename B::template Decoder<Half, false>(records, bits.scales, inverses), bits.codes,
                        block % 2);
  }

 private:
  u32 row, strip_offset, lane_offset, selector;

  DEVICE Words<4> fetch_codes(const u8* lines, u32 cell_offset) const {
    const u32 address = shared_address(lines) + (BY_ROWS ? lane_offset ^ cell_offset : lane_offset + cell_offset);
    Words<4> codes = ldmatrix_x4(address);
    if constexpr (MIXES && !BY_ROWS) {
      const Words<4> up = ldmatrix_x4(address + STRIP_BYTES);
#pragma unroll
      for (int i = 0; i < 4; ++i) codes[i] = prmt(codes[i], up[i], selector);
    }
    return codes;
  }
};

// A warp's pass along K. It goes by slices, each one mma deep: 32 bytes of each token.
#pragma once
#include "gemm/sm80/loader.cuh"

// One slice of a warp's operands, in registers.
template <class T>
struct Slice {
  using A = typename T::A;
  using B = typename T::B;
  static constexpr bool HAS_FP32_SCALES = SAME<typename T::Scale, Fp32Scale>;
  // FP8 mma keeps only about 14 bits of a sum, so each result is promoted: added to true fp32 sums.
  static constexpr bool PROMOTES = HAS_FP32_SCALES || (A::BITS == 8 && NVKERN_LEVEL >= 89);

  Words<4> strips[T::STRIPS];
  Words<4> group_pairs[T::GROUPS / 2];
  Words<2> row_scales[T::STRIPS], token_scales[T::GROUPS];

  DEVICE void add_to(typename T::Sums& sums) const {
#pragma unroll
    for (int j = 0; j < T::GROUPS; ++j) {
#pragma unroll
      for (int i = 0; i < T::STRIPS; ++i) {
        Floats<4> partial{};
        multiply(PROMOTES ? partial : sums[i][j], i, j);
        if constexpr (PROMOTES) add_scaled(sums[i][j], partial, row_scales[i], token_scales[j]);
      }
    }
  }

 private:
  DEVICE void multiply(Floats<4>& d, int strip, int group) const {
    const u32 low = group_pairs[group / 2][group % 2 * 2], high = group_pairs[group / 2][group % 2 * 2 + 1];
    if constexpr (A::BITS == 8) {
      mma_m16n8k32<B, A>(d, strips[strip], low, high);
    } else {
      mma_m16n8k16<A>(d, strips[strip], low, high);
    }
  }
};

// Decodes one of a warp's strips of microscaled weights. `block` counts the step's blocks of 32 along K.
template <class T>
struct RawStrip {
  using Weights = typename T::Weights;
  static constexpr float SUM_FACTOR = 1.f;

  u32 row;  // the thread's upper one, in the tile

  DEVICE void start(const Params&, u32 strip, int) { row = STRIP_ROWS * strip + threadIdx.x % 32 / 4; }

  DEVICE Fragments decode(const Params&, const u8* weights, u32 step, u32 block, bool) const {
    using B = typename T::B;
    using Scale = typename T::Scale;
    const u32 k = 32 * block + 8 * (threadIdx.x % 4);
    const u8* codes = weights + Weights::SCALES_OFFSET + (step * T::STEP_K % Scale::WORD_K + k) / Scale::BLOCK_K;
    const auto of_row = [&](int further) {
      const u8* run = weights + Weights::at(threadIdx.x % 32 / 4, k * B::BITS / 8) +
                      (row / 16 * 16 + further) * Weights::LINE_BYTES;
      return decode_run<B, Scale>(load_run<B>(run, 0), codes[4 * (row + further)]);
    };
    return interleave_rows(of_row(0), of_row(8));
  }
};

// The same for packed weights.
template <class T>
struct PackedStrip {
  using B = typename T::B;
  using Weights = typename T::Weights;
  static constexpr float SUM_FACTOR = B::template SUM_FACTOR<typename T::A>;

  StripReader<B, typename T::A, Weights::LINE_BYTES> reader;
  typename decltype(reader)::Bits bits;
  u32 strip;

  // `first_row` is the strip's, in the whole weight.
  DEVICE void start(const Params& p, u32 index, int first_row) {
    strip = index, reader = {strip, threadIdx.x % 32};
#pragma unroll
    for (int i = 0; B::NORMALIZES && i < 2; ++i) {
      reader.inverses[i] = inverse_factor(p.b.records, first_row + threadIdx.x % 32 / 4 + 8 * i);
    }
  }

  DEVICE Fragments decode(const Params& p, const u8* weights, u32, u32 block, bool follows) {
    const u8* record =
        weights + Weights::SCALES_OFFSET + (block / 2 * Weights::ROWS / STRIP_ROWS + strip) * B::RECORD_BYTES;
    bits = reader.fetch(p.b.records, weights, record, record, block, follows ? &bits : nullptr);
    return reader.decode(p.b.records, bits, block);
  }
};

// Fetches a warp's slices from the stages, in order.
template <class T, int RUN>
struct SliceReader {
  using Tokens = typename T::Tokens;
  using Weights = typename T::Weights;
  static constexpr int PART_K = T::STEP_K / T::WARPS_K, SLICES = PART_K * T::A::BITS / 256;  // of a warp's step
  static constexpr bool DECODES = T::B::BITS != T::A::BITS;
  static_assert(T::GROUPS % 2 == 0 && SLICES % 2 == 0);

  using Strip = Choose<IS_PACKED<typename T::B>, PackedStrip<T>, RawStrip<T>>;

  const Params& p;
  const Scheduler<T>& tile;
  const u32 lane = threadIdx.x % 32;
  Strip strips[T::STRIPS];
  Fragments decoded[T::STRIPS];  // two slices at a time

  DEVICE SliceReader(const Params& p, const Scheduler<T>& tile) : p(p), tile(tile) {
#pragma unroll
    for (int i = 0; i < T::STRIPS; ++i) {
      const int place = min(tile.row + tile.warp_row + STRIP_ROWS * i, u32(p.n - 1) / STRIP_ROWS * STRIP_ROWS);
      strips[i].start(p, tile.warp_row / STRIP_ROWS + i, weight_row<RUN>(p.epilogue.gate, place));
    }
  }

  DEVICE Slice<T> read(const u8* stage, u32 step, int slice) {
    const u8* weights = stage + Tokens::BYTES;
    const u32 offset = 32 * (tile.warp_part * SLICES + slice);
    const u32 first_pair = Tokens::at(tile.warp_token + lane / 16 * 8 + lane % 8, offset + lane / 8 % 2 * 16);
    const u32 first_strip = Weights::at(tile.warp_row + lane % 16, offset + lane / 16 * 16);
    Slice<T> read;
#pragma unroll
    for (int i = 0; i < T::STRIPS; ++i) {
      if constexpr (DECODES) {
        if (slice % 2 == 0)
          decoded[i] = strips[i].decode(p, weights, step, tile.warp_part * (SLICES / 2) + slice / 2, slice % 4 == 2);
        read.strips[i] = decoded[i][slice % 2];
      } else {
        read.strips[i] = ldmatrix_x4(shared_address(weights) + first_strip + 16 * i * Weights::LINE_BYTES);
      }
      read.row_scales[i] = scales<Weights>(weights, tile.warp_row + 16 * i + lane / 4, 8);
    }
#pragma unroll
    for (int j = 0; j < T::GROUPS; ++j) {
      if (j % 2 == 0) {
        read.group_pairs[j / 2] = ldmatrix_x4(shared_address(stage) + first_pair + 8 * j * Tokens::LINE_BYTES);
      }
      read.token_scales[j] = scales<Tokens>(stage, tile.warp_token + 8 * j + lane % 4 * 2, 1);
    }
    return read;
  }

 private:
  // The fp32 scales of two rows, or ones.
  template <class P>
  static DEVICE Words<2> scales(const u8* panel, u32 row, int apart) {
    if (!Slice<T>::HAS_FP32_SCALES) return {__float_as_uint(1.f), __float_as_uint(1.f)};
    const u32* words = reinterpret_cast<const u32*>(panel + P::SCALES_OFFSET);
    return {words[row], words[row + apart]};
  }
};

// A step's last slice is multiplied after the barrier that ends the step, which hides the next step's first fetch.
template <class T, int RUN>
DEVICE void multiply_tile(const Params& p, const Scheduler<T>& tile, Loader<T, RUN>& loader, typename T::Sums& sums) {
  using Reader = SliceReader<T, RUN>;
  constexpr int SLICES = Reader::SLICES;
  Reader reader(p, tile);
  const u8* stage = loader.start();
  Slice<T> next = reader.read(stage, tile.first_step, 0);
#pragma unroll 1
  for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step) {
#pragma unroll
    for (int slice = 1; slice <= SLICES; ++slice) {
      const Slice<T> present = next;
      if (slice == SLICES) stage = loader.advance();
      next = reader.read(stage, step + slice / SLICES, slice % SLICES);
      present.add_to(sums);
    }
  }
  loader.finish();
#pragma unroll
  for (int i = 0; i < 4 * T::GROUPS * T::STRIPS; ++i) {
    sums[i / (4 * T::GROUPS)][i / 4 % T::GROUPS][i % 4] *= Reader::Strip::SUM_FACTOR;
  }
}

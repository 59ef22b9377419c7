// The parameters of gemm/tiled.cu, and the shape of its tile.
//
// The weights are mma's rows, in strips of 16, and the tokens its columns, in groups of 8.
#pragma once
#include "gemm/groups.cuh"
#include "weights/reader.cuh"

struct Params {
  Matrix a, b;
  Epilogue epilogue;
  Groups groups;
  float* planes;  // null, or where the sums go for gemm/sum.cu: [gridDim.z, m, n rounded up to 4]
  int m, n;
  int a_chunks, b_chunks;    // of 16 bytes, in a line of each operand
  int steps_of_64;           // in all of K
  int steps, longer_splits;  // K steps of each plane; the first few planes have one more
  Divisor band;              // for reuse in L2, this many token tiles run on each weight tile in turn
  int stages;
};

constexpr int MAX_STAGES = 6;

// One step of one operand in shared memory. Then comes a word of scales for each row, or a packed weight's records.
template <class Element_, class Scale_, int ROWS_, int STEP_K_>
struct Panel {
  using Element = Element_;
  using Scale = Scale_;
  static constexpr int ROWS = ROWS_, STEP_K = STEP_K_;
  static constexpr bool SCALED = !SAME<Scale, NoScale>;
  static constexpr int LINE_ROWS = Lines<Element>::ROWS, LINES = ROWS / LINE_ROWS;
  static constexpr int LINE_BYTES = Lines<Element>::STEP_BYTES * STEP_K / 64;
  static constexpr int RECORD_BYTES = Lines<Element>::RECORD_BYTES, RECORDS = ROWS / STRIP_ROWS * STEP_K / 64;
  static constexpr int SCALES_OFFSET = LINES * LINE_BYTES;
  static constexpr int BYTES = ceil_div(SCALES_OFFSET + SCALED * 4 * ROWS + RECORDS * RECORD_BYTES, 128) * 128;
  static_assert(!RECORD_BYTES || STEP_K % 64 == 0);
  static_assert(!SCALED || Scale::WORD_K % STEP_K == 0);

  // The XOR puts one chunk of eight adjacent rows in different banks; or a pair of chunks of four rows, which is how
  // microscaled FP8 is read. Padding would too, but it slows cp.async.
  static DEVICE u32 at(u32 line, u32 offset) {
    constexpr int BYTES = LINE_BYTES < 128 ? LINE_BYTES : 128;
    constexpr int CHUNKS = Scale::MICRO && Element::BITS == 8 ? 2 : 1;
    return line * LINE_BYTES + (LINE_ROWS > 1 ? offset : offset ^ line % (8 / CHUNKS) * BYTES / 128 * 16 * CHUNKS);
  }
};

// A warp has STRIPS by GROUPS of the tile, and one of WARPS_K equal parts of each step. With a gate, strips of gate
// rows and of their up rows alternate.
template <class A_, class B_, class Scale_, int STRIPS_, int GROUPS_, int WARPS_N_, int WARPS_M_, int WARPS_K_,
          int STEP_K_>
struct Tile {
  using A = A_;
  using B = B_;
  using Scale = Scale_;
  static constexpr int STRIPS = STRIPS_, GROUPS = GROUPS_, STEP_K = STEP_K_;
  static constexpr int WARPS_N = WARPS_N_, WARPS_M = WARPS_M_, WARPS_K = WARPS_K_;
  static constexpr int THREADS = 32 * WARPS_N * WARPS_M * WARPS_K;
  using Sums = Array<Array<Floats<4>, GROUPS>, STRIPS>;  // a thread's

  // A stage holds the tokens and then the weights. gemm/expand.cu has applied the scales of microscaled tokens.
  using Tokens = Panel<A, Choose<Scale::MICRO, NoScale, Scale>, 8 * GROUPS * WARPS_M, STEP_K>;
  using Weights = Panel<B, Scale, 16 * STRIPS * WARPS_N, STEP_K>;
  static constexpr int STAGE_BYTES = Tokens::BYTES + Weights::BYTES;
};

// A consumer warpgroup's pass along K for one tile: 64 rows by WIDTH columns.
#pragma once
#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"

template <class C>
struct MainLoop {
  using Sums = typename C::Sums;

  const Shared<C>& shared;
  const Schedule<C>& tile;
  Cursor& cursor;
  u32 consumer;
  // What stays the same from step to step. Lane 0 tells the cluster's other block that the warp has read a stage, and
  // lane 1 this block, unless all lanes do.
  u32 lane = threadIdx.x % 32;
  u32 is_messenger = kept(lane == 0 ? tile.multicast() : lane == 1 && !C::SCALED);
  u32 first_empty = C::WIDE ? kept(mapa(shared.empty(0), tile.rank ^ (lane == 0 && tile.multicast()))) : 0;
  Packed::Places places{threadIdx.x / 32 * 2 * Packed::BLOCK_BYTES, lane};

  DEVICE void run(Sums& sums) {
    if constexpr (C::DEQUANTISE) {
      run_dequantised(sums);
    } else if constexpr (C::PROMOTE && C::WIDTH == 256) {
      run_promoted_halves(sums);
    } else if constexpr (C::PROMOTE) {
      run_promoted(sums);
    } else {
      run_direct(sums);
    }
  }

 private:
  // This thread's upper row within the tile. The lower one is 8 further.
  static DEVICE int upper_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

  // A descriptor has no room for the upper bits of an address, which name the block within its cluster.
  DEVICE u32 place_of(int stage) const {
    return (shared_address(shared.base) & 0x3FFFF) / 16 + stage * (C::STAGE_BYTES / 16);
  }

  // Waits for the next stage, and returns it.
  DEVICE int acquire() {
    const int stage = cursor.stage;
    mbarrier_wait(shared.full(stage), cursor.phase);
    cursor.advance(shared.stages);
    return stage;
  }

  DEVICE void release(int stage) const {
    if (C::PACKED) __syncwarp();  // every lane has read its weights
    if (C::SCALED || (!C::WIDE && is_messenger)) mbarrier_arrive(shared.empty(stage));
    if (C::WIDE && is_messenger) mbarrier_arrive_remote(first_empty + 8 * stage);
  }

  // Starts one step with both operands in shared memory.
  template <int N>
  DEVICE void start(Floats<N>& d, int stage, int first_column, bool accumulate) const {
    const u32 columns = place_of(stage) + first_column * 128 / 16;
    const u32 rows = place_of(stage) + (C::COLUMN_BYTES + consumer * 64 * 128) / 16;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u64 left = wgmma_descriptor(rows + 2 * i), right = wgmma_descriptor(columns + 2 * i);
      if constexpr (C::SWAP) {
        wgmma<typename C::B, typename C::A>(d, left, right, accumulate || i > 0);
      } else {
        wgmma<typename C::A, typename C::B>(d, left, right, accumulate || i > 0);
      }
    }
    wgmma_commit();
  }

  // 16-bit operands, and FP8 with fast accumulation. While this warpgroup waits, the other keeps the tensor cores busy.
  DEVICE void run_direct(Sums& sums) {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      const int stage = acquire();
      start(sums, stage, 0, step > 0);
      // A flat step is too short for that, so there one step runs while the next is started.
      wgmma_wait<C::FLAT>();
      if (!C::FLAT || step > 0) release(C::FLAT ? previous : stage);
      previous = stage;
    }
    if (C::FLAT) wgmma_wait<0>();
    pin(sums);
  }

  // FP8 wgmma keeps only about 14 bits of a sum, so each step's result moves into true fp32, with its block scales.
  // That happens a part at a time, of at most 128 columns.
  static constexpr int PART = C::WIDTH < 128 ? C::WIDTH : 128;
  static constexpr bool EACH_COLUMN = SAME<typename C::Scale, Fp32Scale>;
  using Partial = Floats<PART / 2>;

  // Those of a thread's two rows, and the one that a part's columns share.
  struct PartScales {
    Floats<2> of_rows;
    float of_columns;
  };

  // A load queues behind the reads of any wgmma that is running, so it has to come long before its use.
  DEVICE PartScales load_scales(int stage, int part) const {
    if (!C::SCALED) return {{1.f, 1.f}, 1.f};
    const float* scales = reinterpret_cast<const float*>(shared.scale_words(stage));
    return {{scales[upper_row()], scales[upper_row() + 8]}, EACH_COLUMN ? 1.f : scales[TILE_ROWS + part]};
  }

  // Waits until `partial` is complete and adds it. With `is_last`, it releases the stage as soon as it can.
  template <int STILL_RUNNING>
  DEVICE void promote(Sums& sums, Partial& partial, PartScales scales, int stage, int part, bool is_last) const {
    // A load has a thread's scales for 16 columns. Where there are registers, the first ones come before the wait.
    constexpr int LOADS = EACH_COLUMN ? PART / 16 : 0, EARLY = C::WIDTH == 256 || C::FLAT ? 2 : 0;
    const float4* words = reinterpret_cast<const float4*>(shared.scale_words(stage) + TILE_ROWS + part * PART);
    Floats<4> of_columns[PART / 16];
#pragma unroll
    for (int i = 0; i < LOADS && i < EARLY; ++i) of_columns[i] = to_floats(words[4 * i + lane % 4]);
    wgmma_wait<STILL_RUNNING>();
    pin(partial);
    if (is_last && !EACH_COLUMN) release(stage);
#pragma unroll
    for (int i = EARLY; i < LOADS; ++i) of_columns[i] = to_floats(words[4 * i + lane % 4]);
#pragma unroll
    for (int i = 0; i < PART / 2; ++i) {
      const float of_column = EACH_COLUMN ? of_columns[i / 8][i % 8 / 4 * 2 + i % 2] : scales.of_columns;
      float& sum = sums[part * PART / 2 + i];
      sum = fmaf(partial[i], scales.of_rows[i / 2 % 2] * of_column, sum);
    }
    if (is_last && EACH_COLUMN) release(stage);
  }

  // 256 columns leave registers for only one part, so the time from one's end to the next one's start counts. The next
  // stage and its scales are therefore fetched while the second part runs.
  DEVICE void run_promoted_halves(Sums& sums) {
    int stage = acquire();
    Array<PartScales, 2> scales = {load_scales(stage, 0), load_scales(stage, 1)};
    sums = {};
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      Partial partial;
      start(partial, stage, 0, false);
      promote<0>(sums, partial, scales[0], stage, 0, false);
      start(partial, stage, PART, false);
      const int next = step + 1 < tile.steps ? acquire() : stage;
      const Array<PartScales, 2> next_scales = {load_scales(next, 0), load_scales(next, 1)};
      promote<0>(sums, partial, scales[1], stage, 1, true);
      stage = next, scales = next_scales;
    }
  }

  // Each of these steps runs while the one before it is added. No wgmma may cross a loop's edge, or the compiler
  // serialises them all.
  template <int STEPS>
  DEVICE void promote_steps(Sums& sums) {
    Partial partials[STEPS];
    PartScales scales[STEPS];
    int stages[STEPS];
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      stages[i] = acquire();
      scales[i] = load_scales(stages[i], 0);
      start(partials[i], stages[i], 0, false);
      if (i > 0) promote<1>(sums, partials[i - 1], scales[i - 1], stages[i - 1], 0, true);
    }
    promote<0>(sums, partials[STEPS - 1], scales[STEPS - 1], stages[STEPS - 1], 0, true);
  }

  DEVICE void run_promoted(Sums& sums) {
    constexpr int STEPS = C::SWAP ? 1 : C::WIDTH == 32 ? 4 : 2;
    int step = 0;
    sums = {};
#pragma unroll 1
    for (; STEPS > 1 && step + STEPS <= tile.steps; step += STEPS) promote_steps<STEPS>(sums);
#pragma unroll 1
    for (; step < tile.steps; ++step) promote_steps<1>(sums);
  }

  // This warp's 16 weight rows, for one of a step's two blocks of 32.
  DEVICE Fragments decode(int stage, int step, int block) const {
    using B = typename C::B;
    using Scale = typename C::Scale;
    const u8* rows = shared.stage(stage) + C::COLUMN_BYTES;
    if constexpr (C::PACKED) {
      return Packed::decode<typename C::A>(Packed::load_shared(rows + block * Packed::BLOCK_BYTES, places));
    } else {
      const int t = threadIdx.x % 4;
      const u32 k = u32(tile.first_step + step) * C::STEP_K % Scale::WORD_K + 32 * block + 8 * t;
      const auto row = [&](int r) {
        const u8* codes = reinterpret_cast<const u8*>(shared.scale_words(stage) + r);
        const uint2 run = load_run<B>(rows + (2 * r + block) * (32 * B::BITS / 8), t);
        return decode_run<B, Scale>(run, codes[k / Scale::BLOCK_K]);
      };
      return interleave_rows(row(upper_row()), row(upper_row() + 8));
    }
  }

  // The weights are wgmma's register operand. One set of registers is filled while the other is being multiplied.
  DEVICE void run_dequantised(Sums& sums) {
    int previous = 0;
    const auto one_step = [&](Array<Fragments, 2>& weights, int step) {
      const int stage = acquire();
      weights = {decode(stage, step, 0), decode(stage, step, 1)};
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        wgmma<typename C::A>(sums, weights[i / 2][i % 2], wgmma_descriptor(place_of(stage) + 2 * i));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = stage;
    };
    Array<Fragments, 2> even, odd;
    sums = {};
    pin(sums);
    // A copy of the step for an odd last one saves up to 3%, but with microscaled weights it is slow to compile.
#pragma unroll 1
    for (int step = 0; step + C::PACKED < tile.steps; step += 2) {
      one_step(even, step);
      if (!C::PACKED && step + 1 == tile.steps) break;
      one_step(odd, step + 1);
    }
    if (C::PACKED && tile.steps % 2) one_step(even, tile.steps - 1);
    wgmma_wait<0>();
    pin(sums);
    release(previous);
  }
};

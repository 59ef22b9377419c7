// The ring of stages in shared memory, which all threads fill by cp.async.
#pragma once
#include "gemm/sm80/scheduler.cuh"

// One thread's part in copying the steps of one operand, a Panel. Values past the last row, or past the end of the
// block's K, become zero. RUN is that of gemm/epilogue.cuh.
template <class P, int THREADS, int RUN = 0>
struct PanelLoader {
  static constexpr int LINE_CHUNKS = P::LINE_BYTES / 16;
  static constexpr int LINE_THREADS = P::LINE_ROWS > 1 ? THREADS / P::LINES : LINE_CHUNKS,
                       PASS_LINES = THREADS / LINE_THREADS;
  static_assert(THREADS % LINE_THREADS == 0 && (P::LINE_ROWS > 1 || PASS_LINES % 8 == 0),
                "passes have the same swizzle");
  static_assert(!P::SCALED || P::ROWS <= THREADS);

  const Matrix& matrix;
  const Gate& gate;
  const u32 line = threadIdx.x / LINE_THREADS, chunk = threadIdx.x % LINE_THREADS;
  const u8 *source, *scales;
  int lines_left, chunks_left;  // from this thread's first chunk
  bool has_scales;

  DEVICE PanelLoader(const Matrix& matrix, const Gate& gate, int first_row, int rows, int first_step, int steps,
                     int chunks)
      : matrix(matrix), gate(gate) {
    const int first_line = u32(first_row) / P::LINE_ROWS + line, first_chunk = first_step * LINE_CHUNKS;
    source = matrix.data + line_offset(first_line) + i64(first_chunk + chunk) * 16;
    lines_left = int(ceil_div(u32(rows), P::LINE_ROWS)) - first_line;
    chunks_left = min(chunks - first_chunk, steps * LINE_CHUNKS) - int(chunk);
    scales = scale_row(matrix.scales, weight_row<RUN>(gate, first_row + threadIdx.x));
    has_scales = P::SCALED && int(threadIdx.x) < min(rows - first_row, P::ROWS);
  }

  // Those of a thread's first line and of a pass add up, since the two numbers have no bit in common.
  DEVICE i64 line_offset(u32 index) const {
    return (RUN ? u32(weight_row<RUN>(gate, index * P::LINE_ROWS)) / P::LINE_ROWS : index) * matrix.stride;
  }

  // Starts the copy of the next step, whose number is `step`.
  DEVICE void load(u8* panel, u32 step, bool exists) {
    const u32 destination = shared_address(panel) + P::at(line, 16 * chunk);
#pragma unroll
    for (int j = 0; j < LINE_CHUNKS; j += LINE_THREADS) {
      const int lines = j < chunks_left ? lines_left : 0;
#pragma unroll
      for (int i = 0; i < P::LINES; i += PASS_LINES) {
        const bool is_inside = (j + LINE_THREADS <= LINE_CHUNKS || j + chunk < LINE_CHUNKS) &&
                               (i + PASS_LINES <= P::LINES || i + line < P::LINES);
        const u8* from = source + line_offset(i) + 16 * j;
        if (is_inside) cp_async_16_or_zeros(destination + i * P::LINE_BYTES + 16 * j, from, i < lines);
      }
    }
    source += P::LINE_BYTES, chunks_left -= LINE_CHUNKS;
    if constexpr (P::SCALED) {
      u32* own = reinterpret_cast<u32*>(panel + P::SCALES_OFFSET) + threadIdx.x;
      const int word = step / (P::Scale::WORD_K / P::STEP_K);
      if (!P::Scale::MICRO || word < matrix.scales.whole_words) {
        cp_async_4(shared_address(own), scales + i64(word) * matrix.scales.word_stride, has_scales && exists);
      } else if (has_scales && exists) {
        *own = gather_scale_word(matrix.scales, scales, word);
      }
    }
  }
};

// The same for a packed weight's records, which a panel holds as [steps of 64][strips][RECORD_BYTES].
template <class P, int THREADS, int RUN>
struct RecordLoader {
  static constexpr int CHUNKS = P::RECORD_BYTES / 16, STRIPS = P::ROWS / STRIP_ROWS;
  static constexpr int PASSES = ceil_div(P::RECORDS * CHUNKS, THREADS);

  const u8* sources[PASSES ? PASSES : 1];  // null past the last strip

  DEVICE RecordLoader(const Params& p, int first_row) {
    if constexpr (PASSES > 0) {
#pragma unroll
      for (int i = 0; i < PASSES; ++i) {
        const u32 index = i * THREADS + threadIdx.x, offset = index % CHUNKS * 16;
        const int row = first_row + index / CHUNKS % STRIPS * STRIP_ROWS;
        const i64 strip = u32(weight_row<RUN>(p.epilogue.gate, row)) / STRIP_ROWS;
        const bool exists = row < p.n && offset < p.b.records.strip_bytes;
        sources[i] = exists ? p.b.records.data + strip * p.b.records.strip_bytes + offset : nullptr;
      }
    }
  }

  DEVICE void load(const Params& p, u8* panel, u32 step) const {
    if constexpr (PASSES > 0) {
#pragma unroll
      for (int i = 0; i < PASSES; ++i) {
        const u32 index = i * THREADS + threadIdx.x;
        const u32 of_64 = step * (P::STEP_K / 64) + (P::STEP_K > 64 ? index / (CHUNKS * STRIPS) : 0);
        const u8* source = sources[i] + record_of<typename P::Element>(p.b.records, of_64) * p.b.records.stride;
        if (index < P::RECORDS * CHUNKS) {
          cp_async_16_or_zeros(shared_address(panel + P::SCALES_OFFSET) + 16 * index, source,
                               sources[i] && of_64 < p.steps_of_64);
        }
      }
    }
  }
};

// Every stage is in flight or being read: one is refilled as soon as all warps have left it.
template <class T, int RUN>
struct Loader {
  DEVICE Loader(const Params& p, const Scheduler<T>& tile, u8* memory)
      : p(p),
        tokens(p.a, p.epilogue.gate, tile.token, p.m, tile.first_step, tile.steps, p.a_chunks),
        weights(p.b, p.epilogue.gate, tile.row, p.n, tile.first_step, tile.steps, p.b_chunks),
        records(p, tile.row),
        memory(memory),
        stages(p.stages),
        step(tile.first_step),
        end(tile.first_step + tile.steps) {}

  // Fills the ring, and returns the first stage once that has landed.
  DEVICE const u8* start() {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) load(i);
    wait<1>();
    return memory;
  }

  // The warp has finished reading the present stage. Returns the next, once that has landed.
  DEVICE const u8* advance() {
    wait<2>();
    load(stage);
    stage = stage + 1 == stages ? 0 : stage + 1;
    return memory + stage * T::STAGE_BYTES;
  }

  // After this the ring's memory is free for other uses.
  DEVICE void finish() const {
    cp_async_wait<0>();
    __syncthreads();
  }

 private:
  const Params& p;
  PanelLoader<typename T::Tokens, T::THREADS> tokens;
  PanelLoader<typename T::Weights, T::THREADS, RUN> weights;
  RecordLoader<typename T::Weights, T::THREADS, RUN> records;
  u8* memory;
  int stages, step, end, stage = 0;

  DEVICE void load(int into) {
    u8* place = memory + into * T::STAGE_BYTES;
    weights.load(place + T::Tokens::BYTES, step, step < end);
    records.load(p, place + T::Tokens::BYTES, step);
    tokens.load(place, step, step < end);
    cp_async_commit();
    ++step;
  }

  // Until all threads have at most `stages` - FEWER steps in flight. The instruction takes only a constant.
  template <int FEWER, int STAGES = 2>
  DEVICE void wait() const {
    if (STAGES == MAX_STAGES || stages == STAGES) cp_async_wait<STAGES - FEWER>();
    if constexpr (STAGES < MAX_STAGES) return wait<FEWER, STAGES + 1>();
    __syncthreads();
  }
};

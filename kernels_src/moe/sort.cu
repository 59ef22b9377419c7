// Sorts the slots by expert: it gives each a row, copies or notes its token there, and writes the table of the grouped
// products.
//
// A block has a run of slots. It counts the ids of all slots for itself, so that it waits for no other block: an
// expert's rows go first to the slots before the run, and then to the block's own. The last block has no slots, and
// writes the table.
#include "moe/slots.cuh"
#include "moe/table.cuh"

struct Params {
  SlotIds ids;
  Table table;
  int* rows;     // of each slot; -1 if its expert does not exist
  int* sources;  // null; or where each row's token is noted, and not copied
  const u8* x;
  i64 stride_bytes;
  uint4* sorted;
  // FP8 tokens have `scale_count` scales each, which lie these many floats apart. Adjacent tokens have adjacent scales.
  const float* scales;
  float* sorted_scales;
  int scale_count, scale_stride, sorted_scale_stride;
  int vectors;  // of 16 bytes, in a token
  int top_k, slots, block_slots;
};

constexpr int IDS_AT_ONCE = 8;

// What a thread copies at a time: vector `column` of a token, and its scale of that number if it has so many.
struct Piece {
  u32 token, column;
  uint4 vector;
  float scale;
};

DEVICE Piece load_piece(const Params& p, u32 token, u32 column, u32 end_slot) {
  Piece piece{token, column};
  if (token * p.top_k < end_slot && !p.sources) {
    piece.vector = reinterpret_cast<const uint4*>(p.x + token * p.stride_bytes)[column];
    if (column < p.scale_count) piece.scale = p.scales[i64(column) * p.scale_stride + token];
  }
  return piece;
}

DEVICE Piece first_piece(const Params& p, u32 slot, u32 end_slot) {
  return load_piece(p, slot / p.top_k + threadIdx.x / p.vectors, threadIdx.x % p.vectors, end_slot);
}

// Copies the tokens of the slots from `start` to `stop`, whose rows are `rows`. Each piece loads while the one before
// it is stored.
DEVICE void copy_tokens(const Params& p, Piece piece, const int* rows, u32 start, u32 stop) {
  const u32 token_step = blockDim.x / p.vectors, column_step = blockDim.x % p.vectors;
  while (piece.token * p.top_k < stop) {
    const u32 column = piece.column + column_step, wraps = column >= p.vectors;
    const Piece next = load_piece(p, piece.token + token_step + wraps, column - wraps * p.vectors, stop);
    const u32 first = piece.token * p.top_k;
#pragma unroll 4
    for (u32 slot = max(first, start); slot < min(first + p.top_k, stop); ++slot) {
      const int row = rows[slot - start];
      if (row < 0) continue;
      p.sorted[i64(row) * p.vectors + piece.column] = piece.vector;
      if (piece.column < p.scale_count) p.sorted_scales[i64(piece.column) * p.sorted_scale_stride + row] = piece.scale;
    }
    piece = next;
  }
}

__global__ void __launch_bounds__(MAX_GROUPS) sort_slots(const __grid_constant__ Params p) {
  // `earlier` counts an expert's slots before the block's own, and then becomes the expert's next row.
  __shared__ int earlier[MAX_GROUPS], later[MAX_GROUPS], rows[MAX_GROUPS], totals[32];
  const u32 first = min(blockIdx.x * p.block_slots, u32(p.slots)), end = min(first + p.block_slots, u32(p.slots));
  earlier[threadIdx.x] = later[threadIdx.x] = 0;
  __syncthreads();
  griddep_wait();
  griddep_launch_dependents();

  Piece piece = first_piece(p, first, end);
  for (u32 base = threadIdx.x; base < p.slots; base += IDS_AT_ONCE * blockDim.x) {
    Array<int, IDS_AT_ONCE> experts;
#pragma unroll
    for (int i = 0; i < IDS_AT_ONCE; ++i) {
      experts[i] = index_of(p.ids, base + i * blockDim.x, base + i * blockDim.x < p.slots);
    }
#pragma unroll
    for (int i = 0; i < IDS_AT_ONCE; ++i) {
      if (experts[i] >= 0) atomicAdd((base + i * blockDim.x < first ? earlier : later) + experts[i], 1);
    }
  }
  __syncthreads();
  const int end_row = running<SUM>(earlier[threadIdx.x] + later[threadIdx.x], totals);
  if (first == end) return write_table(p.table, end_row);
  earlier[threadIdx.x] = end_row - later[threadIdx.x];

  for (u32 start = first; start < end; start += blockDim.x) {
    const u32 stop = min(start + blockDim.x, end), slot = start + threadIdx.x;
    const int expert = index_of(p.ids, slot, slot < stop);
    if (start != first) piece = first_piece(p, start, stop);
    __syncthreads();  // `earlier` is complete, and the last round has read its `rows`.
    const int row = rows[threadIdx.x] = expert < 0 ? -1 : atomicAdd(earlier + expert, 1);
    if (slot < stop) p.rows[slot] = row;
    if (p.sources && row >= 0) p.sources[row] = slot / p.top_k;
    if (p.sources) continue;
    __syncthreads();
    copy_tokens(p, piece, rows, start, stop);
  }
}

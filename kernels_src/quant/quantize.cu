// The quantisers of a row-major input. A thread owns spans of 16 adjacent values (quant/spans.cuh), which it reads once
// and keeps in registers. Unless the caller gives it, a tensor-wide scale takes two launches: partial_amax, then
// quantize_blocks, in which every warp reduces the partial maxima for itself.
#include "quant/quantizers.cuh"

template <int COUNT>
DEVICE Input<COUNT> wait_for_input(const Params& p, const Array<Span, COUNT>& spans) {
  const auto input = locate(p.x, spans, p.problem.aligned);
  if (blockIdx.x < p.problem.prefetching_blocks) prefetch<SPAN>(input);
  griddep_wait();
  griddep_launch_dependents();
  return input;
}

// 32 registers let an SM hold all of its threads. The compiler finds that by itself for the MX formats.
template <class Quantizer>
constexpr int BLOCKS_PER_SM = 0;  // as it likes
template <class Order>
constexpr int BLOCKS_PER_SM<Fp8Block<Order>> = NVKERN_LEVEL == 90 ? 4 : 0;

template <class Quantizer, int ROWS>
__global__ void __launch_bounds__(512, BLOCKS_PER_SM<Quantizer>) quantize_blocks(const __grid_constant__ Params p) {
  const auto spans = own_spans<SPAN, ROWS>(p.problem);
  const auto input = wait_for_input(p, spans);
  const auto values = load_values<SPAN>(input);
  quantize_spans(Quantizer(p), p, spans, values);
}

// One thread block for each row, or each group of more than 128 values. What the registers cannot hold is read twice:
// for the scale, and to quantise.
// 64 registers allow a block of 1024 threads, and 56 leave an SM room for four more warps.
template <class Rule, int SPANS>
__global__ void __maxnreg__(Rule::WHOLE_ROW ? 56 : 64) quantize_rows(const __grid_constant__ Params p) {
  const u32 row = Rule::WHOLE_ROW ? blockIdx.x : blockIdx.x / p.groups;
  const u32 group = Rule::WHOLE_ROW ? 0 : blockIdx.x % p.groups, start = group * p.group_size;
  const u32 step = blockDim.x * SPAN, first = start + threadIdx.x * SPAN, rest = first + SPANS * step;
  Problem problem = p.problem;  // its rows end where the group does
  if constexpr (!Rule::WHOLE_ROW) problem.columns = min(u32(problem.columns), start + p.group_size);
  Array<Span, SPANS> spans;
#pragma unroll
  for (int i = 0; i < SPANS; ++i) spans[i] = span_at(problem, row, first + i * step);
  const auto load_at = [&](u32 column) {
    return load_values<SPAN>(locate<1>(p.x, {span_at(problem, row, column)}, problem.aligned))[0];
  };
  const auto input = wait_for_input(p, spans);

  Reach<Rule::TWO_SIDES> reach;
#pragma unroll 1
  for (u32 column = rest; column < problem.columns; column += step) reach.include(load_at(column));
  const auto values = load_values<SPAN>(input);
#pragma unroll
  for (int i = 0; i < SPANS; ++i) reach.include(values[i]);
  reach.include_thread_block();
  const Rule rule(p, reach);

#pragma unroll
  for (int i = 0; i < SPANS; ++i) rule.quantize(p, spans[i], values[i]);
#pragma unroll 1
  for (u32 column = rest; column < problem.columns; column += step) {
    rule.quantize(p, span_at(problem, row, column), load_at(column));
  }
  if (threadIdx.x == 0) rule.store_scales(p, spans[0].row, group);
}

// One scale, and one thread block, for each tile of 128 x 128.
template <int THREADS>
__global__ void __launch_bounds__(THREADS, 2) quantize_tiles(const __grid_constant__ Params p) {
  constexpr int LANES = SEGMENT / SPAN, ROWS = 128 * LANES / THREADS;
  const u32 down = blockIdx.x / p.problem.segments, across = blockIdx.x % p.problem.segments;
  const auto spans = stacked_spans<ROWS>(p.problem, down * 128 + threadIdx.x / LANES * ROWS,
                                         across * SEGMENT + threadIdx.x % LANES * SPAN);
  const auto input = wait_for_input(p, spans);
  quantize_spans(Fp8Tile(p), p, spans, load_values<SPAN>(input));
}

// Each thread block writes the amax of the finite values in its chunks of x. The chunks are taken last to first: the
// end of x is what the kernel that wrote it left in L2, and the start is what the next launch reads first.
template <int THREADS, int ROWS>
__global__ void __launch_bounds__(THREADS) partial_amax(const __grid_constant__ Params p) {
  const u32 groups = ceil_div(u32(p.problem.rows), ROWS) * p.problem.segments;
  const int chunks = ceil_div(groups, THREADS * SPAN / SEGMENT);
  griddep_wait();
  griddep_launch_dependents();
  float amax = 0.f;
#pragma unroll 1
  for (int chunk = chunks - 1 - int(blockIdx.x); chunk >= 0; chunk -= gridDim.x) {
    const auto spans = own_spans<SPAN, ROWS>(p.problem, chunk);
    amax = fmaxf(amax, finite_amax(load_values<SPAN>(locate(p.x, spans, p.problem.aligned))));
  }
  amax = cta_amax(amax);
  if (threadIdx.x == 0) own_partials(p)[blockIdx.x] = amax;
}

"""The launch with which an op rounds its own activations to FP8, for a product with packed FP8 weights."""

import math
from typing import NamedTuple

from nvkern.core.formats import DType, ceil_div, round_up
from nvkern.gemm.arrays import Operand, Scales, Vector
from nvkern.interop.view import Layout
from nvkern.ops.quant import spans
from nvkern.ops.quant.quantize_launches import SPAN
from nvkern.ops.quant.quantize_plans import block_kernel, block_threads, row_kernel, row_threads
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.sources import Variant

ROW_SPANS = 2  # of a thread
ROW_KERNEL = row_kernel("Fp8Row<AsPacked>", ROW_SPANS)
BLOCK_KERNEL = block_kernel("Fp8Block<AsPacked>", 1)
LINE_SCALES = 32  # in a cache line
MAX_TOKENS = 2**29 - LINE_SCALES  # the GEMMs step from one block's scales to the next in 32 bits


class RoundedTokens(NamedTuple):
    launch: Launch  # it lets the next launch start at once, so give that one `follows_own`
    scratch: dict[str, Layout]
    operand: Operand  # the product's `a`
    row_scales: Vector | None  # its `scale_m`


def rounded_tokens(array: str, x: Layout, gpu: Gpu, *, by_row: bool) -> RoundedTokens:
    """Round `x` as `quantize` does to "fp8_row" or "fp8_1x128", but with each 16 codes in the packed weights' order.

    `x` is `[..., K]`, with evenly spaced rows, and K is a multiple of 32.
    """
    rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
    data_name, scale_name = f"{array}.codes", f"{array}.scales"
    data = Layout.dense((rows, columns), DType.E4M3)
    if by_row:
        scale = Layout.dense((rows, 1), DType.FP32)
        kernel, threads, grid = ROW_KERNEL, row_threads(columns, ROW_SPANS), (rows, 1, 1)
        block_scales, row_scales = None, Vector.of(scale_name, scale)
    else:
        if rows > MAX_TOKENS:
            raise ValueError(f"{array} has {rows} rows; at most {MAX_TOKENS} can be rounded by block, so split them")
        scale = Layout.dense((ceil_div(columns, spans.SEGMENT), round_up(rows, LINE_SCALES)), DType.FP32)
        kernel, threads = BLOCK_KERNEL, block_threads(x.size, gpu)
        grid = spans.grid(rows, columns, SPAN, 1, threads)
        block_scales, row_scales = Scales.fp32(scale_name, columns, 1, scale.shape[1]), None
    params = {
        "x": spans.source(array, x),
        "data": spans.target(data_name, data),
        "scale": spans.target(scale_name, scale),
        "problem": spans.problem(rows, columns, x.rows_aligned(16), spans.prefetches(gpu, threads)),
        "data_aligned": 1,
    }
    operand = Operand.of(data_name, data, block_scales)
    return RoundedTokens(
        Launch(kernel, grid, threads, params), {data_name: data, scale_name: scale}, operand, row_scales
    )


def variants(*, by_row: bool | None = None) -> list[Variant]:
    """The kernel for one way of rounding, or by default both."""
    return [ROW_KERNEL, BLOCK_KERNEL] if by_row is None else [ROW_KERNEL if by_row else BLOCK_KERNEL]

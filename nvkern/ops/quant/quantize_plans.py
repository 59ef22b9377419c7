"""The plans of `quantize` for a row-major input: kernels_src/quant/quantize.cu."""

import itertools
from collections.abc import Iterator

from nvkern.core.formats import ceil_div, round_up
from nvkern.core.plan import Arguments, Plan
from nvkern.ops.quant import quantize_launches as launches
from nvkern.ops.quant import spans
from nvkern.ops.quant.quantize_launches import AMAX_KERNEL, ROW_RULES, SPAN
from nvkern.ops.quant.quantized_formats import TENSOR_SCALED
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.sources import Variant, variant

FILE = "quant/quantize.cu"
TILE_THREADS = 512
SHARED_THREADS = 128  # of a block that has several groups
BLOCK_THREADS = (512, 256, 128, 64)
TILE_KERNEL = variant(FILE, "quantize_tiles", TILE_THREADS)


def block_kernel(rule: str, rows_per_thread: int) -> Variant:
    return variant(FILE, "quantize_blocks", rule, rows_per_thread)


def row_kernel(rule: str, spans_per_thread: int) -> Variant:
    return variant(FILE, "quantize_rows", rule, spans_per_thread)


def row_threads(columns: int, spans_per_thread: int) -> int:
    """Of a block that has one row, or one group, of this length."""
    return min(round_up(max(ceil_div(columns, SPAN * spans_per_thread), 1), 32), 1024)


def block_threads(values: int, gpu: Gpu) -> int:
    """Of a block whose threads have one span each. A small matrix takes small blocks, to reach every SM."""
    return next((threads for threads in BLOCK_THREADS if threads * SPAN * gpu.sms <= 2 * values), BLOCK_THREADS[-1])


def _row_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    for per_thread in (2, 1):
        kernel, threads = row_kernel(ROW_RULES[a.format], per_thread), row_threads(launches.group_size(a), per_thread)
        blocks, sharing = a.scale.size, {}
        if threads == 32 and a.format != "fp8_row":
            lanes = 1 << (ceil_div(launches.group_size(a), SPAN * per_thread) - 1).bit_length()
            threads, sharing = SHARED_THREADS, {"lanes": lanes, "last_group": a.scale.size - 1}
            blocks = ceil_div(a.scale.size * lanes, threads)
        yield Plan({"spans": per_thread}, [launches.launch(a, gpu, kernel, (blocks, 1, 1), threads, **sharing)])


def _tile_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    yield Plan({"threads": TILE_THREADS}, [launches.launch(a, gpu, TILE_KERNEL, (a.scale.size, 1, 1), TILE_THREADS)])


def _default_block(a: Arguments, gpu: Gpu) -> tuple[int, int]:
    """The spans of a thread, and the threads of a block."""
    spans_per_sm = a.x.size / SPAN / gpu.sms
    if a.format == "fp8_tensor" or (a.format == "nvfp4" and spans_per_sm > spans.RESIDENT_THREADS):
        return 2, 128  # two spans share the work of finding the tensor's scale
    return 1, block_threads(a.x.size, gpu)


def _block_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    matrices, _, columns = spans.stack_shape(a.x)
    others = itertools.product((1, 2) if a.format in TENSOR_SCALED else (1,), BLOCK_THREADS)
    for per_thread, threads in dict.fromkeys([_default_block(a, gpu), *others]):
        grid = spans.grid(launches.covered_rows(a), columns, SPAN, per_thread, threads, matrices)
        main = launches.launch(a, gpu, block_kernel(launches.block_rule(a), per_thread), grid, threads)
        yield launches.block_plan(a, gpu, {"spans": per_thread, "threads": threads}, main)


def variants(format: str) -> list[Variant]:
    if format in TENSOR_SCALED:
        counts = (1, 2) if format == "nvfp4" else (2,)
        return [AMAX_KERNEL, *(block_kernel(rule, count) for rule in launches.block_rules(format) for count in counts)]
    if format == "fp8_128x128":
        return [TILE_KERNEL]
    rows = [row_kernel(ROW_RULES[format], 2)] if format in ROW_RULES else []
    return [*(block_kernel(rule, 1) for rule in launches.block_rules(format)), *rows]


def choose(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    if launches.has_long_groups(a):
        return _row_plans(a, gpu)
    return _tile_plans(a, gpu) if a.format == "fp8_128x128" else _block_plans(a, gpu)

"""From bf16, fp16 or fp32 to the FP8, FP4 and 4-bit integer formats."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nvkern.core import checks
from nvkern.core.dispatch import call
from nvkern.core.formats import DType, ceil_div, round_up
from nvkern.core.plan import Arguments, Op, Plan, Rows, Sample
from nvkern.core.sampling import blank
from nvkern.core.token_axes import ROW_A_TOKEN
from nvkern.interop.view import Layout
from nvkern.ops.quant import spans
from nvkern.ops.quant.quantized_formats import (
    FORMAT_OPTIONS,
    MICROSCALED,
    SAMPLE_SIZES,
    SCALE_PAIRS,
    Format,
    format_of,
    format_options,
    formats_from,
    require_matrices,
    resolved_options,
    scale_pair,
)
from nvkern.reference import quantize as reference
from nvkern.reference.formats import swizzle as swizzle_reference
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import Address
from nvkern.runtime.sources import Variant, variant

SPAN, MAX_PARTIALS = 16, 128  # as in quant/quantize.cu
BLOCK_RULES = {
    "fp8_tensor": "Fp8Tensor",
    "fp8_1x128": "Fp8Block",
    "mxfp8": "Mx<E4m3>",
    "mxfp4": "Mx<E2m1>",
    "nvfp4": "Nvfp4",
    "int4": "ShortGroups<Int4>",
    "uint4": "ShortGroups<Uint4>",
}
ROW_RULES = {"fp8_row": "Fp8Row<InOrder>", "int4": "Int4", "uint4": "Uint4"}
TILE_THREADS = 512
AMAX_THREADS, AMAX_SPANS = 1024, 2
BLOCK_THREADS = (512, 256, 128, 64)
TILE_KERNEL = variant("quant/quantize.cu", "quantize_tiles", TILE_THREADS)
AMAX_KERNEL = variant("quant/quantize.cu", "partial_amax", AMAX_THREADS, AMAX_SPANS)


def quantize(
    x: Any,
    format: str,
    *,
    swizzle: bool = False,
    group_size: int | None = None,
    out: tuple[Any, Any] | None = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """Quantise bf16, fp16 or fp32 `x` of shape `[R, K]` along K. Returns `(data, scale)`; `out` has the same form.

    `data` is e4m3 `[R, K]`, or `[R, K / 2]` with two 4-bit codes a byte. A value is its element times its scale. The
    element is the code less 8 in int4, and less its zero point in uint4. The last block of a row may be partial.

    | format        | scale                                                      |
    |---------------|------------------------------------------------------------|
    | fp8_tensor    | fp32 `[1]`                                                 |
    | fp8_row       | fp32 `[R, 1]`                                              |
    | fp8_1x128     | fp32 `[R, K / 128]`                                        |
    | fp8_128x128   | fp32 `[R / 128, K / 128]`                                  |
    | mxfp8, mxfp4  | e8m0 `[R, K / 32]`, rounded up                             |
    | nvfp4         | the list of e4m3 `[R, K / 16]` and fp32 `[1]`              |
    | int4          | `[R, K / group_size]`, in the type of `x`                  |
    | uint4         | the list of that, and uint8 zero points of the same shape  |

    `group_size` is 32, 64, a multiple of 128, or K; by default 128. With `swizzle`, one-byte scales come in the flat
    128x4 layout. A NaN or infinity never affects another row.

    Each matrix of a stack `[E, R, K]` is quantised on its own, and every result gains a leading axis of E.
    """
    options = format_options(format, swizzle, group_size)
    if format not in SCALE_PAIRS:
        return call(QUANTIZE, arrays=(x,), options=options, out=out, pdl=pdl, stream=stream)
    op = QUANTIZE_NVFP4 if format == "nvfp4" else QUANTIZE_UINT4
    if out is None:
        data, *scales = call(op, arrays=(x,), options=options, pdl=pdl, stream=stream)
        return data, scales
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise ValueError(f"out must be (data, {SCALE_PAIRS[format]}) for {format}")
    call(op, arrays=(x,), options=options, out=(out[0], *scale_pair("out[1]", out[1], format)), pdl=pdl, stream=stream)
    return out


def _format(a: Arguments) -> Format:
    return format_of(a.format, a.group_size, a.x.shape[-1], DType(str(a.x.dtype)))


def _infer(a: Arguments) -> list[Layout]:
    checks.require_dtype("x", a.x, *spans.SOURCE_TYPES)
    require_matrices("x", a.x)
    format, (*stack, rows, columns) = _format(a), a.x.shape
    if columns % format.per_byte:
        raise ValueError(f"x has {columns} columns; {a.format} packs two values a byte, so it needs an even number")
    data = Layout.dense((*stack, rows, columns // format.per_byte), format.element)
    scale = Layout.dense((*stack, *format.scale_shape(rows, columns, a.swizzle)), format.scale)
    if a.format not in SCALE_PAIRS:
        return [data, scale]
    second = Layout.dense(scale.shape, DType.UINT8) if format.is_integer else Layout.dense((*stack, 1), DType.FP32)
    return [data, scale, second]


def _matrix_reference(a: Arguments, x: np.ndarray) -> Sequence[np.ndarray]:
    format = _format(a)
    if format.block_rows is None:
        return reference.quantize_fp8_tensor(x)
    if format.block_columns is None:
        return reference.quantize_fp8_rows(x)
    if format.is_integer:
        return reference.quantize_integers(x, format.block_columns, has_zero_points=a.format == "uint4")
    if format.scale is DType.FP32:
        return reference.quantize_fp8(x, (format.block_rows, format.block_columns))
    results = reference.quantize_nvfp4(x) if a.format == "nvfp4" else reference.quantize_mx(x, format.element)
    return results[0], swizzle_reference(results[1]) if a.swizzle else results[1], *results[2:]


def _block_kernel(format: str, rows_per_thread: int) -> Variant:
    return variant("quant/quantize.cu", "quantize_blocks", BLOCK_RULES[format], rows_per_thread)


def _row_kernel(format: str, spans_per_thread: int) -> Variant:
    return variant("quant/quantize.cu", "quantize_rows", ROW_RULES[format], spans_per_thread)


def row_threads(columns: int, spans_per_thread: int) -> int:
    """Of a block that has one row, or one group, of this length."""
    return min(round_up(max(ceil_div(columns, SPAN * spans_per_thread), 1), 32), 1024)


def block_threads(values: int, gpu: Gpu) -> int:
    """Of a block whose threads have one span each. A small matrix takes small blocks, to reach every SM."""
    return next((threads for threads in BLOCK_THREADS if threads * SPAN * gpu.sms <= 2 * values), BLOCK_THREADS[-1])


def _group_size(a: Arguments) -> int:
    """The values of a row that share a scale, at most."""
    columns = a.x.shape[-1]
    return min(_format(a).block_columns or columns, columns)


def _launch(a: Arguments, kernel: Variant, blocks: int, threads: int, prefetches: int, **more: Any) -> Launch:
    """Each matrix has this many blocks."""
    matrices, rows, columns = spans.stack_shape(a.x)
    aligned = spans.is_aligned(a.x, a.data, columns, SPAN)
    params = {
        "x": spans.source("x", a.x),
        "data": spans.target("data", a.data),
        "scale": spans.target("scale", a.scale),
        "problem": spans.problem(rows, columns, aligned, prefetches if matrices == 1 else 0, matrices),
    }
    if _format(a).is_integer:
        more |= {"group_size": _group_size(a), "groups": a.scale.shape[-1]}
    if a.format == "uint4":
        more["zero_point"] = spans.target("zero_point", a.zero_point)
    return Launch(kernel, (blocks, matrices, 1), threads, params | more)


def _row_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    blocks = math.prod(a.scale.shape[-2:])
    for per_thread in (2, 1):
        threads = row_threads(_group_size(a), per_thread)
        launch = _launch(a, _row_kernel(a.format, per_thread), blocks, threads, spans.prefetches(gpu, threads))
        yield Plan({"spans": per_thread}, [launch])


def _tile_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    launch = _launch(a, TILE_KERNEL, math.prod(a.scale.shape[-2:]), TILE_THREADS, spans.prefetches(gpu, TILE_THREADS))
    yield Plan({"threads": TILE_THREADS}, [launch])


def _default_block(a: Arguments, gpu: Gpu) -> tuple[int, int]:
    """The spans of a thread, and the threads of a block."""
    spans_per_sm = a.x.size / SPAN / gpu.sms
    if a.format == "fp8_tensor" or (a.format == "nvfp4" and spans_per_sm > spans.RESIDENT_THREADS):
        return 2, 128  # two spans share the work of finding the tensor's scale
    return 1, block_threads(a.x.size, gpu)


def _block_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    matrices, rows, columns = spans.stack_shape(a.x)
    more: dict[str, Any] = {}
    first: list[Launch] = []
    scratch = {}
    if a.swizzle:  # the grid also covers the padding, to zero it
        more["swizzled_tiles"] = _format(a).swizzled_tiles(columns)
        more["padded_rows"] = rows = round_up(rows, 128)
    if a.format in ("fp8_tensor", "nvfp4"):
        count = min(spans.grid(a.x.shape[-2], columns, SPAN, AMAX_SPANS, AMAX_THREADS)[0], gpu.sms, MAX_PARTIALS)
        scratch["partials"] = Layout.dense((matrices * count,), DType.FP32)
        more["partials"], more["partial_count"] = Address("partials"), count
        name = "global_scale" if a.format == "nvfp4" else "scale"
        more["global_scale"] = spans.target(name, getattr(a, name))
        first = [_launch(a, AMAX_KERNEL, count, AMAX_THREADS, 0, **more)]
    default = _default_block(a, gpu)
    for per_thread, threads in dict.fromkeys([default, *itertools.product((1, 2) if first else (1,), BLOCK_THREADS)]):
        blocks = spans.grid(rows, columns, SPAN, per_thread, threads)[0]
        prefetches = 0 if first else spans.prefetches(gpu, threads)
        launch = _launch(a, _block_kernel(a.format, per_thread), blocks, threads, prefetches, **more)
        yield Plan({"spans": per_thread, "threads": threads}, [*first, launch], scratch)


def _choose(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    if a.format == "fp8_row" or (a.format in ROW_RULES and _group_size(a) > spans.SEGMENT):
        return _row_plans(a, gpu)
    return _tile_plans(a, gpu) if a.format == "fp8_128x128" else _block_plans(a, gpu)


def _variants(gpu: Gpu) -> list[Variant]:
    blocks = [_block_kernel(format, 1) for format in ("fp8_1x128", "mxfp8", "mxfp4", "int4")]
    rows = [_row_kernel(format, 2) for format in ("fp8_row", "int4")]
    return [*blocks, _block_kernel("fp8_tensor", 2), *rows, TILE_KERNEL, AMAX_KERNEL]


def _sample(format: str, rows: int, columns: int) -> None:
    quantize(blank(DType.BF16, rows, columns), format, swizzle=format in MICROSCALED)


QUANTIZE = Op(
    name="quantize",
    arrays=("x",),
    outputs=("data", "scale"),
    infer=_infer,
    choose=_choose,
    reference=lambda a: reference.by_matrix(lambda x: _matrix_reference(a, x), a.x),
    variants=_variants,
    options=FORMAT_OPTIONS,
    resolve=resolved_options,
    added={"group_size": None},
    rules={"x": Rows(), "data": Rows(), "scale": Rows()},
    token_axes={"x": ROW_A_TOKEN},
    sample=Sample(_sample, SAMPLE_SIZES, formats_from("fp8_1x128")),
)

# An op's outputs are fixed, and these formats have a third.
QUANTIZE_NVFP4 = dataclasses.replace(
    QUANTIZE,
    name="quantize_nvfp4",
    outputs=("data", "scale", "global_scale"),
    variants=lambda gpu: [_block_kernel("nvfp4", 1), _block_kernel("nvfp4", 2), AMAX_KERNEL],
    prepared={},
)
QUANTIZE_UINT4 = dataclasses.replace(
    QUANTIZE,
    name="quantize_uint4",
    outputs=("data", "scale", "zero_point"),
    variants=lambda gpu: [_block_kernel("uint4", 1), _row_kernel("uint4", 2)],
    added={},
    rules={**QUANTIZE.rules, "zero_point": Rows()},
    prepared={},
)

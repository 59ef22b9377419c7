"""From bf16, fp16 or fp32 to the FP8 and FP4 formats."""

import dataclasses
import itertools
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
    FORMATS,
    MICROSCALED,
    SAMPLE_SIZES,
    format_options,
    formats_from,
    nvfp4_scales,
)
from nvkern.reference import quantize as reference
from nvkern.reference.formats import swizzle as swizzle_reference
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Extent, Launch
from nvkern.runtime.params import Address
from nvkern.runtime.sources import Variant, variant

SPAN, MAX_PARTIALS = 16, 128  # as in quant/quantize.cu
BLOCK_RULES = dict(fp8_tensor="Fp8Tensor", fp8_1x128="Fp8Block", mxfp8="Mx<E4m3>", mxfp4="Mx<E2m1>", nvfp4="Nvfp4")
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
    out: tuple[Any, Any] | None = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """Quantise bf16, fp16 or fp32 `x` of shape `[R, K]` along K. Returns `(data, scale)`; `out` has the same form.

    `data` is e4m3 `[R, K]`, or packed FP4 `[R, K / 2]`. A value is its element times its scale. The last block of a row
    may be partial.

    | format        | scale                                         |
    |---------------|-----------------------------------------------|
    | fp8_tensor    | fp32 `[1]`                                    |
    | fp8_row       | fp32 `[R, 1]`                                 |
    | fp8_1x128     | fp32 `[R, K / 128]`                           |
    | fp8_128x128   | fp32 `[R / 128, K / 128]`                     |
    | mxfp8, mxfp4  | e8m0 `[R, K / 32]`, rounded up                |
    | nvfp4         | the list of e4m3 `[R, K / 16]` and fp32 `[1]` |

    With `swizzle`, one-byte scales come in the flat 128x4 layout. A NaN or infinity never affects another row.
    """
    options = format_options(format, swizzle)
    if format != "nvfp4":
        return call(QUANTIZE, arrays=(x,), options=options, out=out, pdl=pdl, stream=stream)
    if out is None:
        data, *scales = call(QUANTIZE_NVFP4, arrays=(x,), options=options, pdl=pdl, stream=stream)
        return data, scales
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise ValueError("out must be (data, [block scales, global scale]) for nvfp4")
    call(
        QUANTIZE_NVFP4,
        arrays=(x,),
        options=options,
        out=(out[0], *nvfp4_scales("out[1]", out[1])),
        pdl=pdl,
        stream=stream,
    )
    return out


def _infer(a: Arguments) -> list[Layout]:
    checks.require_dtype("x", a.x, *spans.SOURCE_TYPES)
    checks.require_rank("x", a.x, 2)
    format, (rows, columns) = FORMATS[a.format], a.x.shape
    packed = format.element is DType.FP4
    if packed and columns % 2:
        raise ValueError(f"x has {columns} columns; {a.format} packs two values a byte, so it needs an even number")
    data = Layout.dense((rows, columns // 2 if packed else columns), format.element)
    scale = Layout.dense(format.scale_shape(rows, columns, a.swizzle), format.scale)
    return [data, scale, Layout.dense((1,), DType.FP32)] if a.format == "nvfp4" else [data, scale]


def _reference(a: Arguments) -> Sequence[np.ndarray]:
    format = FORMATS[a.format]
    if format.block_rows is None:
        return reference.quantize_fp8_tensor(a.x)
    if format.block_columns is None:
        return reference.quantize_fp8_rows(a.x)
    if format.scale is DType.FP32:
        return reference.quantize_fp8(a.x, (format.block_rows, format.block_columns))
    results = reference.quantize_nvfp4(a.x) if a.format == "nvfp4" else reference.quantize_mx(a.x, format.element)
    return results[0], swizzle_reference(results[1]) if a.swizzle else results[1], *results[2:]


def _block_kernel(format: str, rows_per_thread: int) -> Variant:
    return variant("quant/quantize.cu", "quantize_blocks", BLOCK_RULES[format], rows_per_thread)


def _row_kernel(spans_per_thread: int) -> Variant:
    return variant("quant/quantize.cu", "quantize_rows", spans_per_thread, "InOrder")


def row_threads(columns: int, spans_per_thread: int) -> int:
    """Of a block that has one row."""
    return min(round_up(max(ceil_div(columns, SPAN * spans_per_thread), 1), 32), 1024)


def block_threads(values: int, gpu: Gpu) -> int:
    """Of a block whose threads have one span each. A small matrix takes small blocks, to reach every SM."""
    return next((threads for threads in BLOCK_THREADS if threads * SPAN * gpu.sms <= 2 * values), BLOCK_THREADS[-1])


def _launch(a: Arguments, kernel: Variant, grid: Extent, threads: int, prefetches: int, **more: Any) -> Launch:
    rows, columns = a.x.shape
    params = {
        "x": spans.source("x", a.x),
        "data": spans.target("data", a.data),
        "scale": spans.target("scale", a.scale),
        "problem": spans.problem(rows, columns, spans.is_aligned(a.x, a.data, columns, SPAN), prefetches),
    }
    return Launch(kernel, grid, threads, params | more)


def _row_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    rows, columns = a.x.shape
    for per_thread in (2, 1):
        threads = row_threads(columns, per_thread)
        launch = _launch(a, _row_kernel(per_thread), (rows, 1, 1), threads, spans.prefetches(gpu, threads))
        yield Plan({"spans": per_thread}, [launch])


def _tile_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    launch = _launch(a, TILE_KERNEL, (a.scale.size, 1, 1), TILE_THREADS, spans.prefetches(gpu, TILE_THREADS))
    yield Plan({"threads": TILE_THREADS}, [launch])


def _default_block(a: Arguments, gpu: Gpu) -> tuple[int, int]:
    """The spans of a thread, and the threads of a block."""
    spans_per_sm = a.x.size / SPAN / gpu.sms
    if a.format == "fp8_tensor" or (a.format == "nvfp4" and spans_per_sm > spans.RESIDENT_THREADS):
        return 2, 128  # two spans share the work of finding the tensor's scale
    return 1, block_threads(a.x.size, gpu)


def _block_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    rows, columns = a.x.shape
    more: dict[str, Any] = {}
    first: list[Launch] = []
    scratch = {}
    if a.swizzle:  # the grid also covers the padding, to zero it
        more["swizzled_tiles"] = FORMATS[a.format].swizzled_tiles(columns)
        more["padded_rows"] = rows = round_up(rows, 128)
    if a.format in ("fp8_tensor", "nvfp4"):
        count = min(spans.grid(a.x.shape[0], columns, SPAN, AMAX_SPANS, AMAX_THREADS)[0], gpu.sms, MAX_PARTIALS)
        scratch["partials"] = Layout.dense((count,), DType.FP32)
        more["partials"], more["partial_count"] = Address("partials"), count
        more["global_scale"] = Address("global_scale" if a.format == "nvfp4" else "scale")
        first = [_launch(a, AMAX_KERNEL, (count, 1, 1), AMAX_THREADS, 0, **more)]
    default = _default_block(a, gpu)
    for per_thread, threads in dict.fromkeys([default, *itertools.product((1, 2) if first else (1,), BLOCK_THREADS)]):
        grid = spans.grid(rows, columns, SPAN, per_thread, threads)
        prefetches = 0 if first else spans.prefetches(gpu, threads)
        launch = _launch(a, _block_kernel(a.format, per_thread), grid, threads, prefetches, **more)
        yield Plan({"spans": per_thread, "threads": threads}, [*first, launch], scratch)


def _choose(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    return {"fp8_row": _row_plans, "fp8_128x128": _tile_plans}.get(a.format, _block_plans)(a, gpu)


def _variants(gpu: Gpu) -> list[Variant]:
    blocks = [_block_kernel(format, 1) for format in ("fp8_1x128", "mxfp8", "mxfp4")]
    return [*blocks, _block_kernel("fp8_tensor", 2), _row_kernel(2), TILE_KERNEL, AMAX_KERNEL]


def _sample(format: str, rows: int, columns: int) -> None:
    quantize(blank(DType.BF16, rows, columns), format, swizzle=format in MICROSCALED)


QUANTIZE = Op(
    name="quantize",
    arrays=("x",),
    outputs=("data", "scale"),
    infer=_infer,
    choose=_choose,
    reference=_reference,
    variants=_variants,
    options=FORMAT_OPTIONS,
    rules={"x": Rows(), "data": Rows(), "scale": Rows()},
    token_axes={"x": ROW_A_TOKEN},
    sample=Sample(_sample, SAMPLE_SIZES, formats_from("fp8_1x128")),
)

# An op's outputs are fixed, and this format has a third.
QUANTIZE_NVFP4 = dataclasses.replace(
    QUANTIZE,
    name="quantize_nvfp4",
    outputs=("data", "scale", "global_scale"),
    variants=lambda gpu: [_block_kernel("nvfp4", 1), _block_kernel("nvfp4", 2), AMAX_KERNEL],
    prepared={},
)

"""The fp32 values of a quantised matrix."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nvkern.core import checks, sampling, token_axes
from nvkern.core.dispatch import call
from nvkern.core.formats import FP8_TYPES, DType
from nvkern.core.plan import CONTIGUOUS, Arguments, Op, Plan, Rows, Sample
from nvkern.core.sampling import by_array
from nvkern.core.token_axes import ROW_A_TOKEN
from nvkern.interop.view import Layout
from nvkern.ops.quant import spans
from nvkern.ops.quant.quantized_formats import (
    FORMAT_OPTIONS,
    FORMATS,
    MICROSCALED,
    SAMPLE_SIZES,
    SCALE_PAIRS,
    Format,
    blank_quantized,
    format_of,
    format_options,
    formats_from,
    require_matrices,
    resized_tensor_scale,
    resolved_options,
    scale_pair,
)
from nvkern.reference import quantize as reference
from nvkern.reference.formats import unswizzle
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import Address
from nvkern.runtime.sources import variant

KERNEL = variant("quant/dequantize.cu", "dequantize")
# As in quant/dequantize.cu.
SPAN, ROWS = 4, 4
ELEMENT_TYPES = {DType.E4M3: 0, DType.E5M2: 1, DType.FP4: 2, DType.UINT8: 3}
SCALE_TYPES = {DType.FP32: 0, DType.E8M0: 1, DType.E4M3: 2, DType.BF16: 3, DType.FP16: 4}


def dequantize(
    data: Any,
    scale: Any,
    format: str,
    *,
    swizzle: bool = False,
    group_size: int | None = None,
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> Any:
    """The values of what `quantize` returned for the same `format`, `swizzle` and `group_size`, in fp32.

    FP8 data may also be e5m2. FP4 data and e8m0 scales may be typed as uint8. Swizzled scales may have any shape. The
    scales of the fp8_ and integer formats may be bf16, fp16 or fp32. NVFP4's global scale may be one a row, `[R, 1]`.
    """
    options = format_options(format, swizzle, group_size)
    arrays = data, scale, None, None
    if format in SCALE_PAIRS:
        first, second = scale_pair("scale", scale, format)
        arrays = (data, first, second, None) if format == "nvfp4" else (data, first, None, second)
    return call(DEQUANTIZE, arrays=arrays, options=options, out=out, pdl=pdl, stream=stream)


def _logical_shape(a: Arguments) -> tuple[int, ...]:
    return *a.data.shape[:-1], a.data.shape[-1] * FORMATS[a.format].per_byte


def _format(a: Arguments) -> Format:
    return format_of(a.format, a.group_size, _logical_shape(a)[-1], FORMATS[a.format].scale)


def _has_row_factors(a: Arguments) -> bool:
    """Whether NVFP4's global scale is one for each row."""
    return a.global_scale is not None and a.global_scale.shape == (*a.data.shape[:-1], 1)


def _check_types(a: Arguments) -> None:
    format = FORMATS[a.format]
    elements = {DType.E4M3: FP8_TYPES, DType.FP4: (DType.FP4, DType.UINT8)}.get(format.element, [format.element])
    scales = {DType.E8M0: (DType.E8M0, DType.UINT8), DType.E4M3: (DType.E4M3,)}.get(format.scale, spans.SOURCE_TYPES)
    checks.require_dtype("data", a.data, *elements)
    checks.require_dtype("scale", a.scale, *scales)
    for second, dtype in (a.global_scale, DType.FP32), (a.zero_point, DType.UINT8):
        if second is not None:
            checks.require_dtype("scale[1]", second, dtype)


def _infer(a: Arguments) -> list[Layout]:
    _check_types(a)
    require_matrices("data", a.data)
    format, (*stack, rows, columns) = _format(a), _logical_shape(a)
    shape = (*stack, *format.scale_shape(rows, columns, a.swizzle))
    if format.block_rows and not a.swizzle:
        checks.require_shape("scale", a.scale, shape)
    elif a.scale.size != math.prod(shape):
        raise ValueError(f"scale has shape {a.scale.shape}; expected {shape}, or another shape of that size")
    elif a.swizzle and not a.scale.is_contiguous:
        raise ValueError(f"scale has strides {a.scale.strides}; swizzled scales must be contiguous")
    elif not a.swizzle and a.scale.size != 1:
        checks.require_shape("scale", a.scale, shape, stack)
    if a.global_scale is not None and a.global_scale.size != math.prod(stack):
        checks.require_shape("scale[1]", a.global_scale, (*stack, 1), (*stack, rows, 1))
    if a.zero_point is not None:
        checks.require_shape("scale[1]", a.zero_point, shape)
    return [Layout.dense((*stack, rows, columns), DType.FP32)]


def _reference(a: Arguments) -> Sequence[np.ndarray]:
    format, (*stack, rows, columns) = _format(a), _logical_shape(a)
    grid, block = format.scale_grid(rows, columns), (format.block_rows or rows, format.block_columns or columns)

    def matrix(data: np.ndarray, scale: np.ndarray, global_scale: Any, zero_point: Any) -> list[np.ndarray]:
        if format.is_integer:
            return [reference.dequantize_integers(data, scale, zero_point, block[1])]
        plain = unswizzle(scale, *grid) if a.swizzle else scale
        return [reference.dequantize(data, plain, block, global_scale)]

    scale = a.scale.reshape(*stack, *((-1,) if a.swizzle else grid))
    global_scale = None if a.global_scale is None else a.global_scale.reshape(*stack, -1)
    return reference.by_matrix(matrix, a.data, scale, global_scale, a.zero_point)


def _choose(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    format, (matrices, rows, columns) = _format(a), spans.stack_shape(a.out)
    aligned = columns % SPAN == 0 and a.data.rows_aligned(SPAN // format.per_byte) and a.out.rows_aligned(16)
    scale = spans.target("scale", a.scale)
    if a.swizzle:
        matrix_bytes = a.scale.size // matrices
    elif format.block_rows:
        matrix_bytes = format.scale_grid(rows, columns)[0] * scale["stride_bytes"]
    else:
        matrix_bytes = a.scale.step * a.scale.dtype.itemsize
    element = a.data.dtype if format.element is DType.E4M3 else format.element
    params = {
        "data": {**spans.target("data", a.data), "type": ELEMENT_TYPES[element]},
        "scale": {**scale, "type": SCALE_TYPES[format.scale if format.can_swizzle else a.scale.dtype]},
        "zero_point": a.zero_point and spans.target("zero_point", a.zero_point),
        "out": spans.target("out", a.out),
        "global_scale": Address("global_scale"),
        "scale_matrix_bytes": matrix_bytes,
        "problem": spans.problem(rows, columns, aligned, matrices=matrices),
        "row_shift": int(math.log2(format.block_rows)) if format.block_rows else 31,  # every row is below 2^31
        "block_columns": format.block_columns or columns,
        "swizzled_tiles": format.swizzled_tiles(columns) if a.swizzle else 0,
        "has_row_factors": int(_has_row_factors(a)),
    }
    for threads in (256, 128):
        launch = Launch(KERNEL, spans.grid(rows, columns, SPAN, ROWS, threads, matrices), threads, params)
        yield Plan({"threads": threads}, [launch])


def _resized_scale(old: Layout, a: Arguments, tokens: int) -> Layout:
    format = _format(a)
    shape = format.scale_shape(tokens, _logical_shape(a)[-1], a.swizzle)
    if a.swizzle:
        return token_axes.shaped(old, shape)
    return ROW_A_TOKEN(old, a, shape[0]) if format.block_rows else resized_tensor_scale(old, a, tokens)


def _sample(format: str, rows: int, columns: int) -> None:
    dequantize(*blank_quantized(format, rows, columns), format, swizzle=format in MICROSCALED)


DEQUANTIZE = Op(
    name="dequantize",
    arrays=("data", "scale", "global_scale", "zero_point"),
    outputs=("out",),
    infer=_infer,
    choose=_choose,
    reference=_reference,
    variants=lambda gpu: [KERNEL],
    optional=("global_scale", "zero_point"),
    options=FORMAT_OPTIONS,
    resolve=resolved_options,
    added={"zero_point": None, "group_size": None},
    rules={"data": Rows(), "scale": Rows(), "global_scale": CONTIGUOUS, "zero_point": Rows(), "out": Rows()},
    token_axes={
        "data": ROW_A_TOKEN,
        "scale": _resized_scale,
        "global_scale": resized_tensor_scale,
        "zero_point": ROW_A_TOKEN,
    },
    operands=by_array(scale=sampling.scales, global_scale=sampling.scales),
    sample=Sample(_sample, SAMPLE_SIZES, formats_from("fp8_1x128")),
)

"""From bf16, fp16 or fp32 to the FP8, FP4 and 4-bit integer formats."""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, Literal, overload

import numpy as np

from nvkern.core import checks, sampling
from nvkern.core.dispatch import call
from nvkern.core.formats import FP8_TYPES, DType
from nvkern.core.plan import CONTIGUOUS, Arguments, Op, Option, Plan, Rows, Sample
from nvkern.core.sampling import blank, by_array
from nvkern.core.token_axes import ROW_A_TOKEN
from nvkern.interop.arrays import dtype_named
from nvkern.interop.view import Layout
from nvkern.ops.quant import quantize_plans, quantize_transposed, spans
from nvkern.ops.quant.quantize_launches import format_in, is_transposed
from nvkern.ops.quant.quantized_formats import (
    FORMAT_OPTIONS,
    FORMATS,
    MICROSCALED,
    SAMPLE_SIZES,
    SCALE_PAIRS,
    TENSOR_SCALED,
    format_options,
    formats_from,
    require_matrices,
    resized_tensor_scale,
    resolved_options,
    scale_pair,
)
from nvkern.reference import quantize as reference
from nvkern.reference.formats import swizzle as swizzle_reference
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.sources import Variant

ROW_ALIGNMENT = 128  # in bytes, with `align_rows`. A GEMM takes rows at multiples of 16, but is 4% slower on them
_DELAYED = "fp8_tensor+amax"  # as a sample's format
_DEFAULT_OPTIONS = {format: (format, False, None, None, False) for format in FORMATS}


@overload
def quantize(
    x: Any, format: str, *, swizzle: bool = ..., group_size: int | None = ..., dtype: Any = ..., scale: Any = ...,
    return_amax: Literal[False] = ..., align_rows: bool = ..., out: tuple[Any, Any] | None = ...,
    pdl: bool | None = ..., stream: Any = ...,
) -> tuple[Any, Any]: ...  # fmt: skip
@overload
def quantize(
    x: Any, format: str, *, swizzle: bool = ..., group_size: int | None = ..., dtype: Any = ..., scale: Any = ...,
    return_amax: bool, align_rows: bool = ..., out: tuple | None = ..., pdl: bool | None = ..., stream: Any = ...,
) -> tuple: ...  # fmt: skip
def quantize(
    x: Any,
    format: str,
    *,
    swizzle: bool = False,
    group_size: int | None = None,
    dtype: Any = None,
    scale: Any = None,
    return_amax: bool = False,
    align_rows: bool = False,
    out: tuple | None = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> tuple:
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

    `dtype` may make FP8 data e5m2. `scale`, an array of one fp32, takes the place of fp8_tensor's scale or nvfp4's
    global one. `return_amax` adds a third result to fp8_tensor: the largest finite magnitude, like `scale` in shape.
    With `align_rows`, each row of `data` starts at a multiple of 128 bytes, so a GEMM need not copy it at any K.

    Each matrix of a stack `[E, R, K]` is quantised on its own, and every result gains a leading axis of E. A transposed
    `x` is read where it lies.
    """
    are_default = swizzle is return_amax is align_rows is False and group_size is dtype is scale is None
    options: tuple | None = _DEFAULT_OPTIONS.get(format) if are_default and type(format) is str else None
    if options is None:
        options = _options(format, swizzle, group_size, dtype, scale, return_amax, align_rows, out)
    if format not in SCALE_PAIRS:
        op = QUANTIZE_WITH_AMAX if return_amax else QUANTIZE
        return call(op, arrays=(x, scale), options=options, out=out, pdl=pdl, stream=stream)
    op = QUANTIZE_NVFP4 if format == "nvfp4" else QUANTIZE_UINT4
    if out is None:
        data, *scales = call(op, arrays=(x, scale), options=options, pdl=pdl, stream=stream)
        return data, scales
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise ValueError(f"out must be (data, {SCALE_PAIRS[format]}) for {format}")
    targets = (out[0], *scale_pair("out[1]", out[1], format))
    call(op, arrays=(x, scale), options=options, out=targets, pdl=pdl, stream=stream)
    return out


def _options(
    format: Any, swizzle: Any, group_size: Any, dtype: Any, scale: Any, return_amax: Any, align_rows: Any, out: Any
) -> tuple:
    options, element = format_options(format, swizzle, group_size), None
    if dtype is not None:
        named = dtype_named("dtype", dtype)
        if FORMATS[format].element is not DType.E4M3:
            raise ValueError(
                f"dtype is {named}, but {format} has 4-bit elements; only the fp8_ formats and mxfp8 take it"
            )
        if named not in FP8_TYPES:
            raise ValueError(f"dtype is {named}; expected float8_e4m3fn or float8_e5m2")
        element = None if named is DType.E4M3 else named.value
    if scale is not None and format not in TENSOR_SCALED:
        raise ValueError(
            f"scale was given, but {format} has no scale for a whole tensor; only fp8_tensor and nvfp4 take it"
        )
    if isinstance(scale, numbers.Number):
        raise TypeError(f"scale is the number {scale}; expected an array of one float32, on the device of x")
    if return_amax is not False and checks.flag("return_amax", return_amax) and format != "fp8_tensor":
        raise ValueError(f"return_amax is True, but format is {format}; only fp8_tensor gives an amax")
    if align_rows is not False and (align_rows := checks.flag("align_rows", align_rows)) and out is not None:
        raise ValueError("align_rows is True, but out has its own strides; leave one of them out")
    return *options, element, align_rows


class _RowsOrColumns(Rows):
    def fits(self, layout: Layout) -> bool:
        return super().fits(layout) or super().fits(layout.transposed)


def _element(a: Arguments) -> DType:
    return DType(a.dtype) if a.dtype else FORMATS[a.format].element


def _infer(a: Arguments) -> list[Layout]:
    checks.require_dtype("x", a.x, *spans.SOURCE_TYPES)
    require_matrices("x", a.x)
    format, (*stack, rows, columns) = format_in(a), a.x.shape
    if columns % format.per_byte:
        raise ValueError(f"x has {columns} columns; {a.format} packs two values a byte, so it needs an even number")
    if a.given_scale:
        checks.require_dtype("scale", a.given_scale, DType.FP32)
        if a.given_scale.size != 1 or math.prod(stack) != 1:
            checks.require_shape("scale", a.given_scale, (*stack, 1), stack)
    data = Layout.dense((*stack, rows, columns // format.per_byte), _element(a))
    scale = Layout.dense((*stack, *format.scale_shape(rows, columns, a.swizzle)), format.scale)
    if a.align_rows:
        data = data.padded(ROW_ALIGNMENT)
    if a.format not in SCALE_PAIRS:
        return [data, scale]
    second = Layout.dense(scale.shape, DType.UINT8) if format.is_integer else Layout.dense((*stack, 1), DType.FP32)
    return [data, scale, second]


def _infer_with_amax(a: Arguments) -> list[Layout]:
    data, scale = _infer(a)
    return [data, scale, scale]


def _matrix_reference(a: Arguments, x: np.ndarray, given_scale: np.ndarray | None) -> Sequence[np.ndarray]:
    format, element = format_in(a), _element(a)
    if format.block_rows is None:
        return reference.quantize_fp8_tensor(x, element, given_scale)
    if format.block_columns is None:
        return reference.quantize_fp8_rows(x, element)
    if format.is_integer:
        return reference.quantize_integers(x, format.block_columns, has_zero_points=a.format == "uint4")
    if format.scale is DType.FP32:
        return reference.quantize_fp8(x, (format.block_rows, format.block_columns), element)
    results = reference.quantize_nvfp4(x, given_scale) if a.format == "nvfp4" else reference.quantize_mx(x, element)
    return results[0], swizzle_reference(results[1]) if a.swizzle else results[1], *results[2:]


def _reference(a: Arguments) -> Sequence[np.ndarray]:
    given = None if a.given_scale is None else a.given_scale.reshape(*a.x.shape[:-2], 1)
    return reference.by_matrix(lambda x, scale: _matrix_reference(a, x, scale), a.x, given)


def _choose(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    return quantize_transposed.choose(a, gpu) if is_transposed(a.x) else quantize_plans.choose(a, gpu)


def _variants(*formats: str) -> list[Variant]:
    return [
        kernel for each in formats for plans in (quantize_plans, quantize_transposed) for kernel in plans.variants(each)
    ]


def _sample(format: str, rows: int, columns: int) -> None:
    x = blank(DType.BF16, rows, columns)
    if format == _DELAYED:
        quantize(x, "fp8_tensor", scale=blank(DType.FP32, 1), return_amax=True)
    else:
        quantize(x, format, swizzle=format in MICROSCALED)


QUANTIZE = Op(
    name="quantize",
    arrays=("x", "given_scale"),
    outputs=("data", "scale"),
    infer=_infer,
    choose=_choose,
    reference=_reference,
    variants=lambda gpu: _variants(*(format for format in FORMATS if format not in SCALE_PAIRS)),
    optional=("given_scale",),
    options=FORMAT_OPTIONS | {"dtype": Option(str), "align_rows": Option(bool)},
    resolve=lambda a: (*resolved_options(a), a.dtype, a.align_rows),
    added={"group_size": None, "given_scale": None, "dtype": None, "align_rows": False},
    rules={"x": _RowsOrColumns(), "given_scale": CONTIGUOUS, "data": Rows(), "scale": Rows()},
    in_place={"scale": "given_scale"},
    token_axes={"x": ROW_A_TOKEN, "given_scale": resized_tensor_scale},
    operands=by_array(given_scale=sampling.uniform(2**-9, 2**-6)),
    sample=Sample(_sample, SAMPLE_SIZES, (*formats_from("fp8_1x128"), _DELAYED)),
)

# An op's outputs are fixed, and these calls have a third.
QUANTIZE_NVFP4 = dataclasses.replace(
    QUANTIZE,
    name="quantize_nvfp4",
    outputs=("data", "scale", "global_scale"),
    variants=lambda gpu: _variants("nvfp4"),
    in_place={"global_scale": "given_scale"},
    prepared={},
)
QUANTIZE_UINT4 = dataclasses.replace(
    QUANTIZE,
    name="quantize_uint4",
    outputs=("data", "scale", "zero_point"),
    variants=lambda gpu: _variants("uint4"),
    added={},
    rules={**QUANTIZE.rules, "zero_point": Rows()},
    prepared={},
)
QUANTIZE_WITH_AMAX = dataclasses.replace(
    QUANTIZE,
    name="quantize_with_amax",
    outputs=("data", "scale", "amax"),
    infer=_infer_with_amax,
    reference=lambda a: [*_reference(a), *reference.by_matrix(lambda x: [reference.tensor_amax(x)], a.x)],
    variants=lambda gpu: _variants("fp8_tensor"),
    added={},
    prepared={},
)

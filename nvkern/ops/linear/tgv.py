"""The low-latency GEMM, with FlashInfer's signature."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from nvkern.core import checks, sampling, token_axes
from nvkern.core.dispatch import call
from nvkern.core.formats import FP8_TYPES, HALF_TYPES, DType, ScalingType, SwizzleType
from nvkern.core.plan import VECTOR, Arguments, Op, Option, Plan, Rows, Sample
from nvkern.core.sampling import HALF_FORMATS, blank, by_array
from nvkern.core.token_axes import ROW_A_TOKEN
from nvkern.gemm import choice, operands
from nvkern.gemm.arrays import Matrix, Operand, Vector
from nvkern.gemm.product import DENSE_FORMATS, ELEMENTS, MICROSCALED_FORMATS, Format, Product
from nvkern.interop.view import Layout
from nvkern.ops.quant.quantized_formats import (
    MICROSCALED,
    blank_quantized,
    scale_pair,
)
from nvkern.reference import gemm as reference
from nvkern.reference.formats import row_length
from nvkern.runtime.gpu import Gpu

_QUANTISED = (*FP8_TYPES, DType.FP4, DType.UINT8)
_LISTS = (list, tuple)
_PLAIN, _SWIZZLED = SwizzleType.NO_SWIZZLE.value, SwizzleType.SWIZZLE_32_4_4.value


def tgv_gemm(
    a: Any,
    b: Any,
    bias: Any = None,
    pdl: bool | None = None,
    out: Any = None,
    a_descale: Any = None,
    b_descale: Any = None,
    *,
    constant_b: bool = False,
    swizzle: SwizzleType | None = None,
    global_scale: Any = None,
    stream: Any = None,
) -> Any:
    """`a @ b * global_scale + bias`, row-major `[M, N]`. `a` is `[M, K]`, `b` column-major `[K, N]`, `bias` `[N]`.

    Dense: `a`, `b`, `bias` and the result are all bf16 or all fp16, and K is a multiple of 8.

    Block-scaled: `a` and `b` are e4m3, e5m2 or FP4 (K / 2 bytes along K), and K is a multiple of 32. Both descales are
    e8m0 for blocks of 32, or e4m3 for blocks of 16 of FP4. For NVFP4 both may be the lists that `quantize` gives,
    which take the place of `global_scale`. The result has the dtype of `bias`, bf16 or fp16; with no bias it is bf16.

    A descale is swizzled, in any shape, or plain `[M or N, blocks]`. `swizzle` gives the layout of both. Without it
    each one's shape tells, and one that could be either is refused.

    `constant_b` promises that `b` and `b_descale` were complete before the preceding kernel on the stream started.
    Unless `pdl=False`, they are then read while that kernel still runs.
    """
    early = checks.flag("constant_b", constant_b)
    layout = None if swizzle is None else checks.member("swizzle", swizzle, SwizzleType)
    if a_descale is not None and (isinstance(a_descale, _LISTS) or isinstance(b_descale, _LISTS)):
        arrays = (a, b, bias, *_two_levels(a_descale, b_descale, global_scale))
    else:
        arrays = (a, b, bias, a_descale, b_descale, global_scale, None)
    return call(TGV_GEMM, arrays=arrays, options=(early, layout, None), out=out, pdl=pdl, stream=stream)


tgv_gemm_sm100 = tgv_gemm


def _two_levels(a_descale: Any, b_descale: Any, global_scale: Any) -> tuple[Any, Any, Any, Any]:
    """The block scales of a and of b, and their global scales. One list alone has most likely lost the other's."""
    if global_scale is not None:
        raise ValueError(
            "global_scale was given beside a descale that is a list, whose second entry is a global scale already; "
            "leave global_scale out, or pass only the block scales as descales"
        )
    a_blocks, a_global = scale_pair("a_descale", a_descale, "nvfp4")
    b_blocks, b_global = scale_pair("b_descale", b_descale, "nvfp4")
    return a_blocks, b_blocks, a_global, b_global


def _block_k(a: Arguments) -> int:
    return 16 if a.a_descale.dtype is DType.E4M3 else 32


def _b_swizzle(a: Arguments) -> int:
    return a.swizzle if a.b_swizzle is None else a.b_swizzle


def _resolve(a: Arguments) -> tuple[bool, int, int | None]:
    if a.swizzle is not None:
        return a.constant_b, a.swizzle, a.b_swizzle
    if not (a.a and a.b and a.a_descale and a.b_descale):
        return a.constant_b, _SWIZZLED, None
    m, n, k = _check_operands(a)
    of_a = operands.evident_swizzle("a_descale", a.a_descale, m, k, _block_k(a))
    of_b = operands.evident_swizzle("b_descale", a.b_descale, n, k, _block_k(a))
    return a.constant_b, of_a, None if of_b == of_a else of_b


def _infer(a: Arguments) -> tuple[Layout]:
    m, n, k = _check_operands(a)
    dense = a.a.dtype in HALF_TYPES
    for swizzle in a.swizzle, a.b_swizzle:
        if swizzle not in (None, _PLAIN, _SWIZZLED):
            raise ValueError(f"swizzle is {SwizzleType(swizzle).name}; expected SWIZZLE_32_4_4 or NO_SWIZZLE")
    if not dense and a.swizzle is not None:
        operands.check_byte_scales("a_descale", a.a_descale, m, k, _block_k(a), a.swizzle)
        operands.check_byte_scales("b_descale", a.b_descale, n, k, _block_k(a), _b_swizzle(a))
    if a.bias:
        checks.require_dtype("bias", a.bias, *((a.a.dtype,) if dense else HALF_TYPES))
        checks.require_size("bias", a.bias, n)
    if a.global_scale:
        checks.require_one_fp32("a_descale[1]" if a.b_global_scale else "global_scale", a.global_scale)
    if a.b_global_scale:
        if dense or _block_k(a) != 16:
            raise ValueError("a_descale and b_descale are lists, which only NVFP4 takes; pass one array for each")
        checks.require_one_fp32("b_descale[1]", a.b_global_scale)
    dtype = a.a.dtype if dense else a.bias.dtype if a.bias else DType.BF16
    return (Layout.dense((m, n), dtype),)


def _check_operands(a: Arguments) -> tuple[int, int, int]:
    """Also the types of their descales. Returns M, N and K."""
    checks.require_dtype("a", a.a, *HALF_TYPES, *_QUANTISED)
    dense = a.a.dtype in HALF_TYPES
    checks.require_dtype("b", a.b, *((a.a.dtype,) if dense else _QUANTISED))
    m, n, k = operands.sizes("a", a.a, "b", a.b)
    if k % (8 if dense else 32):
        raise ValueError(f"a has K = {k}; use a multiple of {8 if dense else 32}")
    operands.check_weight("b", a.b)
    if dense and (a.a_descale or a.b_descale):
        raise ValueError(f"a_descale and b_descale are for FP8 and FP4 operands, but a is {a.a.dtype}; leave them out")
    if not dense:
        _check_descale_types(a)
    return m, n, k


def _check_descale_types(a: Arguments) -> None:
    if not (a.a_descale and a.b_descale):
        raise ValueError(f"a is {a.a.dtype}, so both a_descale and b_descale are required")
    checks.require_dtype("a_descale", a.a_descale, DType.E8M0, DType.UINT8, DType.E4M3)
    nvfp4 = a.a_descale.dtype is DType.E4M3
    checks.require_dtype("b_descale", a.b_descale, *((DType.E4M3,) if nvfp4 else (DType.E8M0, DType.UINT8)))
    if nvfp4 and {operands.element_of(a.a), operands.element_of(a.b)} != {DType.FP4}:
        raise ValueError(f"e4m3 descales mean NVFP4, but a is {a.a.dtype} and b is {a.b.dtype}; both must be FP4")


def _choose(a: Arguments, gpu: Gpu) -> Iterable[Plan]:
    m, n, k = operands.sizes("a", a.a, "b", a.b)
    scale, a_scales, b_scales = "NoScale", None, None
    if a.a_descale:
        scale = "NvScale" if _block_k(a) == 16 else "MxScale"
        a_scales = operands.byte_scales("a_descale", a.a_descale, m, k, _block_k(a), a.swizzle)
        b_scales = operands.byte_scales("b_descale", a.b_descale, n, k, _block_k(a), _b_swizzle(a))
    product = Product(
        m,
        n,
        k,
        Format(ELEMENTS[operands.element_of(a.a)], ELEMENTS[operands.element_of(a.b)], scale),
        Operand.of("a", a.a, a_scales),
        Operand.of("b", a.b.transposed, b_scales),
        Matrix.of("out", a.out),
        scale_m=Vector.of("global_scale", a.global_scale),
        scale_n=Vector.of("b_global_scale", a.b_global_scale),
        bias=Vector.of("bias", a.bias),
        constant_b=a.constant_b,
        batch_invariant=a.batch_invariant,
    )
    return choice.choose(product if k else product.without_operands(), gpu)


def _reference(a: Arguments) -> tuple[np.ndarray]:
    if a.a_descale is None:
        tokens, weights, dtype = reference.dense(a.a), reference.dense(a.b.T), a.a.dtype
    else:
        recipe = ScalingType.BlockWise1x16 if a.a_descale.dtype == DType.E4M3.numpy else ScalingType.BlockWise1x32
        tokens = reference.operand(a.a, a.a_descale, recipe, a.swizzle)
        weights = reference.operand(a.b.T, a.b_descale, recipe, _b_swizzle(a))
        dtype = DType.BF16.numpy if a.bias is None else a.bias.dtype
    sizes = len(a.a), a.b.shape[1], row_length(a.a)
    return (reference.linear(tokens, weights, sizes, dtype, (a.global_scale, a.b_global_scale), a.bias),)


def _resized_descale(old: Layout, a: Arguments, tokens: int) -> Layout:
    if not a.swizzle:
        return ROW_A_TOKEN(old, a, tokens)
    *_, k = operands.sizes("a", a.a, "b", a.b)
    return token_axes.shaped(old, (operands.swizzled_size(tokens, k, _block_k(a), a.swizzle),))


def _sample(format: str, m: int, n: int, k: int) -> None:
    if dtype := HALF_FORMATS.get(format):
        tgv_gemm(blank(dtype, m, k), blank(dtype, n, k).T, blank(dtype, n))
    else:
        (a, a_descale), (b, b_descale) = blank_quantized(format, m, k), blank_quantized(format, n, k)
        tgv_gemm(a, b.T, blank(DType.BF16, n), a_descale=a_descale, b_descale=b_descale)


TGV_GEMM = Op(
    name="tgv_gemm",
    arrays=("a", "b", "bias", "a_descale", "b_descale", "global_scale", "b_global_scale"),
    optional=("bias", "a_descale", "b_descale", "global_scale", "b_global_scale"),
    options={"constant_b": Option(bool), "swizzle": Option(int), "b_swizzle": Option(int)},
    # With a `b_global_scale`, `global_scale` is that of a alone. With a `b_swizzle`, so is `swizzle`.
    added={"b_global_scale": None, "b_swizzle": None},
    resolve=_resolve,
    outputs=("out",),
    rules={"a": Rows(alignment=16), "bias": VECTOR, "out": Rows()},
    infer=_infer,
    choose=_choose,
    reference=_reference,
    variants=lambda gpu: [choice.EMPTY_KERNEL, *choice.variants(DENSE_FORMATS + MICROSCALED_FORMATS, gpu)],
    token_axes={"a": ROW_A_TOKEN, "a_descale": _resized_descale},
    operands=by_array(**dict.fromkeys(("a_descale", "b_descale", "global_scale", "b_global_scale"), sampling.scales)),
    aliases=("tgv_gemm_sm100",),
    sample=Sample(_sample, {"M": 5, "N": 256, "K": 512}, (*HALF_FORMATS, *MICROSCALED)),
)

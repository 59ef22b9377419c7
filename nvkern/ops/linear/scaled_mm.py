"""Products of scaled FP8 and FP4 operands, with PyTorch's signatures."""

import numbers
import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nvkern.core import checks, sampling, token_axes
from nvkern.core.dispatch import call
from nvkern.core.formats import FP8_TYPES, HALF_TYPES, DType, ScalingType, SwizzleType, ceil_div
from nvkern.core.plan import VECTOR, Arguments, Op, Option, Plan, Rows, Sample
from nvkern.core.sampling import blank, by_array
from nvkern.core.token_axes import ROW_A_TOKEN
from nvkern.gemm import choice, operands, ragged, recipes
from nvkern.gemm.arrays import Matrix, Operand, Vector
from nvkern.gemm.product import ELEMENTS, FP8_FORMATS, MICROSCALED_FORMATS, Format, Product
from nvkern.interop.arrays import dtype_named
from nvkern.interop.view import Layout
from nvkern.ops.quant.quantized_formats import (
    MICROSCALED,
    blank_quantized,
)
from nvkern.reference import gemm as reference
from nvkern.reference.formats import Values, row_length, widen
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.params import Scalar
from nvkern.runtime.sources import Variant

_LISTS = (list, tuple)
_SCALES = ("scale_a", "scale_b", "global_scale_a", "global_scale_b")
_OPTIONS = {
    **dict.fromkeys(("recipe_a", "recipe_b", "swizzle_a", "swizzle_b"), Option(int)),
    **dict.fromkeys(("use_fast_accum", "constant_b"), Option(bool)),
}
# Mixed FP8 and FP4, and e5m2 on both sides, are refused.
_FORMATS = FP8_FORMATS + tuple(
    form for form in MICROSCALED_FORMATS if (form.a == "E2m1") == (form.b == "E2m1") and {form.a, form.b} != {"E5m2"}
)


def scaled_mm(
    mat_a: Any,
    mat_b: Any,
    scale_a: Any,
    scale_recipe_a: Any,
    scale_b: Any,
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: Any = None,
    output_dtype: Any = "bfloat16",
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    constant_b: bool = False,
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> Any:
    """`(mat_a * scale_a) @ (mat_b * scale_b) + bias`, row-major `[M, N]`.

    `mat_a` is `[M, K]` and `mat_b` is column-major `[K, N]`: both FP8, or both FP4 with K / 2 bytes along K. N is a
    multiple of 16, and K is any. Each recipe is a `ScalingType`, which decides its scale's shape; two-level NVFP4 takes
    lists of two scales, recipes and swizzles. `use_fast_accum` allows FP8 sums with about 14 bits.

    `constant_b` promises that `mat_b` and its scales were complete before the preceding kernel on the stream started.
    """
    scales, options = scaling_of(
        scale_a, scale_recipe_a, swizzle_a, scale_b, scale_recipe_b, swizzle_b, contraction_dim, use_fast_accum
    )
    early = checks.flag("constant_b", constant_b)
    dtype = None if output_dtype is None else dtype_named("output_dtype", output_dtype).value
    return call(
        SCALED_MM,
        arrays=(mat_a, mat_b, *scales, bias),
        options=(*options, early, dtype),
        out=out,
        pdl=pdl,
        stream=stream,
    )


def scaled_addmm(
    input: Any,
    mat1: Any,
    mat2: Any,
    scale_a: Any,
    scale_recipe_a: Any,
    scale_b: Any,
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
    constant_b: bool = False,
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> Any:
    """`beta * input + alpha * (mat1 * scale_a) @ (mat2 * scale_b)`, added in fp32 and rounded once.

    `input` is `[M, N]`, bf16, fp16 or fp32, and gives the result its dtype. With `beta=0` it is not read, and with
    `alpha=0` the operands are not. The other arguments are as in `scaled_mm`.
    """
    scales, options = scaling_of(
        scale_a, scale_recipe_a, swizzle_a, scale_b, scale_recipe_b, swizzle_b, contraction_dim, use_fast_accum
    )
    early = checks.flag("constant_b", constant_b)
    alpha, beta = checks.real("alpha", alpha), checks.real("beta", beta)
    options = (*options, early, alpha != 0, beta != 0)
    return call(
        SCALED_ADDMM,
        arrays=(input, mat1, mat2, *scales),
        options=options,
        scalars=(alpha, beta),
        out=out,
        pdl=pdl,
        stream=stream,
    )


def scaled_addmm_(
    input: Any,
    mat1: Any,
    mat2: Any,
    scale_a: Any,
    scale_recipe_a: Any,
    scale_b: Any,
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
    constant_b: bool = False,
    pdl: bool | None = None,
    stream: Any = None,
) -> Any:
    """`scaled_addmm` with `out=input`."""
    scaling = (scale_a, scale_recipe_a, scale_b, scale_recipe_b, swizzle_a, swizzle_b, contraction_dim, use_fast_accum)
    try:
        return scaled_addmm(
            input,
            mat1,
            mat2,
            *scaling,
            beta=beta,
            alpha=alpha,
            constant_b=constant_b,
            out=input,
            pdl=pdl,
            stream=stream,
        )
    except ValueError as error:
        raise ValueError(re.sub("^out ", "input ", str(error))) from None


def scaling_of(
    scale_a: Any, recipe_a: Any, swizzle_a: Any, scale_b: Any, recipe_b: Any, swizzle_b: Any, dims: Any, fast: Any
) -> tuple[tuple, tuple]:
    """The arrays `_SCALES`, and all but the last of `_OPTIONS`."""
    if (
        type(recipe_a) is type(recipe_b) is ScalingType
        and swizzle_a is swizzle_b is None
        and type(fast) is bool
        and type(dims) is tuple
        and not dims
        and not isinstance(scale_a, _LISTS)
        and not isinstance(scale_b, _LISTS)
    ):
        return (scale_a, scale_b, None, None), (int(recipe_a), int(recipe_b), None, None, fast)
    if not isinstance(dims, Sequence) or (dims and not _are_inner_axes(dims)):
        raise ValueError(f"contraction_dim is {dims!r}; expected () or (1, 0), as a tuple or a list")
    scale_a, global_a, recipe_a, swizzle_a = _levels("a", scale_a, recipe_a, swizzle_a)
    scale_b, global_b, recipe_b, swizzle_b = _levels("b", scale_b, recipe_b, swizzle_b)
    options = (recipe_a, recipe_b, swizzle_a, swizzle_b, checks.flag("use_fast_accum", fast))
    return (scale_a, scale_b, global_a, global_b), options


def _are_inner_axes(dims: Sequence) -> bool:
    are_integers = all(isinstance(dim, numbers.Integral) for dim in dims)
    return are_integers and len(dims) == 2 and dims[0] in (1, -1) and dims[1] in (0, -2)


def _levels(side: str, scale: Any, recipe: Any, swizzle: Any) -> tuple[Any, Any, int, int | None]:
    """One side's scale, global scale, recipe and swizzle, from single values or lists."""
    scales, kinds, layouts = (list(x) if isinstance(x, _LISTS) else [x] for x in (scale, recipe, swizzle))
    kinds = [checks.member(f"scale_recipe_{side}", kind, ScalingType) for kind in kinds]
    layouts = [None if layout is None else checks.member(f"swizzle_{side}", layout, SwizzleType) for layout in layouts]
    if len(kinds) != 1 and kinds != [ScalingType.BlockWise1x16, ScalingType.TensorWise]:
        raise ValueError(f"scale_recipe_{side} is {recipe!r}; expected one recipe, or [BlockWise1x16, TensorWise]")
    if len(scales) == 2 and len(kinds) == 1:
        raise ValueError(
            f"scale_{side} is a list of two scales, as quantize gives for nvfp4, but scale_recipe_{side} is one "
            "recipe; pass [BlockWise1x16, TensorWise]"
        )
    if len(scales) != len(kinds) or len(layouts) > len(kinds) or any(each is None for each in scales[1:]):
        raise ValueError(f"scale_{side} and swizzle_{side} need one entry for each of the {len(kinds)} recipes")
    return scales[0], scales[1] if len(scales) == 2 else None, kinds[0], layouts[0] if layouts else None


def _sides(a: Arguments, name_a: str, name_b: str) -> tuple[recipes.Side, recipes.Side]:
    mat_a, mat_b = getattr(a, name_a), getattr(a, name_b)
    m, n, k = operands.sizes(name_a, mat_a, name_b, mat_b)
    element_a, element_b = operands.element_of(mat_a), operands.element_of(mat_b)
    return (
        recipes.Side("a", element_a, m, k, a.scale_a, a.global_scale_a, ScalingType(a.recipe_a), a.swizzle_a),
        recipes.Side("b", element_b, n, k, a.scale_b, a.global_scale_b, ScalingType(a.recipe_b), a.swizzle_b),
    )


def _check_product(a: Arguments, name_a: str, name_b: str) -> tuple[int, int]:
    """Returns M and N."""
    mat_a, mat_b = getattr(a, name_a), getattr(a, name_b)
    checks.require_dtype(name_a, mat_a, *FP8_TYPES, DType.FP4, DType.UINT8)
    partners = {DType.E4M3: FP8_TYPES, DType.E5M2: (DType.E4M3,)}.get(mat_a.dtype, (DType.FP4, DType.UINT8))
    if mat_b.dtype not in partners:
        raise ValueError(f"{name_b} has dtype {mat_b.dtype}; with {mat_a.dtype} {name_a}, use {' or '.join(partners)}")
    side_a, side_b = _sides(a, name_a, name_b)
    if side_b.rows % 16:
        raise ValueError(f"{name_b} has N = {side_b.rows}; use a multiple of 16")
    operands.check_weight(name_b, mat_b, pads_ragged=True)
    recipes.check_pair(side_a, side_b)
    return side_a.rows, side_b.rows


def _infer_mm(a: Arguments) -> tuple[Layout]:
    m, n = _check_product(a, "mat_a", "mat_b")
    dtype = operands.element_of(a.mat_a) if a.output_dtype is None else DType(a.output_dtype)
    tensor_wise = a.recipe_a == a.recipe_b == ScalingType.TensorWise
    if dtype not in (*HALF_TYPES, DType.FP32, *(FP8_TYPES if tensor_wise else ())):
        raise ValueError(
            f"output_dtype is {dtype}; expected bfloat16, float16 or float32, or FP8 with TensorWise scales"
        )
    if a.bias:
        if dtype is DType.FP32:
            raise ValueError("bias does not go with output_dtype float32; use scaled_addmm, or a 16-bit output")
        checks.require_dtype("bias", a.bias, *((dtype,) if dtype in HALF_TYPES else HALF_TYPES))
        checks.require_size("bias", a.bias, n)
    return (Layout.dense((m, n), dtype),)


def _infer_addmm(a: Arguments) -> tuple[Layout]:
    m, n = _check_product(a, "mat1", "mat2")
    checks.require_dtype("input", a.input, *HALF_TYPES, DType.FP32)
    checks.require_shape("input", a.input, (m, n))
    return (Layout.dense((m, n), a.input.dtype),)


def _product(a: Arguments, name_a: str, name_b: str, **epilogue: Any) -> Product:
    side_a, side_b = _sides(a, name_a, name_b)
    trait = recipes.scale_trait(side_a, side_b)
    (a_scales, scale_m), (b_scales, scale_n) = (recipes.kernel_scales(side, trait) for side in (side_a, side_b))
    product = Product(
        side_a.rows,
        side_b.rows,
        side_a.k,
        Format(ELEMENTS[side_a.element], ELEMENTS[side_b.element], trait),
        Operand.of(name_a, getattr(a, name_a), a_scales),
        Operand.of(name_b, getattr(a, name_b).transposed, b_scales),
        Matrix.of("out", a.out),
        scale_m,
        scale_n,
        constant_b=a.constant_b,
        batch_invariant=a.batch_invariant,
        fast_accumulation=a.use_fast_accum,
        **epilogue,
    )
    return product if product.k else product.without_operands()


def _choose_mm(a: Arguments, gpu: Gpu) -> Iterable[Plan]:
    return ragged.choose(
        _product(a, "mat_a", "mat_b", bias=Vector.of("bias", a.bias)), gpu, a.mat_a, a.mat_b.transposed
    )


def _choose_addmm(a: Arguments, gpu: Gpu) -> Iterable[Plan]:
    addend = Matrix.of("input", a.input) if a.reads_input else None
    product = _product(a, "mat1", "mat2", addend=addend, alpha=Scalar("alpha"), beta=Scalar("beta"))
    return ragged.choose(product if a.reads_operands else product.without_operands(), gpu, a.mat1, a.mat2.transposed)


def _reference_operands(a: Arguments, mat_a: np.ndarray, mat_b: np.ndarray) -> tuple[Values, Values]:
    tokens = reference.operand(mat_a, a.scale_a, a.recipe_a, a.swizzle_a)
    return tokens, reference.operand(mat_b.T, a.scale_b, a.recipe_b, a.swizzle_b)


def _reference_mm(a: Arguments) -> tuple[np.ndarray]:
    sizes = len(a.mat_a), a.mat_b.shape[1], row_length(a.mat_a)
    dtype = a.mat_a.dtype if a.output_dtype is None else DType(a.output_dtype).numpy
    factors = a.global_scale_a, a.global_scale_b
    return (reference.linear(*_reference_operands(a, a.mat_a, a.mat_b), sizes, dtype, factors, a.bias),)


def _reference_addmm(a: Arguments) -> tuple[np.ndarray]:
    sizes = len(a.mat1), a.mat2.shape[1], row_length(a.mat1) if a.reads_operands else 0
    factors = a.global_scale_a, a.global_scale_b, a.alpha
    addend = (lambda rows, columns: a.beta * widen(a.input[rows, columns])) if a.reads_input else None
    return (reference.linear(*_reference_operands(a, a.mat1, a.mat2), sizes, a.input.dtype, factors, addend=addend),)


def _variants(gpu: Gpu) -> list[Variant]:
    return [choice.EMPTY_KERNEL, ragged.KERNEL, *choice.variants(_FORMATS, gpu)]


def _resized_scale(name_a: str, name_b: str, old: Layout, a: Arguments, tokens: int) -> Layout:
    if a.recipe_a == ScalingType.TensorWise:
        return old
    if a.recipe_a == ScalingType.BlockWise128x128:
        return token_axes.shaped(old, (old.shape[0], ceil_div(tokens, 128)), (1, old.shape[0]))
    if a.swizzle_a:
        side, _ = _sides(a, name_a, name_b)
        return token_axes.shaped(
            old, (operands.swizzled_size(tokens, side.k, recipes.BLOCK_K[side.recipe], a.swizzle_a),)
        )
    return ROW_A_TOKEN(old, a, tokens)


_SAMPLE_RECIPES: dict[str, Any] = {
    "fp8_128x128": ScalingType.BlockWise128x128,
    "fp8_1x128": ScalingType.BlockWise1x128,
    "fp8_tensor": ScalingType.TensorWise,
    "fp8_row": ScalingType.RowWise,
    "mxfp8": ScalingType.BlockWise1x32,
    "mxfp4": ScalingType.BlockWise1x32,
    "nvfp4": [ScalingType.BlockWise1x16, ScalingType.TensorWise],
}


def _sample_operands(format: str, m: int, n: int, k: int) -> tuple:
    """With 128x128 weights the activations are 1x128, as in DeepSeek's models."""
    format_a = "fp8_1x128" if format == "fp8_128x128" else format
    (a, scale_a), (b, scale_b) = blank_quantized(format_a, m, k), blank_quantized(format, n, k)
    if format in ("fp8_row", "fp8_128x128"):
        scale_b = scale_b.T
    swizzle = SwizzleType.SWIZZLE_32_4_4 if format in MICROSCALED else None
    return a, b.T, scale_a, _SAMPLE_RECIPES[format_a], scale_b, _SAMPLE_RECIPES[format], swizzle, swizzle


def _sample_mm(format: str, m: int, n: int, k: int) -> None:
    scaled_mm(*_sample_operands(format, m, n, k))


def _sample_addmm(format: str, m: int, n: int, k: int) -> None:
    scaled_addmm(blank(DType.BF16, m, n), *_sample_operands(format, m, n, k))


SCALED_MM = Op(
    name="scaled_mm",
    arrays=("mat_a", "mat_b", *_SCALES, "bias"),
    optional=("global_scale_a", "global_scale_b", "bias"),
    options=_OPTIONS | {"output_dtype": Option(str)},
    outputs=("out",),
    rules={"mat_a": ragged.TokenRows(alignment=16), "bias": VECTOR, "out": Rows()},
    infer=_infer_mm,
    choose=_choose_mm,
    reference=_reference_mm,
    variants=_variants,
    token_axes={"mat_a": ROW_A_TOKEN, "scale_a": partial(_resized_scale, "mat_a", "mat_b")},
    operands=by_array(**dict.fromkeys(_SCALES, sampling.scales)),
    sample=Sample(_sample_mm, {"M": 5, "N": 256, "K": 512}, tuple(_SAMPLE_RECIPES)),
)

SCALED_ADDMM = Op(
    name="scaled_addmm",
    arrays=("input", "mat1", "mat2", *_SCALES),
    optional=("global_scale_a", "global_scale_b"),
    options=_OPTIONS | {"reads_operands": Option(bool, mirrors="alpha"), "reads_input": Option(bool, mirrors="beta")},
    scalars=("alpha", "beta"),
    outputs=("out",),
    rules={"input": Rows(), "mat1": ragged.TokenRows(alignment=16), "out": Rows()},
    in_place={"out": "input"},
    infer=_infer_addmm,
    choose=_choose_addmm,
    reference=_reference_addmm,
    variants=_variants,
    token_axes={"mat1": ROW_A_TOKEN, "input": ROW_A_TOKEN, "scale_a": partial(_resized_scale, "mat1", "mat2")},
    operands=by_array(**dict.fromkeys(_SCALES, sampling.scales)),
    aliases=("scaled_addmm_",),
    sample=Sample(_sample_addmm, {"M": 200, "N": 256, "K": 512}, tuple(_SAMPLE_RECIPES)),
)

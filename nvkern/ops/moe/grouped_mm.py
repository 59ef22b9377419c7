"""Products of groups of rows, each with its own weight, with PyTorch's signatures."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nvkern.core import checks, sampling
from nvkern.core.dispatch import call
from nvkern.core.formats import HALF_TYPES, DType, ScalingType, SwizzleType, ceil_div, round_up
from nvkern.core.plan import CONTIGUOUS, Arguments, Op, Option, Plan, Rows, Sample
from nvkern.core.sampling import HALF_FORMATS, blank
from nvkern.core.token_axes import ROW_A_TOKEN, LeadingAxes
from nvkern.gemm import grouped, operands
from nvkern.gemm.arrays import Matrix, Operand, Scales, Vector
from nvkern.gemm.passes import Passes
from nvkern.gemm.product import DENSE_FORMATS, ELEMENTS, Format, Groups, Product
from nvkern.interop.arrays import dtype_named
from nvkern.interop.view import Layout
from nvkern.ops.linear.scaled_mm import scaling_of
from nvkern.ops.moe import groups
from nvkern.ops.moe.groups import MAX_GROUPS, TABLE
from nvkern.reference import experts as reference
from nvkern.reference import gemm
from nvkern.reference.formats import Values
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import Address
from nvkern.runtime.sources import variant
from nvkern.weights.products import ROUNDED_BY_BLOCK, ROUNDED_BY_ROW

if TYPE_CHECKING:
    from numpy.random import Generator

OFFSETS_KERNEL = variant("moe/offsets.cu", "tiles_from_offsets")
_LEAST_THREADS = 256
_BY_ROW = ScalingType.RowWise, ScalingType.RowWise
_BY_BLOCK = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
_OTHER_CASES = {(2, 2): "groups along K", (3, 2): "groups along N", (3, 3): "a batch of products"}  # by the ranks


def grouped_mm(
    mat_a: Any,
    mat_b: Any,
    *,
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> Any:
    """`mat_a[offs[g - 1] : offs[g]] @ mat_b[g]` for each group g, as one row-major `[M, N]`.

    `mat_a` is `[M, K]` and `mat_b` is `[G, K, N]` with stride 1 along K, both bf16 or both fp16. K is a multiple of 8,
    and G at most 1024. `offs`, int32 `[G]`, has each group's end, and is never read on the host. An offset counts as
    the largest so far, clamped to `[0, M]`. Rows past the last are zero.

    As in torch, `bias` must be None, and `out_dtype` None or that of `mat_a`.
    """
    _refuse_bias(bias)
    dtype = None if out_dtype is None else dtype_named("out_dtype", out_dtype).value
    return call(GROUPED_MM, arrays=(mat_a, mat_b, offs), options=(dtype,), out=out, pdl=pdl, stream=stream)


def scaled_grouped_mm(
    mat_a: Any,
    mat_b: Any,
    scale_a: Any,
    scale_recipe_a: Any,
    scale_b: Any,
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: Any = None,
    offs: Any = None,
    output_dtype: Any = "bfloat16",
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> Any:
    """`grouped_mm` of e4m3 operands under fp32 scales, in bf16, fp16 or fp32. K is a multiple of 16.

    | recipes                          | scale_a             | scale_b                                              |
    |----------------------------------|---------------------|------------------------------------------------------|
    | RowWise, RowWise                 | [M]                 | [G, N]                                               |
    | BlockWise1x128, BlockWise128x128 | [M, ceil(K / 128)]  | [G, ceil(K / 128), ceil(N / 128)], stride 1 along K  |

    `use_fast_accum` allows sums with about 14 bits.
    """
    _refuse_bias(bias)
    if not isinstance(contraction_dim, Sequence) or contraction_dim:
        raise ValueError(f"contraction_dim is {contraction_dim!r}; expected ()")
    scales, (*recipes, swizzle_a, swizzle_b, fast) = scaling_of(
        scale_a, scale_recipe_a, swizzle_a, scale_b, scale_recipe_b, swizzle_b, (), use_fast_accum
    )
    if swizzle_a or swizzle_b:
        side, swizzle = ("a", swizzle_a) if swizzle_a else ("b", swizzle_b)
        raise ValueError(f"swizzle_{side} is {SwizzleType(swizzle).name}; a grouped product takes only NO_SWIZZLE")
    options = (*recipes, fast, dtype_named("output_dtype", "bfloat16" if output_dtype is None else output_dtype).value)
    return call(SCALED_GROUPED_MM, (mat_a, mat_b, *scales[:2], offs), options, out=out, pdl=pdl, stream=stream)


def _refuse_bias(bias: Any) -> None:
    if bias is not None:
        raise ValueError("bias was given, but a grouped product takes none; add it to the result")


def _check_operands(a: Arguments, *dtypes: DType) -> tuple[int, int, int, int]:
    """Returns G, M, N and K."""
    checks.require_dtype("mat_a", a.mat_a, *dtypes)
    checks.require_dtype("mat_b", a.mat_b, a.mat_a.dtype)
    if (ranks := (len(a.mat_a.shape), len(a.mat_b.shape))) != (2, 3) or a.mat_a.shape[1] != a.mat_b.shape[1]:
        case = f", which in torch is {_OTHER_CASES[ranks]}" if ranks in _OTHER_CASES else ""
        raise ValueError(
            f"mat_a has shape {a.mat_a.shape} and mat_b {a.mat_b.shape}{case}; expected [M, K] and [G, K, N]"
        )
    (m, k), (count, _, n) = a.mat_a.shape, a.mat_b.shape
    operands.check_sizes(m, n, k)
    if k % (multiple := 16 // a.mat_a.dtype.itemsize):
        raise ValueError(f"mat_b has K = {k}; use a multiple of {multiple}")
    if count > MAX_GROUPS:
        raise ValueError(f"mat_b has {count} groups; expected at most {MAX_GROUPS}")
    if fault := groups.stack_fault(a.mat_b.transposed):
        raise ValueError(
            f"mat_b has strides {a.mat_b.strides} and {a.mat_b.alignment}-byte alignment; {fault}. "
            "Store the weights as row-major [G, N, K], and pass their .mT or nvkern.transposed(weights)"
        )
    if a.offs is None:
        raise ValueError(f"offs is None; expected int32 ({count},), with the end of each group's rows")
    checks.require_dtype("offs", a.offs, DType.INT32)
    checks.require_shape("offs", a.offs, (count,))
    return count, m, n, k


def _infer(a: Arguments) -> tuple[Layout]:
    _, m, n, _ = _check_operands(a, *HALF_TYPES)
    if a.out_dtype not in (None, a.mat_a.dtype):
        raise ValueError(f"out_dtype is {a.out_dtype}; expected None or {a.mat_a.dtype}, as mat_a has")
    return (Layout.dense((m, n), a.mat_a.dtype),)


def _infer_scaled(a: Arguments) -> tuple[Layout]:
    count, m, n, k = _check_operands(a, DType.E4M3)
    if (a.recipe_a, a.recipe_b) not in (_BY_ROW, _BY_BLOCK):
        raise ValueError(
            f"scale_recipe_a is {ScalingType(a.recipe_a).name} and scale_recipe_b is {ScalingType(a.recipe_b).name}; "
            "a grouped product takes RowWise on both sides, or BlockWise1x128 with BlockWise128x128"
        )
    by_row, blocks, tiles = a.recipe_a == ScalingType.RowWise, ceil_div(k, 128), ceil_div(n, 128)
    checks.require_dtype("scale_a", a.scale_a, DType.FP32)
    checks.require_dtype("scale_b", a.scale_b, DType.FP32)
    checks.require_shape("scale_a", a.scale_a, (m,) if by_row else (m, blocks))
    checks.require_shape("scale_b", a.scale_b, (count, n) if by_row else (count, blocks, tiles))
    # A square scale that was not transposed has the right shape, so only its strides can give it away.
    if not by_row and count and min(blocks, tiles) > 1 and a.scale_b.strides[1] != 1:
        raise ValueError(
            f"scale_b has strides {a.scale_b.strides}; BlockWise128x128 takes stride 1 along K. "
            f"Pass the .mT of a checkpoint's row-major {(count, tiles, blocks)} scale"
        )
    if a.output_dtype not in (*HALF_TYPES, DType.FP32):
        raise ValueError(f"output_dtype is {a.output_dtype}; expected bfloat16, float16 or float32")
    return (Layout.dense((m, n), DType(a.output_dtype)),)


def _offsets_launch(out: Layout, count: int, table: dict[str, Any], gpu: Gpu) -> Launch:
    (m, n), threads = out.shape, max(round_up(count, 32), _LEAST_THREADS)
    row_bytes = n * out.dtype.itemsize
    params = {
        "offsets": Address("offs"),
        "table": table,
        "out": Address("out"),
        "stride_bytes": Matrix.of("out", out).stride_bytes,
        "row_bytes": row_bytes,
        "groups": count,
        "m": m,
        "aligned": int(out.rows_aligned(16) and row_bytes % 16 == 0),
    }
    return Launch(OFFSETS_KERNEL, (min(ceil_div(m, threads // 32), gpu.sms), 1, 1), threads, params)


def _product(a: Arguments) -> Product:
    """Without scales."""
    stack, element = a.mat_b.transposed, ELEMENTS[a.mat_a.dtype]
    count, n, k = stack.shape
    return Product(
        a.mat_a.shape[0],
        n,
        k,
        Format(element, element),
        Operand.of("mat_a", a.mat_a),
        groups.stack_operand("mat_b", stack),
        Matrix.of("out", a.out),
        batch_invariant=a.batch_invariant,
        groups=Groups(count, groups.rows_apart(stack), tiles=TABLE),
    )


def _scaled_product(a: Arguments) -> Product:
    p = dataclasses.replace(_product(a), fast_accumulation=a.use_fast_accum)
    assert p.groups
    apart, *strides = a.scale_b.strides
    if a.recipe_a == ScalingType.RowWise:
        scale_n = Vector(Address("scale_b"), DType.FP32, 4 * strides[0], math.gcd(a.scale_b.alignment, 4 * apart))
        stack = dataclasses.replace(p.groups, scale_n_bytes=4 * apart)
        return dataclasses.replace(p, scale_m=Vector.of("scale_a", a.scale_a), scale_n=scale_n, groups=stack)
    return dataclasses.replace(
        p,
        format=ROUNDED_BY_BLOCK,
        a=dataclasses.replace(p.a, scales=Scales.fp32("scale_a", p.k, *a.scale_a.strides)),
        b=dataclasses.replace(p.b, scales=Scales.fp32("scale_b", p.k, strides[1], strides[0], rows_share=True)),
        groups=dataclasses.replace(p.groups, scales_bytes=4 * apart),
    )


def _choose(a: Arguments, gpu: Gpu, describe: Callable[[Arguments], Product]) -> Iterable[Plan]:
    if a.mat_b.size == 0:  # then every row is zero, as if there were no groups
        launch = _offsets_launch(a.out, 0, {"entries": TABLE, "tokens": 1}, gpu)
        return [Plan({}, [launch], {TABLE.array: Layout.dense((1, 4), DType.INT32)})]
    product, count = describe(a), a.mat_b.shape[0]

    def passes_of(choice: grouped.Choice) -> Passes:
        passes = Passes()
        passes.add(_offsets_launch(a.out, count, groups.add_table(passes, choice, product.m, count), gpu))
        passes.add(choice.launch(product, gpu))
        return passes

    return groups.plans([product], gpu, passes_of, may_scan=False)


def _reference(a: Arguments) -> tuple[np.ndarray]:
    def operands_of(group: int, rows: slice) -> tuple[Values, Values]:
        return gemm.dense(a.mat_a[rows]), gemm.dense(a.mat_b[group].T)

    return (reference.grouped(operands_of, a.offs, (len(a.mat_a), *a.mat_b.shape[:0:-1]), a.mat_a.dtype),)


def _scaled_reference(a: Arguments) -> tuple[np.ndarray]:
    def operands_of(group: int, rows: slice) -> tuple[Values, Values]:
        tokens = gemm.operand(a.mat_a[rows], a.scale_a[rows], a.recipe_a, None)
        return tokens, gemm.operand(a.mat_b[group].T, a.scale_b[group], a.recipe_b, None)

    sizes = len(a.mat_a), *a.mat_b.shape[:0:-1]
    return (reference.grouped(operands_of, a.offs, sizes, DType(a.output_dtype).numpy),)


def _operands(a: Arguments, generator: Generator) -> dict[str, np.ndarray]:
    """Each row falls in a group at random. With several groups, the second's offset and the last are out of range."""
    (count,), m = a.offs.shape, a.mat_a.shape[0]
    offs = generator.multinomial(m, np.full(count, 1 / count)).cumsum() if count else np.zeros(0)
    if count > 3:
        offs[[1, -1]] = -(2**31), 2**31 - 1
    return {"offs": offs.astype(np.int32)}


def _scaled_operands(a: Arguments, generator: Generator) -> dict[str, np.ndarray]:
    return _operands(a, generator) | {
        name: sampling.scales(getattr(a, name), generator) for name in ("scale_a", "scale_b")
    }


def _sample(format: str, m: int, count: int, n: int, k: int) -> None:
    dtype = HALF_FORMATS[format]
    grouped_mm(blank(dtype, m, k), blank(dtype, count, n, k).swapaxes(1, 2), offs=blank(DType.INT32, count))


def _scaled_sample(format: str, m: int, count: int, n: int, k: int) -> None:
    mat_a, mat_b = blank(DType.E4M3, m, k), blank(DType.E4M3, count, n, k).swapaxes(1, 2)
    scale_a, scale_b, (recipe_a, recipe_b) = blank(DType.FP32, m), blank(DType.FP32, count, n), _BY_ROW
    if format == "fp8_128x128":
        scale_a, (recipe_a, recipe_b) = blank(DType.FP32, m, ceil_div(k, 128)), _BY_BLOCK
        scale_b = blank(DType.FP32, count, ceil_div(n, 128), ceil_div(k, 128)).swapaxes(1, 2)
    scaled_grouped_mm(mat_a, mat_b, scale_a, recipe_a, scale_b, recipe_b, offs=blank(DType.INT32, count))


_RULES = {"mat_a": Rows(alignment=16), "offs": CONTIGUOUS, "out": Rows()}
_SIZES, _USUAL_SIZES = {"M": 40, "G": 6, "N": 256, "K": 512}, (8, 1024, 2048)

GROUPED_MM = Op(
    name="grouped_mm",
    arrays=("mat_a", "mat_b", "offs"),
    optional=("offs",),  # as in torch, where the cases that are refused here have none
    options={"out_dtype": Option(str)},
    outputs=("out",),
    rules=_RULES,
    infer=_infer,
    choose=lambda a, gpu: _choose(a, gpu, _product),
    reference=_reference,
    variants=lambda gpu: [OFFSETS_KERNEL, *grouped.variants(DENSE_FORMATS, gpu, False, of_layer=False)],
    token_axes={"mat_a": ROW_A_TOKEN},
    operands=_operands,
    sample=Sample(_sample, _SIZES, tuple(HALF_FORMATS), _USUAL_SIZES, tokens_repeat=False),
)

SCALED_GROUPED_MM = Op(
    name="scaled_grouped_mm",
    arrays=("mat_a", "mat_b", "scale_a", "scale_b", "offs"),
    optional=("offs",),
    options={
        "recipe_a": Option(int),
        "recipe_b": Option(int),
        "use_fast_accum": Option(bool),
        "output_dtype": Option(str),
    },
    outputs=("out",),
    rules=_RULES,
    infer=_infer_scaled,
    choose=lambda a, gpu: _choose(a, gpu, _scaled_product),
    reference=_scaled_reference,
    variants=lambda gpu: [
        OFFSETS_KERNEL,
        *grouped.variants((ROUNDED_BY_ROW, ROUNDED_BY_BLOCK), gpu, False, (*HALF_TYPES, DType.FP32), of_layer=False),
    ],
    token_axes={"mat_a": ROW_A_TOKEN, "scale_a": lambda old, a, m: LeadingAxes(len(old.shape) - 1)(old, a, m)},
    operands=_scaled_operands,
    sample=Sample(_scaled_sample, _SIZES, ("fp8_128x128", "fp8_row"), _USUAL_SIZES, tokens_repeat=False),
)

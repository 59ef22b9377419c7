"""A linear layer's product, with a packed or a plain weight."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nvkern.core import checks, sampling
from nvkern.core.dispatch import call
from nvkern.core.formats import HALF_TYPES, DType, round_up
from nvkern.core.plan import VECTOR, Arguments, Op, Option, Plan, Rows, Sample, Shortlist, named_plan
from nvkern.core.sampling import HALF_FORMATS, blank
from nvkern.core.token_axes import ROW_A_TOKEN
from nvkern.gemm import choice, operands
from nvkern.gemm.arrays import Matrix, Operand, Vector
from nvkern.gemm.passes import Passes
from nvkern.gemm.product import ACTIVATIONS, ELEMENTS, Format, Gate, Product
from nvkern.interop.view import Layout
from nvkern.ops.quant import tokens
from nvkern.reference import gemm, packing
from nvkern.reference import linear as reference
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import Address, Scalar
from nvkern.runtime.sources import Variant, variant
from nvkern.weights import products
from nvkern.weights.description import LAYOUT_VERSION, OPTIONS, STRIP_ROWS, Description
from nvkern.weights.formats import FORMATS
from nvkern.weights.packed import PackedWeight
from nvkern.weights.packing import BUFFER, random_buffer

GATHER_KERNEL = variant("weights/gather.cu", "gather_columns")
_STAGED_BYTES = 96 * 1024  # the longest row that the gather keeps in shared memory
_PLAIN_OPTIONS: tuple = (*(None for _ in OPTIONS), None, False)
NO_LIMIT = (math.inf,)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    addend: Any = None,
    activation: str | None = None,
    clamp_limit: float | None = None,
    fp8_activations: bool = False,
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> Any:
    """`activation(x @ weight.T + bias) + addend`, rounded once, for bf16 or fp16 `x` of shape `[..., K]`.

    `weight` is a `PackedWeight`, or a row-major `[N, K]` array of `x`'s dtype with K a multiple of 8. `bias` is `[N]`,
    bf16, fp16 or fp32. `addend` has the result's shape and dtype, and may be `out`.

    With an `activation`, the first N / 2 rows are the gate and the rest the up projection, and the result has N / 2
    columns, a multiple of 16. `clamp_limit` first bounds the gate from above, and `up` on both sides.

    | activation | formula                                 |
    |------------|-----------------------------------------|
    | swiglu     | gate * sigmoid(gate) * up               |
    | geglu      | gelu(gate) * up, in the tanh form       |
    | swiglu_oai | gate * sigmoid(1.702 * gate) * (up + 1) |

    `fp8_activations` needs an `fp8_` format. It first rounds `x` as `quantize` does: to fp8_1x128 for a weight with
    block scales, and else to fp8_row.
    """
    options, scalars = _PLAIN_OPTIONS, NO_LIMIT
    if isinstance(weight, PackedWeight):
        options, weight = weight._options, weight._buffer
    if activation is not None or fp8_activations is not False:
        if activation is not None and not isinstance(activation, str):
            _check_activation(activation)
        options = (*options[:-2], activation, checks.flag("fp8_activations", fp8_activations))
    if clamp_limit is not None:
        scalars = (checked_limit(clamp_limit, activation),)
    return call(LINEAR, (x, weight, bias, addend), options, scalars, out, pdl, stream)


def _check_activation(activation: Any) -> None:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; expected None or one of {', '.join(ACTIVATIONS)}")


def checked_limit(clamp_limit: Any, activation: str | None) -> float:
    if activation is None:
        raise ValueError("clamp_limit was given without an activation; pass one, or leave clamp_limit out")
    if (limit := checks.real("clamp_limit", clamp_limit, or_infinity=True)) <= 0:
        raise ValueError(f"clamp_limit is {limit}; expected a positive number, or None")
    return limit


def _packed(a: Arguments) -> Description | None:
    return None if a.format is None else Description.of_options(a)


def _check_plain(a: Arguments) -> tuple[int, ...]:
    if a.weight.dtype is not a.x.dtype:
        raise ValueError(f"weight has dtype {a.weight.dtype}; expected {a.x.dtype}, as x has, or a PackedWeight")
    checks.require_rank("weight", a.weight, 2)
    if a.weight.shape[1] == 0 or a.weight.shape[1] % 8:
        raise ValueError(f"weight has K = {a.weight.shape[1]}; use a positive multiple of 8")
    if not a.weight.rows_aligned(16):
        raise ValueError(
            f"weight has strides {a.weight.strides} and {a.weight.alignment}-byte alignment; "
            f"it must be {Rows(alignment=16)}, so copy it once"
        )
    return a.weight.shape


def _check_packed(a: Arguments, weight: Description) -> tuple[int, ...]:
    if weight.stack:
        raise ValueError(f"weight is a stack of shape {weight.shape}; linear takes one matrix")
    weight.check_buffer("weight", a.weight)
    if not BUFFER.fits(a.weight):
        raise ValueError(f"weight has strides {a.weight.strides}; a packed one must be {BUFFER}")
    return weight.shape


def _check_rounding(weight: Description | None) -> None:
    if weight is None or not weight.kind.takes_fp8_tokens:
        came = weight.format if weight else "not packed"
        wanted = ", ".join(name for name, kind in FORMATS.items() if kind.takes_fp8_tokens)
        raise ValueError(f"fp8_activations is True, but the weight is {came}; it needs one of {wanted}")
    if weight.has_order and weight.kind.has_blocks:
        raise ValueError(
            f"fp8_activations is True, but the {weight.format} weight has an order, so its blocks are not those of x; "
            "leave fp8_activations out, or permute x yourself"
        )


def _infer(a: Arguments) -> tuple[Layout]:
    checks.require_dtype("x", a.x, *HALF_TYPES)
    weight = _packed(a)
    n, k = _check_packed(a, weight) if weight else _check_plain(a)
    if a.x.shape[-1:] != (k,):
        raise ValueError(f"x has shape {a.x.shape}; its last dimension must be the weight's K, {k}")
    operands.check_sizes(math.prod(a.x.shape[:-1]), n, k)
    if a.fp8_activations:
        _check_rounding(weight)
    if a.bias:
        checks.require_dtype("bias", a.bias, *HALF_TYPES, DType.FP32)
        checks.require_size("bias", a.bias, n)
    if a.activation is not None:
        _check_activation(a.activation)
        if n % (2 * STRIP_ROWS):
            raise ValueError(f"weight has N = {n}; with an activation, N / 2 must be a multiple of {STRIP_ROWS}")
    out = Layout.dense((*a.x.shape[:-1], n // 2 if a.activation else n), a.x.dtype)
    if a.addend:
        checks.require_dtype("addend", a.addend, out.dtype)
        checks.require_shape("addend", a.addend, out.shape)
    return (out,)


def _gather(x: Layout, order: Address, passes: Passes) -> tuple[str, Layout]:
    """Puts the columns of x in the weight's order. Returns the scratch that then has the tokens."""
    name, k = "x.gathered", x.shape[-1]
    rows = x.size // k
    params = {"x": Address("x"), "stride_bytes": Operand.of("x", x).stride_bytes, "order": order, "out": Address(name)}
    threads, shared_bytes = min(round_up(k // 8, 32), 512), 2 * k if 2 * k <= _STAGED_BYTES else 0
    passes.add(Launch(GATHER_KERNEL, (rows, 1, 1), threads, params | {"vectors": k // 8}, shared_bytes))
    passes.scratch[name] = Layout.dense((rows, k), x.dtype)
    return name, passes.scratch[name]


def _after(first: Passes, plan: Plan | None) -> Any:
    if plan is None:
        return None
    launches = [*first.launches, dataclasses.replace(plan.launches[0], follows_own=True), *plan.launches[1:]]
    return dataclasses.replace(plan, launches=launches, scratch={**first.scratch, **plan.scratch})


def _plain_format(dtype: DType) -> Format:
    return Format(ELEMENTS[dtype], ELEMENTS[dtype])


def _choose(a: Arguments, gpu: Gpu) -> Iterable[Plan]:
    weight, first, (source, x) = _packed(a), Passes(), ("x", a.x)
    n, k = weight.shape if weight else a.weight.shape
    if weight and weight.has_order:
        source, x = _gather(x, Address("weight", weight.offsets.order), first)
    rows, row_scales = Operand.of(source, x), None
    if weight is None:
        b = products.Weights(_plain_format(x.dtype), Operand.of("weight", a.weight), None)
    elif a.fp8_activations:
        b = products.as_fp8(weight, products.Places.of("weight", weight))
        launch, scratch, rows, row_scales = tokens.rounded_tokens(source, x, gpu, by_row=not weight.kind.has_blocks)
        first.add(launch)
        first.scratch |= scratch
    else:
        b = products.decoded(weight, x.dtype, products.Places.of("weight", weight))
    product = Product(
        x.size // k,
        n,
        k,
        b.format,
        rows,
        b.operand,
        Matrix.of("out", a.out),
        scale_m=row_scales,
        scale_n=b.factors,
        bias=Vector.of("bias", a.bias),
        addend=a.addend and Matrix.of("addend", a.addend),
        constant_b=weight is not None,
        batch_invariant=a.batch_invariant,
        gate=Gate(a.activation, n // 2, Scalar("clamp_limit")) if a.activation else None,
    )
    plans, after = choice.choose(product, gpu), functools.partial(_after, first)
    return Shortlist(map(after, plans), lambda config: after(named_plan(plans, config))) if first.launches else plans


def _reference(a: Arguments) -> tuple[np.ndarray]:
    order = rounding = None
    if weight := _packed(a):
        memory = packing.regions_of(weight, a.weight)
        values, n, order = packing.values(weight, memory), weight.n, memory.order if weight.has_order else None
        if a.fp8_activations:
            rounding = "fp8_1x128" if weight.kind.has_blocks else "fp8_row"
    else:
        values, n = gemm.dense(a.weight), len(a.weight)
    return (reference.linear(a.x, values, n, a.bias, a.addend, a.activation, a.clamp_limit, order, rounding),)


def product_formats(name: str) -> list[Format]:
    """Those that a weight may lead to, which is packed in this format, or plain "bf16" or "fp16"."""
    return [_plain_format(HALF_FORMATS[name])] if name in HALF_FORMATS else products.formats_of(name)


def _variants_in(format: str, gpu: Gpu) -> Iterator[Variant]:
    """For a weight in one of the sample's formats, whatever else the call has."""
    name = format.partition("+")[0]
    if kind := FORMATS.get(name):
        yield GATHER_KERNEL
        yield from tokens.variants(by_row=not kind.has_blocks) if kind.takes_fp8_tokens else ()
    for adds, gated in (False, False), (True, False), (True, True):
        yield from choice.variants(product_formats(name), gpu, adds, gated)


def _variants(gpu: Gpu) -> Iterable[Variant]:
    return dict.fromkeys(each for name in (*FORMATS, *HALF_FORMATS) for each in _variants_in(name, gpu))


def _operands(a: Arguments, generator: "np.random.Generator") -> dict[str, np.ndarray]:
    """x is small enough that no gate's product overflows fp16."""
    weight = _packed(a)
    x = sampling.normal((16 * a.x.shape[-1]) ** -0.5)(a.x, generator)
    return {"x": x, "weight": random_buffer(weight, generator)} if weight else {"x": x}


# A weight's format, and after "+" what else the call has
_SAMPLE_FORMATS = (
    *FORMATS,
    *HALF_FORMATS,
    *("int4+fp16", "int4+swiglu", "uint4+order", "nvfp4+addend", "fp8_row+fp8", "fp8_128x128+fp8"),
)


def blank_weight(name: str, dtype: DType, matrices: int | None, n: int, k: int, has_order: bool = False) -> Any:
    """For a sample call with tokens of this type. It is plain unless `name` is a packed format."""
    if not (kind := FORMATS.get(name)):
        return blank(dtype, n, k) if matrices is None else blank(dtype, matrices, n, k)
    described = Description(name, matrices, n, k, *((128, dtype) if kind.has_groups else (None, kind.scale_types[0])))
    data, scale, extra = (blank(each.dtype, *each.shape) for each in described.plain_layouts)
    order = np.arange(k, dtype=np.int32) if has_order else None
    return PackedWeight(data, [scale, extra] if extra.size else scale, name, order=order)


def _sample(format: str, m: int, n: int, k: int) -> None:
    name, _, more = format.partition("+")
    dtype = HALF_FORMATS.get(more or name, DType.BF16)
    linear(
        blank(dtype, m, k),
        blank_weight(name, dtype, None, n, k, has_order=more == "order"),
        addend=blank(dtype, m, n) if more == "addend" else None,
        activation=more if more in ACTIVATIONS else None,
        fp8_activations=more == "fp8",
    )


LINEAR = Op(
    name="linear",
    arrays=("x", "weight", "bias", "addend"),
    optional=("bias", "addend"),
    options={**OPTIONS, "activation": Option(str), "fp8_activations": Option(bool)},  # no `format`: a plain weight
    scalars=("clamp_limit",),
    outputs=("out",),
    rules={"x": Rows(alignment=16), "bias": VECTOR, "addend": Rows(), "out": Rows()},
    in_place={"out": "addend"},
    layout_version=LAYOUT_VERSION,
    infer=_infer,
    choose=_choose,
    reference=_reference,
    variants=_variants,
    token_axes={"x": ROW_A_TOKEN, "addend": ROW_A_TOKEN},
    operands=_operands,
    sample=Sample(_sample, {"M": 5, "N": 256, "K": 512}, _SAMPLE_FORMATS, variants=_variants_in),
)

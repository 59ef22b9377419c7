"""A layer of experts, from the router's choices to the weighted sum."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from nvkern.core import checks, sampling
from nvkern.core.dispatch import call
from nvkern.core.formats import HALF_TYPES, DType
from nvkern.core.plan import CONTIGUOUS, Arguments, Op, Option, Rows, Sample
from nvkern.core.sampling import HALF_FORMATS, blank
from nvkern.core.token_axes import ROW_A_TOKEN
from nvkern.gemm.product import ACTIVATIONS, MAX_SIZE
from nvkern.interop.view import Layout
from nvkern.ops.linear.linear import NO_LIMIT, blank_weight, checked_limit, product_formats
from nvkern.ops.moe import groups, layer_plans
from nvkern.ops.moe.layer_plans import STACK_OPTIONS, Stack
from nvkern.ops.moe.route import MAX_EXPERTS, MAX_TOP_K
from nvkern.reference import experts, gemm, linear, packing
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.sources import Variant
from nvkern.weights.description import LAYOUT_VERSION, OPTIONS, STRIP_ROWS
from nvkern.weights.formats import FORMATS
from nvkern.weights.packed import PackedWeight
from nvkern.weights.packing import BUFFER, random_buffer

if TYPE_CHECKING:
    from numpy.random import Generator

_STACKS = "gate_up", "down"
_PLAIN: tuple = (None,) * (_OWN := len(STACK_OPTIONS))
_WRONG_EVERY = 29  # slots, in a call's operands
_MAX_FIRST_EXPERT = 2**30  # so that every id that counts fits 32 bits


def moe(
    x: Any,
    expert_ids: Any,
    expert_weights: Any,
    gate_up: Any,
    down: Any,
    *,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    addend: Any = None,
    activation: str = "swiglu",
    clamp_limit: float | None = None,
    fp8_activations: bool = False,
    first_expert: int = 0,
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> Any:
    """`addend`, plus each token's results from its chosen experts, times their weights. `x` is `[T, H]`, bf16 or fp16.

    `expert_ids` is int32 or int64 `[T, top_k]`, and `expert_weights` has that shape, in fp32 or `x`'s dtype. The slot
    with id i runs expert `e = i - first_expert`:

        linear(linear(x[t], gate_up[e], gate_up_bias[e], activation=activation), down[e], down_bias[e])

    A slot whose e is outside `[0, E)` adds nothing. The ids are never read on the host.

    `gate_up` is `[E, 2I, H]` and `down` is `[E, H, I]`, each a `PackedWeight` or a row-major array of `x`'s dtype. E
    is at most 1024, and top_k at most 16. The biases are `[E, 2I]` and `[E, H]`, in bf16, fp16 or fp32. `addend` is
    like `x`, and may be `out`. `activation`, `clamp_limit` and `fp8_activations` are as in `linear`.
    """
    first, second, scalars = _PLAIN, _PLAIN, NO_LIMIT
    if isinstance(gate_up, PackedWeight):
        first, gate_up = gate_up._options[:_OWN], gate_up._buffer
    if isinstance(down, PackedWeight):
        second, down = down._options[:_OWN], down._buffer
    if not isinstance(activation, str):
        _check_activation(activation)
    if fp8_activations is not False:
        fp8_activations = checks.flag("fp8_activations", fp8_activations)
    if type(first_expert) is not int or first_expert != 0:
        first_expert = checks.integer("first_expert", first_expert, 0, _MAX_FIRST_EXPERT)
    if clamp_limit is not None:
        scalars = (checked_limit(clamp_limit, activation),)
    arrays = x, expert_ids, expert_weights, gate_up, down, gate_up_bias, down_bias, addend
    return call(MOE, arrays, first + second + (activation, fp8_activations, first_expert), scalars, out, pdl, stream)


def _check_activation(activation: Any) -> None:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; expected one of {', '.join(ACTIVATIONS)}")


def _check_stack(a: Arguments, stack: Stack) -> None:
    name, layout, packed = stack.name, stack.layout, stack.packed
    if not packed and layout.dtype is not a.x.dtype:
        raise ValueError(f"{name} has dtype {layout.dtype}; expected {a.x.dtype}, as x has, or a PackedWeight")
    if len(stack.shape) != 3 or not 1 <= stack.shape[0] <= MAX_EXPERTS:
        raise ValueError(f"{name} has shape {stack.shape}; expected a stack of 1 to {MAX_EXPERTS} matrices")
    if packed:
        packed.check_buffer(name, layout)
        if not BUFFER.fits(layout):
            raise ValueError(f"{name} has strides {layout.strides}; a packed one must be {BUFFER}")
    if a.fp8_activations and not (packed and packed.kind.takes_fp8_tokens):
        came = packed.format if packed else "not packed"
        wanted = ", ".join(format for format, kind in FORMATS.items() if kind.takes_fp8_tokens)
        raise ValueError(f"fp8_activations is True, but {name} is {came}; it needs one of {wanted}")
    if stack.bias:
        checks.require_dtype(f"{name}_bias", stack.bias, *HALF_TYPES, DType.FP32)
        checks.require_shape(f"{name}_bias", stack.bias, stack.shape[:2])


def _check_experts(a: Arguments) -> None:
    gate_up, down = (Stack.of(a, name) for name in _STACKS)
    _check_stack(a, gate_up)
    _check_stack(a, down)
    count, rows, width = gate_up.shape
    if not (0 < rows <= MAX_SIZE and 0 < width <= MAX_SIZE) or rows % (2 * STRIP_ROWS) or width % 8:
        raise ValueError(
            f"gate_up has shape {gate_up.shape}; expected [E, 2I, H], with I a positive multiple of {STRIP_ROWS}, "
            "and H of 8"
        )
    if down.shape != (count, width, rows // 2):
        raise ValueError(f"down has shape {down.shape}; expected {(count, width, rows // 2)}, to go with gate_up's")
    if a.x.shape[1] != width:
        raise ValueError(f"x has shape {a.x.shape}; its last dimension must be the experts' H, {width}")
    for (name, layout, packed, _), row_multiple in (gate_up, STRIP_ROWS), (down, 1):
        if not packed and (fault := groups.stack_fault(layout, row_multiple)):
            raise ValueError(
                f"{name} has strides {layout.strides} and {layout.alignment}-byte alignment; {fault}, so copy it once"
            )


def _infer(a: Arguments) -> tuple[Layout]:
    checks.require_dtype("x", a.x, *HALF_TYPES)
    checks.require_rank("x", a.x, 2)
    checks.require_dtype("expert_ids", a.expert_ids, DType.INT32, DType.INT64)
    tokens, shape = a.x.shape[0], a.expert_ids.shape
    if len(shape) != 2 or shape[0] != tokens or not 1 <= shape[1] <= MAX_TOP_K:
        raise ValueError(f"expert_ids has shape {shape}; expected ({tokens}, top_k), with a top_k of 1 to {MAX_TOP_K}")
    if isinstance(tokens, int) and tokens * shape[1] > MAX_SIZE // 4:
        raise ValueError(f"expert_ids has shape {shape}, which is too large; expected at most 2^28 slots")
    checks.require_dtype("expert_weights", a.expert_weights, DType.FP32, a.x.dtype)
    checks.require_shape("expert_weights", a.expert_weights, shape)
    _check_experts(a)
    _check_activation(a.activation)
    checks.integer("first_expert", a.first_expert, 0, _MAX_FIRST_EXPERT)
    if a.addend:
        checks.require_dtype("addend", a.addend, a.x.dtype)
        checks.require_shape("addend", a.addend, a.x.shape)
    return (Layout.dense(a.x.shape, a.x.dtype),)


def _projection(a: Arguments, name: str, activation: str | None) -> Callable[[int, np.ndarray], np.ndarray]:
    stack, array, bias = Stack.of(a, name), getattr(a, name), getattr(a, f"{name}_bias")
    packed, rounding = stack.packed, None
    if packed and a.fp8_activations:
        rounding = "fp8_1x128" if packed.kind.has_blocks else "fp8_row"

    def project(index: int, x: np.ndarray) -> np.ndarray:
        values = (
            packing.values(packed, packing.regions_of(packed, array), index) if packed else gemm.dense(array[index])
        )
        own_bias = None if bias is None else bias[index]
        return linear.linear(x, values, stack.shape[1], own_bias, None, activation, a.clamp_limit, None, rounding)

    return project


def _reference(a: Arguments) -> tuple[np.ndarray]:
    gate_up, down = _projection(a, "gate_up", a.activation), _projection(a, "down", None)
    ids = range(a.first_expert, a.first_expert + Stack.of(a, "down").shape[0])
    return (experts.moe(a.x, a.expert_ids, a.expert_weights, a.addend, ids, lambda e, x: down(e, gate_up(e, x))),)


def _variants_in(format: str, gpu: Gpu) -> Iterable[Variant]:
    return layer_plans.variants(product_formats(format.partition("+")[0]), gpu)


def _variants(gpu: Gpu) -> Iterable[Variant]:
    return dict.fromkeys(each for name in (*FORMATS, *HALF_FORMATS) for each in _variants_in(name, gpu))


def _operands(a: Arguments, generator: Generator) -> dict[str, np.ndarray]:
    """Tokens choose distinct experts at random, and a few slots none. x is small enough that nothing overflows fp16."""
    (tokens, top_k), stacks = a.expert_ids.shape, [Stack.of(a, name) for name in _STACKS]
    count, dtype = stacks[0].shape[0], a.expert_ids.dtype.numpy
    ranks = generator.random((min(tokens, 4096), max(count, top_k))).argsort(axis=1)
    ids = np.resize(ranks[:, :top_k] % count, (tokens, top_k))
    wrong = ids.reshape(-1)[_WRONG_EVERY - 12 :: _WRONG_EVERY]
    wrong[:] = np.resize([-1, count, 2**31 - 1, -(2**31)], wrong.shape)
    return {
        "x": sampling.normal((16 * a.x.shape[1]) ** -0.5)(a.x, generator),
        "expert_ids": (ids + a.first_expert).astype(dtype),
        "expert_weights": sampling.uniform(0.25, 1)(a.expert_weights, generator),
        **{each.name: random_buffer(each.packed, generator) for each in stacks if each.packed},
    }


# The weights' format, and after "+" what else the call has
_SAMPLE_FORMATS = (*FORMATS, *HALF_FORMATS, "int4+fp16", "mxfp4+bias", "nvfp4+addend", "fp8_row+fp8", "fp8_128x128+fp8")


def _sample(format: str, tokens: int, count: int, top_k: int, width: int, inner: int) -> None:
    name, _, more = format.partition("+")
    dtype = HALF_FORMATS.get(more or name, DType.BF16)
    moe(
        blank(dtype, tokens, width),
        blank(DType.INT32, tokens, top_k),
        blank(DType.FP32, tokens, top_k),
        blank_weight(name, dtype, count, 2 * inner, width),
        blank_weight(name, dtype, count, width, inner),
        gate_up_bias=blank(dtype, count, 2 * inner) if more == "bias" else None,
        down_bias=blank(dtype, count, width) if more == "bias" else None,
        addend=blank(dtype, tokens, width) if more == "addend" else None,
        fp8_activations=more == "fp8",
    )


_ROWS = Rows(alignment=16)

MOE = Op(
    name="moe",
    arrays=("x", "expert_ids", "expert_weights", *_STACKS, "gate_up_bias", "down_bias", "addend"),
    optional=("gate_up_bias", "down_bias", "addend"),
    options={
        **{f"{stack}_{name}": OPTIONS[name] for stack in _STACKS for name in STACK_OPTIONS},  # no format: plain
        "activation": Option(str),
        "fp8_activations": Option(bool),
        "first_expert": Option(int),
    },
    scalars=("clamp_limit",),
    outputs=("out",),
    rules={
        **dict.fromkeys(("x", "addend", "out"), _ROWS),
        **dict.fromkeys(("expert_weights", "gate_up_bias", "down_bias"), Rows()),
        "expert_ids": CONTIGUOUS,
    },
    in_place={"out": "addend"},
    layout_version=LAYOUT_VERSION,
    infer=_infer,
    choose=layer_plans.choose,
    reference=_reference,
    variants=_variants,
    token_axes=dict.fromkeys(("x", "expert_ids", "expert_weights", "addend"), ROW_A_TOKEN),
    operands=_operands,
    # A last bit of the first product can change how its result is rounded, and the second adds up such steps.
    tolerance=lambda a: 2**-2 if a.fp8_activations else 2**-5,
    sample=Sample(
        _sample,
        {"TOKENS": 5, "EXPERTS": 6, "TOP_K": 4, "H": 256, "I": 128},
        _SAMPLE_FORMATS,
        usual_sizes=(16, 4, 2048, 512),
        variants=_variants_in,
    ),
)

"""Seeded calls of `moe` and the grouped products, and what each must give. Nothing here uses nvkern's references."""

import dataclasses
import functools
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import nvkern
from nvkern.interop.arrays import adapter_of
from tests.support import gemm_cases, weight_cases
from tests.support.backends import bits, forget_plans
from tests.support.gemm_cases import BF16, BLOCK, E4M3, FP16, FP32, ROW, TILE, Expectation, Operand, doubles, put
from tests.support.guarded import placed
from tests.support.weight_cases import Weight, WeightExpectation

GROUPED_FORMATS = ("bf16", "fp16", "fp8_row", "fp8_128x128")
# Calls of `moe` that reach every format: that of `gate_up`, and fields of `Problem`. A kernel takes seconds to compile,
# so most formats come only with a gate or only without, and with one type of token.
KINDS = {
    "plain": ("plain", dict(layout="padded", bias=BF16, addend=True, ids_dtype=np.int64, weights_dtype=BF16)),
    "int4": ("int4", {}),
    "mxfp4-nvfp4": ("mxfp4", dict(down="nvfp4", dtype=FP16, bias=FP32, activation="swiglu_oai", clamp_limit=1.5)),
    "uint4-mxfp8": ("uint4", dict(down="mxfp8", group_size=32, scale_dtype=FP32, addend=True, first_expert=22)),
    "fp8_128x128-fp8_row": ("fp8_128x128", dict(down="fp8_row", activation="geglu")),
    "rounded-fp8_128x128": ("fp8_128x128", dict(fp8_activations=True)),
    "rounded-fp8_row-fp8_tensor": ("fp8_row", dict(down="fp8_tensor", fp8_activations=True, bias=BF16)),
    "rounded-fp8_1x128-fp8_row": ("fp8_1x128", dict(down="fp8_row", fp8_activations=True, clamp_limit=1.5)),
}


def ids_of(routing, tokens, top_k, experts, rng):
    """If "skewed", one expert gets half of the slots and one none. If "wrong", a third of the slots have none."""
    ids = rng.integers(0, experts, (tokens, top_k))
    if routing == "skewed":
        return np.where((rng.random(ids.shape) < 0.5) | (ids == experts // 2), experts - 1, ids)
    if routing == "wrong":
        return np.where(rng.random(ids.shape) < 1 / 3, rng.choice([-1, experts, 2**30, -(2**31)], ids.shape), ids)
    return ids


def stack_of(array, layout):
    """A plain stack. If it is "padded", its rows have gaps, and its matrices 16 rows between them."""
    _, n, k = array.shape
    gap = 48 // array.itemsize
    return placed(array) if layout == "dense" else placed(array, ((n + 16) * (k + gap), k + gap, 1), gap)


def rows_of(array, layout):
    gap = 0 if layout == "dense" else 24
    return None if array is None else placed(array, (array.shape[1] + gap, 1), gap)


@dataclass(frozen=True)
class Problem:
    """A call of `moe`, apart from the format of `gate_up`."""

    tokens: int
    experts: int = 5
    top_k: int = 3
    width: int = 288  # H
    inner: int = 160  # I
    routing: str = "even"
    down: str | None = None  # its format; by default that of `gate_up`
    dtype: np.dtype = BF16
    bias: np.dtype | None = None
    addend: bool = False
    activation: str = "swiglu"
    clamp_limit: float | None = None
    fp8_activations: bool = False
    first_expert: int = 0
    ids_dtype: type = np.int32
    weights_dtype: np.dtype = FP32
    group_size: int | None = None  # these two are for the integer formats
    scale_dtype: np.dtype | None = None
    layout: str = "dense"  # or "padded"
    seed: int = 0


class Projection:
    """`gate_up` or `down`, with its bias."""

    def __init__(self, name, p, n, k, activation, rng):
        self.name, shape = name, (p.experts, n, k)
        self.options = dict(dtype=p.dtype, activation=activation, clamp_limit=p.clamp_limit)
        if name == "plain":
            self.weight = rng.standard_normal(shape, np.float32).astype(p.dtype)
        else:
            integers = (p.group_size, p.scale_dtype or p.dtype) if "int4" in name else ()
            self.weight = Weight.random(name, shape, *integers, seed=p.seed)
        self.bias = None if p.bias is None else rng.standard_normal(shape[:2]).astype(p.bias)
        self.values = functools.cache(lambda device: self._values(device))

    def _values(self, device):
        return doubles(self.weight, device) if self.name == "plain" else self.weight.values(device)

    def expectation(self, x, experts, rounds_x, on_gpu):
        """For each row of float64 `x`, with the matrix that `experts` has for it. One of -1 gives zeros."""
        if x.is_cuda and len(np.unique(experts)) > 16:  # each expert waits for the GPU, which other tests share
            found = self.expectation(x.cpu(), experts, rounds_x, on_gpu)
            moved = {name: getattr(found, name).to(x.device) for name in ("value", "magnitude", "slack")}
            return dataclasses.replace(found, **moved)
        values, options = self.values(str(x.device)), SimpleNamespace(**self.options, fp8_activations=rounds_x)
        parts = x.new_zeros(3, len(x), values.shape[1] // (2 if options.activation else 1))
        for expert in np.unique(experts[experts >= 0]).tolist():
            rows, bias = np.flatnonzero(experts == expert), None if self.bias is None else self.bias[expert]
            own = weight_cases.expected(self.name, options, x[rows], values[expert], bias, None, on_gpu)
            parts[0, rows], parts[1, rows], parts[2, rows] = own.value, own.magnitude, own.slack
        return WeightExpectation(parts[0], parts[1], options.dtype, x.shape[1], slack=parts[2])


class Case(gemm_cases.Case):
    """One call of `moe` on random operands. A test may change them before it first asks what the call must give."""

    function = staticmethod(nvkern.moe)

    def __init__(self, name, problem):
        p = self.problem = problem
        self.name, self.dtype, self.m, self.n = name, p.dtype, p.tokens, p.width
        rng = np.random.default_rng([p.seed, p.experts, p.width, p.inner])
        self.gate_up = Projection(name, p, 2 * p.inner, p.width, p.activation, rng)
        self.down = Projection(p.down or name, p, p.width, p.inner, None, rng)
        # The first product's sums are of the order of 1, where an activation bends.
        self.x = (rng.standard_normal((p.tokens, p.width), np.float32) * p.width**-0.5).astype(p.dtype)
        self.ids = (ids_of(p.routing, p.tokens, p.top_k, p.experts, rng) + p.first_expert).astype(p.ids_dtype)
        self.weights = rng.uniform(0.2, 1, self.ids.shape).astype(p.weights_dtype)
        self.addend = (8 * rng.standard_normal(self.x.shape, np.float32)).astype(p.dtype) if p.addend else None

    @property
    def experts(self):
        """Each slot's, or -1."""
        experts = self.ids.reshape(-1).astype(np.int64) - self.problem.first_expert
        return np.where((experts >= 0) & (experts < self.problem.experts), experts, -1)

    def arguments(self):
        """The call's arguments by name, on the host. The weights are not yet packed."""
        p = self.problem
        arguments = {"x": rows_of(self.x, p.layout), "expert_ids": self.ids, "addend": rows_of(self.addend, p.layout)}
        arguments["expert_weights"] = rows_of(self.weights, p.layout)
        for label, own in ("gate_up", self.gate_up), ("down", self.down):
            arguments[label] = stack_of(own.weight, p.layout) if own.name == "plain" else own.weight
            arguments[f"{label}_bias"] = rows_of(own.bias, p.layout)
        options = "activation", "clamp_limit", "fp8_activations", "first_expert"
        return arguments | {name: getattr(p, name) for name in options}

    def bind(self, backend, **changes):
        arguments = {
            name: value.packed(backend) if isinstance(value, Weight) else put(backend, value)
            for name, value in (self.arguments() | changes).items()
        }
        return functools.partial(nvkern.moe, **arguments)

    def hidden(self, device, on_gpu):
        """What the first product must give for each slot."""
        x = doubles(self.x, device).repeat_interleave(self.problem.top_k, dim=0)
        return self.gate_up.expectation(x, self.experts, self.problem.fp8_activations, on_gpu)

    def combined(self, results, errors=None):
        """What the call must give, if the slots have these results, each within its error."""
        import torch

        exists = torch.from_numpy(self.experts >= 0).to(results.device)[:, None]
        weights = doubles(self.weights, results.device).reshape(-1, 1)

        def total(terms):
            return terms.where(exists, 0).unflatten(0, self.ids.shape).sum(1)

        value, magnitude = total(weights * results), total((weights * results).abs())
        if self.addend is not None:
            addend = doubles(self.addend, results.device)
            value, magnitude = value + addend, magnitude + addend.abs()
        slack = 0.0 if errors is None else total(weights.abs() * errors)
        return WeightExpectation(value, magnitude, self.dtype, self.problem.top_k, slack=slack)

    def expectation(self, device="cpu", on_gpu=True):
        """From end to end. The errors of the activation's results are independent, so they add up in squares."""
        p, first = self.problem, self.hidden(device, on_gpu)
        sums = "promoted" if p.fp8_activations and on_gpu else "fp32"

        def error_of(found):
            return found.ulp + gemm_cases.allowance(sums, found.k) * found.magnitude

        errors = error_of(first)
        if p.fp8_activations:  # half a step of e4m3, or of its subnormals
            errors = errors + (first.value.abs() / 16).maximum(first.value.abs().amax(1, keepdim=True) / 448 / 2**10)
        second = self.down.expectation(first.value, self.experts, False, on_gpu)
        carried = second.value.new_zeros(second.value.shape)
        for expert in np.unique(self.experts[self.experts >= 0]).tolist():
            rows, squares = np.flatnonzero(self.experts == expert), self.down.values(device)[expert].square()
            carried[rows] = 6 / 3**0.5 * (errors[rows].square() @ squares.T).sqrt()
        return self.combined(second.value, error_of(second) + carried)

    def judge(self, result, on_gpu, plan=None):
        assert (result.shape, result.dtype) == ((self.m, self.n), self.dtype)
        fault = self.expectation(on_gpu=on_gpu).fault(result, "fp32")
        assert fault is None, fault


def random_case(name, tokens, **more):
    """`name` is one of `weight_cases.FORMATS`, and `more` has fields of `Problem`."""
    return Case(name, Problem(tokens, **more))


class GroupedCase(gemm_cases.Case):
    """One call of a grouped product, in one of GROUPED_FORMATS. `offs` may hold anything."""

    def __init__(self, name, m, offs, n=272, k=336, *, dtype=BF16, layout="dense", fast=False):
        self.name, self.m, self.n, self.k, self.offs = name, m, n, k, np.array(offs, np.int32)
        self.recipes = {"fp8_row": (ROW, ROW), "fp8_128x128": (BLOCK, TILE)}.get(name, (None, None))
        element = {"bf16": BF16, "fp16": FP16}.get(name, E4M3)
        self.function = nvkern.scaled_grouped_mm if element == E4M3 else nvkern.grouped_mm
        self.dtype, self.problem = dtype if element == E4M3 else element, SimpleNamespace(layout=layout)
        self.format, self.adds, self.short_sums = SimpleNamespace(fast=fast), None, False
        rng = np.random.default_rng([m, n, k])
        self.a = Operand.random(rng, m, k, element, self.recipes[0], False)
        self.b = [Operand.random(rng, n, k, element, self.recipes[1], False) for _ in offs]

    def arguments(self):
        layout = self.problem.layout
        stack = stack_of(np.stack([each.data for each in self.b]), layout)
        arguments = {"mat_a": self.a.laid_out(layout), "mat_b": stack.swapaxes(1, 2), "offs": self.offs}
        if self.function is nvkern.grouped_mm:
            return arguments
        scale_a = self.a.scale_argument("a", self.recipes[0], None, layout)
        scale_b = stack_of(np.stack([each.scale for each in self.b]), layout)
        by_row = self.name == "fp8_row"
        return arguments | {
            "scale_a": scale_a[:, 0] if by_row else scale_a,
            "scale_b": scale_b[..., 0] if by_row else scale_b.swapaxes(1, 2),
            **dict(zip(("scale_recipe_a", "scale_recipe_b"), self.recipes, strict=True)),
            "output_dtype": self.dtype,
            "use_fast_accum": self.format.fast,
        }

    def bind(self, backend, **changes):
        arguments = {name: put(backend, value) for name, value in (self.arguments() | changes).items()}
        return functools.partial(self.function, **arguments)

    def expectation(self, device="cpu"):
        a, start = self.a.values("cpu" if len(self.b) > 16 else device), 0  # for the same reason as in `Projection`
        value, magnitude = a.new_zeros(2, self.m, self.n)
        for weight, offset in zip(self.b, self.offs.tolist(), strict=True):
            if (end := min(offset, self.m)) > start:
                b, rows = weight.values(a.device), slice(start, start := end)
                value[rows], magnitude[rows] = a[rows] @ b.T, a[rows].abs() @ b.abs().T
        return Expectation(value.to(device), magnitude.to(device), self.dtype, self.k)


def grouped_case(name, sizes, spare=0, **more):
    """Groups of these sizes, and then `spare` rows of NaN that belong to none."""
    case = GroupedCase(name, sum(sizes) + spare, np.cumsum(sizes), **more)
    case.a.data[sum(sizes) :] = np.nan
    return case


def run_twice(call, backend):
    """A call's result. It must be the same when its output and its scratch start as NaN, and not as fresh memory."""
    adapter = adapter_of(backend.put(np.zeros(1, FP32)))
    first = backend.get(call())

    def allocator(layout, device):
        array = backend.poisoned(layout.shape, layout.dtype.numpy)
        return lambda: (array, adapter.view(array).address)

    forget_plans()
    with mock.patch.object(adapter, "allocator", allocator):
        second = backend.get(call())
    forget_plans()
    np.testing.assert_array_equal(bits(first), bits(second))
    return second


@pytest.fixture
def huge(gpu):
    """`gpu`, for a test that takes up to 14 GB. Other test processes may need them afterwards."""
    import torch

    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("needs 16 GB of free GPU memory")
    yield gpu
    torch.cuda.empty_cache()


def as_last_of(count, stack):
    """A torch stack of `count` matrices. The last is that of a stack of one, and the others are never written."""
    grown = stack.new_empty(count, *stack.shape[1:])
    grown[-1] = stack[0]
    return grown

"""Seeded calls of `linear` in every weight format, and what each must give. Nothing here uses nvkern's references."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import nvkern
from nvkern.core.formats import ceil_div, round_up
from tests.support import gemm_cases
from tests.support.gemm_cases import BF16, E4M3, E8M0, FP16, FP32, Expectation, doubles, put
from tests.support.guarded import placed

FP8_FORMATS = ("fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128")
PACKED_FORMATS = ("int4", "uint4", "mxfp4", "nvfp4", "mxfp8", *FP8_FORMATS)
FORMATS = (*PACKED_FORMATS, "plain")
ACTIVATIONS = ("swiglu", "geglu", "swiglu_oai")
ROUNDED_FORMATS = ("int4", "uint4", "fp8_1x128", "fp8_128x128")  # a kernel may round each weight to the tokens' type
ALL = 2**30
_BLOCKS = {"mxfp4": (1, 32), "nvfp4": (1, 16), "mxfp8": (1, 32), "fp8_1x128": (1, 128), "fp8_128x128": (128, 128)}
_BLOCKS |= {"fp8_tensor": (ALL, ALL), "fp8_row": (1, ALL)}

_INTEGERS = [
    (name, {"group_size": size, "scale_dtype": dtype})
    for name, size, dtype in itertools.product(("int4", "uint4"), (128, 32), (None, FP32))
]
# A format and fields of `Problem`, for each way in which the kernels read a weight
DECODERS = [*_INTEGERS, *((name, {}) for name in ("mxfp4", "nvfp4", "mxfp8", "fp8_row", "fp8_128x128", "plain"))]
DECODERS += [(name, {"fp8_activations": True}) for name in ("fp8_row", "fp8_1x128", "fp8_128x128")]
# And those with each type of x and each kind of epilogue
KINDS = [
    (name, more | {"dtype": dtype, "activation": activation, "addend": addend})
    for (name, more), dtype in itertools.product(DECODERS, (BF16, FP16))
    for activation, addend in itertools.product((None, "swiglu"), (None, "separate"))
]


def nibbles(codes):
    """Two codes a byte, with the even column in the low nibble."""
    return (codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8)


@dataclass
class Weight:
    """A matrix or a stack as `quantize` gives it. A test may change its arrays before it packs them."""

    format: str
    data: np.ndarray
    scale: np.ndarray
    extra: np.ndarray | None = None  # the zero points, or the second scale
    group_size: int | None = None
    order: np.ndarray | None = None

    @staticmethod
    def random(format, shape, group_size=None, scale_dtype=None, by_rows=False, ordered=False, seed=0):
        """Its values are of the order of 1. `by_rows` is for NVFP4's second scale."""
        *stack, n, k = shape
        rng = np.random.default_rng([seed, *shape])
        if "fp8" in format:
            data, size_log2 = (16 * rng.standard_normal(shape, np.float32)).astype(E4M3), 4
        else:
            data, size_log2 = rng.integers(0, 256, (*stack, n, k // 2), np.uint8), 2
        block = _BLOCKS.get(format, (1, group_size or 128))
        grid = (*stack, 1) if format == "fp8_tensor" else (*stack, ceil_div(n, block[0]), ceil_div(k, block[1]))
        dtype = scale_dtype or {"mx": E8M0, "nv": E4M3, "fp": FP32}.get(format[:2], BF16)
        scale, extra = 2.0 ** (rng.uniform(-2, 2, grid) - size_log2), None
        if "int4" in format:  # some quantisers put the sign of a group's largest value into its scale
            scale *= rng.choice([-1, 1], grid)
        if format == "uint4":
            extra = rng.integers(0, 16, grid, np.uint8)
        if format == "nvfp4":
            extra = rng.uniform(0.3, 0.9, (*stack, n, 1) if by_rows else (*stack, 1)).astype(FP32)
        order = rng.permutation(k).astype(np.int32) if ordered else None
        return Weight(format, data, scale.astype(dtype), extra, group_size, order)

    @property
    def scales(self):
        return self.scale if self.extra is None else [self.scale, self.extra]

    def packed(self, backend):
        data, scales, order = (put(backend, each) for each in (self.data, self.scales, self.order))
        return nvkern.PackedWeight(data, scales, self.format, group_size=self.group_size, order=order)

    def values(self, device="cpu"):
        """As a torch tensor of float64, with the columns in the order of x."""
        import torch

        codes = self.data
        if "fp8" not in self.format:
            codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)
        values = doubles(codes.view(ml_dtypes.float4_e2m1fn) if "fp4" in self.format else codes, device)

        def spread(array, block):
            array = doubles(array, device)
            rows, columns = (torch.arange(n, device=device) // b for n, b in zip(values.shape[-2:], block, strict=True))
            return (array if array.ndim == values.ndim else array[..., None])[..., rows, :][..., columns]

        block = _BLOCKS.get(self.format, (1, self.group_size or 128))
        if "int4" in self.format:
            values = values - (8 if self.extra is None else spread(self.extra, block))
        values = values * spread(self.scale, block)
        if self.format == "nvfp4":
            values = values * spread(self.extra, (1 if self.extra.ndim == values.ndim else ALL, ALL))
        return values if self.order is None else values[:, torch.from_numpy(np.argsort(self.order)).to(device)]


@dataclass(frozen=True)
class Problem:
    """A call, apart from its format. K is rounded up to a multiple of 32, and with an activation so is N."""

    m: int
    n: int
    k: int
    dtype: np.dtype = BF16  # of x
    bias: np.dtype | None = None
    addend: str | None = None  # "separate" or "in_place"
    activation: str | None = None
    clamp_limit: float | None = None
    fp8_activations: bool = False
    group_size: int | None = None
    scale_dtype: np.dtype | None = None  # by default x's for the integer formats, and else that of `quantize`
    by_rows: bool = False  # NVFP4's second scale
    ordered: bool = False
    layout: str = "dense"  # or "padded" or "odd", as in gemm_cases
    seed: int = 0


def rounded_to_fp8(x, block):
    """The float64 values that `quantize` leaves of a torch matrix, with a scale for each `block` columns."""
    import torch

    parts = []
    for part in x.float().split(block, dim=1):
        amax = part.abs().amax(1, keepdim=True)
        multiplier = torch.full_like(amax, 448) / torch.where(amax == 0, 448, amax)
        codes = (part * multiplier).clamp(-448, 448).to(torch.float8_e4m3fn)
        parts.append(codes.double() * (torch.ones_like(amax) / multiplier).double())
    return torch.cat(parts, dim=1)


def activated(activation, limit, sums):
    import torch

    gate, up = sums.chunk(2, dim=1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu_oai":
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    if activation == "swiglu":
        return torch.nn.functional.silu(gate) * up
    return torch.nn.functional.gelu(gate, approximate="tanh") * up


@dataclass
class WeightExpectation(Expectation):
    """`magnitude` is what an error in the sums, as a share of their sums of |a * b|, can come to in the result."""

    slack: object = 0.0  # what the rounding of weights and the activation's approximations may add

    @functools.cached_property
    def ulp(self):
        return Expectation.ulp.func(self) + self.slack


def expected(name, p, a, b, bias, addend, on_gpu):
    """Of `linear`, from the float64 values of x and of a weight in format `name`. `p` has the call's options."""
    device = a.device
    if p.fp8_activations:
        a = rounded_to_fp8(a.cpu(), 128 if "128" in name else ALL).to(device)
    value, magnitude = a @ b.T, a.abs() @ b.abs().T
    slack = 0 * magnitude
    if on_gpu and name in ROUNDED_FORMATS and not p.fp8_activations:
        # Half an ulp of each weight. Those errors are independent, so six standard deviations bound their sum too.
        spread = 6 / 3**0.5 * (a.square() @ b.square().T).sqrt()
        slack = 2.0 ** -(ml_dtypes.finfo(p.dtype).nmant + 1) * magnitude.minimum(spread)
    if bias is not None:
        value += doubles(bias, device)
    if p.activation:
        gate, up = value.abs().chunk(2, dim=1)

        def carried(errors):
            """No activation's slope in the gate is over 1.13, and none makes the gate larger."""
            of_gate, of_up = errors.chunk(2, dim=1)
            return 1.13 * of_gate * (up + (p.activation == "swiglu_oai")) + of_up * gate

        # The sums' own rounding to fp32, and then ex2.approx and rcp.approx
        crossed = 1.13 * slack[:, : gate.shape[1]] * slack[:, gate.shape[1] :]
        slack, magnitude = carried(slack + 2.0**-21 * value.abs()) + crossed, carried(magnitude)
        value = activated(p.activation, p.clamp_limit, value)
    if addend is not None:
        slack, value = slack + 2.0**-23 * value.abs(), value + doubles(addend, device)
    return WeightExpectation(value, magnitude, p.dtype, a.shape[1], slack=slack)


class Case(gemm_cases.Case):
    """One call on random operands. `n` counts the result's columns, and `rows` the weight's rows."""

    def __init__(self, name, problem):
        p = self.problem = problem
        self.name, self.dtype, self.m, self.k = name, p.dtype, p.m, round_up(p.k, 8 if name == "plain" else 32)
        self.rows = round_up(p.n, 32) if p.activation else p.n
        self.n = self.rows // 2 if p.activation else self.rows
        self.adds = None  # `bind` sees to an addend in place
        self.same_signs = self.short_sums = False

        rng = np.random.default_rng([p.seed, self.m, self.rows, self.k])
        # The sums are of the order of 1, where an activation bends.
        self.x = (rng.standard_normal((self.m, self.k), np.float32) * self.k**-0.5).astype(p.dtype)
        if name == "plain":
            self.weight = rng.standard_normal((self.rows, self.k), np.float32).astype(p.dtype)
        else:
            scale_dtype = p.scale_dtype or (p.dtype if "int4" in name else None)
            shape = self.rows, self.k
            self.weight = Weight.random(name, shape, p.group_size, scale_dtype, p.by_rows, p.ordered, p.seed)
        self.bias = None if p.bias is None else rng.standard_normal(self.rows).astype(p.bias)
        self.addend = rng.standard_normal((self.m, self.n), np.float32).astype(p.dtype) if p.addend else None

    def arguments(self):
        """The call's arguments by name, on the host. A weight is not yet packed."""
        p, (stride, offset) = self.problem, self.out_placement
        gap = 0 if p.layout == "dense" else 24
        return {
            "x": placed(self.x, (self.k + gap, 1), gap),
            "weight": placed(self.weight, (self.k + gap, 1), gap) if self.name == "plain" else self.weight,
            "bias": None if self.bias is None else placed(self.bias, None, int(p.layout == "odd")),
            "addend": None if self.addend is None else placed(self.addend, (stride, 1), offset),
            "activation": p.activation,
            "clamp_limit": p.clamp_limit,
            "fp8_activations": p.fp8_activations,
        }

    def bind(self, backend, **changes):
        """The call as a `functools.partial`, with its arrays on `backend` and its weight packed."""
        arguments = {
            name: value.packed(backend) if isinstance(value, Weight) else put(backend, value)
            for name, value in (self.arguments() | changes).items()
        }
        return functools.partial(_in_place if self.problem.addend == "in_place" else nvkern.linear, **arguments)

    def expectation(self, device="cpu", on_gpu=None):
        """By default, a result that is judged on a GPU was made by one."""
        a = doubles(self.x, device)
        b = doubles(self.weight, device) if self.name == "plain" else self.weight.values(device)
        on_gpu = device != "cpu" if on_gpu is None else on_gpu
        found = expected(self.name, self.problem, a, b, self.bias, self.addend, on_gpu)
        return dataclasses.replace(found, same_signs=self.same_signs)

    def accumulation(self, plan, gpu=None):
        return "fp32" if self.short_sums else gemm_cases.accumulation(plan, False, gpu)

    def judge(self, result, on_gpu, plan=None):
        assert (result.shape, result.dtype) == ((self.m, self.n), self.dtype)
        if on_gpu and plan is None:
            plan = self.default_plan(gemm_cases.get_device(0).gpu)
        fault = self.expectation(on_gpu=on_gpu).fault(result, self.accumulation(plan))
        assert fault is None, fault


def _in_place(addend, out=None, **arguments):
    """The addend is also the output. With `out`, which must be a torch tensor, it is first copied there."""
    target = addend if out is None else out.copy_(addend)
    return nvkern.linear(addend=target, out=target, **arguments)


def random_case(name, m, n, k, **more):
    """`name` is one of FORMATS, and `more` has fields of `Problem`."""
    return Case(name, Problem(m, n, k, **more))


def cancelling_case(name, m, n, k, **more):
    """Rounding would hide most changes to the order of a sum. In every other row here, the halves of K cancel."""
    case, half = random_case(name, m, n, k, **more), k // 2
    case.x[:, half:] = -case.x[:, :half]
    for array in [case.weight] if name == "plain" else [case.weight.data, case.weight.scale, case.weight.extra]:
        if array is not None and array.ndim == 2 and (half := array.shape[1] // 2):
            array[::2, half:] = array[::2, :half]
    return case

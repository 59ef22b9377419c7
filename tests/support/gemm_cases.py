"""Seeded GEMM calls in every format, and what each must give. Nothing here uses nvkern's references."""

import functools
import itertools
import json
import os
import re
from dataclasses import dataclass
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import nvkern
from nvkern import ScalingType, SwizzleType
from nvkern.core import preparation
from nvkern.core.formats import DType, ceil_div, round_up
from nvkern.core.plan import Plan, check
from nvkern.gemm import choice
from nvkern.runtime.device import get_device
from tests.support.backends import BACKENDS
from tests.support.forcing import NO_LAUNCH, forcing
from tests.support.guarded import Guarded, placed, poison

BF16, FP16, FP32 = DType.BF16.numpy, DType.FP16.numpy, DType.FP32.numpy
E4M3, E5M2, E8M0, FP4 = DType.E4M3.numpy, DType.E5M2.numpy, DType.E8M0.numpy, DType.FP4.numpy
TENSOR, ROW, NV, MX, BLOCK, TILE = ScalingType
PLAIN, SWIZZLED, MN_K4 = SwizzleType.NO_SWIZZLE, SwizzleType.SWIZZLE_32_4_4, SwizzleType.SWIZZLE_MN_K4


def allowance(accumulation, k, same_signs=False):
    """An element may be off by one ulp of its type, plus this much of its sum of |a * b|. docs/ops.md states these.

    Tensor cores truncate, so the errors of products with the same sign add up. A truncation costs half a step on
    average, of a sum that is on average half its final size. The step is at most 2^-23 of an fp32 sum, taken once for
    16 products. It is 2^-13 of Hopper's FP8 sum, taken for each product; promotion ends that sum after 128.
    """
    return {
        "fp32": max(k * 2.0**-29, 2.0**-20),
        "promoted": 2.0**-9 if same_signs and k < 4096 else 2.0**-10,  # few sums of 128 do not average out
        "fast": max(k * 2.0**-15 * same_signs, 2.0**-10),
    }[accumulation]


def accumulation(plan, fast=False, gpu=None):
    """How a plan sums; None is the host. Only FP8 instructions have a narrow sum. `fast` is what the call asked."""
    kernels = [launch.variant for launch in plan.launches] if plan else []
    if any(re.match(r"gemm_wgmma<Gemm<Tile<E[45]m[23],", kernel.name) for kernel in kernels):
        return "fast" if fast else "promoted"
    if any(re.match(r"gemm_tiled<Tile<E[45]m[23],", kernel.name) for kernel in kernels):
        return "promoted" if (gpu or get_device(0).gpu).level in (89, 120) else "fp32"  # the others go through fp16
    return "fp32"


@dataclass(frozen=True)
class Format:
    op: str  # "tgv", "layer" or "scaled"
    a: np.dtype
    b: np.dtype
    recipe_a: ScalingType | None = None
    recipe_b: ScalingType | None = None
    swizzle: SwizzleType | None = None
    global_scales: int = 0  # how many
    fast: bool = False

    @property
    def k_multiple(self):
        if self.op == "scaled":
            return 32 if self.a == FP4 else 16
        return 8 if self.recipe_b is None else 32


def _formats():
    halves, elements = {"bf16": BF16, "fp16": FP16}, {"e4m3": E4M3, "e5m2": E5M2, "fp4": FP4}
    recipes = {"tensor": TENSOR, "row": ROW, "1x128": BLOCK, "128x128": TILE}
    for name, dtype in halves.items():
        yield f"dense-{name}", Format("tgv", dtype, dtype)
        yield f"layer-{name}", Format("layer", dtype, E4M3, None, MX, PLAIN)
    for (name_a, a), (name_b, b) in itertools.product(recipes.items(), repeat=2):
        yield f"fp8-{name_a}-{name_b}", Format("scaled", E4M3, E4M3, a, b)
    yield "fp8-e4m3-e5m2", Format("scaled", E4M3, E5M2, ROW, ROW)
    yield "fp8-e5m2-e4m3", Format("scaled", E5M2, E4M3, TENSOR, TENSOR)
    yield "fast-row-row", Format("scaled", E4M3, E4M3, ROW, ROW, fast=True)
    yield "fast-e4m3-e5m2", Format("scaled", E4M3, E5M2, TENSOR, TENSOR, fast=True)
    yield "fast-e5m2-e4m3", Format("scaled", E5M2, E4M3, ROW, TENSOR, fast=True)
    for name, swizzle in {"swizzled": SWIZZLED, "plain": PLAIN}.items():
        yield f"mxfp8-{name}", Format("scaled", E4M3, E4M3, MX, MX, swizzle)
        yield f"mxfp4-{name}", Format("scaled", FP4, FP4, MX, MX, swizzle)
        yield f"nvfp4-{name}", Format("scaled", FP4, FP4, NV, NV, swizzle)
        yield f"tgv-nvfp4-{name}", Format("tgv", FP4, FP4, NV, NV, swizzle, global_scales=int(swizzle is PLAIN))
    yield "nvfp4-global", Format("scaled", FP4, FP4, NV, NV, SWIZZLED, global_scales=2)
    yield "tgv-nvfp4-lists", Format("tgv", FP4, FP4, NV, NV, SWIZZLED, global_scales=2)
    yield "mxfp8-mn_k4", Format("scaled", E5M2, E4M3, MX, MX, MN_K4)
    yield "mxfp8-mn_k4-1x128", Format("scaled", E4M3, E4M3, BLOCK, BLOCK, MN_K4)
    for (name_a, a), (name_b, b) in itertools.product(elements.items(), repeat=2):
        yield f"tgv-{name_a}-{name_b}", Format("tgv", a, b, MX, MX, SWIZZLED)
    yield "tgv-mx-plain", Format("tgv", E4M3, FP4, MX, MX, PLAIN)


FORMATS = dict(_formats())
# One for each main loop. The other formats differ from these only in where their scales lie.
MAIN_LOOPS = [
    *(name for name in FORMATS if name.startswith(("dense", "layer", "fast", "fp8-e", "tgv-e", "tgv-fp4"))),
    *("fp8-row-row", "fp8-1x128-1x128", "fp8-1x128-128x128", "nvfp4-global"),
]


@dataclass(frozen=True)
class Problem:
    """A call, apart from its format. N and K are rounded up, and the rest is followed, as far as the op needs."""

    m: int
    n: int
    k: int
    adds: str | None = None  # "bias", "input" or "in_place". An op that has no input adds a bias instead.
    dtype: np.dtype = BF16  # of the result
    # "dense"; "padded", with gaps that keep 16-byte alignment; or "odd", with the least alignment that is taken
    layout: str = "dense"
    constant_b: bool = False
    seed: int = 0
    any_k: bool = False  # K is rounded up only to whole bytes, as the scaled products allow


def _padded(scale, rows, columns):
    widths = [(0, -size % multiple) for size, multiple in zip(scale.shape, (rows, columns), strict=True)]
    return np.pad(scale.view(f"i{scale.itemsize}"), widths, constant_values=-1).view(scale.dtype)


def swizzled(scale):
    padded = _padded(scale, 128, 4)
    return padded.reshape(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4).ravel()


def mn_k4(scale):
    padded = _padded(scale, 4, 4)
    return padded.reshape(len(padded), padded.shape[1] // 4, 4).transpose(1, 0, 2).ravel()


@dataclass
class Operand:
    """Rows along K, with one plain scale for each `block` of them. A test may change either before the call."""

    data: np.ndarray
    scale: np.ndarray | None
    block: tuple[int, int]

    @staticmethod
    def random(rng, rows, k, dtype, recipe, byte_scales):
        """Its values are of the order of 1, so that no sum overflows a narrow result."""
        if dtype == FP4:
            data, size_log2 = rng.integers(0, 256, (rows, k // 2), np.uint8), 2
        else:
            size_log2 = 0 if recipe is None else 4
            data = (rng.standard_normal((rows, k), np.float32) * 2**size_log2).astype(dtype)
        if recipe is None:
            return Operand(data, None, (1, 1))
        blocks = {NV: (1, 16), MX: (1, 32), BLOCK: (1, 128), TILE: (128, 128)}
        block = blocks.get(recipe, (2**30 if recipe is TENSOR else 1, 2**30))
        shape = ceil_div(rows, block[0]), ceil_div(k, block[1])
        if recipe in (TENSOR, ROW):
            shape = (1 if recipe is TENSOR else rows), 1
        scale = 2.0 ** (rng.uniform(-2, 2, shape) - size_log2)
        return Operand(data, scale.astype(E4M3 if recipe is NV else E8M0 if byte_scales else FP32), block)

    def values(self, device):
        import torch

        if self.data.dtype == FP4:
            codes = np.stack([self.data & 15, self.data >> 4], axis=-1).reshape(len(self.data), 2 * self.data.shape[1])
            values = doubles(codes.view(ml_dtypes.float4_e2m1fn), device)
        else:
            values = doubles(self.data, device)
        if self.scale is None:
            return values
        rows, columns = (torch.arange(n, device=device) // b for n, b in zip(values.shape, self.block, strict=True))
        return values * doubles(self.scale, device)[rows][:, columns]

    def laid_out(self, layout):
        gap = 0 if layout == "dense" else 48 // self.data.itemsize
        columns = round_up(self.data.shape[1], 16 // self.data.itemsize if gap else 1)
        return placed(self.data, (columns + gap, 1), gap)

    def scale_argument(self, side, recipe, swizzle, layout):
        scale, odd = self.scale, int(layout == "odd")
        if scale is None:
            return None
        rows, columns = scale.shape
        if scale.dtype == E8M0 and layout != "dense":
            scale = scale.view(np.uint8)
        if swizzle in (SWIZZLED, MN_K4):
            return placed((swizzled if swizzle is SWIZZLED else mn_k4)(scale), None, odd)
        if recipe is TENSOR:
            return placed(scale.reshape({"dense": (), "padded": (1,), "odd": (1, 1)}[layout]), None, odd)
        if recipe is ROW:
            return placed(scale, (1 + 2 * odd, 1), odd) if side == "a" else placed(scale.T, (1, 1 + 2 * odd), odd)
        if recipe is TILE:
            if layout == "dense":
                scale = _padded(scale, 1, 4)
            return placed(scale, (scale.shape[1] + 3 * odd, 1), odd).T
        by_rows = {"dense": (columns, 1), "padded": (round_up(columns, 4) + 4, 1), "odd": (2 * columns + 1, 2)}
        return placed(scale, (1, rows) if recipe is BLOCK and layout == "dense" else by_rows[layout], odd)


def doubles(array, device):
    import torch

    if isinstance(array, np.ndarray):
        array = torch.from_numpy(array.astype(FP32))
    return array.to(device).double()


class Case:
    """One call on random operands."""

    def __init__(self, name, problem):
        form = self.format = FORMATS[name]
        self.name, self.problem = name, problem
        self.m, self.k = problem.m, round_up(problem.k, 1 + (form.a == FP4) if problem.any_k else form.k_multiple)
        self.n = problem.n if form.op == "tgv" else round_up(problem.n, 16)
        self.adds = "bias" if problem.adds and form.op != "scaled" else problem.adds
        self.dtype = form.a if form.recipe_a is None else problem.dtype
        if form.op == "tgv" and form.recipe_a and not (self.adds and self.dtype == FP16):
            self.dtype = BF16

        rng = np.random.default_rng([problem.seed, self.m, self.n, self.k])
        self.a = Operand.random(rng, self.m, self.k, form.a, form.recipe_a, form.swizzle is not None)
        self.b = Operand.random(rng, self.n, self.k, form.b, form.recipe_b, form.swizzle is not None)
        self.global_scales = list(rng.uniform(0.3, 0.9, (form.global_scales, 1)).astype(FP32))
        self.alpha, self.beta, self.bias, self.input = 1.0, 0.0, None, None
        self.same_signs = False  # whether a test has given all products one sign
        self.short_sums = False  # whether it has made every partial sum fit the 14 bits of an FP8 sum
        size = np.float32(self.k + 1) ** 0.5
        if self.adds == "bias":
            self.bias = (size * rng.standard_normal(self.n)).astype(self.dtype if self.dtype.itemsize == 2 else BF16)
        elif self.adds:
            self.alpha, self.beta = (1.0, 1.0) if self.adds == "in_place" else (0.75, -1.25)
            self.input = (size * rng.standard_normal((self.m, self.n), np.float32)).astype(self.dtype)

    @property
    def out_placement(self):
        """The row stride and the offset of the result, and of the input."""
        gap = {"dense": 0, "padded": 48 // self.dtype.itemsize, "odd": 3}[self.problem.layout]
        return self.n + gap, gap

    def arguments(self):
        """The call's arguments by name, on the host. For the layer they are those of `set_weight`, and `input`."""
        form, layout = self.format, self.problem.layout
        a, b = self.a.laid_out(layout), self.b.laid_out(layout)
        scale_a = self.a.scale_argument("a", form.recipe_a, form.swizzle, layout)
        scale_b = self.b.scale_argument("b", form.recipe_b, form.swizzle, layout)
        bias = None if self.bias is None else placed(self.bias, None, int(layout == "odd"))
        global_scales = [placed(scale) for scale in self.global_scales]
        if form.op == "layer":
            return {"input": a, "weight": b, "scale": scale_b, "bias": bias}
        early = {"constant_b": True, "pdl": True} if self.problem.constant_b else {}
        if form.op == "tgv":
            arguments = {"a": a, "b": b.T, "bias": bias, "a_descale": scale_a, "b_descale": scale_b, **early}
            arguments |= {"swizzle": PLAIN} if form.swizzle is PLAIN else {}
            if len(global_scales) == 2:
                return arguments | {"a_descale": [scale_a, global_scales[0]], "b_descale": [scale_b, global_scales[1]]}
            return arguments | ({"global_scale": global_scales[0]} if global_scales else {})

        arguments = {"use_fast_accum": form.fast, **early}
        for index, (side, scale, recipe) in enumerate([("a", scale_a, form.recipe_a), ("b", scale_b, form.recipe_b)]):
            levels = scale, recipe, form.swizzle
            if global_scales:
                levels = [scale, global_scales[index]], [recipe, TENSOR], [form.swizzle, PLAIN]
            arguments |= zip((f"scale_{side}", f"scale_recipe_{side}", f"swizzle_{side}"), levels, strict=True)
        if self.input is None:
            return arguments | {"mat_a": a, "mat_b": b.T, "bias": bias, "output_dtype": self.dtype}
        stride, offset = self.out_placement
        addend = placed(self.input, (stride, 1), offset)
        return arguments | {"input": addend, "mat1": a, "mat2": b.T, "alpha": self.alpha, "beta": self.beta}

    def bind(self, backend, **changes):
        """The call as a `functools.partial`, with its arrays on `backend` and any layer loaded."""
        arguments = {name: put(backend, value) for name, value in (self.arguments() | changes).items()}
        if self.format.op == "layer":
            function = nvkern.MxFp8MarlinLinear(self.k, self.n)
            function.set_weight(arguments.pop("weight"), arguments.pop("scale"), bias=arguments.pop("bias"))
        elif self.format.op == "tgv":
            function = nvkern.tgv_gemm
        else:
            function = {"input": nvkern.scaled_addmm, "in_place": nvkern.scaled_addmm_}.get(self.adds, nvkern.scaled_mm)
        return functools.partial(function, **arguments)

    def run(self, backend, **changes):
        return backend.get(self.bind(backend, **changes)())

    def expectation(self, device="cpu"):
        a, b = self.a.values(device), self.b.values(device)
        factor = self.alpha * np.prod([float(scale[0]) for scale in self.global_scales])
        value = factor * (a @ b.T)
        if self.bias is not None:
            value += doubles(self.bias, device)
        if self.input is not None:
            value += self.beta * doubles(self.input, device)
        if np.dtype(self.dtype).itemsize == 1:  # FP8 results saturate
            largest = float(ml_dtypes.finfo(self.dtype).max)
            value = value.clamp(-largest, largest)
        return Expectation(value, abs(factor) * (a.abs() @ b.abs().T), self.dtype, self.k, self.same_signs)

    def default_plan(self, gpu):
        with preparation.rehearsal() as made:
            self.bind(BACKENDS["numpy"])()
        signature, _ = made[-1]
        checked = check(signature)
        return None if checked.is_empty else next(iter(signature.op.choose(checked.arguments, gpu)))

    def accumulation(self, plan, gpu=None):
        return "fp32" if self.short_sums else accumulation(plan, self.format.fast, gpu)

    def judge(self, result, on_gpu, plan=None):
        """Assert that a result on the host is right in every element. On a GPU, `plan` or else the default made it."""
        assert (result.shape, result.dtype) == ((self.m, self.n), self.dtype)
        if on_gpu and plan is None:
            plan = self.default_plan(get_device(0).gpu)
        fault = self.expectation().fault(result, self.accumulation(plan))
        assert fault is None, fault

    def check(self, backend, result=None):
        """`judge` a result, by default that of a new call on `backend`."""
        self.judge(self.run(backend) if result is None else result, backend.on_gpu)


def random_case(name, m, n, k, adds=None, **more):
    return Case(name, Problem(m, n, k, adds, **more))


def refused(call, message, error=ValueError):
    """`message` is text, in which "..." stands for anything."""
    with pytest.raises(error, match=".*".join(map(re.escape, message.split("...")))):
        call()


def put(backend, value):
    if isinstance(value, list):
        return [put(backend, each) for each in value]
    return backend.put(value) if isinstance(value, np.ndarray) else value


@dataclass
class Expectation:
    value: Any  # both are torch tensors
    magnitude: Any  # the sum of |a * b|
    dtype: np.dtype
    k: int
    same_signs: bool = False

    @functools.cached_property
    def ulp(self):
        import torch

        info = ml_dtypes.finfo(self.dtype)
        exponent_bits = self.value.abs().clamp(min=2.0**info.minexp).view(torch.int64) & (0x7FF << 52)
        return exponent_bits.view(torch.float64) * 2.0**-info.nmant

    @functools.cached_property
    def rounded(self):
        """It is infinite where the type overflows."""
        import torch

        return self.value.to(getattr(torch, self.dtype.name)).double()

    def fault(self, result, accumulation, plan=None):
        """Where `result` is wrong, in words, or None.

        If NVKERN_TEST_ACCURACY names a file, the allowance that the result needed is added to it as a line of JSON.
        """
        import torch

        actual = doubles(result, self.value.device)
        excess = (actual - self.value).abs() - self.ulp
        agrees = (excess <= 0) | (actual == self.rounded) | (actual.isnan() & self.value.isnan())
        shares = torch.where(agrees, 0.0, excess / self.magnitude).nan_to_num(nan=np.inf, posinf=np.inf)
        needed = shares.max().item() if shares.numel() else 0.0
        allowed = allowance(accumulation, self.k, self.same_signs)
        if path := os.environ.get("NVKERN_TEST_ACCURACY"):
            record = {"accumulation": accumulation, "k": self.k, "needed": needed, "allowed": allowed, "plan": plan}
            with open(path, "a") as file:
                print(json.dumps(record | {"test": os.environ.get("PYTEST_CURRENT_TEST")}), file=file)
        if needed <= allowed:
            return None
        wrong = shares > allowed
        worst = divmod(shares.argmax().item(), shares.shape[1])
        return (
            f"{wrong.sum().item()} of {tuple(wrong.shape)} are wrong, {(wrong & actual.isnan()).sum().item()} as NaN; "
            f"rows {runs(wrong.any(dim=1))}; columns {runs(wrong.any(dim=0))}; "
            f"the worst, {worst}, is {actual[worst].item():.7g} for {self.value[worst].item():.7g}: "
            f"2^{np.log2(needed):.1f} of its sum of |a * b|, where {accumulation} allows 2^{np.log2(allowed):.1f}"
        )


def runs(mask):
    """The first few stretches of a 1-D mask, such as "0-7, 64"."""
    edges = np.flatnonzero(np.diff(mask.cpu().numpy(), prepend=False, append=False)).reshape(-1, 2)
    text = ", ".join(f"{start}" if end == start + 1 else f"{start}-{end - 1}" for start, end in edges[:8])
    return text + (f" and {len(edges) - 8} more up to {edges[-1, 1] - 1}" if len(edges) > 8 else "")


def product_of(call):
    """The `Product` that a call on GPU arrays describes. Nothing is launched."""
    with mock.patch.object(choice, "choose", wraps=choice.choose) as choose, forcing(NO_LAUNCH):
        call()
    return choose.call_args.args[0]


def check_every_plan(case, backend, plans_for=None, **changes):
    """Run each candidate of the call, or each of `plans_for(product)`. Fail with a line for each that is wrong.

    A kernel that faults takes the process's later tests with it. To run only some plans, set NVKERN_TEST_PLANS to a
    part of their config, such as "kernel=small".
    """
    backend = backend if backend.module == "torch" else BACKENDS["torch-cpu"]
    call, expectation = case.bind(backend, **changes), case.expectation(backend.device)
    stride, offset = case.out_placement
    output = Guarded(backend, poison((case.m, case.n), case.dtype, (stride, 1), offset))

    def run():
        if case.adds == "in_place":
            output.array.copy_(call.keywords["input"])
        assert call(**{"input" if case.adds == "in_place" else "out": output.array}) is output.array

    plans, faults = [Plan({"kernel": "host"}, [])], []
    if plans_for:
        plans = list(plans_for(product_of(run)))
    elif backend.on_gpu:
        with forcing(NO_LAUNCH) as plans:
            run()
    assert plans
    for plan in plans:
        label = " ".join(f"{name}={value}" for name, value in plan.config.items())
        if os.environ.get("NVKERN_TEST_PLANS", "") not in label:
            continue
        try:
            with forcing(plan):
                run()
            found = expectation.fault(output.array, case.accumulation(plan), label)
        except (RuntimeError, ValueError) as error:
            found = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        try:
            faults += [f"[{label}] {fault}" for fault in (found, output.reset()) if fault]
        except RuntimeError:
            faults += [f"[{label}] {found}", "the CUDA context is dead, so no later plan ran"]
            break
    if faults:
        heading = f"{case.name}, M = {case.m}, N = {case.n}, K = {case.k}, {len(plans)} plans:"
        pytest.fail("\n".join([heading, *faults]), pytrace=False)

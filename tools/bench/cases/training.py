"""What FP8 training adds: the quantisers on a transposed input, and the step that adds to a weight's gradient."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tools.bench.cases import quant
from tools.bench.contenders import CASES, Call, Case, contender, ours
from tools.bench.pools import BF16
from tools.bench.problems import Problem, as_list, nbytes

FORMATS = [*quant.FORMATS, "int4", "uint4"]
SHAPES = [(1024, 4096), (4096, 2048), (4096, 8192), (14336, 8192)]
ROW_MAJOR, FAST, DELAYED = {"row_major": True}, {"use_fast_accum": True}, {"delayed": True}


def _decode_integers(data: Tensor, scale: Tensor | Sequence[Tensor]) -> list[Tensor]:
    step, *zero = (each.float()[..., None] for each in as_list(scale))
    codes = torch.stack([data & 15, data >> 4], -1).view(*step.shape[:2], -1)
    return [(codes - (zero[0] if zero else 8.0)) * step]


def transposed_problem(name: str, m: int, k: int) -> Problem:
    """`x` and `by_columns` have the same values."""
    is_integer = name.endswith("int4")
    plain = quant.quantize("mxfp4" if is_integer else name, m, k)
    rotated = plain.rotated | {"by_columns": plain.rotated["x"].T.contiguous().T}
    decode = _decode_integers if is_integer else plain.decode
    return Problem({"name": name}, rotated, plain.reference, plain.moved_bytes, 0, plain.tolerance, decode)


def gradient_problem(m: int, n: int, k: int) -> Problem:
    """For `m` tokens and a weight `[n, k]`. The tolerance is for e5m2 times e4m3."""
    rotated = {"dy": torch.randn(m, n, dtype=BF16), "x": torch.randn(m, k, dtype=BF16), "grad": torch.randn(n, k)}

    def reference(**_: Any) -> list[Tensor]:
        return [rotated["grad"] + rotated["dy"].T.float() @ rotated["x"].float()]

    return Problem({}, rotated, reference, nbytes(*rotated.values()) + 4 * n * k, 2 * m * n * k, tolerance=7e-2)


# An earlier release takes few of these calls, and only fixed shapes are timed beside one. So these count as drawn.
CASES["quantize_transposed"] = Case(
    "format m k", transposed_problem, draw=lambda _: [(name, *shape) for name in FORMATS for shape in SHAPES]
)
CASES["gradient_step"] = Case("m n k", gradient_problem, draw=lambda _: [(8192, 4096, 4096), (8190, 4096, 4096)])


@ours("quantize_transposed", ROW_MAJOR)
def own_quantize(nvkern: Any, name: str, x: Any, by_columns: Any, row_major: bool = False) -> Call:
    return partial(nvkern.quantize, x if row_major else by_columns, name)


@ours("gradient_step", FAST, DELAYED)
def own_step(nvkern: Any, dy: Any, x: Any, grad: Any, delayed: bool = False, **options: Any) -> Call:
    """With delayed scaling, each quantiser takes a scale and gives the amax for the next one."""
    tensor = nvkern.ScalingType.TensorWise
    quantizers = []
    for operand, dtype in (dy, torch.float8_e5m2), (x, torch.float8_e4m3fn):
        scale = operand.abs().max().float() / torch.finfo(dtype).max if delayed else None
        settings = {"dtype": dtype, "scale": scale, "return_amax": delayed, "align_rows": True}
        quantizers.append(partial(nvkern.quantize, operand.T, "fp8_tensor", **settings))

    def step() -> Tensor:
        (a, scale_a, *_), (b, scale_b, *_) = (quantize() for quantize in quantizers)
        return nvkern.scaled_addmm(grad, a, b.T, scale_a, tensor, scale_b, tensor, **options)

    return step


@contender("gradient_step", "cublas_bf16")
def bf16_step(dy: Tensor, x: Tensor, grad: Tensor) -> Call:
    return lambda: grad + dy.T @ x

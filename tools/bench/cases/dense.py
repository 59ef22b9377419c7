"""A dense bf16 linear layer with bias."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tools.bench import pools
from tools.bench.cases import products
from tools.bench.cases.products import DECODE_ROWS, WEIGHTS
from tools.bench.contenders import BOTH, CASES, INVARIANT, Call, Case, contender, ours
from tools.bench.problems import Problem

EARLY = {"pdl": True, "constant_b": True}  # `pdl` is for a baseline in which it is off by default


def problem(m: int, n: int, k: int) -> Problem:
    bias = {"bias": pools.pooled("bfloat16 addend", n)}
    return products.problem(products.operand("bf16", m, k), products.weight("bf16", n, k), bias)


CASES["linear"] = Case("m n k", problem, draw=lambda seed: products.drawn(seed, "linear", 64))
CASES["linear_fixed"] = Case(
    "m n k", problem, products.fixed(DECODE_ROWS, [*WEIGHTS, (2880, 2880)]), is_for_baseline=True
)


@ours("linear", {"pdl": False}, EARLY, INVARIANT)
@ours("linear_fixed", EARLY)
def tgv_gemm(nvkern: Any, a: Any, b: Any, bias: Any, **options: Any) -> Call:
    return partial(nvkern.tgv_gemm, a, b.T, bias, **options)


@contender("linear", "cublas")
def cublas(a: Tensor, b: Tensor, bias: Tensor) -> Call:
    return partial(F.linear, a, b, bias)


def _flashinfer_can_win(call: SimpleNamespace) -> bool:
    """It takes K in multiples of 64, and reads a wide weight again for every 8 rows."""
    return call.k % 64 == 0 and call.m <= (64 if call.n <= 4096 else 8)


@contender("linear", "flashinfer", "flashinfer", _flashinfer_can_win, pdl=BOTH)
def flashinfer(a: Tensor, b: Tensor, bias: Tensor, pdl: bool) -> Call:
    from flashinfer.gemm import tinygemm_bf16

    out = a.new_empty(len(a), len(b))
    return lambda: tinygemm_bf16(a, b, out, bias, use_pdl=pdl) or out


@contender("linear", "deep_gemm", "deep_gemm", add=[False], pdl=BOTH)  # it takes no bias
def deep_gemm(a: Tensor, b: Tensor, bias: Tensor, add: bool, pdl: bool) -> Call:
    import deep_gemm

    deep_gemm.set_pdl(pdl)
    out = a.new_empty(len(a), len(b))

    def call() -> Tensor:
        deep_gemm.use_deterministic_algorithms(True)  # or it would call cuBLASLt, and not a kernel of its own
        try:
            return deep_gemm.bf16_gemm_nt(a, b, out, compiled_dims="nk") or out
        finally:
            deep_gemm.use_deterministic_algorithms(False)

    return call

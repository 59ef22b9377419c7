"""`linear` with packed weights. The formats share one draw, from the layers whose N and K are multiples of 128.

A peer is left out at the token counts where it is far from the fastest, since it would take most of the run's time.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.bench import humming_layers, marlin, pools, vllm_ops, weights
from tools.bench.cases import products
from tools.bench.contenders import BOTH, CASES, Call, Case, Options, Shape, contender, ours
from tools.bench.pools import BF16
from tools.bench.problems import Problem, once_per_tensor
from tools.bench.weights import BLOCKS, EIGHT_BIT, FOUR_BIT, GROUP, INTEGERS, ROWS, Weight, as_stored, once_per_weight

FORMATS = [*FOUR_BIT, *EIGHT_BIT]
GATED: Options = {"activation": "swiglu"}
ADDED: Options = {"with_addend": True}
FP8_TOLERANCE = 4e-2  # the reference does not round the activations


def problem(name: str, m: int, n: int, k: int, tolerance: float = 1e-2, is_fused: bool = False) -> Problem:
    """With `is_fused` there is an addend, and the sample has only columns that a gated result has too."""
    x, weight = pools.fresh("bf16", m, k), weights.random(name, n, k)
    addends = {"addend": pools.pooled("bfloat16 addend", m, n)} if is_fused else {}
    rows = products.spread(m, products.SAMPLE_ROWS)
    columns = products.spread(n // 2 if is_fused else n, products.SAMPLE_COLUMNS)

    def reference(with_addend: bool, activation: str | None, **_: Any) -> list[Tensor]:
        def product(picked: Tensor) -> Tensor:
            return x[rows].double() @ products.rows_of(weight.operand(), picked).T

        result = F.silu(product(columns)) * product(columns + n // 2) if activation else product(columns)
        return [result + with_addend * sum(each[rows[:, None], columns] for each in addends.values())]

    def rotate(index: int) -> dict[str, Any]:
        others = {key: pools.copies(each, range(index, index + 1))[0] for key, each in addends.items()}
        return {"weight": weight.copy() if index else weight} | others

    work = x.nbytes + weight.nbytes + 2 * m * n, 2 * m * n * k
    rotation: dict[str, Any] = {"rotate": rotate, "rotated_bytes": weight.nbytes}
    return Problem({"x": x}, rotate(0), reference, *work, tolerance, sample=(rows, columns), **rotation)


def _draw(seed: int, least: int = 1) -> list[Shape]:
    return [shape for shape in products.drawn(seed, "packed", 26, 128) if shape[0] >= least]


def _draw_fused(seed: int) -> list[Shape]:
    return [(name, *shape) for name in ("int4", "mxfp4", BLOCKS) for shape in products.drawn(seed, name, 7, 128)]


_CASES = {
    **{f"packed_{name}": Case("m n k", partial(problem, name), draw=_draw) for name in FORMATS},
    **{
        f"w8a8_{name}": Case("m n k", partial(problem, name, tolerance=FP8_TOLERANCE), draw=partial(_draw, least=64))
        for name in EIGHT_BIT
    },
    "portable_int4": Case("m n k", partial(problem, "int4"), draw=_draw, is_portable=True),
    "packed_fused": Case("format m n k", partial(problem, is_fused=True), draw=_draw_fused),
}
CASES.update(_CASES)
NAMES = list(_CASES)


def _in(formats: list[str], family: str = "packed") -> str:
    return " ".join(f"{family}_{name}" for name in formats)


def arguments(weight: Weight) -> tuple[Any, Any, str]:
    """Those of `PackedWeight`."""
    second = weight.zero
    if weight.format == "nvfp4":
        second = torch.ones(1, device=weight.data.device)
    return weight.data, weight.scale if second is None else [weight.scale, second], weight.format


@once_per_tensor
def pack(weight: Weight, nvkern: Any) -> Any:
    return nvkern.PackedWeight(*arguments(weight))


@ours(f"{_in(FORMATS)} portable_int4")
def linear(nvkern: Any, x: Any, weight: Weight, **options: Any) -> Call:
    return partial(nvkern.linear, x, pack(weight, nvkern), **options)


ours(_in(EIGHT_BIT, "w8a8"))(partial(linear, fp8_activations=True))


@ours("packed_fused", GATED, ADDED)
def fused(nvkern: Any, x: Any, weight: Weight, addend: Any, with_addend: bool = False, **options: Any) -> Call:
    return linear(nvkern, x, weight, addend=addend if with_addend else None, **options)


# With bf16 activations


@once_per_weight
def _as_bf16(weight: Weight) -> Tensor:
    data, scale = weight.operand()
    return products.dequantize(data, scale, BF16)


@contender(_in(FORMATS), "cublas_bf16")
def cublas(x: Tensor, weight: Weight) -> Call:
    return partial(F.linear, x, _as_bf16(weight))


def _humming_can_win(call: SimpleNamespace) -> bool:
    """Each setting is a kernel to compile, and only for few tokens is Humming ever faster without PDL."""
    return call.m <= (1024 if call.pdl else 16)


@contender(_in(FORMATS), "humming", "humming", _humming_can_win, pdl=BOTH)
def humming(x: Tensor, weight: Weight, pdl: bool, fp8_activations: bool = False) -> Call:
    return partial(humming_layers.product(weight, fp8_activations, len(x), pdl), x)


def _atomics_can_win(call: SimpleNamespace) -> bool:
    """By vLLM's rule for them."""
    return not call.atomic or call.n < 2048 <= call.k


def _marlin_can_win(call: SimpleNamespace) -> bool:
    return call.m <= 256 and _atomics_can_win(call)


contender("portable_int4", "marlin", "vllm", _atomics_can_win, atomic=BOTH)(marlin.linear)
contender(_in(FORMATS), "marlin", "vllm", _marlin_can_win, atomic=BOTH)(marlin.linear)
contender(_in(INTEGERS), "machete", "vllm")(vllm_ops.machete)


@once_per_weight
def _for_torch(weight: Weight) -> tuple[Tensor, Tensor]:
    """The even column is in a byte's high half, and a value is (code - 8) x scale + offset."""
    offset = weight.scale * (0 if weight.zero is None else 8 - weight.zero.to(BF16))
    codes = torch._convert_weight_to_int4pack(weight.data >> 4 | weight.data << 4, 8)
    return codes, torch.stack([weight.scale, offset], -1).transpose(0, 1).contiguous()


@contender(_in(INTEGERS), "torch", when=lambda call: call.m <= 32)
def torch_int4(x: Tensor, weight: Weight) -> Call:
    codes, scales = _for_torch(weight)
    return partial(torch._weight_int4pack_mm, x, codes, GROUP, scales)


# With FP8 activations. The timed call rounds them first.

contender(_in(EIGHT_BIT, "w8a8"), "humming", "humming", pdl=[True])(partial(humming, fp8_activations=True))


@contender(f"w8a8_{BLOCKS}", "deep_gemm", "deep_gemm vllm", pdl=BOTH)
def deep_gemm(x: Tensor, weight: Weight, pdl: bool) -> Call:
    import deep_gemm

    deep_gemm.set_pdl(pdl)
    quantize, a, scale_a = vllm_ops.quantizer(x, BLOCKS)
    m, out = len(x), x.new_empty(len(x), weight.shape[0])
    product = partial(deep_gemm.fp8_gemm_nt, (a[:m], scale_a[:m]), as_stored(weight), out)
    return lambda: quantize() or product() or out


@contender(f"w8a8_{BLOCKS}", "torch", "vllm", fast=[False])
@contender(f"w8a8_{ROWS}", "torch", "vllm", fast=BOTH)
def torch_scaled_mm(x: Tensor, weight: Weight, fast: bool) -> Call:
    (quantize, a, scale_a), (b, scale_b) = vllm_ops.quantizer(x, weight.format), as_stored(weight)
    product = partial(torch._scaled_mm, a, b.T, scale_a, scale_b.T, out_dtype=BF16, use_fast_accum=fast)
    return lambda: quantize() or product()[: len(x)]


@contender(_in(EIGHT_BIT, "w8a8"), "cutlass", "vllm")
def cutlass(x: Tensor, weight: Weight) -> Call:
    (quantize, a, scale_a), (b, scale_b) = vllm_ops.quantizer(x, weight.format), as_stored(weight)
    out = x.new_empty(len(a), len(b))
    product = partial(vllm_ops.ops().cutlass_scaled_mm, out, a, b.T, scale_a, scale_b.T, None)
    return lambda: quantize() or product() or out[: len(x)]

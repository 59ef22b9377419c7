"""SwiGLU with FP8 quantization, and the plain quantisers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tools.bench.cases.products import dequantize
from tools.bench.contenders import BOTH, CASES, Call, Case, contender, ours
from tools.bench.humming_layers import SWIGLU
from tools.bench.pools import BF16
from tools.bench.problems import Problem, as_list, nbytes

FORMATS = ["fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4", "fp8_tensor"]
ACTIVATIONS = [(1, 4096), (64, 4096), (1024, 4096), (4096, 2048), (8192, 14336), (32768, 4096)]


def _decode(data: Tensor, scale: Tensor | Sequence[Tensor]) -> list[Tensor]:
    block, *tensor_scale = as_list(scale)
    return [dequantize(data, torch.atleast_2d(block), torch.float32) * math.prod(tensor_scale)]


def swiglu_quant(m: int, k: int) -> Problem:
    x, prob = torch.randn(m, k, dtype=BF16), torch.rand(m) + 0.1

    def reference(weighted: bool, **_: Any) -> list[Tensor]:
        gate, up = x.double().chunk(2, -1)
        return [gate * gate.sigmoid() * up * (prob.double()[:, None] if weighted else 1)]

    moved_bytes = nbytes(x, prob) + m * k // 2 + m * k // 64
    return Problem({}, {"x": x, "prob": prob}, reference, moved_bytes, tolerance=3.5e-2, decode=_decode)


def quantize(name: str, m: int, k: int) -> Problem:
    """The floor reads `x` once, which a format with a scale for the whole tensor cannot do."""
    x, is_fp4 = torch.randn(m, k, dtype=BF16), name.endswith("fp4")
    scale_bytes = {"fp8_row": 4 / k, "fp8_1x128": 4 / 128, "mxfp8": 1 / 32, "mxfp4": 1 / 32, "nvfp4": 1 / 16}
    moved_bytes = x.nbytes + round(m * k * ((0.5 if is_fp4 else 1) + scale_bytes.get(name, 0)))
    return Problem(
        {"name": name}, {"x": x}, lambda **_: [x], moved_bytes, tolerance=0.14 if is_fp4 else 3.5e-2, decode=_decode
    )


CASES["swiglu_quant"] = Case("m k", swiglu_quant, ACTIVATIONS)
CASES["quantize"] = Case("format m k", quantize, [(name, *shape) for name in FORMATS for shape in ACTIVATIONS])


@ours("swiglu_quant")
def own_swiglu_quant(nvkern: Any, x: Any, prob: Any) -> Call:
    return partial(nvkern.fused_weighted_swiglu_act_quant, x, prob)


@ours("quantize")
def own_quantize(nvkern: Any, name: str, x: Any) -> Call:
    return partial(nvkern.quantize, x, name)


@contender("swiglu_quant", "humming", "humming", weighted=[False], pdl=BOTH)  # it takes no row weights
def humming_swiglu(x: Tensor, prob: Tensor, weighted: bool, pdl: bool) -> Call:
    from humming.ops import process_input

    quantization = {"quant_mode": "dynamic_group", "quant_dtype": "float8e4m3", "quant_group_size": 128}
    return lambda: process_input(x, **SWIGLU, **quantization, use_pdl=pdl)[:2]


@contender("swiglu_quant", "tile_kernels", "tile_kernels", pdl=BOTH)
def tile_swiglu(x: Tensor, prob: Tensor, pdl: bool) -> Call:
    import tile_kernels

    tile_kernels.set_pdl(pdl)
    return lambda: tile_kernels.quant.swiglu_forward_and_per_token_cast(x, "e4m3", 128, topk_weights=prob)

"""Kernels of vLLM, called straight from its library, since its Python takes half a minute to import."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tools.bench.pools import BF16, FP8
from tools.bench.problems import once_per_tensor
from tools.bench.weights import BLOCKS, GROUP, ROWS, Weight, once_per_weight

LIBRARY = "vllm._C_stable_libtorch"
# vLLM's numbers for the types of the formats' elements.
TYPE_IDS = {
    "int4": 1125899907892224,
    "uint4": 1125899906843648,
    **dict.fromkeys(["mxfp4", "nvfp4"], 562949953487106),
    **dict.fromkeys(["mxfp8", BLOCKS, ROWS], 2814749767172868),
}
GROUPS_OF_128 = 128, 1e-10, -448.0, 448.0, False  # for its quantiser, with fp32 scales


def ops() -> Any:
    importlib.import_module(LIBRARY)
    return torch.ops._C


@once_per_tensor
def _room_for_rounded(x: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """With block scales, cuBLASLt and CUTLASS take tokens in fours, and every peer wants the scales column-major."""
    rows, k = len(x) + -len(x) % 4 * (name == BLOCKS), x.size(1)
    scales = x.new_zeros(k // 128, rows).T if name == BLOCKS else x.new_zeros(rows, 1)
    return x.new_zeros(rows, k, dtype=torch.uint8).view(FP8), scales.float()


def quantizer(x: Tensor, name: str) -> tuple[Callable[[], None], Tensor, Tensor]:
    """The call that rounds `x` to FP8 for a weight in the named format, and the codes and scales that it fills."""
    m, (codes, scales) = len(x), _room_for_rounded(x, name)
    if name == BLOCKS:
        settings = *GROUPS_OF_128, True, True
        return functools.partial(ops().per_token_group_fp8_quant, x, codes[:m], scales[:m], *settings), codes, scales
    return functools.partial(ops().dynamic_per_token_scaled_fp8_quant, codes, x, scales, None), codes, scales


@once_per_weight
def _for_machete(weight: Weight) -> tuple[Tensor, Tensor, Tensor | None]:
    """It takes a zero point as what is added to the scaled code."""
    codes = ops().machete_prepack_B(weight.data.view(torch.int32).T, BF16, TYPE_IDS[weight.format], BF16)
    offset = None if weight.zero is None else (weight.scale * weight.zero).neg().T.contiguous()
    return codes, weight.scale.T.contiguous(), offset


def machete(x: Tensor, weight: Weight) -> Callable[[], Tensor]:
    codes, scale, offset = _for_machete(weight)
    arguments = x, codes, TYPE_IDS[weight.format], None, scale, offset, GROUP, None, None, None
    return functools.partial(ops().machete_mm, *arguments)

"""Humming's layers, loaded as vLLM loads them."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from tools.bench.pools import BF16
from tools.bench.weights import BLOCKS, GROUP, ROWS, Weight, once_per_weight

SCHEMAS: dict[str, dict[str, Any]] = {
    "int4": {"dtype": "uint4", "group_size": GROUP},
    "uint4": {"dtype": "uint4", "group_size": GROUP, "has_zero_point": True},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3"},
    BLOCKS: {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    ROWS: {"dtype": "float8e4m3"},
}
SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b"}


@once_per_weight
def load(weight: Weight, fp8_activations: bool) -> tuple[Any, dict[str, Tensor | None]]:
    """The layer's configuration and its tensors."""
    from humming.layer import HummingLayer

    schema, given = {**SCHEMAS[weight.format]}, {"weight": weight.data.view(torch.int32), "weight_scale": weight.scale}
    if weight.format == BLOCKS and not fp8_activations:  # its loader of checkpoints turns them into scales by row
        schema = {"quant_method": "fp8", "weight_block_size": (128, 128)}
        given = {"weight": weight.data, "weight_scale_inv": weight.scale}
    if weight.zero is not None:  # eight rows a word
        pairs = weight.zero[::2] | weight.zero[1::2] << 4
        given["zero_point"] = pairs.T.contiguous().view(torch.int32).T
    inputs = {"dtype": "float8e4m3", "group_size": 128 * (weight.format == BLOCKS)} if fp8_activations else None
    *stack, n, k = weight.shape
    sizes = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128, "num_experts": stack[0] if stack else None}
    with weight.data.device:
        layer = HummingLayer(n, k, schema, inputs, torch_dtype=BF16, **sizes)
    layer.load_from_tensors(given)
    layer.transform()
    names = "weight", "weight_scale", "weight_scale_2", "zero_point", "locks"
    return layer.humming_config, {name: getattr(layer, name, None) for name in names}


def product(weight: Weight, fp8_activations: bool, m: int, pdl: bool, layout: str = "dense") -> functools.partial:
    """The kernel that Humming's own heuristics choose. Left to itself, it would compile those for every M."""
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_config

    config, tensors = load(weight, fp8_activations)
    tuning = json.dumps(get_heuristics_config(config, m, gemm_type=layout) | {"use_pdl": pdl})
    settings = {"tuning_config": tuning, "compute_config": json.dumps({"gemm_type": layout}), "use_pdl": pdl}
    return functools.partial(humming_forward, config, **tensors, **settings)

"""The calls that a model's layers can make, told from the layers alone, and their kernels."""

import collections
from collections.abc import Iterator
from typing import Any

import torch

from nvkern.core.formats import HALF_TYPES, DType
from nvkern.core.plan import Signature
from nvkern.interop.torch_adapter import FROM_TORCH
from nvkern.interop.view import Layout
from nvkern.ops.linear.linear import LINEAR
from nvkern.ops.mhc.mhc_checks import LOGITS, STREAMS
from nvkern.ops.mhc.mhc_post import POST
from nvkern.ops.mhc.mhc_project import HEAD, PRE
from nvkern.ops.moe.layer import MOE
from nvkern.ops.moe.route import MAX_TOP_K, MOE_ROUTE
from nvkern.runtime.device import describe_gpu
from nvkern.torch import rounding
from nvkern.torch.experts import Experts
from nvkern.torch.fusion.hyper_connections import HyperConnection, HyperHead
from nvkern.torch.fusion.projections import GatedMlp
from nvkern.torch.fusion.routers import Router, correction_of
from nvkern.torch.layer import PackedLayer
from nvkern.torch.linear import Linear
from nvkern.torch.packed_tensor import PackedTensor
from nvkern.torch.sources import require_module
from nvkern.tuning.ahead import ALL_TOKENS, compile_ahead

Calls = Iterator[tuple[Signature, range]]
_TOKENS = 2  # of a signature, which stands for all counts
_USUAL_TOP_KS = (1, 2, 4, 6, 8, 10, MAX_TOP_K)


def warm_up(model: torch.nn.Module) -> None:
    """Compile, on all cores, every kernel that the model's layers on GPUs can need, so that no prompt length stalls.

    `from_pretrained` calls it. It runs no layer, and takes a second or two when the cache has them all.
    """
    require_module(model)
    by_gpu: dict[Any, dict[Signature, range]] = collections.defaultdict(dict)
    for device, calls in calls_of(model).items():
        if device.type == "cuda":
            by_gpu[describe_gpu(device.index)] |= calls
    for gpu, calls in by_gpu.items():
        compile_ahead(calls, gpu)


def calls_of(model: torch.nn.Module) -> dict[torch.device, dict[Signature, range]]:
    """Each with the token counts at which it is made."""
    found: dict[torch.device, dict[Signature, range]] = collections.defaultdict(dict)
    for parent in model.modules():
        for module in (*parent.children(), *[model] * (parent is model)):
            for signature, counts in _calls(module, parent):
                calls = found[next(module.parameters()).device]
                calls[signature] = max(counts, calls.get(signature, counts), key=len)
    return found


def _calls(module: Any, parent: torch.nn.Module) -> Calls:
    if isinstance(module, PackedLayer) and not all(getattr(module, name).options for name in module._NAMES):
        return  # the types of its scales are not known until it is loaded
    if isinstance(module, Linear):
        yield from _products(module, None)
    elif isinstance(module, GatedMlp):
        if isinstance(gate := getattr(module, module._fusion.gated.layers[0]), Linear):
            yield from _products(gate, module._fusion.gated.activation)
    elif isinstance(module, Experts):
        # Its plans depend on how many experts a token has, which only the modules around it know.
        holders = parent, *parent.children()
        top_ks = {each.top_k for each in holders if getattr(each, "top_k", 0) in range(1, MAX_TOP_K + 1)}
        for top_k in top_ks or _USUAL_TOP_KS:
            yield from _expert_calls(module, top_k)
    elif isinstance(module, Router):
        logits = _tokens(DType.FP32 if module._fusion.is_wide else FROM_TORCH[module.weight.dtype], len(module.weight))
        yield Signature(MOE_ROUTE, (logits, _layout(correction_of(module))), module._fusion.options), ALL_TOKENS
    elif isinstance(module, HyperConnection):
        streams, *arrays = _mixing(module.fn, LOGITS, 3)
        yield Signature(PRE, (streams, *arrays, None), (module.hc_sinkhorn_iters,)), ALL_TOKENS
        mixes = _tokens(DType.FP32, STREAMS), _tokens(DType.FP32, STREAMS, STREAMS)
        yield Signature(POST, (_tokens(DType.BF16, streams.shape[-1]), streams, *mixes), ()), ALL_TOKENS
    elif isinstance(module, HyperHead):
        yield Signature(HEAD, _mixing(module.hc_fn, STREAMS, 1), ()), ALL_TOKENS


def _tokens(dtype: DType, *shape: int) -> Layout:
    return Layout.dense((_TOKENS, *shape), dtype)


def _layout(tensor: torch.Tensor | None) -> Layout | None:
    return None if tensor is None else Layout.dense(tuple(tensor.shape), FROM_TORCH[tensor.dtype])


def _half_type(weight: PackedTensor) -> DType:
    """An fp32 model runs under autocast."""
    dtype = FROM_TORCH.get(weight.dtype)
    return dtype if dtype is not None and dtype in HALF_TYPES else DType.BF16


def _roundings(layer: Linear | Experts, fewest_tokens: int) -> dict[bool, range]:
    if layer.fp8_activations and rounding.rounding_pays(next(layer.parameters()).device):
        return {False: range(1, fewest_tokens), True: ALL_TOKENS}
    return {False: ALL_TOKENS}


def _products(layer: Linear, activation: str | None) -> Calls:
    weight = layer.weight.form.whole or layer.weight.description
    bias = None if layer.bias is None else Layout.dense((weight.n,), FROM_TORCH[layer.bias.dtype])
    arrays = _tokens(_half_type(layer.weight), weight.k), weight.buffer, bias, None
    for is_rounded, counts in _roundings(layer, rounding.FEWEST_TOKENS).items():
        yield Signature(LINEAR, arrays, (*weight.options, activation, is_rounded)), counts


def _expert_calls(layer: Experts, top_k: int) -> Calls:
    dtype = _half_type(layer.down_proj)
    routed = _tokens(dtype, layer.hidden_size), _tokens(DType.INT64, top_k), _tokens(DType.FP32, top_k)
    stacks = layer.gate_up_proj.description.buffer, layer.down_proj.description.buffer
    arrays = *routed, *stacks, _layout(layer.gate_up_proj_bias), _layout(layer.down_proj_bias), None
    fewest_tokens = -(-rounding.FEWEST_TOKENS_AN_EXPERT * layer.num_experts // top_k)
    for is_rounded, counts in _roundings(layer, fewest_tokens).items():
        yield Signature(MOE, arrays, layer._options(layer.gate_up_proj, layer.down_proj, is_rounded)), counts


def _mixing(fn: torch.Tensor, logits: int, scales: int) -> tuple[Layout, ...]:
    shapes = tuple(fn.shape), (scales,), (logits,)
    return _tokens(DType.BF16, STREAMS, fn.shape[1] // STREAMS), *(Layout.dense(each, DType.FP32) for each in shapes)

"""Each layer of a model that vLLM has loaded, against the same layer of its dequantised twin in float64."""

import torch
from torch.nn.functional import gelu, linear, silu

from tests.vllm import host  # noqa: F401
from tests.vllm.tiny_models import EXPERTS, HIDDEN

# isort: split
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context

from nvkern.vllm.method import Method


def taken(model):
    """The last part of the name of each layer that nvkern runs."""
    methods = {name: getattr(module, "quant_method", None) for name, module in model.named_modules()}
    return {name.rpartition(".")[2] for name, method in methods.items() if isinstance(method, Method)}


def _result(layer, x):
    """Those of a model from transformers' code return no bias beside it."""
    return result[0] if isinstance(result := layer(x), tuple) else result


def _product(twin, name, x):
    return linear(x, twin[f"{name}.weight"], twin.get(f"{name}.bias"))


def mlp(twin, name, x, activation=silu):
    hidden = activation(_product(twin, f"{name}.gate_proj", x)) * _product(twin, f"{name}.up_proj", x)
    return _product(twin, f"{name}.down_proj", hidden)


def _gpt_oss_expert(twin, name, x, expert):
    both = x @ twin[f"{name}.gate_up_proj"][expert] + twin[f"{name}.gate_up_proj_bias"][expert]
    gate, up = both[:, 0::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    hidden = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    return hidden @ twin[f"{name}.down_proj"][expert] + twin[f"{name}.down_proj_bias"][expert]


def _block(checkpoint, name, block, x):
    twin, exact = checkpoint.twin, x.double()
    if not hasattr(block, "experts"):
        return mlp(twin, name, exact, (lambda g: gelu(g, approximate="tanh")) if checkpoint.model == "gemma2" else silu)
    # The logits are vLLM's own, whose rounding decides between close experts.
    if checkpoint.model == "gpt_oss":
        logits, results = block.router(x), [_gpt_oss_expert(twin, f"{name}.experts", exact, e) for e in range(EXPERTS)]
    else:
        logits, results = _result(block.gate, x), [mlp(twin, f"{name}.experts.{e}", exact) for e in range(EXPERTS)]
    weights, ids = logits.double().softmax(-1).topk(2)
    chosen = torch.stack(results, 1).take_along_dim(ids[..., None], 1)
    if checkpoint.model == "deepseek_v2":
        return (weights[..., None] * chosen).sum(1) + mlp(twin, f"{name}.shared_experts", exact)
    return (weights[..., None] * chosen).sum(1) / weights.sum(1, keepdim=True)


def _attention(checkpoint, name, attention, x):
    """The projections' results on this rank, and their twins'."""
    twin, ranks, rank = checkpoint.twin, get_tp_group().world_size, get_tp_group().rank_in_group
    if checkpoint.model == "deepseek_v2":
        parts = [_product(twin, f"{name}.{each}", x.double()) for each in ("q_a_proj", "kv_a_proj_with_mqa")]
        yield attention.fused_qkv_a_proj(x)[0], torch.cat(parts, 1)
    else:
        parts = [_product(twin, f"{name}.{each}_proj", x.double()).chunk(ranks, 1)[rank] for each in "qkv"]
        yield _result(attention.qkv_proj, x), torch.cat(parts, 1)
    yield _result(attention.o_proj, x.chunk(ranks, 1)[rank]), _product(twin, f"{name}.o_proj", x.double())


def errors(model, checkpoint, config, tokens=5):
    """For each layer, its largest error as a share of its largest result."""
    x = (2 * torch.randn(tokens, HIDDEN, generator=torch.Generator().manual_seed(1))).to(checkpoint.dtype)
    pairs = []
    with set_forward_context(None, config, num_tokens=tokens):
        for index, layer in enumerate(model.model.layers):
            got = layer.mlp(x[None].clone())[0] if "Transformers" in type(model).__name__ else layer.mlp(x.clone())
            pairs.append((got, _block(checkpoint, f"model.layers.{index}.mlp", layer.mlp, x)))
            if checkpoint.model != "gpt_oss":
                pairs += _attention(checkpoint, f"model.layers.{index}.self_attn", layer.self_attn, x)
    assert [(got.shape, got.dtype) for got, _ in pairs] == [(want.shape, x.dtype) for _, want in pairs]
    return torch.tensor([(got - want).abs().max() / want.abs().max() for got, want in pairs])


def rounding(checkpoint):
    """A result is rounded up to four times: after each of two products, the sum over experts, and that over ranks."""
    return 2 * torch.finfo(checkpoint.dtype).eps


def check(model, checkpoint, config):
    found = errors(model, checkpoint, config)
    assert (found <= rounding(checkpoint)).all(), found

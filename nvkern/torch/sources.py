"""The modules that a packed layer can stand in for. It never imports transformers: a model of its has done that."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nvkern.gemm.product import ACTIVATIONS
from nvkern.ops.moe.route import MAX_TOP_K
from nvkern.torch.checkpoints.plain import gate_first
from nvkern.torch.experts import gated
from nvkern.torch.layer import PackedLayer

_TOP_K_NAMES = "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"  # in configs


class Gate(NamedTuple):
    activation: str
    clamp_limit: float | None


class ExpertsForm(NamedTuple):
    activation: str
    clamp_limit: float | None
    is_transposed: bool  # the stacks are `[E, K, N]`
    is_interleaved: bool  # the gate has the even rows, and up the odd ones
    has_bias: bool

    def rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """`[E, 2I, ...]`, with the gate's rows first."""
        return gate_first(tensor) if self.is_interleaved else tensor


def require_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


def is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[K, N]`."""
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it holds dense experts in stacked parameters, in a form that `moe` serves or not."""
    is_named = "Expert" in type(module).__name__ or hasattr(module, "_apply_gate")
    return is_named and not isinstance(module, PackedLayer) and any(p.ndim > 1 for p in module.parameters(False))


def has_hooks(module: torch.nn.Module) -> bool:
    """transformers' parallel styles and accelerate give a module a `forward` of its own."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def gate_of(function: Callable[[torch.Tensor, torch.Tensor], Any], limits: list[Any]) -> Gate | None:
    """The fused activation that gives what `function(gate, up)` does, for values of either sign from 2^-7 to 2^15."""
    sizes = torch.logspace(-7, 15, 64, 2, dtype=torch.float32, device="cpu")
    gate, up = (each.contiguous() for each in torch.meshgrid([torch.cat([-sizes, sizes])] * 2, indexing="ij"))
    with torch.no_grad():
        found = function(gate.clone(), up.clone())
    for limit in limits:
        for activation in ACTIVATIONS:
            expected = gated(gate, up, activation, limit)
            if ((found - expected).abs() <= 2**-18 * (expected.abs() + up.abs())).all():
                return Gate(activation, limit)
    return None


def experts_form(module: torch.nn.Module) -> ExpertsForm | str:
    """How the experts are laid out and what they compute, or why `moe` cannot serve them. It reads no weight."""
    interface = sys.modules.get("transformers.integrations.moe")
    if interface is None or type(module).forward.__globals__ is not vars(interface):
        return f"{type(module).__name__} has a forward of its own, not that of transformers' experts interface"
    if not module.has_gate:
        return "its experts have no gate"
    if getattr(module, "has_post_expert_norm", False):
        return "it normalises each expert's result"
    top_ks = [getattr(module.config, name, None) for name in _TOP_K_NAMES]
    if any(isinstance(each, int) and each > MAX_TOP_K for each in top_ks):
        return f"a token has more than {MAX_TOP_K} experts"
    own = {"gate_up_proj", "down_proj", *["gate_up_proj_bias", "down_proj_bias"] * module.has_bias}
    tensors = (*module.named_parameters(), *module.named_buffers())
    if others := [name for name, _ in tensors if name not in own]:
        return f"it also has {others[0]}"

    def apply_gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return module._apply_gate(torch.stack([gate, up], 1 if module.is_concatenated else 2).flatten(1))

    limits = [getattr(module, name, None) for name in ("limit", "swiglu_limit")]
    gate = gate_of(apply_gate, [None, *(float(each) for each in limits if isinstance(each, int | float) and each > 0)])
    if gate is None:
        return f"its activation is none of {', '.join(ACTIVATIONS)}"
    return ExpertsForm(*gate, module.is_transposed, not module.is_concatenated, module.has_bias)


def matrices(module: torch.nn.Module) -> list[torch.Tensor]:
    """Views of its weights as `[..., N, K]`."""
    if not is_experts(module):
        return [module.weight.T if is_conv1d(module) else module.weight]
    if not hasattr(module, "is_transposed"):
        return [each for each in module.parameters(False) if each.ndim > 1]
    stacks = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    return [each.mT if module.is_transposed else each for each in stacks]


def as_linear(module: torch.nn.Module) -> torch.nn.Linear:
    """What a `filter` is shown: a layer over the same memory. For experts, that of the first one's first projection."""
    if isinstance(module, torch.nn.Linear):
        return module
    weight = matrices(module)[0].detach()
    weight = weight[(0,) * (weight.ndim - 2)]
    layer = torch.nn.Linear(weight.shape[1], len(weight), False, "meta")
    layer.weight, layer.bias = torch.nn.Parameter(weight, False), module.bias if is_conv1d(module) else None
    return layer

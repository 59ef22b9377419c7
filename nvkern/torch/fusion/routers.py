"""transformers' routers through `moe_route`. A trial on the host tells which arguments, if any, give what one does."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from nvkern.ops.moe.route import MAX_EXPERTS, MAX_TOP_K, MOE_ROUTE
from nvkern.reference.routing import SCORINGS, route
from nvkern.torch.custom_ops import layer_call
from nvkern.torch.entries import FLOAT_TYPES
from nvkern.torch.fusion import reading
from nvkern.torch.fusion.fused import Fused, drawn, is_of_transformers, is_plain, kinds_of_children, may_skip, stand_in

_CORRECTION = "e_score_correction_bias"
_TRIAL_TOKENS = 32


class Routing(NamedTuple):
    options: tuple  # of MOE_ROUTE
    scale: float
    settings: tuple  # the module's own numbers and flags, by name, as they were in the trial
    children: tuple  # with their kinds
    lacks: tuple[bool, bool]  # whether it had no bias, and no correction. One that is pruned is no parameter either
    is_wide: bool  # whether its product is in fp32
    has_wide_logits: bool
    has_wide_weights: bool
    flattens: bool  # whether it takes tokens on several axes, and gives them on one


class Router(Fused):
    _fusion: Routing

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        routing, parameters, x = self._fusion, self._parameters, hidden_states
        weight, bias, correction = parameters.get("weight"), parameters.get("bias"), correction_of(self)
        if self._steps_aside(x) or weight is None:
            return super().forward(x)
        if x.dtype not in FLOAT_TYPES or not is_plain(x, weight, bias, correction):
            return super().forward(x)
        if (bias is None, correction is None) != routing.lacks or not may_skip(self, routing.children):
            return super().forward(x)
        for name, value in routing.settings:
            if getattr(self, name) != value:
                return super().forward(x)
        if x.ndim != 2 and not routing.flattens:
            return super().forward(x)
        logits = _logits(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]), weight, bias, routing.is_wide)
        ids, weights = layer_call(MOE_ROUTE, (logits, correction), routing.options, (routing.scale,))
        logits = logits.float() if routing.has_wide_logits else logits
        return logits, weights if routing.has_wide_weights else weights.to(x.dtype), ids.long()


def correction_of(router: torch.nn.Module) -> Any:
    return router._buffers.get(_CORRECTION, router._parameters.get(_CORRECTION))


def _logits(x: torch.Tensor, weight: torch.Tensor, bias: Any, is_wide: bool) -> torch.Tensor:
    if is_wide:
        return functional.linear(x.float(), weight.float(), None if bias is None else bias.float())
    return functional.linear(x, weight, bias)


def fuse(module: Any) -> bool:
    if not (type(module).__name__.endswith("Router") and is_of_transformers(module)):
        return False
    names, weight = module.state_dict().keys(), module._parameters.get("weight")
    if weight is None or weight.ndim != 2 or len(weight) > MAX_EXPERTS or names - {"weight", "bias", _CORRECTION}:
        return False
    if not reading.takes_one_argument(type(module).forward) or getattr(module, "top_k", 0) not in range(
        1, MAX_TOP_K + 1
    ):
        return False
    try:
        with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            routing = _tried(module, *weight.shape)
    except (RuntimeError, TypeError, ValueError):  # it does not take these tensors, or gives other results
        return False
    return routing is not None and Router.adopt(module, routing)


def _candidates(module: Any, count: int) -> Iterator[tuple]:
    groupings = [(1, 1)]
    groups, top_groups = getattr(module, "num_group", None), getattr(module, "topk_group", None)
    if groups and top_groups and top_groups < groups and count % groups == 0 and count // groups > 1:
        # Too few experts to choose from is the module's own affair.
        groupings = [(groups, top_groups)] * (count // groups * top_groups >= module.top_k) + groupings
    for scoring, renormalize, grouping in itertools.product(SCORINGS, (True, False), groupings):
        yield module.top_k, scoring, renormalize, *grouping


def _tried(module: Any, count: int, width: int) -> Routing | None:
    """In fp32 no two experts tie, so that shows the steps. bf16 then shows the types."""
    x, weight = drawn(0, _TRIAL_TOKENS, width), 2 * drawn(1, count, width) / width**0.5
    bias = None if module._parameters.get("bias") is None else drawn(2, count)
    correction = None if correction_of(module) is None else drawn(3, count) / 4

    def run(dtype: torch.dtype, training: bool = False, shape: tuple = x.shape) -> tuple:
        tensors = {"weight": weight, "bias": bias}
        narrowed = {name: each.to(dtype) for name, each in tensors.items() if each is not None}
        trial = stand_in(module, **narrowed, **({} if correction is None else {_CORRECTION: correction}))
        trial.training = training
        return trial.forward(x.to(dtype).view(shape))

    def flattens() -> bool:
        with contextlib.suppress(RuntimeError):
            return all(map(torch.equal, run(torch.float32, shape=(2, -1, width)), run(torch.float32)))
        return False

    logits, weights, ids = run(torch.float32)
    if ids.dtype is not torch.int64 or not torch.equal(logits, _logits(x, weight, bias, False)):
        return None
    if not all(map(torch.equal, run(torch.float32, training=True), (logits, weights, ids))):
        return None
    scale, chosen = (
        float(getattr(module, "routed_scaling_factor", 1)),
        torch.zeros_like(logits).scatter(1, ids, weights),
    )

    def gives_the_same(options: tuple) -> bool:
        arguments: tuple = *options, scale
        ours = route(logits.numpy(), None if correction is None else correction.numpy(), *arguments)
        our_ids, our_weights = map(torch.from_numpy, ours)
        ours = torch.zeros_like(logits).scatter(1, our_ids.long(), our_weights.float())
        return our_ids.shape == ids.shape and torch.allclose(ours, chosen, rtol=2**-16, atol=0)

    if (options := next(filter(gives_the_same, _candidates(module, count)), None)) is None:
        return None
    logits, weights, _ = run(torch.bfloat16)
    narrow = x.bfloat16(), weight.bfloat16(), None if bias is None else bias.bfloat16()
    settings = tuple((name, each) for name, each in vars(module).items() if _is_setting(name, each))
    for is_wide in False, True:
        if torch.equal(logits.float(), _logits(*narrow, is_wide).float()):
            types = logits.dtype is torch.float32, weights.dtype is torch.float32
            lacks = bias is None, correction is None
            return Routing(options, scale, settings, kinds_of_children(module), lacks, is_wide, *types, flattens())
    return None


def _is_setting(name: str, value: Any) -> bool:
    return isinstance(value, int | float | str) and name != "training" and not name.startswith("_")

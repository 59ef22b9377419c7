"""The routers of public models at a decode step."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.bench.contenders import CASES, Call, Case, ours
from tools.bench.problems import Problem

# The count of experts, `top_k`, and the options. Those that score by anything but softmax have a bias.
ROUTERS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "mixtral": (8, 2, {}),
    "qwen3": (128, 8, {}),
    "qwen3_next": (512, 10, {}),
    "deepseek_v3": (256, 8, {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}),
    "deepseek_v4": (256, 6, {"scoring": "sqrtsoftplus", "scale": 1.5}),
}
TOKENS = [1, 4, 16]
SCORINGS = {
    "softmax": partial(torch.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
}


def formula(logits: Tensor, bias: Tensor | None, top_k: int, options: dict[str, Any]) -> Tensor:
    """Each expert's weight, which is 0 unless it is chosen."""
    scores = SCORINGS[options.get("scoring", "softmax")](logits.double())
    ranks = (scores if bias is None else scores + bias).unflatten(1, (options.get("groups", 1), -1))
    groups = ranks.topk(2).values.sum(-1)
    is_open = groups >= groups.topk(options.get("top_groups", 1)).values[:, -1:]
    ranks = ranks.where(is_open[..., None], -torch.inf).flatten(1)
    chosen = scores * (ranks >= ranks.topk(top_k).values[:, -1:])
    return chosen / chosen.sum(-1, keepdim=True) * options.get("scale", 1)


def problem(model: str, m: int) -> Problem:
    experts, top_k, options = ROUTERS[model]
    logits, bias, every = torch.randn(m, experts), torch.randn(experts) / 8 if options else None, torch.arange(experts)

    def decode(ids: Tensor, gates: Tensor) -> list[Tensor]:
        return [((ids[..., None] == every) * gates[..., None]).sum(1)]

    shared, moved_bytes = {"top_k": top_k, "bias": bias, **options}, logits.nbytes + 8 * m * top_k
    return Problem(
        shared, {"logits": logits}, lambda **_: [formula(logits, bias, top_k, options)], moved_bytes, decode=decode
    )


CASES["moe_route"] = Case("model m", problem, [(model, m) for model in ROUTERS for m in TOKENS])


@ours("moe_route")
def moe_route(nvkern: Any, logits: Any, top_k: int, **options: Any) -> Call:
    return partial(nvkern.moe_route, logits, top_k, renormalize=True, **options)

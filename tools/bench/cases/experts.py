"""A layer of experts, from given ids and weights. Its peers are in `expert_peers`."""

import functools
import math
import random
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.bench import pools, weights
from tools.bench.cases import packed, products
from tools.bench.contenders import CASES, Call, Case, Shape, ours
from tools.bench.layers import EXPERTS, draw_experts
from tools.bench.problems import Problem
from tools.bench.weights import BLOCKS, Weight

FORMATS = ["bf16", BLOCKS, "int4", "mxfp4"]
RANGES = {"1 to 8 tokens": (1, 8), "16 to 512": (16, 512), "1024 to 8192": (1024, 8192)}
ROUTINGS = ["even", "skewed"]
CHUNK_ELEMENTS = 2**27  # of the weights that the reference holds in float64 at once


def sizes(name: str, model: str) -> tuple[int, int]:
    """H and I. Formats in groups of 128 take whole groups, so gpt-oss grows to 2944."""
    multiple = 128 if name in (BLOCKS, "int4") else 1
    *_, hidden, inner = EXPERTS[model]
    return hidden + -hidden % multiple, inner + -inner % multiple


@functools.lru_cache(maxsize=1)
def _weights(name: str, experts: int, hidden: int, inner: int) -> tuple[Weight, Weight]:
    return weights.random(name, experts, 2 * inner, hidden), weights.random(name, experts, hidden, inner)


def choose(routing: str, m: int, experts: int, top_k: int) -> Tensor:
    """Distinct experts for each token. When it is skewed, the first tenth of the experts get half of the slots."""
    hot = round(experts / 10)
    shares = [(0, experts, top_k)] if routing == "even" else [(0, hot, top_k // 2), (hot, experts, top_k - top_k // 2)]
    return torch.cat([torch.rand(m, end - first).topk(count).indices + first for first, end, count in shares], 1)


def formula(x: Tensor, ids: Tensor, gates: Tensor, gate_up: Weight, down: Weight) -> Tensor:
    """Every token goes through every chosen expert, most of them with a factor of 0."""
    x, chosen = x.double(), ids.unique()
    factors = x.new_zeros(len(x), len(down.data)).scatter_(1, ids.long(), gates.double()).T
    result = torch.zeros_like(x)
    for some in chosen.split(math.ceil(CHUNK_ELEMENTS / math.prod(gate_up.shape[1:]))):
        gate, up = (x @ products.matrices(gate_up, some).mT).chunk(2, -1)
        result += ((F.silu(gate) * up * factors[some, :, None]) @ products.matrices(down, some).mT).sum(0)
    return result


def problem(name: str, model: str, routing: str, m: int, tolerance: float = 1.5e-2) -> Problem:
    """The weights are too large to copy, so the routing rotates: each call takes the experts after the last one's."""
    (experts, top_k, *_), (hidden, inner) = EXPERTS[model], sizes(name, model)
    gate_up, down = _weights(name, experts, hidden, inner)
    x, gates = pools.fresh("bf16", m, hidden), torch.randn(m, top_k).softmax(-1)
    chosen, places = choose(routing, m, experts, top_k).unique(return_inverse=True)
    order, rows = torch.randperm(experts, dtype=torch.int32), products.spread(m, products.SAMPLE_ROWS)

    def rotate(index: int) -> dict[str, Any]:
        return {"ids": order[(places + index * len(chosen)) % experts]}

    def reference(**_: Any) -> list[Tensor]:
        return [formula(x[rows], rotate(0)["ids"][rows], gates[rows], gate_up, down)]

    weight_bytes = (gate_up.nbytes + down.nbytes) // experts * len(chosen)
    work = weight_bytes + 2 * (x.nbytes + gates.nbytes), 6 * m * top_k * hidden * inner
    shared = {"x": x, "gates": gates, "gate_up": gate_up, "down": down}
    others: dict[str, Any] = {"sample": (rows, torch.arange(hidden)), "rotate": rotate, "rotated_bytes": weight_bytes}
    return Problem(shared, rotate(0), reference, *work, tolerance, **others)


def _draw(stream: str, seed: int, least: int = 1) -> list[Shape]:
    """For each model a log-uniform count of tokens from each range. The routings take turns."""
    generator = random.Random(f"{seed} {stream}")
    turn, drawn = generator.randrange(2), []
    for row, model in enumerate(draw_experts(seed)):
        for column, (low, high) in enumerate(RANGES.values()):
            m = round(low * (high / low) ** generator.random())
            drawn += [(model, ROUTINGS[(turn + row + column) % 2], m)] * (m >= least)
    return drawn


_PARTS = "model routing m"
_CASES = {
    **{f"moe_{name}": Case(_PARTS, partial(problem, name), draw=partial(_draw, name)) for name in FORMATS},
    # The reference rounds neither the tokens nor the activation's result.
    "moe_w8a8": Case(_PARTS, partial(problem, BLOCKS, tolerance=6.5e-2), draw=partial(_draw, "w8a8", least=1024)),
    "portable_moe": Case(_PARTS, partial(problem, "int4"), draw=partial(_draw, "portable"), is_portable=True),
}
CASES.update(_CASES)
NAMES = list(_CASES)


@ours(" ".join(name for name in NAMES if name != "moe_w8a8"))
def moe(nvkern: Any, x: Any, ids: Any, gates: Any, gate_up: Weight, down: Weight, **options: Any) -> Call:
    both = [each.data if each.format == "bf16" else packed.pack(each, nvkern) for each in (gate_up, down)]
    return partial(nvkern.moe, x, ids, gates, *both, **options)


ours("moe_w8a8")(partial(moe, fp8_activations=True))

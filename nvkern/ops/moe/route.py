"""From a router's logits to each token's experts and their weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nvkern.core import checks, sampling
from nvkern.core.dispatch import call
from nvkern.core.formats import DType, ceil_div, round_up
from nvkern.core.plan import CONTIGUOUS, Arguments, Op, Option, Plan, Rows, Sample
from nvkern.core.sampling import blank
from nvkern.core.token_axes import ROW_A_TOKEN
from nvkern.interop.view import Layout
from nvkern.ops.quant import spans
from nvkern.reference.routing import SCORINGS, route
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import Scalar
from nvkern.runtime.sources import Variant, variant

if TYPE_CHECKING:
    from numpy.random import Generator

MAX_EXPERTS, MAX_TOP_K, MAX_TOKENS = 1024, 16, 2**31 - 1
# As in moe/route.cu. Its launch bounds leave an SM room for RESIDENT_THREADS.
MAX_THREADS, RESIDENT_THREADS, SHARED_BYTES, EXPERT_BYTES = 256, 1024, 328, 12
KEYS_AT_ONCE = 8  # that a lane reads, to find a group's score
COUNTS = (1, 2, 4, 8)  # the experts of a thread
SAMPLE_ROWS = 61  # the distinct tokens of a call's operands


def moe_route(
    logits: Any,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Any = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    out: tuple[Any, Any] | None = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """Choose `top_k` experts for each row of `logits`. Returns int32 ids, best first, and fp32 weights, `[T, top_k]`.

    `logits` is `[T, E]` and `bias` is `[E]`, each in bf16, fp16 or fp32. E is at most 1024, and `top_k` at most 16.

    1. The scores are the "softmax", "sigmoid" or "sqrtsoftplus" of the logits. Experts are ranked by score plus `bias`.
    2. The experts form `groups` equal runs, of which only the best `top_groups` can be chosen from. A run counts as the
       sum of its best two with a `bias`, and as its best without.
    3. The weights are the chosen scores, without `bias`. `renormalize` divides them by their sum, and then `scale`
       multiplies them.

    A tie goes to the lower index, and NaN ranks first. A row's ids are distinct and in range, whatever it holds.
    """
    _check_scoring(scoring)
    options = (
        checks.integer("top_k", top_k, 1, MAX_TOP_K),
        scoring,
        checks.flag("renormalize", renormalize),
        checks.integer("groups", groups, 1, MAX_EXPERTS),
        checks.integer("top_groups", top_groups, 1, MAX_EXPERTS),
    )
    scalars = (checks.real("scale", scale),)
    return call(MOE_ROUTE, arrays=(logits, bias), options=options, scalars=scalars, out=out, pdl=pdl, stream=stream)


def _check_scoring(scoring: Any) -> None:
    if not isinstance(scoring, str) or scoring not in SCORINGS:
        raise ValueError(f"scoring is {scoring!r}; expected one of {', '.join(SCORINGS)}")


def _infer(a: Arguments) -> list[Layout]:
    _check_scoring(a.scoring)
    checks.require_dtype("logits", a.logits, *spans.SOURCE_TYPES)
    checks.require_rank("logits", a.logits, 2)
    tokens, experts = a.logits.shape
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"logits has shape {a.logits.shape}; expected 1 to {MAX_EXPERTS} experts")
    if a.bias is not None:
        checks.require_dtype("bias", a.bias, *spans.SOURCE_TYPES)
        checks.require_shape("bias", a.bias, (experts,))
    if a.groups < 1 or experts % a.groups:
        raise ValueError(f"groups is {a.groups}; expected a divisor of the {experts} experts")
    if not 1 <= a.top_groups <= a.groups:
        raise ValueError(f"top_groups is {a.top_groups}; expected 1 to groups, which is {a.groups}")
    if a.bias is not None and a.top_groups < a.groups == experts:
        raise ValueError(f"groups is {a.groups}, one for each expert; with a bias, a group needs at least two")
    allowed = experts // a.groups * a.top_groups
    if not 1 <= a.top_k <= min(allowed, MAX_TOP_K):
        raise ValueError(
            f"top_k is {a.top_k}; expected 1 to {MAX_TOP_K}, and at most the {allowed} experts to choose from"
        )
    return [Layout.dense((tokens, a.top_k), DType.INT32), Layout.dense((tokens, a.top_k), DType.FP32)]


def _kernel(count: int) -> Variant:
    return variant("moe/route.cu", "moe_route", count)


def _threads(experts: int, count: int) -> int:
    return round_up(ceil_div(experts, count), 32)


def _default_count(tokens: int, experts: int, gpu: Gpu) -> int:
    """Few tokens are soonest done by many threads each. For many, one warp each takes the fewest instructions."""
    threads = next((each for each in (256, 128, 64) if 2 * tokens * each <= gpu.sms * RESIDENT_THREADS), 32)
    return next((count for count in COUNTS if count * threads >= experts), COUNTS[-1])


def _choose(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    tokens, experts = a.logits.shape
    if tokens > MAX_TOKENS:
        raise ValueError(f"logits has shape {a.logits.shape}; expected fewer than 2^31 tokens")
    group_size = experts // a.groups
    params = {
        "logits": spans.source("logits", a.logits),
        "bias": a.bias and spans.source("bias", a.bias),
        "ids": spans.target("expert_ids", a.expert_ids),
        "weights": spans.target("expert_weights", a.expert_weights),
        "tokens": tokens,
        "experts": experts,
        "top_k": a.top_k,
        "groups": a.groups,
        "top_groups": a.top_groups,
        "group_size": group_size,
        "group_inverse": ceil_div(2**20, group_size),
        "group_lanes_log2": sum(KEYS_AT_ONCE * lanes < group_size for lanes in (1, 2, 4, 8, 16)),
        "scoring": list(SCORINGS).index(a.scoring),
        "renormalize": int(a.renormalize),
        "scale": Scalar("scale"),
    }
    for count in dict.fromkeys([_default_count(tokens, experts, gpu), *COUNTS]):
        threads = _threads(experts, count)
        if threads <= MAX_THREADS and (count == 1 or 16 * count < experts):
            grid = min(tokens, gpu.sms * (RESIDENT_THREADS // threads)), 1, 1
            launch = Launch(_kernel(count), grid, threads, params, SHARED_BYTES + count * threads * EXPERT_BYTES)
            yield Plan({"experts": count}, [launch])


def _operands(a: Arguments, generator: Generator) -> dict[str, np.ndarray]:
    """With a bias, a GPU and the host may order two nearly equal experts differently. So no token here has such."""
    if a.bias is None:
        return {}
    bias = sampling.normal(0.02)(a.bias, generator)
    rows = sampling.normal()(Layout.dense((SAMPLE_ROWS, bias.size), a.logits.dtype), generator)
    shaken = bias.astype(np.float32) + 1e-5 * generator.standard_normal((12, bias.size))
    ids = np.array([route(rows, each, a.top_k, a.scoring, False, a.groups, a.top_groups, 1)[0] for each in shaken])
    is_clear = (ids == ids[0]).all(axis=(0, 2))
    return {"logits": np.resize(rows[is_clear] if is_clear.any() else rows, a.logits.shape), "bias": bias}


def _sample(format: str, tokens: int, experts: int, top_k: int) -> None:
    """Routers like those of Qwen3-MoE, DeepSeek-V3 and DeepSeek-V4."""
    is_biased = format != "softmax"
    logits, bias = blank(DType.FP32 if is_biased else DType.BF16, tokens, experts), blank(DType.FP32, experts)
    groups, top_groups = (8, 4) if format == "sigmoid" and experts % 8 == 0 and experts >= 32 else (1, 1)
    moe_route(
        logits,
        top_k,
        scoring=format,
        renormalize=True,
        bias=bias if is_biased else None,
        groups=groups,
        top_groups=top_groups,
    )


MOE_ROUTE = Op(
    name="moe_route",
    arrays=("logits", "bias"),
    outputs=("expert_ids", "expert_weights"),
    infer=_infer,
    choose=_choose,
    reference=lambda a: route(a.logits, a.bias, a.top_k, a.scoring, a.renormalize, a.groups, a.top_groups, a.scale),
    variants=lambda gpu: [_kernel(count) for count in COUNTS],
    optional=("bias",),
    options={
        "top_k": Option(int),
        "scoring": Option(str),
        "renormalize": Option(bool),
        "groups": Option(int),
        "top_groups": Option(int),
    },
    scalars=("scale",),
    rules={"logits": Rows(), "bias": CONTIGUOUS, "expert_ids": Rows(), "expert_weights": Rows()},
    token_axes={"logits": ROW_A_TOKEN},
    operands=_operands,
    sample=Sample(_sample, {"TOKENS": 5, "EXPERTS": 256, "TOP_K": 8}, ("sigmoid", "softmax", "sqrtsoftplus"), (256, 8)),
)

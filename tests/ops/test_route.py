import importlib
import types

import numpy as np
import pytest

from nvkern import moe_route
from nvkern.core.plan import check
from nvkern.core.preparation import rehearsal
from nvkern.ops.moe.route import MOE_ROUTE
from nvkern.reference import pieces
from nvkern.reference.formats import widen
from nvkern.reference.routing import SCORINGS
from nvkern.runtime.gpu import TYPICAL
from tests.support.backends import BACKENDS
from tests.support.forcing import on_every_plan
from tests.support.guarded import Guarded, with_margins
from tests.support.launches import check_launch
from tests.support.quantizing import BF16, FP16, FP32, assert_same, copy_late, embedded, normal
from tests.support.routing import assert_right

each_scoring = pytest.mark.parametrize("scoring", SCORINGS)
V3 = {"scoring": "sigmoid", "renormalize": True, "groups": 8, "top_groups": 4, "scale": 2.5}


def run(backend, logits, top_k, bias=None, **options):
    """On poisoned outputs, and with NaN around each input."""
    out = [Guarded(backend, with_margins((len(logits), top_k), dtype, 1, 2)) for dtype in (np.int32, FP32)]
    if bias is not None:
        options["bias"] = backend.put(embedded(bias[None], 1, 2)[0])
    moe_route(backend.put(embedded(logits, 1, 2)), top_k, **options, out=[each.array for each in out])
    return [each.result() for each in out]


ROUTERS = {
    "mixtral.MixtralTopKRouter": (8, 2, {"renormalize": True}),
    "qwen3_moe.Qwen3MoeTopKRouter": (128, 8, {"renormalize": True}),
    "qwen3_moe.Qwen3MoeTopKRouter-plain": (60, 4, {}),
    "gpt_oss.GptOssTopKRouter": (32, 4, {"renormalize": True}),
    "deepseek_v2.DeepseekV2TopkRouter": (160, 6, {"groups": 8, "top_groups": 3, "scale": 16.0}),
    "deepseek_v3.DeepseekV3TopkRouter": (256, 8, V3),
    "deepseek_v3.DeepseekV3TopkRouter-one-group": (384, 8, {"scoring": "sigmoid", "scale": 2.8}),
    "deepseek_v4.DeepseekV4TopKRouter": (256, 6, {"scoring": "sqrtsoftplus", "renormalize": True, "scale": 1.5}),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_the_reference_matches_transformers(name):
    import torch

    (model, router), (experts, top_k, options) = name.partition("-")[0].split("."), ROUTERS[name]
    config = types.SimpleNamespace(
        hidden_size=64,
        num_experts=experts,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=options.get("renormalize", False),
        scoring_func=options.get("scoring"),
        n_group=options.get("groups", 1),
        topk_group=options.get("top_groups", 1),
        topk_method="group_limited_greedy",
        routed_scaling_factor=options.get("scale"),
    )
    module = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), router)(config)
    for seed, tensor in enumerate(module.state_dict().values()):
        tensor.copy_(torch.from_numpy(normal(tensor.shape, FP32, seed) / 8))
    with torch.no_grad():
        logits, their_weights, their_ids = module(torch.from_numpy(normal((100, 64), FP32, 9)))
    results = moe_route(logits, top_k, bias=getattr(module, "e_score_correction_bias", None), **options)
    (ids, order), (their_ids, their_order) = results[0].sort(), their_ids.sort()  # not every router sorts
    np.testing.assert_array_equal(ids, their_ids)
    np.testing.assert_allclose(results[1].gather(1, order), their_weights.gather(1, their_order), rtol=2e-6)


def test_worked_example(backend):
    """The first group has the best expert, and the second the best two. The bias chooses, and is in no weight."""
    scores = np.array([[0.9, 0.1, 0.1, 0.5, 0.25, 0.5]])
    logits, bias = np.log(scores / (1 - scores)).astype(FP32), np.array([0, 0, 0, 0, 0.5, 0], FP32)
    options = {"scoring": "sigmoid", "groups": 2, "top_groups": 1}
    ids, weights = run(backend, logits, 2, bias, **options, renormalize=True, scale=3)
    assert ids.tolist() == [[4, 3]] and weights[0] == pytest.approx([1, 2])
    ids, weights = run(backend, logits, 2, **options)
    assert ids.tolist() == [[0, 1]] and weights[0] == pytest.approx([0.9, 0.1])


def test_in_each_framework(framework):
    logits, bias = normal((5, 256), FP32), normal(256, FP32) / 50
    results = [framework.get(each) for each in moe_route(framework.put(logits), 8, bias=framework.put(bias), **V3)]
    assert [each.dtype for each in results] == [np.int32, FP32]
    assert_right(results, logits, 8, bias, **V3)


# Experts, top_k, groups and top_groups. The kept groups of the last but one may lie in fewer than top_k lanes.
SHAPES = [
    *[(1, 1, 1, 1), (13, 13, 1, 1), (33, 6, 3, 2), (160, 6, 8, 3), (256, 8, 8, 4), (256, 10, 1, 1), (96, 4, 3, 1)],
    *[(384, 10, 4, 4), (1000, 16, 2, 1), (1024, 16, 32, 5), (512, 16, 64, 2), (140, 3, 70, 40)],
]


@each_scoring
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("experts", "top_k", "groups", "top_groups"), SHAPES)
def test_every_plan_gives_the_same_right_bits(gpu, experts, top_k, groups, top_groups, has_bias, scoring):
    seed = SHAPES.index((experts, top_k, groups, top_groups)) + list(SCORINGS).index(scoring)
    logits = (2 * normal((9, experts), FP32, seed)).astype([BF16, FP16, FP32][seed % 3])
    bias = (normal(experts, FP32, 99) / 50).astype([FP32, BF16, FP16][seed // 2 % 3]) if has_bias else None
    options = {"scoring": scoring, "renormalize": seed % 2, "groups": groups, "top_groups": top_groups, "scale": 1.5}
    first, *others = on_every_plan(MOE_ROUTE, lambda: run(gpu, logits, top_k, bias, **options))
    assert_right(first, logits, top_k, bias, **options)
    for ids, weights in others:
        assert_same(ids, first[0])
        assert_same(weights, first[1])


@pytest.mark.parametrize(
    ("experts", "top_k", "options"),
    [(13, 6, {}), (33, 10, {}), (256, 10, {}), (384, 10, {}), (256, 8, V3), (160, 6, V3)],
)
def test_a_token_has_the_same_bits_alone_and_among_70000(gpu, experts, top_k, options):
    logits, bias = normal((101, experts)), normal(experts, FP32) / 50 if options else None
    few, index = run(gpu, logits, top_k, bias, **options), np.arange(70_000) % 101
    assert_right(few, logits, top_k, bias, **options)
    many = moe_route(gpu.put(logits[index]), top_k, bias=gpu.put(bias), **options)
    for result, alone, expected in zip(many, run(gpu, logits[:1], top_k, bias, **options), few, strict=True):
        assert_same(gpu.get(result), expected[index])
        assert_same(alone, expected[:1])


@each_scoring
def test_scores_are_accurate_over_a_wide_range(backend, scoring):
    logits = np.stack([np.linspace(-20, 20, 321, dtype=FP32), np.zeros(321, FP32)], axis=1)
    ids, weights = run(backend, logits, 2, scoring=scoring)
    powers = np.exp(widen(logits))
    exact = {
        "softmax": powers / powers.sum(axis=1, keepdims=True),
        "sigmoid": powers / (1 + powers),
        "sqrtsoftplus": np.sqrt(np.log1p(powers)),
    }
    np.testing.assert_allclose(weights, np.take_along_axis(exact[scoring], ids, axis=1), rtol=4e-6)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("experts", [13, 33, 160, 384])
def test_equal_logits_give_the_lowest_ids(backend, experts, has_bias):
    logits = np.array([0, 0.1, -3, -np.inf, 0], FP32)[:, None].repeat(experts, axis=1)
    logits[4, ::2] = -0.0
    ids, _ = run(backend, logits, 10, np.full(experts, -2, FP32) if has_bias else None, scoring="sigmoid")
    assert ids.tolist() == [list(range(10))] * 5


def test_logits_one_step_apart_are_told_apart(backend):
    steps = np.random.default_rng(0).permutation(300).astype(np.int32)
    logits = (np.array([[30], [-30]], FP32).view(np.int32) + steps).view(FP32)
    ids, _ = run(backend, logits, 16, scoring="sigmoid")
    assert ids.tolist() == [np.argsort(-steps)[:16].tolist(), np.argsort(steps)[:16].tolist()]


@pytest.mark.parametrize("experts", [64, 256])
def test_with_a_negative_bias_every_id_lies_in_a_kept_group(backend, experts):
    logits = normal((20, experts), FP32)
    ids, _ = run(backend, logits, 8, np.full(experts, -2, FP32), scoring="sigmoid", groups=8, top_groups=2)
    group_scores = np.sort(1 / (1 + np.exp(-widen(logits))).reshape(20, 8, -1))[..., -2:].sum(axis=2)
    assert (ids[..., None] // (experts // 8) == np.argsort(group_scores)[:, None, -2:]).any(axis=2).all()


@pytest.mark.parametrize("experts", [32, 128])
def test_a_groups_best_two_may_be_equal_and_equal_groups_go_by_index(backend, experts):
    logits = np.full((1, 4, experts // 4), -9, BF16)
    logits[0, 0, 0], logits[0, 2:, 3:5] = 3, 1
    ids, _ = run(backend, logits.reshape(1, -1), 2, np.zeros(experts, FP32), scoring="sigmoid", groups=4)
    assert ids.tolist() == [[experts // 2 + 3, experts // 2 + 4]]


@each_scoring
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("experts", "groups", "renormalize"), [(33, 1, False), (160, 8, True), (256, 8, True)])
def test_nan_and_infinity_give_distinct_ids_and_spoil_no_other_row(
    backend, experts, groups, renormalize, has_bias, scoring
):
    options = {"scoring": scoring, "renormalize": renormalize, "groups": groups, "top_groups": min(groups, 2)}
    logits, bias = normal((9, experts)), normal(experts, FP32) / 50 if has_bias else None
    clean = run(backend, logits, 6, bias, **options)
    logits[1], logits[2], logits[3, 7], logits[4, -1], logits[5, 9] = np.nan, -np.inf, np.nan, -np.nan, np.inf
    logits[6, 3:] = -np.inf
    results = run(backend, logits, 6, bias, **options)
    assert_right(results, logits, 6, bias, **options)
    assert np.isnan(results[1][[1, 3, 4], 0]).all()
    for result, expected in zip(results, clean, strict=True):
        assert_same(result[[0, 7, 8]], expected[[0, 7, 8]])


def test_strided_inputs_are_copied(backend):
    logits, bias = normal((64, 6)).T, (normal(128, FP32) / 50)[::2]
    results = moe_route(backend.put(logits), 8, bias=backend.put(bias), **V3)
    assert_right([backend.get(each) for each in results], logits.copy(), 8, bias.copy(), **V3)


def test_no_tokens(backend):
    assert [tuple(each.shape) for each in moe_route(backend.put(np.zeros((0, 8), BF16)), 2)] == [(0, 2), (0, 2)]


def test_the_pieces_of_the_reference_change_nothing(monkeypatch):
    logits, bias = normal((11, 64)), normal(64, FP32) / 50
    whole = moe_route(logits, 8, bias=bias, **V3)
    monkeypatch.setattr(pieces, "ELEMENTS", 256)
    for result, expected in zip(moe_route(logits, 8, bias=bias, **V3), whole, strict=True):
        assert_same(result, expected)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("tokens", [1, 600, 70_000])
def test_every_plan_covers_the_experts_with_a_listed_kernel(tokens, arch):
    for experts in 1, 32, 33, 129, 256, 257, 513, 1000, 1024:
        with rehearsal() as made:
            moe_route(np.empty((tokens, experts), BF16), 1)
        arguments, gpu = check(made[0][0]).arguments, TYPICAL[arch]
        plans = list(MOE_ROUTE.choose(arguments, gpu))
        assert plans
        for plan in plans:
            (launch,) = plan.launches
            check_launch(launch, gpu, MOE_ROUTE, arguments, {})
            assert experts <= plan.config["experts"] * launch.block <= 1024 and launch.grid[0] <= tokens
            assert launch.variant in MOE_ROUTE.variants(gpu)


@pytest.mark.gpu
def test_with_pdl_it_sees_inputs_that_are_written_late():
    backend, logits, bias = BACKENDS["torch"], normal((4, 256), FP32), normal(256, FP32) / 50
    ready = backend.put(np.vstack([logits, bias]))
    operands, out = ready.clone(), moe_route(ready[:4], 8, bias=ready[4], **V3)
    for _ in range(2):  # the first round compiles, which takes longer than the delay
        operands.zero_()
        copy_late(ready, operands)
        moe_route(operands[:4], 8, bias=operands[4], **V3, out=out, pdl=True)
    assert_right([backend.get(each) for each in out], logits, 8, bias, **V3)


LOGITS = np.zeros((4, 24), BF16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": LOGITS.astype(float)}, "logits has dtype float64; expected bfloat16 or float16 or float32"),
        ({"logits": LOGITS[0]}, r"logits has shape \(24,\); expected 2 dimensions"),
        ({"logits": np.zeros((1, 1025), BF16)}, r"logits has shape \(1, 1025\); .* 1 to 1024 experts"),
        ({"logits": LOGITS[:, :0]}, r"logits has shape \(4, 0\)"),
        ({"top_k": 0}, "top_k is 0; expected 1 to 16"),
        ({"top_k": 17}, "top_k is 17; expected 1 to 16"),
        ({"top_k": 2.0}, "top_k is 2.0; expected an integer"),
        ({"top_k": 7, "groups": 8, "top_groups": 2}, "top_k is 7; .* at most the 6 experts to choose from"),
        ({"scoring": "relu"}, "scoring is 'relu'; expected one of softmax, sigmoid, sqrtsoftplus"),
        ({"renormalize": "yes"}, "renormalize is 'yes'; expected True or False"),
        ({"bias": np.zeros(23, FP32)}, r"bias has shape \(23,\); expected \(24,\)"),
        ({"bias": np.zeros(24, np.int32)}, "bias has dtype int32"),
        ({"groups": 5}, "groups is 5; expected a divisor of the 24 experts"),
        ({"top_groups": 2}, "top_groups is 2; expected 1 to groups, which is 1"),
        ({"groups": 24, "top_groups": 4, "bias": LOGITS[0]}, "groups is 24, .* a group needs at least two"),
        ({"scale": np.inf}, "scale is inf; expected a finite number"),
        ({"out": (np.zeros((4, 2), np.int64), np.zeros((4, 2), FP32))}, r"out\[0\] is int64 \(4, 2\); expected int32"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        moe_route(**{"logits": LOGITS, "top_k": 2} | arguments)

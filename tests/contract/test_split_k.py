"""Products whose blocks share a long K: in a cluster, or through planes of sums."""

import numpy as np
import pytest

import nvkern
from nvkern.ops.linear.linear import LINEAR
from nvkern.runtime.device import get_device
from nvkern.runtime.gpu import TYPICAL
from tests.support import moe_cases, op_calls
from tests.support.backends import BACKENDS, as_sm_80, checking_graph, green_context
from tests.support.forcing import NO_LAUNCH, forcing, on_every_plan
from tests.support.gemm_cases import BF16, FP32
from tests.support.guarded import guarded_scratch
from tests.support.op_calls import assert_same_bits
from tests.support.weight_cases import nibbles, random_case

N, K = 256, 14336
HOLD_SMS = nvkern.Kernel(
    "__global__ void hold_sms(long long cycles) { for (auto start = clock64(); clock64() - start < cycles;) {} }",
    "hold_sms",
)


def one_of_each_split(plans):
    found = {}
    for plan in plans:
        if (kind := (plan.config.get("splits", 1) > 1, plan.config.get("planes", 1) > 1)) != (False, False):
            found.setdefault((plan.config["kernel"], *kind), plan)
    return list(found.values())


def split_plans(call):
    with forcing(NO_LAUNCH) as plans:
        call()
    return one_of_each_split(plans)


def test_these_sizes_have_every_kind_of_split():
    arguments, gpu = op_calls.linear(random_case("int4", 8, N, K)).rehearsed()[-1][1].arguments, TYPICAL["sm_90a"]
    plans = [plan for each in (gpu, as_sm_80(gpu)) for plan in one_of_each_split(LINEAR.choose(arguments, each))]
    assert sorted(plan.config["kernel"] for plan in plans) == ["small", "split_k", "split_k", "tiled"]


@pytest.mark.long
def test_two_streams_and_a_graph_share_nothing(gpu):
    import torch

    call = random_case("int4", 8, N, K).bind(gpu)
    inputs, streams = (call.keywords["x"], -call.keywords["x"]), (gpu.new_stream(), gpu.new_stream())
    for plan in split_plans(call):
        with forcing(plan):
            expected, wrong = [call(x=x) for x in inputs], gpu.put(np.zeros(2, np.int64))
            gpu.synchronise()
            with gpu.using(streams[0]):
                replayed_wrong, replay, _read_by_the_graph = checking_graph(gpu, call)
            for _ in range(50):
                # A hundred calls on each stream are queued behind a delay, so that they run at the same time.
                for stream in streams:
                    HOLD_SMS(15_000_000, grid=1, block=1, stream=stream)
                results = [], []
                for step in range(100):
                    for stream, x, own in zip(streams, inputs, results, strict=True):
                        with gpu.using(stream):
                            own.append(call(x=x))
                            if stream is streams[0] and step % 5 == 0:
                                replay()
                for index, (stream, own) in enumerate(zip(streams, results, strict=True)):
                    with gpu.using(stream):
                        wrong[index] += (torch.stack(own) != expected[index]).sum()
            gpu.synchronise()
        assert [*wrong.tolist(), replayed_wrong.item()] == [0, 0, 0], plan.config


def crowded(call):
    """Its result while another kernel has all SMs but four."""
    backend, gpu = BACKENDS["torch"], get_device(0).gpu
    HOLD_SMS(20_000_000, grid=gpu.sms - 4, block=1024, shared_bytes=gpu.shared_bytes, stream=backend.new_stream())
    result = call()
    backend.synchronise()
    return result


def confined(call):
    with green_context(16):
        return call()


@pytest.mark.gpu
@pytest.mark.parametrize("with_few_sms", [crowded, confined])
def test_a_plan_ends_with_the_same_bits_on_fewer_sms_than_it_counted_on(with_few_sms):
    backend = BACKENDS["torch"]
    split, large = (random_case("int4", *sizes).bind(backend) for sizes in [(8, N, K), (2048, 4096, 256)])
    layers = [moe_cases.random_case("int4", tokens, experts=40).bind(backend) for tokens in (20, 2000)]
    for call, plan in [(split, plan) for plan in split_plans(split)] + [(call, 0) for call in (large, *layers)]:
        with forcing(plan):
            expected = backend.get(call())
            assert_same_bits([backend.get(with_few_sms(call))], [expected], str(getattr(plan, "config", "default")))


@pytest.mark.parametrize("format", ["plain", "int4"])
def test_halves_that_nearly_cancel_are_rounded_once_with_one_bias(backend, format):
    """Every sum of these integers is exact in fp32. A half's, near 28,000, is not in any 16-bit type."""
    case, rng = random_case(format, 64, N, K, bias=FP32), np.random.default_rng(0)
    x, weight = (np.tile(rng.integers(1, 4, (rows, K // 2)), 2) for rows in (64, N))
    x[:, K // 2 :] *= -1
    x[:, :4] += rng.integers(0, 3, (64, 4))
    case.x[...], case.bias[...] = x, rng.integers(-64, 64, N) / 8
    if format == "plain":
        case.weight[...] = weight
    else:
        case.weight.data, case.weight.scale[...] = nibbles(weight + 8), 1
    call, expected = case.bind(backend), (x.astype(FP32) @ weight.T.astype(FP32) + case.bias).astype(BF16)
    with guarded_scratch(backend):
        results = on_every_plan(LINEAR, call) if backend.on_gpu else [call()]
    for result in results:
        np.testing.assert_array_equal(backend.get(result).astype(FP32), expected.astype(FP32))

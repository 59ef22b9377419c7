"""`moe` decodes a stack as exactly as `linear` does a matrix, whichever kernel runs."""

import numpy as np
import pytest

import nvkern
from nvkern.core import plan
from nvkern.ops.moe.layer import MOE
from nvkern.runtime.gpu import TYPICAL
from tests.support import moe_cases, op_calls, weight_cases
from tests.support.backends import as_sm_80, bits, forget_plans
from tests.support.forcing import on_every_plan
from tests.support.gemm_cases import BF16, FP16, FP32
from tests.support.guarded import guarded_scratch
from tests.support.weight_cases import Weight, nibbles

each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])


def on_each_plan(backend, call):
    with guarded_scratch(backend):
        return [backend.get(each) for each in (on_every_plan(MOE, call) if backend.on_gpu else [call()])]


def assert_down_decodes(backend, down, dtype):
    """The activation's results are the rows of an identity, since 32 sigmoid(32) rounds to 32."""
    import torch

    expected = down.values().to(getattr(torch, dtype.name)).double().mT.flatten(0, 1).numpy()
    experts, size = len(down.data), expected.shape[1]
    identity = np.eye(size, dtype=FP32)
    codes = nibbles(8 + np.tile(identity.astype(int), (experts, 2, 1)))
    scales = np.tile(np.repeat([32, 1 / 32], size)[:, None], (experts, 1, size // 128)).astype(dtype)
    gate_up = Weight("int4", codes, scales).packed(backend)
    ids = np.arange(experts, dtype=np.int32).repeat(size)[:, None]
    arrays, packed = (
        (np.tile(identity, (experts, 1)).astype(dtype), ids, np.ones(ids.shape, FP32)),
        down.packed(backend),
    )
    for rows in np.s_[:], np.s_[:: len(ids) // 7]:
        x, chosen, weights = (backend.put(each[rows].copy()) for each in arrays)
        for result in on_each_plan(backend, lambda x=x, c=chosen, w=weights: nvkern.moe(x, c, w, gate_up, packed)):
            np.testing.assert_array_equal(result.astype(np.float64), expected[rows])


@pytest.mark.parametrize("group_size", [32, 64, 256, 512])
def test_the_identity_gives_back_each_square_weight(backend, group_size):
    assert_down_decodes(backend, Weight.random("uint4", (2, 512, 512), group_size), BF16)


@each_dtype
@pytest.mark.parametrize(("format", "codes"), [("nvfp4", [*range(1, 8), 0x7E]), ("mxfp4", range(103, 113))])
def test_no_small_scale_is_flushed(backend, format, codes, dtype):
    down = Weight.random(format, (2, 128, 128))
    bits(down.scale)[...] = np.resize(codes, down.scale.shape)
    if format == "nvfp4":
        down.extra[...] = 1
    assert_down_decodes(backend, down, dtype)


@pytest.mark.parametrize("tokens", [4, 70])
def test_joined_nvfp4_halves_keep_their_own_global_scales_in_each_expert(backend, tokens):
    case = moe_cases.random_case("nvfp4", tokens)
    w, inner = case.gate_up.weight, case.problem.inner
    seconds = w.extra, 2.1 * w.extra
    cuts = np.s_[:, :inner], np.s_[:, inner:]
    halves = [Weight("nvfp4", w.data[cut], w.scale[cut], each) for cut, each in zip(cuts, seconds, strict=True)]
    w.extra = np.stack(seconds, axis=1).repeat(inner, axis=1)
    call = case.bind(backend, gate_up=nvkern.PackedWeight.concatenate([each.packed(backend) for each in halves]))
    for result in on_each_plan(backend, call):
        case.check(backend, result)


@pytest.fixture
def set_invariance(monkeypatch):
    yield lambda value: monkeypatch.setenv("NVKERN_BATCH_INVARIANT", value) or forget_plans()
    forget_plans()


@pytest.mark.parametrize("format", weight_cases.FORMATS)
def test_when_batch_invariant_no_tuning_entry_can_name_a_kernel_whose_warps_split_k(set_invariance, format):
    call = op_calls.experts(moe_cases.random_case(format, 1))
    for gpu in TYPICAL["sm_90a"], as_sm_80(TYPICAL["sm_90a"]):
        set_invariance("0")
        configs = [each.config for each in MOE.choose(call.rehearsed()[-1][1].arguments, gpu)]
        set_invariance("1")
        plans = MOE.choose(call.rehearsed()[-1][1].arguments, gpu)
        served = {config["kernel"] for config in configs if plan.named_plan(plans, config)}
        assert configs[0]["kernel"] == "scan" and served == {"wgmma" if gpu.has_wgmma else "tiled"}


@pytest.mark.parametrize("kind", moe_cases.KINDS)
def test_and_all_that_one_can_name_give_the_same_bits(gpu, set_invariance, kind):
    set_invariance("1")
    name, more = moe_cases.KINDS[kind]
    first, *others = on_each_plan(gpu, moe_cases.random_case(name, 70, routing="skewed", **more).bind(gpu))
    op_calls.assert_same_bits(others, [first] * len(others))
    assert len(others) >= 2

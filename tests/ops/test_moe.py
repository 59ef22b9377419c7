"""`moe`. test_moe_plans.py runs each of its plans."""

import dataclasses
import importlib
import itertools

import numpy as np
import pytest

import nvkern
from nvkern.core import plan
from nvkern.runtime.gpu import TYPICAL
from nvkern.tuning import samples
from tests.support import moe_cases, op_calls, weight_cases
from tests.support.backends import BACKENDS, bits, forget_plans
from tests.support.fake_driver import FakeAdapter, FakeBackend
from tests.support.gemm_cases import BF16, FP16, FP32, refused
from tests.support.guarded import placed
from tests.support.moe_cases import KINDS, huge, random_case, run_twice  # noqa: F401
from tests.support.weight_cases import Weight

HOST = BACKENDS["numpy"]
# A few tokens are scanned for their experts, and more are sorted.
each_path = pytest.mark.parametrize("tokens", [4, 70])
# A model's experts, and the options that make `moe` compute them
MODELS = {
    "mixtral.Mixtral": {},
    "qwen3_moe.Qwen3Moe": {},
    "deepseek_v3.DeepseekV3": {},
    "deepseek_v4.DeepseekV4": {"clamp_limit": 10.0},
    "gpt_oss.GptOss": {"activation": "swiglu_oai", "clamp_limit": 7.0},
}


@pytest.mark.parametrize("name", MODELS)
def test_the_reference_matches_transformers(name):
    import torch

    model, stem = name.split(".")
    classes = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    config = getattr(classes, f"{stem}Config")()
    config.hidden_size, config.intermediate_size, config.moe_intermediate_size = 64, 48, 48
    config.num_local_experts, config._experts_implementation = 6, "eager"
    module, generator = getattr(classes, f"{stem}Experts")(config), torch.Generator().manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.copy_(torch.randn(tensor.shape, generator=generator).half())
    x = torch.randn(50, 64, generator=generator).half()  # a tenth of the gates are over the limits
    weights, ids = torch.rand(50, 6, generator=generator).topk(3)
    with torch.no_grad():
        theirs = module(x.float(), ids, weights)

    own = {label.replace("_proj", ""): tensor.half() for label, tensor in module.state_dict().items()}
    if model == "gpt_oss":  # its matrices are transposed, and its gates and ups take turns
        order = torch.arange(96).view(48, 2).T.flatten()
        own |= {"gate_up": own["gate_up"].mT[:, order].contiguous(), "down": own["down"].mT.contiguous()}
        own["gate_up_bias"] = own["gate_up_bias"][:, order]
    ours = nvkern.moe(x, ids, weights, **own, **MODELS[name])
    # Three roundings to fp16, each by at most 2^-11 of a value
    assert ((ours - theirs).norm(dim=1) <= 3**0.5 * 2**-11 * theirs.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("name", "rounds"),
    [*((name, False) for name in weight_cases.FORMATS), *((name, True) for name in weight_cases.FP8_FORMATS)],
)
def test_on_the_host_a_slot_is_two_calls_of_linear(name, rounds):
    options = {"activation": "geglu", "clamp_limit": 1.5, "fp8_activations": rounds}
    case = random_case(name, 9, top_k=1, bias=FP32, **options)
    case.weights[:], result = 1, []

    def matrix(own, expert):
        if name == "plain":
            return own.weight[expert], own.bias[expert]
        arrays = (own.weight.data, own.weight.scale, own.weight.extra)
        return Weight(name, *(None if each is None else each[expert] for each in arrays)).packed(HOST), own.bias[expert]

    for x, expert in zip(case.x, case.experts, strict=True):
        hidden = nvkern.linear(x, *matrix(case.gate_up, expert), **options)
        result.append(nvkern.linear(hidden, *matrix(case.down, expert), fp8_activations=rounds))
    np.testing.assert_array_equal(case.run(HOST), result)


@each_path
@pytest.mark.parametrize("kind", KINDS)
def test_it_matches_float64(backend, kind, tokens):
    name, more = KINDS[kind]
    case = random_case(name, tokens, routing="wrong", **more)
    case.check(backend, run_twice(case.bind(backend), backend))


@pytest.mark.parametrize("kind", ["int4", "rounded-fp8_128x128"])
def test_that_comparison_would_show_one_slot_with_another_expert(kind):
    name, more = KINDS[kind]
    case = random_case(name, 4, **more)
    ids = case.ids.copy()
    ids[2, 1] = (ids[2, 1] + 1) % 5
    with pytest.raises(AssertionError, match="rows 2; "):
        case.judge(case.run(HOST, expert_ids=ids), on_gpu=True)


@pytest.mark.parametrize("format", ["int4", "fp8_128x128+fp8"])
def test_so_would_the_tolerance_of_the_commands(format):
    call = op_calls.sampled("moe", 5, format)
    ids = call.arrays["expert_ids"].copy()
    ids[2, 1] = (ids[2, 1] + 1) % 6
    with pytest.raises(AssertionError):
        call.judge(call.having({"expert_ids": ids})())


@each_path
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_slot_with_no_expert_adds_nothing(backend, tokens, adds, dtype):
    case, limits = random_case("int4", tokens, addend=adds, ids_dtype=dtype), np.iinfo(dtype)
    wrong = np.resize([-1, 5, 2**31 - 1, limits.min, limits.max, 2**32 if dtype is np.int64 else -5], case.ids.shape)
    nothing = case.addend if adds else np.zeros_like(case.x)
    for spoilt in np.s_[::2, 1], np.s_[1], np.s_[:]:
        case.ids[spoilt], case.weights[spoilt] = wrong[spoilt], np.nan
        case.check(backend, result := run_twice(case.bind(backend), backend))
        idle = (case.experts < 0).reshape(tokens, -1).all(axis=1)
        np.testing.assert_array_equal(bits(result[idle]), bits(nothing[idle]))
    assert idle.all()


@each_path
def test_every_slot_may_name_one_expert(backend, tokens):
    case = random_case("int4", tokens, top_k=16)
    case.ids[:] = 0
    case.check(backend, run_twice(case.bind(backend), backend))


@each_path
@pytest.mark.parametrize("kind", ["plain", "int4", "rounded-fp8_128x128"])
def test_nan_stays_in_its_token_and_in_an_expert_that_nobody_chose(backend, kind, tokens):
    name, more = KINDS[kind]
    case = random_case(name, tokens, routing="skewed", **more)
    clean, others = case.run(backend), np.arange(tokens) != 1
    case.x[1, 7] = np.nan
    for own in case.gate_up, case.down:
        (own.weight if name == "plain" else own.weight.scale)[2] = np.nan
    result = run_twice(case.bind(backend), backend)
    assert np.isnan(result[1].astype(FP32)).all()
    np.testing.assert_array_equal(bits(result[others]), bits(clean[others]))


@each_path
def test_the_ranks_shares_add_up_to_the_whole(backend, tokens):
    case = random_case("plain", tokens, experts=128, top_k=8, width=64, inner=32, addend=True)
    case.weights *= 2.5
    firsts, shares = np.cumsum([0, 22, 22, 21, 21, 21, 21]).tolist(), []
    for first, end in itertools.pairwise(firsts):
        own = {"gate_up": case.gate_up.weight[first:end], "down": case.down.weight[first:end], "first_expert": first}
        shares.append(run_twice(case.bind(backend, **own, addend=None if first else case.addend), backend).astype(FP32))
    whole = case.expectation(on_gpu=backend.on_gpu)
    roundings = whole.value.new_tensor(2**-8 * np.abs(shares).sum(axis=0))
    fault = dataclasses.replace(whole, slack=whole.slack + roundings).fault(np.sum(shares, axis=0), "fp32")
    assert fault is None, fault


@each_path
def test_the_addend_may_be_the_output(backend, tokens):
    case = random_case("int4", tokens, addend=True)
    call = case.bind(backend)
    expected = backend.get(call())
    np.testing.assert_array_equal(bits(backend.get(call(out=call.keywords["addend"]))), bits(expected))


@each_path
def test_a_replay_follows_a_new_routing(streaming, tokens):
    case = random_case("int4", tokens)
    with streaming.using(streaming.new_stream()):
        call = case.bind(streaming)
        result, replay = streaming.capture(call)
        for routing in "skewed", "wrong", "even":
            case.ids[:] = moe_cases.ids_of(routing, tokens, 3, 5, np.random.default_rng(1))
            call.keywords["expert_ids"][:] = streaming.put(case.ids)
            replay()
            case.check(streaming, streaming.get(result))


@pytest.mark.parametrize("kind", KINDS)
def test_when_batch_invariant_a_token_keeps_its_bits_in_any_crowd(backend, monkeypatch, kind):
    """The tokens that are watched use the first two experts."""
    (name, more), watched, sizes = KINDS[kind], 8, (4, 16, 64, 257, 4096) if backend.on_gpu else (4, 257)
    case = random_case(name, watched + sizes[-1], **more)
    first, call = case.problem.first_expert, case.bind(backend)

    def run(tokens, ids):
        rows = {"x": case.x, "expert_ids": ids, "expert_weights": case.weights, "addend": case.addend}
        return bits(backend.get(call(**{label: backend.put(a[tokens]) for label, a in rows.items() if a is not None})))

    monkeypatch.setenv("NVKERN_BATCH_INVARIANT", "1")
    forget_plans()
    try:
        crowding = case.ids % 2 + first
        avoiding = crowding + 2 * (np.arange(len(crowding)) >= watched)[:, None].astype(crowding.dtype)
        alone = np.concatenate([run([token], crowding) for token in range(watched)])
        for size in sizes:
            places = np.linspace(0, size + watched - 1, watched).astype(int)
            tokens = np.insert(watched + np.arange(size), places - np.arange(watched), np.arange(watched))
            for ids in crowding, avoiding:
                np.testing.assert_array_equal(run(tokens, ids)[places], alone, err_msg=f"among {size}")
    finally:
        forget_plans()


@pytest.mark.parametrize("name", ["plain", "int4"])
def test_a_stack_past_2_31_elements(huge, name):  # noqa: F811
    case, count = random_case(name, 300, experts=1, top_k=1, width=4096, inner=1024), 520
    call, wanted = case.bind(huge), case.expectation(huge.device)

    def grown(weight):
        arrays = [weight] if name == "plain" else [weight.data, weight.scale]
        stacks = [moe_cases.as_last_of(count, huge.put(array)) for array in arrays]
        return stacks[0] if name == "plain" else nvkern.PackedWeight(*stacks, name)

    stacks = grown(case.gate_up.weight), grown(case.down.weight)
    x, ids, weights = (call.keywords[label] for label in ("x", "expert_ids", "expert_weights"))
    few = nvkern.moe(x[:2], ids[:2] + count - 1, weights[:2], *stacks)
    result = nvkern.moe(x, ids + count - 1, weights, *stacks)
    faults = [wanted.fault(result, "fp32")]
    result[:2] = few
    assert [*faults, wanted.fault(result, "fp32")] == [None, None]


@pytest.mark.parametrize(("name", "rounds"), [("plain", False), ("fp8_128x128", True)])
def test_slots_past_2_31_elements(huge, name, rounds):  # noqa: F811
    case = random_case(name, 70, top_k=8, width=2048, fp8_activations=rounds)
    call, wanted = case.bind(huge), case.expectation(huge.device)
    result = call(**{label: call.keywords[label].repeat(2000, 1) for label in ("x", "expert_ids", "expert_weights")})
    assert [wanted.fault(result[rows], "fp32") for rows in (slice(70), slice(-70, None))] == [None, None]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("format", ["int4", "fp8_128x128+fp8"])
def test_scratch_grows_with_the_slots_alone(format, arch):
    tokens, top_k, width, inner = 4096, 2, 256, 128
    signature, _ = samples.rehearse("moe", (tokens, 1024, top_k, width, inner), format)[-1]
    for each in signature.op.choose(plan.check(signature).arguments, TYPICAL[arch]):
        assert sum(x.size * x.dtype.itemsize for x in each.scratch.values()) < 3 * tokens * top_k * (width + inner)


@pytest.mark.parametrize(("tokens", "format", "launches"), [(1, "int4", 3), (99, "int4", 4), (99, "fp8_row+fp8", 6)])
def test_a_repeated_call_has_few_launches_and_two_allocations(fake, monkeypatch, tokens, format, launches):
    usual, made = FakeAdapter.allocator, []

    def allocator(*arguments):
        allocate = usual(*arguments)
        return lambda: made.append(None) or allocate()

    monkeypatch.setattr(FakeAdapter, "allocator", allocator)
    call = op_calls.sampled("moe", tokens, format).on(FakeBackend())
    call(), made.clear(), fake.launches.clear()
    call()
    assert (len(made), [each.pdl for each in fake.launches]) == (2, [True] * launches)


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


def routed(top_k):
    return {"expert_ids": zeros(4, top_k, dtype=np.int32), "expert_weights": zeros(4, top_k, dtype=FP32)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": zeros(4, 64, dtype=FP32)}, "x has dtype float32; expected bfloat16 or float16"),
        ({"x": zeros(1, 4, 64)}, "x has shape (1, 4, 64); expected 2 dimensions"),
        ({"x": zeros(4, 32)}, "x has shape (4, 32); its last dimension must be the experts' H, 64"),
        ({"expert_ids": zeros(4, 3, dtype=FP32)}, "expert_ids has dtype float32; expected int32 or int64"),
        ({"expert_ids": zeros(5, 3, dtype=np.int32)}, "expert_ids has shape (5, 3); expected (4, top_k)"),
        (routed(17), "expert_ids has shape (4, 17); expected (4, top_k), with a top_k of 1 to 16"),
        (routed(0), "expert_ids has shape (4, 0)"),
        ({"expert_weights": zeros(4, 3, dtype=FP16)}, "expert_weights has dtype float16; expected float32 or bfloat16"),
        ({"expert_weights": zeros(4, 2)}, "expert_weights has shape (4, 2); expected (4, 3)"),
        (
            {"gate_up": zeros(5, 64, 64, dtype=FP16)},
            "gate_up has dtype float16; expected bfloat16, as x has, or a Packed",
        ),
        ({"gate_up": zeros(1025, 64, 64)}, "gate_up has shape (1025, 64, 64); expected a stack of 1 to 1024 matrices"),
        ({"gate_up": Weight.random("int4", (64, 64))}, "gate_up has shape (64, 64); expected a stack"),
        (
            {"gate_up": zeros(5, 48, 64)},
            "gate_up has shape (5, 48, 64); expected [E, 2I, H], with I a positive multiple",
        ),
        ({"gate_up": zeros(5, 64, 64).swapaxes(1, 2)}, "gate_up has strides (4096, 1, 64)...must be contiguous"),
        ({"gate_up": placed(zeros(5, 64, 64), (72 * 64, 64, 1))}, "must lie a multiple of 1024 elements apart"),
        ({"down": zeros(5, 32, 64)}, "down has shape (5, 32, 64); expected (5, 64, 32)"),
        ({"down": Weight.random("mxfp4", (4, 64, 32))}, "down has shape (4, 64, 32); expected (5, 64, 32)"),
        ({"gate_up_bias": zeros(64)}, "gate_up_bias has shape (64,); expected (5, 64)"),
        ({"down_bias": zeros(5, 64, dtype=np.float64)}, "down_bias has dtype float64; expected bfloat16 or float16 or"),
        ({"addend": zeros(4, 64, dtype=FP32)}, "addend has dtype float32; expected bfloat16"),
        ({"addend": zeros(1, 64)}, "addend has shape (1, 64); expected (4, 64)"),
        ({"activation": None}, "activation is None; expected one of swiglu, geglu, swiglu_oai"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"clamp_limit": 0}, "clamp_limit is 0.0; expected a positive number"),
        ({"fp8_activations": "yes"}, "fp8_activations is 'yes'; expected True or False"),
        (
            {"fp8_activations": True, "gate_up": Weight.random("fp8_row", (5, 64, 64))},
            "fp8_activations is True, but down is not packed; it needs one of fp8_tensor",
        ),
        ({"first_expert": -1}, "first_expert is -1; expected 0 to"),
        ({"first_expert": 0.0}, "first_expert is 0.0; expected an integer"),
    ],
)
def test_a_wrong_call_is_refused(changes, message):
    refused(random_case("plain", 4, width=64, inner=32).bind(HOST, **changes), message)

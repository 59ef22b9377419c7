"""`linear`, against torch in float64. Each distinct kernel has to be compiled, so few things are crossed."""

import copy
import dataclasses
import itertools

import numpy as np
import pytest

import nvkern
from nvkern import PackedWeight, cli
from nvkern.core import plan
from nvkern.runtime import compiler
from nvkern.runtime.device import get_device
from nvkern.runtime.gpu import TYPICAL
from nvkern.tuning import calls, samples, tuning_file, warmup
from tests.support import op_calls
from tests.support.backends import BACKENDS, bits, forget_plans
from tests.support.delays import Arena, assert_safe
from tests.support.fake_driver import FakeBackend
from tests.support.gemm_cases import BF16, E4M3, E8M0, FP16, FP32, put, refused
from tests.support.guarded import Guarded, poison
from tests.support.launches import launches_of
from tests.support.op_calls import assert_same_bits
from tests.support.processes import own_tuning  # noqa: F401
from tests.support.weight_cases import (
    ACTIVATIONS,
    FORMATS,
    FP8_FORMATS,
    KINDS,
    PACKED_FORMATS,
    Weight,
    cancelling_case,
    nibbles,
    random_case,
)

HOST = BACKENDS["numpy"]
FEW = 13  # tokens
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])


def check(case, backend):
    """The output has poison in and around it."""
    stride, offset = case.out_placement
    out = Guarded(backend, poison((case.m, case.n), case.dtype, (stride, 1), offset))
    case.bind(backend)(out=out.array)
    case.check(backend, out.result())


def decoded(backend, packed, dtype):
    """The weight as `linear` gives it back from the rows of an identity, a few at a time."""
    k = packed.shape[1]
    identity = backend.put(np.eye(k, dtype=dtype))
    return np.concatenate([backend.get(nvkern.linear(identity[i : i + 16], packed)) for i in range(0, k, 16)]).T


def assert_decodes(backend, weight, dtype):
    """Each value is the exact one, rounded once."""
    import torch

    expected = weight.values().to(getattr(torch, dtype.name)).double().numpy()
    np.testing.assert_array_equal(decoded(backend, weight.packed(backend), dtype).astype(np.float64), expected)


def every_nibble(n, k):
    """Each code comes to each place of a cell, within 256 rows."""
    row, column = np.indices((n, k))
    return nibbles((row // 16 + row + column + column // 16) % 16)


# Every code of each decoder


@each_dtype
@pytest.mark.parametrize("group_size", [32, 64])
@pytest.mark.parametrize("scale_dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("format", ["int4", "uint4"])
def test_every_code_against_every_zero_point(backend, format, scale_dtype, group_size, dtype):
    weight = Weight.random(format, (256, 64), group_size, scale_dtype)
    weight.data = every_nibble(256, 64)
    weight.scale[...] = weight.scale.astype(BF16)  # so that either type of x holds it
    if format == "uint4":
        weight.extra[...] = (np.arange(256)[:, None] + 7 * np.arange(64 // group_size)) % 256
    assert_decodes(backend, weight, dtype)


@each_dtype
@pytest.mark.parametrize(
    ("format", "low", "high"), [("mxfp4", 120, 135), ("mxfp4", 103, 112), ("nvfp4", 0x00, 0x7E), ("nvfp4", 0x80, 0xFE)]
)
def test_every_fp4_code_against_its_scales(backend, format, low, high, dtype):
    weight = Weight.random(format, (256, 64))
    weight.data = every_nibble(256, 64)
    bits(weight.scale)[...] = low + np.arange(weight.scale.size).reshape(256, -1) * 37 % (high + 1 - low)
    if format == "nvfp4":
        weight.extra[...] = 0.5
    assert_decodes(backend, weight, dtype)


@each_dtype
def test_nvfp4s_least_scales_beside_its_largest_are_not_flushed(backend, dtype):
    weight = Weight.random("nvfp4", (16, 128))
    weight.data, weight.extra[...] = every_nibble(16, 128), 1
    bits(weight.scale)[...] = [1, 2, 3, 4, 5, 6, 7, 0x7E]
    assert_decodes(backend, weight, dtype)


@each_dtype
@pytest.mark.parametrize("format", ["mxfp8", *FP8_FORMATS])
def test_every_e4m3_code(backend, format, dtype):
    weight = Weight.random(format, (254, 64))
    finite = np.delete(np.arange(256, dtype=np.uint8), [0x7F, 0xFF]).view(E4M3)
    weight.data = finite[np.add.outer(np.arange(254), 5 * np.arange(64)) % 254]
    weight.scale[...] = 16 * weight.scale.astype(BF16)  # either type of x holds it, and no product is subnormal
    assert_decodes(backend, weight, dtype)


@pytest.mark.parametrize("format", PACKED_FORMATS)
def test_a_nan_in_a_weights_row_reaches_its_column_and_no_other(backend, format):
    case = random_case(format, FEW, 300, 160)
    if "fp8" in format:
        bits(case.weight.data)[[3, 299], [159, 0]] = 0x7F, 0xFF
    if format != "fp8_tensor":
        case.weight.scale[1, -1] = np.nan
    result = case.run(backend)
    assert np.isnan(result.astype(FP32)).any()
    case.check(backend, result)


# Shapes and epilogues


@each_dtype
@pytest.mark.parametrize("format", FORMATS)
def test_odd_sizes_with_any_bias(backend, format, dtype):
    for n, k, bias, layout in (1, 32, None, "dense"), (37, 96, dtype, "odd"), (301, 1184, FP32, "padded"):
        check(random_case(format, FEW, n, k, dtype=dtype, bias=bias, layout=layout), backend)


@pytest.mark.parametrize("m", [1, 40, 300])
@pytest.mark.parametrize("format", FORMATS)
def test_other_numbers_of_tokens(backend, format, m):
    check(random_case(format, m, 301, 1184, bias=BF16, by_rows=True), backend)


@each_dtype
@pytest.mark.parametrize("format", FORMATS)
def test_activations_and_addends(backend, format, dtype):
    for activation, limit in [(None, None), *itertools.product(ACTIVATIONS, (None, 0.75))]:
        more = {"activation": activation, "clamp_limit": limit, "addend": "separate", "layout": "odd"}
        check(random_case(format, FEW, 96, 160, dtype=dtype, bias=dtype, **more), backend)


@pytest.mark.parametrize("m", [FEW, 300])
@pytest.mark.parametrize("format", ["uint4", "fp8_128x128", "plain"])
def test_a_gate_alone_and_an_addend_in_place(backend, format, m):
    check(random_case(format, m, 2 * 272, 416, activation="swiglu"), backend)
    for activation in None, "geglu":
        case = random_case(format, m, 2 * 272, 416, activation=activation, addend="in_place")
        case.check(backend)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_very_large_gates_give_no_nan(backend, activation):
    case = random_case("plain", FEW, 32, 32, bias=BF16, activation=activation, addend="separate")
    case.bias[:16] = np.outer([1, -1], [20, 90, 200, 1e4, 1e9, 1e13, 1e20, 1e30]).ravel()
    check(case, backend)


@pytest.mark.parametrize("m", [FEW, 300])
@pytest.mark.parametrize("format", ["int4", "uint4"])
def test_every_group_size_with_a_partial_last_group(backend, format, m):
    for size, k in (32, 1120), (64, 1120), (256, 1120), (384, 1120), (1120, 1120), (96, 96), (1024, 160):
        check(random_case(format, m, 72, k, group_size=size), backend)


@pytest.mark.parametrize(("dtype", "scale_dtype"), [(BF16, FP16), (FP16, BF16), (BF16, FP32)], ids=str)
@pytest.mark.parametrize("format", ["uint4", *FP8_FORMATS])
def test_scales_of_another_type(backend, format, dtype, scale_dtype):
    check(random_case(format, FEW, 144, 416, dtype=dtype, scale_dtype=scale_dtype), backend)


@pytest.mark.parametrize("m", [FEW, 300])
@pytest.mark.parametrize("format", FP8_FORMATS)
def test_fp8_activations_round_x_first(backend, format, m):
    for more in {"n": 301, "bias": BF16}, {"n": 544, "activation": "swiglu", "addend": "separate", "scale_dtype": E8M0}:
        case = random_case(format, m, k=416, fp8_activations=True, **more)
        case.x *= 2.0 ** (np.add.outer(np.arange(m), np.arange(416) // 128) % 3 - 1)  # so that a misplaced scale shows
        check(case, backend)


def test_leading_axes_and_no_tokens(backend):
    case = random_case("int4", 12, 64, 96, addend="separate", activation="swiglu", ordered=True)
    call = case.bind(backend)
    x, addend, expected = call.keywords["x"], call.keywords["addend"], backend.get(call())
    stacked = call(x=x.reshape(3, 4, 96), addend=addend.reshape(3, 4, 32))
    assert_same_bits([backend.get(stacked)], [expected.reshape(3, 4, 32)])
    assert (call(x=x[0], addend=addend[0]).shape, call(x=x[:0], addend=addend[:0]).shape) == ((32,), (0, 32))


# Orders


@pytest.mark.parametrize(("m", "k"), [(1, 32), (FEW, 4128), (300, 512), (1, 49184)])
def test_an_order_picks_the_columns_of_x(backend, m, k):
    check(random_case("uint4", m, 37, k, ordered=True, layout="padded"), backend)


def test_an_order_goes_with_fp8_activations_by_row_only(backend):
    check(random_case("fp8_row", FEW, 301, 416, bias=BF16, ordered=True, fp8_activations=True), backend)
    call = random_case("fp8_1x128", FEW, 32, 416, ordered=True, fp8_activations=True).bind(backend)
    refused(call, "fp8_activations is True, but the fp8_1x128 weight has an order")


def test_the_halves_of_a_shuffled_weight_sum_to_the_whole(backend):
    """A cut along the stored columns takes the columns of x that its part of the order names."""
    case = random_case("uint4", FEW, 48, 512, ordered=True)
    w, total = case.weight, 0
    for columns, pairs, groups in ((slice(i * size, (i + 1) * size) for size in (256, 128, 2)) for i in range(2)):
        own, order = np.unique(w.order[columns], return_inverse=True)
        half = Weight("uint4", w.data[:, pairs], w.scale[:, groups], w.extra[:, groups], order=order.astype(np.int32))
        total += decoded(backend, half.packed(backend), BF16).astype(np.float64) @ np.eye(512)[own]
    np.testing.assert_array_equal(total, decoded(backend, w.packed(backend), BF16).astype(np.float64))


def test_parts_of_one_order_keep_it_when_joined_cloned_and_refilled(backend):
    case = random_case("int4", FEW, 53, 256, ordered=True)
    w = case.weight
    parts = [dataclasses.replace(w, data=w.data[rows], scale=w.scale[rows]) for rows in (slice(21), slice(21, None))]
    whole = copy.deepcopy(PackedWeight.concatenate([part.packed(backend) for part in parts]))
    case.check(backend, case.run(backend, weight=whole))
    w.scale *= 2
    case.check(backend, case.run(backend, weight=whole.copy_(backend.put(w.data), backend.put(w.scale))))


# What other libraries have got wrong


@pytest.mark.parametrize("group_size", [32, 64, 256, 512])
def test_the_identity_gives_back_a_square_weight_and_each_of_a_stack(backend, group_size):
    stack = Weight.random("uint4", (2, 512, 512), group_size)
    data, (scale, zeros) = stack.packed(backend).unpack()
    for expert in range(2):
        packed = PackedWeight(data[expert], [scale[expert], zeros[expert]], "uint4", group_size=group_size)
        expected = stack.values()[expert].bfloat16().float().numpy()
        np.testing.assert_array_equal(decoded(backend, packed, BF16).astype(FP32), expected)


def test_joined_nvfp4_halves_keep_their_own_global_scales(backend):
    case = random_case("nvfp4", FEW, 96, 160, by_rows=True, bias=BF16, activation="swiglu", addend="separate")
    w = case.weight
    w.extra[:48], w.extra[48:] = 0.4, 0.4 * 2.1
    halves = [Weight("nvfp4", w.data[at : at + 48], w.scale[at : at + 48], w.extra[at]) for at in (0, 48)]
    case.check(backend, case.run(backend, weight=PackedWeight.concatenate([each.packed(backend) for each in halves])))


@pytest.mark.parametrize("scale_dtype", [BF16, FP16], ids=str)
def test_fp8_blocks_that_are_partial_along_k_and_at_a_join(backend, scale_dtype):
    parts = [Weight.random("fp8_128x128", (n, 10944), scale_dtype=scale_dtype) for n in (576, 130)]
    case = random_case("fp8_1x128", FEW, 706, 10944)
    case.weight.data = np.concatenate([part.data for part in parts])
    case.weight.scale = np.concatenate([part.scale.repeat(128, axis=0)[: len(part.data)] for part in parts])
    case.check(backend, case.run(backend, weight=PackedWeight.concatenate([part.packed(backend) for part in parts])))


@pytest.mark.parametrize("format", FORMATS)
def test_a_batch_invariant_token_has_the_same_bits_in_any_batch(backend, monkeypatch, request, format):
    monkeypatch.setenv("NVKERN_BATCH_INVARIANT", "1")
    forget_plans()
    request.addfinalizer(forget_plans)
    counts, sizes = ((4, 16, 64, 257, 4096), (272, 2048)) if backend.on_gpu else ((4, 16, 64, 257), (48, 512))
    case = cancelling_case(format, counts[-1] + 1, *sizes)
    call = case.bind(backend)
    alone = backend.get(call(x=backend.put(case.x[:1].copy())))
    for others in counts:
        x, places = case.x[: others + 1].copy(), [0, others // 2, others]
        x[places] = case.x[0]
        assert_same_bits([backend.get(call(x=backend.put(x)))[places]], [alone.repeat(3, axis=0)], f"{others} others")


# Launches


def test_a_replay_uses_the_values_that_were_copied_in_after_the_capture(streaming):
    case = random_case("uint4", FEW, 96, 416, ordered=True, activation="swiglu", addend="separate", bias=BF16)
    w = case.weight
    with streaming.using(streaming.new_stream()):
        call = case.bind(streaming, weight=dataclasses.replace(w, data=0 * w.data))
        result, replay = streaming.capture(call)
        call.keywords["weight"].copy_(*put(streaming, [w.data, w.scales]))
        replay()
        case.check(streaming, streaming.get(result))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [FEW, 300])
@pytest.mark.parametrize(
    ("format", "more"),
    [("uint4", {}), ("uint4", {"ordered": True}), ("fp8_128x128", {"fp8_activations": True}), ("plain", {})],
)
def test_beside_a_packed_weight_all_else_waits_for_the_preceding_kernel(format, more, m):
    backend = BACKENDS["torch"]
    if not get_device(0).gpu.has_pdl:
        pytest.skip("dependent launch needs sm_90 or later")
    call = op_calls.linear(random_case(format, m, 544, 416, bias=BF16, activation="geglu", addend="separate", **more))
    with backend.using(backend.new_stream()):
        # On the host, the call only tells the output's shape.
        functions = {kind.module: call.on(kind).function for kind in (backend, HOST)}

        def multiply(x, **rest):
            return functions[type(x).__module__](x=x, **rest)

        assert_safe(Arena(backend, dataclasses.replace(call.on(HOST), function=multiply)))


@pytest.mark.parametrize(
    ("format", "more", "first"),
    [
        ("plain", {}, []),
        ("int4", {}, []),
        ("int4", {"ordered": True}, ["gather_columns"]),
        ("fp8_row", {"ordered": True, "fp8_activations": True}, ["gather_columns", "quantize_rows"]),
    ],
)
def test_each_later_launch_of_a_call_overlaps_the_one_before(fake, format, more, first):
    call = random_case(format, 1, 256, 512, **more).bind(FakeBackend())
    launches = launches_of(fake, lambda: call(pdl=False))
    names = [each.name.partition("<")[0] for each in launches]
    assert names[: len(first)] == first and names[len(first)].startswith("gemm")
    assert [each.pdl for each in launches] == [False] + [True] * (len(launches) - 1)


@pytest.mark.parametrize("format", ["int4", "uint4+order", "fp8_128x128+fp8"])
def test_a_tuning_entry_names_any_of_its_plans(own_tuning, format):  # noqa: F811
    gpu, (signature, _) = TYPICAL["sm_90a"], samples.rehearse("linear", (40, 1024, 4096), format)[-1]
    checked = plan.check(signature)
    _, *_, last = signature.op.choose(checked.arguments, gpu)
    tuning_file.save([tuning_file.Entry(calls.Call(signature, None, gpu), last.config, None)])
    assert tuning_file.tuned_plan(signature, checked, gpu) == last


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("format", ["uint4", "fp8_128x128"])
def test_a_warm_up_of_one_format_covers_its_calls_and_no_other_format(monkeypatch, format, arch):
    warmed = set()
    monkeypatch.setattr(warmup, "compile_all", lambda programs, jobs: warmed.update(programs) or 0)
    cli.main(["warmup", "--arch", arch, "--op", "linear", "--format", format])
    assert not any("Nvfp4" in program.name for program in warmed if program.name.startswith("gemm"))
    for more, m in itertools.product([more for name, more in KINDS if name == format], (1, 40, 300)):
        case = random_case(format, m, 64, 256, bias=FP32, ordered="fp8_activations" not in more, **more)
        launches = case.default_plan(TYPICAL[arch]).launches
        assert {compiler.program_of(each.variant, TYPICAL[arch]) for each in launches} <= warmed


def test_weights_that_differ_only_in_their_plain_form_make_the_same_call():
    def signature(format, **more):
        return op_calls.linear(random_case(format, 1, 32, 256, **more)).rehearsed()[-1][0]

    assert signature("fp8_128x128") == signature("fp8_128x128", scale_dtype=BF16)
    assert signature("nvfp4") == signature("nvfp4", by_rows=True)
    assert signature("int4") == signature("int4", group_size=128)


def test_bad_arguments_are_refused():
    call = random_case("int4", 3, 64, 96).bind(HOST)
    x, plain = call.keywords["x"], np.ones((64, 96), BF16)
    for changes, message in [
        ({"x": x.astype(FP32)}, "x has dtype float32; expected bfloat16 or float16"),
        ({"x": x[:, :64]}, "x has shape (3, 64); its last dimension must be the weight's K, 96"),
        ({"x": x[0, 0, ...]}, "x has shape (); its last dimension"),
        ({"weight": Weight.random("int4", (2, 64, 96)).packed(HOST)}, "weight is a stack of shape (2, 64, 96)"),
        ({"weight": plain.astype(FP16)}, "weight has dtype float16; expected bfloat16, as x has, or a PackedWeight"),
        ({"weight": plain[None]}, "weight has shape (1, 64, 96); expected 2 dimensions"),
        ({"weight": np.asfortranarray(plain)}, "weight has strides (1, 64)...so copy it once"),
        ({"weight": plain[:, :12], "x": x[:, :12]}, "weight has K = 12; use a positive multiple of 8"),
        ({"bias": np.ones(32, BF16), "activation": "swiglu"}, "bias has shape (32,); expected (64,)"),
        ({"bias": np.ones(64)}, "bias has dtype float64"),
        ({"addend": np.ones((3, 64), FP16)}, "addend has dtype float16; expected bfloat16"),
        ({"addend": np.ones(64, BF16)}, "addend has shape (64,); expected (3, 64)"),
        ({"addend": np.ones((3, 64), BF16), "activation": "geglu"}, "addend has shape (3, 64); expected (3, 32)"),
        ({"activation": "relu"}, "activation is 'relu'; expected None or one of swiglu, geglu, swiglu_oai"),
        ({"activation": ""}, "activation is ''"),
        ({"activation": ["swiglu"]}, "activation is ['swiglu']"),
        ({"activation": "swiglu", "weight": plain[:48]}, "weight has N = 48; with an activation, N / 2 must be"),
        ({"clamp_limit": 7.0}, "clamp_limit was given without an activation"),
        ({"activation": "swiglu", "clamp_limit": 0}, "clamp_limit is 0.0; expected a positive number"),
        ({"activation": "swiglu", "clamp_limit": np.nan}, "clamp_limit is nan"),
        ({"fp8_activations": True}, "the weight is int4; it needs one of fp8_tensor, fp8_row, fp8_1x128, fp8_128x128"),
        ({"fp8_activations": True, "weight": plain}, "the weight is not packed"),
        ({"fp8_activations": "yes"}, "fp8_activations is 'yes'; expected True or False"),
    ]:
        refused(lambda changes=changes: call(**changes), message)
    refused(lambda: call(weight=None), "weight is None", TypeError)
    refused(lambda: call(weight=nvkern.quantize(plain, "int4")), "weight is a tuple", TypeError)

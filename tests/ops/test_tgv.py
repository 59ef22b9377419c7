import inspect

import ml_dtypes
import numpy as np
import pytest
import torch

import nvkern
from nvkern.core import preparation
from nvkern.tuning import tokens
from tests.support.backends import BACKENDS, bits
from tests.support.gemm_cases import (
    BF16,
    E4M3,
    E5M2,
    E8M0,
    FP4,
    FP16,
    FP32,
    MN_K4,
    PLAIN,
    SWIZZLED,
    check_every_plan,
    random_case,
    refused,
    swizzled,
)
from tests.support.guarded import placed

HOST = BACKENDS["numpy"]
ONE = np.ones(1, FP32)


def test_the_signature_is_flashinfers():
    parameters = inspect.signature(nvkern.tgv_gemm_sm100).parameters.values()
    assert [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY] == [
        "a",
        "b",
        "bias",
        "pdl",
        "out",
        "a_descale",
        "b_descale",
    ]
    assert [p.default for p in parameters][3:7] == [None] * 4
    assert nvkern.tgv_gemm_sm100 is nvkern.tgv_gemm


@pytest.mark.parametrize(
    ("a", "a_descale", "b_descale", "k", "bias", "expected"),
    [
        (np.tile([1, 2], 64).astype(E4M3), np.uint8([127, 128, 126, 127]), np.uint8([125] * 4), 128, 0.5, -35.5),
        (np.uint8([0x71] * 32), np.array([1, 2, 0.5, 1.5], E4M3), np.array([0.5] * 4, E4M3), 64, 0, -170),
    ],
    ids=["mx", "nvfp4"],
)
def test_worked_examples(backend, a, a_descale, b_descale, k, bias, expected):
    a, b, bias = map(backend.put, (a[None], np.full((1, k // 2), 0xB2, np.uint8).T, np.array([bias], BF16)))
    a_descale, b_descale = (backend.put(swizzled(scale[None])) for scale in (a_descale, b_descale))
    assert backend.get(nvkern.tgv_gemm(a, b, bias, a_descale=a_descale, b_descale=b_descale)).tolist() == [[expected]]


@pytest.mark.parametrize("name", ["dense-bf16", "dense-fp16"])
def test_the_dense_reference_agrees_with_torch(name):
    call = random_case(name, 9, 21, 72, "bias").bind(BACKENDS["torch-cpu"])
    a, b, bias = (call.keywords[key].float() for key in ("a", "b", "bias"))
    result = call()
    torch.testing.assert_close(result.float(), torch.addmm(bias, a, b), rtol=torch.finfo(result.dtype).eps, atol=1e-5)


@pytest.mark.parametrize("name", ["dense-bf16", "tgv-e4m3-fp4", "tgv-nvfp4-plain", "tgv-nvfp4-lists"])
def test_in_each_framework(framework, name):
    case = random_case(name, 5, 37, 160, "bias")
    call = case.bind(framework)
    result = call()
    assert type(result) is type(call.keywords["a"])
    case.check(framework, framework.get(result))
    if framework.writable:
        out = framework.poisoned((5, 37), BF16)
        assert call(out=out) is out
        case.check(framework, framework.get(out))


def test_typed_fp4_and_descales_of_any_shape_give_the_same_bits(backend):
    backend = backend if backend.module == "torch" else BACKENDS["torch-cpu"]
    call = random_case("tgv-fp4-fp4", 5, 37, 256).bind(backend)
    typed = {key: call.keywords[key].view(torch.float4_e2m1fn_x2) for key in "ab"}
    shaped = {key: call.keywords[key].view(torch.uint8).view(128, 8) for key in ("a_descale", "b_descale")}
    assert torch.equal(call(**typed, **shaped), call())


SPELLINGS = {
    "flat": swizzled,
    "padded": lambda scale: swizzled(scale).reshape(-1, 8),
    "plain": lambda scale: scale,
}


@pytest.mark.parametrize("m", [5, 150])
@pytest.mark.parametrize("of_b", SPELLINGS)
@pytest.mark.parametrize("of_a", SPELLINGS)
def test_each_descale_is_judged_by_its_own_shape(backend, of_a, of_b, m):
    case = random_case("tgv-e4m3-fp4", m, 40, 256)
    check_every_plan(case, backend, a_descale=SPELLINGS[of_a](case.a.scale), b_descale=SPELLINGS[of_b](case.b.scale))


@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize("name", ["tgv-e4m3-e4m3", "tgv-nvfp4-swizzled"])
def test_a_descale_that_could_be_either_is_refused_and_each_cure_works(name, side):
    case, label = random_case(name, 128, 256, 256), f"{side}_descale"
    plain = getattr(case, side).scale
    shaped = swizzled(plain).reshape(plain.shape)
    for descale in plain, shaped:
        refused(case.bind(HOST, **{label: descale}), f"{label} has shape...NO_SWIZZLE...SWIZZLE_32_4_4")
    for cure in (
        {"a_descale": case.a.scale, "b_descale": case.b.scale, "swizzle": PLAIN},
        {label: nvkern.swizzle_scales(plain)},
        {label: shaped, "swizzle": SWIZZLED},
        {label: shaped.reshape(-1)},
        {label: np.asfortranarray(plain)},  # swizzled scales are contiguous
    ):
        case.check(HOST, case.run(HOST, **cure))


@pytest.mark.parametrize("side", "ab")
def test_a_transposed_descale_is_refused_also_as_a_copy(side):
    case, label = random_case("tgv-e4m3-e4m3", 128, 256, 256), f"{side}_descale"
    turned = getattr(case, side).scale.T
    shaped = swizzled(turned.T).reshape(turned.shape)
    for descale in turned, turned.copy(), shaped:
        refused(case.bind(HOST, **{label: descale}), f"{label} has shape...leave off the .T...reshape(-1)")
    for cure in {label: shaped.reshape(-1)}, {label: shaped, "swizzle": SWIZZLED}:
        case.check(HOST, case.run(HOST, **cure))


@pytest.mark.parametrize(("m", "k"), [(0, 128), (128, 0)])
def test_an_empty_descale_needs_no_layout(m, k):
    case = random_case("tgv-mx-plain", m, 24, k)
    case.check(HOST, case.run(HOST, swizzle=None))


def signature_of(case, **changes):
    with preparation.rehearsal() as made:
        case.run(HOST, **changes)
    return made[0][0]


@pytest.mark.parametrize(
    ("name", "layout"), [("dense-bf16", SWIZZLED), ("tgv-e4m3-fp4", SWIZZLED), ("tgv-mx-plain", PLAIN)]
)
def test_a_judged_layout_is_recorded_and_tuned_as_if_it_were_named(name, layout):
    case = random_case(name, 100, 24, 128)
    judged, named = (signature_of(case, swizzle=swizzle) for swizzle in (None, layout))
    assert judged == named
    assert tokens.resized(judged, 128) == signature_of(random_case(name, 128, 24, 128), swizzle=layout)


@pytest.mark.parametrize("m", [5, 40, 300])
def test_both_global_scales_of_two_lists_are_applied(backend, m):
    check_every_plan(random_case("tgv-nvfp4-lists", m, 40, 96, "bias"), backend)


@pytest.mark.parametrize(
    "relay",
    [np.asfortranarray, lambda a: placed(a, None, 1), lambda a: placed(a, (75, 1)), lambda a: placed(a, (160, 2))],
    ids=["column_major", "misaligned", "odd_row_stride", "every_other_column"],
)
def test_tokens_in_another_layout_are_taken(backend, relay):
    case = random_case("dense-bf16", 5, 37, 72)
    case.check(backend, case.run(backend, a=relay(case.a.data)))


@pytest.mark.parametrize("m", [5, 300])
def test_a_dense_product_takes_a_global_scale_and_a_strided_bias(backend, m):
    case = random_case("dense-fp16", m, 40, 72, "bias")
    case.global_scales = [np.float32([-0.3])]
    check_every_plan(case, backend, bias=placed(case.bias, (3,)))


@pytest.mark.parametrize("name", ["dense-bf16", "tgv-e4m3-fp4", "tgv-nvfp4-plain"])
def test_k_of_zero_gives_the_bias(backend, name):
    case = random_case(name, 20, 37, 0, "bias")
    np.testing.assert_array_equal(bits(case.run(backend)), np.tile(bits(case.bias), (20, 1)))


@pytest.mark.parametrize("m", [16, 150])
@pytest.mark.parametrize(("name", "largest"), [("tgv-e4m3-e5m2", 0x7B), ("tgv-e5m2-e4m3", 0x7E), ("tgv-fp4-fp4", 0xFF)])
def test_every_finite_code_is_decoded_exactly(backend, name, largest, m):
    """A column of `b` has one byte that is not zero, so each result is one product, or two for FP4."""
    case = random_case(name, m, 256, 32)
    codes = np.arange(256, dtype=np.uint8)
    a_largest = {0x7B: 0x7E, 0x7E: 0x7B}.get(largest, largest)
    case.a.data.view(np.uint8)[...] = np.resize(codes[codes & 0x7F <= a_largest], case.a.data.shape)
    case.b.data[...] = 0
    case.b.data.view(np.uint8)[codes, codes % case.b.data.shape[1]] = np.where(codes & 0x7F <= largest, codes, 0)
    check_every_plan(case, backend)


@pytest.mark.parametrize("m", [5, 150])
def test_every_nvfp4_scale_is_decoded_exactly(backend, m):
    case = random_case("tgv-nvfp4-swizzled", m, 256, 32)
    case.b.scale.view(np.uint8)[...] = np.arange(256)[:, None]
    case.a.scale.view(np.uint8)[:4] = np.array([0x01, 0x07, 0x7E, 0x00])[:, None]
    check_every_plan(case, backend)


@pytest.mark.parametrize("m", [5, 150])
@pytest.mark.parametrize("name", ["tgv-e4m3-e4m3", "tgv-fp4-fp4"])
def test_mx_values_may_lie_anywhere_in_the_range_of_bf16(backend, name, m):
    """The first two blocks are 2^100 apart in opposite directions. The third is all zero, with scale byte 0."""
    case = random_case(name, m, 40, 96)
    for operand, shift in (case.a, 100), (case.b, -100):
        codes = operand.scale.view(np.uint8)
        codes[:, :2], codes[:, 2] = codes[:, :2] + np.array([shift, -shift]), 0
        operand.data[:, -operand.data.shape[1] // 3 :] = 0
    check_every_plan(case, backend)


@pytest.mark.parametrize("m", [5, 13])
@pytest.mark.parametrize("codes", [(128, 128), (128, 129), (129, 128), (30, 128), (128, 30), (127, 140)], ids=str)
@pytest.mark.parametrize("name", ["tgv-fp4-fp4", "tgv-e4m3-fp4", "tgv-fp4-e5m2"])
def test_fp4_is_right_on_both_sides_of_the_largest_scale_that_folds(backend, name, codes, m):
    """The small-M kernel decodes a batch a quicker way if none of its FP4 scale codes is over 128."""
    case = random_case(name, m, 40, 1024)
    for operand, code in zip((case.a, case.b), codes, strict=True):
        if operand.data.dtype == FP4:
            operand.scale.view(np.uint8)[...] = min(code, 128)
            operand.scale.view(np.uint8)[-1, 13] = code
    check_every_plan(case, backend)


# Each changes a good call with M = 4, N = 24 and K = 64.
REFUSALS = {
    "dense-bf16": [
        ({"a": np.zeros((4, 64), FP32)}, "a has dtype float32; expected bfloat16 or float16"),
        ({"b": np.zeros((24, 64), FP16).T}, "b has dtype float16; expected bfloat16"),
        ({"b": np.zeros((24, 64), E4M3).T}, "b has dtype float8_e4m3fn; expected bfloat16"),
        ({"a": np.zeros((1, 4, 64), BF16)}, "a has shape (1, 4, 64); expected 2 dimensions"),
        ({"b": np.zeros(64, BF16)}, "b has shape (64,); expected 2 dimensions"),
        ({"b": np.zeros((24, 72), BF16).T}, "a has shape (4, 64)...b has shape (72, 24)...expected [M, K] and [K, N]"),
        ({"a": np.zeros((4, 60), BF16), "b": np.zeros((24, 60), BF16).T}, "K = 60; use a multiple of 8"),
        (
            {"b": np.zeros((64, 24), BF16)},
            "b has shape (64, 24) and strides (24, 1); it must be column-major...transposed",
        ),
        (
            {"b": np.zeros((24, 72), BF16)[:, 1:65].T},
            "b has strides (1, 72) and 2-byte alignment...multiple of 16 bytes",
        ),
        ({"b": np.zeros((24, 68), BF16)[:, :64].T}, "b has strides (1, 68)...multiple of 16 bytes"),
        ({"b": np.broadcast_to(np.zeros(64, BF16), (2**30 + 1, 64)).T}, "1073741825...at most 2^30"),
        ({"bias": np.zeros(24, FP16)}, "bias has dtype float16; expected bfloat16"),
        ({"bias": np.zeros(25, BF16)}, "bias has shape (25,); expected (24,)"),
        ({"a_descale": np.zeros(512, E8M0)}, "a_descale...a is bfloat16; leave them out"),
        ({"b_descale": np.zeros(512, E8M0)}, "b_descale...a is bfloat16; leave them out"),
        ({"global_scale": np.zeros(2, FP32)}, "global_scale has shape (2,); expected one element"),
        ({"global_scale": np.zeros(1, BF16)}, "global_scale has dtype bfloat16; expected float32"),
        ({"out": np.zeros((4, 24), FP16)}, "out is float16 (4, 24); expected bfloat16 (4, 24)"),
        ({"out": np.zeros((24, 4), BF16)}, "out is bfloat16 (24, 4); expected bfloat16 (4, 24)"),
        ({"out": np.zeros((24, 4), BF16).T}, "out has strides (1, 4)...row-major"),
        ({"constant_b": "yes"}, "constant_b is 'yes'; expected True or False"),
        ({"pdl": "yes"}, "pdl is 'yes'; expected True or False"),
    ],
    "tgv-e4m3-fp4": [
        ({"b": np.zeros((24, 64), BF16).T}, "b has dtype bfloat16; expected float8_e4m3fn"),
        ({"b": np.zeros((24, 64), np.uint8).T}, "so K = 64...so K = 128...halved for FP4"),
        ({"b": np.zeros((24, 64), ml_dtypes.float4_e2m1fn).T}, "b is float4_e2m1fn, which holds one value a byte"),
        ({"a": np.zeros((4, 48), E5M2), "b": np.zeros((24, 48), E4M3).T}, "K = 48; use a multiple of 32"),
        ({"a_descale": None}, "both a_descale and b_descale are required"),
        ({"b_descale": None}, "both a_descale and b_descale are required"),
        ({"a_descale": np.zeros(512, FP32)}, "a_descale has dtype float32; expected float8_e8m0fnu"),
        ({"b_descale": np.zeros(512, E4M3)}, "b_descale has dtype float8_e4m3fn; expected float8_e8m0fnu"),
        ({"a_descale": np.zeros(512, E4M3), "b_descale": np.zeros(512, E4M3)}, "NVFP4...both must be FP4"),
        ({"a_descale": np.zeros((4, 2), E8M0), "swizzle": SWIZZLED}, "a_descale has 8 elements...512...NO_SWIZZLE"),
        ({"a_descale": np.zeros((2, 4), E8M0)}, "a_descale has shape (2, 4)...leave off the .T"),
        ({name: [np.zeros(512, E8M0), ONE] for name in ("a_descale", "b_descale")}, "lists, which only NVFP4 takes"),
        ({"b_descale": np.zeros(1024, E8M0)}, "b_descale has 1024 elements...expected 512"),
        ({"b_descale": np.zeros((4, 128), E8M0).T}, "b_descale has strides (1, 128)...contiguous"),
        ({"swizzle": PLAIN}, "a_descale has shape (512,); with NO_SWIZZLE, expected (4, 2)"),
        ({"swizzle": MN_K4}, "swizzle is SWIZZLE_MN_K4; expected SWIZZLE_32_4_4 or NO_SWIZZLE"),
        ({"swizzle": True}, "swizzle is True; expected a SwizzleType"),
        ({"bias": np.zeros(24, FP32)}, "bias has dtype float32; expected bfloat16 or float16"),
    ],
    "tgv-nvfp4-swizzled": [
        ({"b_descale": np.zeros(512, E8M0)}, "b_descale has dtype float8_e8m0fnu; expected float8_e4m3fn"),
        ({"a": np.zeros((4, 24), np.uint8), "b": np.zeros((24, 24), np.uint8).T}, "K = 48; use a multiple of 32"),
    ],
    "tgv-nvfp4-lists": [
        ({"global_scale": ONE}, "global_scale was given beside a descale that is a list...leave global_scale out"),
        ({"a_descale": np.zeros(512, E4M3)}, "a_descale must be a list of two arrays"),
        ({"b_descale": np.zeros(512, E4M3)}, "b_descale must be a list of two arrays"),
        ({"b_descale": [np.zeros(512, E4M3), None]}, "b_descale must be a list of two arrays for nvfp4"),
        ({"a_descale": [np.zeros(512, E4M3), np.ones(2, FP32)]}, "a_descale[1] has shape (2,); expected one element"),
        ({"b_descale": [np.zeros(512, E4M3), np.ones(1, BF16)]}, "b_descale[1] has dtype bfloat16; expected float32"),
    ],
}


@pytest.mark.parametrize(
    ("name", "changes", "message"), [pytest.param(n, *r, id=r[1]) for n, each in REFUSALS.items() for r in each]
)
def test_refusals(name, changes, message):
    case = random_case(name, 4, 24, 64, "bias")
    refused(case.bind(HOST, **changes), message)
    case.check(HOST)


def test_what_is_no_array_or_overlaps_is_refused():
    case = random_case("dense-bf16", 4, 64, 64)
    call = case.bind(HOST)
    refused(case.bind(HOST, b=None), "b is None; expected an array", TypeError)
    refused(case.bind(HOST, global_scale=0.5), "global_scale is a float", TypeError)
    refused(lambda: call(out=call.keywords["a"]), "out overlaps a")

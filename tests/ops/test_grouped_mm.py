"""`grouped_mm` and `scaled_grouped_mm`. test_moe_plans.py runs each of their plans."""

import numpy as np
import pytest

import nvkern
from nvkern import ScalingType, SwizzleType
from tests.support import moe_cases
from tests.support.backends import BACKENDS, bits
from tests.support.gemm_cases import BF16, E4M3, E5M2, FP16, FP32, refused
from tests.support.guarded import placed
from tests.support.moe_cases import GroupedCase, grouped_case, huge, run_twice  # noqa: F401

HOST, TORCH = BACKENDS["numpy"], BACKENDS["torch-cpu"]


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_the_reference_matches_torch(name):
    import torch

    case = grouped_case(name, [5, 0, 130, 1, 17], n=48, k=64)
    call = case.bind(TORCH)
    a, b, offs = call.keywords.values()
    theirs = torch.nn.functional.grouped_mm(a.float(), b.float(), offs=offs)
    torch.testing.assert_close(call().float(), theirs, rtol=torch.finfo(a.dtype).eps / 2, atol=1e-4)


@pytest.mark.parametrize("name", ["fp8_row", "fp8_128x128"])
def test_what_quantize_gives_for_a_stack_is_a_scaled_mm_for_each_group(name):
    rng, by_row = np.random.default_rng(0), name == "fp8_row"
    a, scale_a = nvkern.quantize(rng.standard_normal((30, 400)).astype(BF16), name if by_row else "fp8_1x128")
    b, scale_b = map(nvkern.transposed, nvkern.quantize(rng.standard_normal((2, 144, 400)).astype(BF16), name))
    first, second = (ScalingType.RowWise,) * 2 if by_row else (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128)
    scales = (scale_a[:, 0], first, scale_b[:, 0], second) if by_row else (scale_a, first, scale_b, second)
    result = nvkern.scaled_grouped_mm(a, b, *scales, offs=np.array([11, 30], np.int32))
    for group, rows in enumerate([slice(11), slice(11, 30)]):
        alone = nvkern.scaled_mm(a[rows], b[group], scale_a[rows], first, scale_b[group], second)
        np.testing.assert_array_equal(bits(result[rows]), bits(alone))


@pytest.mark.parametrize(
    "groups",
    [
        dict(sizes=[128, 130, 65]),
        dict(sizes=[0, 1, 0, 8, 0], layout="padded"),
        dict(sizes=[1], n=24576, k=32),
        dict(sizes=[20, 9], spare=40, n=37, layout="odd"),
        dict(sizes=[0, 0, 0], spare=50),
    ],
    ids=["around a tile", "mostly empty", "one long row", "rows past the last", "all empty"],
)
@pytest.mark.parametrize("name", ["bf16", "fp8_row", "fp8_128x128"])
def test_each_row_meets_its_groups_weight_and_the_rest_are_zero(backend, name, groups):
    case = grouped_case(name, **groups)
    case.check(backend, result := run_twice(case.bind(backend), backend))
    assert not bits(result[sum(groups["sizes"]) :]).any()


@pytest.mark.parametrize(
    ("offs", "meant"),
    [
        ([-5, 9, 3, 2**31 - 1, 7], [0, 9, 9, 20, 20]),
        ([12, -(2**31), 0, 15, 14], [12, 12, 12, 15, 15]),
        ([-1] * 5, [0] * 5),
    ],
)
def test_an_offset_counts_as_the_largest_so_far_within_the_rows(backend, offs, meant):
    case = GroupedCase("bf16", 20, meant)
    case.check(backend, run_twice(case.bind(backend, offs=np.array(offs, np.int32)), backend))


@pytest.mark.parametrize(("m", "groups", "k", "n"), [(0, 2, 16, 8), (5, 0, 16, 8), (5, 2, 0, 8), (5, 2, 16, 0)])
def test_a_size_may_be_zero(backend, m, groups, k, n):
    a, b, offs = np.ones((m, k), BF16), np.ones((groups, n, k), BF16).swapaxes(1, 2), np.full(groups, m, np.int32)
    result = run_twice(lambda: nvkern.grouped_mm(backend.put(a), backend.put(b), offs=backend.put(offs)), backend)
    assert result.shape == (m, n) and not bits(result).any()


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("fp16", {}),
        ("fp8_row", dict(dtype=FP32, fast=True)),
        *(("fp8_128x128", dict(dtype=each)) for each in (FP16, FP32)),
    ],
)
def test_other_types(backend, name, more):
    grouped_case(name, [150, 0, 290], 5, **more).check(backend)


def test_a_replay_follows_new_offsets(streaming):
    case, later = (GroupedCase("bf16", 200, offs) for offs in ([200, 200, 200], [0, 70, 150]))
    with streaming.using(streaming.new_stream()):
        call = case.bind(streaming)
        result, replay = streaming.capture(call)
        call.keywords["offs"][:] = streaming.put(later.offs)
        replay()
        later.check(streaming, streaming.get(result))


def test_a_stack_past_2_31_elements(huge):  # noqa: F811
    case = grouped_case("bf16", [300], n=2048, k=4096)
    call = case.bind(huge)
    stack, offs = moe_cases.as_last_of(512, call.keywords["mat_b"].mT), np.arange(512, dtype=np.int32) // 511 * 300
    fault = case.expectation(huge.device).fault(call(mat_b=stack.mT, offs=huge.put(offs)), "fp32")
    assert fault is None, fault


def test_rows_past_2_31_elements(huge):  # noqa: F811
    case, repeats = grouped_case("bf16", [0, 70], n=2048, k=2048), 16_000
    call = case.bind(huge)
    offs = huge.put(np.array([1000, 70 * (repeats - 1)], np.int32))
    result = call(mat_a=call.keywords["mat_a"].repeat(repeats, 1), offs=offs)
    fault = case.expectation(huge.device).fault(result[-140:-70], "fp32")
    assert fault is None and not result[-70:].any(), fault


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


def stack(groups, k, n, dtype=BF16):
    return zeros(groups, n, k, dtype=dtype).swapaxes(1, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mat_b": zeros(64, 32)}, "mat_a has shape (7, 64) and mat_b (64, 32), which in torch is groups along K"),
        ({"mat_a": zeros(2, 7, 64), "mat_b": zeros(64, 32)}, "which in torch is groups along N; expected [M, K] and"),
        ({"mat_a": zeros(2, 7, 64), "offs": None}, "which in torch is a batch of products"),
        ({"mat_b": zeros(2, 32, 64)}, "mat_a has shape (7, 64) and mat_b (2, 32, 64); expected [M, K] and [G, K, N]"),
        ({"mat_b": zeros(2, 64, 32)}, "mat_b has strides (2048, 32, 1)...contiguous...nvkern.transposed(weights)"),
        ({"mat_b": placed(stack(2, 64, 32), (2056, 1, 64))}, "must lie a multiple of 64 elements apart"),
        ({"mat_b": np.broadcast_to(stack(1, 64, 32), (2, 64, 32))}, "its matrices must not overlap"),
        ({"mat_a": zeros(7, 12), "mat_b": stack(2, 12, 32)}, "mat_b has K = 12; use a multiple of 8"),
        ({"mat_b": stack(1025, 64, 1)}, "mat_b has 1025 groups; expected at most 1024"),
        ({"mat_a": zeros(7, 64, dtype=FP32)}, "mat_a has dtype float32; expected bfloat16 or float16"),
        ({"mat_b": stack(2, 64, 32, FP16)}, "mat_b has dtype float16; expected bfloat16"),
        ({"offs": None}, "offs is None; expected int32 (2,)"),
        ({"offs": zeros(2, dtype=np.int64)}, "offs has dtype int64; expected int32"),
        ({"offs": zeros(3, dtype=np.int32)}, "offs has shape (3,); expected (2,)"),
        ({"bias": zeros(2, 32)}, "bias was given"),
        ({"out_dtype": "float32"}, "out_dtype is float32; expected None or bfloat16"),
    ],
)
def test_a_wrong_call_is_refused(changes, message):
    refused(grouped_case("bf16", [3, 4], n=32, k=64).bind(HOST, **changes), message)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fp8_row", {"mat_a": zeros(7, 256, dtype=E5M2)}, "mat_a has dtype float8_e5m2; expected float8_e4m3fn"),
        ("fp8_row", {"mat_a": zeros(7, 8, dtype=E4M3), "mat_b": stack(2, 8, 256, E4M3)}, "use a multiple of 16"),
        ("fp8_row", {"scale_a": zeros(7, 1, dtype=FP32)}, "scale_a has shape (7, 1); expected (7,)"),
        ("fp8_row", {"scale_b": zeros(256, dtype=FP32)}, "scale_b has shape (256,); expected (2, 256)"),
        ("fp8_row", {"scale_b": zeros(2, 256)}, "scale_b has dtype bfloat16; expected float32"),
        (
            "fp8_row",
            {"scale_recipe_b": ScalingType.TensorWise},
            "scale_recipe_b is TensorWise; a grouped product takes",
        ),
        ("fp8_row", {"swizzle_b": SwizzleType.SWIZZLE_32_4_4}, "swizzle_b is SWIZZLE_32_4_4"),
        ("fp8_row", {"contraction_dim": (1, 1)}, "contraction_dim is (1, 1); expected ()"),
        ("fp8_row", {"bias": zeros(2, 256)}, "bias was given"),
        ("fp8_row", {"output_dtype": E4M3}, "output_dtype is float8_e4m3fn; expected bfloat16, float16 or float32"),
        ("fp8_128x128", {"scale_b": zeros(2, 2, 2, dtype=FP32)}, "scale_b has strides (4, 2, 1)...Pass the .mT"),
    ],
)
def test_a_wrong_scaled_call_is_refused(name, changes, message):
    refused(grouped_case(name, [3, 4], n=256, k=256).bind(HOST, **changes), message)

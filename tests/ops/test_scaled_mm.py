import functools
import inspect
import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import nvkern
from nvkern import SwizzleType
from nvkern.runtime.gpu import TYPICAL
from tests.support.backends import BACKENDS, bits
from tests.support.gemm_cases import (
    BF16,
    BLOCK,
    E4M3,
    E5M2,
    E8M0,
    FP16,
    FP32,
    MN_K4,
    MX,
    NV,
    PLAIN,
    ROW,
    SWIZZLED,
    TENSOR,
    TILE,
    check_every_plan,
    put,
    random_case,
    refused,
    swizzled,
)
from tests.support.guarded import placed

HOST = BACKENDS["numpy"]
EXAMPLE_A = ((np.arange(2)[:, None] + np.arange(32)) % 3 - 1).astype(E4M3)
EXAMPLE_B = ((2 * np.arange(16)[:, None] + np.arange(32)) % 5 - 2).astype(E4M3).T


def run(backend, function, *arguments, **options):
    return backend.get(function(*put(backend, list(arguments)), **options))


def test_the_signatures_are_torchs():
    def positional(function):
        return [p.name for p in inspect.signature(function).parameters.values() if p.kind is not p.KEYWORD_ONLY]

    assert positional(nvkern.scaled_mm) == positional(torch.nn.functional.scaled_mm)
    scaling = [
        "scale_a",
        "scale_recipe_a",
        "scale_b",
        "scale_recipe_b",
        "swizzle_a",
        "swizzle_b",
        "contraction_dim",
        "use_fast_accum",
    ]
    assert positional(nvkern.scaled_addmm) == positional(nvkern.scaled_addmm_) == ["input", "mat1", "mat2", *scaling]


@pytest.mark.parametrize("function", [nvkern.scaled_addmm, nvkern.scaled_addmm_])
def test_the_worked_example_with_tensor_scales(backend, function):
    scaling = np.float32([0.5]), TENSOR, np.float32([3]), TENSOR
    result = run(backend, function, np.ones((2, 16), BF16), EXAMPLE_A, EXAMPLE_B, *scaling, alpha=2, beta=-1)
    assert result[:, :4].tolist() == [[5, -1, -7, 2], [-4, 2, -7, -1]]


def test_the_worked_example_with_row_scales(backend):
    scaling = np.float32([[1], [2]]), ROW, np.arange(1, 17, dtype=FP32)[None], ROW
    result = run(backend, nvkern.scaled_mm, EXAMPLE_A, EXAMPLE_B, *scaling)
    assert (result.dtype, result[:, :4].tolist()) == (BF16, [[2, 0, -6, 4], [-2, 4, -12, 0]])


def test_the_worked_example_with_block_scales(backend):
    scaling = np.float32([[1, 2]]), BLOCK, np.float32([[3, 5, np.nan, np.nan]]).T, TILE
    result = run(backend, nvkern.scaled_mm, np.ones((1, 256), E4M3), np.ones((16, 256), E4M3).T, *scaling)
    assert result.tolist() == [[1664] * 16]


@pytest.mark.parametrize(("adds", "dtype"), [(None, FP32), ("bias", BF16), ("bias", FP16)], ids=str)
@pytest.mark.parametrize("name", ["fp8-tensor-tensor", "fp8-row-row", "fp8-e5m2-e4m3", "fp8-e4m3-e5m2"])
def test_the_reference_agrees_with_torch(name, adds, dtype):
    call = random_case(name, 9, 48, 80, adds, dtype=dtype).bind(BACKENDS["torch-cpu"])
    result = call()
    operands = (call.keywords[key] for key in ("mat_a", "mat_b", "scale_a", "scale_b"))
    theirs = torch._scaled_mm(*operands, out_dtype=torch.float32)
    theirs += call.keywords["bias"].float() if adds else 0
    torch.testing.assert_close(result.float(), theirs, rtol=torch.finfo(result.dtype).eps, atol=1e-4)


@pytest.mark.parametrize("adds", ["bias", "input", "in_place"])
@pytest.mark.parametrize("name", ["fp8-1x128-128x128", "nvfp4-global"])
def test_in_each_framework(framework, name, adds):
    case = random_case(name, 37, 144, 160, adds)
    call = case.bind(framework)
    if adds == "in_place" and not framework.writable:
        return refused(call, "read-only")
    result = call()
    assert type(result) is type(call.keywords["mat_a" if adds == "bias" else "mat1"])
    assert (result is call.keywords.get("input")) == (adds == "in_place")
    case.check(framework, framework.get(result))
    if adds == "input":
        np.testing.assert_array_equal(bits(framework.get(call.keywords["input"])), bits(case.input))


def test_every_spelling_of_a_call_gives_the_same_bits():
    theirs = torch.nn.functional
    call = random_case("mxfp4-swizzled", 5, 32, 64, "bias").bind(BACKENDS["torch-cpu"])
    given = call.keywords
    spellings = [
        {"scale_recipe_a": theirs.ScalingType.BlockWise1x32, "swizzle_b": theirs.SwizzleType.SWIZZLE_32_4_4},
        {key: [given[key]] for key in ("scale_a", "scale_recipe_a", "swizzle_a", "scale_b")},
        {key: given[key].view(torch.float4_e2m1fn_x2) for key in ("mat_a", "mat_b")},
        {"scale_a": given["scale_a"].view(torch.uint8).view(32, 16)},
        {"bias": given["bias"][None]},
        {"use_fast_accum": True},
        *({"output_dtype": dtype} for dtype in (torch.bfloat16, ml_dtypes.bfloat16, "bfloat16")),
        *({"contraction_dim": dims} for dims in ([], [1, 0], *itertools.product((1, -1), (0, -2)))),
    ]
    assert [list(spelling) for spelling in spellings if not torch.equal(call(**spelling), call())] == []


def test_an_output_dtype_of_none_is_that_of_a(backend):
    case = random_case("fp8-e5m2-e4m3", 5, 32, 64, dtype=E5M2)
    case.check(backend, case.run(backend, output_dtype=None))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_an_fp8_result_saturates(backend, dtype):
    a, scale = np.repeat([[448], [-448]], 16, axis=1).astype(E4M3), np.ones(1, FP32)
    arguments = a, np.full((16, 16), 448, E4M3).T, scale, TENSOR, scale, TENSOR
    largest = float(ml_dtypes.finfo(dtype).max)
    assert run(backend, nvkern.scaled_mm, *arguments, output_dtype=dtype).tolist() == [[largest] * 16, [-largest] * 16]


@pytest.mark.parametrize("m", [5, 150])
@pytest.mark.parametrize("side", "ab")
def test_the_two_sides_may_have_different_swizzles(backend, side, m):
    case = random_case("mxfp8-plain", m, 144, 208)
    scale = swizzled(getattr(case, side).scale)
    check_every_plan(case, backend, **{f"scale_{side}": scale, f"swizzle_{side}": SWIZZLED})


@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize("name", ["fp8-row-row", "fp8-1x128-1x128"])
def test_broadcast_scales_are_taken(backend, name, m):
    case = random_case(name, m, 272, 272)
    case.a.scale, case.b.scale = (np.broadcast_to(each.scale[:1].copy(), each.scale.shape) for each in (case.a, case.b))
    check_every_plan(case, backend, scale_a=case.a.scale, scale_b=case.b.scale.T if "row" in name else case.b.scale)


def test_tokens_and_an_input_in_another_layout_are_taken(backend):
    case = random_case("fp8-row-row", 20, 48, 80, "input")
    case.check(backend, case.run(backend, mat1=placed(case.a.data, None, 1), input=np.asfortranarray(case.input)))


@pytest.mark.parametrize("layout", ["dense", "padded", "odd"])
@pytest.mark.parametrize("name", ["fp8-1x128-128x128", "fp8-128x128-1x128"])
def test_128x128_scales_for_k_of_640_with_and_without_their_padding(backend, name, layout):
    check_every_plan(random_case(name, 640, 640, 640, layout=layout), backend)


def test_row_scales_end_with_the_last_row(backend):
    check_every_plan(random_case("fp8-row-row", 8352, 32, 32), backend)


@pytest.mark.parametrize("m", [1, 40, 300])
@pytest.mark.parametrize("name", ["fp8-tensor-tensor", "fast-row-row", "fp8-1x128-128x128"])
def test_a_sum_past_fp16_is_scaled_before_it_is_rounded(backend, name, m):
    case = random_case(name, m, 32, 128, dtype=FP16)
    for operand in case.a, case.b:
        operand.data[...], operand.scale[...] = 448, 1 / 448
    assert (case.run(backend) == 128).all()


@pytest.mark.parametrize("m", [5, 40, 300])
def test_the_input_joins_before_the_one_rounding(backend, m):
    """The product is 257, which bf16 lacks."""
    case = random_case("fp8-tensor-tensor", m, 32, 32, "in_place")
    for operand in case.a, case.b:
        operand.data[...], operand.scale[...] = 0, 1
        operand.data[:, :2] = 16, 1
    case.input[...] = -256
    assert (case.run(backend) == 1).all()


@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize("adds", ["input", "in_place"])
def test_with_beta_of_zero_the_input_is_not_read(backend, adds, m):
    case = random_case("fp8-row-row", m, 48, 80, adds)
    case.beta = 0.0
    check_every_plan(case, backend, input=np.full((m, 48), np.nan, BF16))


@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize("name", ["fp8-row-row", "fp8-1x128-128x128", "nvfp4-global"])
@pytest.mark.parametrize(("k", "alpha"), [(64, 0), (0, 1)])
def test_with_alpha_or_k_of_zero_the_result_is_beta_times_the_input(backend, name, k, alpha, m):
    case = random_case(name, m, 48, k, "input")
    for array in case.a.scale, case.b.scale, *case.global_scales:
        array[...] = np.nan
    case.a.data.view(np.uint8)[...] = 0xFF
    np.testing.assert_array_equal(case.run(backend, alpha=alpha, beta=-2).astype(FP32), -2 * case.input.astype(FP32))
    case.input[...] = np.nan
    assert (case.run(backend, alpha=alpha, beta=0) == 0).all()


@pytest.mark.parametrize("name", ["fp8-tensor-tensor", "mxfp8-swizzled"])
def test_k_of_zero_keeps_the_bias(backend, name):
    case = random_case(name, 20, 48, 0, "bias")
    case.a.scale[...] = np.nan
    np.testing.assert_array_equal(bits(case.run(backend)), np.tile(bits(case.bias), (20, 1)))
    assert (case.run(backend, bias=None) == 0).all()


def test_n_of_zero_gives_an_empty_result(backend):
    assert random_case("fp8-row-row", 5, 0, 32).run(backend).shape == (5, 0)


def test_a_repeated_call_follows_its_alpha_and_beta(backend):
    case = random_case("fp8-row-row", 5, 48, 80, "input")
    call = case.bind(backend)
    for case.alpha, case.beta in (1, 1), (0, 2), (-0.5, 0), (3, np.float32(0.25)):
        case.check(backend, backend.get(call(alpha=case.alpha, beta=case.beta)))


def positive_sum(name, m, k):
    case = random_case(name, m, 128, k, dtype=FP32)
    for operand in case.a, case.b:
        operand.data.view(np.uint8)[...] &= 0x7F
    case.same_signs = True
    return case


@pytest.mark.parametrize("m", [16, 272])
@pytest.mark.parametrize(
    ("name", "k"),
    [*(("fp8-tensor-tensor", k) for k in (128, 1024, 4096, 16384)), ("fast-row-row", 128), ("fast-row-row", 1024)],
)
def test_a_positive_sum_is_within_the_allowance(gpu, name, k, m):
    """The allowance of a longer fast sum would hide a lost step, so the next test takes those."""
    check_every_plan(positive_sum(name, m, k), gpu)


@pytest.mark.parametrize("m", [16, 272])
@pytest.mark.parametrize("k", [4096, 16384])
@pytest.mark.parametrize("name", ["fp8-tensor-tensor", "fast-row-row"])
def test_a_long_sum_of_ones_loses_no_product(backend, name, k, m):
    """An eighth of the products are 1 and the rest 0. So each sum stays below 2^12, and has nothing to truncate."""
    case, rng = random_case(name, m, 128, k, dtype=FP32), np.random.default_rng(k)
    for operand, share in (case.a, 1 / 2), (case.b, 1 / 4):
        operand.data[...] = (rng.random(operand.data.shape) < share).astype(FP32)
    case.short_sums = True
    check_every_plan(case, backend)


@pytest.mark.parametrize(
    ("name", "m", "arch", "expected"),
    [
        ("fp8-row-row", 300, "sm_90a", "promoted"),
        ("fp8-1x128-128x128", 300, "sm_90a", "promoted"),
        ("fast-e5m2-e4m3", 300, "sm_90a", "fast"),
        ("fast-row-row", 1, "sm_89", "fp32"),
        ("fp8-row-row", 300, "sm_80", "fp32"),
        ("fp8-row-row", 300, "sm_89", "promoted"),
        ("mxfp8-swizzled", 300, "sm_90a", "fp32"),
        ("layer-bf16", 300, "sm_90a", "fp32"),
    ],
)
def test_only_fp8_instructions_get_the_allowance_of_a_narrow_sum(name, m, arch, expected):
    case = random_case(name, m, 256, 256)
    assert case.accumulation(case.default_plan(TYPICAL[arch]), TYPICAL[arch]) == expected


def with_extreme_scales(name, m, adds, size_a, size_b):
    """Its sums reach the thousands, so they overflow if they meet the large scale before the small one."""
    case = random_case(name, m, 48, 256, adds)
    for index, (operand, size) in enumerate([(case.a, size_a), (case.b, size_b)]):
        operand.scale[...] = operand.scale.astype(FP32) * 16
        (case.global_scales[index] if case.global_scales else operand.scale)[...] *= FP32.type(size)
    return case


EPILOGUE_SCALES = ["fp8-row-row", "fp8-tensor-tensor", "fp8-tensor-row", "fast-row-row", "nvfp4-global"]


@pytest.mark.parametrize("m", [5, 40, 300])
@pytest.mark.parametrize("sizes", [(1e36, 1e-30), (1e-30, 1e36)], ids=str)
@pytest.mark.parametrize("adds", ["bias", "input"])
@pytest.mark.parametrize("name", [*EPILOGUE_SCALES, "tgv-nvfp4-lists", "fp8-1x128-128x128", "fp8-row-1x128"])
def test_a_huge_and_a_tiny_scale_cancel_in_either_order(backend, name, adds, sizes, m):
    check_every_plan(with_extreme_scales(name, m, adds, *sizes), backend)


@pytest.mark.parametrize("m", [5, 40, 300])
@pytest.mark.parametrize(
    "sizes",
    [*itertools.permutations((1e36, 1e-30, 1e3)), (1e36, 1e-30, 1e-30), (1e-30, 1e36, 1e-30), (1e-30, 1e-30, 1e36)],
    ids=str,
)
@pytest.mark.parametrize("name", EPILOGUE_SCALES)
def test_alpha_and_two_scales_cancel_in_any_order(backend, name, sizes, m):
    """The product of some two of them is beyond fp32, and that of all three is not."""
    case = with_extreme_scales(name, m, "input", *sizes[:2])
    case.alpha, case.beta = sizes[2], 0.0
    check_every_plan(case, backend)


@pytest.mark.parametrize("m", [16, 64, 272])
def test_a_long_positive_sum_is_as_exact_as_torchs(gpu, m):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the comparison is with cuBLASLt on Hopper")
    case = positive_sum("fp8-tensor-tensor", m, 16384)
    call, exact = case.bind(gpu), case.expectation("cuda").value
    operands = (call.keywords[key] for key in ("mat_a", "mat_b", "scale_a", "scale_b"))
    results = call(), torch._scaled_mm(*operands, out_dtype=torch.float32, use_fast_accum=False)
    ours, theirs = ((result / exact - 1).abs().mean().item() for result in results)
    assert ours <= theirs + 2.0**-23  # the same sums, scaled in another order, may differ by an ulp


def test_swiglus_outputs_go_in_as_they_are(backend):
    case = random_case("fp8-1x128-128x128", 20, 144, 208)
    x = np.random.default_rng(0).standard_normal((20, 416)).astype(BF16)
    data, scale = nvkern.fused_weighted_swiglu_act_quant(backend.put(x))
    case.a.data, case.a.scale = backend.get(data), backend.get(scale)
    case.check(backend, backend.get(case.bind(backend)(mat_a=data, scale_a=scale)))


ONE = np.ones(1, FP32)
# Each changes a good call with M = 4, N = 256 and K = 256.
REFUSALS = {
    "fp8-tensor-tensor": [
        ({"mat_a": np.zeros((4, 256), BF16)}, "mat_a has dtype bfloat16; expected float8_e4m3fn or float8_e5m2"),
        ({"mat_a": np.zeros((4, 256), ml_dtypes.float4_e2m1fn)}, "mat_a is float4_e2m1fn...one value a byte"),
        ({"mat_b": np.zeros((256, 128), np.uint8).T}, "mat_b has dtype uint8...use float8_e4m3fn or float8_e5m2"),
        ({"mat_a": np.zeros((1, 4, 256), E4M3)}, "mat_a has shape (1, 4, 256); expected 2 dimensions"),
        ({"mat_a": np.zeros((4, 128), E4M3)}, "mat_a has shape (4, 128)...mat_b has shape (256, 256)"),
        ({"mat_b": np.zeros((256, 256), E4M3)}, "mat_b has...strides (256, 1); it must be column-major...transposed"),
        ({"mat_b": np.zeros((256, 264), E4M3)[:, 8:].T}, "mat_b has strides (1, 264)...multiple of 16 bytes"),
        ({"mat_b": np.zeros((24, 256), E4M3).T}, "mat_b has N = 24; use a multiple of 16"),
        ({"scale_a": np.ones(2, FP32)}, "scale_a has shape (2,); expected one element"),
        ({"scale_b": np.ones(1, BF16)}, "scale_b has dtype bfloat16; expected float32"),
        ({"scale_recipe_a": "TensorWise"}, "scale_recipe_a is 'TensorWise'; expected a ScalingType"),
        ({"scale_recipe_b": PLAIN}, "scale_recipe_b is...expected a ScalingType"),
        ({"scale_recipe_a": []}, "scale_recipe_a is []; expected one recipe"),
        ({"scale_a": [ONE, ONE]}, "scale_a is a list of two"),
        ({"scale_a": [ONE, ONE], "scale_recipe_a": [TENSOR] * 2}, "or [BlockWise1x16, TensorWise]"),
        ({"scale_recipe_b": MX}, "scale_recipe_a is TensorWise and scale_recipe_b is BlockWise1x32...FP8 takes"),
        ({"swizzle_a": SWIZZLED}, "swizzle_a is SWIZZLE_32_4_4; TensorWise...takes NO_SWIZZLE"),
        ({"swizzle_b": 1}, "swizzle_b is 1; expected a SwizzleType"),
        ({"output_dtype": np.float64}, "output_dtype is float64; expected bfloat16"),
        ({"output_dtype": "half precision"}, "output_dtype is 'half precision'"),
        ({"bias": np.zeros(256, FP16)}, "bias has dtype float16; expected bfloat16"),
        ({"bias": np.zeros(255, BF16)}, "bias has shape (255,); expected (256,)"),
        ({"bias": np.zeros(256, BF16), "output_dtype": FP32}, "bias does not go with output_dtype float32"),
        ({"bias": np.zeros(256, FP32), "output_dtype": E4M3}, "bias has dtype float32; expected bfloat16 or float16"),
        ({"contraction_dim": (0, 1)}, "contraction_dim is (0, 1); expected () or (1, 0)"),
        ({"contraction_dim": (1,)}, "contraction_dim is (1,)"),
        ({"contraction_dim": 1}, "contraction_dim is 1"),
        ({"use_fast_accum": "no"}, "use_fast_accum is 'no'; expected True or False"),
        ({"out": np.zeros((4, 256), FP16)}, "out is float16 (4, 256); expected bfloat16 (4, 256)"),
    ],
    "fp8-e5m2-e4m3": [({"mat_b": np.zeros((256, 256), E5M2).T}, "mat_b has dtype float8_e5m2...use float8_e4m3fn")],
    "fp8-row-row": [
        ({"scale_a": np.ones(4, FP32)}, "scale_a has shape (4,); expected (4, 1)"),
        ({"scale_b": np.ones((256, 1), FP32)}, "scale_b has shape (256, 1); expected (1, 256)"),
        ({"output_dtype": E4M3}, "output_dtype is float8_e4m3fn...FP8 with TensorWise"),
        ({"output_dtype": None}, "output_dtype is float8_e4m3fn...FP8 with TensorWise"),
    ],
    "fp8-1x128-128x128": [
        ({"mat_a": np.zeros((4, 256), E5M2)}, "the 128 recipes take only float8_e4m3fn"),
        ({"scale_a": np.ones((2, 4), FP32)}, "scale_a has shape (2, 4); expected (4, 2)"),
        ({"scale_a": np.ones((4, 2), E8M0)}, "scale_a has dtype float8_e8m0fnu; expected float32"),
        ({"scale_b": np.ones((2, 2), FP32)}, "scale_b has shape (2, 2) and strides (2, 1)...stride 1 along K....T"),
        ({"scale_b": np.ones((4, 2), FP32)}, "scale_b has shape (4, 2) and strides (2, 1)...stride 1 along K"),
        ({"scale_b": np.ones((2, 3), FP32).T}, "scale_b has shape (3, 2)...takes (2, 2)"),
        ({"swizzle_b": MN_K4}, "swizzle_b is SWIZZLE_MN_K4; BlockWise128x128...takes NO_SWIZZLE"),
    ],
    "mxfp8-swizzled": [
        ({"swizzle_a": None}, "swizzle_a is None...takes NO_SWIZZLE or SWIZZLE_32_4_4"),
        ({"swizzle_a": SwizzleType.SWIZZLE_32_8}, "swizzle_a is SWIZZLE_32_8...takes NO_SWIZZLE or SWIZZLE_32_4_4"),
        ({"swizzle_b": SwizzleType.SWIZZLE_128}, "swizzle_b is SWIZZLE_128...takes NO_SWIZZLE or SWIZZLE_32_4_4"),
        ({"swizzle_a": PLAIN}, "scale_a has shape (1024,); with NO_SWIZZLE, expected (4, 8)"),
        ({"swizzle_a": MN_K4}, "scale_a has 1024 elements; with SWIZZLE_MN_K4, expected 32"),
        ({"scale_a": np.ones((4, 8), E8M0)}, "scale_a has 32 elements...expected 1024...NO_SWIZZLE"),
        ({"scale_b": np.ones((8, 256), E8M0).T}, "scale_b has strides (1, 256)...contiguous"),
        ({"scale_b": np.ones(2048, E4M3)}, "scale_b has dtype float8_e4m3fn; expected float8_e8m0fnu or uint8"),
        ({"scale_recipe_a": NV, "scale_recipe_b": NV}, "BlockWise1x16, on float8_e4m3fn operands; FP8 takes"),
    ],
    "mxfp8-mn_k4-1x128": [
        ({"scale_b": np.ones((256, 2), FP32), "swizzle_b": None}, "scale_recipe_b is BlockWise1x128")
    ],
    "mxfp4-swizzled": [
        ({"mat_b": np.zeros((256, 256), E4M3).T}, "mat_b has dtype float8_e4m3fn...use float4_e2m1fn_x2 or uint8"),
        ({"scale_recipe_a": TENSOR, "scale_recipe_b": TENSOR}, "FP4 takes BlockWise1x32 or BlockWise1x16"),
        ({"scale_recipe_b": NV}, "BlockWise1x32 or BlockWise1x16 on both sides"),
        ({"swizzle_a": MN_K4}, "swizzle_a is SWIZZLE_MN_K4...takes NO_SWIZZLE or SWIZZLE_32_4_4"),
    ],
    "nvfp4-global": [
        ({"scale_a": [np.ones(2048, np.uint8), ONE]}, "scale_a has dtype uint8; expected float8_e4m3fn"),
        ({"scale_a": [np.ones(2048, E4M3), np.ones(2, FP32)]}, "scale_a[1] has shape (2,); expected one element"),
        ({"scale_a": [np.ones(2048, E4M3), None]}, "scale_a...one entry for each of the 2 recipes"),
        ({"scale_a": np.ones(2048, E4M3)}, "scale_a...one entry for each of the 2 recipes"),
        ({"scale_recipe_b": [TENSOR, NV]}, "scale_recipe_b is...[BlockWise1x16, TensorWise]"),
    ],
}


@pytest.mark.parametrize(
    ("name", "changes", "message"), [pytest.param(n, *r, id=r[1]) for n, each in REFUSALS.items() for r in each]
)
def test_refusals(name, changes, message):
    refused(random_case(name, 4, 256, 256).bind(HOST, **changes), message)


@pytest.mark.parametrize("adds", ["input", "in_place"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": np.zeros((1, 32), BF16)}, "input has shape (1, 32); expected (4, 32)"),
        ({"input": np.zeros(32, BF16)}, "input has shape (32,); expected (4, 32)"),
        ({"input": np.zeros((4, 32), E4M3)}, "input has dtype float8_e4m3fn; expected bfloat16 or float16 or float32"),
        ({"mat1": np.zeros((4, 64), FP16)}, "mat1 has dtype float16"),
        ({"mat2": np.zeros((64, 32), E4M3)}, "mat2 has...column-major"),
        ({"mat2": np.zeros((64, 32), E4M3), "alpha": 0}, "mat2 has...column-major"),
        ({"alpha": 1j}, "alpha is 1j; expected a real number"),
        ({"beta": "1"}, "beta is '1'; expected a real number"),
        ({"beta": 1e39}, "beta is 1e+39; expected a finite number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_of_addmm(adds, changes, message):
    case = random_case("fp8-row-row", 4, 32, 64, adds)
    refused(case.bind(HOST, **changes), message)
    case.check(HOST)


def test_an_input_that_cannot_be_written_is_refused_by_its_own_name():
    call = random_case("fp8-row-row", 4, 32, 64, "in_place").bind(HOST)
    frozen = np.zeros((4, 32), BF16)
    frozen.flags.writeable = False
    refused(functools.partial(call, input=frozen), "input is read-only")
    refused(functools.partial(call, input=np.zeros((32, 4), BF16).T), "input has strides (1, 4)...row-major")


def test_an_out_that_partly_overlaps_the_input_is_refused():
    memory = np.zeros((5, 32), BF16)
    call = random_case("fp8-row-row", 4, 32, 64, "input").bind(HOST, input=memory[:4], out=memory[1:])
    refused(call, "out overlaps input")


def test_a_scale_that_is_no_array_is_refused_by_its_own_name():
    case = random_case("nvfp4-global", 4, 32, 64)
    refused(case.bind(HOST, scale_a=[np.ones(512, E4M3), 0.5]), "scale_a...is a float", TypeError)
    refused(random_case("fp8-tensor-tensor", 4, 32, 64).bind(HOST, scale_b=0.5), "scale_b is a float", TypeError)

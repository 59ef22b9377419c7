"""e5m2, a caller's scale, the amax for delayed scaling, and aligned rows."""

import numpy as np
import pytest

import nvkern
from nvkern import dequantize, quantize
from nvkern.core.plan import check
from nvkern.core.preparation import rehearsal
from nvkern.ops.quant.quantized_formats import FORMATS
from nvkern.reference.formats import decode_elements, widen
from nvkern.runtime.gpu import TYPICAL
from nvkern.tuning.tokens import resized
from tests.support.backends import BACKENDS
from tests.support.launches import check_launch
from tests.support.quantizing import BF16, E4M3, E5M2, FP32, assert_same, check_bytes, codes_and_ties, flat, varied

TORCH = BACKENDS["torch-cpu"]
FP8_FORMATS = ["fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8"]
each_order = pytest.mark.parametrize("order", "CF")


def fp32(*values):
    return np.array(values, FP32)


@pytest.mark.parametrize(
    ("format", "block"),
    [("fp8_tensor", (256, 384)), ("fp8_row", (1, 384)), ("fp8_1x128", (1, 128)), ("fp8_128x128", (128, 128))],
)
def test_the_e5m2_reference_matches_torch(format, block):
    import torch

    x = varied((256, 384), FP32)
    blocks = TORCH.put(x).view(256 // block[0], block[0], -1, block[1])
    multiplier = torch.tensor(57344.0) / blocks.abs().amax((1, 3), keepdim=True)
    data, scale = quantize(x, format, dtype=torch.float8_e5m2)
    assert data.dtype == E5M2
    assert_same(data, TORCH.get((blocks * multiplier).view(256, 384).to(torch.float8_e5m2)))
    assert_same(scale.ravel(), multiplier.reciprocal().numpy().ravel())


def test_the_e5m2_reference_of_mxfp8_matches_torchao():
    import torch
    from torchao.prototype.mx_formats import mx_tensor as mx

    x = varied((64, 512))
    scale, data = mx.to_mx(TORCH.put(x), torch.float8_e5m2, 32, mx.ScaleCalculationMode.RCEIL)
    for ours, theirs in zip(quantize(x, "mxfp8", dtype=E5M2), [data, scale], strict=True):
        assert_same(ours, TORCH.get(theirs))


@each_order
@pytest.mark.parametrize("format", FP8_FORMATS)
def test_e5m2_comes_back_within_half_a_step_and_keeps_nan(backend, format, order):
    x = varied((130, 272)).copy(order)
    x[1, 3], x[2, 200] = np.nan, -np.inf
    values = dequantize(*check_bytes(backend, x, format, dtype="float8_e5m2"), format)
    assert np.isnan(values[~np.isfinite(x)]).all()
    np.testing.assert_allclose(values[3:], widen(x[3:]), rtol=2**-3, atol=2**-24)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_under_a_scale_of_one_every_code_and_tie_rounds_as_in_torch(backend, dtype):
    import torch

    x = codes_and_ties(widen(np.arange(256, dtype=np.uint8).view(dtype)))[None]
    data, _ = check_bytes(backend, x, "fp8_tensor", dtype=dtype, scale=fp32(1))
    assert_same(data, TORCH.get(TORCH.put(x).to(getattr(torch, dtype.name))))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_the_reference_with_a_given_scale_matches_torchao(dtype):
    import torch
    from torchao.float8.float8_utils import to_fp8_saturated

    x, scale = varied((64, 512)), fp32(0.01 if dtype == E4M3 else 1e-4)  # the largest values saturate
    theirs = to_fp8_saturated(TORCH.put(x).float() * TORCH.put(scale).reciprocal(), getattr(torch, dtype.name))
    data, used = quantize(x, "fp8_tensor", dtype=dtype, scale=scale)
    assert_same(data, TORCH.get(theirs))
    assert_same(used, scale)


def test_the_reference_with_a_given_global_scale_matches_torchao():
    from torchao.prototype.mx_formats import nvfp4_tensor as nvfp4

    x, given = varied((64, 512), FP32), fp32(0.003)  # the largest blocks saturate
    scale, data = nvfp4.nvfp4_quantize(TORCH.put(x), 16, TORCH.put(given)[0])
    expected = [TORCH.get(data), TORCH.get(scale), given]
    for ours, theirs in zip(flat(quantize(x, "nvfp4", scale=given)), expected, strict=True):
        assert_same(ours, theirs)


@each_order
@pytest.mark.parametrize(("format", "least"), [("fp8_tensor", 2**-126), ("nvfp4", 2**-90)])
def test_each_matrix_of_a_stack_has_its_own_scale_however_odd(backend, format, least, order):
    given = fp32(0.02, 0, 1e-42, 1e30, -1, np.inf, np.nan)
    x = varied((7 * 8, 48), FP32).reshape(7, 8, 48)
    x[:, 0, :3] = 3e38, -3e38, 0
    x = x if order == "C" else x.swapaxes(1, 2).copy().swapaxes(1, 2)
    data, *scales = check_bytes(backend, x, format, scale=given)
    assert_same(scales[-1].ravel(), fp32(0.02, least, least, 1e30, np.nan, np.nan, np.nan))
    largest = 448 if format == "fp8_tensor" else 6
    assert decode_elements(data[:4, 0])[:, :3].tolist() == [[largest, -largest, 0]] * 4
    assert np.isnan(dequantize(data, scales if format == "nvfp4" else scales[0], format)[4:]).all()


@each_order
@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("shape", [(3, 5), (264, 1162), (2, 72, 272), (0, 16)])
def test_the_amax_is_that_of_the_finite_values(backend, shape, is_given, order):
    x = varied((np.prod(shape[:-1]), shape[-1])).reshape(shape)
    expected = np.abs(x.astype(FP32)).max((-2, -1), initial=0)[..., None] + (100 if x.size else 0)
    if x.size:
        expected = expected.astype(BF16).astype(FP32)
        x[..., -1, -1:], x[..., 0, 0], x[..., 1, 1] = -expected, np.inf, np.nan
    x = x if order == "C" else x.swapaxes(-1, -2).copy().swapaxes(-1, -2)
    scale = np.full(expected.shape, 0.01, FP32) if is_given else None
    data, used, amax = check_bytes(backend, x, "fp8_tensor", scale=scale, return_amax=True)
    assert_same(amax, expected)
    for with_amax, without in zip((data, used), quantize(x, "fp8_tensor", scale=scale), strict=True):
        assert_same(with_amax, without)


def test_a_repeated_call_reads_its_scale_anew_and_may_write_it_in_place(strided):
    x, scale, data = strided.put(np.full((4, 32), 3, BF16)), strided.put(fp32(1)), strided.poisoned((4, 32), E4M3)
    for value in 1, 0.5, 0.25:
        scale[...] = value
        quantize(x, "fp8_tensor", scale=scale, out=(data, scale))
        assert (widen(strided.get(data)) == 3 / value).all() and strided.get(scale) == value


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_scale_in_each_framework(framework, shape):
    x, scale = varied((5, 64)), np.full(shape, 0.01, FP32)
    results = quantize(framework.put(x), "fp8_tensor", dtype=E5M2, scale=framework.put(scale), return_amax=True)
    expected = quantize(x, "fp8_tensor", dtype=E5M2, scale=scale, return_amax=True)
    for result, wanted in zip(results, expected, strict=True):
        assert_same(framework.get(result), wanted)


@pytest.mark.parametrize("shape", [(5, 250), (1, 2), (2, 3, 34), (3, 256), (0, 6)])
@pytest.mark.parametrize("format", ["fp8_1x128", "mxfp4"])
def test_aligned_rows_hold_the_same_bytes(strided, format, shape):
    x = varied((np.prod(shape[:-1]), shape[-1])).reshape(shape)
    data, scale = quantize(strided.put(x), format, align_rows=True)
    strides = data.stride() if strided.module == "torch" else data.strides
    assert not x.size or all(stride % 16 == 0 for stride in strides[:-1])
    assert_same(strided.get(dequantize(data, scale, format)), dequantize(*quantize(x, format), format))


def test_a_weight_gradient_over_250_tokens(backend):
    dy, x, tensor = varied((250, 48)), varied((250, 32), seed=1), nvkern.ScalingType.TensorWise
    a, scale_a = quantize(backend.put(dy).T, "fp8_tensor", dtype=E5M2, align_rows=True)
    b, scale_b = quantize(backend.put(x).T, "fp8_tensor", align_rows=True)
    result = backend.get(nvkern.scaled_mm(a, b.T, scale_a, tensor, scale_b, tensor, output_dtype=FP32))
    left, right = (widen(backend.get(data)) * backend.get(scale) for data, scale in [(a, scale_a), (b, scale_b)])
    assert (np.abs(result - left @ right.T) <= 2**-10 * (np.abs(left) @ np.abs(right).T)).all()


def test_an_array_that_has_no_strides_cannot_have_aligned_rows():
    with pytest.raises(ValueError, match="align_rows needs NumPy, CuPy or torch arrays"):
        quantize(BACKENDS["jax-cpu"].put(varied((4, 250))), "fp8_row", align_rows=True)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@each_order
@pytest.mark.parametrize(
    ("format", "is_given", "return_amax", "reads"),
    [
        ("fp8_tensor", True, False, 1),
        ("fp8_tensor", True, True, 1),
        ("fp8_tensor", False, True, 2),
        ("nvfp4", True, False, 1),
    ],
)
def test_with_a_given_scale_x_is_read_once(format, is_given, return_amax, reads, order, arch):
    with rehearsal() as made:
        x, scale = np.empty((520, 4100), BF16, order), fp32(1) if is_given else None
        quantize(x, format, scale=scale, return_amax=return_amax, align_rows=True)
    (signature, _), gpu = made[0], TYPICAL[arch]
    arguments, op = check(signature).arguments, signature.op
    plans = list(op.choose(arguments, gpu))
    assert {launch.variant for launch in plans[0].launches} <= {*op.variants(gpu)}
    for plan in plans:
        assert [launch.params["x"]["data"].array for launch in plan.launches] == ["x"] * reads + [
            "partials"
        ] * return_amax
        for launch in plan.launches:
            check_launch(launch, gpu, op, arguments, plan.scratch)
    assert check(resized(signature, 77)).outputs[0].rows_aligned(16)


@pytest.mark.parametrize("format", FORMATS)
def test_defaults_that_are_spelled_out_share_a_plan(format):
    x, dtype = np.empty((4, 64), BF16), E4M3 if format in FP8_FORMATS else None
    with rehearsal() as made:
        quantize(x, format)
        quantize(x, format, dtype=dtype, return_amax=0, align_rows=np.False_)
    assert made[0] == made[1]


X = np.zeros((4, 64), BF16)


@pytest.mark.parametrize(
    ("x", "format", "options", "message"),
    [
        (X, "fp8_row", {"dtype": "bfloat16"}, "dtype is bfloat16; expected float8_e4m3fn or float8_e5m2"),
        (X, "fp8_row", {"dtype": "e5m2"}, "dtype is 'e5m2'; expected"),
        (X, "int4", {"dtype": E5M2}, "dtype is float8_e5m2, but int4 has 4-bit elements"),
        (X, "fp8_row", {"scale": fp32(1)}, "scale was given, but fp8_row has no .*only fp8_tensor and nvfp4"),
        (X, "fp8_tensor", {"scale": np.ones(1)}, "scale has dtype float64; expected float32"),
        (X, "nvfp4", {"scale": fp32(1, 1)}, r"scale has shape \(2,\); expected \(1,\)"),
        (X.reshape(2, 2, 64), "fp8_tensor", {"scale": fp32(1)}, r"scale has shape \(1,\); expected \(2, 1\) or \(2,\)"),
        (X, "nvfp4", {"return_amax": True}, "return_amax is True, but format is nvfp4"),
        (X, "fp8_tensor", {"return_amax": None}, "return_amax is None; expected True or False"),
        (
            X,
            "fp8_tensor",
            {"return_amax": True, "out": (X, X)},
            r"out must be a tuple of 3 arrays: \(data, scale, amax\)",
        ),
        (X, "fp8_row", {"align_rows": 16}, "align_rows is 16; expected True or False"),
        (X, "fp8_row", {"align_rows": True, "out": (X, X)}, "align_rows is True, but out has its own strides"),
        (
            X,
            "fp8_row",
            {"dtype": E5M2, "out": quantize(X, "fp8_row")},
            r"out\[0\] is float8_e4m3fn .*; expected float8_e5m2",
        ),
    ],
)
def test_refusals(x, format, options, message):
    with pytest.raises(ValueError, match=message):
        quantize(x, format, **options)


@pytest.mark.parametrize("scale", [0.5, np.float32(0.5)])
def test_a_number_is_no_scale(scale):
    with pytest.raises(TypeError, match=r"^scale is the number 0\.5; expected an array"):
        quantize(X, "fp8_tensor", scale=scale)

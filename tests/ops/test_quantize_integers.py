"""What is special to "int4" and "uint4". test_quantize.py has what they share with the other formats."""

import numpy as np
import pytest

from nvkern import dequantize, quantize
from nvkern.core.preparation import rehearsal
from nvkern.ops.quant.quantize import QUANTIZE, QUANTIZE_UINT4
from nvkern.reference import pieces
from nvkern.reference.formats import unpack_nibbles, widen
from tests.support.backends import BACKENDS, bits
from tests.support.forcing import on_every_plan
from tests.support.guarded import Guarded, with_margins
from tests.support.quantizing import BF16, FP16, FP32, assert_same, embedded, flat, nested, normal, varied

each_format = pytest.mark.parametrize("format", ["int4", "uint4"])
each_type = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
TORCH = BACKENDS["torch-cpu"]


def run(backend, x, format, group_size=None):
    """Quantise into poisoned outputs, and check that the bytes are the reference's."""
    expected = flat(quantize(x, format, group_size=group_size))
    out = [Guarded(backend, with_margins(each.shape, each.dtype)) for each in expected]
    quantize(backend.put(x), format, group_size=group_size, out=nested([each.array for each in out]))
    for result, wanted in zip(out, expected, strict=True):
        assert_same(result.result(), wanted)
    return expected


@each_format
@each_type
@pytest.mark.parametrize("group_size", [32, 128, 768])
def test_the_reference_matches_compressed_tensors(format, dtype, group_size):
    """It computes in the type that it is given, so it gets fp32. It counts codes and zero points from -8."""
    import torch
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle import forward
    from compressed_tensors.quantization.utils import calculate_qparams

    x = varied((16, 768), dtype)
    x[0], x[1] = np.abs(x[0]), -np.abs(x[1])
    data, scale, *zero_point = flat(quantize(x, format, group_size=group_size))
    rule = QuantizationArgs(num_bits=4, symmetric=format == "int4", strategy="group", group_size=group_size)
    wide = TORCH.put(x).float()
    their_scale, their_zero = calculate_qparams(*wide.view(16, -1, group_size).aminmax(dim=2), rule)
    assert_same(scale, their_scale.numpy().astype(dtype))
    zero = zero_point[0].astype(np.int8) - 8 if zero_point else np.zeros(scale.shape, np.int8)
    assert np.abs(zero - their_zero.numpy()).max() <= (dtype != FP32)  # its own come from a scale that was not rounded

    stored = TORCH.put(scale).float(), torch.from_numpy(zero)
    their_codes = forward.quantize(wide, *stored, rule).numpy()
    # It adds the zero point before it rounds, which sends a tie the other way if that is odd.
    is_tie = np.abs(widen(x) / widen(scale).repeat(group_size, 1) % 1 - 0.5) < 1e-6
    distance = np.abs(unpack_nibbles(data) - (their_codes + 8))
    assert (distance <= (is_tie & (format == "uint4"))).all()
    values = forward.dequantize(torch.from_numpy(unpack_nibbles(data) - np.float32(8)), *stored, rule)
    np.testing.assert_array_equal(
        dequantize(*nested([data, scale, *zero_point]), format, group_size=group_size), values
    )


def test_worked_examples(backend):
    x = np.array([[15, -15, 1, 3, -3, 0, 5, -4.5]], BF16)
    data, scale = run(backend, x, "int4")
    assert (unpack_nibbles(data).tolist(), scale.item()) == ([[15, 0, 8, 10, 6, 8, 10, 6]], 2)
    data, scale, zero_point = run(backend, np.array([[-3, 12, 0.5, 1.5], [2, 30, 7, 9]], BF16), "uint4")
    assert unpack_nibbles(data).tolist() == [[0, 15, 3, 5], [1, 15, 4, 4]]
    assert (scale.ravel().tolist(), zero_point.ravel().tolist()) == ([1, 2], [3, 0])


@each_format
@each_type
@pytest.mark.parametrize(
    ("columns", "group_size"),
    [(416, 32), (416, 64), (416, 256), (1162, 384), (1162, 1162), (96, 96), (34, 34), (34, 32), (64, 2**30)],
)
def test_values_come_back_within_about_half_a_step(backend, format, dtype, columns, group_size):
    x = varied((5, columns), dtype)
    x[2, 7] = 0
    results = run(backend, embedded(x, 16, 16), format, group_size)
    values = dequantize(*nested([backend.put(each) for each in results]), format, group_size=group_size)
    values, steps = backend.get(values), widen(results[1])[:, np.arange(columns) // group_size]
    assert (np.abs(values - widen(x)) <= 0.56 * steps).all() and values[2, 7] == 0


@each_format
@pytest.mark.parametrize(
    ("columns", "group_size"), [(70000, 70000), (70002, 40960), (2192, 256), (1040, 384), (642, 642)]
)
def test_long_groups_on_every_plan(gpu, format, columns, group_size):
    x = normal((3, columns))
    x[0, 0], x[1, columns // 2], x[2, -1], x[2, -2] = 100, -200, 300, -50
    on_every_plan(QUANTIZE if format == "int4" else QUANTIZE_UINT4, lambda: run(gpu, x, format, group_size))


@each_format
@pytest.mark.parametrize("group_size", [32, 384, 1162])
def test_a_group_may_lie_across_the_pieces_of_the_reference(format, group_size, monkeypatch):
    def results():
        data, scale = quantize(varied((5, 1162)), format, group_size=group_size)
        return *flat((data, scale)), dequantize(data, scale, format, group_size=group_size)

    whole = results()
    monkeypatch.setattr(pieces, "ELEMENTS", 256)
    for result, expected in zip(results(), whole, strict=True):
        assert_same(result, expected)


@each_format
@each_type
@pytest.mark.parametrize("group_size", [32, 256])
def test_zeros_extremes_nan_and_infinity(backend, format, dtype, group_size):
    import ml_dtypes

    limits, x = ml_dtypes.finfo(dtype), np.zeros((7, 256), dtype)
    x[1:, 0] = limits.smallest_subnormal, limits.max, np.nan, np.inf, -np.inf, -0.0
    x[2, 1] = -limits.max
    data, scale, *zero_point = run(backend, x, format, group_size)
    assert widen(scale[[0, 1, 6], 0]).tolist() == [2.0**-24 if dtype == FP16 else 2.0**-126] * 3
    assert np.isfinite(widen(scale[2, 0])) and np.isnan(scale[3:6, 0].astype(FP32)).all()
    assert not data[3:6, : group_size // 2].any() and not any(each[3:6].any() for each in zero_point)


@each_type
def test_dequantize_is_exact_for_every_code_and_zero_point(backend, dtype):
    data = np.tile(np.arange(256, dtype=np.uint8), (16, 1))
    scale, zero_point = varied((16, 16), dtype), bits(data[0]).reshape(16, 16)
    codes, steps = widen(np.stack([data % 16, data // 16], axis=2).reshape(16, 512)), widen(scale).repeat(32, 1)
    put = [backend.put(embedded(each, 1, 2)) for each in (data, scale, zero_point)]
    assert_same(backend.get(dequantize(*put[:2], "int4", group_size=32)), ((codes - 8) * steps).astype(FP32))
    values = dequantize(put[0], put[1:], "uint4", group_size=32)
    assert_same(backend.get(values), ((codes - zero_point.repeat(32, 1)) * steps).astype(FP32))


@each_format
@pytest.mark.parametrize("group_size", [None, 64, 512])
def test_torch_compile_of_a_stack(format, group_size):
    import torch

    import nvkern.torch  # noqa: F401

    def round_trip(x):
        data, scale = quantize(x, format, group_size=group_size)
        return *flat((data, scale)), dequantize(data, scale, format, group_size=group_size)

    torch.compiler.reset()
    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True)
    for shape in (2, 5, 512), (3, 7, 512):
        x = TORCH.put(normal(shape))
        assert all(map(torch.equal, compiled(x), round_trip(x)))


X = np.zeros((4, 256), BF16)
DATA, SCALE, ZEROS = np.zeros((4, 128), np.uint8), np.ones((4, 2), FP16), np.zeros((4, 2), np.uint8)


def test_the_default_group_size_is_the_same_call_as_128():
    with rehearsal() as made:
        quantize(X, "int4"), quantize(X, "int4", group_size=128)
    assert made[0] == made[1]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: quantize(X, "int4", group_size=96),
            "group_size is 96; expected 32, 64, a multiple of 128, or K, .* 256",
        ),
        (lambda: quantize(X, "int4", group_size=-1), "group_size is -1"),
        (lambda: quantize(X, "int4", group_size=32.0), "group_size is 32.0; expected an integer"),
        (lambda: quantize(X, "mxfp4", group_size=32), "group_size is 32, but mxfp4 has fixed blocks"),
        (lambda: quantize(X, "int4", swizzle=True), "swizzle is True, but int4 has"),
        (lambda: quantize(X[:, :33], "uint4"), "x has 33 columns; uint4 packs two values a byte"),
        (lambda: quantize(X, "int4", out=(DATA, SCALE)), r"out\[1\] is float16 \(4, 2\); expected bfloat16"),
        (lambda: quantize(X, "uint4", out=(DATA, SCALE, ZEROS)), r"out must be \(data, \[scales, zero points\]\)"),
        (lambda: dequantize(DATA, SCALE, "int4", group_size=64), r"scale has shape \(4, 2\); expected \(4, 4\)"),
        (lambda: dequantize(DATA, SCALE, "int4", group_size=16), "group_size is 16"),
        (lambda: dequantize(DATA.view(np.int8), SCALE, "int4"), "data has dtype int8; expected uint8"),
        (lambda: dequantize(DATA, ZEROS, "int4"), "scale has dtype uint8; expected bfloat16 or float16 or float32"),
        (lambda: dequantize(DATA, SCALE, "uint4"), "scale must be a list of two arrays for uint4"),
        (lambda: dequantize(DATA, [SCALE, SCALE], "uint4"), r"scale\[1\] has dtype float16; expected uint8"),
        (lambda: dequantize(DATA, [SCALE, ZEROS.T], "uint4"), r"scale\[1\] has shape \(2, 4\); expected \(4, 2\)"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()

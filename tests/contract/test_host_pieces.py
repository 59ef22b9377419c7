"""The host path works in pieces: its memory stays small at any aspect ratio, and the cuts change no result."""

import tracemalloc

import numpy as np
import pytest

import nvkern
from nvkern.ops.quant.quantized_formats import FORMATS
from nvkern.reference import pieces
from tests.support import mhc_cases, op_calls, weight_cases
from tests.support.backends import BACKENDS, bits
from tests.support.gemm_cases import random_case
from tests.support.op_calls import assert_same_bits, flat
from tests.support.quantizing import BF16, normal, varied

HOST = BACKENDS["numpy"]
PIECE_BYTES = 6 * 2**20  # a float64 copy of any input below takes 16 MB or more
SHAPES = [(1, 2**21), (2**20, 2), (1024, 2048)]
LAYOUTS = [(format, False) for format in FORMATS] + [("nvfp4", True)]


def assert_lean(call, results=None):
    """Beside its results, which it makes and then copies, a call may hold only a few pieces."""
    tracemalloc.start()
    try:
        made = call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= 2 * sum(each.nbytes for each in flat(made if results is None else results())) + PIECE_BYTES
    return made


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("format", "swizzle"), LAYOUTS)
def test_memory_of_quantize_and_dequantize(format, swizzle, shape):
    x = np.ones(shape, BF16)
    data, scale = assert_lean(lambda: nvkern.quantize(x, format, swizzle=swizzle))
    assert_lean(lambda: nvkern.dequantize(data, scale, format, swizzle=swizzle))


@pytest.mark.parametrize("shape", [(128, 2**14), (2**19, 4)], ids=str)
def test_memory_of_swizzle_scales(shape):
    scale = np.ones(shape, np.uint8)
    assert_lean(lambda: nvkern.swizzle_scales(scale))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_memory_of_swiglu(shape):
    x, prob = np.ones(shape, BF16), np.ones(shape[0], np.float32)
    assert_lean(lambda: nvkern.fused_weighted_swiglu_act_quant(x, prob))


@pytest.mark.parametrize("sizes", [(1, 2048, 1024), (1, 16, 2**17), (2**15, 16, 64), (1500, 1504, 32)], ids=str)
@pytest.mark.parametrize(
    ("name", "adds"),
    [("dense-bf16", "bias"), ("layer-bf16", "bias"), ("fp8-row-128x128", "in_place"), ("nvfp4-global", None)],
)
def test_memory_of_the_gemms(name, adds, sizes):
    case = random_case(name, *sizes, adds)
    case.check(HOST, assert_lean(case.bind(HOST)))


@pytest.mark.parametrize("shape", [(16, 2**19), (2**18, 32)], ids=str)
def test_memory_of_packing_and_unpacking(shape):
    layer, (n, k) = nvkern.MxFp8MarlinLinear(*shape[::-1]), shape
    weight, scale, bias = np.ones(shape, np.uint8), np.ones((n, k // 32), np.uint8), np.ones(n, BF16)
    assert_lean(lambda: layer.set_weight(weight, scale, bias=bias), lambda: layer._weight)
    assert_lean(layer.__getstate__, lambda: [weight, scale, bias])


@pytest.mark.parametrize("shape", [(16, 2**19), (2**17, 64)], ids=str)
@pytest.mark.parametrize("format", ["uint4", "nvfp4", "fp8_128x128"])
def test_memory_of_a_packed_weight(format, shape):
    plain, packed = weight_cases.Weight.random(format, shape), []
    assert_lean(lambda: packed.append(plain.packed(HOST)), lambda: packed)
    assert_lean(packed[0].unpack)
    x = np.ones((1, shape[1]), BF16)
    assert_lean(lambda: nvkern.linear(x, packed[0]))


@pytest.mark.parametrize(("tokens", "hidden"), [(2, 2**17), (2**15, 8), (300, 2056)])
@pytest.mark.parametrize("op", mhc_cases.ALL)
def test_memory_of_mhc(op, tokens, hidden):
    values = mhc_cases.arguments(op, (tokens,), hidden)
    values |= {"sinkhorn_repeat": 1} if "sinkhorn_repeat" in values else {}
    mhc_cases.assert_right(op, values, assert_lean(lambda: mhc_cases.invoke(op, values)))


def cut_and_whole(monkeypatch, call):
    results = []
    for elements in 2**14, 2**40:
        monkeypatch.setattr(pieces, "ELEMENTS", elements)
        results.append(flat(call()))
    return results


def spoiled(shape):
    x = varied(shape)
    x[0, -1], x[-1, 0], x[len(x) // 2, :130] = np.nan, np.inf, 0
    return x


@pytest.mark.parametrize("shape", [(3, 33_002), (16_500, 6), (300, 522)], ids=str)
@pytest.mark.parametrize(("format", "swizzle"), LAYOUTS)
def test_cuts_change_no_bit_of_the_quantisers(monkeypatch, format, swizzle, shape):
    def there_and_back():
        quantised = nvkern.quantize(spoiled(shape), format, swizzle=swizzle)
        return quantised, nvkern.dequantize(*quantised, format, swizzle=swizzle)

    assert_same_bits(*cut_and_whole(monkeypatch, there_and_back))


@pytest.mark.parametrize("shape", [(3, 33_002), (16_500, 6)], ids=str)
def test_cuts_change_no_bit_of_swiglu_and_swizzle_scales(monkeypatch, shape):
    x, prob = spoiled(shape), normal(shape[0], np.float32)
    assert_same_bits(*cut_and_whole(monkeypatch, lambda: nvkern.fused_weighted_swiglu_act_quant(x, prob)))
    assert_same_bits(*cut_and_whole(monkeypatch, lambda: nvkern.swizzle_scales(bits(x).view(np.uint8))))


def test_cuts_change_no_bit_of_a_packed_weight(monkeypatch):
    weight, scale = nvkern.quantize(varied((48, 2080)), "mxfp8")
    weight[1, 0] = weight[47, -1] = np.nan

    def packed():
        layer = op_calls.loaded(weight.shape, weight, scale)
        state = layer.__getstate__()
        assert_same_bits([state["weight"], state["scale"]], [weight, scale])
        return layer._weight

    assert_same_bits(*cut_and_whole(monkeypatch, packed))


def test_a_residual_of_many_pieces_may_be_updated_in_place():
    values = mhc_cases.arguments(mhc_cases.POST_PRE, (150,), 520)
    expected = mhc_cases.invoke(mhc_cases.POST_PRE, values)
    out = [values["residual"], *map(np.empty_like, expected[1:])]
    assert_same_bits(mhc_cases.invoke(mhc_cases.POST_PRE, values, out), expected)

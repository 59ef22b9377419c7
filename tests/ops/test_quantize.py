import types

import numpy as np
import pytest

from nvkern import dequantize, quantize, swizzle_scales
from nvkern.core.plan import check
from nvkern.core.preparation import rehearsal
from nvkern.interop.view import row_major_strides
from nvkern.ops.quant.quantize import QUANTIZE, QUANTIZE_NVFP4, QUANTIZE_UINT4
from nvkern.ops.quant.quantized_formats import FORMATS
from nvkern.reference import quantize as reference
from nvkern.reference.formats import decode_elements, swizzle, widen
from nvkern.runtime.gpu import TYPICAL
from nvkern.tuning.tokens import resized
from tests.support.backends import BACKENDS, bits
from tests.support.forcing import on_every_plan
from tests.support.guarded import Guarded, placed, poison, with_margins
from tests.support.launches import check_launch
from tests.support.quantizing import (
    BF16,
    E4M3,
    E8M0,
    FP16,
    FP32,
    assert_same,
    copy_late,
    embedded,
    flat,
    huge_zeros,
    nested,
    normal,
    varied,
)

SWIZZLED = ["mxfp8", "mxfp4", "nvfp4"]
WITHIN_A_ROW = ["fp8_row", "fp8_1x128", "mxfp8", "mxfp4", "int4", "uint4"]
FLOATS = [format for format in FORMATS if not FORMATS[format].is_integer]
LAYOUTS = [(format, False) for format in FORMATS] + [(format, True) for format in SWIZZLED]


def host(x, format, swizzled=False):
    return flat(quantize(x, format, swizzle=swizzled))


def run(backend, x, format, swizzled=False, margins=(16, 16), expected=None):
    """Quantise into poisoned outputs, and check that the bytes are the reference's."""
    expected = expected or host(x, format, swizzled)
    guarded = [Guarded(backend, with_margins(expected[0].shape, expected[0].dtype, *margins))]
    guarded += [Guarded(backend, with_margins(scale.shape, scale.dtype, 1, 2)) for scale in expected[1:]]
    out = nested([each.array for each in guarded])
    assert quantize(backend.put(x), format, swizzle=swizzled, out=out) is out
    results = [each.result() for each in guarded]
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted)
    return results


def values_of(arrays, format, swizzled=False):
    return dequantize(*nested(arrays), format, swizzle=swizzled)


def to_torch(array):
    return BACKENDS["torch-cpu"].put(array)


def from_torch(tensor):
    return BACKENDS["torch-cpu"].get(tensor)


@pytest.mark.parametrize("format", FORMATS)
def test_round_trip_in_each_framework(framework, format):
    x = varied((130, 256))
    data, scale = quantize(framework.put(x), format)
    expected = host(x, format)
    assert isinstance(scale, list) == (format in ("nvfp4", "uint4"))
    for array, wanted in zip(flat((data, scale))[1:], expected[1:], strict=True):
        assert framework.get(array).dtype == wanted.dtype
        assert_same(framework.get(array), wanted)
    assert_same(framework.get(dequantize(data, scale, format)), values_of(expected, format))


@pytest.mark.parametrize(
    ("format", "data", "scales"),
    [
        ("fp8_tensor", "float8_e4m3fn", [("float32", 1)]),
        ("fp8_row", "float8_e4m3fn", [("float32", 130, 1)]),
        ("fp8_1x128", "float8_e4m3fn", [("float32", 130, 3)]),
        ("fp8_128x128", "float8_e4m3fn", [("float32", 2, 3)]),
        ("mxfp8", "float8_e4m3fn", [("float8_e8m0fnu", 130, 9)]),
        ("mxfp4", "float4_e2m1fn_x2", [("float8_e8m0fnu", 130, 9)]),
        ("nvfp4", "float4_e2m1fn_x2", [("float8_e4m3fn", 130, 17), ("float32", 1)]),
        ("int4", "uint8", [("bfloat16", 130, 3)]),
        ("uint4", "uint8", [("bfloat16", 130, 3), ("uint8", 130, 3)]),
    ],
)
def test_types_and_shapes(format, data, scales):
    results = flat(quantize(to_torch(normal((130, 272))), format))
    expected = [(data, 130, 136 if format.endswith("4") else 272), *scales]
    assert [(str(r.dtype).removeprefix("torch."), *r.shape) for r in results] == expected


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_mx_reference_matches_torchao(format, dtype):
    import torch
    from torchao.prototype.mx_formats import mx_tensor as mx

    x = varied((64, 512), dtype)
    x[0, :32] = 0
    element = torch.float8_e4m3fn if format == "mxfp8" else torch.float4_e2m1fn_x2
    scale, data = mx.to_mx(to_torch(x), element, 32, mx.ScaleCalculationMode.RCEIL)
    for ours, theirs in zip(host(x, format), [data, scale], strict=True):
        assert_same(ours, from_torch(theirs))


def test_nvfp4_reference_matches_torchao():
    """torchao multiplies by a rounded inverse, which moves ties, so this is on fp32 values, which hit none."""
    from torchao.prototype.mx_formats import nvfp4_tensor as nvfp4

    x = to_torch(varied((64, 512), FP32))
    global_scale = nvfp4.per_tensor_amax_to_scale(x.abs().max())
    scale, data = nvfp4.nvfp4_quantize(x, 16, global_scale)
    for ours, theirs in zip(host(x.numpy(), "nvfp4"), [data, scale, global_scale[None]], strict=True):
        assert_same(ours, from_torch(theirs))


@pytest.mark.parametrize(
    ("format", "block"),
    [("fp8_tensor", (256, 384)), ("fp8_row", (1, 384)), ("fp8_1x128", (1, 128)), ("fp8_128x128", (128, 128))],
)
def test_fp8_reference_matches_transformers(format, block):
    """torch divides a number by a tensor through the tensor's inverse, so its scales take one more rounding."""
    from transformers.integrations import finegrained_fp8 as fp8

    x = varied((256, 384), FP32)
    config = types.SimpleNamespace(weight_block_size=block, scale_fmt="float")
    theirs = fp8.Fp8Quantize(types.SimpleNamespace(quantization_config=config))._quantize_one("w.weight", to_torch(x))
    data, scale = host(x, format)
    assert_same(data, from_torch(theirs["w.weight"]))
    np.testing.assert_array_max_ulp(scale.ravel(), theirs["w.weight_scale_inv"].numpy().ravel(), 2)


def test_swizzle_reference_matches_torchao():
    from torchao.prototype.mx_formats import utils

    scale = np.random.default_rng(0).integers(1, 256, (130, 6), np.uint8)
    assert_same(swizzle_scales(scale), from_torch(utils.to_blocked(to_torch(scale))))


def test_mx_worked_example(backend):
    _, scale = run(backend, np.array([[1.75] * 32, [1.875] * 32, [0] * 32], BF16), "mxfp8")
    assert bits(scale).ravel().tolist() == [119, 120, 0]


def test_nvfp4_worked_example(backend):
    x = np.zeros((3, 16), BF16)
    x[0, :3], x[1, 0] = (5, 1, -2), 12
    data, scale, global_scale = run(backend, x, "nvfp4")
    assert decode_elements(data)[0, :4].tolist() == [6, 1, -2, 0]
    assert widen(scale).ravel().tolist() == [192, 448, 1]
    assert global_scale == np.float32(12 / (6 * 448))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("shape", [(1, 2), (1, 4096), (3, 34), (131, 272), (5, 1162)])
@pytest.mark.parametrize(("format", "swizzled"), LAYOUTS)
def test_kernels_give_the_bytes_of_the_reference(gpu, format, swizzled, shape, dtype):
    run(gpu, varied(shape, dtype), format, swizzled)


@pytest.mark.parametrize("format", [format for format in FORMATS if not format.endswith("4")])
def test_odd_widths(backend, format):
    run(backend, varied((3, 131)), format)


@pytest.mark.parametrize("margins", [(0, 0), (16, 32), (4, 4), (1, 2)])
@pytest.mark.parametrize("format", FORMATS)
def test_strides_and_alignment_change_nothing(backend, format, margins):
    x = varied((5, 160))
    results = run(backend, embedded(x, *margins), format), run(backend, x, format, margins=margins)
    for strided_input, strided_output in zip(*results, strict=True):
        assert_same(strided_input, strided_output)


@pytest.mark.parametrize("format", FORMATS)
def test_an_input_with_gaps_within_its_rows_is_copied(backend, format):
    run(backend, varied((48, 128))[:, ::2], format)


@pytest.mark.parametrize("columns", [32768, 70000, 70001])
def test_rows_longer_than_a_thread_block_holds(gpu, columns):
    x = normal((3, columns))
    x[0, 0], x[1, 32767], x[2, -1] = 100, 200, 300
    run(gpu, x, "fp8_row")


@pytest.mark.parametrize("place", [(0, 0), (700, 5), (1100, 4095)])
def test_a_tensor_maximum_is_found_wherever_it_lies(gpu, place):
    x = np.ones((1101, 4096), BF16)  # more than one share for each thread block of the first launch
    x[place] = -896
    assert gpu.get(quantize(gpu.put(x), "fp8_tensor")[1]) == 2


@pytest.mark.parametrize(("format", "swizzled"), LAYOUTS)
def test_every_plan_gives_the_same_bytes(gpu, format, swizzled):
    x, op = varied((7, 2192)), {"nvfp4": QUANTIZE_NVFP4, "uint4": QUANTIZE_UINT4}.get(format, QUANTIZE)
    expected = host(x, format, swizzled)
    on_every_plan(op, lambda: run(gpu, x, format, swizzled, expected=expected))


@pytest.mark.parametrize("format", WITHIN_A_ROW)
def test_a_row_has_the_same_bytes_alone_and_in_a_batch(backend, format):
    x = varied((200, 512))
    for alone, batched in zip(run(backend, x[77:78], format), run(backend, x, format), strict=True):
        assert_same(alone, batched[77:78])


@pytest.mark.parametrize("format", FLOATS)
def test_values_come_back_within_half_a_step(backend, format):
    x = varied((130, 272))
    values, exact = values_of(run(backend, x, format), format), widen(x)
    if format == "nvfp4":  # the widest step is a third of the block's maximum, whose scale is rounded to 4 bits
        allowed = np.abs(exact).reshape(130, -1, 16).max(axis=2).repeat(16, axis=1) / 6 * (1 + 2**-4)
    elif format == "mxfp4":
        allowed = np.maximum(np.abs(exact) / 4, widen(host(x, format)[1]).repeat(32, axis=1)[:, :272] / 4)
    else:
        allowed = np.maximum(np.abs(exact) * 2**-4, np.abs(exact).max() / 224 * 2**-10)
    assert (np.abs(values - exact) <= allowed).all()


@pytest.mark.parametrize(("format", "largest"), [("mxfp8", 448), ("mxfp4", 6)])
def test_mx_scales_step_exactly_above_the_largest_element(backend, format, largest):
    exponents = np.arange(-127, 119)
    x = np.zeros((len(exponents), 64), FP32)
    x[:, 0] = largest * 2.0**exponents
    x[:, 32] = np.nextafter(x[:, 0], np.inf)
    _, scale = run(backend, x, format)
    np.testing.assert_array_equal(bits(scale), np.stack([exponents + 127, exponents + 128], axis=1))


def test_nvfp4_divides_exactly_on_ties(gpu):
    for amax in np.linspace(1, 2, 8, endpoint=False, dtype=FP32) * np.float32(1.01):
        steps = widen(np.arange(8, 127, dtype=np.uint8).view(E4M3)).astype(FP32) * (amax / np.float32(6 * 448))
        ties = steps[:, None] * np.array([6, 0.25, -0.75, 1.25, -1.75, 2.5, -3.5, 5], FP32)
        x = np.block([[ties, np.nextafter(ties, 0)], [ties, np.nextafter(ties, 2 * ties)]])
        x[-1] = amax
        run(gpu, np.clip(x, -amax, amax), "nvfp4")


@pytest.mark.parametrize("size", [0, 1e-44, 1e-38, 1e-30, 1e37])
@pytest.mark.parametrize("format", FORMATS)
def test_zeros_and_extreme_sizes_stay_finite(backend, format, size):
    x = (normal((3, 160), FP32) * np.float64(size)).astype(FP32)
    results = run(backend, x, format)
    assert all(
        np.isfinite(widen(scale)).all() and (widen(scale) > 0).all() for scale in results[1:] if scale.dtype != np.uint8
    )
    assert np.abs(values_of(results, format) - x).max() <= np.abs(x).max()


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf], ids=["nan", "-nan", "inf", "-inf"])
@pytest.mark.parametrize("format", FORMATS)
def test_nan_or_infinity_stays_visible_and_within_its_row(backend, format, bad):
    x = varied((4, 256))
    x[1, 130] = 0
    expected = values_of(run(backend, x, format), format)
    width = (FORMATS[format].block_columns or 256) if FORMATS[format].block_rows == 1 else 1
    expected[1, 130 // width * width :][:width] = np.nan
    x[1, 130] = bad
    assert_same(values_of(run(backend, x, format), format), expected)


@pytest.mark.parametrize("shape", [(0, 64), (3, 0)])
@pytest.mark.parametrize(("format", "swizzled"), LAYOUTS)
def test_empty_input(backend, format, swizzled, shape):
    x = np.zeros(shape, BF16)
    data, scale = quantize(backend.put(x), format, swizzle=swizzled)
    for result, expected in zip(flat((data, scale)), host(x, format, swizzled), strict=True):
        assert tuple(result.shape) == expected.shape
        if expected.size:
            assert_same(backend.get(result), expected)
    assert tuple(dequantize(data, scale, format, swizzle=swizzled).shape) == shape


@pytest.mark.parametrize("format", SWIZZLED)
def test_swizzled_scales_are_the_plain_ones_with_zero_padding(backend, format):
    x = varied((130, 176))
    plain, swizzled = run(backend, x, format), run(backend, x, format, True)
    assert_same(swizzled[0], plain[0])
    assert_same(swizzled[1], swizzle(plain[1]))


@pytest.mark.parametrize("dtype", [np.uint8, E8M0, E4M3], ids=["uint8", "e8m0", "e4m3"])
@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 6), (300, 41)])
def test_swizzle_scales(backend, shape, dtype):
    scale = np.random.default_rng(0).integers(1, 255, shape, np.uint8).view(dtype)
    expected = swizzle(scale)
    out = Guarded(backend, with_margins(expected.shape, dtype))
    swizzle_scales(backend.put(embedded(scale, 1, 2)), out=out.array)
    assert_same(out.result(), expected)


def test_swizzle_scales_in_each_framework(framework):
    scale = np.arange(24, dtype=np.uint8).reshape(4, 6).view(E8M0)
    result = framework.get(swizzle_scales(framework.put(scale)))
    assert result.dtype == E8M0
    assert_same(result, swizzle(scale))


@pytest.mark.parametrize(("columns", "margins"), [(272, (16, 16)), (272, (1, 2)), (134, (16, 16))])
@pytest.mark.parametrize(("format", "swizzled"), [each for each in LAYOUTS if each[0] in FLOATS])
def test_dequantize_is_exact(backend, format, swizzled, columns, margins):
    data, scale, *global_scale = host(varied((131, columns)), format)
    block = (FORMATS[format].block_rows or 131, FORMATS[format].block_columns or columns)
    expected = reference.dequantize(data, np.atleast_2d(scale), block, *global_scale).astype(FP32)
    if swizzled:  # with poison in the padding, and in another shape
        is_scale = swizzle(np.ones(scale.shape, np.uint8)) == 1
        scale = np.where(is_scale, bits(swizzle(scale)), np.uint8(0xFF)).view(scale.dtype).reshape(32, -1)
    elif scale.ndim == 2:
        scale = embedded(scale, 1, 2)
    out = Guarded(backend, with_margins(expected.shape, FP32, *margins))
    operands = nested([backend.put(array) for array in (embedded(data, *margins), scale, *global_scale)])
    dequantize(*operands, format, swizzle=swizzled, out=out.array)
    assert_same(out.result(), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_128x128"])
def test_dequantize_widens_16_bit_scales(backend, format, dtype):
    data, scale = host(varied((130, 272)), format)
    values = dequantize(backend.put(data), backend.put(scale.astype(dtype)), format)
    assert_same(backend.get(values), dequantize(data, scale.astype(dtype).astype(FP32), format))


@pytest.mark.parametrize("stack", [(), (3,)])
def test_dequantize_takes_a_global_scale_for_each_row(backend, stack):
    data, (scale, _) = quantize(normal((*stack, 7, 48)), "nvfp4")
    factors = normal((*stack, 7, 1), FP32)
    values = dequantize(backend.put(data), [backend.put(scale), backend.put(factors)], "nvfp4")
    assert_same(backend.get(values), (decode_elements(data) * widen(scale).repeat(16, -1) * factors).astype(FP32))


def stacked(shape):
    """Each matrix has a size of its own, and every row has poison around it."""
    x = varied((shape[0] * shape[1], shape[2]), FP32).reshape(shape) * 3.0 ** np.arange(shape[0])[:, None, None]
    return placed(x.astype(BF16), (shape[1] * (shape[2] + 16), shape[2] + 16, 1))


def spaced(shape, dtype):
    """A poisoned array with 16 elements between its rows."""
    return poison(shape, dtype, [*((shape[-1] + 16) * stride for stride in row_major_strides(shape[:-1])), 1])


@pytest.mark.parametrize("shape", [(3, 130, 272), (2, 1, 34), (1, 5, 64)])
@pytest.mark.parametrize(("format", "swizzled"), LAYOUTS)
def test_each_matrix_of_a_stack_has_the_bytes_that_it_has_alone(backend, format, swizzled, shape):
    x = stacked(shape)
    alone = [host(matrix, format, swizzled) for matrix in x]
    expected = [np.stack(each) for each in zip(*alone, strict=True)]
    likes = [spaced(each.shape, each.dtype) for each in expected]
    if format == "nvfp4":
        likes[2] = poison(expected[2].shape, FP32)
    out = [Guarded(backend, like) for like in likes]
    quantize(backend.put(x), format, swizzle=swizzled, out=nested([each.array for each in out]))
    for result, wanted in zip(out, expected, strict=True):
        assert_same(result.result(), wanted)

    operands = [backend.put(each) for each in expected] if swizzled else [each.array for each in out]
    values = Guarded(backend, spaced(shape, FP32))
    dequantize(*nested(operands), format, swizzle=swizzled, out=values.array)
    assert_same(values.result(), np.stack([values_of(each, format, swizzled) for each in alone]))


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_128x128", "uint4"])
def test_a_stack_with_gaps_between_its_matrices_is_copied(backend, format):
    x = stacked((3, 9, 64))[:, :5]
    for result, expected in zip(flat(quantize(backend.put(x), format)), host(x.copy(), format), strict=True):
        assert_same(backend.get(result), expected)


@pytest.mark.parametrize("shape", [(0, 3, 64), (2, 0, 64), (2, 3, 0)])
@pytest.mark.parametrize(("format", "swizzled"), LAYOUTS)
def test_empty_stacks(backend, format, swizzled, shape):
    data, scale = quantize(backend.put(np.zeros(shape, BF16)), format, swizzle=swizzled)
    for result, one in zip(flat((data, scale)), host(np.zeros(shape[1:], BF16), format, swizzled), strict=True):
        assert tuple(result.shape) == (shape[0], *one.shape)
        if shape[0] * one.size:
            assert_same(backend.get(result), np.stack([one] * shape[0]))
    assert tuple(dequantize(data, scale, format, swizzle=swizzled).shape) == shape


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(("format", "swizzled"), LAYOUTS)
def test_a_stack_has_legal_plans_and_can_take_other_token_counts(format, swizzled, arch):
    with rehearsal() as made:
        dequantize(*quantize(np.empty((3, 130, 272), BF16), format, swizzle=swizzled), format, swizzle=swizzled)
    for signature, _ in made:
        arguments, op, gpu = check(signature).arguments, signature.op, TYPICAL[arch]
        for plan in op.choose(arguments, gpu):
            for launch in plan.launches:
                check_launch(launch, gpu, op, arguments, plan.scratch)
                assert launch.grid[1] == 3 or launch.grid == (arguments.scale.size, 1, 1)
        assert check(resized(signature, 77)).outputs[0].shape[0] == 77


def test_a_stack_beyond_the_largest_grid_has_no_plan():
    with rehearsal() as made:
        quantize(np.empty((65536, 1, 2), BF16), "mxfp8")
    with pytest.raises(ValueError, match="the stack has 65536 matrices; a GPU takes at most 65535"):
        next(QUANTIZE.choose(check(made[0][0]).arguments, TYPICAL["sm_90a"]))


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "swizzled"), [*LAYOUTS[:5], ("nvfp4", True), ("uint4", False)])
def test_over_2_to_the_31_elements(format, swizzled):
    backend, x, tail = BACKENDS["torch"], huge_zeros((80000, 28672), 20), varied((128, 28672))
    x[-128:] = backend.put(tail)
    values = dequantize(*quantize(x, format, swizzle=swizzled), format, swizzle=swizzled)
    assert_same(backend.get(values[-128:]), values_of(host(tail, format), format))
    assert not values[:-128].any()


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_pdl_chain_sees_an_input_that_is_written_late(format):
    import torch

    backend, x = BACKENDS["torch"], varied((64, 1024))
    ready, operand = backend.put(x), backend.put(x)
    out = [backend.poisoned(array.shape, array.dtype) for array in host(x, format)]
    for _ in range(2):  # the first round compiles, which takes longer than the delay
        for array in (operand, *out):
            array.view(torch.uint8).zero_()
        copy_late(ready, operand)
        values = dequantize(*quantize(operand, format, out=nested(out), pdl=True), format, pdl=True)
    assert_same(backend.get(values), values_of(host(x, format), format))


X = np.zeros((4, 64), BF16)
DATA, SCALE = np.zeros((4, 64), E4M3), np.zeros((4, 2), E8M0)
FP4, BLOCKS, ONE = np.zeros((4, 32), np.uint8), np.zeros((4, 4), E4M3), np.ones(1, FP32)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: quantize(X, "fp8"), "format is 'fp8'; expected one of fp8_tensor, .*, nvfp4"),
        (lambda: quantize(X, ["mxfp8"]), r"format is \['mxfp8'\]"),
        (lambda: quantize(X, "fp8_row", swizzle=True), "swizzle is True, but fp8_row has fp32 scales"),
        (lambda: quantize(X, "mxfp8", swizzle=2), "swizzle is 2; expected True or False"),
        (lambda: quantize(X.astype(float), "mxfp8"), "x has dtype float64; expected bfloat16 or float16 or float32"),
        (lambda: quantize(X[0], "mxfp8"), r"x has shape \(64,\); expected 2 dimensions"),
        (lambda: quantize(X[None, None], "mxfp8"), "expected 2 dimensions, or 3 for a stack"),
        (lambda: dequantize(DATA.reshape(2, 2, 64), ONE, "fp8_tensor"), r"scale has shape \(1,\); expected \(2, 1\)"),
        (lambda: dequantize(DATA.reshape(2, 2, 64), SCALE, "mxfp8"), r"\(4, 2\); expected \(2, 2, 2\)"),
        (lambda: quantize(X[:, :33], "mxfp4"), "x has 33 columns; mxfp4 packs two values a byte"),
        (lambda: quantize(X, "mxfp8", swizzle=True, out=(DATA, SCALE)), r"out\[1\] is .*; expected .* \(512,\)"),
        (lambda: quantize(X, "nvfp4", out=(FP4, BLOCKS, ONE)), r"out must be \(data, \[block scales, global"),
        (lambda: quantize(X, "nvfp4", out=(FP4, BLOCKS)), r"out\[1\] must be a list of two arrays"),
        (lambda: dequantize(FP4, SCALE, "mxfp8"), "data has dtype uint8; expected float8_e4m3fn or float8_e5m2"),
        (lambda: dequantize(DATA, SCALE, "mxfp4"), "data has dtype float8_e4m3fn; expected float4_e2m1fn_x2 or uint8"),
        (lambda: dequantize(DATA, ONE, "mxfp8"), "scale has dtype float32; expected float8_e8m0fnu or uint8"),
        (lambda: dequantize(DATA, SCALE.T, "mxfp8"), r"scale has shape \(2, 4\); expected \(4, 2\)"),
        (lambda: dequantize(DATA, SCALE, "mxfp8", swizzle=True), r"scale has shape \(4, 2\); expected \(512,\)"),
        (lambda: dequantize(DATA, np.zeros((32, 32), E8M0)[:, :16], "mxfp8", swizzle=True), "must be contiguous"),
        (lambda: dequantize(DATA, np.ones(2, FP32), "fp8_tensor"), r"scale has shape \(2,\); expected \(1,\)"),
        (lambda: dequantize(FP4, BLOCKS, "nvfp4"), "scale must be a list of two arrays for nvfp4"),
        (lambda: dequantize(FP4, [BLOCKS, np.ones(1)], "nvfp4"), r"scale\[1\] has dtype float64"),
        (lambda: dequantize(FP4, [BLOCKS, np.ones(2, FP32)], "nvfp4"), r"scale\[1\] has shape \(2,\)"),
        (lambda: swizzle_scales(np.ones((4, 4), FP32)), "scale has dtype float32; expected float8_e8m0fnu or"),
        (lambda: swizzle_scales(SCALE.ravel()), r"scale has shape \(8,\); expected 2 dimensions"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()

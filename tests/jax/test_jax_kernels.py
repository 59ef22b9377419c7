"""`nvkern.jax.launch` and `nvkern.jax.overlap`."""

from unittest import mock

import numpy as np
import pytest

import nvkern
from tests.support.op_calls import assert_same_bits
from tests.support.quantizing import BF16, normal
from tests.support.user_kernels import SCALE_ADD, emulate

X = np.arange(8, dtype=np.float32)
LAUNCH = {"grid": 1, "block": 32, "pdl": True}


@pytest.fixture(params=["fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_gpu(request, jax):
    if request.param == "fake":
        request.getfixturevalue("stream")
        emulate(request.getfixturevalue("fake"))
    with jax.default_device(jax.devices("cpu" if request.param == "fake" else "gpu")[0]):
        yield


def scale_add(y, x, a, out=None, **changes):
    return nvkern.jax.launch(SCALE_ADD, out, y, x, a, len(x), **LAUNCH | changes)


@pytest.mark.parametrize("how", ["eager", "jit", "overlap"])
def test_a_kernel_returns_what_it_writes_and_changes_no_input(jax, on_gpu, how):
    def function(y, x):
        out, first = scale_add(y, x, 2.0, jax.ShapeDtypeStruct(x.shape, x.dtype))
        return out, first, scale_add(y, out, 3.0), scale_add(y, y, -0.0), scale_add(first, x, 1.0, grid=0), y

    wrapped = {"eager": function, "jit": jax.jit(function), "overlap": jax.jit(nvkern.jax.overlap(function))}[how]
    y, x = jax.numpy.asarray(np.ones(8, np.float32)), jax.numpy.asarray(X)
    for _ in range(2):
        np.testing.assert_array_equal(wrapped(y, x), [2 * X, 1 + 2 * X, 1 + 6 * X, X**0, 1 + 2 * X, X**0])


def test_a_kernel_in_a_scan_updates_a_donated_array_in_place(jax, on_gpu):
    function = jax.jit(
        lambda y, xs: jax.lax.scan(lambda y, x: (scale_add(y, x, 2.0), None), y, xs)[0], donate_argnums=0
    )
    y = jax.numpy.asarray(X) + 0
    address = y.unsafe_buffer_pointer()
    result = function(y, np.stack([X] * 3))
    assert result.tolist() == (7 * X).tolist() and result.unsafe_buffer_pointer() == address


def test_with_no_gpu_it_gives_shapes_but_does_not_run(jax):
    assert jax.eval_shape(lambda y: scale_add(y, y, 1.0), X).shape == (8,)
    with pytest.raises(ValueError, match="on the host; a Kernel needs them on a GPU"):
        jax.jit(lambda y: scale_add(y, y, 1.0))(X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda y, blank: SCALE_ADD(None, y, y, 1.0, 8, **LAUNCH), TypeError, r"scale_add .*nvkern\.jax\.launch"),
        (lambda y, blank: nvkern.jax.launch("scale_add", y, **LAUNCH), TypeError, "kernel is a str"),
        (lambda y, blank: nvkern.jax.launch(SCALE_ADD, y, **LAUNCH), ValueError, "scale_add takes 5 arguments"),
        (lambda y, blank: scale_add(y, y, y[0]), ValueError, "argument 3 of scale_add is an array.*Python number"),
        (lambda y, blank: scale_add(y, blank, 1.0), ValueError, "argument 2 of scale_add is a ShapeDtypeStruct"),
        (lambda y, blank: scale_add(y.astype(int), y, 1.0), ValueError, "argument 1 of scale_add has dtype int32"),
        (lambda y, blank: scale_add(y, np.ones(8), 1.0), ValueError, "argument 2 of scale_add has dtype float64"),
        (lambda y, blank: scale_add(y, [1.0], 1.0), TypeError, "argument 2 of scale_add is a list"),
        (lambda y, blank: scale_add(None, y, 1.0), ValueError, "scale_add is given no array to write"),
        (lambda y, blank: scale_add(y, y, 1.0, block=0), ValueError, "block is 0"),
        (lambda y, blank: nvkern.jax.overlap(y), TypeError, "function is a"),
    ],
)
def test_a_bad_launch_is_refused_as_it_is_traced(jax, call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        jax.eval_shape(lambda y: call(y, jax.ShapeDtypeStruct(y.shape, y.dtype)), X)


def model(x, weights):
    """Two runs of calls: the transposes need no result, but the product with 2 does."""
    packed, plain = weights
    hidden = nvkern.linear(nvkern.linear(x, packed), packed, addend=x)
    hidden = nvkern.tgv_gemm(hidden, plain.T, constant_b=True)
    data, scale = nvkern.quantize(2 * hidden, "fp8_row")
    return {"y": nvkern.dequantize(data, scale, "fp8_row"), "hidden": hidden, "x": x}


def arguments(jax):
    x, plain = map(jax.numpy.asarray, (normal((8, 256)), (normal((256, 256)) / 16).astype(BF16)))
    return x, (nvkern.PackedWeight(*nvkern.quantize(plain, "int4"), "int4"), plain)


def test_overlap_joins_calls_and_keeps_their_bits(jax, platform):
    given, overlapped = arguments(jax), nvkern.jax.overlap(model)
    functions = jax.jit(model), jax.jit(overlapped), jax.jit(nvkern.jax.overlap(overlapped))
    assert [each.lower(*given).compile().as_text().count('custom_call_target="nvkern"') for each in functions] == [
        5,
        2,
        2,
    ]
    expected = jax.tree.leaves(jax.device_get(functions[0](*given)))
    for function in (*functions[1:], overlapped) * 2:
        assert_same_bits(jax.tree.leaves(jax.device_get(function(*given))), expected)


def test_a_long_run_is_still_captured(jax, platform):
    """XLA captures five calls or more, and then calls the handler only for new addresses."""

    def chain(x, weights):
        for _ in range(5):
            x = nvkern.linear(x, weights[0], addend=x)
        return x

    given, function = arguments(jax), jax.jit(nvkern.jax.overlap(chain))
    assert function.lower(*given).compile().as_text().count('custom_call_target="nvkern"') == 5
    expected = [np.asarray(chain(*given))]
    with mock.patch.object(nvkern.jax.ffi, "_execute", wraps=nvkern.jax.ffi._execute) as handler:
        for _ in range(20):
            assert_same_bits([np.asarray(function(*given))], expected)
    assert handler.call_count == 100 if platform == "cpu" else handler.call_count <= 50


def test_only_a_weight_that_is_surely_complete_is_loaded_early(jax, fake, stream):
    def pdl_of(function):
        given = jax.block_until_ready(arguments(jax))
        fake.launches.clear()
        jax.block_until_ready(jax.jit(function)(*given))
        return [each.pdl for each in fake.launches]

    def with_a_new_weight(x, weights):
        return nvkern.tgv_gemm(x, nvkern.transposed(nvkern.linear(x, weights[0])), constant_b=True)

    assert pdl_of(model)[:3] == [False] * 3
    assert pdl_of(nvkern.jax.overlap(model))[:3] == [False, True, True]
    assert pdl_of(nvkern.jax.overlap(with_a_new_weight)) == [False, False]

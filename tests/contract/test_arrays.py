"""What every op does with awkward arrays: odd strides, offsets, overlaps, other devices, no rows and too many."""

import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest

import nvkern
from nvkern.core import plan, preparation, repeats
from nvkern.core.plan import OPS
from nvkern.interop.view import Layout
from nvkern.runtime import params
from nvkern.runtime.device import device_count
from nvkern.runtime.gpu import TYPICAL
from nvkern.runtime.launch import Launcher
from tests.support.backends import BACKENDS
from tests.support.guarded import Guarded, placed
from tests.support.memory import memory_in_use
from tests.support.op_calls import BY_TOKEN, EVERY_CALL, TOKENS, WEIGHTS, assert_same_bits, call_of, naming, sliced

# (elements between rows, elements before the first)
SLICES = {"one element in": (0, 1), "column slice": (3, 2), "aligned column slice": (32, 16)}


def test_the_calls_reach_every_op():
    reached = {signature.op.name for name in EVERY_CALL for signature, *_ in call_of(name).rehearsed()}
    assert set(OPS) - reached <= {"mxfp8_unpack", "mxfp8_fuse", "unpack_weight"}


@pytest.mark.parametrize("stride", [0, 1])
@pytest.mark.parametrize("name", BY_TOKEN)
def test_the_stride_of_an_axis_of_length_one_means_nothing(strided, name, stride):
    def restrided(array):
        steps = zip(array.shape, array.strides, strict=True)
        return placed(array, [stride if size == 1 else step // array.itemsize for size, step in steps])

    call = call_of(name, 1)
    out = [Guarded(strided, restrided(blank)) for blank in call.blanks()]
    changed = call.having({label: restrided(array) for label, array in call.arrays.items()})
    changed.on(strided)([each.array for each in out])
    assert_same_bits([each.result() for each in out], call.results(strided))


@pytest.mark.parametrize("where", SLICES)
@pytest.mark.parametrize("name", EVERY_CALL)
def test_an_input_may_be_a_slice_and_a_misaligned_weight_is_refused(strided, name, where):
    call = call_of(name)
    moved = {label: sliced(array, *SLICES[where], label) for label, array in call.arrays.items()}
    for label in set(WEIGHTS) & set(moved) if where != "aligned column slice" else ():
        with pytest.raises(ValueError, match=naming(label) + ".* 16 bytes"):
            call.having({label: moved.pop(label)}).results(strided)
    out = [Guarded(strided, placed(blank)) for blank in call.blanks()]
    call.having(moved).on(strided)([each.array for each in out])
    call.judge([each.result() for each in out], strided.on_gpu)


@pytest.mark.parametrize("where", SLICES)
@pytest.mark.parametrize("name", EVERY_CALL)
def test_an_output_that_is_a_slice_is_right_or_refused(strided, name, where):
    call = call_of(name)
    blanks, ready = call.blanks(), call.on(strided)
    for index in range(len(blanks)):
        layouts = [sliced(blank, *SLICES[where]) if at == index else placed(blank) for at, blank in enumerate(blanks)]
        out = [Guarded(strided, layout) for layout in layouts]
        try:
            ready([each.array for each in out])
        except ValueError as error:
            assert re.match(rf"out(\[{index}\])? has strides .* it must be", str(error))
            assert_same_bits([each.result() for each in out], blanks)
        else:
            call.judge([each.result() for each in out], strided.on_gpu)


@pytest.mark.parametrize("name", BY_TOKEN)
def test_an_input_may_be_broadcast(strided, name):
    call = call_of(name)
    rows = call.per_token(TOKENS).items()
    broadcast = {label: np.broadcast_to(array[:1].copy(), array.shape) for label, array in rows}
    expected = call.having({label: array.copy(order="C") for label, array in broadcast.items()}).results(strided)
    assert_same_bits(call.having(broadcast).results(strided), expected)


@pytest.mark.parametrize("name", EVERY_CALL)
def test_a_broadcast_output_is_refused(strided, name):
    call = call_of(name)
    first, *others = call.blanks()
    out = [placed(first, [0, *(step // first.itemsize for step in first.strides[1:])]), *others]
    with pytest.raises(ValueError, match=r"^out(\[0\])? has strides \(0,"):
        call.on(strided)([strided.put(array) for array in out])


@pytest.mark.parametrize("name", EVERY_CALL)
def test_a_read_only_output_is_refused(name):
    call, out = call_of(name), call_of(name).blanks()
    call(out)
    out[-1].flags.writeable = False
    with pytest.raises(ValueError, match=r"^out.* is read-only"):
        call(out)


@pytest.mark.parametrize("platform", ["jax-cpu", pytest.param("jax", marks=pytest.mark.gpu)])
def test_a_jax_output_is_refused(platform):
    backend, call = BACKENDS[platform], call_of("tgv-dense")
    with pytest.raises(ValueError, match=r"^out is read-only, as every JAX array is"):
        call.on(backend)([backend.put(blank) for blank in call.blanks()])


@pytest.mark.parametrize("name", EVERY_CALL)
def test_an_output_that_overlaps_an_input_is_refused_even_when_its_plan_is_warm(strided, name):
    call = call_of(name)
    ready, blanks = call.on(strided), call.blanks()
    memory = strided.upload(np.zeros(1 << 22, np.uint8))
    for label in ready.arrays:
        moved = ready.having({label: strided.window(memory, 1 << 19, call.arrays[label])})
        others = [strided.put(blank) for blank in blanks[1:]]
        touching = (1 << 19) - -(-blanks[0].nbytes // 16) * 16
        moved([strided.window(memory, touching, blanks[0]), *others])
        with pytest.raises(ValueError, match=r"^out(\[0\])? overlaps " + naming(label)[1:]):
            moved([strided.window(memory, touching + 32, blanks[0]), *others])


@pytest.mark.parametrize("name", BY_TOKEN)
def test_no_plan_is_stale_when_the_address_stays_or_the_layout_does(strided, name):
    call = call_of(name)
    ready, rows = call.on(strided), call.per_token(TOKENS)
    wholes = {label: strided.put(array.copy(order="C")) for label, array in rows.items()}
    for picked in (slice(0, 18), slice(0, 36, 2), slice(16, 34), slice(0, 17)):
        expected = ready.having({label: strided.put(array[picked].copy()) for label, array in rows.items()})()
        results = ready.having({label: array[picked] for label, array in wholes.items()})()
        assert_same_bits(map(strided.get, results), map(strided.get, expected))


@pytest.mark.parametrize("device", ["torch-cpu", pytest.param("torch", marks=pytest.mark.gpu)])
def test_a_tensor_may_change_its_shape_in_place(device):
    backend, call = BACKENDS[device], call_of("tgv-dense").on(BACKENDS[device])
    a = call.arrays["a"]
    expected = call.having({"a": a[:36:2].clone()})()
    call()
    a.as_strided_((18, a.shape[1]), (2 * a.shape[1], 1))
    assert_same_bits(map(backend.get, call()), map(backend.get, expected))


@pytest.mark.parametrize("device", ["torch-cpu", pytest.param("torch", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["swiglu", "mhc_pre", "tgv-dense", "layer"])
def test_parameters_are_accepted_and_a_backward_pass_raises(device, name):
    import torch

    backend = BACKENDS[device]
    plain = call_of(name).on(backend)
    call = plain.having({label: torch.nn.Parameter(array) for label, array in plain.arrays.items()})
    expected = [backend.get(result) for result in plain()]
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            results = call()
        assert results[-1].requires_grad == (mode is torch.enable_grad)
        assert_same_bits(map(backend.get, results), expected)
    with pytest.raises(RuntimeError, match="no backward pass"):
        results[-1].sum().backward()


def test_fp4_and_e8m0_go_in_and_out_as_bytes(strided):
    x = call_of("quantize-mxfp4").arrays["x"]
    expected = nvkern.quantize(x, "mxfp4")
    raw = tuple(strided.poisoned(array.shape, np.uint8) for array in expected)
    nvkern.quantize(strided.put(x), "mxfp4", out=raw)
    assert_same_bits(map(strided.get, raw), expected)
    assert_same_bits([strided.get(nvkern.dequantize(*raw, "mxfp4"))], [nvkern.dequantize(*expected, "mxfp4")])


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda array: array.tolist(), TypeError, "is a (list|float|int)"),
        (lambda array: np.zeros(array.shape, np.complex64), ValueError, "has dtype complex64"),
        (lambda array: np.zeros(array.shape, ">f4"), ValueError, "has dtype >f4"),
        (lambda array: np.zeros(array.shape, np.int32), ValueError, "has dtype int32"),
        (lambda array: np.zeros(array.shape, ml_dtypes.float4_e2m1fn), ValueError, "is float4_e2m1fn"),
    ],
    ids=["list", "complex", "big-endian", "integer", "unpacked fp4"],
)
@pytest.mark.parametrize("name", EVERY_CALL)
def test_each_argument_of_a_wrong_type_is_refused_by_name(name, wrong, error, message):
    call = call_of(name)
    for label, array in call.arrays.items():
        if error is TypeError and re.search("^scale_|descale", label):  # there a list holds two levels of scales
            continue
        if message == f"has dtype {array.dtype}":  # an array of ids
            continue
        with pytest.raises(error, match=f"{naming(label)}.* {message}"):
            call.having({label: wrong(array)})()


@pytest.mark.parametrize("name", EVERY_CALL)
def test_host_and_gpu_arrays_do_not_mix(streaming, name):
    call = call_of(name)
    ready = call.on(streaming)
    ready()
    for label in ready.arrays if len(ready.arrays) > 1 else ():
        with pytest.raises(ValueError, match=rf"different devices .*{naming(label)[1:]}\S* on the host"):
            ready.having({label: call.arrays[label]})()
    with pytest.raises(ValueError, match=r"different devices .*out\S* on the host"):
        ready(call.blanks())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["swiglu", "mhc_pre", "layer"])
def test_arrays_on_a_gpu_that_is_not_current(name):
    import torch

    if device_count() < 2:
        pytest.skip("needs two GPUs")
    call, second = call_of(name), type(BACKENDS["torch"])("cuda:1")
    ready = call.on(second)
    for _ in range(2):
        results = ready()
        assert ({result.device.index for result in results}, torch.cuda.current_device()) == ({1}, 0)
        call.check(second, results)
    with pytest.raises(ValueError, match=r"different devices .* on GPU 1.* on GPU 0"):
        ready([BACKENDS["torch"].put(blank) for blank in call.blanks()])


@pytest.mark.parametrize("name", BY_TOKEN)
def test_no_tokens_give_empty_results_and_no_launch(framework, monkeypatch, name):
    call = call_of(name)
    empty = call.having({label: array[:0] for label, array in call.per_token(TOKENS).items()}).on(framework)
    monkeypatch.setattr(Launcher, "__call__", lambda *_: pytest.fail("a kernel was launched"))
    assert [tuple(result.shape) for result in empty()] == [(0, *blank.shape[1:]) for blank in call.blanks()]


@pytest.mark.parametrize("name", BY_TOKEN)
def test_more_rows_than_a_grid_dimension_holds(gpu, name):
    import torch

    call, repeats = call_of(name), 70_000 // TOKENS
    ready = call.on(gpu)
    many = {}
    for label, array in call.per_token(TOKENS).items():
        tensor = gpu.put(array.copy(order="C"))
        many[label] = torch.cat([tensor.view(torch.uint8)] * repeats).view(tensor.dtype)
    results = ready.having(many)()
    assert {len(result) for result in results} == {repeats * TOKENS}
    call.check(gpu, [result[-TOKENS:] for result in results])


@pytest.mark.parametrize("tokens", [2**31, 2**32 + TOKENS, 2**44])
@pytest.mark.parametrize("name", [*BY_TOKEN, "quantize-fp8_tensor", "quantize-fp8_128x128", "swizzle_scales"])
def test_rows_past_the_index_range_get_no_plan(name, tokens):
    signature, *_ = call_of(name).rehearsed()[-1]

    def grown(layout):
        is_per_token = layout and layout.shape[:1] == (TOKENS,)
        return Layout.dense((tokens, *layout.shape[1:]), layout.dtype) if is_per_token else layout

    huge = dataclasses.replace(signature, arrays=tuple(map(grown, signature.arrays)))
    for gpu in TYPICAL.values():
        with pytest.raises(ValueError, match=r"2\^3[01]|too large"):
            for launch in preparation.select_plan(huge, plan.check(huge), gpu).launches:
                params.assign(launch.variant.file, launch.params)


@pytest.mark.parametrize("name", BY_TOKEN)
def test_rows_past_the_index_range_are_refused_before_any_copy(gpu, name):
    ready = call_of(name).on(gpu)
    huge = {label: array[:1].expand(2**32, *array.shape[1:]) for label, array in ready.per_token(TOKENS).items()}
    with pytest.raises(ValueError, match=r"2\^3[01]|too large"):
        ready.having(huge)()
    call_of(name).check(gpu, ready())


@pytest.mark.parametrize(
    ("framework_name", "count"),
    [
        ("numpy", 400),
        pytest.param("cupy", 10_000, marks=pytest.mark.gpu),
        pytest.param("torch", 100_000, marks=[pytest.mark.gpu, pytest.mark.long]),
    ],
)
def test_memory_stays_flat_over_calls_with_changing_shapes(monkeypatch, framework_name, count):
    backend, most = BACKENDS[framework_name], 1009
    calls = [call_of(name, most).on(backend) for name in ("swiglu", "mhc_pre", "layer", "scaled_addmm-mxfp8")]
    rounds = 25 if backend.on_gpu else 1
    shapes = count // rounds // len(calls)
    monkeypatch.setattr(repeats, "MAX_PREPARED", 4)
    monkeypatch.setattr("nvkern.core.ranges.MAX_PLANS", 8)

    def run(token_counts, rounds):
        for tokens in token_counts:
            for call in calls:
                part = call.having({label: array[:tokens] for label, array in call.per_token(most).items()})
                for _ in range(rounds):
                    part()

    run([shapes + 1, *range(1, shapes, 7)], 1)  # loads every kernel, and fills the allocators
    before = memory_in_use(backend)
    run(range(1, shapes + 1), rounds)
    blocks, resident, lent = memory_in_use(backend) - before
    assert blocks < 3000
    assert resident < 16 << 20
    assert lent <= 0

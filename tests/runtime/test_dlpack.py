"""The DLPack reader and writer on real capsules, and every op on arrays of a producer that has nothing but DLPack."""

import ctypes
import gc
import sys
import weakref

import numpy as np
import pytest

import nvkern
from nvkern.core.formats import DType
from nvkern.interop import dlpack, general
from nvkern.interop.arrays import adapter_of, stream_handle
from nvkern.interop.view import HOST, Layout, View
from nvkern.runtime.device import Device, get_device
from tests.support.backends import BACKENDS, Backend, Producer, bits
from tests.support.delays import Arena, soon
from tests.support.op_calls import EVERY_CALL, assert_same_bits, call_of
from tests.support.quantizing import normal

LAYOUTS = {
    "dense": lambda array: array,
    "transposed": lambda array: array.transpose(2, 0, 1),
    "sliced": lambda array: array[1:, ::2, 3:7],
    "one row": lambda array: array[1, 2:3],
    "one column": lambda array: array[1, :, 2:3],
    "scalar": lambda array: array[1, 2, 3, ...],
}


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class Altered(Producer):
    """`change` edits the fields of the capsule's DLManagedTensorVersioned, which it gets as 80 bytes."""

    def __init__(self, array, change):
        super().__init__(array)
        self.change = change

    def __dlpack__(self, **more):
        capsule = super().__dlpack__(**more)
        address = dlpack._capsule_pointer(capsule, b"dltensor_versioned")
        self.change(np.frombuffer((ctypes.c_char * 80).from_address(address), np.uint8))
        return capsule


class Foreign(Backend):
    """Like JAX, it has only row-major arrays."""

    def __init__(self, inner):
        self.inner, self.on_gpu = inner, inner.on_gpu

    def put(self, array):
        if array.ndim in (2, 3) and not array.flags.c_contiguous and array.swapaxes(-1, -2).flags.c_contiguous:
            return nvkern.transposed(self.put(array.swapaxes(-1, -2)))
        return Producer(self.inner.put(array.copy(order="C")))

    def get(self, array):
        return self.inner.get(array.array) if isinstance(array, Producer) else array.to_numpy()


@pytest.fixture(params=["torch-cpu", pytest.param("torch", marks=pytest.mark.gpu)])
def foreign(request):
    return Foreign(BACKENDS[request.param])


def through_dlpack(array):
    return general.borrow(Producer(array), None if general.locate(array) == HOST else 0).view


def numbered(dtype):
    return np.arange(4 * 6 * 8).astype(f"u{dtype.itemsize}").view(dtype.numpy).reshape(4, 6, 8)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_fast_adapters_give_the_view_that_dlpack_gives(strided, layout):
    narrow = {"torch": [DType.BF16, DType.E4M3, DType.E5M2, DType.E8M0], "cupy": [DType.BF16]}.get(strided.module, [])
    for dtype in (DType.FP32, DType.FP16, DType.UINT8, DType.INT64, *narrow):
        on_host = LAYOUTS[layout](numbered(dtype))
        array = strided.put(on_host)
        view = adapter_of(array).view(array)
        assert through_dlpack(array) == view
        assert adapter_of(array).read(array)[0] == view.address
        assert (view.layout.shape, view.layout.dtype) == (on_host.shape, dtype)
        assert view.device == (0 if strided.on_gpu else HOST)
        if not strided.on_gpu:
            np.testing.assert_array_equal(bits(view.as_numpy(array)), bits(on_host))


def test_arrays_with_other_views_have_other_keys(strided):
    whole = numbered(DType.FP32)
    arrays = [layout(whole) for layout in LAYOUTS.values()] + [whole.view(np.int32), whole[..., :4], whole[..., 1:5]]
    keys = [adapter_of(array).read(array)[1] for array in map(strided.put, arrays)]
    assert len(set(keys)) == len(keys)


def test_a_guard_passes_only_tensors_with_the_same_view():
    import torch

    first, x = torch.zeros(3), torch.zeros(4, 4)
    guard = adapter_of(x).guard([first, x])
    assert guard(first, torch.ones(4, 4))
    others = [x.T, x[:2], x[None], x.view(torch.int32), x.to("meta"), x.clone().requires_grad_(), x.numpy(), None]
    assert not any(guard(first, other) for other in others)
    assert not guard(first, x.t_())


def test_fp4_counts_bytes_from_torch_and_from_jax():
    import jax.numpy as jnp
    import torch

    packed = torch.full((3, 16), 0xB2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    values = BACKENDS["jax-cpu"].put(np.tile([1, -1.5], (3, 16)).astype(jnp.float4_e2m1fn))
    for array in (packed, values):
        borrowed = general.borrow(array, None)
        assert borrowed.view.layout == Layout.dense((3, 16), DType.FP4)
        assert (borrowed.view.as_numpy(borrowed) == 0xB2).all()


def test_a_producer_that_rejects_max_version_is_asked_again():
    array = numbered(DType.FP32)[1:, ::2]
    assert general.borrow(OldProducer(array), None).view == adapter_of(array).view(array)


def test_the_byte_offset_counts_and_null_strides_mean_row_major():
    def change(fields):
        fields[32:40].view(np.uint64)[0] -= np.uint64(24)
        fields[64:80].view(np.uint64)[:] = 0, 24

    array = numbered(DType.FP32)
    assert general.borrow(Altered(array, change), None).view == adapter_of(array).view(array)


def test_the_read_only_flag_is_read():
    array = np.zeros(4, np.float32)
    array.flags.writeable = False
    assert not through_dlpack(array).writable


def setting(offset, *values):
    def change(fields):
        fields[offset : offset + len(values)] = values

    return change


def pointing(offset, *values):
    """Overwrite the shape or the strides, which the pointer at `offset` leads to."""

    def change(fields):
        (ctypes.c_int64 * len(values)).from_address(int(fields[offset : offset + 8].view(np.uint64)[0]))[:] = values

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting(0, 2), r"uses DLPack 2\.\d+; nvkern reads version 1"),
        (setting(52, 8), r"has the DLPack type \(code, bits, lanes\) = \(8, 8, 1\)"),  # another e4m3
        (setting(54, 4), r"has the DLPack type \(code, bits, lanes\) = \(1, 8, 4\)"),
        (setting(40, 10), "is on DLPack device type 10"),
        (setting(52, 17, 4), "is FP4 that does not fill whole bytes"),
        (setting(24, 2), "was copied by its DLPack producer"),
        (setting(40, 2), "gave a DLPack capsule on another device"),
        (setting(40, 2, 0, 0, 0, *[255] * 4), "is on GPU -1"),
        (setting(48, *[255] * 4), "has -1 dimensions"),
        (setting(48, 0, 0, 0, 64), "has 1073741824 dimensions"),
        (setting(56, *[0] * 8), "has 2 dimensions, or no shape"),
        (setting(32, *[0] * 8), "spans the addresses 0x0 to 0xc"),
        (setting(72, *[255] * 8), "spans the addresses 0x1"),
        (pointing(56, -4, 3), r"has shape \(-4, 3\); no size can be negative"),
        (pointing(56, 0, 2**62), "has shape .* too large"),
        (pointing(56, 2**40, 2**40), "has shape .* too large"),
        (pointing(64, 2**63 - 256, 1), "has shape .* and strides .* too large"),
        (pointing(64, 3, -(2**63)), "has shape .* and strides .* too large"),
    ],
)
def test_a_capsule_that_cannot_be_read_is_refused(change, message):
    with pytest.raises(ValueError, match=f"^scale {message}"):
        nvkern.swizzle_scales(Altered(np.zeros((4, 3), np.uint8), change))


@pytest.mark.parametrize("obeys", [False, True])
def test_an_output_that_its_producer_would_copy_is_refused(obeys):
    class Copying(Producer):
        def __dlpack__(self, *, copy=None, **more):
            if obeys and copy is False:
                raise BufferError("it needs a copy")
            return super().__dlpack__(copy=True, **more) if obeys else Altered(self.array, flag).__dlpack__(**more)

    flag, call = setting(24, 2), call_of("swizzle_scales")
    with pytest.raises(ValueError, match=r"^out (cannot be exported .* needs a copy|was copied by)"):
        call([Copying(blank) for blank in call.blanks()])


def test_a_producer_that_rejects_only_copy_still_tells_its_flags():
    class Middling(Producer):
        def __dlpack__(self, *, stream=None, max_version=None):
            return super().__dlpack__(stream=stream, max_version=max_version)

    array = np.zeros(4, np.float32)
    array.flags.writeable = False
    assert not general.borrow(Middling(array), None).view.writable


def test_a_producers_refusal_names_the_argument():
    with pytest.raises(ValueError, match=r"^x cannot be exported through DLPack: "):
        nvkern.fused_weighted_swiglu_act_quant(Producer(np.zeros((2, 8), ">f4")))


@pytest.mark.parametrize("producer", [Producer, OldProducer])
def test_each_capsule_is_released_once(producer):
    """NumPy's capsule holds one reference to its array, which its deleter drops."""
    good, bad = np.zeros((1, 1), np.uint8), np.zeros((1, 1), np.float32)
    before = sys.getrefcount(good), sys.getrefcount(bad)
    for _ in range(2500):
        nvkern.swizzle_scales(producer(good))
        with pytest.raises(ValueError, match="scale has dtype"):
            nvkern.swizzle_scales(producer(bad))
    gc.collect()
    assert (sys.getrefcount(good), sys.getrefcount(bad)) == before


@pytest.mark.parametrize("dtype", [DType.FP32, DType.BF16, DType.E4M3, DType.E8M0, DType.FP4])
def test_a_buffer_lives_as_long_as_what_imported_it(dtype):
    import torch

    buffer = general.Buffer(Layout.dense((3, 8), dtype), HOST)
    tensor, alive = torch.from_dlpack(buffer), weakref.ref(buffer)
    exported = DType.UINT8 if dtype is DType.FP4 else dtype
    assert adapter_of(tensor).view(tensor) == View(buffer.view.address, Layout.dense((3, 8), exported), HOST)
    del buffer
    assert alive() is not None
    del tensor
    assert alive() is None


@pytest.mark.parametrize("name", EVERY_CALL)
def test_every_op_takes_a_bare_producer(foreign, name):
    call = call_of(name)
    expected = call.results(foreign.inner)
    assert_same_bits(call.results(foreign), expected)
    out = [foreign.put(blank) for blank in call.blanks()]
    call.on(foreign)(out)
    assert_same_bits(map(foreign.get, out), expected)


@pytest.mark.parametrize("name", EVERY_CALL)
def test_every_op_gives_arrays_of_the_callers_framework(framework, name):
    call = call_of(name)
    results = call.on(framework)()
    assert {type(result) for result in results} == {type(framework.put(np.zeros(4, np.float32)))}
    if framework.module == "torch":  # the one that has a type for packed FP4
        results = [each.view(framework.put(like).dtype) for each, like in zip(results, call.blanks(), strict=True)]
    call.check(framework, results)


def test_a_result_goes_into_the_next_op_and_into_a_framework(foreign):
    import torch

    x = normal((5, 256))
    values = nvkern.dequantize(*nvkern.quantize(foreign.put(x), "mxfp4"), "mxfp4")
    expected = nvkern.dequantize(*nvkern.quantize(x, "mxfp4"), "mxfp4")
    assert_same_bits([foreign.inner.get(torch.from_dlpack(values))], [expected])


def test_transposed_copies_nothing_and_undoes_itself(framework):
    array = framework.put(numbered(DType.FP32)[0].copy())
    stream = 0 if framework.on_gpu else None
    plain, turned = (general.borrow(each, stream).view for each in (array, nvkern.transposed(array)))
    assert (turned.address, turned.layout) == (plain.address, plain.layout.transposed)
    assert general.borrow(nvkern.transposed(nvkern.transposed(array)), stream).view == plain


def test_transposed_takes_only_a_matrix_or_a_stack():
    with pytest.raises(TypeError, match=r"^array is a list"):
        nvkern.transposed([[1.0]])
    with pytest.raises(ValueError, match=r"^array has shape \(3,\)"):
        nvkern.transposed(np.zeros(3))
    with pytest.raises(ValueError, match=r"^scale .*\(2, 2, 2, 2\).*two dimensions"):
        nvkern.swizzle_scales(nvkern.transposed(Producer(np.zeros((2, 2, 2, 2), np.uint8))))


def test_under_jax_jit_the_error_says_what_to_do(monkeypatch):
    import jax

    monkeypatch.setattr("nvkern.interop.staging.STAGERS", [])  # another test may have imported nvkern.jax
    monkeypatch.delitem(sys.modules, "nvkern.jax", raising=False)
    with pytest.raises(TypeError, match=r"^x is a JAX tracer; import nvkern\.jax first"):
        jax.jit(nvkern.fused_weighted_swiglu_act_quant)(BACKENDS["jax-cpu"].put(normal((2, 8))))


@pytest.fixture
def arena():
    return Arena(BACKENDS["torch"], call_of("mhc_pre"))


def disguised(call):
    return call.having({label: Producer(array) for label, array in call.arrays.items()})


@pytest.mark.gpu
def test_the_producers_pending_work_is_waited_for(arena):
    import torch

    expected, call = arena.expected(), disguised(arena.call)
    with arena.backend.using(arena.backend.new_stream()):
        with arena.written_late():
            copies = [torch.from_dlpack(result).clone() for result in call()]
        assert_same_bits(arena.results(copies), expected)
    assert call.arrays["residual"].streams == [get_device(0).own_stream]


@pytest.mark.gpu
def test_in_a_capture_the_producer_is_told_the_captured_stream(arena):
    backend, expected, call = arena.backend, arena.expected(), disguised(arena.call)
    stream = backend.new_stream()
    with backend.using(stream):
        arena.fill(arena.stale)
        _, replay = backend.capture(lambda: call([Producer(array) for array in arena.out], stream=stream))
        arena.fill()
        replay()
    assert_same_bits(arena.results(), expected)
    assert call.arrays["residual"].streams == [stream_handle(stream)]


@pytest.mark.gpu
def test_capsules_and_buffers_are_released_once_their_kernels_have_finished(arena, monkeypatch):
    live, allocate, free = set(), Device.allocate, Device.free
    monkeypatch.setattr(Device, "allocate", lambda *call: live.add(address := allocate(*call)) or address)
    monkeypatch.setattr(Device, "free", lambda device, address: live.discard(address) or free(device, address))
    producers = []
    for _ in range(50):
        call = disguised(arena.call)
        producers.append(weakref.ref(call.arrays["residual"]))
        call()
        arena.backend.synchronise()
    assert not live
    del call
    assert soon(lambda: not any(producer() for producer in producers))

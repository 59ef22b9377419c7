import contextlib
import functools
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nvkern
from nvkern.core.formats import DType
from nvkern.interop.general import Buffer
from nvkern.interop.view import Layout
from nvkern.runtime import arguments, compiler, stopwatch
from nvkern.runtime.device import get_device
from nvkern.runtime.gpu import TYPICAL
from tests.support.backends import no_collection
from tests.support.fake_driver import FakeBackend

SOURCE = """\
#include "base.cuh"
#include "formats.cuh"

template <class T, int STEP>
__global__ void axpy(T* y, const T* x, T a, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  griddep_wait();
  griddep_launch_dependents();
  if (i < n) y[i] += STEP * a * x[i];
}

struct Pair { int first; float second; };
extern "C" __global__ void kinds(double* out, const void* absent, double d, i64 big, u8 small, bool flag, Pair pair) {
  extern __shared__ double values[];
  const double given[] = {double(absent == nullptr), d, double(big), double(small), double(flag), double(pair.first),
                          pair.second, double(gridDim.y * blockDim.z)};
  for (int i = 0; i < 8; ++i) values[10000 + i] = given[i];
  __syncthreads();
  for (int i = 0; i < 8; ++i) out[i] = values[10000 + i];
}

__global__ void pointers(const float* f, int* i, u16* h, const uint4* v, float x, int n, u16 bits) {}
__global__ void nothing() {}
"""
AXPY = nvkern.Kernel(SOURCE, "axpy<float, 1>")
H100 = TYPICAL["sm_90a"]


def cubin_of(kernel):
    return compiler.get_cubin(kernel._program(H100))


@functools.cache
def parameters(name):
    return arguments.parameters(cubin_of(nvkern.Kernel(SOURCE, name)).probe_symbol)


def on_gpu(array):
    return Buffer.from_numpy(array, Layout.dense(array.shape, DType(array.dtype.name)), 0)


def test_the_compiler_tells_the_parameters_types():
    described = [(each.type_name, each.is_pointer, each.may_write) for each in parameters("axpy<double, 2>")]
    assert described == [
        ("float64", True, True),
        ("float64", True, False),
        ("float64", False, False),
        ("int32", False, False),
    ]
    assert [each.type_name for each in parameters("kinds")[3:]] == ["int64", "uint8", "bool", "a struct of 8 bytes"]
    assert parameters("nothing") == []


def test_values_take_their_parameters_types():
    values = [None, 3, -(2**40), 255, True, struct.pack("if", 1, 2)]
    packed = b"".join(each.pack_value(value) for each, value in zip(parameters("kinds")[1:], values, strict=True))
    assert packed == struct.pack("=QdqB?if", 0, 3, -(2**40), 255, True, 1, 2)
    assert parameters("pointers")[6].pack_value(np.float16(1)) == b"\x00\x3c"
    assert parameters("pointers")[0].pack_value(np.uint64(4096)) == struct.pack("Q", 4096)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, 4096, "takes an array or None"),
        (4, None, "takes float32"),
        (4, np.float64(1), "takes float32"),
        (4, np.int32(1), "takes float32"),
        (4, 1e39, "float32 cannot hold"),
        (4, "1", "takes float32"),
        (5, 1.0, "takes int32"),
        (5, np.int64(1), "takes int32"),
        (5, np.float32(1), "takes int32"),
        (5, 2**31, "int32 cannot hold"),
        (5, b"1234", "takes int32"),
        (6, -1, "uint16 cannot hold"),
    ],
)
def test_a_value_that_does_not_match_is_refused(position, value, message):
    with pytest.raises(ValueError, match=message):
        parameters("pointers")[position].pack_value(value)


@pytest.mark.parametrize(
    ("position", "address", "dtype", "writable", "message"),
    [
        (0, 256, DType.FP32, False, None),
        (2, 256, DType.BF16, True, None),
        (3, 256, DType.FP16, True, None),
        (0, 256, DType.FP64, True, "has dtype float64; the kernel takes a pointer to float32"),
        (1, 256, DType.INT64, True, "has dtype int64; the kernel takes a pointer to int32"),
        (1, 256, DType.INT32, False, "read-only"),
        (3, 264, DType.FP16, True, "not aligned to the 16 bytes"),
        (2, 256, DType.FP32, True, "has dtype float32; the kernel takes a pointer to uint16"),
        (2, 256, DType.E4M3, True, "has dtype float8_e4m3fn; the kernel takes a pointer to uint16"),
        (1, 256, DType.BF16, True, "has dtype bfloat16; the kernel takes a pointer to int32"),
        (1, 256, DType.UINT8, True, "has dtype uint8; the kernel takes a pointer to int32"),
        (4, 256, DType.FP32, True, "is an array; the kernel takes float32"),
    ],
)
def test_an_array_must_suit_its_pointer(position, address, dtype, writable, message):
    pack = functools.partial(parameters("pointers")[position].pack_address, address, dtype, writable)
    if message is None:
        assert pack() == struct.pack("Q", address)
    else:
        with pytest.raises(ValueError, match=message):
            pack()


@pytest.mark.parametrize(
    ("pointee", "taken"),
    [
        ("void", "uint8 bfloat16 float32 int32 float64"),
        ("u8", "uint8 bfloat16 float32 int32 float64"),
        ("uint4", "uint8 bfloat16 float32 int32 float64"),
        ("ushort2", "uint8 bfloat16 float32 int32"),
        ("u32", "float32 int32"),
        ("Half", "bfloat16"),
        ("char16_t", "bfloat16"),
        ("volatile float", "float32"),
        ("const volatile u16", "bfloat16"),
    ],
)
def test_only_a_pointer_to_bytes_or_vectors_takes_elements_of_another_size(pointee, taken):
    half = "struct Half { u16 bits; __device__ operator float() const { return bits; } };"
    kernel = nvkern.Kernel(f'#include "base.cuh"\n{half}\n__global__ void k({pointee}* x) {{}}', "k")
    (parameter,), found = arguments.parameters(cubin_of(kernel).probe_symbol), []
    for name in "uint8", "bfloat16", "float32", "int32", "float64":
        with contextlib.suppress(ValueError):
            parameter.pack_address(256, DType(name), True)
            found.append(name)
    assert (found, parameter.may_write) == (taken.split(), "const" not in pointee)


GAPPED = {
    "transposed": lambda x: x.T,
    "columns": lambda x: x[:, :4],
    "stepped": lambda x: x[0, ::2],
    "reversed": lambda x: x[::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
}


@pytest.mark.parametrize("layout", GAPPED)
def test_an_array_that_is_not_contiguous_needs_a_strided_kernel(fake, layout):
    put, x = FakeBackend().put, np.ones((4, 8), np.float32)
    args, launch = (put(x), put(GAPPED[layout](x)), 1, 4), {"grid": 1, "block": 32}
    with pytest.raises(ValueError, match=r"^argument 1 of axpy<float, 1> is not contiguous.* strided=True"):
        nvkern.Kernel(SOURCE, "axpy<float, 1>")(*args, **launch)
    assert not fake.launches
    nvkern.Kernel(SOURCE, "axpy<float, 1>", strided=True)(*args, **launch)
    assert len(fake.launches) == 1


def test_the_stride_of_a_short_axis_does_not_count(fake):
    put, x, kernel = FakeBackend().put, np.ones((4, 8), np.float32), nvkern.Kernel(SOURCE, "axpy<float, 1>")
    for array in x[1:3], x[:1, :4], x[:1].T, x[:0].T, x[0, 0, ...]:
        kernel(put(x), put(array), 1, 0, grid=1, block=32)
    assert len(fake.launches) == 5


def test_a_compile_error_shows_the_users_file_and_line(tmp_path):
    (path := tmp_path / "mine.cu").write_bytes(
        b"\xef\xbb\xbf// caf\xe9\r\n__global__ void mine() {\r\n  oops = 1;\r\n}"
    )
    for source, place in [(path, f"{path}(3)"), ("\n__global__ void mine() { oops = 1; }", "<source>(2)")]:
        with pytest.raises(
            nvkern.Error, match=re.escape(f'{place}: error: identifier "oops" is undefined') + ".*\n.*oops = 1"
        ):
            cubin_of(nvkern.Kernel(source, "mine"))


def test_options_may_define_common_names():
    kernel = nvkern.Kernel("__global__ void k(FLOAT* x) { *x = SIZE; }", "k", options=["-DFLOAT=float", "-DSIZE=5 -1"])
    assert arguments.parameters(cubin_of(kernel).probe_symbol)[0].type_name == "float32"


@pytest.mark.parametrize(
    ("source", "name", "options", "error", "message"),
    [
        (b"bytes", "k", (), TypeError, "source is a bytes"),
        ("kernels/mine.cu", "k", (), ValueError, "pass a pathlib.Path"),
        ("a\0b", "k", (), ValueError, "zero byte"),
        (SOURCE, "", (), ValueError, "name is ''"),
        (SOURCE, "k", "-O3", ValueError, "options is '-O3'; expected a list"),
        (SOURCE, "k", None, ValueError, "options is None; expected a list"),
        (SOURCE, "k", {"TILE": 64}, ValueError, "options is {'TILE': 64}; expected a list"),
        (SOURCE, "k", ["-DA=1 -DB=2"], ValueError, "options has '-DA=1 -DB=2', which is several options"),
        (SOURCE, "k", ["-Iinclude --use_fast_math"], ValueError, "which is several options"),
    ],
    ids=range(9),
)
def test_a_bad_definition_is_refused(source, name, options, error, message):
    with pytest.raises(error, match=message):
        nvkern.Kernel(source, name, options=options)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({}, "on the host"),
        ({"grid": 2.0}, "grid is 2.0"),
        ({"grid": (1, 65536)}, "grid is 65536"),
        ({"block": (1, 1, 1, 1)}, "one to three"),
        ({"block": 0}, "block is 0"),
        ({"pdl": "yes"}, "pdl is 'yes'"),
    ],
)
def test_a_bad_launch_is_refused_with_no_gpu(launch, message):
    with pytest.raises(ValueError, match=message):
        AXPY(np.ones(4, np.float32), np.ones(4, np.float32), 1, 4, **{"grid": 1, "block": 32} | launch)


def test_it_reads_each_frameworks_arrays(framework):
    if not framework.on_gpu:
        with pytest.raises(ValueError, match="on the host"):
            AXPY(framework.put(np.ones(4, np.float32)), None, 1, 4, grid=1, block=32)
        return
    x, ones = np.arange(1000, dtype=np.float32), np.ones(1000, np.float32)
    y = framework.put(ones) if framework.writable else on_gpu(ones)
    AXPY(y, framework.put(x), 0.5, 1000, grid=4, block=256)
    np.testing.assert_array_equal(framework.get(y) if framework.writable else y.to_numpy(), 1 + x / 2)


@pytest.mark.gpu
def test_every_kind_of_argument_arrives():
    out, pair = on_gpu(np.zeros(8)), np.array((-7, 2.5), "i4, f4")[()]
    launch = {
        "grid": (2, 3),
        "block": (1, 1, 2),
        "shared_bytes": 80064,
        "cluster": 2 if get_device(0).gpu.has_pdl else None,
    }
    nvkern.Kernel(SOURCE, "kinds")(out, None, 0.1, -(2**40), np.uint8(200), True, pair, **launch)
    assert out.to_numpy().tolist() == [1, 0.1, -(2**40), 200, 1, -7, 2.5, 6]
    nvkern.Kernel(SOURCE, "nothing")(grid=1, block=1)


@pytest.mark.gpu
def test_a_mismatch_launches_nothing_and_the_next_call_works():
    x, y = on_gpu(np.ones(8, np.float32)), on_gpu(np.zeros(8, np.float32))
    for args, launch, message in [
        ((y, x, 1.0), {}, "takes 4 arguments, but 3"),
        ((y, x, 1.0, 8.0), {}, "argument 3 of axpy<float, 1> is 8.0"),
        ((y, on_gpu(np.ones(8)), 1.0, 8), {}, "argument 1 of axpy<float, 1> has dtype float64"),
        ((y, np.ones(8, np.float32), 1.0, 8), {}, "different devices"),
        ((y, x, 1.0, 8), {"block": (64, 32)}, "at most 1024 threads"),
        ((y, x, 1.0, 8), {"shared_bytes": 2**20}, "shared_bytes is 1048576"),
        ((y, x, 1.0, 8), {"grid": 3, "cluster": 2}, "cluster is"),
    ]:
        with pytest.raises(ValueError, match=message):
            AXPY(*args, **{"grid": 1, "block": 32} | launch)
    AXPY(y, x, 1.0, 8, grid=0, block=32)
    AXPY(y, x, 3, 8, grid=1, block=32)
    assert y.to_numpy().tolist() == [3] * 8


@pytest.mark.gpu
def test_a_first_call_in_a_capture_and_a_chain_with_pdl_replay():
    device, kernel = get_device(0), nvkern.Kernel(SOURCE, "axpy<float, 2>")
    x, y = on_gpu(np.ones(4096, np.float32)), on_gpu(np.zeros(4096, np.float32))

    def chain():
        for _ in range(10):
            kernel(y, x, 1, 4096, grid=16, block=256, pdl=True)

    with device.current(), stopwatch.stopwatch(device) as replay, stopwatch.graph_of(chain, device.own_stream) as graph:
        assert not y.to_numpy().any()
        replay(graph)
        replay(graph)
    assert (y.to_numpy() == 40).all()


@pytest.mark.gpu
def test_it_follows_torchs_current_stream_into_a_graph():
    import torch

    x, y, graph = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda"), torch.cuda.CUDAGraph()
    with no_collection(), torch.cuda.graph(graph):
        AXPY(y, x, 1, 64, grid=1, block=64)
    graph.replay()
    graph.replay()
    assert y.tolist() == [2] * 64


@pytest.mark.gpu
def test_threads_share_a_cold_kernel():
    kernel = nvkern.Kernel(SOURCE, "axpy<float, 3>")

    def work(a):
        y = on_gpu(np.zeros(32, np.float32))
        kernel(y, on_gpu(np.ones(32, np.float32)), a, 32, grid=1, block=32)
        return y.to_numpy().tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[3 * a] * 32 for a in range(8)]

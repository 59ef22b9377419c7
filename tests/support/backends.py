"""The places where a test can run an op: NumPy arrays go in and come out, whatever the framework."""

import functools
import gc
from contextlib import contextmanager, nullcontext

import numpy as np

import nvkern
from nvkern.core.formats import DType
from nvkern.core.plan import forget_plans  # noqa: F401 (tests import it from here)
from nvkern.runtime.device import device_count, get_device
from nvkern.runtime.driver import check, cuda
from tools.bench.internals import as_sm_80, sm_80_paths  # noqa: F401 (the benchmark times what the tests check)


@functools.cache
def why_no_gpu():
    try:
        return None if device_count() else "the driver sees no GPU"
    except nvkern.Error as error:
        return str(error)


def bits(array):
    return array.view(f"u{array.itemsize}")


class Backend:
    """`put` keeps the array's strides and offset, so a test lays out its operands in NumPy."""

    module = "numpy"
    on_gpu = False
    writable = True

    def put(self, array):
        return array

    def get(self, array):
        return array

    def poisoned(self, shape, dtype):
        """An output in which every byte is 0xFF: NaN in each float type."""
        dtype = np.dtype(dtype)
        return self.put(np.full(shape, -1, f"i{dtype.itemsize}").view(dtype))

    def upload(self, memory):
        """A copy of a flat uint8 array."""
        return memory.copy()

    def window(self, memory, offset, like):
        """An array `offset` bytes into what `upload` gave, with the shape, strides and type of `like`."""
        return np.ndarray(like.shape, like.dtype, memory, offset, like.strides)

    def new_stream(self):
        """One that does not wait for the default stream."""
        return None

    def using(self, stream):
        return nullcontext()

    def synchronise(self):
        if self.on_gpu:
            with get_device(0).current():
                check(cuda.cuCtxSynchronize(), "finish the GPU's work")


def whole(array):
    """The bytes of the allocation that `array` lies in, and its offset there."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if array.size == 0:
        return np.full(16, 0xFF, np.uint8), 0
    return np.ravel(bits(root), order="K").view(np.uint8), array.ctypes.data - root.ctypes.data


@contextmanager
def no_collection():
    """The collector could destroy an earlier test's graph, and that voids a capture which is under way."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Torch(Backend):
    module = "torch"

    def __init__(self, device):
        self.device, self.on_gpu = device, device != "cpu"

    def put(self, array):
        if array is None:
            return None
        memory, offset = whole(array)
        return self.window(self.upload(memory), offset, array)

    def upload(self, memory):
        import torch

        return torch.from_numpy(memory.copy()).to(self.device)

    def window(self, memory, offset, like):
        import torch

        flat = memory.view(getattr(torch, like.dtype.name))
        return flat.as_strided(like.shape, [s // like.itemsize for s in like.strides], offset // like.itemsize)

    def get(self, array):
        import torch

        dtype = DType(str(array.dtype).removeprefix("torch.")).numpy
        integers = getattr(torch, f"int{8 * array.itemsize}")
        return array.detach().view(integers).cpu().numpy().view(dtype)

    def new_stream(self):
        import torch

        return torch.cuda.Stream() if self.on_gpu else None

    def using(self, stream):
        import torch

        return nullcontext() if stream is None else torch.cuda.stream(stream)

    @no_collection()
    def capture(self, function):
        """Capture on the current stream. Returns what `function` did, and what replays it on the current stream."""
        import torch

        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            return function(), graph.replay
        finally:
            graph.capture_end()


class Cupy(Backend):
    module = "cupy"
    on_gpu = True

    put = Torch.put

    def upload(self, memory):
        import cupy

        return cupy.asarray(memory)

    def window(self, memory, offset, like):
        import cupy

        return cupy.ndarray(like.shape, bits(like).dtype, memory.data + offset, like.strides).view(like.dtype)

    def get(self, array):
        return bits(array).get().view(array.dtype)

    def new_stream(self):
        import cupy

        return cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    @no_collection()
    def capture(self, function):
        import cupy

        stream = cupy.cuda.get_current_stream()
        stream.begin_capture()
        try:
            result = function()
        finally:
            graph = stream.end_capture()
        return result, graph.launch


class Jax(Backend):
    """JAX has only row-major arrays, so a column-major one goes through `transposed` and any other is copied."""

    module = "jax"
    writable = False

    def __init__(self, platform):
        self.platform, self.on_gpu = platform, platform != "cpu"

    def put(self, array):
        import jax

        if array is None:
            return None
        if array.ndim in (2, 3) and not array.flags.c_contiguous and array.swapaxes(-1, -2).flags.c_contiguous:
            return nvkern.transposed(self.put(array.swapaxes(-1, -2)))
        return jax.device_put(array.copy(order="C"), jax.devices(self.platform)[0])

    def get(self, array):
        return np.asarray(array)


BACKENDS = {
    "numpy": Backend(),
    "torch-cpu": Torch("cpu"),
    "jax-cpu": Jax("cpu"),
    "torch": Torch("cuda"),
    "cupy": Cupy(),
    "jax": Jax("gpu"),
}


@contextmanager
def green_context(sms):
    import torch

    green = torch.cuda.GreenContext.create(num_sms=sms, device_id=0)
    green.set_context()
    try:
        yield
    finally:
        torch.cuda.synchronize()
        green.pop_context()


def checking_graph(backend, function):
    """A graph of `function` that also counts the elements which differ from an eager call's."""
    expected = function()
    wrong = backend.put(np.zeros((), np.int64))

    def run_and_compare():
        result = function()
        wrong.add_((result != expected).sum())
        result.fill_(np.nan)

    run_and_compare()
    return wrong, backend.capture(run_and_compare)[1], expected


class Producer:
    """All that it shows of its array is DLPack."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, **more):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream, **more)

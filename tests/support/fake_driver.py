"""A stand-in for the CUDA driver, so that contexts, streams, the launcher and repeated calls run with no GPU.

Kernels are recorded and never run. Device memory is host memory, so a test can read and write it through NumPy.

A test takes the fixture `fake`, or enters `installed(...)` for other cards or another driver. A subprocess, with
this folder on its path, calls `install(...)` before it first touches the driver.
"""

import collections
import contextlib
import ctypes
import gc
import itertools
import math
import struct
import threading
import types
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

from nvkern.interop import arrays, dlpack
from nvkern.interop.adapter import Adapter, numpy_view
from nvkern.runtime import compiler, device, driver, params
from nvkern.runtime.driver import cuda
from tests.support.backends import Backend, forget_plans, whole

Card = collections.namedtuple("Card", "name major minor sms shared_bytes")
H100 = Card("Fake H100", 9, 0, 132, 232448)
A100 = Card("Fake A100", 8, 0, 108, 166912)
T4 = Card("Fake T4", 7, 5, 40, 65536)

OK = cuda.CUresult.CUDA_SUCCESS
_RELAXED = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_GLOBAL = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
_PDL = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_CLUSTER = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
_COOPERATIVE = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
_U32, _U64 = ctypes.c_uint32, ctypes.c_uint64
_ENCODE = ctypes.CFUNCTYPE(
    ctypes.c_int, _U64, _U32, _U32, _U64, *[ctypes.POINTER(_U64)] * 2, *[ctypes.POINTER(_U32)] * 2, *[_U32] * 4
)
_MAP_FORMAT = "=4Q2I4I72x"
_handles = itertools.count(1 << 16, 16)  # never reused, so that one left from another test is invalid

# The fake's 128 bytes for a tensor map. Like the driver's arguments, it has the columns first.
Map = collections.namedtuple(
    "Map", "address columns rows stride_bytes box_columns box_rows element swizzle promotion fill"
)


class Refusal(Exception):
    """Becomes the status of this name."""


@dataclass(eq=False)
class Context:
    handle: int
    device: int
    parent: "Context | None" = None  # a green context shares the modules and events of the primary one
    sms: int | None = None  # if it has fewer than the card

    @property
    def family(self):
        return self.parent or self


class Stream:
    """Its work is done as soon as it is queued, unless it is paused or waits for a stream that is."""

    def __init__(self, handle, context):
        self.handle, self.context = handle, context
        self.pauses, self.capture = set(), None

    def __cuda_stream__(self):
        return 0, self.handle

    def pause(self):
        """Hold up the work that is queued from now on. Returns what lets it go."""
        self.pauses.add(pause := threading.Event())
        return pause.set

    @property
    def is_done(self):
        return all(pause.is_set() for pause in self.pauses)


@dataclass(frozen=True)
class Launched:
    name: str  # such as "swiglu_quant<Bf16, 16>"; mangled for a kernel that was really compiled
    context: Context  # the one that it runs in, which is its stream's
    stream: Stream
    grid: tuple
    block: tuple
    shared_bytes: int
    cluster: tuple
    pdl: bool
    captured: bool
    file: str | None  # of a built-in kernel that was not compiled; the others have no `bytes`
    bytes: bytes

    @property
    def params(self):
        """The members of `Params`, under names such as "a.data"."""
        values = {}
        for field in params.fields(self.file)[0]:
            (value,) = struct.unpack_from(f"={field.code}", self.bytes, field.offset)
            is_map = field.code == params.TENSOR_MAP_CODE
            values[".".join(field.path)] = Map(*struct.unpack(_MAP_FORMAT, value)) if is_map else value
        return values


class _ThreadState(threading.local):
    def __init__(self):
        self.contexts, self.capture_mode, self.streams = [], _GLOBAL, {}


class FakeDriver:
    """Each method whose name starts with `cu` and a capital replaces that function of the bindings."""

    def __init__(self, cards, version):
        self.cards, self.version = cards, version
        self.launches, self.synchronised = [], []
        self.stand_ins = {}  # by a part of a kernel's name: a struct format of its parameters, and a function of them
        self.primaries, self.events, self.memory = {}, {}, {}  # the open contexts by GPU; what lives, by its handle
        self.calls = collections.Counter()
        self.thread = _ThreadState()
        self._contexts, self._streams, self._modules, self._functions, self._graphs = {}, {}, {}, {}, {}
        self._encode = _ENCODE(self._encode_tiled)

    def primary(self, index=0):
        if index not in self.primaries:
            self.primaries[index] = self.new_context(index)
        return self.primaries[index]

    def new_context(self, index=0, green=False):
        context = Context(next(_handles), index, self.primary(index) if green else None, 16 if green else None)
        self._contexts[context.handle] = context
        return context

    def destroy(self, context):
        del self._contexts[context.handle]

    @property
    def context(self):
        return self.thread.contexts[-1] if self.thread.contexts else None

    def set_context(self, context):
        """Replace the top of this thread's stack, as `cudaSetDevice` does."""
        self.thread.contexts[-1:] = [context] if context else []

    def new_stream(self, context=None):
        stream = Stream(next(_handles), context or self.context or self.primary())
        self._streams[stream.handle] = stream
        return stream

    def stream(self, handle=0):
        """Handles 0 and 1 name the current context's default stream, and 2 this thread's."""
        if (handle := int(handle)) > 2:
            return self._find(self._streams, handle)
        key = self._current(), threading.get_ident() if handle == 2 else None
        return self._streams.setdefault(key, Stream(handle & 2, self.context))

    @contextlib.contextmanager
    def capturing(self, stream):
        """A capture in the global mode. Yields a list that ends up with its launches, and fails if it was spoilt."""
        self.cuStreamBeginCapture(stream.handle, _GLOBAL)
        capture = stream.capture
        try:
            yield capture.launches
        finally:
            stream.capture = None
        assert not capture.spoilt, "a call that a capture forbids was made"

    def _find(self, table, handle):
        if int(handle) not in table:
            raise Refusal("INVALID_HANDLE")
        return table[int(handle)]

    def _add(self, table, value):
        table[handle := next(_handles)] = value
        return handle

    def _current(self):
        if self.context is None or self.context.handle not in self._contexts:
            raise Refusal("INVALID_CONTEXT")
        return self.context

    def _forbidden_in_captures(self):
        for stream in list(self._streams.values()) if self.thread.capture_mode != _RELAXED else ():
            if (capture := stream.capture) and (capture.mode == _GLOBAL or capture.thread == threading.get_ident()):
                capture.spoilt = True
                raise Refusal("STREAM_CAPTURE_UNSUPPORTED")

    def cuInit(self, flags):
        if self.version is None:
            raise RuntimeError("Failed to dlopen libcuda.so.1")
        if self.version < (12, 0):
            raise RuntimeError("Failed to get cuGetProcAddress_v2")
        if not self.cards:
            raise Refusal("NO_DEVICE")

    def cuDriverGetVersion(self):
        return self.version[0] * 1000 + self.version[1] * 10

    def library(self, name):
        """What ctypes finds."""
        assert name == "libcuda.so.1"
        if self.version is None:
            raise OSError("libcuda.so.1: cannot open shared object file")

        def get_version(reference):
            reference._obj.value = self.cuDriverGetVersion()
            return 0

        return types.SimpleNamespace(cuDriverGetVersion=get_version)

    def cuDeviceGetCount(self):
        return len(self.cards)

    def cuDeviceGet(self, index):
        if not 0 <= index < len(self.cards):
            raise Refusal("INVALID_DEVICE")
        return cuda.CUdevice(index)

    def cuDeviceGetName(self, size, handle):
        return self.cards[int(handle)].name.encode().ljust(size, b"\0")

    def cuDeviceGetAttribute(self, which, handle):
        card = self.cards[int(handle)]
        tells_limit = self.context and self.context.device == int(handle) and not self.context.parent  # as MPS does
        return {
            "COMPUTE_CAPABILITY_MAJOR": card.major,
            "COMPUTE_CAPABILITY_MINOR": card.minor,
            "MULTIPROCESSOR_COUNT": (tells_limit and self.context.sms) or card.sms,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": card.shared_bytes,
            "L2_CACHE_SIZE": 1 << 16,
        }[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, handle):
        return cuda.CUcontext(self.primary(int(handle)).handle)

    def cuCtxGetCurrent(self):
        return cuda.CUcontext(self.context.handle if self.context else 0)

    def cuCtxGetDevice(self):
        return cuda.CUdevice(self._current().device)

    def cuCtxGetId(self, context):
        return self._find(self._contexts, context).handle // 16

    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(self._find(self._contexts, context))

    def cuCtxPopCurrent(self):
        return cuda.CUcontext(self.thread.contexts.pop().handle)

    def cuCtxSynchronize(self):
        for stream in list(self._streams.values()):
            if stream.context.family is self._current().family:
                self._finish(stream)

    def cuModuleLoadData(self, image):
        self._forbidden_in_captures()
        return self._add(self._modules, (self._current(), image))

    def cuModuleGetFunction(self, module, symbol):
        context, image = self._find(self._modules, module)
        file = image.removeprefix(b"fake ").decode() if image.startswith(b"fake ") else None
        return self._add(self._functions, types.SimpleNamespace(context=context, name=symbol.decode(), file=file))

    def cuFuncGetAttribute(self, which, function):
        return {"SHARED_SIZE_BYTES": 0, "MAX_THREADS_PER_BLOCK": 1024}[which.name.removeprefix("CU_FUNC_ATTRIBUTE_")]

    def cuFuncSetAttribute(self, function, which, value):
        self._find(self._functions, function).most_shared_bytes = value

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        function, stream = self._find(self._functions, function), self.stream(config.hStream)
        if not function.context.family is stream.context.family is self._current().family:
            raise Refusal("INVALID_HANDLE")
        values = {attribute.id: attribute.value for attribute in config.attrs[: config.numAttrs]}
        pdl = _PDL in values and bool(values[_PDL].programmaticStreamSerializationAllowed)
        cluster = tuple(getattr(values[_CLUSTER].clusterDim, axis) if _CLUSTER in values else 1 for axis in "xyz")
        grid, block = (tuple(getattr(config, f"{name}Dim{axis}") for axis in "XYZ") for name in ("grid", "block"))
        if (
            0 in grid + block
            or any(size % step for size, step in zip(grid, cluster, strict=True))
            or config.sharedMemBytes > function.most_shared_bytes
            or (values and self.cards[stream.context.device].major < 9)
        ):
            raise Refusal("INVALID_VALUE")
        if _COOPERATIVE in values and math.prod(grid) > (stream.context.sms or self.cards[stream.context.device].sms):
            raise Refusal("COOPERATIVE_LAUNCH_TOO_LARGE")
        if pdl and stream.capture and self.version < (12, 3):
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")
        data = b""
        if function.file:
            data = ctypes.string_at(ctypes.c_void_p.from_address(arguments).value, params.fields(function.file)[1])
        for name, (codes, stand_in) in self.stand_ins.items():
            if name in function.name and not stream.capture:
                pointers = zip(codes, (ctypes.c_void_p * len(codes)).from_address(arguments), strict=True)
                stand_in(
                    block,
                    *(struct.unpack(code, ctypes.string_at(at, struct.calcsize(code)))[0] for code, at in pointers),
                )
        facts = grid, block, config.sharedMemBytes, cluster, pdl, bool(stream.capture), function.file, data
        self.launches.append(Launched(function.name, stream.context, stream, *facts))
        if stream.capture:
            stream.capture.launches.append(self.launches[-1])

    def cuStreamCreate(self, flags):
        return self.new_stream(self._current()).handle

    def cuStreamGetCtx(self, stream):
        return cuda.CUcontext(self.stream(stream).context.handle)

    def cuStreamIsCapturing(self, stream):
        return cuda.CUstreamCaptureStatus(int(bool(self.stream(stream).capture)))

    def _finish(self, stream):
        self.synchronised.append(stream)
        for pause in list(stream.pauses):
            pause.set()

    def cuStreamSynchronize(self, stream):
        """It lets a paused stream go, where the driver would wait."""
        if capture := self.stream(stream).capture:
            capture.spoilt = True
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")
        self._forbidden_in_captures()
        self._finish(self.stream(stream))

    def cuStreamWaitEvent(self, stream, event, flags):
        self.stream(stream).pauses |= self._find(self.events, event).pauses

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self.thread.capture_mode = self.thread.capture_mode, mode
        return previous

    def cuStreamBeginCapture(self, stream, mode):
        capture = types.SimpleNamespace(mode=mode, thread=threading.get_ident(), launches=[], spoilt=False)
        self.stream(stream).capture = capture

    def cuStreamEndCapture(self, stream):
        capture, self.stream(stream).capture = self.stream(stream).capture, None
        if capture.spoilt:
            raise Refusal("STREAM_CAPTURE_INVALIDATED")
        return self._add(self._graphs, capture.launches)

    def cuGraphInstantiate(self, graph, flags):
        return self._add(self._graphs, self._find(self._graphs, graph))

    def cuGraphLaunch(self, graph, stream):
        self._find(self._graphs, graph), self.stream(stream)

    def cuGraphDestroy(self, graph):
        del self._graphs[graph]

    cuGraphUpload, cuGraphExecDestroy = cuGraphLaunch, cuGraphDestroy

    def cuEventCreate(self, flags):
        return self._add(self.events, types.SimpleNamespace(context=self._current(), pauses=set()))

    def cuEventRecord(self, event, stream):
        event, stream = self._find(self.events, event), self.stream(stream)
        if event.context.family is not stream.context.family:
            raise Refusal("INVALID_HANDLE")
        event.pauses = set(stream.pauses)

    def cuEventQuery(self, event):
        self._forbidden_in_captures()
        if self._find(self.events, event).context.handle not in self._contexts:
            raise Refusal("CONTEXT_IS_DESTROYED")
        if not all(pause.is_set() for pause in self.events[event].pauses):
            raise Refusal("NOT_READY")

    def cuEventElapsedTime(self, start, end):
        return 0.1

    def cuEventDestroy(self, event):
        del self.events[event]

    def cuMemAlloc(self, size_bytes):
        self._current(), self._forbidden_in_captures()
        memory = aligned_bytes(size_bytes)
        self.memory[memory.ctypes.data] = memory
        return memory.ctypes.data

    def cuMemFree(self, address):
        self._current(), self._forbidden_in_captures()
        del self.memory[address]

    def cuMemcpyDtoDAsync(self, destination, source, size_bytes, stream):
        self.stream(stream)
        ctypes.memmove(destination, source, size_bytes)

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync

    def cuMemsetD8Async(self, address, byte, size_bytes, stream):
        self.stream(stream)
        ctypes.memset(address, byte, size_bytes)

    def cuGetProcAddress(self, symbol, version, flags):
        assert (symbol, version) == (b"cuTensorMapEncodeTiled", 12000)
        return ctypes.cast(self._encode, ctypes.c_void_p).value

    def _encode_tiled(self, destination, element, rank, address, shape, strides, box, steps, interleave, *more):
        if self.context is None:
            return int(cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT)
        if (
            destination % 64
            or (steps[:rank], interleave) != ([1] * rank, 0)
            or address % 16
            or any(stride % 16 or stride >= 2**40 for stride in strides[: rank - 1])
            or not all(0 < size <= 2**32 for size in shape[:rank])
            or not all(0 < size <= 256 for size in box[:rank])
        ):
            return int(cuda.CUresult.CUDA_ERROR_INVALID_VALUE)
        encoded = struct.pack(_MAP_FORMAT, address, *shape[:2], strides[0], *box[:2], element, *more)
        ctypes.memmove(destination, encoded, 128)
        return 0

    def cuTensorMapReplaceAddress(self, descriptor, address):
        self._current()
        if descriptor.getPtr() % 64 or address % 16:
            raise Refusal("INVALID_VALUE")
        _U64.from_address(descriptor.getPtr()).value = address

    def binding(self, name):
        """The method, with the bindings' way to return a status."""
        method = getattr(self, name)

        def function(*arguments):
            self.calls[name] += 1
            try:
                value = method(*arguments)
            except Refusal as refusal:
                return getattr(cuda.CUresult, f"CUDA_ERROR_{refusal}"), None
            return (OK,) if value is None else (OK, value)

        return function


def aligned_bytes(count):
    memory = np.zeros(count + 256, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:count]


class Array:
    """An array on a fake GPU. A repeated call finds it by its layout, as it does CuPy's."""

    def __init__(self, host, device=0, stream=0):
        self.host, self.device, self.stream = host, device, stream  # the stream that it was allocated on
        self.shape, self.dtype = host.shape, host.dtype

    @property
    def address(self):
        return self.host.ctypes.data

    def __getitem__(self, index):
        return type(self)(self.host[index], self.device, self.stream)


class GuardedArray(Array):
    """A repeated call finds it by its address and a guard, as it does torch's."""


class Producer:
    """An array on a fake GPU that shows nothing but DLPack."""

    def __init__(self, host, device=0):
        self.host, self.device, self.streams = host, device, []

    def __dlpack_device__(self):
        return dlpack.CUDA, self.device

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        self.streams.append(stream)
        return dlpack.write(numpy_view(self.host.ctypes.data, self.host, self.device, True), self, max_version)


class FakeAdapter(Adapter):
    def __init__(self, fake, kind):
        self.fake, self.kind = fake, kind
        if kind is GuardedArray:
            self.address_of, self.pool_knows_capture = self._address_of, True

    def _address_of(self, array):
        if type(array) is not self.kind:
            raise TypeError("not an array of this framework")
        return array.address

    def guard(self, arrays):
        keys = [self.read(array)[1] for array in arrays]
        return lambda *others: [self.read(array)[1] for array in others] == keys

    def view(self, array):
        return numpy_view(array.address, array.host, array.device, True)

    def allocator(self, layout, device):
        def allocate():
            host = aligned_bytes(layout.size * layout.dtype.itemsize).view(layout.dtype.numpy).reshape(layout.shape)
            return self.kind(host, device, self.current_stream(device)), host.ctypes.data

        return allocate

    def current_stream(self, device):
        return self.fake.thread.streams.get((self.kind, device), 0)

    def using_stream(self, stream, device):
        return mock.patch.dict(self.fake.thread.streams, {(self.kind, device): stream})


class FakeBackend(Backend):
    """For `Call.on`, with arrays of `kind`: `Array`, `GuardedArray` or `Producer`."""

    on_gpu = True

    def __init__(self, kind=Array, device=0):
        self.kind, self.device = kind, device

    def put(self, array):
        if array is None:
            return None
        memory, offset = whole(array)
        (copy := aligned_bytes(len(memory)))[:] = memory
        return self.kind(np.ndarray(array.shape, array.dtype, copy, offset, array.strides), self.device)

    def upload(self, memory):
        return self.put(memory)

    def window(self, memory, offset, like):
        return self.kind(super().window(memory.host, offset, like), self.device)

    def get(self, array):
        return array.host if isinstance(array, Array | Producer) else array.to_numpy()

    def using(self, stream):
        return arrays._adapters[self.kind].using_stream(stream.handle, self.device)


def _missing(name):
    def function(*arguments):
        raise AssertionError(f"the fake driver has no {name}")

    return function


@contextlib.contextmanager
def installed(cards=(H100, H100), version=(13, 0), compiles=False):
    """`version` is None for a machine with no driver. No context is open or current at first.

    Unless it `compiles`, built-in kernels get stand-ins for cubins, and NVRTC's version need not suit the driver's.
    """
    fake, is_installed = FakeDriver(cards, version), True
    get_cubins, free = compiler.get_cubins, device.Device.free

    def stand_ins(programs):
        return [
            compiler.Cubin(b"fake " + each.file.encode(), each.name, "") if each.is_builtin else get_cubins([each])[0]
            for each in programs
        ]

    names = [name for name in dir(cuda) if name.startswith("cu") and name[2].isupper()]
    functions = {name: fake.binding(name) if hasattr(fake, name) else _missing(name) for name in names}
    patches = [
        mock.patch.dict(vars(cuda), functions),
        mock.patch.object(driver, "ctypes", types.SimpleNamespace(**vars(ctypes) | {"CDLL": fake.library})),
        mock.patch.dict(device._devices, clear=True),
        mock.patch.dict(arrays._adapters, {kind: FakeAdapter(fake, kind) for kind in (Array, GuardedArray)}),
        mock.patch.dict(arrays.READERS),
        mock.patch.dict(arrays.ADDRESSES),
        # A buffer that outlives the fake must not reach the real driver.
        mock.patch.object(device.Device, "free", lambda *arguments: is_installed and free(*arguments)),
    ]
    if not compiles:
        patches.append(mock.patch.multiple(compiler, get_cubins=stand_ins, require_match=lambda *_: None))

    def forget():
        forget_plans()
        driver.why_no_gpu.cache_clear()

    if device.open_devices():  # nor may a real one reach the fake
        _drain()
        gc.collect()
    with contextlib.ExitStack() as stack:
        stack.callback(forget)
        for patch in patches:
            stack.enter_context(patch)
        forget()
        try:
            yield fake
        finally:
            for stream in list(fake._streams.values()):
                fake._finish(stream)
            _drain()
            for each in device.open_devices():
                each._in_flight.close()
            is_installed = False


def _drain():
    for each in device.open_devices():
        with each.current():
            cuda.cuCtxSynchronize()
        each.drop_finished()


_for_good = []


def install(*arguments, **options):
    """`installed`, for the rest of the process."""
    _for_good.append(installed(*arguments, **options))
    return _for_good[-1].__enter__()


@pytest.fixture
def fake():
    """Two H100s and a CUDA 13 driver, with GPU 0's primary context current, as a framework leaves it."""
    with installed() as fake:
        fake.set_context(fake.primary(0))
        yield fake

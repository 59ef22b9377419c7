"""Arrays of any other DLPack producer, and memory of nvkern's own for their results."""

import functools
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from nvkern.core.formats import DType
from nvkern.interop import dlpack
from nvkern.interop.adapter import DTYPES_BY_NAME, NO_PADDING, Adapter, Allocator
from nvkern.interop.view import HOST, Layout, View
from nvkern.runtime.device import get_device


class Buffer:
    """A row-major array in nvkern's own memory, which exports DLPack."""

    def __init__(self, layout: Layout, device: int) -> None:
        self.stream: int | None = None  # the one that last wrote it
        size_bytes = layout.size * layout.dtype.itemsize
        if device == HOST:
            self._memory = np.empty(size_bytes + 64, np.uint8)
            address = self._memory.ctypes.data + -self._memory.ctypes.data % 64
        else:
            address = get_device(device).allocate(size_bytes)
            weakref.finalize(self, get_device(device).free, address).atexit = False
        self.view = View(address, layout, device)

    @staticmethod
    def from_numpy(array: np.ndarray, layout: Layout, device: int) -> "Buffer":
        source = np.ascontiguousarray(array)
        with get_device(device).current():
            buffer = Buffer(layout, device)
            get_device(device).upload(buffer.view.address, source.ctypes.data, source.nbytes)
        return buffer

    def __reduce__(self) -> NoReturn:
        """A copy would have the address, but would not keep the memory."""
        raise TypeError("an nvkern buffer cannot be copied or pickled; pass it to a framework's from_dlpack first")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self.view.layout.dtype.numpy

    def to_numpy(self) -> np.ndarray:
        if self.view.device == HOST:
            return self.view.as_numpy(self)
        array, device = np.empty(self.shape, self.dtype), get_device(self.view.device)
        stream = device.own_stream if self.stream is None else self.stream
        with device.current(stream):
            device.download(array.ctypes.data, self.view.address, array.nbytes, stream)
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.view.device == HOST else (dlpack.CUDA, self.view.device)

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("an nvkern buffer is exported only where it lies, with no copy")
        if self.stream is not None and stream != -1:
            device = get_device(self.view.device)
            with device.current(self.stream):
                device.order(self.stream, stream or 0)
        return dlpack.write(self.view, self, max_version)


@dataclass(frozen=True)
class Transposed:
    """The transpose of a matrix, or of each in a stack, whose framework has no strided views."""

    array: Any


@dataclass(frozen=True)
class Borrowed:
    """A producer's array for the length of one call."""

    view: View
    producer: Any
    capsule: Any


def producer_of(array: Any) -> Any:
    return array.array if isinstance(array, Transposed) else array


def is_jax(producer: Any) -> bool:
    return type(producer).__module__.partition(".")[0] in ("jax", "jaxlib")


def is_tracer(array: Any) -> bool:
    return is_jax(producer := producer_of(array)) and type(producer).__name__.endswith("Tracer")


def jax_layout(array: Any) -> Layout:
    """From the shape and dtype alone, which is all that a tracer has. In memory, JAX's arrays are row-major."""
    producer = producer_of(array)
    return _jax_layout(tuple(producer.shape), producer.dtype, producer is not array)


@functools.lru_cache(maxsize=1024)
def _jax_layout(shape: tuple[int, ...], their_dtype: Any, is_transposed: bool) -> Layout:
    dtype = DTYPES_BY_NAME.get(str(their_dtype))
    if not all(isinstance(size, int) for size in shape):
        raise ValueError(f"has shape {shape}; its sizes must be known")
    if str(their_dtype) == "float4_e2m1fn":
        if not shape or shape[-1] % 2:
            raise ValueError("is FP4 that does not fill whole bytes; pack two values a byte along K")
        shape, dtype = (*shape[:-1], shape[-1] // 2), DType.FP4
    if dtype is None:
        raise ValueError(f"has dtype {their_dtype}, which nvkern does not take")
    layout = Layout.dense(shape, dtype)
    if is_transposed:
        _require_matrices(layout)
        layout = layout.transposed
    return View.of(0, layout.shape, layout.strides, dtype, HOST).layout


def _require_matrices(layout: Layout) -> None:
    if len(layout.shape) not in (2, 3):
        raise ValueError(f"is the transpose of an array of shape {layout.shape}; expected two dimensions, or three")


def locate(array: Any) -> int:
    """The device of a producer's array."""
    producer = producer_of(array)
    if is_tracer(producer):
        cure = "pass a concrete array here" if "nvkern.jax" in sys.modules else "import nvkern.jax first"
        raise TypeError(f"is a JAX tracer; {cure}")
    if not hasattr(producer, "__dlpack__") or not hasattr(producer, "__dlpack_device__"):
        raise TypeError(f"is a {type(producer).__name__}; expected a NumPy, CuPy or torch array, or one with DLPack")
    return dlpack.device_index(*producer.__dlpack_device__())


def borrow(array: Any, stream: int | None) -> Borrowed:
    producer = producer_of(array)
    try:
        capsule = dlpack.request(producer, stream)
    except BufferError as error:
        raise ValueError(f"cannot be exported through DLPack: {error}") from None
    view = dlpack.read(capsule)
    if view.device != dlpack.device_index(*producer.__dlpack_device__()):
        raise ValueError("gave a DLPack capsule on another device than its __dlpack_device__ names")
    if isinstance(array, Transposed):
        _require_matrices(view.layout)
    layout = view.layout.transposed if isinstance(array, Transposed) else view.layout
    writable = view.writable and not is_jax(producer)  # JAX arrays are immutable, though their capsules do not say so
    view = View.of(view.address, layout.shape, layout.strides, layout.dtype, view.device, writable)
    return Borrowed(view, producer, capsule)


class GeneralAdapter(Adapter):
    def view(self, array: Borrowed) -> View:
        return array.view

    def allocator(self, layout: Layout, device: int) -> Allocator:
        if layout.is_padded:
            raise ValueError(NO_PADDING)

        def allocate() -> tuple[Buffer, int]:
            buffer = Buffer(layout, device)
            return buffer, buffer.view.address

        return allocate

    def current_stream(self, device: int) -> int:
        return get_device(device).own_stream

    def finish(self, results: list[Any], arrays: Sequence[Any], stream: int | None) -> list[Any]:
        for buffer in results:
            buffer.stream = stream
        producer = arrays[0].producer
        if not hasattr(producer, "__array_namespace__"):
            return results
        return [producer.__array_namespace__().from_dlpack(buffer) for buffer in results]


ADAPTER = GeneralAdapter()

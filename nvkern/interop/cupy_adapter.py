"""CuPy arrays. CuPy holds FP8 and E8M0 as `ml_dtypes` views of uint8 memory, and packed FP4 as uint8."""

import contextlib
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import cupy
import numpy as np

from nvkern.core.formats import DType
from nvkern.interop.adapter import Adapter, Allocator, in_elements, numpy_view
from nvkern.interop.view import Layout, View


class CupyAdapter(Adapter):
    pointer_of: Any = staticmethod(operator.attrgetter("data.ptr"))
    traits_of: Any = staticmethod(operator.attrgetter("dtype", "_c_contiguous", "data.device_id"))  # `flags` is slower

    def read(self, array: Any) -> tuple[int, Hashable]:
        data = array.data
        address = data.ptr
        return address, (array.shape, array.strides, array.dtype, data.device_id, address & 15)

    def element_strides(self, strides: Sequence[int], dtype: DType) -> Sequence[int]:
        return in_elements(strides, dtype)

    def view(self, array: Any) -> View:
        return numpy_view(array.data.ptr, array, array.data.device_id, True)

    def allocator(self, layout: Layout, device: int) -> Allocator:
        if layout.is_padded:
            return self.sliced_allocator(layout, device)
        shape, dtype = layout.shape, layout.dtype.numpy
        storage = np.dtype(np.uint8) if dtype.itemsize == 1 else dtype
        needs_view, new = storage != dtype, cupy.ndarray

        def allocate() -> tuple[Any, int]:
            array = new(shape, storage)
            return array.view(dtype) if needs_view else array, array.data.ptr

        return allocate

    def current_stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    def using_stream(self, stream: int, device: int) -> contextlib.AbstractContextManager:
        if hasattr(cupy.cuda.Stream, "from_external"):
            return cupy.cuda.Stream.from_external(_StreamHandle(stream))
        return cupy.cuda.ExternalStream(stream, device)  # CuPy 13's only way, which 14 deprecates


class _StreamHandle(int):
    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


ADAPTER = CupyAdapter()

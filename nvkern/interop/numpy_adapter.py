"""NumPy arrays, which run the reference."""

import numpy as np

from nvkern.interop.adapter import Adapter, Allocator, numpy_view
from nvkern.interop.view import HOST, Layout, View


class NumpyAdapter(Adapter):
    def view(self, array: np.ndarray) -> View:
        return numpy_view(array.ctypes.data, array, HOST, array.flags.writeable)

    def allocator(self, layout: Layout, device: int) -> Allocator:
        if layout.is_padded:
            return self.sliced_allocator(layout, device)

        def allocate() -> tuple[np.ndarray, int]:
            array = np.empty(layout.shape, layout.dtype.numpy)
            return array, array.ctypes.data

        return allocate


ADAPTER = NumpyAdapter()

"""The few things that a `PackedWeight` does with an array of any framework, other than pass it to an op."""

import dataclasses
from typing import Any

import numpy as np

from nvkern.core.formats import DType
from nvkern.interop.arrays import allocate_beside
from nvkern.interop.general import Buffer, is_jax, jax_layout, producer_of
from nvkern.interop.streams import about, common_device, on_stream, take
from nvkern.interop.view import HOST, Layout, View
from nvkern.runtime.device import get_device


def layouts_of(labels: tuple[str, ...], arrays: tuple) -> list[Any]:
    layouts: list[Any] = []
    for label, array in zip(labels, arrays, strict=True):
        if is_jax(producer_of(array)):  # a tracer has no memory to borrow
            with about(label):
                layouts.append(jax_layout(array))
        else:
            layouts += [view and view.layout for view in take([label], [array], None).views]
    return layouts


def to_host(label: str, array: Any, stream: Any) -> np.ndarray:
    """A copy. It waits for the array's stream."""
    if (index := common_device([label], [array])) == HOST:
        operands = take([label], [array], None)
        assert operands.views[0]
        return operands.views[0].as_numpy(operands).copy()
    device = get_device(index)
    with on_stream(device, [label], [array], stream, (), wait=True) as (operands, handle):
        view = operands.views[0]
        assert view
        low, high = view.layout.byte_span()
        memory = np.empty(high - low, np.uint8)
        device.download(memory.ctypes.data, view.address + low, memory.size, handle)
    return View(memory.ctypes.data - low, view.layout, HOST).as_numpy(memory).copy()


def on_device(array: np.ndarray | None, device: int) -> Any:
    if array is None or device == HOST:
        return array
    return Buffer.from_numpy(array, Layout.dense(array.shape, DType(array.dtype.name)), device)


def as_type(array: Any, dtype: DType) -> Any:
    """A view of a NumPy, CuPy or torch array. An empty one beside it tells how its framework spells the type."""
    (empty,) = allocate_beside(array, [Layout.dense((0,), dtype)], common_device(["array"], [array]), None)
    return array.view(empty.dtype)


class _BufferRows(Buffer):
    def __init__(self, whole: Buffer, rows: slice) -> None:
        old = whole.view.layout
        layout = dataclasses.replace(old, shape=(*old.shape[:-2], rows.stop - rows.start, old.shape[-1]))
        address = whole.view.address + rows.start * old.strides[-2] * old.dtype.itemsize
        self.view, self.stream, self._whole = View(address, layout, whole.view.device), None, whole


def rows_of(array: Any, rows: slice) -> Any:
    """A view of these rows of each matrix, of an array from `allocate_beside`."""
    return _BufferRows(array, rows) if isinstance(array, Buffer) else array[..., rows, :]

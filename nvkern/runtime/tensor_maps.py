"""The driver's 128-byte descriptors of the matrices that TMA moves."""

import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any

from nvkern.runtime import tracing
from nvkern.runtime.driver import check, cuda
from nvkern.runtime.params import TensorMap

Describe = Callable[[int], bytes]  # gives the descriptor of a matrix whose array is at this address
_MAX_DESCRIPTORS = 512  # addresses remembered for each matrix
_STAND_IN_ADDRESS = 1 << 20
# cuTensorMapEncodeTiled takes the map, its type and rank, the address, four arrays of sizes, and four enums.
_encode_tiled_at = functools.cache(
    ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, *[ctypes.c_void_p] * 5, *[ctypes.c_int] * 4
    )
)
_SIZES = struct.Struct("=4Q3Q4I4I")  # those arrays: the shape, the stride, the box and the steps within it
_ELEMENTS = {
    size: int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}")) for size in (1, 2, 4, 8)
}
_ENUMS = {
    swizzle_bytes: (
        int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{name}")),
        int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    for swizzle_bytes, name in ((0, "NONE"), (64, "64B"), (128, "128B"))
}


def aligned_buffer(size: int) -> tuple[Any, int]:
    """A buffer, and the offset in it of `size` bytes that are aligned as a tensor map must be."""
    buffer = (ctypes.c_char * (size + 128))()
    return buffer, -ctypes.addressof(buffer) % 128


class _Workspace(threading.local):
    """The bindings' own wrapper encodes into a Python object, which lacks the alignment that the driver needs."""

    def __init__(self) -> None:
        buffer, offset = aligned_buffer(128 + _SIZES.size)
        memory = memoryview(buffer).cast("B")[offset:]
        self.map, self.sizes, self.address = memory[:128], memory[128:], ctypes.addressof(buffer) + offset
        self.size_addresses = [self.address + 128 + offset for offset in (0, 32, 56, 72)]
        self.descriptor = cuda.CUtensorMap(_ptr=self.address)


_workspace = _Workspace()


class _Descriptors(dict[int, bytes]):
    """Those of one matrix, by its array's address."""

    __slots__ = ("__weakref__", "_doing", "_offset_bytes", "_template")

    def __init__(self, encoder: int, doing: str, is_swizzled: bool, is_ragged: bool, numbers: tuple) -> None:
        self._offset_bytes, itemsize, rows, columns, stride_bytes, box_rows, box_columns, run, apart = numbers
        self._doing, own = doing, _workspace
        rank, shape, box, steps = 2, (columns, rows, 1, 1), (box_columns, box_rows, 1, 1), (1, 1, 1)
        if run:
            shape, box = (columns, run, 2, rows // (2 * run)), (box_columns, run, 2, box_rows // (2 * run))
            rank, steps = 4, (1, apart, run)
        elif is_ragged:
            rank, shape = 3, (columns, box_rows, rows + 1, 1)
            self._offset_bytes -= box_rows * stride_bytes
        _SIZES.pack_into(own.sizes, 0, *shape, *(step * stride_bytes for step in steps), *box, 1, 1, 1, 1)
        enums = _ENUMS[is_swizzled * box_columns * itemsize]
        arguments = own.address, _ELEMENTS[itemsize], rank, _STAND_IN_ADDRESS, *own.size_addresses, *enums
        check((_encode_tiled_at(encoder)(*arguments),), doing)
        self._template = own.map.tobytes()

    def __missing__(self, address: int) -> bytes:
        memory = _workspace.map
        memory[:] = self._template
        check(cuda.cuTensorMapReplaceAddress(_workspace.descriptor, address + self._offset_bytes), self._doing)
        if len(self) >= _MAX_DESCRIPTORS:
            self.clear()
        self[address] = descriptor = memory.tobytes()
        return descriptor


# A weight has the same descriptors at most token counts.
_shared: weakref.WeakValueDictionary[tuple, _Descriptors] = weakref.WeakValueDictionary()


def describer(matrix: TensorMap) -> Callable[[tracing.Numbers], Describe]:
    """For a matrix whose sizes may be traced. It and all that it gives need a current context."""
    doing = f"describe {matrix.data.array} to TMA"
    fixed = (
        check(cuda.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0), doing),
        doing,
        bool(matrix.swizzled),
        matrix.ragged,
    )
    sizes = (
        matrix.data.offset_bytes,
        matrix.itemsize,
        *matrix.shape,
        matrix.stride_bytes,
        *matrix.box,
        matrix.run,
        matrix.apart,
    )
    read = tracing.reader(*sizes)
    if tracing.varies(*sizes):
        return lambda numbers: _Descriptors(*fixed, read(numbers)).__getitem__
    key = (*fixed, read([]))
    if (descriptors := _shared.get(key)) is None:
        descriptors = _shared[key] = _Descriptors(*key)
    return lambda _: descriptors.__getitem__

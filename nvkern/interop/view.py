"""What nvkern knows of an array."""

import math
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nvkern.core.formats import DType, round_up

HOST = -1  # in place of a GPU's index
MAX_ALIGNMENT = 16
MAX_SPAN_BYTES = 2**40  # more than any GPU's memory, and the limit on a tensor map's stride
_MAX_ELEMENTS = 2**48  # a broadcast array may have more than it spans
_ADDRESS_END = 2**63


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Layout:
    """All of an array that a plan may depend on. Strides count elements; that of a length-1 axis means nothing."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    alignment: int = MAX_ALIGNMENT  # of its address, in bytes

    @staticmethod
    def dense(shape: Sequence[int], dtype: DType) -> "Layout":
        return Layout(tuple(shape), row_major_strides(shape), dtype)

    def padded(self, alignment_bytes: int) -> "Layout":
        """Row-major, with a gap after each row, up to a multiple of this many bytes."""
        pitch = round_up(self.shape[-1], alignment_bytes // self.dtype.itemsize)
        return Layout(self.shape, row_major_strides((*self.shape[:-1], pitch)), self.dtype)

    @property
    def is_padded(self) -> bool:
        """Of an op's result: whether it has such gaps."""
        return len(self.shape) > 1 and self.strides[-2] != self.shape[-1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def transposed(self) -> "Layout":
        """Of a stack, each matrix is."""
        shape, strides = (each[:-2] + each[:-3:-1] for each in (self.shape, self.strides))
        return Layout(shape, strides, self.dtype, self.alignment)

    @property
    def is_contiguous(self) -> bool:
        return self.row_stride(len(self.shape)) is not None

    @property
    def step(self) -> int | None:
        """The stride from each element to the next, if it is always the same. That of one element is 0."""
        return _even_step(self.shape, self.strides, 0)

    def row_stride(self, row_axes: int = 1) -> int | None:
        """The step between rows, if the last `row_axes` axes form a contiguous row and the others step evenly."""
        split = max(len(self.shape) - row_axes, 0)
        row_size = math.prod(self.shape[split:])
        if self.size == 0:
            return row_size
        inner = _even_step(self.shape[split:], self.strides[split:], 1)
        outer = _even_step(self.shape[:split], self.strides[:split], row_size)
        return outer if inner == 1 and outer is not None and outer >= row_size else None

    def rows_aligned(self, size_bytes: int, row_axes: int = 1) -> bool:
        """Whether it has such rows, and each starts at a multiple of `size_bytes`."""
        stride = self.row_stride(row_axes)
        if stride is None:
            return False
        return self.size == 0 or (self.alignment % size_bytes == 0 and stride * self.dtype.itemsize % size_bytes == 0)

    def byte_span(self) -> tuple[int, int]:
        """Where its memory starts and ends, relative to its address."""
        if self.size == 0:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        first, last = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return first * self.dtype.itemsize, (last + 1) * self.dtype.itemsize


def _even_step(shape: Sequence[int], strides: Sequence[int], default: int) -> int | None:
    """The one stride with which these axes can be walked as a single axis, if there is one."""
    step, count = None, 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size == 1:
            continue
        if step is None:
            step = stride
        elif stride != step * count:
            return None
        count *= size
    return default if step is None else step


@dataclass(frozen=True)
class View:
    address: int
    layout: Layout
    device: int
    writable: bool = True

    @staticmethod
    def of(
        address: int, shape: Sequence[int], strides: Sequence[int], dtype: DType, device: int, writable: bool = True
    ) -> "View":
        """A view with the meaningless strides set to one value, so that equal arrays give equal layouts."""
        dense = row_major_strides(shape)
        if 0 not in shape:
            dense = tuple(d if size == 1 else s for size, s, d in zip(shape, strides, dense, strict=True))
        return View(address, Layout(tuple(shape), dense, dtype, math.gcd(address, MAX_ALIGNMENT)), device, writable)

    def require_addressable(self) -> None:
        """Refuse a shape, strides or an address that no memory can have. The caller adds the argument's name."""
        layout = self.layout
        if min(layout.shape, default=0) < 0:
            raise ValueError(f"has shape {layout.shape}; no size can be negative")
        if math.prod(filter(None, layout.shape)) >= _MAX_ELEMENTS:
            raise ValueError(f"has shape {layout.shape}, which is too large; it must hold fewer than 2^48 elements")
        low, high = layout.byte_span()
        if high - low >= MAX_SPAN_BYTES:
            raise ValueError(
                f"has shape {layout.shape} and strides {layout.strides}, which are too large; "
                "it must span less than 2^40 bytes"
            )
        if not (self.address + low > 0 or low == high) or self.address + high >= _ADDRESS_END:
            raise ValueError(
                f"spans the addresses {self.address + low:#x} to {self.address + high:#x}, which no memory has"
            )

    def as_numpy(self, owner: Any) -> np.ndarray:
        """A NumPy array over the same memory, which keeps `owner` alive. Only a host view may be read through it."""
        layout, itemsize = self.layout, self.layout.dtype.itemsize
        if layout.size == 0:
            return np.empty(layout.shape, layout.dtype.numpy)
        interface = {
            "version": 3,
            "data": (self.address, False),
            "shape": layout.shape,
            "strides": tuple(stride * itemsize for stride in layout.strides),
            "typestr": f"u{itemsize}",
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner)).view(layout.dtype.numpy)

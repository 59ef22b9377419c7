"""The arrays of a product, each as an address and the strides by which a kernel walks it."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from nvkern.core.formats import DType, ceil_div, round_up
from nvkern.gemm.packings import Records
from nvkern.interop.view import Layout
from nvkern.runtime.params import Address

CUT_ROWS = 128  # a product can be cut at any multiple, in every layout of its scales


@dataclass(frozen=True)
class Scales:
    """Block scales along K. gemm/scales.cuh gives the formula that the strides, in bytes, go into."""

    data: Address
    bytes: int
    row_stride: int
    band_stride: int
    tile_stride: int
    word_stride: int
    byte_stride: int = 1
    repeat_log2: int = 0
    has_whole_words: bool = True

    @staticmethod
    def fp32(array: str, k: int, row_stride: int, block_stride: int, *, rows_share: bool = False) -> "Scales":
        """One fp32 for each 128 of K, and for each row or each 128 rows. These strides count elements."""
        row_bytes = 0 if rows_share else 4 * row_stride
        tile_bytes = 4 * row_stride if rows_share else 128 * row_bytes
        return Scales(Address(array), 4 * ceil_div(k, 128), row_bytes, 32 * row_bytes, tile_bytes, 4 * block_stride)

    @staticmethod
    def plain(array: str, layout: Layout) -> "Scales":
        """One-byte scales, `[rows, blocks]` with any strides."""
        row, step = layout.strides
        whole = step == 1 and row % 4 == 0 and layout.alignment % 4 == 0
        return Scales(Address(array), layout.shape[1], row, 32 * row, 128 * row, 4 * step, step, has_whole_words=whole)

    @staticmethod
    def swizzled(array: str, layout: Layout, blocks: int) -> "Scales":
        tile_bytes = 512 * ceil_div(blocks, 4)
        return Scales(Address(array), blocks, 16, 4, tile_bytes, 512, has_whole_words=layout.alignment % 4 == 0)

    @staticmethod
    def mn_k4(array: str, layout: Layout, rows: int, k: int, block_k: int) -> "Scales":
        """e8m0 for each 32 or 128 of K, four to a word, with the words of all rows side by side."""
        repeat_log2 = 2 if block_k == 128 else 0
        whole = not repeat_log2 and layout.alignment % 4 == 0
        return Scales(Address(array), ceil_div(k, 32), 4, 128, 512, 4 * round_up(rows, 4), 1, repeat_log2, whole)

    @property
    def tile_bytes(self) -> int:
        """How far apart the scales of any 256 adjacent rows can lie."""
        return 8 * abs(self.band_stride) + 2 * abs(self.tile_stride - 4 * self.band_stride)

    def from_row(self, row: int) -> "Scales":
        return dataclasses.replace(self, data=self.data + row // CUT_ROWS * self.tile_stride)

    @property
    def params(self) -> dict[str, Any]:
        params = dict(vars(self))
        return {"whole_words": self.bytes // 4 if params.pop("has_whole_words") else 0, **params}


@dataclass(frozen=True)
class Operand:
    """Rows that run along K, each aligned to 16 bytes. A packed weight's are its lines."""

    data: Address
    stride_bytes: int
    scales: Scales | None = None
    records: Records | None = None

    @staticmethod
    def of(array: str, rows: Layout, scales: Scales | None = None) -> "Operand":
        return Operand(Address(array), _row_bytes(rows), scales)

    def from_row(self, row: int, line_rows: int = 1) -> "Operand":
        data = self.data + row // line_rows * self.stride_bytes
        scales, records = self.scales and self.scales.from_row(row), self.records and self.records.from_row(row)
        return Operand(data, self.stride_bytes, scales, records)

    @property
    def params(self) -> dict[str, Any]:
        return {"data": self.data, "stride": self.stride_bytes, "scales": self.scales.params if self.scales else {}}


@dataclass(frozen=True)
class Vector:
    """A term of the epilogue that runs along M or N. With stride 0 it is one value for all."""

    data: Address
    dtype: DType
    stride_bytes: int
    alignment: int

    @staticmethod
    def of(array: str, layout: Layout | None) -> "Vector | None":
        """From an array that has its elements at even steps."""
        if layout is None:
            return None
        assert layout.step is not None
        return Vector(Address(array), layout.dtype, layout.step * layout.dtype.itemsize, layout.alignment)

    def from_entry(self, index: int) -> "Vector":
        return dataclasses.replace(self, data=self.data + index * self.stride_bytes)

    @property
    def params(self) -> dict[str, Any]:
        return {"data": self.data, "stride": self.stride_bytes}


@dataclass(frozen=True)
class Matrix:
    """The output or the addend: row-major `[M, N]`."""

    data: Address
    dtype: DType
    stride_bytes: int
    alignment: int  # of every row

    @staticmethod
    def of(array: str, layout: Layout) -> "Matrix":
        if (stride_bytes := _row_bytes(layout)) >= 2**31:
            raise ValueError(
                f"{array} has rows {stride_bytes} bytes apart; the rows must be less than 2^31 bytes apart"
            )
        return Matrix(Address(array), layout.dtype, stride_bytes, math.gcd(layout.alignment, stride_bytes))

    def from_corner(self, row: int, column: int) -> "Matrix":
        return dataclasses.replace(self, data=self.data + (row * self.stride_bytes + column * self.dtype.itemsize))


def _row_bytes(layout: Layout) -> int:
    return (layout.row_stride() or 0) * layout.dtype.itemsize

"""Into and out of the packed layout, byte for byte as kernels_src/weights/pack.cu."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nvkern.core.formats import DType
from nvkern.reference import pieces
from nvkern.reference.formats import Values, decode_elements, widen
from nvkern.reference.pieces import blocks_in
from nvkern.weights.description import CELL_BYTES, CELL_K, MX_CELL_BYTES, STRIP_ROWS, Description, Regions
from nvkern.weights.formats import Codes, Factor

Memory = Regions[np.ndarray]

_TOP_CODE = 254
_ONE, _INFINITY, _QUIET_NAN = 0x3F800000, 0x7F800000, 0x7FC00000
# The chunk in each of a cell's 32 places. It is its own inverse.
_CHUNK_ORDER = np.arange(32) ^ np.arange(32) // 8
# For each layout, the axes of a strip's plain bytes, and the order in which they are stored
_AXES = {
    # (row half, row, cell, nibble, chunk, word) to (cell, row, chunk, word, nibble, row half)
    Codes.NIBBLES: ((2, 8, -1, 2, 4, 4), (2, 1, 4, 5, 3, 0)),
    # (row, 16 bytes, half, pair, byte) to (row, 16 bytes, pair, half, byte)
    Codes.BYTES: ((16, -1, 2, 4, 2), (0, 1, 3, 2, 4)),
    # (row half, row, cell, chunk, pair, byte) to (cell, row, chunk, pair, row half, byte)
    Codes.BYTES_AND_SCALES: ((2, 8, -1, 4, 4, 2), (2, 1, 3, 4, 0, 5)),
}


def regions_of(weight: Description, buffer: np.ndarray) -> Memory:
    """Views of bytes, but for the factors and row scales, which are their bits, and the order."""
    types = "u1", "u1", "u4", "u4", "i4"
    places = zip(weight.offsets, weight.sizes, types, strict=True)
    return Regions(*(buffer[start : start + size].view(dtype) for start, size, dtype in places))


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")


def widened(bits: np.ndarray, dtype: DType) -> np.ndarray:
    """The fp32 bits of scales. A NaN keeps its payload, so that `_narrowed` restores it."""
    wide = bits.astype(np.uint32)
    if dtype is DType.FP16:
        special = wide >> 15 << 31 | _INFINITY | (wide & 0x3FF) << 13
        return np.where(wide & 0x7C00 == 0x7C00, special, _bits(bits.view(np.float16).astype(np.float32)))
    if dtype is DType.E8M0:
        return np.where((wide == 0) | (wide == 255), wide << 23 | 1 << 22, wide << 23)
    return wide << 16 if dtype is DType.BF16 else wide


def _narrowed(wide: np.ndarray, dtype: DType) -> np.ndarray:
    if dtype is DType.FP16:
        special = wide >> 31 << 15 | 0x7C00 | wide >> 13 & 0x3FF
        return np.where(wide & _INFINITY == _INFINITY, special, _bits(wide.view(np.float32).astype(np.float16)))
    return wide >> {DType.FP32: 0, DType.BF16: 16, DType.E8M0: 23}[dtype]


def _padded(piece: np.ndarray, rows: int, columns: int) -> np.ndarray:
    return np.pad(piece, [(0, -piece.shape[0] % rows), (0, -piece.shape[1] % columns)])


def _swap_nibbles(strips: np.ndarray) -> np.ndarray:
    """Between two bytes that lie 16 apart, so that each has one column of each. It is its own inverse."""
    first, second = np.moveaxis(strips.reshape(-1, 2, 16), 1, 0)
    return np.stack([first & 15 | second << 4, first >> 4 | second & 0xF0], axis=1).reshape(strips.shape)


class _Matrix:
    """One matrix of a packed weight. A cut of its rows starts at a strip, and one of its columns at a cell."""

    def __init__(self, weight: Description, memory: Memory, index: int) -> None:
        self.weight, self.layout = weight, weight.kind.codes
        strips = slice(index * weight.matrix_strips, (index + 1) * weight.matrix_strips)
        rows = slice(strips.start * STRIP_ROWS, strips.stop * STRIP_ROWS)
        self.factors, self.row_scales = memory.factors[rows], memory.row_scales[rows]
        self._codes = memory.codes.reshape(weight.strips, -1)[strips]
        if weight.kind.has_blocks:
            records = memory.records if memory.records.size else memory.codes[CELL_BYTES:]
            self._scales = self._records(records, 0, weight.stored_dtype.itemsize)[strips]
        if weight.kind.has_zeros:
            self._zeros = self._records(records, weight.record_bytes - STRIP_ROWS * weight.record_blocks, 1)[strips]

    def _records(self, records: np.ndarray, offset: int, itemsize: int) -> np.ndarray:
        """As `[strip, row, row, record, block]`: the rows take two axes."""
        w = self.weight
        row_bytes = w.record_blocks * itemsize
        rows, steps = (2, 8), (row_bytes, 2 * row_bytes)  # in the order 0, 8, 1, 9...
        if self.layout is Codes.BYTES:
            rows, steps = (4, 4), (4 * row_bytes if w.record_rows == STRIP_ROWS else 0, row_bytes)
        strip_stride, record_stride = w.record_strides
        shape, strides = (w.strips, *rows, w.records, w.record_blocks), (strip_stride, *steps, record_stride, itemsize)
        return as_strided(records[offset:].view(f"u{itemsize}"), shape, strides)

    def _cells(self, rows: slice, columns: slice) -> np.ndarray:
        strips = self._codes[blocks_in(rows, STRIP_ROWS)]
        if self.layout is Codes.BYTES:
            return strips.reshape(len(strips), STRIP_ROWS, -1)[..., columns]
        cell_k, cell_bytes = (CELL_K, CELL_BYTES) if self.layout is Codes.NIBBLES else (32, MX_CELL_BYTES)
        return strips.reshape(len(strips), -1, cell_bytes // 16, 16)[:, blocks_in(columns, cell_k), :32]

    def put_data(self, rows: slice, columns: slice, data: np.ndarray) -> None:
        cells, (axes, order) = self._cells(rows, columns), _AXES[self.layout]
        data = _padded(data, STRIP_ROWS, 32)
        data = _swap_nibbles(data) if self.layout is Codes.NIBBLES else data
        moved = data.reshape(len(cells), *axes).transpose(0, *np.add(order, 1)).reshape(cells.shape)
        cells[...] = moved if self.layout is Codes.BYTES else moved[:, :, _CHUNK_ORDER]

    def data(self, rows: slice, columns: slice) -> np.ndarray:
        cells, (axes, order) = self._cells(rows, columns), _AXES[self.layout]
        moved = cells if self.layout is Codes.BYTES else cells.take(_CHUNK_ORDER, axis=2)
        moved = moved.reshape(len(cells), *np.take(axes, order)).transpose(0, *np.argsort(order) + 1)
        data = moved.reshape(len(cells) * STRIP_ROWS, -1)
        data = _swap_nibbles(data) if self.layout is Codes.NIBBLES else data
        return data[: rows.stop - rows.start, : (columns.stop - columns.start) // self.weight.kind.per_byte]

    def _place(self, records: np.ndarray, rows: slice, blocks: slice) -> np.ndarray:
        return records[blocks_in(rows, STRIP_ROWS), :, :, blocks_in(blocks, self.weight.record_blocks)]

    def _put(self, records: np.ndarray, rows: slice, blocks: slice, values: np.ndarray) -> None:
        place = self._place(records, rows, blocks)
        if self.weight.record_rows < STRIP_ROWS:
            values = values[::STRIP_ROWS].repeat(STRIP_ROWS, axis=0)
        place[...] = _padded(values, STRIP_ROWS, self.weight.record_blocks).reshape(place.shape)

    def _get(self, records: np.ndarray, rows: slice, blocks: slice) -> np.ndarray:
        place = self._place(records, rows, blocks)
        return place.reshape(len(place) * STRIP_ROWS, -1)[: rows.stop - rows.start, : blocks.stop - blocks.start]

    def put_scales(self, rows: slice, blocks: slice, bits: np.ndarray, zeros: np.ndarray | None) -> None:
        """The rows must have their factors."""
        if self.weight.kind.factor is Factor.TOP_CODE:
            bits = bits + self._shifts(rows)
        elif self.layout is Codes.BYTES:
            bits = widened(bits, self.weight.scale_dtype)
        self._put(self._scales, rows, blocks, bits)
        if zeros is not None:
            self._put(self._zeros, rows, blocks, zeros)

    def scales(self, rows: slice, blocks: slice) -> np.ndarray:
        """Their bits, in the stored type."""
        bits = self._get(self._scales, rows, blocks)
        return bits - self._shifts(rows) if self.weight.kind.factor is Factor.TOP_CODE else bits

    def zeros(self, rows: slice, blocks: slice) -> np.ndarray:
        return self._get(self._zeros, rows, blocks)

    def _shifts(self, rows: slice) -> np.ndarray:
        bits = self.factors[rows]
        exponents = np.frexp(bits.view(np.float32))[1] - 1
        top = np.where(bits > _INFINITY, bits & 255, exponents + self.weight.kind.top_bias)
        return (_TOP_CODE - top).astype(np.uint8)[:, None]

    def values(self, rows: slice, columns: slice) -> np.ndarray:
        w, data = self.weight, self.data(rows, columns)
        if w.kind.has_groups:
            values = np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1).astype(np.float64)
        else:
            values = decode_elements(data.view(w.kind.element.numpy))
        if w.kind.has_blocks:
            blocks = blocks_in(columns, w.block_k)
            block_of = np.arange(columns.start, columns.stop) // w.block_k - blocks.start
            if w.kind.has_groups:
                values -= self.zeros(rows, blocks)[:, block_of] if w.kind.has_zeros else 8
            values *= widen(self.scales(rows, blocks).view(w.stored_dtype.numpy)).take(block_of, axis=1)
        if w.kind.factor is Factor.ROW_SCALE:
            values *= self.row_scales[rows, None].view(np.float32)
        return values


def _matrices(weight: Description, memory: Memory, *arrays: np.ndarray | None) -> Iterator[tuple]:
    """Each with the bits of its part of each plain array."""
    for index in range(weight.matrices or 1):
        at = (index, ...) if weight.stack else ...
        yield _Matrix(weight, memory, index), *(None if each is None else _bits(each[at]) for each in arrays)


def _factors(weight: Description, largest: np.ndarray, row_scales: np.ndarray, has_nan: np.ndarray) -> np.ndarray:
    """`largest` is each row's top code, or else the fp32 bits of its largest finite magnitude."""
    if weight.kind.factor is Factor.TOP_CODE:
        factors = _bits(np.ldexp(1.0, largest.astype(np.int64) - weight.kind.top_bias).astype(np.float32))
        return np.where(has_nan | (largest == 255), _QUIET_NAN | largest, factors)
    if weight.kind.factor is Factor.MAGNITUDE:
        row_scales = np.where(largest == 0, _ONE, np.maximum(largest >> 23, 7) - 6 << 23)
    return np.where(has_nan, _QUIET_NAN, row_scales)


def _pack_matrix(matrix: _Matrix, data: np.ndarray, scale: np.ndarray, extra: np.ndarray | None) -> None:
    w, kind = matrix.weight, matrix.weight.kind
    largest, has_nan = np.zeros(w.n, np.uint32), np.zeros(w.n, bool)
    for rows, columns in pieces.tiles(w.n, w.k, STRIP_ROWS):
        matrix.put_data(rows, columns, piece := data[rows, blocks_in(columns, kind.per_byte)])
        if kind.element is DType.E4M3:
            has_nan[rows] |= (piece & 0x7F == 0x7F).any(axis=1)

    def scale_pieces() -> Iterator[tuple[slice, slice, np.ndarray]]:
        for rows, blocks in pieces.tiles(w.n, w.blocks, STRIP_ROWS):
            yield rows, blocks, scale[np.arange(rows.start, rows.stop) // kind.block_rows, blocks]

    for rows, _, bits in scale_pieces():
        if kind.factor is Factor.ROW_SCALE:
            has_nan[rows] |= (bits & 0x7F == 0x7F).any(axis=1)
        elif kind.factor is Factor.MAGNITUDE:
            bits = widened(bits, w.scale_dtype) & 0x7FFFFFFF
        largest[rows] = np.maximum(largest[rows], bits.max(axis=1, initial=0, where=bits < _INFINITY))
    if kind.factor is Factor.ROW_SCALE:
        matrix.row_scales[: w.n] = (widened(scale, w.scale_dtype) if extra is None else extra).reshape(-1)
    matrix.factors[: w.n], matrix.factors[w.n :] = _factors(w, largest, matrix.row_scales[: w.n], has_nan), _ONE
    for rows, blocks, bits in scale_pieces():
        matrix.put_scales(rows, blocks, bits, extra[rows, blocks] if extra is not None and kind.has_zeros else None)


def pack_into(
    weight: Description, memory: Memory, data: np.ndarray, scale: np.ndarray, extra: np.ndarray | None
) -> None:
    """All but the order. `memory` holds zeros."""
    for each in _matrices(weight, memory, data, scale, extra):
        _pack_matrix(*each)


def pack(
    weight: Description,
    data: np.ndarray,
    scale: np.ndarray,
    extra: np.ndarray | None = None,
    order: np.ndarray | None = None,
) -> np.ndarray:
    """`extra` is the zero points or the second scale."""
    buffer = np.zeros(weight.buffer.shape, np.uint8)
    pack_into(weight, memory := regions_of(weight, buffer), data, scale, extra)
    if order is not None:
        memory.order[:] = order
    return buffer


def unpack(weight: Description, memory: Memory) -> list[np.ndarray]:
    """The arrays of `weight.plain_layouts`, bit for bit as they were packed."""
    w, kind = weight, weight.kind
    plain = [np.empty(each.shape, each.dtype.numpy) for each in w.plain_layouts]
    for matrix, data, scale, extra in _matrices(w, memory, *(each if each.size else None for each in plain)):
        for rows, columns in pieces.tiles(w.n, w.k, STRIP_ROWS):
            data[rows, blocks_in(columns, kind.per_byte)] = matrix.data(rows, columns)
        for rows, blocks in pieces.tiles(w.n, w.blocks, max(w.block_rows, STRIP_ROWS)):
            bits = matrix.scales(rows, blocks)[:: w.block_rows]
            is_widened = kind.codes is Codes.BYTES
            scale[blocks_in(rows, w.block_rows), blocks] = _narrowed(bits, w.scale_dtype) if is_widened else bits
            if kind.has_zeros:
                extra[rows, blocks] = matrix.zeros(rows, blocks)
        if kind.has_second_scale:
            extra.flat = matrix.row_scales[: extra.size]
        elif not kind.has_blocks:
            scale.flat = _narrowed(matrix.row_scales[: scale.size], w.scale_dtype)
    return plain


def values(weight: Description, memory: Memory, matrix: int = 0) -> Values:
    """The exact values of a matrix, by stored column. A piece must start at a multiple of 16 rows and 64 columns."""
    return _Matrix(weight, memory, matrix).values

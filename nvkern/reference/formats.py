"""Number formats and scale layouts, in NumPy."""

from collections.abc import Callable

import numpy as np

from nvkern.core.formats import FP8_LARGEST, DType, ceil_div, round_up
from nvkern.reference import pieces
from nvkern.reference.pieces import Block, blocks_in

# A matrix that is too large to widen whole. It gives the float64 values of these rows and columns.
Values = Callable[[slice, slice], np.ndarray]

E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
INT4_ZERO = 8  # the code of 0 in "int4"


def widen(array: np.ndarray) -> np.ndarray:
    """The values of a float array, as float64."""
    if array.itemsize == 1:  # a table is several times faster than the cast
        return np.arange(256, dtype=np.uint8).view(array.dtype).astype(np.float64)[array.view(np.uint8)]
    return array.astype(np.float64)


def unpack_nibbles(data: np.ndarray) -> np.ndarray:
    return np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], 2 * data.shape[-1])


def decode_elements(data: np.ndarray) -> np.ndarray:
    """The float64 values of a GEMM operand's rows. uint8 is packed FP4, with the even element in the low nibble."""
    return E2M1_VALUES[unpack_nibbles(data)] if data.dtype == np.uint8 else widen(data)


def row_length(data: np.ndarray) -> int:
    """The values in each row of an operand: its K."""
    return data.shape[1] * (2 if data.dtype == np.uint8 else 1)


def decode_scales(scale: np.ndarray) -> np.ndarray:
    """The float64 values of scales. uint8 is e8m0."""
    return widen(scale.view(DType.E8M0.numpy) if scale.dtype == np.uint8 else scale)


def encode_fp8(values: np.ndarray, dtype: DType) -> np.ndarray:
    """Round to nearest even and saturate at the largest finite value. NaN stays NaN."""
    largest = FP8_LARGEST[dtype]
    return np.clip(values, -largest, largest).astype(dtype.numpy)


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """Two uint8 codes a byte along the last axis, the even one in the low nibble."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def encode_fp4(values: np.ndarray) -> np.ndarray:
    """Round to e2m1, saturating, and pack two values a byte along the last axis. NaN, which e2m1 lacks, becomes 0."""
    import ml_dtypes

    return pack_nibbles(np.clip(np.nan_to_num(values), -6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8))


def store(destination: np.ndarray, values: np.ndarray) -> None:
    """Write a reference's result into an output of its size: bytes as they are, and wider values with one rounding."""
    values = np.asarray(values).reshape(destination.shape)
    if values.itemsize == 1:
        destination.view(np.uint8)[...] = values.view(np.uint8)
    elif destination.itemsize == 1:
        destination[...] = encode_fp8(values, DType(destination.dtype.name))
    else:
        destination[...] = values


def swizzled_size(rows: int, columns: int) -> int:
    return round_up(rows, 128) * round_up(columns, 4)


def _swizzled_offsets(rows: slice, columns: slice, width: int) -> np.ndarray:
    r, c = np.ogrid[rows, columns]
    return (r // 128 * ceil_div(width, 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def swizzle(scale: np.ndarray) -> np.ndarray:
    """Plain `[rows, columns]` one-byte scales to the flat 128x4 layout, padded with zero bytes."""
    flat = np.zeros(swizzled_size(*scale.shape), np.uint8)
    for piece in pieces.tiles(*scale.shape):
        flat[_swizzled_offsets(*piece, scale.shape[1])] = scale[piece].view(np.uint8)
    return flat.view(scale.dtype)


def unswizzle(scale: np.ndarray, rows: int, columns: int) -> np.ndarray:
    flat, plain = scale.reshape(-1), np.empty((rows, columns), scale.dtype)
    for piece in pieces.tiles(rows, columns):
        plain[piece] = flat[_swizzled_offsets(*piece, columns)]
    return plain


def spread(scale: np.ndarray, block: Block, shape: tuple[int, ...]) -> np.ndarray:
    """One scale for each element of a matrix, from one for each `block` of it."""
    height, width = map(min, block, shape)
    return scale.repeat(height, axis=0)[: shape[0]].repeat(width, axis=1)[:, : shape[1]]


def scaled_values(data: np.ndarray, scale: np.ndarray, block: Block) -> Values:
    """Elements times their plain 2-D scales. A piece must start where a block does, or lie inside one."""

    def values(rows: slice, columns: slice) -> np.ndarray:
        elements = decode_elements(data[rows, blocks_in(columns, 2 if data.dtype == np.uint8 else 1)])
        scales = decode_scales(scale[blocks_in(rows, block[0]), blocks_in(columns, block[1])])
        elements *= spread(scales, block, elements.shape)
        return elements

    return values


def integer_values(data: np.ndarray, scale: np.ndarray, zero_point: np.ndarray | None, group_size: int) -> Values:
    """4-bit codes less their zero points, or less 8, times their scales. A piece must start at an even column."""

    def values(rows: slice, columns: slice) -> np.ndarray:
        groups = np.arange(columns.start, columns.stop) // group_size
        zero = INT4_ZERO if zero_point is None else zero_point[rows, groups]
        return (widen(unpack_nibbles(data[rows, blocks_in(columns, 2)])) - zero) * widen(scale[rows, groups])

    return values

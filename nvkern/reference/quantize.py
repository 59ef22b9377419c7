"""The quantisers. They round in float32, step for step as the kernels do, so their bytes are the kernels' bytes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nvkern.core.formats import FP8_LARGEST, DType, ceil_div
from nvkern.reference import pieces
from nvkern.reference.formats import (
    INT4_ZERO,
    Values,
    encode_fp4,
    encode_fp8,
    integer_values,
    pack_nibbles,
    row_length,
    scaled_values,
    spread,
    widen,
)
from nvkern.reference.pieces import Block, blocks_in

Quantised = tuple[np.ndarray, np.ndarray]  # data and plain scales

E4M3_LARGEST = FP8_LARGEST[DType.E4M3]
E2M1_LARGEST = 6.0
FLOAT32_LARGEST = np.finfo(np.float32).max
SMALLEST_GLOBAL_SCALE = np.float32(2.0**-90)  # NVFP4's; its product with any block scale stays far from underflow
LARGEST_GLOBAL_SCALE = np.float32(2.0**117)  # and has a normal inverse
SMALLEST_GIVEN_SCALE = np.float32(2.0**-126)  # FP8's; its inverse is finite


def _block_amax(values: np.ndarray, block: Block) -> np.ndarray:
    """NaN for a block that holds a NaN, or anything beyond float32."""
    amax = np.abs(values)
    for axis in 1, 0:
        amax = np.maximum.reduceat(amax, np.arange(0, values.shape[axis], block[axis]), axis)
    return np.where(amax <= FLOAT32_LARGEST, amax, np.nan)


def _finite_part(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0)


def _encode_product(values: np.ndarray, factor: np.ndarray | np.float32, element: DType) -> np.ndarray:
    """A product that overflows saturates. NaN, and a value that is itself infinite, become the byte 0x7F."""
    product = np.where(np.isfinite(values), values, np.nan) * factor
    codes = encode_fp8(product, element).view(np.uint8)
    return np.where(np.isnan(product), np.uint8(0x7F), codes).view(element.numpy)


def _fp8_multiplier(amax: np.ndarray, element: DType, power_of_two: bool = False) -> np.ndarray:
    largest = FP8_LARGEST[element]
    multiplier = np.minimum(largest / np.where(amax == 0, largest, amax), FLOAT32_LARGEST)
    return multiplier / np.frexp(multiplier)[0] / 2 if power_of_two else multiplier


def _usable(given_scale: np.ndarray, least: np.float32, most: np.float32) -> np.ndarray:
    return np.where((given_scale >= 0) & (given_scale <= most), np.maximum(given_scale, least), np.nan)


def tensor_amax(x: np.ndarray) -> np.ndarray:
    """Of its finite values, as fp32 `[1]`."""
    amax = np.zeros(1, np.float32)
    for piece in pieces.tiles(*x.shape):
        amax = np.maximum(amax, np.abs(_finite_part(x[piece].astype(np.float32))).max())
    return amax


def by_pieces(
    quantize: Callable[[slice, slice], Quantised], shape: tuple[int, ...], block: Block, element: DType, scale: DType
) -> Quantised:
    """A whole matrix, from a function that quantises some of its rows and columns."""
    per_byte = 2 if element is DType.FP4 else 1
    data = np.empty((shape[0], shape[1] // per_byte), element.numpy)
    scales = np.empty(tuple(map(ceil_div, shape, block)), scale.numpy)
    for rows, columns in pieces.tiles(shape[0], shape[1], block[0]):
        blocks = blocks_in(rows, block[0]), blocks_in(columns, block[1])
        data[rows, blocks_in(columns, per_byte)], scales[blocks] = quantize(rows, columns)
    return data, scales


def fp8_blocks(values: np.ndarray, block: Block, power_of_two: bool = False, element: DType = DType.E4M3) -> Quantised:
    """A scale that spans rows leaves NaN and infinity out of its maximum, so that one row cannot spoil another."""
    amax = _block_amax(values if block[0] == 1 else _finite_part(values), block)
    multiplier = _fp8_multiplier(amax, element, power_of_two)
    return _encode_product(values, spread(multiplier, block, values.shape), element), 1 / multiplier


def _mx_blocks(values: np.ndarray, element: DType) -> Quantised:
    """The scale is the smallest power of two with which nothing clips. Returns it as e8m0 bytes."""
    largest = E2M1_LARGEST if element is DType.FP4 else FP8_LARGEST[element]
    exponent = np.ceil(np.log2(np.maximum(widen(_block_amax(values, (1, 32))) / largest, 2.0**-127)))
    factor = spread(np.exp2(-exponent).astype(np.float32), (1, 32), values.shape)
    data = encode_fp4(values * factor) if element is DType.FP4 else _encode_product(values, factor, element)
    return data, np.where(np.isnan(exponent), 255, exponent + 127).astype(np.uint8)


def _nvfp4_blocks(values: np.ndarray, global_scale: np.ndarray) -> Quantised:
    amax = _block_amax(values, (1, 16))
    unit = E2M1_LARGEST * global_scale
    wanted = np.clip(np.where(amax == 0, unit, amax) / unit, 2.0**-9, E4M3_LARGEST)
    scale = _encode_product(wanted, np.float32(1), DType.E4M3)
    steps = spread(scale.astype(np.float32) * global_scale, (1, 16), values.shape)
    return encode_fp4(values / steps), scale


def quantize_fp8(x: np.ndarray, block: Block, element: DType = DType.E4M3) -> Quantised:
    def piece(*at: slice) -> Quantised:
        return fp8_blocks(x[at].astype(np.float32), block, element=element)

    return by_pieces(piece, x.shape, block, element, DType.FP32)


def quantize_fp8_rows(x: np.ndarray, element: DType = DType.E4M3) -> Quantised:
    data, scale = np.empty(x.shape, element.numpy), np.empty((len(x), 1), np.float32)
    for rows in pieces.cuts(len(x), pieces.ELEMENTS):
        band, amax = x[rows], np.zeros_like(scale[rows])
        for r, c in pieces.tiles(*band.shape):
            amax[r] = np.maximum(amax[r], np.abs(band[r, c].astype(np.float32)).max(axis=1, keepdims=True))
        multiplier = _fp8_multiplier(np.where(np.isfinite(amax), amax, np.nan), element)
        for r, c in pieces.tiles(*band.shape):
            data[rows][r, c] = _encode_product(band[r, c].astype(np.float32), multiplier[r], element)
        scale[rows] = 1 / multiplier
    return data, scale


def quantize_fp8_tensor(x: np.ndarray, element: DType, given_scale: np.ndarray | None) -> Quantised:
    if given_scale is None:
        scale = 1 / (multiplier := _fp8_multiplier(tensor_amax(x), element))
    else:
        multiplier = 1 / (scale := _usable(given_scale, SMALLEST_GIVEN_SCALE, FLOAT32_LARGEST))
    data = np.empty(x.shape, element.numpy)
    for piece in pieces.tiles(*x.shape):
        data[piece] = _encode_product(x[piece].astype(np.float32), multiplier, element)
    return data, scale


def quantize_mx(x: np.ndarray, element: DType) -> Quantised:
    return by_pieces(lambda *at: _mx_blocks(x[at].astype(np.float32), element), x.shape, (1, 32), element, DType.UINT8)


def quantize_nvfp4(x: np.ndarray, given_scale: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if given_scale is None:
        global_scale = np.maximum(tensor_amax(x) / (E2M1_LARGEST * E4M3_LARGEST), SMALLEST_GLOBAL_SCALE)
    else:
        global_scale = _usable(given_scale, SMALLEST_GLOBAL_SCALE, LARGEST_GLOBAL_SCALE)
    data, scale = by_pieces(
        lambda *at: _nvfp4_blocks(x[at].astype(np.float32), global_scale), x.shape, (1, 16), DType.FP4, DType.E4M3
    )
    return data, scale, global_scale


def _group_reach(x: np.ndarray, group_size: int) -> np.ndarray:
    """How far each group's values reach below zero and above it, as fp32 `[2, rows, groups]`."""
    reach = np.zeros((2, len(x), ceil_div(x.shape[1], group_size)), np.float32)
    for rows, columns in pieces.tiles(*x.shape):
        groups, values = blocks_in(columns, group_size), x[rows, columns].astype(np.float32)
        starts = np.maximum(np.arange(groups.start, groups.stop) * group_size - columns.start, 0)
        for side, signed in zip(reach[:, rows, groups], (-values, values), strict=True):
            np.maximum(side, np.maximum.reduceat(signed, starts, axis=1), out=side)
    return reach


def _integer_scale(half_range: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Its NaN has the bits that the GPU's conversions give."""
    smallest = np.float32(2.0**-24 if dtype == np.float16 else 2.0**-126)
    nan = np.array(2 ** (8 * dtype.itemsize - 1) - 1, f"u{dtype.itemsize}").view(dtype)
    return np.where(np.isfinite(half_range), np.maximum(half_range / np.float32(7.5), smallest).astype(dtype), nan)


def _encode_integers(steps: np.ndarray) -> np.ndarray:
    """NaN becomes 0."""
    return np.fmin(np.fmax(steps, 0), 15).astype(np.uint8)


def quantize_integers(x: np.ndarray, group_size: int, has_zero_points: bool) -> list[np.ndarray]:
    """The data, the scales in the type of `x`, and any zero points."""
    grid = len(x), ceil_div(x.shape[1], group_size)
    data, scale = np.empty((len(x), x.shape[1] // 2), np.uint8), np.empty(grid, x.dtype)
    zero_point = np.empty(grid, np.uint8) if has_zero_points else np.broadcast_to(np.uint8(INT4_ZERO), grid)
    for rows in pieces.cuts(len(x), max(pieces.ELEMENTS // max(x.shape[1], 1), 1)):
        band = x[rows]
        below, above = _group_reach(band, group_size)
        scale[rows] = _integer_scale(below / 2 + above / 2 if has_zero_points else np.maximum(below, above), x.dtype)
        step = scale[rows].astype(np.float32)
        if has_zero_points:
            zero_point[rows] = _encode_integers(np.rint(below / step))
        for r, c in pieces.tiles(*band.shape):
            at = r, np.arange(c.start, c.stop) // group_size
            codes = _encode_integers(np.rint(band[r, c].astype(np.float32) / step[at]) + zero_point[rows][at])
            data[rows][r, blocks_in(c, 2)] = pack_nibbles(codes)
    return [data, scale, zero_point] if has_zero_points else [data, scale]


def by_matrix(function: Callable[..., Sequence[np.ndarray]], first: np.ndarray, *others: Any) -> Sequence[np.ndarray]:
    """The results for one matrix, or for each of a stack. `others` have the stack's leading axis, or are None."""
    if first.ndim == 2:
        return function(first, *others)
    stacks: list[np.ndarray] = []
    for index, matrix in enumerate(first):
        results = function(matrix, *(None if each is None else each[index] for each in others))
        stacks = stacks or [np.empty((len(first), *each.shape), each.dtype) for each in results]
        for stack, result in zip(stacks, results, strict=True):
            stack[index] = result
    return stacks


def _rounded(values: Values, data: np.ndarray, row_multiple: int, factor: Any = 1.0) -> np.ndarray:
    out = np.empty((len(data), row_length(data)), np.float32)
    factors = np.broadcast_to(np.reshape(factor, (-1, 1)), (len(data), 1))
    for rows, columns in pieces.tiles(len(out), out.shape[1], row_multiple):
        out[rows, columns] = values(rows, columns) * factors[rows]
    return out


def dequantize(data: np.ndarray, scale: np.ndarray, block: Block, global_scale: np.ndarray | None = None) -> np.ndarray:
    """The exact values, rounded once to fp32. `scale` is plain and 2-D; `global_scale` is one, or one a row."""
    factor = 1.0 if global_scale is None else global_scale
    return _rounded(scaled_values(data, scale, block), data, min(block[0], 128), factor)


def dequantize_integers(
    data: np.ndarray, scale: np.ndarray, zero_point: np.ndarray | None, group_size: int
) -> np.ndarray:
    return _rounded(integer_values(data, scale, zero_point, group_size), data, 1)

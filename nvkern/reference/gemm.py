"""The GEMM ops, in float64."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from nvkern.core.formats import BLOCK_K, ScalingType, SwizzleType, ceil_div, round_up
from nvkern.reference import pieces
from nvkern.reference.formats import Values, row_length, scaled_values, store, unswizzle, widen
from nvkern.reference.pieces import ALL

_TILE, _TILE_K = 256, 512


def operand(rows: np.ndarray, scale: np.ndarray, recipe: int, swizzle: int | None) -> Values:
    """`[M, K]` or `[N, K]`, under a scale as `scaled_mm` takes it."""
    if recipe in (ScalingType.TensorWise, ScalingType.RowWise):
        return scaled_values(rows, scale.reshape(-1, 1), (1 if recipe == ScalingType.RowWise else ALL, ALL))
    if recipe == ScalingType.BlockWise128x128:
        return scaled_values(rows, scale.T, (128, 128))
    block_k = BLOCK_K[ScalingType(recipe)]
    count, blocks = len(rows), ceil_div(row_length(rows), block_k)
    if swizzle == SwizzleType.SWIZZLE_32_4_4:
        scale = unswizzle(scale, count, blocks)
    elif swizzle == SwizzleType.SWIZZLE_MN_K4:
        words = scale.reshape(ceil_div(blocks, 4), round_up(count, 4), 4)
        scale = words.transpose(1, 0, 2).reshape(round_up(count, 4), round_up(blocks, 4))
    return scaled_values(rows, scale, (1, block_k))


def dense(matrix: np.ndarray) -> Values:
    return lambda rows, columns: widen(matrix[rows, columns])


def linear(
    a: Values,
    b_rows: Values,
    sizes: tuple[int, int, int],
    dtype: np.dtype,
    factors: Sequence[np.ndarray | float | None] = (),
    bias: np.ndarray | None = None,
    addend: Values | None = None,
    activation: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
) -> np.ndarray:
    """`a @ b_rows.T`, times each one-element factor, plus the bias and the addend, rounded once. `sizes` is M, N, K.

    An activation makes one half as wide from the two halves, before the addend.
    """
    m, n, k = sizes

    def sums(rows: slice, columns: slice) -> np.ndarray:
        tile = np.zeros((rows.stop - rows.start, columns.stop - columns.start))
        for inner in pieces.cuts(k, _TILE_K):
            tile += pieces.row_products(a(rows, inner), b_rows(columns, inner))
        for factor in factors:
            if factor is not None and k:
                tile *= np.asarray(factor).item()
        if bias is not None:
            tile += widen(bias.flat[columns])
        return tile

    width = n // 2 if activation else n
    out = np.empty((m, width), dtype)
    for rows, columns in itertools.product(pieces.cuts(m, _TILE), pieces.cuts(width, _TILE)):
        tile = sums(rows, columns)
        if activation:
            tile = activation(tile, sums(rows, slice(width + columns.start, width + columns.stop)))
        if addend is not None:
            tile += addend(rows, columns)
        store(out[rows, columns], tile)
    return out

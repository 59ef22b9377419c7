"""Grouped products and a layer of experts, in float64."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from nvkern.reference import gemm, pieces
from nvkern.reference.formats import Values, store, widen


def grouped(
    operands: Callable[[int, slice], tuple[Values, Values]],
    offsets: np.ndarray,
    sizes: tuple[int, ...],
    dtype: np.dtype,
) -> np.ndarray:
    """`operands` gives these rows of A, and that group's weight. `sizes` is M, N and K."""
    m, n, k = sizes
    out = np.zeros((m, n), dtype)
    ends = np.maximum.accumulate(offsets).clip(0, m).tolist()
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        if start < end:
            out[start:end] = gemm.linear(*operands(group, slice(start, end)), (end - start, n, k), dtype)
    return out


def moe(
    x: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    addend: np.ndarray | None,
    experts: range,
    run_expert: Callable[[int, np.ndarray], np.ndarray],
) -> np.ndarray:
    """`experts` has the ids that exist. `run_expert` takes an index into it and some tokens, and keeps their type."""
    exists = (ids >= experts.start) & (ids < experts.stop)
    results = np.zeros((*ids.shape, x.shape[1]), x.dtype)
    for expert in np.unique(ids[exists]).tolist():
        tokens, slots = np.nonzero(ids == expert)
        results[tokens, slots] = run_expert(expert - experts.start, x[tokens])

    out = np.empty(x.shape, x.dtype)
    for rows, columns in pieces.tiles(*x.shape):
        factors = np.where(exists[rows], widen(weights[rows]), 0)
        terms = (factors[:, [slot]] * widen(results[rows, slot, columns]) for slot in range(ids.shape[1]))
        total = functools.reduce(np.add, terms)
        store(out[rows, columns], total if addend is None else total + widen(addend[rows, columns]))
    return out

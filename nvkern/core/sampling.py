"""What an op builds its `sample` and its `operands` from: blank arrays, and random values of each kind."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from nvkern.core.formats import DType
from nvkern.interop.view import Layout

if TYPE_CHECKING:  # importing numpy.random takes time, and only the commands need it
    from numpy.random import Generator

Draw = Callable[[Layout, "Generator"], np.ndarray]
Maker = Callable[[SimpleNamespace, "Generator"], Mapping[str, np.ndarray]]

PERIOD = 1_000_003  # of the values in a large array; a prime, so that no two rows are alike
HALF_FORMATS = {"bf16": DType.BF16, "fp16": DType.FP16}


def blank(dtype: DType, *shape: int) -> np.ndarray:
    """For a sample call, which is only rehearsed. Its memory is never touched."""
    return np.empty(shape, dtype.numpy)


def repeated(values: np.ndarray, layout: Layout) -> np.ndarray:
    """An array of this shape and type, filled with the bits of `values` in the order in which it lies in memory."""
    bits = values.view(f"u{layout.dtype.itemsize}")
    by_columns = len(layout.shape) > 1 and layout.transposed.is_contiguous
    filled = np.resize(bits, (layout.transposed if by_columns else layout).shape).view(layout.dtype.numpy)
    return filled.swapaxes(-1, -2) if by_columns else filled


def normal(spread: float = 1.0) -> Draw:
    def draw(layout: Layout, generator: Generator) -> np.ndarray:
        values = spread * generator.standard_normal(min(layout.size, PERIOD), np.float32)
        return repeated(values.astype(layout.dtype.numpy), layout)

    return draw


def uniform(low: float, high: float) -> Draw:
    def draw(layout: Layout, generator: Generator) -> np.ndarray:
        return repeated(generator.uniform(low, high, min(layout.size, PERIOD)).astype(layout.dtype.numpy), layout)

    return draw


def scales(layout: Layout, generator: Generator) -> np.ndarray:
    """Factors from 1/8 to 1. Bytes are e8m0 codes."""
    if layout.dtype in (DType.E8M0, DType.UINT8):
        return repeated(generator.integers(124, 128, min(layout.size, PERIOD), np.uint8), layout)
    return uniform(0.25, 1)(layout, generator)


def ordinary(layout: Layout, generator: Generator) -> np.ndarray:
    """What an array gets of which its op says nothing. Bytes are pairs of FP4 values."""
    if layout.dtype in (DType.UINT8, DType.FP4):
        return repeated(generator.integers(0, 256, min(layout.size, PERIOD), np.uint8), layout)
    return (scales if layout.dtype is DType.E8M0 else normal())(layout, generator)


def by_array(**draws: Draw) -> Maker:
    """The `operands` of an op in which no array's values depend on another argument."""

    def make(a: SimpleNamespace, generator: Generator) -> dict[str, np.ndarray]:
        return {name: draw(getattr(a, name), generator) for name, draw in draws.items() if getattr(a, name)}

    return make

"""How an array grows with the number of tokens: the entries of `Op.token_axes`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

from nvkern.interop.view import Layout, View, row_major_strides

# Gives an array's new layout, from the old one, the call's arguments and a new count.
Resize = Callable[[Layout, SimpleNamespace, int], Layout]


def shaped(old: Layout, shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Layout:
    """With the old one's type and alignment, and row-major unless `strides` are given."""
    return View.of(old.alignment, shape, strides or row_major_strides(shape), old.dtype, 0).layout


def with_rows(old: Layout, shape: tuple[int, ...]) -> Layout:
    """The leading axes become one. The rows keep their pitch, and a column-major matrix stays one."""
    if old.is_contiguous:  # its rows may have had another shape
        return shaped(old, shape)
    if (pitch := old.row_stride(len(shape) - 1)) is not None:
        return shaped(old, shape, (pitch, *row_major_strides(shape[1:])))
    return shaped(old, shape, (1, shape[0]) if len(shape) == len(old.shape) == 2 and old.strides[0] == 1 else None)


@dataclass(frozen=True)
class LeadingAxes:
    """All but the last `row_axes` axes count tokens."""

    row_axes: int

    def count(self, layout: Layout) -> int:
        return math.prod(layout.shape[: len(layout.shape) - self.row_axes])

    def __call__(self, old: Layout, a: SimpleNamespace, tokens: int) -> Layout:
        return with_rows(old, (tokens, *old.shape[len(old.shape) - self.row_axes :]))


ROW_A_TOKEN, MATRIX_A_TOKEN = LeadingAxes(1), LeadingAxes(2)


def each_token(*shape: int) -> Resize:
    """For a dense array that has several legal shapes."""
    return lambda old, a, tokens: shaped(old, (tokens, *shape))

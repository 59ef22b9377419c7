"""All that is known of a packed weight but its bytes: its plain arrays' shapes, and where each lies in its buffer.

A strip is 16 rows. A stack lies as one tall matrix, with each of its matrices padded to whole strips. Padding is zero.
"""

import itertools
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from nvkern.core import checks
from nvkern.core.formats import DType, ceil_div, round_up
from nvkern.core.plan import Arguments, Option
from nvkern.interop.view import Layout
from nvkern.weights.formats import FORMATS, Codes, Factor, WeightFormat, format_named

# Programs from torch.export hold packed bytes and this number. Raise it with any change to what those bytes mean.
LAYOUT_VERSION = 1

STRIP_ROWS = 16
CELL_K, CELL_BYTES = 64, 512  # a strip's 4-bit codes come in cells
MX_CELL_BYTES = 528  # a strip's 32 columns of MXFP8, and their 16 scale codes
REGION_ALIGNMENT = 128
_MAX_SIZE = 2**30
_DEFAULT_GROUP = 128

# What names a description in a call of an op
OPTIONS = {
    "format": Option(str),
    "matrices": Option(int),
    "n": Option(int),
    "k": Option(int),
    "group_size": Option(int),
    "scale_dtype": Option(str),
    "has_order": Option(bool, is_optional=True),
}

T = TypeVar("T")


class Regions(NamedTuple, Generic[T]):
    """One thing for each part of a buffer, in their order. A part that a format lacks is empty."""

    codes: T
    records: T  # the block scales and zero points, `[along K][strips][record_bytes]`
    factors: T  # fp32, for each row of each strip
    row_scales: T  # the same: the scales of whole rows or matrices, since a factor that is NaN has lost its own
    order: T  # int32


@dataclass(frozen=True)
class Description:
    format: str
    matrices: int | None  # of a stack
    n: int
    k: int
    group_size: int | None
    scale_dtype: DType  # of the plain scales
    has_order: bool = False
    by_rows: bool = False  # whether the plain form has, for each row, the scales that the format lets rows share

    def __post_init__(self) -> None:
        kind = format_named(self.format)
        if not (0 < self.n <= _MAX_SIZE and 0 < self.k <= _MAX_SIZE) or self.k % 32:
            raise ValueError(f"the weight has N = {self.n} and K = {self.k}; use 1 to 2^30, with K a multiple of 32")
        if self.matrices is not None and not 0 < self.strips * STRIP_ROWS <= _MAX_SIZE:
            raise ValueError(f"the weight has {self.matrices} matrices of {self.n} rows; use 1 to 2^30 rows in all")
        if self.matrices is not None and self.has_order:
            raise ValueError("order was given for a stack; only a single matrix may have one")
        if self.scale_dtype not in kind.scale_types:
            raise ValueError(f"scale has dtype {self.scale_dtype}; {self.format} takes {' or '.join(kind.scale_types)}")
        group = self.group_size
        if not kind.has_groups and group is not None:
            raise ValueError(f"group_size is {group}, but {self.format} has fixed blocks; leave it out")
        if kind.has_groups:
            checks.require_group_size(group, self.k)

    @staticmethod
    def of_options(a: Arguments) -> "Description":
        if not (a.n is not None and a.k is not None):
            raise ValueError(f"n and k are {a.n} and {a.k}; expected the sizes of the packed weight")
        dtype = DType(a.scale_dtype) if a.scale_dtype else format_named(a.format).scale_types[0]
        return Description(a.format, a.matrices, a.n, a.k, a.group_size, dtype, bool(a.has_order))

    @staticmethod
    def of_arrays(
        format: str, group_size: int | None, data: Layout, scale: Layout, extra: Layout | None, has_order: bool
    ) -> "Description":
        """`extra` is the zero points or the second scale. uint8 may stand in for any other type of one byte."""
        kind = format_named(format)
        checks.require_dtype("data", data, *dict.fromkeys((kind.element, DType.UINT8)))
        if len(data.shape) not in (2, 3):
            raise ValueError(f"data has shape {data.shape}; expected a matrix, or a stack of them")
        *stack, n, columns = data.shape
        is_bytes = scale.dtype is DType.UINT8 and kind.scale_types[-1].itemsize == 1
        described = Description(
            format,
            stack[0] if stack else None,
            n,
            columns * kind.per_byte,
            _DEFAULT_GROUP if kind.has_groups and group_size is None else group_size,
            kind.scale_types[-1] if is_bytes else scale.dtype,
            has_order,
            by_rows=kind.has_second_scale and extra is not None and extra.shape == (*stack, n, 1),
        )
        described._check_scales(scale, extra)
        return described

    def _check_scales(self, scale: Layout, extra: Layout | None) -> None:
        _, plain_scale, plain_extra = self.plain_layouts
        of_matrices = [(*self.stack, *ones) for ones in ((1,), (), (1, 1))]
        if (extra is None) != (plain_extra.size == 0):
            second = "zero points" if self.kind.has_zeros else "global scale"
            wanted = f"a list of two arrays: [block scales, {second}]" if extra is None else "one array"
            raise ValueError(f"for {self.format}, scale must be {wanted}")
        if not self.kind.has_blocks and self.kind.by_rows:
            checks.require_shape("scale", scale, *of_matrices)
        elif scale.shape != plain_scale.shape:
            why = f"for group_size={self.group_size}" if self.kind.has_groups else "in rows, not swizzled"
            raise ValueError(f"scale has shape {scale.shape}; expected {plain_scale.shape}, {why}")
        if extra is not None:
            checks.require_dtype("scale[1]", extra, plain_extra.dtype)
            shapes = [plain_extra.shape] if self.kind.has_zeros else [*of_matrices, (*self.stack, self.n, 1)]
            checks.require_shape("scale[1]", extra, *shapes)

    @property
    def options(self) -> tuple[Any, ...]:
        """The values of OPTIONS. They leave out what only the plain form depends on, so that such calls are equal."""
        dtype = self.scale_dtype.value if self.kind.has_groups else None
        return self.format, self.matrices, self.n, self.k, self.group_size, dtype, self.has_order

    @property
    def kind(self) -> WeightFormat:
        return FORMATS[self.format]

    @property
    def stack(self) -> tuple[int, ...]:
        return () if self.matrices is None else (self.matrices,)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.stack, self.n, self.k

    @property
    def matrix_strips(self) -> int:
        return ceil_div(self.n, STRIP_ROWS)

    @property
    def strips(self) -> int:
        return self.matrix_strips * (1 if self.matrices is None else self.matrices)

    @property
    def block_k(self) -> int:
        """The columns that share a block scale. A group that is the whole row counts as a multiple of 128."""
        size = self.group_size or self.kind.block_k or self.k
        return size if size <= CELL_K else min(round_up(size, 128), round_up(self.k, 128))

    @property
    def blocks(self) -> int:
        """The block scales of a row."""
        return ceil_div(self.k, self.block_k) if self.kind.has_blocks else 0

    @property
    def block_rows(self) -> int:
        """The rows that share a plain block scale."""
        return 1 if self.by_rows else self.kind.block_rows

    @property
    def stored_dtype(self) -> DType:
        """That of the block scales in the buffer."""
        return DType.FP32 if self.kind.codes is Codes.BYTES else self.scale_dtype

    @property
    def record_blocks(self) -> int:
        """The scales that a record has for each row."""
        return max(CELL_K // self.block_k, 1) if self.kind.codes is Codes.NIBBLES else 1

    @property
    def record_rows(self) -> int:
        """A strip whose rows share their scale has it four times, which is the least that TMA moves."""
        return STRIP_ROWS if self.kind.block_rows == 1 else 4

    @property
    def record_bytes(self) -> int:
        return self.record_rows * self.record_blocks * (self.stored_dtype.itemsize + self.kind.has_zeros)

    @property
    def records(self) -> int:
        """Those of a strip."""
        return ceil_div(self.blocks, self.record_blocks)

    @property
    def strip_bytes(self) -> int:
        """Of its codes."""
        if self.kind.codes is Codes.NIBBLES:
            return ceil_div(self.k, CELL_K) * CELL_BYTES
        return self.k * STRIP_ROWS if self.kind.codes is Codes.BYTES else self.k // 32 * MX_CELL_BYTES

    @property
    def record_strides(self) -> tuple[int, int]:
        """From a record to that of the next strip, and to the next along K, in bytes. MXFP8's end its cells."""
        if self.kind.codes is Codes.BYTES_AND_SCALES:
            return self.strip_bytes, MX_CELL_BYTES
        return self.record_bytes, self.strips * self.record_bytes

    @property
    def sizes(self) -> Regions[int]:
        """In bytes, without the padding that aligns the next."""
        by_row = 4 * STRIP_ROWS * self.strips
        return Regions(
            self.strips * self.strip_bytes,
            0 if self.kind.codes is Codes.BYTES_AND_SCALES else self.records * self.strips * self.record_bytes,
            by_row,
            by_row if self.kind.factor is Factor.ROW_SCALE else 0,
            4 * self.k if self.has_order else 0,
        )

    @property
    def offsets(self) -> Regions[int]:
        return Regions(0, *itertools.accumulate(round_up(size, REGION_ALIGNMENT) for size in self.sizes[:-1]))

    @property
    def buffer(self) -> Layout:
        return Layout.dense((self.offsets.order + self.sizes.order,), DType.UINT8)

    @property
    def plain_layouts(self) -> tuple[Layout, Layout, Layout]:
        """The data, the scales, and the zero points or the second scale. The last is empty if there are neither."""
        kind = self.kind
        of_rows = (*self.stack, self.n, 1) if self.by_rows or not kind.by_rows else (*self.stack, 1)
        of_blocks = (*self.stack, ceil_div(self.n, self.block_rows), self.blocks)
        extra = Layout.dense(of_blocks if kind.has_zeros else (0,), DType.UINT8)
        return (
            Layout.dense((*self.stack, self.n, self.k // kind.per_byte), kind.element),
            Layout.dense(of_blocks if kind.has_blocks else of_rows, self.scale_dtype),
            Layout.dense(of_rows, DType.FP32) if kind.has_second_scale else extra,
        )

    def check_buffer(self, name: str, given: Layout) -> None:
        checks.require_dtype(name, given, DType.UINT8)
        checks.require_shape(name, given, self.buffer.shape)

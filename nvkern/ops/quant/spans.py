"""The host's side of kernels_src/include/quant/spans.cuh, for the ops that walk a matrix in segments."""

from typing import Any

from nvkern.core.formats import DType, ceil_div
from nvkern.interop.view import Layout
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import MAX_GRID, Extent
from nvkern.runtime.params import Address

SEGMENT = 128
SOURCE_TYPES = (DType.BF16, DType.FP16, DType.FP32)  # in the order of `SourceType`
RESIDENT_THREADS = 2048  # the most that an SM holds


def target(name: str, layout: Layout) -> dict[str, Any]:
    return {"data": Address(name), "stride_bytes": (layout.row_stride() or 0) * layout.dtype.itemsize}


def source(name: str, layout: Layout) -> dict[str, Any]:
    return {**target(name, layout), "type": SOURCE_TYPES.index(layout.dtype)}


def is_aligned(x: Layout, out: Layout, columns: int, values: int) -> bool:
    """Whether spans of this many values can move as vectors."""
    codes_bytes = values // 2 if out.dtype in (DType.FP4, DType.UINT8) else values
    return (
        columns % values == 0 and x.rows_aligned(min(values * x.dtype.itemsize, 16)) and out.rows_aligned(codes_bytes)
    )


def stack_shape(layout: Layout) -> tuple[int, ...]:
    """Its matrices, rows and columns. A matrix is a stack of one."""
    return (1, *layout.shape)[-3:]


def segments(columns: int) -> int:
    """At least one, since the kernels divide by it."""
    return max(ceil_div(columns, SEGMENT), 1)


def problem(rows: int, columns: int, aligned: bool, prefetches: int = 0, matrices: int = 1) -> dict[str, int]:
    if matrices > MAX_GRID[1]:
        raise ValueError(f"the stack has {matrices} matrices; a GPU takes at most {MAX_GRID[1]} at once, so split it")
    if (total := matrices * rows) * segments(columns) >= 2**31:
        raise ValueError(f"{total} rows of {columns} columns make 2^31 or more blocks of {SEGMENT}; split the rows")
    sizes = dict(rows=rows, columns=columns, segments=segments(columns))
    return sizes | dict(aligned=int(aligned), prefetching_blocks=prefetches)


def grid(rows: int, columns: int, values: int, rows_per_thread: int, threads: int, matrices: int = 1) -> Extent:
    """The blocks in which `own_spans<values, rows_per_thread>` covers each matrix."""
    groups = ceil_div(rows, rows_per_thread) * segments(columns)
    return max(ceil_div(groups * (SEGMENT // values), threads), 1), matrices, 1


def prefetches(gpu: Gpu, threads: int) -> int:
    """Only the first wave of blocks can start ahead of its input."""
    return gpu.has_pdl * gpu.sms * (RESIDENT_THREADS // threads)

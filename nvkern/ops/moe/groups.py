"""What the ops with grouped products share: stacks of plain weights, the table of tiles, and their plans."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nvkern.core.formats import DType
from nvkern.core.plan import Plan, Shortlist
from nvkern.gemm import grouped
from nvkern.gemm.arrays import Operand, Scales
from nvkern.gemm.passes import Passes
from nvkern.gemm.product import MAX_SIZE, Product
from nvkern.interop.view import Layout
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.params import Address

MAX_GROUPS = 1024  # as in moe/table.cuh, where each has a thread
TABLE = Address("tiles")


def _matrix(stack: Layout) -> Layout:
    return Layout(stack.shape[1:], stack.strides[1:], stack.dtype, stack.alignment)


def _row_stride(stack: Layout) -> int:
    """That of the tall matrix of which a stack `[G, N, K]` is a part."""
    count, n, k = stack.shape
    return stack.strides[1] if n > 1 else stack.strides[0] if count > 1 else k


def rows_apart(stack: Layout) -> int:
    return stack.strides[0] // _row_stride(stack) if stack.shape[0] > 1 else stack.shape[1]


def stack_fault(stack: Layout, row_multiple: int = 1) -> str | None:
    """What the kernels would need of a plain stack `[G, N, K]`, if they cannot read it where it lies."""
    if stack.size == 0:
        return None
    (count, n, k), stride = stack.shape, _row_stride(stack)
    if not _matrix(stack).rows_aligned(16) or stride < k or stride * stack.dtype.itemsize % 16:
        return "each run along K must be contiguous, and start at a multiple of 16 bytes"
    if count > 1 and (stack.strides[0] % (row_multiple * stride) or rows_apart(stack) < n):
        step = row_multiple * stride
        return f"its matrices must not overlap, and must lie a multiple of {step} elements apart"
    return "it may span at most 2^30 runs along K" if count * rows_apart(stack) > MAX_SIZE else None


def stack_operand(array: str, stack: Layout, scales: Scales | None = None) -> Operand:
    return Operand(Address(array), _row_stride(stack) * stack.dtype.itemsize, scales)


def add_table(passes: Passes, choice: grouped.Choice, rows: int, groups: int) -> dict[str, Any]:
    """Makes room for it, and returns the kernels' `Table`."""
    passes.scratch[TABLE.array] = Layout.dense((1 + choice.most_tiles(rows, groups), 4), DType.INT32)
    return {"entries": TABLE, "tokens": choice.tokens, "grain": choice.grain}


def plans(
    products: Sequence[Product], gpu: Gpu, passes_of: Callable[[grouped.Choice], Passes], *, may_scan: bool
) -> Shortlist:
    def plan(choice: grouped.Choice) -> Plan:
        passes = passes_of(choice)
        return Plan(choice.config, passes.launches, passes.scratch)

    def named(config: Mapping[str, Any]) -> Plan | None:
        choice = grouped.named(products, gpu, may_scan, config)
        return None if choice is None else plan(choice)

    return Shortlist(map(plan, grouped.choices(products, gpu, may_scan)), named)

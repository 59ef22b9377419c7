"""Products whose rows end inside a 16-byte chunk.

TMA reads such rows where they lie if they are aligned, and gives zeros past their ends. Every other load takes whole
chunks, so it gets a copy that kernels_src/pad_rows.cu has padded with zeros.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from nvkern.core.formats import DType, ceil_div
from nvkern.core.plan import Plan, Rows, Shortlist, named_plan
from nvkern.gemm import choice, sm90
from nvkern.gemm.arrays import Operand
from nvkern.gemm.product import Product
from nvkern.interop.view import Layout
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.sources import variant

KERNEL = variant("pad_rows.cu", "pad_rows")
_THREADS = 256


class TokenRows(Rows):
    """Ragged rows need no alignment. A dense copy would have none either."""

    def fits(self, layout: Layout) -> bool:
        is_ragged = len(layout.shape) == 2 and layout.shape[1] % 16 != 0
        return super().fits(layout) or (is_ragged and layout.row_stride() is not None)


def choose(p: Product, gpu: Gpu, a: Layout, b: Layout) -> Iterable[Plan]:
    """`choice.choose`, for any K. `a` and `b` are the operands' rows, of bytes."""
    if not p.format.is_ragged(p.k):
        return choice.choose(p, gpu)
    launches: list[Launch] = []
    scratch: dict[str, Layout] = {}

    def padded(operand: Operand, rows: Layout) -> Operand:
        copy, row_chunks = p.scratch(f"padded {operand.data.array}"), ceil_div(rows.shape[1], 16)
        chunks = rows.shape[0] * row_chunks
        params = {"source": operand.data, "out": copy, "stride_bytes": operand.stride_bytes}
        params |= {"chunks": chunks, "row_chunks": row_chunks, "row_bytes": rows.shape[1]}
        launches.append(Launch(KERNEL, (ceil_div(chunks, _THREADS), 1, 1), _THREADS, params))
        scratch[copy.array] = Layout.dense((16 * chunks,), DType.UINT8)
        return Operand(copy, 16 * row_chunks, operand.scales)

    has_tma = gpu.has_wgmma and sm90.can_load(p)
    if not (has_tma and b.rows_aligned(16)):
        p = dataclasses.replace(p, b=padded(p.b, b), constant_b=False)
    if not (has_tma and a.rows_aligned(16)) or p.format.is_microscaled:  # gemm/expand.cu reads those tokens
        p = dataclasses.replace(p, a=padded(p.a, a))
    plans = choice.choose(p, gpu)

    def with_padding(plan: Plan) -> Plan:
        return dataclasses.replace(plan, launches=[*launches, *plan.launches], scratch={**plan.scratch, **scratch})

    def named(config: Mapping[str, Any]) -> Plan | None:
        plan = named_plan(plans, config)
        return plan and with_padding(plan)

    return Shortlist(map(with_padding, plans), named)

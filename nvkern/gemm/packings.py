"""The layouts of packed weights, as the GEMM kernels see them. Each is a trait in kernels_src/include/weights/."""

import dataclasses
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from nvkern.core.formats import ceil_div
from nvkern.runtime.params import Address
from nvkern.runtime.sources import template

STRIP_ROWS = 16
STEP_K = 64


class Packing(NamedTuple):
    bits: int
    line_rows: int  # the rows that lie together in memory: a strip, or one
    step_bytes: int  # of a line, for STEP_K values along K
    record_bytes: int  # the most that a strip's record of scales takes
    family: str  # main loops of one family cost alike
    has_factors: bool = True  # whether the product needs the rows' fp32 factors, as its `scale_n`
    scales_sums: bool = False  # whether gemm/small.cu scales its fp32 sums instead, and so needs no factors


def int4(has_zeros: bool, block_k: int, is_mixed: bool) -> str:
    """The trait's name. `is_mixed` says that the scales have another type than the tokens."""
    return template("Int4", has_zeros, min(block_k, STEP_K), is_mixed)


def _int4(has_zeros: bool, block_k: int, is_mixed: bool) -> Packing:
    record_bytes = STRIP_ROWS * STEP_K // block_k * ((4 if is_mixed else 2) + has_zeros)
    return Packing(4, STRIP_ROWS, 512, record_bytes, "mixed_int4" if is_mixed else "int4", is_mixed, scales_sums=True)


PACKINGS = {
    "Mxfp8": Packing(8, STRIP_ROWS, 1056, 0, "packed"),
    "Fp8": Packing(8, 1, 64, 0, "packed"),
    "BlockFp8": Packing(8, 1, 64, 64, "packed_blocks"),
    "Mxfp4": Packing(4, STRIP_ROWS, 512, 32, "packed_fp4"),
    "Nvfp4": Packing(4, STRIP_ROWS, 512, 64, "packed_nvfp4"),
    **{int4(*each): _int4(*each) for each in product((False, True), (STEP_K, 32), (False, True))},
}


def divisor(value: int) -> dict[str, int]:
    """As in gemm/scales.cuh."""
    return {"value": value, "inverse": 2**62 // value + 1}


@dataclass(frozen=True)
class Records:
    """A packed weight's scales, `[records along K][strips][strip_bytes]`, as in gemm/scales.cuh.

    A record of a 4-bit format has its rows in the order 0, 8, 1, 9..., so that one load has a thread's two.
    """

    data: Address
    stride_bytes: int  # from a strip's record to its next along K
    strip_bytes: int
    block_k: int  # the values of a row that share a scale: 16, 32, 64 or a multiple of 128

    @property
    def params(self) -> dict[str, Any]:
        steps = divisor(ceil_div(self.block_k, STEP_K))
        return {"data": self.data, "stride": self.stride_bytes, "steps": steps, "strip_bytes": self.strip_bytes}

    def from_row(self, row: int) -> "Records":
        return dataclasses.replace(self, data=self.data + row // STRIP_ROWS * self.strip_bytes)

"""The layouts of packed weights, as the GEMM kernels see them. Each is a trait in kernels_src/include/weights/."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from nvkern.core.formats import DType
from nvkern.runtime.params import Address

STRIP_ROWS = 16
STEP_K = 64


class Packing(NamedTuple):
    bits: int
    line_rows: int  # the rows that lie together in memory: a strip, or one
    step_bytes: int  # of a line, for STEP_K values along K
    record_bytes: int  # the most that a strip's record of scales takes
    family: str  # main loops of one family cost alike
    has_factors: bool = True  # whether the product needs the rows' fp32 factors, as its `scale_n`


PACKINGS = {
    "Mxfp8": Packing(8, STRIP_ROWS, 1056, 0, "packed"),
    "Fp8": Packing(8, 1, 64, 0, "packed"),
    "BlockFp8": Packing(8, 1, 64, 64, "packed_blocks"),
    "Int4": Packing(4, STRIP_ROWS, 512, 96, "int4", has_factors=False),  # its scales have the tokens' type
    "MixedInt4": Packing(4, STRIP_ROWS, 512, 160, "mixed_int4"),  # and these have another
    "Mxfp4": Packing(4, STRIP_ROWS, 512, 32, "packed_fp4"),
    "Nvfp4": Packing(4, STRIP_ROWS, 512, 64, "packed_nvfp4"),
}


@dataclass(frozen=True)
class Records:
    """A packed weight's scales, `[records along K][strips][strip_bytes]`, as in weights/records.cuh."""

    data: Address
    stride_bytes: int  # from a strip's record to its next along K
    strip_bytes: int
    block_k: int  # the values of a row that share a scale: 16, 32, 64 or a multiple of 128
    dtype: DType
    has_zeros: bool = False
    rows_share: bool = False  # whether a record has one scale for all its rows

    def from_row(self, row: int) -> "Records":
        return dataclasses.replace(self, data=self.data + row // STRIP_ROWS * self.strip_bytes)

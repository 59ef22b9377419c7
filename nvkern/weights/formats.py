"""The formats that a `PackedWeight` takes, as data."""

import enum
from dataclasses import dataclass

from nvkern.core.formats import HALF_TYPES, DType

FLOAT_SCALES = (DType.FP32, *HALF_TYPES)


class Codes(enum.Enum):
    """How the elements lie in a packed weight. kernels_src/weights/pack.cu describes each."""

    NIBBLES = enum.auto()
    BYTES = enum.auto()
    BYTES_AND_SCALES = enum.auto()


class Factor(enum.Enum):
    """What a row's fp32 factor is. It is NaN if the row has a NaN that the GEMM kernels would decode to a number."""

    ROW_SCALE = enum.auto()  # the scale of the whole row or matrix
    TOP_CODE = enum.auto()  # what undoes the shift that makes the row's largest e8m0 code 254
    MAGNITUDE = enum.auto()  # a power of two near the row's largest scale, which keeps 16-bit multipliers in range


@dataclass(frozen=True)
class WeightFormat:
    trait: str  # in kernels_src/weights/pack.cu, and in gemm/packings.py
    element: DType
    codes: Codes
    factor: Factor
    scale_types: tuple[DType, ...]  # that of `quantize` first
    block_k: int | None = None  # the columns that share a block scale, where the format fixes them
    block_rows: int = 1
    by_rows: str | None = None  # the same format with scales for each row, where rows share theirs
    top_bias: int = 0  # a TOP_CODE factor is 2^(the row's largest code - this)
    has_groups: bool = False  # whether `group_size` gives the blocks. The scales are then stored in their own type
    has_zeros: bool = False

    @property
    def has_blocks(self) -> bool:
        return self.has_groups or self.block_k is not None

    @property
    def has_second_scale(self) -> bool:
        return self.has_blocks and self.factor is Factor.ROW_SCALE

    @property
    def takes_fp8_tokens(self) -> bool:
        return self.codes is Codes.BYTES

    @property
    def per_byte(self) -> int:
        return 2 if self.codes is Codes.NIBBLES else 1


_INTEGERS = "Int4", DType.UINT8, Codes.NIBBLES, Factor.MAGNITUDE, FLOAT_SCALES
_FP8 = "Fp8", DType.E4M3, Codes.BYTES, Factor.ROW_SCALE, (*FLOAT_SCALES, DType.E8M0)
_BLOCK_FP8 = "BlockFp8", DType.E4M3, Codes.BYTES, Factor.MAGNITUDE, (*FLOAT_SCALES, DType.E8M0)

FORMATS = {
    "int4": WeightFormat(*_INTEGERS, has_groups=True),
    "uint4": WeightFormat(*_INTEGERS, has_groups=True, has_zeros=True),
    "mxfp4": WeightFormat("Mxfp4", DType.FP4, Codes.NIBBLES, Factor.TOP_CODE, (DType.E8M0,), 32, top_bias=128),
    "nvfp4": WeightFormat("Nvfp4", DType.FP4, Codes.NIBBLES, Factor.ROW_SCALE, (DType.E4M3,), 16, by_rows="nvfp4"),
    "mxfp8": WeightFormat(
        "Mxfp8", DType.E4M3, Codes.BYTES_AND_SCALES, Factor.TOP_CODE, (DType.E8M0,), 32, top_bias=134
    ),
    "fp8_tensor": WeightFormat(*_FP8, by_rows="fp8_row"),
    "fp8_row": WeightFormat(*_FP8),
    "fp8_1x128": WeightFormat(*_BLOCK_FP8, 128),
    "fp8_128x128": WeightFormat(*_BLOCK_FP8, 128, block_rows=128, by_rows="fp8_1x128"),
}


def format_named(format: object) -> WeightFormat:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format is {format!r}; expected one of {', '.join(FORMATS)}")
    return FORMATS[format]

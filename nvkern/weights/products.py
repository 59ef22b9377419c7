"""A packed weight as the second operand of a `Product`. A stack is one tall matrix, of whole strips."""

import itertools
from typing import NamedTuple

from nvkern.core.formats import HALF_TYPES, DType
from nvkern.gemm import packings
from nvkern.gemm.arrays import Operand, Scales, Vector
from nvkern.gemm.packings import PACKINGS, Records
from nvkern.gemm.product import ELEMENTS, Format
from nvkern.runtime.params import Address
from nvkern.weights.description import STRIP_ROWS, Description
from nvkern.weights.formats import FORMATS

ROUNDED_BY_ROW, ROUNDED_BY_BLOCK = Format("E4m3", "E4m3"), Format("E4m3", "E4m3", "Fp32Scale")


class Places(NamedTuple):
    """Where a weight lies. Its other regions are at their offsets from the codes."""

    codes: Address
    factors: Address
    factor_stride_bytes: int = 4

    @staticmethod
    def of(array: str, weight: Description) -> "Places":
        return Places(Address(array), Address(array, weight.offsets.factors))

    @property
    def factor_vector(self) -> Vector:
        return Vector(self.factors, DType.FP32, self.factor_stride_bytes, 16)


class Weights(NamedTuple):
    format: Format
    operand: Operand  # the product's `b`
    factors: Vector | None  # its `scale_n`


def decoded(weight: Description, tokens: DType, places: Places) -> Weights:
    """For tokens of this 16-bit type."""
    kind, trait, records = weight.kind, weight.kind.trait, None
    if kind.has_groups:
        trait = packings.int4(kind.has_zeros, weight.block_k, is_mixed=weight.scale_dtype is not tokens)
    if weight.sizes.records:
        strip_stride, record_stride = weight.record_strides
        records = Records(places.codes + weight.offsets.records, record_stride, strip_stride, weight.block_k)
    packing = PACKINGS[trait]
    operand = Operand(places.codes, weight.strip_bytes * packing.line_rows // STRIP_ROWS, records=records)
    return Weights(Format(ELEMENTS[tokens], trait), operand, places.factor_vector if packing.has_factors else None)


def as_fp8(weight: Description, places: Places) -> Weights:
    """For FP8 tokens whose codes are in the weight's order, with scales by 1x128 if it has blocks, and else by row."""
    if not weight.kind.has_blocks:
        return Weights(ROUNDED_BY_ROW, Operand(places.codes, weight.k), places.factor_vector)
    strip_stride, record_stride = weight.record_strides
    row_stride = 4 if weight.kind.block_rows == 1 else 0
    start, tile_stride = places.codes + weight.offsets.records, 128 // STRIP_ROWS * strip_stride
    scales = Scales(start, 4 * weight.blocks, row_stride, 32 * row_stride, tile_stride, record_stride)
    return Weights(ROUNDED_BY_BLOCK, Operand(places.codes, weight.k, scales), None)


def formats_of(format: str) -> list[Format]:
    """Those of all the products that a weight in this format may be in."""
    kind = FORMATS[format]
    traits = [kind.trait]
    if kind.has_groups:
        traits = [packings.int4(kind.has_zeros, *each) for each in itertools.product((32, 64), (False, True))]
    rounded = [ROUNDED_BY_BLOCK if kind.has_blocks else ROUNDED_BY_ROW] if kind.takes_fp8_tokens else []
    return [Format(ELEMENTS[tokens], trait) for tokens in HALF_TYPES for trait in traits] + rounded

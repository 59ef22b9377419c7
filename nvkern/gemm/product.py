"""A matrix product as the kernels see it. Each GEMM op turns its arguments into one of these."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from nvkern.core.formats import DType, round_up
from nvkern.gemm.arrays import Matrix, Operand, Vector
from nvkern.gemm.packings import PACKINGS, STRIP_ROWS, Packing, divisor
from nvkern.runtime.params import Address, Scalar
from nvkern.runtime.sources import template

MAX_SIZE = 2**30  # of M, N and K: the kernels count them, rounded up to a tile, in 32 bits

# The traits in kernels_src/include
ELEMENTS = {DType.BF16: "Bf16", DType.FP16: "Fp16", DType.E4M3: "E4m3", DType.E5M2: "E5m2", DType.FP4: "E2m1"}
BITS = {"Bf16": 16, "Fp16": 16, "E4m3": 8, "E5m2": 8, "E2m1": 4}
# gate * sigmoid(gate * (linear + cubic * gate^2)) * (up + shift)
ACTIVATIONS = {
    "swiglu": {"linear": 1.0, "cubic": 0.0, "shift": -0.0},
    "geglu": {"linear": math.sqrt(8 / math.pi), "cubic": 0.044715 * math.sqrt(8 / math.pi), "shift": -0.0},
    "swiglu_oai": {"linear": 1.702, "cubic": 0.0, "shift": 1.0},
}
_VALUE_TYPES = (DType.BF16, DType.FP16, DType.FP32, DType.E4M3, DType.E5M2)


@dataclass(frozen=True)
class Format:
    """What a kernel variant depends on: the traits of the tokens, of the weights and of the block scales of both."""

    a: str
    b: str
    scale: str = "NoScale"

    @property
    def is_microscaled(self) -> bool:
        return self.scale in ("MxScale", "NvScale")

    @property
    def packing(self) -> Packing | None:
        return PACKINGS.get(self.b)

    @property
    def family(self) -> str:
        """Formats of one family have main loops that cost alike."""
        if self.is_microscaled:
            return "mxfp8" if BITS[self.b] == 8 else "fp4"
        if BITS[self.a] == 16:
            return self.packing.family if self.packing else "half"
        return "fp8" if self.scale == "NoScale" else "blocks"

    @property
    def line_rows(self) -> int:
        """The weight rows that lie together in memory."""
        return self.packing.line_rows if self.packing else 1

    def line_bytes(self, k: Any) -> Any:
        """Of a line of weights, for this many values along K."""
        if not self.packing:
            return k * BITS[self.b] // 8
        return round_up(k, 256 // self.packing.bits) * self.packing.step_bytes // 64

    def is_ragged(self, k: int) -> bool:
        """Whether rows of this length end inside a 16-byte chunk. See ragged.py."""
        return self.line_bytes(k) % 16 != 0

    @property
    def record_bytes(self) -> int:
        return self.packing.record_bytes if self.packing else 0


_QUANTISED = ("E4m3", "E5m2", "E2m1")
DENSE_FORMATS = (Format("Bf16", "Bf16"), Format("Fp16", "Fp16"))
LAYER_FORMATS = (Format("Bf16", "Mxfp8"), Format("Fp16", "Mxfp8"))
PACKED_FORMATS = tuple(Format(half, name) for half in ("Bf16", "Fp16") for name in PACKINGS)
FP8_FORMATS = (
    Format("E4m3", "E4m3"),
    Format("E4m3", "E5m2"),
    Format("E5m2", "E4m3"),
    Format("E4m3", "E4m3", "Fp32Scale"),
)
MICROSCALED_FORMATS = (
    *(Format(a, b, "MxScale") for a in _QUANTISED for b in _QUANTISED),
    Format("E2m1", "E2m1", "NvScale"),
)


@dataclass(frozen=True)
class Gate:
    """Makes one output of the sums of weight rows i and `up_row + i`, as in gemm/epilogue.cuh."""

    activation: str  # of ACTIVATIONS
    up_row: int  # a multiple of 16
    limit: Scalar | None = None

    @property
    def params(self) -> dict[str, Any]:
        return {"up_row": self.up_row, "limit": self.limit or math.inf, **ACTIVATIONS[self.activation]}


@dataclass(frozen=True)
class Ids:
    """The groups of unsorted rows, as in gemm/groups.cuh. A row whose group does not exist is left as it is."""

    data: Address  # contiguous, one for each row of the output
    dtype: DType  # int32 or int64
    first: int  # the id of group 0
    repeats: int = 1  # each row of `a`, and of its scales, serves this many adjacent rows of the output


@dataclass(frozen=True)
class Groups:
    """A stack of weights, of which each row of the output meets one. `b`, `scale_n` and `bias` are the first's."""

    count: int
    rows_apart: int  # from one weight's first row to the next's. With a gate or a packed weight, a multiple of 16
    # From one weight's to the next's. A packed weight's records follow from `rows_apart`.
    scales_bytes: int = 0
    scale_n_bytes: int = 0
    bias_bytes: int = 0
    # One of these says which rows a group has: the table of gemm/groups.cuh, for rows that are sorted; or their ids.
    tiles: Address | None = None
    ids: Ids | None = None
    sources: Address | None = None  # if `a` is not sorted, though there is a table: its row for each of the output's


@dataclass(frozen=True)
class Terms:
    """The terms of the epilogue that a kernel is compiled for, as in gemm/epilogue.cuh. A type of None is any."""

    scale_m: bool = True
    scale_n: bool = True
    addend: bool = True  # and, with any out_type, alpha
    out_type: DType | None = None
    bias_type: DType | None = None
    gated: bool = False

    @staticmethod
    def usual(form: Format, adds: bool = False, gated: bool = False) -> "Terms":
        """What the ops ask of this format. A kernel without the others is quicker."""
        if BITS[form.a] < 16:
            return Terms(form.scale != "Fp32Scale", form.scale != "Fp32Scale", gated=gated)
        half = DType.BF16 if form.a == "Bf16" else DType.FP16
        if form.packing or adds or gated:
            return Terms(False, bool(form.packing and form.packing.has_factors), True, half, None, gated)
        return Terms(True, False, False, half, half)

    @staticmethod
    def grouped(form: Format, gated: bool, out_type: DType) -> "Terms":
        usual = Terms.usual(form, True, gated)
        return dataclasses.replace(usual, addend=False, out_type=usual.out_type or out_type)

    def cover(self, p: "Product") -> bool:
        return (
            (self.scale_m or not p.scale_m)
            and (self.scale_n or not p.scale_n)
            and (self.addend or not p.addend)
            and (not p.alpha or (self.addend and self.out_type is None))
            and self.out_type in (None, p.out.dtype)
            and (not p.bias or self.bias_type in (None, p.bias.dtype))
        )

    def __str__(self) -> str:
        types = (dtype.name if dtype else "ANY_TYPE" for dtype in (self.out_type, self.bias_type))
        return template("Terms", self.scale_m, self.scale_n, self.addend, *types, *[True] * self.gated)


@dataclass(frozen=True)
class Product:
    """out = alpha * scale_m * scale_n * (a b^T) + bias + beta * addend

    It refers to arrays and scalars of its call and names none itself, so one plan may hold several products.
    """

    m: int
    n: int
    k: int
    format: Format
    a: Operand
    b: Operand
    out: Matrix
    scale_m: Vector | None = None
    scale_n: Vector | None = None
    bias: Vector | None = None
    addend: Matrix | None = None
    alpha: Scalar | None = None
    beta: Scalar | None = None  # None is 1
    constant_b: bool = False  # whether B and its scales are complete before the kernel ahead of this product starts
    fast_accumulation: bool = False
    batch_invariant: bool = False
    gate: Gate | None = None  # it comes before the addend. `n` counts weight rows, and the output has half as many
    groups: Groups | None = None  # `constant_b` then also covers their table or ids. There is no addend

    def without_operands(self) -> "Product":
        """The same epilogue on a sum of zero, reading neither the operands nor their scales."""
        return dataclasses.replace(self, k=0, format=DENSE_FORMATS[0], scale_m=None, scale_n=None)

    @property
    def can_cut(self) -> bool:
        """With a gate, half of a corner may lie within a block of the weights' scales."""
        return not (self.gate and self.b.scales)

    def from_corner(self, row: int, column: int) -> "Product":
        """The part past this many tokens and weight rows. Both are multiples of CUT_ROWS."""
        n, column = self.n - column, column // self.parts
        return dataclasses.replace(
            self,
            m=self.m - row,
            n=n,
            a=self.a.from_row(row),
            b=self.b.from_row(column, self.format.line_rows),
            out=self.out.from_corner(row, column),
            scale_m=self.scale_m and self.scale_m.from_entry(row),
            scale_n=self.scale_n and self.scale_n.from_entry(column),
            bias=self.bias and self.bias.from_entry(column),
            addend=self.addend and self.addend.from_corner(row, column),
        )

    def scratch(self, purpose: str) -> Address:
        """Named after the output, so that no two products of a plan have the same."""
        return Address(f"{self.out.data.array}+{self.out.data.offset_bytes}.{purpose}")

    @property
    def terms(self) -> Terms:
        usual = [Terms.usual(self.format, adds, bool(self.gate)) for adds in (False, True)]
        if self.groups:
            usual = [Terms.grouped(self.format, bool(self.gate), self.out.dtype)]
        return next((each for each in usual if each.cover(self)), Terms(gated=bool(self.gate)))

    @property
    def parts(self) -> int:
        """The weight rows of one output."""
        return 2 if self.gate else 1

    @property
    def b_params(self) -> dict[str, Any]:
        factors = {"factors": self.scale_n.params} if self.b.records and self.scale_n else {}
        return self.b.params | {"records": self.b.records.params | factors if self.b.records else {}}

    @property
    def group_params(self) -> dict[str, Any]:
        if not (groups := self.groups):
            return {}
        lines, records, ids = groups.rows_apart // self.format.line_rows, self.b.records, groups.ids
        params: dict[str, Any] = {
            "tiles": groups.tiles,
            "b_bytes": lines * self.b.stride_bytes,
            "scales_bytes": groups.rows_apart // STRIP_ROWS * records.strip_bytes if records else groups.scales_bytes,
            "scale_n_bytes": groups.scale_n_bytes if self.scale_n else 0,
            "bias_bytes": groups.bias_bytes if self.bias else 0,
            "count": groups.count,
            "lines_apart": lines,
        }
        if groups.sources:
            params |= {"sources": groups.sources, "tokens": self.a.data}
            params |= {"token_stride": self.a.stride_bytes, "token_bytes": 2 * self.k}
        if ids:
            params |= {
                "ids": ids.data,
                "id_bytes": ids.dtype.itemsize,
                "first_id": ids.first,
                "repeats": divisor(ids.repeats),
            }
        return params

    @property
    def gate_params(self) -> dict[str, Any]:
        """All of the epilogue that a kernel needs if it only leaves planes of sums."""
        return {"gate": self.gate.params} if self.gate else {}

    def has_aligned_rows(self, size_bytes: int) -> bool:
        return all(matrix.alignment % size_bytes == 0 for matrix in (self.out, self.addend) if matrix)

    @property
    def epilogue_params(self) -> dict[str, Any]:
        vectors = {"scale_m": self.scale_m, "scale_n": self.scale_n, "bias": self.bias}
        return {name: vector.params for name, vector in vectors.items() if vector} | {
            "vectorized": self.has_aligned_rows(4 * self.out.dtype.itemsize) and self.n % 4 == 0,
            "out": self.out.data,
            "out_stride": self.out.stride_bytes,
            "out_type": value_type(self.out.dtype),
            "bias_type": value_type(self.bias.dtype) if self.bias else 0,
            "addend": self.addend and self.addend.data,
            "addend_stride": self.addend and self.addend.stride_bytes,
            "alpha": self.alpha or 1.0,
            "beta": self.beta or 1.0 if self.addend else -0.0,
            **self.gate_params,
        }


def value_type(dtype: DType) -> int:
    """Its number in gemm/epilogue.cuh's ValueType."""
    return _VALUE_TYPES.index(dtype)

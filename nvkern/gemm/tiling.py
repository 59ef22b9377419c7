"""The ways to cut a product into tiles on Hopper, and the sizes that follow from each.

The arithmetic here serves one tiling, whose fields are numbers, and a table of them, whose fields are NumPy arrays.
"""

import enum
import functools
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from nvkern.core.formats import ceil_div, round_up
from nvkern.gemm.arrays import CUT_ROWS
from nvkern.gemm.packings import STRIP_ROWS
from nvkern.gemm.passes import MAX_PLANES, MAX_SUMMED
from nvkern.gemm.product import BITS, FP8_FORMATS, Format, Product, Terms

TILE_ROWS = 128  # wgmma's rows in a whole tile: 64 for each consumer
MAX_STAGES = 16  # as in gemm/sm90/pipeline.cuh
MAX_CLUSTER = 8


class Kernel(enum.IntEnum):
    PERSISTENT = 0  # whole tiles on persistent blocks, stored by TMA
    DIRECT = 1  # tokens by few weight rows, stored from registers
    SPLIT_K = 2  # weight rows by few tokens, on a cluster that splits K


class Multicast(enum.IntEnum):
    """The operand that a pair of blocks shares, as in gemm/sm90/params.cuh."""

    NONE = 0
    COLUMNS = 1
    ROWS = 2


class Tiling(NamedTuple):
    kernel: Any
    tile_m: Any  # the most tokens. Where the kernel allows it, they are spread evenly over as many tiles as that needs
    tile_n: Any
    swap: Any = False  # whether the weights are wgmma's rows
    multicast: Any = Multicast.NONE
    splits: Any = 1  # of K, among the blocks of a cluster
    planes: Any = 1  # further splits of K, among clusters; another launch then adds up their sums
    turns: Any = 1  # 2: a block's consumers have the same rows, and take the steps of K in turn
    blocks_per_sm: Any = 1

    @property
    def sum_order(self) -> Any:
        """A number for the way in which K is cut up. Tilings with the same one give the same bits."""
        return (self.planes * MAX_CLUSTER + self.splits) * 2 + self.turns

    @property
    def may_lead(self) -> Any:
        """Whether a second launch, a tail, may take what lies past its whole waves."""
        is_whole = (self.splits <= 2) & (self.planes == 1) & (self.tile_n * self.turns == TILE_ROWS)
        return (self.kernel == Kernel.PERSISTENT) | ((self.kernel == Kernel.SPLIT_K) & is_whole)

    def where(self, mask: np.ndarray) -> "Tiling":
        """Some rows of a table."""
        return Tiling(*(field[mask] for field in self))

    def row(self, index: Any) -> "Tiling":
        kernel, *rest = (int(field[index]) for field in self)
        return Tiling(Kernel(kernel), *rest)

    def rows(self) -> list["Tiling"]:
        return [self.row(index) for index in range(len(self.kernel))]

    @property
    def config(self) -> dict[str, Any]:
        return {"kernel": self.kernel.name.lower()} | {name: int(getattr(self, name)) for name in _NAMED[self.kernel]}

    @staticmethod
    def named(config: Mapping[str, Any]) -> "Tiling | None":
        """The inverse of `config`, for any JSON object."""
        kernel = next((each for each in _NAMED if each.name.lower() == config.get("kernel")), None)
        fields = {name: value for name, value in config.items() if name != "kernel"}
        if (
            kernel is None
            or set(fields) != set(_NAMED[kernel])
            or any(type(each) is not int for each in fields.values())
        ):
            return None
        return Tiling(kernel, **{"swap": kernel is Kernel.SPLIT_K} | fields)


_NAMED = {
    Kernel.PERSISTENT: ("tile_m", "tile_n", "swap", "multicast"),
    Kernel.DIRECT: ("tile_m", "tile_n", "multicast"),
    Kernel.SPLIT_K: ("tile_m", "tile_n", "splits", "planes", "turns", "blocks_per_sm"),
}


def tail_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """How a tail's config appears in its plan's."""
    return {f"tail_{name}": value for name, value in config.items()}


def main_and_tail(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    main = {name: value for name, value in config.items() if not name.startswith("tail_")}
    return main, {name.removeprefix("tail_"): value for name, value in config.items() if name not in main}


def decodes(form: Format) -> bool:
    """Whether the weights are decoded in the main loop. An earlier launch expands microscaled tokens to bf16."""
    return bool(form.packing) or form.is_microscaled


def step_k(form: Format) -> int:
    return 64 if decodes(form) or BITS[form.a] == 16 else 128


def depth_of(form: Format, t: Tiling) -> Any:
    """How many steps the kernel takes at a time. A strip of MXFP8 would make too long a box."""
    has_room = (t.kernel == Kernel.SPLIT_K) | (t.tile_m <= 160)
    return 1 + has_room * (bool(form.packing) and form.b != "Mxfp8")


def weight_step_bytes(form: Format) -> int:
    """Of one row in one step, with room for its packed scales."""
    return form.line_bytes(step_k(form)) // form.line_rows + form.record_bytes // STRIP_ROWS


class Kind(NamedTuple):
    """All of a product that its kernel's code depends on."""

    format: Format
    terms: Terms
    shares_scales: bool = False  # whether each 128 weight rows have one fp32 scale, which saves an instruction a sum
    is_fast: bool = False  # whether FP8 sums may stay in the tensor cores
    is_aligned: bool = True  # whether a gate's up rows start where such a scale does
    is_grouped: bool = False

    @staticmethod
    def of(p: Product) -> "Kind":
        shares_scales = p.format.scale == "Fp32Scale" and p.b.scales is not None and p.b.scales.row_stride == 0
        is_fast = (
            p.fast_accumulation
            and not (p.batch_invariant or p.groups)
            and p.format in FP8_FORMATS
            and p.format.scale == "NoScale"
        )
        is_aligned = not (shares_scales and p.gate and p.gate.up_row % 128)
        return Kind(p.format, p.terms, shares_scales, is_fast, is_aligned, bool(p.groups))

    def allows(self, t: Tiling) -> Any:
        """Whether its kernel exists for a tiling that `is_legal` for the format."""
        if not self.terms.gated:
            return True
        # A tile has whole strips of gate rows and of up rows, and so has each half of one that is promoted by halves.
        width = width_of(self.format, t)
        has_halves = self.promotes(t.kernel) & (width > 192)
        return (t.tile_n % 32 == 0) & (
            (t.kernel != Kernel.PERSISTENT) | (width % (32 << has_halves * self.shares_scales) == 0)
        )

    def promotes(self, kernel: Any) -> Any:
        """Whether FP8 sums move to fp32 after each step. Only the large tiles gain from fast accumulation."""
        return (step_k(self.format) == 128) & ((kernel != Kernel.PERSISTENT) | (not self.is_fast))


class Problem(NamedTuple):
    """All of a product that the choice of its tiling depends on."""

    kind: Kind
    m: int
    n: int
    k: int
    out_bytes: int  # of one output, and of its addend if it has one
    constant_b: bool
    can_store_by_tma: bool
    has_paired_bias: bool  # or none. Along wgmma's columns, the TMA epilogue reads a bias as pairs of 16-bit values
    batch_invariant: bool

    @staticmethod
    def of(p: Product) -> "Problem":
        itemsize, bias = p.out.dtype.itemsize, p.bias
        by_tma = (
            p.has_aligned_rows(16) and (itemsize == 2 or (itemsize > 2 and not p.gate)) and p.n * itemsize % 16 == 0
        )
        paired = not bias or (bias.stride_bytes == bias.dtype.itemsize == 2 and bias.alignment % 4 == 0)
        paired = paired and not (p.groups and p.groups.bias_bytes % 4)
        out_bytes = itemsize * (2 if p.addend else 1)
        return Problem(Kind.of(p), p.m, p.n, p.k, out_bytes, p.constant_b, by_tma, paired, p.batch_invariant)

    @property
    def format(self) -> Format:
        return self.kind.format

    @property
    def steps(self) -> int:
        return ceil_div(self.k, step_k(self.format))

    def can_store(self, t: Tiling) -> Any:
        return (t.kernel != Kernel.PERSISTENT) | (self.can_store_by_tma & ((t.swap == 1) | self.has_paired_bias))

    def suits(self, t: Tiling) -> Any:
        """Whether a tiling that `is_legal` for the format can run this product."""
        # The scheduler counts the tiles of a band in 32 bits.
        has_few_tiles = ceil_div(self.m, t.tile_m) * ceil_div(self.n, t.tile_n) < 2**27
        can_sum = (t.planes == 1) | (self.m * round_up(self.n, 4) < MAX_SUMMED)
        has_steps = t.splits * t.planes * t.turns <= ceil_div(self.steps, depth_of(self.format, t))
        return self.kind.allows(t) & self.can_store(t) & has_few_tiles & can_sum & has_steps


def trims(form: Format, t: Tiling) -> Any:
    """Whether the kernel has `Trimmed` main loops. Those with block scales are too slow to compile for that."""
    return (form.scale == "NoScale") & (t.swap == 1) & ((t.kernel == Kernel.PERSISTENT) | (t.tile_m > 64))


def width_of(form: Format, t: Tiling) -> Any:
    """The columns that the kernel is compiled for."""
    return round_up(t.tile_n + t.swap * (t.tile_m - t.tile_n), 16 + 16 * trims(form, t))


def grain_of(form: Format, width: Any) -> Any:
    """The steps in which a kernel trims its columns. A decoding loop is long, and wide FP8 tiles go by halves."""
    return 8 + 8 * (decodes(form) | ((step_k(form) == 128) & (width > 192)))


class Shape(NamedTuple):
    """A tiling of a product, in wgmma's terms."""

    tile_m: Any
    tile_n: Any
    rows: Any
    columns: Any
    width: Any  # the columns that the kernel is compiled for
    multiplied: Any  # and those that wgmma works on
    row_groups: Any  # of 64 rows
    down: Any  # units: a cluster's tile, or its pair of tiles
    across: Any
    cluster: Any

    @staticmethod
    def of(form: Format, t: Tiling, m: int, n: int) -> "Shape":
        is_whole, is_direct, is_paired = t.kernel == Kernel.PERSISTENT, t.kernel == Kernel.DIRECT, t.multicast != 0
        width, is_trimmed = width_of(form, t), trims(form, t)
        grain = grain_of(form, width)
        narrowest = width - is_trimmed * (32 - grain)
        least = is_whole * (TILE_ROWS + t.swap * (narrowest - TILE_ROWS))
        even = ceil_div(m, ceil_div(m, t.tile_m))
        # Each block of a pair loads half of the tokens that they share, in whole groups of 8 rows.
        tile_m = round_up(_larger(even, least), 8 + 8 * (t.multicast == Multicast.ROWS - t.swap))

        def in_wgmma_order(of_m: Any, of_n: Any) -> tuple[Any, Any]:
            change = t.swap * (of_n - of_m)
            return of_m + change, of_n - change

        rows, columns = in_wgmma_order(tile_m, t.tile_n)
        down, across = in_wgmma_order(ceil_div(m, tile_m), ceil_div(n, t.tile_n))
        return Shape(
            tile_m,
            t.tile_n,
            rows,
            columns,
            width,
            _larger(round_up(columns, grain), narrowest),
            3 - t.turns - is_direct * (rows <= 64),
            ceil_div(down, 1 + (t.multicast == Multicast.COLUMNS)),
            ceil_div(across, 1 + (t.multicast == Multicast.ROWS)),
            t.splits + is_paired,
        )


def _larger(a: Any, b: Any) -> Any:
    """Unlike `np.maximum`, it leaves Python's integers as they are."""
    return a + (b > a) * (b - a)


def scale_span(kind: Kind, swap: Any, width: Any) -> Any:
    """How many of a tile's columns the kernel takes to share an fp32 scale: 1, 16 or 128."""
    is_aligned = ((width % 128 == 0) | (128 % width == 0)) & kind.is_aligned
    return 1 + kind.shares_scales * (1 - swap) * (15 + 112 * is_aligned)


def stage_bytes(form: Format, t: Tiling, shape: Shape) -> Any:
    """As in gemm/sm90/params.cuh."""
    depth, row_bytes = depth_of(form, t), 128 + t.swap * (form.line_bytes(step_k(form)) // form.line_rows - 128)
    records = 2 * round_up(4 * depth * form.record_bytes, 128)
    return depth * 128 * shape.width + round_up(depth * 64 * shape.row_groups * row_bytes + records, 1024)


def stage_scale_bytes(kind: Kind, swap: Any, shape: Shape) -> Any:
    if kind.format.scale != "Fp32Scale":
        return 4 * TILE_ROWS if kind.format.is_microscaled else 0
    return 4 * (TILE_ROWS + round_up(ceil_div(shape.width, scale_span(kind, swap, shape.width)), 4))


def tail_corner(form: Format, t: Tiling, m: int, n: int, sms: int) -> tuple[int, int] | None:
    """Where the outputs start that lie past the last whole wave of a tiling that `may_lead`, if there are both."""
    shape = Shape.of(form, t, m, n)
    wave = max(sms * t.blocks_per_sm // shape.cluster, 1)
    down = shape.down * shape.across // wave * wave // shape.across
    rows = down * shape.rows * (2 if t.multicast == Multicast.COLUMNS else 1) // CUT_ROWS * CUT_ROWS
    return None if rows == 0 or down == shape.down else (0, rows) if t.swap else (rows, 0)


def is_legal(form: Format, t: Tiling) -> bool:
    """Whether the kernel exists: it has the instructions, and fits the registers and shared memory."""
    rows, columns = (t.tile_n, t.tile_m) if t.swap else (t.tile_m, t.tile_n)
    if t.swap not in (0, 1) or t.multicast not in list(Multicast) or (decodes(form) and not t.swap):
        return False
    width = width_of(form, t)
    if t.kernel is Kernel.PERSISTENT:
        # FP8 above 192 columns is promoted by halves, each of whole groups of 16. A stage must have room for a subtile
        # of each consumer, and one of decoded weights is small.
        multiple = grain_of(form, width) * (1 if trims(form, t) else 2)
        is_wide_enough = width >= (96 if decodes(form) else 48)
        return rows == TILE_ROWS and is_wide_enough and width <= 256 and columns % multiple == 0
    if t.kernel is Kernel.DIRECT:
        multiple = 16 if form.scale == "Fp32Scale" else 8  # a tile starts where a span of scales does
        most = 64 if step_k(form) == 64 else 48  # its terms stay in registers, as FP8's promotion does
        return (
            rows in (64, TILE_ROWS)
            and columns in range(multiple, most + 1, multiple)
            and t.multicast != Multicast.COLUMNS
        )
    most = 128 if step_k(form) == 128 else 208 if decodes(form) else 256  # that fit the registers
    if depth_of(form, t) == t.turns == 2:
        most = 160  # each consumer needs two stages
    return (
        t.turns in (1, 2)
        and rows
        in range(STRIP_ROWS if form.packing else 8, TILE_ROWS // t.turns + 1, STRIP_ROWS if form.packing else 8)
        and columns in range(16, most + 1, 16)
        and width <= most
        and 1 <= t.splits <= MAX_CLUSTER
        and 1 <= t.planes <= MAX_PLANES
        and t.blocks_per_sm in ((1, 2) if columns <= 64 else (1,))
    )


class Widths(NamedTuple):
    """The columns of each kernel that a default plan may use. Each is one cubin, so a warm-up pays for it."""

    split_k: tuple[int, ...]
    direct: tuple[int, ...]
    persistent: tuple[int, ...]
    swapped: tuple[int, ...]  # persistent too


EVERY_WIDTH = Widths(tuple(range(16, 257, 16)), (16, 32, 48, 64), tuple(range(48, 257, 16)), tuple(range(48, 257, 16)))
_CLUSTERS = (1, 2, 3, 4, 5, 6, 8)
_PLANES = (2, 3, 4, 6, 8, 12, 16, 32, 64)


def _tilings(form: Format, widths: Widths) -> Iterator[Tiling]:
    for width, multicast in product(widths.persistent, Multicast):
        yield Tiling(Kernel.PERSISTENT, TILE_ROWS, width, False, multicast)
    for tokens, multicast in product(range(40, 257, 8), Multicast):
        if width_of(form, each := Tiling(Kernel.PERSISTENT, tokens, TILE_ROWS, True, multicast)) in widths.swapped:
            yield each
    for width, less, rows, multicast in product(widths.direct, (0, 8), (TILE_ROWS, 64), Multicast):
        yield Tiling(Kernel.DIRECT, rows, width - less, False, multicast)
    for width, rows in product(widths.split_k, range(TILE_ROWS, 0, -8)):
        turns = 2 if rows <= 64 else 1
        for splits, blocks_per_sm in product(_CLUSTERS, (1, 2)):
            yield Tiling(Kernel.SPLIT_K, width, rows, True, Multicast.NONE, splits, 1, turns, blocks_per_sm)
        for splits, planes in product((1, 2), _PLANES if rows % 64 == 0 else ()):
            yield Tiling(Kernel.SPLIT_K, width, rows, True, Multicast.NONE, splits, planes, turns)
        for blocks_per_sm in (1, 2) if turns == 2 else ():  # these keep K in order
            yield Tiling(Kernel.SPLIT_K, width, rows, True, blocks_per_sm=blocks_per_sm)


@functools.cache
def table(form: Format, widths: Widths) -> Tiling:
    """The legal tilings with these widths, as arrays."""
    return Tiling(*map(np.array, zip(*(each for each in _tilings(form, widths) if is_legal(form, each)), strict=True)))

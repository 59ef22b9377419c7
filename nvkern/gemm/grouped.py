"""Which kernel runs the grouped products of a call. Only the device knows the groups' sizes, so their mean decides."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nvkern.core.formats import HALF_TYPES, DType, ceil_div
from nvkern.gemm import sm80, sm90, sm90_choice, small, small_grouped
from nvkern.gemm.packings import STRIP_ROWS
from nvkern.gemm.product import BITS, Format, Product, Terms
from nvkern.gemm.tiling import TILE_ROWS, Kernel, Kind, Multicast, Problem, Tiling
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.sources import Variant

MOST_SCANNED = 256  # rows
# Rows are scanned up to one a group, within these bounds. The upper one is less where sorted rows get a faster kernel.
_ALWAYS_SCANNED, _SCANNED_OR_FASTER, _SCANNED_OR_ALIKE = 16, 48, 128
_SCAN_K_TILES = {4: 8, 8: 3, 16: 3}  # by a weight's bits: those that repay a warp for first going through the ids
_SCAN_WARPS = {4: 4, 8: 4, 16: 8}  # the most of a block, where blocks take several waves
_SMALL_SIZE = 1.75  # the mean size of group up to which small_grouped.cu is the best
# A tile's tokens, and the mean size of group up to which it is the best. Groups vary, and each tile reads the weights.
# Narrow tiles serve longer where weights are decoded, since two blocks an SM hide each other's decoding.
_PACKED_SIZES = {16: 3, 32: 18, 64: 45, 128: 140, 256: 2**31}
_RAW_SIZES = {16: 4, 32: 10, 64: 30, 128: 140, 256: 2**31}
_TILED_SIZES = {16: 8, 32: 45, 64: 250, 128: 2**31}
_NARROW = 64  # the most tokens of a Hopper tile that leaves room for a second block
_TILED = {16: (2, 2, 4, 1, 1, 128), 32: (2, 4, 4, 1, 1, 64), 64: (2, 8, 4, 1, 1, 64), 128: (2, 16, 8, 1, 1, 64)}
_TILED_HALF = _TILED | {16: (2, 2, 4, 1, 1, 64), 128: (4, 8, 4, 2, 1, 64)}
_TILED_FP8 = _TILED | {64: (2, 4, 2, 2, 1, 64), 128: (4, 4, 2, 4, 1, 64)}


class Choice(NamedTuple):
    """For all the products of a call. They share their table."""

    kernel: str  # "scan" for unsorted rows, and else "small", "wgmma" or "tiled"
    tokens: int  # the most in a tile
    pairs: int = 0  # whether blocks work in clusters of two
    grain: int = 8
    gathers: bool = False  # whether the first product needs `Groups.sources`, and no sorted copy of its tokens

    @property
    def scans(self) -> bool:
        return self.kernel == "scan"

    @property
    def config(self) -> dict[str, Any]:
        return {"kernel": self.kernel, "tile_m": self.tokens, "pairs": self.pairs}

    def most_tiles(self, rows: int, groups: int) -> int:
        return min(rows, (rows + groups * (self.tokens - 1)) // self.tokens)

    def launch(self, p: Product, gpu: Gpu) -> Launch:
        assert p.groups
        tiles = self.most_tiles(p.m, p.groups.count)
        if self.scans:
            return _small(p, gpu, p.groups.count).launch(p)
        if self.kernel == "small":
            return small_grouped.launch(p, gpu, tiles)
        if self.kernel == "tiled":
            return _tile(p.format, self.tokens).launch(p, gpu, tiles)
        return sm90.grouped_launch(p, gpu, _tiling(Kind.of(p), self.tokens, self.pairs, p.n), tiles)


def _small(p: Product, gpu: Gpu, groups: int) -> small.Small:
    strips = small.strip_counts(p.format, p.terms)[-1]
    tile_k, warps_per_sm = small.tile_k_and_warps(p.format, strips, 1)
    blocks = ceil_div(p.n, STRIP_ROWS * strips) * min(p.m, groups)
    k_tiles, bits = ceil_div(p.k, tile_k), p.format.packing.bits if p.format.packing else BITS[p.format.b]
    few = min(ceil_div(k_tiles, _SCAN_K_TILES[bits]), _SCAN_WARPS[bits])
    return small.Small(small.filling_warps(blocks, warps_per_sm, k_tiles, gpu, few), 1, 0, strips)


def _tile(form: Format, tokens: int) -> sm80.Tile:
    return sm80.Tile(*(_TILED if form.packing else _TILED_HALF if BITS[form.a] == 16 else _TILED_FP8)[tokens])


def _has_token_rows(form: Format) -> bool:
    """Whether a wide tile has the tokens as wgmma's rows. Block scales of its columns would cost a third."""
    return form.scale == "Fp32Scale"


def _tiling(kind: Kind, tokens: int, pairs: int, n: int) -> Tiling:
    if tokens <= _NARROW:
        return Tiling(Kernel.SPLIT_K, tokens, TILE_ROWS, True, blocks_per_sm=2)
    if not _has_token_rows(kind.format):
        return Tiling(Kernel.PERSISTENT, tokens, TILE_ROWS, True, Multicast.COLUMNS * pairs)
    columns = (256 if kind.is_aligned else 192) if kind.shares_scales and n > 128 else 128
    return Tiling(Kernel.PERSISTENT, TILE_ROWS, columns, False, Multicast.ROWS * pairs)


def _widths(form: Format, gpu: Gpu) -> list[int]:
    has_registers = gpu.has_wgmma and BITS[form.a] == 16 and form.record_bytes <= 96
    return [tokens for tokens in _RAW_SIZES if tokens <= 128 or has_registers]


def _sorted(products: Sequence[Product], gpu: Gpu) -> Iterator[Choice]:
    """From the narrowest."""
    kinds = [Kind.of(p) for p in products]
    for tokens in min((_widths(p.format, gpu) for p in products), key=len):
        if not gpu.has_wgmma or not all(map(sm90.can_load, products)):
            yield from [Choice("tiled", tokens, grain=tokens)] if tokens in _TILED else []
            continue
        tilings = [_tiling(kind, tokens, 0, p.n) for kind, p in zip(kinds, products, strict=True)]
        if all(Problem.of(p).can_store(t) for p, t in zip(products, tilings, strict=True)):
            grain = max(map(sm90.group_grain, (p.format for p in products), tilings))
            gathers = sm90.gathers(kinds[0], tilings[0])
            yield from (
                Choice("wgmma", tokens, pairs, grain, gathers) for pairs in ((1, 0) if tokens > _NARROW else (0,))
            )


def _legal(products: Sequence[Product], gpu: Gpu, may_scan: bool) -> list[Choice]:
    legal, groups = [], products[0].groups
    assert groups
    if may_scan and not products[0].batch_invariant and all(small.can_load(p, groups.count) for p in products):
        legal += [Choice("scan", 8)] * (products[0].m <= MOST_SCANNED)
        if all(small_grouped.serves(p.format) for p in products):
            legal.append(Choice("small", small_grouped.TOKENS, gathers=True))
    return [*legal, *_sorted(products, gpu)]


def _usually_scanned(form: Format, groups: int, gpu: Gpu) -> int:
    """The most rows for which the launch that sorts them costs more than it saves."""
    if small_grouped.serves(form):
        return min(max(groups, _ALWAYS_SCANNED), _SCANNED_OR_FASTER)
    if gpu.has_wgmma and form.packing is not None and form.packing.bits == 8:  # these stream best through TMA
        return min(groups - 1, _SCANNED_OR_FASTER)
    return min(max(groups, _ALWAYS_SCANNED), _SCANNED_OR_ALIKE)


def choices(products: Sequence[Product], gpu: Gpu, may_scan: bool) -> list[Choice]:
    """The default, and then the others that are near enough to be worth timing."""
    p, legal = products[0], _legal(products, gpu, may_scan)
    assert p.groups
    groups = p.groups.count

    def suits(choice: Choice) -> bool:
        if choice.scans:
            return p.m <= _usually_scanned(p.format, groups, gpu)
        if choice.kernel == "small":
            return p.m <= _SMALL_SIZE * groups
        sizes = _TILED_SIZES if choice.kernel == "tiled" else _PACKED_SIZES if p.format.packing else _RAW_SIZES
        return p.m <= sizes[choice.tokens] * groups or choice.tokens == legal[-1].tokens

    default = next(filter(suits, legal))
    return [default, *(each for each in legal if each != default and 1 / 4 <= each.tokens / default.tokens <= 4)]


def named(products: Sequence[Product], gpu: Gpu, may_scan: bool, config: Mapping[str, Any]) -> Choice | None:
    return next((each for each in _legal(products, gpu, may_scan) if each.config == config), None)


def variants(
    formats: Iterable[Format], gpu: Gpu, gated: bool, out_types: Sequence[DType] = HALF_TYPES, *, of_layer: bool
) -> Iterator[Variant]:
    """Only a layer of experts scans its rows, or has weights with 1x128 scales."""
    for form, terms in {(form, Terms.grouped(form, gated, dtype)): 0 for form in formats for dtype in out_types}:
        if of_layer:
            yield small.kernel(form, small.strip_counts(form, terms)[-1], 1, terms, "ByIds")
            yield from [small_grouped.kernel(form, terms, gpu)] if small_grouped.serves(form) else []
        if not gpu.has_wgmma:
            yield from (_tile(form, tokens).kernel(form, terms, is_grouped=True) for tokens in _TILED)
            continue
        for kind in (each._replace(is_grouped=True) for each in sm90_choice.kinds(form, terms) if not each.is_fast):
            if form.scale == "Fp32Scale" and not (of_layer or kind.shares_scales):
                continue
            sizes = (256,) if gated and kind.shares_scales and kind.is_aligned else (128, 256)  # a gate of whole blocks
            yield from (sm90.kernel(kind, _tiling(kind, tokens, 0, n)) for tokens in _widths(form, gpu) for n in sizes)

"""Launches of the GEMM for few tokens, kernels_src/gemm/small.cu."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from nvkern.core.formats import ceil_div, round_up
from nvkern.core.plan import Plan
from nvkern.gemm.packings import STRIP_ROWS
from nvkern.gemm.product import BITS, Format, Product, Terms
from nvkern.gemm.tiling import Problem
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import WithPdl
from nvkern.runtime.sources import Variant, template, variant

MOST_TOKENS = 256
_LEAST_PAIR_K_TILES = 28  # with fewer, the exchange of sums costs more than the second block saves
_BLOCK_ROUNDS = 1.5  # what a block's start and end take, in its K tiles
_FEW_WARPS = (4, 3, 5, 8)  # a block's, where blocks take several waves. The first is the usual, and wins a tie


class Registers(NamedTuple):
    """What a thread holds, and the warps that then fit an SM: the most of both."""

    units: int  # in a K tile
    ahead: bool  # whether the next K tile's weights load under this one's arithmetic
    warps: int


def _registers(form: Format, strips: int, groups: int) -> Registers:
    if form.scale != "NoScale":
        is_heavy = groups * strips > 1 or (form.b == "E2m1" and form.a != "E2m1")
        return Registers(2, False, 12 if groups * strips == 4 else 16 if is_heavy else 24)
    is_heavy = form.record_bytes >= 48  # its scales take two registers or more in each unit
    if strips == 2 and form.packing and form.packing.bits == 4:
        is_light = groups == 1 and (form.record_bytes <= 48 or form.b == "Nvfp4")
        return Registers(1 + is_light, True, 16 if is_light or (groups == 2 and is_heavy) else 20)
    units = (4 if form.b == "Mxfp8" else 2) // max(groups, strips)
    if strips == 2:
        return Registers(units, False, (24, 20)[groups - 1] if form.packing else (32, 24)[groups - 1])
    return Registers(units, False, 24 if form.record_bytes > 64 or (groups == 2 and is_heavy) else 32)


def _is_lean(form: Format) -> bool:
    """Whether whole K tiles load with no tests, which leaves instruction slots to decoding. Not tried for MXFP8."""
    return form.packing is not None and form.b != "Mxfp8"


def unit_k(form: Format) -> int:
    return (256 if form.line_rows > 1 else 512) // (form.packing.bits if form.packing else BITS[form.b])


def tile_k_and_warps(form: Format, strips: int, groups: int) -> tuple[int, int]:
    """How much of K a warp takes at a time, and the warps that fit an SM."""
    units, _, warps = _registers(form, strips, groups)
    return units * unit_k(form), warps


def strip_counts(form: Format, terms: Terms) -> tuple[int, ...]:
    """Those that a block may have. Where weights are small, the tokens that each block reads count."""
    if terms.gated and not (form.packing and form.line_rows == 1):  # only such a strip can have gate and up rows
        return (2,)
    return (1, 2) if form.packing else (1,)


def kernel(form: Format, strips: int, groups: int, terms: Terms, scheduler: str = "InOrder") -> Variant:
    units, ahead, warps = _registers(form, strips, groups)
    tile = template("Tile", form.a, form.b, form.scale, strips, groups, units, ahead)
    return variant("gemm/small.cu", "gemm_small", tile, scheduler, warps, _is_lean(form) and not ahead, terms)


def variants(form: Format, terms: Terms) -> list[Variant]:
    return [kernel(form, strips, groups, terms) for strips in strip_counts(form, terms) for groups in (1, 2)]


class Small(NamedTuple):
    """Blocks of `warps` warps, alone or in pairs (`splits` 2) that share `strips` of 16 weight rows."""

    warps: Any  # or arrays, for the cost of several at once
    splits: Any
    prefetch: Any
    strips: Any = 1

    def plan(self, p: Product, gpu: Gpu) -> Plan:
        return Plan({"kernel": "small", **self._asdict()}, [self.launch(p)])

    def launch(self, p: Product) -> Launch:
        groups, rows = 1 if p.groups else _groups(p), STRIP_ROWS * self.strips
        function = kernel(p.format, self.strips, groups, p.terms, "ByIds" if p.groups else "InOrder")
        grid = (ceil_div(p.n, rows), p.m if p.groups else ceil_div(p.m, 8 * groups), self.splits)
        params = params_of(p, self.prefetch)
        shared_bytes = self.warps * 8 * groups * (rows + 4) * 4
        return Launch(function, grid, 32 * self.warps, params, shared_bytes, (1, 1, self.splits))


def can_load(p: Product | Problem, matrices: int = 1) -> bool:
    """The kernel loads whole chunks, and finds a packed weight's records by 32-bit arithmetic."""
    stride_bytes = matrices * ceil_div(p.n, STRIP_ROWS) * p.format.record_bytes
    return not p.format.is_ragged(p.k) and (not p.format.record_bytes or (p.k <= 2**21 and stride_bytes < 2**31))


def params_of(p: Product, prefetch: int = 0) -> dict[str, Any]:
    if p.format.packing and p.format.packing.scales_sums:
        p = dataclasses.replace(p, scale_n=None)
    params = {"a": p.a.params, "b": p.b_params, "epilogue": p.epilogue_params, "groups": p.group_params}
    return params | {"m": p.m, "n": p.n, "k": p.k, "early": WithPdl(p.constant_b), "prefetch": WithPdl(prefetch)}


def _groups(p: Product | Problem) -> int:
    return 1 if p.m <= 8 else 2


def filling_warps(blocks: int, warps_per_sm: int, k_tiles: int, gpu: Gpu, few: int) -> int:
    """Those of a block, so that one wave fills each SM; or `few`, for several waves."""
    warps = warps_per_sm // (blocks_per_sm := ceil_div(blocks, gpu.sms))
    return min(warps if warps > 1 and 6 * warps * blocks_per_sm >= 5 * warps_per_sm else max(warps, few), k_tiles)


def evenness(blocks: int, gpu: Gpu) -> float:
    """An SM's mean number of blocks, over the most that one has."""
    return blocks / round_up(blocks, gpu.sms)


def _warps_in_half(p: Problem, gpu: Gpu, k_tiles: int, splits: int) -> int:
    """If half of each SM can decode few weights in two rounds, the next kernel gets the other half to start in.

    Returns the warps of such a block of one strip, or else 0.
    """
    tiles = ceil_div(p.n, STRIP_ROWS)
    half_sm_k_tiles = 16 // ceil_div(tiles * splits, gpu.sms) * splits if p.m <= 8 and tiles <= gpu.sms else 0
    return ceil_div(k_tiles, ceil_div(k_tiles, half_sm_k_tiles) * splits) if k_tiles <= 2 * half_sm_k_tiles else 0


def _overlapping(p: Problem, gpu: Gpu) -> list[Small]:
    """For packed weights, pairs of such blocks, if the weights are too many for them to load in one round."""
    tile_k, warps_per_sm = tile_k_and_warps(p.format, 1, 1)
    k_tiles = ceil_div(p.k, tile_k)
    warps = _warps_in_half(p, gpu, k_tiles, 2) if gpu.has_pdl and gpu.has_clusters and warps_per_sm == 32 else 0
    if not 0 < 2 * warps < k_tiles:
        return []
    # With one block for each SM, two of them may share one. Just over half of its warps prevent that.
    return [Small(20 if 2 * ceil_div(p.n, STRIP_ROWS) <= gpu.sms else warps, 2, 1)]


def _by_rule(p: Problem, gpu: Gpu, strips: int) -> list[Small]:
    """The one that a rule of thumb picks, and then its neighbours."""
    groups, is_plain = _groups(p), p.format.scale == "NoScale"
    tile_k, warps_per_sm = tile_k_and_warps(p.format, strips, groups)
    tiles = ceil_div(p.n, STRIP_ROWS * strips) * ceil_div(p.m, 8 * groups)
    k_tiles = ceil_div(p.k, tile_k)
    gains_from_pairs = tiles <= gpu.sms or (tiles <= 1.5 * gpu.sms and evenness(2 * tiles, gpu) > evenness(tiles, gpu))
    splits = 2 if gpu.has_clusters and gains_from_pairs and k_tiles >= _LEAST_PAIR_K_TILES else 1

    # One wave that fills every SM spreads the blocks evenly. With room to spare, the next kernel's would crowd in.
    blocks_per_sm = ceil_div(tiles * splits, gpu.sms)
    warps = warps_per_sm // blocks_per_sm
    overlaps = p.format.is_microscaled and _warps_in_half(p, gpu, k_tiles, splits)
    if overlaps:
        warps = overlaps
    elif not is_plain:
        warps -= warps % 4  # the arithmetic counts, so an SM's four schedulers get equal shares
    elif blocks_per_sm > 4 and groups == 1:
        warps = 16 if blocks_per_sm > 8 else 8  # with little arithmetic, many waves of short blocks stream better
    own_k_tiles = ceil_div(k_tiles, splits)
    warps = min(max(warps, 4), own_k_tiles, warps_per_sm)
    is_long = k_tiles > 4 * groups * warps * splits and not p.format.is_microscaled
    default = Small(warps, splits, int(blocks_per_sm <= 4 and (is_long or overlaps > 0 or not p.constant_b)), strips)

    others = [default._replace(warps=count) for count in (4, 8, 16) if warps != count <= min(own_k_tiles, warps_per_sm)]
    if gpu.has_pdl:
        others.append(default._replace(prefetch=1 - default.prefetch))
    if gpu.has_clusters and tiles <= 2 * gpu.sms and k_tiles > 1:
        others.append(default._replace(warps=min(warps, 16, ceil_div(k_tiles, 3 - splits)), splits=3 - splits))
    return [default, *others]


def _filling(p: Problem, gpu: Gpu, strips: int) -> list[Small]:
    """For packed weights, where as many warps as fit are the best."""
    tile_k, warps_per_sm = tile_k_and_warps(p.format, strips, _groups(p))
    tiles, k_tiles = ceil_div(p.n, STRIP_ROWS * strips) * ceil_div(p.m, 8 * _groups(p)), ceil_div(p.k, tile_k)
    is_4_bit = p.format.packing is not None and p.format.packing.bits == 4

    def of(splits: int) -> Small:
        blocks, own_k_tiles = tiles * splits, ceil_div(k_tiles, splits)

        def rounds(warps: int) -> float:
            """A last wave that is part empty is no quicker, since its warps are too few to decode at full speed."""
            return ceil_div(blocks, gpu.sms * (warps_per_sm // warps)) * (ceil_div(own_k_tiles, warps) + _BLOCK_ROUNDS)

        few = min(_FEW_WARPS, key=rounds) if is_4_bit else _FEW_WARPS[0]
        return Small(filling_warps(blocks, warps_per_sm, own_k_tiles, gpu, few), splits, 0, strips)

    # A second strip only saves reading tokens, which beside 8-bit weights is not worth a split.
    may_pair = gpu.has_clusters and (strips == min(strip_counts(p.format, p.kind.terms)) or is_4_bit)
    return [of(1), of(2)] if may_pair and tiles <= 2 * gpu.sms and k_tiles > 1 else [of(1)]


def choices(p: Problem, gpu: Gpu) -> list[list[Small]]:
    """Lists of them. In each, the first is to be preferred, whatever their costs say."""
    counts = strip_counts(p.format, p.kind.terms) if can_load(p) else ()
    if p.format.packing:
        filling = [each for strips in counts for each in _filling(p, gpu, strips)]
        first = _overlapping(p, gpu) if 1 in counts else []
        return [first + filling] if first else [[each] for each in filling]
    return [_by_rule(p, gpu, strips) for strips in counts]


def named(p: Problem, gpu: Gpu, config: Mapping[str, Any]) -> Small | None:
    fields: list[Any] = [config.get(name) for name in Small._fields]
    if len(config) != len(fields) + 1 or any(type(value) is not int for value in fields):
        return None
    t = Small(*fields)
    if t.strips not in strip_counts(p.format, p.kind.terms) or p.m > MOST_TOKENS or not can_load(p):
        return None
    tile_k, most_warps = tile_k_and_warps(p.format, t.strips, _groups(p))
    has_warps = 1 <= t.warps <= min(most_warps, ceil_div(p.k, tile_k))
    return t if has_warps and 1 <= t.splits <= 1 + gpu.has_clusters and t.prefetch in (0, 1) else None

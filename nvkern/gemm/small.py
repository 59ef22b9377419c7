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
        is_light = groups == 1 and form.record_bytes <= 48
        return Registers(1 + is_light, True, 16 if is_light or (groups == 2 and is_heavy) else 20)
    units = (4 if form.b == "Mxfp8" else 2) // max(groups, strips)
    if strips == 2:
        return Registers(units, False, (24, 20)[groups - 1] if form.packing else (32, 24)[groups - 1])
    return Registers(units, False, 24 if form.record_bytes > 64 or (groups == 2 and is_heavy) else 32)


def tile_k_and_warps(form: Format, strips: int, groups: int) -> tuple[int, int]:
    """How much of K a warp takes at a time, and the warps that fit an SM."""
    units, _, warps = _registers(form, strips, groups)
    bits = form.packing.bits if form.packing else BITS[form.b]
    return units * (256 if form.line_rows > 1 else 512) // bits, warps


def strip_counts(form: Format, terms: Terms) -> tuple[int, ...]:
    """Those that a block may have. Where weights are small, the tokens that each block reads count."""
    return (2,) if terms.gated else (1, 2) if form.packing else (1,)


def kernel(form: Format, strips: int, groups: int, terms: Terms, scheduler: str = "InOrder") -> Variant:
    units, ahead, warps = _registers(form, strips, groups)
    tile = template("Tile", form.a, form.b, form.scale, strips, groups, units, ahead)
    return variant("gemm/small.cu", "gemm_small", tile, scheduler, warps, terms)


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
        if p.format.packing and p.format.packing.scales_sums:
            p = dataclasses.replace(p, scale_n=None)
        params: dict[str, Any] = {
            "a": p.a.params,
            "b": p.b_params,
            "epilogue": p.epilogue_params,
            "groups": p.group_params,
        }
        params |= {"m": p.m, "n": p.n, "k": p.k, "early": WithPdl(p.constant_b), "prefetch": WithPdl(self.prefetch)}
        grid = (ceil_div(p.n, rows), p.m if p.groups else ceil_div(p.m, 8 * groups), self.splits)
        shared_bytes = self.warps * 8 * groups * (rows + 4) * 4
        return Launch(function, grid, 32 * self.warps, params, shared_bytes, (1, 1, self.splits))


def _groups(p: Product | Problem) -> int:
    return 1 if p.m <= 8 else 2


def filling_warps(blocks: int, warps_per_sm: int, k_tiles: int, gpu: Gpu) -> int:
    """Those of a block, so that one wave fills each SM; or few, for several waves."""
    warps = warps_per_sm // (blocks_per_sm := ceil_div(blocks, gpu.sms))
    return min(warps if warps > 1 and 6 * warps * blocks_per_sm >= 5 * warps_per_sm else max(warps, 4), k_tiles)


def evenness(blocks: int, gpu: Gpu) -> float:
    """An SM's mean number of blocks, over the most that one has."""
    return blocks / round_up(blocks, gpu.sms)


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
    # If half of each SM can decode the weights in two rounds, the next kernel gets the other half to start in.
    half_sm_k_tiles = 16 // blocks_per_sm * splits if groups == 1 and tiles <= gpu.sms else 0
    overlaps = p.format.is_microscaled and k_tiles <= 2 * half_sm_k_tiles
    if overlaps:
        warps = ceil_div(k_tiles, ceil_div(k_tiles, half_sm_k_tiles) * splits)
    elif not is_plain:
        warps -= warps % 4  # the arithmetic counts, so an SM's four schedulers get equal shares
    elif blocks_per_sm > 4 and groups == 1:
        warps = 16 if blocks_per_sm > 8 else 8  # with little arithmetic, many waves of short blocks stream better
    own_k_tiles = ceil_div(k_tiles, splits)
    warps = min(max(warps, 4), own_k_tiles, warps_per_sm)
    is_long = k_tiles > 4 * groups * warps * splits and not p.format.is_microscaled
    default = Small(warps, splits, int(blocks_per_sm <= 4 and (is_long or overlaps or not p.constant_b)), strips)

    others = [default._replace(warps=count) for count in (4, 8, 16) if warps != count <= min(own_k_tiles, warps_per_sm)]
    if gpu.has_pdl:
        others.append(default._replace(prefetch=1 - default.prefetch))
    if gpu.has_clusters and tiles <= 2 * gpu.sms and k_tiles > 1:
        others.append(default._replace(warps=min(warps, 16, ceil_div(k_tiles, 3 - splits)), splits=3 - splits))
    return [default, *others]


def _filling(p: Problem, gpu: Gpu, strips: int) -> list[Small]:
    """For packed weights, where as many warps as fit are the best, and a prefetch gains nothing."""
    tile_k, warps_per_sm = tile_k_and_warps(p.format, strips, _groups(p))
    tiles, k_tiles = ceil_div(p.n, STRIP_ROWS * strips) * ceil_div(p.m, 8 * _groups(p)), ceil_div(p.k, tile_k)
    return [
        Small(filling_warps(tiles * splits, warps_per_sm, ceil_div(k_tiles, splits), gpu), splits, 0, strips)
        for splits in (1, 2)[: 1 + (gpu.has_clusters and tiles <= 2 * gpu.sms and k_tiles > 1)]
    ]


def choices(p: Problem, gpu: Gpu) -> list[list[Small]]:
    """Lists of them. In each, the first is to be preferred, whatever their costs say."""
    counts = () if p.format.is_ragged(p.k) else strip_counts(p.format, p.kind.terms)
    if p.format.packing:
        return [[each] for strips in counts for each in _filling(p, gpu, strips)]
    return [_by_rule(p, gpu, strips) for strips in counts]


def named(p: Problem, gpu: Gpu, config: Mapping[str, Any]) -> Small | None:
    fields: list[Any] = [config.get(name) for name in Small._fields]
    if len(config) != len(fields) + 1 or any(type(value) is not int for value in fields):
        return None
    t = Small(*fields)
    if t.strips not in strip_counts(p.format, p.kind.terms) or p.m > MOST_TOKENS or p.format.is_ragged(p.k):
        return None
    tile_k, most_warps = tile_k_and_warps(p.format, t.strips, _groups(p))
    has_warps = 1 <= t.warps <= min(most_warps, ceil_div(p.k, tile_k))
    return t if has_warps and 1 <= t.splits <= 1 + gpu.has_clusters and t.prefetch in (0, 1) else None

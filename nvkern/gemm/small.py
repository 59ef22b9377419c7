"""Launches of the GEMM for few tokens, kernels_src/gemm/small.cu."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from nvkern.core.formats import ceil_div, round_up
from nvkern.core.plan import Plan
from nvkern.gemm.packings import STRIP_ROWS
from nvkern.gemm.product import BITS, Format, Product, Terms
from nvkern.gemm.tiling import Problem, decodes
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import WithPdl
from nvkern.runtime.sources import Variant, template, variant

MOST_TOKENS = 256
_LEAST_PAIR_K_TILES = 28  # with fewer, the exchange of sums costs more than the second block saves


def _shape(form: Format, strips: int, groups: int) -> tuple[int, int]:
    """The units in a K tile and the warps on an SM: the most of both that fit the registers."""
    if form.packing and form.packing.bits == 4:
        return {(1, 1): (2, 32), (2, 1): (2, 24), (4, 1): (1, 24), (1, 2): (1, 32), (2, 2): (2, 16), (4, 2): (1, 16)}[
            strips, groups
        ]
    if form.scale == "NoScale":
        return max((4 if form.b == "Mxfp8" else 2) // max(groups, strips), 1), 32 if groups * strips < 4 else 24
    is_heavy = groups * strips > 1 or (form.b == "E2m1" and form.a != "E2m1")
    return 2, 16 if is_heavy else 24


def _unit_k(form: Format) -> int:
    return (
        256 // form.packing.bits if form.packing and form.line_rows > 1 else 64 if form.packing else 512 // BITS[form.b]
    )


def tile_k_and_warps(form: Format, strips: int, groups: int) -> tuple[int, int]:
    """How much of K a warp takes at a time, and the warps that fit an SM."""
    units, warps = _shape(form, strips, groups)
    return units * _unit_k(form), warps


def strip_counts(form: Format, terms: Terms) -> tuple[int, ...]:
    """Those that a block may have. Where weights are small, the tokens that each block reads count."""
    counts = (1, 2) if form.packing else (1,)
    return tuple(each for each in counts if each > 1) or (2,) if terms.gated else counts


def kernel(form: Format, strips: int, groups: int, terms: Terms) -> Variant:
    units, warps = _shape(form, strips, groups)
    tile = template("Tile", form.a, form.b, form.scale, strips, groups, units)
    return variant("gemm/small.cu", "gemm_small", tile, warps, terms)


def variants(form: Format, terms: Terms) -> list[Variant]:
    return [kernel(form, strips, groups, terms) for strips in strip_counts(form, terms) for groups in (1, 2)]


class Small(NamedTuple):
    """Blocks of `warps` warps, alone or in pairs (`splits` 2) that share `strips` of 16 weight rows."""

    warps: Any  # or arrays, for the cost of several at once
    splits: Any
    prefetch: Any
    strips: Any = 1

    def plan(self, p: Product, gpu: Gpu) -> Plan:
        groups, rows, function = (
            _groups(p),
            STRIP_ROWS * self.strips,
            kernel(p.format, self.strips, _groups(p), p.terms),
        )
        if p.format.b.startswith("Int4"):  # it scales fp32 sums, which need no factor to stay in range
            p = dataclasses.replace(p, scale_n=None)
        params = {"a": p.a.params, "b": p.b_params, "epilogue": p.epilogue_params, "m": p.m, "n": p.n, "k": p.k}
        params |= {"early": WithPdl(p.constant_b), "prefetch": WithPdl(self.prefetch)}
        grid = (ceil_div(p.n, rows), ceil_div(p.m, 8 * groups), self.splits)
        shared_bytes = self.warps * 8 * groups * (rows + 4) * 4
        launch = Launch(function, grid, 32 * self.warps, params, shared_bytes, (1, 1, self.splits))
        return Plan({"kernel": "small", **self._asdict()}, [launch])


def _groups(p: Product | Problem) -> int:
    return 1 if p.m <= 8 else 2


def evenness(blocks: int, gpu: Gpu) -> float:
    """An SM's mean number of blocks, over the most that one has."""
    return blocks / round_up(blocks, gpu.sms)


def choices(p: Problem, gpu: Gpu, strips: int) -> list[Small]:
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
    overlaps = decodes(p.format) and k_tiles <= 2 * half_sm_k_tiles
    if overlaps and is_plain and blocks_per_sm == 1 and k_tiles > half_sm_k_tiles:
        warps = 20  # but two such blocks of one kernel may then share an SM, and just over half prevents that
    elif overlaps:
        warps = ceil_div(k_tiles, ceil_div(k_tiles, half_sm_k_tiles) * splits)
    elif not is_plain:
        warps -= warps % 4  # the arithmetic counts, so an SM's four schedulers get equal shares
    elif blocks_per_sm > 4 and groups == 1:
        warps = 16 if blocks_per_sm > 8 else 8  # with little arithmetic, many waves of short blocks stream better
    own_k_tiles = ceil_div(k_tiles, splits)
    warps = max(min(max(warps, 4), own_k_tiles), strips // 2)
    is_long = k_tiles > 4 * groups * warps * splits and not p.format.is_microscaled
    default = Small(warps, splits, int(blocks_per_sm <= 4 and (is_long or overlaps or not p.constant_b)), strips)

    others = [default._replace(warps=count) for count in (4, 8, 16) if warps != count <= own_k_tiles]
    if gpu.has_pdl:
        others.append(default._replace(prefetch=1 - default.prefetch))
    if gpu.has_clusters and tiles <= 2 * gpu.sms and k_tiles > 1:
        others.append(
            default._replace(warps=max(min(warps, 16, ceil_div(k_tiles, 3 - splits)), strips // 2), splits=3 - splits)
        )
    return [default, *others]


def named(p: Problem, gpu: Gpu, config: Mapping[str, Any]) -> Small | None:
    fields = [config.get(name) for name in Small._fields]
    if (strips := config.get("strips")) not in (counts := strip_counts(p.format, p.kind.terms)):
        return None
    tile_k, most_warps = tile_k_and_warps(p.format, strips, _groups(p))
    warps = range(max(strips // 2, 1), min(most_warps, max(ceil_div(p.k, tile_k), strips // 2)) + 1)
    legal = warps, (1, 2) if gpu.has_clusters else (1,), (0, 1), counts
    fits = all(type(value) is int and value in values for value, values in zip(fields, legal, strict=True))
    return Small(*fields) if fits and len(config) == len(fields) + 1 and p.m <= MOST_TOKENS else None

"""Launches of the grouped product for sorted groups of few rows, kernels_src/gemm/small_grouped.cu."""

from nvkern.core.formats import ceil_div
from nvkern.gemm import small
from nvkern.gemm.packings import STRIP_ROWS, divisor
from nvkern.gemm.product import Format, Product, Terms
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.sources import Variant, template, variant

TOKENS = 16  # the most in a tile
_STRIPS, _WARPS_PER_SM = 2, 16
_ROWS = _STRIPS * STRIP_ROWS
_ITEM_K_TILES = 0.15  # what the end of an item costs a warp, against a K tile


def serves(form: Format) -> bool:
    """Wider weights stream better through a ring in shared memory, and more scales would not fit the registers."""
    return form.packing is not None and form.packing.bits == 4 and form.record_bytes <= 64


def _units(form: Format, groups: int, gpu: Gpu) -> int:
    """Those of a K tile: the most that fit the registers."""
    return (4 if form.record_bytes <= 32 and gpu.has_pdl else 2) // groups


def kernel(form: Format, terms: Terms, gpu: Gpu) -> Variant:
    tiles = (
        template("Tile", form.a, form.b, form.scale, _STRIPS, each, _units(form, each, gpu), False) for each in (1, 2)
    )
    return variant("gemm/small_grouped.cu", "gemm_small_grouped", *tiles, _WARPS_PER_SM, terms)


def _warps(p: Product, gpu: Gpu, items: int) -> int:
    """Of a block. More of them make the items short, so that the blocks end together, but each item's end costs all."""
    k_tiles = ceil_div(p.k, _units(p.format, 1, gpu) * small.unit_k(p.format))

    def cost(warps: int) -> float:
        rounds = items / (gpu.sms * (_WARPS_PER_SM // warps))
        return (rounds + 1) * (ceil_div(k_tiles, warps) + _ITEM_K_TILES)

    return min((each for each in (1, 2, 3, 4, 8, 16) if each <= k_tiles), key=cost)


def launch(p: Product, gpu: Gpu, most_tiles: int) -> Launch:
    assert p.groups
    across = ceil_div(p.n, _ROWS)
    warps = _warps(p, gpu, across * p.groups.count // 2)
    blocks = min(most_tiles * across, gpu.sms * (_WARPS_PER_SM // warps))
    params = small.params_of(p) | {"across": divisor(across), "blocks": divisor(blocks)}
    shared_bytes = 2 * warps * TOKENS * (_ROWS + 4) * 4
    return Launch(kernel(p.format, p.terms, gpu), (blocks, 1, 1), 32 * warps, params, shared_bytes)

"""The plans of `quantize` for a column-major input: kernels_src/quant/transposed.cu."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from nvkern.core.formats import ceil_div
from nvkern.core.plan import Arguments, Plan
from nvkern.ops.quant import quantize_launches as launches
from nvkern.ops.quant import spans
from nvkern.ops.quant.quantize_launches import BLOCK_RULES, ROW_RULES
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import MAX_GRID
from nvkern.runtime.sources import Variant, variant

FILE = "quant/transposed.cu"
_BLOCK_ROWS, _BAND_LOG2 = 64, 2
_MAX_RANKS_LOG2 = 3
_EXCHANGE_BYTES = 5248  # the static shared memory of transposed_rows, at most


def _block_kernel(rule: str, rows: int, fetch: str = "USUAL") -> Variant:
    return variant(FILE, "transposed_blocks", rule, rows, fetch)


def _row_kernel(rule: str, rows: int, fetch: str = "WIDE") -> Variant:
    return variant(FILE, "transposed_rows", rule, rows, fetch)


def _strip_rows(rule: str) -> tuple[int, ...]:
    """Those that a block may have, the default first."""
    return (128,) if rule == BLOCK_RULES["fp8_128x128"] else (_BLOCK_ROWS, 128, 32)


def variants(block_rules: Iterable[str], row_rules: Iterable[str] = ()) -> list[Variant]:
    blocks = [_block_kernel(rule, _strip_rows(rule)[0]) for rule in block_rules]
    return [*blocks, *(_row_kernel(rule, rows) for rule in row_rules for rows in (32, 16))]


def _tile_bytes(a: Arguments, rows: int) -> int:
    return rows * spans.SEGMENT * a.x.dtype.itemsize


def _block_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    (matrices, _, columns), rule = spans.stack_shape(a.x), launches.block_rule(a)
    segments = spans.segments(columns)
    least_log2 = ((segments - 1) // MAX_GRID[2]).bit_length()
    most_log2 = max(segments.bit_length() - 2, 0)  # so that few blocks lie past the row's end
    fetches = ("USUAL", "ONCE" if a.format in ("fp8_tensor", "nvfp4") else "WIDE")
    for fetch, rows, band in itertools.product(fetches, _strip_rows(rule), (_BAND_LOG2, 0, 4)):
        band_log2 = max(min(band, most_log2), least_log2)
        grid = (ceil_div(launches.covered_rows(a), rows) << band_log2, matrices, ceil_div(segments, 1 << band_log2))
        main = launches.launch(a, gpu, _block_kernel(rule, rows, fetch), grid, 4 * rows, band_log2=band_log2)
        config = {"rows": rows, "band": 1 << band, "fetch": fetch}
        yield launches.block_plan(a, gpu, config, replace(main, shared_bytes=_tile_bytes(a, rows)))


def _row_plan(a: Arguments, gpu: Gpu, rows: int, kilobytes: int, threads: int, fetch: str) -> Plan:
    """The smallest cluster whose blocks need no more than this much shared memory, or else the largest."""
    matrices, tile_bytes = spans.stack_shape(a.x)[0], _tile_bytes(a, rows)
    tiles = spans.segments(launches.group_size(a))
    needed = ceil_div(tiles, max(1024 * kilobytes // tile_bytes, 1))
    ranks_log2 = min((needed - 1).bit_length(), _MAX_RANKS_LOG2 * gpu.has_clusters)
    rank_tiles = ceil_div(tiles, 1 << ranks_log2)
    slots = min(rank_tiles, (gpu.shared_bytes_each(2) - _EXCHANGE_BYTES) // tile_bytes)
    threads = min(threads, 4 * rows * slots)
    grid = (ceil_div(a.x.shape[-2], rows) * a.scale.shape[-1] << ranks_log2, matrices, 1)
    kernel, shares = _row_kernel(ROW_RULES[a.format], rows, fetch), {"rank_tiles": rank_tiles, "slots": slots}
    main = launches.launch(a, gpu, kernel, grid, threads, ranks_log2=ranks_log2, **shares)
    config: dict[str, int | str] = {"rows": rows, "ranks": 1 << ranks_log2, "threads": threads, "fetch": fetch}
    return Plan(config, [replace(main, shared_bytes=slots * tile_bytes, cluster=(1 << ranks_log2, 1, 1))])


def _row_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    fits = 32 * launches.group_size(a) * a.x.dtype.itemsize <= 8 * 72 * 1024
    seen = []
    for choice in itertools.product(
        (32, 16, 64) if fits else (16, 32), (32, 64, 16), (256, 512, 128), ("WIDE", "USUAL")
    ):
        rows, _, threads, fetch = choice
        if not 1 <= threads // (4 * rows) <= 8 or (fetch == "USUAL" and threads != 256):
            continue
        if (plan := _row_plan(a, gpu, *choice)).config not in seen:
            seen.append(plan.config)
            yield plan


def choose(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    return _row_plans(a, gpu) if launches.has_long_groups(a) else _block_plans(a, gpu)

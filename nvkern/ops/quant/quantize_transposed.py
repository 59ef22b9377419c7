"""The plans of `quantize` for a column-major input: kernels_src/quant/transposed.cu."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from nvkern.core.formats import ceil_div
from nvkern.core.plan import Arguments, Plan
from nvkern.ops.quant import quantize_launches as launches
from nvkern.ops.quant import spans
from nvkern.ops.quant.quantize_launches import ROW_RULES
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import MAX_GRID
from nvkern.runtime.sources import Variant, variant

FILE = "quant/transposed.cu"
_MAX_RANKS_LOG2 = 3
_EXCHANGE_BYTES = 5248  # the static shared memory of transposed_rows, at most
_SHARE_BYTES = 65536  # of a strip, that a block can hold with two others on its SM


def _block_kernel(rule: str, rows: int) -> Variant:
    return variant(FILE, "transposed_blocks", rule, rows)


def _row_kernel(format: str, rows: int) -> Variant:
    return variant(FILE, "transposed_rows", ROW_RULES[format], rows)


def _block_rows(format: str) -> tuple[int, ...]:
    """The default first. MXFP4 has more arithmetic, and small blocks hide that best."""
    return {"fp8_128x128": (128,), "mxfp4": (32, 64)}.get(format, (64, 32))


def _strip_rows(format: str) -> tuple[int, ...]:
    """Those that default plans take, for scales of long groups."""
    return (64, 32, 16) if format == "fp8_row" else (64, 16) if format in ROW_RULES else ()


def variants(format: str) -> list[Variant]:
    blocks = [_block_kernel(rule, _block_rows(format)[0]) for rule in launches.block_rules(format)]
    return [*blocks, *(_row_kernel(format, rows) for rows in _strip_rows(format))]


def _tile_bytes(a: Arguments, rows: int) -> int:
    return rows * spans.SEGMENT * a.x.dtype.itemsize


def _block_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    (matrices, _, columns), rule = spans.stack_shape(a.x), launches.block_rule(a)
    segments, bands_log2 = spans.segments(columns), (2, 0) if a.format == "fp8_128x128" else (0, 2)
    for rows, wanted_log2 in itertools.product(_block_rows(a.format), bands_log2):
        band_log2 = max(wanted_log2, ((segments - 1) // MAX_GRID[2]).bit_length())
        grid = (ceil_div(launches.covered_rows(a), rows) << band_log2, matrices, ceil_div(segments, 1 << band_log2))
        main = launches.launch(a, gpu, _block_kernel(rule, rows), grid, 4 * rows, band_log2=band_log2)
        config = {"rows": rows, "band": 1 << wanted_log2}
        yield launches.block_plan(a, gpu, config, replace(main, shared_bytes=_tile_bytes(a, rows)))


def _row_plan(a: Arguments, gpu: Gpu, rows: int, kilobytes: int, threads: int) -> Plan:
    """The smallest cluster whose blocks need no more than this much shared memory, or else the largest."""
    matrices, tile_bytes = spans.stack_shape(a.x)[0], _tile_bytes(a, rows)
    tiles = spans.segments(launches.group_size(a))
    needed = ceil_div(tiles, max(1024 * kilobytes // tile_bytes, 1))
    ranks_log2 = min((needed - 1).bit_length(), _MAX_RANKS_LOG2 * gpu.has_clusters)
    slots = rank_tiles = ceil_div(tiles, 1 << ranks_log2)
    if slots * tile_bytes + _EXCHANGE_BYTES > gpu.shared_bytes:
        slots = (gpu.shared_bytes_each(2) - _EXCHANGE_BYTES) // tile_bytes
    threads = min(threads, 4 * rows * slots)
    grid = (ceil_div(a.x.shape[-2], rows) * a.scale.shape[-1] << ranks_log2, matrices, 1)
    shares = {"ranks_log2": ranks_log2, "rank_tiles": rank_tiles, "slots": slots}
    main = launches.launch(a, gpu, _row_kernel(a.format, rows), grid, threads, **shares)
    config = {"rows": rows, "ranks": 1 << ranks_log2, "threads": threads}
    return Plan(config, [replace(main, shared_bytes=slots * tile_bytes, cluster=(1 << ranks_log2, 1, 1))])


def _default_rows(a: Arguments, gpu: Gpu) -> int:
    """The tallest strip reads the longest runs, but it has to fit its cluster, and leave work for most SMs."""
    *taller, least = _strip_rows(a.format)
    ranks, row_bytes = 1 << _MAX_RANKS_LOG2 * gpu.has_clusters, launches.group_size(a) * a.x.dtype.itemsize
    fitting = (rows for rows in taller if rows * row_bytes <= ranks * _SHARE_BYTES)
    return next((rows for rows in fitting if 2 * ranks * a.scale.size >= rows * gpu.sms), least)


def _row_plans(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    rows, seen = _default_rows(a, gpu), []
    default = rows, 16 if rows == 16 else 32, 256
    for choice in default, *itertools.product((64, 32, 16), (16, 32, 64), (256, 512)):
        if (plan := _row_plan(a, gpu, *choice)).config not in seen:
            seen.append(plan.config)
            yield plan


def choose(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    return _row_plans(a, gpu) if launches.has_long_groups(a) else _block_plans(a, gpu)

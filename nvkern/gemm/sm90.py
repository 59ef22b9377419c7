"""Launches of the Hopper GEMM, kernels_src/gemm/wgmma.cu."""

import dataclasses
from typing import Any

from nvkern.core.formats import ceil_div, round_up
from nvkern.core.plan import Plan
from nvkern.gemm.arrays import Matrix
from nvkern.gemm.packings import STEP_K, STRIP_ROWS, divisor
from nvkern.gemm.passes import Passes
from nvkern.gemm.product import BITS, Format, Product
from nvkern.gemm.tiling import (
    MAX_STAGES,
    Kernel,
    Kind,
    Multicast,
    Shape,
    Tiling,
    decodes,
    depth_of,
    grain_of,
    scale_span,
    stage_bytes,
    stage_scale_bytes,
    step_k,
    tail_config,
    tail_corner,
    trims,
    width_of,
)
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import TensorMap, WithPdl
from nvkern.runtime.sources import Variant, template, variant

FILE = "gemm/wgmma.cu"
BUFFER_BYTES = 16384
_BARRIER_BYTES = 528  # as in gemm/sm90/pipeline.cuh
_TRADE_BYTES = 4096  # as in gemm/sm90/epilogue_narrow.cuh
_BAND_HEIGHT_LOG2 = 4  # in tiles
_PREFETCH_STEPS = 3
_EPILOGUES = {Kernel.PERSISTENT: "TmaEpilogue", Kernel.DIRECT: "DirectEpilogue", Kernel.SPLIT_K: "SplitKEpilogue"}


def _main_loop(kind: Kind, t: Tiling, width: int) -> str:
    if decodes(kind.format):
        return "DecodingLoop"
    if not kind.promotes(t.kernel):
        return template("DirectLoop", t.kernel is not Kernel.SPLIT_K and width < 128)
    if width > 192:
        return "PromotedHalvesLoop"
    # As many steps as have registers for their results.
    return template("PromotedLoop", 1 if t.kernel is Kernel.SPLIT_K or width > 128 else 2 if width > 32 else 4)


def group_grain(form: Format, t: Tiling) -> int:
    """The tokens of a grouped tile cost in multiples of this. Each is a main loop, and those that decode are long."""
    return (32 if t.tile_m > (64 if decodes(form) else 128) else 16) if t.swap else 64


def gathers(kind: Kind, t: Tiling) -> bool:
    """Whether a grouped product takes unsorted tokens. Only the first of a layer of experts has those, and a gate."""
    return kind.is_grouped and kind.terms.gated and t.kernel is Kernel.SPLIT_K and BITS[kind.format.a] == 16


def kernel(kind: Kind, t: Tiling) -> Variant:
    form, width = kind.format, width_of(kind.format, t)
    scale = form.scale
    if (span := scale_span(kind, t.swap, width)) > 1:
        scale = template("Fp32SpanScale", span)
    tile = template(
        "Tile",
        "Bf16" if form.is_microscaled else form.a,
        form.b,
        scale,
        width,
        bool(t.swap),
        *[2] * (depth_of(form, t) - 1),
    )
    scheduler = "SplitK" if t.kernel is Kernel.SPLIT_K else "Persistent"
    loader = "TwinTmaLoader" if form.scale == "NoScale" else "TmaLoader"
    loop = _main_loop(kind, t, width)
    epilogue = _EPILOGUES[t.kernel]
    if kind.is_grouped:
        loader = "GatheringLoader" if gathers(kind, t) else loader
        scheduler, epilogue = "Grouped", "NarrowEpilogue" if t.kernel is Kernel.SPLIT_K else epilogue
        loop = (
            template("Trimmed", loop, group_grain(form, t), min(width, 192 if decodes(form) else width))
            if t.swap
            else loop
        )
    elif trims(form, t):
        loop = template("Trimmed", loop, grain_of(form, width))
    parts = scheduler, loader, loop, epilogue, kind.terms
    return variant(FILE, "gemm_wgmma", template("Gemm", tile, *parts))


def can_load(p: Product) -> bool:
    """The loader finds a step along K, and a tile's scales, by 32-bit offsets."""
    return p.k <= 2**29 and all(each.scales.tile_bytes < 2**31 for each in (p.a, p.b) if each.scales)


def _parts(p: Product, gpu: Gpu, t: Tiling, tail: Tiling | None) -> list[tuple[Product, Tiling]]:
    if tail is None or (corner := tail_corner(p.format, t, p.m, p.n, gpu.sms)) is None:
        return [(p, t)]
    return [(dataclasses.replace(p, m=corner[0] or p.m, n=corner[1] or p.n), t), (p.from_corner(*corner), tail)]


def plan(p: Product, gpu: Gpu, t: Tiling, tail: Tiling | None = None) -> Plan:
    """With `tail`, the rows that would leave the last wave part empty get a launch of their own, with that tiling."""
    config = t.config | tail_config(tail.config if tail else {})
    passes = Passes()
    for index, (part, tiling) in enumerate(_parts(passes.expand(p), gpu, t, tail)):
        # The product's earlier launches do not write B, and each lets the next start only once all kernels before it
        # are done. So B is complete by then.
        b_is_ready = p.constant_b or bool(passes.launches)
        shape = Shape.of(p.format, tiling, part.m, part.n)
        passes.add(_launch(part, gpu, tiling, shape, b_is_ready=b_is_ready, is_independent=index > 0))
        passes.sum(part, tiling.planes)
    return Plan(config, passes.launches, passes.scratch)


def grouped_launch(p: Product, gpu: Gpu, t: Tiling, most_tiles: int) -> Launch:
    """A SPLIT_K tiling stands for the kernel with that ring and main loop, and NarrowEpilogue."""
    shape = Shape.of(p.format, t, t.tile_m, p.n)
    across = shape.down * shape.across
    order = {"band_units": divisor(across), "units": across}
    launch = _launch(p, gpu, t, shape, b_is_ready=p.constant_b, is_independent=False)
    params = {**launch.params, "order": order, "groups": p.group_params, "prefetch": 0, "late_trigger": False}
    clusters = min(most_tiles * across, max(gpu.sms * t.blocks_per_sm // shape.cluster, 1))
    return dataclasses.replace(launch, grid=(clusters * shape.cluster, 1, 1), params=params)


def _launch(p: Product, gpu: Gpu, t: Tiling, shape: Shape, *, b_is_ready: bool, is_independent: bool) -> Launch:
    kind, all_steps = Kind.of(p), ceil_div(p.k, step_k(p.format) * depth_of(p.format, t))
    if p.groups and decodes(p.format) and depth_of(p.format, t) == 1:
        all_steps = round_up(all_steps, 2)  # for DecodingLoop. TMA gives zeros past K
    shared_bytes, units = gpu.shared_bytes_each(t.blocks_per_sm), shape.down * shape.across
    steps, longer_splits = divmod(all_steps, t.splits * t.planes)
    params = _operands(p, t, shape) | {
        "epilogue": p.epilogue_params,
        "cluster": divisor(shape.cluster),
        "m": p.m,
        "n": p.n,
        "tile_rows": shape.rows,
        "tile_columns": shape.columns,
        "row_groups": shape.row_groups,
        "steps": steps,
        "longer_splits": longer_splits,
        "multicast": int(t.multicast),
        "early": WithPdl(b_is_ready),
        "prefetch": WithPdl(0 if b_is_ready else _PREFETCH_STEPS),
        "independent": is_independent,
    }
    params["stage_bytes"] = stage_bytes(p.format, t, shape)
    room, each_stage = shared_bytes - _BARRIER_BYTES, params["stage_bytes"] + stage_scale_bytes(kind, t.swap, shape)
    buffers = 0
    if p.groups and p.gate and p.format.line_rows > 1 and t.kernel is Kernel.SPLIT_K:
        room -= _TRADE_BYTES
    if t.kernel is Kernel.SPLIT_K:
        params["order"], buffers = _order(shape, 0), _sum_buffers(p, t, shape, is_uneven=longer_splits > 0)
        if t.planes > 1:
            params |= {"planes": p.scratch("planes"), "epilogue": p.gate_params}
        clusters = units
    else:
        # Blocks with the same weights should be neighbours: they then fetch them from device memory together.
        is_flat = t.swap and shape.across <= 1 << _BAND_HEIGHT_LOG2
        params["order"] = _order(shape, 0 if is_flat else _BAND_HEIGHT_LOG2 - (t.multicast == Multicast.COLUMNS))
        # No more blocks than the number of waves needs: the idle SMs' power goes to the clock.
        clusters = ceil_div(units, ceil_div(units, max(gpu.sms // shape.cluster, 1)))
    if t.kernel is Kernel.PERSISTENT:
        subtiles = ceil_div(shape.width * p.out.dtype.itemsize, 128 * p.parts)
        # Two, and as many more as cost the ring no stage.
        buffers = min(2 + (room - 2 * BUFFER_BYTES) % each_stage // BUFFER_BYTES, subtiles)
        params["pace"] = steps // (subtiles + 1)
        params |= {name: _subtiles(p, t, shape, each) for name, each in (("out", p.out), ("addend", p.addend)) if each}
    # Consumers that take turns each need stages of their own. One that met only every other phase of a barrier could
    # take the phase before last for the one that it waits for.
    stages = min((room - buffers * BUFFER_BYTES) // each_stage, MAX_STAGES) // t.turns * t.turns
    # The next kernel's first loads should come when this one's last are in flight: sooner, they only compete. A kernel
    # whose weights were nearly all loaded early is at that point from its start. One that only streams weights through
    # whole SMs gains from any head start.
    only_streams = t.kernel is Kernel.SPLIT_K and t.blocks_per_sm == 1 and not decodes(p.format)
    is_early = b_is_ready and (only_streams or 2 * steps <= 3 * stages)
    late_trigger = is_independent or not (is_early or t.kernel is Kernel.PERSISTENT)
    params |= {"buffers": buffers, "stages": stages, "late_trigger": late_trigger}
    threads = 384 if t.kernel is Kernel.PERSISTENT else 320
    grid, cluster = (clusters * shape.cluster, t.planes, 1), (shape.cluster, 1, 1)
    return Launch(kernel(kind, t), grid, threads, params, shared_bytes, cluster)


def _sum_buffers(p: Product, t: Tiling, shape: Shape, is_uneven: bool) -> int:
    """With buffers for the partial sums, 1 KB for each pair of tokens, no block waits for the slowest before it sends.

    That is worth a shallower ring if there is room, or if the blocks' shares of K differ.
    """
    has_room = shape.width <= 64 if t.blocks_per_sm == 1 else shape.width <= 32 and is_uneven and decodes(p.format)
    return ceil_div(1024 * round_up(shape.width // 2, t.splits), BUFFER_BYTES) if t.splits > 1 and has_room else 0


def _subtiles(p: Product, t: Tiling, shape: Shape, matrix: Matrix) -> dict[str, TensorMap | None]:
    """The maps of gemm/sm90/epilogue_tma.cuh: for whole subtiles, and for a tile's narrower last one."""
    itemsize = matrix.dtype.itemsize

    def of(columns: int) -> TensorMap:
        box = (columns, 64 // p.parts) if t.swap else (64, columns // p.parts)
        swizzled = box[1] * itemsize == 128 or bool(t.swap and p.gate)
        return TensorMap(
            matrix.data, itemsize, (p.m, p.n // p.parts), matrix.stride_bytes, box, swizzled, ragged=bool(p.groups)
        )

    whole = 128 // itemsize * p.parts
    return {"whole": of(whole), "last": of(shape.columns % whole) if shape.columns % whole else None}


def _operands(p: Product, t: Tiling, shape: Shape) -> dict[str, Any]:
    """Each block of a pair loads half of the operand that they share."""
    shares_tokens = t.multicast == (Multicast.COLUMNS if t.swap else Multicast.ROWS)
    token_box = shape.tile_m // 2 if shares_tokens else shape.tile_m
    weight_box = shape.tile_n // 2 if t.multicast and not shares_tokens else shape.tile_n
    token_bytes = 2 * round_up(p.k, 32) if p.format.is_microscaled else p.k * BITS[p.format.a] // 8
    tokens = TensorMap(p.a.data, 1, (p.m, token_bytes), p.a.stride_bytes, (token_box, 128), swizzled=True)
    a = {"whole": None if p.groups.sources else tokens} if p.groups else _boxes(tokens, p.m)
    b = _boxes(_weights(p, weight_box, step_k(p.format) * depth_of(p.format, t)), ceil_div(p.n, p.format.line_rows))
    return {
        "a": a,
        "b": b,
        "a_has_whole": a["whole"] is not None,
        "b_has_whole": b["whole"] is not None,
        "a_scales": p.a.params["scales"],
        "b_scales": p.b.params["scales"],
        **_records(p, t),
    }


def _last_weight(p: Product) -> int:
    """The row at which a stack's starts."""
    return (p.groups.count - 1) * p.groups.rows_apart if p.groups else 0


def _records(p: Product, t: Tiling) -> dict[str, Any]:
    """A box has one step's records for a tile's strips, or with a gate for half of them."""
    if not (records := p.b.records):
        return {}
    last_row = _last_weight(p) + (p.gate.up_row + p.n // 2 if p.gate else p.n)
    sizes = ceil_div(p.k, max(records.block_k, STEP_K)), ceil_div(last_row, STRIP_ROWS) * records.strip_bytes // 8
    rows = depth_of(p.format, t) if records.block_k <= STEP_K else 1
    row_bytes = t.tile_n // p.parts // STRIP_ROWS * records.strip_bytes
    return {
        "records": p.b_params["records"],
        "record_map": TensorMap(records.data, 8, sizes, records.stride_bytes, (rows, row_bytes // 8), swizzled=False),
        "record_bytes": rows * row_bytes,
        "next_record": (rows - 1) * row_bytes,
    }


def _weights(p: Product, box_rows: int, box_k: int) -> TensorMap:
    form, line_rows = p.format, p.format.line_rows
    itemsize = 8 if line_rows > 1 else 1  # a strip's step has more bytes than a box may count
    sizes = ceil_div(_last_weight(p) * p.parts + p.n, line_rows), form.line_bytes(p.k) // itemsize
    box = box_rows // line_rows, form.line_bytes(box_k) // itemsize
    whole = TensorMap(p.b.data, itemsize, sizes, p.b.stride_bytes, box, line_rows == 1 and not form.is_microscaled)
    if not p.gate:
        return whole
    run = (STRIP_ROWS if form.packing else 8) // line_rows
    return dataclasses.replace(whole, run=run, apart=p.gate.up_row // line_rows)


def _boxes(matrix: TensorMap, lines: int) -> dict[str, TensorMap | None]:
    """Only the maps that some tile uses, of a matrix or of a stack of ones with this many lines."""
    whole, rest = divmod(lines, matrix.box[0])
    last = dataclasses.replace(matrix, box=(rest, matrix.box[1]))
    return {"whole": matrix if whole else None, "last": last if rest else None}


def _order(shape: Shape, height_log2: int) -> dict[str, Any]:
    full_bands, last_height = divmod(shape.down, 1 << height_log2)
    return {
        "band_units": divisor(shape.across << height_log2),
        "last_height": divisor(max(last_height, 1)),
        "height_log2": height_log2,
        "full_bands": full_bands,
        "units": shape.down * shape.across,
    }

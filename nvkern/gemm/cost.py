"""The microseconds that a product takes, for each of many tilings at once.

A product is as slow as the slowest of four things: its busiest SM, device memory, L2, and the power that its arithmetic
draws. Its start and its end overlap none of these. `python -m tools.bench.fit` fits rates.json to measurements.
"""

import functools
import json
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from nvkern.core.formats import ceil_div
from nvkern.gemm import sm80, small
from nvkern.gemm.packings import STRIP_ROWS
from nvkern.gemm.tiling import (
    MAX_STAGES,
    Kernel,
    Multicast,
    Problem,
    Shape,
    Tiling,
    depth_of,
    scale_span,
    stage_bytes,
    weight_step_bytes,
)
from nvkern.runtime.gpu import Gpu

# From the data sheets, in bytes a microsecond. The first name that a card's contains counts.
_BANDWIDTHS = {"GH200": 4.0e6, "H200": 4.8e6, "H20": 4.0e6, "NVL": 3.9e6, "PCIe": 2.0e6, "": 3.35e6}
# Other cards, by architecture: an SM's share of the bandwidth, and the time of its mma.sync over Hopper's. They come
# from the data sheets of the A100, Orin, L40S, B200, Thor and RTX 5090.
_OTHER_CARDS = {
    "sm_80": (18e3, 1.6),
    "sm_87": (13e3, 1.7),
    "sm_89": (6e3, 1.8),
    "sm_100": (54e3, 1.0),
    "sm_101": (14e3, 1.2),
    "sm_110": (14e3, 1.2),
    "sm_120": (10.5e3, 3.6),
}
# A cluster lies within one GPC, so the larger ones leave SMs idle. Of 132, this many take blocks, by their number on
# an SM and in a cluster, as cuOccupancyMaxActiveClusters reports. Two clusters of 6 were measured to fit on fewer.
_USABLE_SMS = np.array([[132, 132, 117, 120, 110, 102, 105, 120], [132, 132, 118.5, 124, 117.5, 105, 112, 120]]) / 132
_LOOP_TOKENS = 4  # what the rest of gemm/small.cu's loop costs where decoding bounds it, in tokens to read


class Hardware(NamedTuple):
    memory_share: float  # of the data sheet's bandwidth
    output_weight: float  # what a byte of the output or the addend costs device memory, against one of the weights
    token_memory_weight: float  # and a byte of tokens, which each band of tiles reads again
    memory_latency_us: float
    l2_bytes_per_us: float
    token_weight: float  # what a byte of tokens costs L2. Neighbouring SMs ask for them together
    sm_bytes_per_us: float  # that one SM can take in
    l2_byte_power_us: float  # see Loop.power_column_us
    softness: float  # two limits that are close make a step slower than either
    deep_share: float  # what is left of a loop's fixed times where it takes two steps at once


class Loop(NamedTuple):
    """A main loop's step, of 64 rows by some columns."""

    busy_us: float  # the SM's own time, which two consumers or blocks take in turn
    busy_column_us: float
    latency_us: float  # from one step of a consumer to its next
    latency_column_us: float
    power_column_us: float  # the time for which its energy would run one SM at the power limit
    start_us: float


class Epilogue(NamedTuple):
    start_us: float
    between_tiles_us: float
    between_tiles_column_us: float
    between_tiles_byte_us: float  # for each column, and each byte of an output and its addend
    last_tile_byte_us: float
    latency_share: float  # of the loop's. In some kernels each step starts under the one before it


class Cluster(NamedTuple):
    """What it costs to work together."""

    pair_us: float
    # Shares of each step. A pair waits for the later of its two loads of the operand that it does not share.
    shared_tokens_loss: float
    shared_weights_loss: float
    turns_us: float
    split_us: float
    block_us: float  # for each block of a split
    sent_column_us: float
    planes_us: float
    plane_byte_us: float
    tail_loss: float  # a share of a product that is cut in two launches
    room_us: float  # saved by leaving half of each SM for the next kernel to start in
    full_house_loss: float  # a share for each block of a cluster, when two on every SM must find room at once


class Small(NamedTuple):
    """gemm/small.cu, in one format."""

    start_us: float
    round_us: float  # a warp's K tile
    k_us: float  # an SM's time for 16 rows and 8 tokens
    second_group_k_us: float  # and for 8 more tokens
    token_k_us: float  # to read one token, which all of a block's strips share


class SmallBlock(NamedTuple):
    memory_share: float
    softness: float
    block_us: float
    warp_us: float
    token_us: float
    pair_us: float
    early_us: float  # saved by loading constant weights under the preceding kernel
    room_us: float
    prefetch_us: float  # saved in a single wave
    late_prefetch_us: float  # lost in several
    no_pdl_us: float
    crowding: float  # the share of an SM's spare room that takes blocks from the others


class Tiled(NamedTuple):
    """gemm/tiled.cu. Its limits and the speed of its arithmetic are those of an SM."""

    start_us: float
    softness: float
    memory_share: float
    memory_latency_us: float
    l2_bytes_per_us: float
    sm_bytes_per_us: float
    shared_bytes_per_us: float
    barrier_us: float
    lone_block_loss: float  # a share, with only four warps on an SM
    tile_us: float
    staged_sum_us: float
    planes_us: float
    plane_byte_us: float


class TiledLoop(NamedTuple):
    """For 32 values of K in one warp."""

    mma_us: float  # a strip by a group
    strip_us: float  # to fetch and decode it
    start_us: float


class Rates(NamedTuple):
    hardware: Hardware
    cluster: Cluster
    small_block: SmallBlock
    packed_block: SmallBlock
    loops: dict[str, Loop]
    epilogues: dict[str, Epilogue]
    small: dict[str, Small]
    tiled: Tiled
    tiled_loops: dict[str, TiledLoop]

    @staticmethod
    def of(values: dict[str, Any]) -> "Rates":
        return Rates(
            Hardware(**values["hardware"]),
            Cluster(**values["cluster"]),
            SmallBlock(**values["small_block"]),
            SmallBlock(**values["packed_block"]),
            {name: Loop(**each) for name, each in values["loops"].items()},
            {name: Epilogue(**each) for name, each in values["epilogues"].items()},
            {name: Small(**each) for name, each in values["small"].items()},
            Tiled(**values["tiled"]),
            {name: TiledLoop(**each) for name, each in values["tiled_loops"].items()},
        )


@functools.cache
def fitted() -> Rates:
    return Rates.of(json.loads(resources.files("nvkern.gemm").joinpath("rates.json").read_bytes()))


def _loop(p: Problem, t: Tiling, shape: Shape, rates: Rates) -> Loop:
    if (family := p.format.family) == "blocks":
        span = scale_span(p.kind, t.swap, shape.width)
        names, index = ("blocks", "spans_of_16", "spans_of_128"), (span > 1) * 1 + (span > 16)
    elif family == "fp8":
        names, index = ("half", "fp8"), p.kind.promotes(t.kernel) * 1  # type: ignore[assignment]
    else:
        return rates.loops[family]
    return Loop(*np.array([rates.loops[name] for name in names])[index].T)


def _bandwidth(gpu: Gpu) -> float:
    if gpu.arch in _OTHER_CARDS:
        return gpu.sms * _OTHER_CARDS[gpu.arch][0]
    return next(bandwidth for name, bandwidth in _BANDWIDTHS.items() if name in gpu.name)


def _slowest(softness: float, *times: Any) -> Any:
    """The largest, or up to `len(times) ** softness` times that where they are alike."""
    return sum(time ** (1 / softness) for time in times) ** softness


def wgmma_us(p: Problem, gpu: Gpu, t: Tiling, rates: Rates) -> Any:
    shape, hardware, cluster = Shape.of(p.format, t, p.m, p.n), rates.hardware, rates.cluster
    loop = _loop(p, t, shape, rates)
    epilogues = [rates.epilogues[name] for name in (*(kernel.name.lower() for kernel in Kernel), "swapped")]
    epilogue = Epilogue(*np.array(epilogues)[t.kernel + len(Kernel) * t.swap * (t.kernel == Kernel.PERSISTENT)].T)
    tile_m, tile_n = np.minimum(shape.tile_m, p.m), np.minimum(shape.tile_n, p.n)
    tiles_m, tiles_n = ceil_div(p.m, shape.tile_m), ceil_div(p.n, shape.tile_n)
    shares_tokens = t.multicast == Multicast.ROWS - t.swap
    shares_weights, is_split, leaves_room = (
        t.multicast == Multicast.COLUMNS + t.swap,
        t.splits > 1,
        t.blocks_per_sm == 2,
    )

    blocks = shape.down * shape.across * shape.cluster * t.planes
    usable = _USABLE_SMS[(leaves_room & (blocks > gpu.sms)) * 1, shape.cluster - 1]
    per_sm = np.ceil(blocks / (gpu.sms * usable) - 1e-9)
    waves = np.ceil(per_sm / t.blocks_per_sm)
    depth = depth_of(p.format, t)
    stages = depth * np.minimum(gpu.shared_bytes / t.blocks_per_sm / stage_bytes(p.format, t, shape), MAX_STAGES)
    deep_share = np.where(depth == 2, hardware.deep_share, 1)
    step_us = _slowest(
        hardware.softness,
        per_sm * shape.row_groups * (loop.busy_us * deep_share + shape.multiplied * loop.busy_column_us),
        per_sm * (tile_n * weight_step_bytes(p.format) + tile_m * 128) / hardware.sm_bytes_per_us,
        waves
        * (loop.latency_us * deep_share + shape.multiplied * loop.latency_column_us)
        * epilogue.latency_share
        / t.turns,
        waves * hardware.memory_latency_us / stages,
    )
    weight_bytes, token_bytes = 1.0 * p.n * p.steps * weight_step_bytes(p.format), 128.0 * p.m * p.steps
    pair_loss = cluster.shared_tokens_loss * shares_tokens * weight_bytes
    pair_loss += cluster.shared_weights_loss * shares_weights * token_bytes
    sm_us = (
        depth
        * ceil_div(p.steps, depth * t.splits * t.planes)
        * step_us
        * (1 + pair_loss / (weight_bytes + token_bytes))
    )
    column_us = epilogue.between_tiles_column_us + epilogue.between_tiles_byte_us * p.out_bytes
    sm_us += (waves - 1) * (epilogue.between_tiles_us + shape.width * column_us)

    other_bytes = hardware.token_memory_weight * token_bytes + hardware.output_weight * p.m * p.n * p.out_bytes
    memory_us = (weight_bytes + other_bytes) / (_bandwidth(gpu) * hardware.memory_share)
    l2_weight_bytes = weight_bytes * ceil_div(tiles_m, 1 + shares_weights)
    l2_token_bytes = token_bytes * ceil_div(tiles_n, 1 + shares_tokens)
    l2_bytes = l2_weight_bytes + l2_token_bytes * hardware.token_weight
    power_us = shape.multiplied * loop.power_column_us * shape.row_groups * tiles_m * tiles_n * p.steps
    power_us = (power_us + hardware.l2_byte_power_us * (l2_weight_bytes + l2_token_bytes)) / gpu.sms

    ends_us = (
        loop.start_us
        + epilogue.start_us
        + epilogue.last_tile_byte_us * tile_m * tile_n * p.out_bytes / t.splits
        + cluster.pair_us * (t.multicast != Multicast.NONE)
        + cluster.turns_us * (t.turns - 1)
        + cluster.sent_column_us
        * shape.width
        * (t.kernel == Kernel.SPLIT_K)
        * (1 + is_split * shape.rows * t.turns / 128)
        + (cluster.split_us + cluster.block_us * t.splits) * is_split
        + (cluster.planes_us + cluster.plane_byte_us * 4 * t.planes * p.m * p.n) * (t.planes > 1)
        - cluster.room_us * leaves_room
    )
    # The preceding kernel's last blocks are still in the way, so some clusters have to wait for a second wave.
    fullness = np.clip(2 * blocks / gpu.sms - 2.6, 0, 1) * (leaves_room & is_split)
    total_us = _slowest(hardware.softness, sm_us, memory_us, l2_bytes / hardware.l2_bytes_per_us, power_us) + ends_us
    return total_us * (1 + cluster.full_house_loss * t.splits * fullness)


def small_us(p: Problem, gpu: Gpu, t: small.Small, rates: Rates) -> Any:
    form, block, has_two_groups = (
        rates.small[p.format.family],
        rates.packed_block if p.format.packing else rates.small_block,
        p.m > 8,
    )
    shapes = [[small.tile_k_and_warps(p.format, strips, groups) for groups in (1, 2)] for strips in (1, 2)]
    tile_k, warps_per_sm = np.array(shapes)[t.strips - 1, has_two_groups * 1].T
    blocks = ceil_div(p.n, STRIP_ROWS * t.strips) * ceil_div(p.m, 16) * t.splits
    per_sm = ceil_div(blocks, gpu.sms)
    resident = np.clip(warps_per_sm // t.warps, 1, per_sm)
    waves = ceil_div(per_sm, resident)
    rounds = ceil_div(ceil_div(p.k, tile_k), t.warps * t.splits)
    spare = np.clip(warps_per_sm // t.warps - per_sm, 0, per_sm) * gpu.has_pdl
    token_loads = np.minimum(p.m, 16) + _LOOP_TOKENS * bool(p.format.packing and p.format.packing.bits == 4)
    busy_us = _slowest(
        block.softness,
        (per_sm + block.crowding * spare)
        * p.k
        / t.splits
        * (t.strips * (form.k_us + form.second_group_k_us * has_two_groups) + form.token_k_us * token_loads),
        waves * (block.block_us + rounds * form.round_us),
        1.0 * p.n * p.steps * weight_step_bytes(p.format) / (_bandwidth(gpu) * block.memory_share),
    )
    overlap_us = (
        np.where(waves == 1, -block.prefetch_us, block.late_prefetch_us) * t.prefetch
        - block.early_us * p.constant_b
        - block.room_us * (2 * resident * t.warps <= warps_per_sm)
    )
    return (
        busy_us
        + form.start_us
        + block.warp_us * t.warps
        + block.token_us * np.minimum(p.m, 16)
        + block.pair_us * (t.splits - 1)
        + (overlap_us if gpu.has_pdl else block.no_pdl_us)
    )


def tiled_us(p: Problem, gpu: Gpu, t: sm80.Tile, rates: Rates) -> Any:
    tiled, loop = rates.tiled, rates.tiled_loops[p.format.family]
    blocks, steps = t.blocks(p.m, p.n), ceil_div(ceil_div(p.k, t.step_k), t.planes)
    per_sm = ceil_div(blocks, gpu.sms)
    waves = ceil_div(per_sm, t.blocks_per_sm)
    of_token, of_weights = t.line_bytes(p.format)
    token_bytes = np.minimum(t.tokens, p.m) * of_token
    weight_bytes = np.minimum(t.weight_rows, p.n) * of_weights / p.format.line_rows
    shared_bytes = t.tokens * of_token * (1 + t.warps_n) + weight_bytes * (1 + t.warps_m)
    mma_us = loop.mma_us * _OTHER_CARDS.get(gpu.arch, (0, 1))[1]
    busy_us = t.warps * t.step_k / t.warps_k / 32 * t.strips * (t.groups * mma_us + loop.strip_us)
    step_us = _slowest(
        tiled.softness,
        (per_sm + tiled.lone_block_loss * (per_sm % t.blocks_per_sm)) * busy_us + waves * tiled.barrier_us,
        per_sm * shared_bytes / tiled.shared_bytes_per_us,
        per_sm * (token_bytes + weight_bytes) / tiled.sm_bytes_per_us,
        waves * tiled.memory_latency_us / (t.stages(p.format, gpu) - 1),
        blocks * (token_bytes + weight_bytes) / (gpu.sms * tiled.l2_bytes_per_us),
    )
    memory_bytes = 1.0 * p.n * p.steps * weight_step_bytes(p.format) + 1.0 * p.m * p.n * p.out_bytes
    return (
        _slowest(tiled.softness, steps * step_us, memory_bytes / (_bandwidth(gpu) * tiled.memory_share))
        + tiled.start_us
        + loop.start_us
        + waves * (tiled.tile_us + tiled.staged_sum_us * t.strips * t.groups)
        + (tiled.planes_us + tiled.plane_byte_us * 4 * t.planes * p.m * p.n) * (t.planes > 1)
    )

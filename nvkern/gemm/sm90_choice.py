"""The tilings that a product may take on Hopper, with their costs."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nvkern.core.formats import ceil_div
from nvkern.core.plan import Plan
from nvkern.gemm import cost, sm90, tiling
from nvkern.gemm.product import BITS, Format, Product, Terms
from nvkern.gemm.tiling import Kernel, Kind, Multicast, Problem, Shape, Tiling, Widths
from nvkern.runtime.gpu import TYPICAL, Gpu
from nvkern.runtime.sources import Variant

_USUAL_COUNTS = (1, 4, 16, 48, 128, 512, 2048, 8192)  # of tokens
_LEAST_TAIL_WIDTH = 192  # of the tiles before a tail
# Blocks that leave room for a second are often placed two on one SM while another has none. Only a kernel shorter than
# this gains more from the room than it then loses. One that decodes its weights loses most.
_SHORT_US, _SHORT_PACKED_US = 12, 7.5


def widths(kind: Kind) -> Widths:
    """Each is a cubin, so a format has those that random layers miss most, and a rarely used format has fewer."""
    form = kind.format
    if form.is_microscaled:
        return Widths((32, 64, 112, 144), (), (), (112, 192, 256))
    if form.packing:
        return Widths((16, 32, 48, 64, 96, 128, 160, 192), (), (), tuple(range(96, 257, 32)))
    if "E5m2" in (form.a, form.b):
        return Widths((16, 64), (), (128, 256), (160,))
    if kind.terms.gated and form.scale == "Fp32Scale":
        return Widths((16, 32, 48, 96), (32,), (64, 96, 128, 160, 192, 256) if kind.shares_scales else (64, 128), (96,))
    if kind.shares_scales:
        return Widths((16, 32, 48, 96), (32, 48), (48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256), ())
    if form.scale == "Fp32Scale":
        return Widths((16, 32, 48, 96), (32,), (80, 128, 176, 256), (80, 176))  # 144 and 160 spill registers
    if kind.terms.gated:
        return Widths((16, 32, 64, 96, 128), (32,), (64, 128, 192, 256), tuple(range(96, 257, 32)))
    if BITS[form.a] == 8:
        return Widths((16, 32, 48, 64, 128), (32, 48), (80, 192, 224, 256), tuple(range(64, 257, 32)))
    return Widths((16, 32, 64, 96, 128, 160), (32, 48, 64), (80, 160, 192, 256), tuple(range(96, 257, 32)))


def kinds(form: Format, terms: Terms) -> list[Kind]:
    """Those that the ops ask for."""
    usual = Kind(form, terms)
    if form.scale == "Fp32Scale":
        alignments = (True, False) if terms.gated else (True,)
        return [usual, *(usual._replace(shares_scales=True, is_aligned=each) for each in alignments)]
    return [usual, usual._replace(is_fast=True)] if tiling.step_k(form) == 128 and not terms.gated else [usual]


@functools.cache
def variants(kind: Kind) -> list[Variant]:
    table = tiling.table(kind.format, widths(kind))
    table = table.where(np.broadcast_to(kind.allows(table), table.kernel.shape))
    _, firsts = np.unique([table.kernel, table.swap, tiling.width_of(kind.format, table)], return_index=True, axis=1)
    return [sm90.kernel(kind, table.row(index)) for index in firsts]


def costed(problem: Problem, gpu: Gpu, among: Widths) -> tuple[Tiling, np.ndarray]:
    """The tilings that can run the problem, and their costs. Small tiles and splits only serve to fill the GPU."""
    form = problem.format
    table = tiling.table(form, among)
    blocks = ceil_div(problem.m, table.tile_m) * ceil_div(problem.n, table.tile_n) * table.splits * table.planes
    is_whole = table.may_lead & (table.splits == 1) & ((table.turns == 1) | bool(form.packing))
    is_useful = (
        table.sum_order == _fixed_order(problem) if problem.batch_invariant else is_whole | (blocks <= 2 * gpu.sms)
    )
    is_wanted = is_useful & problem.suits(table)
    table, blocks = table.where(is_wanted), blocks[is_wanted]
    costs = cost.wgmma_us(problem, gpu, table, cost.fitted())
    is_short = costs < (_SHORT_PACKED_US if form.packing else 0 if form.is_microscaled else _SHORT_US)
    is_safe = (table.blocks_per_sm == 1) | (blocks > gpu.sms) | is_short
    return table.where(is_safe), costs[is_safe]


def _fixed_order(problem: Problem) -> int:
    """The `sum_order` of a batch-invariant product. It is the same for every token count, output and Hopper GPU."""
    terms = Terms.usual(problem.format, gated=problem.kind.terms.gated)
    return _best_order(problem.kind._replace(terms=terms), problem.n, problem.k)


@functools.lru_cache(1024)
def _best_order(kind: Kind, n: int, k: int) -> int:
    """The one that loses least against a free choice, from decode to prefill. Its worst losses count most."""
    problem, table = Problem(kind, 1, n, k, 2, False, True, True, False), tiling.table(kind.format, widths(kind))
    table = table.where(problem.suits(table) & (table.planes == 1))
    costs = [cost.wgmma_us(problem._replace(m=m), TYPICAL["sm_90a"], table, cost.fitted()) for m in _USUAL_COUNTS]
    losses = np.array(costs) / np.min(costs, axis=1, keepdims=True)
    orders = table.sum_order
    return min(np.unique(orders).tolist(), key=lambda order: (losses[:, orders == order].min(axis=1) ** 4).sum())


def with_tail(
    problem: Problem, gpu: Gpu, among: Widths, table: Tiling, costs: np.ndarray
) -> Iterator[tuple[float, Tiling, Tiling]]:
    """A cost, a tiling for the whole waves, and the cheapest tiling of the rest, if that may win.

    It pays only where weights are decoded, since a tile with fewer rows or tokens takes nearly as long there.
    """
    if not tiling.decodes(problem.format) or problem.batch_invariant:
        return
    is_wide = (table.kernel == Kernel.PERSISTENT) & (table.tile_m >= _LEAST_TAIL_WIDTH)
    is_wide &= table.multicast == Multicast.COLUMNS
    is_narrow = (table.kernel == Kernel.SPLIT_K) & table.may_lead & (2 * table.tile_m >= problem.m)
    rates = cost.fitted()
    for leads in (is_wide, is_narrow & (table.splits == 1), is_narrow & (table.splits == 2)):
        mains = table.where(leads)
        shape = Shape.of(problem.format, mains, problem.m, problem.n)
        waves = shape.down * shape.across * shape.cluster / (gpu.sms * mains.blocks_per_sm)
        hopes = costs[leads] * waves / np.ceil(waves) * (1 + rates.cluster.tail_loss)  # if no SM were ever idle
        hopes[waves <= 1] = np.inf
        if not (hopes < costs.min()).any():
            continue
        main = mains.row(hopes.argmin())
        if corner := tiling.tail_corner(problem.format, main, problem.m, problem.n, gpu.sms):
            tails, tail_costs = costed(problem._replace(n=problem.n - corner[1]), gpu, among)
            total_us = cost.wgmma_us(problem._replace(n=corner[1]), gpu, main, rates) + tail_costs.min()
            yield total_us * (1 + rates.cluster.tail_loss), main, tails.row(tail_costs.argmin())


def named(p: Product, gpu: Gpu, config: Mapping[str, Any]) -> Plan | None:
    def usable(fields: Mapping[str, Any]) -> Tiling | None:
        t, problem = Tiling.named(fields), Problem.of(p)
        if t is None or not (tiling.is_legal(p.format, t) and problem.suits(t)):
            return None
        return None if p.batch_invariant and t.sum_order != _fixed_order(problem) else t

    of_main, of_tail = tiling.main_and_tail(config)
    main, tail = usable(of_main), usable(of_tail)
    if main is None or (of_tail and (tail is None or not (main.may_lead and p.can_cut))):
        return None
    return sm90.plan(p, gpu, main, tail)

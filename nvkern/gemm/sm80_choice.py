"""The tiles that a product may take without wgmma, with their costs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nvkern.core.plan import Plan
from nvkern.gemm import cost, sm80, tiling
from nvkern.gemm.product import Product
from nvkern.gemm.sm80 import Tile
from nvkern.gemm.tiling import Problem
from nvkern.runtime.gpu import Gpu


def costed(problem: Problem, gpu: Gpu) -> tuple[Tile, np.ndarray]:
    table = sm80.table(problem.format)
    is_useful = (table.planes == 1) | (table.blocks(problem.m, problem.n) <= 4 * gpu.sms)
    table = table.where(is_useful & table.suits(problem, gpu))
    return table, cost.tiled_us(problem, gpu, table, cost.fitted())


def with_tail(problem: Problem, gpu: Gpu, table: Tile, costs: np.ndarray) -> Iterator[tuple[float, Tile, Tile]]:
    """A cost, a tile for the rows that load every SM alike, and the cheapest tile of the rest, if that may win."""
    rows = table.even_rows(problem.m, problem.n, gpu)
    leads = (rows > 0) & (rows < problem.n)
    if problem.batch_invariant or problem.format.scale != "NoScale" or not leads.any():
        return
    mains, rows = table.where(leads), rows[leads]
    lead_costs = cost.tiled_us(problem._replace(n=rows), gpu, mains, cost.fitted())
    hopes = lead_costs * problem.n / rows
    for index in np.argsort(hopes)[:2]:
        if hopes[index] < costs.min():
            tails, tail_costs = costed(problem._replace(n=problem.n - int(rows[index])), gpu)
            yield lead_costs[index] + tail_costs.min(), mains.row(index), tails.row(tail_costs.argmin())


def named(p: Product, gpu: Gpu, config: Mapping[str, Any]) -> Plan | None:
    of_main, of_tail = tiling.main_and_tail(config)
    main, tail = (sm80.named(Problem.of(p), gpu, each) for each in (of_main, of_tail))
    return None if main is None or (of_tail and not (tail and p.can_cut)) else main.plan(p, gpu, tail)

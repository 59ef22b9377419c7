"""Which kernel and tile run a product. Every candidate has a cost, and the least wins."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from nvkern.core.formats import round_up
from nvkern.core.plan import Plan, Shortlist
from nvkern.gemm import cost, passes, sm80, sm80_choice, sm90, sm90_choice, small
from nvkern.gemm.product import Format, Product, Terms
from nvkern.gemm.small import Small
from nvkern.gemm.tiling import Problem, Tiling, Widths
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.sources import Variant

EMPTY_KERNEL = sm80.EMPTY_KERNEL  # for the ops that take K = 0
_SMALL_TOKENS = {True: 32, False: 64}  # the most for gemm/small.cu, with wgmma or a packed weight, and without
# With so few tokens and microscaled weights, a tiled kernel's time varies with the placement of its blocks. So it has
# to win clearly over gemm/small.cu, whose cost counts only by this share.
_DECODE_TOKENS, _DECODE_HANDICAP = 16, 0.9
_CHEAPEST = 6  # candidates, beside the cheapest of each kernel


class Candidate(NamedTuple):
    cost_us: float
    main: Tiling | sm80.Tile | Small
    tail: Any = None  # of the same type

    def plan(self, p: Product, gpu: Gpu) -> Plan:
        if isinstance(self.main, Small):
            return self.main.plan(p, gpu)
        if isinstance(self.main, Tiling):
            return sm90.plan(p, gpu, self.main, self.tail)
        return self.main.plan(p, gpu, self.tail)


def choose(p: Product, gpu: Gpu) -> Iterable[Plan]:
    """The candidates, with the default first."""
    if p.k == 0:
        return [sm80.EMPTY_TILE.plan(p, gpu)]
    if gpu.has_wgmma and not sm90.can_load(p):
        gpu = dataclasses.replace(gpu, level=89)
    return Shortlist(_plans(p, gpu), functools.partial(_named, p, gpu))


def range_top(m: int) -> int:
    """The token counts that round up to the same one share a choice. Up to 256, none is finer than a tile's 8."""
    return 1 << (m - 1).bit_length() if m <= 8 else round_up(m, max(8, 1 << max((m - 1).bit_length() - 5, 0)))


def _plans(p: Product, gpu: Gpu) -> Iterator[Plan]:
    problem = Problem.of(p)._replace(m=range_top(p.m))
    yield _default(problem, gpu).plan(p, gpu)
    kernels = set()
    for rank, each in enumerate(candidates(problem, gpu)):
        t = each.main
        kernel = (t.kernel, t.swap, t.splits > 1) if isinstance(t, Tiling) else type(t)
        if rank > 0 and (rank < _CHEAPEST or kernel not in kernels):
            yield each.plan(p, gpu)
        kernels.add(kernel)


@functools.lru_cache(8192)
def _default(problem: Problem, gpu: Gpu) -> Candidate:
    return next(candidates(problem, gpu))


def candidates(problem: Problem, gpu: Gpu, among: Widths | None = None) -> Iterator[Candidate]:
    """The cheapest first. `among` replaces the Hopper kernel's usual widths."""
    table: Tiling | sm80.Tile
    others = list(_smalls(problem, gpu))
    if gpu.has_wgmma:
        table, costs = sm90_choice.costed(problem, gpu, among := among or sm90_choice.widths(problem.kind))
        others += itertools.starmap(Candidate, sm90_choice.with_tail(problem, gpu, among, table, costs))
    else:
        table, costs = sm80_choice.costed(problem, gpu)
        others += itertools.starmap(Candidate, sm80_choice.with_tail(problem, gpu, table, costs))
    if not len(costs):
        raise ValueError(f"M and N are {problem.m} and {problem.n}, which make too many tiles; split the product")
    # Tilings that come to the same tiles at this M have the same cost.
    for index in np.unique(np.concatenate([costs, [each.cost_us for each in others]]), return_index=True)[1]:
        yield Candidate(costs[index], table.row(index)) if index < len(costs) else others[index - len(costs)]


def _smalls(problem: Problem, gpu: Gpu) -> Iterator[Candidate]:
    is_offered = (
        problem.m <= _SMALL_TOKENS[gpu.has_wgmma or bool(problem.format.packing)] and not problem.batch_invariant
    )
    for choices in small.choices(problem, gpu) if is_offered else ():
        costs = cost.small_us(problem, gpu, Small(*np.array(choices).T), cost.fitted())
        if problem.format.is_microscaled and problem.m <= _DECODE_TOKENS:
            costs *= _DECODE_HANDICAP
        # The first is the rule of thumb's, which knows more of how these blocks are placed than their cost does.
        yield from map(Candidate, np.maximum(costs, costs[0] + 1e-3 * np.arange(len(costs))), choices)


def _named(p: Product, gpu: Gpu, config: Mapping[str, Any]) -> Plan | None:
    if config.get("kernel") == "small":
        few = None if p.batch_invariant else small.named(Problem.of(p), gpu, config)
        return few.plan(p, gpu) if few else None
    return (sm90_choice if gpu.has_wgmma else sm80_choice).named(p, gpu, config)


def variants(formats: Iterable[Format], gpu: Gpu, adds: bool = False, gated: bool = False) -> Iterator[Variant]:
    for form in formats:
        terms = Terms.usual(form, adds, gated)
        yield from small.variants(form, terms)
        yield from passes.variants(form, gated)
        if gpu.has_wgmma:
            yield from (each for kind in sm90_choice.kinds(form, terms) for each in sm90_choice.variants(kind))
        else:
            yield from (each.kernel(form, terms) for each in sm80.tiles(form) if each.allows(form, terms, gpu))

"""The speed goals, and how far a set of results meets each. They go to the terminal, and never into the docs."""

from collections.abc import Iterator
from dataclasses import dataclass

from tools.bench import comparisons, latency
from tools.bench.cases import CASES, experts
from tools.bench.comparisons import PACKED_RANGES, RANGES, Comparison
from tools.bench.results import Results
from tools.bench.shapes import spell


@dataclass(frozen=True)
class Goal:
    comparison: Comparison
    mean: float
    least: float  # at any one shape
    note: str = ""
    spares_the_floor: bool = False  # a shape within a tenth of the floor need not reach `least`

    def row(self, results: Results) -> list[str] | None:
        found = self.comparison.outcome(results)
        if not (found.ratios or found.failures) or not self.comparison.is_in(results):
            return None
        title = f"{', '.join(filter(None, [self.comparison.title, self.note]))} / {self.comparison.against}"
        if found.failures:
            verdict = f"{found.failures} FAILED"
        else:
            short = {name for ratio, name in found.ratios if ratio < self.least}
            short -= found.at_the_floor if self.spares_the_floor else set()
            verdict = "MISSED" if found.mean < self.mean else "MEAN ONLY" if short else "met"
        figures = [f"{found.mean:.3f}", f"{found.worst[0]:.3f} at {found.worst[1]}"] if found.ratios else ["", ""]
        goal = ", ".join(f"{name} {limit:g}" for name, limit in [("mean", self.mean), ("each", self.least)] if limit)
        return [verdict, title, goal, *figures, f"{len(found.ratios)} of {found.planned}"]


def _goals() -> Iterator[Goal]:
    for each in comparisons.DENSE, comparisons.MM_TENSOR:
        yield from (Goal(each.within(*bounds), 1.03, 0.92, name) for name, bounds in RANGES.items())
    yield from (Goal(each, 1.15, 0.95) for each in (comparisons.ADDMM_ROW, comparisons.ADDMM_BLOCK))
    yield from (Goal(each, 1, 0.9) for each in (comparisons.MM_ROW, comparisons.MM_BLOCK))
    yield Goal(comparisons.LAYER.within(65), 1.08, 0.92, "above 64")
    yield Goal(comparisons.PLANS, 0.98, 0.9)
    yield Goal(comparisons.INVARIANCE, 0.85, 0.6)
    yield from (Goal(each, 0, 0.97) for each in (comparisons.WITH_PDL, comparisons.WITH_CONSTANT_B))
    yield Goal(comparisons.PORTABLE_DENSE, 1.05, 0.9)
    yield Goal(comparisons.PORTABLE_LAYER.within(1, 64), 1.25, 1, "M ≤ 64")
    yield Goal(comparisons.PORTABLE_LAYER.within(65), 1.1, 0.95, "above 64")
    for (name, bounds), limits in zip(PACKED_RANGES.items(), [(1.4, 1.05), (1.15, 0.95), (1, 0.9)], strict=True):
        yield from (Goal(each.within(*bounds), *limits, name) for each in comparisons.PACKED_4_BIT)
    yield from (Goal(each.within(1, 16), 1.35, 1.05, "M ≤ 16") for each in comparisons.PACKED_8_BIT)
    yield from (Goal(each, 1.08, 0.92) for each in comparisons.FP8_ACTIVATIONS)
    yield Goal(comparisons.PORTABLE_INT4, 1.15, 0.95)
    yield from (Goal(each, 0.97, 0.97) for each in comparisons.FUSED)
    for (name, bounds), limits in zip(experts.RANGES.items(), [(1.5, 1.1), (1.2, 1), (1.1, 0.95)], strict=True):
        yield Goal(comparisons.MOE_POOLED.within(*bounds), *limits, name, spares_the_floor=True)
    yield Goal(comparisons.GROUPED_POOLED, 1.05, 0.95, spares_the_floor=True)
    yield Goal(comparisons.PORTABLE_MOE, 1.2, 0.95, spares_the_floor=True)
    yield Goal(comparisons.TRANSPOSED, 0, 1 / 1.15)
    yield Goal(comparisons.GRADIENT_STEPS[0], 0, 1.35)
    yield from (Goal(each, 0.97, 0) for each in comparisons.BASELINE)
    others = [*comparisons.SWIGLU, *comparisons.MHC_FUSE, *comparisons.MHC_PROJECT]
    yield from (Goal(each, mean, 0.95) for each, mean in zip(others, [1.15, 1, 1.4, 1.6, 1.03, 1.25, 1.3], strict=True))


def _most(title: str, limit: float, figures: dict[str, float]) -> Iterator[list[str]]:
    if figures:
        name, figure = max(figures.items(), key=lambda pair: pair[1])
        verdict = "met" if figure <= limit else "MISSED"
        yield [verdict, title, f"at most {limit:.2g}", "", f"{figure:.3f} at {name}", str(len(figures))]


def _host_rows(results: Results) -> Iterator[list[str]]:
    def over_linear(op: str, shapes: list[tuple]) -> dict[str, float]:
        pairs = {shape: [results.best(op, shape, [peer]) for peer in ("nvkern", "cublas")] for shape in shapes}
        return {" ".join(shape): own["us"] / peer["us"] for shape, (own, peer) in pairs.items() if own and peer}

    served = [(case,) for case, _ in latency.server_steps(1)]
    repeated = [(case, framework) for case, _ in latency.DECODE_STEPS for framework in ("torch", "cupy")]
    layers, others = ([each for each in repeated if (each[0] in experts.NAMES) == is_moe] for is_moe in (True, False))
    yield from _most("Host time of a repeated call, over F.linear's", 0.7, over_linear("host_time", others))
    yield from _most("Host time of a repeated `moe`, over F.linear's", 1.5, over_linear("host_time", layers))
    yield from _most("Host time of a new token count, over F.linear's", 1 / 3, over_linear("new_count", served))
    grown = [own["grown_mb"] for shape in served if (own := results.best("new_count", shape, ["nvkern"]))]
    yield from _most(f"MB for {latency.COUNTS} token counts", 20, {f"{len(grown)} ops": sum(grown)} if grown else {})
    packings = {shape[0]: own for shape in latency.PACKINGS if (own := results.best("packing", shape, ["nvkern"]))}
    yield from _most("ms to pack a weight", 1, {name: own["us"] / 1e3 for name, own in packings.items()})
    yield from _most("MB beyond the packed weight", 0, {name: own["extra_mb"] for name, own in packings.items()})


def _routing_rows(results: Results) -> Iterator[list[str]]:
    found = {spell(shape): results.best("moe_route", shape, ["nvkern"]) for shape in CASES["moe_route"].fixed}
    return _most("µs for `moe_route`", 3, {name: own["us"] for name, own in found.items() if own})


HEADER = ["result", "nvkern / against", "goal", "mean", "worst", "calls"]


def rows(results: Results) -> list[list[str]]:
    """Of the goals for which anything was measured."""
    return [*filter(None, (goal.row(results) for goal in _goals())), *_routing_rows(results), *_host_rows(results)]

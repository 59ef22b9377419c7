"""Results as Markdown."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tools.bench import comparisons, latency, shapes
from tools.bench.cases import experts, routers
from tools.bench.comparisons import PACKED_RANGES, RANGES, Comparison, Outcome
from tools.bench.contenders import LABELS
from tools.bench.results import Results
from tools.bench.workers import Record

# The sections on drawn shapes: their cases, the rows by token count, and those of nvkern against itself.
DRAWS = {
    "draw": (comparisons.DRAWN, comparisons.HEADLINE, comparisons.OWN),
    "portable": (comparisons.PORTABLE_CASES, comparisons.PORTABLE, []),
}
WITH_CANDIDATES = (comparisons.PLANS, comparisons.PORTABLE_PLANS)
# The sections that are one table of means each.
SUMMARIES = {
    "fixed products": comparisons.FIXED_PRODUCTS,
    "grouped": comparisons.GROUPED,
    "swiglu": comparisons.SWIGLU,
    "quantize": comparisons.QUANTIZE,
    "mhc": comparisons.MHC_FUSE,
    "mhc projections": comparisons.MHC_PROJECT,
}


def markdown(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def _figure(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _speed_up(found: Outcome) -> str:
    notes = [f"{found.worst[0]:.2f} at {found.worst[1]}"] if found.ratios else []
    notes += [f"{len(found.ratios)} of {found.planned} shapes"] * (len(found.ratios) < found.planned)
    notes += [f"{found.failures} failed"] * bool(found.failures)
    return (f"**{found.mean:.2f}** " if found.ratios else "") + (f"({'; '.join(notes)})" if notes else "")


def by_tokens(results: Results, rows: Sequence[Comparison], ranges: Mapping[str, tuple[int, int]] = RANGES) -> str:
    body = [
        [each.title, each.against, *(_speed_up(each.within(*bounds).outcome(results)) for bounds in ranges.values())]
        for each in rows
    ]
    return markdown(["Call", "Against", *ranges], body)


def summary(results: Results, rows: Sequence[Comparison]) -> str:
    body = [[each.title, each.against, _speed_up(each.outcome(results))] for each in rows]
    return markdown(["Call", "Against", "Speed-up"], body)


def _beside_linear(results: Results, op: str, shape: tuple) -> str:
    own, peer = (results.best(op, shape, [name]) for name in ("nvkern", "cublas"))
    return f"{_figure(own['us'])} / {_figure(peer['us'])}" if own and peer else ""


def host_time(results: Results) -> str:
    body = [
        [case, *(_beside_linear(results, "host_time", (case, framework)) for framework in ("torch", "cupy"))]
        for case, _ in latency.DECODE_STEPS
    ]
    return markdown(["A repeated call, µs", "torch / `F.linear`", "CuPy / `F.linear`"], body)


def new_count(results: Results) -> str:
    body = []
    for case, _ in latency.server_steps(1):
        own, peer = (results.best("new_count", (case,), [name]) for name in ("nvkern", "cublas"))
        if own and peer:
            times = [f"{_figure(own[key])} / {_figure(peer[key])}" for key in ("us", "mean_us")]
            body.append([case, *times, f"{own['grown_mb']:.1f}"])
    header = ["A new token count, µs", "median / `F.linear`", "mean / `F.linear`", f"MB for {latency.COUNTS} counts"]
    return markdown(header, body)


def first_call(results: Results) -> str:
    body = []
    for case, shape in latency.FIRST_STEPS:
        records = results.at("first_call", (case, *shape))
        if times := {record["options"]["cache"]: _figure(record["ms"]) for record in records}:
            body.append([case, shapes.spell(shape), times.get("cold", ""), times.get("warm", "")])
    return markdown(["A first call, ms", "shape", "empty cache", "warm cache"], body)


def packing(results: Results) -> str:
    body = [
        [shapes.spell(shape), f"{own['us'] / 1e3:.2f}", f"{own['mb']:.1f}", f"{own['extra_mb']:.1f}"]
        for shape in latency.PACKINGS
        if (own := results.best("packing", shape, ["nvkern"]))
    ]
    return markdown(["`PackedWeight`", "ms", "MB of the result", "MB beside it"], body)


def moe_route(results: Results) -> str:
    def cell(*shape: object) -> str:
        return _figure(own["us"]) if (own := results.best("moe_route", shape, ["nvkern"])) else ""

    body = [[model, *(cell(model, m) for m in routers.TOKENS)] for model in routers.ROUTERS]
    return markdown(["`moe_route`, µs", *(f"T = {m}" for m in routers.TOKENS)], body)


def failures(records: Iterable[Record]) -> list[list[str]]:
    """The case, who failed, how often, and the first shape and reason."""
    groups = collections.defaultdict(list)
    for record in records:
        groups[record["op"], LABELS[record["peer"]] if "peer" in record else record["suspect"] or "all"].append(record)
    return [[*key, str(len(each)), shapes.spell(each[0]["shape"]), each[0]["failed"]] for key, each in groups.items()]


def _refusals(results: Results, cases: Sequence[str]) -> str:
    counts = [f"{who} in `{case}`, {count}" for case, who, count, *_ in failures(results.failures()) if case in cases]
    return f"Calls that were refused or wrong, and do not count: {'; '.join(counts)}." if counts else ""


def _origin(machines: Sequence[Record], with_floor: bool) -> str:
    cards = "; ".join(dict.fromkeys(f"{each['card']} with torch {each['torch']}" for each in machines))
    floor = machines[-1].get("floors", {}).get("read") if with_floor else None
    return f"Measured on {cards}." + (
        f" A read took {floor[0]} µs + bytes / {floor[1] / 1e6:.2f} TB/s." if floor else ""
    )


def sections(results: Results) -> Iterator[tuple[str, str]]:
    """The name and text of each section of the page for which the results have anything."""
    for name, (cases, rows, own) in DRAWS.items():
        if machines := results.machines(cases):
            origin = f"{_origin(machines, with_floor=bool(own))} The seed is {results.seed}."
            if candidates := machines[-1]["candidates"]:
                origin += f" The candidates are the default plan and up to {candidates} next best."
            else:  # the default would be held against itself
                rows, own = ([row for row in each if row not in WITH_CANDIDATES] for each in (rows, own))
            parts = [origin, by_tokens(results, rows), summary(results, own) if own else "", _refusals(results, cases)]
            yield name, "\n\n".join(filter(None, parts))
    if machines := results.machines(comparisons.PACKED_CASES):
        parts = [
            f"{_origin(machines, with_floor=False)} The seed is {machines[-1]['seed']}.",
            by_tokens(results, [*comparisons.PACKED, *comparisons.FUSED], PACKED_RANGES),
            _refusals(results, comparisons.PACKED_CASES),
        ]
        yield "packed", "\n\n".join(filter(None, parts))
    if machines := results.machines(comparisons.MOE_CASES):
        origin = f"{_origin(machines, with_floor=True)} The seed is {machines[-1]['seed']}."
        parts = [origin, by_tokens(results, comparisons.MOE, experts.RANGES), _refusals(results, comparisons.MOE_CASES)]
        yield "moe", "\n\n".join(filter(None, parts))
    for name, rows in SUMMARIES.items():
        cases = [selection.case for each in rows for selection in each.selections]
        if machines := results.machines(cases):
            parts = [_origin(machines, with_floor=False), summary(results, rows), _refusals(results, cases)]
            yield name, "\n\n".join(filter(None, parts))
    for table in host_time, new_count, first_call, packing, moe_route:
        if machines := results.machines([table.__name__]):
            yield table.__name__.replace("_", " "), f"{_origin(machines, with_floor=False)}\n\n{table(results)}"

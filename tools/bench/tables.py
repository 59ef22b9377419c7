"""Results as Markdown."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tools.bench import comparisons, latency, shapes
from tools.bench.cases import CASES, experts, routers
from tools.bench.comparisons import PACKED_RANGES, RANGES, Comparison, Outcome
from tools.bench.contenders import LABELS
from tools.bench.results import Results
from tools.bench.workers import Record


class Family(NamedTuple):
    """A section of the page, with one table. It has a column for each range of tokens, or else one for all."""

    rows: Sequence[Comparison]
    ranges: Mapping[str, tuple[int, int]] | None = None

    @property
    def cases(self) -> list[str]:
        return [selection.case for each in self.rows for selection in each.selections]


FAMILIES = {
    "packed": Family([*comparisons.PACKED, *comparisons.FUSED], PACKED_RANGES),
    "moe": Family(comparisons.MOE, experts.RANGES),
    "grouped": Family(comparisons.GROUPED),
    "products": Family([*comparisons.HEADLINE, *comparisons.PORTABLE, *comparisons.OWN], RANGES),
    "fixed products": Family(comparisons.FIXED_PRODUCTS),
    "quantize": Family([*comparisons.SWIGLU, *comparisons.QUANTIZE]),
    "mhc": Family([*comparisons.MHC_FUSE, *comparisons.MHC_PROJECT]),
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


def _table(results: Results, rows: Sequence[Comparison], ranges: Mapping[str, tuple[int, int]] | None) -> str:
    def cells(row: Comparison) -> list[str]:
        parts = [row.within(*bounds) for bounds in ranges.values()] if ranges else [row]
        return [row.title, row.against, *(_speed_up(each.outcome(results)) for each in parts)]

    return markdown(["Call", "Against", *(ranges or ["Speed-up"])], map(cells, rows))


def _span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys([_figure(min(values)), _figure(max(values))]))


def _own(results: Results, op: str, shapes: Iterable[tuple]) -> list[Record]:
    return [own for shape in shapes if (own := results.best(op, shape, ["nvkern"]))]


def _packing(results: Results) -> str:
    if not (found := _own(results, "packing", latency.PACKINGS)):
        return ""
    _, n, k = latency.PACKINGS[0]
    ms, mb = _span([each["us"] / 1e3 for each in found]), max(each["extra_mb"] for each in found)
    return f"Packing a weight of {n} x {k} takes {ms} ms, and {mb:g} MB beside its result."


def _routing(results: Results) -> str:
    times = [each["us"] for each in _own(results, "moe_route", CASES["moe_route"].fixed)]
    subject = f"the routers of {len(routers.ROUTERS)} models and up to {max(routers.TOKENS)} tokens"
    return f"`moe_route` takes {_span(times)} µs for {subject}." if times else ""


def _host_times(results: Results) -> str:
    def share(op: str, *shape: str) -> str:
        own, peer = (results.best(op, shape, [name]) for name in ("nvkern", "cublas"))
        return f"{_figure(own['us'])} ({own['us'] / peer['us']:.2f})" if own and peer else ""

    def first_ms(case: str, shape: tuple) -> list[str]:
        times = {each["options"]["cache"]: _figure(each["ms"]) for each in results.at("first_call", (case, *shape))}
        return [times.get("cold", ""), times.get("warm", "")]

    def cells(case: str, shape: tuple) -> list[str]:
        repeated = [share("host_time", case, framework) for framework in ("torch", "cupy")]
        return [case, *repeated, share("new_count", case), *first_ms(case, shape)]

    header = ["Repeated, torch", "Repeated, CuPy", "New token count", "First, empty cache", "First, warm cache"]
    return markdown(["Call", *header], itertools.starmap(cells, latency.DECODE_STEPS))


def _slowest_first_call(results: Results) -> str:
    records = [each for case, shape in latency.FIRST_STEPS for each in results.at("first_call", (case, *shape))]
    most_ms = max((each["ms"] for each in records), default=0)
    return f"With larger plans too, the longest first call took {most_ms / 1e3:.1f} s." if records else ""


def failures(records: Iterable[Record]) -> list[list[str]]:
    """The case, who failed, how often, and the first shape and reason."""
    groups = collections.defaultdict(list)
    for record in records:
        groups[record["op"], LABELS[record["peer"]] if "peer" in record else record["suspect"] or "all"].append(record)
    return [[*key, str(len(each)), shapes.spell(each[0]["shape"]), each[0]["failed"]] for key, each in groups.items()]


def _refusals(results: Results, cases: Sequence[str]) -> str:
    counts = [f"{who} in `{case}`, {count}" for case, who, count, *_ in failures(results.failures()) if case in cases]
    return f"Calls that were refused or wrong, and do not count: {'; '.join(counts)}." if counts else ""


def _origin(machines: Sequence[Record]) -> str:
    cards = "; ".join(dict.fromkeys(f"{each['card']} with torch {each['torch']}" for each in machines))
    return f"Measured on {cards}."


def sections(results: Results) -> Iterator[tuple[str, str]]:
    """The name and text of each section of the page for which the results have anything."""
    notes = {"packed": _packing(results), "moe": _routing(results)}
    for name, family in FAMILIES.items():
        if not (machines := results.machines(family.cases)):
            continue
        origin, rows = _origin(machines), [row for row in family.rows if row.is_in(results)]
        if any(CASES[case].draw for case in family.cases):
            origin += f" The seed is {results.seed}."
        parts = [_table(results, rows, family.ranges), origin, notes.get(name), _refusals(results, family.cases)]
        yield name, f"{parts[0]}\n\n{' '.join(filter(None, parts[1:]))}"
    if machines := results.machines(["host_time", "new_count", "first_call"]):
        yield "host", f"{_host_times(results)}\n\n{_origin(machines)} {_slowest_first_call(results)}".rstrip()

"""Results as Markdown."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from tools.bench import goals, shapes
from tools.bench.contenders import LABELS
from tools.bench.goals import DENSE_PEERS, FP8_PEERS, POST_PEERS, PRE_PEERS, WEIGHT_PEERS, fp8_rows, rows
from tools.bench.results import Results, Selection
from tools.bench.workers import Record

PRODUCT = ("m", "n", "k", "dtype")
# A title, what it shows, and the parts of a shape that make its columns.
TABLES: list[tuple[str, Selection, tuple[str, ...]]] = [
    ("MXFP8 layer, decode", Selection("mxfp8_linear", rows(1, 64), WEIGHT_PEERS, {"pdl": None}), ("m",)),
    ("MXFP8 layer, prefill", Selection("mxfp8_linear", rows(65), WEIGHT_PEERS, {"pdl": None}), ("m",)),
    (
        "Dense tgv, decode, with PDL and `constant_b`",
        Selection("linear", rows(1, 64), DENSE_PEERS, {"pdl": True}),
        ("m",),
    ),
    ("Dense tgv, prefill", Selection("linear", rows(65), DENSE_PEERS), ("m",)),
    ("Block-scaled tgv, with PDL and `constant_b`", Selection("tgv_block"), ("n", "k")),
    ("`scaled_addmm`, decode", Selection("scaled_addmm", rows(1, 64), FP8_PEERS, {"fast": False}), ("m",)),
    ("`scaled_addmm`, FP8", Selection("scaled_addmm", fp8_rows(65), FP8_PEERS), PRODUCT),
    ("`scaled_addmm`, MX and NVFP4", Selection("scaled_addmm", goals.is_block_cube, ["cublas_bf16"]), ("recipe",)),
    ("`scaled_mm`", Selection("scaled_mm", peers=FP8_PEERS), PRODUCT),
    ("SwiGLU (Humming takes no `prob`)", Selection("swiglu_quant", peers=["tile_kernels", "humming"]), ("m", "k")),
    ("`quantize`", Selection("quantize"), ("m", "k")),
    ("`mhc_pre_big_fuse`", Selection("mhc_pre_big_fuse", peers=PRE_PEERS), ("m",)),
    ("`mhc_pre_big_fuse_with_prenorm`", Selection("mhc_prenorm", peers=["flashinfer"]), ("m",)),
    ("`mhc_post`", Selection("mhc_post", peers=POST_PEERS), ("m",)),
    ("`mhc_pre` (the peers apply no norm)", Selection("mhc_pre", peers=["sequence"]), ("m",)),
    ("`mhc_fused_post_pre` (the peers apply no norm)", Selection("mhc_fused_post_pre", peers=["sequence"]), ("m",)),
]
SHORT_NAMES = {"m": "M", "n": "N", "k": "K", "hidden": "H"}


def markdown(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def _figure(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def goal_table(results: Results) -> str:
    body = []
    for each in goals.outcomes(results):
        figures = [f"{each.mean:.3f}", f"{each.worst[0]:.3f} ({each.worst[1]})"] if each.ratios else ["", ""]
        body.append([each.title, each.goal, *figures, "met" if each.verdict == "met" else f"**{each.verdict}**"])
    return markdown(["case", "goal", "geometric mean", "worst shape", "result"], body)


def _cell(own: Record, peer: Record | None, with_floor: bool) -> str:
    if "failed" in own:
        return "**failed**"
    text = _figure(own["us"]) + (f" / {_figure(peer['us'])}" if peer else "")
    text = f"**{text}**" if peer and peer["us"] < own["us"] else text
    return text + (f" ({_figure(own['floor_us'])})" if with_floor else "")


def _label(parts: dict) -> str:
    """Sizes with their names, words as they are, and options where they are on."""
    named = [
        name if value is True else value if isinstance(value, str) else f"{SHORT_NAMES.get(name, name)}={value}"
        for name, value in parts.items()
        if value not in (False, None, "bfloat16")
    ]
    return " ".join(named)


def time_table(results: Results, selection: Selection, across: Sequence[str]) -> str | None:
    cells: dict[str, dict[str, str]] = collections.defaultdict(dict)
    winners: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for own, peer in selection.pairs(results):
        parts = shapes.named(selection.case, own["shape"])
        options = {name: value for name, value in own["options"].items() if name not in selection.own}
        row = _label({name: value for name, value in parts.items() if name not in across} | options)
        is_bound_by_math = "n" in parts and parts["m"] > 64
        cells[row][_label({name: parts[name] for name in across})] = _cell(own, peer, not is_bound_by_math)
        winners[row] |= {LABELS[peer["peer"]]: None} if peer else {}
    if not cells:
        return None
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    body = [[row, *(cells[row].get(column, "") for column in columns), ", ".join(winners[row])] for row in cells]
    width = len(columns) + 1 + bool(selection.peers)
    return markdown(["", *columns, "best peers"][:width], [row[:width] for row in body])


def host_time_table(results: Results) -> str | None:
    body = []
    for case, _ in shapes.DECODE_STEPS:
        row = []
        for framework in "torch", "cupy":
            own, peer = (results.best("host_time", (case, framework), [name]) for name in ("nvkern", "cublas"))
            row.append(_cell(own, peer, with_floor=False) if own else "")
        body.append([case, *row])
    return (
        markdown(["", "torch / `F.linear`", "CuPy / `F.linear`"], body) if any(any(row[1:]) for row in body) else None
    )


def first_call_table(results: Results) -> str | None:
    body = []
    for case, shape in shapes.FIRST_STEPS:
        records = results.at("first_call", (case, *shape))
        if times := {record["options"]["cache"]: _figure(record["ms"]) for record in records}:
            body.append([case, shapes.spell(shape), times.get("cold", ""), times.get("warm", "")])
    return markdown(["", "shape", "empty cache", "warm cache"], body) if body else None


def failure_table(results: Results) -> str | None:
    groups = collections.defaultdict(list)
    for record in results.failures():
        groups[record["op"], LABELS[record["peer"]]].append(record)
    body = [[*key, str(len(records)), shapes.spell(records[0]["shape"])] for key, records in groups.items()]
    return markdown(["case", "who", "calls", "first shape"], body) if body else None


def _sections(results: Results) -> Iterator[tuple[str, str | None]]:
    yield "Goals", goal_table(results)
    for title, selection, across in TABLES:
        yield title, time_table(results, selection, across)
    yield "Host time of an eager call", host_time_table(results)
    yield "First call, in milliseconds", first_call_table(results)
    yield "Calls that were refused or wrong", failure_table(results)


def page(results: Results) -> str:
    machines = "; ".join(f"{each['card']} with torch {each['torch']}" for each in results.machines)
    legend = (
        f"Measured on: {machines}. Times are microseconds a call: nvkern / the best peer (the memory floor). "
        "**Bold** marks a missed goal, or a shape where a peer is faster. "
        f"A speed-up is met if the mean reaches it and no shape falls under {goals.LEAST_SPEED_UP}x."
    )
    return "\n\n".join([legend, *(f"### {title}\n\n{table}" for title, table in _sections(results) if table)])

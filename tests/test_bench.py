"""The benchmark, on the host: its problems against nvkern's references, its supervisor, and its report."""

import contextlib
import inspect
import json
import os
import time

import pytest
import torch

from nvkern import dispatch
from nvkern.runtime import cache
from nvkern.runtime.gpu import TYPICAL
from tools.bench import candidates, contest, goals, latency, plans, plot, problems, report, shapes, tables, timing
from tools.bench.contenders import CONTENDERS, LABELS, Contender
from tools.bench.results import Results
from tools.bench.workers import Worker, is_ruled_out, supervise

MNK = (3, 128, 512)
SMALL_STEPS = [
    ("linear", MNK),
    ("mxfp8_linear", MNK),
    *(("tgv_block", (name, *MNK)) for name in shapes.BLOCK_FORMATS),
    *(("scaled_addmm", (name, *MNK, "bfloat16")) for name in shapes.FP8_RECIPES + shapes.BLOCK_FORMATS),
    *(("scaled_mm", (name, *MNK, "float32")) for name in shapes.FP8_RECIPES),
    ("swiglu_quant", (3, 512)),
    *(("quantize", (name, 64, 256)) for name in shapes.QUANTIZE_FORMATS),
    *(("mhc_pre_big_fuse", (3, 64, splits)) for splits in (1, 8)),
    *((case, (3, 64)) for case in ("mhc_prenorm", "mhc_post", "mhc_pre", "mhc_fused_post_pre")),
]


class HostTimer(timing.Timer):
    """Runs what the real one would capture, and gives each graph its place as its time."""

    device = "cpu"

    def __init__(self):
        self.card = "none"

    def synchronize(self):
        pass

    def tidy(self):
        pass

    def capture(self, calls, expected_us, replay_us=0):
        return calls[-1]()

    def times_us(self, graphs, replays):
        return list(range(1, len(graphs) + 1))


@pytest.fixture
def on_host(monkeypatch):
    monkeypatch.setattr(timing, "Timer", HostTimer)
    monkeypatch.setattr(problems, "MAX_COPIES", 2)


def measured(records):
    return [record for record in records if "op" in record]


@pytest.mark.parametrize("step", SMALL_STEPS, ids=lambda step: f"{step[0]}-{shapes.spell(step[1])}")
def test_nvkern_agrees_with_each_problems_formula(on_host, step):
    records = measured(contest.time_all([step], ["nvkern"], 0, []))
    assert [record.get("failed") for record in records] == [None] * len(contest.entries(step, ["nvkern"])) != []


def test_every_case_has_a_problem_a_call_and_a_label():
    assert set(shapes.CASES) == set(problems.BUILDERS) == {case for case, name in CONTENDERS if name == "nvkern"}
    assert {name for _, name in CONTENDERS} == set(LABELS)
    assert all(contest.entries(step, ["nvkern"]) for step in shapes.select(shapes.CASES, []))


def test_every_peer_takes_its_problems_operands(on_host):
    for (case, _), contender in CONTENDERS.items():
        if shape := dict(SMALL_STEPS).get(case):
            inspect.signature(contender.bind).bind(**problems.build(case, shape, "cpu").operands, **contender.choices)


def test_a_wrong_or_refusing_peer_costs_only_its_own_time(on_host, monkeypatch):
    binds = {
        "wrong": lambda x, w, bias: lambda: x @ w.T,
        "nan": lambda x, w, bias: lambda: (x @ w.T + bias) * torch.nan,
    }
    for name, bind in (binds | {"refusing": lambda **_: 1 / 0}).items():
        monkeypatch.setitem(CONTENDERS, ("linear", name), Contender("linear", name, bind, (), {}, lambda _: True))
    records = measured(contest.time_all([("linear", MNK)], ["wrong", "nan", "refusing", "cublas"], 0, []))
    outcomes = {record["peer"]: record.get("us") or record["failed"][:12] for record in records}
    assert outcomes == {"cublas": 1, "wrong": "wrong result", "nan": "wrong result", "refusing": "ZeroDivision"}


def test_rotation_copies_a_weight_once_for_all_its_shapes(on_host):
    first, second = (problems.build("linear", (m, 128, 256), "cpu").rotation() for m in (1, 2))
    assert first[0]["w"] is second[0]["w"] and first[0]["w"].data_ptr() != first[1]["w"].data_ptr()
    assert first[0]["x"] is first[1]["x"]


def test_latencies_cover_the_five_ops(on_host, monkeypatch):
    monkeypatch.setattr(latency, "DECODE_STEPS", [("mhc_post", (1, 64)), ("linear", MNK)])
    monkeypatch.setattr(latency.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(HostTimer, "host_us", lambda self, calls: [len(call()) for call in calls])
    table = tables.host_time_table(Results([*latency.host_times()]))
    assert "| mhc_post | 1.00 / 3.00 |" in table and "| linear | 3.00 / 3.00 |" in table


def test_each_first_call_has_a_cache_of_its_own(on_host, monkeypatch, tmp_path):
    folders, steps = [], [("mhc_post", (1, 64)), ("linear", MNK)]
    monkeypatch.setattr(latency, "FIRST_STEPS", steps)
    monkeypatch.setattr(shapes, "FIRST_STEPS", steps)
    monkeypatch.setattr(latency, "_bind", lambda step, operands: lambda: folders.append(cache.folder()))
    table = tables.first_call_table(Results([*latency.first_calls("cold", str(tmp_path))]))
    assert folders == [tmp_path / "0", tmp_path / "1"]
    assert "| mhc_post | 1,64 |" in table


@pytest.fixture
def planning_on_host(on_host, monkeypatch):
    """Host calls select a plan, as they would on an H100. Gives the plans that were selected."""
    selected, usual = [], dispatch.Prepared.__init__

    def prepare(self, *args):
        usual(self, *args)
        selected.append(dispatch.select_plan(self.signature, self.checked, TYPICAL["sm_90a"]))

    monkeypatch.setattr(dispatch.Prepared, "__init__", prepare)
    monkeypatch.setattr(candidates, "_compile", lambda *_: iter(()))
    return selected


def test_the_sweep_runs_each_candidate_and_filters_them(planning_on_host):
    steps = [("swiglu_quant", (3, 512))]
    records = measured(candidates.sweep(steps, {}, 1, 0, []))
    assert len(records) > 1 and [record["default"] for record in records] == [True] + [False] * (len(records) - 1)
    assert [dict(plan.config) for plan in planning_on_host] == [record["config"] for record in records]
    assert plans.summary(records).startswith("swiglu_quant 3,512: floor 1.7 | default 1 [")

    key, value = next(pair for pair in records[1]["config"].items() if pair not in records[0]["config"].items())
    kept = measured(candidates.sweep(steps, {key: [str(value)]}, 1, 0, []))
    assert kept[0]["default"] and {record["config"][key] for record in kept[1:]} == {value}


@pytest.mark.gpu
def test_the_real_timer_times_a_problem():
    with contextlib.closing(Worker()) as worker:  # the timer changes its process's stream
        arguments = {"steps": [("linear", MNK)], "names": ["nvkern", "cublas"]}
        records = measured(supervise(worker, {}, "tools.bench.contest:time_all", arguments, 60, float("inf")))
    assert len(records) == 3 and all(record["us"] > 0 for record in records)


def test_shapes_are_picked_by_pattern_or_given_outright():
    picked = shapes.select(["linear", "mhc_post"], ["8-16,1024,*", "5,64"])
    assert picked == [("linear", (8, 1024, 7168)), ("linear", (16, 1024, 7168)), ("mhc_post", (5, 64))]
    for bad in "1,2", "a,b,c", "7,*,*":
        with pytest.raises(ValueError, match="fits none"):
            shapes.select(["linear"], [bad])


TASK = """
import os, time
from tools.bench.workers import is_ruled_out

def task(steps, first, losses, fault):
    for index in range(first, len(steps)):
        for suspect in "bad", "good":
            if not is_ruled_out(losses, index, suspect):
                yield {"at": [index, suspect]}
                print("noise")
                if suspect == "bad":
                    os._exit(3) if fault == "crash" else time.sleep(600)
                yield {"done": index}
"""


def supervised(tmp_path, fault, steps, patience, deadline=float("inf")):
    (tmp_path / "faulty.py").write_text(TASK)
    environment = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    arguments = {"steps": [("case", [step]) for step in range(steps)], "fault": fault}
    return list(supervise(Worker(environment, preload=()), environment, "faulty:task", arguments, patience, deadline))


def test_a_crash_costs_only_its_suspect(tmp_path):
    records = supervised(tmp_path, "crash", 3, 60)
    assert [record.get("done", record.get("suspect")) for record in records] == ["bad", 0, "bad", 1, 2]
    assert "status 3" in records[0]["failed"]
    assert is_ruled_out([[0, None], [1, None]], 1, None) and not is_ruled_out([[0, None], [1, None]], 2, None)


def test_a_hang_costs_only_its_suspect(tmp_path):
    lost, done = supervised(tmp_path, "hang", 1, 2)
    assert lost["failed"] == "no answer for 2 s" and done == {"done": 0}


def test_a_run_ends_at_its_deadline(tmp_path):
    assert supervised(tmp_path, "hang", 2, 600, time.monotonic()) == [{"stopped": "out of time", "steps_left": 2}]


def line(op, shape, peer, us, **options):
    return {"op": op, "shape": list(shape), "peer": peer, "options": options, "floor_us": 10, "us": us}


def outcome(records, title, goal):
    return next(each for each in goals.outcomes(Results(records)) if (each.title, each.goal) == (title, goal))


def post_lines(own_times):
    records = [{"card": "A card", "torch": "2"}]
    for shape, us in zip(shapes.STREAMS, own_times, strict=False):
        records += [
            line("mhc_post", shape, *each) for each in [("nvkern", us), ("flashinfer", 12), ("torch_compile", 20)]
        ]
    return records


@pytest.mark.parametrize(
    ("own_times", "mean", "worst", "verdict"),
    [
        ([10] * 10, 1.2, 1.2, "met"),
        ([12] * 10, 1, 1, "missed"),
        ([24, 3] * 5, 2**0.5, 0.5, "met in the mean only"),
        ([10], 1.2, 1.2, "met (1 of 10 shapes)"),
    ],
)
def test_a_goal_is_held_against_the_best_peer(own_times, mean, worst, verdict):
    found = outcome(post_lines(own_times), "`mhc_post`", "≥ 1.03x best peer")
    assert (found.mean, found.worst[0], found.verdict) == (pytest.approx(mean), pytest.approx(worst), verdict)


def test_a_failed_call_never_meets_a_goal():
    failed = {"op": "mhc_post", "shape": [1, 4096], "peer": "nvkern", "options": {}, "failed": "wrong result"}
    assert outcome([*post_lines([10] * 10), failed], "`mhc_post`", "≥ 1.03x best peer").verdict == "1 failed"


def test_peers_are_compared_at_the_same_accuracy_and_pdl_setting():
    shape = ("row", *shapes.CUBE, "bfloat16")
    times = [("nvkern", 10, False), ("nvkern", 8, True), ("torch", 20, False), ("torch", 4, True)]
    records = [line("scaled_mm", shape, peer, us, fast=fast) for peer, us, fast in times]
    assert [ratio for ratio, _ in outcome(records, "`scaled_mm`, M ≥ 128", "≥ 0.97x best peer").ratios] == [2, 0.5]

    times = [("nvkern", 10, False), ("deep_gemm", 30, False), ("deep_gemm", 5, True)]
    records = [line("linear", (1, 4096, 4096), peer, us, pdl=pdl) for peer, us, pdl in times]
    assert outcome(records, "dense tgv, M ≤ 64", "≥ 1x best peer without PDL").mean == pytest.approx(3)


def test_a_cliff_is_found_between_any_two_row_counts():
    records = [line("m_sweep", ("linear", m), "nvkern", us) for m, us in [(1, 5), (2, 12), (3, 11), (4, 10), (5, 30)]]
    assert outcome(records, "products, M from 1 to 8192", "≤ 1.1x any larger M").worst == (1.2, "linear, 2 over 4")


def test_the_report_marks_losses_and_keeps_written_text(tmp_path, monkeypatch):
    records = post_lines([24, 6])
    results, page, picture = (tmp_path / name for name in ("results.jsonl", "page.md", "plot.png"))
    results.write_text("\n".join(map(json.dumps, records)))
    page.write_text(f"before\n{report.START}\nstale\n{report.END}\nafter\n")
    monkeypatch.setattr("sys.argv", ["report", str(results), "--page", str(page), "--plot", str(picture)])
    report.main()
    text = page.read_text(encoding="utf-8")
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "| H=4096 | **24.0 / 12.0** (10.0) | 6.00 / 12.0 (10.0) | FlashInfer |" in text
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert plot.curves(Results(records), plot.PANELS["mhc_post"])["nvkern"] == pytest.approx({1: 2.4, 16: 0.6})
    with pytest.raises(ValueError, match="once"):
        report.splice(f"{report.END} written {report.START}", "new")


def test_the_report_names_a_line_that_is_no_record(tmp_path):
    (path := tmp_path / "results.jsonl").write_text('{"card": "A card"}\n12 s  linear\n')
    with pytest.raises(ValueError, match="line 2 of"):
        report.read(path)

"""The benchmark's goals, tables and plots, from made-up times."""

import json

import pytest

from tools.bench import comparisons, contest, floors, goals, plot, report, tables
from tools.bench.cases import CASES, mhc, scaled
from tools.bench.contenders import LABELS
from tools.bench.layers import PUBLISHED_SEED, TUNING_SEED
from tools.bench.results import Results
from tools.bench.workers import ROOT

FLOORS = {"read": floors.Floor(1.5, 3e6), "mixed": floors.Floor(1.7, 3e6)}


def line(op, shape, peer, us, **options):
    return {"op": op, "shape": list(shape), "peer": peer, "options": options, "floor_us": 10, "us": us}


def machine(run=1, card="A card"):
    return {"card": card, "torch": "2", "run": run, "seed": PUBLISHED_SEED, "candidates": 2, "floors": FLOORS}


def post_lines(own_times):
    records = [machine()]
    for shape, us in zip(mhc.STREAMS, own_times, strict=False):
        records += [
            line("mhc_post", shape, *each) for each in [("nvkern", us), ("flashinfer", 12), ("torch_compile", 20)]
        ]
    return records


@pytest.mark.parametrize(
    ("own_times", "expected"),
    [
        ([10] * 10, ["met", "1.200", "1.200", "10 of 10"]),
        ([12] * 10, ["MISSED", "1.000", "1.000", "10 of 10"]),
        ([24, 3] * 5, ["MEAN ONLY", "1.414", "0.500", "10 of 10"]),
        ([10], ["met", "1.200", "1.200", "1 of 10"]),
    ],
)
def test_a_goal_is_held_against_the_best_peer(own_times, expected):
    ((verdict, _, _, mean, worst, calls),) = goals.rows(Results(post_lines(own_times)))
    assert [verdict, mean, worst.split()[0], calls] == expected


def test_a_failed_call_never_meets_a_goal():
    failed = {"op": "mhc_post", "shape": [1, 4096], "peer": "nvkern", "options": {}, "failed": "wrong result"}
    assert goals.rows(Results([*post_lines([10] * 10), failed]))[0][0] == "1 FAILED"


def dense_lines():
    calls = [("nvkern", 10, {}), ("nvkern", 12, {"pdl": False}), ("nvkern", 16, {"pdl": True, "constant_b": True})]
    calls += [("nvkern", 20, {"invariant": True}), ("candidate", 9, {"tile": 1}), ("candidate", 11, {"tile": 2})]
    calls += [("cublas", 40, {}), ("deep_gemm", 32, {"pdl": False}), ("deep_gemm", 30, {"pdl": True})]
    every = CASES["linear"].shapes(PUBLISHED_SEED)
    return [machine(2, "B card"), *(line("linear", shape, who, us, **how) for shape in every for who, us, how in calls)]


def test_each_call_is_held_against_the_right_other():
    results = Results(dense_lines())
    rows = [comparisons.DENSE, comparisons.DENSE_EARLY, *comparisons.OWN]
    assert [each.outcome(results).mean for each in rows] == pytest.approx([3, 1.875, 0.9, 0.5, 1.2, 0.625])


def test_the_portable_goals_and_section_take_each_peers_best_setting():
    records = [machine()]
    for case, peer in zip(comparisons.PORTABLE_CASES, ["triton", "marlin"], strict=True):
        calls = [("nvkern", 10, {}), ("candidate", 9, {"x": 1}), (peer, 12, {"x": 1}), (peer, 20, {"x": 2})]
        every = CASES[case].shapes(PUBLISHED_SEED)
        records += [line(case, shape, who, us, **how) for shape in every for who, us, how in calls]
    results = Results(records)
    assert [(row[0], row[3]) for row in goals.rows(results)] == [(each, "1.200") for each in ("met", "MISSED", "met")]
    ((name, text),) = tables.sections(results)
    assert (name, text.count("**1.20**"), text.count("**0.90**")) == ("products", 6, 4)


def test_a_run_without_candidates_says_nothing_of_them():
    records = [machine() | {"candidates": 0}, *every_line(["linear", *comparisons.PORTABLE_CASES])]
    ((_, text),) = tables.sections(Results(records))
    assert "`tgv_gemm`" in text and "candidate" not in text + str(goals.rows(Results(records)))


def test_the_baseline_is_held_against_the_same_options():
    calls = [("nvkern", 10, {}), ("baseline", 20, {}), ("nvkern", 10, scaled.FAST), ("baseline", 5, scaled.FAST)]
    records = [line("addmm_fixed", ("row", 1, 4096, 4096, "bfloat16"), who, us, **how) for who, us, how in calls]
    assert [row[3:] for row in goals.rows(Results(records))] == [["1.000", "0.500 at row 1x4096x4096", "2 of 18"]]


def test_calls_of_different_runs_are_never_compared():
    results = Results([*post_lines([6, 6]), machine(run=2), line("mhc_post", mhc.STREAMS[0], "nvkern", 1)])
    assert comparisons.MHC_FUSE[2].outcome(results).ratios == [(2, "16x4096")]


def test_the_report_rewrites_only_what_was_measured_and_prints_the_goals(tmp_path, monkeypatch, capsys):
    results, page, picture = (tmp_path / name for name in ("results.jsonl", "page.md", "products.png"))
    page.write_text("before\n{}\nstale\n{}\nafter\n".format(*report.markers("products")))
    monkeypatch.setattr("sys.argv", ["report", str(results), "--page", str(page)])
    for records in post_lines([24, 6]), dense_lines():
        results.write_text("\n".join(map(json.dumps, records)))
        report.main()
    before, _, after = page.read_text(encoding="utf-8").partition("\nafter\n")
    assert before.startswith("before\n") and "stale" not in before and "Measured on B card" in before
    assert before.count("**3.00** (3.00 at ") == len(comparisons.RANGES)
    assert "Measured on A card" in after and "| **1.00** (0.50 at 1x4096; 2 of 10 shapes) |" in after
    assert "MISSED" in capsys.readouterr().out and "MISSED" not in before + after
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert {ratio for _, ratio in plot.points(Results(records), comparisons.DENSE)} == {3}
    with pytest.raises(ValueError, match="once"):
        report.splice("{1} written {0}".format(*report.markers("draw")), "draw", "new")


def every_line(cases):
    """nvkern's default call takes 10 and its other calls 11. The peers take 12."""
    return [
        line(case, shape, who, 10 + bool(entry.options) if who == "nvkern" else 12, **entry.options)
        for case in cases
        for shape in CASES[case].shapes(PUBLISHED_SEED)
        for who in sorted(set(LABELS) - {"baseline"})
        for entry in contest.entries((case, shape), [who])
    ]


@pytest.mark.parametrize("seed", [TUNING_SEED, PUBLISHED_SEED])
def test_each_packed_goal_has_enough_shapes(seed):
    results = Results([])
    results.seed = seed
    rows = [each.within(*bounds) for each in comparisons.PACKED_4_BIT for bounds in comparisons.PACKED_RANGES.values()]
    assert all(each.outcome(results).planned >= 7 for each in [*rows, *comparisons.PACKED, *comparisons.FUSED])


def test_packed_results_rewrite_only_their_own_section_and_plot(tmp_path, monkeypatch):
    records = [machine(), *every_line(comparisons.PACKED_CASES)]
    results, page = tmp_path / "results.jsonl", tmp_path / "page.md"
    results.write_text("\n".join(map(json.dumps, records)))
    page.write_text(before := (ROOT / "docs" / "performance.md").read_text(encoding="utf-8"), encoding="utf-8")
    monkeypatch.setattr("sys.argv", ["report", str(results), "--page", str(page)])
    report.main()
    after = page.read_text(encoding="utf-8")
    assert after != before and report.splice(after, "packed", "") == report.splice(before, "packed", "")
    assert [path.name for path in tmp_path.glob("*.png")] == ["packed.png"] and "(packed.png)" in after
    assert [row[3] for row in goals.rows(Results(records))] == ["1.200"] * 17 + ["0.909"] * 2


@pytest.mark.parametrize("section", plot.BY_SECTION)
def test_every_line_of_a_plot_has_points(section):
    rows = [each for panel in plot.BY_SECTION[section].values() for each in panel]
    results = Results([machine(), *every_line({selection.case for each in rows for selection in each.selections})])
    assert section in dict(tables.sections(results)) and all(plot.BY_SECTION[section].values())
    assert all(plot.points(results, each) for each in rows)


def test_the_experts_goals_are_pooled_and_spare_a_shape_at_the_floor():
    records = [machine(), *every_line([*comparisons.MOE_CASES, *comparisons.GROUPED_CASES, "moe_route"])]
    results = Results(records)
    assert [row[5] for row in goals.rows(results)] == ["24 of 24", "24 of 24", "30 of 30", "12 of 12", "18 of 18", "15"]
    assert list(dict(tables.sections(results))) == ["moe", "grouped"]

    goal = goals.Goal(comparisons.PORTABLE_MOE, 1, 1.3, spares_the_floor=True)
    assert goal.row(results)[0] == "met"
    assert goal.row(Results(each | {"floor_us": 9} for each in records))[0] == "MEAN ONLY"


def test_the_page_has_every_section_as_the_published_results_give_it():
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    results = Results(report.read(ROOT / "docs" / "results" / "kernels.jsonl"))
    sections = dict(tables.sections(results))
    assert list(sections) == [*tables.FAMILIES, "host"]
    assert [name for name, text in sections.items() if f"{report.markers(name)[0]}\n\n{text}" not in page] == []
    assert len({each["card"] for each in results.machines(list(CASES))}) == 1


def test_the_report_names_a_line_that_is_no_record(tmp_path):
    (path := tmp_path / "results.jsonl").write_text('{"card": "A card"}\n12 s  linear\n')
    with pytest.raises(ValueError, match="line 2 of"):
        report.read(path)

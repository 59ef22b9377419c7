"""The benchmark, on the host: its problems against nvkern's references, and its supervisor."""

import collections
import contextlib
import inspect
import json
import os
import re
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import nvkern
from nvkern.core import preparation
from nvkern.runtime import cache
from nvkern.runtime.gpu import TYPICAL
from tools.bench import (
    cases,
    comparisons,
    contest,
    floors,
    goals,
    internals,
    latency,
    measure,
    plans,
    pools,
    problems,
    report,
    shapes,
    tables,
    timing,
)
from tools.bench.cases import CASES, experts, packed, portable, products, quant, routers, scaled
from tools.bench.contenders import BASELINE_MODULE, CONTENDERS, LABELS, Contender
from tools.bench.layers import EXPERTS, PUBLISHED_SEED, TUNING_SEED
from tools.bench.results import Results
from tools.bench.workers import ROOT, Worker, is_ruled_out, supervise

MNK = (3, 128, 512)
SMALL_STEPS = [
    *((case, MNK) for case in ("linear", "linear_fixed", "mxfp8_linear", "mxfp8_decode", "mxfp8_prefill")),
    *((case, MNK) for case in comparisons.PORTABLE_CASES),
    *(("tgv_block", (name, *MNK)) for name in products.BLOCK_FORMATS),
    *(("addmm_block", (name, *MNK, "bfloat16")) for name in products.BLOCK_FORMATS),
    *(("addmm_fixed", (name, *MNK, "float32")) for name in scaled.FP8_RECIPES),
    ("scaled_mm", ("tensor", 3, 48, 80, "bfloat16")),
    ("scaled_mm", ("row", 5, 48, 80, "bfloat16")),
    ("scaled_addmm", (scaled.BLOCKS, 3, 256, 384, "bfloat16")),
    *((case, MNK) for case in comparisons.PACKED_CASES if case != "packed_fused"),
    ("packed_fused", ("int4", *MNK)),
    *((case, ("tiny", "skewed", 3)) for case in comparisons.MOE_CASES),
    *((case, (3, 9, 128, 256)) for case in comparisons.GROUPED_CASES),
    *(("moe_route", (model, 3)) for model in routers.ROUTERS),
    ("swiglu_quant", (3, 512)),
    *(("quantize", (name, 64, 256)) for name in quant.FORMATS),
    *(("quantize_transposed", (name, 64, 256)) for name in ("fp8_row", "int4", "uint4")),
    ("gradient_step", (250, 32, 48)),
    *(("mhc_pre_big_fuse", (3, 64, splits)) for splits in (1, 8)),
    *((case, (3, 64)) for case in ("mhc_prenorm", "mhc_post", "mhc_pre", "mhc_fused_post_pre")),
]
FLOORS = {"read": floors.Floor(1.5, 3e6), "mixed": floors.Floor(1.7, 3e6)}


class HostTimer(timing.Timer):
    """Runs what the real one would capture, and gives each graph its place as its time."""

    device = "cpu"

    def __init__(self):
        self.description = {"card": "none", "torch": "2"}

    def synchronize(self):
        pass

    def tidy(self):
        pass

    def capture(self, calls, count):
        return calls[-1]()

    def times_us(self, graphs, replays):
        return list(range(1, len(graphs) + 1))


@pytest.fixture
def on_host(monkeypatch):
    monkeypatch.setattr(timing, "Timer", HostTimer)
    monkeypatch.setattr(problems, "MAX_CALLS", 2)
    monkeypatch.setattr(pools, "ROTATION_BYTES", 2**18)
    monkeypatch.setattr(floors, "measure", lambda timer: FLOORS)
    monkeypatch.setitem(EXPERTS, "tiny", (16, 4, 256, 128))
    device = SimpleNamespace(gpu=TYPICAL["sm_90a"])
    monkeypatch.setattr(internals, "get_device", lambda index: device)


def measured(records):
    return [record for record in records if "op" in record]


def timed(steps, names, candidates=0):
    return measured(contest.time_all(steps, names, candidates, 0, []))


@pytest.mark.parametrize("step", SMALL_STEPS, ids=lambda step: f"{step[0]}-{shapes.spell(step[1])}")
def test_nvkern_agrees_with_each_problems_formula(on_host, monkeypatch, step):
    monkeypatch.setattr(products, "SAMPLE_ROWS", 2)
    monkeypatch.setattr(products, "SAMPLE_COLUMNS", 40)
    records = timed([step], ["nvkern"])
    assert [record.get("failed") for record in records] == [None] * len(contest.entries(step, ["nvkern"])) != []


def test_every_case_has_a_call_a_label_and_a_test():
    assert set(CASES) == {case for case, name in CONTENDERS if name == "nvkern"} == set(dict(SMALL_STEPS))
    assert {name for _, name in CONTENDERS} == set(LABELS) - {"candidate"}


def test_every_peer_takes_its_problems_operands(on_host):
    for (case, _), contender in CONTENDERS.items():
        operands = cases.build(case, dict(SMALL_STEPS)[case], "cpu").operands
        options = {name: value for name, value in contender.variants[-1].items() if name != "invariant"}
        inspect.signature(contender.bind).bind(**operands, **options)


def test_the_peers_that_run_on_the_host_agree(on_host):
    steps = [("linear", MNK), ("mxfp8_linear", MNK), ("addmm_block", ("nvfp4", 65, 128, 256, "bfloat16"))]
    steps += [(case, ("tensor", *MNK, "bfloat16")) for case in ("scaled_mm", "scaled_addmm")]
    assert [record.get("failed") for record in timed(steps, ["cublas", "cublas_bf16", "torch"])] == [None] * 5


def test_cublas_multiplies_by_each_packed_format(on_host):
    records = timed([(f"packed_{name}", MNK) for name in packed.FORMATS], ["cublas_bf16"])
    assert [record.get("failed") for record in records] == [None] * 6


def test_each_call_reads_a_weight_of_its_own_whoever_packs_it(on_host):
    rotation = cases.build("packed_int4", MNK, "cpu").rotation()
    own, dense = (
        [CONTENDERS["packed_int4", name].call(operands, {}).args[1] for operands in rotation]
        for name in ("nvkern", "cublas_bf16")
    )
    assert own[0] is not own[1] and dense[0].data_ptr() != dense[1].data_ptr() and torch.equal(*dense)


def test_a_fused_call_is_wrong_without_what_it_fuses(on_host):
    problem = cases.build("packed_fused", ("mxfp4", *MNK), "cpu")
    plain = CONTENDERS["packed_fused", "nvkern"].call(problem.operands, {})
    assert ["failed" in problem.check(plain, each) for each in ({}, packed.GATED, packed.ADDED)] == [False, True, True]


def test_packing_is_timed_and_weighed(on_host, monkeypatch):
    monkeypatch.setattr(latency, "PACKINGS", [("nvfp4", 128, 512), ("uint4", 128, 512)])
    monkeypatch.setattr(HostTimer, "wall_us", lambda self, call: 250)
    monkeypatch.setattr(HostTimer, "peak_bytes", lambda self, call: call().nbytes + 2e6)
    results = Results(json.loads(json.dumps(list(latency.packings()))))
    assert tables._packing(results) == "Packing a weight of 128 x 512 takes 0.25 ms, and 2 MB beside its result."
    assert [row[0] for row in goals.rows(results)] == ["met", "MISSED"]


def test_torch_multiplies_ragged_groups(on_host):
    assert [record.get("failed") for record in timed([("grouped_bf16", (5, 7, 32, 64))], ["torch"])] == [None]


def test_a_result_is_checked_once_it_is_finished(on_host):
    problem = cases.build("linear", MNK, "cpu")
    right = CONTENDERS["linear", "cublas"].call(problem.operands, {})
    out = right().flip(0)
    assert "failed" not in problem.check(
        lambda: problems.Unfinished(out.copy_(right().flip(0)), lambda: out.flip(0)), {}
    )
    assert "failed" in problem.check(lambda: problems.Unfinished(out, lambda: out.flip(0)), {})


def test_each_call_of_a_layer_reads_other_experts(on_host):
    first, second = (
        set(each["ids"].flatten().tolist()) for each in cases.build("moe_int4", ("tiny", "even", 1), "cpu").rotation()
    )
    assert len(first) == len(second) == 4 and not first & second


@pytest.mark.parametrize("model", list(EXPERTS))
def test_skewed_routing_gives_a_tenth_of_the_experts_half_of_the_slots(model):
    count, top_k, *_ = EXPERTS[model]
    ids = experts.choose("skewed", 64, count, top_k)
    assert ids.sort().values.diff().min() > 0 and ids.max() < count
    assert (ids < round(count / 10)).sum() == 64 * top_k / 2


def test_a_sample_keeps_whole_layers_of_every_case():
    steps = shapes.select([*comparisons.MOE_CASES, *comparisons.GROUPED_CASES], [])
    kept = shapes.sample(steps, 0.5, 1)
    whole, half = (collections.Counter(case for case, _ in part) for part in (steps, kept))
    assert all(2 * half[case] == whole[case] for case in whole)
    assert kept == shapes.sample(steps, 0.5, 1) != shapes.sample(steps, 0.5, 2) and shapes.sample(steps, 1, 1) == steps
    assert len({shape[0] for case, shape in kept if case == "moe_int4"}) == 3


def test_no_published_layer_of_experts_is_one_that_the_kernels_are_tuned_on():
    def layers(case, seed):
        return {
            (shape[0], *shape[2:]) if "grouped" in case else EXPERTS[shape[0]] for shape in CASES[case].shapes(seed)
        }

    for case in (*comparisons.MOE_CASES, *comparisons.GROUPED_CASES):
        assert len(layers(case, PUBLISHED_SEED)) >= 5
        assert not layers(case, PUBLISHED_SEED) & layers(case, TUNING_SEED)


def test_a_wrong_or_refusing_peer_costs_only_its_own_time(on_host, monkeypatch):
    def lazy(a, b, bias):
        """It finds right values in its output, and writes all but one, which lies outside the sample."""
        out = a @ b.T + bias
        written = torch.ones_like(out, dtype=torch.bool)
        written[0, 0] = False
        return lambda: out.copy_(torch.where(written, a @ b.T + bias, out))

    def one_off(a, b, bias):
        return lambda: (a @ b.T + bias).index_put_((torch.tensor(-1),) * 2, torch.tensor(0.25).to(a), accumulate=True)

    monkeypatch.setattr(products, "spread", lambda count, most: torch.arange(1, count))
    binds = {
        "wrong": lambda a, b, bias: lambda: a @ b.T,
        "lazy": lazy,
        "one off": one_off,
        "refusing": lambda **_: 1 / 0,
    }
    for name, bind in binds.items():
        monkeypatch.setitem(CONTENDERS, ("linear", name), Contender("linear", name, bind))
    records = timed([("linear", (32, 128, 64))], [*binds, "cublas"])
    outcomes = [record.get("us") or record["failed"][:12] for record in records]
    assert outcomes == ["wrong result"] * 3 + ["ZeroDivision", 1]


def test_a_shape_or_a_floor_that_fails_costs_only_itself(on_host, monkeypatch):
    monkeypatch.setattr(floors, "measure", lambda timer: 1 / 0)
    floor, bad, good = timed([("linear", (-1, 128, 512)), ("linear", MNK)], ["cublas"])
    assert "ZeroDivision" in floor["failed"] and "failed" in bad and (good["us"], good["floor_us"]) == (1, None)


def test_the_sample_touches_every_tile():
    indices = products.spread(8191, products.SAMPLE_ROWS)
    assert indices[-1] == 8190 and indices[0] < 32 and 0 <= indices.diff().min() <= indices.diff().max() <= 64


def test_copies_of_a_weight_are_slices_of_one_pool_for_all_its_shapes(on_host):
    first, second = (cases.build("linear", (m, 128, 256), "cpu").rotation() for m in (1, 2))
    assert first[0]["b"] is second[0]["b"] and first[0]["a"] is first[1]["a"]
    assert first[1]["b"].data_ptr() - first[0]["b"].data_ptr() == first[0]["b"].nbytes
    assert cases.build("linear", (1, 64, 64), "cpu").rotated["b"].data_ptr() == first[0]["b"].data_ptr()


def test_the_floor_is_a_fixed_time_and_a_rate():
    sizes = [2**20, 2**24, 2**28]
    assert floors.fit(sizes, [1.5 + size / 3e6 for size in sizes]) == (1.5, 3e6)
    assert floors.floor_us(FLOORS, problems.Problem({}, {}, list, 6_000_000, flops=1)) == 3.5


def test_the_floor_times_each_size(on_host, monkeypatch):
    grids = []
    monkeypatch.setattr(floors, "_READ_BYTES", [2**14, 2**15, 2**16])
    monkeypatch.setattr(nvkern.Kernel, "__call__", lambda self, source, target, grid, block: grids.append(grid))
    monkeypatch.setattr(HostTimer, "times_us", lambda self, graphs: [2 + len(graph) * 5 / 1000 for graph in graphs])
    assert floors._measure(HostTimer(), writes=True) == (2, 1000) and set(grids) == {1, 2, 4}


def test_the_draw_follows_its_seed_and_differs_between_cases():
    def drawn(case, seed=PUBLISHED_SEED, recipe=None):
        parts = [CASES[case].named(shape) for shape in CASES[case].shapes(seed)]
        return [(each["m"], each["n"], each["k"]) for each in parts if each.get("recipe") == recipe]

    assert drawn("linear") == drawn("linear") != drawn("linear", TUNING_SEED)
    assert drawn("linear") != drawn("scaled_mm", recipe="tensor")
    assert drawn("scaled_mm", recipe="row") != drawn("scaled_addmm", recipe="row")
    assert all(n % 128 == k % 128 == 0 for _, n, k in drawn("scaled_mm", recipe=scaled.BLOCKS))
    for comparison in comparisons.HEADLINE:
        assert all(
            comparison.within(*bounds).outcome(Results([])).planned > 3 for bounds in comparisons.RANGES.values()
        )


def test_a_run_that_stops_early_has_a_fair_share_of_each_case():
    steps = shapes.select(comparisons.DRAWN, [])
    order = shapes.interleaved(steps)
    assert sorted(order) == sorted(steps)
    whole, half = (collections.Counter(case for case, _ in part) for part in (order, order[: len(order) // 2]))
    assert all(0.35 < half[case] / whole[case] < 0.65 for case in whole)
    weights = [shape[1:] if case == "linear" else None for case, shape in order]
    assert all(
        weights[weights.index(each) :][: weights.count(each)] == [each] * weights.count(each)
        for each in weights
        if each
    )


def test_a_baseline_is_another_package_in_the_same_process(on_host, monkeypatch, tmp_path):
    measure.install_baseline(ROOT, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        records = timed([("mxfp8_decode", MNK), ("linear", MNK)], ["baseline"])
        assert [(record["op"], record.get("failed")) for record in records] == [("mxfp8_decode", None)]
        operands = cases.build("mxfp8_decode", MNK, "cpu").operands
        own, other = (CONTENDERS["mxfp8_decode", name].call(operands, {}).func for name in ("nvkern", "baseline"))
        assert isinstance(own, nvkern.MxFp8MarlinLinear) and not isinstance(other, nvkern.MxFp8MarlinLinear)
    finally:
        for name in [name for name in sys.modules if name.startswith(BASELINE_MODULE)]:
            del sys.modules[name]


def test_each_shape_is_compiled_by_one_process(on_host, monkeypatch):
    bound = []
    peer = Contender("linear", "slow", lambda a, **_: lambda: bound.append(len(a)), ("json",), [{"x": 1}, {"x": 2}])
    monkeypatch.setitem(CONTENDERS, ("linear", "slow"), peer)
    steps = [("linear", [m, 64, 64]) for m in (1, 2, 3)]
    counts = [len([*contest.compile_share(steps, ["slow", "cublas"], "json", share, 2)]) for share in range(2)]
    assert counts == [2, 4] and bound == [1, 1, 2, 2, 3, 3]


def test_a_peer_that_waits_for_its_compiler_has_all_its_calls_under_way_at_once(on_host, monkeypatch):
    together = threading.Barrier(3, timeout=30)
    peer = Contender("linear", "slow", lambda a, **_: together.wait if len(a) < 4 else 1 / 0, ("json",))
    monkeypatch.setitem(CONTENDERS, ("linear", "slow"), peer)
    monkeypatch.setitem(contest.COMPILING_THREADS, "json", 4)
    records = contest.compile_share([("linear", [m, 64, 64]) for m in (1, 2, 3, 4)], ["slow"], "json", 0, 1)
    assert {record["shape"][0]: "ran" in record for record in records} == {1: True, 2: True, 3: True, 4: False}


@pytest.mark.parametrize("m", [1, 6, 8])
def test_cublaslt_is_given_block_scaled_tokens_in_fours(on_host, m):
    def cublaslt(recipe, a, scale_a, b, scale_b, c):
        assert len(a) == len(c) == m + -m % 4 and a.is_contiguous() and scale_a.stride() == (1, len(a))
        return lambda: (products.dequantize(a, scale_a) @ products.dequantize(b, scale_b).T + c).to(c.dtype)

    problem = cases.build("scaled_addmm", (scaled.BLOCKS, m, 128, 256, "bfloat16"), "cpu")
    call = scaled._in_fours(cublaslt, **problem.operands)
    assert call().shape == (m, 128) and "failed" not in problem.check(call, {})


def test_host_times_stand_beside_those_of_linear(on_host, monkeypatch):
    monkeypatch.setattr(latency, "DECODE_STEPS", [("mhc_post", (1, 64)), ("linear", MNK)])
    monkeypatch.setattr(latency.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(HostTimer, "host_us", lambda self, calls: [len(call()) for call in calls])
    table = dict(tables.sections(Results(latency.host_times())))["host"]
    assert "| mhc_post | 1.00 (0.33) |" in table and "| linear | 3.00 (1.00) |" in table


def test_each_token_count_is_timed_once(on_host, monkeypatch):
    small = [
        (case, tuple(256 if part in (2048, 4096) else part for part in shape))
        for case, shape in latency.server_steps(8)
    ]
    seen, bind = collections.defaultdict(list), latency._bind

    def noting(case, operands, name):
        seen[case, name].append(len(operands.get("a", operands.get("x"))))
        return bind(case, operands, name)

    monkeypatch.setattr(latency, "COUNTS", 8)
    monkeypatch.setattr(latency, "warm_counts", lambda: [8, 1])
    monkeypatch.setattr(latency, "server_steps", lambda m: small)
    monkeypatch.setattr(latency, "_bind", noting)
    results = Results(latency.new_counts())
    assert [sorted(seen[case, "nvkern"]) for case, _ in small] == [list(range(1, 9))] * 4
    table = dict(tables.sections(results))["host"]
    assert all(re.search(rf"\| {case} \|  \|  \| [\d.]+ \(", table) for case, _ in small)
    assert [row[2] for row in goals.rows(results)] == ["at most 0.33", "at most 20"]


def test_each_first_call_has_a_cache_of_its_own(on_host, monkeypatch, tmp_path):
    folders = []
    for name in "FIRST_STEPS", "DECODE_STEPS":
        monkeypatch.setattr(latency, name, [("mhc_post", (1, 64)), ("linear", MNK)])
    monkeypatch.setattr(latency, "_bind", lambda case, operands: lambda: folders.append(cache.folder()))
    table = dict(tables.sections(Results(latency.first_calls("cold", str(tmp_path)))))["host"]
    assert folders == [tmp_path / "0", tmp_path / "1"]
    assert re.search(r"\| mhc_post \|  \|  \|  \| [\d.]+ \|  \|", table)


@pytest.fixture
def planning_on_host(on_host, monkeypatch):
    """Host calls select a plan, as they would on an H100. Gives the plans that were selected."""
    selected, usual = [], preparation.Planned.__init__

    def prepare(self, *args):
        usual(self, *args)
        selected.append(preparation.select_plan(self.signature, self.checked, internals.get_device(0).gpu))

    monkeypatch.setattr(preparation.Planned, "__init__", prepare)
    monkeypatch.setattr(internals, "compile_all", list)
    return selected


def test_the_next_best_plans_take_part_on_a_drawn_shape(planning_on_host):
    records = timed([("linear", (40, 256, 512))], [], candidates=2)
    assert [(record["peer"], record["us"]) for record in records] == [("candidate", 1), ("candidate", 2)]
    assert [dict(plan.config) for plan in planning_on_host] == [record["options"] for record in records]
    assert timed([("linear_fixed", MNK)], [], candidates=2) == []


def test_only_the_portable_cases_are_compiled_and_timed_for_sm_80(planning_on_host, monkeypatch):
    compiled, shape = [], (96, 256, 512)
    monkeypatch.setattr(internals, "compile_all", compiled.extend)
    list(contest.compile_own([("portable_linear", shape)], 2))
    assert {(each.gpu.arch, each.gpu.level, each.gpu.shared_bytes) for each in compiled} == {("sm_90a", 80, 101376)}
    timed([("portable_linear", shape)], ["nvkern"], candidates=2)
    assert [dict(plan.config) for plan in planning_on_host] == [each.config for each in compiled]
    timed([("linear", shape)], ["nvkern"])
    assert dict(planning_on_host[-1].config) not in [each.config for each in compiled]
    assert not set(measure.GROUPS["portable"]) & {*measure.GROUPS["draw"], *measure.GROUPS["gemm"]}


@pytest.mark.parametrize("seed", [TUNING_SEED, PUBLISHED_SEED])
def test_the_portable_peers_take_every_drawn_shape(seed):
    dense, layer = (CASES[case].shapes(seed) for case in comparisons.PORTABLE_CASES)
    assert len(dense) >= 24 and len(layer) == 32
    assert all(m > 64 and n % 16 == k % each[2] == 0 for m, n, k in dense for each in portable.TRITON_SETTINGS)
    assert all(n % 128 == k % 128 == 0 and k > 128 for _, n, k in layer)


def test_only_the_invariant_call_is_planned_under_the_variable(on_host, monkeypatch):
    seen, usual = [], preparation.Planned.__init__

    def prepare(self, *args):
        seen.append(os.environ.get("NVKERN_BATCH_INVARIANT"))
        usual(self, *args)

    monkeypatch.setattr(preparation.Planned, "__init__", prepare)
    records = timed([("linear", MNK)] * 2, ["nvkern"])
    assert seen == ["1" if record["options"].get("invariant") else None for record in records] and "1" in seen


class HostWorker:
    """Runs its tasks in this process, through JSON as the real one does."""

    is_open = True

    def __init__(self, *_):
        pass

    def run(self, task, arguments, patience, deadline):
        module, function = task.split(":")
        for record in getattr(sys.modules[module], function)(**json.loads(json.dumps(arguments))):
            yield json.loads(json.dumps(record))

    def close(self):
        pass


def test_a_run_compiles_first_and_then_times(planning_on_host, monkeypatch, tmp_path):
    compiled, out = [], tmp_path / "results.jsonl"
    monkeypatch.setattr(measure, "Worker", HostWorker)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(internals, "compile_all", compiled.extend)
    words = (
        f"measure --op draw --shape 40,256,512 --peer cublas --candidates 1 --seed 5 --scratch {tmp_path} --out {out}"
    )
    monkeypatch.setattr("sys.argv", [*words.split(), "--compile-only"])
    assert measure.main() == 0 and not out.read_text()
    kernels = {each.kernels for each in compiled}
    planning_on_host.clear()
    monkeypatch.setattr("sys.argv", [*words.split(), "--no-compile"])
    assert measure.main() == 0
    machine, *records = report.read(out)
    assert (machine["seed"], machine["floors"]["read"]) == (5, [1.5, 3e6])
    assert {record["peer"] for record in records} == {"nvkern", "cublas", "candidate"}
    launched = {" + ".join(launch.variant.name for launch in plan.launches) for plan in planning_on_host}
    assert {name for name in launched if "pack" not in name.partition("<")[0]} <= kernels


def test_shapes_that_a_peer_has_not_compiled_are_named_and_timed_last(on_host, monkeypatch, tmp_path, capsys):
    peer = Contender("linear", "cublas", CONTENDERS["linear", "cublas"].bind, ("json",))
    monkeypatch.setitem(CONTENDERS, ("linear", "cublas"), peer)
    monkeypatch.setattr(measure, "COMPILERS", {"json": 1})
    monkeypatch.setattr(measure, "Worker", HostWorker)
    monkeypatch.setattr(contest, "SLOW_SECONDS", -1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    out = tmp_path / "results.jsonl"
    words = f"measure --op linear --peer cublas --candidates 0 --scratch {tmp_path} --out {out}"
    for more in "--compile-only --shape 2,64,64", "--no-compile --shape 1,64,64 2,64,64":
        monkeypatch.setattr("sys.argv", f"{words} {more}".split())
        assert measure.main() == 0
    assert [record["shape"][0] for record in report.read(out) if record.get("peer") == "cublas"] == [2, 1]
    said = capsys.readouterr().err
    assert "json has not compiled for 1 shapes" in said and "SLOW linear cublas 1,64,64" in said


def test_the_sweep_runs_each_candidate_and_filters_them(planning_on_host):
    steps = [("swiglu_quant", (3, 512))]
    records = measured(contest.sweep(steps, {}, 1, 0, []))
    assert len(records) > 1 and [record["default"] for record in records] == [True] + [False] * (len(records) - 1)
    assert [dict(plan.config) for plan in planning_on_host] == [record["config"] for record in records]
    assert plans.summary(records).startswith("swiglu_quant 3,512: floor 1.7 | default 1 [")

    key, value = next(pair for pair in records[1]["config"].items() if pair not in records[0]["config"].items())
    kept = measured(contest.sweep(steps, {key: [str(value)]}, 1, 0, []))
    assert kept[0]["default"] and {record["config"][key] for record in kept[1:]} == {value}


@pytest.mark.gpu
def test_the_real_timer_times_a_problem():
    with contextlib.closing(Worker()) as worker:  # the timer changes its process's stream
        arguments = {"steps": [("linear", MNK)], "names": ["nvkern", "cublas"], "candidates": 1}
        records = measured(supervise(worker, {}, "tools.bench.contest:time_all", arguments, 60, float("inf")))
    assert len(records) == 6 and all(record["us"] > 0 and 0.5 < record["floor_us"] < 20 for record in records)


@pytest.mark.gpu
def test_the_triton_peer_agrees_in_each_setting(monkeypatch):
    monkeypatch.setattr(pools, "ROTATION_BYTES", 1)
    problem = cases.build(*(step := ("portable_linear", (1100, 320, 192))), "cuda")
    calls = [each.contender.call(problem.operands, each.options) for each in contest.entries(step, ["triton"])]
    assert [problem.check(call, {}).get("failed") for call in calls] == [None] * 4


def test_shapes_are_picked_by_pattern_or_given_outright():
    picked = shapes.select(["linear_fixed", "mhc_post"], ["8-16,1024,*", "5,64"])
    assert picked == [("linear_fixed", (8, 1024, 7168)), ("linear_fixed", (16, 1024, 7168)), ("mhc_post", (5, 64))]
    for bad in "1,2", "a,b,c", "7,*,*":
        with pytest.raises(ValueError, match="fits none"):
            shapes.select(["linear_fixed"], [bad])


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

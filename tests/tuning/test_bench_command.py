import dataclasses
import json
from unittest import mock

import numpy as np
import pytest

import nvkern
from nvkern.cli import main
from nvkern.core import dispatch, plan
from nvkern.core.formats import DType
from nvkern.reference import packing
from nvkern.runtime import compiler
from nvkern.runtime.device import get_device
from nvkern.runtime.gpu import TYPICAL
from nvkern.tuning import bench, floor, samples, scorecard, tuning_file, usual_calls
from nvkern.tuning.usual_calls import UsualCall
from tests.support.fake_driver import A100, H100, T4, Card, FakeDriver, Refusal, installed
from tests.support.processes import own_cache, python  # noqa: F401

CASES = [(name, format) for name in samples.names() for format in samples.sample_of(name).formats]
SMALL_CARD = Card("Fake A2", 8, 6, 14, 101376)


@pytest.fixture
def quick(monkeypatch):
    """Short batches, a small pool for the floor, and no compiler."""
    monkeypatch.setattr(usual_calls, "TOKEN_COUNTS", (8, 128))
    monkeypatch.setattr(floor, "_SIZES_BYTES", (2**14, 2**16, 2**18))
    monkeypatch.setattr(floor, "_GRAPH_BYTES", 2**20)
    monkeypatch.setattr(scorecard, "compile_missing", list)


@pytest.fixture
def all_right(quick, monkeypatch):
    """The fake runs no kernel."""
    monkeypatch.setattr(scorecard.comparison, "difference", lambda *_: None)


def run(capsys, *words):
    status = main(["bench", "--json", *words])
    output, errors = capsys.readouterr()
    return status, json.loads(output), errors


def column(report, name):
    return [row[name] for row in report["results"]]


@pytest.mark.parametrize(("name", "format"), CASES)
def test_the_repeated_results_are_the_references_for_the_whole_batch(name, format):
    declared = samples.sample_of(name)
    others = [size if declared.usual_sizes else 256 for size in list(declared.sizes.values())[1:]]
    call = UsualCall(name, format, (1024, *others))
    (inputs, results), op = call.inputs_and_results(), call.signature.op
    whole = dispatch.call(op, tuple(inputs), call.signature.options, samples.scalars_of(op))
    whole = whole if len(op.outputs) > 1 else [whole]
    assert scorecard.comparison.difference(op.outputs, results, whole) is None


@pytest.mark.parametrize("format", ["int4", "uint4", "fp8_1x128", "fp8_128x128"])
def test_a_kernel_that_rounds_its_weights_to_bf16_gets_the_references_result(format):
    call, exact = UsualCall("linear", format, (8, 256, 512)), packing.values

    def rounded(*weight):
        return lambda *piece: exact(*weight)(*piece).astype(DType.BF16.numpy).astype(np.float64)

    _, expected = call.inputs_and_results()
    with mock.patch.object(packing, "values", side_effect=rounded) as values:
        _, results = call.inputs_and_results()
    assert values.called and results[0].tobytes() == expected[0].tobytes()


@pytest.mark.parametrize("model", TYPICAL.values(), ids=TYPICAL)
def test_each_usual_call_has_a_plan_on_a_small_card_and_fits_a_gigabyte(model):
    for call in usual_calls.select([], None):
        chosen = scorecard._default_plan(call, dataclasses.replace(model, sms=14))
        assert chosen.launches
        assert call.moved_bytes + sum(each.byte_span()[1] for each in chosen.scratch.values()) < 2**30


def test_the_json_names_the_machine_and_gives_each_calls_figures(all_right, capsys):
    with installed([T4, SMALL_CARD, H100]) as fake:
        status, report, errors = run(capsys, "--op", "tgv_gemm_sm100", "swizzle_scales", "tgv_gemm")
        assert (status, errors, list(fake.primaries), fake.memory) == (0, "", [1], {})
    assert (report["version"], report["nvkern"], report["driver_cuda"]) == (1, nvkern.__version__, "13.0")
    assert report["nvrtc"] == "{}.{}".format(*compiler.version()) and report["batch_invariant"] is False
    assert report["gpu"] == {"name": "Fake A2", "arch": "sm_80", "sms": 14, "shared_bytes": 101376, "l2_bytes": 2**16}
    assert column(report, "op") == ["tgv_gemm"] * 2 + ["swizzle_scales"] * 2 and column(report, "status") == ["ok"] * 4
    gemm, card = report["results"][1], report["floor"]
    assert (gemm["format"], gemm["shape"]) == ("bf16", {"M": 128, "N": 4096, "K": 4096})
    assert gemm["bytes"] == 2 * 4096 * (128 + 4096 + 1 + 128)
    assert gemm["floor_us"] == pytest.approx(card["fixed_us"] + gemm["bytes"] / card["gb_per_s"] / 1e3, 2e-3)
    assert gemm["of_floor"] == pytest.approx(gemm["floor_us"] / gemm["time_us"], 2e-3)
    assert gemm["tflops"] == pytest.approx(2 * 128 * 4096**2 / gemm["time_us"] / 1e6, 2e-3)
    assert column(report, "tflops")[2:] == [None, None]


def test_the_table_has_a_line_for_each_call(all_right, fake, capsys):
    assert main(["bench", "--op", "quantize", "--format", "nvfp4"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Fake H100, sm_90a, 132 SMs" and lines[1].endswith("default plans") and "GB/s" in lines[2]
    assert [(*line.split()[:3], line.split()[-1]) for line in lines[-2:]] == [
        ("quantize", "nvfp4", "8,4096", "ok"),
        ("quantize", "nvfp4", "128,4096", "ok"),
    ]


def test_a_wrong_result_has_no_time_and_fails_the_command(quick, fake, capsys):
    status, report, errors = run(capsys, "--op", "dequantize")
    assert (status, column(report, "status"), column(report, "time_us")) == (1, ["wrong"] * 2, [None] * 2)
    assert report["results"][0]["reason"] == "32768 of the 32768 elements of out are wrong"
    assert errors.startswith("nvkern bench: wrong results or none from dequantize;")


def test_it_checks_what_the_gpu_makes_of_the_repeated_inputs(quick, fake, monkeypatch, capsys):
    """The reference stands in for the kernel, on the fake GPU's memory."""

    def runner(self, chosen, pdl, calls):
        (address, layout), source = self._outputs[0], UsualCall("swizzle_scales", "mxfp8", (1024, 128)).signature
        made = nvkern.swizzle_scales(self._download(self._addresses(0)[0], source.arrays[0]))
        self._device.upload(address, made.ctypes.data, layout.size)
        return lambda: None

    monkeypatch.setattr(usual_calls, "TOKEN_COUNTS", (1024,))
    monkeypatch.setattr(bench.GpuBench, "_runner", runner)
    monkeypatch.setattr(bench.GpuBench, "times_us", lambda *_: [1.0])
    status, report, _ = run(capsys, "--op", "swizzle_scales")
    assert (status, column(report, "status")) == (0, ["ok"])


def test_a_call_that_does_not_fit_is_skipped_with_the_reason(all_right, monkeypatch, capsys):
    allocate = FakeDriver.cuMemAlloc

    def up_to_a_megabyte(self, size_bytes):
        if size_bytes > 2**20:
            raise Refusal("OUT_OF_MEMORY")
        return allocate(self, size_bytes)

    monkeypatch.setattr(FakeDriver, "cuMemAlloc", up_to_a_megabyte)
    with installed([A100]):
        status, report, _ = run(capsys, "--op", "quantize", "swizzle_scales")
    assert (status, column(report, "status")) == (0, ["ok", "skipped", "ok", "ok"])
    assert report["results"][1]["reason"].endswith("CUDA_ERROR_OUT_OF_MEMORY")


def test_a_refused_launch_fails_its_own_row(all_right, fake, monkeypatch, capsys):
    monkeypatch.setattr(bench.GpuBench, "results", mock.Mock(side_effect=[nvkern.Error("refused\nat length"), []]))
    status, report, _ = run(capsys, "--op", "swizzle_scales")
    assert (status, column(report, "status"), column(report, "reason")) == (1, ["failed", "ok"], ["refused", None])


def test_a_lost_context_ends_the_run_with_the_rows_so_far(all_right, fake, monkeypatch, capsys):
    def fault(self, config):
        monkeypatch.setattr(get_device(0), "synchronise", mock.Mock(side_effect=nvkern.Error("ILLEGAL_ADDRESS")))
        self._device.synchronise(0)

    monkeypatch.setattr(bench.GpuBench, "results", fault)
    status, report, errors = run(capsys, "--op", "swizzle_scales")
    assert (status, column(report, "status"), errors) == (1, ["failed"], "nvkern bench: ILLEGAL_ADDRESS\n")


@pytest.mark.usefixtures("own_cache")
def test_it_times_the_default_plan_and_writes_no_file(all_right, fake, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NVKERN_RECORD", str(tmp_path / "calls.jsonl"))
    monkeypatch.setattr(tuning_file, "table", mock.Mock(side_effect=AssertionError))
    _, report, _ = run(capsys, "--op", "mhc_post")
    assert not list(tmp_path.iterdir())
    signature = samples.rehearse("mhc_post", (8, 4096))[0][0]
    default = next(iter(signature.op.choose(plan.check(signature).arguments, get_device(0).gpu)))
    assert report["results"][0]["config"] == default.config


def test_the_floor_is_fitted_to_reads_that_never_find_their_bytes_in_l2(quick, fake):
    device, graphs = get_device(0), []

    def replay_us(graph):
        graphs.append(fake._graphs[int(graph)])
        return sum(2 + launch.grid[0] * 2**14 / 1e4 for launch in graphs[-1])

    with device.current():
        found = floor.measure(device, replay_us, 1)
    assert (found.fixed_us, found.bytes_per_us) == pytest.approx((2, 1e4)) and len(graphs) == 3
    for launches in graphs:
        addresses = np.array([launch.params["vectors"] for launch in launches])
        size_bytes, turn = launches[0].grid[0] * 2**14, len(set(addresses))
        assert turn * size_bytes >= 4 * device.l2_bytes and (addresses[turn:] == addresses[:-turn]).all()
        assert (np.diff(addresses[:turn]) == size_bytes).all()


def test_a_format_alone_chooses_the_ops_that_have_it():
    chosen = usual_calls.select([], "fp16")
    assert {call.name for call in chosen} == {name for name, format in CASES if format == "fp16"}
    assert {call.format for call in chosen} == {"fp16"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--format", "int3"], "--format is 'int3'; expected one of bf16, "),
        (["--op", "mhc_post", "--format", "nvfp4"], "--format is 'nvfp4'; mhc_post takes bf16"),
    ],
)
def test_a_format_that_is_not_there_is_refused_before_a_gpu_is_opened(capsys, words, message):
    with installed() as fake:
        assert (main(["bench", *words]), fake.primaries) == (1, {})
    assert message in capsys.readouterr().err


def test_a_calls_file_is_not_ignored(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--op", "mhc_post", "calls.jsonl"])
    assert "'calls.jsonl' is no op" in capsys.readouterr().err


def test_with_no_gpu_it_says_so_in_one_line(tmp_path):
    result = python("-m", "nvkern", "bench", "--json", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "") and "timing needs a GPU" in line


@pytest.mark.gpu
def test_on_a_gpu_each_call_is_right_and_has_a_time(capsys):
    status, report, errors = run(capsys, "--op", "tgv_gemm", "quantize")
    assert (status, column(report, "status")) == (0, ["ok"] * 6), (errors, column(report, "reason"))
    assert min(column(report, "time_us")) > 0 and report["floor"]["gb_per_s"] > 0

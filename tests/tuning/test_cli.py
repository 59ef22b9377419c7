import os
import signal

import pytest

import nvkern
from nvkern.cli import main, parse, selection, terminal
from nvkern.runtime import parallel
from nvkern.tuning import tokens, warmup
from tests.support.processes import (
    ROOT,
    own_cache,  # noqa: F401
    python,
)

pytestmark = pytest.mark.usefixtures("own_cache")


def parsed(*words):
    return parse(["warmup", *map(str, words)])


@pytest.mark.parametrize("shape", ["8,64,512", "8x64x512", "8 X 64 \u00d7 512", "(8, 64, 512)", "8 64 512"])
def test_a_shape_may_be_typed_in_several_ways(shape):
    (call,) = selection.chosen_calls(parsed("--op", "tgv_gemm_sm100", "--shape", shape, "--format", "nvfp4"))
    assert [layout.shape for layout in call.signature.arrays[:2]] == [(8, 256), (256, 64)]


def test_ops_go_by_their_public_names():
    chosen = selection.ops(parsed("--op", "MxFp8MarlinLinear", "scaled_addmm_", "--op", "quantize"))
    layer = {"mxfp8_linear", "mxfp8_pack", "mxfp8_unpack", "mxfp8_fuse"}
    quantizers = {"quantize", "quantize_nvfp4", "quantize_uint4", "quantize_with_amax"}
    assert {op.name for op in chosen} == {*layer, "scaled_addmm", *quantizers}


@pytest.mark.parametrize("name", ["linear", "moe"])
def test_an_op_comes_with_the_packing_of_its_weights(name):
    assert {op.name for op in selection.ops(parsed("--op", name))} == {name, "pack_weight", "unpack_weight"}


@pytest.mark.parametrize(
    "command",
    [
        "a.jsonl b --arch sm_90a --op hc_head",
        "--op hc_head --arch sm_90a a.jsonl b",
        "--arch sm_90a --op hc_head b a.jsonl",
        "a.jsonl --op hc_head --arch sm_90a --jobs 1 b",
        "--arch sm_90a a.jsonl --op hc_head -- b",
        "--op hc_head --arch sm_90a --shape 1,64 a.jsonl b",
    ],
)
def test_calls_files_may_stand_anywhere(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in ("a.jsonl", 1), ("b", 2):
        with monkeypatch.context() as patch:
            patch.setenv("NVKERN_RECORD", str(tmp_path / name))
            selection.chosen_calls(parsed("--op", "hc_head", "--shape", f"{count},64"))
    args = parsed(*command.split())
    assert (args.arch, args.op) == (["sm_90a"], ["hc_head"])
    assert {tokens.count(call.signature) for call in selection.chosen_calls(args)} == {1, 2}


@pytest.mark.parametrize(
    "words",
    [["8.0,9.0"], ["8.0;9.0"], ["8.6 9.0a"], ["8.0", "9.0+PTX"], ["compute_80, SM_90;"], ["80", "--arch", "90"]],
)
def test_architectures_may_be_typed_as_for_torch_or_nvcc(words):
    assert [warmup.typical_gpus(each)[0].arch for each in parsed("--arch", *words).arch] == ["sm_80", "sm_90a"]


def test_a_jetson_is_planned_for_as_its_generation():
    (orin,) = warmup.typical_gpus("8.7")
    assert (orin.arch, orin.level, orin.shared_bytes) == ("sm_87", 80, 166912)


@pytest.mark.parametrize(("format", "dtype"), [("bfloat16",) * 2, ("torch.float16", "float16"), ("FP16", "float16")])
def test_a_format_may_be_named_as_a_dtype(format, dtype):
    (call,) = selection.chosen_calls(parsed("--op", "tgv_gemm", "--shape", "8,64,64", "--format", format))
    assert call.signature.arrays[0].dtype == dtype


def test_ops_may_be_listed_in_one_word_and_named_as_in_a_calls_file():
    assert parsed("--op", "mxfp8_linear,hc_head").op == ["MxFp8MarlinLinear", "hc_head"]


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"nvkern {nvkern.__version__}\n"


def test_a_killed_worker_is_one_line(monkeypatch, capfd):
    def compile_missing(programs, jobs):
        return parallel.run_all(signal.raise_signal, [(signal.SIGKILL,)] * 2, "Compiling", 2)

    monkeypatch.setattr(warmup, "compile_missing", compile_missing)
    assert main(["warmup", "--arch", "sm_90a", "--op", "swizzle_scales"]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("nvkern warmup: a worker process was killed") and "--jobs" in line


def test_op_filters_a_file_and_shapes_add_to_it(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("NVKERN_RECORD", file := str(tmp_path / "calls.jsonl"))
        selection.chosen_calls(parsed("--op", "mhc_post", "hc_head", "--shape", "3,64"))
    chosen = selection.chosen_calls(parsed(file, "--op", "hc_head", "--shape", "9,64"))
    assert [(call.signature.op.name, tokens.count(call.signature)) for call in chosen] == [
        ("hc_head", 3),
        ("hc_head", 9),
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("warmup --arch hopper", "--arch is 'hopper'; expected an architecture such as sm_80"),
        ("warmup --arch sm_75", "needs sm_80 (Ampere) or later"),
        ("warmup --arch sm_990 --op swizzle_scales", "cannot compile for sm_990"),
        ("warmup --arch sm_99 --op swizzle_scales", "cannot compile for sm_99"),
        ("warmup --arch 8.0,8.5 --op swizzle_scales", "cannot compile for sm_85"),
        ("warmup --arch sm_90a missing.jsonl", "No such file or directory: 'missing.jsonl'"),
        (f"warmup {__file__}", "line 1: this is no calls file"),
        ("warmup --arch sm_90a --jobs 0", "--jobs is 0"),
        ("warmup --shape 1,2", "--shape needs --op"),
        ("warmup --op linear --format int8", "--format is 'int8'; linear takes int4, uint4"),
        ("warmup --op quantize --format nvfp4", "--format belongs to --shape"),
        ("warmup missing.jsonl", "No such file or directory: 'missing.jsonl'"),
        (f"warmup {os.devnull}", "holds no call; run your program with NVKERN_RECORD="),
        ("tune", "name a calls file"),
        ("tune --op tgv_gemm --shape 8,4096", "--shape is 8,4096; tgv_gemm takes M,N,K"),
        ("tune --op tgv_gemm --shape 8,64,100", "tgv_gemm at 8,64,100: "),
        ("tune --op tgv_gemm --shape 8,64,64 --format int4", "--format is 'int4'; tgv_gemm takes bf16, fp16"),
        ("tune --op tgv_gemm --shape 2000000000,64,2000000000", "nvkern tune: "),
    ],
)
def test_a_fault_is_one_line(command, message, capsys):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("command", ["warmup", "tune", "bench"])
def test_a_second_format_is_refused_and_not_taken_for_the_only_one(command, capsys):
    assert parse([command, "--format", "fp16", "--format", "float16"]).format == "fp16"
    with pytest.raises(SystemExit, match="2"):
        parse([command, "--op", "linear", "--format", "int4", "--op", "moe", "--format", "mxfp4"])
    assert "both int4 and mxfp4 were given; run the command once for each" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["", "warmup --op gemm", "tune --op mhc_post --shape 0,8", "tune --shape 1.5,8"])
def test_bad_usage_exits_with_2(command):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())


def test_with_no_gpu_tune_says_so_in_one_line(tmp_path):
    command = [ROOT / "tools/tune.py", "--op", "mhc_post", "--shape", "4,64"]
    result = python(*command, cwd=tmp_path, PYTHONPATH="", CUDA_VISIBLE_DEVICES="")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "") and "tuning needs a GPU" in line
    assert not list(tmp_path.iterdir())


def test_the_servers_settings_do_not_apply_to_the_commands(tmp_path, monkeypatch):
    monkeypatch.setenv("NVKERN_RECORD", str(tmp_path / "calls.jsonl"))
    monkeypatch.setenv("NVKERN_COMPILE", "error")
    assert main(["warmup", "--arch", "sm_90a", "--op", "swizzle_scales", "--shape", "4,4", "--jobs", "1"]) == 0
    assert not (tmp_path / "calls.jsonl").exists() and os.environ["NVKERN_COMPILE"] == "error"


def test_tables_read_no_markup(capsys):
    terminal.print_table(["kernel"], [["[/bold] [red]x :smile:"]])
    assert "[/bold] [red]x :smile:" in capsys.readouterr().out

import dataclasses
import random
from unittest import mock

import numpy as np
import pytest

import nvkern
from nvkern.cli import main
from nvkern.core import plan, preparation
from nvkern.core.formats import DType
from nvkern.core.plan import OPS
from nvkern.core.strided_copy import STRIDED_COPY
from nvkern.interop.view import Layout
from nvkern.runtime import cache, compiler
from nvkern.runtime.gpu import ARCHITECTURES, TYPICAL
from nvkern.tuning import calls, samples, tokens, tuning_file, warmup
from nvkern.tuning.warmup import TOKEN_COUNTS
from tests.support.backends import why_no_gpu
from tests.support.fake_driver import A100, T4, installed
from tests.support.processes import (
    own_cache,  # noqa: F401
    own_tuning,  # noqa: F401
    python,
)

H100 = TYPICAL["sm_90a"]
NAMES = samples.names()
CASES = [(name, format) for name in NAMES for format in samples.sample_of(name).formats]


def signature_of(name, format=None, count=5, width=4096):
    declared = samples.sample_of(name)
    sizes = [count, *(size if declared.usual_sizes else width for size in list(declared.sizes.values())[1:])]
    return samples.rehearse(name, sizes, format)[-1][0]


def programs_of(signatures, gpu=H100):
    plans = (preparation.select_plan(each, plan.check(each), gpu) for each in signatures)
    variants = {variant for each in plans for launch in each.launches for variant in launch.variants}
    return {compiler.program_of(variant, gpu) for variant in variants}


def empty(shape, dtype):
    return np.empty(shape, dtype.numpy)


@pytest.mark.parametrize(("name", "format"), CASES)
def test_a_resized_call_is_the_call_at_that_size(name, format):
    for old, new in [(1, 300), (300, 1), (128, 129), (4, 24)]:
        resized = tokens.resized(signature_of(name, format, old), new)
        direct = signature_of(name, format, new)
        assert tokens.count(resized) == tokens.count(direct) == new
        assert [each and each.size for each in resized.arrays] == [each and each.size for each in direct.arrays]
        assert plan.check(resized).outputs == plan.check(direct).outputs
        assert tuning_file.key_of(resized) == tuning_file.key_of(direct)


def test_resizing_merges_leading_axes_and_keeps_pitch_alignment_and_splits():
    x, out = empty((2, 3, 600), DType.BF16)[..., 4:516], empty((6, 272), DType.E4M3)[:, :256]
    sums = empty((6, 2, 3, 24), DType.FP32), empty((6, 2, 3), DType.FP32)
    weights = empty((3,), DType.FP32), empty((24,), DType.FP32)
    with preparation.rehearsal() as seen:
        nvkern.fused_weighted_swiglu_act_quant(x, empty((6, 1), DType.FP32), out=(out, empty((6, 2), DType.FP32)))
        nvkern.mhc_pre_big_fuse(*sums, empty((2, 3, 4, 64), DType.BF16), *weights, 256, num_splits=6)
    swiglu, mhc = (tokens.resized(signature, 50) for signature, _ in seen)
    assert swiglu.arrays == (Layout((50, 512), (600, 1), DType.BF16, 8), Layout.dense((50,), DType.FP32))
    assert swiglu.out[0] == Layout((50, 256), (272, 1), DType.E4M3)
    assert [layout.shape for layout in mhc.arrays[:3]] == [(6, 50, 24), (6, 50), (50, 4, 64)]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_with_no_file_it_covers_every_default_plan(arch, own_tuning):  # noqa: F811
    covered, generator = warmup.programs_of_ops(list(OPS.values()), [arch]), random.Random(0)
    for gpu in warmup.typical_gpus(arch):
        for name, format in CASES:
            counts = [1, 8, 9, 17, 33, 65, 129, 257, 8192, *(round(2 ** generator.uniform(0, 13)) for _ in range(6))]
            signatures = [signature_of(name, format, n, generator.choice([128, 1024, 4096, 7168])) for n in counts]
            assert [each.name for each in programs_of(signatures, gpu) - covered] == []


def swiglu(count, generator):
    limit = generator.choice([None, generator.uniform(1, 20)])
    nvkern.fused_weighted_swiglu_act_quant(empty((count, 1024), DType.BF16), limit=limit)


def addmm(count, generator):
    a, b, one = empty((count, 512), DType.E4M3), empty((256, 512), DType.E4M3).T, empty((1,), DType.FP32)
    alpha, beta = (generator.choice([0, 1, generator.random()]) for _ in range(2))
    whole = nvkern.ScalingType.TensorWise
    nvkern.scaled_addmm_(empty((count, 256), DType.BF16), a, b, one, whole, one, whole, alpha=alpha, beta=beta)


def mhc(count, generator):
    weights = empty((24, 2048), DType.FP32), empty((3,), DType.FP32), empty((24,), DType.FP32)
    nvkern.mhc_pre(empty((count, 4, 512), DType.BF16), *weights, *(generator.uniform(1e-8, 1e-3) for _ in range(3)))


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.sample and op.token_axes], ids=lambda op: op.name)
def test_a_call_with_no_tokens_stands_for_those_with_some(op):
    def signature(format, count):
        with preparation.rehearsal() as made:
            op.sample.call(format, count, *list(op.sample.sizes.values())[1:])
        return made[-1][0]

    for format in op.sample.formats:
        assert programs_of([tokens.resized(signature(format, 0), 130)]) == programs_of([signature(format, 130)]), format


@pytest.mark.parametrize("program", [swiglu, addmm, mhc])
def test_after_a_recorded_call_no_token_count_or_scalar_needs_a_compile(program, own_cache, tmp_path, monkeypatch):  # noqa: F811
    generator = random.Random(1)
    with monkeypatch.context() as patch, preparation.rehearsal():
        patch.setenv("NVKERN_RECORD", str(tmp_path / "calls.jsonl"))
        program(7, generator)
    result = python("tools/warmup.py", tmp_path / "calls.jsonl", "--arch", "sm_90a", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stderr) == (0, "")

    monkeypatch.setenv("NVKERN_CACHE_DIR", str(own_cache.rename(tmp_path / "moved")))
    monkeypatch.setenv("NVKERN_COMPILE", "error")
    with preparation.rehearsal() as seen:
        for count in range(1, 8193):
            program(count, generator)
    needed = programs_of(signature for signature, _ in seen)
    assert all(compiler.get_cubin(each).image for each in needed)
    # It also holds the copy of a strided input, and what these calls need at the counts that may have missed some of
    # their scalars: few tokens, where a plan may serve one count alone, and more than these. It holds nothing else.
    kinds = {signature.options: signature for signature, _ in seen}.values()
    counts = [count for count in TOKEN_COUNTS if not 256 < count <= 8192]
    others = (signature for each in kinds for signature in tokens.at_counts(each, counts))
    assert len(cache.files()) == len({*needed, *programs_of(others), compiler.program_of(STRIDED_COPY, H100)})


def test_a_call_that_was_recorded_with_one_token_covers_the_copy_that_two_need():
    x, weight = empty((2, 65), DType.BF16)[:, :64], empty((16, 64), DType.BF16)
    with preparation.rehearsal() as seen:
        for count in (1, 2):
            nvkern.tgv_gemm(x[:count], weight.T)
    assert [plan.check(signature).copied for signature, _ in seen] == [(), (0,)]
    with mock.patch.object(warmup, "TOKEN_COUNTS", (1, 2)):
        programs = warmup.programs_of_calls([calls.Call(seen[0][0], None, H100)], [], 1)
    assert compiler.program_of(STRIDED_COPY, H100) in programs


def test_a_second_run_compiles_nothing(own_cache, capsys):  # noqa: F811
    command = ["warmup", "--arch", "sm_86", "sm_90", "--op", "swizzle_scales", "--jobs", "1"]
    assert main(command) == main(command) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith(f"4 kernels for sm_80, sm_90a in {own_cache}: 4 compiled, 0 already there")
    assert "0 compiled, 4 already there" in second


@pytest.mark.parametrize("tuned_on", [H100, dataclasses.replace(H100, name="NVIDIA H200")], ids=["same", "other"])
def test_tuned_entries_are_covered(own_tuning, tuned_on):  # noqa: F811
    signature = signature_of("mhc_post", count=16)
    op, defaults = signature.op, set(signature.op.variants(H100))
    plans = op.choose(plan.check(signature).arguments, H100)
    rare = next(each for each in plans if each.launches[0].variant not in defaults)
    tuning_file.save([tuning_file.Entry(calls.Call(signature, None, tuned_on), rare.config, None)])
    wanted = compiler.program_of(rare.launches[0].variant, H100)
    assert wanted in warmup.programs_of_ops([op], ["sm_90a"])
    assert wanted in warmup.programs_of_calls([calls.Call(tokens.resized(signature, 500), None, H100)], [])
    typed = [calls.Call(signature, None, None)]
    assert wanted in warmup.programs_of_calls(typed, ["sm_90a"], 1)
    assert {each.arch for each in warmup.programs_of_calls(typed, ["sm_89"], 1)} == {"sm_89"}
    assert wanted.name not in {each.name for each in warmup.programs_of_ops([op], ["sm_80"])}


def test_the_recorded_gpu_decides_unless_another_architecture_is_named(own_tuning):  # noqa: F811
    call = calls.Call(signature_of("swizzle_scales"), None, dataclasses.replace(TYPICAL["sm_89"], sms=58))
    assert {each.arch for each in warmup.programs_of_calls([call], [], 1)} == {"sm_89"}
    assert {each.arch for each in warmup.programs_of_calls([call], ["sm_103"], 1)} == {"sm_100"}


def test_a_cache_that_cannot_be_written_is_a_failure(own_cache, capsys):  # noqa: F811
    own_cache.write_text("a file")
    assert main(["warmup", "--arch", "sm_90a", "--op", "swizzle_scales"]) == 1
    assert "set NVKERN_CACHE_DIR" in capsys.readouterr().err


def test_it_compiles_for_this_machines_gpus_with_no_context_and_passes_over_an_old_card(own_cache, capsys):  # noqa: F811
    command = ["warmup", "--op", "swizzle_scales", "--jobs", "1"]
    with installed([T4, A100, A100]) as fake:
        assert main(command) == 0 and not fake.primaries
    assert " for sm_80 in " in capsys.readouterr().out
    with installed([T4]):
        assert main(command) == 1
    assert "Fake T4 is sm_75; nvkern needs sm_80" in capsys.readouterr().err


@pytest.mark.skipif(not why_no_gpu(), reason="this machine has a GPU")
def test_with_no_gpu_it_asks_for_the_architecture(capsys):
    assert main(["warmup"]) == 1
    assert "--arch sm_90a" in capsys.readouterr().err

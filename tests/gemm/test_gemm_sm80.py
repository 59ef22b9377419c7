"""The GEMM for GPUs without wgmma: its plans, its machine code, and the results of every tile."""

import dataclasses
import itertools
import re

import pytest

from nvkern.core.plan import named_plan
from nvkern.gemm import choice, sm80, tiling
from nvkern.gemm.product import Terms
from nvkern.runtime import compiler
from nvkern.runtime.device import get_device
from nvkern.runtime.gpu import TYPICAL
from tests.support.gemm_cases import BF16, FP16, FP32, Case, Problem, check_every_plan
from tests.support.variants import machine_code
from tools.bench.families import FAMILIES, Trial, trials

A100, L40S = TYPICAL["sm_80"], TYPICAL["sm_89"]
FORMATS = [
    *("dense-bf16", "dense-fp16", "layer-bf16", "layer-fp16", "fp8-row-row", "fp8-e4m3-e5m2", "fp8-e5m2-e4m3"),
    *("fp8-1x128-128x128", "fp8-1x128-1x128", "mxfp8-swizzled", "mxfp8-plain", "mxfp4-swizzled", "nvfp4-global"),
]
PROBLEMS = {
    "one_row": Problem(1, 200, 1096, "bias"),
    "ragged": Problem(139, 424, 2376, "input", BF16, "padded"),
    "odd": Problem(75, 407, 648, "in_place", FP16, "odd"),
    "fp32": Problem(333, 536, 40, "input", FP32, "padded"),
    "several_bands": Problem(2100, 296, 328, "in_place"),
}


def test_the_compiler_agrees_on_each_tiles_shared_memory_and_larger_gpus_get_deeper_rings():
    claims, stages = set(), {A100: [], L40S: []}
    for family, gpu in itertools.product(FAMILIES, stages):
        p = Trial(family, 300, 512, 4096, False).product
        for t in (each for each in sm80.tiles(p.format) if each.allows(p.format, p.terms, gpu)):
            launch = t.plan(p, gpu).launches[-1]
            tile, count = re.search(r"Tile<.*\d>(?=, InOrder)", launch.variant.name)[0], launch.params["stages"]
            assert count >= 2 and launch.shared_bytes <= gpu.shared_bytes_each(t.blocks_per_sm)
            claims.add(f"{tile}::STAGE_BYTES == {t.stage_bytes(p.format)} && {tile}::THREADS == {launch.block}")
            claims.add(f"Staging<{tile}>::BYTES <= {launch.shared_bytes} && {count} <= MAX_STAGES")
            stages[gpu].append(count)
    assert sum(stages[A100]) > sum(stages[L40S]) and len(stages[L40S]) > 0.9 * len(stages[A100])
    program = compiler.program_of(sm80.EMPTY_KERNEL, A100)
    source = "\n".join([program.source, *(f"static_assert({claim});" for claim in sorted(claims))])
    assert compiler.run_nvrtc(dataclasses.replace(program, source=source)).image


@pytest.mark.parametrize("sms", [14, 48, 108, 142, 188])
@pytest.mark.parametrize("family", ["dense", "layer"])
def test_default_plans_keep_a_gpu_of_any_size_busy(family, sms):
    """With work enough for every SM, idle SMs and the tokens that pad a tile waste at most half of the GPU's time."""
    gpu = dataclasses.replace(A100, sms=sms)
    for trial in trials(family, "test", 60):
        if trial.m > 64 and trial.m * trial.n * trial.k > 2**25 * sms:
            _, main, tail = next(choice.candidates(tiling.Problem.of(trial.product), gpu))
            rows = main.even_rows(trial.m, trial.n, gpu)
            parts = [(main, rows), (tail, trial.n - rows)] if tail else [(main, trial.n)]
            time = sum(-(-t.blocks(trial.m, n) // sms) * t.tokens * t.weight_rows / t.planes for t, n in parts)
            assert trial.m * trial.n / sms > time / 2, (trial, main, tail)


def test_a_few_tiles_past_a_whole_wave_get_a_launch_of_their_own():
    plans = choice.choose(Trial("int4", 160, 56 * 128, 8192, False).product, A100)
    default = next(iter(plans))
    assert [each.params["n"] for each in default.launches if each.variant.file == sm80.FILE] == [54 * 128, 256]
    assert named_plan(plans, default.config) == default
    assert named_plan(plans, default.config | {"tail_strips": 3}) is None


@pytest.mark.parametrize(
    "changes", [{"strips": 3}, {"planes": 0}, {"planes": 129}, {"step_k": "1>"}, {"more": 1}], ids=str
)
def test_a_config_names_only_a_tile_that_exists(changes):
    plans = choice.choose(Trial("dense", 300, 512, 2**16, False).product, A100)
    default = next(iter(plans))
    assert named_plan(plans, default.config) == default and named_plan(plans, default.config | changes) is None


@pytest.mark.parametrize(
    ("family", "arch", "most"),
    [
        *(("dense", arch, 2.3) for arch in ("sm_80", "sm_89", "sm_120")),
        *(("layer", arch, 3.5) for arch in ("sm_80", "sm_89", "sm_120")),
        *(("int4", arch, 3.5) for arch in ("sm_80", "sm_89", "sm_120")),
        ("fp8_row", "sm_80", 11),
        *(("fp8_row", arch, 7.5) for arch in ("sm_89", "sm_120")),
    ],
)
def test_the_largest_tiles_main_loop_has_few_instructions_an_mma(family, arch, most):
    form = FAMILIES[family].format
    listing = machine_code(
        compiler.get_cubin(compiler.program_of(sm80.tiles(form)[0].kernel(form, Terms.usual(form)), TYPICAL[arch]))
    )
    loops = (
        re.search(rf"^{label}:.*BRA[^`\n]*`\({label}\)", listing, re.M | re.S)
        for label in re.findall(r"^(\S+):", listing, re.M)
    )
    body = min((loop[0] for loop in loops if loop and "MMA." in loop[0]), key=len)
    assert body.count(" ;") / body.count("MMA.") <= most
    assert ("QMMA." in body) == (family == "fp8_row" and arch != "sm_80")


def plans_of(p):
    """On a newer GPU's own code paths, these check the FP8 mma."""
    problem, gpu = tiling.Problem.of(p), get_device(0).gpu
    tiles = [t._replace(planes=planes) for t in sm80.tiles(p.format) for planes in (1, 3)]
    return {t: t.plan(p, gpu) for t in tiles if t.suits(problem, gpu)}


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("name", FORMATS)
def test_tiles(gpu, name, problem):
    if get_device(0).gpu.has_wgmma and not name.startswith("fp8"):
        pytest.skip("only FP8 differs from sm_80's code paths")
    check_every_plan(Case(name, PROBLEMS[problem]), gpu, lambda p: list(plans_of(p).values()))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_microscaled_tokens_are_expanded_along_the_longest_k(arch):
    expand, *_ = next(iter(choice.choose(Trial("nvfp4", 128, 16, 2**30, False).product, TYPICAL[arch]))).launches
    assert expand.grid[1] * expand.grid[2] * expand.block * 8 >= 2**30

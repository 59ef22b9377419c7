"""Runs compute-sanitizer's memcheck, racecheck and synccheck over every kernel family and form, at ragged shapes.

    python -m tests.sanitize [--every-kernel] [--only one_pass] [--tools memcheck] [-- options for compute-sanitizer]

The launches are planned and compiled here. sanitized_launches.py then makes them under each tool, in several processes.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import nvkern
from nvkern.core import dispatch, plan, preparation
from nvkern.core.strided_copy import with_copies
from nvkern.gemm import choice, sm80, sm90, sm90_choice, small, tiling
from nvkern.ops.quant.quantized_formats import FORMATS, MICROSCALED
from nvkern.runtime import compiler
from nvkern.runtime.device import get_device
from nvkern.runtime.parallel import compile_missing
from nvkern.tuning import samples
from tests.support.backends import BACKENDS, as_sm_80, why_no_gpu

ROOT = Path(__file__).resolve().parents[1]
# Padding makes an overrun land in no other allocation. The bindings probe the driver with calls that are meant to fail.
TOOLS = {"memcheck": ["--padding", "256", "--report-api-errors", "no"], "racecheck": [], "synccheck": []}
GEMM_ROWS = (3, 13, 29, 53, 101, 301)
SWEPT_CASES = 150
MOST_STAGES = 16  # of the Hopper GEMM's ring
SMALL_FILES = "gemm/small.cu", "gemm/small_grouped.cu"
# Whole K tiles for each warp: of the experts' small kernels, and of a dense block of 16 warps
WHOLE_TILES_K, LONGEST_K = 1056, 17440
FEW_SMS = 2


def ragged_calls():
    """The signature and scalars of each. Only a call's layouts are kept: its op makes the values."""
    # These import torch, which the processes that compile should not wait for.
    from nvkern.ops.linear.packing import MXFP8_UNPACK
    from tests.support import draws, gemm_cases, moe_cases, op_calls, weight_cases

    calls = [op_calls.call_of(name, tokens) for name in op_calls.EVERY_CALL for tokens in (5, 301)]
    calls += [op_calls.swiglu((7,), 397, gemm_cases.FP16), op_calls.mhc("mhc_post", (5,), 135)]
    calls += [op_calls.mhc(op, (5,), 136, norm=False) for op in ("mhc_pre", "mhc_fused_post_pre")]
    calls += [op_calls.sampled("moe_route", tokens, "softmax") for tokens in (1100, 4500)]
    calls.append(op_calls.quantize("mxfp8", (131, 70), swizzle=True))
    calls.append(op_calls.quantize("nvfp4", (3, 131, 70), swizzle=True))
    calls += [op_calls.quantize(f, (2, 5, 602), group_size=size) for f in ("int4", "uint4") for size in (32, 256)]
    for format, rows in itertools.product(FORMATS, (72, 37)):  # only the first has aligned columns
        calls.append(op_calls.quantize(format, (2, rows, 602), swizzle=format in MICROSCALED, by_columns=True))
    for format, columns in itertools.product(("fp8_row", "int4", "uint4"), (2306, 30002)):  # the last in several rounds
        whole = {"group_size": columns} if format != "fp8_row" else {}
        calls.append(op_calls.quantize(format, (12, columns), gemm_cases.FP32, by_columns=True, **whole))
    calls.append(op_calls.quantize("fp8_tensor", (72, 250), by_columns=True, align_rows=True, **op_calls.DELAYED))
    given = op_calls.DELAYED["scale"]
    calls += [op_calls.quantize("nvfp4", (72, 250), by_columns=each, scale=given) for each in (False, True)]
    for index, (name, m) in enumerate(itertools.product(gemm_cases.FORMATS, GEMM_ROWS)):
        layout = "dense" if m == GEMM_ROWS[-1] else ("odd", "dense", "padded")[index // len(GEMM_ROWS) % 3]
        calls.append(op_calls.gemm(gemm_cases.random_case(name, m, 136, 328, "input", layout=layout)))
    for name, layout in itertools.product(("fp8-e5m2-e4m3", "nvfp4-plain"), ("dense", "padded")):
        calls.append(op_calls.gemm(gemm_cases.random_case(name, 29, 136, 233, "input", layout=layout, any_k=True)))
    calls.append(op_calls.gemm(gemm_cases.random_case("fp8-row-row", 29, 136, 0, "input")))  # K = 0 has its own kernel
    # Even an eighth of this K goes round the ring.
    for name, m in itertools.product(
        ("dense-bf16", "layer-bf16", "fp8-1x128-128x128", "fp8-1x128-1x128", "nvfp4-global"), GEMM_ROWS
    ):
        calls.append(op_calls.gemm(gemm_cases.random_case(name, m, 136, 8 * 128 * MOST_STAGES + 1032, "input")))
    packed = [
        weight_cases.random_case(name, m, 136, 352, bias=more["dtype"], **more)
        for (name, more), m in itertools.product(weight_cases.KINDS, GEMM_ROWS)
        if more["addend"] and (m in (13, 301) or (name == "plain" or more["dtype"] == gemm_cases.BF16))
    ]
    for m in GEMM_ROWS:  # a gate of whole blocks has kernels of its own
        packed.append(weight_cases.random_case("fp8_128x128", m, 256, 352, fp8_activations=True, activation="swiglu"))
    for name, m in itertools.product(("uint4", "nvfp4", "fp8_128x128"), GEMM_ROWS):
        packed.append(weight_cases.random_case(name, m, 136, 8 * 128 * MOST_STAGES + 1056, ordered=True))
    for name, m in itertools.product(("uint4", "mxfp4", "nvfp4", "fp8_row", "fp8_128x128"), (3, 13)):
        packed.append(weight_cases.random_case(name, m, 136, LONGEST_K))
    calls += map(op_calls.linear, packed)
    # These come first, so that the blocks that take several items take long ones.
    experts = [moe_cases.random_case(name, 14, width=WHOLE_TILES_K, inner=544) for name in ("uint4", "mxfp4", "nvfp4")]
    experts += [moe_cases.random_case(name, 5, width=8352, inner=32) for name in ("fp8_row", "fp8_128x128")]
    experts += [
        moe_cases.random_case(name, tokens, dtype=dtype, top_k=top_k, width=width, inner=inner, **more)
        for (name, more), dtype in itertools.product(weight_cases.DECODERS, (gemm_cases.BF16, gemm_cases.FP16))
        for tokens, top_k, width, inner in [
            (1, 9, 96, 32),
            (5, 3, 96, 32),
            (85, 3, 96, 32),
            (85, 3, 160, 160),
            (85, 3, 160, 128),
        ]
    ]
    experts += [
        moe_cases.random_case(name, 85, width=128 * MOST_STAGES + 160, inner=32, **more)
        for name, more in moe_cases.KINDS.values()
    ]
    experts += [
        moe_cases.grouped_case(name, sizes, 5, n=n, dtype=dtype)
        for name, dtype in itertools.product(moe_cases.GROUPED_FORMATS, (gemm_cases.BF16, gemm_cases.FP32))
        for sizes, n in [([130, 0, 77], 37), ([130, 0, 77], 64), ([130, 0, 77], 136), ([330, 0, 77], 136)]
    ]
    swept = [case for case in map(draws.draw, range(SWEPT_CASES)) if not case.mistake]

    with preparation.rehearsal() as made:
        layer = op_calls.call_of("layer").on(BACKENDS["numpy"]).function
        dispatch.call(MXFP8_UNPACK, layer._weight, (), (), None, None, None)
        nvkern.MxFp8MarlinLinear.fuse(layer, layer)
        for format in weight_cases.PACKED_FORMATS:
            weight_cases.Weight.random(format, (2, 37, 352)).packed(BACKENDS["numpy"]).unpack()
        for call in calls:
            call()
        for case in experts:
            case.bind(BACKENDS["numpy"])()
        for case in swept:
            case.call(case.out)
    return made + [each for name in samples.names() for each in samples.rehearse(name)]


def traits(variant, has_cluster, every_kernel):
    """A tile with its flags is one thing to cover, and a format another; their pairs are, too, with `every_kernel`."""
    if every_kernel:
        return {(variant.name, has_cluster)}
    function, *arguments = re.findall(r"Int4<.*?>|\w+", variant.name)  # those arguments are part of a format
    tile = [each for each in arguments if re.fullmatch(r"\d+|true|false|\w+Epilogue", each)]
    return {(function, has_cluster, *tile), (function, *(each for each in arguments if each not in tile))}


def ring_traits(launch):
    """Only a ring that is gone round shows whether a stage is refilled too soon.

    The small kernels' rings are in registers, and they load whole K tiles with no tests.
    """
    if launch.variant.file in SMALL_FILES and (k := launch.params["k"]) >= WHOLE_TILES_K:
        return {("ring", launch.variant.name.partition(", Terms")[0], "ByIds" in launch.variant.name, k >= LONGEST_K)}
    if launch.variant.file != sm90.FILE or launch.params["steps"] <= MOST_STAGES:
        return set()
    scale_and_parts = launch.variant.name.split(", ", 2)[2].partition(", Terms")[0]
    return {("ring", scale_and_parts, launch.cluster[0] > 1, launch.params["row_groups"])}


def gemm_plans(choose, p, gpu):
    """`choose` offers few plans at a shape. Here every kernel and kind of cluster gets one too."""
    yield from choose(p, gpu)
    if p.k and gpu.has_wgmma and sm90.can_load(p):
        problem = tiling.Problem.of(p)
        if p.m <= 16:
            yield from (each.plan(p, gpu) for each in itertools.chain(*small.choices(problem, gpu)))
        table = tiling.table(p.format, sm90_choice.widths(problem.kind))
        kinds = {
            (sm90.kernel(problem.kind, each), each.multicast, each.splits > 1, each.planes > 1): each
            for each in table.where(problem.suits(table)).rows()
        }
        yield from (sm90.plan(p, gpu, each) for each in kinds.values())
    elif p.k:
        tiles = [each._replace(planes=planes) for each in sm80.tiles(p.format) for planes in (1, 2)]
        yield from (each.plan(p, gpu) for each in tiles if each.suits(tiling.Problem.of(p), gpu))


def runs_of(signature, scalars, gpu):
    checked = plan.check(signature)
    with mock.patch.object(choice, "choose", functools.partial(gemm_plans, choice.choose)):
        plans = list(signature.op.choose(checked.arguments, gpu))
    return [(signature, gpu, with_copies(each, signature, checked), scalars) for each in plans]


def staying_traits(launch):
    """What a block reuses from one item to the next follows its parts and its terms, but hardly its format or width."""
    name = re.sub(r"Int4<.*?>", "", launch.variant.name)
    parts = re.findall(r"^\w+|\w+(?:Loader|Loop|Epilogue)|Grouped|true|false", name)
    return {("stays", launch.cluster[0] > 1, *parts), *(("stays", *each) for each in ring_traits(launch))}


def runs_on_few_sms(runs):
    """Those of the same call, each with the traits of the launches whose grid has shrunk: their blocks stay."""
    signature, gpu, _, scalars = runs[0]
    grids = {(str(run[2].config), each.variant): math.prod(each.grid) for run in runs for each in run[2].launches}
    for run in runs_of(signature, scalars, dataclasses.replace(gpu, sms=FEW_SMS)):
        config, launches = str(run[2].config), run[2].launches
        shrunk = [each for each in launches if 2 * math.prod(each.grid) <= grids.get((config, each.variant), 0)]
        yield run, set().union(*map(staying_traits, shrunk))


def choose_runs(calls, gpu, every_kernel):
    """What sanitized_launches.py takes. The first list has all traits; the second, more shapes for the same kernels."""

    def with_traits(run):
        found = (traits(launch.variant, launch.cluster != (1, 1, 1), every_kernel) for launch in run[2].launches)
        return run, set().union(*found, *map(ring_traits, run[2].launches))

    runs, covering, covered = [runs_of(*call, gpu) for call in calls], [], set()
    offered = map(with_traits, itertools.chain(*runs))
    for run, found in itertools.chain(offered, *map(runs_on_few_sms, filter(None, runs))):
        if new := found - covered:
            covering.append(run)
            covered |= new
    kernels = {launch.variant for run in covering for launch in run[2].launches}
    known = [[run for run in each if {launch.variant for launch in run[2].launches} <= kernels] for each in runs]
    return covering, [each[index % len(each)] for index, each in enumerate(known) if each]


@dataclasses.dataclass
class Job:
    tool: str
    count: int
    log: Path
    process: subprocess.Popen

    @staticmethod
    def start(sanitizer, tool, options, runs, stem):
        stem.with_suffix(".pickle").write_bytes(pickle.dumps(runs))
        command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--print-limit", "20", *TOOLS[tool], *options]
        command += [sys.executable, "-m", "tests.sanitized_launches", stem.with_suffix(".pickle")]
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
        with open(stem.with_suffix(".log"), "w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
        return Job(tool, len(runs), stem.with_suffix(".log"), process)

    def stop(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def finish(self, deadline):
        """The number of plans that ran, and what went wrong or None."""
        try:
            ending = f"exit status {self.process.wait(max(deadline - time.monotonic(), 0))}"
        except subprocess.TimeoutExpired:
            self.stop()
            ending = "out of time"
        text = self.log.read_text(errors="replace")
        done = len(re.findall(r"^finished$", text, re.MULTILINE))
        is_clean = re.search(r"SUMMARY: 0 (errors|hazards)", text)
        if is_clean and done == self.count and self.process.returncode == 0:
            return done, None
        reports = re.findall(r"^========= (?!COMPUTE-SANITIZER)(.*\S.*)", text, re.MULTILINE)
        last = re.findall(r"^launching .*", text, re.MULTILINE)[-1:] if done < self.count else []
        lines = [*reports[:4], *last, *text.splitlines()[-1:]]
        return done, "\n    ".join([f"  {self.log}: {ending}", *(line.strip()[:200] for line in dict.fromkeys(lines))])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--every-kernel", action="store_true", help="each format with each tile; it takes longer")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the plans with a kernel whose name has it")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 15), help="for all the tools")
    parser.add_argument("--seconds", type=float, default=240, help="the limit on the tools' time")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/sanitize")
    parser.add_argument("options", nargs="*", help="for compute-sanitizer, after --")
    args = parser.parse_args()
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if reason := why_no_gpu() or (not sanitizer and "compute-sanitizer, of the CUDA toolkit, is not on the PATH"):
        sys.exit(f"nothing was checked: {reason}")

    calls, gpu = ragged_calls(), get_device(0).gpu
    native, portable = choose_runs(calls, gpu, args.every_kernel), choose_runs(calls, as_sm_80(gpu), args.every_kernel)
    covering, more = (
        [run for run in runs + others if any(re.search(args.only, each.variant.name) for each in run[2].launches)]
        for runs, others in zip(native, portable, strict=True)
    )
    if not covering:
        sys.exit(f"nothing was checked: no kernel's name has {args.only!r}")
    programs = {compiler.program_of(launch.variant, run[1]) for run in covering for launch in run[2].launches}
    if faults := list(filter(None, compile_missing(programs))):
        sys.exit(f"nothing was checked: {faults[0]}")

    args.logs.mkdir(parents=True, exist_ok=True)
    shares, jobs, start, is_clean = max(args.jobs // len(args.tools), 1), [], time.monotonic(), True
    try:
        for tool in args.tools:
            # The runs of a kernel stay together, since instrumenting it costs more than running it.
            runs = covering + (more if tool == "memcheck" else [])
            runs.sort(key=lambda run: (run[1].level, run[2].launches[-1].variant.name))
            for share in range(shares):
                part = runs[len(runs) * share // shares : len(runs) * (share + 1) // shares]
                jobs.append(Job.start(sanitizer, tool, args.options, part, args.logs / f"{tool}-{share}"))
        print(f"{len(programs)} kernels, for {gpu.arch} and with the sm_80 code paths")
        for tool in args.tools:
            ours = [job for job in jobs if job.tool == tool]
            counts, faults = zip(*(job.finish(start + args.seconds) for job in ours), strict=True)
            ran = f"{sum(counts)} of {sum(job.count for job in ours)} plans ran by {time.monotonic() - start:.0f} s"
            print(f"{tool}: {'FAILED' if any(faults) else 'clean'}, {ran}", *filter(None, faults), sep="\n", flush=True)
            is_clean &= not any(faults)
    finally:
        for job in jobs:
            job.stop()
    return int(not is_clean)


if __name__ == "__main__":
    sys.exit(main())

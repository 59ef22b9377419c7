"""What sanitize.py launches, and how it reads the tools' reports."""

import functools
import pickle
import subprocess
import time

import pytest

from nvkern.core.plan import OPS
from nvkern.core.strided_copy import STRIDED_COPY, variants_of
from nvkern.runtime.gpu import TYPICAL
from tests import sanitize

ragged_calls = functools.cache(sanitize.ragged_calls)


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
def test_it_covers_each_tile_and_each_format_of_every_listed_kernel(arch):
    gpu = TYPICAL[arch]
    covering, more = pickle.loads(pickle.dumps(sanitize.choose_runs(ragged_calls(), gpu, False)))
    launched = {launch.variant for _, _, plan, *_ in covering for launch in plan.launches}
    covered = {trait for variant in launched for trait in sanitize.traits(variant, False, False)}
    listed = {variant for op in OPS.values() for variant in variants_of(op, gpu)}
    assert {trait for variant in listed for trait in sanitize.traits(variant, False, False)} - covered == set()
    assert STRIDED_COPY in launched and any(variant.file == "gemm/sum.cu" for variant in launched)
    assert {launch.variant for _, _, plan, *_ in more for launch in plan.launches} <= launched

    # These reuse their buffers only in a block's second item.
    on_few = [launch for _, own, plan, _ in covering if own.sms == sanitize.FEW_SMS for launch in plan.launches]
    for part in ["small_grouped", *["Persistent", "Grouped", "NarrowEpilogue", "one_pass"] * gpu.has_wgmma]:
        assert any(part in launch.variant.name for launch in on_few), part
    assert any(each.variant.file == "gemm/small_grouped.cu" and each.params["k"] > 1024 for each in on_few)


@pytest.mark.parametrize(
    ("log", "command", "fault"),
    [
        ("finished\n========= ERROR SUMMARY: 0 errors", "true", None),
        ("finished\n========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", "true", None),
        ("finished\n========= RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)", "true", "2 hazards"),
        ("========= Invalid __global__ read\nfinished\n========= ERROR SUMMARY: 10 errors", "false", "Invalid"),
        ("launching tgv_gemm\n========= ERROR SUMMARY: 0 errors", "true", "launching tgv_gemm"),
        ("finished", "true", "exit status 0"),
        ("launching tgv_gemm", "cat", "out of time"),
    ],
)
def test_only_a_finished_run_with_no_report_is_clean(tmp_path, log, command, fault):
    (tmp_path / "log").write_text(log)
    with subprocess.Popen([command], stdin=subprocess.PIPE, start_new_session=True) as process:
        job = sanitize.Job("memcheck", 1, tmp_path / "log", process)
        _, found = job.finish(time.monotonic() + (0 if command == "cat" else 60))
    assert found is None if fault is None else fault in found

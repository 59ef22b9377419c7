"""A short run of sweep.py, and the plans of its cases on every kind of GPU."""

import ctypes
import dataclasses
import functools

import numpy as np
import pytest

from nvkern.core import preparation
from nvkern.core.plan import OPS
from nvkern.gemm import sm80, sm90
from nvkern.runtime.gpu import TYPICAL
from tests import sweep
from tests.support import draws
from tests.support.backends import BACKENDS, bits
from tests.support.fake_driver import FakeBackend
from tests.support.guarded import guarded_scratch, poison
from tests.support.launches import check_launch
from tests.support.op_calls import call_of

CASES, CHUNK = 400, 50


@functools.cache
def cases():
    return [draws.draw(seed) for seed in range(CASES)]


@functools.cache
def legal_calls():
    legal = [(seed, case) for seed, case in enumerate(cases()) if not case.mistake]
    return [
        (seed, signature.op, checked) for seed, case in legal for signature, checked, _ in case.call.rehearsed(case.out)
    ]


@pytest.mark.parametrize("first", range(0, CASES, CHUNK))
@pytest.mark.parametrize("place", ["torch-cpu", pytest.param("torch", marks=pytest.mark.gpu)])
def test_legal_cases_are_right_and_the_others_refused(place, first):
    faults = [fault for seed in range(first, first + CHUNK) if (fault := sweep.run(seed, BACKENDS[place])[1])]
    if faults:
        pytest.fail("\n".join([*faults, "To repeat one: python -m tests.sweep --cases 1 --first SEED"]), pytrace=False)


def test_most_cases_are_legal_and_they_reach_every_op():
    assert 0.9 * CASES <= sum(not case.mistake for case in cases()) < CASES
    assert set(OPS) - {op.name for _, op, _ in legal_calls()} <= {"mxfp8_unpack", "mxfp8_fuse", "unpack_weight"}


def test_a_seed_gives_one_case():
    assert [str(draws.draw(seed)) for seed in range(20)] == [str(case) for case in cases()[:20]]


@pytest.mark.parametrize("fault", ["skips", "overruns"])
def test_a_faulty_op_is_caught(monkeypatch, fault):
    store = preparation.store

    def faulty_store(destination, values):
        store(destination, values)
        if fault == "overruns":
            ctypes.memset(np.lib.array_utils.byte_bounds(destination)[1], 0, 1)
        else:
            bits(destination)[(-1,) * destination.ndim] = bits(poison((), destination.dtype))

    seeds = [seed for seed, case in enumerate(cases()) if not case.mistake and case.name.startswith(("mhc", "dense"))]
    monkeypatch.setattr(preparation, "store", faulty_store)
    for seed in seeds[:20]:
        assert sweep.run(seed, BACKENDS["numpy"])[1].startswith(f"seed {seed}: AssertionError")


def test_scratch_starts_as_nan_and_a_write_past_it_is_caught(fake):
    call = call_of("moe").on(backend := FakeBackend())
    with pytest.raises(AssertionError, match="1 bytes outside"), guarded_scratch(backend) as made:
        call()
        (scratch,) = (each.array for each in made)
        assert (scratch.host == 0xFF).all()
        assert scratch.address <= fake.launches[-1].params["results"] < scratch.address + scratch.host.size
        ctypes.memset(scratch.address + scratch.host.size, 0, 1)


def test_the_cases_reach_each_kernel_of_the_experts_and_tails():
    of_experts, with_tails = set(), set()
    for seed, op, checked in legal_calls():
        taken = cases()[seed].pick(op.choose(checked.arguments, cases()[seed].gpu(TYPICAL["sm_90a"])))
        if op.name == "moe":
            of_experts.add((taken.config["kernel"], taken.config["pairs"]))
        elif sum(each.variant.file in (sm80.FILE, sm90.FILE) for each in taken.launches) > 1:
            with_tails.add(taken.launches[-1].variant.file)
    assert of_experts == {("scan", 0), ("small", 0), ("tiled", 0), ("wgmma", 0), ("wgmma", 1)}
    assert with_tails >= {sm80.FILE, sm90.FILE}


@pytest.mark.parametrize("arch", TYPICAL)
def test_every_candidate_plan_fits_the_gpu(arch):
    for seed, op, checked in legal_calls():
        gpu = dataclasses.replace(TYPICAL[arch], sms=draws.FEW_SMS) if cases()[seed].on_few_sms else TYPICAL[arch]
        candidates = list(op.choose(checked.arguments, gpu))
        assert {launch.variant for launch in candidates[0].launches} <= set(op.variants(gpu)), f"seed {seed}"
        for candidate in candidates:
            try:
                for launch in candidate.launches:
                    check_launch(launch, gpu, op, checked.arguments, candidate.scratch)
            except Exception as error:
                error.add_note(f"in the plan {dict(candidate.config)} of seed {seed}")
                raise

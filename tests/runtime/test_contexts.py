"""Green and other contexts, several GPUs, and older drivers."""

import contextlib

import numpy as np
import pytest

import nvkern
from nvkern.runtime import driver
from nvkern.runtime.device import device_count
from tests.support.backends import BACKENDS, green_context
from tests.support.fake_driver import Array, FakeBackend, GuardedArray, Producer, installed
from tests.support.launches import launches_of
from tests.support.op_calls import assert_same_bits, call_of

SM_IDS = """
#include "base.cuh"
__global__ void mark_sm(int* marks) {
  u32 sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  griddep_wait();
  marks[sm] = 1;
}
"""
MARK_SM = nvkern.Kernel(SM_IDS, "mark_sm")


def contexts_of(fake, function):
    return {launch.context for launch in launches_of(fake, function)}


@pytest.mark.parametrize("green", [True, False])
@pytest.mark.parametrize("kind", [Array, GuardedArray, Producer])
@pytest.mark.parametrize("name", ["swiglu", "mhc_pre", "layer"])
def test_a_call_runs_in_the_threads_context(fake, name, kind, green):
    call = call_of(name, 300).on(FakeBackend(kind))
    primary, first, second = fake.primary(), fake.new_context(0, green), fake.new_context(0, green)
    for context in (first, first, primary, primary, primary, first, second, primary):
        fake.set_context(context)
        assert contexts_of(fake, call) == {context}
        assert fake.thread.contexts == [context]


@pytest.mark.parametrize("green", [True, False])
def test_a_users_kernel_runs_in_the_threads_context(fake, green):
    marks, other, stream = Array(np.zeros(256, np.int32)), fake.new_context(0, green), fake.new_stream()
    for context in (fake.primary(), other, fake.primary(), other):
        fake.set_context(context)
        assert contexts_of(fake, lambda: MARK_SM(marks, grid=1, block=1)) == {context}
        assert contexts_of(fake, lambda: MARK_SM(marks, grid=1, block=1, stream=stream)) == {fake.primary()}


@pytest.mark.parametrize("green", [True, False])
def test_a_stream_of_the_primary_context_works_under_another(fake, green):
    backend, stream = FakeBackend(), fake.new_stream()
    call = call_of("swiglu").on(backend)
    fake.set_context(fake.new_context(0, green))
    assert contexts_of(fake, lambda: call(stream=stream)) == {fake.primary()}
    with backend.using(stream):
        assert contexts_of(fake, call) == {fake.primary()}


def test_a_green_contexts_stream_works_under_the_primary(fake):
    green = fake.new_context(green=True)
    call, stream = call_of("swiglu").on(FakeBackend()), fake.new_stream(green)
    assert contexts_of(fake, lambda: call(stream=stream)) == {green}


def test_another_gpus_green_context_is_not_used(fake):
    fake.set_context(fake.new_context(1, green=True))
    assert contexts_of(fake, call_of("swiglu").on(FakeBackend())) == {fake.primary(0)}


def test_a_context_is_loaded_once(fake):
    call = call_of("swiglu").on(FakeBackend())
    fake.set_context(fake.new_context(green=True))
    call(), call(), call()
    assert fake.calls["cuModuleLoadData"] == 1


@pytest.mark.gpu
def test_a_green_context_confines_kernels_and_keeps_their_bits():
    backend = BACKENDS["torch"]
    calls = [call_of(name, tokens).on(backend) for name in ("swiglu", "mhc_pre", "layer") for tokens in (5, 300)]
    expected = [[backend.get(result) for result in call()] for call in calls]
    everywhere, confined = (backend.put(np.zeros(1024, np.int32)) for _ in range(2))
    with green_context(16):
        MARK_SM(confined, grid=8192, block=1024)
        results = [call() for call in calls]
    MARK_SM(everywhere, grid=8192, block=1024)
    assert 0 < backend.get(confined).sum() <= 16 < backend.get(everywhere).sum()
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(map(backend.get, result), wanted)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_framework_that_changes_the_context_as_it_leaves_a_stream_misplaces_no_launch(fake, monkeypatch, is_given):
    adapter = nvkern.interop.arrays.adapter_of(Array(np.zeros(1)))
    using_stream, stream = adapter.using_stream, fake.new_stream(fake.primary(1))

    @contextlib.contextmanager
    def leaving_for_gpu_0(*arguments):
        with using_stream(*arguments):
            yield
        fake.set_context(fake.primary(0))

    monkeypatch.setattr(adapter, "using_stream", leaving_for_gpu_0)
    fake.set_context(fake.primary(1))
    call = call_of("swiglu")
    call.having({"x": call.arrays["x"].copy("F")}).on(FakeBackend(Array, 1))(stream=stream if is_given else None)
    assert [launch.context for launch in fake.launches] == [fake.primary(1)] * 2
    assert fake.thread.contexts == [fake.primary(1)]


@pytest.mark.parametrize(("version", "in_graphs"), [((12, 2), False), ((12, 3), True), ((12, 8), True)])
def test_pdl_is_captured_only_where_the_driver_can(version, in_graphs):
    with installed(version=version) as fake:
        fake.set_context(fake.primary())
        backend, stream, marks = FakeBackend(), fake.new_stream(), Array(np.zeros(256, np.int32))
        call = call_of("layer").on(backend)

        def launch_both():
            call(pdl=True)
            MARK_SM(marks, grid=1, block=1, pdl=True)

        with backend.using(stream):
            for _ in range(2):
                with fake.capturing(stream) as captured:
                    launch_both()
                assert [launch.pdl for launch in captured] == [in_graphs] * 2
                assert [launch.pdl for launch in launches_of(fake, launch_both)] == [True] * 2
            fake.calls.clear()
            call(pdl=True)
        assert ("cuStreamIsCapturing" in fake.calls) != in_graphs


def test_a_cuda_11_driver_is_named_as_too_old():
    with installed(version=(11, 8)), pytest.raises(nvkern.Error, match=r"too old: it supports CUDA 11\.8"):
        device_count()
    with installed(version=None):
        assert driver.why_no_gpu() == "no NVIDIA driver: libcuda.so.1 was not found"

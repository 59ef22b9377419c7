"""What reaches the driver, as the fake one records it."""

import re

import pytest
from numpy.lib.stride_tricks import as_strided

import nvkern
from nvkern.core import repeats
from nvkern.interop import staging
from nvkern.interop.adapter import Adapter
from nvkern.runtime import device, gpu
from nvkern.runtime.driver import cuda
from tests.support.backends import bits
from tests.support.fake_driver import A100, H100, T4, Array, FakeBackend, GuardedArray, Map, Producer, installed
from tests.support.launches import addresses_in, forbid_the_long_way, launches_of
from tests.support.op_calls import EVERY_CALL, call_of, naming
from tests.support.processes import python

FRAMEWORKS = [Array, GuardedArray]


@pytest.mark.parametrize("kind", FRAMEWORKS)
@pytest.mark.parametrize("name", EVERY_CALL)
def test_a_repeated_call_goes_the_short_way_with_its_own_addresses(fake, monkeypatch, name, kind):
    backend = FakeBackend(kind)
    calls = [call_of(name).on(backend) for _ in range(2)]
    outs = [[backend.put(blank) for blank in call_of(name).blanks()] for _ in calls]
    first = launches_of(fake, lambda: calls[0](outs[0]))
    forbid_the_long_way(monkeypatch)
    own = [{each.address for each in [*call.arrays.values(), *out]} for call, out in zip(calls, outs, strict=True)]
    for turn in (0, 1, 0, 1, 1):
        launches = launches_of(fake, lambda turn=turn: calls[turn](outs[turn]))
        assert [(each.name, each.grid, each.pdl) for each in launches] == [(e.name, e.grid, e.pdl) for e in first]
        assert own[turn] <= addresses_in(launches)
        assert not own[1 - turn] & addresses_in(launches)


@pytest.mark.parametrize("kind", FRAMEWORKS)
def test_a_repeated_call_does_not_pass_by_a_tracer_of_real_arrays(fake, monkeypatch, kind):
    call, tracers = call_of("swiglu").on(FakeBackend(kind)), []
    monkeypatch.setattr(Adapter, "is_watched", lambda _: tracers)
    call(), call()
    tracers.append("one")
    monkeypatch.setattr(staging, "STAGERS", [staging.Stager(lambda *_: True, lambda *_: ("data", "scale"))])
    fake.launches.clear()
    assert list(call()) == ["data", "scale"] and not fake.launches


def test_arrays_at_known_addresses_are_not_looked_up(fake, monkeypatch):
    call = call_of("swiglu").on(FakeBackend(GuardedArray))
    call(), call()
    monkeypatch.setattr(repeats, "look_up", lambda *_: pytest.fail("the guard was not used"))
    fake.calls.clear()
    call()
    assert fake.calls == {"cuCtxGetCurrent": 1, "cuLaunchKernelEx": 1}


@pytest.mark.parametrize("kind", FRAMEWORKS)
def test_another_shape_at_the_same_address_gets_its_own_plan(fake, kind):
    scale = call_of("swizzle_scales").on(FakeBackend(kind)).arrays["scale"]
    counts = [37, 37, 37, 5, 5, 5, 37]
    for rows in counts:
        nvkern.swizzle_scales(scale[:rows])
    assert [launch.params["rows"] for launch in fake.launches] == counts


@pytest.mark.parametrize("kind", [*FRAMEWORKS, Producer])
@pytest.mark.parametrize("name", ["swiglu", "mhc_pre", "layer"])
def test_a_call_runs_on_its_arrays_gpu_and_leaves_the_current_context(fake, name, kind):
    call = call_of(name).on(FakeBackend(kind, 1))
    for context in (None, fake.primary(0), fake.primary(1), None):
        fake.set_context(context)
        assert {launch.context for launch in launches_of(fake, call)} == {fake.primary(1)}
        assert fake.thread.contexts == ([context] if context else [])


def test_tensor_maps_are_encoded_at_aligned_addresses_and_describe_their_arrays(fake):
    """The fake refuses a map that is not at a multiple of 64 bytes."""
    call = call_of("tgv-dense", 300).on(FakeBackend())
    maps = [value for launch in launches_of(fake, call) for value in launch.params.values() if isinstance(value, Map)]
    described = {(each.address, each.rows, each.stride_bytes) for each in maps}
    a, b = call.arrays["a"], call.arrays["b"]
    assert {(a.address, 300, a.host.strides[0]), (b.address, 272, b.host.strides[1])} <= described


def test_describing_a_gpu_opens_no_context():
    with installed((T4, A100, H100)) as driver:
        assert [device.describe_gpu(index).arch for index in (1, 2)] == ["sm_80", "sm_90a"]
        for describe in (device.describe_gpu, device.get_device):
            with pytest.raises(nvkern.Error, match="Fake T4 is sm_75; nvkern needs sm_80"):
                describe(0)
        assert driver.primaries == {}


@pytest.mark.parametrize(
    ("capability", "arch", "level"),
    [
        ((8, 6), "sm_80", 80),
        ((8, 7), "sm_87", 80),
        ((8, 9), "sm_89", 89),
        ((9, 0), "sm_90a", 90),
        ((10, 1), "sm_101", 100),
        ((10, 3), "sm_100", 100),
        ((11, 0), "sm_110", 110),
        ((12, 1), "sm_120", 120),
    ],
)
def test_each_gpu_gets_a_cubin_that_it_supports(capability, arch, level):
    described = gpu.describe("a GPU", *capability, 16, 101376)
    assert (described.arch, described.level) == (arch, level)


def test_the_fake_refuses_a_launch_in_another_context(fake):
    call_of("swiglu").on(FakeBackend())()
    (prepared,) = {each for op in nvkern.core.plan.OPS.values() for each in op.prepared.values()}
    fake.set_context(fake.primary(1))
    with pytest.raises(nvkern.Error, match="CUDA_ERROR_INVALID_HANDLE"):
        prepared.launch([0, 0], (0.0,) * len(prepared.op.scalars), 0)


def test_the_fake_leaves_nothing_behind():
    before = dict(vars(cuda)), device.open_devices()
    with installed():
        results = call_of("swiglu").on(FakeBackend(Producer))()
    assert (dict(vars(cuda)), device.open_devices()) == before
    assert not any(op.prepared for op in nvkern.core.plan.OPS.values())
    del results  # a finaliser that reached the real driver would fail


def test_the_fake_serves_a_subprocess():
    code = """
import numpy, nvkern
from tests.support import fake_driver
fake = fake_driver.install()
nvkern.swizzle_scales(fake_driver.Array(numpy.zeros((4, 4), numpy.uint8)))
print(*(launch.name for launch in fake.launches))
"""
    done = python("-c", code)
    assert (done.returncode, done.stdout, done.stderr) == (0, "swizzle_scales\n", "")


@pytest.mark.parametrize("stride_bytes", [2**32, -(2**32), 2**40, 2**63 - 256])
@pytest.mark.parametrize("name", EVERY_CALL)
def test_a_huge_stride_is_served_or_refused_by_name(fake, name, stride_bytes):
    ready = call_of(name).on(FakeBackend())
    for label, array in ready.arrays.items():
        for axis in (axis for axis, size in enumerate(array.shape) if size > 1):
            strides = [stride_bytes if at == axis else step for at, step in enumerate(array.host.strides)]
            huge = Array(as_strided(bits(array.host), array.shape, strides).view(array.dtype))
            try:
                ready.having({label: huge})()
            except ValueError as error:
                assert re.match(naming(label), str(error))
            else:
                assert abs(stride_bytes) < 2**40

"""A repeated call of a `Kernel` takes a short way, which must do and refuse just what the long one does."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest

import nvkern
from nvkern.runtime import kernel_repeats
from tests.support import fake_driver
from tests.support.backends import BACKENDS
from tests.support.fake_driver import FakeBackend, GuardedArray
from tests.support.user_kernels import SOURCE, emulate

LAUNCH = {"grid": 1, "block": 32}
put = FakeBackend().put


def ones(dtype=np.float32):
    return put(np.ones(8, dtype))


@pytest.fixture
def kernel(fake):
    """One call has gone before. `careful` counts the later ones that take the long way."""
    emulate(fake)
    made = nvkern.Kernel(SOURCE, "scale_add")
    made(None, ones(), ones(), 1.0, 8, **LAUNCH)
    with mock.patch.object(made, "_launch_with_care", wraps=made._launch_with_care) as made.careful:
        yield made


def test_a_repeat_has_its_own_addresses_numbers_and_stream(fake, kernel):
    stream, y = fake.new_stream(), put(np.zeros(16, np.float32))
    kernel(None, y, ones(), 2.5, 4, **LAUNCH)
    with FakeBackend().using(stream):
        kernel(None, y[12:], put(np.arange(4, dtype=np.float32)), -1.0, 3, **LAUNCH)
    kernel(None, y, ones(), 0.0, 1, **LAUNCH)
    assert y.host.tolist() == [2.5] * 4 + [0] * 9 + [-1, -2, 0]
    assert [each.stream for each in fake.launches[1:]] == [fake.stream(), stream, fake.stream()]
    assert not kernel.careful.called


def test_each_geometry_is_its_own(fake, kernel):
    changes = [{"grid": (2, 3)}, {"block": 64}, {"shared_bytes": 16}, {"grid": 2, "cluster": 2}, {"pdl": True}]
    for change in changes * 2:
        kernel(None, ones(), ones(), 1.0, 8, **LAUNCH | change)
    assert fake.launches[1:6] == fake.launches[6:] and len(set(fake.launches)) == 6
    assert kernel.careful.call_count == 5


@pytest.mark.parametrize(
    ("position", "make", "message"),
    [
        (1, lambda: ones(np.float64), "has dtype float64"),
        (1, lambda: ones()[::2], "not contiguous"),
        (1, lambda: put(np.ones(33, np.uint8)[1:].view(np.float32)), "not aligned"),
        (2, lambda: FakeBackend(device=1).put(np.ones(8, np.float32)), "different devices"),
        (3, lambda: 1e39, "float32 cannot hold"),
        (4, lambda: 2**31, "int32 cannot hold"),
        (4, lambda: 8.0, "takes int32"),
    ],
)
def test_a_repeat_is_checked(fake, kernel, position, make, message):
    args = [None, ones(), ones(), 1.0, 8]
    args[position] = make()
    with pytest.raises(ValueError, match=f"^(argument {position} of scale_add|the arrays).*{message}"):
        kernel(*args, **LAUNCH)
    assert len(fake.launches) == 1


def test_a_guard_that_fails_leaves_the_call_to_the_traits(fake):
    emulate(fake)
    kernel, guarded = nvkern.Kernel(SOURCE, "scale_add"), FakeBackend(GuardedArray).put
    x, y = guarded(np.ones(8, np.float32)), guarded(np.zeros(8, np.float32))
    with mock.patch.object(kernel, "_launch_with_care", wraps=kernel._launch_with_care) as careful:
        for size in 8, 8, 4, 8, 2:
            kernel(None, y[:size], x[:size], 1.0, size, **LAUNCH)
        assert y.host.tolist() == [5, 5, 4, 4, 3, 3, 3, 3] and careful.call_count == 1
        with pytest.raises(ValueError, match="not contiguous"):
            kernel(None, y, x[::-1], 1.0, 8, **LAUNCH)


def test_every_kind_of_value_is_packed_the_same_both_ways(fake):
    source = (
        "struct P { int a; }; __global__ void kinds(const void*, bool, bool, char, unsigned long, double, P, int*) {}"
    )
    kernel, seen = nvkern.Kernel(source, "kinds"), []
    fake.stand_ins["kinds"] = ["Q", "B", "B", "b", "Q", "d", "4s", "Q"], lambda block, *values: seen.append(values)
    x = ones()
    for _ in range(2):
        kernel(x, True, 1, -3, 2**63, 5, b"abcd", np.uint64(64), **LAUNCH)
    assert seen == [(x.address, 1, 1, -3, 2**63, 5.0, b"abcd", 64)] * 2
    for position, value in (2, 2), (3, 128), (4, -1), (6, b"abc"):
        args = [x, True, 1, -3, 2**63, 5, b"abcd", np.uint64(64)]
        args[position] = value
        with pytest.raises(ValueError, match=f"^argument {position} of kinds"):
            kernel(*args, **LAUNCH)


def test_what_needs_care_never_takes_the_short_way(fake, kernel):
    stream, other = fake.new_stream(), FakeBackend(GuardedArray).put(np.ones(8, np.float32))
    for _ in range(2):
        kernel(None, ones(), ones(), 1.0, 8, **LAUNCH, stream=stream)
        kernel(None, ones(), other, 1.0, 8, **LAUNCH)
        kernel(None, ones(), ones(), 1.0, 8, grid=[1], block=32)
        kernel(None, ones(), ones(), 1.0, 8, grid=0, block=32)
    for context in fake.primary(1), fake.new_context(green=True):
        fake.set_context(context)
        kernel(None, ones(), ones(), 1.0, 8, **LAUNCH)
    assert kernel.careful.call_count == 10
    assert [each.context for each in fake.launches[-2:]] == [fake.primary(0), context]


def test_an_old_driver_is_asked_about_a_capture_in_every_call_with_pdl():
    with fake_driver.installed(version=(12, 2)) as fake:
        fake.set_context(fake.primary())
        kernel, stream, y = nvkern.Kernel(SOURCE, "scale_add"), fake.new_stream(), ones()
        with FakeBackend().using(stream):
            kernel(None, y, y, 1.0, 8, **LAUNCH, pdl=True)
            with fake.capturing(stream):
                kernel(None, y, y, 1.0, 8, **LAUNCH, pdl=True)
        assert [each.pdl for each in fake.launches] == [True, False]


def test_the_memo_is_bounded(kernel, monkeypatch):
    monkeypatch.setattr(kernel_repeats, "MAX_KNOWN", 4)
    for grid in range(1, 12):
        kernel(None, ones(), ones(), 0.0, 8, grid=grid, block=32)
    assert [len(each._known) for each in kernel._repeats.values()] == [3]


def test_a_kernel_that_has_run_can_be_pickled_and_copied(fake):
    emulate(fake)
    (kernel := nvkern.Kernel(SOURCE, "scale_add"))(None, ones(), ones(), 1.0, 8, **LAUNCH)
    for other in pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel):
        other(None, y := ones(), ones(), 2.0, 8, **LAUNCH)
        assert y.host.tolist() == [3] * 8


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_repeats_on_each_framework(name):
    backend, kernel = BACKENDS[name], nvkern.Kernel(SOURCE, "scale_add")
    x, y = backend.put(np.arange(32, dtype=np.float32)), backend.put(np.zeros(32, np.float32))
    kernel(None, y, x, 1.0, 32, **LAUNCH)
    version = getattr(y, "_version", None)
    with mock.patch.object(kernel, "_launch_with_care", side_effect=AssertionError):
        kernel(None, y[16:], x, 2.0, 16, **LAUNCH)
    assert backend.get(y).tolist() == [i + 2 * max(i - 16, 0) for i in range(32)]
    assert version is None or y._version == version + 1
    with pytest.raises(ValueError, match="not contiguous"):
        kernel(None, y[::2], x, 1.0, 16, **LAUNCH)
    with pytest.raises(ValueError, match="has dtype float16"):
        kernel(None, y, backend.put(np.ones(32, np.float16)), 1.0, 16, **LAUNCH)

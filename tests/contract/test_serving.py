"""serving.py: whole on a GPU, and shortened on the fake driver, where a call's launches stand for its bits."""

import functools
import itertools
import random

import numpy as np
import pytest

from nvkern.runtime import compiler
from nvkern.tuning import warmup
from tests import serving
from tests.support.backends import BACKENDS
from tests.support.fake_driver import FakeBackend, GuardedArray

MOST = 1000


class Launches:
    """In place of `serving.Checksums`."""

    def __init__(self, fake, spoil, backend, count, most):
        self.fake, self.spoil, self.sums = fake, spoil, np.zeros((2, count), np.int64)

    def delay(self):
        self.fake.launches.clear()

    def add(self, half, index, results):
        launches = [(each.name, each.grid, each.block, each.shared_bytes, each.cluster) for each in self.fake.launches]
        self.sums[half, index] = hash((*launches, *(each.shape for each in results), self.spoil()))
        (stream,) = {each.stream.handle for each in self.fake.launches}
        assert stream > 2, "a launch went to the default stream"
        self.fake.launches.clear()

    def halves(self):
        return self.sums


@pytest.fixture
def rehearse(fake, monkeypatch):
    monkeypatch.setattr(warmup, "TOKEN_COUNTS", range(1, MOST + 1))
    monkeypatch.setattr(warmup, "run_all", lambda function, tasks, *_: list(itertools.starmap(function, tasks)))
    monkeypatch.setattr(warmup, "compile_all", lambda programs, _: len(compiler.get_cubins(list(programs))))

    def rehearse(names, count, spoil=lambda: None, most=MOST):
        streams, launches = (
            [fake.new_stream() for _ in range(serving.STREAMS)],
            functools.partial(Launches, fake, spoil),
        )
        return list(serving.serve(FakeBackend(GuardedArray), names, count, most, streams, launches))

    return rehearse


def test_the_same_call_has_the_same_launches_and_warm_up_has_them_all(rehearse):
    assert rehearse(serving.NAMES, 4000) == []


def test_other_bits_a_leak_and_a_late_kernel_are_each_caught(rehearse, monkeypatch):
    monkeypatch.setattr(warmup, "TOKEN_COUNTS", (1,))
    leaked = []
    faults = rehearse(["moe-int4"], 400, lambda: leaked.append([[] for _ in range(100)]) or len(leaked))
    assert [each[:16] for each in faults] == ["200 calls gave o", "memory grew by 2", "warm-up left out"]


def test_the_requests_have_every_token_count():
    requests = serving.requests_of(serving.NAMES, 50_000, 8192, random.Random(0))
    assert {each.tokens for each in requests} == set(range(1, 8193))


@pytest.mark.parametrize("name", serving.NAMES)
def test_a_checksum_tells_results_apart(name):
    backend = BACKENDS["torch-cpu"]
    model, checksums = serving.Model(name, backend, MOST), serving.Checksums(backend, 3, MOST)
    for half, (index, (tokens, routing)) in itertools.product(range(2), enumerate([(3, 0), (4, 0), (4, 1)])):
        checksums.add(half, index, model(tokens, routing))
    first, second = checksums.halves().tolist()
    assert first == second and len(set(first)) == 2 + (name not in serving.PLAIN)


@pytest.mark.gpu
@pytest.mark.long
def test_a_servers_calls_repeat_their_bits_in_flat_memory_on_warmed_kernels():
    backend = BACKENDS["torch"]
    streams = [backend.new_stream() for _ in range(serving.STREAMS)]
    assert list(serving.serve(backend, serving.NAMES, 100_000, 8192, streams, serving.Checksums)) == []

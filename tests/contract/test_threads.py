"""Calls from many threads and processes."""

import copy
import hashlib
import operator
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from examples import ffn_block
from nvkern.runtime.device import get_device
from nvkern.runtime.driver import cuda
from tests.support.backends import BACKENDS, forget_plans
from tests.support.op_calls import BY_TOKEN, EVERY_CALL, TOKENS, assert_same_bits, call_of
from tests.support.processes import finish, start

THREADS = 8


def at_once(backend, functions, rounds):
    """Each function's results in each round, from a thread and a stream of its own. The first round finds no plan."""
    barrier, interval = threading.Barrier(len(functions), timeout=60), sys.getswitchinterval()

    def work(function, stream):
        with backend.using(stream):
            barrier.wait()
            return [function() for _ in range(rounds)]

    streams = [backend.new_stream() for _ in functions]
    backend.synchronise()
    forget_plans()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(functions)) as pool:
            return list(pool.map(work, functions, streams))
    finally:
        sys.setswitchinterval(interval)
        backend.synchronise()


@pytest.mark.parametrize("name", ["swiglu", "mhc_pre", "layer", "scaled_addmm-mxfp8"])
def test_each_thread_gets_its_own_result(strided, name):
    """The calls have one signature, so they share one plan and its parameter buffer."""
    larger = call_of(name, TOKENS + THREADS)
    shared, rows = larger.on(strided), larger.per_token(TOKENS + THREADS)
    calls = [
        shared.having({label: strided.put(array[first : first + TOKENS].copy()) for label, array in rows.items()})
        for first in range(THREADS)
    ]
    for call, rounds in zip(calls, at_once(strided, calls, 12 if strided.on_gpu else 2), strict=True):
        expected = [strided.get(result) for result in call()]
        for results in rounds:
            assert_same_bits(map(strided.get, results), expected)


def test_eight_threads_on_eight_streams_run_the_example(strided, monkeypatch):
    weights = ffn_block.seeded_weights(*((512, 1408) if strided.on_gpu else (64, 128)))
    blocks = [ffn_block.Block(operator.call, weights, 8, strided.put)]
    for _ in range(THREADS - 1):
        blocks.append(copy.copy(blocks[-1]))
        blocks[-1].attended = strided.put(np.roll(strided.get(blocks[-1].attended), 1, axis=0))
    functions = [lambda block=block: block.forward(operator.call) for block in blocks]
    expected = [strided.get(function()) for function in functions]
    assert len({each.tobytes() for each in expected}) == THREADS
    if strided.on_gpu:
        monkeypatch.setattr(get_device(0), "_loaded", {})
    for wanted, rounds in zip(expected, at_once(strided, functions, 20 if strided.on_gpu else 2), strict=True):
        assert_same_bits(map(strided.get, rounds), [wanted] * len(rounds))


@pytest.mark.parametrize("name", BY_TOKEN)
def test_a_warm_call_works_in_a_thread_with_no_context(streaming, name):
    call = call_of(name).on(streaming)
    expected = [streaming.get(result) for result in call()]

    def work():
        assert int(cuda.cuCtxGetCurrent()[1]) == 0
        return call()

    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(work).result()
    streaming.synchronise()
    assert_same_bits(map(streaming.get, results), expected)


def digests(backend):
    calls = [call_of(name, tokens) for name in EVERY_CALL for tokens in (5, 300)]
    results = [b"".join(result.tobytes() for result in call.results(BACKENDS[backend])) for call in calls]
    return [hashlib.sha256(each).hexdigest() for each in results]


@pytest.mark.gpu
def test_another_process_gets_the_same_bits():
    other = start("-c", "from tests.contract import test_threads; print(*test_threads.digests('torch'))")
    ours, theirs = digests("torch"), finish(other)
    assert theirs.stdout.split() == ours, theirs.stderr

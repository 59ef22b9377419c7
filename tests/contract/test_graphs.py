"""Capture and replay, in torch's and CuPy's graphs."""

import gc
import operator
import weakref

import numpy as np
import pytest

from examples import ffn_block
from nvkern.core.formats import DType
from nvkern.interop.general import Buffer
from nvkern.interop.view import Layout
from nvkern.runtime.device import get_device
from tests.support.backends import BACKENDS, checking_graph, forget_plans
from tests.support.delays import Arena
from tests.support.op_calls import EVERY_CALL, WITH_SCRATCH, assert_same_bits, call_of, loaded


@pytest.fixture
def capturing(streaming):
    """The backend, on a stream that can be captured."""
    with streaming.using(streaming.new_stream()):
        yield streaming


@pytest.fixture
def torch():
    with BACKENDS["torch"].using(BACKENDS["torch"].new_stream()):
        yield BACKENDS["torch"]


def assert_replays(arena, results, replay, expected):
    """The operands were not there during the capture, so only the replay can have made the results."""
    arena.fill()
    replay()
    assert_same_bits(arena.results(results), expected)


def captured(arena, call=None):
    arena.fill(arena.stale)
    return arena.backend.capture(call or arena.call)


@pytest.mark.parametrize("name", [name for name in EVERY_CALL if not name.startswith(("layer", "packed"))])
def test_every_op_is_captured(capturing, name):
    arena = Arena(capturing, call_of(name))
    expected = arena.expected()
    assert_replays(arena, *captured(arena), expected)
    assert_replays(arena, *captured(arena, lambda: arena.call(arena.out)), expected)


def test_a_replay_uses_the_weight_that_was_set_after_the_capture(capturing):
    call = call_of("layer")
    expected, (input, weight, scale, bias) = call.results(capturing), map(capturing.put, call.arrays.values())
    layer = loaded(call.options["shape"], capturing.poisoned(weight.shape, np.uint8), scale)
    result, replay = capturing.capture(lambda: layer(input))
    layer.set_weight(weight, scale, bias=bias)
    replay()
    assert_same_bits([capturing.get(result)], expected)


@pytest.mark.parametrize("name", ["swizzle_scales", "mhc_pre", "scaled_addmm-mxfp8"])
def test_the_first_call_may_be_inside_a_capture(capturing, monkeypatch, tmp_path, name):
    arena = Arena(capturing, call_of(name))
    expected = arena.expected()
    monkeypatch.setattr(get_device(0), "_loaded", {})
    if name == "swizzle_scales":  # the quickest to compile
        monkeypatch.setenv("NVKERN_CACHE_DIR", str(tmp_path))
    forget_plans()
    assert_replays(arena, *captured(arena), expected)
    assert get_device(0)._loaded


@pytest.mark.parametrize("name", WITH_SCRATCH)
def test_a_graph_outlives_larger_calls_plans_and_other_graphs(capturing, name):
    arena, larger = Arena(capturing, call_of(name)), call_of(name, 300).on(capturing)
    expected = arena.expected()
    other, ours = captured(arena), captured(arena)
    larger()
    forget_plans()
    del other
    gc.collect()
    kept = larger()
    before = arena.results(kept)
    assert_replays(arena, *ours, expected)
    assert_same_bits(arena.results(kept), before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*WITH_SCRATCH, "swiglu"])
def test_a_cupy_graph_leaves_later_arrays_alone(name):
    """CuPy's pool would hand out again the scratch, and the copy of an input, that were freed in the capture."""
    import cupy

    backend, call = BACKENDS["cupy"], call_of(name)
    if name == "swiglu":
        call = call.having({"x": call.arrays["x"].copy("F")})
    with backend.new_stream():
        arena, pool = Arena(backend, call), cupy.cuda.MemoryPool()
        expected = arena.expected()
        with cupy.cuda.using_allocator(pool.malloc):
            graph = captured(arena)
            later = [backend.upload(np.full(512, 0x5A, np.uint8)) for _ in range(pool.free_bytes() // 512 + 4)]
        assert_replays(arena, *graph, expected)
        assert all((backend.get(array) == 0x5A).all() for array in later)


@pytest.mark.gpu
def test_a_buffer_may_be_dropped_in_the_middle_of_a_capture(torch):
    """Its finaliser frees device memory whenever the last reference goes, even in somebody else's capture."""
    arena = Arena(torch, call_of("swiglu"))
    expected = arena.expected()
    with get_device(0).current():
        buffers = [Buffer(Layout.dense((size,), DType.UINT8), 0) for size in (256, 2**24)]
    references = [weakref.ref(buffer) for buffer in buffers]

    def call_drop_and_call():
        first = arena.call()
        buffers.clear()
        assert not any(reference() for reference in references)
        return first + arena.call()

    assert_replays(arena, *captured(arena, call_drop_and_call), expected * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 48, 300])
def test_two_graphs_of_one_layer_replay_at_once(torch, m):
    call = call_of("layer", m).on(torch)
    inputs = call.arrays["input"], -call.arrays["input"]
    graphs = [checking_graph(torch, lambda input=input: call.function(input)) for input in inputs]
    streams = torch.new_stream(), torch.new_stream()
    torch.synchronise()
    for _ in range(1000):
        for stream, (_, replay, _) in zip(streams, graphs, strict=True):
            with torch.using(stream):
                replay()
    torch.synchronise()
    assert [wrong.item() for wrong, *_ in graphs] == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "replays"), [(1, 300), (48, 300), (300, 300), pytest.param(8, 10_000, marks=pytest.mark.long)]
)
def test_every_replay_of_the_example_gives_the_same_bits(torch, tokens, replays):
    block = ffn_block.Block(operator.call, ffn_block.seeded_weights(512, 1408), tokens, torch.put)
    wrong, replay, expected = checking_graph(torch, lambda: block.forward(operator.call))
    for _ in range(replays):
        replay()
    assert wrong.item() == 0

    def one_at_a_time(op, *arguments, **options):
        torch.synchronise()
        return op(*arguments, **options)

    assert_same_bits([torch.get(expected)], [torch.get(block.forward(one_at_a_time))])

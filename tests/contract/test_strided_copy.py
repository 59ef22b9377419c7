"""The copy of an input that a kernel cannot read where it lies."""

import itertools
import pickle

import numpy as np
import pytest

import nvkern
from nvkern.core import strided_copy
from nvkern.core.formats import DType
from nvkern.core.strided_copy import STRIDED_COPY, THREADS, TILE_BITS, copy_launch
from nvkern.interop.view import Layout
from nvkern.runtime import compiler, sources
from nvkern.runtime.gpu import TYPICAL
from nvkern.tuning import warmup
from nvkern.tuning.calls import Call
from tests.support import backends
from tests.support.backends import BACKENDS, bits
from tests.support.delays import Arena, assert_safe
from tests.support.fake_driver import Array, FakeBackend, GuardedArray, Map, Producer, aligned_bytes
from tests.support.launches import addresses_in, forbid_the_long_way
from tests.support.op_calls import EVERY_CALL, WEIGHTS, assert_same_bits, call_of, sliced

TILE = 1 << TILE_BITS


def tile_moves(p, block):
    """The kernel's arithmetic for a block. For each turn's load and store: whether, of which unit, and which slot."""
    column_bits, row_bits = p["column_bits"], TILE_BITS - p["column_bits"]
    last_column, last_row = (1 << column_bits) - 1, (1 << row_bits) - 1

    def slot_of(place):
        return place + (place >> max(column_bits, 5))

    block, first_column = divmod(block, (p["columns.size"] + last_column) >> column_bits)
    block, first_row = divmod(block, (p["rows.size"] + last_row) >> row_bits)
    first_column, first_row = first_column << column_bits, first_row << row_bits
    columns, rows = p["columns.size"] - first_column, p["rows.size"] - first_row
    source = first_row * p["rows.source_stride"] + first_column * p["columns.source_stride"]
    destination = first_row * p["rows.destination_stride"] + first_column
    outer = [value for name, value in p.items() if name.startswith("outer.")]  # in the order of their addresses
    for i in range(p["outer_count"]):
        size, source_stride, destination_stride = outer[3 * i : 3 * i + 3]
        block, index = divmod(block, size)
        source, destination = source + index * source_stride, destination + index * destination_stride
    assert block == 0

    turn = np.arange(TILE)
    row = turn & last_row if p["reads_down_columns"] else turn >> column_bits
    column = turn >> row_bits if p["reads_down_columns"] else turn & last_column
    reads = source + row * p["rows.source_stride"] + column * p["columns.source_stride"]
    loading = (row < rows) & (column < columns), reads, slot_of(row << column_bits | column)
    row, column = turn >> column_bits, turn & last_column
    storing = (
        (row < rows) & (column < columns),
        destination + row * p["rows.destination_stride"] + column,
        slot_of(turn),
    )
    return loading, storing


def modelled_copy(launch, array):
    """The bytes that the launch would write. `array` lies in a flat uint8 array, outside which nothing may be read."""
    p, memory = launch.params, array.base
    unit_bytes, start = p["unit_bytes"], p["source"] - memory.ctypes.data
    assert p["source"] % unit_bytes == p["destination"] % unit_bytes == 0
    result, writes = np.zeros((array.nbytes // unit_bytes, unit_bytes), np.uint8), []
    for block in range(launch.grid[0]):
        (loads, reads, filled), (stores, written, emptied) = tile_moves(p, block)
        slots = np.zeros((TILE + TILE // 32, unit_bytes), np.uint8)
        assert len(set(filled)) == TILE
        places = start + reads[loads, None] * unit_bytes + np.arange(unit_bytes)
        assert places.min() >= 0
        slots[filled[loads]] = memory[places]
        result[written[stores]] = slots[emptied[stores]]
        writes.append(written[stores])
    np.testing.assert_array_equal(np.sort(np.concatenate(writes)), np.arange(len(result)))
    return result.tobytes()


def laid_out(generator, shape, strides, itemsize, offset_bytes=0):
    low, high = Layout(tuple(shape), tuple(strides), DType(f"uint{8 * itemsize}")).byte_span()
    memory = aligned_bytes(high - low + offset_bytes + 8)
    memory[:] = generator.integers(0, 256, len(memory), np.uint8)
    return np.ndarray(shape, f"u{itemsize}", memory, offset_bytes - low, [step * itemsize for step in strides])


def random_array(seed, itemsize):
    """Permuted, padded, reversed, broadcast and misaligned axes."""
    generator = np.random.default_rng(seed)
    rank = generator.integers(0, 7)
    shape = [int(size) for size in generator.integers(1, round(30_000 ** (1 / max(rank, 1))) + 2, rank)]
    strides, step = [0] * rank, int(generator.choice([1, 1, 2]))
    for axis in generator.permutation(rank) if seed % 3 else reversed(range(rank)):
        strides[axis] = step * int(generator.choice([1, 1, 1, 1, -1, 0]))
        step *= shape[axis] + int(generator.choice([0, 0, 3]))
    return laid_out(generator, shape, strides, itemsize, int(generator.choice([0, 0, 1, 2, 4, 8])))


def awkward_arrays(itemsize):
    generator = np.random.default_rng(itemsize)
    yield laid_out(generator, (130, 257), (1, 130), itemsize)
    yield laid_out(generator, (3, 5000), (1, 3), itemsize)
    yield laid_out(generator, (5000, 3), (1, 5000), itemsize)
    yield laid_out(generator, (64, 64), (80, 1), itemsize, 8)
    yield laid_out(generator, (2,) * 9, [1 << axis for axis in range(9)], itemsize)
    yield from (random_array(seed, itemsize) for seed in range(30))


def test_the_host_and_the_kernel_agree_on_the_tile():
    assert f"THREADS = {THREADS}, TILE_BITS = {TILE_BITS}," in sources.read(STRIDED_COPY.file)


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_the_kernels_arithmetic_writes_each_element_once(fake, itemsize):
    for array in awkward_arrays(itemsize):
        copy = strided_copy.contiguous_copy(Array(array))
        launch = fake.launches.pop()
        assert (launch.params["source"], launch.params["destination"]) == (array.ctypes.data, copy.address)
        assert modelled_copy(launch, array) == array.tobytes(), (array.shape, array.strides)


@pytest.mark.gpu
@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_the_kernel_copies_any_layout(itemsize):
    backend = BACKENDS["cupy"]
    for array in awkward_arrays(itemsize):
        on_gpu = backend.window(backend.upload(array.base), array.ctypes.data - array.base.ctypes.data, array)
        assert strided_copy.contiguous_copy(on_gpu).get().tobytes() == array.tobytes(), (array.shape, array.strides)


@pytest.mark.parametrize("strides", [(1, 4096), (4099, 1)], ids=["transposed", "padded"])
def test_a_warp_reads_and_writes_adjacent_elements_with_no_bank_conflict(fake, strides):
    strided_copy.contiguous_copy(Array(np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), (4096, 4096), strides)))
    for active, units, slots in tile_moves(fake.launches[0].params, 5):
        assert active.all()
        assert (np.diff(units.reshape(-1, 32)) == 1).all()
        assert {len(set(warp % 32)) for warp in slots.reshape(-1, 32)} == {32}


def test_the_most_axes_that_a_grid_can_count_fit_the_parameters():
    def reversed_bits(rank):
        return Layout((2,) * rank, tuple(1 << axis for axis in range(rank)), DType.UINT8)

    launch = copy_launch(reversed_bits(32), "source", "destination")
    assert launch.params["outer_count"] == sum(map(len, launch.params["outer"].values())) == 30
    with pytest.raises(ValueError, match="too large"):
        copy_launch(reversed_bits(33), "source", "destination")


def misplaced(name, tokens=37):
    """The call, with its inputs misaligned. SwiGLU can read that, so its input is transposed."""
    call = call_of(name, tokens)
    if name == "swiglu":
        return call.having({"x": call.arrays["x"].copy("F")})
    return call.having(
        {label: sliced(array, 3, 1, label) for label, array in call.arrays.items() if label not in WEIGHTS}
    )


@pytest.mark.parametrize("kind", [Array, GuardedArray, Producer])
@pytest.mark.parametrize("name", ["swiglu", "mhc_pre", "tgv-dense", "layer", "scaled_addmm-mxfp8"])
def test_the_kernels_read_the_copies_and_start_after_them(fake, monkeypatch, name, kind):
    call = misplaced(name, 300).on(FakeBackend(kind))
    call(pdl=True)
    if kind is not Producer:
        forbid_the_long_way(monkeypatch)
    fake.launches.clear()
    call(pdl=True)
    copies = list(itertools.takewhile(lambda launch: launch.name == "strided_copy", fake.launches))
    rest = fake.launches[len(copies) :]
    assert copies and not rest[0].pdl
    assert {each.params["source"] for each in copies} <= {each.host.ctypes.data for each in call.arrays.values()}
    assert {each.params["destination"] for each in copies} <= addresses_in(rest)
    assert not {each.params["source"] for each in copies} & addresses_in(rest)
    maps = {value.address for each in rest for value in each.params.values() if isinstance(value, Map)}
    assert name != "tgv-dense" or copies[0].params["destination"] in maps


@pytest.mark.parametrize("name", EVERY_CALL)
def test_warming_up_covers_the_copy(name):
    wanted = compiler.program_of(STRIDED_COPY, TYPICAL["sm_90a"])
    for signature, checked, _ in misplaced(name).rehearsed():
        if checked.copied:
            assert wanted in warmup.programs_of_ops([signature.op], ["sm_90a"])


def test_warming_up_a_recorded_call_covers_its_copy():
    ((signature, checked, _),) = misplaced("swiglu").rehearsed()
    assert checked.copied
    programs = warmup.programs_of_calls([Call(signature, None, TYPICAL["sm_90a"])], [], 1)
    assert "strided_copy" in {program.name for program in programs}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["swiglu", "mhc_pre", "tgv-dense", "scaled_addmm-mxfp8"])
def test_a_copy_waits_for_the_preceding_kernel(name):
    backend = BACKENDS["torch"]
    with backend.using(backend.new_stream()):
        assert_safe(Arena(backend, misplaced(name)))


@pytest.mark.gpu
def test_a_dlpack_producers_activation_is_copied():
    backend, call = BACKENDS["torch"], call_of("swiglu")
    strided = misplaced("swiglu").on(backend)
    results = strided.having({"x": backends.Producer(strided.arrays["x"])})()
    assert_same_bits([result.to_numpy() for result in results], call.results(backend))


@pytest.mark.gpu
def test_cupy_compiles_nothing(monkeypatch):
    import cupy

    backend, calls = BACKENDS["cupy"], [misplaced(name) for name in ("swiglu", "layer")]
    ready = [call.on(backend) for call in calls]
    cupy.clear_memo()
    for name in ("_compile_module_with_cache", "_compile_with_cache_cuda"):
        monkeypatch.setattr(cupy.cuda.compiler, name, lambda *_, **__: pytest.fail("CuPy compiled"), raising=False)
    for call in ready:
        call.check(backend, call())
    layer = pickle.loads(pickle.dumps(ready[1].function))
    assert isinstance(layer, nvkern.MxFp8MarlinLinear)
    np.testing.assert_array_equal(*(bits(backend.get(f(ready[1].arrays["input"]))) for f in (layer, ready[1].function)))

"""`PackedWeight`: its bytes, and the ways into and out of it."""

import copy
import dataclasses
import io
import itertools
import pickle
import pickletools

import numpy as np
import pytest

import nvkern
from nvkern import PackedWeight
from nvkern.core import dispatch, preparation
from nvkern.core.formats import ceil_div
from nvkern.core.plan import OPS
from nvkern.reference import pieces
from tests.support import op_calls
from tests.support.backends import BACKENDS, Producer, bits
from tests.support.fake_driver import FakeBackend
from tests.support.gemm_cases import BF16, E4M3, E8M0, FP16, FP32, put, refused
from tests.support.guarded import Guarded, placed, poison
from tests.support.launches import launches_of
from tests.support.op_calls import assert_same_bits, flat
from tests.support.weight_cases import FP8_FORMATS, PACKED_FORMATS, Weight

HOST = BACKENDS["numpy"]
FORMS = [
    *((format, {}) for format in PACKED_FORMATS),
    *(("uint4", {"group_size": size, "scale_dtype": dtype}) for size, dtype in [(32, FP32), (64, FP16), (384, BF16)]),
    ("int4", {"group_size": 32, "scale_dtype": FP16}),
    ("nvfp4", {"by_rows": True}),
    *((format, {"scale_dtype": dtype}) for format, dtype in zip(FP8_FORMATS, (BF16, FP16, FP16, E8M0), strict=True)),
]
each_form = pytest.mark.parametrize(("format", "more"), FORMS, ids=lambda each: str(each).replace(" ", ""))
each_format = pytest.mark.parametrize("format", PACKED_FORMATS)


def arrays_of(weight):
    return flat([weight.data, weight.scales])


def unpacked(backend, packed):
    return [backend.get(each) for each in flat(packed.unpack())]


def with_any_bits(weight):
    """Every code and scale is any bit pattern, but in every other row no code is NaN, and in some no scale."""
    rng = np.random.default_rng(0)
    for array in arrays_of(weight):
        bits(array)[...] = rng.integers(0, 256**array.itemsize, array.shape, f"u{array.itemsize}")
    bits(weight.data)[..., ::2, :] &= 0xFE
    if weight.scale.ndim == weight.data.ndim:
        bits(weight.scale)[..., ::4, :] >>= 2
        bits(weight.scale)[..., 2:3, :] = 0
    return weight


@pytest.mark.parametrize("shape", [(1, 32), (37, 96), (300, 1184), (3, 130, 160)], ids=str)
@each_form
def test_any_bits_come_back_and_a_gpu_packs_the_hosts_bytes(backend, format, more, shape):
    weight = with_any_bits(Weight.random(format, shape, ordered=len(shape) == 2, **more))
    packed = weight.packed(backend)
    assert (packed.shape, packed.format, packed.nbytes) == (shape, format, packed._buffer.nbytes)
    found = unpacked(backend, packed)
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in arrays_of(weight)]
    assert_same_bits(found, arrays_of(weight))
    packed._buffer[:] = 0xFF  # so that a byte which the kernel skips shows
    packed.copy_(put(backend, weight.data), put(backend, weight.scales))
    assert_same_bits([backend.get(packed._buffer)], [weight.packed(HOST)._buffer])


@each_format
def test_neither_op_writes_outside_its_outputs(backend, format):
    weight = Weight.random(format, (2, 37, 96))
    packed = weight.packed(backend)
    out = Guarded(backend, poison((packed.nbytes,), np.uint8))
    packed._buffer = out.array
    packed.copy_(put(backend, weight.data), put(backend, weight.scales))
    assert_same_bits([out.result()], [weight.packed(HOST)._buffer])

    with preparation.rehearsal() as made:
        weight.packed(HOST).unpack()
    plain = [Guarded(backend, poison(each.shape, each.dtype)) for each in arrays_of(weight)]
    targets = [*(each.array for each in plain), backend.put(np.empty(0, np.uint8))][:3]
    dispatch.call(OPS["unpack_weight"], (out.array,), made[-1][0].options, out=targets)
    assert_same_bits([each.result() for each in plain], arrays_of(weight))


def test_the_layout_of_4_bit_codes_and_their_records():
    """The formulas by which the GEMM kernels read them. A change needs a new LAYOUT_VERSION."""
    weight = Weight.random("uint4", (2, 37, 160), group_size=32)
    buffer, strips, cells = weight.packed(HOST)._buffer, 6, 3
    matrix, row, column = np.indices((2, 37, 160))
    strip, g, half, cell, side = 3 * matrix + row // 16, row % 8, row % 16 // 8, column // 64, column % 64 // 32
    word = (strip * cells + cell) * 128 + 16 * g + 4 * (column % 32 // 8 ^ g // 2) + column % 8 // 2
    codes = buffer.view(np.uint32)[word] >> 4 * (2 * half + side + 4 * (column % 2)) & 15
    np.testing.assert_array_equal(codes, weight.data[matrix, row, column // 2] >> 4 * (column % 2) & 15)

    record, entry = strips * cells * 512 + (cell * strips + strip) * 96, 2 * (2 * g + half) + side
    np.testing.assert_array_equal(buffer.view(BF16)[record // 2 + entry], weight.scale.repeat(32, axis=2))
    np.testing.assert_array_equal(buffer[record + 64 + entry], weight.extra.repeat(32, axis=2))


def test_the_layout_of_fp8_codes_their_records_and_factors():
    weight = Weight.random("fp8_1x128", (37, 160))
    buffer, (row, column) = weight.packed(HOST)._buffer, np.indices((37, 160))
    place = 160 * row + column // 16 * 16 + 4 * (column % 8 // 2) + 2 * (column % 16 // 8) + column % 2
    np.testing.assert_array_equal(buffer[place], bits(weight.data))
    *records, factors = buffer[48 * 160 :].view(FP32)[:144].reshape(3, 48)[:, :37]
    np.testing.assert_array_equal(np.transpose(records), weight.scale)
    np.testing.assert_array_equal(factors, 2 ** (np.floor(np.log2(weight.scale.max(axis=1))) - 6))


def test_mxfp8_has_the_bytes_of_the_layer():
    weight = with_any_bits(Weight.random("mxfp8", (48, 96)))
    packed, rows = op_calls.loaded((48, 96), weight.data, weight.scale)._weight
    buffer = weight.packed(HOST)._buffer
    factors = buffer[ceil_div(packed.size, 128) * 128 :][: 4 * 48].view(FP32)
    assert_same_bits([buffer[: packed.size], factors], [packed.ravel(), rows[:, 0]])


@each_form
def test_it_takes_little_more_memory_than_it_was_given(format, more):
    small = Weight.random(format, (128, 2304), **more)
    given = sum(each.nbytes for each in arrays_of(small))
    assert given <= small.packed(HOST).nbytes <= 1.03 * given


@each_format
def test_it_takes_what_quantize_gives_in_every_framework(framework, format):
    x = np.random.default_rng(0).standard_normal((2, 40, 160)).astype(BF16)
    made = nvkern.quantize(framework.put(x), format)
    packed = PackedWeight(*made, format)
    for got, given in zip(flat(packed.unpack()), flat(made), strict=True):
        assert (type(got), got.shape, got.dtype) == (type(given), given.shape, given.dtype)
    expected = flat(nvkern.quantize(x, format))
    assert_same_bits(unpacked(framework, packed), expected)
    for twin in pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed), PackedWeight.concatenate([packed]):
        # A pickle does not know JAX, so its arrays are nvkern's own.
        found = [each.to_numpy() if hasattr(each, "to_numpy") else framework.get(each) for each in flat(twin.unpack())]
        assert_same_bits(found, expected)


@pytest.mark.parametrize("format", ["uint4", "nvfp4", "mxfp8", "fp8_128x128"])
def test_the_arrays_may_have_any_strides(strided, format):
    weight = Weight.random(format, (2, 37, 160), by_rows=True)

    def spaced(array):
        return placed(array, (50 * 400, 400, 1) if array is weight.data else (1, 3, 300), 16)

    expected = weight.packed(HOST)._buffer
    for lay_out in spaced, np.asfortranarray:
        changed = {name: lay_out(each) for name, each in vars(weight).items() if isinstance(each, np.ndarray)}
        assert_same_bits([strided.get(dataclasses.replace(weight, **changed).packed(strided)._buffer)], [expected])


def test_packing_rows_where_they_lie_is_one_launch_and_a_fence(fake):
    weight = Weight.random("uint4", (2, 40, 256))
    cut = dataclasses.replace(weight, data=weight.data[:, :24, :64], scale=weight.scale[:, :24, :1])
    cut.extra = weight.extra[:, :24, :1]
    launches = launches_of(fake, lambda: cut.packed(FakeBackend()))
    assert [(each.name.partition("<")[0], each.pdl) for each in launches] == [("pack_weight", False), ("copy", False)]


@each_form
def test_the_hosts_pieces_change_no_bit(monkeypatch, format, more):
    weight, found = with_any_bits(Weight.random(format, (290, 2208), **more)), []
    for elements in 2**14, 2**40:
        monkeypatch.setattr(pieces, "ELEMENTS", elements)
        packed = weight.packed(HOST)
        found.append([packed._buffer, *unpacked(HOST, packed)])
    assert_same_bits(*found)


# Joining


def values_of(backend, packed, like):
    data, scale, *extra = unpacked(backend, packed)
    return Weight(packed.format, data, scale, *extra or [None], like.group_size, like.order).values()


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("rows", [(128, 256, 40), (37, 130, 1)])
@each_form
def test_joining_changes_no_value(backend, format, more, rows, stack):
    import torch

    parts = [Weight.random(format, (*stack, n, 160), **more) for n in rows]
    whole = PackedWeight.concatenate([part.packed(backend) for part in parts])
    by_rows = {"fp8_tensor": "fp8_row", "fp8_128x128": "fp8_1x128" if rows[0] % 128 else format}
    assert (whole.shape, whole.format) == ((*stack, sum(rows), 160), by_rows.get(format, format))
    assert torch.equal(values_of(backend, whole, parts[0]), torch.cat([part.values() for part in parts], dim=-2))


def test_fp8_parts_may_differ_in_their_scales_type(backend):
    import torch

    parts = [Weight.random("fp8_128x128", (128, 160), scale_dtype=dtype) for dtype in (BF16, FP16, E8M0)]
    whole = PackedWeight.concatenate([part.packed(backend) for part in parts])
    assert torch.equal(values_of(backend, whole, parts[0]), torch.cat([part.values() for part in parts]))


def test_parts_from_a_bare_producer_are_joined():
    parts = [Weight.random("uint4", (2, n, 96)) for n in (5, 20)]
    packed = [PackedWeight(Producer(w.data), [Producer(w.scale.astype(FP32)), w.extra], "uint4") for w in parts]
    data, (scale, zeros) = PackedWeight.concatenate(packed).unpack()
    for got, name in (data, "data"), (scale, "scale"), (zeros, "extra"):
        wanted = np.concatenate([getattr(part, name) for part in parts], axis=1)
        np.testing.assert_array_equal(got.to_numpy(), wanted.astype(got.dtype))


def test_parts_that_do_not_go_together_are_refused():
    def part(format="int4", shape=(16, 256), **more):
        return Weight.random(format, shape, **more).packed(HOST)

    for other, message in [
        (part("uint4"), "parts[1] has format uint4; expected int4"),
        (part(shape=(16, 128)), "parts[1] has K 128; expected 256"),
        (part(shape=(2, 16, 256)), "parts[1] has matrices 2; expected None"),
        (part(group_size=64), "parts[1] has group_size 64; expected 128"),
        (part(scale_dtype=FP16), "parts[1] has scales of dtype float16; expected bfloat16"),
        (part(ordered=True), "parts[1] has another order"),
    ]:
        refused(lambda other=other: PackedWeight.concatenate([part(), other]), message)
    refused(lambda: PackedWeight.concatenate([part(ordered=True), part(ordered=True, seed=1)]), "another order")
    refused(lambda: PackedWeight.concatenate([]), "parts is empty")
    refused(lambda: PackedWeight.concatenate(part()), "parts is a PackedWeight; expected a list", TypeError)
    refused(lambda: PackedWeight.concatenate([part(), None]), "parts[1] is a NoneType", TypeError)


# Copies and pickles


def test_a_refused_copy_keeps_the_old_values(backend):
    old, new = (Weight.random("uint4", (20, 256), seed=seed) for seed in range(2))
    packed = old.packed(backend)
    for data, scale, zeros, message in [
        (new.data[:16], new.scale[:16], new.extra[:16], "data holds a weight of shape (16, 256); expected (20, 256)"),
        (new.data, new.scale.astype(FP16), new.extra, "scale has dtype float16; expected bfloat16"),
        (new.data, new.scale, new.extra[:, :1], "scale[1] has shape (20, 1); expected (20, 2)"),
    ]:
        given = put(backend, [data, [scale, zeros]])
        refused(lambda given=given: packed.copy_(*given), message)
    assert_same_bits(unpacked(backend, packed), arrays_of(old))
    assert packed.copy_(*put(backend, [new.data, new.scales])) is packed
    assert_same_bits(unpacked(backend, packed), arrays_of(new))


@each_form
def test_a_pickle_is_plain_data_under_the_public_name(format, more):
    packed = with_any_bits(Weight.random(format, (37, 160), ordered=True, **more)).packed(HOST)
    stored = pickle.dumps(packed, protocol=2)
    names = {name for code, name, _ in pickletools.genops(stored) if code.name == "GLOBAL" and "nvkern" in name}
    assert names == {"nvkern PackedWeight"}
    loaded = pickle.loads(stored)
    assert repr(loaded) == repr(packed)
    assert_same_bits([loaded._buffer, *unpacked(HOST, loaded)], [packed._buffer, *unpacked(HOST, packed)])


def test_a_pickle_of_a_later_version_is_refused():
    state = Weight.random("int4", (16, 32)).packed(HOST).__getstate__()
    assert state["version"] == 1
    refused(lambda: object.__new__(PackedWeight).__setstate__(state | {"version": 2}), "version 2...upgrade nvkern")


def test_torch_saves_it_with_weights_only():
    import torch

    packed = Weight.random("nvfp4", (512, 512), ordered=True).packed(BACKENDS["torch-cpu"])
    torch.save(packed, file := io.BytesIO())
    with torch.serialization.safe_globals([PackedWeight]):
        assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True)._buffer, packed._buffer)


# Refusals


def test_bad_arguments_are_refused():
    int4, uint4, nvfp4, fp8 = (Weight.random(f, (16, 256)) for f in ("int4", "uint4", "nvfp4", "fp8_tensor"))
    stack, order = Weight.random("int4", (2, 16, 256)), np.arange(256, dtype=np.int32)
    swizzled = nvkern.swizzle_scales(nvfp4.scale)
    for weight, changes, message in [
        (int4, {"format": "int8"}, "format is 'int8'; expected one of int4, uint4"),
        (int4, {"data": int4.data.view(E4M3)}, "data has dtype float8_e4m3fn; expected uint8"),
        (int4, {"data": int4.data[0]}, "data has shape (128,); expected a matrix, or a stack"),
        (int4, {"data": int4.data[:, :24]}, "K = 48; use 1 to 2^30, with K a multiple of 32"),
        (int4, {"data": int4.data[:0]}, "N = 0"),
        (stack, {"data": stack.data[:0]}, "0 matrices"),
        (int4, {"scale": int4.scale.astype(np.float64)}, "scale has dtype float64; int4 takes float32 or bfloat16"),
        (int4, {"scale": bits(int4.scale).astype(np.uint8)}, "scale has dtype uint8"),
        (int4, {"group_size": 64}, "scale has shape (16, 2); expected (16, 4), for group_size=64"),
        (int4, {"group_size": 96}, "group_size is 96; expected 32, 64, a multiple of 128, or K, which is 256"),
        (int4, {"group_size": -1}, "group_size is -1"),
        (int4, {"group_size": 128.0}, "group_size is 128.0; expected an integer"),
        (int4, {"extra": uint4.extra}, "for int4, scale must be one array"),
        (uint4, {"extra": None}, "for uint4, scale must be a list of two arrays: [block scales, zero points]"),
        (uint4, {"extra": uint4.extra.view(np.int8)}, "scale[1] has dtype int8; expected uint8"),
        (nvfp4, {"group_size": 16}, "group_size is 16, but nvfp4 has fixed blocks"),
        (nvfp4, {"scale": swizzled}, "scale has shape (2048,); expected (16, 16), in rows, not swizzled"),
        (nvfp4, {"extra": np.ones(16, FP32)}, "scale[1] has shape (16,); expected (1,)...(16, 1)"),
        (fp8, {"scale": np.ones((16, 1), FP32)}, "scale has shape (16, 1); expected (1,)"),
        (stack, {"order": order}, "order was given for a stack"),
        (int4, {"order": order.astype(np.int64)}, "order has dtype int64; expected int32"),
        (int4, {"order": order[1:]}, "order has shape (255,); expected (256,)"),
        (int4, {"order": order + 1}, "order lacks 0; it must be a permutation of 0 to 255"),
        (int4, {"order": order // 2}, "order lacks 128"),
    ]:
        refused(lambda weight=weight, changes=changes: dataclasses.replace(weight, **changes).packed(HOST), message)
    for data, scale in itertools.permutations([int4.data, None]):
        refused(lambda data=data, scale=scale: PackedWeight(data, scale, "int4"), "is None", TypeError)
    refused(lambda: PackedWeight(int4.data, int4.scale, "int4", order=list(order)), "order is a list", TypeError)


def test_an_order_on_a_gpu_is_checked_too(streaming):
    weight = Weight.random("int4", (16, 64), ordered=True)
    weight.order = placed(weight.order, (3,), 1)
    assert_same_bits([streaming.get(weight.packed(streaming)._buffer)], [weight.packed(HOST)._buffer])
    weight.order[5] = 64
    refused(lambda: weight.packed(streaming), "order lacks")

"""Checks on launches: those of a plan, and those that the fake driver has recorded."""

import math
import struct

import pytest

from nvkern.core import dispatch
from nvkern.runtime import params
from nvkern.runtime.launch import MAX_GRID
from nvkern.runtime.params import Address, Scalar, TensorMap


def check_tensor_map(matrix):
    """The rules of cuTensorMapEncodeTiled."""
    box_row_bytes = matrix.box[1] * matrix.itemsize
    assert all(1 <= size <= 2**32 for size in matrix.shape)
    assert all(1 <= size <= 256 for size in matrix.box)
    assert matrix.stride_bytes % 16 == 0 and matrix.shape[1] * matrix.itemsize <= matrix.stride_bytes < 2**40
    assert box_row_bytes % 16 == 0 and (box_row_bytes in (64, 128) or not matrix.swizzled)
    assert not matrix.run or matrix.shape[0] % (2 * matrix.run) == matrix.box[0] % (2 * matrix.run) == 0


def check_launch(launch, gpu, op, arguments, scratch):
    assert all(1 <= size <= limit for size, limit in zip(launch.grid, MAX_GRID, strict=True))
    assert all(size % cluster == 0 for size, cluster in zip(launch.grid, launch.cluster, strict=True))
    assert math.prod(launch.cluster) <= (8 if gpu.level >= 90 else 1)
    assert 0 < launch.block <= 1024
    assert launch.shared_bytes <= gpu.shared_bytes
    assert gpu.has_wgmma or "wgmma" not in launch.variant.file
    for other in launch.fallback:
        assert math.prod(launch.grid) <= gpu.sms
        check_launch(other, gpu, op, arguments, scratch)
    for field, value in params.assign(launch.variant.file, launch.params):
        if isinstance(value, TensorMap):
            assert field.code == params.TENSOR_MAP_CODE
            assert (scratch.get(value.data.array) or getattr(arguments, value.data.array)).alignment % 16 == 0
            assert value.data.offset_bytes % 16 == 0
            check_tensor_map(value)
        elif isinstance(value, Address):
            assert field.code == "Q" and value.array in (*op.arrays, *op.outputs, *scratch)
        elif isinstance(value, Scalar):
            assert value.name in op.scalars
        else:
            struct.pack(f"={field.code}", value)


def launches_of(fake, function):
    first = len(fake.launches)
    function()
    return fake.launches[first:]


def addresses_in(launches):
    return {word for launch in launches for (word,) in struct.iter_unpack("Q", launch.bytes[: len(launch.bytes) & ~7])}


def forbid_the_long_way(monkeypatch):
    monkeypatch.setattr(dispatch, "_call_with_care", lambda *_: pytest.fail("a repeated call took the long way"))

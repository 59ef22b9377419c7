"""Arrays with poison around them, so that a read or a write out of bounds shows. Poison is 0xFF: NaN in each float."""

import math
from contextlib import contextmanager
from unittest import mock

import numpy as np

from nvkern.core.formats import DType, round_up
from nvkern.interop.arrays import adapter_of
from tests.support.backends import BACKENDS, forget_plans, whole

GUARD_BYTES = 1024


def poison(shape, dtype, strides=None, offset=0):
    """An array with these strides, `offset` elements past an aligned address. Every byte in and around it is 0xFF."""
    itemsize = np.dtype(dtype).itemsize
    strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    span = offset + max(sum(size * stride for size, stride in zip(shape, strides, strict=True)), 1)
    memory = np.full(2 * GUARD_BYTES + round_up(span * itemsize, 16), 0xFF, np.uint8)
    return np.ndarray(shape, dtype, memory, GUARD_BYTES + offset * itemsize, [stride * itemsize for stride in strides])


def placed(array, strides=None, offset=0):
    """The same values, laid out as by `poison`."""
    result = poison(array.shape, array.dtype, strides, offset)
    result[...] = array
    return result


def with_margins(shape, dtype, before=16, after=16):
    """`poison`, as a slice of a larger vector or matrix that has this many more elements on each side of a row."""
    stride = before + shape[-1] + after
    return poison(shape, dtype, (stride, 1), stride + before) if len(shape) == 2 else poison(shape, dtype, None, before)


class Guarded:
    """An output on a backend: a copy of `like`, which one of the functions above made, with the poison around it."""

    def __init__(self, backend, like):
        memory, self.offset = whole(like)
        self.backend, self.like, self.memory = backend, like, backend.upload(memory)
        self.array = backend.window(self.memory, self.offset, like)

    def result(self):
        """The output on the host. It fails if anything else was written."""
        host, memory = BACKENDS["numpy"], self.backend.get(self.memory).copy()
        result = host.window(memory, self.offset, self.like).copy()
        fault = self._stray_writes(host, memory)
        assert fault is None, fault
        return result

    def reset(self):
        """Poison it again with no copy to the host. Returns where anything else was written, in words, or None."""
        return self._stray_writes(self.backend, self.memory)

    def _stray_writes(self, backend, memory):
        backend.window(memory, self.offset, self.like.view(f"i{self.like.itemsize}"))[...] = -1
        if memory.min() == 0xFF:
            return None
        stray = np.flatnonzero(backend.get(memory) != 0xFF) - self.offset
        memory[:] = 0xFF
        return f"{stray.size} bytes outside an output of strides {self.like.strides} were written, at {stray[:8]}"


@contextmanager
def guarded_scratch(backend):
    """The scratch of each call inside starts as poison. On leaving, it fails if anything around that was written."""
    adapter, made = adapter_of(backend.upload(np.zeros(0, np.uint8))), []
    usual = adapter.allocator

    def allocator(layout, device):
        def allocate():
            made.append(scratch := Guarded(backend, poison(layout.shape, np.uint8)))
            return scratch.array, adapter.view(scratch.array).address

        return allocate if (layout.dtype, len(layout.shape)) == (DType.UINT8, 1) else usual(layout, device)

    forget_plans()
    try:
        with mock.patch.object(adapter, "allocator", allocator):
            yield made
    finally:
        forget_plans()
    for scratch in made:
        scratch.result()

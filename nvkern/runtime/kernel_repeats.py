"""Repeated calls of a user's kernel, on one framework's arrays and its current stream.

A kernel's checks look at no shape. So a call repeats an earlier one if it has the same geometry, and its arguments have
the same types and `Adapter.traits_of`. Its addresses and numbers may be new.
"""

import ctypes
import itertools
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from nvkern.interop.adapter import Adapter, Guard
from nvkern.interop.view import MAX_SPAN_BYTES
from nvkern.runtime.driver import check, cuda
from nvkern.runtime.kernel_launch import VALUES, Function, Geometry, Prototype
from nvkern.runtime.launch import make_config

MAX_KNOWN = 4096  # calls remembered for one kernel and one list of types, at about 1 KB each


class _Known:
    __slots__ = ("config", "function", "index", "is_current", "stream")

    def __init__(self, function: Function, geometry: Geometry) -> None:
        device = function.device
        self.config = make_config(*geometry[:-1], geometry.pdl and device.gpu.has_pdl)
        self.function, self.index, self.is_current = function.loaded.function, device.index, device.is_current
        self.stream = 0


def _picker(positions: Sequence[int]) -> Callable[[tuple], tuple]:
    """A getter of one position would give no tuple."""
    first = positions[0] if positions else 0
    return operator.itemgetter(*positions if positions[1:] else [slice(first, first + len(positions))])


class Repeats:
    """For arguments with the types of `args`."""

    def __init__(self, prototype: Prototype, args: Sequence[Any], adapter: Adapter) -> None:
        self.prototype, self.adapter = prototype, adapter
        self._known: dict[tuple, _Known] = {}
        # By geometry, for a framework whose guard is quicker than the traits. It fails on other shapes.
        self._guarded: dict[tuple, tuple[Guard, _Known]] = {}
        self._pointer_of, self._traits_of, self._is_watched = adapter.pointer_of, adapter.traits_of, adapter.is_watched
        self._current_stream, self._note_writes = adapter.current_stream, adapter.note_writes

        self._arrays, self._odd_values, codes = [], [], []
        for position, (parameter, arg) in enumerate(zip(prototype.parameters, args, strict=True)):
            if not isinstance(arg, VALUES):
                self._arrays.append((position, parameter.alignment))
                codes.append("Q")
            elif code := parameter.struct_code(type(arg)):
                codes.append(code)
            else:
                self._odd_values.append((position, parameter.pack_value))
                codes.append(f"{len(parameter.pack_value(arg))}s")
        self._pick_arrays = _picker([position for position, _ in self._arrays])
        self._pick_written = _picker([position for position, _ in self._arrays if position in prototype.written])

        self._pack = struct.Struct("=" + "".join(codes)).pack_into
        *offsets, size = itertools.accumulate((struct.calcsize(f"={code}") for code in codes), initial=0)
        self._buffer = ctypes.create_string_buffer(size)
        places = [ctypes.addressof(self._buffer) + offset for offset in offsets]
        self._pointers = (ctypes.c_void_p * len(places))(*places)
        self._arguments = ctypes.addressof(self._pointers)
        self._lock = threading.Lock()  # the driver reads the buffer and the config with the GIL released

    def remember(self, args: tuple, spelled: tuple, function: Function, geometry: Geometry) -> None:
        """A call that passed every check, in the primary context. `spelled` is its geometry as the caller gave it."""
        if len(self._known) >= MAX_KNOWN:
            self._known.clear()
            self._guarded.clear()
        arrays = self._pick_arrays(args)
        known = self._known[sum(map(self._traits_of, arrays), spelled)] = _Known(function, geometry)
        if self.adapter.address_of:
            self._guarded[spelled] = self.adapter.guard(arrays), known

    def launch(self, args: tuple, spelled: tuple) -> bool:
        """False if the call is no repeat, may be traced, or has a fault that needs naming."""
        values, pointer_of, traits_of = [*args], self._pointer_of, self._traits_of
        try:
            if self._guarded and (guarded := self._guarded[spelled])[0](*self._pick_arrays(args)):
                known = guarded[1]
            else:
                for position, _ in self._arrays:
                    spelled += traits_of(args[position])
                known = self._known[spelled]
            for position, alignment in self._arrays:
                values[position] = address = pointer_of(args[position])
                if address % alignment or (address < MAX_SPAN_BYTES and not self.adapter.has_memory(args[position])):
                    return False
            for position, pack_value in self._odd_values:
                values[position] = pack_value(args[position])
        except (KeyError, TypeError, ValueError, RuntimeError):
            return False
        if not known.is_current() or (self._is_watched and self._is_watched()):
            return False
        stream = self._current_stream(known.index)
        with self._lock:
            try:
                self._pack(self._buffer, 0, *values)
            except (OverflowError, struct.error):
                return False
            if stream != known.stream:
                known.config.hStream = known.stream = stream
            result = cuda.cuLaunchKernelEx(known.config, known.function, self._arguments, 0)
        if result[0]:
            check(result, f"launch {self.prototype.name}")
        if self._note_writes:
            self._note_writes(self._pick_written(args))
        return True

"""Repeated calls of a user's kernel, on one framework's arrays and its current stream.

A kernel's checks look at no shape. So a call repeats an earlier one if it has the same geometry, and its arguments have
the same types and `Adapter.traits_of`. Its addresses and numbers may be new.
"""

import ctypes
import itertools
import struct
import threading
from collections.abc import Sequence
from typing import Any

from nvkern.interop.adapter import Adapter
from nvkern.runtime.driver import check, cuda
from nvkern.runtime.kernel_launch import VALUES, Function, Geometry, Prototype
from nvkern.runtime.launch import make_config

MAX_KNOWN = 4096  # geometries remembered for one kernel and one list of types, at under 1 KB each


class _Known:
    __slots__ = ("config", "function", "index", "is_current", "stream")

    def __init__(self, function: Function, geometry: Geometry) -> None:
        device = function.device
        self.config = make_config(*geometry[:-1], geometry.pdl and device.gpu.has_pdl)
        self.function, self.index, self.is_current = function.loaded.function, device.index, device.is_current
        self.stream = 0


class Repeats:
    """For arguments with the types of `args`."""

    def __init__(self, prototype: Prototype, args: Sequence[Any], adapter: Adapter) -> None:
        self.prototype, self.adapter, self._known = prototype, adapter, dict[tuple, _Known]()
        self._readers = adapter.pointer_of, adapter.traits_of, adapter.current_stream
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
        self._written = [position for position, _ in self._arrays if position in prototype.written]
        self._note_writes = adapter.note_writes

        self._pack = struct.Struct("=" + "".join(codes)).pack_into
        *offsets, size = itertools.accumulate((struct.calcsize(f"={code}") for code in codes), initial=0)
        self._buffer = ctypes.create_string_buffer(size)
        self._pointers = (ctypes.c_void_p * len(codes))(*(ctypes.addressof(self._buffer) + each for each in offsets))
        self._arguments = ctypes.addressof(self._pointers)
        self._lock = threading.Lock()  # the driver reads the buffer and the config with the GIL released

    def remember(self, args: Sequence[Any], spelled: list[Any], function: Function, geometry: Geometry) -> None:
        """A call that passed every check, in the primary context. `spelled` is its geometry as the caller gave it."""
        if len(self._known) >= MAX_KNOWN:
            self._known.clear()
        traits_of = self.adapter.traits_of
        self._known[*spelled, *(traits_of(args[position]) for position, _ in self._arrays)] = _Known(function, geometry)

    def launch(self, args: tuple, key: list[Any]) -> bool:
        """`key` starts as the caller's geometry. False if the call is no repeat, or has a fault that needs naming."""
        pointer_of, traits_of, current_stream = self._readers
        values = [*args]
        try:
            for position, alignment in self._arrays:
                array = args[position]
                values[position] = address = pointer_of(array)
                if address % alignment:
                    return False
                key.append(traits_of(array))
            known = self._known[tuple(key)]
            for position, pack_value in self._odd_values:
                values[position] = pack_value(args[position])
        except (KeyError, TypeError, ValueError, RuntimeError):
            return False
        if not known.is_current():
            return False
        stream = current_stream(known.index)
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
            self._note_writes(tuple(map(args.__getitem__, self._written)))
        return True

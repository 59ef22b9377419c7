"""The handler of nvkern's XLA custom calls. It is a ctypes callback, so nothing is compiled at install time.

The structs are the leading members of those in jaxlib's include/xla/ffi/api/c_api.h. XLA keeps that layout for every
version that it accepts, and refuses the handler otherwise.
"""

import ctypes
import hashlib
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import jax
import numpy as np

from nvkern.interop.view import HOST

Runner = Callable[[list[int], int], None]  # takes the addresses of the operands and results, and a stream

TARGET = "nvkern"
_VERSION = (0, 3)
_METADATA = 1  # the type of the extension with which XLA asks about a handler
_SUITS_COMMAND_BUFFERS = 1  # the trait that lets XLA capture its launches into a CUDA graph
_INTERNAL_ERROR = 13

# By the one attribute of a custom call, and then by device. An entry stays, as a compiled program may outlive any
# Python object. Equal calls share one.
_programs: dict[int, Mapping[int, Runner]] = {}


def _struct(**members: Any) -> Any:
    fields = [("size", c_size_t), ("extension", c_void_p), *members.items()]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


_Buffer = _struct(dtype=c_int32, data=c_uint64)
_Buffers = _struct(count=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_Scalar = POINTER(c_uint64) * 2  # its type, and then where its value lies
_Attributes = _struct(count=c_int64, types=c_void_p, names=c_void_p, values=POINTER(POINTER(_Scalar)))
_Frame = _struct(
    api=POINTER(c_void_p), context=c_void_p, stage=c_int32, operands=_Buffers, results=_Buffers, attributes=_Attributes
)
_ErrorRequest = _struct(message=c_char_p, code=c_int32)
_StreamRequest = _struct(context=c_void_p, answer=c_uint64)
_DeviceRequest = _struct(context=c_void_p, answer=c_int32)
_CREATE_ERROR, _GET_STREAM, _GET_DEVICE = 6, 10, 23  # their places in the table of functions
_Function = ctypes.PYFUNCTYPE(c_void_p, c_void_p)


class _Metadata(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("version", _struct(major=c_int32, minor=c_int32)), ("traits", c_uint32))


class _Extension(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("type", c_int32), ("next", c_void_p), ("metadata", POINTER(_Metadata)))


def _ask(frame: Any, place: int, kind: Any) -> int:
    request = kind(ctypes.sizeof(kind), None, frame.context)
    if _Function(frame.api[place])(ctypes.addressof(request)):
        raise RuntimeError("XLA did not tell the GPU and the stream of the call")
    return request.answer


def _on_gpu(frame: Any) -> tuple[int, int]:
    return _ask(frame, _GET_DEVICE, _DeviceRequest), _ask(frame, _GET_STREAM, _StreamRequest)


def _execute(frame: Any, device: int, stream: int) -> None:
    if (program := _programs.get(frame.attributes.values[0][0][1][0])) is None:
        raise RuntimeError("the program was not lowered in this process; trace its function again")
    program[device](
        [each[0].data for buffers in (frame.operands, frame.results) for each in buffers.items[: buffers.count]], stream
    )


def _handler(locate: Callable[[Any], tuple[int, int]]) -> Any:
    def handle(address: int) -> int | None:
        frame = _Frame.from_address(address)
        if frame.extension and (extension := _Extension.from_address(frame.extension)).type == _METADATA:
            metadata = extension.metadata[0]
            (metadata.version.major, metadata.version.minor), metadata.traits = _VERSION, _SUITS_COMMAND_BUFFERS
            return None
        try:
            _execute(frame, *locate(frame))
        except BaseException as error:  # ctypes would print it, and let XLA go on with results that were never written
            message = f"nvkern: {type(error).__name__}: {error}".encode(errors="replace")
            request = _ErrorRequest(ctypes.sizeof(_ErrorRequest), None, message, _INTERNAL_ERROR)
            return _Function(frame.api[_CREATE_ERROR])(ctypes.addressof(request))
        return None

    return ctypes.CFUNCTYPE(c_void_p, c_void_p)(handle)


_HANDLERS = {"cpu": _handler(lambda frame: (HOST, 0)), "CUDA": _handler(_on_gpu)}


def register() -> None:
    for platform, handler in _HANDLERS.items():
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform=platform)


def custom_call(
    description: str, runners: Mapping[int, Runner], results: Sequence[Any], aliases: dict[int, int], operands: Any
) -> Any:
    """`description` tells these runners from any others, and is the same in each process, for JAX's compile cache."""
    key = int.from_bytes(hashlib.sha256(description.encode()).digest()[:8]) >> 1  # MLIR takes it as signed
    _programs[key] = runners
    return jax.ffi.ffi_call(TARGET, results, input_output_aliases=aliases)(*operands, program=np.uint64(key))

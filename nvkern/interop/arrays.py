"""From a caller's array, stream or dtype to nvkern's own terms."""

import contextlib
import importlib
import numbers
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nvkern.core.formats import DType
from nvkern.interop import general, numpy_adapter
from nvkern.interop.adapter import DTYPES_BY_NAME, Adapter
from nvkern.interop.view import HOST, Layout
from nvkern.runtime.device import get_device

_FRAMEWORKS = {"torch": "Tensor", "cupy": "ndarray"}
_adapters: dict[type, Adapter] = {general.Borrowed: general.ADAPTER}

# The `read` and the `address_of` of each type seen so far: all that a repeated call needs of this module.
READERS: dict[type, Callable[[Any], tuple[int, Hashable]]] = {}
ADDRESSES: dict[type, Callable[[Any], int] | None] = {}


def adapter_of(array: Any) -> Adapter | None:
    """None for an array that has to be borrowed through DLPack first."""
    kind = type(array)
    if kind not in _adapters:
        if issubclass(kind, np.ndarray):
            _adapters[kind] = numpy_adapter.ADAPTER
        for name, base in _FRAMEWORKS.items():
            if issubclass(kind, getattr(sys.modules.get(name), base, ())):
                _adapters[kind] = importlib.import_module(f"nvkern.interop.{name}_adapter").ADAPTER
    return _adapters.get(kind)


def allocate_beside(array: Any, layouts: Sequence[Layout], device: int, stream: Any) -> tuple:
    """Writable arrays that outlast a call: of `array`'s framework, or nvkern's own beside another producer's."""
    adapter = adapter_of(array) or general.ADAPTER
    with contextlib.ExitStack() as contexts:
        if device != HOST:
            contexts.enter_context(get_device(device).current())
            if stream is not None:
                contexts.enter_context(adapter.using_stream(stream_handle(stream), device))
        return tuple(adapter.allocator(layout, device)()[0] for layout in layouts)


def transposed(array: Any) -> Any:
    """The transpose of a matrix, or of each matrix of a stack, with no copy, as an argument for any op.

    It is for frameworks such as JAX, where `.T` copies. A weight stored as `[N, K]` becomes a GEMM's `[K, N]` operand.
    """
    if isinstance(array, general.Transposed):
        return array.array
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"array is a {type(array).__name__}; expected a NumPy, CuPy or torch array, or one with DLPack")
    if len(getattr(array, "shape", (0, 0))) not in (2, 3):
        raise ValueError(f"array has shape {tuple(array.shape)}; expected two dimensions, or three for a stack")
    return array.swapaxes(-1, -2) if adapter_of(array) else general.Transposed(array)


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, numbers.Integral):
        raise TypeError(f"stream is a {type(stream).__name__}; expected an integer handle or a framework's stream")
    if not 0 <= int(handle) < 2**64 or 2 < int(handle) < 4096:  # a handle is 0, 1, 2 or a pointer
        raise ValueError(f"stream is {handle}, which is not a CUDA stream's handle")
    return int(handle)


def dtype_named(name: str, dtype: Any) -> DType:
    """The element type that a torch, NumPy or JAX dtype, or its name, stands for."""
    text = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if text not in DTYPES_BY_NAME:
        raise ValueError(f"{name} is {dtype!r}; expected a dtype such as bfloat16")
    return DTYPES_BY_NAME[text]

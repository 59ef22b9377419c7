"""What nvkern needs of a framework."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from nvkern.core.formats import DType
from nvkern.interop.view import Layout, View

DTYPES_BY_NAME = {str(dtype): dtype for dtype in DType}

Guard = Callable[..., bool]
NO_BACKWARD = "nvkern's ops are for inference and have no backward pass; detach their inputs or use torch.no_grad()"
NO_PADDING = "align_rows needs NumPy, CuPy or torch arrays, which can have gaps between their rows; leave it out"

Allocator = Callable[[], tuple[Any, int]]  # gives a new array and its address


class Adapter:
    """Its `ValueError`s leave out their subject, as in "is a sparse tensor": the caller adds the argument's name."""

    pool_knows_capture = False  # whether memory that is freed in a capture stays reserved for the graph
    address_of: Callable[[Any], int] | None = None  # for a framework whose guards are quicker than `read`
    note_writes: Callable[[tuple], None] | None = None  # tells the framework's autograd that these arrays have changed
    is_watched: Callable[[], Any] | None = None  # whether a tracer of real arrays may be running, such as make_fx

    def read(self, array: Any) -> tuple[int, Hashable]:
        """The address, and a key that differs whenever the rest of `view` does. It runs in every call.

        The key is a tuple that starts with the shape and the strides. The rest of it does not depend on those.
        """
        view = self.view(array)
        x = view.layout
        return view.address, (x.shape, x.strides, self, x.dtype, x.alignment, view.device, view.writable)

    def pointer_of(self, array: Any) -> int:
        return self.view(array).address

    def traits_of(self, array: Any) -> tuple:
        """All that a `Kernel` checks of an array, its address aside. Both run in every call of one."""
        view = self.view(array)
        return view.layout.dtype, view.layout.is_contiguous, view.device, view.writable

    def has_memory(self, array: Any) -> bool:
        """False if its address is only an offset into memory that was freed. One from MAX_SPAN_BYTES up never is."""
        return True

    def element_strides(self, strides: Sequence[int], dtype: DType) -> Sequence[int]:
        """From those that `read` gives."""
        return strides

    def guard(self, arrays: Sequence[Any]) -> Guard:
        """A quick test that its arguments have the same views as `arrays`, addresses aside. It may fail when they do.

        Only an adapter with an `address_of` has one.
        """
        raise NotImplementedError

    def view(self, array: Any) -> View:
        raise NotImplementedError

    def allocator(self, layout: Layout, device: int) -> Allocator:
        """Makes row-major arrays. It is called with the device current, and inside `using_stream` if that applies."""
        raise NotImplementedError

    def sliced_allocator(self, layout: Layout, device: int) -> Allocator:
        """For a layout that `is_padded`, in a framework that has views."""
        whole = self.allocator(Layout.dense((*layout.shape[:-1], layout.strides[-2]), layout.dtype), device)

        def allocate() -> tuple[Any, int]:
            array, address = whole()
            return array[..., : layout.shape[-1]], address

        return allocate

    def current_stream(self, device: int) -> int:
        raise NotImplementedError

    def using_stream(self, stream: int, device: int) -> contextlib.AbstractContextManager:
        """Make `stream` the one that the framework allocates on."""
        return contextlib.nullcontext()

    def gradient_switch(self, arrays: Sequence[Any]) -> Callable[[], bool] | None:
        """If some of the arrays want a gradient: what tells whether the framework is recording them just now."""
        return None

    def finish(self, results: list[Any], arrays: Sequence[Any], stream: int | None) -> list[Any]:
        """What the caller gets in place of the new arrays `results`, which were computed from `arrays` on `stream`."""
        return results


def numpy_view(address: int, array: Any, device: int, writable: bool) -> View:
    """The view of a NumPy or CuPy array, whose strides count bytes."""
    if array.dtype.name == "float4_e2m1fn":
        raise ValueError("is float4_e2m1fn, which holds one value a byte; pack two values a byte, as uint8")
    dtype = DTYPES_BY_NAME.get(array.dtype.name)
    if dtype is None or not array.dtype.isnative:
        raise ValueError(f"has dtype {array.dtype}, which nvkern does not take")
    return View.of(address, array.shape, in_elements(array.strides, dtype), dtype, device, writable)


def in_elements(byte_strides: Sequence[int], dtype: DType) -> Sequence[int]:
    if any(stride % dtype.itemsize for stride in byte_strides):
        raise ValueError(f"has byte strides {byte_strides}, which are not whole elements; copy it")
    return [stride // dtype.itemsize for stride in byte_strides]

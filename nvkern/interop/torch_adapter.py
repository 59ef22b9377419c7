"""PyTorch tensors. This module is imported only once a tensor has been seen."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from nvkern.core.formats import DType
from nvkern.interop.adapter import NO_BACKWARD, Adapter, Allocator, Guard
from nvkern.interop.view import HOST, MAX_SPAN_BYTES, Layout, View

TO_TORCH = {dtype: getattr(torch, dtype) for dtype in DType}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}


class _NoBackward(torch.autograd.Function):
    """Ties a result to the inputs that want a gradient, so that a backward pass raises instead of skipping them."""

    @staticmethod
    def forward(context: Any, boxed_result: list, *inputs: torch.Tensor) -> torch.Tensor:
        return boxed_result[0]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError(NO_BACKWARD)


class TorchAdapter(Adapter):
    pool_knows_capture = True
    address_of = pointer_of = staticmethod(torch.Tensor.data_ptr)
    note_writes = staticmethod(torch._C._increment_version)  # it skips inference tensors, which have no version
    current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # a CPU build has none

    def is_watched(self) -> Any:  # type: ignore[override]
        return torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or forward_ad._current_level >= 0

    def read(self, array: torch.Tensor) -> tuple[int, Hashable]:
        address = array.data_ptr()
        is_plain = (address >= MAX_SPAN_BYTES or self.has_memory(array)) and not array.is_neg()
        offset = address & 15 if is_plain else None  # None: empty, or refused by `view`
        return address, (array.shape, array.stride(), array.dtype, array.device, array.requires_grad, offset)

    def traits_of(self, array: torch.Tensor) -> tuple:
        return array.dtype, array.is_contiguous(), array.device, array.is_neg(), array.is_nested

    def has_memory(self, array: torch.Tensor) -> bool:
        return array.data_ptr() > array.storage_offset() * array.itemsize

    def guard(self, arrays: Sequence[torch.Tensor]) -> Guard:
        # One call compares each tensor's class, dispatch keys, dtype, device, requires_grad, shape and strides.
        check = torch._C._dynamo.guards.TensorGuards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

        def are_alike(*others: torch.Tensor) -> bool:
            try:
                for each in others:
                    if each.is_nested:  # `check` would ask for its shape, and abort the process
                        return False
            except AttributeError:  # no tensor
                return False
            return check(*others)

        return are_alike

    def view(self, array: torch.Tensor) -> View:
        if array.device.type not in ("cuda", "cpu"):
            raise ValueError(f"is on the device {array.device}; use a CUDA or a CPU tensor")
        if array.is_nested:
            raise ValueError("is a nested tensor; pass its .values(), or each of its tensors in turn")
        if torch._C._functorch.is_functorch_wrapped_tensor(array):
            raise ValueError("is wrapped by vmap or another torch.func transform; call nvkern outside it")
        if array.layout != torch.strided or type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise ValueError(f"is a {type(array).__name__} of layout {array.layout}; use a plain, strided tensor")
        if array.dtype not in FROM_TORCH:
            raise ValueError(f"has dtype {array.dtype}, which nvkern does not take")
        if array.is_neg():
            raise ValueError("has the negative bit, so its memory holds the opposite values; pass its .resolve_neg()")
        if forward_ad.unpack_dual(array).tangent is not None:
            raise ValueError("has a tangent, but nvkern has no forward-mode derivative; pass its primal")
        if array.numel() and not self.has_memory(array):
            raise ValueError("has no memory of its own; use a plain, strided tensor")
        device = array.device.index if array.is_cuda else HOST
        return View.of(array.data_ptr(), array.shape, array.stride(), FROM_TORCH[array.dtype], device)

    def allocator(self, layout: Layout, device: int) -> Allocator:
        shape, strides, dtype = layout.shape, layout.strides, TO_TORCH[layout.dtype]
        # What torch.compile's own code allocates with: it skips the dispatcher, which takes most of torch.empty's time.
        guards = torch._C._dynamo.guards
        new = guards._empty_strided_cpu if device == HOST else guards._empty_strided_cuda

        def allocate() -> tuple[torch.Tensor, int]:
            array = new(shape, strides, dtype)
            return array, array.data_ptr()

        if device == HOST or torch.cuda.device_count() == 1:
            return allocate
        current_device, place = torch._C._cuda_getDevice, torch.device("cuda", device)

        def allocate_among_several() -> tuple[torch.Tensor, int]:
            # `new` takes torch's current device, which torch can change without changing the driver's context.
            if current_device() == device:
                array = new(shape, strides, dtype)
            else:
                array = torch.empty_strided(shape, strides, dtype=dtype, device=place)
            return array, array.data_ptr()

        return allocate_among_several

    @contextlib.contextmanager
    def using_stream(self, stream: int, device: int) -> Iterator[None]:
        ours = torch.cuda.default_stream(device) if stream in (0, 1) else torch.cuda.ExternalStream(stream, device)
        # Leaving `stream` alone would set torch's earlier device, which opens that GPU's context and makes it current.
        with torch.cuda.device(device), torch.cuda.stream(ours):
            yield

    def gradient_switch(self, arrays: Sequence[Any]) -> Callable[[], bool] | None:
        return torch.is_grad_enabled if any(getattr(array, "requires_grad", False) for array in arrays) else None

    def finish(self, results: list[Any], arrays: Sequence[Any], stream: int | None) -> list[Any]:
        wanting = [array for array in arrays if getattr(array, "requires_grad", False)]
        if not wanting or not torch.is_grad_enabled():
            return results
        return [_NoBackward.apply([result], *wanting) for result in results]


ADAPTER = TorchAdapter()

"""accelerate's offloading. It keeps a model's state dict, and before each call sets a layer's parameters from that."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from nvkern.torch.entries import on_meta, plain_of
from nvkern.torch.packed_tensor import Form, PackedTensor


class PackingMap(Mapping):
    """Stands in for one module's part of that state dict, and packs a weight each time that it is asked for."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], forms: Mapping[str, Form], device: Any) -> None:
        self._tensors, self._forms, self._device = tensors, forms, device

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._forms:
            return self._tensors[name]
        if isinstance(first := self._tensors[name], PackedTensor):
            return first
        own, dtype = self._forms[name].own, self._forms[name].dtype
        try:
            tensors = {each: self._tensors[name + each] if each else first for each in on_meta(own)}
        except KeyError as error:
            raise RuntimeError(
                f"the offloaded weights lack {error}, which nvkern's layer needs; "
                "convert the model before you offload it, and offload it to an empty folder"
            ) from None
        return PackedTensor.of(plain_of(tensors, own.format, own.group_size).to(self._device).pack(), dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def prepare_for_offloading() -> None:
    """Make accelerate's hooks pack what they load, if it is in use.

    With `preload_module_classes` a hook is on some module around a layer, and the layer never hears of it.
    """
    if hook_class := getattr(sys.modules.get("accelerate.hooks"), "AlignDevicesHook", None):
        _adapt(hook_class)


@functools.cache
def _adapt(hook_class: Any) -> None:
    hook_class.pre_forward, hook_class.detach_hook = map(_packing, (hook_class.pre_forward, hook_class.detach_hook))


def _packing(method: Callable) -> Callable:
    @functools.wraps(method)
    def packing(hook: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if hook.offload and not isinstance(hook.weights_map, PackingMap):
            parameters = module.named_parameters(recurse=hook.place_submodules)
            if forms := {name: each.form for name, each in parameters if isinstance(each, PackedTensor)}:
                hook.weights_map = PackingMap(hook.weights_map, forms, hook.execution_device)
        return method(hook, module, *args, **kwargs)

    return packing

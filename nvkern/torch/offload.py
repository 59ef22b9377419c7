"""accelerate's offloading. It keeps a model's state dict, and before each call sets a layer's parameters from that."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from nvkern.torch.entries import on_meta, plain_of
from nvkern.torch.packed_tensor import Form, PackedTensor


class PackingMap(Mapping):
    """Stands in for one layer's part of that state dict, and packs a weight each time that it is asked for."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], forms: Mapping[str, Form], device: Any) -> None:
        self._tensors, self._forms, self._device = tensors, forms, device

    @classmethod
    def install(cls, hook: Any, weights: Mapping[str, PackedTensor]) -> None:
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", None) is True and not isinstance(each.weights_map, cls):
                forms = {name: weight.form for name, weight in weights.items()}
                each.weights_map = cls(each.weights_map, forms, each.execution_device)

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._forms:
            return self._tensors[name]
        if isinstance(first := self._tensors[name], PackedTensor):
            return first
        own, dtype = self._forms[name].own, self._forms[name].dtype
        tensors = {each: self._tensors[name + each] if each else first for each in on_meta(own)}
        return PackedTensor.of(plain_of(tensors, own.format, own.group_size).to(self._device).pack(), dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

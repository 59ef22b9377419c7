"""MXFP8 checkpoints, loaded into a model whose dense weights need never exist."""

import collections
import functools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from nvkern.ops.quant.dequantize import dequantize
from nvkern.torch.checkpoints.files import Mxfp8Weight, Tensors, find_mxfp8, open_tensors
from nvkern.torch.conversion import obstacle, places, replace, report, require_module, with_progress
from nvkern.torch.entries import FLOAT_TYPES, misfit
from nvkern.torch.linear import Linear

_WIDE_FLOATS = (*FLOAT_TYPES, torch.float64)


def load_checkpoint(
    model: torch.nn.Module, path: str | os.PathLike, *, device: Any = "cpu", strict: bool = True, progress: bool = True
) -> torch.nn.Module:
    """Load an MXFP8 safetensors checkpoint into `model`, in place. Returns the model.

    `path` is a folder, a `.safetensors` file, or the index of several. An `nn.Linear` whose weight is MXFP8 there
    becomes a `nvkern.torch.Linear`. All else keeps the dtype that it has in the model. What is on the meta device is
    made on `device`, and the rest is overwritten where it is. `strict=False` allows tensors of modules that the model
    lacks. The whole checkpoint is checked before any of it is loaded; a `ValueError` names the tensor at fault.
    """
    require_module(model)
    loading = _Loading(model, open_tensors(Path(path).expanduser()), torch.device(device))
    loading.refuse_unused(strict)
    with torch.no_grad():
        loading.compute_buffers()
        report("were dequantised", loading.dequantised)
        for step in with_progress(loading.steps, "Loading", progress):
            step()
    return model


def _prefix(name: str) -> str:
    return name and name + "."


def _assign(model: torch.nn.Module, names: Sequence[str], tensor: torch.Tensor) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)


class _Loading:
    """Matches a checkpoint's tensors with the model's, and lists the steps that will load them."""

    def __init__(self, model: torch.nn.Module, tensors: Tensors, device: torch.device) -> None:
        if device.type not in ("cuda", "cpu"):
            raise ValueError(f"device is {device}; use a CUDA device or the CPU")
        self.model, self.tensors, self.device = model, tensors, device
        self.steps: list[Callable[[], None]] = []
        self.dequantised: dict[str, str] = {}  # module: why
        self._used: set[str] = set()
        self._weights: dict[str, Mxfp8Weight] = {}  # the ones to dequantise, by their names in the model
        self._unsaved: list[list[str]] = []  # the names of each meta buffer that no checkpoint holds

        aliases: dict[int, list[str]] = collections.defaultdict(list)  # tied tensors have several names
        for names in places(model):
            if not self._match_layer(names):
                module = model.get_submodule(names[0])
                for attribute, tensor in (module._parameters | module._buffers).items():
                    if tensor is not None:
                        aliases[id(tensor)] += [_prefix(name) + attribute for name in names]
        for names in aliases.values():
            self._match_tensor(names)

    def _match_layer(self, names: Sequence[str]) -> bool:
        """Whether the module of these names is to be loaded as a `Linear`."""
        module = self.model.get_submodule(names[0])
        if isinstance(module, Linear):
            shape = (module.out_features, module.in_features)
        elif (dense := module._parameters.get("weight")) is not None and dense.ndim == 2 and dense.is_floating_point():
            shape = tuple(dense.shape)
        else:
            return False
        found = {name: weight for name in names if (weight := find_mxfp8(self.tensors, _prefix(name), shape))}
        if not found:
            if isinstance(module, Linear):
                raise ValueError(f"{_prefix(names[0])}weight is not in the checkpoint as MXFP8, as its layer needs")
            return False
        self._used.update(tensor for weight in found.values() for tensor in (weight.elements, weight.scales))
        name, weight = next(iter(found.items()))
        if not isinstance(module, Linear) and (reason := obstacle(self.model, names) if name else "it has no parent"):
            self._weights[_prefix(name) + "weight"], self.dequantised[name] = weight, reason
            return False
        bias = None
        if module.bias is not None:
            bias = self._take([_prefix(name) + "bias" for name in names], shape[:1], FLOAT_TYPES)
        self.steps.append(functools.partial(self._load_layer, names, weight, bias))
        return True

    def _match_tensor(self, names: list[str]) -> None:
        owner, _, attribute = names[0].rpartition(".")
        target = self._target(names)
        dense = [name for name in names if name not in self._weights]
        if dense != names and not any(name in self.tensors for name in dense):
            weight = next(self._weights[name] for name in names if name in self._weights)
            self.steps.append(lambda: self._store(names, dequantize(*weight.read(self.tensors), "mxfp8")))
        elif attribute in self.model.get_submodule(owner)._non_persistent_buffers_set:
            self._used.update(names)  # older checkpoints hold some of them
            self._unsaved += [names] if target.is_meta else []
        else:
            source = self._take(dense, tuple(target.shape), _WIDE_FLOATS if target.dtype in _WIDE_FLOATS else ())
            self.steps.append(functools.partial(self._store, names, source))

    def _take(self, names: Sequence[str], shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
        """The checkpoint's tensor of one of these names. With no `dtypes` it must have the model's."""
        if not (present := [name for name in names if name in self.tensors]):
            near = [name for name in self.tensors if name.startswith(names[0]) or name.endswith("." + names[0])]
            hint = f", which has {_some(near)}: another quantisation, or another model class" if near else ""
            raise ValueError(f"{names[0]} is not in the checkpoint{hint}")
        if fault := misfit(present[0], self.tensors[present[0]], shape, dtypes or (self._target(names).dtype,)):
            raise ValueError(fault)
        self._used.update(present)
        return self.tensors[present[0]]

    def _target(self, names: Sequence[str]) -> torch.Tensor:
        owner, _, attribute = names[0].rpartition(".")
        return getattr(self.model.get_submodule(owner), attribute)

    def refuse_unused(self, strict: bool) -> None:
        """One that stands beside a tensor in use, such as a zero point, would change what that tensor means."""
        owners = {name.rpartition(".")[0] for name in self._used}
        unused = sorted(self.tensors.keys() - self._used)
        if beside := [name for name in unused if name.rpartition(".")[0] in owners]:
            raise ValueError(f"{_some(beside)}: neither the model nor MXFP8 has such a tensor")
        if unused and strict:
            raise ValueError(f"{_some(unused)}: the model has no such tensor; pass strict=False to leave it out")

    def compute_buffers(self) -> None:
        """Those, such as rotary frequencies, that a module computes when it is built, and so lacks on the meta device.

        It runs while the parameters are still there, where initialising them costs nothing.
        """
        originals = [self._target(names) for names in self._unsaved]
        # A buffer that comes out the same from zeros and from ones has been written.
        first, second = (self._initialised_from(value, originals) for value in (0, 1))
        for names, one, other in zip(self._unsaved, first, second, strict=True):
            if not torch.equal(one, other):
                for each, original in zip(self._unsaved, originals, strict=True):
                    _assign(self.model, each, original)
                raise ValueError(
                    f"{names[0]} is a buffer on the meta device that no checkpoint holds; "
                    "set it before loading, or compute it in its module's reset_parameters()"
                )

    def _initialised_from(self, value: int, originals: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for names, original in zip(self._unsaved, originals, strict=True):
            _assign(self.model, names, torch.full_like(original, value, device=self.device))
        for owner in dict.fromkeys(names[0].rpartition(".")[0] for names in self._unsaved):
            self._initialise(owner)
        return [self._target(names) for names in self._unsaved]

    def _initialise(self, name: str) -> None:
        """By torch's convention, or else by that of the nearest transformers model around the module."""
        module, parts = self.model.get_submodule(name), name.split(".")
        around = (self.model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
        elif (outer := next((each for each in around if hasattr(each, "_init_weights")), None)) is not None:
            outer._init_weights(module)

    def _load_layer(self, names: Sequence[str], weight: Mxfp8Weight, bias: torch.Tensor | None) -> None:
        layer = old = self.model.get_submodule(names[0])
        elements, scales = weight.read(self.tensors)
        if not isinstance(old, Linear):
            layer = Linear(elements.shape[1], len(elements), bias is not None, old.weight.device, old.weight.dtype)
            layer.train(old.training)
        if layer.weight.is_meta:
            layer.to_empty(device=self.device)
        layer.load_state_dict({"weight": elements, "weight_scale": scales} | ({} if bias is None else {"bias": bias}))
        if layer is not old:
            replace(self.model, names, layer)

    def _store(self, names: Sequence[str], source: torch.Tensor) -> None:
        target = self._target(names)
        if not target.is_meta:
            target.copy_(source)
            return
        made = source.to(self.device, target.dtype, copy=True)
        is_parameter = isinstance(target, torch.nn.Parameter)
        _assign(self.model, names, torch.nn.Parameter(made, target.requires_grad) if is_parameter else made)


def _some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")

"""Quantised checkpoints, loaded into any model, whose dense weights need never exist."""

import collections
import functools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from nvkern.torch.checkpoints import files, layers, prepare_for_saving
from nvkern.torch.checkpoints.configs import read_config, source_of
from nvkern.torch.checkpoints.contents import Contents, Source
from nvkern.torch.checkpoints.layouts import ROUNDING, Layout, Tensors, Undeclared
from nvkern.torch.entries import ANY_FLOATS, entries_of, misfit
from nvkern.torch.layer import PackedLayer
from nvkern.torch.reports import report, with_progress
from nvkern.torch.sources import require_module
from nvkern.torch.survey import places, replace


def load_checkpoint(
    model: torch.nn.Module, path: str | os.PathLike, *, device: Any = "cpu", strict: bool = True, progress: bool = True
) -> torch.nn.Module:
    """Load a quantised safetensors checkpoint into `model`, in place. Returns the model.

    `path` is a folder, a `.safetensors` file, or the index of several. A layer whose weights are quantised there
    becomes a packed one; any format but MXFP8 needs the folder's config. All else keeps the dtype that it has in the
    model. What is on the meta device is made on `device`, and the rest is overwritten where it is. `strict=False`
    allows tensors of modules that the model lacks. All names, shapes and dtypes are checked before anything is loaded;
    a `ValueError` names the tensor at fault.
    """
    require_module(model)
    path = Path(path).expanduser()
    loading = _Loading(model, path, layers.checked_device(device))
    loading.refuse_unused(strict)
    with torch.no_grad():
        loading.compute_buffers()
        report("were dequantised", loading.dequantised)
        for step in with_progress(loading.steps, "Loading", progress):
            step()
    if getattr(model, "generation_config", None) and (
        settings := files.settings_beside(path, "generation_config.json")
    ):
        model.generation_config = type(model.generation_config).from_dict(settings)
    prepare_for_saving()
    return model


def _prefix(name: str) -> str:
    return name and name + "."


def _assign(model: torch.nn.Module, names: Sequence[str], tensor: torch.Tensor) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)


def _read(model: torch.nn.Module, path: Path) -> tuple[Contents, layers.Options]:
    tensors = files.open_files(files.files_of(path))
    beside = functools.partial(files.settings_beside, path)
    config = source_of(beside("config.json"), beside) or {}
    layout_of = functools.cache(lambda: read_config(config))

    def layout(name: str, parts: Tensors) -> Layout:
        """The folder's config may be another checkpoint's, so it is not read for tensors that need none."""
        try:
            Undeclared().shape(parts)
        except ValueError:
            return layout_of()(name) if config else Undeclared()
        return Undeclared()

    is_saved, conversions = config.get("quant_method") == "nvkern", []
    if hasattr(model, "base_model_prefix") and not is_saved:
        from transformers.conversion_mapping import get_model_conversion_mapping

        conversions = get_model_conversion_mapping(model)
    return Contents(model, tensors, layout, conversions), layers.Options(gate_first=is_saved or not config)


class _Loading:
    """Matches a checkpoint's tensors with the model's, and lists the steps that will load them."""

    def __init__(self, model: torch.nn.Module, path: Path, device: torch.device) -> None:
        self.model, self.device = model, device
        self.contents, self._options = _read(model, path)
        self.steps: list[Callable[[], None]] = []
        self.dequantised: dict[str, str] = {}  # module: why
        self._used: set[str] = set()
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
        """Whether the module of these names is to be loaded as a packed layer."""
        module = self.model.get_submodule(names[0])
        quantised = layers.quantised_sources(self.contents, names, module)
        if isinstance(module, PackedLayer):
            for attribute in module._NAMES:
                _require_format(quantised.get(attribute), module._parameters[attribute], _prefix(names[0]) + attribute)
        if not quantised:
            return False
        reason = layers.why_not_packed(self.model, names, quantised, self._options)
        if reason := reason or (not names[0] and not isinstance(module, PackedLayer) and "it has no parent") or None:
            self.dequantised[names[0]] = reason
            return False
        replacement = layers.Replacement(self.contents, names, module, self._options)
        self._used.update(_prefix(name) + attribute for name in names for attribute in replacement.sources)
        # Each step lets go of its dense module.
        self.steps.append(functools.partial(self._load_layer, [replacement]))
        return True

    def _match_tensor(self, names: list[str]) -> None:
        owner, _, attribute = names[0].rpartition(".")
        target, sources = self._target(names), self.contents.sources
        self._used.update(names)
        if attribute in self.model.get_submodule(owner)._non_persistent_buffers_set:
            self._unsaved += [names] if target.is_meta else []  # older checkpoints hold some of them
            return
        if not (present := [name for name in names if name in sources]):
            near = [name for name in sources if name.startswith(names[0]) or name.endswith("." + names[0])]
            hint = f", which has {_some(near)}: another quantisation, or another model class" if near else ""
            raise ValueError(f"{names[0]} is not in the checkpoint{hint}")
        for source in (sources[name] for name in present if not sources[name].quantised):
            source.require_experts(len(target) if target.ndim else 0)
            dtypes = ANY_FLOATS if target.dtype in ANY_FLOATS else (target.dtype,)
            if fault := misfit(source.keys[0], source.on_meta, tuple(target.shape), dtypes):
                raise ValueError(fault)
        self.steps.append(functools.partial(self._load_tensor, names, present))

    def _target(self, names: Sequence[str]) -> torch.Tensor:
        owner, _, attribute = names[0].rpartition(".")
        return getattr(self.model.get_submodule(owner), attribute)

    def refuse_unused(self, strict: bool) -> None:
        """One that stands beside a tensor in use, such as a zero point, would change what that tensor means."""
        owners = {name.rpartition(".")[0] for name in self._used}
        unused = self.contents.sources.keys() - self._used
        unused = {name for name in unused if name.rpartition(".")[2] not in ROUNDING}
        if beside := [name for name in unused if name.rpartition(".")[0] in owners]:
            raise ValueError(f"{_some(beside)}: neither the model nor the quantisation has such a tensor")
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

    def _load_layer(self, pending: list[layers.Replacement]) -> None:
        replacement = pending.pop()
        old, names = replacement.module, layers.tensor_names(replacement.module)
        first = old._parameters[next(iter(names))]
        device = self.device if first.is_meta else first.device
        if not isinstance(old, PackedLayer):
            replace(self.model, replacement.names, replacement.build(device, first.dtype))
            layers.untie(self.model, f"{replacement.names[0]}.weight")
            return
        state: dict[str, torch.Tensor] = {}
        for name, bias_name in names.items():
            weight, bias = replacement.read(name, device, first.dtype)
            state |= {name + end: each for end, each in entries_of(weight).items()}
            state |= {} if bias is None else {bias_name: bias}
        old.load_state_dict(state)

    def _load_tensor(self, names: list[str], present: list[str]) -> None:
        """`names` are tied. One to which the checkpoint gives other values becomes a tensor of its own."""
        first, *others = (
            layers.dequantised(self.contents.sources[name], self.model.get_submodule(name.rpartition(".")[0]))
            for name in present
        )
        for name, values in zip(present[1:], others, strict=True):
            if not torch.equal(values.to(first.dtype), first):
                names.remove(name)
                layers.untie(self.model, name)
                self._make([name], values)
        if self._target(names).is_meta:
            self._make(names, first)
        else:
            self._target(names).copy_(first)

    def _make(self, names: Sequence[str], values: torch.Tensor) -> None:
        target = self._target(names)
        made = torch.empty_like(target, device=self.device if target.is_meta else None).copy_(values)
        is_parameter = isinstance(target, torch.nn.Parameter)
        _assign(self.model, names, torch.nn.Parameter(made, target.requires_grad) if is_parameter else made)


def _require_format(source: Source | None, packed: Any, name: str) -> None:
    first = source.quantised[0] if source else None
    if not first or (first.layout.format, first.layout.group(first.shape[-1])) != (packed.format, packed.group_size):
        groups = f" in groups of {packed.group_size}" if packed.group_size else ""
        raise ValueError(f"{name} is not in the checkpoint as {packed.format.upper()}{groups}, as its layer needs")


def _some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")

"""The weights that nvkern reads itself while transformers loads a model. Importing this imports transformers.

transformers builds, shards and fills its own dense model, but for the tensors that are hidden from it here. Those stay
on the meta device until the rest is loaded, and then packed layers take their modules' places, one at a time.
"""

import itertools
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.integrations.accelerate import get_device

from nvkern.torch.checkpoints import files, layers, shards
from nvkern.torch.checkpoints.configs import read_config
from nvkern.torch.checkpoints.contents import Contents, Source
from nvkern.torch.checkpoints.layouts import ROUNDING, Layout, Tensors, Undeclared
from nvkern.torch.reports import report, with_progress
from nvkern.torch.survey import KEPT_IN_FP32, TIED, places, replace, survey
from nvkern.weights.formats import FORMATS

log = logging.getLogger("nvkern")


class _Relay:
    """A dense module's `forward`, which transformers' parallel styles wrap, and which later calls the packed layer."""

    target: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)


class Deferred:
    def __init__(self, model: Any, settings: dict[str, Any], paths: list[Path]) -> None:
        self.model = model
        self._settings: dict[str, Any] = settings if "source" in settings else {"source": settings}
        self._source = self._settings["source"]
        self.is_saved = self._source is not None and self._source.get("quant_method") == "nvkern"
        self.paths = files.choose(paths, prefers_shards=self.is_saved)
        given: dict[str, Any] = {key: self._settings.get(key) for key in ("format", "group_size", "fp8_activations")}
        self._options = layers.Options(**given, gate_first=self.is_saved or not (self._source or given["format"]))
        self._replacements: list[tuple[layers.Replacement, _Relay]] = []
        self._dense: dict[str, tuple[list[str], Source]] = {}  # those that stay dense, with all their names
        self._hooks: list[Any] = []
        self.formats: dict[str, str] = {}  # by the name of a weight that will be packed

    def plan(self, conversions: Sequence[Any]) -> None:
        """Check all that will be read here, and hide it from transformers."""
        layout_of = read_config(self._source) if self._source else lambda name: Undeclared()

        def layout(name: str, tensors: Tensors) -> Layout:
            if self._options.format:
                raise ValueError(f"format is {self._options.format!r}, but {name} is already quantised; leave it out")
            return layout_of(name)

        contents = Contents(self.model, files.open_files(self.paths), layout, conversions)
        self._left = set(contents.sources)  # the file's tensors that are left to transformers, by the model's names
        in_fp32 = [re.compile(name.replace("*", ".*")) for name in self.model._get_dtype_plan(self.model.config.dtype)]
        self._is_in_fp32 = lambda name: any(each.search(name) for each in in_fp32)
        if self._options.format:
            self._plan_quantising(contents)
        else:
            self._plan_reading(contents)
            if self._options.fp8_activations and not any(FORMATS[x].takes_fp8_tokens for x in self.formats.values()):
                found = " and ".join(sorted({*self.formats.values()})) or "dense"
                raise ValueError(f"fp8_activations is True, but the layers are {found}; it needs an fp8_ format")
        self._plan_siblings(contents)
        self._shapes = {name: each.shape for name, each in self._tensors()}

    def _tensors(self) -> Iterable[tuple[str, torch.Tensor]]:
        """Those that transformers loads."""
        return ((name, each) for name, each in self.model.state_dict().items() if isinstance(each, torch.Tensor))

    def _plan_quantising(self, contents: Contents) -> None:
        model, options = self.model, self._options
        assert options.format
        # transformers ties only what the file does not tell apart, whatever the config says. FLAN-T5 relies on that.
        for pair in list(model.all_tied_weights_keys.items()):
            one, other = map(contents.sources.get, pair)
            if one and other and not torch.equal(one.dense(), other.dense()):
                layers.untie(model, pair[0])
        chosen, left = survey(model, options.format, options.group_size)
        tied = {name.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for name in pair}
        left |= dict.fromkeys(tied & left.keys(), TIED)
        for names in chosen:
            if tied.intersection(names):
                left[names[0]] = TIED
            elif self._is_in_fp32(f"{names[0]}.weight"):
                left[names[0]] = KEPT_IN_FP32
            else:
                self._replace(contents, names)
        report("were not converted", left)

    def _plan_reading(self, contents: Contents) -> None:
        model, reasons = self.model, {}
        for names in places(model):
            module = model.get_submodule(names[0])
            if not (quantised := layers.quantised_sources(contents, names, module)):
                continue
            reason = layers.why_not_packed(model, names, quantised, self._options)
            if not reason and self._is_in_fp32(f"{names[0]}.weight"):
                reason = KEPT_IN_FP32
            for attribute, source in quantised.items():
                name = f"{names[0]}.{attribute}"
                # A tied tensor that the file lacks takes this one's values, which must then be dense.
                tied = [other for other, to in model.all_tied_weights_keys.items() if to == name]
                heirs = [other for other in tied if other not in contents.sources]
                if len(heirs) < len(tied) or name in model.all_tied_weights_keys:
                    layers.untie(model, name)
                if reason := reason or (heirs and TIED) or None:
                    self._dense[name], reasons[names[0]] = ([name, *heirs], source), reason
            if reason:
                self._hide(names, list(quantised))
            else:
                self._replace(contents, names)
        report("were dequantised", reasons)
        if not (self._replacements or reasons):
            log.warning(
                'nvkern: the checkpoint is not quantised, so no layer runs on nvkern; pass format="int4" or another'
            )

    def _plan_siblings(self, contents: Contents) -> None:
        """transformers loads all or none of the tensors into which it splits one of the file, so all are read here."""
        split = {source.name for name, source in contents.sources.items() if name not in self._left}
        for name in sorted(self._left & dict(self.model.named_parameters()).keys()):
            if (source := contents.sources[name]).name in split:
                owner, _, attribute = name.rpartition(".")
                self._dense[name] = [name], layers.checked(source, self.model.get_submodule(owner), attribute)
                self._hide([owner], [attribute])

    def _replace(self, contents: Contents, names: Sequence[str]) -> None:
        module = self.model.get_submodule(names[0])
        replacement, relay = layers.Replacement(contents, names, module, self._options), _Relay()
        self._replacements.append((replacement, relay))
        for name in layers.tensor_names(module):
            format = self._options.format or replacement.sources[name].quantised[0].layout.format
            self.formats[f"{names[0]}.{name}"] = format
        self._hide(names, list(replacement.sources))
        module.forward, module._hf_quantized_needs_local_tp = relay, True
        module.requires_grad_(False)

    def _hide(self, names: Sequence[str], attributes: list[str]) -> None:
        """transformers loads what the state dict has, and takes no notice of the rest."""

        def drop(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
            for attribute in attributes:
                del state[prefix + attribute]

        module = self.model.get_submodule(names[0])
        self._left.difference_update(f"{name}.{attribute}" for name in names for attribute in attributes)
        self._hooks.append(module.register_state_dict_post_hook(drop))
        module._is_hf_initialized = not module._buffers

    def check(self, info: Any) -> None:
        """transformers only logs a tensor that is missing, and leaves it random. It did not expect the hidden ones."""
        info.unexpected_keys = {
            key for key in info.unexpected_keys & self._left if key.rpartition(".")[2] not in ROUNDING
        }
        if (missing := info.missing_keys - {each[0] for each in info.mismatched_keys}) and not info.conversion_errors:
            more = f", nor are {len(missing) - 1} more" * (len(missing) > 1)
            cure = "; to leave it random, load the model with transformers and convert it" * (not self._source)
            raise ValueError(f"{min(missing)} is not in the checkpoint{more}{cure}")
        for name, tensor in self._tensors():  # with a quantizer, transformers 5.17 takes any shape
            if tensor.shape != (expected := self._shapes.get(name, tensor.shape)):
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {tuple(expected)}")
        # AWQ divides the results of some activations by `scales`. A tensor within a layer may be an adapter's.
        modules = dict(self.model.named_modules())
        packed = {name for each, _ in self._replacements for name in each.names}
        for key in sorted(info.unexpected_keys) if self._source else ():
            owner, _, end = key.rpartition(".")
            is_within = not packed.isdisjoint(itertools.accumulate(owner.split("."), "{}.{}".format))
            if is_within or (end in ("scales", "pre_quant_scale") and owner in modules):
                raise ValueError(f"{key} would change what its module computes, and nvkern does not apply it")

    def finish(self, device_map: Any) -> None:
        model = self.model
        for hook in self._hooks:
            hook.remove()
        for name, (names, source) in self._dense.items():
            self._fill(names, source, self._device(device_map, name))
        title = f"Quantising to {self._options.format.upper()}" if self._options.format else "Packing"
        for replacement, relay in with_progress(self._replacements, title, self._settings.get("progress", True)):
            old, name = replacement.module, replacement.names[0]
            layer = replacement.build(
                self._device(device_map, f"{name}.{next(iter(replacement.sources))}"), model.config.dtype
            )
            if old.forward is not relay:
                # The wrapper keeps the dense module, and would add its bias.
                relay.target, layer.forward = layer.forward, old.forward
                old._parameters.update(dict.fromkeys(old._parameters.keys() & {"bias"}))
            if replacement.cuts:
                layer._cuts = replacement.cuts
            replace(model, replacement.names, layer)

    def _device(self, device_map: Any, name: str) -> Any:
        if device_map is None:
            return self._settings.get("device", "cpu")
        device = get_device(device_map, name)
        if device == "disk" or (str(device) == "cpu" and {str(each) for each in device_map.values()} - {"cpu", "disk"}):
            raise ValueError(f"device_map offloads {name} to the {device}; nvkern's layers must stay where they run")
        return device

    def _fill(self, names: list[str], source: Source, device: Any) -> None:
        old, dtype = self.model.get_parameter(names[0]), self.model.config.dtype
        values = layers.dequantised(source, self.model.get_submodule(names[0].rpartition(".")[0]))
        values = cut.of_tensor(values) if (cut := shards.cut_of(old)) else values
        values = values.to(device, torch.float32 if self._is_in_fp32(names[0]) else dtype).contiguous()
        if hasattr(old, "placements"):
            layout = {"shape": old.shape, "stride": old.stride(), "run_check": False}
            values = torch.distributed.tensor.DTensor.from_local(values, old.device_mesh, old.placements, **layout)
        parameter = torch.nn.Parameter(values)
        for owner, _, attribute in (name.rpartition(".") for name in names):
            setattr(self.model.get_submodule(owner), attribute, parameter)

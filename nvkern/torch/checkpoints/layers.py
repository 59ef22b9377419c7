"""From what a checkpoint holds for a module to the packed layer that stands in for it, or to its dense weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from nvkern.torch import sources
from nvkern.torch.checkpoints import shards
from nvkern.torch.checkpoints.contents import Contents, Source
from nvkern.torch.checkpoints.plain import MATRICES, Plain, gate_first
from nvkern.torch.entries import ANY_FLOATS, misfit
from nvkern.torch.experts import Experts
from nvkern.torch.layer import PackedLayer
from nvkern.torch.linear import Linear
from nvkern.torch.rounding import may_round
from nvkern.torch.survey import obstacle


@dataclasses.dataclass(frozen=True)
class Options:
    format: str | None = None  # to quantise dense weights to
    group_size: int | None = None
    fp8_activations: bool | None = None  # None is as the checkpoint asks
    gate_first: bool = False  # whether the file's experts are as `Experts` has them, whatever the model's are


def checked_device(device: Any) -> torch.device:
    if (device := torch.device(device)).type not in ("cuda", "cpu"):
        raise ValueError(f"device is {device}; use a CUDA device or the CPU")
    return device


def is_transposed(module: torch.nn.Module) -> bool:
    """Whether it keeps its weights as `[..., K, N]`."""
    return sources.is_conv1d(module) or getattr(module, "is_transposed", False)


def quantised_sources(contents: Contents, names: Sequence[str], module: torch.nn.Module) -> dict[str, Source]:
    """Those of the module's own parameters that the checkpoint has quantised, checked, by attribute."""
    found = {name: contents.find(names, name) for name, _ in module.named_parameters(recurse=False)}
    return {name: checked(each, module, name) for name, each in found.items() if each and each.quantised}


def checked(source: Source, module: torch.nn.Module, attribute: str) -> Source:
    shape = tuple(module._parameters[attribute].shape)
    if source.is_whole and is_transposed(module):
        shape = *shape[:-2], shape[-1], shape[-2]
    source.require_experts(shape[0])
    if fault := misfit(source.keys[0], source.on_meta, shape, ANY_FLOATS):
        raise ValueError(fault)
    return source


def dequantised(source: Source, module: torch.nn.Module) -> torch.Tensor:
    return source.dense().mT if source.is_whole and is_transposed(module) else source.dense()


def why_not_packed(
    model: torch.nn.Module, names: Sequence[str], quantised: dict[str, Source], options: Options
) -> str | None:
    module = model.get_submodule(names[0])
    reason = next(filter(None, (source.obstacle() for source in quantised.values())), None)
    for source in () if isinstance(module, PackedLayer) else quantised.values():
        first = source.quantised[0]
        reason = reason or obstacle(model, names, first.layout.format, first.layout.group(first.shape[-1]))
    if not reason and quantised.keys() != tensor_names(module).keys():
        reason = "the checkpoint has only a part of it quantised"
    if reason and (isinstance(module, PackedLayer) or (options.gate_first and _is_interleaved(module))):
        raise ValueError(f"{names[0]} cannot be loaded: {reason}")
    return reason


def tensor_names(module: torch.nn.Module) -> dict[str, str]:
    """The name of each weight that a packed layer would take, and that of its bias."""
    return dict((Experts if isinstance(module, Experts) or sources.is_experts(module) else Linear)._NAMES)


def _is_interleaved(module: torch.nn.Module) -> bool:
    return not getattr(module, "is_concatenated", True)


class Replacement:
    """A module and the sources of its tensors, which are checked here and read only by `build`."""

    def __init__(self, contents: Contents, names: Sequence[str], module: torch.nn.Module, options: Options) -> None:
        self.names, self.module, self._options = names, module, options
        self.sources: dict[str, Source] = {}
        self.cuts: dict[str, shards.Cut] = {}  # by weight, once it is built, if this rank has only a part
        for attribute in (each for pair in tensor_names(module).items() for each in pair):
            if module._parameters.get(attribute) is not None:
                if (source := contents.find(names, attribute)) is None:
                    raise ValueError(f"{names[0]}.{attribute} is not in the checkpoint".lstrip("."))
                self.sources[attribute] = checked(source, module, attribute)
        if _is_interleaved(module) and not options.gate_first:
            source = self.sources["gate_up_proj"]
            if source.is_whole and source.quantised[0].tensors.keys() >= {"weight", "weight_scale"}:
                raise ValueError(
                    f"{source.output} is named as in nvkern's state dict, which has the gate's rows first, but the "
                    "config is of an exporter that interleaves them; write the folder with save_pretrained"
                )

    def build(self, device: Any, dtype: torch.dtype) -> PackedLayer:
        weights, biases = [], []
        for name in tensor_names(self.module):
            weight, bias = self.read(name, device, dtype)
            weights.append(weight.pack())
            biases.append(bias)
            del weight
        asked = self._options.fp8_activations
        if asked is None:
            asked = all(each.layout.fp8_activations for name in self.sources for each in self.sources[name].quantised)
            asked = asked and self._options.format is None
        rounds = asked and all(may_round(each._description) for each in weights)
        if sources.is_experts(self.module):
            form = sources.experts_form(self.module)
            assert not isinstance(form, str)
            gate: dict[str, Any] = {"activation": form.activation, "clamp_limit": form.clamp_limit}
            layer = Experts.from_packed(weights[0], weights[1], *biases, dtype=dtype, fp8_activations=rounds, **gate)
            return layer.train(self.module.training)
        return Linear.from_packed(weights[0], biases[0], dtype=dtype, fp8_activations=rounds).train(
            self.module.training
        )

    def read(self, name: str, device: Any, dtype: torch.dtype) -> tuple[Plain, torch.Tensor | None]:
        """This rank's part of a weight and of its bias, as a packed layer has them."""
        module, source, options = self.module, self.sources[name], self._options
        cut = shards.cut_of(module._parameters[name], is_transposed(module))
        # A packed layer no longer knows how its model kept the rows, but gpt-oss's layout tells.
        is_gpt_oss = isinstance(module, Experts) and "weight_blocks" in source.quantised[0].tensors
        interleaves = name == "gate_up_proj" and (is_gpt_oss or (_is_interleaved(module) and not options.gate_first))
        bias = self.sources[key].dense() if (key := tensor_names(module)[name]) in self.sources else None
        if bias is not None:
            bias = (gate_first(bias) if interleaves else bias).to(device, copy=True)
            bias = bias.to(dtype) if options.format else bias
        matrices = cut.ranges[0] if cut and cut.axis == MATRICES else None
        if options.format is None:
            weight = source.plain(device, matrices)
            weight = weight.deinterleaved() if interleaves else weight
        else:
            # A cut of rows or columns comes later, so that the scales do not depend on the number of ranks.
            dense = source.dense()[slice(*matrices or (None,))].to(device).to(dtype)
            dense = dense.mT if is_transposed(module) else dense
            weight = Plain.quantized(gate_first(dense) if interleaves else dense, options.format, options.group_size)
            del dense
        if cut is None:
            return weight, bias
        self.cuts[name] = cut
        try:
            if cut.axis != MATRICES and _is_interleaved(module):
                raise ValueError("interleaved experts can only be shared out whole")
            return weight if matrices else cut.of_weight(weight), None if bias is None else cut.of_bias(bias)
        except ValueError as error:
            raise ValueError(f"{source.output} cannot be shared among these ranks: {error}") from None


def untie(model: Any, name: str) -> None:
    """Keep transformers from tying this tensor to another again."""
    tied = getattr(model, "all_tied_weights_keys", {})
    for target in [target for target, source in tied.items() if name in (target, source)]:
        del tied[target]
        if not tied:
            model.config.tie_word_embeddings = False

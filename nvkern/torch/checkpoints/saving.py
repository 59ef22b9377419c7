"""What `save_pretrained` writes of a model with packed layers: its state dict, and a config with their formats."""

import collections
import contextlib
from typing import Any

import torch

from nvkern.migrations import PRETRAINED
from nvkern.torch.checkpoints import shards
from nvkern.torch.entries import SUFFIXES, entries_of, plain_of
from nvkern.torch.layer import PackedLayer


def saved(model: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and the `quantization_config`."""
    layouts = collections.defaultdict(list)

    def store(layer: PackedLayer, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        """Each layer's copy goes to the host at once, so that the GPU never holds the model twice."""
        for name, bias_name in layer._NAMES.items():
            packed = layer._parameters[name]
            if not packed.has_values:
                raise RuntimeError(
                    f"{prefix}{name} of nvkern's layer has no values to save; load them, or if accelerate has "
                    "offloaded them, call accelerate.hooks.remove_hook_from_submodules(model) first"
                )
            entries = {end: state.pop(key).cpu() for end in ("", *SUFFIXES) if (key := prefix + name + end) in state}
            weight = plain_of(entries, packed.format, packed.group_size)
            if cut := getattr(layer, "_cuts", {}).get(name):
                bias = state.get(prefix + bias_name)
                weight, bias = shards.gathered(cut, weight, None if bias is None else bias.cpu())
                state.update({} if bias is None else {prefix + bias_name: bias})
            entries = {end: each.contiguous() for end, each in entries_of(weight).items()}
            # transformers alone would take FP8 codes for weights. As words they have another shape, so it raises.
            if entries[""].dtype is torch.float8_e4m3fn:
                entries[""] = entries[""].view(torch.int32)
            state.update({prefix + name + end: each for end, each in entries.items()})
            layouts[weight.format, weight.group_size, layer.fp8_activations].append(
                (prefix + name).removesuffix(".weight")
            )

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, PackedLayer):
                hooks.enter_context(module.register_state_dict_post_hook(store))
        state = model.state_dict()
    listed = [
        {"format": format, "group_size": group_size, "fp8_activations": rounds, "layers": names}
        for (format, group_size, rounds), names in layouts.items()
    ]
    return state, {"quant_method": "nvkern", "version": PRETRAINED.version, "layouts": listed}

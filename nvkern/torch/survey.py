"""Which of a model's modules packed layers can replace, and why the others must stay."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from nvkern.torch import sources
from nvkern.torch.entries import FLOAT_TYPES
from nvkern.torch.experts import Experts
from nvkern.torch.layer import PackedLayer
from nvkern.torch.linear import Linear
from nvkern.weights.description import STRIP_ROWS

Filter = Callable[[torch.nn.Linear, str], bool]
# Other spellings of a plain linear layer
_LINEAR = "transformers.pytorch_utils.Conv1D", "transformers.models.falcon.modeling_falcon.FalconLinear"
_HOOKS = "backward", "backward_pre", "state_dict", "state_dict_pre", "load_state_dict_pre", "load_state_dict_post"
TIED = "its weight is tied to another"
KEPT_IN_FP32 = "the model keeps it in fp32, among 16-bit layers"


def survey(
    model: torch.nn.Module, format: str, group_size: int | None = None, filter: Filter | None = None
) -> tuple[list[list[str]], dict[str, str]]:
    """The names of each module that `convert` takes, and why it leaves the others. It reads no weight."""
    tied, chosen, left = _tied_weights(model), [], {}
    is_half = any(each.dtype in (torch.bfloat16, torch.float16) and _is_matrix(each) for each in model.parameters())
    for names in places(model):
        module = model.get_submodule(names[0])
        if isinstance(module, PackedLayer):
            own = getattr(module._parameters.get(next(iter(module._NAMES))), "format", format)
            if own != format and filter is None:
                left[names[0]] = f"it is packed already, as {own}"
            continue
        if not (isinstance(module, torch.nn.Linear) or sources.is_conv1d(module) or sources.is_experts(module)):
            continue
        if filter is not None and not all(filter(sources.as_linear(module), name) for name in names):
            continue
        reason = TIED if names[0] in tied else obstacle(model, names, format, group_size)
        if not reason and is_half and sources.matrices(module)[0].dtype is torch.float32:
            reason = KEPT_IN_FP32
        if reason:
            left[names[0]] = reason
        else:
            chosen.append(names)
    routers = _routers(model, chosen)
    left |= dict.fromkeys(routers, "it chooses the experts, so a small error would change much")
    return [names for names in chosen if names[0] not in routers], left


def _is_matrix(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.ndim > 1


def _routers(model: torch.nn.Module, chosen: Sequence[Sequence[str]]) -> list[str]:
    """The layers that give one value for each expert, and lie beside experts or inside a router that does."""
    modules = {names[0]: model.get_submodule(names[0]) for names in chosen}
    counts = {
        name.rpartition(".")[0]: len(module.down_proj) for name, module in modules.items() if sources.is_experts(module)
    }
    found = []
    for name, module in modules.items():
        holder, _, own = name.rpartition(".")
        if holder not in counts:
            holder, _, own = holder.rpartition(".")
        if own in ("gate", "router") and getattr(module, "out_features", 0) == counts.get(holder):
            found.append(name)
    return found


def places(model: torch.nn.Module) -> list[list[str]]:
    """For each module, all the names that it has."""
    names = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[id(module)].append(name)
    return list(names.values())


def replace(model: torch.nn.Module, names: Sequence[str], layer: torch.nn.Module) -> None:
    for name in names:
        model.set_submodule(name, layer)


def _tied_weights(model: torch.nn.Module) -> set[str]:
    """The modules whose weight another one has too, as the same parameter or over the same memory."""
    holders = collections.defaultdict(set)
    for name, module in model.named_modules():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            has_memory = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
            holders[(has_memory and tensor.data_ptr()) or id(tensor)].add(name)
    return {name for names in holders.values() if len(names) > 1 for name in names}


def obstacle(
    model: torch.nn.Module, names: Sequence[str], format: str = "mxfp8", group_size: int | None = None
) -> str | None:
    """Why a packed layer cannot stand in for the module of these names."""
    module = model.get_submodule(names[0])
    if sources.is_experts(module):
        if isinstance(form := sources.experts_form(module), str):
            return form
    elif type(module) is not torch.nn.Linear and f"{type(module).__module__}.{type(module).__name__}" not in _LINEAR:
        return f"it is a {type(module).__name__}, not a plain nn.Linear"
    if sources.has_hooks(module) or any(getattr(module, f"_{kind}_hooks") for kind in _HOOKS):
        return "it has hooks, which would be lost"
    if any(type(model.get_submodule(name.rpartition(".")[0])) is torch.nn.TransformerEncoderLayer for name in names):
        return "nn.TransformerEncoderLayer reads its weight directly"
    if any(_is_rescaled(model, name) for name in names):
        return "RWKV rescales its weight in place, unless the config has rescale_every=0"
    for weight in (getattr(module, name) for name in ("weight", *Experts._NAMES) if hasattr(module, name)):
        if type(weight) is not torch.nn.Parameter or weight.dtype not in FLOAT_TYPES:
            return (
                f"its weight is a {type(weight).__name__} of {weight.dtype}, not a plain bf16, fp16 or fp32 parameter"
            )
        if weight.device.type not in ("cuda", "cpu", "meta"):
            return f"it is on the device {weight.device}"
    if not sources.is_experts(module):
        members = (*module.named_parameters(), *module.named_buffers())
        if others := [name for name, _ in members if name not in ("weight", "bias")]:
            return f"it also has {others[0]}, which would be lost"
    try:
        layer = blank_for(module, {"format": format, "group_size": group_size})
    except ValueError as error:
        return str(error)
    # Such a layer is mostly a small head, which saves nothing, and the kernels would pad it.
    if isinstance(layer, Linear) and layer.out_features % STRIP_ROWS:
        return f"out_features is {layer.out_features}; use a multiple of {STRIP_ROWS}"
    return None


def _is_rescaled(model: torch.nn.Module, name: str) -> bool:
    found = re.fullmatch(r"(?:(.*)\.)?blocks\.\d+\.(?:attention\.output|feed_forward\.value)", name)
    config = found and getattr(model.get_submodule(found[1] or ""), "config", None)
    return getattr(config, "rescale_every", 0) > 0


def blank_for(source: torch.nn.Module, options: Mapping[str, Any]) -> PackedLayer:
    """The layer that would stand in for it, on the meta device."""
    last = sources.matrices(source)[-1]
    if not sources.is_experts(source):
        return Linear(last.shape[1], len(last), source.bias is not None, "meta", last.dtype, **options)
    form = sources.experts_form(source)
    assert not isinstance(form, str)
    count, width, inner = last.shape
    options = {**options, "activation": form.activation, "clamp_limit": form.clamp_limit}
    return Experts(count, width, inner, form.has_bias, "meta", last.dtype, **options)

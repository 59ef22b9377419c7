"""From a model's dense layers and experts to packed ones."""

import collections
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.progress import track

from nvkern.torch import sources
from nvkern.torch.checkpoints import prepare_for_saving
from nvkern.torch.checkpoints.plain import Plain
from nvkern.torch.entries import FLOAT_TYPES, entries_of
from nvkern.torch.experts import Experts
from nvkern.torch.fusion import fuse
from nvkern.torch.layer import PackedLayer
from nvkern.torch.linear import Linear
from nvkern.torch.sources import require_module
from nvkern.weights.description import STRIP_ROWS

log = logging.getLogger("nvkern")

Filter = Callable[[torch.nn.Linear, str], bool]
# Other spellings of a plain linear layer
_LINEAR = "transformers.pytorch_utils.Conv1D", "transformers.models.falcon.modeling_falcon.FalconLinear"


def convert(
    model: torch.nn.Module,
    filter: Filter | None = None,
    *,
    format: str = "mxfp8",
    group_size: int | None = None,
    fp8_activations: bool = False,
    progress: bool = True,
) -> torch.nn.Module:
    """Quantise the model's linear layers and experts, in place and one at a time, and `fuse` it. Returns the model.

    `format` and `group_size` are those of `quantize`, and `fp8_activations` is that of `Linear`. `filter(layer, name)`
    says whether to convert a layer; it is always shown an `nn.Linear`. One that passes it but cannot be converted stays
    as it is, and a warning on the `nvkern` logger says why. A `model` that is itself one layer gives a new layer.
    """
    require_module(model)
    if filter is not None and not callable(filter):
        raise TypeError(f"filter is a {type(filter).__name__}; expected a function of a layer and its name")
    options = checked_options(format, group_size, fp8_activations)
    prepare_for_saving()
    chosen, left = survey(model, format, group_size, filter)
    if chosen == [[""]]:
        return _filled(*_quantized(model, options))
    before = _bytes(model)
    # Only names are kept, so each old layer is freed before the new one is packed.
    for names in with_progress(chosen, f"Converting to {format.upper()}", progress):
        layer, state = _quantized(model.get_submodule(names[0]), options)
        replace(model, names, layer)
        _filled(layer, state)
        del state
    if chosen:
        fuse(model)
    summary = f"converted {len(chosen)} layers to {format}: {decimal(before)} before, {decimal(_bytes(model))} after"
    if left:
        report("were not converted", left, summary + "; ")
    else:
        log.info("nvkern: %s", summary)
        if console := _console(progress):
            console.print(f"nvkern: {summary}", highlight=False)
    return model


def checked_options(format: Any, group_size: Any, fp8_activations: Any) -> dict[str, Any]:
    """Those of a packed layer. A group may be a whole row, of the layers that have such rows."""
    options = {"format": format, "group_size": group_size, "fp8_activations": fp8_activations}
    row = group_size if isinstance(group_size, int) and group_size > 0 and group_size % 32 == 0 else 128
    Linear(row, 1, device="meta", **options)
    return options


def survey(
    model: torch.nn.Module, format: str, group_size: int | None = None, filter: Filter | None = None
) -> tuple[list[list[str]], dict[str, str]]:
    """The names of each module that `convert` takes, and why it leaves the others. It reads no weight."""
    tied, chosen, left = _tied_weights(model), [], {}
    is_half = any(each.dtype in (torch.bfloat16, torch.float16) and _is_matrix(each) for each in model.parameters())
    for names in places(model):
        module = model.get_submodule(names[0])
        is_dense = isinstance(module, torch.nn.Linear) and not isinstance(module, PackedLayer)
        if not (is_dense or sources.is_conv1d(module) or sources.is_experts(module)):
            continue
        if filter is not None and not all(filter(sources.as_linear(module), name) for name in names):
            continue
        reason = "its weight is tied to another" if names[0] in tied else obstacle(model, names, format, group_size)
        if not reason and is_half and sources.matrices(module)[0].dtype is torch.float32:
            reason = "the model keeps it in fp32, among 16-bit layers"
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
    if sources.has_hooks(module):
        return "it has hooks, which would be lost"
    if any(type(model.get_submodule(name.rpartition(".")[0])) is torch.nn.TransformerEncoderLayer for name in names):
        return "nn.TransformerEncoderLayer reads its weight directly"
    for weight in (getattr(module, name) for name in ("weight", *Experts._NAMES) if hasattr(module, name)):
        if type(weight) is not torch.nn.Parameter or weight.dtype not in FLOAT_TYPES:
            return (
                f"its weight is a {type(weight).__name__} of {weight.dtype}, not a plain bf16, fp16 or fp32 parameter"
            )
        if weight.device.type not in ("cuda", "cpu", "meta"):
            return f"it is on the device {weight.device}"
    try:
        layer = _blank(module, {"format": format, "group_size": group_size})
    except ValueError as error:
        return str(error)
    # Such a layer is mostly a small head, which saves nothing, and the kernels would pad it.
    if isinstance(layer, Linear) and layer.out_features % STRIP_ROWS:
        return f"out_features is {layer.out_features}; use a multiple of {STRIP_ROWS}"
    return None


def _blank(source: torch.nn.Module, options: Mapping[str, Any]) -> PackedLayer:
    """The layer that would stand in for it, on the meta device."""
    last = sources.matrices(source)[-1]
    if not sources.is_experts(source):
        return Linear(last.shape[1], len(last), source.bias is not None, "meta", last.dtype, **options)
    form = sources.experts_form(source)
    assert not isinstance(form, str)
    count, width, inner = last.shape
    options = {**options, "activation": form.activation, "clamp_limit": form.clamp_limit}
    return Experts(count, width, inner, form.has_bias, "meta", last.dtype, **options)


def _quantized(source: torch.nn.Module, options: Mapping[str, Any]) -> tuple[PackedLayer, dict[str, torch.Tensor]]:
    """A layer on the meta device, and its state dict."""
    layer = _blank(source, options).train(source.training)
    state: dict[str, torch.Tensor] = {}
    form = sources.experts_form(source) if isinstance(layer, Experts) else None
    for (name, bias_name), dense in zip(layer._NAMES.items(), sources.matrices(source), strict=True):
        if dense.is_meta:
            return layer, {}
        rows = form.rows if isinstance(form, sources.ExpertsForm) and name == "gate_up_proj" else torch.Tensor.detach
        tensors = entries_of(Plain.quantized(rows(dense.detach()), options["format"], options["group_size"]))
        state |= {name + each: tensor for each, tensor in tensors.items()}
        if layer._parameters[bias_name] is not None:
            state[bias_name] = rows(getattr(source, bias_name).detach())
    return layer, state


def _filled(layer: PackedLayer, state: Mapping[str, torch.Tensor]) -> PackedLayer:
    if state:
        layer.load_state_dict(state)
    return layer


def _bytes(model: torch.nn.Module) -> int:
    tensors = itertools.chain(model.parameters(), model.buffers())
    dense = (each for each in tensors if each.layout == torch.strided and not torch.nn.parameter.is_lazy(each))
    return sum(each.nbytes for each in dense)


def report(outcome: str, reasons: Mapping[str, str], opening: str = "") -> None:
    """One warning for all the layers, grouped by reason."""
    groups = collections.defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name or "the model itself")
    if groups:
        lines = [f"  {', '.join(names)}: {reason}" for reason, names in groups.items()]
        log.warning("nvkern: %sthese layers %s:\n%s", opening, outcome, "\n".join(lines))


def _console(shown: bool) -> Console | None:
    """stderr, if that is a terminal or a notebook."""
    console = Console(stderr=True)
    return console if shown and (console.is_terminal or console.is_jupyter) else None


def with_progress(steps: Collection, title: str, shown: bool) -> Iterable:
    return track(steps, title, console=console) if (console := _console(shown)) else steps

"""From a model's dense layers and experts to packed ones."""

import itertools
import logging
from collections.abc import Mapping
from typing import Any

import torch
from rich.filesize import decimal

from nvkern.torch import sources
from nvkern.torch.checkpoints import prepare_for_saving
from nvkern.torch.checkpoints.plain import Plain
from nvkern.torch.entries import entries_of
from nvkern.torch.experts import Experts
from nvkern.torch.fusion import fuse
from nvkern.torch.layer import PackedLayer
from nvkern.torch.linear import Linear
from nvkern.torch.reports import console_of, report, with_progress
from nvkern.torch.sources import require_module
from nvkern.torch.survey import Filter, blank_for, replace, survey

log = logging.getLogger("nvkern")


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
        if console := console_of(progress):
            console.print(f"nvkern: {summary}", highlight=False)
    return model


def checked_options(format: Any, group_size: Any, fp8_activations: Any) -> dict[str, Any]:
    """Those of a packed layer. A group may be a whole row, of the layers that have such rows."""
    options = {"format": format, "group_size": group_size, "fp8_activations": fp8_activations}
    row = group_size if isinstance(group_size, int) and group_size > 0 and group_size % 32 == 0 else 128
    Linear(row, 1, device="meta", **options)
    return options


def _quantized(source: torch.nn.Module, options: Mapping[str, Any]) -> tuple[PackedLayer, dict[str, torch.Tensor]]:
    """A layer on the meta device, and its state dict."""
    layer = blank_for(source, options).train(source.training)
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

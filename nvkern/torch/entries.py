"""The entries that a quantised weight has in a state dict or a pickle."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from nvkern.core.formats import DType
from nvkern.interop.torch_adapter import TO_TORCH
from nvkern.torch.checkpoints.plain import Plain
from nvkern.weights.description import Description
from nvkern.weights.formats import FORMATS

Entries = dict[str, torch.Tensor]  # by what follows the weight's name in a state dict

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
ANY_FLOATS = (*FLOAT_TYPES, torch.float64)  # that a file may have for a dense tensor
ORDER = "_order"
SUFFIXES = "_scale", "_zero_point", "_scale_2", ORDER
_AS_BYTES = (DType.FP4, DType.E8M0)  # few of torch's functions and file formats take these


def _names(format: str) -> tuple[str, ...]:
    kind = FORMATS[format]
    return "", "_scale", *(["_zero_point"] if kind.has_zeros else ["_scale_2"] if kind.has_second_scale else [])


def torch_types(dtypes: Sequence[DType]) -> tuple[torch.dtype, ...]:
    """Those that may stand for them, the one that nvkern gives first."""
    return tuple(each for dtype in dtypes for each in (*[torch.uint8] * (dtype in _AS_BYTES), TO_TORCH[dtype]))


def on_meta(weight: Description) -> Entries:
    layouts = dict(zip(_names(weight.format), weight.plain_layouts, strict=False))
    made = {name: torch.empty(x.shape, dtype=torch_types([x.dtype])[0], device="meta") for name, x in layouts.items()}
    return made | ({ORDER: torch.empty(weight.k, dtype=torch.int32, device="meta")} if weight.has_order else {})


def fault_of(label: str, name: str, tensor: Any, weight: Description) -> str | None:
    """What keeps `tensor` from being that of this name, in a weight of this format and shape."""
    if name == ORDER:
        return misfit(label, tensor, (weight.k,), (torch.int32,))
    if name == "_scale_2":
        weight = dataclasses.replace(weight, by_rows=getattr(tensor, "ndim", 0) == len(weight.shape))
    layout = weight.plain_layouts[_names(weight.format).index(name)]
    return misfit(
        label, tensor, layout.shape, torch_types(weight.kind.scale_types if name == "_scale" else [layout.dtype])
    )


def misfit(name: str, tensor: Any, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> str | None:
    """What keeps `tensor` from having that shape and one of those dtypes."""
    if not isinstance(tensor, torch.Tensor):
        return f"{name} is a {type(tensor).__name__}; expected a tensor"
    if tensor.dtype not in dtypes:
        return f"{name} has dtype {tensor.dtype}; expected {' or '.join(map(str, dtypes))}"
    if tensor.shape != shape:
        return f"{name} has shape {tuple(tensor.shape)}; expected {shape}"
    return None


def entries_of(weight: Plain) -> Entries:
    as_bytes = [TO_TORCH[dtype] for dtype in _AS_BYTES]
    named: Entries = dict(zip(_names(weight.format), (weight.data, weight.scale, weight.extra), strict=False))
    named |= {} if weight.order is None else {ORDER: weight.order}
    return {name: each.view(torch.uint8) if each.dtype in as_bytes else each for name, each in named.items()}


def plain_of(entries: Entries, format: str, group_size: int | None) -> Plain:
    data, scale, *extra = (entries[name] for name in _names(format))
    scale = scale.view(TO_TORCH[FORMATS[format].scale_types[-1]]) if scale.dtype is torch.uint8 else scale
    return Plain(data, scale, format, extra[0] if extra else None, group_size, entries.get(ORDER))

"""Layers that share an input as one product, and a gated MLP's activation inside it."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch

from nvkern.ops.linear.linear import NO_LIMIT
from nvkern.torch.fusion import reading
from nvkern.torch.fusion.fused import Fused, has_global_hooks
from nvkern.torch.layer import half, wants_gradient
from nvkern.torch.linear import Linear, product
from nvkern.torch.packed_tensor import PackedTensor, join
from nvkern.torch.parameters import loaded_weight
from nvkern.torch.sources import gate_of, has_hooks
from nvkern.weights.description import OPTIONS, STRIP_ROWS

_ROWS = list(OPTIONS).index("n")
_ACT, _LIMIT = r"(?P<act>[\w.]+)", r"self\.(?P<limit>\w+)"
_GATES_AND_UPS = (
    (rf"{_ACT}\(self\.(?P<gate>\w+)\(x\)\)", r"self\.(?P<up>\w+)\(x\)"),
    (
        rf"{_ACT}\(self\.(?P<gate>\w+)\(x\)\.clamp\(max={_LIMIT}\)\)",
        r"self\.(?P<up>\w+)\(x\)\.clamp\(min=-self\.(?P<low>\w+), max=self\.(?P<high>\w+)\)",
    ),
    (
        rf"{_ACT}\(self\.(?P<gate>\w+)\(x\)\.chunk\(2, dim=-1\)\[0\]\)",
        r"self\.(?P<both>\w+)\(x\)\.chunk\(2, dim=-1\)\[1\]",
    ),
)
_GATED_MLPS = [
    re.compile(rf"self\.(?P<down>\w+)\({one} \* {other}\)")
    for pair in _GATES_AND_UPS
    for one, other in itertools.permutations(pair)
]


def joint_arguments(layers: Sequence[Any], x: torch.Tensor) -> tuple[Any, Any, Any, bool] | None:
    """Those of `product`, if these are still layers whose weights are, in this order, all the rows of one buffer."""
    if type(x) is torch.fx.Proxy:  # which cannot tell its dtype, or whether it wants a gradient
        return None
    first: Any = None
    rows, biases = 0, []
    for layer in layers:
        if type(layer) is not Linear or (weight := loaded_weight(layer._parameters, "weight")) is None:
            return None
        if "bias" not in layer._parameters:  # it is pruned, and made anew by each call of its layer
            return None
        first, bias = weight if first is None else first, layer._parameters["bias"]
        if weight.packed is not first.packed or weight.start != rows:
            return None
        if layer.fp8_activations != layers[0].fp8_activations or (
            torch.is_grad_enabled() and wants_gradient(x, weight, bias)
        ):
            return None
        if bias is not None:
            biases.append(bias)
        rows = weight.stop
    if rows != first.options[_ROWS] or 0 < len(biases) < len(layers):
        return None
    if x.dtype is torch.float32 or torch._C._is_any_autocast_enabled():
        x = half(x, "Linear")
    # They are joined at each call, since anyone may write to a parameter or replace it.
    return x, first, torch.cat(biases) if biases[1:] else biases[0] if biases else None, layers[0].fp8_activations


class SharedInput:
    """While the module that has some joined layers runs, the first of them to be called computes for all.

    At other times each computes for itself, since nothing tells whether an input has changed since the last call.
    """

    def __init__(self, may_stride: bool) -> None:
        self.may_stride = may_stride  # whether that module takes results whose rows lie apart
        self.layers: Sequence[Linear] | None = None  # only while it runs, or they would be in a cycle
        self.results: tuple[torch.Tensor, list] | None = None  # with their input

    def take(self, layer: Linear, x: torch.Tensor) -> torch.Tensor | None:
        """Each result is given out once. Another thread may replace the rest, which only costs a second product."""
        layers, results = self.layers, self.results
        for index, each in enumerate(layers or ()):
            if each is not layer:
                continue
            if results is None or results[0] is not x or results[1][index] is None:
                if (arguments := joint_arguments(layers or (), x)) is None:
                    return None
                widths = [each.out_features for each in layers or ()]
                results = self.results = x, list(product(*arguments).split_with_sizes(widths, -1))
            result, results[1][index] = results[1][index], None
            return result if self.may_stride and not layer._forward_hooks else result.contiguous()
        return None


# These name a module's children, since torch.compile guards in Python each object that it reaches in two ways.
class Gated(NamedTuple):
    layers: tuple[str, ...]
    act: tuple[str, torch.nn.Module] | None  # unless it is a function
    down: str
    activation: str
    limit: str | None  # the attribute that has it


class Projections(NamedTuple):
    groups: tuple[tuple[str, ...], ...]
    gated: Any = None  # a `Gated`, in a gated MLP


class SharesInputs(Fused):
    _fusion: Projections

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        opened = []
        for names in () if self._steps_aside() else self._fusion.groups:
            layers = [_sharer(self._modules.get(name)) for name in names]
            if type(layers[0]) is Linear and (shared := layers[0]._shared) is not None:
                shared.layers = layers
                opened.append(shared)
        try:
            return super().forward(*args, **kwargs)
        finally:
            for shared in opened:
                shared.layers = shared.results = None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A buffer that several layers share moves once."""
        moved: dict[int, tuple] = {}

        def once(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.dtype is not torch.uint8:
                return fn(tensor)
            if id(tensor) not in moved:
                moved[id(tensor)] = tensor, fn(tensor)
            return moved[id(tensor)][1]

        return super()._apply(once, recurse)


class GatedMlp(SharesInputs):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        gated, modules = self._fusion.gated, self._modules
        if self._steps_aside() or has_global_hooks():
            return super().forward(*args, **kwargs)
        layers = [modules.get(name) for name in gated.layers]
        for layer in layers:
            if layer is None or has_hooks(layer):
                return super().forward(*args, **kwargs)
        if gated.act is not None and (modules.get(gated.act[0]) is not gated.act[1] or has_hooks(gated.act[1])):
            return super().forward(*args, **kwargs)
        if len(args) != 1 or kwargs or (arguments := joint_arguments(layers, args[0])) is None:
            return super().forward(*args, **kwargs)
        limit = NO_LIMIT if gated.limit is None else (float(getattr(self, gated.limit)),)
        return modules[gated.down](product(*arguments, gated.activation, limit))


def _unwrapped(module: Any) -> Any:
    """PEFT's adapters pass their input on to this layer."""
    return module if module is None or type(module) is Linear else module._modules.get("base_layer", module)


def _sharer(child: Any) -> Any:
    """Its layer, unless a hook may write to the input first."""
    layer = _unwrapped(child)
    return None if layer is None or layer._forward_pre_hooks or child._forward_pre_hooks else layer


def fuse(module: torch.nn.Module) -> bool:
    layers = {
        name: layer
        for name, child in module._modules.items()
        if type(layer := _unwrapped(child)) is Linear
        and not has_hooks(layer)
        and isinstance(layer._parameters.get("weight"), PackedTensor)
    }
    if not layers:
        return False
    if gated := _gated(module, layers):
        if len(gated.layers) == 1:
            return GatedMlp.adopt(module, Projections((), gated))
        is_joined = _join([layers[name] for name in gated.layers], may_stride=False)
        return is_joined and GatedMlp.adopt(module, Projections((gated.layers,), gated))
    forward, groups = type(module).forward, []
    found = [use for use in reading.uses(forward) if use.child in layers]
    for argument in dict.fromkeys(use.argument for use in found):
        uses = [use for use in found if use.argument == argument]
        names, may_stride = tuple(use.child for use in uses), all(use.only_splits_rows for use in uses)
        if len(uses) > 1 and reading.sees_one_value(forward, uses) and _join([*map(layers.get, names)], may_stride):
            groups.append(names)
    return bool(groups) and SharesInputs.adopt(module, Projections(tuple(groups)))


def _join(layers: Sequence[Any], may_stride: bool) -> bool:
    if len({(layer.fp8_activations, layer.bias is None) for layer in layers}) > 1:
        return False
    if not join([layer.weight for layer in layers]):
        return False
    shared = SharedInput(may_stride)
    for layer in layers:
        layer._shared = shared
    return True


def _gated(module: torch.nn.Module, layers: dict[str, Linear]) -> Gated | None:
    forward = type(module).forward
    match = next(filter(None, (each.fullmatch(reading.formula(forward)) for each in _GATED_MLPS)), None)
    if match is None or not reading.takes_one_argument(forward):
        return None
    found = match.groupdict()
    names, limit = [found[each] for each in ("gate", "up") if each in found], found.get("limit")
    if found.get("both", found["gate"]) != found["gate"] or not found.get("low") == found.get("high") == limit:
        return None
    if not set(names) <= layers.keys() or found["down"] not in module._modules:
        return None
    widths = [layers[name].out_features for name in names]
    if (
        widths[0] != widths[-1]
        or sum(widths) % (2 * STRIP_ROWS)
        or (len(names) == 1 and layers[names[0]].weight.is_joined)
    ):
        return None
    if limit and not (isinstance(value := getattr(module, limit, None), int | float) and value > 0):
        return None

    root, *path = found["act"].split(".")
    act: Any = module if root == "self" else forward.__globals__.get(root)
    act = functools.reduce(lambda owner, name: getattr(owner, name, None), path, act)
    is_module = isinstance(act, torch.nn.Module)
    if is_module and (len(path) != 1 or root != "self" or has_hooks(act) or act.state_dict()):
        return None
    if not is_module and not getattr(act, "__module__", "").startswith("torch."):
        return None
    if (gate := gate_of(lambda gate, up: act(gate) * up, [None])) is None:
        return None
    return Gated(tuple(names), (path[0], act) if is_module else None, found["down"], gate.activation, limit)

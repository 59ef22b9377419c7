"""What `Linear` and `Experts` share: parameters that are packed, and a state dict that is plain."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NoReturn, Self

import torch

from nvkern.core import checks
from nvkern.migrations import TORCH_LAYER
from nvkern.torch.checkpoints import prepare_for_saving
from nvkern.torch.entries import FLOAT_TYPES, ORDER, SUFFIXES, Entries, fault_of, misfit, on_meta, plain_of
from nvkern.torch.packed_tensor import PackedTensor, fence, refuse
from nvkern.torch.parameters import Parameters
from nvkern.torch.rounding import is_exporting, may_round
from nvkern.weights.packed import PackedWeight


class PackedLayer(torch.nn.Module):
    _NAMES: ClassVar[Mapping[str, str]]  # of each weight, and of its bias
    _is_hf_initialized = True  # or transformers would fill it with random values
    fp8_activations: bool

    def _hold(self, weights: tuple, biases: tuple, fp8_activations: bool) -> None:
        """The part of `__init__` that comes after the checks of the sizes."""
        torch.nn.Module.__init__(self)
        self._parameters = Parameters()
        self._arrived: dict[str, Entries] = {}  # by weight, while some of its tensors have not
        self.fp8_activations = checks.flag("fp8_activations", fp8_activations)
        for (name, bias_name), weight, bias in zip(self._NAMES.items(), weights, biases, strict=True):
            if self.fp8_activations and not may_round(weight.description):
                raise ValueError(
                    f"fp8_activations is True, but {name} is {weight.format}; "
                    "it needs an fp8_ format, with no order if that has blocks"
                )
            if bias is not None:
                if fault := misfit(bias_name, bias, tuple(weight.shape[:-1]), FLOAT_TYPES):
                    raise ValueError(fault)
                if bias.device != weight.device:
                    raise ValueError(f"{bias_name} is on {bias.device}; expected {weight.device}, as {name} is")
            self.register_parameter(name, PackedTensor(weight))
            self.register_parameter(bias_name, _frozen(bias))

    def register_parameter(self, name: str, param: Any) -> None:
        """A weight goes in directly: accelerate's `init_empty_weights` would make it anew from its attributes."""
        if name not in self._NAMES:
            super().register_parameter(name, param)
        elif isinstance(param, PackedTensor) and not param.form.views:
            self._parameters[name] = param
        else:
            refuse(f"assignment of a {type(param).__name__}")

    def __getattr__(self, name: str) -> Any:
        """Some tools take each key of a state dict for an attribute."""
        if name.endswith(SUFFIXES) and name.startswith(tuple(self._NAMES)):
            raise AttributeError(
                f"nvkern's layer has {name} only in its state dict; use state_dict and load_state_dict"
            )
        return super().__getattr__(name)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("torch.jit.script cannot compile nvkern's layers; use torch.compile or torch.export")

    def _refuse_to_run(self) -> NoReturn:
        kind = f"nvkern.torch.{type(self).__name__}"
        for name in self._NAMES:
            if not isinstance(weight := self._parameters.get(name), PackedTensor):
                raise RuntimeError(f"the {name} of an {kind} was replaced or parametrised; it must stay packed")
            if not weight.options:
                lacking = [name + each for each in weight.entries() if each not in self._arrived.get(name, ())]
                break
        raise RuntimeError(f"this {kind} has not been given {' and '.join(lacking)}; pass them to load_state_dict")

    def _format_repr(self) -> str:
        weight = self._parameters.get(next(iter(self._NAMES)))
        text = f"format={getattr(weight, 'format', None)!r}"
        text += f", group_size={weight.group_size}" if getattr(weight, "group_size", None) else ""
        return text + ", fp8_activations=True" * self.fp8_activations

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A weight follows `fn` to another device. Of a cast it takes the dtype, and its values stay as they are."""
        weights = {name: each for name, each in self._parameters.items() if isinstance(each, PackedTensor)}
        for name, weight in weights.items():
            packed = fn(weight.packed)
            if packed.dtype != torch.uint8:  # `to`, `half` and their like leave integers alone; only `type` does not
                packed = weight.packed.to(packed.device)
            dtype = fn(weight.packed.new_empty(0, dtype=weight.dtype)).dtype
            if packed is not weight.packed or dtype != weight.dtype:
                is_kept = packed is weight.packed or (  # `to_empty` keeps no values
                    weight.has_values and (packed.device != weight.device or torch.equal(packed, weight.packed))
                )
                form = weight.form._replace(dtype=dtype, is_loaded=weight.form.is_loaded and is_kept)
                weights[name] = PackedTensor(PackedTensor.over(fence(packed), form), weight.requires_grad)
        old = {name: self._parameters[name] for name in weights}
        self._parameters.update(dict.fromkeys(weights))
        try:
            super()._apply(fn, recurse)
            old = weights
        finally:
            self._parameters.update(old)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies the packed weights, where the way of `pickle` would keep two plain copies until the model is done."""
        layer = memo[id(self)] = type(self).__new__(type(self))
        torch.nn.Module.__setstate__(layer, copy.deepcopy(super().__getstate__(), memo))
        return layer

    def _added_parameters(self) -> dict[str, Any]:
        ours = {*self._NAMES, *self._NAMES.values()}
        return {name: each for name, each in self._parameters.items() if name not in ours}

    def __getstate__(self) -> dict[str, Any]:
        """It names no class of nvkern's, so that `weights_only` needs to be told of none but the layer's."""
        module = {name: each for name, each in super().__getstate__().items() if name not in ("_arrived", "_shared")}
        module["_parameters"] = self._added_parameters()
        return {
            "version": TORCH_LAYER.version,
            "module": module,
            "weights": {name: self._parameters[name].stored() for name in self._NAMES},
            "biases": {name: self._parameters[name] for name in self._NAMES.values() if name in self._parameters},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not TORCH_LAYER.knows(version := state.get("version")):
            raise ValueError(
                f"the pickled layer has format version {version}; expected {TORCH_LAYER.version}, so upgrade nvkern"
            )
        prepare_for_saving()
        state = TORCH_LAYER.upgraded(state, version)
        super().__setstate__(
            state["module"] | {"_arrived": {}, "_parameters": Parameters(state["module"]["_parameters"])}
        )
        for name, bias_name in self._NAMES.items():
            self._parameters[name] = PackedTensor(state["weights"][name])
            if bias_name in state["biases"]:
                bias = state["biases"][bias_name]
                self._parameters[bias_name] = bias if isinstance(bias, torch.nn.Parameter) else _frozen(bias)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """With `keep_vars`, a caller such as torch.jit asks for the parameters themselves."""
        own: dict[str, Any] = {}
        super()._save_to_state_dict(own, prefix, keep_vars)
        for key, tensor in own.items():
            parts = tensor.entries() if isinstance(tensor, PackedTensor) and not keep_vars else {"": tensor}
            destination.update({key + name: part for name, part in parts.items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """It writes into the memory that the layer has, so a captured graph sees it. A fault changes nothing."""
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        given = {key[len(prefix) :]: each for key, each in state_dict.items() if key.startswith(prefix)}
        weights, biases, faults = {}, {}, list[str | None]()
        for name, bias_name in self._NAMES.items():
            if isinstance(source := given.get(name), PackedTensor):
                given |= {name + each: tensor for each, tensor in source.entries().items()}
            description, bias = self._parameters[name].description, self._parameters.get(bias_name)
            wanted = [*on_meta(description)]
            missing_keys += [prefix + name + each for each in wanted if name + each not in given]
            wanted += [] if description.stack else [ORDER]
            weights[name] = {each: given.pop(name + each) for each in wanted if name + each in given}
            # Even `strict=False` must not pass over a zero point or a second scale, which the codes depend on.
            for key in (name + each for each in SUFFIXES if name + each in given):
                faults.append(f"{prefix}{key} would change the weight; this {description.format} layer has none")
            for each, tensor in weights[name].items():
                faults.append(fault_of(prefix + name + each, each, tensor, description))
                faults[-1] = faults[-1] or _emptiness(prefix + name + each, tensor)
            if bias is not None and bias_name not in given:
                missing_keys.append(prefix + bias_name)
            elif bias is not None:
                tensor = biases[bias_name] = given.pop(bias_name)
                fault = misfit(prefix + bias_name, tensor, tuple(bias.shape), FLOAT_TYPES)
                faults.append(fault or _emptiness(prefix + bias_name, tensor))
        error_msgs += filter(None, faults)
        if any(faults):
            return
        # torch loads what others have added to the layer, such as a pruning mask, and reports the keys that are left.
        rest = torch.nn.Module()
        vars(rest).update({name: vars(self)[name] for name in ("_buffers", "_non_persistent_buffers_set", "_modules")})
        rest._parameters = self._added_parameters()
        others = {prefix + key: each for key, each in given.items()}
        rest._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        self._parameters.update(rest._parameters)
        for name, bias_name in self._NAMES.items():
            if weights[name]:
                self._receive(name, weights[name])
            if bias_name in biases:
                self._receive_bias(bias_name, biases[bias_name].detach(), self._parameters[name].device)

    def _receive(self, name: str, tensors: Entries) -> None:
        """A checkpoint's shards may each hold a part of a weight. New codes must never meet old scales."""
        weight, tensors = self._parameters[name], self._arrived.get(name, {}) | tensors
        if on_meta(weight.description).keys() - tensors.keys():
            self._arrived[name] = {each: tensor.detach().clone() for each, tensor in tensors.items()}
            weight.become(weight.packed, weight.form._replace(is_loaded=False))
            return
        device = tensors[""].device if weight.is_meta else weight.device
        tensors = {each: tensor.detach().to(device) for each, tensor in tensors.items()}
        values = plain_of(tensors, weight.format, weight.group_size)
        if weight.is_meta:
            self._parameters[name] = PackedTensor(PackedTensor.of(values.pack(), weight.dtype))
        else:
            weight.write(values)
        self._arrived.pop(name, None)
        if (bias := self._parameters.get(self._NAMES[name])) is not None and not bias.is_meta:
            bias.data = bias.data.to(device)

    def _receive_bias(self, name: str, tensor: torch.Tensor, device: torch.device) -> None:
        """It keeps the dtype in which it comes."""
        bias = self._parameters[name]
        if bias.is_meta or bias.dtype != tensor.dtype:
            made = tensor.to(tensor.device if device.type == "meta" else device, copy=True)
            self._parameters[name] = torch.nn.Parameter(made, bias.requires_grad)
        else:
            with torch.inference_mode(bias.is_inference()):
                bias.detach().copy_(tensor)


def _emptiness(label: str, tensor: torch.Tensor) -> str | None:
    return f"{label} is on the meta device" if tensor.is_meta else None


def _frozen(tensor: torch.Tensor | None) -> torch.nn.Parameter | None:
    return None if tensor is None else torch.nn.Parameter(tensor.detach(), requires_grad=False)


def checked_dtype(dtype: Any) -> torch.dtype:
    if dtype is not None and dtype not in FLOAT_TYPES:
        raise ValueError(f"dtype is {dtype!r}; expected {' or '.join(map(str, FLOAT_TYPES))}")
    return dtype or torch.bfloat16


def wrapped(name: str, weight: Any, dtype: Any, rank: int) -> PackedTensor:
    if not isinstance(weight, PackedWeight):
        raise TypeError(f"{name} is a {type(weight).__name__}; expected a PackedWeight")
    if len(weight.shape) != rank:
        raise ValueError(f"{name} has shape {weight.shape}; expected {'one matrix' if rank == 2 else 'a stack'}")
    if not isinstance(weight._buffer, torch.Tensor):
        raise TypeError(f"{name} was packed from arrays of {type(weight._buffer).__module__}; pack torch tensors")
    return PackedTensor.of(weight, checked_dtype(dtype))


def half(x: torch.Tensor, layer: str) -> torch.Tensor:
    """As autocast casts the input of a product."""
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type) and x.dtype in FLOAT_TYPES:
        return x.to(torch.get_autocast_dtype(x.device.type))
    if x.dtype is torch.float32:
        raise ValueError(
            f"the input of an nvkern.torch.{layer} has dtype float32; "
            "cast the model with .to(torch.bfloat16), or use autocast"
        )
    return x


def wants_gradient(*tensors: torch.Tensor | None) -> bool:
    """An exported program is for inference, and torch.func's transforms are left for the op to refuse by name."""
    if not torch.is_grad_enabled() or is_exporting() or torch._C._are_functorch_transforms_active():
        return False
    return any(each is not None and each.requires_grad for each in tensors)

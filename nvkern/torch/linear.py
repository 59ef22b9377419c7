"""The MXFP8 layer as an `nn.Module`."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from nvkern.core.dispatch import call
from nvkern.interop.torch_adapter import TO_TORCH
from nvkern.ops.linear import pickling
from nvkern.ops.linear.mxfp8 import MXFP8_LINEAR, MxFp8MarlinLinear
from nvkern.ops.linear.packing import MXFP8_PACK, MXFP8_UNPACK, packed_layouts
from nvkern.ops.quant.quantize import quantize
from nvkern.weights.description import STRIP_ROWS

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALE_TYPES = (torch.uint8, torch.float8_e8m0fnu)
_PIECE_ELEMENTS = 2**20  # of a weight, quantised at a time


class Linear(torch.nn.Module):
    """`nn.Linear` for inference, with an MXFP8 weight, on bf16 or fp16 activations.

    `in_features` is a multiple of 32, and `out_features` of 16. It gives zeros until `load_state_dict` has loaded
    `weight`, e4m3 `[N, K]`, `weight_scale`, uint8 or e8m0 `[N, K / 32]`, and, if it has one, `bias`, `[N]`.
    `dtype` is that of the bias until then.
    """

    # No dense weight exists. Models that look at a layer's weight to pick a dtype, such as T5, take None for that.
    weight = None
    packed: torch.Tensor
    rows: torch.Tensor  # each row's factor and bias

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        if dtype is not None and dtype not in FLOAT_TYPES:
            raise ValueError(f"dtype is {dtype!r}; expected {' or '.join(map(str, FLOAT_TYPES))}")
        checked = MxFp8MarlinLinear(in_features, out_features)
        self.in_features, self.out_features = checked.in_features, checked.out_features
        self._bias_dtype = (dtype or torch.float32) if bias else None  # what the bias was loaded as
        self._allocate(device)

    @property
    def bias(self) -> torch.Tensor | None:
        """A copy: writing to it does not change the layer."""
        return None if self._bias_dtype is None else self.rows[:, 1].to(self._bias_dtype, copy=True)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.dtype == torch.float32:
            if not torch.is_autocast_enabled(input.device.type):
                raise ValueError("input has dtype float32; cast the model with .to(torch.bfloat16), or use autocast")
            input = input.to(torch.get_autocast_dtype(input.device.type))
        return call(MXFP8_LINEAR, arrays=(input, self.packed, self.rows), options=(True,))

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self._bias_dtype is not None}"

    def _allocate(self, device: Any) -> None:
        for name, layout in zip(("packed", "rows"), packed_layouts(self.out_features, self.in_features), strict=True):
            zeros = torch.zeros(layout.shape, dtype=TO_TORCH[layout.dtype], device=device)
            self.register_buffer(name, zeros, persistent=False)

    def _fence(self) -> None:
        """`forward` reads `packed` while the preceding kernel still runs, so that kernel must not be its writer."""
        if self.packed.is_cuda:
            self.packed.new_ones(1)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follows `fn` to another device, but never to another dtype."""
        packed = self.packed
        for name, buffer in self._buffers.items():
            raw = buffer.view(torch.uint8)  # `to`, `half` and their like leave integers alone; only `type` does not
            if (applied := fn(raw)).dtype != torch.uint8:
                applied = raw.to(applied.device)
            if applied is not raw:
                self._buffers[name] = applied.view(buffer.dtype)
        if self.packed is not packed:
            self._fence()
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies the packed weight, where the way of `pickle` would keep two plain copies until the model is done."""
        layer = memo[id(self)] = type(self).__new__(type(self))
        torch.nn.Module.__setstate__(layer, copy.deepcopy(super().__getstate__(), memo))
        layer._fence()
        return layer

    def __getstate__(self) -> dict[str, Any]:
        module, plain = super().__getstate__(), self._plain_state()
        del module["_bias_dtype"]
        module["_buffers"] = {name: each for name, each in self._buffers.items() if name not in ("packed", "rows")}
        module["_non_persistent_buffers_set"] = self._non_persistent_buffers_set - {"packed", "rows"}
        return pickling.stored(plain["weight"], plain["weight_scale"], plain.get("bias")) | {"module": module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight, scale, bias = pickling.restored(state)
        super().__setstate__(state["module"])
        self._bias_dtype = None if bias is None else bias.dtype
        self._allocate(weight.device)
        if not weight.is_meta:
            self._pack(slice(None), _aligned(weight), scale, bias)

    def _plain_forms(self) -> dict[str, tuple[tuple[int, ...], tuple[torch.dtype, ...]]]:
        """The shape of each entry of the state dict, and the dtypes that it may have."""
        n, k = self.out_features, self.in_features
        forms: dict = {"weight": ((n, k), (torch.float8_e4m3fn,)), "weight_scale": ((n, k // 32), SCALE_TYPES)}
        return forms if self._bias_dtype is None else forms | {"bias": ((n,), FLOAT_TYPES)}

    def _plain_state(self) -> dict[str, torch.Tensor]:
        if self.packed.is_meta:
            forms = self._plain_forms().items()
            return {name: self.packed.new_empty(shape, dtype=dtypes[0]) for name, (shape, dtypes) in forms}
        weight, scale = call(MXFP8_UNPACK, arrays=(self.packed, self.rows))
        return {"weight": weight, "weight_scale": scale} | ({} if self._bias_dtype is None else {"bias": self.bias})

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._plain_state().items()})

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
        """Packs into the memory that the layer has, so a captured graph sees the new weight. A fault keeps the old."""
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        forms = self._plain_forms()
        given = {name: state_dict[prefix + name] for name in forms if prefix + name in state_dict}
        missing_keys += [prefix + name for name in forms if name not in given]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key[len(prefix) :] not in forms]
        faults = [fault for name in given if (fault := misfit(prefix + name, given[name], *forms[name]))]
        faults += [f"{prefix}{name} is on the meta device" for name in given if not faults and given[name].is_meta]
        error_msgs += faults
        if faults or not given:
            return
        if self.packed.is_meta:
            self._allocate(next(iter(given.values())).device)
        if len(given) < len(forms):  # a checkpoint's shards may each hold a part of the layer
            given = self._plain_state() | given
        tensors = {name: _aligned(tensor.detach().to(self.packed.device)) for name, tensor in given.items()}
        self._pack(slice(None), tensors["weight"], tensors["weight_scale"], tensors.get("bias"))

    def _pack(self, strips: slice, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None) -> None:
        memory = self.packed[strips], self.rows.view(-1, STRIP_ROWS, 2)[strips].view(-1, 2)
        call(MXFP8_PACK, arrays=(weight, scale, bias), options=tuple(weight.shape), out=memory)
        self._bias_dtype = None if bias is None else bias.dtype


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A slice of a weight, or a tensor mapped from a file, may start anywhere."""
    fits = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


def misfit(name: str, tensor: Any, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> str | None:
    """What keeps `tensor` from having that shape and one of those dtypes."""
    if not isinstance(tensor, torch.Tensor):
        return f"{name} is a {type(tensor).__name__}; expected a tensor"
    if tensor.dtype not in dtypes:
        return f"{name} has dtype {tensor.dtype}; expected {' or '.join(map(str, dtypes))}"
    if tensor.shape != shape:
        return f"{name} has shape {tuple(tensor.shape)}; expected {shape}"
    return None


def quantized(source: torch.nn.Linear) -> Linear:
    """It goes piece by piece, so that no whole unpacked copy of the weight ever exists beside the packed one."""
    weight, bias = source.weight.detach(), None if source.bias is None else source.bias.detach()
    n, k = weight.shape
    layer = Linear(k, n, bias is not None, weight.device).train(source.training)
    if weight.is_meta:
        return layer
    strips = n // STRIP_ROWS
    step = max(min(_PIECE_ELEMENTS // (STRIP_ROWS * k), strips // 2), 1)
    for first in range(0, strips, step):
        rows = slice(first * STRIP_ROWS, (first + step) * STRIP_ROWS)
        layer._pack(slice(first, first + step), *quantize(weight[rows], "mxfp8"), None if bias is None else bias[rows])
    return layer

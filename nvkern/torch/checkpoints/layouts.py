"""How exporters store a quantised weight: from one layer's tensors to a `Plain`.

A tensor's key is what follows the layer's name, such as `qweight`. With a leading axis on each, they hold a stack.
A word is an int32 of eight 4-bit codes, the first in the lowest bits.
"""

import abc
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from nvkern.core.formats import ceil_div
from nvkern.reference.formats import unswizzle
from nvkern.torch.checkpoints.plain import Plain
from nvkern.torch.entries import FLOAT_TYPES, torch_types
from nvkern.weights.formats import FORMATS

Tensors = Mapping[str, torch.Tensor]

# Keys that describe rounding at run time
ROUNDING = frozenset(
    ["activation_scale", "input_global_scale", "kv_scale"]
    + [f"{what}_{part}" for what in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")]
)
BESIDE = ROUNDING | {"bias"}  # a weight means the same without these
_SURE_SIGNS = frozenset(f"weight_{end}" for end in ("packed", "qdata", "blocks", "scale", "scales", "scale_inv"))
_WORDS = (torch.int32,)
_E4M3 = (torch.float8_e4m3fn,)
_FP4 = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def is_quantised(tensors: Tensors) -> bool:
    """Whether they hold a quantised weight, or a part of one. They are a safer guide than a config's list of names."""
    weight = tensors.get("weight")
    if weight is not None and weight.ndim > 1 and (weight.itemsize == 1 or not weight.is_floating_point()):
        return True
    return any(key in ("qweight", "qzeros", "g_idx") or key.lstrip("_") in _SURE_SIGNS for key in tensors)


class _Layer:
    """Hands out a layer's tensors, checked, and notes which were asked for."""

    def __init__(self, tensors: Tensors, name: str, format: str) -> None:
        self._tensors, self._name, self._format = tensors, name, format
        self.unused = set(tensors) - BESIDE

    def has(self, key: str) -> bool:
        return key in self._tensors

    def label(self, key: str) -> str:
        """Its name in the file. A stack's own name, such as `gate_up_proj`, stands where a layer has `weight`."""
        if self._name.rpartition(".")[2] == "weight":
            return self._name.removesuffix("weight") + key
        return self._name + key.removeprefix("weight") if key.startswith("weight") else f"{self._name}.{key}"

    def take(self, keys: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...], axes: int = 2) -> torch.Tensor:
        """The first of `keys`, parted by spaces, that is there. With no `shapes` it has `axes` axes, or one more."""
        key = next(filter(self.has, keys.split()), None)
        if key is None:
            raise ValueError(f"{self.label(keys.split()[0])} is not in the checkpoint, and {self._format} needs it")
        tensor = self._tensors[key]
        if tensor.dtype not in dtypes:
            fault = f"dtype {tensor.dtype}, which is another quantisation; expected {' or '.join(map(str, dtypes))}"
        elif not (tensor.shape in shapes if shapes else tensor.ndim in (axes, axes + 1)):
            fault = f"shape {tuple(tensor.shape)}; expected {' or '.join(map(str, shapes)) or f'{axes} axes'}"
        else:
            self.unused.discard(key)
            return tensor
        raise ValueError(f"{self.label(key)} has {fault} for {self._format}")


@dataclass(frozen=True)
class Layout(abc.ABC):
    """In its methods `name`, for messages, is that which the dense weight would have, such as `lm_head.weight`."""

    format: str
    group_size: int | None = None  # -1 is a whole row
    fp8_activations: bool = False

    def shape(self, tensors: Tensors, name: str = "weight") -> tuple[int, ...]:
        """That of the weight. It checks the tensors' keys, types and shapes, and reads none of their values."""
        return self._checked(tensors, name)[1]

    def read(self, tensors: Tensors, name: str = "weight") -> Plain:
        layer, shape, taken = self._checked(tensors, name)
        return self._plain(layer, shape, *taken)

    def group(self, k: int) -> int | None:
        return k if self.group_size == -1 else self.group_size

    def _groups(self, k: int) -> int:
        return ceil_div(k, self.group(k) or FORMATS[self.format].block_k or k)

    def _checked(self, tensors: Tensors, name: str) -> tuple[_Layer, tuple[int, ...], list]:
        layer = _Layer(tensors, name, self.format)
        shape, *taken = self._take(layer)
        if layer.unused:
            raise ValueError(
                f"{layer.label(min(layer.unused))} would change the weight; {self.format} has no such tensor"
            )
        return layer, shape, taken

    @abc.abstractmethod
    def _take(self, layer: _Layer) -> tuple:
        """The weight's shape, and then the tensors that `_plain` takes."""

    @abc.abstractmethod
    def _plain(self, layer: _Layer, shape: tuple[int, ...], *taken: torch.Tensor) -> Plain: ...


@dataclass(frozen=True)
class Rows(Layout):
    """Rows of codes as `quantize` gives them: every exporter's floats, and all that nvkern saves."""

    def _take(self, layer: _Layer) -> tuple:
        kind = FORMATS[self.format]
        if layer.has("weight_blocks"):
            data = layer.take("weight_blocks", _FP4, axes=3).flatten(-2)
        else:
            data = layer.take("weight weight_packed _weight_qdata", _WORDS + (_FP4 if kind.per_byte == 2 else _E4M3))
        *stack, n, k = data.shape
        k *= data.itemsize * kind.per_byte
        blocks = (*stack, ceil_div(n, kind.block_rows), self._groups(k))
        shared = [(*stack, *end) for end in ((), (1,), (1, 1), (n, 1))]
        shapes = [blocks] if kind.has_blocks else shared if kind.by_rows else [blocks, (*stack, n)]
        if kind.block_rows > 1:
            # ModelOpt keeps the axes within a block, and gives the scale of an only block none.
            shapes.append((*stack,) if blocks[-2:] == (1, 1) else (*stack, blocks[-2], 1, blocks[-1], 1))
        if layer.has("_weight_scale"):
            # torchao may swizzle its scales. They are then four times as wide as plain ones, so the shape tells.
            shapes.append((32 * ceil_div(n, 128), 16 * ceil_div(k, 128)))
        dtypes = torch_types(kind.scale_types)
        scale = layer.take("weight_scale weight_scale_inv weight_scales scale _weight_scale", dtypes, *shapes)
        extra = None
        if kind.has_zeros:
            extra = layer.take("weight_zero_point", (torch.uint8,), blocks)
        elif kind.has_second_scale:
            extra = layer.take("weight_scale_2 weight_global_scale", (torch.float32,), *shared)
        order = layer.take("weight_order", _WORDS, (k,)) if layer.has("weight_order") else None
        return (*stack, n, k), data, scale, extra, order

    def _plain(self, layer: _Layer, shape: tuple[int, ...], *taken: torch.Tensor) -> Plain:
        (*stack, n, k), (data, scale, extra, order) = shape, taken
        kind, format = FORMATS[self.format], self.format
        data = data.view(torch.uint8 if kind.per_byte == 2 else torch.float8_e4m3fn)
        scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
        if not kind.has_blocks:
            scale = _of_matrices_or_rows(scale, stack, n, by_rows=format == "fp8_row")
            format = "fp8_row" if scale.ndim == data.ndim else format
        elif kind.block_rows > 1:
            scale = scale.reshape(*stack, ceil_div(n, kind.block_rows), -1)
        elif layer.has("_weight_scale") and scale.shape != (n, self._groups(k)):
            plain = unswizzle(scale.view(torch.uint8).cpu().numpy(), n, self._groups(k))
            scale = torch.from_numpy(plain).to(data.device).view(scale.dtype)
        if kind.has_second_scale:
            extra = _of_matrices_or_rows(extra if layer.has("weight_scale_2") else 1 / extra, stack, n, by_rows=False)
        return Plain(data, scale, format, extra, self.group(k), order)


@dataclass(frozen=True)
class Undeclared(Rows):
    """That of a checkpoint with no config. Only MXFP8's tensors say all that there is to know of them."""

    format: str = "mxfp8"

    def _take(self, layer: _Layer) -> tuple:
        try:
            return super()._take(layer)
        except ValueError as error:
            raise ValueError(f"{error}. Any other format needs a quantization_config in config.json") from None


@dataclass(frozen=True)
class Awq(Layout):
    """Words along N, whose codes are those of outputs 0, 2, 4, 6, 1, 3, 5 and 7."""

    def _take(self, layer: _Layer) -> tuple:
        words = layer.take("qweight", _WORDS)
        *stack, k, n = words.shape
        n *= 8
        scales = layer.take("scales", FLOAT_TYPES, (*stack, self._groups(k), n))
        return (*stack, n, k), words, scales, layer.take("qzeros", _WORDS, (*stack, self._groups(k), n // 8))

    def _plain(self, layer: _Layer, shape: tuple[int, ...], *taken: torch.Tensor) -> Plain:
        words, scales, zeros = taken
        codes, zeros = (_codes(each).unflatten(-1, (-1, 2, 4)).mT.flatten(-3).mT for each in (words, zeros))
        return Plain(_bytes(codes), scales.mT, self.format, zeros, self.group(shape[-1]))


@dataclass(frozen=True)
class Gptq(Layout):
    """Words along K, and zero points in words along N."""

    zeros_less_one: bool = True  # version 1 of the format

    def _take(self, layer: _Layer) -> tuple:
        words = layer.take("qweight", _WORDS)
        *stack, k, n = words.shape
        k *= 8
        scales, zeros = layer.take("scales", FLOAT_TYPES, (*stack, self._groups(k), n)), None
        if self.format == "uint4" or layer.has("qzeros"):
            zeros = layer.take("qzeros", _WORDS, (*stack, self._groups(k), ceil_div(n, 8)))
        groups = layer.take("g_idx", (torch.int32, torch.int64), (*stack, k)) if layer.has("g_idx") else None
        return (*stack, n, k), words, scales, zeros, groups

    def _plain(self, layer: _Layer, shape: tuple[int, ...], *taken: torch.Tensor) -> Plain:
        (*_, n, k), (words, scales, zeros, groups) = shape, taken
        if self.format == "uint4":
            # The whole word was lowered, so a zero point of 0 borrowed from its neighbour.
            points = _codes(zeros + 0x11111111 if self.zeros_less_one else zeros)[..., :n].mT
        else:
            points = None
            # Exporters disagree on which of the two a symmetric file stores.
            if zeros is not None and not (((stored := _codes(zeros)[..., :n]) == 7) | (stored == 8)).all():
                raise ValueError(f"{layer.label('qzeros')} has zero points other than 8, but the config's sym is true")
        data, order = _ordered(words.mT.contiguous().view(torch.uint8), groups, self.group(k), layer.label("g_idx"))
        return Plain(data, scales.mT, self.format, points, self.group(k), order)


@dataclass(frozen=True)
class CompressedIntegers(Layout):
    """compressed-tensors: words along K, and zero points in words along N."""

    def _take(self, layer: _Layer) -> tuple:
        words = layer.take("weight_packed", _WORDS)
        *stack, n, k = words.shape
        k *= 8
        scales, zeros = layer.take("weight_scale", FLOAT_TYPES, (*stack, n, self._groups(k))), None
        if self.format == "uint4":
            zeros = layer.take("weight_zero_point", _WORDS, (*stack, ceil_div(n, 8), self._groups(k)))
        groups = layer.take("weight_g_idx", _WORDS, (*stack, k)) if layer.has("weight_g_idx") else None
        layer.unused.discard("weight_shape")
        return (*stack, n, k), words, scales, zeros, groups

    def _plain(self, layer: _Layer, shape: tuple[int, ...], *taken: torch.Tensor) -> Plain:
        (*_, n, k), (words, scales, zeros, groups) = shape, taken
        points = None if zeros is None else _codes(zeros.mT)[..., :n].mT
        data, order = _ordered(words.view(torch.uint8), groups, self.group(k), layer.label("weight_g_idx"))
        return Plain(data, scales, self.format, points, self.group(k), order)


def _of_matrices_or_rows(scale: torch.Tensor, stack: list[int], n: int, by_rows: bool) -> torch.Tensor:
    return (
        scale.reshape(*stack, n, 1) if by_rows or (n > 1 and scale.shape == (*stack, n, 1)) else scale.view(*stack, 1)
    )


def _codes(packed: torch.Tensor) -> torch.Tensor:
    """A byte for each code of the words or bytes along the last axis."""
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _bytes(codes: torch.Tensor) -> torch.Tensor:
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def _ordered(
    data: torch.Tensor, groups: torch.Tensor | None, group_size: int | None, label: str
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`data` with each group's columns side by side, and the order that says where they were. `groups` is by column."""
    if groups is None:
        return data, None
    in_turn = torch.arange(groups.shape[-1], device=groups.device) // group_size
    if (groups == in_turn).all() or (groups == -1).all():  # as compressed-tensors marks one that is not set
        return data, None
    if data.ndim > 2:
        raise ValueError(f"{label} gives experts an activation order, which nvkern cannot run; use a file without one")
    ascending, order = groups.sort(stable=True)
    if not (ascending == in_turn).all():
        raise ValueError(f"{label} does not give {group_size} columns to each group")
    return _bytes(_codes(data)[:, order]), order.int()

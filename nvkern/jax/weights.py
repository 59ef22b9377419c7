"""Weights as pytrees. Their leaves are their memory, and the rest of them is static."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey

from nvkern.interop.general import Buffer, Transposed
from nvkern.jax.arrays import from_buffer
from nvkern.ops.linear.mxfp8 import MxFp8MarlinLinear
from nvkern.weights.description import Description
from nvkern.weights.packed import PackedWeight


def register() -> None:
    jax.tree_util.register_dataclass(Transposed)
    _register(PackedWeight, ("_buffer", "_order"), _flatten_weight, _unflatten_weight)
    _register(MxFp8MarlinLinear, ("_weight",), _flatten_layer, _unflatten_layer)


def _register(kind: type, children: tuple[str, ...], flatten: Callable, unflatten: Callable) -> None:
    def flatten_with_keys(weight: Any) -> tuple[list[tuple[Any, Any]], Any]:
        own, rest = flatten(weight)
        return list(zip(map(GetAttrKey, children), own, strict=False)), rest

    jax.tree_util.register_pytree_with_keys(kind, flatten_with_keys, unflatten, flatten)


def _flatten_weight(weight: PackedWeight) -> tuple[tuple, Description]:
    """It runs for each weight in every call of a jitted function, where even a child that is None takes time."""
    if isinstance(weight._buffer, Buffer):
        weight._buffer = _in_jax(weight._buffer)
    description = weight._description
    return (weight._buffer, weight._order) if description.has_order else (weight._buffer,), description


def _unflatten_weight(description: Description, children: Any) -> PackedWeight:
    weight = object.__new__(PackedWeight)
    buffer, weight._order = (*children, None)[:2]
    weight._hold(buffer, description)
    weight._from_dlpack = jnp.from_dlpack
    return weight


def _flatten_layer(layer: MxFp8MarlinLinear) -> tuple[tuple, tuple[int, int]]:
    layer._weight = _in_jax(layer._weight)
    return (layer._weight,), (layer._k, layer._n)


def _unflatten_layer(sizes: tuple[int, int], children: Any) -> MxFp8MarlinLinear:
    layer = object.__new__(MxFp8MarlinLinear)
    (layer._weight,), (layer._k, layer._n) = children, sizes
    return layer


def _in_jax(memory: Any) -> Any:
    """A weight in nvkern's own memory, as one from `concatenate` or `fuse` is, moves into JAX's for good."""
    if type(memory) is tuple:
        return tuple(map(_in_jax, memory))
    return from_buffer(memory) if isinstance(memory, Buffer) else memory

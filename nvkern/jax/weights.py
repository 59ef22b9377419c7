"""Weights as pytrees. Their leaves are their memory, and the rest of them is static."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey

from nvkern.interop.general import Buffer, Transposed
from nvkern.jax.arrays import from_buffer
from nvkern.ops.linear.mxfp8 import MxFp8MarlinLinear
from nvkern.weights.packed import PackedWeight


def register() -> None:
    jax.tree_util.register_dataclass(Transposed)
    _register(PackedWeight, ("_buffer", "_order"), ("_description", "_options"), {"_from_dlpack": jnp.from_dlpack})
    _register(MxFp8MarlinLinear, ("_weight",), ("_k", "_n"), {})


def _register(kind: type, children: tuple[str, ...], static: tuple[str, ...], fixed: dict[str, Any]) -> None:
    """The first child is the memory. `fixed` has the attributes that are the same for every weight that JAX builds."""
    read, count = operator.attrgetter(*children, *static), len(children)

    def flatten(weight: Any) -> tuple[tuple, tuple]:
        """It runs for each weight in every call of a jitted function."""
        values = read(weight)
        if isinstance(values[0], (Buffer, tuple)):
            setattr(weight, children[0], _in_jax(values[0]))
            values = read(weight)
        return values[:count], values[count:]

    def flatten_with_keys(weight: Any) -> tuple[list[tuple[Any, Any]], tuple]:
        own, rest = flatten(weight)
        return list(zip(map(GetAttrKey, children), own, strict=True)), rest

    def unflatten(rest: tuple, own: Any) -> Any:
        weight: Any = object.__new__(kind)
        vars(weight).update(zip(children + static, (*own, *rest), strict=True), **fixed)
        return weight

    jax.tree_util.register_pytree_with_keys(kind, flatten_with_keys, unflatten, flatten)


def _in_jax(memory: Any) -> Any:
    """A weight in nvkern's own memory, as one from `concatenate` or `fuse` is, moves into JAX's for good."""
    if type(memory) is tuple:
        return tuple(map(_in_jax, memory))
    return from_buffer(memory) if isinstance(memory, Buffer) else memory

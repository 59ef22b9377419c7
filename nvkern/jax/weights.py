"""Weights as pytrees. Their leaves are their memory, and the rest of them is static."""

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
    _register(PackedWeight, ("_buffer", "_order"), {"_from_dlpack": jnp.from_dlpack})
    _register(MxFp8MarlinLinear, ("_weight",), {})


def _register(kind: type, children: tuple[str, ...], fixed: dict[str, Any]) -> None:
    """`fixed` has the attributes that are the same for every weight that JAX builds."""

    def flatten(weight: Any) -> tuple[list[tuple[Any, Any]], tuple]:
        state = vars(weight)
        state |= {name: _in_jax(state[name]) for name in children}
        static = tuple((name, state[name]) for name in sorted(state.keys() - {*children, *fixed}))
        return [(GetAttrKey(name), state[name]) for name in children], static

    def unflatten(static: tuple, values: Any) -> Any:
        weight: Any = object.__new__(kind)
        vars(weight).update(dict(static) | fixed | dict(zip(children, values, strict=True)))
        return weight

    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)


def _in_jax(memory: Any) -> Any:
    """A weight in nvkern's own memory, as one from `concatenate` or `fuse` is, moves into JAX's for good."""
    if type(memory) is tuple:
        return tuple(map(_in_jax, memory))
    return from_buffer(memory) if isinstance(memory, Buffer) else memory

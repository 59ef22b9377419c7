"""From the arguments of a call to JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nvkern.interop.general import Buffer


def from_buffer(buffer: Buffer) -> jax.Array:
    """A copy in JAX's memory. A view would change with the buffer, which JAX's arrays never do."""
    with jax.ensure_compile_time_eval():
        return jax.block_until_ready(jnp.array(jnp.from_dlpack(buffer)))


def as_operand(array: Any) -> Any:
    """As in any JAX function, an array that is not JAX's becomes a constant of the program."""
    if not isinstance(array, jax.Array | np.ndarray | Buffer):
        raise TypeError(f"is a {type(array).__name__}; in a JAX program, pass a JAX or a NumPy array")
    require_kept(array.dtype)
    return from_buffer(array) if isinstance(array, Buffer) else array


def require_kept(dtype: Any) -> None:
    """A step that is planned for 64-bit elements would read past the end of the narrowed array."""
    if (narrowed := jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)) != dtype:
        raise ValueError(f"has dtype {dtype}, which JAX would narrow; cast it to {narrowed}, or set jax_enable_x64")

"""Calls under jax.jit. Import this inside a test or a fixture, since it imports JAX."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp

import nvkern.jax  # noqa: F401
from nvkern.jax import ffi, primitive


def jitted(call, wrap=jax.jit):
    """A function of the call's arrays as JAX holds them, and those. A column-major one is a `.mT` inside the trace."""
    turned = {
        label for label, x in call.arrays.items() if x.ndim > 1 and not x.flags.c_contiguous and x.mT.flags.c_contiguous
    }
    order = {"order": call.arrays["order"]} if "order" in call.arrays else {}  # it has to be concrete

    def function(arrays):
        own = {label: x.mT if label in turned else x for label, x in arrays.items()}
        return dataclasses.replace(call, arrays=own | order)()

    held = {label: x.mT if label in turned else x for label, x in call.arrays.items() if label not in order}
    return wrap(function), {label: jnp.asarray(x) for label, x in held.items()}


@contextlib.contextmanager
def on_fake_gpu(stream):
    """Programs for the CPU get the GPU's lowering, and launch on this stream of the fake driver."""
    execute = ffi._execute
    with (
        mock.patch.object(primitive, "_gpu_indices", lambda: [0, 1]),
        mock.patch.object(primitive, "_on_host", primitive._on_gpus),
        mock.patch.object(ffi, "_execute", lambda frame, *_: execute(frame, stream.context.device, stream.handle)),
    ):
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()

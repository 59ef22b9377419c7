"""nvkern in JAX programs. Importing it lets jax.jit trace every op, and makes packed weights pytrees."""

from nvkern import migrations
from nvkern.interop import staging
from nvkern.jax import ffi, ops, weights
from nvkern.jax.kernels import launch
from nvkern.jax.overlapping import overlap

__all__ = ["launch", "overlap"]

ffi.register()
weights.register()
staging.STAGERS.append(staging.Stager(ops.takes, ops.call))
migrations.name_for_pickles(__name__)

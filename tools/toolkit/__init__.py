"""The speed of nvkern under jax.jit, and the host time of a call of a user's kernel."""

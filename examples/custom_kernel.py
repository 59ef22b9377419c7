"""A fused residual add and RMSNorm of your own, from CUDA source to a tuned launch in compiled code.

python examples/custom_kernel.py sm_90a    fills the cache for that architecture, and needs no GPU
python examples/custom_kernel.py cupy      tunes and runs it; `torch` does so under torch.compile, and `jax` under jit
"""

import sys
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import nvkern

SOURCE = """
#include <cuda_bf16.h>

#include <cuda/std/cstdint>

#include "base.cuh"

using bf16 = __nv_bfloat16;

__device__ float warp_sum(float value) {
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// residual += x, and then out = residual / rms(residual) * weight. A block of whole warps has one token.
__global__ void add_rms_norm(bf16* out, bf16* residual, const bf16* x, const bf16* weight, int hidden, float eps) {
  __shared__ float sums[32];
  const cuda::std::int64_t row = cuda::std::int64_t(blockIdx.x) * hidden;
  const int lane = threadIdx.x % 32;
  griddep_wait();  // With pdl=True, the previous kernel may still be running.
  griddep_launch_dependents();

  float squares = 0;
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) {
    const float value = residual[row + i] = bf16(float(residual[row + i]) + float(x[row + i]));
    squares += value * value;
  }
  squares = warp_sum(squares);
  if (lane == 0) sums[threadIdx.x / 32] = squares;
  __syncthreads();

  const float scale = rsqrtf(warp_sum(lane < blockDim.x / 32 ? sums[lane] : 0) / hidden + eps);
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) {
    out[row + i] = float(residual[row + i]) * scale * float(weight[i]);
  }
}
"""
KERNEL = nvkern.Kernel(SOURCE, "add_rms_norm")
TOKENS, HIDDEN, EPS = 16, 4096, 1e-6


def launches(tokens: int) -> dict[str, dict[str, Any]]:
    """The first is the default."""
    return {f"{threads} threads": {"grid": tokens, "block": threads, "pdl": True} for threads in (256, 512, 1024)}


def inputs() -> list[np.ndarray]:
    """The residual, x and the weight."""
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(bfloat16) for shape in ((TOKENS, HIDDEN), (TOKENS, HIDDEN), HIDDEN)]


def is_right(out: np.ndarray, new_residual: np.ndarray) -> bool:
    residual, x, weight = (each.astype(np.float32) for each in inputs())
    total = (residual + x).astype(bfloat16).astype(np.float32)
    expected = total / np.sqrt(np.mean(total**2, axis=1, keepdims=True) + EPS) * weight
    return np.array_equal(new_residual, total) and np.allclose(out.astype(np.float32), expected, rtol=2**-7, atol=0)


def tune(residual: Any, x: Any, weight: Any, out: Any) -> None:
    """Only the first run times anything. The best block depends on the hidden size, so that is the key."""
    best = KERNEL.tune(out, residual, x, weight, HIDDEN, EPS, key=HIDDEN, candidates=launches(TOKENS), check=is_right)
    print("tuned:", best)


def with_cupy() -> list[np.ndarray]:
    import cupy

    residual, x, weight = (cupy.asarray(each.view(np.uint16)).view(bfloat16) for each in inputs())
    out = cupy.zeros(x.shape, np.uint16).view(bfloat16)
    tune(residual, x, weight, out)
    KERNEL(out, residual, x, weight, HIDDEN, EPS, **KERNEL.tuned(HIDDEN, launches(len(x))))
    return [each.view(np.uint16).get().view(bfloat16) for each in (out, residual)]


def with_torch() -> list[np.ndarray]:
    import torch

    import nvkern.torch  # noqa: F401

    @torch.compile(fullgraph=True)
    def add_rms_norm(residual: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        KERNEL(out, residual, x, weight, HIDDEN, EPS, **KERNEL.tuned(HIDDEN, launches(len(x))))
        return out

    residual, x, weight = (torch.from_numpy(each.view(np.int16)).cuda().view(torch.bfloat16) for each in inputs())
    tune(residual, x, weight, torch.zeros_like(x))
    out = add_rms_norm(residual, x, weight)
    return [each.view(torch.int16).cpu().numpy().view(bfloat16) for each in (out, residual)]


def with_jax() -> list[np.ndarray]:
    import jax
    import jax.numpy as jnp

    import nvkern.jax

    @jax.jit
    def add_rms_norm(residual: jax.Array, x: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        out, launch = jax.ShapeDtypeStruct(x.shape, x.dtype), KERNEL.tuned(HIDDEN, launches(len(x)))
        return nvkern.jax.launch(KERNEL, out, residual, x, weight, HIDDEN, EPS, **launch)

    residual, x, weight = map(jnp.asarray, inputs())
    tune(residual, x, weight, jnp.zeros_like(x))
    return list(map(np.asarray, add_rms_norm(residual, x, weight)))


if __name__ == "__main__":
    choice = sys.argv[1] if len(sys.argv) > 1 else "cupy"
    run = {"cupy": with_cupy, "torch": with_torch, "jax": with_jax}.get(choice)
    print(KERNEL.compile(None if run else choice))
    if run:
        print("matches" if is_right(*run()) else "DIFFERS")

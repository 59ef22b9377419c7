"""A small kernel of a user's, and what runs in its place on the fake driver."""

import ctypes

import numpy as np

import nvkern

SOURCE = """
#include "base.cuh"

// One block. `out` may be null.
__global__ void scale_add(float* out, float* y, const float* x, float a, int n) {
  griddep_wait();
  if (const int i = threadIdx.x; i < n) {
    if (out) out[i] = a * x[i];
    y[i] += a * x[i];
  }
}
"""
SCALE_ADD = nvkern.Kernel(SOURCE, "scale_add")


def emulate(fake):
    def scale_add(block, out, y, x, a, n):
        out, y, x = (
            at and np.ctypeslib.as_array((ctypes.c_float * min(n, block[0])).from_address(at)) for at in (out, y, x)
        )
        product = a * x
        y += product
        if isinstance(out, np.ndarray):
            out[:] = product

    fake.stand_ins["scale_add"] = "QQQfi", scale_add

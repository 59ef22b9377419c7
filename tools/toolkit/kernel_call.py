"""The host's time for a repeated call of a `Kernel`, against CuPy's `RawKernel`: python -m tools.toolkit.kernel_call"""

import json
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import nvkern

SOURCE = """
extern "C" __global__ void axpy(float* y, const float* x, float a, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}

extern "C" __global__ void blend(float* y, const float* x, const float* u, const float* v, float a, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i] + u[i] * v[i];
}
"""
KERNELS = {"axpy": 2, "blend": 4}  # with the count of their arrays
SIZE = 1024


def host_us(calls: Mapping[str, Callable[[], Any]], finish: Callable[[], Any]) -> dict[str, float]:
    """The calls take turns, since the speed of a host drifts. A turn is too short to fill the driver's queue."""
    taken: dict[str, list[float]] = {label: [] for label in calls}
    for _ in range(41):
        for label, call in calls.items():
            finish()
            start = time.perf_counter()
            for _ in range(200):
                call()
            taken[label].append((time.perf_counter() - start) * 1e6 / 200)
    return {label: statistics.median(times) for label, times in taken.items()}


def contenders(name: str, count: int) -> dict[str, Callable[[], Any]]:
    """`RawKernel` needs typed scalars. It is timed with them made once, which is its best case."""
    import cupy
    import torch

    ours, theirs = nvkern.Kernel(SOURCE, name), cupy.RawKernel(SOURCE, name)
    arrays = [cupy.asarray(np.zeros(SIZE, np.float32)) for _ in range(count)]
    tensors = [torch.from_numpy(np.zeros(SIZE, np.float32)).cuda() for _ in range(count)]
    typed, for_cupy, for_torch = (*arrays, np.float32(2), np.int32(SIZE)), (*arrays, 2.0, SIZE), (*tensors, 2.0, SIZE)
    return {
        "RawKernel": lambda: theirs((4,), (256,), typed),
        "Kernel, CuPy arrays": lambda: ours(*for_cupy, grid=4, block=256),
        "Kernel, torch tensors": lambda: ours(*for_torch, grid=4, block=256),
    }


def main() -> None:
    import cupy

    print(json.dumps({"card": cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "cupy": cupy.__version__}))
    for name, count in KERNELS.items():
        times = host_us(contenders(name, count), cupy.cuda.runtime.deviceSynchronize)
        print(json.dumps({"arrays": count, "us": {label: round(us, 2) for label, us in times.items()}}), flush=True)


if __name__ == "__main__":
    main()

"""The tasks that time the host: a first call, and a repeated eager one."""

import importlib.util
import os
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from nvkern.interop.arrays import dtype_named
from nvkern.plan import OPS
from nvkern.runtime.device import open_devices
from tools.bench import own, peers, problems, timing  # noqa: F401 (`own` registers nvkern's calls)
from tools.bench.contenders import CONTENDERS, Call
from tools.bench.shapes import DECODE_STEPS, FIRST_STEPS, Step
from tools.bench.workers import Record


def _bind(step: Step, operands: dict[str, Any]) -> Call:
    """The call with its default arguments, but with the RMSNorm if it can have one."""
    contender = CONTENDERS[step[0], "nvkern"]
    return contender.bind(**operands, **max(contender.options(step[1]), key=lambda options: options.get("norm", 0)))


def first_calls(cache: str, folder: str) -> Iterator[Record]:
    """The time to each step's first result. The first step also loads NVRTC, and the layer runs `set_weight`.

    No step finds another's kernels: each has a cache of its own in `folder`, and starts with none loaded.
    """
    timer = timing.Timer()
    for index, step in enumerate(FIRST_STEPS):
        operands = problems.build(*step, timer.device).operands
        operands = {name: value.clone() if name == "w" else value for name, value in operands.items()}  # a new layer
        for device in open_devices():
            device._loaded.clear()
        for op in OPS.values():
            op.prepared.clear()
        timer.synchronize()
        with mock.patch.dict(os.environ, NVKERN_CACHE_DIR=os.path.join(folder, str(index))):
            start = time.perf_counter()
            _bind(step, operands)()
            timer.synchronize()
            ms = round((time.perf_counter() - start) * 1e3, 1)
        shape = [step[0], *step[1]]
        yield {"op": "first_call", "shape": shape, "peer": "nvkern", "options": {"cache": cache}, "ms": ms}


def _in_cupy(value: Any) -> Any:
    import cupy

    if not isinstance(value, torch.Tensor):
        return value
    integers = value.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[value.itemsize])
    return cupy.from_dlpack(integers).view(dtype_named("value", value.dtype).numpy)


def host_times() -> Iterator[Record]:
    """Each op takes turns with `F.linear`, since the speed of a host drifts."""
    timer = timing.Timer()
    frameworks = {"torch": lambda value: value} | ({"cupy": _in_cupy} if importlib.util.find_spec("cupy") else {})
    yardstick = peers.cublas_linear(**problems.build(*DECODE_STEPS[-1], timer.device).operands)
    for framework, convert in frameworks.items():
        for step in DECODE_STEPS:
            operands = problems.build(*step, timer.device).operands
            timer.synchronize()
            call = _bind(step, {name: convert(value) for name, value in operands.items()})
            for peer, us in zip(("nvkern", "cublas"), timer.host_us([call, yardstick]), strict=True):
                yield {"op": "host_time", "shape": [step[0], framework], "peer": peer, "options": {}, "us": us}

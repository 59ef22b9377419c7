"""The tasks that time the host: a first call, a repeated eager one, one with a new token count, and packing."""

import dataclasses
import functools
import importlib.util
import os
import random
import resource
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import nvkern
from tools.bench import cases, internals, timing, weights
from tools.bench.cases import packed
from tools.bench.cases.products import CUBE
from tools.bench.contenders import CONTENDERS, Call, Step
from tools.bench.workers import Record

# The ops at a decode step, where a repeated call is timed. The last is also timed as `F.linear`.
DECODE_STEPS: list[Step] = [
    ("swiglu_quant", (1, 4096)),
    ("mxfp8_linear", (1, 4096, 4096)),
    ("scaled_addmm", ("1x128_128x128", 16, 4096, 4096, "bfloat16")),
    ("mhc_pre_big_fuse", (1, 4096, 1)),
    ("mhc_post", (1, 4096)),
    ("packed_int4", (1, 4096, 4096)),
    ("moe_int4", ("qwen3", "even", 1)),
    ("linear", (1, 4096, 4096)),
]
# A first call is also timed for the plans that take the longest to compile.
FIRST_STEPS: list[Step] = [
    *DECODE_STEPS,
    ("quantize", ("nvfp4", 4096, 2048)),
    ("mhc_prenorm", (1, 4096)),
    ("mhc_pre", (16, 4096)),
    ("mhc_fused_post_pre", (16, 4096)),
    ("linear", CUBE),
    ("mxfp8_linear", CUBE),
    ("mxfp8_linear", (1024, 6144, 4096)),
    *(("scaled_addmm", (recipe, *CUBE, "bfloat16")) for recipe in ("row", "1x128_1x128", "nvfp4")),
]
COUNTS = 5000
PACKINGS = [(name, 4096, 14336) for name in packed.FORMATS]


def server_steps(m: int) -> list[Step]:
    """The ops that meet ever new token counts. The last is also timed as `F.linear`."""
    mnk = (m, 2048, 2048)
    scaled = ("scaled_addmm", ("tensor", *mnk, "bfloat16"))
    return [("swiglu_quant", (m, 4096)), ("mxfp8_linear", mnk), scaled, ("linear", mnk)]


def warm_counts() -> list[int]:
    """They load the kernels, which a server has done by the time that it has met a few dozen counts."""
    return sorted({round(COUNTS ** (step / 48)) for step in range(49)}, reverse=True)


def _bind(case: str, operands: Mapping[str, Any], name: str = "nvkern") -> Call:
    """The call with its default arguments, but with the RMSNorm if it can have one."""
    contender = CONTENDERS[case, name]
    return contender.call(operands, max(contender.variants, key=lambda options: options.get("norm", 0)))


def first_calls(cache: str, folder: str) -> Iterator[Record]:
    """The time to each step's first result. The first step also loads NVRTC, and the layer runs `set_weight`.

    No step finds another's kernels: each has a cache of its own in `folder`, and starts with none loaded.
    """
    timer = timing.Timer()
    yield timer.description
    for index, step in enumerate(FIRST_STEPS):
        operands = cases.build(*step, timer.device).operands
        operands = {name: value.clone() if name == "b" else value for name, value in operands.items()}  # a new layer
        internals.forget_kernels()
        timer.synchronize()
        with mock.patch.dict(os.environ, NVKERN_CACHE_DIR=os.path.join(folder, str(index))):
            start = time.perf_counter()
            _bind(step[0], operands)()
            timer.synchronize()
            ms = round((time.perf_counter() - start) * 1e3, 1)
        shape = [step[0], *step[1]]
        yield {"op": "first_call", "shape": shape, "peer": "nvkern", "options": {"cache": cache}, "ms": ms}


def _in_cupy(value: Any) -> Any:
    import cupy

    if isinstance(value, weights.Weight):
        return dataclasses.replace(value, data=_in_cupy(value.data), scale=_in_cupy(value.scale))
    if not isinstance(value, torch.Tensor):
        return value
    integers = value.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[value.itemsize])
    return cupy.from_dlpack(integers).view(internals.numpy_dtype(value.dtype))


def host_times() -> Iterator[Record]:
    """Each op takes turns with `F.linear`, since the speed of a host drifts."""
    timer = timing.Timer()
    yield timer.description
    frameworks = {"torch": lambda value: value} | ({"cupy": _in_cupy} if importlib.util.find_spec("cupy") else {})
    yardstick = _bind("linear", cases.build(*DECODE_STEPS[-1], timer.device).operands, "cublas")
    for framework, convert in frameworks.items():
        for step in DECODE_STEPS:
            operands = cases.build(*step, timer.device).operands
            timer.synchronize()
            call = _bind(step[0], {name: convert(value) for name, value in operands.items()})
            for peer, us in zip(("nvkern", "cublas"), timer.host_us([call, yardstick]), strict=True):
                yield {"op": "host_time", "shape": [step[0], framework], "peer": peer, "options": {}, "us": us}


def packings() -> Iterator[Record]:
    """From the call until the GPU is done, and the most memory that was in use beside the result."""
    timer = timing.Timer()
    yield timer.description
    for shape in PACKINGS:
        with torch.device(timer.device):
            pack = functools.partial(nvkern.PackedWeight, *packed.arguments(weights.random(*shape)))
        result_bytes = pack().nbytes
        extra_mb = round((timer.peak_bytes(pack) - result_bytes) / 1e6, 1)
        figures = {"us": timer.wall_us(pack), "mb": round(result_bytes / 1e6, 1), "extra_mb": extra_mb}
        yield {"op": "packing", "shape": shape, "peer": "nvkern", "options": {}} | figures


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def new_counts() -> Iterator[Record]:
    """The host's time for each token count up to COUNTS, in a random order, and how far they grow the process."""
    timer = timing.Timer()
    yield timer.description
    operands = {step[0]: cases.build(*step, timer.device).operands for step in server_steps(COUNTS)}

    def times_us(case: str, name: str, counts: Sequence[int]) -> list[float]:
        taken = []
        for m in counts:
            rows = {key: value[:m] for key, value in operands[case].items() if key in ("a", "c", "x", "prob")}
            call = _bind(case, operands[case] | rows, name)
            start = time.perf_counter()
            call()
            taken.append((time.perf_counter() - start) * 1e6)
        timer.synchronize()
        return taken

    def figures(taken: Sequence[float]) -> Record:
        return {"options": {}, "us": round(statistics.median(taken), 1), "mean_us": round(statistics.mean(taken), 1)}

    counts = sorted(set(range(1, COUNTS + 1)) - set(warm_counts()))
    random.Random(0).shuffle(counts)
    for case, name in [*((case, "nvkern") for case in operands), ("linear", "cublas")]:
        times_us(case, name, warm_counts())
    yardstick = figures(times_us("linear", "cublas", counts[::5]))
    for case in operands:
        before = _resident_bytes()
        own = figures(times_us(case, "nvkern", counts)) | {"grown_mb": round((_resident_bytes() - before) / 1e6, 1)}
        yield {"op": "new_count", "shape": [case], "peer": "nvkern"} | own
        yield {"op": "new_count", "shape": [case], "peer": "cublas"} | yardstick

"""What `nvkern bench` does: check and time calls, and set each time beside the GPU's memory floor.

It runs the default plans, so that two reports from one kind of card agree, whatever their tuning files hold.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nvkern import __version__
from nvkern.core import plan
from nvkern.core.plan import Plan
from nvkern.runtime import compiler, stopwatch
from nvkern.runtime.device import Device
from nvkern.runtime.driver import driver_version
from nvkern.runtime.errors import Error
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.parallel import compile_missing
from nvkern.runtime.progress import track
from nvkern.tuning import comparison, floor
from nvkern.tuning.bench import GpuBench
from nvkern.tuning.calls import Call
from nvkern.tuning.floor import Floor
from nvkern.tuning.search import DEFAULT
from nvkern.tuning.usual_calls import UsualCall

VERSION = 1  # of the JSON, which docs/files.md describes
_REPLAYS = 9


@dataclass(frozen=True)
class Row:
    op: str
    format: str
    shape: dict[str, int]
    config: dict[str, Any]
    bytes: int
    floor_us: float
    status: Literal["ok", "wrong", "failed", "skipped"] = "ok"
    reason: str | None = None  # for any other status than ok, which alone has the figures below
    time_us: float | None = None
    of_floor: float | None = None
    tflops: float | None = None


def _default_plan(call: UsualCall, gpu: Gpu) -> Plan:
    signature = call.signature
    return next(iter(signature.op.choose(plan.check(signature).arguments, gpu)))


def _figure(value: float) -> float:
    return float(f"{value:.4g}")


def _row(call: UsualCall, chosen: Plan, device: Device, replay_us: Callable[[Any], float], card: Floor) -> Row:
    signature, floor_us = call.signature, card.time_us(call.moved_bytes)
    row = Row(call.name, call.format, call.shape, dict(chosen.config), call.moved_bytes, _figure(floor_us))
    try:
        with contextlib.ExitStack() as stack:
            inputs, expected = call.inputs_and_results()
            bench = GpuBench(Call(signature, None, None), [chosen], device, replay_us, stack, inputs)
            if found := comparison.difference(signature.op.outputs, bench.results(None), expected, signature.tolerance):
                return dataclasses.replace(row, status="wrong", reason=found)
            (time_us,) = bench.times_us([DEFAULT], _REPLAYS)
    except (Error, MemoryError) as error:
        reason = str(error).partition("\n")[0]
        lacks_memory = isinstance(error, MemoryError) or "CUDA_ERROR_OUT_OF_MEMORY" in reason
        return dataclasses.replace(row, status="skipped" if lacks_memory else "failed", reason=reason)
    tflops = call.flops and _figure(call.flops / time_us / 1e6)
    return dataclasses.replace(row, time_us=_figure(time_us), of_floor=_figure(floor_us / time_us), tflops=tflops)


@contextlib.contextmanager
def running(chosen: Sequence[UsualCall], device: Device) -> Iterator[tuple[Floor, Iterator[Row]]]:
    """Yields the floor, and the rows, each of which is measured when it is asked for."""
    plans = [_default_plan(call, device.gpu) for call in chosen]
    kernels = [floor.KERNEL, *(kernel for each in plans for launch in each.launches for kernel in launch.variants)]
    # A kernel that does not compile is reported when its turn comes.
    compile_missing(compiler.program_of(kernel, device.gpu) for kernel in kernels)
    with device.current(), stopwatch.stopwatch(device) as replay_us:
        card = floor.measure(device, replay_us, _REPLAYS)

        def rows() -> Iterator[Row]:
            for call, each in track(zip(chosen, plans, strict=True), len(chosen), "Timing"):
                yield _row(call, each, device, replay_us, card)
                device.synchronise(device.own_stream)  # raises if the context is lost, so no later op gets the blame

        yield card, rows()


def report(device: Device, card: Floor, rows: Sequence[Row]) -> dict[str, Any]:
    """As JSON values."""
    gpu = device.gpu
    return {
        "version": VERSION,
        "nvkern": __version__,
        "driver_cuda": "{}.{}".format(*driver_version()),
        "nvrtc": "{}.{}".format(*compiler.version()),
        "gpu": {
            "name": gpu.name,
            "arch": gpu.arch,
            "sms": gpu.sms,
            "shared_bytes": gpu.shared_bytes,
            "l2_bytes": device.l2_bytes,
        },
        "batch_invariant": plan.batch_invariant(),
        "floor": {"fixed_us": _figure(card.fixed_us), "gb_per_s": _figure(card.bytes_per_us / 1e3)},
        "results": [dataclasses.asdict(row) for row in rows],
    }

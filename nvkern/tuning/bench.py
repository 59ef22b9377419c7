"""Checking and timing one call's plans on the GPU, on buffers of its own. The device's context must be current."""

import contextlib
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nvkern.core import plan, preparation
from nvkern.core.formats import ceil_div, round_up
from nvkern.core.plan import Plan
from nvkern.interop.view import HOST, MAX_ALIGNMENT, Layout, View
from nvkern.runtime import compiler, gpu_survey, stopwatch
from nvkern.runtime.device import Device, get_device
from nvkern.runtime.driver import driver_version, why_no_gpu
from nvkern.runtime.errors import Error
from nvkern.runtime.gpu import Gpu
from nvkern.tuning import comparison, operands, samples
from nvkern.tuning.calls import Call
from nvkern.tuning.search import DEFAULT, Candidate, Config

_POISON = 0xFF  # NaN in every float type
ROTATED_L2S = 4  # calls take turns through copies of their arrays, so that none finds its own in the L2 cache
_REPLAY_US = 1500
_FEWEST_CALLS, MOST_CALLS = 2, 100  # in a graph


def open_device(doing: str, advice: str) -> Device:
    """The first GPU that nvkern can use."""
    if reason := why_no_gpu():
        raise Error(f"{doing} needs a GPU ({reason}); {advice}")
    device = get_device(min(gpu_survey.usable(gpu_survey.survey()).values()))
    compiler.require_match(driver_version(), device.gpu)
    return device


def _lay_out(layouts: Sequence[Layout | None]) -> tuple[list[int | None], int]:
    """Offsets for the arrays in one block of memory, with the alignment that each had, and the block's size."""
    offsets: list[int | None] = []
    size = 0
    for layout in layouts:
        if layout is None:
            offsets.append(None)
        else:
            low, high = layout.byte_span()
            offsets.append(offset := round_up(size - low, 512) + layout.alignment % MAX_ALIGNMENT)
            size = offset + high
    return offsets, round_up(size, 512)


def candidates(group: Sequence[Call], gpu: Gpu) -> list[list[Plan]]:
    """For each call its own candidates, the default first, and those of the other calls that are legal for it."""

    def choose(call: Call) -> Iterable[Plan]:
        return call.signature.op.choose(plan.check(call.signature).arguments, gpu)

    offered = [list(choose(call)) for call in group]
    configs = [each.config for plans in offered for each in plans]
    for call, plans in zip(group, offered, strict=True):
        for config in configs:
            if all(each.config != config for each in plans) and (named := plan.named_plan(choose(call), config)):
                plans.append(named)
    return offered


class GpuBench:
    """An in-place call gets an output of its own here, so that it can be poisoned and the inputs never change."""

    def __init__(
        self,
        call: Call,
        plans: list[Plan],
        device: Device,
        replay_us: Callable[[Any], float],
        stack: contextlib.ExitStack,
        given: Sequence[np.ndarray | None] = (),  # values for the inputs, in place of the op's own `operands`
    ) -> None:
        signature = call.signature
        checked = plan.check(signature)
        self._op, self._pdl, self._device, self._stream = signature.op, call.pdl, device, device.own_stream
        self._replay_us, self._scalars = replay_us, samples.scalars_of(signature.op)
        self._plans, self._tolerance = plans, signature.tolerance
        self.configs: Sequence[Mapping[str, Any]] = [dict(each.config) for each in self._plans]

        inputs = [
            Layout.dense(layout.shape, layout.dtype) if layout and position in checked.copied else layout
            for position, layout in enumerate(signature.arrays)
        ]
        self._offsets, self._size = _lay_out([*inputs, *checked.outputs])
        self._copies = min(MOST_CALLS, ceil_div(ROTATED_L2S * device.l2_bytes, self._size))
        self._base = stack.enter_context(stopwatch.memory(device, self._copies * self._size))
        self._scratch_size = max(_lay_out(list(each.scratch.values()))[1] for each in self._plans)
        self._scratch = stack.enter_context(stopwatch.memory(device, self._scratch_size))
        addresses = self._addresses(0)
        self._outputs = list(zip(addresses[len(inputs) :], checked.outputs, strict=True))

        for values, address, layout in zip(given or operands.values_of(signature), addresses, inputs, strict=False):
            if values is not None and layout and layout.size:
                memory = operands.memory_of(values, layout)
                device.upload(address + layout.byte_span()[0], memory.ctypes.data, memory.nbytes)
        for copy in range(1, self._copies):
            stopwatch.copy(self._base + copy * self._size, self._base, self._size, self._stream)

        # Over zeros, so that a part which the default plan skips differs from the poison of its own check.
        self._expected = self._results(self._plans[0], 0)
        self._calls = _FEWEST_CALLS
        self._calls = min(MOST_CALLS, max(_FEWEST_CALLS, round(_REPLAY_US / max(self.times_us([DEFAULT], 3)[0], 1))))

    def _plan(self, config: Config) -> Plan:
        return self._plans[0 if config is None else self.configs.index(dict(config))]

    def _addresses(self, copy: int) -> list[int]:
        return [0 if offset is None else self._base + copy * self._size + offset for offset in self._offsets]

    def _runner(self, chosen: Plan, pdl: bool | None, calls: int) -> Callable[[], None]:
        launchers = preparation.launchers_of(self._op, chosen, self._device, pdl if self._pdl is None else self._pdl)
        scratch = [self._scratch + (offset or 0) for offset in _lay_out(list(chosen.scratch.values()))[0]]

        def enqueue() -> None:
            for number in range(calls):
                values = [*self._addresses(number % self._copies), *scratch, *self._scalars]
                for launcher in launchers:
                    launcher(values, self._stream)

        return enqueue

    def _results(self, chosen: Plan, byte: int) -> list[np.ndarray]:
        stopwatch.fill(self._scratch, _POISON, self._scratch_size, self._stream)
        for address, layout in self._outputs:
            stopwatch.fill(address, byte, layout.byte_span()[1], self._stream)
        self._runner(chosen, False, 1)()
        return [self._download(address, layout) for address, layout in self._outputs]

    def _download(self, address: int, layout: Layout) -> np.ndarray:
        memory = np.empty(layout.byte_span()[1], np.uint8)
        if memory.size:
            self._device.download(memory.ctypes.data, address, memory.size, self._stream)
        return View(memory.ctypes.data, layout, HOST).as_numpy(memory)

    def results(self, config: Config) -> list[np.ndarray]:
        """An element that the plan leaves unwritten is NaN."""
        return self._results(self._plan(config), _POISON)

    def fault(self, config: Config) -> str | None:
        try:
            results = self.results(config)
        except Error as error:
            self._device.synchronise(self._stream)  # raises if the context is lost, and with it every later result
            return str(error).partition("\n")[0]
        return comparison.difference(self._op.outputs, results, self._expected, self._tolerance)

    def other_pdl(self, config: Config) -> bool | None:
        chosen = self._plan(config)
        matters = self._pdl is None and self._device.gpu.has_pdl and any(each.allows_pdl for each in chosen.launches)
        return not chosen.pdl if matters else None

    def times_us(self, candidates: Sequence[Candidate], replays: int) -> list[float]:
        """Medians for a call. The candidates take turns, so that a drift of the clocks falls on all of them alike."""
        with contextlib.ExitStack() as stack:
            runners = [self._runner(self._plan(config), pdl, self._calls) for config, pdl in candidates]
            graphs = [stack.enter_context(stopwatch.graph_of(runner, self._stream)) for runner in runners]
            rounds = [[self._replay_us(graph) for graph in graphs] for _ in range(replays)]
        return [statistics.median(times) / self._calls for times in zip(*rounds, strict=True)]


@contextlib.contextmanager
def benches(chosen: Sequence[Call], device: Device) -> Iterator[list[GpuBench]]:
    with device.current(), contextlib.ExitStack() as stack:
        replay_us = stack.enter_context(stopwatch.stopwatch(device))
        offered = zip(chosen, candidates(chosen, device.gpu), strict=True)
        yield [GpuBench(call, plans, device, replay_us, stack) for call, plans in offered]

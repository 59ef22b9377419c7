"""What a call's signature decides, worked out once: its plan, allocators and launchers."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from nvkern.core import plan
from nvkern.core.formats import DType, round_up
from nvkern.core.plan import Arguments, Op, Plan, Signature
from nvkern.core.strided_copy import with_copies
from nvkern.interop import general
from nvkern.interop.adapter import Adapter, Guard
from nvkern.interop.arrays import adapter_of
from nvkern.interop.streams import other_frameworks
from nvkern.interop.view import HOST, Layout, View
from nvkern.reference.formats import store
from nvkern.runtime import compiler, tracing
from nvkern.runtime.device import Device, get_device
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Enqueue, Maker, launcher_maker
from nvkern.tuning import calls, tuning_file

_SCRATCH_ALIGNMENT = 256  # as cudaMalloc gives
_rehearsed: ContextVar[list[tuple[Signature, tuple]] | None] = ContextVar("rehearsed", default=None)


def labels_of(op: Op) -> list[str]:
    """The names of a call's arrays and outputs, as its caller knows them."""
    return [*op.arrays, *(["out"] if len(op.outputs) == 1 else [f"out[{i}]" for i in range(len(op.outputs))])]


def select_plan(signature: Signature, checked: plan.Checked, gpu: Gpu) -> Plan:
    return tuning_file.tuned_plan(signature, checked, gpu) or next(iter(signature.op.choose(checked.arguments, gpu)))


def _launcher_makers(op: Op, chosen: Plan, device: Device, pdl: bool | None) -> list[Maker]:
    slots = [*op.arrays, *op.outputs, *chosen.scratch, *op.scalars]
    device.load_all([compiler.program_of(each, device.gpu) for launch in chosen.launches for each in launch.variants])
    return [launcher_maker(launch, device, slots, chosen.pdl if pdl is None else pdl) for launch in chosen.launches]


def launchers_of(op: Op, chosen: Plan, device: Device, pdl: bool | None) -> list[Enqueue]:
    """Each takes the addresses of the op's arrays, of its outputs and of the plan's scratch, and then its scalars."""
    return [make([]) for make in _launcher_makers(op, chosen, device, pdl)]


def _layout_reader(layout: Layout) -> Callable[[tracing.Numbers], Layout]:
    shape, strides, dtype = tracing.reader(*layout.shape), tracing.reader(*layout.strides), layout.dtype
    return lambda numbers: Layout(shape(numbers), strides(numbers), dtype)


def _scratch_reader(chosen: Plan) -> Callable[[tracing.Numbers], tuple]:
    """A plan's scratch arrays share one allocation. This gives the byte at which each ends, and the next starts."""
    sizes = (round_up(each.size * each.dtype.itemsize, _SCRATCH_ALIGNMENT) for each in chosen.scratch.values())
    return tracing.reader(*itertools.accumulate(sizes))


@contextlib.contextmanager
def rehearsal() -> Iterator[list[tuple[Signature, tuple]]]:
    """Collects the signatures and scalars of calls on host arrays, which are checked but compute nothing."""
    collected: list[tuple[Signature, tuple]] = []
    token = _rehearsed.set(collected)
    try:
        yield collected
    finally:
        _rehearsed.reset(token)


class Planned:
    """A call, checked and planned. Its sizes may be traced, so it keeps readers of them, for `Prepared`."""

    def __init__(self, op: Op, arrays: Sequence[Any], views: Sequence[View | None], options: tuple, pdl: Any) -> None:
        layouts = [view.layout if view else None for view in views]
        inputs = len(op.arrays)
        signature = Signature(op, tuple(layouts[:inputs]), options, tuple(filter(None, layouts[inputs:])) or None)
        checked = plan.check(signature)
        for label, view in zip(labels_of(op)[inputs:], views[inputs:], strict=False):
            if view and not view.writable:
                raise ValueError(f"{label} is read-only, as every JAX array is; pass a writable array")

        assert views[0] is not None
        self.op, self.device_index = op, views[0].device
        self.adapter: Adapter = adapter_of(arrays[0]) or general.ADAPTER
        self.tracks_gradients = None if op.loads_weights else self.adapter.gradient_switch(arrays)
        self.outputs = [] if signature.out else [_layout_reader(layout) for layout in checked.outputs]
        self.spans = [tracing.reader(*(x.byte_span() if x else (0, 0))) for x in layouts] if signature.out else []
        self.same_layouts = [
            (inputs + op.outputs.index(output), op.arrays.index(source))
            for output, source in op.in_place.items()
            if signature.out and layouts[inputs + op.outputs.index(output)] == layouts[op.arrays.index(source)]
        ]
        self.read_scratch, self.launcher_makers = None, []
        self.is_plain = False
        if self.device_index == HOST:
            self.signature, self.checked = signature, checked
            calls.record(calls.Call(signature, pdl, None))
            return

        self.device = get_device(self.device_index)
        calls.record(calls.Call(signature, pdl, self.device.gpu))
        self.is_plain = not (other_frameworks(self.adapter, arrays) or self.adapter is general.ADAPTER)
        if not checked.is_empty:
            chosen = with_copies(select_plan(signature, checked, self.device.gpu), signature, checked)
            self.read_scratch = _scratch_reader(chosen) if chosen.scratch else None
            self.launcher_makers = _launcher_makers(op, chosen, self.device, pdl)


class Prepared:
    """All of a call that its signature decides: its plan, at the `numbers` of its own sizes."""

    def __init__(self, planned: Planned, numbers: tracing.Numbers) -> None:
        self.planned, self.op, self.is_plain = planned, planned.op, planned.is_plain
        self.adapter, self.device_index = adapter, index = planned.adapter, planned.device_index
        self.note_writes, self.tracks_gradients = adapter.note_writes, planned.tracks_gradients
        self.is_watched = adapter.is_watched
        self.guard: Guard | None = None  # made anew when it fails a call of this signature
        self.spans = [read(numbers) for read in planned.spans]  # empty unless the call gives `out`
        self.allocators = [adapter.allocator(read(numbers), index) for read in planned.outputs]
        self.allocate_scratch = None
        if planned.read_scratch:
            *self.scratch_offsets, size = planned.read_scratch(numbers)
            self.allocate_scratch = adapter.allocator(Layout((size,), (1,), DType.UINT8), index)
        self.launchers = [make(numbers) for make in planned.launcher_makers]
        if index != HOST:
            self.device = planned.device

    def refuse_overlap(self, addresses: Sequence[int]) -> None:
        spans = self.spans
        for output in range(len(self.op.arrays), len(spans)):
            start, end = addresses[output] + spans[output][0], addresses[output] + spans[output][1]
            for other in range(output):
                address, (low, high) = addresses[other], spans[other]
                overlaps = address + low < end and start < address + high and low != high and start != end
                if overlaps and not (address == addresses[output] and (output, other) in self.planned.same_layouts):
                    labels = labels_of(self.op)
                    raise ValueError(f"{labels[output]} overlaps {labels[other]} in memory; pass a separate array")

    def launch(self, values: list, scalars: tuple, stream: int) -> list[Any]:
        """`values` holds the given arrays' addresses. Returns the outputs that had to be allocated."""
        results, scratch = [], None
        for allocate in self.allocators:
            array, address = allocate()
            results.append(array)
            values.append(address)
        if self.allocate_scratch:
            scratch, address = self.allocate_scratch()
            values.append(address)
            for offset in self.scratch_offsets:
                values.append(address + offset)
        values += scalars
        for launcher in self.launchers:
            launcher(values, stream)
        if scratch is not None and not self.adapter.pool_knows_capture and self.device.is_capturing(stream):
            self.device.hold(stream, [scratch])
        return results

    def run_reference(self, views: Sequence[View | None], scalars: tuple) -> list[Any]:
        op, signature, checked = self.op, self.planned.signature, self.planned.checked
        made = [allocate() for allocate in self.allocators]
        if (rehearsed := _rehearsed.get()) is not None:
            rehearsed.append((signature, scalars))
        if checked.is_empty or rehearsed is not None:
            return [array for array, _ in made]
        addresses = [address for _, address in made] or [view.address for view in views[len(op.arrays) :] if view]
        arrays = [view and view.as_numpy(None) for view in views[: len(op.arrays)]]
        names = (*op.arrays, *op.options, *op.scalars)
        with np.errstate(all="ignore"):
            computed = op.reference(Arguments(**dict(zip(names, [*arrays, *signature.options, *scalars], strict=True))))
            for address, layout, value in zip(addresses, checked.outputs, computed, strict=True):
                store(View(address, layout, HOST).as_numpy(None), value)
        return [array for array, _ in made]

"""What `Kernel.tune` does: check each candidate launch, time those that are right, and save the winner's name."""

import contextlib
import dataclasses
import functools
import logging
import operator
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nvkern.interop.streams import about, on_stream
from nvkern.interop.view import HOST, View
from nvkern.runtime import stopwatch
from nvkern.runtime.kernel_launch import Function, Geometry, geometry_of, labels_of
from nvkern.tuning import tuning_file
from nvkern.tuning.search import Candidate, Config, search
from nvkern.tuning.tuning_file import KernelEntry, KernelPlace

log = logging.getLogger("nvkern")

_ALIGNMENT = 256  # of an allocation. A copy starts as far past it as its array does


def checked_key(key: Any) -> str | int:
    """Under torch.compile, `operator.index` makes a dynamic size a constant."""
    if isinstance(key, bool) or not isinstance(key, (str, int, np.integer)):
        raise TypeError(f"key is a {type(key).__name__}; expected a string or an integer that names the problem")
    return key if isinstance(key, str) else operator.index(key)


def require_candidates(candidates: Any) -> None:
    if not (isinstance(candidates, Mapping) and candidates and isinstance(next(iter(candidates.values())), Mapping)):
        raise ValueError(
            f"candidates is {candidates!r:.60}; expected launches by name: {{'wide': {{'grid': 8, 'block': 256}}}}"
        )


def geometries_of(candidates: Any) -> dict[str, Geometry]:
    require_candidates(candidates)
    found = {}
    for name, launch in candidates.items():
        if not isinstance(name, str):
            raise ValueError(f"candidates has the name {name!r}; expected a string, which goes into the tuning file")
        with about(f"candidates[{name!r}]:"):
            if not (isinstance(launch, Mapping) and {"grid", "block"} <= set(launch) <= set(Geometry._fields)):
                raise ValueError(f"{launch!r} is no launch; give grid, block, and any of shared_bytes, cluster and pdl")
            found[name] = geometry_of(**launch)
            if 0 in found[name].grid:
                raise ValueError("grid is empty, so there is nothing to time")
    return found


class _Copies:
    """Memory of the tuner's own for the arrays that a kernel may write. Arrays that overlap still do."""

    def __init__(self, function: Function, views: Sequence[View | None], cleanup: contextlib.ExitStack) -> None:
        self._device, self._spans = function.device, list[tuple[int, int, int]]()
        self.views = [view and dataclasses.replace(view, writable=True) for view in views]
        self.written = [position for position in function.prototype.written if views[position]]
        present = [(*_span(view), position) for position, view in enumerate(views) if view]
        groups: list[tuple[int, int, list[int]]] = []
        for start, end, position in sorted(present):
            if groups and start < groups[-1][1]:
                groups[-1] = groups[-1][0], max(end, groups[-1][1]), [*groups[-1][2], position]
            else:
                groups.append((start, end, [position]))
        for start, end, positions in groups:
            if start < end and set(positions) & set(self.written):
                memory = cleanup.enter_context(stopwatch.memory(self._device, end - start + _ALIGNMENT))
                self._spans.append((copy := memory + start % _ALIGNMENT, start, end - start))
                for position in positions:
                    view: Any = self.views[position]
                    self.views[position] = dataclasses.replace(view, address=view.address - start + copy)

    def reset(self) -> None:
        for copy, source, size_bytes in self._spans:
            stopwatch.copy(copy, source, size_bytes, self._device.own_stream)

    def download(self, position: int) -> np.ndarray:
        view: Any = self.views[position]
        start, end = _span(view)
        memory = np.empty(end - start, np.uint8)
        if memory.size:
            self._device.download(memory.ctypes.data, start, memory.size, self._device.own_stream)
        return View(memory.ctypes.data + view.address - start, view.layout, HOST).as_numpy(memory)


def _span(view: View) -> tuple[int, int]:
    low, high = view.layout.byte_span()
    return view.address + low, view.address + high


@dataclasses.dataclass
class _Bench:
    """Of candidates that have passed their check. A replay is one launch: the next might not suit its results."""

    graphs: Mapping[str, Any]
    reset: Callable[[], None]
    replay_us: Callable[[Any], float]

    def __post_init__(self) -> None:
        self.configs: Sequence[Mapping[str, Any]] = [{"launch": name} for name in self.graphs]

    def fault(self, config: Config) -> None:
        return None

    def other_pdl(self, config: Config) -> None:
        return None

    def times_us(self, candidates: Sequence[Candidate], replays: int) -> list[float]:
        graphs = [self.graphs[(each.config or self.configs[0])["launch"]] for each in candidates]
        rounds = [[self._time_us(graph) for graph in graphs] for _ in range(replays)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def _time_us(self, graph: Any) -> float:
        self.reset()
        return self.replay_us(graph)


def _verdict(check: Callable[..., Any], results: list[np.ndarray]) -> str | None:
    """Why the results are wrong, if they are."""
    answer = check(*results)
    if not isinstance(answer, bool | np.bool_):
        raise TypeError(f"check returned a {type(answer).__name__}; expected True or False")
    return None if answer else "check found its results wrong"


def tune(
    function: Function,
    args: Sequence[Any],
    arrays: Sequence[Any],
    place: KernelPlace,
    geometries: Mapping[str, Geometry],
    check: Callable[..., Any],
) -> str:
    tuning_file.save([])  # a file that cannot be read or written shows now, before the time is spent
    device, faults, graphs = function.device, {}, {}
    with contextlib.ExitStack() as cleanup:
        taken, ready = cleanup.enter_context(on_stream(device, labels_of(place.kernel, args), arrays, None, (), True))
        device.synchronise(ready)
        stream, copies = device.own_stream, _Copies(function, taken.views, cleanup)
        packed = function.prototype.pack(args, copies.views)
        for name, geometry in geometries.items():
            try:
                function.require_room(geometry)
            except ValueError as error:  # it may suit another GPU
                faults[name] = str(error)
                continue
            launch = functools.partial(function.launch, geometry, packed, stream)
            copies.reset()
            launch()
            device.synchronise(stream)
            if fault := _verdict(check, [copies.download(position) for position in copies.written]):
                faults[name] = fault
            else:
                graphs[name] = cleanup.enter_context(stopwatch.graph_of(launch, stream))
        if not graphs:
            reasons = "; ".join(f"{name!r}: {fault}" for name, fault in faults.items())
            raise ValueError(f"no candidate of {place.kernel} can be used. {reasons}")
        for name, fault in faults.items():
            log.warning("rejected the candidate %r of %s: %s", name, place.kernel, fault)
        outcome = search([_Bench(graphs, copies.reset, cleanup.enter_context(stopwatch.stopwatch(device)))])
    assert outcome.winner.config
    name = outcome.winner.config["launch"]
    tuning_file.save([KernelEntry(place, name, round(outcome.default_us, 2), round(outcome.tuned_us, 2))])
    return name

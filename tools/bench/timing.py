"""The timing method: many calls in one CUDA graph, on operands that are never in the L2 cache."""

import functools
import gc
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tools.bench.contenders import Call
from tools.bench.workers import Record, describe

REPLAYS = 7


@dataclass(frozen=True)
class Graph:
    graph: torch.cuda.CUDAGraph
    count: int
    calls: Sequence[Call]  # they own memory that the graph uses


class Timer:
    """All that the benchmark asks of the GPU. It makes a stream of its own current, since captures need one."""

    device = "cuda"

    def __init__(self) -> None:
        torch.cuda.set_stream(torch.cuda.Stream())
        self.description: Record = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
        self._memory_bytes = torch.cuda.get_device_properties(0).total_memory
        self._generator = random.Random(0)
        self._filler = torch.ones(64 << 20, device="cuda")
        # All graphs draw on one pool, which saves a cudaMalloc for each output. It lasts as long as one of them does.
        self._pool = torch.cuda.graph_pool_handle()
        self._filler.sum()
        # That pool and the usual one each start with a large block, so that no later shape waits for the driver.
        reserve = functools.partial(torch.empty, self._memory_bytes // 8, dtype=torch.uint8, device="cuda")
        self._anchor = self._capture([reserve, self._filler.sum], 2)
        reserve()

    def synchronize(self) -> None:
        """Raises if a kernel has broken the context."""
        torch.cuda.synchronize()

    def tidy(self) -> None:
        """torch cannot free its cache to make room during a capture."""
        if torch.cuda.memory_reserved() > self._memory_bytes * 0.6:
            torch.cuda.empty_cache()

    def _capture(self, calls: Sequence[Call], count: int) -> Graph:
        graph = torch.cuda.CUDAGraph()
        results = [None] * len(calls)  # kept for a round, so that the outputs rotate too
        gc.disable()  # a destructor that calls the driver would void the capture
        graph.capture_begin(self._pool)  # `torch.cuda.graph` would empty the allocator's cache each time
        try:
            for index in range(count):
                results[index % len(calls)] = calls[index % len(calls)]()
        finally:
            gc.enable()
            try:
                graph.capture_end()
            except RuntimeError as error:  # torch's allocator may go on serving the pool, and fail every later capture
                raise SystemExit(describe(error)) from None
        return Graph(graph, count, calls)

    def capture(self, calls: Sequence[Call], count: int) -> Graph:
        """`calls` holds one call, bound to different copies of its operands. The graph has run once on return."""
        captured = self._capture(calls, count)
        captured.graph.replay()
        self.synchronize()
        return captured

    def times_us(self, graphs: Sequence[Graph], replays: int = REPLAYS) -> list[float]:
        """Median microseconds a call. The graphs take turns in random order, since each heats the card for the next."""
        events: list[list[tuple]] = [[] for _ in graphs]
        for _ in range(replays):
            for index in self._generator.sample(range(len(graphs)), len(graphs)):
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                self._filler.sum()  # evicts operands too small to evict each other, and hides the graph's launch
                start.record()
                graphs[index].graph.replay()
                end.record()
                events[index].append((start, end))
        self.synchronize()
        medians = [statistics.median(start.elapsed_time(end) for start, end in pairs) for pairs in events]
        return [round(ms * 1e3 / graph.count, 2) for ms, graph in zip(medians, graphs, strict=True)]

    def with_times(self, records: list[Record], graphs: Sequence[Graph], replays: int = REPLAYS) -> list[Record]:
        """There is a graph for each record that has not failed."""
        times = iter(self.times_us(graphs, replays))
        return [record if "failed" in record else record | {"us": next(times)} for record in records]

    def host_us(self, calls: Sequence[Call], count: int = 100, turns: int = 15) -> list[float]:
        """Median microseconds that the host spends on each eager call, not waiting for the GPU."""
        samples: list[list[float]] = [[] for _ in calls]
        for _ in range(turns):
            for call, taken in zip(calls, samples, strict=True):
                self.synchronize()
                start = time.perf_counter()
                for _ in range(count):
                    call()
                taken.append((time.perf_counter() - start) * 1e6 / count)
        return [round(statistics.median(taken), 2) for taken in samples]

    def wall_us(self, call: Call) -> float:
        """Median microseconds from an eager call until the GPU is done."""

        def finish() -> None:
            call()
            self.synchronize()

        return self.host_us([finish], count=1)[0]

    def peak_bytes(self, call: Call) -> int:
        """The most that a call holds of torch's memory."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

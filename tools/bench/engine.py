"""Time whole models with random weights in vLLM, with nvkern and with vLLM's own kernels. It prints JSON lines.

    python -m tools.bench.engine llama,fp8 llama,int4,nvkern,humming

Each argument is a group: a model, a format, and the back ends to compare, by default all. A group's engines start side
by side, beside as many other groups as the GPU has room for, and are timed in turn while all other engines are paused.
It uses the vLLM that is installed, or the archives engine, vllm, vllm_moe, deep_gemm and humming of
`tools.bench.stage`, unpacked into a folder on PYTHONPATH.
"""

import argparse
import contextlib
import gc
import importlib
import json
import math
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from tools.bench import vllm_process
from tools.bench.engine_cases import BACKENDS, BATCHES, FORMATS, MODELS, Case, Engine, fill_integer_weights

# A column's method of `Engine`, its batch, and the runs of which it is the median.
COLUMNS = {f"decode_{batch}_ms": ("decode_ms", batch, 3) for batch in BATCHES}
COLUMNS["prefill_ms"] = "prefill_ms", max(BATCHES), 5
_TIMING_SECONDS = 3  # of one engine, about
_PATIENCE_SECONDS = 30


def _serve(case: Case, log: Path, pipe: Connection) -> None:
    os.setpgid(0, 0)  # so that its compilers pause and end with it
    with log.open("w") as file:
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
    start = time.monotonic()
    engine = Engine(case)
    pipe.send(round(time.monotonic() - start))
    while True:
        method, batch = pipe.recv()
        pipe.send(getattr(engine, method)(batch))


class Child:
    """An engine in a process of its own. It is a fork, so that vLLM is imported only once."""

    def __init__(self, case: Case, logs: Path) -> None:
        self.case, self._log, self.is_starting = case, logs / f"{'-'.join(case)}.log", True
        self.record: dict[str, Any] = case._asdict()
        self.pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=(case, self._log, theirs))
        self._process.start()
        theirs.close()
        os.setpgid(self._process.pid or 0, 0)

    def receive(self) -> Any:
        self.is_starting = False
        with contextlib.suppress(EOFError, ConnectionError):
            if self.pipe.poll(_PATIENCE_SECONDS):
                return self.pipe.recv()
        self.fail(f"see {self._log}")
        return None

    def ask(self, method: str, batch: int) -> Any:
        if "failed" in self.record:
            return None
        with contextlib.suppress(ConnectionError):
            self.pipe.send((method, batch))
        return self.receive()

    def send_signal(self, number: int) -> None:
        if self._process.is_alive():
            os.killpg(self._process.pid or 0, number)

    def fail(self, reason: str) -> None:
        self.record["failed"], self.is_starting = reason, False
        self.end()

    def end(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._process.join()


def _timed(group: Sequence[Child]) -> Iterator[dict[str, Any]]:
    for column, (method, batch, runs) in COLUMNS.items():
        rounds = [[child.ask(method, batch) for child in group] for _ in range(runs)]
        for child, times in zip(group, zip(*rounds, strict=True), strict=True):
            if None not in times:
                child.record[column] = round(statistics.median(times), 3)
    ours = next((child.record for child in group if child.case.backend == "nvkern"), {})
    stock = [child.record for child in group if child.record is not ours]
    for column in COLUMNS:
        if column in ours and (times := tuple(each[column] for each in stock if column in each)):
            ours.setdefault("speed_up", {})[column.removesuffix("_ms")] = round(min(times) / ours[column], 3)
    return (child.record for child in group)


def run(
    groups: Sequence[Sequence[Case]], room_bytes: float, deadline: float, logs: Path, trace: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Near the deadline, the engines that are ready are timed without those that are not."""
    waiting, is_late = list(groups), False
    running: list[list[Child]] = []
    try:
        while True:
            for cases in list(waiting) if not is_late and time.monotonic() < deadline else ():
                used = [child.case for group in running for child in group]
                if sum(case.gpu_bytes for case in (*used, *cases)) <= room_bytes:
                    waiting.remove(cases)
                    running.append([Child(case, logs) for case in cases])
            if not running:
                break
            children = [child for group in running for child in group]
            if not (group := next((each for each in running if not any(c.is_starting for c in each)), None)):
                starting = {child.pipe: child for child in children if child.is_starting}
                left = deadline - time.monotonic() - _TIMING_SECONDS * (len(children) - len(starting))
                if not (ready := wait(list(starting), max(0, min(left, _PATIENCE_SECONDS)))) and left <= 0:
                    is_late = True
                    for child in starting.values():
                        child.fail("it had not started in time")
                for child in (child for pipe, child in starting.items() if pipe in ready):
                    child.record["start_s"] = child.receive()
                continue
            others = [child for child in children if child not in group]
            for child in others:
                child.send_signal(signal.SIGSTOP)
            yield from _timed(group)
            for child in others:
                child.send_signal(signal.SIGCONT)
            for child in group:
                owed = _TIMING_SECONDS * sum(not each.is_starting for each in others)
                if child.case.backend in trace and time.monotonic() + owed < deadline:
                    yield child.case._asdict() | {f"kernels_{each}": child.ask("kernels", each) for each in BATCHES}
                child.end()
            running.remove(group)
        for case in (case for cases in waiting for case in cases):
            yield case._asdict() | {"failed": "the GPU had no room for its group in time"}
    finally:
        for child in (child for group in running for child in group):
            child.end()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = f"models: {', '.join(MODELS)}; formats: {', '.join(FORMATS)}; back ends: {', '.join(BACKENDS)}"
    parser.add_argument("groups", nargs="+", help=names)
    parser.add_argument("--budget", type=float, default=math.inf, help="seconds for the whole run")
    parser.add_argument("--logs", type=Path, default=Path("build/engine"), help="a folder for the engines' logs")
    parser.add_argument("--trace", nargs="+", default=(), choices=BACKENDS, help="list these back ends' kernels too")
    args = parser.parse_args()
    try:
        groups = [Case.parse(each) for each in args.groups]
    except ValueError as error:
        parser.error(str(error))
    start = time.monotonic()
    args.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"  # no later run could use it
        vllm_process.prepare(Path(scratch), *(each["architectures"][0] for each in MODELS.values()))
        for name in "entrypoints.llm", "v1.worker.gpu_worker", "v1.worker.gpu.model_runner":
            importlib.import_module(f"vllm.{name}")
        fill_integer_weights()
        platform = importlib.import_module("vllm.platforms").current_platform
        versions = {"vllm": importlib.import_module("vllm").__version__, "torch": torch.__version__}
        print(json.dumps({"gpu": platform.get_device_name(), "import_s": round(time.monotonic() - start)} | versions))
        gc.freeze()
        for record in run(groups, platform.get_device_total_memory(), start + args.budget, args.logs, args.trace):
            print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()

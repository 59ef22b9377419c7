"""Check and time nvkern beside whichever peers are installed or staged. It writes JSON lines as it goes.

    python -m tools.bench.measure --peers .peers --budget 300 --out results.jsonl

Many processes first fill the compilers' caches. One then times all contenders in turn, shape by shape.
"""

import collections
import contextlib
import importlib.util
import json
import os
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nvkern import Error
from nvkern.runtime.device import device_count
from tools.bench import shapes
from tools.bench.contenders import LABELS
from tools.bench.shapes import Step
from tools.bench.workers import START_SECONDS, Lost, Record, Worker, supervise

LATENCIES = ("first_call", "host_time")
# The processes that compile for each module on 16 cores, in proportion to its work.
COMPILERS = {"tile_kernels": 5, "humming": 4, "deep_gemm": 4, "flashinfer": 2, "triton": 1}
COMPILE_SHARE = 0.45  # of the budget, at most; what is left uncompiled is compiled when it is timed
CACHE_VARIABLES = (
    "HUMMING_CACHE_DIR",
    "DG_JIT_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "TILELANG_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)


def unpack(archive: Path, site: Path) -> None:
    marker = site / f".{archive.name}-{archive.stat().st_size}"
    if not marker.exists():
        with tarfile.open(archive) as source:
            source.extractall(site, filter="data")
        marker.touch()


class Run:
    """Its workers are all started first, so that they import torch while the peers are unpacked and compiled."""

    def __init__(self, names: Sequence[str], scratch: Path, patience: float, budget: float) -> None:
        self.names, self.patience, self.budget = names, patience, budget
        self.start = time.monotonic()
        self.deadline = self.start + budget
        self.site = scratch.resolve() / "site"
        self.site.mkdir(parents=True, exist_ok=True)
        self.environment = {name: str(scratch.resolve() / "cache" / name.lower()) for name in CACHE_VARIABLES}
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.site), os.environ.get("PYTHONPATH")]))
        self.environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        self.cleanup = contextlib.ExitStack()

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self.start:4.0f} s  {text}", file=sys.stderr, flush=True)

    def worker(self, **environment: str) -> Worker:
        return self.cleanup.enter_context(contextlib.closing(Worker(self.environment | environment)))

    def attempt(self, worker: Worker, task: str, arguments: Record, deadline: float) -> Iterator[Record]:
        """The records of a task that the run can do without."""
        try:
            yield from worker.run(f"tools.bench.{task}", arguments, START_SECONDS, deadline)
        except Lost as lost:
            self.say(f"{task} {arguments.get('module', '')}: {lost}")

    def prepare(self, steps: Sequence[Step], archives: Sequence[Path], timer: Worker) -> set[tuple[str, str]]:
        """Compile everything, while `timer` imports the peers. Returns the cases and peers that ran."""
        work = {"steps": steps, "names": self.names}
        jobs = [(timer, "contest:load", work), (self.worker(), "candidates:compile_defaults", {"steps": steps})]
        staged = [archive.name.partition(".")[0] for archive in archives]
        for module, on_16_cores in COMPILERS.items():
            if module in staged or (self.site / module).is_dir() or importlib.util.find_spec(module):
                count = min(len(steps), max(1, round(on_16_cores * min(1, (os.cpu_count() or 1) / 16))))
                shares = [work | {"module": module, "share": share, "of": count} for share in range(count)]
                jobs += [(self.worker(), "contest:compile_share", share) for share in shares]

        def finish(worker: Worker, task: str, arguments: Record) -> list[Record]:
            records = list(self.attempt(worker, task, arguments, self.start + COMPILE_SHARE * self.budget))
            if worker is not timer:
                worker.close()
            if records:
                self.say(f"{task} {arguments.get('module', '')}: done")
            return records

        pool = ThreadPoolExecutor(len(jobs) + len(archives))  # no `with`: an interrupt must reach `cleanup` first
        list(pool.map(unpack, archives, [self.site] * len(archives)))
        done = pool.map(lambda job: finish(*job), jobs)
        return {(record["op"], record["peer"]) for records in done for record in records if "peer" in record}

    def contest(self, worker: Worker, steps: Sequence[Step], names: Sequence[str]) -> Iterator[Record]:
        worker = worker if worker.is_open else self.worker()
        arguments = {"steps": steps, "names": names}
        return supervise(
            worker, self.environment, "tools.bench.contest:time_all", arguments, self.patience, self.deadline
        )

    def records(self, steps: Sequence[Step], latencies: Sequence[str], archives: Sequence[Path]) -> Iterator[Record]:
        empty = self.cleanup.enter_context(tempfile.TemporaryDirectory())
        # NVRTC has a disk cache of its own.
        first = {cache: self.worker(CUDA_CACHE_DISABLE="1") for cache in ("cold", "warm") if "first_call" in latencies}
        host = first.get("warm") or (self.worker() if latencies else None)
        timer = self.worker() if steps else None
        ran = self.prepare(steps, archives, timer) if timer else set()

        for cache, worker in first.items():
            yield from self.attempt(worker, "latency:first_calls", {"cache": cache, "folder": empty}, self.deadline)
        if host and "host_time" in latencies:
            yield from self.attempt(host, "latency:host_times", {}, self.deadline)
        for worker in filter(None, [*first.values(), host]):
            worker.close()

        for record in self.contest(timer, steps, self.names) if timer else ():
            if "us" in record:
                ran.discard((record["op"], record["peer"]))
            yield record
        # What ran by itself, but never beside the other peers, is given a process without them.
        for peer in sorted({peer for _, peer in ran}):
            if time.monotonic() < self.deadline:
                self.say(f"timing {peer} again, alone")
                yield from self.contest(self.worker(), [step for step in steps if (step[0], peer) in ran], [peer])


def main() -> int:
    parser = shapes.parser(__doc__)
    everything = [*LATENCIES, *shapes.CASES]
    parser.add_argument("--op", nargs="+", choices=everything, metavar="OP", help=f"also {' and '.join(LATENCIES)}")
    parser.add_argument("--peer", nargs="+", choices=list(LABELS), default=list(LABELS), help="beside nvkern")
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="as written by tools.bench.stage")
    parser.add_argument("--timeout", type=float, default=45, help="seconds after which a call hangs (default: 45)")
    parser.add_argument("--scratch", type=Path, default=Path.home() / ".cache" / "nvkern-bench", help="for the peers")
    parser.add_argument("--out", type=Path, help="a file to add the lines to (default: standard output)")
    args = parser.parse_args()
    chosen = args.op or (list(shapes.CASES) if args.shape else everything)
    archives = sorted(args.peers.glob("*.tar.xz")) if args.peers else []
    if args.peers and not archives:
        parser.error(f"{args.peers} holds no peers; run: python -m tools.bench.stage {args.peers}")
    try:
        steps = shapes.select([case for case in chosen if case in shapes.CASES], args.shape)
        device_count()
    except (ValueError, Error) as error:
        parser.error(str(error))

    run = Run(["nvkern", *args.peer], args.scratch, args.timeout, args.budget)
    counts: collections.Counter[str] = collections.Counter()
    with run.cleanup:
        out = run.cleanup.enter_context(args.out.open("a")) if args.out else sys.stdout
        for record in run.records(steps, [name for name in LATENCIES if name in chosen], archives):
            print(json.dumps(record), file=out, flush=True)
            if "stopped" in record:
                run.say(f"stopped with {record['steps_left']} shapes left: {record['stopped']}")
            elif "failed" in record:
                who = record.get("peer") or record["suspect"] or "all"
                counts["failed"] += 1
                counts["own failures"] += "nvkern" in who
                counts[key := f"{record['op']} {who}"] += 1
                if counts[key] <= 2:
                    run.say(f"FAILED {key} {shapes.spell(record['shape'])}: {record['failed'][:200]}")
            elif "op" in record:
                counts["timed"] += 1
                counts[record["op"]] += 1
                if counts[record["op"]] == 1:
                    run.say(record["op"])
    run.say(f"{counts['timed']} timed, {counts['failed']} failed, {counts['own failures']} of them nvkern's")
    return int(counts["own failures"] > 0 or counts["timed"] == 0)


if __name__ == "__main__":
    sys.exit(main())

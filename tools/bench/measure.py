"""Check and time nvkern beside whichever peers are installed or staged. It writes JSON lines as it goes.

    python -m tools.bench.measure --peers .peers --op gemm --budget 300 --out results.jsonl

Many processes first fill the compilers' caches. One then times all contenders in turn, shape by shape.
"""

import argparse
import collections
import contextlib
import importlib.util
import json
import math
import os
import re
import shutil
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tools.bench import contest, latency, shapes
from tools.bench.cases import CASES, CONTENDERS
from tools.bench.comparisons import DRAWN, GROUPED_CASES, MOE_CASES, PACKED_CASES, PORTABLE_CASES
from tools.bench.contenders import BASELINE_MODULE, LABELS, Step
from tools.bench.workers import START_SECONDS, Lost, Record, Worker, supervise

LATENCIES = ("first_call", "host_time", "new_count", "packing")
_APART = [*PORTABLE_CASES, *PACKED_CASES, *GROUPED_CASES]
GROUPS = {
    "draw": DRAWN,
    "gemm": [
        "new_count",
        *(name for name, case in CASES.items() if "n" in case.parts.split() and name not in _APART),
    ],
    "portable": PORTABLE_CASES,
    "packed": ["packing", *PACKED_CASES],
    "moe": [*MOE_CASES, "moe_route"],
    "grouped": GROUPED_CASES,
    "mhc": [name for name in CASES if name.startswith("mhc_")],
}
PEERS = [name for name in LABELS if name not in ("nvkern", "baseline", "candidate")]
# The most processes that compile for each module on 16 cores.
COMPILERS = {"deep_gemm": 12, "tile_kernels": 5, "humming": 13, BASELINE_MODULE: 3, "flashinfer": 1, "triton": 1}
COMPILERS |= {"vllm_moe": 3, "triton_kernels": 5}
LATENCY_SHARE = 0.2  # of the budget, at most, for each of the LATENCIES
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


def install_baseline(checkout: Path, site: Path) -> None:
    """Copy another checkout's package under another name, so that one process can import both."""
    target = site / BASELINE_MODULE
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(checkout / "nvkern", target, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(checkout / "kernels_src", target / "kernels_src")
    for path in target.rglob("*.py"):
        path.write_text(re.sub(r"\bnvkern\b", BASELINE_MODULE, path.read_text(encoding="utf-8")), encoding="utf-8")


class Run:
    """Its workers are all started first, so that they import torch while the peers are unpacked and compiled."""

    def __init__(self, args: argparse.Namespace, archives: Sequence[Path]) -> None:
        self.args, self.archives, scratch = args, archives, args.scratch
        self.names = ["nvkern", *["baseline"] * bool(args.baseline), *args.peer]
        self.start = time.monotonic()
        self.deadline = self.start + args.budget
        self.pool = ThreadPoolExecutor(64)  # no `with`: an interrupt must reach `cleanup` first
        self.site = scratch.resolve() / "site"
        self.site.mkdir(parents=True, exist_ok=True)
        self.ledger = scratch.resolve() / "cache" / "compiled.jsonl"  # the peers' calls that are in their caches
        self.ledger.parent.mkdir(exist_ok=True)
        self.ledger.touch()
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

    def install(self, steps: Sequence[Step]) -> None:
        if self.args.baseline:
            install_baseline(self.args.baseline, self.site)
        used = {name for step in steps for each in contest.entries(step, self.names) for name in each.contender.needs}
        unused = {name for each in CONTENDERS.values() for name in each.needs} - used | {"engine"}
        archives = [archive for archive in self.archives if archive.name.partition(".")[0] not in unused]
        list(self.pool.map(unpack, archives, [self.site] * len(archives)))

    def has(self, module: str) -> bool:
        staged = [BASELINE_MODULE, *(archive.name.partition(".")[0] for archive in self.archives)]
        return module in staged or (self.site / module).is_dir() or bool(importlib.util.find_spec(module))

    def compilers(self, steps: Sequence[Step], latencies: Sequence[str]) -> list[tuple[Worker, str, Record]]:
        served = [step for m in latency.warm_counts() for step in latency.server_steps(m) if "new_count" in latencies]
        owns = [(steps, self.args.candidates), (served, 0)]
        jobs = [(self.worker(), "compile_own", {"steps": each, "candidates": more}) for each, more in owns if each]
        for module, on_16_cores in COMPILERS.items():
            if self.has(module):
                work = {step for step, _ in contest.compiled_by(module, steps, self.names)}
                count = min(math.ceil(len(work) / 4), math.ceil(on_16_cores * min(1, (os.cpu_count() or 1) / 16)))
                common = {"steps": steps, "names": self.names, "module": module, "of": count}
                jobs += [(self.worker(), "compile_share", common | {"share": share}) for share in range(count)]
        return jobs

    def compile(self, jobs: Sequence[tuple[Worker, str, Record]]) -> set[tuple[str, str]]:
        """Returns the cases and peers that ran."""
        deadline = self.deadline if self.args.compile_only else self.start + COMPILE_SHARE * self.args.budget

        def finish(worker: Worker, task: str, arguments: Record) -> list[Record]:
            records = list(self.attempt(worker, f"contest:{task}", arguments, deadline))
            worker.close()
            self.say(f"compiled {len(records)} calls of {arguments.get('module', 'nvkern')}")
            return records

        done = [record for records in self.pool.map(lambda job: finish(*job), jobs) for record in records if record]
        ran = {(record["op"], record["peer"]) for record in done if record.pop("ran", False)}
        with self.ledger.open("a") as ledger:
            ledger.writelines(json.dumps(record) + "\n" for record in done)
        return ran

    def in_order(self, steps: Sequence[Step], names: Sequence[str]) -> list[Step]:
        """Shapes at which a peer has yet to compile come last, so that the wait costs the others no time."""
        compiled, late = set(self.ledger.read_text().splitlines()), set[Step]()
        for module in filter(self.has, COMPILERS):
            work = contest.compiled_by(module, steps, names)
            if left := {
                step for step, entry in work if json.dumps(contest.compile_record(step, entry)) not in compiled
            }:
                self.say(f"{module} has not compiled for {len(left)} shapes, which are timed last")
                late |= left
        return sorted(shapes.interleaved(steps), key=lambda step: step in late)

    def contest(self, worker: Worker, steps: Sequence[Step], names: Sequence[str]) -> Iterator[Record]:
        worker = worker if worker.is_open else self.worker()
        candidates = self.args.candidates if "nvkern" in names else 0
        arguments = {"steps": self.in_order(steps, names), "names": names, "candidates": candidates}
        return supervise(
            worker, self.environment, "tools.bench.contest:time_all", arguments, self.args.timeout, self.deadline
        )

    def records(self, steps: Sequence[Step], latencies: Sequence[str]) -> Iterator[Record]:
        jobs = [] if self.args.no_compile else self.compilers(steps, latencies)
        if self.args.compile_only:
            self.install(steps)
            self.compile(jobs)
            return
        hosts = []
        if "first_call" in latencies:
            empty = self.cleanup.enter_context(tempfile.TemporaryDirectory())
            for cache in "cold", "warm":  # NVRTC has a disk cache of its own
                hosts.append((self.worker(CUDA_CACHE_DISABLE="1"), "first_calls", {"cache": cache, "folder": empty}))
        hosts += [(self.worker(), f"{name}s", {}) for name in LATENCIES[1:] if name in latencies]
        timer = self.worker()
        self.install(steps)
        imports = self.attempt(timer, "contest:load", {"steps": steps, "names": self.names}, self.deadline)
        loading = self.pool.submit(list, imports)
        ran = self.compile(jobs)

        for worker, task, arguments in hosts:
            deadline = min(self.deadline, time.monotonic() + LATENCY_SHARE * self.args.budget)
            yield from self.attempt(worker, f"latency:{task}", arguments, deadline)
            worker.close()

        loading.result()
        for record in self.contest(timer, steps, self.names) if steps else ():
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
    others = [*LATENCIES, *GROUPS]
    parser.add_argument("--op", nargs="+", choices=[*CASES, *others], metavar="OP", help=f"also {', '.join(others)}")
    parser.add_argument("--peer", nargs="*", choices=PEERS, default=PEERS, help="beside nvkern")
    parser.add_argument("--baseline", type=Path, metavar="FOLDER", help="another checkout, timed on the fixed shapes")
    parser.add_argument("--candidates", type=int, default=8, help="of nvkern's next best plans (default: 8)")
    parser.add_argument("--sample", type=float, default=1, metavar="SHARE", help="of each op's weights, by the seed")
    phases = parser.add_mutually_exclusive_group()
    phases.add_argument("--compile-only", action="store_true", help="fill the caches, and time nothing")
    phases.add_argument("--no-compile", action="store_true", help="after --compile-only: start timing at once")
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="as written by tools.bench.stage")
    parser.add_argument("--timeout", type=float, default=45, help="seconds after which a call hangs (default: 45)")
    parser.add_argument("--scratch", type=Path, default=Path.home() / ".cache" / "nvkern-bench", help="for the peers")
    parser.add_argument("--out", type=Path, help="a file to add the lines to (default: standard output)")
    args = parser.parse_args()
    chosen = [name for op in args.op or [*LATENCIES * (not args.shape), *CASES] for name in GROUPS.get(op, [op])]
    cases = [name for name in chosen if name in CASES]
    cases = [name for name in cases if args.baseline or name in (args.op or ()) or not CASES[name].is_for_baseline]
    archives = sorted(args.peers.glob("*.tar.xz")) if args.peers else []
    if args.peers and not archives:
        parser.error(f"{args.peers} holds no peers; run: python -m tools.bench.stage {args.peers}")
    if args.baseline and not all((args.baseline / name).is_dir() for name in ("nvkern", "kernels_src")):
        parser.error(f"--baseline is {args.baseline}; expected a checkout, with the folders nvkern and kernels_src")
    if args.candidates < 0:
        parser.error(f"--candidates is {args.candidates}; use 0 or more")
    if not 0 < args.sample <= 1:
        parser.error(f"--sample is {args.sample}; use more than 0 and at most 1")
    try:
        steps = shapes.sample(shapes.select(cases, args.shape, args.seed), args.sample, args.seed)
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.device_count():
        parser.error("torch finds no CUDA GPU")

    run = Run(args, archives)
    counts: collections.Counter[str] = collections.Counter()
    with run.cleanup:
        out = run.cleanup.enter_context(args.out.open("a")) if args.out else sys.stdout
        stamp = {"run": time.time_ns(), "seed": args.seed, "candidates": args.candidates}
        for record in run.records(steps, [name for name in LATENCIES if name in chosen]):
            print(json.dumps(record | stamp if "card" in record else record), file=out, flush=True)
            if "set_up_s" in record:
                run.say(f"SLOW {record['op']} {record['peer']} {shapes.spell(record['shape'])}: {record['set_up_s']} s")
            if "stopped" in record:
                run.say(f"stopped with {record['steps_left']} shapes left: {record['stopped']}")
            elif "failed" in record:
                who = record.get("peer") or record["suspect"] or "all"
                counts["failed"] += 1
                counts["own failures"] += "nvkern" in who or who == "candidate"
                counts[key := f"{record['op']} {who}"] += 1
                if counts[key] <= 2:
                    run.say(f"FAILED {key} {shapes.spell(record['shape'])}: {record['failed'][:200]}")
            elif "op" in record:
                counts["timed"] += 1
                counts[record["op"]] += 1
                if counts[record["op"]] == 1 or counts["timed"] % 500 == 0:
                    run.say(f"{record['op']}, {counts['timed']} timed")
    if args.compile_only:
        return 0
    run.say(f"{counts['timed']} timed, {counts['failed']} failed, {counts['own failures']} of them nvkern's")
    return int(counts["own failures"] > 0 or counts["timed"] == 0)


if __name__ == "__main__":
    sys.exit(main())

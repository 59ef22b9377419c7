"""The tasks behind `measure` and `plans`: compile the contenders, then check and time them, shape by shape."""

import contextlib
import functools
import importlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from unittest import mock

import torch

from tools.bench import cases, floors, internals, pools, timing, vllm_ops
from tools.bench.cases import CASES, CONTENDERS
from tools.bench.contenders import Call, Contender, Options, Step
from tools.bench.internals import Candidate
from tools.bench.problems import Problem
from tools.bench.workers import Loss, Record, describe, is_ruled_out

Filters = Mapping[str, Sequence[str]]
# Its kernels are those of `mhc_post` and `mhc_pre`, so compiling it as well would compile them twice.
BORROWS_KERNELS = "mhc_fused_post_pre"
# What a peer imports slowly, beside the modules that it needs.
SLOW_IMPORTS = {
    "torch_compile": ["torch._inductor.compile_fx"],
    "humming": ["humming.layer"],
    "marlin": [vllm_ops.LIBRARY],
}
# The calls that compile at once in one process. FlashInfer waits for nvcc on a module for each tile and PDL setting,
# and takes a lock on it, so a call whose module is in the making only sleeps.
COMPILING_THREADS = {"flashinfer": 64}
SLOW_SECONDS = 2  # an entry that takes longer to set up has compiled something


@dataclass(frozen=True)
class Entry:
    """One call to be timed."""

    contender: Contender
    options: Options
    plan: Candidate | None = None  # in place of the one that nvkern would choose

    @property
    def suspect(self) -> str:
        return self.plan.kernels if self.plan else f"{self.contender.name} in {self.contender.case}"

    def planning(self) -> contextlib.AbstractContextManager:
        portable = CASES[self.contender.case].is_portable
        return internals.planning(self.options.get("invariant", False), self.plan, portable)

    def candidates(self, problem: Problem, most: int | None) -> list[Candidate]:
        with self.planning():
            return internals.candidates_of(self.contender.call(problem.rotation()[0], self.options), most)


Lineup = Callable[[Step, Problem], Iterable[tuple[Entry, Record]]]  # gives each entry with the start of its record


def entries(step: Step, names: Sequence[str]) -> list[Entry]:
    """Whether they are installed or not."""
    chosen = [CONTENDERS[step[0], name] for name in names if (step[0], name) in CONTENDERS]
    return [Entry(each, options) for each in chosen for options in each.options(step[1])]


def compiled_by(module: str, steps: Sequence[Step], names: Sequence[str]) -> list[tuple[Step, Entry]]:
    work = [(step, entry) for step in steps if step[0] != BORROWS_KERNELS for entry in entries(step, names)]
    return [(step, entry) for step, entry in work if entry.contender.needs[:1] == (module,)]


def _without_copies() -> contextlib.AbstractContextManager:
    """Compiling needs one set of operands, and many processes share the GPU's memory while they do it."""
    return mock.patch.object(pools, "ROTATION_BYTES", 1)


def compile_record(step: Step, entry: Entry) -> Record:
    return {"op": step[0], "shape": step[1], "peer": entry.contender.name, "options": entry.options}


def compile_share(steps: Sequence[Step], names: Sequence[str], module: str, share: int, of: int) -> Iterator[Record]:
    """Fill `module`'s disk cache for one of several runs of adjacent shapes, which tend to have kernels in common."""
    work = [list(group) for _, group in itertools.groupby(compiled_by(module, steps, names), lambda pair: pair[0])]
    mine = itertools.chain(*work[len(work) * share // of : len(work) * (share + 1) // of])

    def bind(step: Step, entry: Entry) -> tuple[Record, Call | None]:
        record = compile_record(step, entry)
        with contextlib.suppress(Exception), _without_copies():
            if not _import_fault(module):
                return record, entry.contender.call(cases.build(*step, timing.Timer.device).operands, entry.options)
        return record, None

    def run(record: Record, call: Call | None) -> Record:
        """What fails here fails again when it is timed, and is reported there."""
        with contextlib.suppress(Exception):
            if call:
                call()
                return record | {"ran": True}
        return record

    bound = itertools.starmap(bind, mine)
    if module in COMPILING_THREADS:
        with ThreadPoolExecutor(COMPILING_THREADS[module]) as pool:
            yield from (each.result() for each in as_completed([pool.submit(run, *pair) for pair in list(bound)]))
    else:
        for record in itertools.starmap(run, bound):
            torch.cuda.empty_cache()
            yield record


def _compile_plans(steps: Sequence[Step], pick: Callable[[Step, Problem], Iterable[Candidate]]) -> Iterator[None]:
    """Fill the disk cache, yielding at each sign of progress. A fault comes again, and is reported, at the timing."""
    found: list[Candidate] = []
    for step in steps:
        with contextlib.suppress(Exception):
            found += pick(step, cases.build(*step, timing.Timer.device))
        yield
    internals.compile_all(found)


def compile_own(steps: Sequence[Step], candidates: int) -> Iterator[Record]:
    def pick(step: Step, problem: Problem) -> Iterator[Candidate]:
        for entry in entries(step, ["nvkern"]):
            yield from entry.candidates(problem, 1 + candidates * bool(CASES[step[0]].draw and not entry.options))

    with _without_copies():
        yield from ({} for _ in _compile_plans(steps, pick))


@functools.cache
def _import_fault(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:
        return describe(error)
    return None


def _imports(contender: Contender) -> list[str]:
    return [*contender.needs, *SLOW_IMPORTS.get(contender.name, ())]


def load(steps: Sequence[Step], names: Sequence[str]) -> Iterator[Record]:
    """Import the peers, while other processes work."""
    contenders = [entry.contender for step in steps for entry in entries(step, names)]
    for module in sorted({module for each in contenders for module in _imports(each)}):
        yield {"module": module, "fault": _import_fault(module)}


def _capture(timer: timing.Timer, problem: Problem, rotation: Sequence[Record], entry: Entry, record: Record) -> list:
    """The entry's graph, or none if `record` now says why it failed."""
    if fault := next(filter(None, map(_import_fault, _imports(entry.contender))), None):
        record["failed"] = fault
        return []
    try:
        # Some peers keep their PDL setting in a global, so each is captured before the next is bound.
        with entry.planning():
            calls: list[Call] = [entry.contender.call(operands, entry.options) for operands in rotation]
            record |= problem.check(calls[0], entry.options)
            if "failed" in record:
                return []
            for call in calls[1:] if entry.contender.needs else ():  # a peer may set itself up at its first call
                call()
            return [timer.capture(calls, problem.calls)]
    except Exception as error:  # one refusal must not cost the other entries
        timer.synchronize()  # a broken context ends the worker
        record["failed"] = describe(error)
        return []


def _time(steps: Sequence[Step], lineup: Lineup, replays: int, first: int, losses: Sequence[Loss]) -> Iterator[Record]:
    timer, fitted = timing.Timer(), {}
    if not any(suspect == "the floor" for _, suspect in losses):
        yield {"at": [first, "the floor"]}
        try:
            fitted = floors.measure(timer)
        except Exception as error:
            timer.synchronize()
            yield {"op": "floor", "shape": [], "suspect": "the floor", "failed": describe(error)}
    yield timer.description | {"floors": fitted}

    def time_step(index: int, step: Step) -> Iterator[Record]:
        timer.tidy()
        problem = cases.build(*step, timer.device)
        rotation, records, graphs = problem.rotation(), [], []
        for entry, start in lineup(step, problem):
            record = {"op": step[0], "shape": step[1], **start, "floor_us": floors.floor_us(fitted, problem)}
            records.append(record)
            if is_ruled_out(losses, index, entry.suspect):
                record["failed"] = "it crashed or hung before"
            else:
                yield {"at": [index, entry.suspect]}
                began = time.monotonic()
                graphs += _capture(timer, problem, rotation, entry, record)
                if (seconds := time.monotonic() - began) > SLOW_SECONDS:
                    record["set_up_s"] = round(seconds, 1)
        yield {"at": [index, None]}
        yield from timer.with_times(records, graphs, replays)

    for index, step in enumerate(steps):
        if index >= first and not is_ruled_out(losses, index, None):
            yield {"at": [index, None]}
            try:
                yield from time_step(index, step)
            except Exception as error:  # one shape must not cost the others
                timer.synchronize()
                yield {"op": step[0], "shape": step[1], "suspect": None, "failed": describe(error)}


def time_all(
    steps: Sequence[Step], names: Sequence[str], candidates: int, first: int, losses: Sequence[Loss]
) -> Iterator[Record]:
    """On a drawn shape, so many of nvkern's next best plans take part as well."""
    is_installed = functools.cache(lambda case, name: CONTENDERS[case, name].is_installed())

    def lineup(step: Step, problem: Problem) -> Iterator[tuple[Entry, Record]]:
        for entry in entries(step, names):
            if is_installed(step[0], entry.contender.name):
                yield entry, {"peer": entry.contender.name, "options": entry.options}
        if candidates and CASES[step[0]].draw:
            own, others = CONTENDERS[step[0], "nvkern"], []
            with contextlib.suppress(Exception):  # the default call has met it too
                others = Entry(own, {}).candidates(problem, 1 + candidates)[1:]
            for plan in others:
                yield Entry(own, {}, plan), {"peer": "candidate", "options": plan.config}

    return _time(steps, lineup, timing.REPLAYS, first, losses)


def sweep(steps: Sequence[Step], only: Filters, replays: int, first: int, losses: Sequence[Loss]) -> Iterator[Record]:
    """Every candidate plan that `only` lets pass, for each of nvkern's calls that it lets pass."""

    def passes(values: Options) -> bool:
        return all(str(values[key]) in allowed for key, allowed in only.items() if key in values)

    def lineup(step: Step, problem: Problem) -> Iterator[tuple[Entry, Record]]:
        own = entries(step, ["nvkern"])
        defaults = {name: None for entry in own for name in entry.options}
        for entry in own:
            for place, plan in enumerate(
                entry.candidates(problem, None) if passes(defaults | {**entry.options}) else ()
            ):
                if place == 0 or passes(plan.config):
                    start = {"options": entry.options, "config": plan.config, "default": place == 0}
                    yield Entry(entry.contender, entry.options, plan), start | {"kernels": plan.kernels}

    def pick(step: Step, problem: Problem) -> list[Candidate]:
        return [entry.plan for entry, _ in lineup(step, problem) if entry.plan]

    if not losses:
        yield from ({"at": [first, "compiling"]} for _ in _compile_plans(steps, pick))
    yield from (record for record in _time(steps, lineup, replays, first, losses) if "card" not in record)

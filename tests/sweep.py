"""A seeded sweep over op, shape, stride, offset, type, format, routing, candidate plan, kernel path and SM count.

    python -m tests.sweep --cases 10000 --jobs 16
    python -m tests.sweep --first SEED --cases 1     # one case again
    python -m tests.sweep --on numpy                 # with no GPU

A legal case must be right in every element, and write nothing around its outputs and its scratch, all of which start
as NaN. Any other must be refused.
"""

import os
import sys

if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")  # the jobs fill the cores

import argparse
import contextlib
import multiprocessing
import time
from unittest import mock

import numpy as np

import nvkern
from nvkern.runtime.device import get_device
from tests.support.backends import BACKENDS, bits, why_no_gpu
from tests.support.draws import draw
from tests.support.forcing import forcing
from tests.support.guarded import Guarded, guarded_scratch


def _run(case, backend, taken):
    out = [Guarded(backend, array) for array in case.out]
    try:
        call = case.call.on(backend).having({case.in_place: out[0].array} if case.in_place else {})
        with guarded_scratch(backend):
            call([each.array for each in out], pdl=case.pdl)
    except ValueError:
        if case.mistake is None:
            raise
        assert all((bits(each.result()) == bits(each.like)).all() for each in out), "a refused call wrote an output"
        return
    assert case.mistake is None, "the call was not refused"
    case.call.judge([each.result() for each in out], backend.on_gpu, taken[0] if taken else None)


def run(seed, backend):
    """Returns whether the case is legal, and its fault in words or None."""
    case = draw(seed)
    device = get_device(0) if backend.on_gpu else None
    path = mock.patch.object(device, "gpu", case.gpu(device.gpu)) if device else contextlib.nullcontext()
    with path, forcing(case.pick) as taken:
        try:
            _run(case, backend, taken)
        except Exception as error:
            config = dict(taken[0].config) if taken else None
            message = " ".join(str(error).split())[:400]
            return not case.mistake, f"seed {seed}: {type(error).__name__}: {message}\n  plan {config}\n  {case}"
    return not case.mistake, None


def work(backend, seeds, tally):
    """`tally` is shared with the parent: the seed at hand, and how many cases are done, legal and faulty."""
    if backend.on_gpu and why_no_gpu():
        sys.exit(f"{why_no_gpu()}; to sweep the host path, pass --on numpy")
    for seed in seeds:
        tally[0] = seed
        is_legal, fault = run(seed, backend)
        tally[1:] = [count + more for count, more in zip(tally[1:], (1, is_legal, bool(fault)), strict=True)]
        if fault:
            print(fault, flush=True)
            try:
                backend.synchronise()
            except nvkern.Error:
                sys.exit(f"seed {seed} killed the CUDA context")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first case's seed; the others count on from it")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--on", choices=["torch", "cupy", "numpy", "torch-cpu"], default="torch")
    parser.add_argument("--seconds", type=float, default=300, help="the time after which a job counts as hung")
    args = parser.parse_args()
    if min(args.cases, args.jobs) < 1:
        parser.error("--cases and --jobs must be positive")

    # This process never starts the driver, so its children may be forked, and need not import anything again.
    context, start = multiprocessing.get_context("fork"), time.monotonic()
    seeds, jobs = range(args.first, args.first + args.cases), min(args.jobs, args.cases)
    tallies = [context.Array("q", 4, lock=False) for _ in range(jobs)]
    workers = [
        context.Process(target=work, args=(BACKENDS[args.on], seeds[job::jobs], tally), daemon=True)
        for job, tally in enumerate(tallies)
    ]
    for worker in workers:
        worker.start()
    for worker, tally in zip(workers, tallies, strict=True):
        worker.join(max(start + args.seconds - time.monotonic(), 0))
        if worker.exitcode != 0:
            print(f"a job {'ran out of time' if worker.is_alive() else 'ended'} at seed {tally[0]}")
            worker.kill()
    _, done, legal, faulty = np.sum([tally[:] for tally in tallies], axis=0)
    print(
        f"{done} of {args.cases} cases ran on {args.on} in {time.monotonic() - start:.0f} s: "
        f"{legal} legal, {done - legal} illegal, {faulty} faulty"
    )
    return int(faulty > 0 or done < args.cases)


if __name__ == "__main__":
    sys.exit(main())

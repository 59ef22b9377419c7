"""Compile kernels into the cache, so that no later call has to. It needs no GPU or driver."""

import argparse
import time

from nvkern.cli import selection
from nvkern.cli.terminal import count
from nvkern.runtime import cache, gpu
from nvkern.tuning import warmup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument(
        "--arch",
        action=selection.Several,
        parse=selection.listed,
        help=f"{', '.join(gpu.ARCHITECTURES)}; by default that of the recorded GPU, or else of this machine's",
    )
    parser.add_argument("--jobs", metavar="N", type=int, help="processes at once; by default one for each core")


def run(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    if args.jobs is not None and args.jobs < 1:
        raise ValueError(f"--jobs is {args.jobs}; expected 1 or more")
    chosen = None if selection.is_whole_format(args) else selection.chosen_calls(args)
    if chosen is None:
        programs = warmup.programs_of_ops(selection.ops(args), args.arch, args.jobs, args.format)
    else:
        programs = warmup.programs_of_calls(chosen, args.arch, args.jobs)
    compiled = warmup.compile_all(programs, args.jobs)
    archs = sorted({program.arch for program in programs})
    print(
        f"{count(len(programs), 'kernel')} for {', '.join(archs) or 'these calls'} in {cache.describe()}: "
        f"{compiled} compiled, {len(programs) - compiled} already there ({time.perf_counter() - start:.1f} s)"
    )

"""What `nvkern warmup` does: find every kernel that some calls or ops may come to need, and compile it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from nvkern.core import plan
from nvkern.core.plan import Op, Signature
from nvkern.core.strided_copy import STRIDED_COPY, variants_of
from nvkern.runtime import compiler, gpu_survey
from nvkern.runtime.compiler import Program
from nvkern.runtime.driver import why_no_gpu
from nvkern.runtime.errors import Error
from nvkern.runtime.gpu import TYPICAL, Gpu
from nvkern.runtime.parallel import compile_missing, run_all
from nvkern.runtime.sources import Variant
from nvkern.runtime.tracing import Paths
from nvkern.tuning import tokens, tuning_file
from nvkern.tuning.calls import Call

# Every count up to 8192. Past that a GPU is full at any tile size, and plans change rarely.
TOKEN_COUNTS = (
    *range(1, 8193),
    *((n << shift) + odd for shift in range(10, 17) for n in range(8, 16) for odd in (0, 1)),
)


def typical_gpus(arch: str) -> list[Gpu]:
    target = compiler.target_named("--arch", arch)
    model = next((each for each in TYPICAL.values() if each.level == target.level), TYPICAL["sm_100"])
    typical = dataclasses.replace(model, arch=target.arch, level=target.level)
    # sm_86 runs sm_80's cubins, with less shared memory.
    return [typical, Gpu("NVIDIA A10G", "sm_80", 80, 80, 101376)] if target.arch == "sm_80" else [typical]


def _targets(archs: Sequence[str], known: Iterable[Gpu | None]) -> list[Gpu]:
    """The GPUs to plan for. One that a file describes is a better guide than its architecture's typical one."""
    described = [each for each in dict.fromkeys(known) if each]
    if not archs:
        if not described and (reason := why_no_gpu()):
            raise ValueError(f"{reason}; name the architecture to compile for, as in --arch sm_90a")
        return described or list(gpu_survey.usable(gpu_survey.survey()))
    found = []
    for typical in map(typical_gpus, archs):
        found += [each for each in described if each.arch == typical[0].arch] or typical
    return list(dict.fromkeys(found))


def _tuned_gpus(ops: Iterable[Op], targets: Sequence[Gpu]) -> set[Gpu]:
    """Other GPUs of the targets' architectures. A call may be tuned on another than it was recorded on, or typed."""
    tuned = {entry.call.gpu for op in ops for entry in tuning_file.table().entries(op)}
    return {gpu for gpu in tuned if gpu and gpu not in targets and any(each.arch == gpu.arch for each in targets)}


def _programs_of(signatures: Iterable[Signature], target: Gpu) -> set[Program]:
    """The default plans' too, for a program that runs without the tuning file."""
    found: set[Variant] = set()
    for signature in signatures:
        with contextlib.suppress(ValueError):  # the call is not legal with so many tokens
            if not (checked := plan.check(signature)).is_empty:
                default = next(iter(signature.op.choose(checked.arguments, target)))
                for each in (default, tuning_file.tuned_plan(signature, checked, target) or default):
                    found.update(*(launch.variants for launch in each.launches))
    return {compiler.program_of(variant, target) for variant in found}


def _programs_at(signature: Signature, target: Gpu, counts: Sequence[int]) -> set[Program]:
    """It plans only the counts that no earlier plan serves."""
    found: set[Program] = set()
    plans: Paths[set[Program]] = Paths()
    for each in counts:
        if plans.replay([each])[0] is None:
            found |= plans.record(lambda traced: _programs_of(tokens.at_counts(signature, traced), target), [each])[0]
    return found


def sweep(sweeps: Iterable[tuple[Signature, Gpu, Sequence[int]]], jobs: int | None) -> set[Program]:
    """What each call needs on its GPU, as it is and at each of its token counts."""
    programs: set[Program] = set()
    tasks: dict[tuple, None] = {}
    for signature, target, counts in sweeps:
        programs |= _programs_of([signature], target)
        for family in tokens.at_counts(signature, [2]):  # calls that differ only in their count are swept once
            tasks[family, target, counts] = None
    return programs.union(*run_all(_programs_at, list(tasks), "Planning", jobs))


def _with_any_scalars(signature: Signature) -> Iterator[Signature]:
    """A scalar may change from call to call, and with it an option that mirrors it."""
    named = zip(signature.op.options.values(), signature.options, strict=True)
    for options in itertools.product(*((True, False) if option.mirrors else (value,) for option, value in named)):
        yield dataclasses.replace(signature, options=options)


def programs_of_calls(chosen: Sequence[Call], archs: Sequence[str], jobs: int | None = None) -> set[Program]:
    targets = _targets(archs, (call.gpu for call in chosen))
    targets += _tuned_gpus({call.signature.op for call in chosen}, targets)
    signatures = dict.fromkeys(each for call in chosen for each in _with_any_scalars(call.signature))
    # Any call may come to need a copy: the strides of one token do not show how several will lie.
    copies = {compiler.program_of(STRIDED_COPY, target) for target in targets}
    return copies | sweep(((signature, target, TOKEN_COUNTS) for signature in signatures for target in targets), jobs)


def programs_of_ops(
    ops: Sequence[Op], archs: Sequence[str], jobs: int | None = None, format: str | None = None
) -> set[Program]:
    targets = _targets(archs, ())
    sweeps = []
    for entry in (entry for op in ops for entry in tuning_file.table().entries(op) if entry.config is not None):
        signature, target = entry.call.signature, entry.call.gpu
        if target and any(each.arch == target.arch for each in targets):
            first, last = tuning_file.token_range(tokens.count(signature))
            sweeps.append((signature, target, tuple(each for each in TOKEN_COUNTS if first <= each <= last)))
    defaults = {
        compiler.program_of(each, target)
        for op in ops
        for target in targets
        for each in variants_of(op, target, format)
    }
    return defaults | sweep(sweeps, jobs)


def compile_all(programs: set[Program], jobs: int | None) -> int:
    """Returns how many of them the cache lacked."""
    if unknown := [arch for arch in sorted({program.arch for program in programs}) if not compiler.knows(arch)]:
        raise Error(f"{compiler.describe()} cannot compile for {unknown[0]}; check the name, or upgrade NVRTC")
    outcomes = compile_missing(programs, jobs)
    for fault in filter(None, outcomes):
        if isinstance(fault, OSError):
            raise Error(f"the cache cannot be written ({fault}); set NVKERN_CACHE_DIR to a folder that can")
        raise fault
    return len(outcomes)

"""CUDA source to cubin, by NVRTC and through the disk cache."""

import contextlib
import ctypes
import functools
import hashlib
import json
import locale
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda import pathfinder
from cuda.bindings import nvrtc

from nvkern.runtime import cache, cuda_headers, params, sources, user_source, wheels
from nvkern.runtime.errors import Error
from nvkern.runtime.exit_guard import delaying_exit
from nvkern.runtime.gpu import ARCHITECTURES, Gpu
from nvkern.runtime.gpu import describe as describe_gpu
from nvkern.runtime.sources import Variant

log = logging.getLogger("nvkern")

# GPUs that take the cubins of an earlier one, and so may be unknown to an NVRTC that can serve them.
_KINDRED_GPUS = ("sm_88", "sm_103", "sm_121")


@dataclass(frozen=True)
class Program:
    """All that decides a cubin, but for nvkern's headers and the compiler's version."""

    source: str
    file: str  # its name in the compiler's messages
    name: str
    options: tuple[str, ...]
    users_headers: tuple[user_source.Header, ...] = ()  # NVRTC will find them on disk
    probe: str = ""  # a second name expression, of which only the mangled name is wanted
    is_builtin: bool = False

    @property
    def arch(self) -> str:
        return self.options[0].partition("=")[2]


@dataclass(frozen=True)
class Cubin:
    image: bytes
    symbol: str  # the kernel's mangled name
    report: str  # what the compiler printed: registers, spills, warnings
    probe_symbol: str = ""


def target_options(gpu: Gpu) -> tuple[str, ...]:
    return (f"--gpu-architecture={gpu.arch}", f"-DNVKERN_LEVEL={gpu.level}", "--std=c++20", "--ptxas-options=-v")


@functools.cache
def _with_assertions(file: str) -> str:
    return sources.read(file) + params.assertions(file)


def program_of(variant: Variant, gpu: Gpu) -> Program:
    return Program(_with_assertions(variant.file), variant.file, variant.name, target_options(gpu), is_builtin=True)


def _prefer_cuda_12_wheel() -> None:
    """An earlier install may have left NVRTC 13 beside 12. The bindings take the newest, unless one is loaded."""
    for folder in sys.path:
        library = Path(folder, "nvidia", "cuda_nvrtc", "lib", "libnvrtc.so.12")
        if library.is_file():
            ctypes.CDLL(str(library))
            return


@functools.cache
def version() -> tuple[int, int]:
    if wheels.bindings_major() == 12:
        _prefer_cuda_12_wheel()
    try:
        with delaying_exit():
            _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise Error(f"NVRTC was not found; run: {wheels.install(wheels.bindings_major())}") from error
    return major, minor


def describe() -> str:
    """NVRTC's version and file. The file tells which of several installed copies the bindings use."""
    major, minor = version()
    return f"NVRTC {major}.{minor} ({pathfinder.load_nvidia_dynamic_lib('nvrtc').abs_path})"


def knows(arch: str) -> bool:
    version()
    with delaying_exit():
        return int(arch.removeprefix("sm_").removesuffix("a")) in _check(nvrtc.nvrtcGetSupportedArchs())


def target_named(label: str, arch: Any) -> Gpu:
    """A GPU that tells only what to compile for. `label` names the argument that `arch` came in."""
    spelling = r"(?:sm_?|compute_)?([0-9]{1,2})\.?([0-9])[af]?(?:\+ptx)?"
    if not (match := re.fullmatch(spelling, arch.strip().lower()) if isinstance(arch, str) else None):
        raise ValueError(f"{label} is {arch!r}; expected an architecture such as {', '.join(ARCHITECTURES)}")
    target = describe_gpu(f"{label} {arch}", int(match[1]), int(match[2]), 0, 0)
    if (name := f"sm_{match[1]}{match[2]}") not in _KINDRED_GPUS and not knows(name):
        raise Error(f"{describe()} cannot compile for {name}; check the name, or upgrade NVRTC")
    return target


def require_match(driver: tuple[int, int], gpu: Gpu) -> None:
    """A driver loads the cubins of any NVRTC up to its own major version, since no PTX is left for it to compile."""
    if version()[0] > driver[0]:
        fix = "update the driver" + (f", or {wheels.cure_for_cuda_12()}" if driver[0] == 12 else "")
        raise Error(f"{describe()} is too new for the driver, which supports CUDA {driver[0]}.{driver[1]}; {fix}")
    if not knows(gpu.arch):
        raise Error(
            f"{describe()} is too old for {gpu.name} ({gpu.arch}), whose driver supports CUDA {driver[0]}.{driver[1]}; "
            f"run: {wheels.install(min(driver[0], wheels.NEWEST_CUDA))}"
        )


def _headers(program: Program) -> dict[str, str]:
    return sources.includes(program.source) if program.is_builtin else user_source.own_headers(program.users_headers)


def cache_key(program: Program) -> str:
    texts = [program.source, _headers(program), [(each.name, each.digest) for each in program.users_headers]]
    parts = [*texts, program.name, program.probe, program.options, version()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:40]


def read_entry(key: str) -> tuple[dict[str, Any], bytes] | None:
    """A cache entry's facts and image."""
    if entry := cache.load(key):
        header, _, image = entry.partition(b"\n")
        return json.loads(header), image
    return None


def _read_cubin(program: Program) -> Cubin | None:
    if (entry := read_entry(cache_key(program))) is None:
        return None
    log.debug("cache hit for %s", program.name)
    facts, image = entry
    return Cubin(image, facts["symbol"], facts["report"], facts["probe_symbol"])


def cached(program: Program) -> Cubin | None:
    with contextlib.suppress(OSError):
        return _read_cubin(program)
    return None


def build(program: Program) -> tuple[Cubin, OSError | None]:
    """Compile, whatever NVKERN_COMPILE says, and replace the cache's entry. Also returns why that failed, if it did."""
    start = time.perf_counter()
    cubin = run_nvrtc(program)
    log.info("compiled %s in %.2f s", program.name, time.perf_counter() - start)
    if any(header.has_changed() for header in program.users_headers):  # the key may not describe what was compiled
        return cubin, None
    facts = {"name": program.name, "arch": program.arch, "nvrtc": version()}
    facts |= {"symbol": cubin.symbol, "report": cubin.report, "probe_symbol": cubin.probe_symbol}
    return cubin, cache.store(cache_key(program), json.dumps(facts).encode() + b"\n" + cubin.image)


def miss_policy() -> str:
    policy = os.environ.get("NVKERN_COMPILE", "").strip().lower()
    if policy not in ("", "warn", "error"):
        raise ValueError(f"NVKERN_COMPILE is {policy!r}; expected warn or error, or leave it unset")
    return policy


def _report_miss(policy: str, finding: str) -> None:
    message = f"NVKERN_COMPILE={policy}: the cache {cache.describe()} {finding}"
    if policy == "error":
        raise Error(message)
    if policy:
        log.warning("%s", message)


def get_cubin(program: Program, *, use_cached: bool = True) -> Cubin:
    policy = miss_policy()
    try:
        if use_cached and (cubin := _read_cubin(program)):
            return cubin
    except OSError as error:
        log.info("could not read the cache: %s", error)
        _report_miss(policy, f"cannot be read ({error}); let this user read it, or set NVKERN_CACHE_DIR")
    else:
        users_cure = f'this program once without the variable, or the Kernel\'s compile("{program.arch}")'
        cure = f"nvkern warmup --arch {program.arch}" if program.is_builtin else users_cure
        wanted = f"{program.name} for {program.arch} and NVRTC {version()[0]}.{version()[1]}"
        _report_miss(policy, f"lacks {wanted}; to fill it, run: {cure}")
    return build(program)[0]


def get_cubins(programs: Sequence[Program]) -> list[Cubin]:
    """Each but the first has a thread of its own. A pool would refuse the work once the main thread has ended."""
    found: dict[Program, Cubin] = {}

    def attempt(program: Program) -> None:
        with contextlib.suppress(Exception):  # the calling thread will meet it again
            found[program] = get_cubin(program)

    with _callers_locale(), contextlib.ExitStack() as threads:
        for program in programs[1:]:
            thread = threading.Thread(target=attempt, args=(program,))
            with contextlib.suppress(RuntimeError):  # no more threads can start, so this one does the work
                thread.start()
                threads.callback(thread.join)
        found |= {program: get_cubin(program) for program in programs[:1]}
    return [found.get(program) or get_cubin(program) for program in programs]


@contextlib.contextmanager
def _callers_locale() -> Iterator[None]:
    """NVRTC before 12.6.2 resets it."""
    before = locale.setlocale(locale.LC_ALL)
    try:
        yield
    finally:
        if locale.setlocale(locale.LC_ALL) != before:
            locale.setlocale(locale.LC_ALL, before)


def _check(result: tuple) -> Any:
    if result[0]:
        raise Error(f"NVRTC failed with {nvrtc.nvrtcResult(result[0]).name}")
    return result[1] if len(result) > 1 else None


def _fetch(handle: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_check(get_size(handle)))
    _check(get(handle, buffer))
    return bytes(buffer)


def run_nvrtc(program: Program) -> Cubin:
    version()  # names the cure if NVRTC is missing
    with delaying_exit():
        return _compile(program)


def _users_options() -> list[str]:
    """Those that stay out of the key. On a hit in NVRTC's own cache, the report would lack the registers and spills."""
    return [f"-I{folder}" for folder in cuda_headers.folders(version()[0])] + ["--no-cache"] * (version() >= (12, 9))


def _compile(program: Program) -> Cubin:
    headers = _headers(program)
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    handle = _check(nvrtc.nvrtcCreateProgram(program.source.encode(), program.file.encode(), len(names), texts, names))
    expressions = [name.encode() for name in (program.name, program.probe) if name]
    try:
        for expression in expressions:
            _check(nvrtc.nvrtcAddNameExpression(handle, expression))
        options = [os.fsencode(each) for each in (*program.options, *(() if program.is_builtin else _users_options()))]
        with _callers_locale():
            (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        report = _fetch(handle, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = report.rstrip(b"\0").decode(errors="replace")
        if status:
            raise Error(f"NVRTC could not compile {program.name}:\n{text}{cuda_headers.cure(text, version())}")
        symbol, *probe = (_check(nvrtc.nvrtcGetLoweredName(handle, each)).decode() for each in expressions)
        return Cubin(_fetch(handle, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), symbol, text, *probe)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)

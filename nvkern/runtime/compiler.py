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

from cuda import bindings
from cuda.bindings import nvrtc

from nvkern.runtime import cache, sources
from nvkern.runtime.errors import Error
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.sources import Variant

log = logging.getLogger("nvkern")


@dataclass(frozen=True)
class Program:
    """All that decides a cubin, but for the headers and the compiler's version."""

    source: str
    file: str  # its name in the compiler's messages
    name: str
    options: tuple[str, ...]
    own_headers: tuple[str, ...] = ()  # the text of the user's headers that NVRTC will find on disk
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


def program_of(variant: Variant, gpu: Gpu) -> Program:
    return Program(sources.read(variant.file), variant.file, variant.name, target_options(gpu), is_builtin=True)


def _prefer_cuda_12_wheel() -> None:
    """The `cu12` extra installs NVRTC 12 beside 13. The bindings take the newest, unless one is already loaded."""
    for folder in sys.path:
        library = Path(folder, "nvidia", "cuda_nvrtc", "lib", "libnvrtc.so.12")
        if library.is_file():
            ctypes.CDLL(str(library))
            return


@functools.cache
def version() -> tuple[int, int]:
    if bindings.__version__.startswith("12."):
        _prefer_cuda_12_wheel()
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise Error("NVRTC was not found; run: pip install nvidia-cuda-nvrtc") from error
    return major, minor


def describe() -> str:
    """NVRTC's version and file. The file tells which of several installed copies the process has loaded."""
    major, minor = version()
    mapped = re.search(r"/.*/libnvrtc[^/\n-]*$", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE)
    return f"NVRTC {major}.{minor}" + (f" ({mapped[0]})" if mapped else "")


def knows(arch: str) -> bool:
    version()
    return int(arch.removeprefix("sm_").removesuffix("a")) in _check(nvrtc.nvrtcGetSupportedArchs())


def require_match(driver: tuple[int, int], gpu: Gpu) -> None:
    """A driver loads the cubins of any NVRTC up to its own major version, since no PTX is left for it to compile."""
    if version()[0] > driver[0]:
        fix = "update the driver" + ", or install nvkern's extra cu12" * (driver[0] == 12)
        raise Error(f"{describe()} is too new for the driver, which supports CUDA {driver[0]}.{driver[1]}; {fix}")
    if not knows(gpu.arch):
        raise Error(
            f"{describe()} is too old for {gpu.name} ({gpu.arch}), whose driver supports CUDA {driver[0]}.{driver[1]}; "
            "run: pip install --upgrade nvidia-cuda-nvrtc"
        )


def _headers(program: Program) -> dict[str, str]:
    return sources.includes("\n".join([program.source, *program.own_headers]))


def cache_key(program: Program) -> str:
    texts = [program.source, _headers(program), program.own_headers]
    parts = [*texts, program.name, program.probe, program.options, version()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:40]


def read_entry(key: str) -> tuple[dict[str, Any], bytes] | None:
    """A cache entry's facts and image."""
    if entry := cache.load(key):
        header, _, image = entry.partition(b"\n")
        return json.loads(header), image
    return None


def cached(program: Program) -> Cubin | None:
    if (entry := read_entry(cache_key(program))) is None:
        return None
    log.debug("cache hit for %s", program.name)
    facts, image = entry
    return Cubin(image, facts["symbol"], facts["report"], facts["probe_symbol"])


def build(program: Program) -> tuple[Cubin, OSError | None]:
    """Compile, whatever NVKERN_COMPILE says, and replace the cache's entry. Also returns why that failed, if it did."""
    start = time.perf_counter()
    cubin = run_nvrtc(program)
    log.info("compiled %s in %.2f s", program.name, time.perf_counter() - start)
    facts = {"name": program.name, "arch": program.arch, "nvrtc": version()}
    facts |= {"symbol": cubin.symbol, "report": cubin.report, "probe_symbol": cubin.probe_symbol}
    return cubin, cache.store(cache_key(program), json.dumps(facts).encode() + b"\n" + cubin.image)


def miss_policy() -> str:
    policy = os.environ.get("NVKERN_COMPILE", "").strip().lower()
    if policy not in ("", "warn", "error"):
        raise ValueError(f"NVKERN_COMPILE is {policy!r}; expected warn or error, or leave it unset")
    return policy


def get_cubin(program: Program, *, use_cached: bool = True) -> Cubin:
    policy = miss_policy()
    if use_cached and (cubin := cached(program)):
        return cubin
    if policy:
        cure = (
            f"nvkern warmup --arch {program.arch}" if program.is_builtin else "this program once without the variable"
        )
        message = (
            f"NVKERN_COMPILE={policy}: the cache {cache.folder()} lacks {program.name} for {program.arch} and "
            f"NVRTC {version()[0]}.{version()[1]}; to fill it, run: {cure}"
        )
        if policy == "error":
            raise Error(message)
        log.warning("%s", message)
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
    headers = _headers(program)
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    handle = _check(nvrtc.nvrtcCreateProgram(program.source.encode(), program.file.encode(), len(names), texts, names))
    expressions = [name.encode() for name in (program.name, program.probe) if name]
    try:
        for expression in expressions:
            _check(nvrtc.nvrtcAddNameExpression(handle, expression))
        options = [option.encode() for option in program.options]
        with _callers_locale():
            (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        report = _fetch(handle, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = report.rstrip(b"\0").decode(errors="replace")
        if status:
            raise Error(f"NVRTC could not compile {program.name}:\n{text}")
        symbol, *probe = (_check(nvrtc.nvrtcGetLoweredName(handle, each)).decode() for each in expressions)
        return Cubin(_fetch(handle, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), symbol, text, *probe)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)

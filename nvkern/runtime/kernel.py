"""A user's own CUDA source, through nvkern's compiler, cache, arrays, launch and tuning file."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from nvkern.core import checks
from nvkern.interop import general, streams
from nvkern.interop.arrays import adapter_of
from nvkern.interop.staging import stager_of
from nvkern.interop.view import HOST
from nvkern.runtime import arguments, compiler, files, user_source
from nvkern.runtime.device import Device, current_index, describe_gpu, get_device, open_devices
from nvkern.runtime.driver import why_no_gpu
from nvkern.runtime.gpu import TYPICAL, Gpu
from nvkern.runtime.kernel_launch import VALUES, Function, Geometry, Prototype, geometry_of, labels_of
from nvkern.runtime.kernel_repeats import Repeats
from nvkern.runtime.resources import Resources, resources_of
from nvkern.tuning import kernel_tuner, tuning_file

log = logging.getLogger("nvkern")

KERNELS: dict[str, "Kernel"] = {}  # by digest, which is how a framework's compiled program names one

T = TypeVar("T", bound=Mapping[str, Any])


class Kernel:
    """A `__global__` function of `source`, which is CUDA text or a `Path`. It is compiled at first use, and cached.

    `name` may be a template instance, such as "scale<256>". `options` go to NVRTC. The source may include its own
    headers, from beside it or from a folder given by -I; those of kernels_src/include, such as "base.cuh"; and
    NVIDIA's, such as <cuda_bf16.h>. Arrays must be contiguous, unless `strided=True` says that the kernel is told their
    strides.
    """

    def __init__(
        self, source: str | os.PathLike[str], name: str, *, options: Iterable[str] = (), strided: bool = False
    ) -> None:
        if isinstance(source, os.PathLike):
            self._file, self._source = os.path.abspath(source), user_source.read(Path(source))
        elif isinstance(source, str):
            self._file, self._source = "<source>", source.removeprefix("\ufeff")
        else:
            raise TypeError(f"source is a {type(source).__name__}; expected CUDA text or a pathlib.Path")
        if re.fullmatch(r"[^\n;{}]+\.cuh?", self._source):
            raise ValueError(f"source is the text {self._source!r}; to name a file, pass a pathlib.Path")
        if "\0" in self._source:
            raise ValueError("source holds a zero byte, as UTF-16 does; save it as UTF-8")
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"name is {name!r}; expected the name of a __global__ function")
        self._name = name
        self._options = _checked_options(options)
        self._strided = checks.flag("strided", strided)
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_prototypes", "_functions", "_repeats"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_strided": False} | state)
        self._start()

    def _start(self) -> None:
        self._prototypes: dict[Gpu, Prototype] = {}
        self._functions: dict[tuple[Device, Gpu, int | None], Function] = {}
        self._repeats: dict[tuple[type, ...], Repeats] = {}
        self._source_digest = _digest_of(self._source, self._options)  # with no path, so a tuning file can move
        # The same text may include other headers in another folder.
        self._digest = _digest_of(os.path.dirname(self._file), self._source_digest, self._name, self._strided)
        KERNELS[self._digest] = self

    def __call__(
        self,
        *args: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared_bytes: int = 0,
        cluster: int | Sequence[int] | None = None,
        pdl: bool = False,
        stream: Any = None,
    ) -> None:
        """Launch it on the arrays' GPU, on `stream` or else the current stream of the first array's framework.

        An array passes its address, and None a null pointer. A NumPy scalar passes as typed; a Python number takes its
        parameter's type. With `pdl=True` the kernel must call `griddep_wait()` before it touches any array. Arguments
        that do not match the parameters raise `ValueError` before the launch.
        """
        launch(self, args, (grid, block, shared_bytes, cluster, pdl), stream)

    def compile(self, arch: str | None = None) -> Resources:
        """Put its cubin into the cache, and give its registers and spills.

        `arch` is such as "sm_90a", and then no GPU is needed. By default it is that of the current GPU.
        """
        if arch is None and (reason := why_no_gpu()):
            raise ValueError(f'arch is None ({reason}); name the architecture, as in compile("sm_90a")')
        gpu = _current_gpu() if arch is None else compiler.target_named("arch", arch)
        if not (cubin := compiler.cached(program := self._program(gpu))):
            cubin, error = compiler.build(program)
            if error and files.cache_folder():
                log.warning("%s was compiled, but not cached: %s", self._name, error)
        return resources_of(cubin, gpu.arch)

    def tune(
        self, *args: Any, key: str | int, candidates: Mapping[str, T], check: Callable[..., Any], again: bool = False
    ) -> T:
        """Time the candidates on `args`, save the name of the fastest right one under `key`, and return that one.

        A candidate is a dict of a call's keywords, such as {"grid": 8, "block": 256}. Each runs on copies of the arrays
        that the kernel may write, so none of yours changes. `check` is given those copies, in order, as NumPy arrays,
        and returns whether they are right. If the tuning file has the answer, nothing is timed unless `again` is set.
        """
        key, geometries = kernel_tuner.checked_key(key), kernel_tuner.geometries_of(candidates)
        if not callable(check):
            raise TypeError(f"check is a {type(check).__name__}; expected a function of the arrays that are written")
        again, arrays = checks.flag("again", again), _arrays_of(args)
        device = get_device(self._device_of(arrays))
        place = self._place(key, device.gpu)
        name = None if again else tuning_file.table().launch_for(place)
        if name is None or name not in candidates:
            function = self._load(device)
            function.prototype.require_count(args)
            name = kernel_tuner.tune(function, args, arrays, place, geometries, check)
        return candidates[name]

    def tuned(self, key: str | int, candidates: Mapping[str, T]) -> T:
        """The candidate that `tune` saved under `key` for the current GPU, or else the first. It times nothing."""
        kernel_tuner.require_candidates(candidates)
        name = tuned_name(self._digest, kernel_tuner.checked_key(key))
        return candidates[name if name is not None and name in candidates else next(iter(candidates))]

    def _place(self, key: str | int, gpu: Gpu) -> tuning_file.KernelPlace:
        return tuning_file.KernelPlace(self._name, self._source_digest, key, gpu)

    def _device_of(self, arrays: Sequence[Any]) -> int:
        if all(array is None for array in arrays):
            return current_index()
        if (index := streams.common_device(labels_of(self._name, arrays), arrays)) == HOST:
            raise ValueError(f"the arrays of {self._name} are on the host; a Kernel needs them on a GPU")
        return index

    def _launch_with_care(self, args: tuple, spelled: tuple, stream: Any) -> None:
        arrays = _arrays_of(args)
        if (stager := stager_of(arrays, stream)) and stager.launch:
            stager.launch(self, args, spelled, stream)
            return
        geometry = geometry_of(*spelled)
        if any(map(general.is_tracer, arrays)):
            raise TypeError(
                f"{self._name} was given a JAX tracer, which has no memory to write; "
                "call nvkern.jax.launch(kernel, ...), which returns the results"
            )
        device = get_device(self._device_of(arrays))
        function = self._load(device)
        prototype = function.prototype
        prototype.require_count(args)
        function.require_room(geometry)
        chosen = 0 if stream is None and all(array is None for array in arrays) else stream
        with streams.on_stream(device, labels_of(self._name, args), arrays, chosen, prototype.written) as (taken, on):
            # The stream may have chosen another context.
            self._load(device).launch(geometry, prototype.pack(args, taken.views), on)
        if stream is None and device.context_id() is None:
            self._remember(args, spelled, function, geometry)

    def _remember(self, args: tuple, spelled: tuple, function: Function, geometry: Geometry) -> None:
        adapters = {adapter_of(arg) for arg in args if not isinstance(arg, VALUES)}
        if len(adapters) != 1 or (adapter := adapters.pop()) is None or list in map(type, spelled):
            return
        if 0 in geometry.grid or (geometry.pdl and not function.device.captures_pdl):
            return
        repeats = self._repeats.get(types := tuple(map(type, args)))
        if repeats is None or (repeats.prototype, repeats.adapter) != (function.prototype, adapter):
            repeats = self._repeats[types] = Repeats(function.prototype, args, adapter)
        repeats.remember(args, spelled, function, geometry)

    def _program(self, gpu: Gpu) -> compiler.Program:
        return compiler.Program(
            f'#include "{user_source.OWN_PREFIX}{arguments.PROBE_HEADER}"\n#line 1\n{self._source}',
            self._file,
            self._name,
            compiler.target_options(gpu) + self._options,
            user_source.headers(self._source, Path(self._file).parent, self._options),
            arguments.probe_of(self._name),
        )

    def _prototype_in(self, probe_symbol: str) -> Prototype:
        return Prototype(self._name, tuple(arguments.parameters(probe_symbol)), self._strided)

    def _prototype(self) -> Prototype:
        """For a tracer, which has no device. With no GPU it can still give shapes, from Hopper's build."""
        if (gpu := TYPICAL["sm_90a"] if why_no_gpu() else _current_gpu()) not in self._prototypes:
            self._prototypes[gpu] = self._prototype_in(compiler.get_cubin(self._program(gpu)).probe_symbol)
        return self._prototypes[gpu]

    def _load(self, device: Device) -> Function:
        if (key := (device, device.gpu, device.context_id())) not in self._functions:
            with device.current():
                loaded = device.load(self._program(device.gpu))
            self._functions[key] = Function(self._prototype_in(loaded.probe_symbol), device, loaded)
        return self._functions[key]


def launch(kernel: Kernel, args: tuple, spelled: tuple, stream: Any) -> None:
    """`spelled` is the geometry as the caller gave it. torch.compile traces another function in this one's place."""
    repeats = kernel._repeats.get(tuple(map(type, args)))
    if repeats is None or stream is not None or not repeats.launch(args, spelled):
        kernel._launch_with_care(args, spelled, stream)


def tuned_name(digest: str, key: str | int) -> str | None:
    """To torch.compile, the result is a constant."""
    if why_no_gpu():
        return None
    return tuning_file.table().launch_for(KERNELS[digest]._place(key, _current_gpu()))


def _checked_options(options: Any) -> tuple[str, ...]:
    is_list = isinstance(options, Iterable) and not isinstance(options, str | Mapping)
    given = tuple(options) if is_list else ()
    if not is_list or not all(isinstance(option, str) for option in given):
        raise ValueError(f'options is {options!r}; expected a list of strings, such as ["-DTILE=64"]')
    for option in given:
        if re.search(r"\S\s+(-[DIU]\S|--[a-z]{3})", option):  # NVRTC would take the second for a part of the first
            raise ValueError(f"options has {option!r}, which is several options; make each an entry of the list")
    return given


def _current_gpu() -> Gpu:
    """It opens no context: a JAX process has none current, and may not be meant to touch the first GPU."""
    index = current_index()
    return next((device.gpu for device in open_devices() if device.index == index), None) or describe_gpu(index)


def _arrays_of(args: Sequence[Any]) -> list[Any]:
    return [None if isinstance(arg, VALUES) else arg for arg in args]


def _digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

"""One launch of a user's kernel: its geometry, and the bytes of its arguments."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nvkern.core import checks
from nvkern.interop.streams import about
from nvkern.interop.view import View
from nvkern.runtime.arguments import Parameter
from nvkern.runtime.device import Device, Loaded
from nvkern.runtime.driver import check, cuda
from nvkern.runtime.launch import MAX_GRID, Extent, make_config

VALUES = (int, float, complex, str, bytes, np.generic, type(None))  # any other argument is taken for an array
_MAX_BLOCK = (1024, 1024, 64)
_MAX_CLUSTER_BLOCKS = 8


class Geometry(NamedTuple):
    grid: Extent
    block: Extent
    shared_bytes: int
    cluster: Extent
    pdl: bool


def geometry_of(grid: Any, block: Any, shared_bytes: Any = 0, cluster: Any = None, pdl: Any = False) -> Geometry:
    """With the checks that hold on any GPU."""
    grids, blocks = _extent("grid", grid, 0, MAX_GRID), _extent("block", block, 1, _MAX_BLOCK)
    clusters = _extent("cluster", 1 if cluster is None else cluster, 1, (_MAX_CLUSTER_BLOCKS,) * 3)
    if math.prod(clusters) > _MAX_CLUSTER_BLOCKS or any(a % b for a, b in zip(grids, clusters, strict=True)):
        raise ValueError(
            f"cluster is {clusters}; it must divide grid {grids} and hold {_MAX_CLUSTER_BLOCKS} blocks at most"
        )
    return Geometry(grids, blocks, checks.integer("shared_bytes", shared_bytes, 0), clusters, checks.flag("pdl", pdl))


def _extent(name: str, value: Any, least: int, limits: Extent) -> Extent:
    sizes = list(value) if isinstance(value, tuple | list) else [value]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{name} is {value!r}; expected an integer, or a tuple of one to three")
    x, y, z = (checks.integer(name, size, least, most) for size, most in zip([*sizes, 1, 1], limits, strict=False))
    return x, y, z


def labels_of(name: str, args: Sequence[Any]) -> list[str]:
    return [f"argument {position} of {name}" for position in range(len(args))]


@dataclass(frozen=True)
class Prototype:
    """What a kernel takes."""

    name: str
    parameters: tuple[Parameter, ...]
    strided: bool

    @property
    def written(self) -> list[int]:
        return [position for position, parameter in enumerate(self.parameters) if parameter.may_write]

    def require_count(self, args: Sequence[Any]) -> None:
        if len(args) != len(self.parameters):
            raise ValueError(f"{self.name} takes {len(self.parameters)} arguments, but {len(args)} were given")

    def pack(self, args: Sequence[Any], views: Sequence[View | None]) -> list[bytes]:
        """Each argument's bytes. An array has a view."""
        packed = []
        for label, parameter, arg, view in zip(labels_of(self.name, args), self.parameters, args, views, strict=True):
            with about(label):
                if view is None:
                    packed.append(parameter.pack_value(arg))
                    continue
                packed.append(parameter.pack_address(view.address, view.layout.dtype, view.writable))
                if not (self.strided or view.layout.is_contiguous):
                    raise ValueError(
                        f"is not contiguous: it has shape {view.layout.shape} and strides {view.layout.strides}, and "
                        "only its address is passed; copy it, or make the Kernel with strided=True if it is told the "
                        "strides"
                    )
        return packed


@dataclass(frozen=True)
class Function:
    """A kernel, loaded into one context."""

    prototype: Prototype
    device: Device
    loaded: Loaded

    def require_room(self, geometry: Geometry) -> None:
        name, most_threads, gpu = self.prototype.name, self.loaded.most_threads, self.device.gpu
        if math.prod(geometry.block) > most_threads:
            raise ValueError(f"block is {geometry.block}; {name} takes at most {most_threads} threads a block")
        checks.integer("shared_bytes", geometry.shared_bytes, 0, self.loaded.most_shared_bytes)
        if geometry.cluster != (1, 1, 1) and not gpu.has_clusters:
            raise ValueError(f"cluster is {geometry.cluster}, but {gpu.name} has no clusters; they need sm_90 or later")

    def launch(self, geometry: Geometry, packed: Sequence[bytes], stream: int) -> None:
        """Its context is current."""
        if 0 not in geometry.grid:
            config = make_config(*geometry[:-1], geometry.pdl and self.device.allows_pdl(stream))
            config.hStream = stream
            pointers = (ctypes.c_char_p * len(packed))(*packed)
            launched = cuda.cuLaunchKernelEx(config, self.loaded.function, ctypes.addressof(pointers), 0)
            check(launched, f"launch {self.prototype.name}")

"""A user's kernel as a step of the primitive."""

import dataclasses
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from nvkern.interop import general
from nvkern.interop.streams import about
from nvkern.interop.view import HOST, View
from nvkern.jax import primitive
from nvkern.jax.arrays import as_operand, require_kept
from nvkern.jax.primitive import Lowered, Shape
from nvkern.runtime.device import Device
from nvkern.runtime.kernel import Kernel
from nvkern.runtime.kernel_launch import VALUES, Geometry, geometry_of, labels_of

_ALIGNED_ADDRESS = 256  # stands in for a buffer's, which XLA aligns


@dataclass(frozen=True, repr=False)
class KernelCall:
    kernel: Kernel
    geometry: Geometry
    packed: tuple[bytes, ...]  # each argument
    places: tuple[int, ...]  # the argument that each operand is, and then each result
    results: tuple[Shape, ...]

    def __repr__(self) -> str:
        return self.kernel._name

    @property
    def aliases(self) -> Mapping[int, int]:
        operands, results = self.places[: -len(self.results)], self.places[-len(self.results) :]
        return {operands.index(place): result for result, place in enumerate(results) if place in operands}

    def on_host(self) -> Lowered:
        raise ValueError(f"the arrays of {self.kernel._name} are on the host; a Kernel needs them on a GPU")

    def on_gpu(self, device: Device, fresh: tuple[bool, ...]) -> Lowered:
        function = self.kernel._load(device)
        function.require_room(self.geometry)

        def run(addresses: list[int], stream: int) -> None:
            packed = list(self.packed)
            for place, address in zip(self.places, addresses, strict=False):
                packed[place] = struct.pack("Q", address)
            function.launch(self.geometry, packed, stream)

        program = self.kernel._program(device.gpu)
        facts = self.kernel._digest, [each.digest for each in program.users_headers], dataclasses.astuple(device.gpu)
        return Lowered(run, repr([*facts, device.index, self.geometry, self.packed, self.places]))


def launch(
    kernel: Kernel,
    *args: Any,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    shared_bytes: int = 0,
    cluster: int | Sequence[int] | None = None,
    pdl: bool = False,
) -> Any:
    """Run an `nvkern.Kernel` in a JAX program. Returns the array that it writes, or a tuple of them, in order.

    For a pointer that is not to `const`, pass a `jax.ShapeDtypeStruct` if the kernel writes every element, and else an
    array, whose updated copy is returned. All else is as in a call of the kernel. Numbers are constants of the program.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel is a {type(kernel).__name__}; expected an nvkern.Kernel")
    geometry, prototype = geometry_of(grid, block, shared_bytes, cluster, pdl), kernel._prototype()
    prototype.require_count(args)
    operands: dict[int, Any] = {}
    results: dict[int, Shape] = {}
    views: list[View | None] = [None] * len(args)
    for place, (label, arg) in enumerate(zip(labels_of(prototype.name, args), args, strict=True)):
        if isinstance(arg, VALUES):
            continue
        parameter, is_blank = prototype.parameters[place], isinstance(arg, jax.ShapeDtypeStruct)
        with about(label):
            if not parameter.is_pointer:
                raise ValueError(
                    f"is an array; the kernel takes {parameter.type_name} there. Pass a Python number, "
                    "or declare a pointer to read a traced one"
                )
            if is_blank and not parameter.may_write:
                raise ValueError("is a ShapeDtypeStruct, which has no values, but the kernel only reads there")
            if is_blank:
                require_kept(arg.dtype)
            else:
                operands[place] = as_operand(arg)
            views[place] = View(_ALIGNED_ADDRESS, general.jax_layout(arg), HOST)
        if parameter.may_write:
            results[place] = tuple(arg.shape), arg.dtype
    packed = prototype.pack(args, views)
    if not results:
        raise ValueError(f"{prototype.name} is given no array to write, so XLA would drop the launch")
    if 0 in geometry.grid:
        made = [jnp.asarray(operands[at]) if at in operands else jnp.zeros(*shape) for at, shape in results.items()]
    else:
        step = KernelCall(kernel, geometry, tuple(packed), (*operands, *results), tuple(results.values()))
        made = primitive.bind(step, list(operands.values()))
    return made[0] if len(made) == 1 else tuple(made)

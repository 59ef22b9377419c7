"""nvkern's one JAX primitive: a list of steps, each a call of an op or of a user's kernel, as one XLA custom call.

Its values are its operands, and then each step's results. All are row-major. Plans are chosen, and kernels compiled
and loaded, when it is lowered, so the handler only launches.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from nvkern.interop.view import HOST
from nvkern.jax import ffi
from nvkern.jax.ffi import Runner
from nvkern.runtime.device import Device, get_device

NO_GRADIENT = (
    "nvkern's ops and kernels have no gradient; pass their inputs through jax.lax.stop_gradient, "
    "or give the calling function its own rule with jax.custom_vjp"
)

_LEAST_CAPTURED = 5  # XLA makes no CUDA graph of fewer kernels and calls: its xla_gpu_graph_min_graph_size

Shape = tuple[tuple[int, ...], Any]  # with a dtype


class Lowered(NamedTuple):
    run: Runner  # takes the addresses of the step's operands, of its results and of the scratch
    description: str  # differs whenever what it does may
    scratch_bytes: int = 0


class Step(Protocol):
    """It is hashable, and equal steps do the same."""

    @property
    def results(self) -> Sequence[Shape]: ...

    @property
    def aliases(self) -> Mapping[int, int]:
        """The operands that it updates, each with the result that shares its memory."""

    def on_host(self) -> Lowered: ...

    def on_gpu(self, device: Device, fresh: tuple[bool, ...]) -> Lowered:
        """`fresh` tells for each operand whether the preceding kernel may be the one that writes it."""


class Wired(NamedTuple):
    step: Step
    sources: tuple[int, ...]  # its operands' places among the primitive's values


PRIMITIVE = Primitive("nvkern")
PRIMITIVE.multiple_results = True


def bind(step: Step, operands: Sequence[Any]) -> list[Any]:
    return PRIMITIVE.bind(*operands, steps=(Wired(step, tuple(range(len(operands)))),))


def _abstract_eval(*operands: Any, steps: tuple[Wired, ...]) -> list[Any]:
    """Under shard_map, a result varies along each axis that one of its step's operands does."""
    values, whole = list(operands), NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())
    for step, sources in steps:
        varying = frozenset().union(*(values[source].manual_axis_type.varying for source in sources))
        kind = {"sharding": whole, "manual_axis_type": ManualAxisType(varying=varying)}
        values += [jax.core.ShapedArray(shape, dtype, **kind) for shape, dtype in step.results]
    return values[len(operands) :]


def _runner(steps: tuple[Wired, ...], lowered: Sequence[Lowered], operands: int) -> Runner:
    """The steps share one scratch, the last buffer: no kernel touches it before the preceding one has finished."""
    # Results are counted from the end, since the mark of `_empty_calls` may lie between them and the operands.
    parts, first = [], -1 - sum(len(step.results) for step, _ in steps)
    shift = first - operands
    for (step, sources), each in zip(steps, lowered, strict=True):
        places = [source if source < operands else source + shift for source in sources]
        parts.append((each.run, (*places, *range(first, first := first + len(step.results)), -1)))

    def run(addresses: list[int], stream: int) -> None:
        for run_step, places in parts:
            run_step([addresses[place] for place in places], stream)

    return run


def _in_context(device: Device, run: Runner) -> Runner:
    def run_in_context(addresses: list[int], stream: int) -> None:
        if device.is_current():
            return run(addresses, stream)
        with device.current(stream):
            return run(addresses, stream)

    return run_in_context


def _on_host(steps: tuple[Wired, ...], operands: int) -> tuple[list[Lowered], dict[int, Runner]]:
    lowered = [step.on_host() for step, _ in steps]
    return lowered, {HOST: _runner(steps, lowered, operands)}


def _gpu_indices() -> list[int]:
    """JAX has opened each already, and may run the program on any."""
    return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]


def _on_gpus(steps: tuple[Wired, ...], operands: int) -> tuple[list[Lowered], dict[int, Runner]]:
    """XLA orders its kernels as it likes, and may have only just sliced or copied any of the first step's operands."""
    wanted = [
        (step, tuple(position == 0 or source >= operands for source in sources))
        for position, (step, sources) in enumerate(steps)
    ]
    every, runners = [], {}
    for device in map(get_device, _gpu_indices()):
        with device.current(device.own_stream):
            made = {(step, fresh): step.on_gpu(device, fresh) for step, fresh in dict.fromkeys(wanted)}
        every += (lowered := [made[each] for each in wanted])
        runners[device.index] = _in_context(device, _runner(steps, lowered, operands))
    return every, runners


def _empty_calls(devices: Iterable[int], count: int) -> list[Any]:
    """So that joining steps cannot leave XLA too few calls to capture. Each needs the mark that the last one gives."""
    marks: list[Any] = []
    runners = dict.fromkeys(devices, lambda addresses, stream: None)
    for _ in range(count):
        marks = ffi.custom_call(repr([*runners]), runners, [jax.ShapeDtypeStruct((1,), jnp.uint8)], {}, marks)
    return marks


def _lower(platform: str, context: Any, *operands: Any, steps: tuple[Wired, ...]) -> Any:
    lowered, runners = (_on_host if platform == "cpu" else _on_gpus)(steps, len(operands))
    description = repr([len(operands), [sources for _, sources in steps], [each.description for each in lowered]])
    shapes = [shape for step, _ in steps for shape in step.results]
    shapes.append(((max(each.scratch_bytes for each in lowered),), jnp.uint8))
    results = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in shapes]
    first, sources = steps[0]  # only the first may update its operands, since a later one's could be in use
    aliases = {sources[operand]: result for operand, result in first.aliases.items()}

    def call(*arrays: Any) -> Any:
        marks = _empty_calls(runners, _LEAST_CAPTURED - 1 if len(steps) >= _LEAST_CAPTURED else 0)
        return ffi.custom_call(description, runners, results, aliases, (*arrays, *marks))[:-1]

    return mlir.lower_fun(call, multiple_results=True)(context, *operands)


def _refuse_gradient(*arguments: Any, **parameters: Any) -> NoReturn:
    raise NotImplementedError(NO_GRADIENT)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, steps: tuple[Wired, ...]) -> tuple[Any, list[int]]:
    """One call after another."""
    mapped = {place: jnp.moveaxis(operands[place], axis, 0) for place, axis in enumerate(axes) if axis is not None}
    results = jax.lax.map(lambda own: PRIMITIVE.bind(*(dict(enumerate(operands)) | own).values(), steps=steps), mapped)
    return results, [0] * len(results)


PRIMITIVE.def_impl(functools.partial(xla.apply_primitive, PRIMITIVE))
PRIMITIVE.def_abstract_eval(_abstract_eval)
for _platform in "cpu", "cuda":
    mlir.register_lowering(PRIMITIVE, functools.partial(_lower, _platform), platform=_platform)
ad.primitive_jvps[PRIMITIVE] = _refuse_gradient
batching.primitive_batchers[PRIMITIVE] = _batch

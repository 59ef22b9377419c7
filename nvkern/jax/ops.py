"""Every op as a step of the primitive, from its `Op` alone."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from nvkern.core import checks, dispatch, plan, preparation
from nvkern.core.formats import DType, round_up
from nvkern.core.plan import Op, Signature
from nvkern.core.strided_copy import with_copies
from nvkern.interop import general
from nvkern.interop.adapter import NO_PADDING
from nvkern.interop.streams import about
from nvkern.interop.view import HOST, Layout, View
from nvkern.jax import primitive
from nvkern.jax.arrays import as_operand
from nvkern.jax.primitive import Lowered, Shape
from nvkern.runtime.device import Device
from nvkern.tuning import calls

_SCRATCH_ALIGNMENT = 256
_ABOUT_STRIDES = re.compile(r"(\w+) has [^;]*\bstrides")


@dataclass(frozen=True, repr=False)
class OpCall:
    signature: Signature
    pdl: bool | None
    scalars: tuple = field(compare=False)
    spelled_scalars: str  # unlike the numbers, it tells 0.0 from -0.0
    outputs: tuple[Layout, ...]

    def __repr__(self) -> str:
        return self.signature.op.name

    @property
    def results(self) -> list[Shape]:
        return [(layout.shape, layout.dtype.numpy) for layout in self.outputs]

    @property
    def aliases(self) -> Mapping[int, int]:
        return {}

    def _describe(self, *more: Any) -> str:
        return repr([calls.encode(calls.Call(self.signature, self.pdl, None)), self.scalars, *more])

    def _spread(self, addresses: list[int]) -> list[int]:
        """With a zero in the place of each array that is None."""
        given = iter(addresses)
        return [next(given) if layout else 0 for layout in self.signature.arrays] + list(given)

    def on_host(self) -> Lowered:
        signature, layouts = self.signature, (*self.signature.arrays, *self.outputs)

        def run(addresses: list[int], stream: int) -> None:
            pairs = zip(self._spread(addresses), layouts, strict=False)
            arrays = tuple(layout and View(address, layout, HOST).as_numpy(None) for address, layout in pairs)
            inputs, out = arrays[: len(signature.arrays)], arrays[len(signature.arrays) :]
            dispatch.call(signature.op, inputs, signature.options, self.scalars, out if out[1:] else out[0], self.pdl)

        return Lowered(run, self._describe())

    def on_gpu(self, device: Device, fresh: tuple[bool, ...]) -> Lowered:
        signature, checked = self.signature, plan.check(self.signature)
        calls.record(calls.Call(signature, self.pdl, device.gpu))
        chosen = with_copies(preparation.select_plan(signature, checked, device.gpu), signature, checked)
        present = itertools.compress(signature.op.arrays, signature.arrays)
        # A GEMM may load its weight before it waits for the preceding kernel, but never what grows with the tokens.
        if set(itertools.compress(present, fresh)) - set(signature.op.token_axes):
            first, *rest = chosen.launches
            chosen = dataclasses.replace(chosen, launches=[dataclasses.replace(first, allows_pdl=False), *rest])
        launchers = preparation.launchers_of(signature.op, chosen, device, self.pdl)
        sizes = (round_up(each.size * each.dtype.itemsize, _SCRATCH_ALIGNMENT) for each in chosen.scratch.values())
        *offsets, scratch_bytes = itertools.accumulate(sizes, initial=0)

        def run(addresses: list[int], stream: int) -> None:
            *values, scratch = self._spread(addresses)
            values += [scratch + offset for offset in offsets]
            values += self.scalars
            for launcher in launchers:
                launcher(values, stream)

        return Lowered(run, self._describe(device.index, device.gpu, chosen), scratch_bytes)


def takes(arrays: Sequence[Any], stream: Any) -> bool:
    """A call with a tracer; or one on JAX's arrays alone, which XLA then runs at once."""
    present = [general.producer_of(array) for array in arrays if array is not None]
    if any(isinstance(array, jax.core.Tracer) for array in present):
        return True
    return stream is None and {isinstance(array, jax.Array) for array in present} == {True}


def call(op: Op, arrays: tuple, options: tuple, scalars: tuple, out: Any, pdl: Any, stream: Any) -> Any:
    if out is not None:
        raise ValueError("out is read-only, as every JAX array is; use the op's form that returns its result")
    if stream is not None:
        raise ValueError("stream was given, but a JAX program runs on XLA's stream; leave it out")
    pdl = None if pdl is None else checks.flag("pdl", pdl)
    operands, layouts = {}, {}
    for name, array in zip(op.arrays, arrays, strict=True):
        if array is not None:
            with about(name):
                operands[name] = as_operand(general.producer_of(array))
                layouts[name] = general.jax_layout(array)
    is_traced = any(isinstance(each, jax.core.Tracer) for each in operands.values())
    signature, outputs, turned = _checked(op, tuple(map(layouts.get, op.arrays)), options, is_traced)
    if any(layout.is_padded for layout in outputs):
        raise ValueError(NO_PADDING)

    step = OpCall(signature, pdl, scalars, repr(scalars), outputs)
    if all(layout.size == 0 for layout in outputs):  # such a call has no plan
        first = next(iter(operands.values()))  # it gives the device, and the axes that vary under shard_map
        results = [jnp.zeros_like(first, dtype, shape) for shape, dtype in step.results]
    else:
        operands |= {name: operands[name].swapaxes(-1, -2) for name in sorted(turned)}
        results = primitive.bind(step, list(operands.values()))
    return results[0] if len(results) == 1 else tuple(results)


@functools.lru_cache(maxsize=1024)
def _checked(op: Op, layouts: tuple, options: tuple, is_traced: bool) -> tuple[Signature, tuple[Layout, ...], set[str]]:
    """The call, its outputs, and the arrays that have to lie column-major.

    A tracer has no strides, so it gets those that the op asks for: an op's error starts with the argument's name. Such
    an array is passed as its transpose, and XLA cancels that against the `.T` which the caller wrote.
    """
    named, turned = dict(zip(op.arrays, layouts, strict=True)), set[str]()
    while True:
        try:
            signature = Signature(op, tuple(named.values()), options)
            return signature, plan.check(signature).outputs, turned
        except ValueError as error:
            name = found[1] if (found := _ABOUT_STRIDES.match(str(error))) else ""
            if not is_traced or name in turned or not _can_turn(named.get(name)):
                raise
        turned.add(name)
        layout = named[name]
        columns = Layout.dense(layout.transposed.shape, layout.dtype).transposed
        named[name] = View.of(0, columns.shape, columns.strides, columns.dtype, HOST).layout


def _can_turn(layout: Layout | None) -> bool:
    """The pairs of an FP4 array lie along its last axis."""
    return layout is not None and len(layout.shape) > 1 and layout.is_contiguous and layout.dtype is not DType.FP4

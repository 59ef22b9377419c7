"""The four steps of a call, written once: view, plan, allocate, run.

A repeated call finds its `Prepared` through `repeats`, and goes straight to `Prepared.launch`.
So does a new token count that a known plan serves. All that is rare takes `_call_with_care`: a call that needs a new
plan, a DLPack producer, a host array, an explicit stream, another device or context.
"""

from typing import Any

from nvkern.core import checks
from nvkern.core.plan import Op
from nvkern.core.preparation import labels_of
from nvkern.core.repeats import look_up, prepare, recognise
from nvkern.interop.arrays import ADDRESSES
from nvkern.interop.staging import stager_of
from nvkern.interop.streams import common_device, note_writes, on_stream, take
from nvkern.interop.view import HOST
from nvkern.runtime.device import get_device


def call(
    op: Op,
    arrays: tuple,
    options: tuple = (),
    scalars: tuple = (),
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> Any:
    """Run `op`. Returns its output, or a tuple of them if it has several; `out` has the same form."""
    if out is None:
        given = arrays
    else:
        targets = (out,) if len(op.outputs) == 1 else _several(op, out)
        given = arrays + targets
    address_of = ADDRESSES.get(type(given[0]))
    prepared, values = (
        recognise(op, given, options, pdl, address_of) if address_of else look_up(op, given, options, pdl)
    )
    if (
        prepared is None
        or stream is not None
        or (prepared.tracks_gradients and prepared.tracks_gradients())
        or (prepared.is_watched and prepared.is_watched())
        or not prepared.device.is_current()
    ):
        if stager := stager_of(given, stream):
            return stager.call(op, arrays, options, scalars, out, pdl, stream)
        results = _call_with_care(op, given, options, scalars, pdl, stream)
    else:
        results = prepared.launch(values, scalars, prepared.adapter.current_stream(prepared.device_index))
        if out is not None and prepared.note_writes:
            prepared.note_writes(targets)
    if out is not None:
        return out
    return results[0] if len(results) == 1 else tuple(results)


def _several(op: Op, out: Any) -> tuple:
    if not isinstance(out, tuple | list) or len(out) != len(op.outputs) or any(each is None for each in out):
        raise ValueError(f"out must be a tuple of {len(op.outputs)} arrays: ({', '.join(op.outputs)})")
    return tuple(out)


def _call_with_care(op: Op, given: tuple, options: tuple, scalars: tuple, pdl: Any, stream: Any) -> list[Any]:
    pdl = None if pdl is None else checks.flag("pdl", pdl)
    labels, written = labels_of(op), range(len(op.arrays), len(given))
    index = common_device(labels, given)
    if index == HOST:
        if stream is not None:
            raise ValueError("stream was given, but the arrays are on the host; leave it out")
        operands = take(labels, given, None)
        prepared = prepare(op, operands, options, pdl)
        results = prepared.run_reference(operands.views, scalars)
        note_writes(given, written)
        return prepared.adapter.finish(results, operands.arrays, None)

    device = get_device(index)
    with on_stream(device, labels, given, stream, written, wait=op.loads_weights) as (operands, handle):
        prepared = prepare(op, operands, options, pdl, device.context_id())
        return prepared.adapter.finish(prepared.launch(operands.addresses, scalars, handle), operands.arrays, handle)

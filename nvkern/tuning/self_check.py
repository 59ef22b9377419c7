"""What `nvkern check` does with an op: run its sample call on a GPU and on the host, and compare the results."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nvkern.core import dispatch, plan, preparation
from nvkern.core.plan import Signature
from nvkern.interop.arrays import transposed
from nvkern.interop.general import Buffer
from nvkern.interop.view import Layout
from nvkern.runtime import compiler
from nvkern.runtime.compiler import Program
from nvkern.runtime.gpu import Gpu
from nvkern.tuning import comparison, operands, samples

Put = Callable[[np.ndarray, Layout], Any]  # makes a framework's array from a row-major one


def programs(name: str, gpu: Gpu) -> list[Program]:
    plans = [preparation.select_plan(signature, plan.check(signature), gpu) for signature, _ in samples.rehearse(name)]
    return [compiler.program_of(launch.variant, gpu) for each in plans for launch in each.launches]


def results(signature: Signature, scalars: tuple, put: Put = lambda values, layout: values) -> tuple:
    """Those of a sample call on the op's own random operands. Its arrays are row-major, or transposes of such."""

    def place(values: Any, layout: Layout) -> Any:
        if layout.is_contiguous:
            return put(np.ascontiguousarray(values), layout)
        return transposed(put(np.ascontiguousarray(values.swapaxes(-1, -2)), layout.transposed))

    pairs = zip(operands.values_of(signature), signature.arrays, strict=True)
    arrays = tuple(layout and place(values, layout) for values, layout in pairs)
    made = dispatch.call(signature.op, arrays=arrays, options=signature.options, scalars=scalars)
    return made if len(signature.op.outputs) > 1 else (made,)


def difference(name: str, index: int, format: str | None = None) -> str | None:
    """How the op's result on that GPU differs from the reference's, if it does."""
    for signature, scalars in samples.rehearse(name, format=format):
        buffers = results(signature, scalars, lambda values, layout: Buffer.from_numpy(values, layout, index))
        on_gpu = [buffer.to_numpy() for buffer in buffers]
        if found := comparison.difference(
            signature.op.outputs, on_gpu, results(signature, scalars), signature.tolerance
        ):
            return found
    return None

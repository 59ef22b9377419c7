"""The launches that make a row-major copy of each input that an op's kernels cannot read where it lies."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from nvkern.core.formats import DType, ceil_div
from nvkern.core.plan import Checked, Op, Plan, Signature
from nvkern.interop.arrays import adapter_of
from nvkern.interop.streams import on_stream
from nvkern.interop.view import HOST, Layout, View, row_major_strides
from nvkern.runtime.device import get_device
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch, make_launcher
from nvkern.runtime.params import Address, TensorMap
from nvkern.runtime.sources import Variant, variant

STRIDED_COPY = variant("strided_copy.cu", "strided_copy")
THREADS, TILE_BITS = 256, 11  # as in the kernel
_WIDEST_UNIT_BYTES = 8
_TRANSPOSED_COLUMN_BITS = 5  # a warp then writes one row of the tile, and reads half of a column


class Axis(NamedTuple):
    size: int
    source_stride: int
    destination_stride: int


def _axes(layout: Layout) -> tuple[int, list[Axis]]:
    """The widest unit that can move the array, in bytes, and the fewest axes that walk it in such units."""
    itemsize = layout.dtype.itemsize
    sizes, strides = [itemsize], [1]  # in bytes, and the innermost first
    for size, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if stride * itemsize == sizes[-1] * strides[-1]:
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            strides.append(stride * itemsize)
    unit_bytes = math.gcd(_WIDEST_UNIT_BYTES, layout.alignment, sizes[0], *strides[1:])
    sizes[0], strides[0] = sizes[0] // unit_bytes, unit_bytes
    axes = zip(sizes[::-1], strides[::-1], row_major_strides(sizes[::-1]), strict=True)
    return unit_bytes, [Axis(size, stride // unit_bytes, dense) for size, stride, dense in axes if size > 1]


def copy_launch(layout: Layout, source: str, destination: str) -> Launch:
    """For an array that is not empty. The destination must be aligned to 8 bytes."""
    unit_bytes, axes = _axes(layout)
    point = Axis(1, 0, 0)
    columns = axes.pop() if axes else point
    closer = [axis for axis in axes if 0 < abs(axis.source_stride) < abs(columns.source_stride)]
    if closer:
        rows = min(closer, key=lambda axis: abs(axis.source_stride))
        column_bits = max(_TRANSPOSED_COLUMN_BITS, TILE_BITS - (rows.size - 1).bit_length())
    else:
        rows, column_bits = max(axes, key=lambda axis: axis.size, default=point), TILE_BITS
    column_bits = min(column_bits, (columns.size - 1).bit_length())
    outer = [axis for axis in reversed(axes) if axis is not rows]

    tiles = ceil_div(columns.size, 1 << column_bits) * ceil_div(rows.size, 1 << (TILE_BITS - column_bits))
    params: dict[str, Any] = {
        "source": Address(source),
        "destination": Address(destination),
        "unit_bytes": unit_bytes,
        "column_bits": column_bits,
        "reads_down_columns": int(bool(closer)),
        "outer_count": len(outer),
        "columns": columns._asdict(),
        "rows": rows._asdict(),
        "outer": {},
    }
    for (group, member), axis in zip(itertools.product("abcdefgh", "abcd"), outer, strict=False):
        params["outer"].setdefault(group, {})[member] = axis._asdict()
    return Launch(STRIDED_COPY, (tiles * math.prod(axis.size for axis in outer), 1, 1), THREADS, params)


def variants_of(op: Op, gpu: Gpu, format: str | None = None) -> list[Variant]:
    """Every kernel that a call with a default plan may launch, whatever its arrays' layouts."""
    own = op.sample.variants(format, gpu) if format and op.sample and op.sample.variants else op.variants(gpu)
    return [*own, *[STRIDED_COPY] * any(name in op.rules for name in op.arrays)]


def _redirected(value: Any, copies: Mapping[str, str]) -> Any:
    if isinstance(value, Launch):
        fallback = tuple(_redirected(each, copies) for each in value.fallback)
        return dataclasses.replace(value, params=_redirected(value.params, copies), fallback=fallback)
    if isinstance(value, Mapping):
        return {name: _redirected(member, copies) for name, member in value.items()}
    if isinstance(value, TensorMap):
        return dataclasses.replace(value, data=_redirected(value.data, copies))
    if isinstance(value, Address) and value.array in copies:
        return dataclasses.replace(value, array=copies[value.array])
    return value


def with_copies(chosen: Plan, signature: Signature, checked: Checked) -> Plan:
    """The plan, with the inputs that `checked` wants copied going into its scratch first."""
    named = [(signature.op.arrays[position], signature.arrays[position]) for position in checked.copied]
    layouts = {name: layout for name, layout in named if layout and layout.size}
    if not layouts:
        return chosen
    copies = {name: f"copy of {name}" for name in layouts}
    scratch = {copies[name]: Layout.dense((x.size * x.dtype.itemsize,), DType.UINT8) for name, x in layouts.items()}
    first, *rest = (_redirected(each, copies) for each in chosen.launches)
    # A kernel may load a constant operand before its wait, and a copy of one is not constant.
    first = dataclasses.replace(first, allows_pdl=False)
    launches = [*(copy_launch(layout, name, copies[name]) for name, layout in layouts.items()), first, *rest]
    return dataclasses.replace(chosen, launches=launches, scratch={**chosen.scratch, **scratch})


def contiguous_copy(array: Any) -> Any:
    """A row-major copy of a NumPy, CuPy or torch array that is not empty, made on its framework's current stream."""
    adapter = adapter_of(array)
    assert adapter is not None
    view = adapter.view(array)
    dense = Layout.dense(view.layout.shape, view.layout.dtype)
    if view.device == HOST:
        copy, address = adapter.allocator(dense, HOST)()
        View(address, dense, HOST).as_numpy(None)[...] = view.as_numpy(None)
        return copy
    device = get_device(view.device)
    with on_stream(device, ["array"], [array], None, ()) as (_, handle):
        copy, address = adapter.allocator(dense, view.device)()
        launch = copy_launch(view.layout, "array", "copy")
        make_launcher(launch, device, ["array", "copy"], False)([view.address, address], handle)
    return copy

"""The ops that pack and unpack a weight.

A product reads a packed weight before the preceding kernel has finished. So each op that writes one ends with FENCE, an
empty launch without PDL, which starts only when the write is complete.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nvkern.core import checks, sampling
from nvkern.core.formats import DType
from nvkern.core.plan import CONTIGUOUS, Arguments, Op, Option, Plan, Rows
from nvkern.interop.view import Layout
from nvkern.reference import packing as reference
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import Address
from nvkern.runtime.sources import Variant, variant
from nvkern.weights.description import CELL_BYTES, LAYOUT_VERSION, OPTIONS, STRIP_ROWS, Description
from nvkern.weights.formats import FORMATS
from nvkern.weights.products import Places

COPY_KERNEL = variant("copy.cu", "copy")
FENCE = Launch(COPY_KERNEL, (1, 1, 1), 32, {}, allows_pdl=False)
BUFFER = Rows(axes=None, alignment=16)
_TYPES = {DType.FP32: 0, DType.BF16: 1, DType.FP16: 2}  # as in weights/pack.cu, where every other is a byte


class _DataRows(Rows):
    """A stack's matrices may lie any distance apart, so that a slice of each is not copied."""

    def fits(self, layout: Layout) -> bool:
        if layout.size == 0 or not layout.shape:
            return True
        *outer, inner = layout.strides
        return inner == 1 and all(each % self.alignment == 0 for each in (layout.alignment, *outer))


class _AnyStrides(Rows):
    def fits(self, layout: Layout) -> bool:
        return True


def kernel(format: str, unpacks: bool) -> Variant:
    return variant("weights/pack.cu", "pack_weight", FORMATS[format].trait, unpacks)


def plain(array: str, layout: Layout, stack: tuple[int, ...] = ()) -> dict[str, Any]:
    """The kernel's `Plain`. An axis that the array lacks, or has only once, stands for all its rows or columns."""
    steps = [
        layout.dtype.itemsize * (size > 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True)
    ]
    strides = zip(("matrix_stride", "row_stride", "column_stride")[1 - len(stack) :], steps, strict=False)
    return {"data": Address(array), "type": _TYPES.get(layout.dtype, len(_TYPES)), **dict(strides)}


def launch(weight: Description, places: Places, unpacks: bool, more: Mapping[str, Any]) -> Launch:
    """`more` has the plain arrays, among other members of the kernel's `Params`."""
    w, (strip_stride, record_stride) = weight, weight.record_strides
    params = {
        "codes": places.codes,
        "records": places.codes + (w.offsets.records if w.sizes.records else CELL_BYTES),
        "factors": places.factors,
        "factor_stride": places.factor_stride_bytes // 4,
        "strip_stride": strip_stride,
        "record_stride": record_stride,
        "block_rows_log2": w.block_rows.bit_length() - 1,
        "top_bias": w.kind.top_bias,
    }
    sizes = "strip_bytes", "n", "k", "matrix_strips", "blocks", "record_blocks", "record_rows"
    params |= {name: getattr(w, name) for name in sizes}
    return Launch(kernel(w.format, unpacks), (w.strips, 1, 1), 32 * STRIP_ROWS, {**params, **more})


def _plain_params(weight: Description, a: Arguments) -> dict[str, Any]:
    kind = weight.kind
    members = {"data": "data", "scale" if kind.has_blocks else "row_scale": "scale"}
    if kind.has_zeros or kind.has_second_scale:
        members["zeros" if kind.has_zeros else "row_scale"] = "extra"
    params = {member: plain(array, getattr(a, array), weight.stack) for member, array in members.items()}
    return params | {"row_scales": Address("packed", weight.offsets.row_scales)}


def _random(weight: Description, layouts: tuple, generator: "np.random.Generator") -> tuple:
    """Plain arrays of these layouts, whose values are of the order of 1. The bytes of e4m3 codes are never NaN."""
    draws = sampling.ordinary, sampling.scales, sampling.scales if weight.kind.has_second_scale else _zero_points
    return tuple(
        draw(dataclasses.replace(layout, dtype=true.dtype), generator).view(layout.dtype.numpy) if true.size else None
        for draw, layout, true in zip(draws, layouts, weight.plain_layouts, strict=True)
    )


def _zero_points(layout: Layout, generator: "np.random.Generator") -> np.ndarray:
    return sampling.ordinary(layout, generator) & 15


def random_buffer(weight: Description, generator: "np.random.Generator") -> np.ndarray:
    """Its scales have four significant bits, as its codes do. So a kernel that rounds their products changes none."""
    data, scale, extra = _random(weight, weight.plain_layouts, generator)
    if scale.itemsize > 1:
        fraction, exponent = np.frexp(scale.astype(np.float32))
        scale = np.ldexp(np.rint(16 * fraction), exponent - 4).astype(scale.dtype)
    return reference.pack(weight, data, scale, extra, generator.permutation(weight.k) if weight.has_order else None)


def _given(a: Arguments) -> Description:
    return Description.of_arrays(a.format, a.group_size, a.data, a.scale, a.extra, a.order is not None)


def _infer_pack(a: Arguments) -> tuple[Layout]:
    weight = _given(a)
    if a.order:
        checks.require_dtype("order", a.order, DType.INT32)
        checks.require_shape("order", a.order, (weight.k,))
    return (weight.buffer,)


def _choose_pack(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    weight = _given(a)
    offsets, params = weight.offsets, _plain_params(weight, a)
    for name, start, size, end in zip(offsets._fields, offsets, weight.sizes, offsets[1:], strict=False):
        params[f"after_{name}"] = {"start": Address("packed", start + size), "bytes": end - start - size}
    if a.order:
        params |= {"given_order": Address("order"), "order": Address("packed", offsets.order)}
    yield Plan({}, [launch(weight, Places.of("packed", weight), False, params), FENCE], pdl=False)


def _pack_reference(a: Arguments) -> tuple[np.ndarray]:
    data, scale, extra = (
        None if each is None else Layout.dense(each.shape, DType(each.dtype.name))
        for each in (a.data, a.scale, a.extra)
    )
    assert data and scale
    weight = Description.of_arrays(a.format, a.group_size, data, scale, extra, a.order is not None)
    return (reference.pack(weight, a.data, a.scale, a.extra, a.order),)


def _pack_operands(a: Arguments, generator: "np.random.Generator") -> dict[str, np.ndarray]:
    weight = _given(a)
    made = dict(zip(("data", "scale", "extra"), _random(weight, (a.data, a.scale, a.extra), generator), strict=True))
    return made | {"order": generator.permutation(weight.k).astype(np.int32)}


def unpack_options(weight: Description) -> tuple:
    named = dict(zip(OPTIONS, weight.options, strict=True), scale_dtype=weight.scale_dtype.value)
    return *named.values(), weight.by_rows


def _wanted(a: Arguments) -> Description:
    return dataclasses.replace(Description.of_options(a), by_rows=bool(a.by_rows))


def _infer_unpack(a: Arguments) -> tuple[Layout, ...]:
    weight = _wanted(a)
    weight.check_buffer("packed", a.packed)
    return weight.plain_layouts


def _choose_unpack(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    weight = _wanted(a)
    yield Plan({}, [launch(weight, Places.of("packed", weight), True, _plain_params(weight, a))], pdl=False)


# `extra` is the zero points, or the second scale.
PACK_WEIGHT = Op(
    name="pack_weight",
    arrays=("data", "scale", "extra", "order"),
    optional=("extra", "order"),
    options={"format": Option(str), "group_size": Option(int)},
    outputs=("packed",),
    rules={"data": _DataRows(alignment=16), "order": CONTIGUOUS, "packed": BUFFER},
    loads_weights=True,
    layout_version=LAYOUT_VERSION,
    infer=_infer_pack,
    choose=_choose_pack,
    reference=_pack_reference,
    variants=lambda gpu: [COPY_KERNEL, *dict.fromkeys(kernel(format, False) for format in FORMATS)],
    operands=_pack_operands,
    public_name="linear",
)

UNPACK_WEIGHT = Op(
    name="unpack_weight",
    arrays=("packed",),
    options={**OPTIONS, "by_rows": Option(bool)},
    outputs=("data", "scale", "extra"),
    rules={"packed": BUFFER, "data": _DataRows(alignment=16), "scale": _AnyStrides(), "extra": _AnyStrides()},
    loads_weights=True,
    layout_version=LAYOUT_VERSION,
    infer=_infer_unpack,
    choose=_choose_unpack,
    reference=lambda a: reference.unpack(_wanted(a), reference.regions_of(_wanted(a), a.packed)),
    variants=lambda gpu: dict.fromkeys(kernel(format, True) for format in FORMATS),
    operands=lambda a, generator: {"packed": random_buffer(_wanted(a), generator)},
    public_name="linear",
)

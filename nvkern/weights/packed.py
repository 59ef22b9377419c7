"""A quantised weight in the layout that the GEMM kernels read."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from nvkern.core import checks
from nvkern.core.dispatch import call
from nvkern.core.formats import DType
from nvkern.interop.arrays import adapter_of, allocate_beside
from nvkern.interop.general import Buffer, is_jax
from nvkern.interop.staging import stager_of
from nvkern.interop.streams import common_device
from nvkern.interop.view import HOST
from nvkern.migrations import PACKED_WEIGHT
from nvkern.reference.pieces import blocks_in
from nvkern.weights import arrays
from nvkern.weights.checksums import checksum, require_as_saved
from nvkern.weights.description import Description
from nvkern.weights.packing import PACK_WEIGHT, UNPACK_WEIGHT, unpack_options

_LABELS = "data", "scale", "scale[1]"


class PackedWeight:
    """A quantised `[N, K]` weight, or a stack `[E, N, K]`, packed for `linear` into one buffer of its own.

    `data`, `scale`, `format` and `group_size` are as `quantize` gives and takes them, with scales that are not
    swizzled. K is a multiple of 32. The FP8 formats' scales may be fp32, bf16, fp16 or e8m0, and NVFP4's second scale
    may be one for each row, `[N, 1]`.

    `order`, int32 `[K]`, says that stored column j multiplies `x[..., order[j]]`. It must be a permutation.
    """

    def __init__(
        self,
        data: Any,
        scale: Any,
        format: str,
        *,
        group_size: int | None = None,
        order: Any = None,
        stream: Any = None,
    ) -> None:
        plain = _plain_arrays(data, scale)
        group_size = None if group_size is None else checks.integer("group_size", group_size, 1)
        if not stager_of(plain, stream):
            common_device(_LABELS, plain)
        weight = _described(format, group_size, plain, order is not None)
        self._order = None if order is None else _permutation(order, weight.k, stream)
        self._buffer: Any = None
        # A DLPack producer's arrays may be immutable, so the buffer is nvkern's own. This makes arrays like them.
        is_producer = adapter_of(data) is None and hasattr(data, "__array_namespace__")
        self._from_dlpack = data.__array_namespace__().from_dlpack if is_producer else None
        self._pack(weight, plain, stream)

    def _pack(self, weight: Description, plain: tuple, stream: Any) -> None:
        """A buffer that is one of JAX's arrays cannot be written, so another takes its place."""
        options, buffer = (weight.format, weight.group_size), None if is_jax(self._buffer) else self._buffer
        if buffer is None and (stager := stager_of(plain, stream)):
            buffer = stager.call(PACK_WEIGHT, (*plain, self._order), options, (), None, None, stream)
        else:
            device = common_device(_LABELS, plain)
            if buffer is None:
                (buffer,) = allocate_beside(plain[0], [weight.buffer], device, stream)
            given = (*plain, arrays.on_device(self._order, device))
            call(PACK_WEIGHT, arrays=given, options=options, out=buffer, stream=stream)
        self._hold(buffer, weight)

    def _hold(self, buffer: Any, weight: Description) -> None:
        self._buffer, self._description = buffer, weight
        self._options = (*weight.options, None, False)  # those of the simplest call of `linear`

    @property
    def shape(self) -> tuple[int, ...]:
        return self._description.shape

    @property
    def format(self) -> str:
        return self._description.format

    @property
    def group_size(self) -> int | None:
        return self._description.group_size

    @property
    def nbytes(self) -> int:
        return self._description.buffer.size

    def unpack(self, *, stream: Any = None) -> tuple[Any, Any]:
        """`(data, scale)`, bit for bit, in the types and shapes that `quantize` gives. Scales keep their float type."""
        export = self._from_dlpack
        data, scale, *extra = (export(x) if export and isinstance(x, Buffer) else x for x in self._plain(stream))
        return data, [scale, *extra] if extra else scale

    def _plain(self, stream: Any) -> list[Any]:
        made = call(UNPACK_WEIGHT, arrays=(self._buffer,), options=unpack_options(self._description), stream=stream)
        return [each for each in made if 0 not in each.shape]

    def copy_(self, data: Any, scale: Any, *, stream: Any = None) -> Self:
        """Pack other values of the same shape into the same memory, so that a captured graph sees them."""
        plain, old = _plain_arrays(data, scale), self._description
        if not (is_jax(self._buffer) and stager_of(plain, stream)):
            common_device(("the weight", *_LABELS), (self._buffer, *plain))
        new = _described(old.format, old.group_size, plain, old.has_order)
        if new.shape != old.shape:
            raise ValueError(f"data holds a weight of shape {new.shape}; expected {old.shape}")
        if new.options != old.options:
            raise ValueError(f"scale has dtype {new.scale_dtype}; expected {old.scale_dtype}, as the weight has")
        self._pack(new, plain, stream)
        return self

    @staticmethod
    def concatenate(parts: Sequence["PackedWeight"], *, stream: Any = None) -> "PackedWeight":
        """A new weight with the parts' rows, one part after another, and no value changed. Stacks join each matrix.

        Scales that rows of different parts would have to share become scales by row: fp8_tensor gives fp8_row,
        fp8_128x128 gives fp8_1x128 unless each part but the last has whole blocks, and NVFP4's second is `[N, 1]`.
        """
        whole = _joined(parts)
        device = common_device([f"parts[{index}]" for index in range(len(parts))], [part._buffer for part in parts])
        data, scale, extra = allocate_beside(parts[0]._buffer, whole.plain_layouts, device, stream)
        has_extra, first_row = 0 not in extra.shape, 0
        for part in parts:
            piece = dataclasses.replace(part._description, scale_dtype=whole.scale_dtype, by_rows=whole.by_rows)
            rows = slice(first_row, first_row := first_row + piece.n)
            cuts = (data, rows), (scale, blocks_in(rows, whole.block_rows)), (extra, rows)
            out = [each if len(parts) == 1 or 0 in each.shape else arrays.rows_of(each, cut) for each, cut in cuts]
            call(UNPACK_WEIGHT, arrays=(part._buffer,), options=unpack_options(piece), out=out, stream=stream)
        format = (whole.by_rows and whole.kind.by_rows) or whole.format
        scale = [scale, extra] if has_extra else scale
        joined = PackedWeight(data, scale, format, group_size=whole.group_size, order=parts[0]._order, stream=stream)
        joined._from_dlpack = parts[0]._from_dlpack
        return joined

    def __getstate__(self) -> dict[str, Any]:
        """The plain arrays, since the packed layout may change in any release.

        The data and the scales go as bytes, which every framework can pickle. Those of a DLPack producer go as NumPy
        arrays, with the index of their GPU.
        """
        plain, byte, gpu = self._plain(None), self._buffer.dtype, None
        if isinstance(self._buffer, Buffer):
            plain = [each.to_numpy().copy() for each in plain]
            gpu = None if self._buffer.view.device == HOST else self._buffer.view.device
        data, scale, *extra = plain
        stored = {"data": data.view(byte), "scale": scale.view(byte), "extra": extra[0] if extra else None}
        return stored | {
            "version": PACKED_WEIGHT.version,
            "format": self.format,
            "group_size": self.group_size,
            "scale_dtype": self._description.scale_dtype.value,
            "order": None if self._order is None else self._order.tolist(),
            "gpu": gpu,
            "checksum": checksum(stored.values()),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not PACKED_WEIGHT.knows(version := state.get("version")):
            raise ValueError(
                f"the pickled weight has format version {version}; expected {PACKED_WEIGHT.version}, so upgrade nvkern"
            )
        state = PACKED_WEIGHT.upgraded(state, version)
        require_as_saved((state["data"], state["scale"], state["extra"]), state["checksum"])
        plain = state["data"], arrays.as_type(state["scale"], DType(state["scale_dtype"])), state["extra"]
        data, scale, extra = (arrays.on_device(each, HOST if state["gpu"] is None else state["gpu"]) for each in plain)
        scale = scale if extra is None else [scale, extra]
        order = None if state["order"] is None else np.array(state["order"], np.int32)
        PackedWeight.__init__(self, data, scale, state["format"], group_size=state["group_size"], order=order)

    def __repr__(self) -> str:
        group = "" if self.group_size is None else f", group_size={self.group_size}"
        return f"PackedWeight(shape={self.shape}, format={self.format!r}{group})"


def _plain_arrays(data: Any, scale: Any) -> tuple[Any, Any, Any]:
    scales = tuple(scale) if isinstance(scale, list | tuple) else (scale,)
    if data is None or any(each is None for each in scales):
        raise TypeError(f"{'data' if data is None else 'scale'} is None, or holds None; expected an array")
    if isinstance(scale, list | tuple) and len(scales) != 2:
        raise TypeError(f"scale is a list of {len(scales)}; expected an array, or a list of two for uint4 and nvfp4")
    return data, scales[0], scales[1] if scales[1:] else None


def _described(format: str, group_size: int | None, plain: tuple, has_order: bool) -> Description:
    data, scale, extra = arrays.layouts_of(_LABELS, plain)
    return Description.of_arrays(format, group_size, data, scale, extra, has_order)


def _permutation(order: Any, k: int, stream: Any) -> np.ndarray:
    """A checked copy on the host. The kernels follow it blindly."""
    common_device(["order"], [order])
    (layout,) = arrays.layouts_of(("order",), (order,))
    checks.require_dtype("order", layout, DType.INT32)
    checks.require_shape("order", layout, (k,))
    values = arrays.to_host("order", order, stream)
    if (missing := np.setdiff1d(np.arange(k), values)).size:
        raise ValueError(f"order lacks {missing[0]}; it must be a permutation of 0 to {k - 1}")
    return values


def _joined(parts: Sequence[PackedWeight]) -> Description:
    """The plain form of the whole. With `by_rows` it still names the parts' format."""
    if not isinstance(parts, list | tuple):
        raise TypeError(f"parts is a {type(parts).__name__}; expected a list of PackedWeights")
    if not parts:
        raise ValueError("parts is empty; pass one or more PackedWeights")
    for index, part in enumerate(parts):
        if not isinstance(part, PackedWeight):
            raise TypeError(f"parts[{index}] is a {type(part).__name__}; expected a PackedWeight")
        for (name, value), wanted in zip(_facts(part).items(), _facts(parts[0]).values(), strict=True):
            if value != wanted:
                raise ValueError(f"parts[{index}] has {name} {value}; expected {wanted}, as in parts[0]")
        if not np.array_equal(part._order, parts[0]._order):  # type: ignore[arg-type]
            raise ValueError(f"parts[{index}] has another order than parts[0]; only parts of one order can be joined")
    first, *_ = pieces = [part._description for part in parts]
    kind = first.kind
    would_share = any(piece.n % kind.block_rows for piece in pieces[:-1]) if kind.block_rows > 1 else len(parts) > 1
    return dataclasses.replace(
        first,
        n=sum(piece.n for piece in pieces),
        scale_dtype=first.scale_dtype if all(each.scale_dtype is first.scale_dtype for each in pieces) else DType.FP32,
        by_rows=first.by_rows or bool(kind.by_rows and would_share),
    )


def _facts(part: PackedWeight) -> dict[str, Any]:
    """What parts must have in common."""
    w = part._description
    facts = {"format": w.format, "K": w.k, "matrices": w.matrices, "group_size": w.group_size}
    return facts | {"scales of dtype": w.scale_dtype if w.kind.has_groups else None}

"""A quantised weight as the tensors that `quantize` gives: the form in which it can be cut, joined and packed."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from nvkern.core.formats import ceil_div
from nvkern.ops.quant.dequantize import dequantize
from nvkern.ops.quant.quantize import quantize
from nvkern.weights.formats import FORMATS, WeightFormat
from nvkern.weights.packed import PackedWeight

MATRICES, ROWS, COLUMNS = -3, -2, -1


@dataclasses.dataclass(frozen=True, eq=False)
class Plain:
    """`[N, K]`, or a stack `[E, N, K]`. `extra` is the zero points or the second scale."""

    data: torch.Tensor
    scale: torch.Tensor
    format: str
    extra: torch.Tensor | None = None
    group_size: int | None = None
    order: torch.Tensor | None = None

    @classmethod
    def quantized(cls, dense: torch.Tensor, format: str, group_size: int | None) -> Self:
        data, scale = quantize(dense, format, group_size=group_size)
        scale, extra = scale if isinstance(scale, list) else (scale, None)
        return cls(data, scale, format, extra, group_size)

    @property
    def kind(self) -> WeightFormat:
        return FORMATS[self.format]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.data.shape[-1] * self.kind.per_byte

    def pack(self) -> PackedWeight:
        # A slice, or a tensor mapped from a file, may start anywhere.
        fits = self.data.is_contiguous() and self.data.data_ptr() % 16 == 0
        data = self.data if fits else self.data.clone(memory_format=torch.contiguous_format)
        return PackedWeight(data, self._scales(), self.format, group_size=self.group_size, order=self.order)

    def values(self) -> torch.Tensor:
        """In fp32, with the columns in the input's order."""
        scales = self.scale.float() if self.kind.takes_fp8_tokens else self._scales()
        values = dequantize(self.data, scales, self.format, group_size=self.group_size)
        return values if self.order is None else values[..., self.order.argsort()]

    def _scales(self) -> Any:
        return self.scale if self.extra is None else [self.scale, self.extra]

    def to(self, device: Any) -> Self:
        order = None if self.order is None else self.order.to(device)
        return dataclasses.replace(self._map(lambda each: each.to(device)), order=order)

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        extra = None if self.extra is None else function(self.extra)
        return dataclasses.replace(self, data=function(self.data), scale=function(self.scale), extra=extra)

    def by_rows(self) -> Self:
        """The same values, with no scale that rows share."""
        kind, rows = self.kind, self.shape[:-1]
        if kind.by_rows is None:
            return self
        if kind.block_rows > 1:
            scale = _repeated(self.scale, kind.block_rows, ROWS, rows[-1])
            return dataclasses.replace(self, format=kind.by_rows, scale=scale)
        shared = self.scale if self.extra is None else self.extra
        changed = {"scale" if self.extra is None else "extra": shared.reshape(*rows[:-1], -1, 1).expand(*rows, 1)}
        return dataclasses.replace(self, format=kind.by_rows, **changed)

    def deinterleaved(self) -> Self:
        """The even rows, and then the odd ones."""
        return self.by_rows()._map(lambda each: _joined([each[..., 0::2, :], each[..., 1::2, :]], ROWS))

    def cut(self, axis: int, start: int, stop: int) -> Self:
        """Those MATRICES, ROWS or COLUMNS, with no value changed."""
        if (start, stop) == (0, self.shape[axis]):
            return self
        if axis == MATRICES:
            return self._map(lambda each: each[start:stop])
        if axis == COLUMNS:
            return self._columns(start, stop)
        rows = self.kind.block_rows
        if rows > 1 and start % rows == 0:
            scale = self.scale[..., start // rows : ceil_div(stop, rows), :]
            return dataclasses.replace(self, data=self.data[..., start:stop, :], scale=scale)
        return self.by_rows()._map(lambda each: each[..., start:stop, :])

    def _columns(self, start: int, stop: int) -> Self:
        kind, width = self.kind, stop - start
        if self.order is not None:
            raise ValueError("a weight with an activation order cannot be cut along its inputs")
        if start % (step := max(kind.block_k or 0, 32)):
            raise ValueError(f"{self.format} cannot be cut at column {start}, which is not a multiple of {step}")
        cut = dataclasses.replace(self, data=self.data[..., start // kind.per_byte : stop // kind.per_byte])
        if not (block := self.group_size or kind.block_k):
            return cut
        if kind.has_groups and block >= self.shape[-1]:
            return dataclasses.replace(cut, group_size=width)
        if start % block:
            return self._regrouped(start)._columns(start, stop)
        blocks = slice(start // block, ceil_div(stop, block))
        extra = self.extra[..., blocks] if self.extra is not None and kind.has_zeros else self.extra
        return dataclasses.replace(cut, scale=self.scale[..., blocks], extra=extra)

    def _regrouped(self, multiple: int) -> Self:
        """The same values in smaller groups, whose size divides `multiple`."""
        assert self.group_size
        size = math.gcd(self.group_size, multiple)
        size = size if size % 128 == 0 else math.gcd(size, 64)
        times, groups = self.group_size // size, ceil_div(self.shape[-1], size)
        extra = None if self.extra is None else _repeated(self.extra, times, COLUMNS, groups)
        scale = _repeated(self.scale, times, COLUMNS, groups)
        return dataclasses.replace(self, scale=scale, extra=extra, group_size=size)

    @staticmethod
    def join(parts: Sequence["Plain"], axis: int) -> "Plain":
        """Along MATRICES, ROWS or COLUMNS, with no value changed. Columns join only what `cut` parted."""
        first = parts[0]
        if len(parts) == 1:
            return first
        if any(not _same(part.order, first.order) for part in parts):
            raise ValueError("weights with different activation orders cannot be joined")
        ends, rows = list(itertools.accumulate(part.shape[axis] for part in parts[:-1])), first.kind.block_rows
        if axis == ROWS and (rows == 1 or any(end % rows for end in ends)):
            parts = [part.by_rows() for part in parts]
        if axis == COLUMNS and first.kind.has_groups:
            multiple = math.gcd(*ends, *(part.group_size or 0 for part in parts))
            parts = [part._regrouped(multiple) for part in parts]
        if len(kinds := {(part.format, part.group_size, part.scale.dtype) for part in parts}) > 1:
            raise ValueError(f"weights of {' and '.join(sorted(map(str, kinds)))} cannot be joined")
        kind = parts[0].kind
        along = {"data": True, "scale": axis != COLUMNS or kind.has_blocks}
        along["extra"] = first.extra is not None and (axis != COLUMNS or kind.has_zeros)
        # A stack's scale for each matrix has two axes, so the matrices are counted from the front.
        joined = {
            name: _joined([getattr(part, name) for part in parts], 0 if axis == MATRICES else axis)
            for name in along
            if along[name]
        }
        return dataclasses.replace(parts[0], **joined)


def gate_first(tensor: torch.Tensor) -> torch.Tensor:
    """`[E, 2I, ...]` with the even rows, which are the gate's, before the odd ones."""
    return _joined([tensor[:, 0::2], tensor[:, 1::2]], 1)


def _same(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """torch has few kernels for its floats of one byte."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _joined(tensors: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
    return torch.cat([_bits(each) for each in tensors], axis).view(tensors[0].dtype)


def _repeated(tensor: torch.Tensor, times: int, axis: int, size: int) -> torch.Tensor:
    return _bits(tensor).repeat_interleave(times, axis).narrow(axis, 0, size).view(tensor.dtype)

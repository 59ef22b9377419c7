"""What the families of matrix products share: shapes, operands and the reference."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tools.bench import layers, pools
from tools.bench.contenders import Shape
from tools.bench.pools import BF16, FP8
from tools.bench.problems import Problem, nbytes, once_per_tensor
from tools.bench.weights import Weight

WEIGHTS = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (1024, 7168)]
DECODE_ROWS = [1, 8, 16, 32, 64]
CUBE = (4096, 4096, 4096)
BLOCK_FORMATS = ["mxfp8", "mxfp4", "nvfp4"]
SAMPLE_ROWS, SAMPLE_COLUMNS = 256, 2048

Operand = tuple[Tensor, ...]  # elements, and their scales if they have any


def fixed(rows: Sequence[int], weights: Sequence[tuple[int, int]] = WEIGHTS) -> list[Shape]:
    return [(m, n, k) for n, k in weights for m in rows]


def drawn(seed: int, stream: str, count: int, multiple: int = 16) -> list[Shape]:
    """Each stream has shapes of its own. Those with one weight are adjacent."""
    return sorted(set(layers.draw(f"{seed} {stream}", count, multiple)), key=lambda shape: (*shape[1:], shape[0]))


def operand(kind: str, rows: int, k: int, make: Callable[..., Tensor] = pools.fresh) -> Operand:
    if kind == "bf16":
        return (make("bf16", rows, k),)
    if kind in BLOCK_FORMATS:
        data = make("e4m3 of a block", rows, k) if kind == "mxfp8" else make("bytes", rows, k // 2)
        return data, make(f"{kind} scale", rows, k // (16 if kind == "nvfp4" else 32))
    if kind == "1x128":  # column-major and aligned, as every peer wants
        return make("e4m3", rows, k), make("fp32 scale", k // 128, rows + -rows % 4).T[:rows]
    scales = {"tensor": (1, 1), "row": (rows, 1), "128x128": (rows // 128, k // 128)}[kind]
    return make("e4m3", rows, k), make("fp32 scale", *scales)


@functools.lru_cache(maxsize=1)
def weight(kind: str, n: int, k: int) -> Operand:
    """The latest weight is kept, and with it its copies and what the contenders made of them."""
    return operand(kind, n, k, pools.pooled)


def dequantize(data: Tensor, scale: Tensor | None = None, dtype: torch.dtype = torch.float64) -> Tensor:
    """Scaled `data` is E4M3, or two E2M1 values a byte, low half first. `scale` has one entry for each block of it."""
    if scale is None:
        return data.to(dtype)
    if data.dtype != FP8:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=data.device)
        codes = data.view(torch.uint8)
        data = torch.cat([sizes, -sizes])[torch.stack([codes & 15, codes >> 4], -1).flatten(1).int()]
    rows, columns = scale.shape
    blocks = data.to(dtype).view(rows, len(data) // rows, columns, -1)
    return (blocks * scale.float().to(dtype)[:, None, :, None]).reshape(data.shape)


@once_per_tensor
def as_bf16(data: Tensor, scale: Tensor) -> Tensor:
    return dequantize(data, scale, BF16)


def spread(count: int, most: int) -> Tensor:
    """One index from each of `most` equal stretches, so that every tile has some, and the last index among them."""
    if count <= most:
        return torch.arange(count)
    indices = (torch.arange(most) * count + torch.randint(count, (most,))) // most
    indices[-1] = count - 1
    return indices


def rows_of(matrix: Operand, rows: Tensor) -> Tensor:
    def pick(part: Tensor) -> Tensor:
        bits = part.view(torch.uint8) if part.itemsize == 1 else part  # torch indexes only some one-byte floats
        return bits[rows // (len(matrix[0]) // len(part))].view(part.dtype)

    return dequantize(*map(pick, matrix))


def matrices(stack: Weight, indices: Tensor) -> Tensor:
    """Some of a stack, in float64."""
    data, scale = (part.view(torch.uint8)[indices].view(part.dtype).flatten(0, 1) for part in (stack.data, stack.scale))
    return dequantize(*Weight(stack.format, data, scale).operand()).unflatten(0, (len(indices), -1))


def problem(
    a: Operand,
    b: Operand,
    addend: dict[str, Tensor],
    out_itemsize: int = 2,
    tolerance: float = 1e-2,
    **shared: Any,
) -> Problem:
    """`a @ b.T`, plus the addend if there is one, which is a row or a matrix."""
    m, n, k = len(a[0]), len(b[0]), a[0].size(1) * (2 if a[0].dtype == torch.uint8 else 1)
    rows, columns = sample = spread(m, SAMPLE_ROWS), spread(n, SAMPLE_COLUMNS)

    def reference(add: bool, **_: Any) -> list[Tensor]:
        added = sum(each.expand(m, n)[rows[:, None], columns].double() for each in addend.values())
        return [rows_of(a, rows) @ rows_of(b, columns).T + add * added]

    shared |= dict(zip(("a", "scale_a"), a, strict=False))
    rotated = dict(zip(("b", "scale_b"), b, strict=False)) | addend
    moved_bytes = nbytes(*a, *rotated.values()) + m * n * out_itemsize
    return Problem(shared, rotated, reference, moved_bytes, 2 * m * n * k, tolerance, sample=sample)

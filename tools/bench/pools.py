"""Random values that are made once. A weight and its copies are slices of them, so a new shape allocates nothing."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

BF16, FP8, E8M0 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu
ROTATION_BYTES = 300_000_000  # five times the L2 cache of an H200
_ALIGNMENT = 512  # elements

# Each makes so many values. A scaled element is about 1 / 8, so a product over K = 4096 is about 1.
_KINDS: dict[str, tuple[torch.dtype, Callable[[int], Tensor]]] = {
    "bf16": (BF16, lambda count: torch.randn(count, dtype=BF16).div_(8)),
    "bfloat16 addend": (BF16, lambda count: torch.randn(count, dtype=BF16)),
    "float32 addend": (torch.float32, torch.randn),
    "e4m3": (FP8, lambda count: torch.randn(count, dtype=BF16).to(FP8)),
    "e4m3 of a block": (FP8, lambda count: torch.randn(count, dtype=BF16).mul_(64).to(FP8)),
    "bytes": (torch.uint8, lambda count: torch.randint(256, (count,), dtype=torch.uint8)),
    "fp32 scale": (torch.float32, lambda count: torch.rand(count).add_(0.5).div_(8)),
    "fp8 scale": (torch.float32, lambda count: torch.rand(count).add_(0.5).div_(512)),
    "int4 scale": (BF16, lambda count: torch.rand(count, dtype=BF16).add_(0.5).div_(37)),
    "mxfp8 scale": (E8M0, lambda count: torch.randint(116, 120, (count,), dtype=torch.uint8).view(E8M0)),
    "mxfp4 scale": (E8M0, lambda count: torch.randint(120, 124, (count,), dtype=torch.uint8).view(E8M0)),
    "nvfp4 scale": (FP8, lambda count: torch.rand(count, dtype=BF16).add_(0.5).div_(24).to(FP8)),
}
_pools: dict[str, Tensor] = {}


def fresh(kind: str, *shape: int) -> Tensor:
    return _KINDS[kind][1](math.prod(shape)).view(shape)


def pooled(kind: str, *shape: int) -> Tensor:
    """The start of the kind's pool, on the default device."""
    count = math.prod(shape)
    least = max(count, 2 * ROTATION_BYTES // _KINDS[kind][0].itemsize)
    if kind not in _pools or len(_pools[kind]) < least:
        _pools[kind] = fresh(kind, least)
    return _pools[kind][:count].view(shape)


def copies(tensor: Tensor, indices: range) -> list[Tensor]:
    """Tensors of the same layout in other places: later slices of its pool, or else clones. Copy 0 has its values."""
    pool = next((pool for pool in _pools.values() if pool.data_ptr() == tensor.data_ptr()), None)
    if pool is None:
        return [tensor.clone() for _ in indices]
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    step = span + -span % _ALIGNMENT
    places = 1 + (len(pool) - span) // step
    return [pool.as_strided(tensor.shape, tensor.stride(), index % places * step) for index in indices]

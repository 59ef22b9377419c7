"""Random weights in the formats of checkpoints, and what the peers make of them. It uses nothing of nvkern."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tools.bench import pools
from tools.bench.pools import FP8

INTEGERS = ["int4", "uint4"]
FOUR_BIT = [*INTEGERS, "mxfp4", "nvfp4"]
BLOCKS, ROWS = EIGHT_BIT = ["fp8_128x128", "fp8_row"]
GROUP = 128  # of the integer formats


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [N, K] or a stack of them, as `nvkern.quantize` gives it. NVFP4's second scale is 1, and left out.

    Plain bf16 has one scale for each matrix, which is 1 as well.
    """

    format: str
    data: Tensor
    scale: Tensor
    zero: Tensor | None = None
    original: "Weight | None" = None  # of a copy
    prepared: dict[tuple, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.data.size(-1) * (2 if self.format in FOUR_BIT else 1)

    @property
    def nbytes(self) -> int:
        """A zero point needs only four bits."""
        return self.data.nbytes + self.scale.nbytes + (0 if self.zero is None else self.zero.nbytes // 2)

    def copy(self) -> "Weight":
        """Whatever is prepared from it lies in memory of its own."""
        return replace(self, original=self, prepared={})

    def operand(self) -> tuple[Tensor, ...]:
        """Elements and scales for `products.dequantize`. E4M3 holds every difference of two four-bit codes."""
        if self.format == "bf16":
            return (self.data,)
        if self.format not in INTEGERS:
            return self.data, self.scale
        groups = nibbles(self.data).view(torch.int8).unflatten(-1, (-1, GROUP))
        zero = 8 if self.zero is None else self.zero.view(torch.int8)[..., None]
        return (groups - zero).flatten(-2).to(FP8), self.scale


def nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def random(name: str, *shape: int) -> Weight:
    *stack, n, k = shape
    if name == "bf16":
        return Weight(name, pools.fresh("bf16", *shape), torch.ones(*stack, 1, 1))
    if name in EIGHT_BIT:
        blocks = (n // 128, k // 128) if name == BLOCKS else (n, 1)
        return Weight(name, pools.fresh("e4m3 of a block", *shape), pools.fresh("fp8 scale", *stack, *blocks))
    kind, group = {"mxfp4": ("mxfp4 scale", 32), "nvfp4": ("nvfp4 scale", 16)}.get(name, ("int4 scale", GROUP))
    scale = pools.fresh(kind, *stack, n, k // group)
    zero = torch.randint(5, 11, scale.shape, dtype=torch.uint8) if name == "uint4" else None
    return Weight(name, pools.fresh("bytes", *stack, n, k // 2), scale, zero)


def once_per_weight(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the result with the weight. For a copy its tensors are cloned, which is quicker than packing again."""

    def remembered(weight: Weight, *options: Any) -> Any:
        if (key := (prepare, *options)) not in weight.prepared:
            weight.prepared[key] = (
                tree_map_only(Tensor, torch.clone, remembered(weight.original, *options))
                if weight.original
                else prepare(weight, *options)
            )
        return weight.prepared[key]

    return remembered


@once_per_weight
def as_stored(weight: Weight) -> tuple[Tensor, Tensor]:
    return weight.data, weight.scale

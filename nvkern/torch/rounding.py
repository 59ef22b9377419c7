"""When a layer that may round its tokens to FP8 does so."""

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true

from nvkern.core.plan import batch_invariant
from nvkern.weights.description import Description

# With fewer rows a matrix, a product waits for its weights, and the quantiser is one more launch for nothing.
FEWEST_TOKENS, FEWEST_TOKENS_AN_EXPERT = 64, 32


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """It is called and not traced, since torch 2.11's tracer says yes under torch.compile too."""
    return torch.compiler.is_exporting()


def may_round(weight: Description) -> bool:
    return weight.kind.takes_fp8_tokens and not (weight.has_order and weight.kind.has_blocks)


def rounding_pays(device: torch.device) -> bool:
    """Ampere has no FP8 tensor cores, and a batch-invariant token must not depend on how many come with it."""
    return not batch_invariant() and (device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9))


def rounds(rows: int, fewest: int, device: torch.device) -> bool:
    """An exported program cannot branch on its tokens, so it rounds unless it knows that they are few."""
    many = not statically_known_true(rows < fewest) if is_exporting() else guard_or_true(rows >= fewest)
    return many and rounding_pays(device)

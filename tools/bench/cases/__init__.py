"""One file a family of ops, with its shapes, its problem, nvkern's call and the peers' calls."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch

from tools.bench.cases import (  # noqa: F401 (they fill the register)
    dense,
    expert_peers,
    experts,
    grouped,
    layer,
    mhc,
    packed,
    portable,
    quant,
    routers,
    scaled,
    training,
)
from tools.bench.contenders import CASES, CONTENDERS
from tools.bench.problems import Problem

__all__ = ["CASES", "CONTENDERS", "build"]


def build(case: str, shape: Sequence[Any], device: str) -> Problem:
    # With one seed for all, new activations would repeat rows of the pool that an earlier shape made.
    torch.manual_seed(zlib.crc32(repr((case, *shape)).encode()))
    with torch.device(device):
        return CASES[case].problem(*shape)

"""Tells whether the arrays of a pickle have their values yet.

torch's legacy file format fills its tensors only after unpickling, when garbage would have been packed. That garbage is
often a freed copy of the same array, changed in a few places, so every byte counts.
"""

import zlib
from collections.abc import Collection
from typing import Any

import numpy as np

from nvkern.interop.general import is_jax
from nvkern.weights.arrays import to_host


def checksum(arrays: Collection[Any]) -> int | None:
    """None for tensors on the meta device, which have no values."""
    if any(getattr(each, "is_meta", False) for each in arrays):
        return None
    total = 0
    for each in arrays:
        if each is not None:
            values = np.asarray(each) if is_jax(each) else to_host("the weight", each, None)  # JAX's may span devices
            total = zlib.crc32(values.reshape(-1).view(np.uint8).data, total)
    return total


def require_as_saved(arrays: Collection[Any], saved: int | None) -> None:
    if saved is not None and checksum(arrays) not in (None, saved):
        raise ValueError("the pickled weight is not as it was saved; use torch.save's default zip format")

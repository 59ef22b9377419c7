"""Whether two results of a call agree, for `check`, `bench` and `tune`."""

from collections.abc import Sequence

import numpy as np

from nvkern.core.formats import DType
from nvkern.core.plan import SUM_ERROR
from nvkern.core.sampling import PERIOD
from nvkern.reference.formats import widen

_CHUNK = 1 << 22  # elements compared at once


def _count_wrong(got: np.ndarray, expected: np.ndarray, tolerance: float) -> int:
    import ml_dtypes

    bits = f"u{expected.itemsize}"
    differ = got.view(bits) != expected.view(bits)
    if expected.dtype.kind in "iub" or expected.dtype == DType.E8M0.numpy or not differ.any():
        return int(differ.sum())
    sample = widen(expected[:PERIOD])
    typical = np.sqrt(np.mean(np.square(np.nan_to_num(sample, posinf=0, neginf=0))))
    ours, theirs = widen(got[differ]), widen(expected[differ])
    allowed = float(ml_dtypes.finfo(expected.dtype).eps) * np.maximum(abs(ours), abs(theirs)) + tolerance * typical
    return int((~(np.isfinite(allowed) & (abs(ours - theirs) <= allowed))).sum())


def difference(
    names: Sequence[str], results: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float = SUM_ERROR
) -> str | None:
    """None if each element is within one step of its type, plus `Op.tolerance`. Integers and E8M0 must be equal."""
    for name, got, wanted in zip(names, results, expected, strict=True):
        got, wanted = got.reshape(-1), wanted.reshape(-1)
        with np.errstate(all="ignore"):
            chunks = (slice(start, start + _CHUNK) for start in range(0, wanted.size, _CHUNK))
            if wrong := sum(_count_wrong(got[chunk], wanted[chunk], tolerance) for chunk in chunks):
                return f"{wrong} of the {wanted.size} elements of {name} are wrong"
    return None

"""The choice of each token's experts, and their weights."""

import numpy as np

from nvkern.reference import pieces


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


# In the order of `Scoring` in moe/route.cu.
SCORINGS = {
    "softmax": _softmax,
    "sigmoid": lambda logits: 1 / (1 + np.exp(-logits)),
    "sqrtsoftplus": lambda logits: np.sqrt(np.logaddexp(0, logits)),
}


def _best(values: np.ndarray, count: int, allowed: np.ndarray | bool = True) -> np.ndarray:
    """Where each row's greatest fp32 values are, best first. NaN is greatest, and a tie goes to the lower index."""
    keys = np.nan_to_num(values.astype(np.float64), nan=1e301, posinf=1e300, neginf=-1e300)
    return np.argsort(np.where(allowed, -keys, np.inf), axis=1, kind="stable")[:, :count]


def _in_best_groups(merits: np.ndarray, groups: int, top_groups: int, summed: int) -> np.ndarray:
    """A group counts as the sum of its best `summed` experts."""
    group_merits = np.sort(merits.reshape(len(merits), groups, -1))[..., -summed:].sum(axis=2)
    is_kept = np.zeros(group_merits.shape, bool)
    np.put_along_axis(is_kept, _best(group_merits, top_groups), True, axis=1)
    return is_kept.repeat(merits.shape[1] // groups, axis=1)


def route(
    logits: np.ndarray,
    bias: np.ndarray | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Without a bias it ranks the logits, which order the scores exactly. With one, it ranks fp32 sums."""
    ids, weights = np.empty((len(logits), top_k), np.int32), np.empty((len(logits), top_k), np.float32)
    for rows in pieces.cuts(len(logits), max(pieces.ELEMENTS // logits.shape[1], 1)):
        values = logits[rows].astype(np.float64, order="C")
        scores = SCORINGS[scoring](values)
        merits = values if bias is None else scores.astype(np.float32) + bias.astype(np.float32)
        allowed = top_groups == groups or _in_best_groups(merits, groups, top_groups, 1 if bias is None else 2)
        ids[rows] = _best(merits, top_k, allowed)
        chosen = np.take_along_axis(scores, ids[rows], axis=1)
        weights[rows] = scale * (chosen / (chosen.sum(axis=1, keepdims=True) + 1e-20) if renormalize else chosen)
    return ids, weights

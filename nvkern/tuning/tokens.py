"""How many tokens a call has, and the same call with another number of them.

Warm-up needs the calls that a program will make with other batches, and tuning needs to tell which calls are alike.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

from nvkern.core import plan
from nvkern.core.plan import Op, Signature
from nvkern.core.token_axes import LeadingAxes, with_rows


def has_tokens(op: Op) -> bool:
    """An op that prepares a weight has none."""
    return bool(op.token_axes)


def count(signature: Signature) -> int:
    """Of a legal call; 1 if its op has no tokens."""
    for name, rows in signature.op.token_axes.items():
        if isinstance(rows, LeadingAxes) and (layout := signature.arrays[signature.op.arrays.index(name)]):
            return rows.count(layout)
    return 1


def resized(signature: Signature, tokens: int) -> Signature:
    """A legal call with its tokens on one axis of this length. Raises `ValueError` if its `out` cannot follow."""
    op, growing = signature.op, signature.op.token_axes
    if not growing:
        return signature
    a = signature.by_name()
    arrays = tuple(
        growing[name](layout, a, tokens) if layout and name in growing else layout
        for name, layout in zip(op.arrays, signature.arrays, strict=True)
    )
    bare = Signature(op, arrays, signature.options)
    if signature.out is None:
        return bare
    pairs = zip(signature.out, plan.check(bare).outputs, strict=True)
    return dataclasses.replace(bare, out=tuple(with_rows(old, new.shape) for old, new in pairs))


def at_counts(signature: Signature, counts: Iterable[int]) -> Iterator[Signature]:
    for tokens in counts if has_tokens(signature.op) else ():
        with contextlib.suppress(ValueError):
            yield resized(signature, tokens)

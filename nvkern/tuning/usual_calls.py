"""The calls that `nvkern bench` times, and operands for them whose results the host can work out quickly.

A long batch repeats its first tokens. So the reference runs on those alone, yet gives every element of the result.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from nvkern.core import plan, sampling
from nvkern.core.plan import Signature
from nvkern.interop.view import Layout
from nvkern.tuning import operands, samples, self_check, tokens

# Block scales come in tiles of 128 tokens, so only multiples of that repeat. The odd factor keeps the tokens a power of
# two apart from being alike, which would hide a kernel that takes one tile for another.
_DISTINCT_TOKENS = 3 * 128
_USUAL_SIZE = 4096
TOKEN_COUNTS = (8, 128, 4096)  # decode, a middling batch and prefill


def _repeated(values: np.ndarray, layout: Layout) -> np.ndarray:
    return values if values.shape == layout.shape else sampling.repeated(values, layout)


@dataclass(frozen=True)
class UsualCall:
    name: str  # the op's public one
    format: str
    sizes: tuple[int, ...]  # the token count first

    def _rehearsed(self, count: int) -> tuple[Signature, tuple]:
        """A sample may also prepare a weight, which is not timed."""
        rehearsed = samples.rehearse(self.name, (count, *self.sizes[1:]), self.format)
        (found,) = (each for each in rehearsed if tokens.has_tokens(each[0].op))
        return found

    @property
    def signature(self) -> Signature:
        return self._rehearsed(self.sizes[0])[0]

    @property
    def shape(self) -> dict[str, int]:
        return dict(zip(samples.sample_of(self.name).sizes, self.sizes, strict=True))

    @property
    def moved_bytes(self) -> int:
        """With each input read once, and each output written once."""
        layouts = *self.signature.arrays, *plan.check(self.signature).outputs
        return sum(layout.size * layout.dtype.itemsize for layout in layouts if layout)

    @property
    def flops(self) -> int | None:
        """Those of a GEMM."""
        return 2 * math.prod(self.sizes) if list(self.shape) == ["M", "N", "K"] else None

    def inputs_and_results(self) -> tuple[list[np.ndarray | None], list[np.ndarray]]:
        distinct = min(self.sizes[0], _DISTINCT_TOKENS) if samples.sample_of(self.name).tokens_repeat else self.sizes[0]
        whole, (short, scalars) = self.signature, self._rehearsed(distinct)
        inputs = zip(operands.values_of(short), whole.arrays, strict=True)
        results = zip(self_check.results(short, scalars), plan.check(whole).outputs, strict=True)
        return (
            [_repeated(values, layout) if values is not None and layout else None for values, layout in inputs],
            [_repeated(values, layout) for values, layout in results],
        )


def _formats(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(format for name in names for format in samples.sample_of(name).formats))


def select(names: Sequence[str], format: str | None) -> list[UsualCall]:
    """With no names, those of every op that has the format. With no format, each op's default."""
    if not names:
        names = [name for name in samples.names() if format is None or format in samples.sample_of(name).formats]
        if not names:
            raise ValueError(f"--format is {format!r}; expected one of {_formats(samples.names())}")
    found = []
    for name in dict.fromkeys(samples.aliases().get(name, name) for name in names):
        sample = samples.sample_of(name)
        samples.rehearse(name, format=format)  # refuses a format that the op lacks
        others = sample.usual_sizes or [_USUAL_SIZE] * (len(sample.sizes) - 1)
        found += [UsualCall(name, format or sample.formats[0], (count, *others)) for count in TOKEN_COUNTS]
    return found

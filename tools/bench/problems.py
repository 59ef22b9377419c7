"""What a case gives for one shape: operands, a float64 reference and the work to be done. It uses nothing of nvkern."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tools.bench import pools

REPLAY_US = 800  # the least that a graph should take, at about the speed of the fastest GPU
MIN_CALLS, MAX_CALLS = 3, 100
# The options that change what a call computes, and their values where a contender names none.
MEANINGS = {"add": True, "weighted": True, "norm": False, "activation": None, "with_addend": False}


def once_per_tensor(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the result for as long as the first argument lives, so that shapes with one weight prepare it once.

    Each package among the other arguments has a result of its own.
    """
    results = WeakIdKeyDictionary()

    def remembered(tensor: Tensor, *others: Any) -> Any:
        known = results.setdefault(tensor, {})
        if (key := tuple(other for other in others if isinstance(other, ModuleType))) not in known:
            known[key] = function(tensor, *others)
        return known[key]

    return remembered


@once_per_tensor
def _copies_of(tensor: Tensor) -> list[Tensor]:
    return []


@dataclass(frozen=True)
class Unfinished:
    """What a peer has written, and the way to the op's result from that, which is not timed."""

    written: Tensor
    finish: Callable[[], Tensor]


@dataclass(frozen=True)
class Problem:
    shared: dict[str, Any]  # arguments that every timed call shares
    rotated: dict[str, Tensor]  # arguments that differ from call to call, so that each reads them from device memory
    reference: Callable[..., Sequence[Tensor]]  # takes the MEANINGS
    moved_bytes: int
    flops: int = 0  # of a matrix product
    tolerance: float = 1e-2  # on norm(result - reference) / norm(reference)
    decode: Callable[..., Sequence[Tensor]] = lambda *results: results
    sample: tuple[Tensor, Tensor] | None = None  # the rows and columns of a product that its reference has
    # In place of copies of `rotated`, where they would not do: gives the operands of the call of that index.
    rotate: Callable[[int], dict[str, Any]] | None = None
    rotated_bytes: int = 0  # of each call, with `rotate`
    _expected: dict[tuple, list[Tensor]] = field(default_factory=dict)

    @property
    def operands(self) -> dict[str, Any]:
        return self.shared | self.rotated

    @property
    def calls(self) -> int:
        """In one graph."""
        least_us = 1 + max(self.moved_bytes / 3e6, self.flops / 1e9)
        return min(MAX_CALLS, max(MIN_CALLS, round(REPLAY_US / least_us)))

    def rotation(self) -> list[dict[str, Any]]:
        """A set of operands for each call, or enough that none is still in the L2 cache when its turn comes again."""
        if self.rotate:
            count = min(self.calls, math.ceil(pools.ROTATION_BYTES / self.rotated_bytes))
            return [self.shared | self.rotate(index) for index in range(count)]
        count = min(self.calls, math.ceil(pools.ROTATION_BYTES / nbytes(*self.rotated.values())))
        copies = {name: _copies_of(tensor) for name, tensor in self.rotated.items()}
        for name, made in copies.items():
            made += pools.copies(self.rotated[name], range(len(made), count))
        return [self.shared | {name: made[i] for name, made in copies.items()} for i in range(count)]

    def error(self, result: Any, options: Mapping[str, Any]) -> float:
        result = result.finish() if isinstance(result, Unfinished) else result
        meanings = {name: options.get(name, usual) for name, usual in MEANINGS.items()}
        key = tuple(meanings.values())
        if key not in self._expected:
            self._expected[key] = [each.float() for each in self.reference(**meanings)]
        if self.sample:
            (rows, columns), (want,) = self.sample, self._expected[key]
            difference = result[rows[:, None], columns] - want
            # The second term sees one wrong element of the sample, and the third is NaN unless all others are finite.
            errors = [difference.norm() / want.norm(), difference.abs().max() / want.abs().max() / 2]
            errors.append(result.sum(dtype=torch.float32) * 0)
        else:
            pairs = zip(self.decode(*as_list(result)), self._expected[key], strict=True)
            errors = [(got.reshape(want.shape) - want).norm() / want.norm() for got, want in pairs]
        return torch.stack(errors).max().item()

    def check(self, call: Callable[[], Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """The part of a record that says how right a call on the first set of operands is."""
        _poison(call())
        error = self.error(call(), options)
        if error < self.tolerance:
            return {"error": float(f"{error:.2g}")}
        return {"failed": f"wrong result, relative error {error:.2g}"}


def _poison(result: Any) -> None:
    """The next call is given this memory again, and must not pass with what it leaves unwritten."""
    if isinstance(result, Unfinished):
        _poison(result.written)
    elif isinstance(result, Tensor):
        result.untyped_storage().fill_(0xFF)
    else:
        for part in result:
            _poison(part)


def as_list(result: Any) -> list[Any]:
    return [result] if isinstance(result, Tensor) else list(result)


def nbytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)

"""How the command line picks among the cases and their shapes, and the order in which they are timed."""

import argparse
import itertools
import math
import random
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tools.bench.cases import CASES
from tools.bench.contenders import Step
from tools.bench.layers import PUBLISHED_SEED


def spell(shape: Iterable[Any]) -> str:
    return ",".join(map(str, shape))


def _matches(part: str, value: Any) -> bool:
    if bounds := re.fullmatch(r"(\d+)-(\d+)", part):
        return isinstance(value, int) and int(bounds[1]) <= value <= int(bounds[2])
    return part in ("*", str(value))


def select(cases: Iterable[str], patterns: Sequence[str], seed: int = PUBLISHED_SEED) -> list[Step]:
    """A pattern with `*` or a range picks among a case's own shapes; any other is a shape. Its length must fit."""
    steps: list[Step] = []
    unused = set(patterns)
    for case in cases:
        names, shapes = CASES[case].parts.split(), CASES[case].shapes(seed)
        if not patterns:
            steps += [(case, shape) for shape in shapes]
        for pattern in patterns:
            parts = pattern.split(",")
            if len(parts) != len(names):
                continue
            if "*" in pattern or "-" in pattern:
                chosen = [shape for shape in shapes if all(map(_matches, parts, shape))]
            else:
                shape = tuple(int(part) if part.isdecimal() else part for part in parts)
                chosen = [shape] if list(map(type, shape)) == list(map(type, shapes[0])) else []
            unused -= {pattern} if chosen else set()
            steps += [(case, shape) for shape in chosen]
    if unused:
        raise ValueError(f"--shape {min(unused)} fits none of the chosen ops; --help lists their shapes' parts")
    return list(dict.fromkeys(steps))


def _without_rows(step: Step) -> tuple:
    return step[0], *(value for name, value in CASES[step[0]].named(step[1]).items() if name not in ("m", "routing"))


def _kind(step: Step) -> tuple:
    parts = CASES[step[0]].named(step[1])
    return step[0], parts.get("recipe"), parts.get("format")


def interleaved(steps: Sequence[Step]) -> list[Step]:
    """An order in which a run that stops early has timed the same share of each case, picked at random.

    Shapes with one weight stay together, so that it is packed once.
    """
    generator, placed = random.Random(0), []
    groups = [list(group) for _, group in itertools.groupby(steps, _without_rows)]
    # A case has one run of groups for each of its recipes.
    for _, run in itertools.groupby(groups, lambda group: _kind(group[0])):
        shuffled = list(run)
        generator.shuffle(shuffled)
        placed += [((index + 0.5) / len(shuffled), group) for index, group in enumerate(shuffled)]
    return [step for _, group in sorted(placed, key=lambda pair: pair[0]) for step in group]


def sample(steps: Sequence[Step], share: float, seed: int) -> list[Step]:
    """That share of each case's weights, with all their shapes."""
    kept = set[tuple]()
    for kind in set(map(_kind, steps)):
        weights = list(dict.fromkeys(_without_rows(step) for step in steps if _kind(step) == kind))
        kept.update(random.Random(f"{seed} {kind}").sample(weights, math.ceil(share * len(weights))))
    return [step for step in steps if _without_rows(step) in kept]


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options that `measure` and `plans` share."""
    forms = "\n".join(
        f"  {name:20}{spell(case.parts.split()):22}{spell(case.shapes(PUBLISHED_SEED)[0])}"
        for name, case in CASES.items()
    )
    made = argparse.ArgumentParser(
        description=description,
        epilog=f"ops, the parts of their shapes, and an example:\n{forms}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    made.add_argument("--shape", nargs="+", default=[], help="such as 16,4096,4096; '1-64,*,*' picks among the usual")
    made.add_argument("--seed", type=int, default=PUBLISHED_SEED, help="of the draw (default: the published one)")
    made.add_argument("--budget", type=float, default=float("inf"), metavar="SECONDS", help="stop cleanly by then")
    return made

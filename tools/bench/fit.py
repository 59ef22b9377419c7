"""Fit the cost model's rates to the files of `tools.bench.tilings`, and rewrite nvkern/gemm/rates.json.

    python -m tools.bench.fit tilings.jsonl [more.jsonl]

It prints, for each family, the time of the best measured tiling over that of the one which the model picks.
"""

import argparse
import collections
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nvkern.gemm import cost, sm80
from nvkern.gemm.small import Small
from nvkern.gemm.tiling import Problem, Tiling
from nvkern.runtime.gpu import Gpu
from tools.bench.families import Trial

RATES = Path(cost.__file__).with_name("rates.json")
_NEAR = 0.12  # a tiling this much slower than its product's best counts half
_OPTIMISM_WEIGHT = 1.6  # a tiling that is slower than the model thinks gets chosen, which is the worse mistake
_OUTLIER = 0.04  # past this error, a tiling counts by its size instead of its square
_ANCHOR = 0.02  # holds a rate that the data says little about near its present value


class Measured(NamedTuple):
    """Every tiling of every product, but those with a tail."""

    trials: list[Trial]
    product: np.ndarray  # the index of each one's trial
    us: np.ndarray
    predict: Callable[[cost.Rates], np.ndarray]


def read(files: Sequence[Path]) -> Measured:
    trials: list[Trial] = []
    groups = collections.defaultdict(list)
    for record in (json.loads(line) for file in files for line in file.read_text().splitlines()):
        problem = Problem.of((trial := Trial(*record["trial"])).product)
        for config, us in record["times"]:
            form: Any = {"small": Small, "tiled": sm80.Tile}.get(config["kernel"])
            choice = form(*(config[name] for name in form._fields)) if form else Tiling.named(config)
            if choice and us:
                groups[Gpu(**record["gpu"]), problem.kind, type(choice)].append((len(trials), us, problem[1:], choice))
        trials.append(trial)

    def as_arrays(rows: Sequence[tuple]) -> Iterator[Any]:
        return map(np.array, zip(*rows, strict=True))

    models: list[tuple[Callable[..., np.ndarray], tuple]] = []
    for (gpu, kind, form), rows in groups.items():
        _, _, problems, choices = zip(*rows, strict=True)
        model: Any = {Tiling: cost.wgmma_us, sm80.Tile: cost.tiled_us, Small: cost.small_us}[form]
        models.append((model, (Problem(kind, *as_arrays(problems)), gpu, form(*as_arrays(choices)))))
    product, us = as_arrays([row[:2] for rows in groups.values() for row in rows])
    return Measured(
        trials, product, us, lambda rates: np.concatenate([model(*given, rates) for model, given in models])
    )


def _leaves(values: dict[str, Any], only: str, prefix: str = "") -> Iterator[tuple[dict[str, Any], str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, only, f"{prefix}{name}.")
        elif re.search(only, prefix + name):
            yield values, name


def _least(measured: Measured) -> np.ndarray:
    least = np.full(len(measured.trials), np.inf)
    np.minimum.at(least, measured.product, measured.us)
    return least


def fit(measured: Measured, values: dict[str, Any], rounds: int = 30, only: str = "") -> None:
    """Changes those of `values` whose dotted names match `only`, by damped Gauss-Newton steps on their logarithms.

    Only the order of a product's tilings matters, so most of an error that they all share is forgiven.
    """
    leaves, product = list(_leaves(values, only)), measured.product
    weights = 1 / (1 + ((measured.us / _least(measured)[product] - 1) / _NEAR) ** 2)
    weights /= np.sqrt(np.bincount(product, weights))[product]
    start = np.log([holder[name] for holder, name in leaves])

    def errors(logs: np.ndarray) -> np.ndarray:
        for (holder, name), value in zip(leaves, np.exp(logs), strict=True):
            holder[name] = float(value)
        error = np.log(np.maximum(measured.predict(cost.Rates.of(values)), 0.1) / measured.us)
        error -= 0.8 * (np.bincount(product, weights * error)[product] / np.bincount(product, weights)[product])
        error *= np.where(error < 0, _OPTIMISM_WEIGHT, 1) / (1 + (error / _OUTLIER) ** 2) ** 0.25
        return np.concatenate([np.sqrt(weights) * error, _ANCHOR * (logs - start)])

    logs, damping = start, 0.01
    for _ in range(rounds):
        now = errors(logs)
        slopes = np.stack([(errors(logs + step) - now) / 1e-4 for step in 1e-4 * np.eye(len(logs))], axis=1)
        curvature, gradient = slopes.T @ slopes, slopes.T @ now
        while damping < 100:
            step = np.clip(np.linalg.solve(curvature + damping * np.eye(len(logs)), -gradient), -0.7, 0.7)
            if np.square(errors(logs + step)).sum() < np.square(now).sum():
                logs, damping = logs + step, damping / 3
                break
            damping *= 4
    for (holder, name), value in zip(leaves, np.exp(logs), strict=True):
        holder[name] = float(f"{value:.3g}")


def shares_of_best(measured: Measured, rates: cost.Rates) -> dict[Trial, float]:
    order = np.lexsort((measured.predict(rates), measured.product))
    products, firsts = np.unique(measured.product[order], return_index=True)
    shares = _least(measured)[products] / measured.us[order[firsts]]
    return {measured.trials[index]: share for index, share in zip(products, shares, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=15, help="0 only reports how the present rates do")
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the rates to fit, such as 'loops.int4|tiled'")
    args = parser.parse_args()
    measured, values = read(args.files), json.loads(RATES.read_text())
    fit(measured, values, args.rounds, args.only)
    RATES.write_text(json.dumps(values, indent=2) + "\n")
    shares = shares_of_best(measured, cost.Rates.of(values))
    for family in sorted({trial.family for trial in shares}):
        own = {trial: share for trial, share in shares.items() if trial.family == family}
        worst = min(own, key=own.__getitem__)
        mean = np.exp(np.log(list(own.values())).mean())
        print(f"{family:16}{len(own):4} products, mean {mean:.3f}, worst {own[worst]:.2f} at {worst[1:4]}")


if __name__ == "__main__":
    main()

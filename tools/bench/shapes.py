"""Which shapes each case is measured at, and how the command line picks among them. It imports no framework."""

import argparse
import re
from collections.abc import Iterable, Sequence
from typing import Any

Shape = tuple[Any, ...]
Step = tuple[str, Shape]  # a case and one of its shapes

LARGE_WEIGHTS = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)]
WEIGHTS = [*LARGE_WEIGHTS, (1024, 7168)]
DECODE_ROWS, PREFILL_ROWS = [1, 8, 16, 32, 64], [128, 256, 1024, 4096]
CUBE = (4096, 4096, 4096)
SMALL_GEMMS = [(m, 4096, 4096) for m in (1, 16, 64)]
LARGE_GEMMS = [(128, 4096, 7168), (512, 4096, 4096), CUBE, (4096, 7168, 2048), (8192, 8192, 8192)]
FP8_RECIPES = ["tensor", "row", "1x128_128x128", "1x128_1x128"]
BLOCK_FORMATS = ["mxfp8", "mxfp4", "nvfp4"]
QUANTIZE_FORMATS = ["fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4", "fp8_tensor"]
ACTIVATIONS = [(1, 4096), (64, 4096), (1024, 4096), (4096, 2048), (8192, 14336), (32768, 4096)]
STREAMS = [(tokens, hidden) for hidden in (4096, 7168) for tokens in (1, 16, 128, 1024, 8192)]
# A cliff lies just before a tile or a kernel changes, so each round count comes with the one after it.
SWEEP_ROWS = sorted({step * 2**power + extra for step in (2, 3) for power in range(12) for extra in (0, 1)} | {1, 8192})


def _products(rows: list[int], weights: list[tuple[int, int]]) -> list[Shape]:
    return [(m, n, k) for n, k in weights for m in rows]


def _scaled(recipes: list[str], gemms: Sequence[Shape], dtype: str = "bfloat16") -> list[Shape]:
    return [(recipe, *mnk, dtype) for recipe in recipes for mnk in gemms]


_LARGE_FP8 = _scaled(FP8_RECIPES, LARGE_GEMMS) + _scaled(FP8_RECIPES, [CUBE], "float32")

# case: (the names of its shape's parts, its shapes). Shapes with one weight are adjacent, so that they can share it.
CASES: dict[str, tuple[str, Sequence[Shape]]] = {
    "mxfp8_linear": ("m n k", _products(DECODE_ROWS + PREFILL_ROWS, WEIGHTS)),
    "scaled_addmm": (
        "recipe m n k dtype",
        _scaled(FP8_RECIPES, SMALL_GEMMS) + _LARGE_FP8 + _scaled(BLOCK_FORMATS, [*SMALL_GEMMS, CUBE]),
    ),
    "swiglu_quant": ("m k", ACTIVATIONS),
    "mhc_pre_big_fuse": ("m hidden splits", [(*shape, splits) for splits in (1, 8) for shape in STREAMS]),
    "mhc_post": ("m hidden", STREAMS),
    "linear": ("m n k", _products(DECODE_ROWS + PREFILL_ROWS, WEIGHTS) + _products(DECODE_ROWS, [(2880, 2880)])),
    "tgv_block": ("format m n k", [(name, *mnk) for name in BLOCK_FORMATS for mnk in _products([1, 8], WEIGHTS)]),
    "mhc_prenorm": ("m hidden", STREAMS),
    "mhc_pre": ("m hidden", STREAMS),
    "mhc_fused_post_pre": ("m hidden", STREAMS),
    "quantize": ("format m k", [(name, *shape) for name in QUANTIZE_FORMATS for shape in ACTIVATIONS]),
    "scaled_mm": ("recipe m n k dtype", _LARGE_FP8),
    "m_sweep": ("case m", [(case, m) for case in ("mxfp8_linear", "scaled_addmm", "linear") for m in SWEEP_ROWS]),
}

# The five ops at a decode step, where host time is measured.
DECODE_STEPS: list[Step] = [
    ("swiglu_quant", (1, 4096)),
    ("mxfp8_linear", (1, 4096, 4096)),
    ("scaled_addmm", ("1x128_128x128", 16, 4096, 4096, "bfloat16")),
    ("mhc_pre_big_fuse", (1, 4096, 1)),
    ("mhc_post", (1, 4096)),
    ("linear", (1, 4096, 4096)),
]
# A first call is also timed for the plans that take the longest to compile.
FIRST_STEPS: list[Step] = [
    *DECODE_STEPS,
    ("quantize", ("nvfp4", 4096, 2048)),
    ("mhc_prenorm", (1, 4096)),
    ("mhc_pre", (16, 4096)),
    ("mhc_fused_post_pre", (16, 4096)),
    ("linear", CUBE),
    ("mxfp8_linear", CUBE),
    ("mxfp8_linear", (1024, 6144, 4096)),
    *(("scaled_addmm", shape) for shape in _scaled(["row", "1x128_1x128", "nvfp4"], [CUBE])),
]


def named(case: str, shape: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(CASES[case][0].split(), shape, strict=True))


def spell(shape: Iterable[Any]) -> str:
    return ",".join(map(str, shape))


def _matches(part: str, value: Any) -> bool:
    if bounds := re.fullmatch(r"(\d+)-(\d+)", part):
        return isinstance(value, int) and int(bounds[1]) <= value <= int(bounds[2])
    return part in ("*", str(value))


def select(cases: Iterable[str], patterns: Sequence[str]) -> list[Step]:
    """A pattern with `*` or a range picks among a case's own shapes; any other is a shape. Its length must fit."""
    steps: list[Step] = []
    unused = set(patterns)
    for case in cases:
        names, shapes = CASES[case][0].split(), CASES[case][1]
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


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options that `measure` and `plans` share."""
    forms = "\n".join(f"  {case:20}{spell(names.split()):22}{spell(each[0])}" for case, (names, each) in CASES.items())
    made = argparse.ArgumentParser(
        description=description,
        epilog=f"ops, the parts of their shapes, and an example:\n{forms}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    made.add_argument("--shape", nargs="+", default=[], help="such as 16,4096,4096; '1-64,*,*' picks among the usual")
    made.add_argument("--budget", type=float, default=float("inf"), metavar="SECONDS", help="stop cleanly by then")
    return made

"""The speed-up at each shape, against M."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from tools.bench import comparisons
from tools.bench.cases import CASES
from tools.bench.comparisons import Comparison
from tools.bench.results import Results

PRODUCT_PANELS = {
    "tgv_gemm, bf16": [comparisons.DENSE, comparisons.DENSE_EARLY],
    "scaled_mm": [comparisons.MM_TENSOR, comparisons.MM_ROW, comparisons.MM_BLOCK],
    "scaled_addmm": [comparisons.ADDMM_ROW, comparisons.ADDMM_BLOCK],
    "MXFP8 layer, against cuBLAS on bf16 weights": [comparisons.LAYER],
}
PACKED_PANELS = {
    "4-bit weights": comparisons.PACKED_4_BIT,
    "FP8 weights": comparisons.PACKED_8_BIT,
    "FP8 weights and activations": comparisons.FP8_ACTIVATIONS,
    "sm_80's code paths, against Marlin": [comparisons.PORTABLE_INT4],
}
MOE_PANELS = {
    "4-bit experts": [each for each in comparisons.MOE_FORMATS if each.title.endswith("4")],
    "FP8 experts": [each for each in comparisons.MOE_FORMATS if "fp8" in each.title],
    "bf16 experts": [each for each in comparisons.MOE_FORMATS if "bf16" in each.title],
    "sm_80's code paths, against Marlin": [comparisons.PORTABLE_MOE],
}
MHC_PANELS = {each.title.replace("`", ""): [each] for each in comparisons.MHC_FUSE}
MHC_PANELS["With their projections"] = comparisons.MHC_PROJECT
BY_SECTION = {"packed": PACKED_PANELS, "moe": MOE_PANELS, "products": PRODUCT_PANELS, "mhc": MHC_PANELS}


def points(results: Results, comparison: Comparison) -> list[tuple[int, float]]:
    pairs = [pair for selection in comparison.selections for pair in selection.pairs(results)]
    return [
        (CASES[own["op"]].named(own["shape"])["m"], peer["us"] / own["us"])
        for own, peer in pairs
        if peer and "us" in own
    ]


def draw(results: Results, panels: Mapping[str, Sequence[Comparison]], path: Path) -> None:
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        axes.set_title(title)
        axes.axhline(1, color="gray", linestyle=":")
        for comparison, marker in zip(rows, "o^sv", strict=False):
            if found := points(results, comparison):
                axes.plot(*zip(*found, strict=True), marker, ms=4, label=comparison.title.replace("`", ""))
                axes.legend(frameon=False, fontsize=8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.grid(alpha=0.3)
    cases = [selection.case for rows in panels.values() for each in rows for selection in each.selections]
    figure.suptitle(", ".join(dict.fromkeys(machine["card"] for machine in results.machines(cases))))
    figure.supxlabel("M (tokens)")
    figure.supylabel("speed-up over the best peer")
    figure.savefig(path, dpi=110)

"""What is compared with what. A figure is a speed-up: the other's time over nvkern's."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from tools.bench.cases import CASES, CONTENDERS, experts, grouped, packed, training
from tools.bench.cases.dense import EARLY
from tools.bench.cases.scaled import BLOCKS, FAST
from tools.bench.contenders import INVARIANT, LABELS, Options, Where
from tools.bench.results import FLOOR, Results, Selection
from tools.bench.weights import BLOCKS as FP8_BLOCKS
from tools.bench.weights import EIGHT_BIT, FOUR_BIT, ROWS

RANGES = {"M ≤ 16": (1, 16), "17 to 64": (17, 64), "65 to 512": (65, 512), "above 512": (513, 1 << 30)}
DRAWN = ["linear", "mxfp8_linear", "scaled_mm", "scaled_addmm"]
PORTABLE_CASES = ["portable_linear", "portable_mxfp8"]
PACKED_CASES, MOE_CASES, GROUPED_CASES = packed.NAMES, experts.NAMES, grouped.NAMES
PACKED_RANGES = {"M ≤ 16": (1, 16), "17 to 256": (17, 256), "above 256": (257, 1 << 30)}
DENSE_PEERS = ("cublas", "deep_gemm", "flashinfer")
FP8_PEERS = ("cublaslt", "deep_gemm", "torch")
NO_PDL = {"pdl": False}


@dataclass(frozen=True)
class Outcome:
    ratios: list[tuple[float, str]]  # each with the name of its shape
    planned: int
    failures: int
    at_the_floor: set[str]  # the names of the shapes at which nvkern is within a tenth of it

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(ratio for ratio, _ in self.ratios)

    @property
    def worst(self) -> tuple[float, str]:
        return min(self.ratios)


@dataclass(frozen=True)
class Comparison:
    title: str
    against: str
    selections: Sequence[Selection]

    def within(self, least: int, most: int = 1 << 30) -> "Comparison":
        """Only the shapes with so many rows."""

        def narrowed(each: Selection) -> Selection:
            return dataclasses.replace(each, where=lambda shape: each.where(shape) and least <= shape.m <= most)

        return dataclasses.replace(self, selections=[narrowed(each) for each in self.selections])

    def is_in(self, results: Results) -> bool:
        """In a run with no candidates, a default plan would be held against itself."""
        compared = [each.case for each in self.selections if "candidate" in each.peers]
        return all(machine["candidates"] for machine in results.machines(compared))

    def outcome(self, results: Results) -> Outcome:
        pairs = [pair for each in self.selections for pair in each.pairs(results)]
        ratios, at_the_floor = [], set()
        for own, peer in pairs:
            if peer and "us" in own:
                words = [part for part in own["shape"] if isinstance(part, str) and part != "bfloat16"]
                if len({each.case for each in self.selections}) > 1:
                    words.insert(0, own["op"])
                elif CASES[own["op"]].draw and "recipe" in CASES[own["op"]].parts:
                    words = []  # the title names the recipe
                sizes = "x".join(str(part) for part in own["shape"] if isinstance(part, int))
                ratios.append((peer["us"] / own["us"], name := " ".join([*words, sizes])))
                at_the_floor |= {name} if own["us"] <= 1.1 * (own.get("floor_us") or 0) else set()
        planned = sum(len(each.shapes(results.seed)) for each in self.selections)
        return Outcome(ratios, planned, sum("failed" in own for own, _ in pairs), at_the_floor)


def _one(
    title: str, against: str, case: str, peers: Sequence[str], where: Where = lambda _: True, **options: Options
) -> Comparison:
    return Comparison(title, against, [Selection(case, peers, where, **options)])


def _recipe(*names: str) -> Where:
    return lambda shape: shape.recipe in names


def _is_one_pass(shape: SimpleNamespace) -> bool:
    return shape.m >= 1024 and shape.format not in ("fp8_tensor", "nvfp4")


def _scaled(case: str, recipe: str, words: str) -> Comparison:
    against = "cuBLASLt, torch" + ", DeepGEMM" * (recipe == BLOCKS) + ", with the add" * (case == "scaled_addmm")
    return _one(f"`{case}`, {words} scales", against, case, FP8_PEERS, _recipe(recipe))


def _with_candidates(title: str, cases: Sequence[str]) -> Comparison:
    return Comparison(title, "the best candidate", [Selection(c, ["nvkern", "candidate"]) for c in cases])


# On the draw

_ALL_DENSE = "cuBLAS, DeepGEMM, FlashInfer"
DENSE = _one("`tgv_gemm`, bf16", _ALL_DENSE, "linear", DENSE_PEERS)
DENSE_EARLY = _one("`tgv_gemm`, bf16, `constant_b=True`", _ALL_DENSE, "linear", DENSE_PEERS, own=EARLY)
MM_TENSOR = _scaled("scaled_mm", "tensor", "tensor")
MM_ROW, MM_BLOCK = _scaled("scaled_mm", "row", "row"), _scaled("scaled_mm", BLOCKS, "block")
ADDMM_ROW, ADDMM_BLOCK = _scaled("scaled_addmm", "row", "row"), _scaled("scaled_addmm", BLOCKS, "block")
LAYER = _one("MXFP8 layer", "cuBLAS on bf16 weights", "mxfp8_linear", ["cublas_bf16"])
HEADLINE = [DENSE, DENSE_EARLY, MM_TENSOR, MM_ROW, MM_BLOCK, ADDMM_ROW, ADDMM_BLOCK, LAYER]

# nvkern against itself, on the draw

PLANS = _with_candidates("The default plan", DRAWN)
INVARIANCE = Comparison("Batch-invariant", "the default", [Selection(c, ["nvkern"], own=INVARIANT) for c in DRAWN])
WITH_PDL = Comparison("With PDL", "without", [Selection(c, ["nvkern"], theirs=NO_PDL) for c in DRAWN])
WITH_CONSTANT_B = Comparison(
    "With `constant_b`",
    "without",
    [
        Selection("linear", ["nvkern"], own=EARLY),
        *(Selection(case, ["nvkern"], own={"constant_b": True}) for case in ("scaled_mm", "scaled_addmm")),
    ],
)
OWN = [PLANS, INVARIANCE, WITH_PDL, WITH_CONSTANT_B]

# On sm_80's code paths

PORTABLE_DENSE = _one("`tgv_gemm`, on sm_80's code paths", "Triton on `mma.sync`", "portable_linear", ["triton"])
PORTABLE_LAYER = _one("MXFP8 layer, on sm_80's code paths", "Marlin", "portable_mxfp8", ["marlin"])
PORTABLE_PLANS = _with_candidates("The default plan, on sm_80's code paths", PORTABLE_CASES)
PORTABLE = [PORTABLE_DENSE, PORTABLE_LAYER, PORTABLE_PLANS]

# Packed weights, on their draw


def _with_all_peers(title: str, case: str) -> Comparison:
    peers = sorted(name for each, name in CONTENDERS if each == case and name != "nvkern")
    return _one(title, ", ".join(LABELS[name] for name in peers), case, peers)


PACKED_4_BIT = [_with_all_peers(f"`linear`, {name}", f"packed_{name}") for name in FOUR_BIT]
PACKED_8_BIT = [_with_all_peers(f"`linear`, {name}", f"packed_{name}") for name in EIGHT_BIT]
FP8_ACTIVATIONS = [_with_all_peers(f"`linear`, {name}, `fp8_activations`", f"w8a8_{name}") for name in EIGHT_BIT]
PORTABLE_INT4 = _with_all_peers("`linear`, int4, on sm_80's code paths", "portable_int4")
PACKED = [*PACKED_4_BIT, *PACKED_8_BIT, *FP8_ACTIVATIONS, PORTABLE_INT4]
FUSED = [
    _one(f"`linear` with {words}", "the plain product", "packed_fused", ["nvkern"], own=options)
    for words, options in [("`swiglu`", packed.GATED), ("an addend", packed.ADDED)]
]

# Experts and grouped products, on their draws


def _pooled(title: str, against: str, rows: Sequence[Comparison]) -> Comparison:
    return Comparison(title, against, [selection for each in rows for selection in each.selections])


MOE_FORMATS = [_with_all_peers(f"`moe`, {name}", f"moe_{name}") for name in experts.FORMATS]
MOE_FORMATS += [_with_all_peers(f"`moe`, {FP8_BLOCKS}, `fp8_activations`", "moe_w8a8")]
MOE_POOLED = _pooled("`moe`, all of these", "the best peer", MOE_FORMATS)
MOE_FLOOR = Comparison(
    MOE_POOLED.title, "the memory floor", [Selection(c.case, [FLOOR]) for c in MOE_POOLED.selections]
)
PORTABLE_MOE = _with_all_peers("`moe`, int4, on sm_80's code paths", "portable_moe")
MOE = [*MOE_FORMATS, MOE_POOLED, MOE_FLOOR, PORTABLE_MOE]
GROUPED_PADDED = [
    _one("`grouped_mm`, bf16", "DeepGEMM on padded groups", "grouped_bf16", ["deep_gemm"]),
    _one("`scaled_grouped_mm`, block scales", "DeepGEMM on padded groups", f"grouped_{FP8_BLOCKS}", ["deep_gemm"]),
]
GROUPED_POOLED = _pooled("Grouped products", "DeepGEMM on padded groups", GROUPED_PADDED)
GROUPED = [
    *GROUPED_PADDED,
    _one("`grouped_mm`, bf16", "torch", "grouped_bf16", ["torch"]),
    _one("`scaled_grouped_mm`, row scales", "torch", f"grouped_{ROWS}", ["torch"]),
]

# On fixed shapes

_FLOOR = "the memory floor"
FIXED_PRODUCTS = [
    _one("MXFP8 layer, M ≤ 16", "Humming", "mxfp8_decode", ["humming"]).within(1, 16),
    _one("MXFP8 layer, M = 32, 64", "Humming, cuBLAS on bf16", "mxfp8_decode", ["humming", "cublas_bf16"]).within(32),
    _one("Block-scaled `tgv_gemm`, MXFP8, M ≤ 8", _FLOOR, "tgv_block", [FLOOR], _recipe("mxfp8")),
    _one("Block-scaled `tgv_gemm`, FP4, M ≤ 8", _FLOOR, "tgv_block", [FLOOR], _recipe("mxfp4", "nvfp4")),
    _one("`scaled_addmm`, MX and NVFP4, M ≤ 16", _FLOOR, "addmm_block", [FLOOR]).within(1, 16),
    _one("`scaled_addmm`, MX and NVFP4, M = 32, 64", _FLOOR, "addmm_block", [FLOOR]).within(32, 64),
    _one("`scaled_addmm`, MX and NVFP4, M = 4096", "cuBLAS on bf16", "addmm_block", ["cublas_bf16"]).within(65),
]
SWIGLU = [
    _one("SwiGLU", "TileKernels", "swiglu_quant", ["tile_kernels"]),
    _one("SwiGLU", "Humming, which takes no `prob`", "swiglu_quant", ["humming"]),
]
TRANSPOSED = _one("`quantize(x.T)`", "a row-major input", "quantize_transposed", ["nvkern"], theirs=training.ROW_MAJOR)
GRADIENT_STEPS = [
    _one(f"A weight gradient's step{words}", "cuBLAS on bf16, with the add", "gradient_step", ["cublas_bf16"], own=own)
    for words, own in [("", {}), (", `use_fast_accum`", training.FAST), (", delayed scaling", training.DELAYED)]
]
QUANTIZE = [_one("`quantize` by block or row, M ≥ 1024", _FLOOR, "quantize", [FLOOR], _is_one_pass)]
QUANTIZE += [TRANSPOSED, *GRADIENT_STEPS]
MHC_FUSE = [
    _one("`mhc_pre_big_fuse`", "TileKernels, FlashInfer", "mhc_pre_big_fuse", ["tile_kernels", "flashinfer"]),
    _one("`mhc_pre_big_fuse_with_prenorm`", "FlashInfer", "mhc_prenorm", ["flashinfer"]),
    _one("`mhc_post`", "FlashInfer, `torch.compile`", "mhc_post", ["flashinfer", "torch_compile"]),
]
MHC_PROJECT = [
    _one(f"`{case}`, no RMSNorm", "peers in sequence", case, ["sequence"]) for case in ("mhc_pre", "mhc_fused_post_pre")
]


def _with_baseline(title: str, case: str, *variants: Options) -> Comparison:
    def selection(options: Options) -> Selection:
        def is_offered(shape: SimpleNamespace) -> bool:
            return CONTENDERS[case, "nvkern"].when(SimpleNamespace(**vars(shape), **options))

        return Selection(case, ["baseline"], is_offered, options, options)

    return Comparison(title, "the baseline", [selection(options) for options in variants or [{}]])


BASELINE = [
    _with_baseline("MXFP8 layer, M ≤ 16", "mxfp8_decode").within(1, 16),
    _with_baseline("MXFP8 layer, M = 32, 64", "mxfp8_decode").within(32),
    _with_baseline("MXFP8 layer, M ≥ 128", "mxfp8_prefill"),
    _with_baseline("`scaled_addmm`, FP8, M ≤ 64", "addmm_fixed", {}, FAST).within(1, 64),
    _with_baseline("`scaled_addmm`, FP8, M ≥ 4096", "addmm_fixed", {}, FAST).within(4096),
    _with_baseline("`scaled_addmm`, MX and NVFP4", "addmm_block"),
    _with_baseline("`tgv_gemm`, M ≤ 64", "linear_fixed"),
    _with_baseline("`tgv_gemm`, M ≤ 64, PDL and `constant_b`", "linear_fixed", EARLY),
    _with_baseline("Block-scaled `tgv_gemm`", "tgv_block"),
    *(
        _with_baseline(f"`{case}`", case)
        for case, each in CASES.items()
        if "n" not in each.parts.split() and not each.draw
    ),
]

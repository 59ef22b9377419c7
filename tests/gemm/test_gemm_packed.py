"""Each kernel is right on each packed layout, and with a gate, whether or not a default plan would take it."""

import dataclasses
import random
import zlib

import pytest

from nvkern.gemm import sm80, sm90, sm90_choice, small, tiling
from nvkern.gemm.tiling import Kernel, Multicast, Tiling
from nvkern.runtime.device import get_device
from tests.support.gemm_cases import BF16, FP16, FP32, check_every_plan
from tests.support.weight_cases import random_case

GATED = {"activation": "swiglu", "bias": BF16}
CALLS = {
    "int4": ("int4", {"bias": FP32}),
    "int4-gated-fp16": ("int4", {"dtype": FP16, "group_size": 64, "activation": "geglu", "addend": "separate"}),
    "uint4-32": ("uint4", {"group_size": 32, "addend": "in_place"}),
    "uint4-mixed-gated": ("uint4", {"scale_dtype": FP16, "group_size": 384, **GATED}),
    "uint4-mixed-32-gated-fp16": ("uint4", {"dtype": FP16, "scale_dtype": FP32, "group_size": 32, **GATED}),
    "int4-mixed": ("int4", {"scale_dtype": FP32, "layout": "padded"}),
    "mxfp4-gated": ("mxfp4", {"activation": "swiglu_oai", "clamp_limit": 1.5, "bias": FP32}),
    "mxfp4-fp16": ("mxfp4", {"dtype": FP16}),
    "nvfp4": ("nvfp4", {"by_rows": True, "addend": "separate"}),
    "nvfp4-gated-fp16": ("nvfp4", {"dtype": FP16, "by_rows": True, **GATED}),
    "mxfp8-gated": ("mxfp8", GATED),
    "fp8_row-gated-fp16": ("fp8_row", {"dtype": FP16, **GATED}),
    "fp8_128x128": ("fp8_128x128", {"bias": BF16}),
    "fp8_128x128-gated": ("fp8_128x128", GATED),
    "fp8_1x128-gated": ("fp8_1x128", GATED),
    "plain-gated": ("plain", {"addend": "in_place", "layout": "padded", **GATED}),
    "rounded-row-gated": ("fp8_row", {"fp8_activations": True, **GATED}),
    "rounded-128x128-gated": ("fp8_128x128", {"fp8_activations": True, **GATED}),
    "rounded-1x128-gated": ("fp8_1x128", {"fp8_activations": True, **GATED}),
}
# With a gate, only the second has its up rows at a multiple of 128.
SIZES = [(3, 216, 1120), (13, 512, 2400), (139, 421, 2400), (285, 664, 96), (1100, 4696, 352)]


def smalls(p, problem, gpu):
    return [each.plan(p, gpu) for choices in small.choices(problem, gpu) for each in choices if p.m <= 32]


def hopper_plans(p, problem, gpu, generator):
    """Two widths of each kernel, on each kind of cluster. The widths are the same at every size, to save compiling."""
    widths = tiling.Widths(*(generator.sample(each, min(len(each), 2)) for each in sm90_choice.widths(problem.kind)))
    legal = tiling.table(p.format, tiling.Widths(*map(tuple, widths))).rows()
    legal = [each for each in legal if problem.suits(each) and each.planes * p.m * p.n < 2**23]
    random.Random(p.m).shuffle(legal)
    kinds = {(sm90.kernel(problem.kind, t), t.multicast, t.splits > 1, t.planes > 1, t.turns): t for t in legal}
    plans = [sm90.plan(p, gpu, t) for t in kinds.values()]
    mains = [t for t in legal if t.kernel is Kernel.PERSISTENT and t.swap and t.multicast == Multicast.COLUMNS]
    tails = [t for t in kinds.values() if t == Tiling(*t[:5], turns=t.turns)]
    mains = [*mains[:1], *{t.splits: t for t in legal if t.kernel is Kernel.SPLIT_K and t.may_lead}.values()]
    few = dataclasses.replace(gpu, sms=14)  # so that these sizes leave tails
    return plans + [sm90.plan(p, few, main, tail) for main in mains for tail in tails if p.format.packing]


def tiled_plans(p, problem, gpu, generator):
    tiles = generator.sample([each for each in sm80.tiles(p.format) if each.allows(p.format, p.terms, gpu)], 3)
    tiles = [each._replace(planes=planes) for each in tiles for planes in (1, 3)]
    tiles = [each for each in tiles if each.suits(problem, gpu)]
    few = dataclasses.replace(gpu, sms=14)
    pairs = zip(tiles, reversed(tiles), strict=True) if p.can_cut else ()
    return [each.plan(p, gpu) for each in tiles] + [main.plan(p, few, tail) for main, tail in pairs]


@pytest.mark.parametrize("call", CALLS)
def test_kernels(gpu, call):
    name, options = CALLS[call]
    card = get_device(0).gpu
    for sizes in SIZES:
        case = random_case(name, *sizes, **options)
        default = case.default_plan(card)
        before = [launch for launch in default.launches if not launch.variant.file.startswith("gemm/")]

        def plans_for(p, default=default, before=before):
            problem, generator = tiling.Problem.of(p), random.Random(zlib.crc32(call.encode()))
            plans = smalls(p, problem, card)
            plans += (hopper_plans if card.has_wgmma else tiled_plans)(p, problem, card, generator)
            return [
                dataclasses.replace(each, launches=[*before, *each.launches], scratch=default.scratch | each.scratch)
                for each in plans
            ]

        check_every_plan(case, gpu, plans_for)

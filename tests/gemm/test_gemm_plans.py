"""The GEMM ops' plans, for every kind of GPU. Calls are only rehearsed, so their arrays are never touched."""

import functools

import numpy as np
import pytest

import nvkern
from nvkern.core import plan, preparation
from nvkern.core.formats import ceil_div, round_up
from nvkern.gemm.product import BITS
from nvkern.runtime.gpu import TYPICAL
from tests.support.gemm_cases import (
    BF16,
    BLOCK,
    E4M3,
    E8M0,
    FORMATS,
    FP4,
    FP16,
    FP32,
    MN_K4,
    NV,
    PLAIN,
    ROW,
    TENSOR,
    TILE,
)
from tests.support.launches import check_launch

CALLS_FOR_EACH_FORMAT = 8
ROW_COUNTS = [1, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 4096]


def matrix(rows, k, dtype):
    return np.empty((rows, k // 2 if dtype == FP4 else k), dtype)


def scale(form, side, rows, k):
    recipe = getattr(form, f"recipe_{side}")
    if recipe is None:
        return None
    if form.swizzle is None:
        shapes = {TENSOR: (1,), ROW: (rows, 1), BLOCK: (rows, ceil_div(k, 128))}
        array = np.empty(shapes.get(recipe, (ceil_div(rows, 128), ceil_div(k, 128))), FP32)
        return array.T if recipe is TILE or (recipe is ROW and side == "b") else array
    blocks = ceil_div(k, {NV: 16, BLOCK: 128}.get(recipe, 32))
    padded = round_up(rows, 4 if form.swizzle is MN_K4 else 128), round_up(blocks, 4)
    return np.empty((rows, blocks) if form.swizzle is PLAIN else padded, E4M3 if recipe is NV else E8M0)


def rehearse(form, m, n, k, rng):
    """The signatures of one call, with a random epilogue."""
    n, k = n if form.op == "tgv" else round_up(n, 16), round_up(k, form.k_multiple)
    a, b, scale_a, scale_b = matrix(m, k, form.a), matrix(n, k, form.b), scale(form, "a", m, k), scale(form, "b", n, k)
    early = {"constant_b": True, "pdl": True} if rng.random() < 0.5 else {}
    with preparation.rehearsal() as collected:
        if form.op == "layer":
            layer = nvkern.MxFp8MarlinLinear(k, n)
            layer.set_weight(b, scale_b)
            nvkern.MxFp8MarlinLinear.fuse(layer)(a)
        elif form.op == "tgv":
            bias = np.empty(n, FP16 if form.a == FP16 else BF16) if rng.random() < 0.5 else None
            swizzle = {"swizzle": form.swizzle}
            nvkern.tgv_gemm(a, b.T, bias, a_descale=scale_a, b_descale=scale_b, **swizzle, **early)
        else:
            operands = a, b.T, scale_a, form.recipe_a, scale_b, form.recipe_b, form.swizzle, form.swizzle
            dtype, options = (BF16, FP16, FP32)[rng.integers(3)], {"use_fast_accum": form.fast, **early}
            if rng.random() < 0.4:
                nvkern.scaled_mm(*operands, None if dtype == FP32 else np.empty(n, dtype), dtype, **options)
            else:
                addend = np.empty((m, n + rng.choice([0, 0, 3, 8])), dtype)[:, :n]
                nvkern.scaled_addmm_(addend, *operands, alpha=int(rng.random() < 0.9), **options)
    return [signature for signature, _ in collected]


@functools.cache
def calls():
    rng, signatures = np.random.default_rng(0), []

    def size(most):
        return round(most ** rng.random())

    for form in FORMATS.values():
        shapes = [(int(rng.choice(ROW_COUNTS)), 8 * size(2048), 8 * size(2048)) for _ in range(CALLS_FOR_EACH_FORMAT)]
        shapes += [(size(8192), size(8192), size(8192)), (2**21 + 1, 16, 32), (3, 2**22 + 1, 32), (17, 16, 2**22)]
        signatures += [signature for shape in shapes for signature in rehearse(form, *shape, rng)]
    return [(signature.op, plan.check(signature).arguments) for signature in signatures]


@pytest.mark.parametrize("arch", TYPICAL)
def test_a_default_plan_launches_only_listed_kernels(arch):
    gpu = TYPICAL[arch]
    listed = functools.cache(lambda op: set(op.variants(gpu)))
    launches = [(op, launch) for op, arguments in calls() for launch in next(iter(op.choose(arguments, gpu))).launches]
    assert {(op.name, launch.variant.name) for op, launch in launches if launch.variant not in listed(op)} == set()


@pytest.mark.parametrize("arch", TYPICAL)
def test_every_candidate_can_be_launched_and_has_a_name_of_its_own(arch):
    gpu = TYPICAL[arch]
    for op, arguments in calls():
        candidates = list(op.choose(arguments, gpu))
        assert len({frozenset(each.config.items()) for each in candidates}) == len(candidates) > 0, arguments
        for candidate in candidates:
            try:
                for launch in candidate.launches:
                    check_launch(launch, gpu, op, arguments, candidate.scratch)
            except Exception as error:
                error.add_note(f"in the plan {dict(candidate.config)} of {op.name} for {arguments}")
                raise


def test_every_warp_of_a_small_plan_but_at_most_one_has_a_batch():
    plans = (each for op, arguments in calls() for each in op.choose(arguments, TYPICAL["sm_90a"]))
    for (launch,) in (each.launches for each in plans if each.config.get("kernel") == "small"):
        _, weights, _, _, _, units, *_ = launch.variant.name.split(", ")
        tile_k = int(units) * (32 if weights == "Mxfp8" else 512 // BITS[weights])
        assert launch.grid[2] * launch.block // 32 <= ceil_div(launch.params["k"], tile_k) + 1

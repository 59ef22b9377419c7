"""The host's side of the Hopper GEMM, on products that are described directly."""

import dataclasses
import itertools
import json
import random

import numpy as np
import pytest

from nvkern.core.formats import DType
from nvkern.core.plan import named_plan
from nvkern.gemm import choice, cost, sm90, sm90_choice, tiling
from nvkern.gemm.arrays import Matrix, Vector
from nvkern.gemm.product import Terms
from nvkern.gemm.tiling import Kernel, Kind, Multicast, Problem, Shape, Tiling
from nvkern.runtime import compiler, params
from nvkern.runtime.gpu import TYPICAL
from nvkern.runtime.params import Address, Scalar, TensorMap
from tools.bench import fit
from tools.bench.families import FAMILIES, Trial, trials

H100 = TYPICAL["sm_90a"]


def product(family="dense", m=300, n=528, k=1024, **changes):
    return dataclasses.replace(Trial(family, m, n, k, False).product, **changes)


def tilings(p):
    return [each for each in tiling.table(p.format, tiling.EVERY_WIDTH).rows() if Problem.of(p).suits(each)]


def gemms(plan):
    return [launch for launch in plan.launches if launch.variant.file == sm90.FILE]


def arrays_of(launch):
    values = (value for _, value in params.assign(launch.variant.file, launch.params))
    addresses = (value.data if isinstance(value, TensorMap) else value for value in values)
    return {each.array for each in addresses if isinstance(each, Address)}


def work_of(launch):
    """The row, the column and the steps of each block's tiles, as gemm/sm90/schedulers.cuh hands them out."""
    p, order, size = launch.params, launch.params["order"], launch.cluster[0]
    for block, plane in itertools.product(range(launch.grid[0]), range(launch.grid[1])):
        split = plane * size + block % size if "SplitK," in launch.variant.name else 0
        first = split * p["steps"] + min(split, p["longer_splits"])
        for unit in range(block // size, order["units"], launch.grid[0] // size):
            band, within = divmod(unit, order["band_units"]["value"])
            height = 1 << order["height_log2"] if band < order["full_bands"] else order["last_height"]["value"]
            across, down = divmod(within, height)
            down += band << order["height_log2"]
            down = 2 * down + block % 2 if p["multicast"] == Multicast.COLUMNS else down
            across = 2 * across + block % 2 if p["multicast"] == Multicast.ROWS else across
            steps = slice(first, first + p["steps"] + (split < p["longer_splits"]))
            yield down * p["tile_rows"], across * p["tile_columns"], steps


@pytest.mark.parametrize("seed", range(40))
def test_the_blocks_of_a_plan_take_each_step_of_each_output_once(seed):
    generator = random.Random(seed)
    sizes = generator.randint(1, 700), 16 * generator.randint(1, 200), 32 * generator.randint(1, 40)
    p, gpu = (
        product(generator.choice(list(FAMILIES)), *sizes),
        dataclasses.replace(H100, sms=generator.choice([6, 132])),
    )
    main = generator.choice([each for each in tilings(p) if (each.kernel is Kernel.PERSISTENT) == seed % 2])
    tail = generator.choice(tilings(p)) if seed % 2 else None
    taken = np.zeros((p.m, p.n, Problem.of(p).steps), np.uint8)
    for launch, t in zip(gemms(sm90.plan(p, gpu, main, tail)), (main, tail), strict=False):
        m, n = launch.params["m"], launch.params["n"]
        part = taken[-m:, -n:] if launch.params["independent"] else taken[:m, :n]
        part, depth = part.swapaxes(0, 1) if t.swap else part, tiling.depth_of(p.format, t)
        for row, column, steps in work_of(launch):
            assert steps.stop - steps.start >= t.turns
            tile = part[row : row + launch.params["tile_rows"], column : column + launch.params["tile_columns"]]
            tile[..., depth * steps.start : depth * steps.stop] += 1
    assert (taken == 1).all()


def test_the_compiler_agrees_on_every_tilings_stages_and_finds_room_for_enough_of_them():
    claims = set()
    for family, dtype in itertools.product(FAMILIES, (DType.BF16, DType.FP32)):
        p = product(family, m=256, k=32 * 499, out=Matrix(Address("out"), dtype, 4096, 16))
        for t in (each for each in tilings(p) if each.tile_n % 32 == 0 or each.kernel is Kernel.PERSISTENT):
            if t.planes > 1 or (t.kernel is Kernel.SPLIT_K and dtype is DType.FP32):
                continue
            (launch,), shape = gemms(sm90.plan(p, H100, t)), Shape.of(p.format, t, p.m, p.n)
            tile = launch.variant.name.removeprefix("gemm_wgmma<Gemm<").split(", SplitK,")[0].split(", Persistent,")[0]
            size, stages, buffers = (launch.params[name] for name in ("stage_bytes", "stages", "buffers"))
            # A consumer may hold one stage and wait for a second, whose late scales wait for room in a third.
            assert stages >= max(3, 2 * t.turns) and stages % t.turns == 0
            ring = f"{stages} * ({size} + 4 * {tile}::SCALE_WORDS)"
            claims.add(f"{tile}::STAGE_BYTES<{shape.row_groups}> == {size} && {stages} <= MAX_STAGES")
            claims.add(f"{ring} + {buffers} * BUFFER_BYTES + sizeof(Barriers) <= {launch.shared_bytes}")
    program = compiler.program_of(sm90.kernel(Kind.of(product()), Tiling(Kernel.DIRECT, 64, 16)), H100)
    source = "\n".join([program.source, *(f"static_assert({claim});" for claim in sorted(claims))])
    assert compiler.run_nvrtc(dataclasses.replace(program, source=source)).image


FP32_VECTOR = Vector(Address("vector"), DType.FP32, 4, 16)
UNUSUAL_TERMS = {
    "dense": [{"scale_n": FP32_VECTOR}, {"scale_m": FP32_VECTOR, "bias": FP32_VECTOR}, {"alpha": Scalar("alpha")}],
    "layer": [
        {"scale_m": FP32_VECTOR},
        {"alpha": Scalar("alpha")},
        {"out": Matrix(Address("out"), DType.FP32, 4096, 16)},
    ],
    "fp8_128x128": [{"scale_m": FP32_VECTOR}, {"scale_n": FP32_VECTOR}],
}


@pytest.mark.parametrize("m", [4, 40, 3000])
@pytest.mark.parametrize("family", UNUSUAL_TERMS)
def test_a_term_that_a_format_usually_lacks_gets_a_kernel_that_has_it(family, m):
    def kernels(p):
        return [
            launch.variant.name
            for plan in choice.choose(p, H100)
            for launch in plan.launches
            if "Terms" in launch.variant.name
        ]

    assert not any(str(Terms()) in name for name in kernels(product(family, m)))
    for changes in UNUSUAL_TERMS[family]:
        assert all(str(Terms()) in name for name in kernels(product(family, m, **changes))), changes


def test_two_products_share_no_array_or_scratch_unless_they_are_told_to():
    first = product("mxfp8", k=8192)
    a, b = (
        dataclasses.replace(each, data=Address(name), scales=dataclasses.replace(each.scales, data=Address(name)))
        for name, each in (("x", first.a), ("w", first.b))
    )
    second = dataclasses.replace(first, a=a, b=b, out=dataclasses.replace(first.out, data=Address("y") + 512))
    plans = [sm90.plan(p, H100, Tiling(Kernel.SPLIT_K, 64, 128, True, planes=4)) for p in (first, second)]
    used = [set().union(*map(arrays_of, plan.launches)) for plan in plans]
    assert used[1] == {"x", "w", "y", *plans[1].scratch} and len(plans[1].scratch) == 2
    assert not used[0] & used[1]


@pytest.mark.parametrize("constant_b", [False, True])
@pytest.mark.parametrize("family", ["dense", "mxfp8"])
def test_weights_load_early_only_when_promised_or_after_the_products_own_launch(family, constant_b):
    """So a product whose weights an earlier launch of the same plan writes is safe."""
    p, main = product(family, 2100, 4096, constant_b=constant_b), Tiling(Kernel.PERSISTENT, 256, 128, True)
    plan = sm90.plan(p, H100, main, Tiling(Kernel.PERSISTENT, 128, 128, True))
    assert [launch.params["early"].value for launch in gemms(plan)] == [constant_b or family == "mxfp8", True]
    assert [launch.params["independent"] for launch in gemms(plan)] == [False, True]
    assert [launch.follows_own for launch in plan.launches] == [False] + [True] * (len(plan.launches) - 1)


def test_every_tiling_is_found_by_its_config():
    p = product("fp8_row", 2100, 4096)
    plans = choice.choose(p, H100)
    for t in random.Random(0).sample(tilings(p), 100):
        for tail in [None, Tiling(Kernel.DIRECT, 64, 24)][: 1 + (t.kernel is Kernel.PERSISTENT)]:
            plan = sm90.plan(p, H100, t, tail)
            assert named_plan(plans, plan.config) == plan


@pytest.mark.parametrize(
    "changes",
    [
        {"kernel": "wide"},
        {"tile_m": 0},
        {"tile_m": 272},
        {"tile_n": "8>; evil"},
        {"splits": 9},
        {"planes": 10**30},
        {"turns": 2},
        {"more": 1},
        {"tail_kernel": "direct"},
        {"splits": 8, "planes": 8},
    ],
    ids=str,
)
def test_no_config_names_a_launch_that_the_kernel_cannot_run(changes):
    config, plans = Tiling(Kernel.SPLIT_K, 64, 128, True).config, choice.choose(product(), H100)
    assert named_plan(plans, config) and named_plan(plans, config | changes) is None


def test_a_range_holds_its_counts_and_is_at_most_a_sixteenth_of_them_wide():
    tops = [choice.range_top(m) for m in range(1, 10000)]
    assert tops == sorted(tops) and all(choice.range_top(top) == top for top in tops)
    assert all(m <= top < m + max(8, m / 16) for m, top in enumerate(tops, 1))
    assert len(set(tops[:8192])) < 128


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_invariant_product_is_offered_only_plans_that_cut_k_alike(family):
    orders, h200 = set(), dataclasses.replace(H100, name="NVIDIA H200")
    for m, gpu in itertools.product((1, 9, 40, 200, 3000), (H100, h200)):
        out = Matrix(Address("out"), DType.BF16, 2048, 2 if m == 40 else 16)
        plans = choice.choose(product(family, m, 1024, 8192, batch_invariant=True, out=out), gpu)
        for launch in (launch for plan in plans for launch in plan.launches if "expand" not in launch.variant.name):
            assert launch.variant.file == sm90.FILE and "DirectLoop" not in launch.variant.name.partition("E4m3")[2]
            takes_turns = launch.params["row_groups"] == 1 and "SplitK" in launch.variant.name
            orders.add((launch.params["steps"], launch.params["longer_splits"], takes_turns))
        assert named_plan(plans, Tiling(Kernel.SPLIT_K, 64, 128, True, splits=7).config) is None
        assert named_plan(plans, {"kernel": "small", "warps": 4, "splits": 1, "prefetch": 0}) is None
    assert len(orders) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_keeps_most_sms_busy_on_a_long_k_with_few_rows(family):
    default = next(iter(choice.choose(product(family, 40, 128, 2**20), H100)))
    (launch,) = gemms(default)
    assert launch.grid[0] * launch.grid[1] > H100.sms * 0.9


def test_a_fit_finds_the_rates_that_made_its_measurements(tmp_path):
    true, lines = cost.fitted(), []
    for trial in trials("dense", "test", 12):
        problem = Problem.of(trial.product)
        offered = list(choice.candidates(problem, H100, sm90_choice.widths(problem.kind)))[:60:3]
        times = [[each.plan(trial.product, H100).config, float(each.cost_us)] for each in offered]
        lines.append(json.dumps({"gpu": vars(H100), "trial": trial, "times": times}))
    (tmp_path / "times.jsonl").write_text("\n".join(lines))
    measured, values = fit.read([tmp_path / "times.jsonl"]), json.loads(fit.RATES.read_text())
    np.testing.assert_allclose(measured.predict(true), measured.us)
    values["hardware"]["sm_bytes_per_us"] /= 2
    values["cluster"]["pair_us"] *= 4
    before = np.abs(np.log(measured.predict(cost.Rates.of(values)) / measured.us)).mean()
    fit.fit(measured, values, rounds=5)
    assert np.abs(np.log(measured.predict(cost.Rates.of(values)) / measured.us)).mean() < before / 10

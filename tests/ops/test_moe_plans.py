"""Every candidate plan of `moe` and the grouped products, on a GPU.

`moe` is judged a launch at a time, from what each leaves in scratch that was full of NaN. So the bounds are those of
one product, and a failure names the plan, the launch, and the rows and columns. NVKERN_TEST_PLANS picks plans, as in
`gemm_cases.check_every_plan`.
"""

import functools
import os
from unittest import mock

import numpy as np
import pytest

from nvkern.core import preparation
from nvkern.core.formats import ceil_div
from nvkern.ops.moe import layer_plans
from nvkern.ops.moe.groups import TABLE
from nvkern.runtime import compiler
from nvkern.runtime.device import get_device
from nvkern.runtime.parallel import compile_missing
from tests.support import gemm_cases, moe_cases
from tests.support.backends import bits
from tests.support.forcing import NO_LAUNCH, forcing
from tests.support.gemm_cases import doubles, runs
from tests.support.guarded import GUARD_BYTES, Guarded, with_margins
from tests.support.moe_cases import KINDS

SHAPES = {
    "one token": dict(tokens=1),
    "few slots on many experts": dict(tokens=5, experts=70, top_k=10, width=256, inner=96, routing="wrong"),
    # Blocks of the kernel for sorted, small groups have several items, in tiles of both kinds.
    "30 on wide experts": dict(tokens=30, experts=48, top_k=4, width=4128, inner=352, routing="skewed"),
    "21 skewed": dict(tokens=21, routing="skewed"),
    "85 with wrong ids": dict(tokens=85, routing="wrong"),
    "300 on many experts": dict(tokens=300, experts=40, top_k=2, width=512, inner=256),
    # K goes round every ring, and there are more of the widest tiles than SMs.
    "1500 skewed": dict(tokens=1500, width=1312, inner=416, routing="skewed"),
}
GROUPS = {
    "around a tile": dict(sizes=[128, 130, 65]),
    "mostly empty": dict(sizes=[0, 1, 0, 8, 0], spare=40),
    "all empty": dict(sizes=[0, 0, 0], spare=100),
    "one long row": dict(sizes=[1], n=24576, k=128),
    "each size": dict(sizes=range(70), n=136, k=144, layout="padded"),
    "odd": dict(sizes=[300, 7, 41], spare=3, n=37, layout="odd"),
    "wide": dict(sizes=[900, 0, 257, 3000, 9, 512], spare=300, n=1056, k=1296),
}


def table_of(ends, tokens, grain):
    """The tiles of groups that end at these rows."""
    tiles, first = [], 0
    for group, end in enumerate(ends):
        units, count = ceil_div(end - first, grain), ceil_div(end - first, tokens)
        bands = np.split(np.arange(count), range(8, count - 7, 8))
        words = [place + 256 * len(band) for band in bands for place in range(len(band))]
        for part, word in zip(np.array_split(np.arange(units), count) if count else (), words, strict=True):
            rows = min(len(part) * grain, end - first)
            tiles.append([group, first, rows, word])
            first += rows
    return [[len(tiles), 0, 0, 0], *tiles]


def compiled_plans(run):
    """The call's candidates. Their kernels compile side by side."""
    with forcing(NO_LAUNCH) as plans:
        run()
    gpu = get_device(0).gpu
    compile_missing({compiler.program_of(launch.variant, gpu) for plan in plans for launch in plan.launches})
    return plans


def scratch_after(run, plan, backend):
    """Runs a call that gives `out`, on scratch full of NaN. Returns its arrays, and whether it kept within them."""
    import torch

    from nvkern.interop.torch_adapter import ADAPTER, TO_TORCH

    *starts, size = 0, *preparation._scratch_reader(plan)([])
    memory = torch.full((size + 2 * GUARD_BYTES,), 0xFF, dtype=torch.uint8, device=backend.device)
    inner, arrays, unused = memory[GUARD_BYTES:-GUARD_BYTES], {}, torch.ones_like(memory, dtype=torch.bool)
    with forcing(plan), mock.patch.object(ADAPTER, "allocator", return_value=lambda: (inner, inner.data_ptr())):
        run()
    for start, (name, layout) in zip(starts, plan.scratch.items(), strict=True):
        own = slice(start, start + layout.size * layout.dtype.itemsize)
        arrays[name], unused[GUARD_BYTES:][own] = inner[own].view(TO_TORCH[layout.dtype]).view(layout.shape), False
    return arrays, bool((memory[unused] == 0xFF).all())


def sort_fault(case, plan, scratch):
    (table,) = (each.params["table"] for each in plan.launches if each.variant == layer_plans.SORT_KERNEL)
    experts, rows = case.experts, scratch[layer_plans.ROWS].cpu().numpy()
    exists = experts >= 0
    if (rows[~exists] != -1).any() or not np.array_equal(np.sort(rows[exists]), np.arange(exists.sum())):
        return f"the slots' rows are no permutation: {rows[:32]}"
    if (np.diff(experts[exists][rows[exists].argsort()]) < 0).any():
        return f"the rows are not in the order of the experts: {rows[:32]}"
    ends = np.bincount(experts[exists], minlength=case.problem.experts).cumsum().tolist()
    wanted = table_of(ends, table["tokens"], table["grain"])
    found = scratch[TABLE.array][: len(wanted)].tolist()
    return None if found == wanted else f"the table is {found[:12]}; expected {wanted[:12]}"


def launch_faults(case, plan, scratch, hidden, out):
    """Each launch is judged on the very inputs that it had. A product's rows are those of its output."""
    import torch

    experts, sums = case.experts, gemm_cases.accumulation(plan)
    slots = np.arange(len(experts))  # of each row
    if layer_plans.ROWS in scratch:
        if fault := sort_fault(case, plan, scratch):
            yield f"sort: {fault}"
            return
        slots = np.where(experts < 0, len(experts), scratch[layer_plans.ROWS].cpu().numpy()).argsort(kind="stable")
    owners = experts[slots]
    is_spare = torch.from_numpy(owners < 0).to(out.device)
    first, second = (scratch[name] for name in (layer_plans.HIDDEN, layer_plans.RESULTS))
    for label, made in ("gate_up", first), ("down", second):
        if (stored := is_spare & (made.view(torch.int16) != -1).any(1)).any():
            yield f"{label}: rows {runs(stored)} belong to no expert, but were written"
    first, second = (doubles(each, out.device).where(~is_spare[:, None], 0) for each in (first, second))

    hidden = type(hidden)(
        hidden.value[slots], hidden.magnitude[slots], hidden.dtype, hidden.k, slack=hidden.slack[slots]
    )
    results = case.down.expectation(first, owners, case.problem.fp8_activations, on_gpu=True)
    groups = {
        expert: runs(torch.from_numpy(owners == expert)) for expert in np.unique(owners[owners >= 0])[:12].tolist()
    }
    for label, wanted, made in ("gate_up", hidden, first), ("down", results, second):
        if fault := wanted.fault(made, sums):
            yield f"{label}: {fault}; the first experts' rows are {groups}"
    if fault := case.combined(second[slots.argsort()]).fault(out, "fp32"):
        yield f"combine: {fault}"


def check_every_launch(case, backend):
    call, hidden = case.bind(backend), case.hidden(backend.device, on_gpu=True)
    output, faults = Guarded(backend, with_margins((case.m, case.n), case.dtype)), []

    def run():
        call(out=output.array)

    for plan in (plans := compiled_plans(run)):
        label = " ".join(f"{name}={value}" for name, value in plan.config.items())
        if os.environ.get("NVKERN_TEST_PLANS", "") not in label:
            continue
        try:
            scratch, is_whole = scratch_after(run, plan, backend)
            found = [*launch_faults(case, plan, scratch, hidden, output.array), output.reset()]
            found += [] if is_whole else ["bytes outside the scratch arrays were written"]
        except (RuntimeError, ValueError) as error:
            kernels = ", ".join(launch.variant.name for launch in plan.launches)
            found = [f"{type(error).__name__}: {str(error).splitlines()[0]}; the kernels are {kernels}"]
            try:
                output.reset()
            except RuntimeError:
                faults += [f"[{label}] {found[0]}", "the CUDA context is dead, so no later plan ran"]
                break
        faults += [f"[{label}] {fault}" for fault in found if fault]
    assert plans
    if faults:
        pytest.fail("\n".join([f"{case.name}, {case.problem}, {len(plans)} plans:", *faults]), pytrace=False)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_moe(gpu, kind, shape):
    name, more = KINDS[kind]
    check_every_launch(moe_cases.random_case(name, **SHAPES[shape], **more), gpu)


@pytest.mark.parametrize(
    "sizes",
    [
        dict(tokens=40, experts=1024, top_k=16, width=32, inner=32, routing="wrong"),
        dict(tokens=3, experts=1, top_k=1, width=8232, inner=16),
        dict(tokens=9000, experts=3, top_k=16, width=8, inner=16, routing="skewed"),  # a block sorts in two rounds
    ],
    ids=["most experts", "long rows", "many slots"],
)
def test_moe_at_the_limits_of_its_sort(gpu, sizes):
    check_every_launch(moe_cases.random_case("plain", **sizes), gpu)


def check_every_plan(case, backend):
    compiled_plans(case.bind(backend))
    gemm_cases.check_every_plan(case, backend)


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("name", ["bf16", "fp8_row", "fp8_128x128"])
def test_grouped(gpu, name, groups):
    check_every_plan(moe_cases.grouped_case(name, **GROUPS[groups]), gpu)


@pytest.mark.parametrize(
    "offs",
    [[-5, 90, 30, 2**31 - 1, 7, 260], [70, -(2**31), 0], np.arange(1024) % 500 // 3],
    ids=["past the end", "falling", "most groups"],
)
def test_grouped_with_wrong_offsets(gpu, offs):
    check_every_plan(moe_cases.GroupedCase("bf16", 200, offs, 40, 64), gpu)


def test_the_model_of_the_table_deals_rows_evenly():
    assert table_of([0, 130, 131], 64, 8) == [
        [4, 0, 0, 0],
        [1, 0, 48, 0x300],
        [1, 48, 48, 0x301],
        [1, 96, 34, 0x302],
        [2, 130, 1, 0x100],
    ]
    assert [tile[3] for tile in table_of([17], 1, 1)[1:]] == [*range(0x800, 0x808), *range(0x900, 0x909)]


@pytest.mark.parametrize("tokens", [17, 20, 24, 40])
def test_a_tokens_bits_do_not_depend_on_the_tile_that_the_sort_gives_it(gpu, tokens):
    case = moe_cases.random_case("int4", tokens, experts=40, top_k=1, width=2048, inner=1024, dtype=gemm_cases.FP16)
    call = case.bind(gpu)
    x, weights = (gpu.get(call.keywords[name])[:1].repeat(tokens, 0) for name in ("x", "expert_weights"))
    alike = {"x": x, "expert_weights": weights, "expert_ids": np.full((tokens, 1), 3, np.int32)}
    run = functools.partial(call, addend=None, **{name: gpu.put(value) for name, value in alike.items()})
    for plan in compiled_plans(run):
        with forcing(plan):
            result = bits(gpu.get(run()))
        assert result.any() and (result == result[0]).all(), plan.config

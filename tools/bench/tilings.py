"""Time many tilings of random products, for `tools.bench.fit` to fit the cost model's rates to.

    python -m tools.bench.tilings --out tilings.jsonl

Each line has one product, and the microseconds of each tiling. A tiling whose result differs from the others' has none.
"""

import argparse
import contextlib
import functools
import json
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nvkern.core.formats import ceil_div
from nvkern.core.plan import Plan
from nvkern.gemm import choice, sm80, sm90, tiling
from nvkern.gemm.product import Product
from nvkern.gemm.small import Small
from nvkern.gemm.tiling import Problem, Tiling
from nvkern.runtime import compiler, stopwatch
from nvkern.runtime.device import Device, get_device
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Enqueue, make_launcher
from nvkern.runtime.parallel import compile_missing
from tools.bench import internals, layers
from tools.bench.families import FAMILIES, Trial, trials

_POOL_BYTES = 2**31
_CELL_BYTES = 528  # of MXFP8
# For a packed weight's codes and its records
_PACKED_POOLS = {
    "Mxfp8": ("Mxfp8", ""),
    "Fp8": ("E4m3", ""),
    "BlockFp8": ("E4m3", ""),
    "Int4": ("E2m1", "Bf16"),
    "Mxfp4": ("E2m1", "shifted"),
    "Nvfp4": ("E2m1", "NvScale"),
}
_GRAPH_US, _REPLAYS = 250, 3
_BEST, _AT_RANDOM = 16, 7  # tilings of a product, beside the best of each kernel


def candidates(p: Product, gpu: Gpu, generator: random.Random, every_width: bool) -> list[Plan]:
    """The likely winners, and enough of the others to show why they lose."""
    problem = Problem.of(p)
    ranked = list(choice.candidates(problem, gpu, tiling.EVERY_WIDTH if every_width else None))
    near = [each for each in ranked if each.cost_us < 1.4 * ranked[0].cost_us]
    whole = [(each, each.main) for each in reversed(near) if isinstance(each.main, Tiling) and not each.tail]
    by_kernel = {sm90.kernel(problem.kind, t): each for each, t in whole if each.cost_us < 1.15 * ranked[0].cost_us}
    by_cluster = list({(t.kernel, *t[3:]): each for each, t in whole}.values())
    others = [each for group in (by_cluster, near) for each in generator.sample(group, min(len(group), _AT_RANDOM))]
    others += [each for each in near if each.tail or isinstance(each.main, Small)]
    others += {each.main[:-1]: each for each in reversed(near) if isinstance(each.main, sm80.Tile)}.values()
    return [each.plan(p, gpu) for each in dict.fromkeys([*near[:_BEST], *by_kernel.values(), *others])]


class Pools:
    """Random values for every array, so many that a weight has left L2 by the time that it comes round again."""

    def __init__(self) -> None:
        self.cursor = 0
        self._made: dict[str, torch.Tensor] = {}

    def of(self, kind: str) -> torch.Tensor:
        if kind not in self._made:
            self._made[kind] = self._make(kind).view(torch.uint8).flatten()
        return self._made[kind]

    def _make(self, kind: str) -> torch.Tensor:
        count = _POOL_BYTES
        if kind in ("Bf16", "E4m3"):
            values = torch.randn(count // 2 if kind == "Bf16" else count, dtype=torch.bfloat16, device="cuda")
            return values if kind == "Bf16" else values.to(torch.float8_e4m3fn)
        if kind == "ones":
            return torch.ones(2**20, device="cuda")
        if kind == "Mxfp8":
            blocks = self.of("E4m3")[: count - count % _CELL_BYTES].view(-1, _CELL_BYTES).clone()
            blocks[:, 512:].random_(251, 255)
            return blocks
        if kind == "Fp32Scale":
            return torch.rand(count // 16, device="cuda") / 16 + 1 / 32
        codes = {"MxScale": (122, 126), "NvScale": (24, 48), "shifted": (251, 255)}.get(kind, (0, 256))
        return torch.randint(*codes, (count,), dtype=torch.uint8, device="cuda")

    def operands(self, p: Product) -> dict[str, int]:
        """The addresses for one more call. The tokens stay the same from call to call."""
        weights, of_scales = _PACKED_POOLS[p.format.b.partition("<")[0]] if p.format.packing else (p.format.b, "")
        scales = self.of(of_scales or (p.format.scale if p.format.is_microscaled else "Fp32Scale"))
        weight_bytes, out_bytes = p.n // p.format.line_rows * p.b.stride_bytes, p.m * p.out.stride_bytes
        self.cursor += 1

        def place(pool: torch.Tensor, size_bytes: int, unit: int = 256) -> int:
            step = ceil_div(size_bytes, unit) * unit
            return pool.data_ptr() + self.cursor % (len(pool) // step) * step

        return {
            "a": self.of(p.format.a)[-2 * p.m * p.k :].data_ptr() // 256 * 256,
            "b": place(self.of(weights), weight_bytes, 16 * _CELL_BYTES),
            "a_scale": scales.data_ptr(),
            "b_scale": place(scales, p.n * p.k // 16 + 2**17),
            "vector": self.of("Fp32Scale").data_ptr(),
            "factors": self.of("ones").data_ptr(),
            "bias": self.of("Bf16").data_ptr(),
            "addend": place(self.of("Bf16"), out_bytes),
            "out": place(self.of("out"), out_bytes),
        }


def _runner(plan: Plan, trial: Trial, device: Device, scratch: torch.Tensor) -> Callable[[dict[str, int]], None]:
    places = {name: scratch.data_ptr() + index * (len(scratch) // 2) for index, name in enumerate(plan.scratch)}
    places |= {"alpha": 1, "beta": 1}
    launchers: list[Enqueue] = []

    def run(operands: dict[str, int]) -> None:
        values, pdl = operands | places, FAMILIES[trial.family].pdl
        launchers[:] = launchers or [make_launcher(launch, device, list(values), pdl) for launch in plan.launches]
        for launcher in launchers:
            launcher(list(values.values()), torch.cuda.current_stream().cuda_stream)

    return run


def _measure(trial: Trial, plans: list[Plan], device: Device, pools: Pools) -> Iterator[float | None]:
    p, stream = trial.product, torch.cuda.current_stream().cuda_stream
    runners = [_runner(plan, trial, device, pools.of("scratch")) for plan in plans]
    expected, result = (torch.empty(p.m, p.n, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    operands, errors = pools.operands(p), []
    runners[0](operands | {"out": expected.data_ptr()})
    for run in runners:
        run(operands | {"out": result.fill_(math.nan).data_ptr()})
        errors.append(torch.linalg.vector_norm(result.sub_(expected), math.inf))
    is_right = (torch.stack(errors) <= expected.abs().max() / 64).tolist()

    count = min(max(round(_GRAPH_US / trial.least_us), 2), 24)
    calls = [pools.operands(p) for _ in range(count)]  # the same for every graph, since L2 is overwritten before each

    def enqueue(run: Callable[[dict[str, int]], None]) -> None:
        for call in calls:
            run(call)

    with contextlib.ExitStack() as stack:
        graphs = [stack.enter_context(stopwatch.graph_of(functools.partial(enqueue, run), stream)) for run in runners]
        events: list[list[Any]] = [[] for _ in graphs]
        for replay in range(_REPLAYS):
            for graph, pairs in random.Random(f"{trial} {replay}").sample(
                [*zip(graphs, events, strict=True)], len(graphs)
            ):
                pairs.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
                pools.of("Fp32Scale").view(torch.float32).sum()
                pairs[-1][0].record()
                stopwatch.replay(graph, stream)
                pairs[-1][1].record()
        torch.cuda.synchronize()
    for pairs, right in zip(events, is_right, strict=True):
        yield (
            round(statistics.median(start.elapsed_time(end) for start, end in pairs) * 1e3 / count, 2)
            if right
            else None
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", required=True, help="a file to add to")
    parser.add_argument("--family", nargs="+", choices=list(FAMILIES), default=list(FAMILIES))
    parser.add_argument("--seed", default=str(layers.TUNING_SEED), help="never the one whose draw is published")
    parser.add_argument("--count", type=int, default=100, help="products of the most used families")
    parser.add_argument("--every-width", action="store_true", help="also the kernels that no default plan has")
    parser.add_argument("--portable", action="store_true", help="sm_80's code paths, for GPUs without wgmma")
    parser.add_argument("--budget", type=float, default=math.inf, metavar="SECONDS", help="stop cleanly by then")
    args = parser.parse_args()

    start, device, generator = time.monotonic(), get_device(0), random.Random(args.seed)
    if args.portable:
        device.gpu = internals.as_sm_80(device.gpu)
    chosen = [trial for family in args.family for trial in trials(family, args.seed, args.count)]
    generator.shuffle(chosen)  # so that a run which stops early has some of everything
    plans = [candidates(trial.product, device.gpu, generator, args.every_width) for trial in chosen]
    variants = {launch.variant for each in plans for plan in each for launch in plan.launches}
    print(f"{sum(map(len, plans))} plans, {len(variants)} kernels after {time.monotonic() - start:.0f} s", flush=True)
    compile_missing(compiler.program_of(variant, device.gpu) for variant in variants)
    print(f"compiled after {time.monotonic() - start:.0f} s", flush=True)

    torch.cuda.set_stream(torch.cuda.Stream())
    pools = Pools()
    with open(args.out, "a", buffering=1) as out, device.current():
        for done, (trial, each) in enumerate(zip(chosen, plans, strict=True)):
            if time.monotonic() - start > args.budget:
                print(f"stopped with {len(chosen) - done} products left")
                break
            times = [
                [dict(plan.config), us] for plan, us in zip(each, _measure(trial, each, device, pools), strict=True)
            ]
            print(json.dumps({"gpu": vars(device.gpu), "trial": trial, "times": times}), file=out)
            if wrong := [config for config, us in times if us is None]:
                print(f"{trial}: {len(wrong)} of {len(times)} tilings are wrong, such as {wrong[0]}")


if __name__ == "__main__":
    main()

"""The register of what can be timed. The files of `cases` fill it."""

import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from tools.bench.problems import Problem

Call = Callable[[], Any]
Bind = Callable[..., Call]
Options = Mapping[str, Any]
Shape = tuple[Any, ...]
Step = tuple[str, Shape]  # a case and one of its shapes
Where = Callable[[SimpleNamespace], Any]

BOTH = (False, True)
BASELINE_MODULE = "nvkern_baseline"
INVARIANT = {"invariant": True}  # no argument of a call: it is planned under NVKERN_BATCH_INVARIANT=1
LABELS = {
    "nvkern": "nvkern",
    "baseline": "the baseline",
    "candidate": "nvkern's other plans",
    "cublas": "cuBLAS",
    "cublas_bf16": "cuBLAS bf16",
    "cublaslt": "cuBLASLt",
    "cutlass": "CUTLASS",
    "deep_gemm": "DeepGEMM",
    "flashinfer": "FlashInfer",
    "humming": "Humming",
    "machete": "Machete",
    "marlin": "Marlin",
    "mega_moe": "Mega MoE",
    "sequence": "peers in sequence",
    "tile_kernels": "TileKernels",
    "torch": "torch",
    "torch_compile": "torch.compile",
    "triton": "Triton",
    "triton_kernels": "triton_kernels",
    "vllm_triton": "vLLM's Triton",
}


@dataclass(frozen=True)
class Case:
    parts: str  # the names of a shape's parts
    problem: Callable[..., Problem]  # takes those parts
    fixed: Sequence[Shape] = ()
    draw: Callable[[int], Sequence[Shape]] | None = None  # takes the seed
    is_for_baseline: bool = False  # it is timed only beside another checkout, and has no peers
    is_portable: bool = False  # nvkern takes sm_80's code paths

    def shapes(self, seed: int) -> Sequence[Shape]:
        return self.draw(seed) if self.draw else self.fixed

    def named(self, shape: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.parts.split(), shape, strict=True))


@dataclass(frozen=True)
class Contender:
    case: str
    name: str
    # Takes operands and options, does what a user would do once (packing a weight, say), and gives the call to time.
    bind: Bind
    needs: tuple[str, ...] = ()  # modules. The first is the one whose compiler it waits for
    variants: Sequence[Options] = ({},)
    when: Where = lambda _: True  # sees the shape's parts and the options

    def is_installed(self) -> bool:
        return all(importlib.util.find_spec(module) for module in self.needs)

    def options(self, shape: Sequence[Any]) -> list[Options]:
        parts = CASES[self.case].named(shape)
        return [options for options in self.variants if self.when(SimpleNamespace(**parts, **options))]

    def call(self, operands: Mapping[str, Any], options: Options) -> Call:
        return self.bind(**operands, **{name: value for name, value in options.items() if name not in INVARIANT})


CASES: dict[str, Case] = {}
CONTENDERS: dict[tuple[str, str], Contender] = {}


def contender(
    cases: str, name: str, needs: str = "", when: Where = lambda _: True, **choices: Sequence[Any]
) -> Callable[[Bind], Bind]:
    """Registers a peer, which is timed with every combination of its choices."""
    variants = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]

    def register(bind: Bind) -> Bind:
        for case in cases.split():
            CONTENDERS[case, name] = Contender(case, name, bind, tuple(needs.split()), variants, when)
        return bind

    return register


def _bind_with(module: str, bind: Bind, /, **arguments: Any) -> Call:
    return bind(importlib.import_module(module), **arguments)


def ours(cases: str, *variants: Options, when: Where = lambda _: True) -> Callable[[Bind], Bind]:
    """Registers nvkern's call, with its default options and with each of `variants`.

    `bind` takes the package first, since the same call of another checkout is the baseline on fixed shapes.
    """

    def register(bind: Bind) -> Bind:
        own, baseline = (functools.partial(_bind_with, module, bind) for module in ("nvkern", BASELINE_MODULE))
        every = [{}, *variants]
        for case in cases.split():
            CONTENDERS[case, "nvkern"] = Contender(case, "nvkern", own, (), every, when)
            if not CASES[case].draw:
                CONTENDERS[case, "baseline"] = Contender(case, "baseline", baseline, (BASELINE_MODULE,), every, when)
        return bind

    return register

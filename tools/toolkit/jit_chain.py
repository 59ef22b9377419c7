"""A chain of 32 decode layers under jax.jit, against the same calls in a CUDA graph from CuPy.

python -m tools.toolkit.jit_chain

Each layer has a weight of its own, so that none is in L2. A time is that of calls made back to back, by the wall clock.
"""

import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
from ml_dtypes import bfloat16

import nvkern
import nvkern.jax

LAYERS, TOKENS, HIDDEN, INTERMEDIATE = 32, 8, 4096, 14336


def product(x: Any, weight: Any, pdl: bool | None) -> Any:
    return nvkern.linear(x, weight[0], pdl=pdl)


def mlp(x: Any, weights: Any, pdl: bool | None) -> Any:
    hidden = nvkern.linear(x, weights[0], activation="swiglu", clamp_limit=7.0, pdl=pdl)
    return nvkern.linear(hidden, weights[1], addend=x, pdl=pdl)


@dataclass(frozen=True)
class Case:
    layer: Callable[[Any, Any, bool | None], Any]
    shapes: Sequence[tuple[int, int]]
    format: str | None

    def chain(self, x: Any, weights: Sequence[Any], pdl: bool | None = None) -> Any:
        for weight in weights:
            x = self.layer(x, weight, pdl)
        return x

    def operands(self, upload: Callable[[np.ndarray], Any], copy: Callable[[Any], Any]) -> tuple[Any, list[Any]]:
        dense = [upload(np.resize(_values(), shape)) for shape in self.shapes]
        x = upload(_values()[: TOKENS * HIDDEN].reshape(TOKENS, HIDDEN))
        if self.format is None:
            return x, [list(map(copy, dense)) for _ in range(LAYERS)]
        plain = [nvkern.quantize(each, self.format) for each in dense]
        return x, [[nvkern.PackedWeight(data, scale, self.format) for data, scale in plain] for _ in range(LAYERS)]


CASES = {
    "bf16 4096x4096": Case(product, [(HIDDEN, HIDDEN)], None),
    "int4 4096x4096": Case(product, [(HIDDEN, HIDDEN)], "int4"),
    "int4 MLP 4096x14336": Case(mlp, [(2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)], "int4"),
}


@functools.cache
def _values() -> np.ndarray:
    """A prime count, so that no two rows are equal."""
    return (np.random.default_rng(0).standard_normal(1_000_003, np.float32) * HIDDEN**-0.5).astype(bfloat16)


def time_us(call: Callable[[], Any], finish: Callable[[Any], Any], count: int = 30, turns: int = 5) -> float:
    taken = []
    for _ in range(turns + 1):
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        finish(result)
        taken.append((time.perf_counter() - start) * 1e6 / count)
    return statistics.median(taken[1:])


def cupy_graphs(case: Case) -> tuple[float, float, np.ndarray]:
    """The times with PDL and without, and the result's bits."""
    import cupy

    times = []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, weights = case.operands(
            lambda array: cupy.asarray(array.view(np.uint16)).view(bfloat16),
            lambda array: array.view(np.uint16).copy().view(bfloat16),
        )
        for pdl in None, False:
            case.chain(x, weights, pdl)  # fills CuPy's pool
            stream.begin_capture()
            result = case.chain(x, weights, pdl)
            times.append(time_us(stream.end_capture().launch, lambda _: stream.synchronize()))
        return times[0], times[1], result.view(np.uint16).get()


def jax_operands(case: Case) -> tuple[Any, list[Any]]:
    return jax.block_until_ready(case.operands(jnp.asarray, jnp.copy))


def report(label: str, function: Callable[..., Any], operands: tuple, graph_us: float, expected: np.ndarray) -> None:
    same = np.array_equal(np.asarray(function(*operands)).view(np.uint16), expected)
    us = time_us(lambda: function(*operands), jax.block_until_ready)
    print(f"  {label:32}{us:8.1f} us  {us / graph_us:5.2f}x{'' if same else '  DIFFERENT BITS'}", flush=True)


def measure(name: str, case: Case) -> None:
    graph_us, without_pdl_us, expected = cupy_graphs(case)
    print(f"{name}\n  {'CuPy graph':32}{graph_us:8.1f} us\n  {'CuPy graph, pdl=False':32}{without_pdl_us:8.1f} us")
    operands = jax_operands(case)
    report("jit", jax.jit(case.chain), operands, graph_us, expected)
    report("jit of overlap", jax.jit(nvkern.jax.overlap(case.chain)), operands, graph_us, expected)

    def scanned(x: Any, stack: Any) -> Any:
        return jax.lax.scan(lambda x, weight: (case.layer(x, weight, None), None), x, stack)[0]

    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *operands[1])
    report("jit of scan over a stack", jax.jit(scanned), (operands[0], stack), graph_us, expected)


def eager_calls() -> None:
    x, weight = jnp.ones((TOKENS, 512), jnp.bfloat16), jnp.ones((512, 512), jnp.bfloat16)
    calls = {"eager linear": nvkern.linear, "jitted linear": jax.jit(nvkern.linear)}
    for label, function in (calls | {"jitted a @ b.T": jax.jit(lambda a, b: a @ b.T)}).items():
        print(f"{label:34}{time_us(functools.partial(function, x, weight), jax.block_until_ready):8.1f} us", flush=True)


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {LAYERS} layers, {TOKENS} tokens")
    for each in CASES.items():
        measure(*each)
    eager_calls()

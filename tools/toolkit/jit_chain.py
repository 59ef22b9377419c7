"""A chain of 32 decode layers under jax.jit, against the same calls in a CUDA graph from CuPy. It prints JSON lines.

python -m tools.toolkit.jit_chain

Each layer has a weight of its own, so that none is in L2. A time is that of calls made back to back, by the wall clock.
"""

import functools
import json
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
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


def time_us(call: Callable[[], Any], finish: Callable[[Any], Any], count: int = 30, turns: int = 9) -> float:
    taken = []
    for _ in range(turns + 1):
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        finish(result)
        taken.append((time.perf_counter() - start) * 1e6 / count)
    return round(statistics.median(taken[1:]), 1)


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


def measure(case: Case) -> dict[str, float]:
    graph_us, without_pdl_us, expected = cupy_graphs(case)
    x, weights = jax_operands(case)

    def scanned(x: Any, stack: Any) -> Any:
        return jax.lax.scan(lambda x, weight: (case.layer(x, weight, None), None), x, stack)[0]

    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)
    calls = {
        "jit": functools.partial(jax.jit(case.chain), x, weights),
        "jit of overlap": functools.partial(jax.jit(nvkern.jax.overlap(case.chain)), x, weights),
        "scan": functools.partial(jax.jit(scanned), x, stack),
    }
    for label, call in calls.items():
        if not np.array_equal(np.asarray(call()).view(np.uint16), expected):
            raise RuntimeError(f"{label} gives other bits than CuPy's graph")
    return {"CuPy's graph": graph_us, "CuPy's graph without PDL": without_pdl_us} | _times_us(calls)


def single_calls() -> dict[str, float]:
    x, weight = jnp.ones((TOKENS, 512), jnp.bfloat16), jnp.ones((512, 512), jnp.bfloat16)
    functions = {"eager": nvkern.linear, "jit": jax.jit(nvkern.linear), "jit of a @ b.T": jax.jit(lambda a, b: a @ b.T)}
    return _times_us({label: functools.partial(each, x, weight) for label, each in functions.items()})


def _times_us(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    return {label: time_us(call, jax.block_until_ready) for label, call in calls.items()}


if __name__ == "__main__":
    print(json.dumps({"card": jax.devices()[0].device_kind, "jax": jax.__version__}))
    for name, each in CASES.items():
        print(json.dumps({"layer": name, "us": measure(each)}), flush=True)
    print(json.dumps({"call": "linear 8x512x512", "us": single_calls()}))

"""A server's life: calls of many ops, at every token count and with changing routings, on eight streams.

    python -m tests.serving --calls 100000 --tokens 8192

Each call comes twice, in another order and on another stream, and must give the same bits. Memory must not grow from
the first half to the second, and no call may need a kernel that `nvkern warmup` would not have compiled.
"""

import argparse
import random
import sys
import time
from typing import NamedTuple

import numpy as np

from nvkern.core import repeats
from nvkern.runtime.device import get_device
from nvkern.tuning import calls, warmup
from tests.support import moe_cases, op_calls
from tests.support.backends import BACKENDS, why_no_gpu
from tests.support.memory import memory_in_use

STREAMS, BURST = 8, 200  # a burst's calls are queued behind a delay, so that those of different streams run together
ROUTINGS = ("even", "skewed", "wrong", "even", "wrong")
EXPERTS, TOP_K, GROUPS = 64, 4, 8
PLAIN = ("swiglu", "quantize-fp8_1x128", "mhc_pre", "tgv-dense", "scaled_mm-rows", "layer", "packed-uint4", "moe_route")
LAYERS = {"moe-int4": ("int4", {"addend": True}), "moe-fp8": ("fp8_128x128", {"fp8_activations": True})}
GROUPED = ("bf16", "fp8_row")
NAMES = (*PLAIN, *LAYERS, *GROUPED)
# The memo of repeated calls holds other signatures at the end of each half.
MOST_GROWTH = {"Python blocks": 10_000, "resident bytes": 32 << 20, "bytes from the framework's pool": 0}


class Request(NamedTuple):
    name: str
    tokens: int
    routing: int


def requests_of(names, count, most, rng):
    """Every other one takes the next token count. The rest are mostly short, as a server's are."""
    counts = (index // 2 % most + 1 if index % 2 else round(most ** rng.random()) for index in range(count))
    return [Request(rng.choice(names), tokens, rng.randrange(len(ROUTINGS))) for tokens in counts]


class Model:
    """One op's arrays for the most tokens. A request takes the first rows of each."""

    def __init__(self, name, backend, most):
        generator, self.ids, self.offs = np.random.default_rng(0), None, None
        if name in LAYERS:
            format, more = LAYERS[name]
            call = op_calls.experts(moe_cases.random_case(format, most, experts=EXPERTS, top_k=TOP_K, **more))
            ids = [moe_cases.ids_of(each, most, TOP_K, EXPERTS, generator) for each in ROUTINGS]
            self.ids = backend.put(np.array(ids, np.int32))
        elif name in GROUPED:
            call = op_calls.experts(moe_cases.GroupedCase(name, most, [0] * GROUPS))
            # By the token count's bit length. They end before the last row or past it.
            shares = generator.dirichlet([0.5] * GROUPS, (most.bit_length() + 1, len(ROUTINGS))).cumsum(axis=2)
            self.offs = backend.put((0.75 * shares.T * 2.0 ** np.arange(len(shares))).T.astype(np.int32, order="C"))
        else:
            call = op_calls.call_of(name, most)
        self.signature, self.call = call.rehearsed()[-1][0], call.on(backend)
        self.rows = self.call.per_token(most)

    def __call__(self, tokens, routing):
        arrays = {label: array[:tokens] for label, array in self.rows.items()}
        if self.ids is not None:
            arrays["expert_ids"] = self.ids[routing, :tokens]
        if self.offs is not None:
            arrays["offs"] = self.offs[tokens.bit_length(), routing]
        return self.call.having(arrays)()


class Checksums:
    """Of each call's results, worked out on the call's stream. Nothing waits for the GPU."""

    def __init__(self, backend, count, most):
        import torch

        self.torch, self.backend = torch, backend
        self.sums = torch.zeros(2, count, dtype=torch.int64, device=backend.device)
        self.factors = torch.randint(1, 2**23, (most * 2048,), dtype=torch.int32, device=backend.device)

    def delay(self):
        self.torch.cuda._sleep(10_000_000)

    def add(self, half, index, results):
        torch = self.torch
        data = torch.cat([each.contiguous().view(-1).view(torch.uint8) for each in results])
        torch.sum(data * self.factors[: len(data)], 0, out=self.sums[half, index])

    def halves(self):
        return self.backend.get(self.sums)


def serve(backend, names, count, most, streams, checksums):
    """Yields each fault in words."""
    rng, start, device = random.Random(0), time.monotonic(), get_device(0)
    models, requests = {name: Model(name, backend, most) for name in names}, requests_of(names, count // 2, most, rng)
    checksums = checksums(backend, len(requests), most)
    warmed = warmup.programs_of_calls([calls.Call(each.signature, None, device.gpu) for each in models.values()], ())
    compiled, loaded, memory = warmup.compile_all(warmed, None), set(device._loaded), []
    print(
        f"warm-up has {len(warmed)} kernels, and compiled {compiled}, by {time.monotonic() - start:.0f} s", flush=True
    )
    backend.synchronise()

    for half in range(2):
        for step, index in enumerate(rng.sample(range(len(requests)), len(requests))):
            for stream in streams if step % BURST == 0 else ():
                with backend.using(stream):
                    checksums.delay()
            name, tokens, routing = requests[index]
            with backend.using(streams[(index + half) % len(streams)]):
                checksums.add(half, index, models[name](tokens, routing))
        repeats._seen.clear()  # it keeps up to 256 dropped plans alive, and is emptied at no fixed call
        memory.append(memory_in_use(backend))
        print(f"{(half + 1) * len(requests)} calls are done by {time.monotonic() - start:.0f} s", flush=True)

    first, second = checksums.halves()
    print(f"they had {len({each.tokens for each in requests})} token counts, and {len(set(first))} distinct results")
    if differing := [requests[index] for index in np.flatnonzero(first != second)]:
        yield f"{len(differing)} calls gave other bits the second time, such as {differing[:8]}"
    for (unit, allowed), growth in zip(MOST_GROWTH.items(), memory[1] - memory[0], strict=True):
        print(f"the second half took {growth} more {unit}")
        if growth > allowed:
            yield f"memory grew by {growth} {unit}"
    if late := {program for _, program in set(device._loaded) - loaded} - warmed:
        yield f"warm-up left out {sorted(program.name for program in late)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--tokens", type=int, default=8192, help="the most of a call")
    args = parser.parse_args()
    if args.calls < 2 or args.tokens < 1000:  # no weight has so many rows, so none is mistaken for tokens
        parser.error("--calls must be at least 2, and --tokens at least 1000")
    if reason := why_no_gpu():
        sys.exit(reason)
    backend = BACKENDS["torch"]
    streams = [backend.new_stream() for _ in range(STREAMS)]
    faults = list(serve(backend, NAMES, args.calls, args.tokens, streams, Checksums))
    print("\n".join(faults) or "no faults")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())

"""With NVKERN_BATCH_INVARIANT=1, a token's bits depend neither on the size of its batch nor on its place there.

A batch repeats a few tokens over and over, and each of its rows is compared with that token's result alone.
"""

import copy
import functools
import itertools

import numpy as np
import pytest

from nvkern.core import plan, preparation
from nvkern.core.formats import ceil_div
from nvkern.runtime.device import get_device
from nvkern.tuning import calls, tokens, tuning_file
from tests.support import mhc_cases, op_calls, weight_cases
from tests.support.backends import BACKENDS, bits, forget_plans
from tests.support.forcing import on_every_plan
from tests.support.gemm_cases import BF16, FORMATS, FP4, FP32, MAIN_LOOPS, random_case
from tests.support.processes import own_tuning  # noqa: F401

VARIABLE = "NVKERN_BATCH_INVARIANT"
DISTINCT = 7  # tokens. It divides no tile, so each comes to every row of one
MOST_TOKENS = 8192
HOST_COUNTS = [2, 3, 37, 257, 384]  # the references work on pieces of up to 256 tokens
TUNED_COUNTS = [1, 8, 16, 64, 256, 1024]
PROBES = [*range(1, 8), *range(8, 256, 8), *range(256, 1024, 32), *range(1024, MOST_TOKENS + 1, 128)]


def of_rows(call):
    """From the numbers of some tokens to the call on them."""
    return lambda index: call.having({label: array[index] for label, array in call.per_token(DISTINCT).items()})


def gemm(name, adds, on_gpu):
    """Rounding would hide most changes to the order of a sum. So half the outputs cancel, and keep only its error."""
    n, k = (528, 2048) if on_gpu else (48, 512)
    case = random_case(name, DISTINCT, n, k, adds, dtype=FP32 if adds == "input" else BF16)
    for array in case.a.data, case.b.data, case.a.scale, case.b.scale:
        if array is not None and (half := array.shape[1] // 2):
            array[:, half:] = array[:, :half]
    weights, cancelled = bits(case.b.data), slice(case.n // 2)
    sign_bits = 0x88 if case.b.data.dtype == FP4 else 1 << 8 * weights.itemsize - 1
    weights[cancelled, weights.shape[1] // 2 :] ^= sign_bits
    (case.bias if case.input is None else case.input)[..., cancelled] = 0

    def of_tokens(index):
        batch = copy.copy(case)
        batch.m, batch.a, rows = len(index), copy.copy(case.a), case.a.block[0]
        batch.a.data = case.a.data[index]
        batch.a.scale = None if case.a.scale is None else case.a.scale[index[::rows] // rows]
        batch.input = None if case.input is None else case.input[index]
        return op_calls.gemm(batch)

    return of_tokens


def linear(name, more, on_gpu):
    case = weight_cases.cancelling_case(name, DISTINCT, *((544, 2048) if on_gpu else (64, 512)), **more)
    return of_rows(op_calls.linear(case))


def mhc(op, on_gpu):
    """For the same reason, the projection's first and last terms are large, and cancel."""
    call = op_calls.mhc(op, (DISTINCT,), 1032 if on_gpu else 136)
    for label, array in call.arrays.items():
        if label in ("x", "residual", "hidden_states"):
            array[..., -8:] = array[..., :8]
        elif label in ("fn", "hc_fn"):
            streams = array.reshape(len(array), 4, -1)
            streams[..., :8] *= 2.0 ** (14 if on_gpu else 44)
            streams[..., -8:] = -streams[..., :8]
    return of_rows(call)


def grouped(name, on_gpu):
    """However many rows there are, they all fall in the second group."""
    call = op_calls.sampled(name, DISTINCT)
    return of_rows(
        call.having(
            {"offs": np.full_like(call.arrays["offs"], MOST_TOKENS) * (np.arange(len(call.arrays["offs"])) > 0)}
        )
    )


def by_rows(make, *arguments):
    return lambda on_gpu: of_rows(make(*arguments))


GEMMS = [*MAIN_LOOPS, "fp8-tensor-tensor", "fp8-128x128-1x128", "mxfp8-plain", "mxfp4-swizzled", "tgv-nvfp4-plain"]
WITHIN_A_ROW = ["fp8_row", "fp8_1x128", "mxfp8", "mxfp4", "int4", "uint4"]
CASES = {
    **{name: functools.partial(gemm, name, "bias") for name in GEMMS},
    **{f"{name}-addmm": functools.partial(gemm, name, "input") for name in GEMMS if FORMATS[name].op == "scaled"},
    "linear-uint4": functools.partial(linear, "uint4", {}),
    "linear-nvfp4-gated": functools.partial(linear, "nvfp4", {"activation": "swiglu"}),
    "linear-fp8-rounded": functools.partial(linear, "fp8_128x128", {"fp8_activations": True}),
    **{op: functools.partial(mhc, op) for op in mhc_cases.ALL},
    **{f"quantize-{f}": by_rows(op_calls.quantize, f, (DISTINCT, 416)) for f in WITHIN_A_ROW},
    **{
        f"dequantize-{f}": by_rows(op_calls.dequantize, f, (DISTINCT, 416))
        for f in [*WITHIN_A_ROW, "fp8_tensor", "nvfp4"]
    },
    "swiglu": by_rows(op_calls.swiglu, (DISTINCT,), 416),
    **{name: by_rows(op_calls.sampled, name, DISTINCT) for name in op_calls.SAMPLED},
    **{name: functools.partial(grouped, name) for name in ("grouped_mm", "scaled_grouped_mm")},
}


class Batches:
    """The calls of one case on the first tokens of a long batch."""

    def __init__(self, name, backend):
        of_tokens, self.backend = CASES[name](backend.on_gpu), backend
        self.most = MOST_TOKENS if backend.on_gpu else HOST_COUNTS[-1]
        index = np.arange(self.most) % DISTINCT
        longest, singles = of_tokens(index), [of_tokens(np.array([token])) for token in range(DISTINCT)]
        self.signature, self.longest, self.single = longest.rehearsed()[-1][0], longest.on(backend), singles[0]
        alone = zip(*(single.results(backend) for single in singles), strict=True)
        self.expected = [
            backend.upload(np.concatenate(rows).view(np.uint8).reshape(DISTINCT, -1)[index]) for rows in alone
        ]

    def _first(self, count, label):
        """A scale may serve 128 tokens, or be padded to them."""
        array, cuts = self.longest.arrays[label], []
        for of_one, of_all in zip(self.single.arrays[label].shape, array.shape, strict=True):
            cuts.append(slice(of_one * ceil_div(count, self.most * of_one // of_all)))
        return array[tuple(cuts)] if cuts else array

    def changed_rows(self, count):
        """The first few rows of a batch of this many whose bits are not those of their token alone."""
        results = self.longest.having({label: self._first(count, label) for label in self.longest.arrays})()
        for result, expected in zip(results, self.expected, strict=True):
            differs = (result.reshape(count, -1).view(expected.dtype) != expected[:count]).any(1)
            if differs.any():
                return np.flatnonzero(differs.tolist())[:8].tolist()
        return []

    def faults(self, counts):
        return {count: rows for count in counts if (rows := self.changed_rows(count))}

    def plans(self, count):
        signature = tokens.resized(self.signature, count)
        return signature.op.choose(plan.check(signature).arguments, get_device(0).gpu)

    def counts_beside_changes(self):
        """A few counts, and those on both sides of each change of the default plan.

        Planning all 8192 would take seconds a case, so it bisects between the probes whose plans differ.
        """

        @functools.cache
        def default(count):
            first = next(iter(self.plans(count)))
            return first.config, [launch.variant for launch in first.launches]

        def between(low, high):
            if default(low) == default(high):
                return []
            if high == low + 1:
                return [low, high]
            middle = low + 1 if low in PROBES else (low + high) // 2  # most changes come just past a whole tile
            return between(low, middle) + between(middle, high)

        return sorted({2, 300, MOST_TOKENS}.union(*itertools.starmap(between, itertools.pairwise(PROBES))))


@pytest.fixture
def set_variable(monkeypatch):
    """A call reads it when it is first planned."""

    def set_variable(value):
        monkeypatch.setenv(VARIABLE, value)
        forget_plans()

    yield set_variable
    forget_plans()


@pytest.mark.parametrize("name", CASES)
def test_on_the_host(set_variable, name):
    set_variable("1")
    assert Batches(name, BACKENDS["numpy"]).faults(HOST_COUNTS) == {}


def tune_against_invariance(batches, set_variable):
    """Name, for each of TUNED_COUNTS, a plan that is not on offer under the variable, or else the last candidate."""
    gpu, entries = get_device(0).gpu, []
    invariant = {count: [each.config for each in batches.plans(count)] for count in TUNED_COUNTS}
    set_variable("0")
    for count, offered in invariant.items():
        configs = [each.config for each in batches.plans(count)]
        config = next((each for each in configs if each not in offered), configs[-1])
        entries.append(tuning_file.Entry(calls.Call(tokens.resized(batches.signature, count), None, gpu), config, None))
    tuning_file.save(entries)
    for entry in entries:
        signature = entry.call.signature
        assert preparation.select_plan(signature, plan.check(signature), gpu).config == entry.config
    set_variable("1")


@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu_whatever_the_plan(gpu, set_variable, own_tuning, monkeypatch, name):  # noqa: F811
    monkeypatch.setattr(calls, "describe", lambda *_: get_device(0).gpu)  # a file cannot name the sm_80 paths
    set_variable("1")
    batches = Batches(name, gpu)
    faults = {"default plans": batches.faults(batches.counts_beside_changes())}
    faults["candidates"] = [
        rows for rows in on_every_plan(batches.signature.op, lambda: batches.changed_rows(37)) if rows
    ]
    tune_against_invariance(batches, set_variable)
    faults["tuned plans"] = batches.faults(TUNED_COUNTS)
    assert not any(faults.values()), f"the rows that differ, by token count: {faults}"


def test_without_the_variable_these_operands_show_a_difference(gpu, set_variable):
    set_variable("0")
    assert Batches("dense-bf16", gpu).faults([64, MOST_TOKENS])


def test_the_cases_reach_every_op_that_has_a_row_for_each_token():
    reached = {case(False)(np.arange(DISTINCT)).rehearsed()[-1][0].op.name for case in CASES.values()}
    assert {name for name, op in plan.OPS.items() if tokens.has_tokens(op)} - reached <= {
        "quantize_nvfp4",
        "quantize_with_amax",
        "swizzle_scales",
    }


@pytest.mark.parametrize("value", ["2", "maybe", "1,0"])
def test_a_bad_value_is_refused(backend, set_variable, value):
    call = op_calls.call_of("swiglu").on(backend)
    set_variable(value)
    with pytest.raises(ValueError, match=f"{VARIABLE} is '{value}'; expected 1 or 0"):
        call()

"""A plan that serves a range of token counts must do for each just what planning that count alone does."""

import dataclasses
import itertools
import random
import tracemalloc
from unittest import mock

import pytest

from nvkern.core import dispatch, preparation, ranges
from nvkern.core.formats import DType
from nvkern.core.plan import FAMILIES, OPS, Signature, check, forget_plans
from nvkern.interop import arrays
from nvkern.interop.adapter import Adapter, in_elements
from nvkern.interop.view import Layout, View
from nvkern.runtime import device
from nvkern.runtime.driver import cuda
from nvkern.tuning import calls, samples, tokens, tuning_file, warmup
from tests.support.fake_driver import A100, H100, OK, installed
from tests.support.launches import launches_of
from tests.support.op_calls import BY_TOKEN, EVERY_CALL, assert_same_bits, call_of


@dataclasses.dataclass
class Phantom:
    """An array of any size on the fake GPU. It has no memory."""

    address: int
    layout: Layout


class PhantomAdapter(Adapter):
    """It reads arrays as CuPy's does, with strides in bytes."""

    element_strides = staticmethod(in_elements)

    def __init__(self):
        self.allocated = []

    def read(self, array):
        x = array.layout
        return array.address, (x.shape, tuple(s * x.dtype.itemsize for s in x.strides), x.dtype, array.address & 15)

    def view(self, array):
        return View.of(array.address, array.layout.shape, array.layout.strides, array.layout.dtype, 0)

    def allocator(self, layout, device):
        def allocate():
            self.allocated.append(layout)
            array = Phantom(100 + len(self.allocated) << 41, layout)
            return array, array.address

        return allocate

    def current_stream(self, device):
        return 0


@pytest.fixture
def run(request):
    """Makes the call of a signature. Gives its launches and all that it allocated, or else its complaint."""
    adapter = PhantomAdapter()

    def run(signature, out_address=None, stream=None):
        op, layouts = signature.op, enumerate((*signature.arrays, *(signature.out or ())), 1)
        given = [x and Phantom((position << 41) + x.alignment % 16, x) for position, x in layouts]
        inputs, outs = tuple(given[: len(op.arrays)]), given[len(op.arrays) :]
        if out_address:
            outs[0].address = out_address
        out = (outs[0] if len(outs) == 1 else outs) if outs else None
        adapter.allocated, fake.launches = [], []
        arguments = op, inputs, signature.options, samples.scalars_of(op), out, None, stream
        try:
            return launches_of(fake, lambda: dispatch.call(*arguments)), adapter.allocated
        except ValueError as error:
            return str(error)

    with installed(**getattr(request, "param", {})) as fake, mock.patch.dict(arrays._adapters, {Phantom: adapter}):
        fake.set_context(fake.primary(0))
        yield run


@pytest.fixture
def plannings():
    """Counts the calls that were planned for the GPU."""
    usual, made = preparation.select_plan, []
    with mock.patch.object(preparation, "select_plan", lambda *each: made.append(None) or usual(*each)):
        yield made


def signature_of(name, gives_out=False):
    signature, checked, _ = call_of(name).rehearsed()[-1]
    return dataclasses.replace(signature, out=checked.outputs) if gives_out else signature


def sample(name, format=None, width=4096):
    declared = samples.sample_of(name)
    sizes = [2, *(size if declared.usual_sizes else width for size in list(declared.sizes.values())[1:])]
    return samples.rehearse(name, sizes, format)[-1][0]


def clustered_counts(seed, clusters=10):
    """Neighbours, so that most share a plan, with the edges of tiles and ranges among them."""
    generator = random.Random(seed)
    starts = [0, 60, 124, *(int(2 ** generator.uniform(3, 14)) for _ in range(clusters - 3))]
    counts = [start + step for start in starts for step in range(7)]
    return generator.sample(counts, len(counts))


def assert_as_if_alone(run, signatures, **more):
    served = [run(signature, **more) for signature in signatures]
    for signature, outcome in zip(signatures, served, strict=True):
        forget_plans()
        assert outcome == run(signature, **more), signature
    return served


@pytest.mark.parametrize("gives_out", [False, True])
@pytest.mark.parametrize("name", EVERY_CALL)
def test_each_count_gets_the_launches_that_it_would_get_alone(run, plannings, name, gives_out):
    signatures = list(tokens.at_counts(signature_of(name, gives_out), clustered_counts(name + str(gives_out))))
    served = assert_as_if_alone(run, signatures)
    assert not any(isinstance(outcome, str) for outcome in served)
    assert len(plannings) - len(signatures) < 0.7 * len(signatures)


GROWING = sorted({op.public_name for op in OPS.values() if op.token_axes})


@pytest.mark.parametrize(
    ("name", "format"), [(name, format) for name in GROWING for format in samples.sample_of(name).formats]
)
def test_so_it_does_in_every_format_at_a_models_size(run, name, format):
    assert_as_if_alone(run, list(tokens.at_counts(sample(name, format), clustered_counts(name + format, 6))))


@pytest.mark.parametrize("run", [{"cards": [A100]}, {"cards": [H100], "version": (12, 0)}], indirect=True)
@pytest.mark.parametrize("name", ["layer", "scaled_addmm-128", "mhc_pre"])
def test_so_it_does_on_other_gpus_and_drivers_and_with_a_stream(run, name):
    assert_as_if_alone(run, list(tokens.at_counts(signature_of(name), clustered_counts(name))), stream=2)


@pytest.mark.parametrize("name", BY_TOKEN)
def test_each_count_gets_the_bits_that_it_would_get_alone(streaming, name):
    call = call_of(name, 300).on(streaming)

    def results(count):
        part = call.having({label: array[:count] for label, array in call.per_token(300).items()})
        return [streaming.get(result) for result in part()]

    forget_plans()
    served = {count: results(count) for count in (3, 5, 6, 7, 41, 42, 43, 291, 292, 293)}
    for count, got in served.items():
        forget_plans()
        assert_same_bits(got, results(count), f"{count} tokens")


def spoilt(signature, generator):
    """The call with one size or stride of one of its arrays changed."""
    layouts = [*signature.arrays, *signature.out]
    position = generator.choice([at for at, layout in enumerate(layouts) if layout and layout.shape])
    part = generator.choice(["shape", "strides"])
    numbers = list(getattr(layouts[position], part))
    axis = generator.randrange(len(numbers))
    numbers[axis] = generator.choice([0, 1, numbers[axis] + 1, numbers[axis] * 2, -numbers[axis], 2**31, 2**45])
    layouts[position] = dataclasses.replace(layouts[position], **{part: tuple(numbers)})
    inputs = len(signature.arrays)
    return Signature(signature.op, tuple(layouts[:inputs]), signature.options, tuple(layouts[inputs:]))


@pytest.mark.parametrize("name", EVERY_CALL)
def test_a_call_beside_known_ones_is_checked_copied_and_refused_as_if_alone(run, name):
    generator = random.Random(name)
    legal = list(tokens.at_counts(signature_of(name, True), range(201, 208)))
    served = assert_as_if_alone(run, legal + [spoilt(generator.choice(legal), generator) for _ in range(80)])
    assert {type(outcome) for outcome in served[len(legal) :]} == {str, tuple}


def test_an_output_overlaps_from_the_count_at_which_the_input_reaches_it(run):
    signature = signature_of("swiglu", True)
    row_bytes = 2 * signature.arrays[0].shape[1]
    outcomes = [run(each, (1 << 41) + 104 * row_bytes) for each in tokens.at_counts(signature, range(100, 108))]
    assert [isinstance(each, str) and "overlaps x" in each for each in outcomes] == [False] * 5 + [True] * 3


def test_a_count_too_large_for_the_kernel_is_refused(run):
    def of(rows):
        return Signature(OPS["swizzle_scales"], (Layout.dense((rows, 4), DType.UINT8),), ())

    outcomes = assert_as_if_alone(run, [of(2**31 + step) for step in range(-4, 2)])
    assert [isinstance(each, str) for each in outcomes] == [False] * 4 + [True] * 2


def test_a_tuned_plan_serves_its_own_counts_and_no_others(run, monkeypatch, tmp_path):
    monkeypatch.setenv("NVKERN_TUNING", str(tmp_path / "tuning.json"))
    signature, gpu = tokens.resized(signature_of("swiglu"), 100), device.get_device(0).gpu
    tuning_file.save([tuning_file.Entry(calls.Call(signature, None, gpu), {"values": 16, "threads": 256}, None)])
    counts = range(55, 140)
    served = assert_as_if_alone(run, list(tokens.at_counts(signature, counts)))
    assert [n for n, (launches, _) in zip(counts, served, strict=True) if launches[0].block[0] == 256] == [
        *range(65, 129)
    ]


def test_every_count_is_recorded(run, monkeypatch, tmp_path):
    signatures = list(tokens.at_counts(signature_of("swiglu"), range(100, 110)))
    samples.scalars_of(signatures[0].op)
    for signature in signatures[:5]:
        run(signature)
    monkeypatch.setenv("NVKERN_RECORD", str(tmp_path / "calls.jsonl"))
    for signature in signatures[5:]:
        run(signature)
    assert [call.signature for call in calls.read(tmp_path / "calls.jsonl")] == signatures[5:]


def test_a_full_memo_of_plans_starts_again(run, monkeypatch):
    monkeypatch.setattr(ranges, "MAX_PLANS", 5)
    for name in EVERY_CALL[:12]:
        run(signature_of(name))
        assert len(FAMILIES) <= 5
    assert_as_if_alone(run, list(tokens.at_counts(signature_of("layer"), clustered_counts(0))))


SERVER = ["tgv_gemm", "MxFp8MarlinLinear", "scaled_addmm", "fused_weighted_swiglu_act_quant"]


def test_thousands_of_counts_take_few_plans_and_little_memory(run, plannings, monkeypatch):
    """Every fifth count up to 5,000 meets each range, and fills the memo of calls several times."""
    monkeypatch.setattr(cuda, "cuLaunchKernelEx", lambda *_: (OK,))
    by_op = [list(tokens.at_counts(sample(name), range(1, 5001, 5))) for name in SERVER]
    for signatures in by_op:
        run(signatures[0])
    steps = list(itertools.chain(*zip(*by_op, strict=True)))
    tracemalloc.start()
    try:
        for signature in steps:
            run(signature)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 12e6 and len(plannings) < len(steps) / 5
    plannings.clear()
    for signature in steps[len(SERVER) :: 5]:  # though the memo of calls has dropped most of them
        run(signature)
    assert not plannings


@pytest.mark.parametrize("name", GROWING)
def test_warm_up_plans_few_counts_and_finds_the_kernels_of_all(name):
    signature, gpu = sample(name), warmup.TYPICAL["sm_90a"]
    counts = range(1, 700)
    with mock.patch("nvkern.core.plan.check", wraps=check) as checks:
        swept = warmup._programs_at(signature, gpu, counts)
    assert swept == warmup._programs_of(tokens.at_counts(signature, counts), gpu)
    assert checks.call_count < len(counts) / 4

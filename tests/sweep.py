"""A seeded sweep over op, shape, stride, offset, type, recipe, candidate plan and kernel path.

    python -m tests.sweep --cases 5000 --jobs 16
    python -m tests.sweep --first SEED --cases 1     # one case again
    python -m tests.sweep --on numpy                 # with no GPU

A legal case must be right in every element, and write nothing around its outputs. Any other must be refused.
"""

import os
import sys

if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")  # the jobs fill the cores

import argparse
import contextlib
import math
import multiprocessing
import random
import time
from dataclasses import dataclass

import numpy as np

import nvkern
from nvkern.core.plan import CONTIGUOUS
from nvkern.ops.quant.quantized_formats import FORMATS, TENSOR_SCALED
from nvkern.tuning import samples
from tests.support import gemm_cases, mhc_cases, op_calls, weight_cases
from tests.support.backends import BACKENDS, bits, sm_80_paths, why_no_gpu
from tests.support.forcing import forcing
from tests.support.gemm_cases import BF16, E4M3, E5M2, E8M0, FP16, FP32, TENSOR
from tests.support.guarded import Guarded, placed
from tests.support.op_calls import COLUMN_MAJOR_WEIGHTS, WEIGHTS, Call, sliced

ILLEGAL_SHARE = 0.06
GEMM_ACTIVATIONS = ("a", "mat_a", "mat1", "input", "bias")
IN_PLACE = {nvkern.scaled_addmm: "input", nvkern.mhc_post: "residual", nvkern.mhc_fused_post_pre: "residual"}
IN_PLACE |= {nvkern.linear: "addend", op_calls.pack_and_multiply: "addend"}


@dataclass
class Draw:
    """One case, with its arrays on the host."""

    name: str
    call: Call
    out: list  # poisoned, and laid out by `placed`
    in_place: str | None  # the argument that is also the first output
    mistake: str | None  # what makes the call illegal
    plan: int  # counted modulo the number of candidates
    on_sm_80: bool
    pdl: bool | None

    def __str__(self):
        arrays = self.call.arrays | {f"out[{index}]": array for index, array in enumerate(self.out)}
        layouts = [f"{name} {a.dtype}{list(a.shape)} {a.strides} +{a.ctypes.data % 16}" for name, a in arrays.items()]
        facts = {name: getattr(self, name) for name in ("in_place", "mistake", "on_sm_80", "pdl")}
        return f"{self.name} {facts}; with strides and offsets in bytes: {', '.join(layouts)}"


def size(rng, most, multiple=1):
    """Spread over the orders of magnitude, and often at or beside a power of two."""
    count = most // multiple
    picked = round(count ** rng.random())
    if rng.random() < 0.3:
        picked = 2 ** round(math.log2(picked)) + rng.choice([-1, 0, 0, 1])
    return multiple * min(max(picked, 1), count)


def leading_axes(rng, most):
    tokens = size(rng, most)
    return rng.choice([(tokens,)] * 6 + [(2, -(-tokens // 2)), (tokens, 1), ()])


def any_layout(rng, array):
    """Half are dense, and most others have rows that a kernel can walk."""
    kind = rng.choice(["dense"] * 5 + ["aligned rows"] * 2 + ["rows"] * 2 + ["any"])
    if kind == "any":
        strides, step = [0] * array.ndim, rng.choice([1, 2, 3])
        for axis in rng.sample(range(array.ndim), array.ndim):
            strides[axis], step = step, step * array.shape[axis] + rng.randrange(3)
        return placed(array, strides, rng.randrange(4))
    unit = {"dense": 0, "aligned rows": 16 // array.itemsize, "rows": rng.choice([1, 2, 4])}[kind]
    return sliced(array.copy(order="C"), unit * rng.randrange(4), unit * rng.randrange(4))


def laid_out_by(rng, rule, array):
    unit = max(rng.choice([rule.alignment, rule.alignment, 4, 16]), rule.alignment, array.itemsize) // array.itemsize
    if rng.random() < 0.4:
        return placed(array)
    if rule.axes is None or array.ndim <= rule.axes:
        return placed(array, None, unit * rng.randrange(4))
    row = math.prod(array.shape[-rule.axes :])
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    stride = row + unit * rng.randrange(4)
    strides[: -rule.axes] = [each // row * stride for each in strides[: -rule.axes]]
    return placed(array, strides, unit * rng.randrange(4))


def draw_gemm(rng, seed):
    name = rng.choice(list(gemm_cases.FORMATS))
    if rng.random() < 0.25:
        name = rng.choice(["dense-bf16", "dense-fp16", "layer-bf16", "layer-fp16"])
    form, adds = gemm_cases.FORMATS[name], rng.choice([None, "bias", "input"])
    dtypes = [BF16, FP16] + [FP32] * (adds != "bias")
    if form.recipe_a is form.recipe_b is TENSOR and adds != "input":
        dtypes += [E4M3, E5M2]
    m = rng.choice([size(rng, 16), size(rng, 64), rng.randint(17, 140), rng.randint(129, 600)])
    n = rng.choice([size(rng, 600), rng.randint(1, 400)])
    k = min(rng.choice([size(rng, 4200), rng.randint(1, 1200)]), 300_000 // (m + n))
    layout = rng.choice(["dense", "padded", "odd"])
    case = gemm_cases.Case(
        name, gemm_cases.Problem(m, n, k, adds, rng.choice(dtypes), layout, rng.random() < 0.4, seed)
    )
    if case.input is not None:
        case.alpha, case.beta = rng.choice([1.0, 0.75, -2.0, 1.0, 0.0]), rng.choice([1.0, -1.25, 0.5, 0.0])
    call = op_calls.gemm(case)
    return name, call.having({at: any_layout(rng, call.arrays[at]) for at in GEMM_ACTIVATIONS if at in call.arrays})


def draw_linear(rng, seed):
    name = rng.choice(weight_cases.FORMATS)
    m = rng.choice([size(rng, 16), size(rng, 64), rng.randint(17, 140), rng.randint(129, 600)])
    n = rng.choice([size(rng, 600), rng.randint(1, 400)])
    k = -(-min(rng.choice([size(rng, 4200), rng.randint(1, 1200)]), 300_000 // (m + n)) // 32) * 32
    more = {"dtype": rng.choice([BF16, FP16]), "bias": rng.choice([None, BF16, FP16, FP32]), "seed": seed}
    more["addend"] = rng.choice([None, "separate"])
    if rng.random() < 0.4:
        more |= {"activation": rng.choice(weight_cases.ACTIVATIONS), "clamp_limit": rng.choice([None, 1.5])}
    if "int4" in name or name in weight_cases.FP8_FORMATS:
        more["scale_dtype"] = rng.choice([None, BF16, FP16, FP32])
    if "int4" in name:
        more["group_size"] = rng.choice([32, 64, 128, 384, k])
    more["fp8_activations"] = name in weight_cases.FP8_FORMATS and rng.random() < 0.4
    more["ordered"] = rng.random() < 0.2 and not (more["fp8_activations"] and "128" in name)
    return f"linear-{name}", op_calls.linear(weight_cases.random_case(name, m, n, k, by_rows=seed % 2, **more))


def draw_mhc(rng, seed):
    op = rng.choice(mhc_cases.ALL)
    hidden = size(rng, 4200, rng.choice([1, 8]) if op == mhc_cases.POST else 8)
    more = {"splits": rng.choice([1, 1, 2, 3, 8, 17])} if op == mhc_cases.BIG_FUSE else {}
    if op not in (mhc_cases.POST, mhc_cases.HEAD):
        more |= {"sinkhorn_repeat": rng.choice([1, 3, 20]), "norm": rng.random() < 0.5}
    return op, op_calls.mhc(op, leading_axes(rng, min(50_000 // hidden, 600)), hidden, **more)


def draw_swiglu(rng, seed):
    columns = size(rng, 4200, rng.choice([1, 4, 16]))
    options = rng.choice([BF16, FP16]), rng.random() < 0.7, rng.random() < 0.5, rng.choice([None, None, 1.7]), seed
    return "swiglu", op_calls.swiglu(leading_axes(rng, min(80_000 // columns, 600)), columns, *options)


def draw_quantizer(rng, seed):
    format, make = (
        rng.choice([*FORMATS, "fp8_tensor"]),
        rng.choice([op_calls.quantize, op_calls.quantize, op_calls.dequantize]),
    )
    kind, stack = FORMATS[format], rng.choice([(), (), (rng.randint(1, 4),)])
    columns = size(rng, 4200, rng.choice([kind.per_byte, 16]))
    shape, swizzle = (*stack, size(rng, min(80_000 // columns, 600)), columns), kind.can_swizzle and rng.random() < 0.5
    more = {"group_size": rng.choice([32, 64, 128, 384, columns or None])} if kind.is_integer else {}
    if make is op_calls.quantize:
        more["by_columns"] = rng.random() < 0.3
        more |= {"dtype": "float8_e5m2"} if kind.per_byte == 1 and rng.random() < 0.3 else {}
        more |= {"scale": np.full((*stack, 1), 0.01, FP32)} if format in TENSOR_SCALED and rng.random() < 0.5 else {}
        more |= {"return_amax": True} if format == "fp8_tensor" and rng.random() < 0.7 else {}
    return f"{make.__name__}-{format}", make(format, shape, rng.choice([BF16, FP16, FP32]), swizzle, seed, **more)


def draw_swizzle(rng, seed):
    shape = size(rng, 600), size(rng, 100)
    return "swizzle_scales", op_calls.swizzle_scales(shape, rng.choice([np.uint8, E8M0, E4M3]), seed)


def draw_sampled(rng, seed):
    name = rng.choice(op_calls.SAMPLED)
    return name, op_calls.sampled(name, size(rng, 600), rng.choice(samples.sample_of(name).formats))


def spoil(rng, call, out):
    """Make the call illegal in one way. Returns that in words, the call and the outputs."""
    label, index = rng.choice(list(call.arrays)), rng.randrange(len(out))
    array, blank = call.arrays[label], out[index]
    inputs = {f"{label} is int32": {label: np.zeros(array.shape, np.int32)}}
    if len(call.arrays) > 1 and label != "x":
        longer = (len(array) + 5, *array.shape[1:]) if array.ndim else (5,)
        inputs[f"{label} is too long"] = {label: np.zeros_like(array, shape=longer)}
    for weight in sorted(set(WEIGHTS) & set(call.arrays)):
        array = call.arrays[weight]
        inputs[f"{weight} is misaligned"] = {weight: sliced(array, 0, 1)}
        if min(array.shape) > 1:
            inputs[f"{weight} is transposed"] = {weight: array.copy("C" if weight in COLUMN_MAJOR_WEIGHTS else "F")}
    outputs = {f"out[{index}] has another axis": placed(blank[None])}
    if blank.size > 1:
        outputs[f"out[{index}] is broadcast"] = placed(blank, [0] * blank.ndim)
    mistake = rng.choice([*inputs, *outputs])
    out = [outputs.get(mistake, each) if at == index else each for at, each in enumerate(out)]
    return mistake, call.having(inputs.get(mistake, {})), out


def draw(seed):
    rng = random.Random(seed)
    families = [draw_gemm, draw_linear, draw_mhc, draw_swiglu, draw_quantizer, draw_swizzle, draw_sampled]
    (family,) = rng.choices(families, [50, 15, 22, 10, 16, 2, 5 * len(op_calls.SAMPLED)])
    name, call = family(rng, seed)
    for label, array in call.arrays.items():
        if label in WEIGHTS:
            unit = 16 // array.itemsize
            call = call.having({label: sliced(array, unit * rng.randrange(3), unit * rng.randrange(3), label)})
        elif family is not draw_gemm and (family is not draw_sampled or label in call.rehearsed()[-1][0].op.rules):
            call = call.having({label: any_layout(rng, array)})

    op = call.rehearsed()[-1][0].op
    rules = [op.rules.get(output, CONTIGUOUS) for output in op.outputs]
    out = [laid_out_by(rng, *pair) for pair in zip(rules, call.blanks(), strict=True)]
    in_place = mistake = None
    if rng.random() < ILLEGAL_SHARE and family is not draw_sampled:  # what is illegal depends on the op
        mistake, call, out = spoil(rng, call, out)
    elif IN_PLACE.get(call.function) in call.arrays and rng.random() < 0.3:
        in_place = IN_PLACE[call.function]
        out[0][...] = call.arrays[in_place]
        call = call.having({in_place: out[0]})
    plan, pdl = rng.choice([0, rng.randrange(1 << 20), rng.randrange(1 << 20)]), rng.choice([None, True, False])
    return Draw(name, call, out, in_place, mistake, plan, rng.random() < 0.3, pdl)


def _run(case, backend, offered):
    out = [Guarded(backend, array) for array in case.out]
    try:
        call = case.call.on(backend).having({case.in_place: out[0].array} if case.in_place else {})
        call([each.array for each in out], pdl=case.pdl)
    except ValueError:
        if case.mistake is None:
            raise
        assert all((bits(each.result()) == bits(each.like)).all() for each in out), "a refused call wrote an output"
        return
    assert case.mistake is None, "the call was not refused"
    plan = offered[case.plan % len(offered)] if offered else None
    case.call.judge([each.result() for each in out], backend.on_gpu, plan)


def run(seed, backend):
    """Returns whether the case is legal, and its fault in words or None."""
    case = draw(seed)
    path = sm_80_paths() if case.on_sm_80 and backend.on_gpu else contextlib.nullcontext()
    with path, forcing(case.plan) as offered:
        try:
            _run(case, backend, offered)
        except Exception as error:
            config = dict(offered[case.plan % len(offered)].config) if offered else None
            message = " ".join(str(error).split())[:400]
            return not case.mistake, f"seed {seed}: {type(error).__name__}: {message}\n  plan {config}\n  {case}"
    return not case.mistake, None


def work(backend, seeds, tally):
    """`tally` is shared with the parent: the seed at hand, and how many cases are done, legal and faulty."""
    if backend.on_gpu and why_no_gpu():
        sys.exit(f"{why_no_gpu()}; to sweep the host path, pass --on numpy")
    for seed in seeds:
        tally[0] = seed
        is_legal, fault = run(seed, backend)
        tally[1:] = [count + more for count, more in zip(tally[1:], (1, is_legal, bool(fault)), strict=True)]
        if fault:
            print(fault, flush=True)
            try:
                backend.synchronise()
            except nvkern.Error:
                sys.exit(f"seed {seed} killed the CUDA context")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first case's seed; the others count on from it")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--on", choices=["torch", "cupy", "numpy", "torch-cpu"], default="torch")
    parser.add_argument("--seconds", type=float, default=300, help="the time after which a job counts as hung")
    args = parser.parse_args()
    if min(args.cases, args.jobs) < 1:
        parser.error("--cases and --jobs must be positive")

    # This process never starts the driver, so its children may be forked, and need not import anything again.
    context, start = multiprocessing.get_context("fork"), time.monotonic()
    seeds, jobs = range(args.first, args.first + args.cases), min(args.jobs, args.cases)
    tallies = [context.Array("q", 4, lock=False) for _ in range(jobs)]
    workers = [
        context.Process(target=work, args=(BACKENDS[args.on], seeds[job::jobs], tally), daemon=True)
        for job, tally in enumerate(tallies)
    ]
    for worker in workers:
        worker.start()
    for worker, tally in zip(workers, tallies, strict=True):
        worker.join(max(start + args.seconds - time.monotonic(), 0))
        if worker.exitcode != 0:
            print(f"a job {'ran out of time' if worker.is_alive() else 'ended'} at seed {tally[0]}")
            worker.kill()
    _, done, legal, faulty = np.sum([tally[:] for tally in tallies], axis=0)
    print(
        f"{done} of {args.cases} cases ran on {args.on} in {time.monotonic() - start:.0f} s: "
        f"{legal} legal, {done - legal} illegal, {faulty} faulty"
    )
    return int(faulty > 0 or done < args.cases)


if __name__ == "__main__":
    sys.exit(main())

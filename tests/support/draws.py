"""The cases of tests/sweep.py. Each follows from its seed alone."""

import dataclasses
import math
import random
from dataclasses import dataclass

import numpy as np

import nvkern
from nvkern.core.plan import CONTIGUOUS, named_plan
from nvkern.gemm.tiling import tail_config
from nvkern.ops.quant.quantized_formats import FORMATS, TENSOR_SCALED
from nvkern.reference.routing import SCORINGS
from nvkern.tuning import samples
from tests.support import gemm_cases, mhc_cases, moe_cases, op_calls, weight_cases
from tests.support.backends import as_sm_80
from tests.support.gemm_cases import BF16, E4M3, E5M2, E8M0, FP16, FP32, TENSOR
from tests.support.guarded import placed
from tests.support.op_calls import COLUMN_MAJOR_WEIGHTS, WEIGHTS, Call, sliced

ILLEGAL_SHARE = 0.06
FEW_SMS = 16  # as the smallest slice of an H100 has. On so few, small products fill several waves
GEMM_ACTIVATIONS = ("a", "mat_a", "mat1", "input", "bias")
IN_PLACE = {nvkern.scaled_addmm: "input", nvkern.mhc_post: "residual", nvkern.mhc_fused_post_pre: "residual"}
IN_PLACE |= {nvkern.linear: "addend", op_calls.pack_and_multiply: "addend", op_calls.pack_and_run_experts: "addend"}


@dataclass
class Draw:
    """One case, with its arrays on the host."""

    name: str
    call: Call
    out: list  # poisoned, and laid out by `placed`
    in_place: str | None  # the argument that is also the first output
    mistake: str | None  # what makes the call illegal
    plan: int  # counted modulo the number of candidates
    tail: int | None  # another candidate, for what lies past the first's whole waves
    on_sm_80: bool
    on_few_sms: bool
    pdl: bool | None

    def gpu(self, native):
        """What its plans are made for."""
        gpu = as_sm_80(native) if self.on_sm_80 else native
        return dataclasses.replace(gpu, sms=min(gpu.sms, FEW_SMS)) if self.on_few_sms else gpu

    def pick(self, plans):
        """A tuning entry may pair any two tilings that are legal, though few such pairs are candidates."""
        offered = list(plans)
        first = self.plan % len(offered)
        for main in offered[first:] + offered[:first] if self.tail is not None else ():
            tail = tail_config(offered[self.tail % len(offered)].config)
            if (
                tail
                and (pair := named_plan(plans, {**main.config, **tail}))
                and len(pair.launches) > len(main.launches)
            ):
                return pair
        return offered[first]

    def __str__(self):
        arrays = self.call.arrays | {f"out[{index}]": array for index, array in enumerate(self.out)}
        layouts = [f"{name} {a.dtype}{list(a.shape)} {a.strides} +{a.ctypes.data % 16}" for name, a in arrays.items()]
        facts = {name: getattr(self, name) for name in ("in_place", "mistake", "on_sm_80", "on_few_sms", "pdl")}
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
    unit = (
        max(rng.choice([rule.alignment, rule.alignment, 4, 16, 16]), rule.alignment, array.itemsize) // array.itemsize
    )
    if rng.random() < 0.4:
        return placed(array)
    if rule.axes is None or array.ndim <= rule.axes:
        return placed(array, None, unit * rng.randrange(4))
    row = math.prod(array.shape[-rule.axes :])
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    stride = row + unit * rng.randrange(4)
    strides[: -rule.axes] = [each // row * stride for each in strides[: -rule.axes]]
    return placed(array, strides, unit * rng.randrange(4))


def product_sizes(rng):
    m = rng.choice([size(rng, 16), size(rng, 64), rng.randint(17, 140), rng.randint(129, 600)])
    wide = 8 * rng.randint(1, min(400_000 // m, 5000) // 8)  # more tiles than FEW_SMS
    n = rng.choice([size(rng, 600), rng.randint(1, 400), wide])
    return m, n, min(rng.choice([size(rng, 4200), rng.randint(1, 1200)]), 300_000 * (1 + (n == wide)) // (m + n))


def draw_gemm(rng, seed):
    name = rng.choice(list(gemm_cases.FORMATS))
    if rng.random() < 0.25:
        name = rng.choice(["dense-bf16", "dense-fp16", "layer-bf16", "layer-fp16"])
    form, adds = gemm_cases.FORMATS[name], rng.choice([None, "bias", "input"])
    dtypes = [BF16, FP16] + [FP32] * (adds != "bias")
    if form.recipe_a is form.recipe_b is TENSOR and adds != "input":
        dtypes += [E4M3, E5M2]
    m, n, k = product_sizes(rng)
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
    m, n, k = product_sizes(rng)
    k = -(-k // 32) * 32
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


def draw_stacks(rng):
    """The format of `gate_up`, and the fields of `moe_cases.Problem` that its kernels depend on."""
    rounds = rng.random() < 0.2
    any_format, narrow = (*weight_cases.FORMATS, "plain"), [each for each in weight_cases.FORMATS if "4" in each]
    formats = weight_cases.FP8_FORMATS if rounds else rng.choice([any_format, any_format, narrow])
    name = rng.choice(formats)
    more = {"down": rng.choice([name, name, rng.choice(formats)]), "fp8_activations": rounds}
    more |= {"dtype": rng.choice([BF16, FP16]), "group_size": rng.choice([32, 64, 128, 384])}
    return name, more | {"scale_dtype": rng.choice([None, None, None, BF16, FP16, FP32])}


def draw_moe(rng, seed):
    name, more = draw_stacks(rng)
    width = size(rng, 2100, 8 if name == "plain" else 32)
    inner = size(rng, min(100_000 // width, 1100), 16 if more["down"] == "plain" else 32)
    experts, top_k = size(rng, min(200_000 // (width * inner), 1024)), size(rng, 16)
    # The mean size of a group decides the plan.
    slots = min(round(experts * 2 ** rng.uniform(-2, 10)), 150_000 // (width + inner))
    more |= {
        "routing": rng.choice(["even", "skewed", "wrong", "wrong"]),
        "bias": rng.choice([None, None, BF16, FP16, FP32]),
        "addend": rng.random() < 0.5,
        "activation": rng.choice(weight_cases.ACTIVATIONS),
        "clamp_limit": rng.choice([None, None, 1.5]),
        "first_expert": rng.choice([0, 0, 22, 2**29]),
        "ids_dtype": rng.choice([np.int32, np.int64]),
        "weights_dtype": rng.choice([FP32, more["dtype"]]),
    }
    sizes = {"experts": experts, "top_k": top_k, "width": width, "inner": inner}
    case = moe_cases.random_case(name, max(slots // top_k, 1), **sizes, **more, seed=seed)

    limits, first = np.iinfo(case.ids.dtype), more["first_expert"]
    one_id = rng.choice([first, first + experts, first - 1, limits.min, limits.max, (first + 2**32) % limits.max])
    case.ids[rng.choice([np.s_[:0]] * 4 + [np.s_[0], np.s_[:, -1], np.s_[::2], np.s_[:]])] = one_id
    # What belongs to no slot may hold anything.
    case.weights[case.experts.reshape(case.ids.shape) < 0] = np.nan
    for own in case.gate_up, case.down:
        (own.weight if own.name == "plain" else own.weight.scale)[np.setdiff1d(range(experts), case.experts)] = np.nan
    return f"moe-{name} {case.problem}", op_calls.experts(case)


def draw_grouped(rng, seed):
    name, generator = rng.choice(moe_cases.GROUPED_FORMATS), np.random.default_rng(seed)
    n = rng.choice([size(rng, 1100), size(rng, 1100, 8), 8 * rng.randint(1, 80)])
    k = size(rng, min(200_000 // n, 2100), 16 if "fp8" in name else 8)
    groups = size(rng, min(300_000 // (n * k + 300), 1024))
    m = max(min(round(groups * 2 ** rng.uniform(-2, 12)), 300_000 // (n + k)), 1)
    # Some groups are empty, one may have nearly all rows, and the last share is of the rows that have none.
    shares = generator.dirichlet(np.full(groups + (rng.random() < 0.4), rng.choice([0.1, 1, 100])))
    offs = generator.multinomial(m, shares).cumsum()[:groups]
    for _ in range(rng.choice([0, 0, 1, 3])):
        offs[rng.randrange(groups)] = rng.choice([-1, -(2**31), 0, rng.randint(0, m), m + 1, 2**31 - 1])
    more = {"dtype": rng.choice([BF16, BF16, FP16, FP32]), "layout": rng.choice(["dense", "padded", "odd"])}
    case = moe_cases.GroupedCase(name, m, offs, n, k, **more, fast=rng.random() < 0.2)
    case.a.data[max(offs.max(), 0) :] = np.nan
    return f"grouped-{name}", op_calls.experts(case)


def draw_route(rng, seed):
    groups, generator = rng.choice([1, 1, 8, size(rng, 128)]), np.random.default_rng(seed)
    group_size, top_groups = size(rng, 1024 // groups), rng.randint(1, groups)
    experts, types = groups * group_size, [BF16, FP16, FP32]
    logits = 2 * generator.standard_normal((size(rng, min(60_000 // experts, 5000)), experts), np.float32)
    for _ in range(rng.choice([0, 0, 1, 4])):
        columns = rng.choice([rng.randrange(experts), np.s_[:], np.s_[rng.randrange(experts) :]])
        logits[rng.randrange(len(logits)), columns] = rng.choice([np.nan, np.inf, -np.inf, 0])
    options = {"scoring": rng.choice(list(SCORINGS)), "renormalize": rng.random() < 0.5, "scale": rng.choice([1, 2.5])}
    if group_size > 1 and rng.random() < 0.5:
        options["bias"] = (generator.standard_normal(experts) / 50).astype(rng.choice(types))
    top_k = size(rng, min(top_groups * group_size, 16))
    call = op_calls.route(logits.astype(rng.choice(types)), top_k, groups=groups, top_groups=top_groups, **options)
    return f"route {call.options}", call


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


SHARES = {draw_gemm: 45, draw_linear: 20, draw_moe: 40, draw_grouped: 20, draw_route: 8, draw_mhc: 20, draw_swiglu: 8}
SHARES |= {draw_quantizer: 16, draw_swizzle: 2, draw_sampled: 2 * len(op_calls.SAMPLED)}


def spoil(rng, call, out):
    """Make the call illegal in one way. Returns that in words, the call and the outputs."""
    label, index = rng.choice(list(call.arrays)), rng.randrange(len(out))
    array, blank = call.arrays[label], out[index]
    dtype = FP32 if array.dtype.kind == "i" else np.dtype(np.int32)
    inputs = {f"{label} is {dtype}": {label: np.zeros(array.shape, dtype)}}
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


def takes_any_layout(family, call, label):
    if family is draw_sampled:
        return label in call.rehearsed()[-1][0].op.rules
    is_swizzled = call.function is nvkern.dequantize and call.options["swizzle"] and label in ("scale", "scale[0]")
    return family is not draw_gemm and label != "scale_b" and not is_swizzled


def draw(seed):
    rng = random.Random(seed)
    (family,) = rng.choices(list(SHARES), SHARES.values())
    name, call = family(rng, seed)
    for label, array in call.arrays.items():
        if label in WEIGHTS:
            unit = 16 // array.itemsize
            call = call.having({label: sliced(array, unit * rng.randrange(3), unit * rng.randrange(3), label)})
        elif takes_any_layout(family, call, label):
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
    tail = rng.choice([None, rng.randrange(1 << 20)])
    return Draw(name, call, out, in_place, mistake, plan, tail, rng.random() < 0.3, rng.random() < 0.5, pdl)

"""Seeded calls of every op in one form, for the tests that cut across ops."""

import dataclasses
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import nvkern
from nvkern.core import dispatch, plan, preparation
from nvkern.tuning import comparison, operands, samples
from tests.support import gemm_cases, mhc_cases, moe_cases, routing, weight_cases
from tests.support.backends import BACKENDS, bits
from tests.support.guarded import placed, poison
from tests.support.quantizing import BF16, assert_accurate, assert_same, normal

# Refused, and never copied, unless their rows along K are contiguous and aligned to 16 bytes.
COLUMN_MAJOR_WEIGHTS = ("b", "mat_b", "mat2")
WEIGHTS = (*COLUMN_MAJOR_WEIGHTS, "weight", "fn", "hc_fn", "gate_up", "down")
STACKS = ("mat_b", "scale_b", "gate_up", "down")  # with three axes, they lie as one tall matrix


def flat(result):
    return [leaf for each in result for leaf in flat(each)] if isinstance(result, tuple | list) else [result]


@dataclass(frozen=True)
class Call:
    """Calling it gives the op's results as a flat list; `out` has the same form."""

    function: Callable
    arrays: dict  # by argument name, or by a name such as "scale_a[1]" for an entry of a list
    options: dict
    judge: Callable  # asserts that results on the host are right, given whether a GPU made them, and any forced plan

    @staticmethod
    def of(function, arguments, judge):
        arrays, options = {}, {}
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                arrays[name] = value
            elif isinstance(value, list) and isinstance(value[0], np.ndarray):
                arrays |= {f"{name}[{index}]": each for index, each in enumerate(value)}
            else:
                options[name] = value
        return Call(function, arrays, options, judge)

    def __call__(self, out=None, **more):
        arguments = self.options | more
        for label, array in self.arrays.items():
            name, is_entry, _ = label.partition("[")
            arguments[name] = [*arguments.get(name, []), array] if is_entry else array
        if out and self.options.get("format") in ("nvfp4", "uint4") and len(out) == 3:
            out = out[0], list(out[1:])
        return flat(self.function(**arguments, out=out and (out[0] if len(out) == 1 else tuple(out))))

    def having(self, arrays):
        return dataclasses.replace(self, arrays=self.arrays | arrays)

    def on(self, backend):
        """The same call with its arrays on `backend`. A weight is packed now, and no longer by each call."""
        placed = self.having({label: backend.put(array) for label, array in self.arrays.items()})
        if self.function is pack_and_multiply:
            own = {label: placed.arrays.pop(label) for label in ("x", "bias", "addend") if label in placed.arrays}
            weight, options = dataclasses.replace(placed, function=_packed_and_rest)()
            return Call(functools.partial(nvkern.linear, weight=weight), own, options, self.judge)
        if self.function is pack_and_run_experts:
            return Call(nvkern.moe, placed.arrays, _packed_on(backend, self.options), self.judge)
        if self.function is not load_and_forward:
            return placed
        input = placed.arrays.pop("input")
        return Call(loaded(self.options["shape"], **placed.arrays), {"input": input}, {}, self.judge)

    def results(self, backend, **more):
        return [backend.get(result) for result in self.on(backend)(**more)]

    def check(self, backend, results):
        self.judge([backend.get(result) for result in results], backend.on_gpu)

    def blanks(self):
        """Poisoned host arrays like the results of a call on the host."""
        with preparation.rehearsal():
            return [poison(result.shape, result.dtype) for result in self()]

    def rehearsed(self, out=None):
        """The signature, the checked arguments and the scalars of each op that a call on the host makes."""
        with preparation.rehearsal() as made:
            self(out)
        return [(signature, plan.check(signature), scalars) for signature, scalars in made]

    def per_token(self, tokens):
        return {label: array for label, array in self.arrays.items() if array.shape[:1] == (tokens,)}


def loaded(shape, weight, scale, bias=None, stream=None):
    layer = nvkern.MxFp8MarlinLinear(*shape[::-1])
    layer.set_weight(weight, scale, bias=bias, stream=stream)
    return layer


def load_and_forward(input, shape, weight, scale, bias=None, **more):
    return loaded(shape, weight, scale, bias, more.get("stream"))(input, **more)


def _packed_and_rest(data, scale, format, group_size, order=None, **rest):
    weight = nvkern.PackedWeight(data, scale, format, group_size=group_size, order=order, stream=rest.get("stream"))
    return weight, {name: value for name, value in rest.items() if value is not None}


def pack_and_multiply(**arguments):
    weight, rest = _packed_and_rest(**arguments)
    return nvkern.linear(weight=weight, **rest)


def _packed_on(backend, arguments):
    return {name: x.packed(backend) if isinstance(x, weight_cases.Weight) else x for name, x in arguments.items()}


def pack_and_run_experts(**arguments):
    return nvkern.moe(**_packed_on(BACKENDS["numpy"], arguments))


def assert_same_bits(results, expected, label=""):
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        np.testing.assert_array_equal(bits(result), bits(wanted), err_msg=f"{label} result {index}")


def _exact(function, arguments):
    def judge(results, *_):
        for result, expected in zip(results, flat(function(**arguments)), strict=True):
            assert_same(result, expected)

    return Call.of(function, arguments, judge)


def _varied(shape, dtype, seed):
    """Each row has a size of its own, so that a misplaced scale shows."""
    rows = np.arange(np.prod(shape[:-1])).reshape(*shape[:-1], 1)
    return (normal(shape, np.float32, seed) * 2.0 ** (rows % 5 - 2)).astype(dtype)


def swiglu(leading, columns, dtype=BF16, weighted=True, pow2=False, limit=None, seed=0):
    x = normal((*leading, 2 * columns), dtype, seed)
    prob = np.random.default_rng(seed).uniform(-2, 2, leading).astype(np.float32) if weighted else None
    return Call.of(
        nvkern.fused_weighted_swiglu_act_quant,
        {"x": x, "prob": prob, "using_pow2_scaling": pow2, "limit": limit},
        lambda results, *_: assert_accurate(results, x, prob, pow2, limit or np.inf),
    )


def quantize(format, shape, x_dtype=BF16, swizzle=False, seed=0, by_columns=False, **more):
    x = _varied(shape, x_dtype, seed)
    x = x.swapaxes(-1, -2).copy().swapaxes(-1, -2) if by_columns else x
    return _exact(nvkern.quantize, {"x": x, "format": format, "swizzle": swizzle, **more})


def dequantize(format, shape, dtype=BF16, swizzle=False, seed=0, **more):
    data, scale = nvkern.quantize(_varied(shape, dtype, seed), format, swizzle=swizzle, **more)
    return _exact(nvkern.dequantize, {"data": data, "scale": scale, "format": format, "swizzle": swizzle, **more})


def swizzle_scales(shape, dtype=np.uint8, seed=0):
    scale = np.random.default_rng(seed).integers(1, 127, shape, np.uint8).view(dtype)
    return _exact(nvkern.swizzle_scales, {"scale": scale})


def mhc(op, leading, hidden, **more):
    arguments = mhc_cases.arguments(op, leading, hidden, **more)
    return Call.of(getattr(nvkern, op), arguments, lambda results, *_: mhc_cases.assert_right(op, arguments, results))


def gemm(case):
    def judge(results, on_gpu, plan=None):
        case.judge(results[0], on_gpu, plan)

    if case.format.op == "layer":
        return Call.of(load_and_forward, case.arguments() | {"shape": (case.n, case.k)}, judge)
    scaled = nvkern.scaled_mm if case.input is None else nvkern.scaled_addmm
    return Call.of(nvkern.tgv_gemm if case.format.op == "tgv" else scaled, case.arguments(), judge)


def linear(case):
    def judge(results, on_gpu, plan=None):
        case.judge(results[0], on_gpu, plan)

    arguments = case.arguments()
    if case.name == "plain":
        return Call.of(nvkern.linear, arguments, judge)
    w = arguments.pop("weight")
    packing = {"data": w.data, "scale": w.scales, "format": w.format, "group_size": w.group_size, "order": w.order}
    return Call.of(pack_and_multiply, arguments | packing, judge)


def experts(case):
    """Of `moe` or a grouped product."""
    function = pack_and_run_experts if case.function is nvkern.moe else case.function
    return Call.of(function, case.arguments(), lambda results, *more: case.judge(results[0], *more))


def route(logits, top_k, **options):
    arguments = {"logits": logits, "top_k": top_k, **options}
    return Call.of(nvkern.moe_route, arguments, lambda results, *_: routing.assert_right(results, **arguments))


def sampled(name, tokens, format=None):
    """An op's own sample call, on its own operands, judged as `nvkern check` does."""
    _, *sizes = samples.sample_of(name).sizes.values()
    signature, scalars = samples.rehearse(name, (tokens, *sizes), format)[-1]
    op = signature.op

    def function(out=None, pdl=None, stream=None, **arrays):
        return dispatch.call(op, tuple(map(arrays.get, op.arrays)), signature.options, scalars, out, pdl, stream)

    def judge(results, *_):
        assert comparison.difference(op.outputs, results, flat(function(**arrays)), signature.tolerance) is None

    arrays = {
        label: each for label, each in zip(op.arrays, operands.values_of(signature), strict=True) if each is not None
    }
    return Call(function, arrays, {}, judge)


def _gemm(name, adds):
    return lambda tokens: gemm(gemm_cases.random_case(name, tokens, 272, 672, adds))


def _linear(name, **more):
    return lambda tokens: linear(weight_cases.random_case(name, tokens, 288, 672, bias=BF16, **more))


DELAYED = {"dtype": "float8_e5m2", "scale": np.full(1, 1e-4, np.float32), "return_amax": True}
TOKENS = 37  # no other axis of the calls below has this length
# A token's results depend only on that token's rows, which lie along the first axis.
_BY_TOKEN = {
    "swiglu": lambda tokens: swiglu((tokens,), 400),
    **{f"quantize-{f}": lambda tokens, f=f: quantize(f, (tokens, 400)) for f in ("fp8_row", "fp8_1x128", "mxfp4")},
    "quantize-uint4": lambda tokens: quantize("uint4", (tokens, 400)),
    "dequantize": lambda tokens: dequantize("nvfp4", (tokens, 400)),
    "dequantize-uint4": lambda tokens: dequantize("uint4", (tokens, 400)),
    **{op: lambda tokens, op=op: mhc(op, (tokens,), 136) for op in mhc_cases.ALL},
    "tgv-dense": _gemm("dense-bf16", "bias"),
    "tgv-nvfp4": _gemm("tgv-nvfp4-plain", "bias"),
    "layer": _gemm("layer-bf16", "bias"),
    "linear-plain": _linear("plain"),
    "packed-uint4": _linear("uint4", activation="swiglu", addend="separate"),
    "packed-fp8": _linear("fp8_1x128", fp8_activations=True),
    "moe-plain": lambda tokens: experts(moe_cases.random_case("plain", tokens, bias=BF16, addend=True)),
    "scaled_mm-rows": _gemm("fp8-row-row", "bias"),
    "scaled_addmm-128": _gemm("fp8-1x128-128x128", "input"),
    "scaled_addmm-mxfp8": _gemm("mxfp8-plain", "input"),
}
_CALLS = _BY_TOKEN | {
    **{f"quantize-{f}": lambda tokens, f=f: quantize(f, (tokens, 400)) for f in ("fp8_tensor", "fp8_128x128")},
    "quantize-nvfp4": lambda tokens: quantize("nvfp4", (tokens, 400), swizzle=True),
    "quantize-delayed": lambda tokens: quantize("fp8_tensor", (tokens, 400), **DELAYED),
    "swizzle_scales": lambda tokens: swizzle_scales((tokens, 10)),
    "scaled_addmm-nvfp4": _gemm("nvfp4-global", "input"),
}
# An op that has no call above is tested through its sample.
_WRITTEN_OUT = {
    *mhc_cases.ALL,
    *("MxFp8MarlinLinear", "linear", "scaled_addmm", "scaled_mm", "tgv_gemm"),
    *("dequantize", "fused_weighted_swiglu_act_quant", "quantize", "swizzle_scales"),
}
SAMPLED = [name for name in samples.names() if name not in _WRITTEN_OUT]
_CALLS |= {name: functools.partial(sampled, name) for name in SAMPLED}
BY_TOKEN, EVERY_CALL = list(_BY_TOKEN), list(_CALLS)
GEMMS = [name for name in _CALLS if name.startswith(("tgv", "layer", "scaled_mm", "scaled_addmm"))]
WITH_SCRATCH = ["mhc_pre", "moe", "quantize-nvfp4", "scaled_addmm-mxfp8"]


@functools.cache
def call_of(name, tokens=TOKENS):
    """Its arrays are shared, so a test does not write into them."""
    return _CALLS[name](tokens)


def sliced(array, gap, offset=0, label=None):
    """The same values, with `gap` elements between the rows along K, and `offset` before the first."""
    if array.ndim == 3 and label in STACKS:
        if array.strides[1] < array.strides[2]:
            return sliced(array.swapaxes(1, 2), gap, offset, label).swapaxes(1, 2)
        return sliced(array.reshape(-1, array.shape[2]), gap, offset).reshape(array.shape)
    if array.ndim == 2 and array.strides[0] < array.strides[1]:
        return sliced(array.T, gap, offset).T
    strides = [int(np.prod(array.shape[axis + 1 :])) + gap * (axis == 0 < array.ndim - 1) for axis in range(array.ndim)]
    return placed(array, strides, offset)


def naming(label):
    """A pattern for a message that begins with the argument, or that of a list's entry."""
    return rf"^((global_|given_)?{re.escape(label.partition('[')[0])}{'|zero_point' * (label == 'scale[1]')})"

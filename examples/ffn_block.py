"""A block as in DeepSeek-V4: hyper-connections, a router, FP4 experts and an FP8 shared expert.

    python examples/ffn_block.py [--weights FILE.safetensors] [--tokens 8]

It runs a decoder layer from attention's output projection on. The MLP is cut up, to play the shared expert and the
routed ones. Attention's result, the router and the hyper-connections are seeded, since a Llama layer has none.

With a GPU it runs on CuPy, and prints each op's error against the NumPy reference and its time in a CUDA graph. With
none it runs on NumPy, and only compiles the kernels.
"""

import argparse
import functools
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from ml_dtypes import bfloat16

import nvkern
from nvkern import MxFp8MarlinLinear, PackedWeight, ScalingType

Array = Any  # NumPy's or CuPy's
Weights = dict[str, np.ndarray]

# The tensors of a layer, and their shapes in terms of its hidden, intermediate and attention sizes.
TENSORS = {
    "mlp.gate_proj.weight": "IH",
    "mlp.up_proj.weight": "IH",
    "mlp.down_proj.weight": "HI",
    "self_attn.o_proj.weight": "HA",
    "input_layernorm.weight": "H",
    "post_attention_layernorm.weight": "H",
}
EXPERTS, TOP_K = 16, 6  # or fewer, if the MLP is narrow
LIMIT = 10.0  # of SwiGLU
MAX_TOKENS = 1024  # the reference computes in float64, on the host
TOLERANCE = 1e-2  # of an op, on norm(result - reference) / norm(reference)


@dataclass
class Step:
    name: str
    call: functools.partial
    result: Any


class Trace(list[Step]):
    """Runs ops and remembers them, so that each can be checked and timed afterwards. A model would just call them."""

    def __call__(self, op: Callable, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(op, *args, **kwargs)
        self.append(Step(getattr(op, "__name__", type(op).__name__), call, call()))
        return self[-1].result


def cut(intermediate: int) -> tuple[int, int]:
    """The number of routed experts and their width. They take the MLP's first columns, and the shared one the rest."""
    count = min(EXPERTS, intermediate // 32 - 1)
    return count, intermediate // (count + 1) // 32 * 32


class SharedExpert:
    """`gate` and `up` are kept as one MXFP8 layer, and `down` as FP8 with a scale for each 128x128 block."""

    def __init__(self, run: Trace, gate: Array, up: Array, down: Array) -> None:
        parts = [MxFp8MarlinLinear(gate.shape[1], gate.shape[0]) for _ in range(2)]
        for part, weight in zip(parts, (gate, up), strict=True):
            part.set_weight(*run(nvkern.quantize, weight, "mxfp8"))
        self.gate_up = MxFp8MarlinLinear.fuse(*parts)
        self.down, self.down_scale = run(nvkern.quantize, down, "fp8_128x128")

    def forward(self, run: Trace, x: Array) -> Array:
        act, scale = run(nvkern.fused_weighted_swiglu_act_quant, run(self.gate_up, x), limit=LIMIT)
        scaling = scale, ScalingType.BlockWise1x128, self.down_scale.T, ScalingType.BlockWise128x128
        return run(nvkern.scaled_mm, act, self.down.T, *scaling, constant_b=True)


class RoutedExperts:
    """`gate_up` and `down` are stacks, with a matrix for each expert. They are kept as MXFP4."""

    def __init__(self, run: Trace, router: Array, bias: Array, gate_up: Array, down: Array) -> None:
        self.router, self.bias, self.top_k = router, bias, min(TOP_K, len(router))
        quantised = [run(nvkern.quantize, stack, "mxfp4") for stack in (gate_up, down)]
        self.stacks = [PackedWeight(data, scale, "mxfp4") for data, scale in quantised]

    def add_to(self, run: Trace, y: Array, x: Array) -> Array:
        logits = run(nvkern.linear, x, self.router)
        ids, weights = run(
            nvkern.moe_route, logits, self.top_k, scoring="sqrtsoftplus", renormalize=True, bias=self.bias, scale=1.5
        )
        return run(nvkern.moe, x, ids, weights, *self.stacks, addend=y, clamp_limit=LIMIT)


class Block:
    """`put` moves a NumPy array to where the block is to run."""

    def __init__(self, run: Trace, weights: Weights, tokens: int, put: Callable[[np.ndarray], Array]) -> None:
        gate, up, down, o_proj, attention_norm, ffn_norm = (weights[name] for name in TENSORS)
        hidden, (count, width) = gate.shape[1], cut(len(gate))
        first, rng = count * width, np.random.default_rng(1)

        def seeded(*shape: int, size: float = 1, dtype: Any = np.float32) -> Array:
            return put(rng.normal(0, size, shape).astype(dtype))

        def connection(mixes: int, groups: int) -> tuple[Array, Array, Array]:
            return seeded(mixes, 4 * hidden, size=(4 * hidden) ** -0.5), seeded(groups), seeded(mixes)

        def stack(rows: np.ndarray) -> np.ndarray:
            return rows[:first].reshape(count, width, hidden)

        self.shared = SharedExpert(run, put(gate[first:]), put(up[first:]), put(down[:, first:].copy()))
        self.routed = RoutedExperts(
            run,
            seeded(count, hidden, size=hidden**-0.5, dtype=bfloat16),
            seeded(count, size=0.05),
            put(np.concatenate([stack(gate), stack(up)], axis=1)),
            put(stack(down.T).swapaxes(1, 2).copy()),
        )
        self.o_proj, self.attention_norm, self.ffn_norm = put(o_proj), put(attention_norm), put(ffn_norm)
        self.attention_hc, self.ffn_hc, self.head_hc = connection(24, 3), connection(24, 3), connection(4, 1)
        self.residual = seeded(tokens, 4, hidden, dtype=bfloat16)
        self.attended = seeded(tokens, o_proj.shape[1], dtype=bfloat16)

    def forward(self, run: Trace) -> Array:
        # The third result is attention's input. Attention is not among nvkern's ops, so `attended` stands in for it.
        post, comb, _ = run(
            nvkern.mhc_pre, self.residual, *self.attention_hc, mhc_post_mult_value=2.0, norm_weight=self.attention_norm
        )
        y = run(nvkern.tgv_gemm, self.attended, self.o_proj.T, None, constant_b=True)
        residual, post, comb, x = run(
            nvkern.mhc_fused_post_pre, y, self.residual, post, comb, *self.ffn_hc, self.ffn_norm
        )
        y = self.routed.add_to(run, self.shared.forward(run, x), x)
        residual = run(nvkern.mhc_post, y, residual, post, comb)
        return run(nvkern.hc_head, residual, *self.head_hc, 1e-6, 1e-6)


# Weights


def seeded_weights(hidden: int = 1024, intermediate: int = 4352) -> Weights:
    rng, sizes = np.random.default_rng(0), {"H": hidden, "I": intermediate, "A": hidden}
    shapes = {name: [sizes[axis] for axis in axes] for name, axes in TENSORS.items()}
    return {name: rng.normal(len(shape) == 1, hidden**-0.5, shape).astype(bfloat16) for name, shape in shapes.items()}


def _first_layer(keys: list[str]) -> str:
    """The prefix of the first layer that has all the TENSORS. One file of a large model may hold parts of layers."""
    first = next(iter(TENSORS))
    prefixes = sorted((key.removesuffix(first) for key in keys if key.endswith(first)), key=lambda p: (len(p), p))
    if not prefixes:
        raise ValueError(f"no name ends in {first}, as in a Llama-style layer; its first names are {keys[:3]}")
    missing = {prefix: [name for name in TENSORS if prefix + name not in keys] for prefix in prefixes}
    prefix = min(prefixes, key=lambda each: len(missing[each]))
    if missing[prefix]:
        raise ValueError(f"the layer {prefix!r} lacks {', '.join(missing[prefix])}")
    return prefix


def _check_layer(weights: Weights) -> None:
    sizes: dict[str, int] = {}
    for name, axes in TENSORS.items():
        shape = weights[name].shape
        sizes = dict(zip(axes, shape, strict=False)) | sizes
        if shape != tuple(sizes.get(axis) for axis in axes):
            raise ValueError(f"{name} has shape {shape}; expected [{', '.join(axes)}], with {sizes}")
        if not np.isfinite(weights[name]).all():
            raise ValueError(f"{name} holds NaN or infinity")
    for axis, label, multiple in ("H", "hidden", 32), ("I", "intermediate", 32), ("A", "attention", 8):
        if not sizes[axis] or sizes[axis] % multiple:
            raise ValueError(f"the {label} size is {sizes[axis]}; expected a positive multiple of {multiple}")
    if sizes["I"] < 64:
        raise ValueError(f"the intermediate size is {sizes['I']}; expected at least 64, for two experts")


def load_weights(path: Path) -> tuple[Weights, str]:
    """A layer's tensors as bf16, and its prefix."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise ValueError("it is a folder; name a .safetensors file in it" if path.is_dir() else "there is no such file")
    try:
        with safe_open(path, framework="numpy") as file:
            prefix = _first_layer(list(file.keys()))
            for name in TENSORS:
                if (dtype := file.get_slice(prefix + name).get_dtype()) not in ("BF16", "F16", "F32"):
                    raise ValueError(f"{name} is {dtype}; expected BF16, F16 or F32, from an unquantised model")
            weights = {name: file.get_tensor(prefix + name).astype(bfloat16) for name in TENSORS}
    except SafetensorError as error:
        causes = "a download cut short, a Git LFS pointer, or a .bin or .gguf file"
        raise ValueError(f"it is not a whole safetensors file ({error}); it may be {causes}") from None
    _check_layer(weights)
    return weights, prefix


# Errors


def to_host(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(to_host, value))
    if not hasattr(value, "get"):
        return value
    return value.view(f"u{value.itemsize}").get(order="A").view(value.dtype)  # CuPy copies FP8 only as bytes


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    got, want = got.astype(np.float64), want.astype(np.float64)
    return float(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1))


def _values(step: Step, result: Any) -> tuple[np.ndarray, ...]:
    if step.name in ("quantize", "fused_weighted_swiglu_act_quant"):
        data, scale = result
        return (nvkern.dequantize(data, scale, step.call.args[1] if step.name == "quantize" else "fp8_1x128"),)
    return result if isinstance(result, tuple) else (result,)


def op_error(step: Step, on_host: Step) -> float:
    """The error of one op alone: its reference is given the very inputs that it had."""
    keywords = {name: to_host(value) for name, value in step.call.keywords.items()}
    given = zip(to_host(step.call.args), on_host.call.args, strict=True)
    want = on_host.call.func(*(twin if isinstance(arg, PackedWeight) else arg for arg, twin in given), **keywords)
    pairs = zip(_values(step, to_host(step.result)), _values(step, want), strict=True)
    return float(np.max([relative_error(*pair) for pair in pairs]))


def quantisation_loss(trace: Trace, weights: Weights) -> float:
    """The error of all the experts together, against the layer's own MLP in float64."""
    results = {step.name: to_host(step.result) for step in trace}
    x = results["mhc_fused_post_pre"][3].astype(np.float64)
    gate, up, down = (weights[name].astype(np.float64) for name in list(TENSORS)[:3])
    gated, (count, width) = np.minimum(x @ gate.T, LIMIT), cut(len(gate))
    act = gated * (1 + np.tanh(gated / 2)) / 2 * np.clip(x @ up.T, -LIMIT, LIMIT)
    factors, (ids, chosen) = np.zeros((len(x), count)), results["moe_route"]
    np.put_along_axis(factors, ids, chosen, axis=1)
    act[:, : count * width] *= factors.repeat(width, axis=1)
    return relative_error(results["moe"], act @ down.T)


# The GPU. CuPy gives only memory, streams, events and graphs, so it compiles nothing and needs no CUDA toolkit.


def why_no_gpu() -> str | None:
    """It asks the driver, so that a GPU which CuPy cannot use is not taken for no GPU."""
    try:
        status = driver.cuInit(0)[0]
    except RuntimeError:
        return "there is no NVIDIA driver"
    reasons = {"CUDA_ERROR_NO_DEVICE": "the driver sees no GPU", "CUDA_ERROR_STUB_LIBRARY": "the driver is a stub"}
    return reasons.get(driver.CUresult(status).name)


def require_cupy() -> None:
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        sys.exit(
            f"This machine has a GPU, but CuPy cannot use it: {error}\n`make run` installs the CuPy that suits the "
            "driver, and `nvkern check` tests the driver. To run on NumPy, set CUDA_VISIBLE_DEVICES to nothing."
        )


def to_gpu(array: np.ndarray) -> Array:
    import cupy

    return cupy.asarray(array.view(f"u{array.itemsize}")).view(array.dtype)


def replay_us(call: Callable[[], Any], count: int) -> tuple[float, Any]:
    """Replay `count` calls as a CUDA graph. Returns the median time of one, and the last result."""
    import cupy

    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    results = [call() for _ in range(count)]  # the graph writes into them, so they must outlive it
    graph = stream.end_capture()
    samples = []
    for _ in range(9):
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        graph.launch(stream)  # keeps the GPU busy while the timed launch is queued
        start.record(stream)
        graph.launch(stream)
        end.record(stream)
        end.synchronize()
        samples.append(cupy.cuda.get_elapsed_time(start, end) * 1e3 / count)
    return statistics.median(samples), results[-1]


def run_on_gpu(weights: Weights, tokens: int, on_host: Trace) -> bool:
    """Returns whether every result was right."""
    import cupy

    print(f"Running on {cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}, with CuPy.\n")
    with cupy.cuda.Stream(non_blocking=True):
        trace, kept = Trace(), Trace()
        block = Block(trace, weights, tokens, to_gpu)
        eager = to_host(block.forward(trace))
        print(f"{'op':34}{'error':>9}{'time, us':>10}")
        errors = [op_error(*steps) for steps in zip(trace, on_host, strict=True)]
        for step, error in zip(trace, errors, strict=True):
            label = " ".join([step.name, *(arg for arg in step.call.args if isinstance(arg, str))])
            print(f"{label:34}{error:9.1e}{replay_us(step.call, 20)[0]:10.2f}")
        us, replayed = replay_us(lambda: block.forward(kept), 10)
        is_same = to_host(replayed).tobytes() == eager.tobytes()
        loss = quantisation_loss(trace, weights)
    print("\nErrors are relative, against the NumPy reference. Calls repeat, so the L2 cache is warm.")
    print(f"One forward pass in a CUDA graph: {us:.1f} us, with {'the same' if is_same else 'OTHER'} bits.")
    print(f"Error of the MLP against unquantised float64: {loss:.1e}")
    return is_same and all(error < TOLERANCE for error in errors)


def compile_kernels(ops: list[str]) -> bool:
    """`linear` and `moe` have many formats, so they are compiled only for calls like the block's."""
    print("Compiling the kernels for sm_90a (H100).", flush=True)
    like = {"linear": ("bf16", f"8,{EXPERTS},1024"), "moe": ("mxfp4", f"8,{EXPERTS},{TOP_K},1024,256")}
    choices = [[op, "--format", format, "--shape", shape] for op, (format, shape) in like.items()]
    choices.append([op for op in ops if op not in like])
    command = [sys.executable, "-m", "nvkern", "warmup", "--arch", "sm_90a", "--op"]
    return all(subprocess.run(command + each).returncode == 0 for each in choices)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", type=Path, metavar="FILE", help="a Llama-style model or layer, as safetensors")
    parser.add_argument("--tokens", type=int, default=8, help=f"1 to {MAX_TOKENS} (default: 8)")
    args = parser.parse_args(arguments)
    if not 1 <= args.tokens <= MAX_TOKENS:
        parser.error(f"--tokens is {args.tokens}; expected 1 to {MAX_TOKENS}")
    try:
        weights, prefix = load_weights(args.weights.expanduser()) if args.weights else (seeded_weights(), None)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {str(args.weights)!r}: {error}")
    hidden, intermediate = weights["mlp.down_proj.weight"].shape
    origin = "Seeded weights" if prefix is None else f"Layer {prefix!r}"
    count, width = cut(intermediate)
    print(f"{origin}: hidden size {hidden}, {count} routed experts of width {width}, {args.tokens} tokens.")

    on_host = Trace()
    Block(on_host, weights, args.tokens, lambda array: array).forward(on_host)
    if (reason := why_no_gpu()) is None:
        require_cupy()
        is_right = run_on_gpu(weights, args.tokens, on_host)
        print("All results are right." if is_right else f"FAILED: the bits differ, or an error is over {TOLERANCE}.")
        return int(not is_right)
    ops = list(dict.fromkeys(step.name for step in on_host))
    print(f"No GPU in use: {reason}.\nRan on NumPy: {', '.join(ops)}.")
    print(f"Error of the MLP against unquantised float64: {quantisation_loss(on_host, weights):.1e}")
    has_compiled = compile_kernels(ops)
    print(f"The kernels {'compiled' if has_compiled else 'DID NOT compile'}. None of them ran, so there are no times.")
    return int(not has_compiled)


if __name__ == "__main__":
    sys.exit(main())

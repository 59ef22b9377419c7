"""The speed of transformers' `generate` at batch 1, with random weights, against bf16 in the same run.

    python -m tools.models.speed [llama] [qwen3] [--weights bf16 int4 fp8 torchao] [--parts plain prefill static]

llama and qwen3 have the shapes of Llama-3.1-8B and Qwen3-30B-A3B; qwen3:12 has only 12 of its layers. `plain` and
`static` are the milliseconds of a token with the default cache, and with a static one under torch.compile with no
graph break. `prefill` is those of a prompt of 2,048 tokens. Each model has a process of its own, so that they compile
at once, and they take turns to be timed. All of them must fit the GPU together.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import queue
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nvkern.runtime.files import locked

MODELS = {
    "llama": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}
TINY = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 8}
FORMATS: dict[str, dict] = {"int4": {"format": "int4"}, "fp8": {"format": "fp8_128x128", "fp8_activations": True}}
WEIGHTS, PARTS = ("bf16", *FORMATS, "torchao"), ("plain", "prefill", "static")
PROMPT_TOKENS, PREFILL_TOKENS, STEPS, ROUNDS = 128, 2048, 20, 2
_TURNS = Path(tempfile.gettempdir(), "nvkern-speed.lock")  # also among several runs of this script


def _quantizer(weights: str) -> Callable[[Any], Any]:
    import torch

    import nvkern.torch

    if weights == "torchao":
        from torchao.quantization import Int4WeightOnlyConfig, quantize_

        def is_dense(layer: Any, name: str) -> bool:
            return isinstance(layer, torch.nn.Linear) and type(layer.weight) is torch.nn.Parameter

        config = Int4WeightOnlyConfig(128, set_inductor_config=False, int4_packing_format="tile_packed_to_4d")
        return lambda module: quantize_(module, config, is_dense)
    return lambda module: weights in FORMATS and nvkern.torch.convert(module, **FORMATS[weights], progress=False)


def build(name: str, weights: str, device: str) -> Any:
    """A layer at a time, so that a quantised model never has all its dense weights. The head is quantised too."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    name, _, layers = name.partition(":")
    sizes = MODELS[name] | ({"num_hidden_layers": int(layers)} if layers else {}) | (TINY if device == "cpu" else {})
    config, quantize = AutoConfig.for_model(**sizes, max_position_embeddings=8192), _quantizer(weights)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    torch.manual_seed(0)
    for part in (*model.model.layers, model.model.embed_tokens, model.model.norm, model.lm_head):
        for parameter in part.to_empty(device=device).parameters():
            parameter.normal_(std=0.02) if parameter.ndim > 1 else parameter.fill_(1)
        if part in model.model.layers:
            quantize(part)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    quantize(model)
    if device != "cpu":
        torch.cuda.empty_cache()
    return model


class Timer:
    def __init__(self, model: Any) -> None:
        self.model = model

    def _generate(self, prompt_tokens: int, steps: int, **options: Any) -> list[float]:
        """The milliseconds at which the device had each step's logits."""
        import torch

        ids = torch.arange(prompt_tokens, device=self.model.device)[None] % self.model.config.vocab_size
        marks: list[Any] = []

        def mark(_: Any = None, scores: Any = None) -> Any:
            marks.append(torch.cuda.Event(enable_timing=True) if ids.is_cuda else time.perf_counter())
            if ids.is_cuda:
                marks[-1].record()
            return scores

        mask, lengths = torch.ones_like(ids), {"min_new_tokens": steps, "max_new_tokens": steps}
        mark()
        self.model.generate(ids, attention_mask=mask, logits_processor=[mark], pad_token_id=0, **lengths, **options)
        if not ids.is_cuda:
            return [1e3 * (each - marks[0]) for each in marks[1:]]
        torch.cuda.synchronize()
        return [marks[0].elapsed_time(each) for each in marks[1:]]

    def _token_ms(self, **options: Any) -> float:
        times = self._generate(PROMPT_TOKENS, STEPS, **options)
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))

    def plain(self) -> float:
        return self._token_ms()

    def prefill(self) -> float:
        return self._generate(PREFILL_TOKENS, 1)[0]

    def static(self) -> float:
        from transformers import CompileConfig

        config = CompileConfig(fullgraph=True)
        config._compile_all_devices = True
        return self._token_ms(cache_implementation="static", compile_config=config)

    def best(self, part: str) -> float:
        """A first run compiles. The least of the others is the one that the other processes disturbed least."""
        getattr(self, part)()
        with locked(_TURNS, 600):
            return min(getattr(self, part)() for _ in range(ROUNDS))

    def profile(self, part: str) -> str:
        import torch

        with locked(_TURNS, 600), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as run:
            getattr(self, part)()
        kernels = sorted(run.key_averages(), key=lambda each: -each.device_time_total)[:16]
        return "".join(f"\n{k.device_time_total / 1e3:9.2f} ms {k.count:6} x {k.key[:110]}" for k in kernels)


def _results(name: str, weights: str, arguments: argparse.Namespace) -> Iterator[tuple[str, str, Any]]:
    import torch

    import nvkern.torch
    from nvkern.torch.fusion.fused import Fused

    timer = Timer(model := build(name, weights, arguments.device))
    yield weights, "built", f"{sum(each.nbytes for each in model.parameters()) / 1e9:.2f} GB"
    if weights in FORMATS:
        nvkern.torch.warm_up(model)
        yield weights, "warmed up", ""
    for part in arguments.parts:
        if (weights, part) == ("fp8", "static"):  # a compile takes minutes, and FP8 is there for its prefill
            continue
        yield weights, part, timer.best(part)
        if weights == "bf16" and part != "static":  # how much of a gain is not the weights'
            nvkern.torch.fuse(model)
            yield "bf16, fused", part, timer.best(part)
            for module in [each for each in model.modules() if isinstance(each, Fused)]:
                module.unfuse()
        if arguments.device == "cuda" and (skips := torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]):
            yield weights, "FAILED", f"{skips} graphs ran without CUDA graphs"
        if arguments.profile and weights in FORMATS and part != "plain":
            yield weights, f"kernels of {part}", timer.profile(part)


def _work(name: str, weights: str, arguments: argparse.Namespace, results: Any) -> None:
    try:
        for result in _results(name, weights, arguments):
            results.put((name, *result))
    except Exception:  # the other models are still worth their run
        results.put((name, weights, "FAILED", traceback.format_exc(-12)[-3000:]))
    results.put(None)


def _parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=["llama"])
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS[:3], help="torchao is its INT4")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=3600, help="after which it reports what it has")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries it out on tiny models")
    arguments = parser.parse_args()
    for name in arguments.models:
        if name.partition(":")[0] not in MODELS or not (name.partition(":")[2] or "1").isdigit():
            parser.error(f"there is no model {name}; choose from {', '.join(MODELS)}, with :LAYERS or without")
    return arguments


def main() -> None:
    arguments, context, start = _parsed(), multiprocessing.get_context("spawn"), time.monotonic()
    results, jobs = context.Queue(), itertools.product(arguments.models, arguments.weights)
    workers = [context.Process(target=_work, args=(*job, arguments, results)) for job in jobs]
    for worker in workers:
        worker.start()
    times, running, passed = {}, len(workers), True
    while running and time.monotonic() - start < arguments.seconds:
        is_alive = any(worker.is_alive() for worker in workers)
        with contextlib.suppress(queue.Empty):
            if (result := results.get(timeout=0.5)) is None:
                running -= 1
                continue
            name, weights, part, value = result
            if part in PARTS:
                times[name, part, weights], value = value, f"{value:.2f} ms"
            passed &= part != "FAILED"
            print(f"{time.monotonic() - start:5.0f} s  {name}, {weights}: {part} {value}", flush=True)
            continue
        if not is_alive:
            break
    for worker in workers:
        worker.terminate()
    for (name, part, weights), ms in sorted(times.items()):
        ratio = f"{times[name, part, 'bf16'] / ms:5.2f}x" if (name, part, "bf16") in times else ""
        print(f"{name:10} {part:8} {weights:12} {ms:8.2f} ms {ratio}")
    sys.exit(f"{running} of the models did not finish" if running else not passed)


if __name__ == "__main__":
    main()

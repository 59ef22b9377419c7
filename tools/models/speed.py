"""The speed of transformers' `generate` at batch 1, with random weights, against bf16 in the same run.

    python -m tools.models.speed [llama] [qwen3] [--weights bf16 int4 fp8 torchao] [--parts plain prefill static]

llama and qwen3 have the shapes of Llama-3.1-8B and Qwen3-30B-A3B; qwen3:12 has only 12 of its layers.

plain    a token, with the default cache
prefill  a prompt of 2,048 tokens
static   a token, with a static cache under torch.compile, with no graph break. transformers 5.27 keeps the host a step
         ahead, so it is also timed with the host waiting for each token, as in 5.17

Each model has a process of its own, so that they compile at once. They are timed in turns, and the best round counts.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import itertools
import json
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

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
PROMPT_TOKENS, PREFILL_TOKENS, STEPS, ROUNDS = 128, 2048, 14, 3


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
    """It lives in a model's own process. Each part gives milliseconds, by part and weights."""

    def __init__(self, name: str, weights: str, device: str) -> None:
        self.name, self.weights, self.device = name, weights, device

    def warm_up(self) -> None:
        """One layer needs the same kernels as all, and leaves the GPU's memory to the models that come earlier."""
        import torch

        import nvkern.torch

        nvkern.torch.warm_up(build(self.name.partition(":")[0] + ":1", self.weights, self.device))
        torch.cuda.empty_cache()

    def build(self) -> None:
        self.model = build(self.name, self.weights, self.device)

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

    def _also_fused(self, time_ms: Callable[[], float]) -> dict[str, float]:
        """bf16 after `fuse` shows how much of a gain is not the weights'."""
        import nvkern.torch
        from nvkern.torch.fusion.fused import Fused

        times = {"": time_ms()}
        if self.weights == "bf16":
            nvkern.torch.fuse(self.model)
            times[", fused"] = time_ms()
            for module in [each for each in self.model.modules() if isinstance(each, Fused)]:
                module.unfuse()
        return times

    def plain(self) -> dict[tuple[str, str], float]:
        return {("plain", self.weights + how): ms for how, ms in self._also_fused(self._token_ms).items()}

    def prefill(self) -> dict[tuple[str, str], float]:
        times = self._also_fused(lambda: self._generate(PREFILL_TOKENS, 1)[0])
        return {("prefill", self.weights + how): ms for how, ms in times.items()}

    def static(self) -> dict[tuple[str, str], float]:
        import torch
        from transformers import CompileConfig
        from transformers.generation.utils import DeferredStopCheck

        config = CompileConfig(fullgraph=True)
        config._compile_all_devices = True
        token_ms = functools.partial(self._token_ms, cache_implementation="static", compile_config=config)
        times = {("static", self.weights): token_ms()}
        with mock.patch.object(DeferredStopCheck, "is_supported", return_value=False):
            times["static, waiting", self.weights] = token_ms()
        if self.device == "cuda" and torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
            raise RuntimeError("the compiled model runs without CUDA graphs")
        return times


def _serve(timer: Timer, pipe: Any) -> None:
    while method := pipe.recv():
        try:
            pipe.send(getattr(timer, method)())
        except Exception:  # the other models are still worth their run
            pipe.send(traceback.format_exc(-12)[-3000:])


class Run:
    """The processes, by model and weights, and the best times so far."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.start, self.seconds, self.passed = time.monotonic(), arguments.seconds, True
        self.workers: dict[tuple[str, str], tuple[Any, Any]] = {}
        self.times: dict[tuple[str, str, str], float] = {}
        context = multiprocessing.get_context("spawn")
        for job in itertools.product(arguments.models, arguments.weights):
            if job[1] != "torchao" or job[0].startswith("llama"):  # `quantize_` passes over experts
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(Timer(*job, arguments.device), theirs))
                process.start()
                theirs.close()
                self.workers[job] = process, ours

    def say(self, line: str) -> None:
        print(f"{time.monotonic() - self.start:4.0f} s  {line}", flush=True)

    def jobs(self, name: str | None = None) -> list[tuple[str, str]]:
        return [job for job in self.workers if name in (None, job[0])]

    def ask(self, jobs: list[tuple[str, str]], method: str) -> None:
        for job in jobs:
            self.workers[job][1].send(method)

    def answers(self, jobs: list[tuple[str, str]]) -> Iterator[dict]:
        for job in jobs:
            pipe, answer = self.workers[job][1], "it has run out of time, or was killed"
            with contextlib.suppress(EOFError):
                if pipe.poll(max(self.start + self.seconds - time.monotonic(), 0)):
                    answer = pipe.recv()
            if isinstance(answer, str):
                self.say(f"{', '.join(job)} FAILED: {answer}")
                self.passed = False
                self.end(job)
            else:
                yield answer or {}

    def together(self, name: str | None, method: str) -> None:
        self.ask(jobs := self.jobs(name), method)
        list(self.answers(jobs))

    def in_turns(self, name: str, part: str) -> None:
        for _ in range(ROUNDS):
            times: dict[tuple[str, str], float] = {}
            for job in self.jobs(name):
                self.ask([job], part)
                times |= next(self.answers([job]), {})
            self.say(f"{name}: " + "; ".join(f"{' '.join(key)} {ms:.2f}" for key, ms in times.items()))
            for (what, weights), ms in times.items():
                self.times[name, what, weights] = min(ms, self.times.get((name, what, weights), ms))

    def end(self, job: tuple[str, str]) -> None:
        process, _ = self.workers.pop(job)
        process.kill()
        process.join()


def measure(run: Run, names: list[str], parts: list[str]) -> None:
    run.together(None, "warm_up")
    run.say("the kernels are compiled")
    for name in names:
        run.together(name, "build")
        for part in [each for each in parts if each != "static"]:
            run.together(name, part)  # attention builds a plan for each new length
            run.in_turns(name, part)
        if (name, "fp8") in run.workers:  # it is there for its prefill
            run.end((name, "fp8"))
        if "static" in parts:  # tracing takes one core, so the next model need not wait for it
            run.ask(run.jobs(name), "static")
    for name in reversed(names) if "static" in parts else ():
        list(run.answers(run.jobs(name)))
        run.in_turns(name, "static")
    for name in names[1:] if "static" in parts else ():  # now that nothing compiles
        run.in_turns(name, "static")


def _parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=["llama"], help="the largest first")
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS[:3], help="torchao is its INT4")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=3600, help="after which it reports what it has")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries it out on tiny models")
    parser.add_argument("--out", type=Path, help="a file for the times, as JSON lines")
    arguments = parser.parse_args()
    for name in arguments.models:
        if name.partition(":")[0] not in MODELS or not (name.partition(":")[2] or "1").isdigit():
            parser.error(f"there is no model {name}; choose from {', '.join(MODELS)}, with :LAYERS or without")
    return arguments


def _machine(device: str) -> dict[str, Any]:
    import torch

    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    return {"card": torch.cuda.get_device_name() if device == "cuda" else "host", **versions}


def main() -> None:
    arguments = _parsed()
    run = Run(arguments)
    try:
        measure(run, arguments.models, arguments.parts)
    finally:
        for job in run.jobs():
            run.end(job)
    for (name, part, weights), ms in sorted(run.times.items()):
        ratio = f"{run.times[name, part, 'bf16'] / ms:5.2f}x" if (name, part, "bf16") in run.times else ""
        print(f"{name:10} {part:16} {weights:12} {ms:8.2f} ms {ratio}")
    if arguments.out:
        lines = [_machine(arguments.device)]
        lines += [
            dict(zip(("model", "part", "weights"), key, strict=True), ms=round(ms, 3)) for key, ms in run.times.items()
        ]
        arguments.out.write_text("".join(json.dumps(line) + "\n" for line in lines))
    sys.exit(not run.passed)


if __name__ == "__main__":
    main()

"""The models of the engine's benchmark, and one of them running in vLLM."""

import importlib
import json
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from tools.bench.vllm_process import ENGINE_SETTINGS

BATCHES = 1, 32
PROMPT_TOKENS = 128
_TIMED_STEPS, _SPARE_STEPS = 48, 8  # the spare ones come before and after, while the scheduler's queue fills and drains
_KV_CACHE_BYTES = 2**30
_OTHER_BYTES = 4 * 2**30  # the context, activations and graphs of one engine, and its repacking

MODELS: dict[str, dict[str, Any]] = {
    # Llama-3.1-8B
    "llama": {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128256}
    | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    # Qwen3-30B-A3B
    "qwen3": {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936}
    | {"num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 768}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
}
_QUANTISED_WEIGHTS = {"llama": 6.98e9, "qwen3": 29.9e9}
_BYTES_A_WEIGHT = {"fp8": 1.01, "int4": 0.53}
FORMATS: dict[str, dict[str, Any]] = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    | {"ignored_layers": [f"model.layers.{index}.mlp.gate" for index in range(48)]},
    # With no list of modules, vLLM would look for one in the checkpoint's files.
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    | {"modules_in_block_to_quantize": [f"{name}_proj" for name in ["q", "k", "v", "o", "gate", "up", "down"]]},
}
BACKENDS: dict[str, dict[str, str]] = {
    "nvkern": {"quantization": "nvkern"},
    "default": {},
    "humming": {"linear_backend": "humming"},
}


class Case(NamedTuple):
    model: str
    format: str
    backend: str

    @classmethod
    def parse(cls, text: str) -> list[Self]:
        """`model,format` and then any back ends; all of them if there is none."""
        model, format, *backends = text.split(",") if "," in text else (text, "")
        for name, known in (model, MODELS), (format, FORMATS), *((each, BACKENDS) for each in backends):
            if name not in known:
                raise ValueError(f"{text} names {name!r}; expected one of {', '.join(known)}")
        return [cls(model, format, each) for each in dict.fromkeys(backends or BACKENDS)]

    @property
    def gpu_bytes(self) -> float:
        embeddings = 4 * MODELS[self.model]["vocab_size"] * MODELS[self.model]["hidden_size"]
        weights = _QUANTISED_WEIGHTS[self.model] * _BYTES_A_WEIGHT[self.format]
        return weights + embeddings + _KV_CACHE_BYTES + _OTHER_BYTES

    def write_config(self, folder: Path) -> None:
        config = MODELS[self.model] | {"quantization_config": FORMATS[self.format]}
        (folder / "config.json").write_text(json.dumps(config))

    def settings(self) -> dict[str, Any]:
        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": list(BATCHES)}
        sizes = {"max_num_seqs": max(BATCHES), "max_num_batched_tokens": max(BATCHES) * PROMPT_TOKENS}
        sizes |= {"max_model_len": 512, "kv_cache_memory_bytes": _KV_CACHE_BYTES}
        rest = {"load_format": "dummy", "dtype": "bfloat16", "compilation_config": graphs}
        return ENGINE_SETTINGS | sizes | rest | BACKENDS[self.backend]


def fill_integer_weights() -> None:
    """vLLM's random models leave INT4's words unset, so two engines would route their tokens differently."""
    loader: Any = importlib.import_module("vllm.model_executor.model_loader.dummy_loader")
    fill_floats = loader.initialize_single_dummy_weight

    def fill(tensor: torch.Tensor, **options: Any) -> None:
        if tensor.dtype == torch.int32:
            tensor.data.random_(-(2**31), 2**31, generator=torch.Generator(tensor.device).manual_seed(0))
        else:
            fill_floats(tensor, **options)

    loader.initialize_single_dummy_weight = fill


class Engine:
    """Every engine draws the same prompts in the same order."""

    def __init__(self, case: Case) -> None:
        self._vllm = importlib.import_module("vllm")
        with tempfile.TemporaryDirectory() as folder:
            case.write_config(Path(folder))
            self._llm = self._vllm.LLM(folder, **case.settings())
        self._generator = torch.Generator().manual_seed(0)
        self._step_ends: list[float] = []
        step = self._llm.llm_engine.step

        def noted_step() -> Any:
            outputs = step()
            self._step_ends.append(time.perf_counter())
            return outputs

        self._llm.llm_engine.step = noted_step
        for batch in BATCHES:
            self._generate(batch, _SPARE_STEPS)

    def _generate(self, batch: int, tokens: int) -> float:
        prompts = torch.randint(100_000, (batch, PROMPT_TOKENS), generator=self._generator).tolist()
        sampling = self._vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        start = time.perf_counter()
        self._llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
        return time.perf_counter() - start

    def prefill_ms(self, batch: int) -> float:
        return 1e3 * self._generate(batch, 1)

    def decode_ms(self, batch: int) -> float:
        self._generate(batch, _TIMED_STEPS + 2 * _SPARE_STEPS)
        ends = self._step_ends
        return 1e3 * (ends[-_SPARE_STEPS] - ends[-_SPARE_STEPS - _TIMED_STEPS]) / _TIMED_STEPS

    def kernels(self, batch: int) -> dict[str, list[float]]:
        """The launches and microseconds of each kernel in a decode step. Those that start early overlap."""
        launches: Counter[str] = Counter()
        times: Counter[str] = Counter()
        for tokens, sign in (1 + _SPARE_STEPS, 1), (1, -1):
            self._generator.manual_seed(0)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                self._generate(batch, tokens)
            for event in profile.key_averages():
                launches[event.key[:100]] += sign * event.count
                times[event.key[:100]] += sign * event.self_device_time_total
        return {name: [launches[name] / _SPARE_STEPS, round(us / _SPARE_STEPS)] for name, us in times.most_common(20)}

"""What concerns a whole model: the settings that are refused, its MLPs, the log and the compiling."""

import collections
import os
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.model_executor.models.transformers.fusers.glu import ActAndMulQuant
from vllm.platforms import current_platform

from nvkern.runtime.device import describe_gpu
from nvkern.tuning.ahead import compile_ahead
from nvkern.vllm.linear import LinearMethod
from nvkern.weights.description import LAYOUT_VERSION, STRIP_ROWS

log = init_logger("vllm.nvkern")  # vLLM shows only the loggers under its own

# In each, nothing but `act_fn` takes the result of `gate_up_proj`.
_GATED_MLPS = frozenset(
    f"vllm.model_executor.models.{name}MLP"
    for name in (
        *("deepseek_v2.DeepseekV2", "gemma2.Gemma2", "gemma3.Gemma3", "glm4_moe.Glm4Moe", "granite.Granite"),
        *("llama.Llama", "mistral.Mistral", "qwen3.Qwen3", "qwen3_moe.Qwen3Moe"),
    )
)
# The other models in the package `vllm.models` have kernels that read their layers' weights.
_PLAIN_MODELS = "vllm.models.mistral.", "vllm.models.qwen3_5."


class Startup:
    """It lasts from a model's first layer until all of its weights are packed."""

    def __init__(self, quant_config: Any) -> None:
        config = get_current_vllm_config()
        if reason := _refusal(config, quant_config):
            raise ValueError(f"quantization is 'nvkern', but {reason}")
        if envs.VLLM_BATCH_INVARIANT:
            os.environ["NVKERN_BATCH_INVARIANT"] = "1"
        if isinstance(config.additional_config, dict):  # it is in the key of vLLM's compile cache
            config.additional_config["nvkern_layout"] = LAYOUT_VERSION
        self._fuses = config.lora_config is None  # an adapter adds to the product before its activation
        self._taken: weakref.WeakSet[Any] = weakref.WeakSet()
        self._left: dict[str, str] = {}
        self.is_finished = False

    def watch(self, layer: Any) -> None:
        """vLLM calls a module's hook of this name once every layer's method has processed its weights."""
        if not hasattr(layer, "process_weights_after_loading"):
            layer.process_weights_after_loading = self._finish

    def take(self, layer: Any) -> None:
        self._taken.add(layer)

    def leave(self, prefix: str, reason: str) -> None:
        self._left[prefix] = reason

    def _finish(self) -> None:
        if self.is_finished:
            return
        self.is_finished = True
        # A model may have made layers that it then dropped.
        layers = [layer for layer in self._taken if hasattr(layer.quant_method, "weight")]
        for module in list(LAYERWISE_INFO) if self._fuses else ():  # it has every module of every loaded model
            if (name := _activation_in(module)) and module.gate_up_proj in layers:
                _fuse_activation(module, name)
        _report([layer.quant_method for layer in layers], self._left)
        if layers and current_platform.is_cuda():
            calls = {call: counts for layer in layers for call, counts in layer.quant_method.calls(layer).items()}
            compile_ahead(calls, describe_gpu(torch.cuda.current_device()))


_STARTUPS: weakref.WeakKeyDictionary[Any, Startup] = weakref.WeakKeyDictionary()


def startup_of(quant_config: Any) -> Startup:
    if quant_config not in _STARTUPS or _STARTUPS[quant_config].is_finished:  # a draft model may share the config
        _STARTUPS[quant_config] = Startup(quant_config)
    return _STARTUPS[quant_config]


def _refusal(config: Any, quant_config: Any) -> str | None:
    model, offload = get_model_architecture(config.model_config)[0], config.offload_config
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        return f"the platform is {current_platform.device_name}; nvkern needs an NVIDIA GPU"
    if model.__module__.startswith("vllm.models.") and not model.__module__.startswith(_PLAIN_MODELS):
        return f"{model.__name__} has kernels of its own, which read vLLM's layout of the weights; leave the flag out"
    if quant_config.online_quantization_config is not None:
        return "quantization_config is set too; leave one of them out"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "weights are offloaded to the host; leave out cpu_offload_gb and offload_group_size, or the flag"
    if direct_reload_enabled():
        return "weights would be reloaded straight into the checkpoint's layout; set VLLM_RELOAD_MODE=layerwise"
    return None


def _activation_in(module: Any) -> str | None:
    """The name of the child that alone takes the result of `gate_up_proj`, if the module is a gated MLP."""
    if f"{type(module).__module__}.{type(module).__name__}" in _GATED_MLPS:
        return "act_fn"
    # vLLM puts this into each MLP of transformers' that it has rewritten so, as Llama's and Qwen2's.
    return next((name for name, child in module.named_children() if type(child) is ActAndMulQuant), None)


class _Activated(torch.nn.Module):
    def forward(self, x: torch.Tensor, next_layer: Any = None) -> torch.Tensor:
        return x


def _fuse_activation(mlp: Any, name: str) -> None:
    method, child = mlp.gate_up_proj.quant_method, getattr(mlp, name)
    act = child.act if type(child) is ActAndMulQuant else child
    is_geglu = type(act) is GeluAndMul and act.approximate == "tanh"
    if (type(act) is SiluAndMul or is_geglu) and method.weight.n % (2 * STRIP_ROWS) == 0:
        method.activation = "geglu" if is_geglu else "swiglu"
        setattr(mlp, name, _Activated())


def _report(methods: Iterable[Any], left: dict[str, str]) -> None:
    taken = sorted(collections.Counter(map(_kind, methods)).items())
    log.info("nvkern runs %s", ", ".join(f"{count} x {kind}" for kind, count in taken) or "no layer")
    for reason in dict.fromkeys(left.values()):
        names = collections.Counter(prefix.rpartition(".")[2] for prefix in left if left[prefix] == reason)
        log.info("nvkern leaves %s to vLLM: %s", ", ".join(f"{names[each]} x {each}" for each in names), reason)


def _kind(method: Any) -> str:
    if not isinstance(method, LinearMethod):
        return f"{method.weight.format} experts"
    return f"{method.weight.format} linear" + (f" with {method.activation}" if method.activation else "")

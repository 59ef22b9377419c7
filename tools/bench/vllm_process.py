"""Makes this process ready to run vLLM offline, from a partial install, with this checkout's plug-in.

The engine's benchmark and the plug-in's tests share it. Spawned processes would lack the stand-ins, so the engine
stays in the calling process.
"""

import functools
import importlib
import os
import sys
import tomllib
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch

ROOT = Path(__file__).parents[2]
_ENVIRONMENT = {
    # Nothing leaves the machine.
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"], "1"),
    **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # it would compile for every token count
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # leaves the driver unopened, so that the process can still fork
}
# vLLM imports these whatever it is asked to do. They serve structured output and FlashAttention.
_STAND_INS = "llguidance", "xgrammar", "vllm.vllm_flash_attn._vllm_fa2_C"
# What an engine needs where neither FlashAttention nor a tokenizer is at hand.
ENGINE_SETTINGS: dict[str, Any] = {
    "attention_backend": "TRITON_ATTN",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.02,  # with `kv_cache_memory_bytes` it is only the free memory to insist on
    "kernel_config": {"enable_jit_warmup": False},
}


def prepare(scratch: Path, *architectures: str) -> None:
    """Call it before vLLM is imported. `architectures` are those of the models that will be used."""
    os.environ.update(_ENVIRONMENT, VLLM_CACHE_ROOT=str(scratch / "vllm"))
    sys.modules.update({name: MagicMock() for name in _STAND_INS})
    _publish_entry_points(scratch / "metadata")
    if torch.__version__ < "2.12":  # vLLM passes an argument that came with a later torch
        module: Any = importlib.import_module("torch.fx.passes.split_module")
        module.split_module = functools.partial(_without_tuple_return, module.split_module)
    importlib.import_module("vllm.plugins").load_general_plugins()
    # vLLM would otherwise inspect each class in a new process.
    registry = importlib.import_module("vllm").ModelRegistry
    for name in architectures:
        registry.register_model(name, registry.models[name].load_model_cls())


def _without_tuple_return(split: Any, *arguments: Any, tuple_return: bool = False, **options: Any) -> Any:
    return split(*arguments, **options)


def _publish_entry_points(folder: Path) -> None:
    """As an install of this checkout would."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["entry-points"]
    sections = (
        f"[{group}]\n" + "".join(map("{} = {}\n".format, each, each.values())) for group, each in groups.items()
    )
    (metadata := folder / "nvkern.dist-info").mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text("Name: nvkern\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("".join(sections))
    sys.path.insert(0, str(folder))

"""transformers' models, from a name to packed layers and back to files. transformers is imported only by a call."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch

from nvkern.core import checks
from nvkern.torch.checkpoints.configs import read_config, source_of
from nvkern.torch.checkpoints.layers import checked_device
from nvkern.torch.conversion import checked_options
from nvkern.torch.fusion import fuse
from nvkern.torch.warmup import warm_up

_HUB_ARGUMENTS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"


def from_pretrained(
    name_or_folder: str | os.PathLike,
    *,
    format: str | None = None,
    group_size: int | None = None,
    fp8_activations: bool | None = None,
    device: Any = "cpu",
    progress: bool = True,
    **kwargs: Any,
) -> Any:
    """A transformers model whose linear layers and experts run on nvkern.

    A quantised checkpoint keeps its format. With `format` and `group_size`, which are those of `quantize`, a 16-bit
    one is quantised as it loads. `fp8_activations` says whether FP8 layers round many tokens to FP8; by default they do
    if the checkpoint asks for it. The other arguments are those of transformers' `from_pretrained`.

    A `ValueError` names a tensor that is missing or does not fit, or a key of the config that nvkern cannot follow.
    """
    import transformers

    from nvkern.torch.checkpoints.quantizer import HALF_TYPES

    device, dtype = checked_device(device), kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or "auto"
    if (getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype) not in ("auto", *HALF_TYPES):
        raise ValueError(f"dtype is {dtype!r}; expected torch.bfloat16, torch.float16 or 'auto'")
    _check_arguments(format, group_size, fp8_activations, device, kwargs)
    hub = {key: kwargs.pop(key) for key in _HUB_ARGUMENTS if key in kwargs}
    code: dict[str, Any] = {key: kwargs.pop(key) for key in ("trust_remote_code", "code_revision") if key in kwargs}
    base = _base_of(os.fspath(name_or_folder), hub)
    config = _config(base, hub | code, kwargs)
    source = source_of(config.to_dict(), lambda file: {} if format else _settings_beside(base, hub, file))
    if source and format:
        raise ValueError(f"format is {format!r}, but {base} is already quantised; leave it out")
    if source:
        read_config(source)  # which refuses before the weights are downloaded
        if source.get("quant_method") == "nvkern" and kwargs.get("key_mapping"):
            raise ValueError(f"key_mapping was given, but nvkern saved {base}, under its model's own names")
    vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    vars(config).pop("compression_config", None)
    config.quantization_config = {
        "quant_method": "nvkern",
        "source": source,
        "format": format,
        "group_size": group_size,
        "fp8_activations": fp8_activations,
        "device": str(device),
        "progress": checks.flag("progress", progress),
    }

    model_class = _model_class(config, bool(code.get("trust_remote_code")))
    kwargs |= {} if issubclass(model_class, transformers.PreTrainedModel) else code
    # The hub's kernels read dense weights.
    kwargs.setdefault("use_kernels", kwargs.get("kernel_config") is not None)
    result = model_class.from_pretrained(name_or_folder, config=config, dtype=dtype, **hub, **kwargs)
    model = result[0] if kwargs.get("output_loading_info") else result
    if device.type != "cpu":
        model.to(device)
    fuse(model)
    warm_up(model)
    return result


def _check_arguments(format: Any, group_size: Any, fp8_activations: Any, device: torch.device, kwargs: dict) -> None:
    if fp8_activations is not None:
        checks.flag("fp8_activations", fp8_activations)
    if format is not None:
        checked_options(format, group_size, bool(fp8_activations))
    elif group_size is not None:
        raise ValueError(f"group_size is {group_size}, but format is None; a quantised checkpoint has its own")
    for key in ("device_map", "distributed_config", "tp_plan", "tp_size"):
        if device.type != "cpu" and kwargs.get(key) is not None:
            raise ValueError(f"device is {device}, but {key} places the model too; pass one of them")
    torch.empty(0, device=device)  # a GPU that is not there fails before the download
    for key in ("quantization_config", "gguf_file"):
        if kwargs.pop(key, None) is not None:
            raise ValueError(f"{key} was given, but nvkern is the quantizer; pass format= instead")
    if kwargs.get("disable_mmap"):
        raise ValueError("disable_mmap is True, but nvkern maps the files; leave it out")


def _base_of(name: str, hub: dict[str, Any]) -> str:
    """The checkpoint whose weights transformers will read: for an adapter with no model beside it, its base."""
    if Path(name).is_file() or Path(name, "config.json").exists():
        return name
    return _settings_beside(name, hub, "adapter_config.json").get("base_model_name_or_path") or name


def _config(name: str, options: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """A config of its own. It takes out of `kwargs` those that change it."""
    import transformers

    given = kwargs.pop("config", None) or name
    if not isinstance(given, transformers.PreTrainedConfig):
        given = transformers.AutoConfig.from_pretrained(given, **options)
    config = copy.deepcopy(given)
    for key in [key for key in kwargs if hasattr(config, key) and key != "distributed_config"]:
        old, new = getattr(config, key), kwargs.pop(key)
        changes_part = isinstance(old, transformers.PreTrainedConfig) and isinstance(new, dict)
        setattr(config, key, type(old)(**old.to_dict() | new) if changes_part else new)
    return config


def _model_class(config: Any, trusts_code: bool) -> Any:
    """That which the config names, or else the auto class for the same task."""
    import transformers

    name = (config.architectures or [""])[0]
    named = getattr(transformers, name, None)
    remote = {auto: path for auto, path in getattr(config, "auto_map", {}).items() if auto.startswith("AutoModel")}
    # The name may be out of date. Ministral's is Mistral's, which would slide its window in every layer.
    if named and isinstance(config, named.config_class) and not (remote and trusts_code):
        return named
    is_body = named and transformers.MODEL_MAPPING.get(named.config_class, None) is named
    autos = [auto for auto, path in remote.items() if path.endswith(f".{name}")]
    autos += ["AutoModel" if is_body else f"AutoModelFor{name.rpartition('For')[2]}", "AutoModelForCausalLM"]
    return next(getattr(transformers, auto) for auto in autos if hasattr(transformers, auto))


def _settings_beside(name: Any, hub: dict[str, Any], file: str) -> dict[str, Any]:
    from transformers.utils import cached_file

    path = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
    return {} if path is None else json.loads(Path(path).read_bytes())

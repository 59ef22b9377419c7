"""The quantizer that transformers calls while it loads and saves a model. Importing this imports transformers."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nvkern.torch.checkpoints import saving
from nvkern.torch.checkpoints.deferred import Deferred
from nvkern.torch.layer import PackedLayer
from nvkern.weights.formats import FORMATS

HALF_TYPES = (torch.bfloat16, torch.float16)


@register_quantization_config("nvkern")
class Config(QuantizationConfigMixin):
    """A saved model's, or else `from_pretrained`'s arguments, with the checkpoint's own config as `source`."""

    def __init__(self, **values: Any) -> None:
        self.__dict__.update(values, quant_method="nvkern")


@register_quantizer("nvkern")
class Quantizer(HfQuantizer):
    is_trainable = True  # with adapters
    is_compileable = True

    def __init__(self, quantization_config: Config, **kwargs: Any) -> None:
        # With pre_quantized, transformers 5.17 does not cast the dense tensors that it renames.
        super().__init__(quantization_config, pre_quantized=False)
        self._device_map: Any = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """It is called again once "auto" has become a map."""
        self._device_map = device_map

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in HALF_TYPES else torch.bfloat16

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        if not checkpoint_files:
            raise ValueError("nvkern loads a model from its files; pass no state_dict")
        for key in ("fsdp_size", "dp_size", "pp_size"):
            if (size := getattr(getattr(model.config, "distributed_config", None), key, None) or 1) > 1:
                raise ValueError(f"distributed_config has {key}={size}; nvkern takes tensor and expert parallelism")
        self._loading = Deferred(model, self.quantization_config.to_dict(), [Path(each) for each in checkpoint_files])
        checkpoint_files[:] = map(str, self._loading.paths)  # transformers reads the dense tensors from this list

    def update_weight_conversions(self, weight_conversions: list, model: Any = None) -> list:
        """The first hook that is told how the file's names become the model's."""
        if (loading := vars(self).get("_loading")) is None:  # an adapter is being loaded
            return weight_conversions
        conversions = [] if loading.is_saved else weight_conversions
        loading.plan(conversions)
        model = loading.model

        # A quantizer's last hook is not told what is missing, and comes after accelerate has refused meta tensors.
        def finish(info: Any) -> None:
            del model._adjust_missing_and_unexpected_keys, self._loading
            model._adjust_missing_and_unexpected_keys(info)
            loading.check(info)
            loading.finish(self._device_map)

        model._adjust_missing_and_unexpected_keys = finish
        return conversions

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """For `device_map="auto"`. A sixteenth of a byte is for the scales."""
        format = self._loading.formats.get(param_name) if "_loading" in vars(self) else None
        return param.element_size() if format is None else 1 / FORMATS[format].per_byte + 1 / 16

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """Neither this object nor the arguments of this load may reach a pickle or a saved config.

        The config describes the files again, since users edit it and save it back beside them.
        """
        del model.hf_quantizer, model.config.quantization_config
        # With this mark, Mamba's layers add a bias and subtract it again, in 16 bits.
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                vars(part.config).pop("_is_quantized", None)
        if not hasattr(model, "hf_quantizer"):  # it has no packed layer
            model.is_quantized = False
            del model.quantization_method
        elif source := (settings := self.quantization_config.to_dict()).get("source", settings):
            model.config.quantization_config = source

    def is_serializable(self, *args: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        state, model.config.quantization_config = saving.saved(model)
        model._weight_conversions = []  # its tensors keep the model's names
        return state, {}


class _QuantizerIfPacked:
    """`hf_quantizer`, which `save_pretrained` asks, of each model that has packed layers and no other quantizer.

    It is on transformers' class because a user may convert any part of a model, and a part does not know its whole.
    """

    def __get__(self, model: torch.nn.Module | None, owner: type) -> Quantizer:
        if model is None or not any(isinstance(each, PackedLayer) for each in model.modules()):
            raise AttributeError("hf_quantizer")
        return Quantizer(Config())


PreTrainedModel.hf_quantizer = _QuantizerIfPacked()

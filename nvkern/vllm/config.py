"""The checkpoint's own config, changed only in the method that it gives to each layer."""

import functools
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from nvkern.vllm import NAME
from nvkern.vllm.experts import ExpertsMethod
from nvkern.vllm.layouts import Declined, layout_of
from nvkern.vllm.linear import LinearMethod
from nvkern.vllm.startup import startup_of

_METHODS = (
    *("auto_awq", "auto_gptq", "awq", "compressed-tensors", "fp8", "gpt_oss_mxfp4", "modelopt", "modelopt_fp4"),
    *("modelopt_mixed", "modelopt_mxfp8", "mxfp4", "mxfp8"),
)


def stock_class(quantization_config: dict[str, Any], hf_config: Any = None) -> Any:
    """That which vLLM would take without the flag."""
    others = (get_quantization_config(name) for name in QUANTIZATION_METHODS if name != NAME)
    claims = (each.override_quantization_method(quantization_config, None, hf_config=hf_config) for each in others)
    if (name := next(filter(None, claims), quantization_config.get("quant_method"))) not in _METHODS:
        raise ValueError(
            f"quantization is 'nvkern', but the checkpoint's method is {name!r}; nvkern serves FP8, MXFP8, GPTQ, AWQ, "
            "compressed-tensors, ModelOpt and MXFP4, so leave the flag out"
        )
    return get_quantization_config(name)


def taken_over(quantization_config: dict[str, Any]) -> Any:
    config = stock_class(quantization_config).from_config(quantization_config)
    return _mixed(_Config, type(config), vars(config))


@functools.cache
def _subclass(mixin: type, stock: type) -> Any:
    """It keeps the stock class's name, by which vLLM's loaders tell how to shard."""
    return type(stock.__name__, (mixin, stock), {"__module__": mixin.__module__})


def _mixed(mixin: type, stock: type, attributes: dict[str, Any]) -> Any:
    mixed = object.__new__(_subclass(mixin, stock))
    vars(mixed).update(attributes)
    return mixed


class _Config:
    def __reduce__(self) -> tuple:
        """pickle cannot find a class that was made at run time, and configs are sent to the workers."""
        return _mixed, (*type(self).__bases__, {}), vars(self)

    def get_min_capability(self) -> int:
        return max(super().get_min_capability(), 80)  # type: ignore[misc]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        stock_method = functools.partial(super().get_quant_method, layer, prefix)  # type: ignore[misc]
        if not isinstance(layer, LinearBase | RoutedExperts):
            return stock_method()
        startup = startup_of(self)
        startup.watch(layer)
        mixin = LinearMethod if isinstance(layer, LinearBase) else ExpertsMethod
        try:
            # vLLM may have no kernel of its own for what nvkern can run, and its kernels pad the weights.
            with skip_checkpoint_backend_selection():
                method = stock_method()
        except AssertionError:  # some methods check themselves against the kernel that they did not get
            startup.leave(prefix, "vLLM loads this quantisation only for its own kernels")
            return stock_method()
        try:
            layout = layout_of(method, layer)
            mixin.check(method, layer, layout)
        except Declined as reason:
            startup.leave(prefix, str(reason))
            return stock_method()
        startup.take(layer)
        return _mixed(mixin, type(method), vars(method) | {"layout": layout})

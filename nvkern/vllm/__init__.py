"""The plug-in behind vLLM's `--quantization nvkern`. vLLM finds it by an entry point, so users never import it."""

from typing import Any

NAME = "nvkern"
SUPPORTED_VERSION = "0.35"


def register() -> None:
    """Every vLLM process calls this, whatever its version and flags. So it uses only what all versions have."""
    import vllm
    from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

    @register_quantization_config(NAME)
    class NvkernConfig(QuantizationConfig):
        """It has no instances: the checkpoint's own config does the work."""

        def __new__(cls) -> "NvkernConfig":
            raise ValueError(
                "quantization is 'nvkern', but the model's config.json has no quantization_config; "
                "use a quantised checkpoint, or leave the flag out"
            )

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

        @classmethod
        def override_quantization_method(
            cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None, **later: Any
        ) -> str | None:
            if user_quant != NAME:
                return None
            if not vllm.__version__.startswith(f"{SUPPORTED_VERSION}."):
                raise ValueError(
                    f"quantization is 'nvkern', but this is vLLM {vllm.__version__}; "
                    f"install vLLM {SUPPORTED_VERSION}, or leave the flag out"
                )
            from nvkern.vllm.config import stock_class

            stock_class(hf_quant_cfg, hf_config)
            return NAME

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
            from nvkern.vllm.config import taken_over

            return taken_over(config)

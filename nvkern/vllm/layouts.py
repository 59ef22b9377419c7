"""Which layout vLLM's own method gives to a layer's parameters. vLLM has resolved the config for that layer."""

from typing import Any

from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from nvkern.core import checks
from nvkern.torch.checkpoints.layouts import Awq, CompressedIntegers, Gptq, Layout, Rows

_MODELOPT_LINEAR = {
    keys.kFp8StaticTensorSym: Rows("fp8_row", fp8_activations=True),
    keys.kFp8StaticTokenSym: Rows("fp8_row", fp8_activations=True),
    keys.kMxfp8Static: Rows("mxfp8"),
    keys.kNvfp4Static: Rows("nvfp4"),
}


class Declined(Exception):
    """Why a layer keeps vLLM's own method."""


def layout_of(method: Any, layer: Any) -> Layout:
    """It goes by exact classes, since a subclass may store or multiply in another way."""
    if type(method).__name__ == "CompressedTensorsLinearMethod":
        method = layer.scheme
    match name := type(method).__name__:
        case "NoneType" | "UnquantizedLinearMethod" | "UnquantizedFusedMoEMethod":
            raise Declined("not quantised")
        case "Fp8LinearMethod" | "CompressedTensorsW8A8Fp8" | "CompressedTensorsW8A8Fp8MoEMethod":
            return _fp8(method.weight_block_size, fp8_activations=True)
        case "Fp8MoEMethod":
            return _fp8(method.moe_block_shape, fp8_activations=True)  # a shard may have split the file's blocks
        case "CompressedTensorsW8A16Fp8":
            return _fp8(method.weight_block_size, fp8_activations=False)
        case "ModelOptFp8MoEMethod":
            return _fp8(None, fp8_activations=True)
        case "ModelOptLinearMethod" if method.spec.weight in _MODELOPT_LINEAR and method.ctx.group_size in (None, 16):
            return _MODELOPT_LINEAR[method.spec.weight]
        case "AutoGPTQLinearMethod" | "AutoGPTQMoEMethod":  # vLLM refuses zero points and activation order
            return _integers(Gptq, method.quant_config.weight_bits, method.quant_config.group_size, has_zeros=False)
        case "AutoAWQLinearMethod" | "AutoAWQMarlinLinearMethod" | "AutoAWQMoEMethod" if method.quant_config.zero_point:
            return _integers(Awq, method.quant_config.weight_bits, method.quant_config.group_size, has_zeros=True)
        case "CompressedTensorsWNA16" | "CompressedTensorsWNA16MoEMethod":
            return _integers(CompressedIntegers, method.num_bits, method.group_size, has_zeros=not method.symmetric)
        case "CompressedTensorsW4A4Fp4" | "CompressedTensorsW4A4Nvfp4MoEMethod":
            return Rows("nvfp4")
        case "ModelOptNvFp4FusedMoE" if method.quant_config.group_size == 16:
            return Rows("nvfp4")
        case "CompressedTensorsW4A4Mxfp4" | "CompressedTensorsW4A4Mxfp4MoEMethod":
            return Rows("mxfp4")
        case "GptOssMxfp4MoEMethod" | "Mxfp4MoEMethod":
            return Rows("mxfp4")
        case "CompressedTensorsW8A8Mxfp8" | "CompressedTensorsW8A8Mxfp8MoEMethod" | "ModelOptMxFp8FusedMoE":
            return Rows("mxfp8")
    raise Declined(f"nvkern has no format for this {name}")


def _fp8(block: list[int] | None, fp8_activations: bool) -> Layout:
    """A scale for each tensor becomes one for each row, since vLLM joins tensors that each have their own."""
    if block is not None and list(block) != [128, 128]:
        raise Declined(f"FP8 blocks of {block[0]}x{block[1]}, where nvkern has 128x128")
    return Rows("fp8_row" if block is None else "fp8_128x128", fp8_activations=fp8_activations)


def _integers(layout: type[Layout], bits: int, group_size: int, has_zeros: bool) -> Layout:
    if bits != 4:
        raise Declined(f"integers of {bits} bits, where nvkern has 4")
    if group_size != -1 and not checks.suits_any_k(group_size):
        raise Declined(f"groups of {group_size}, where nvkern has 32, 64 and multiples of 128")
    return layout("uint4" if has_zeros else "int4", group_size)

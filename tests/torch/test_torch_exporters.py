"""`from_pretrained` on files that exporters wrote, against the values that their own readers give.

tests/exporters.py has those that cannot be installed beside the tests' packages.
"""

import copy

import pytest
import torch
import transformers

from nvkern.torch import from_pretrained
from tests.support.pretrained_cases import (
    IDS,
    PROJECTIONS,
    assert_like_twin,
    assert_logits,
    export,
    packed_layers,
    tiny,
)


def assert_read_as(folder, dense, layers=7):
    """Its reader rounds to bf16, and may do so twice."""
    model = from_pretrained(folder)
    assert len(packed_layers(model)) == layers
    for name, layer in packed_layers(model).items():
        expected = dense.get_submodule(name).weight.float()
        torch.testing.assert_close(layer.weight.unpack().values(), expected, rtol=2**-7, atol=0)
    assert_logits(model(IDS).logits, dense(IDS).logits)


@pytest.mark.parametrize(
    "scheme", ["W4A16", "W4A16_ASYM", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16", "MXFP8A16"]
)
def test_compressed_tensors(tmp_path, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny("llama")
    dense = copy.deepcopy(model)
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        weight, shape = module.weight.detach(), module.weight_scale.shape
        rows, columns = shape if len(shape) == 2 else (1, 1)
        low, high = (
            each(weight.view(rows, len(weight) // rows, columns, -1), (1, 3)) for each in (torch.amin, torch.amax)
        )
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data.copy_(generate_gparam(low.min(), high.max()))
        scale, zeros = calculate_qparams(
            low, high, module.quantization_scheme.weights, getattr(module, "weight_global_scale", None)
        )
        module.weight_scale.data.copy_(scale.view(shape))
        if scheme.endswith("ASYM"):
            module.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    dense.load_state_dict(model.state_dict(), strict=False)
    assert_read_as(tmp_path, dense)


def test_torchao(tmp_path):
    from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig

    tiny("llama").save_pretrained(tmp_path / "dense")
    config = transformers.TorchAoConfig(MXDynamicActivationMXWeightConfig())
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=config)
    model.save_pretrained(tmp_path)
    dense = tiny("llama")
    dense.load_state_dict(
        {
            key: each.dequantize(torch.bfloat16) if hasattr(each, "qdata") else each
            for key, each in model.state_dict().items()
        }
    )
    assert_read_as(tmp_path, dense)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_transformers_own_readers(tmp_path, family):
    """Its exporters need a GPU, but it dequantises FP8 blocks and gpt-oss's files on the host."""
    if family == "gpt_oss":
        export(tmp_path, tiny(family), "gpt-oss", r"experts\.\w+_proj$")
        config = transformers.Mxfp4Config(dequantize=True)
    else:
        export(tmp_path, tiny(family, moe_intermediate_size=128), "fp8 blocks", PROJECTIONS)
        config = transformers.FineGrainedFP8Config(dequantize=True)
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, dtype=torch.float32)
    assert_like_twin(from_pretrained(tmp_path), twin.float())

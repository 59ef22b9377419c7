"""`from_pretrained` on what AutoAWQ, AutoGPTQ and ModelOpt write. Their own requirements conflict with the tests', so:

    pip install --no-deps --target exporters autoawq==0.2.7.post3 auto-gptq==0.7.1 nvidia-modelopt==0.49.0 \\
        omegaconf antlr4-python3-runtime==4.9.3 "pulp<4" nvidia-ml-py requests urllib3 charset-normalizer certifi
    PYTHONPATH=exporters python -m pytest tests/exporters.py
"""

import copy
import importlib
import importlib.util
import sys

import pytest

from nvkern.torch import from_pretrained
from tests.support.checkpoint_cases import AWQ, GPTQ, integers
from tests.support.pretrained_cases import IDS, assert_like_twin, edit_config, packed_layers, tiny, write


def part_of(package, module):
    """Without the package's `__init__`, which needs an older transformers."""
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(f"{package}.{module}")


def check_integers(folder, config, packed, shuffled=False):
    """`packed` is the exporter's layer for a dense one whose values lie on the grid of its scales and zero points."""
    twin = tiny("llama").float()
    twin.save_pretrained(folder)
    tensors = twin.state_dict()
    for name, layer in twin.named_modules():
        if name.endswith("_proj"):
            _, scales, zeros, groups, values = integers(*layer.weight.shape, 64, config.get("sym"), shuffled)
            layer.weight.data = values.float()
            del tensors[f"{name}.weight"]
            tensors |= packed(layer, scales.float(), zeros.float(), groups).state_dict(prefix=f"{name}.")
    write(folder, tensors)
    edit_config(folder, quantization_config=config)
    assert_like_twin(model := from_pretrained(folder), twin)
    assert len(packed_layers(model)) == 7


def test_autoawq(tmp_path):
    def packed(layer, scales, zeros, groups):
        return part_of("awq", "modules.linear.gemm").WQLinear_GEMM.from_linear(layer, 4, 64, False, scales.T, zeros.T)

    check_integers(tmp_path, AWQ, packed)


@pytest.mark.parametrize(("symmetric", "shuffled"), [(True, False), (False, False), (False, True)])
def test_autogptq(tmp_path, symmetric, shuffled):
    def packed(layer, scales, zeros, groups):
        # Its packer spoils a word with a zero point of 0, so such groups move up by a step.
        layer.weight.data -= ((zeros == 0) * scales)[:, groups]
        made = part_of("auto_gptq", "nn_modules.qlinear.qlinear_cuda").QuantLinear(
            4, 64, layer.in_features, layer.out_features, True
        )
        made.pack(layer, scales, zeros.clamp(min=1), groups)
        return made

    check_integers(tmp_path, GPTQ | {"sym": symmetric, "desc_act": shuffled}, packed, shuffled)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    "scheme",
    [
        *("FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "MXFP8_DEFAULT_CFG"),
        *("NVFP4_DEFAULT_CFG", "W4A16_NVFP4_CFG", "MXFP4_DEFAULT_CFG"),
    ],
)
def test_modelopt(tmp_path, family, scheme):
    """Rounding moves a weight by less than a quarter of its norm; a misread scale or order of codes by far more."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    dense = tiny(family, architectures=[type(tiny(family)).__name__])
    model = quantization.quantize(copy.deepcopy(dense), getattr(quantization, scheme), lambda model: model(IDS))
    export_hf_checkpoint(model, export_dir=tmp_path)
    layers = packed_layers(from_pretrained(tmp_path))
    assert len(layers) == (7 if family == "llama" else 5)
    for name, layer in layers.items():
        for attribute in layer._NAMES:
            found, expected = getattr(layer, attribute).unpack().values(), getattr(dense.get_submodule(name), attribute)
            assert (found - expected).norm() <= (0.125 if "FP4" in scheme else 2**-5) * expected.float().norm()

"""Tiny transformers models, and folders of them in each exporter's layout beside their dequantised twins."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

import nvkern.torch
from tests.support.checkpoint_cases import CASES, stacked

IDS = torch.arange(3, 15)[None]
_SIZES = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 64}
_SIZES |= {"intermediate_size": 256, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
# Each token takes every expert, so that rounding cannot change its choice. The tenth sorts before the second.
FAMILIES = {
    "llama": _SIZES | {"attention_bias": True},
    "qwen3_moe": _SIZES | {"moe_intermediate_size": 64, "num_experts": 12, "num_experts_per_tok": 12},
    "mixtral": _SIZES | {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 4},
    "gpt_oss": _SIZES | {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 4},
    "gpt2": {"vocab_size": 96, "n_embd": 64, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2},
    "gpt_neox": {key: value for key, value in _SIZES.items() if key not in ("head_dim", "num_key_value_heads")},
    "deepseek_v4": _SIZES
    | {"moe_intermediate_size": 64, "n_routed_experts": 4, "num_experts_per_tok": 4, "num_key_value_heads": 1}
    | {"q_lora_rank": 64, "o_lora_rank": 64, "o_groups": 2, "qk_rope_head_dim": 32, "mlp_layer_types": ["moe"]}
    | {"layer_types": ["sliding_attention"]},
}
PROJECTIONS = r"(_proj|\.w[123o]\w*|\.wq_.|\.wkv)\.weight$"


def tiny(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # so that biases count
            parameter.add_(torch.randn_like(parameter) / 20)
    return model


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write(folder, tensors, files=1):
    """Neighbours go into different files, so a weight and its scale are apart."""
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    names = ["model.safetensors"] if files == 1 else [f"model-{index}.safetensors" for index in range(files)]
    for index, name in enumerate(names):
        own = {key: tensors[key].contiguous() for key in list(tensors)[index::files]}
        save_file(own, folder / name, {"format": "pt"})
    if files > 1:
        places = {key: names[index % files] for index, key in enumerate(tensors)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def export(folder, model, case, chosen=PROJECTIONS, files=1):
    """Writes it with random quantised values for the `chosen` weights. Returns its tensors, and its twin in fp32."""
    config, make = CASES[case] if isinstance(case, str) else case
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    dense = {name: each.float() for name, each in tensors.items()}
    for name in [name for name in tensors if re.search(chosen, name)]:
        shape = tensors.pop(name).shape
        if len(shape) == 3:
            is_transposed = model.config.model_type == "gpt_oss"
            parts, values = stacked(make, shape[0], *shape[:0:-1] if is_transposed else shape[1:])
            dense[name] = (values.mT if is_transposed else values).float()
            tensors |= {name + key.removeprefix("weight"): each for key, each in parts.items()}
        else:
            is_transposed = model.config.model_type == "gpt2"
            parts, values = make(*shape[::-1] if is_transposed else shape)
            dense[name] = (values.T if is_transposed else values).float()
            tensors |= {name.removesuffix("weight") + key: each for key, each in parts.items()}
    write(twin := shutil.copytree(folder, folder / "twin"), dense)
    write(folder, tensors, files)
    edit_config(folder, quantization_config=config)
    return tensors, transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)


def packed_layers(model):
    kinds = nvkern.torch.Linear, nvkern.torch.Experts
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


@torch.no_grad()
def assert_like_twin(model, twin):
    """Each packed weight has the twin's values, and the logits differ by the rounding of 16-bit activations."""
    for name, layer in packed_layers(model).items():
        dense = twin.get_submodule(name)
        for attribute in layer._NAMES:
            values = getattr(dense, attribute)
            values = values.mT if getattr(dense, "is_transposed", hasattr(dense, "nf")) else values
            if attribute == "gate_up_proj" and not dense.is_concatenated:
                values = torch.cat([values[:, 0::2], values[:, 1::2]], 1)
            torch.testing.assert_close(getattr(layer, attribute).unpack().values().cpu(), values, rtol=2**-22, atol=0)
    assert_logits(model(IDS.to(model.device)).logits, twin(IDS).logits)


def assert_logits(found, expected):
    assert (found.cpu().float() - expected.float()).norm() <= 2**-5 * expected.float().norm()


def assert_same_state(model, other):
    state, expected = model.state_dict(), other.state_dict()
    assert {key: (t.dtype, t.shape) for key, t in state.items()} == {
        key: (t.dtype, t.shape) for key, t in expected.items()
    }
    for key, tensor in state.items():
        assert torch.equal(*(each.cpu().flatten().view(torch.uint8) for each in (tensor, expected[key]))), key
    rounding = [{name: layer.fp8_activations for name, layer in packed_layers(each).items()} for each in (model, other)]
    assert rounding[0] == rounding[1]

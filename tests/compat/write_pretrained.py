"""Writes what `save_pretrained` does of a tiny model, with the nvkern that is on the path, into pretrained/NAME.

Run it once for each version of that format: `PYTHONPATH=<a checkout> python tests/compat/write_pretrained.py NAME`
"""

import inspect
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import nvkern.torch

FORMATS = {"q_proj": "uint4", "k_proj": "nvfp4", "v_proj": "fp8_row", "o_proj": "mxfp4", "experts": "int4"}
FORMATS |= {"gate_proj": "fp8_128x128", "up_proj": "fp8_tensor", "down_proj": "fp8_1x128", "lm_head": "mxfp8"}

if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "head_dim", "intermediate_size", "moe_intermediate_size"), 32)
    sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 1)
    sizes |= dict.fromkeys(("num_hidden_layers", "num_experts", "num_experts_per_tok"), 2)
    config = transformers.Qwen3MoeConfig(**sizes, mlp_only_layers=[0], initializer_range=0.2)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if "format" in inspect.signature(nvkern.torch.convert).parameters:
        for end, format in FORMATS.items():
            nvkern.torch.convert(model, lambda layer, name, end=end: name.endswith(end), format=format)
    else:
        nvkern.torch.convert(model)
    model.save_pretrained(folder := Path(__file__).with_name("pretrained") / sys.argv[1])
    state = {name: each.contiguous() for name, each in model.state_dict().items()}
    save_file(state | {"logits": model(torch.arange(8)[None]).logits}, folder.with_name(f"{folder.name}.safetensors"))

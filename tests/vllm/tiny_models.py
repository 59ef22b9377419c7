"""Tiny checkpoints in each format that vLLM loads, and their dequantised twins."""

import functools
import json

import torch
from safetensors.torch import save_file

from tests.support import checkpoint_cases as cases
from tests.support.checkpoint_cases import FLOAT8, INT4, compressed

# Half of each is still a block of 128.
HIDDEN, HEADS, HEAD, INNER, EXPERTS, VOCABULARY = 256, 2, 128, 256, 4, 128
_SHARED = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY, "num_hidden_layers": 2}
_SHARED |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "head_dim": HEAD}
_SHARED |= {"tie_word_embeddings": False, "bos_token_id": 0, "eos_token_id": 0}
# By `model_type`. vLLM builds Llama from transformers' code, and has its own for the others.
MODELS = {
    "llama": {"architectures": ["LlamaForCausalLM"], "attention_bias": True, "mlp_bias": True},
    # Its first layer is dense.
    "qwen3_moe": {"architectures": ["Qwen3MoeForCausalLM"], "mlp_only_layers": [0], "moe_intermediate_size": INNER}
    | {"num_experts": EXPERTS, "num_experts_per_tok": 2, "norm_topk_prob": True},
    # Half of its experts' 224 columns is not a whole number of blocks.
    "gpt_oss": {"architectures": ["GptOssForCausalLM"], "intermediate_size": 224, "head_dim": 64}
    | {"num_local_experts": EXPERTS, "num_experts_per_tok": 2},
    "gemma2": {"architectures": ["Gemma2ForCausalLM"], "tie_word_embeddings": True},
    "deepseek_v2": {"architectures": ["DeepseekV2ForCausalLM"], "first_k_dense_replace": 1, "head_dim": 64}
    | {"n_group": 1, "topk_group": 1}
    | {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": INNER}
    | {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
}
ARCHITECTURES = [config["architectures"][0] for config in MODELS.values()]
_DENSE = ["lm_head", "model.layers.1.mlp.gate"]


def _fp8_tokens(strategy, **more):
    return FLOAT8 | {"strategy": strategy, "dynamic": strategy != "tensor"} | more


def _static(make):
    def with_input_scale(n, k):
        tensors, values = make(n, k)
        return tensors | {"input_scale": torch.ones(())}, values

    return with_input_scale


def _changed(name, config=None, make=None, **keys):
    return (config or cases.CASES[name][0]) | keys, make or cases.CASES[name][1]


_GPTQ = cases.GPTQ | {"sym": True, "desc_act": False, "modules_in_block_to_quantize": ["_proj"]}
_per_tensor, _ct_per_tensor = (cases.CASES[name][1] for name in ("fp8 tensor", "ct fp8 tensor"))
_blocks = FLOAT8 | {"strategy": "block", "block_structure": [128, 128]}
_mx = FLOAT8 | {"strategy": "group", "group_size": 32}
# The `quantization_config`, and a function from N and K to a layer's tensors and values
FORMATS = {
    **{name: cases.CASES[name] for name in ("fp8 blocks", "fp8 tensor", "awq", "ct int4", "ct uint4", "ct nvfp4")},
    **{name: cases.CASES[name] for name in ("ct mxfp4", "modelopt mxfp8", "gpt-oss")},
    "fp8 static": _changed("fp8 tensor", make=_static(_per_tensor), activation_scheme="static"),
    "gptq": _changed("gptq symmetric", _GPTQ),
    "gptq rows": (_GPTQ | {"group_size": -1}, functools.partial(cases.gptq, group=-1, symmetric=True)),
    "ct int4 rows": _changed("ct int4 rows", compressed("pack", **INT4 | {"strategy": "channel", "group_size": None})),
    "ct fp8 rows": _changed("ct fp8 rows", compressed("float", _fp8_tokens("token"), **FLOAT8, strategy="channel")),
    "ct fp8 tensor": (compressed("float", _fp8_tokens("tensor"), **FLOAT8, strategy="tensor"), _static(_ct_per_tensor)),
    "ct fp8 blocks": _changed("ct fp8 blocks", compressed("float", _fp8_tokens("group", group_size=128), **_blocks)),
    "ct fp8 weights": _changed("ct fp8 rows", compressed("float", **FLOAT8, strategy="channel")),
    "ct mxfp8": _changed("ct mxfp8", compressed("mxfp8", **_mx, scale_dtype="torch.uint8")),
    "modelopt fp8": _changed("modelopt fp8", make=_static(_per_tensor)),
    "modelopt nvfp4": _changed("modelopt nvfp4", group_size=16),
    "minimax": _changed("minimax", make=cases.CASES["modelopt mxfp8"][1]),
}


class Checkpoint:
    """It writes the folder. `twin` has every tensor of the 16-bit model, in float64."""

    def __init__(self, folder, model, format, seed=0, quantization=(), **config):
        torch.manual_seed(seed)
        self.folder, self.model, (scheme, self._make) = folder, model, FORMATS[format]
        # vLLM casts integers' scales to the model's dtype.
        self.dtype = torch.float16 if scheme["quant_method"] in ("gptq", "awq") or "int4" in format else torch.bfloat16
        self.config = _SHARED | MODELS[model] | {"model_type": model, "dtype": str(self.dtype)[6:]} | config
        self.tensors, self.twin = {}, {}
        self._plain("model.embed_tokens.weight", VOCABULARY, HIDDEN, size=1)
        self._norms("model", HIDDEN, "norm")
        if not self.config["tie_word_embeddings"]:
            self._plain("lm_head.weight", VOCABULARY, HIDDEN)
        for index in range(self.config["num_hidden_layers"]):
            self._norms(layer := f"model.layers.{index}", HIDDEN, "input_layernorm", "post_attention_layernorm")
            if model == "gemma2":
                self._norms(layer, HIDDEN, "pre_feedforward_layernorm", "post_feedforward_layernorm")
            (self._latent_attention if model == "deepseek_v2" else self._attention)(f"{layer}.self_attn")
            if model == "gpt_oss":
                self._gpt_oss_experts(f"{layer}.mlp")
            else:
                (self._experts if index and "moe_intermediate_size" in self.config else self._mlp)(f"{layer}.mlp")
        key = "ignored_layers" if scheme["quant_method"] in ("fp8", "mxfp8") else "ignore"
        scheme = scheme | {key: _DENSE} | dict(quantization)
        self.save(folder, self.tensors, self.config | {"quantization_config": scheme})

    @staticmethod
    def save(folder, tensors, config):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")

    def _plain(self, name, *shape, size=1 / 16, mean=0):
        self.tensors[name] = (mean + size * torch.randn(shape)).to(self.dtype)
        self.twin[name] = self.tensors[name].double()

    def _norms(self, parent, size, *names):
        for name in names:
            self._plain(f"{parent}.{name}.weight", size, mean=1)

    def _linear(self, name, n, k):
        if self.model == "gpt_oss":
            self._plain(f"{name}.weight", n, k)
        else:
            tensors, self.twin[f"{name}.weight"] = self._make(n, k)
            self.tensors |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
        if self.model in ("llama", "gpt_oss"):
            self._plain(f"{name}.bias", n, size=1 / 2)

    def _attention(self, name):
        width = HEADS * self.config["head_dim"]
        for each in "qkv":
            self._linear(f"{name}.{each}_proj", width, HIDDEN)
        self._linear(f"{name}.o_proj", HIDDEN, width)
        if self.model == "qwen3_moe":
            self._norms(name, HEAD, "q_norm", "k_norm")
        if self.model == "gpt_oss":
            self._plain(f"{name}.sinks", HEADS)

    def _latent_attention(self, name):
        shapes = {"q_a_proj": (128, HIDDEN), "q_b_proj": (HEADS * 192, 128), "o_proj": (HIDDEN, HEADS * 128)}
        for each, shape in (shapes | {"kv_a_proj_with_mqa": (576, HIDDEN), "kv_b_proj": (HEADS * 256, 512)}).items():
            self._linear(f"{name}.{each}", *shape)
        self._norms(name, 128, "q_a_layernorm")
        self._norms(name, 512, "kv_a_layernorm")

    def _mlp(self, name):
        for each, shape in ("gate", (INNER, HIDDEN)), ("up", (INNER, HIDDEN)), ("down", (HIDDEN, INNER)):
            self._linear(f"{name}.{each}_proj", *shape)

    def _experts(self, name):
        self._plain(f"{name}.gate.weight", EXPERTS, HIDDEN)
        for expert in range(EXPERTS):
            self._mlp(f"{name}.experts.{expert}")
        if self.model == "deepseek_v2":
            self._mlp(f"{name}.shared_experts")

    def _gpt_oss_experts(self, name):
        self._plain(f"{name}.router.weight", EXPERTS, HIDDEN)
        self._plain(f"{name}.router.bias", EXPERTS)
        inner = self.config["intermediate_size"]
        for each, n, k in (
            (f"{name}.experts.gate_up_proj", 2 * inner, HIDDEN),
            (f"{name}.experts.down_proj", HIDDEN, inner),
        ):
            tensors, values = cases.stacked(self._make, EXPERTS, n, k)
            self.tensors |= {each + key.removeprefix("weight"): tensor for key, tensor in tensors.items()}
            self.twin[each] = values.mT
            self._plain(f"{each}_bias", EXPERTS, n, size=1 / 2)

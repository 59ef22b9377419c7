"""A tiny random model of any of transformers' families, and its dequantised twin.

python -m tests.support.families [FAMILY ...]   # converts every causal family, or those named
"""

import copy
import logging
import sys
import traceback
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import nvkern.torch
from nvkern.torch import Experts, Linear, sources
from nvkern.torch.fusion.fused import Fused

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# Their tiny dense models do not run on token ids alone, in bf16, with the tests' dependencies.
NOT_BUILT = [
    "dots3_note",
    "gemma3n",
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "musicgen",
    "musicgen_melody",
    "xlnet",
]
VOCABULARY, TOKENS = 128, 6
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    96: """intermediate_size ffn_dim d_ff n_inner d_inner dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim
        intermediate_size_mlp dense_intermediate_size""",
    64: """hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim moe_intermediate_size lru_width
        shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size embedding_dim
        expert_ffn_hidden_size mamba_d_ssm attention_hidden_size max_position_embeddings n_positions""",
    32: """head_dim d_head d_kv q_lora_rank kv_lora_rank o_lora_rank v_head_dim qk_head_dim index_head_dim
        global_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input
        swa_head_dim laurel_rank""",
    16: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size
        chunk_size index_topk""",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads
        num_key_value_heads decoder_attention_heads encoder_attention_heads num_experts_per_tok moe_k moe_topk
        top_k_experts n_group o_groups index_n_heads linear_num_key_heads linear_num_value_heads linear_num_heads
        num_heads swa_num_attention_heads swa_num_key_value_heads""",
    1: "topk_group first_k_dense_replace n_groups pad_token_id bos_token_id eos_token_id decoder_start_token_id",
    0: "num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_MAMBA_HEADS = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_ssm": 128}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16}
_INDEXER |= {"indexer_compress_ratio": 2}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 64, "num_hidden_layers": 3}
_ZAMBA |= {"layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_OWN_SIZES = {
    "bamba": _MAMBA_HEADS | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA_HEADS,
    "granitemoehybrid": _MAMBA_HEADS | {"layer_types": ["mamba", "attention"]},
    "mamba2": {"num_heads": 4},
    "bailing_hybrid": {"n_group": 1},
    "blt": {"encoder_hash_byte_group_vocab": 128},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64},
    },
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": None, "head_dim": 32},
    "kolibri1_1": {
        "index_num_heads": 1,
        "index_layers": [1],
        "layer_types": ["sliding_attention", "indexed_attention"],
        "mlp_only_layers": [0],
        "kv_source_layers": [0, 1],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 48},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"layers_block_type": ["linear_attention", "hybrid"], "num_hidden_layers": 2},
    "zaya": {"num_experts_per_tok": 1},
    "blt_local_encoder": {"hidden_size_global": 64},
    "blt_local_decoder": {"hidden_size_global": 64},
    "codegen": {"n_head": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}
_NEVER_NONE = "head_dim", "value_heads", "per_tok"
_LARGEST = 30_000_000  # parameters, past which a family's config has not been shrunk


def _shrunk(config, own):
    """The arguments of a config like it, but small. Lists with an entry for each layer keep two different ones."""
    layers, fields = getattr(config, "num_hidden_layers", None), {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = type(value)(**_shrunk(value, _OWN_SIZES.get(value.model_type, {})))
        elif name in ("head_dim", "qk_head_dim") and hasattr(config, "qk_rope_head_dim"):
            continue  # it follows from the others
        elif name in _SMALL and (type(value) is int or (value is None and name.endswith(_NEVER_NONE))):
            fields[name] = _SMALL[name]
        elif isinstance(value, list | tuple) and len(value) == layers:
            other = next((each for each in value if each != value[0]), value[0])
            fields[name] = [_SMALL.get(name, each) for each in (value[0], other)]
    return fields | own


def tiny(family, dtype=torch.bfloat16, **sizes):
    """Its matrices keep their inputs' size, so that each layer counts in the logits."""
    torch.manual_seed(0)
    usual = transformers.AutoConfig.for_model(family)
    config = type(usual)(**_shrunk(usual, _OWN_SIZES.get(family, {}) | sizes))
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if count > _LARGEST:
        raise ValueError(f"it has {count} parameters")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and parameter.is_floating_point() and "A_log" not in name:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            elif name.endswith("bias"):
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def prompt(tokens=TOKENS, device="cpu"):
    return torch.randint(3, VOCABULARY, (8, tokens), generator=torch.Generator().manual_seed(0)).to(device)


@torch.no_grad()
def twin_of(converted, dense):
    """`dense` is a copy from before the conversion. It gets the values of the packed weights."""
    for name, layer in converted.named_modules():
        if isinstance(layer, Linear | Experts):
            source = dense.get_submodule(name)
            for weight, view in zip(layer._NAMES, sources.matrices(source), strict=True):
                values = getattr(layer, weight).dequantize()
                if weight == "gate_up_proj" and not source.is_concatenated:
                    values = torch.stack(values.chunk(2, 1), 2).flatten(1, 2)
                view.copy_(values)
    return dense


@torch.no_grad()
def errors(converted, twin, ids):
    """Its error and the twin's own, against the twin in fp32. A token may meet other experts, so they are medians."""
    found = [model(ids, use_cache=False).logits.float() for model in (converted, twin)]
    exact = copy.deepcopy(twin).float()(ids, use_cache=False).logits
    exact = exact.nan_to_num(neginf=0)
    return [float(((each.nan_to_num(neginf=0) - exact).norm(dim=-1) / exact.norm(dim=-1)).median()) for each in found]


def assert_like_twin(converted, twin, ids=None):
    ours, theirs = errors(converted, twin, prompt(device=converted.device) if ids is None else ids)
    assert ours <= 2 * theirs + 2**-9, (ours, theirs)


def fusions(model):
    return sorted({type(each).__mro__[1].__name__ for each in model.modules() if isinstance(each, Fused)})


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("nvkern").setLevel(logging.ERROR)
    counts = {"right": 0, "wrong": 0, "not built": 0}
    for family in sys.argv[1:] or FAMILIES:
        try:
            dense = tiny(family)
            errors(*[copy.deepcopy(dense)] * 2, prompt())  # a model may write to its weights when it first runs
        except Exception as error:
            outcome, details = "not built", f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
        else:
            try:
                converted = nvkern.torch.convert(copy.deepcopy(dense), format="int4", group_size=32, progress=False)
                assert_like_twin(converted, twin_of(converted, dense))
                layers = [type(each).__name__ for each in converted.modules() if isinstance(each, Linear | Experts)]
                outcome, details = (
                    "right",
                    " ".join([f"{len(layers)} layers", *set(layers) - {"Linear"}, *fusions(converted)]),
                )
            except Exception:
                outcome, details = "wrong", traceback.format_exc(-4)
        counts[outcome] += 1
        print(f"{family}: {outcome}: {details}", flush=True)
    print(counts)
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()

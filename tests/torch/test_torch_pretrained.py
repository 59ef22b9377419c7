"""`from_pretrained` and `save_pretrained`."""

import copy
import io
import json
import logging
import pickle
import re
import sys
import types
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nvkern.torch import Experts, Linear, convert, from_pretrained, load_checkpoint
from nvkern.torch.checkpoints import layers, pretrained
from nvkern.weights.formats import FORMATS
from tests.support import checkpoint_cases as cases
from tests.support import families
from tests.support.checkpoint_cases import BLOCKS, CASES, GPTQ
from tests.support.pretrained_cases import (
    FAMILIES,
    IDS,
    PROJECTIONS,
    assert_like_twin,
    assert_logits,
    assert_same_state,
    edit_config,
    export,
    packed_layers,
    tiny,
    write,
)

LAYER = "model.layers.0"
EXPERTS = f"{LAYER}.mlp.experts"
OF_LAYERS = [name for name in CASES if name != "gpt-oss"]


def load(folder, **options):
    """Transformers must have nothing to complain of."""
    model, info = from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    assert not any(each.is_meta for each in (*model.parameters(), *model.buffers()))
    return model


def assert_round_trip(model, folder, **options):
    model.save_pretrained(folder, max_shard_size="100KB")
    again = load(folder, **options)
    assert_same_state(again, model)
    ids = IDS.to(model.device)
    assert torch.equal(again(ids).logits, model(ids).logits)


def on_meta(model):
    config = copy.deepcopy(model.config)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@pytest.mark.parametrize("case", OF_LAYERS)
def test_each_layout(tmp_path, case):
    """Attention has layers of their own, and the experts are stacked from theirs."""
    family = "llama" if "ordered" in case else ("qwen3_moe", "mixtral")[OF_LAYERS.index(case) % 2]
    _, twin = export(tmp_path, tiny(family), case, files=1 + OF_LAYERS.index(case) % 3)
    model = load(tmp_path)
    assert type(model) is type(twin)
    assert len(packed_layers(model)) == (7 if family == "llama" else 5)
    assert_like_twin(model, twin)
    assert_round_trip(model, tmp_path / "saved")


@pytest.mark.parametrize(
    ("family", "case", "chosen", "count"),
    [
        ("gpt_oss", "gpt-oss", r"experts\.\w+_proj$", 1),
        ("gpt2", "gptq", r"c_\w+\.weight", 4),
        ("gpt_neox", "awq", r"(dense\w*|query_key_value|embed_out)\.weight", 5),
        ("llama", "ct int4", PROJECTIONS + "|lm_head", 8),
    ],
)
def test_other_families(tmp_path, family, case, chosen, count):
    _, twin = export(tmp_path, tiny(family), case, chosen)
    for model in load(tmp_path), load_checkpoint(on_meta(twin), tmp_path):
        assert len(packed_layers(model)) == count
        assert_like_twin(model, twin)
        assert_round_trip(model, tmp_path / "saved")


def test_deepseek_v4(tmp_path, caplog):
    """Its experts are FP4 under the method "fp8", and one of its projections is a batched product."""

    def make(n, k):
        is_expert = next(names).startswith("experts")
        return cases.mxfp4(n, k, ("weight", "scale"), torch.int8) if is_expert else CASES["fp8 blocks, e8m0"][1](n, k)

    dense = tiny("deepseek_v4")
    dense.save_pretrained(tmp_path)
    chosen = [name for name in load_file(tmp_path / "model.safetensors") if re.search(PROJECTIONS, name)]
    names = iter(name.partition("ffn.")[2] for name in chosen)
    _, twin = export(tmp_path, dense, (BLOCKS, make))
    edit_config(tmp_path, expert_dtype="fp4")
    model = load(tmp_path)
    assert model.get_submodule(EXPERTS).down_proj.format == "mxfp4"
    assert "o_a_proj: it is a" in caplog.text
    assert_like_twin(model, twin)
    assert_round_trip(model, tmp_path / "saved")


def test_experts_that_the_file_stacks(tmp_path):
    dense = tiny("qwen3_moe")
    dense._weight_conversions = []
    tensors, twin = export(tmp_path, dense, "fp8 blocks", r"_proj(\.weight)?$")
    assert tensors[f"{EXPERTS}.gate_up_proj_scale_inv"].shape == (12, 1, 1)
    assert_like_twin(model := load(tmp_path), twin)
    assert isinstance(model.get_submodule(EXPERTS), Experts)
    assert_round_trip(model, tmp_path / "saved")


def test_experts_give_the_same_logits_stacked_and_one_by_one(tmp_path):
    tensors, _ = export(tmp_path, tiny("qwen3_moe", moe_intermediate_size=128), "fp8 blocks")
    expected, stacked = (
        load(tmp_path)(IDS).logits,
        {name: each for name, each in tensors.items() if EXPERTS not in name},
    )
    for name, parts in [("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))]:
        for end in "", "_scale_inv":
            each = [
                torch.cat([tensors[f"{EXPERTS}.{index}.{part}.weight{end}"] for part in parts]) for index in range(12)
            ]
            stacked[f"{EXPERTS}.{name}{end}"] = torch.stack(each)
    write(tmp_path, stacked)
    assert torch.equal(load(tmp_path)(IDS).logits, expected)

    del stacked[f"{EXPERTS}.down_proj_scale_inv"]
    write(tmp_path, stacked)
    with pytest.raises(ValueError, match="down_proj"):
        from_pretrained(tmp_path)


def test_a_list_of_dense_layers_may_have_the_files_names(tmp_path):
    config = BLOCKS | {"modules_to_not_convert": ["model.layers.1.block_sparse_moe", "self_attn"]}
    _, twin = export(
        tmp_path, tiny("mixtral", num_hidden_layers=2), (config, cases.fp8), r"0\.block_sparse_moe\.experts"
    )
    model = load(tmp_path)
    assert list(packed_layers(model)) == [EXPERTS]
    assert_like_twin(model, twin)


def test_each_tensor_loads_as_what_it_is(tmp_path):
    """Whatever the list of dense layers says, and though `1` begins `10`, and `gate` begins `gate_proj`."""
    dense = tiny("qwen3_moe", num_hidden_layers=11, num_experts=2, num_experts_per_tok=2, mlp_only_layers=[0])
    config = BLOCKS | {"modules_to_not_convert": ["model.layers.1", "mlp.gate", "no.such.layer"]}
    _, twin = export(tmp_path, dense, (config, cases.fp8), r"layers\.(0|10)\.mlp.*_proj|layers\.2\.self_attn\.q_proj")
    model = load(tmp_path)
    expected = {f"0.mlp.{name}_proj" for name in ("gate", "up", "down")} | {"2.self_attn.q_proj", "10.mlp.experts"}
    assert {name.removeprefix("model.layers.") for name in packed_layers(model)} == expected
    assert_like_twin(model, twin)


@pytest.mark.parametrize(
    ("family", "changes", "chosen", "reason"),
    [
        ("llama", {"tie_word_embeddings": True}, "embed_tokens", "it is a Embedding"),
        ("llama", {"intermediate_size": 80}, "down_proj.weight", "in_features is 80"),
        ("mixtral", {}, r"experts\.[01]\.", "only a part of it quantised"),
        ("mixtral", {}, r"\.w2\.", "only a part of it quantised"),
        ("mixtral", {"hidden_act": "relu"}, r"experts\.", "its activation is none of"),
    ],
)
def test_what_no_layer_takes_is_dequantised(tmp_path, caplog, family, changes, chosen, reason):
    _, twin = export(tmp_path, tiny(family, **changes), "ct fp8 rows", chosen)
    for model in load(tmp_path), load_checkpoint(on_meta(twin), tmp_path):
        assert not packed_layers(model)
        assert_same_state(model, copy.deepcopy(twin).bfloat16())
    assert caplog.text.count("were dequantised") == caplog.text.count(reason) == 2


def test_a_quantised_head_is_not_tied(tmp_path):
    _, twin = export(tmp_path, tiny("llama"), "gptq", "lm_head")
    edit_config(tmp_path, tie_word_embeddings=True)
    model = load(tmp_path)
    model.tie_weights()
    assert isinstance(model.lm_head, Linear)
    assert_like_twin(model, twin)
    assert_round_trip(model, tmp_path / "saved")


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        (r"experts\.10\.up_proj\.scales", r"experts\.10\.up_proj\.scales is not in the checkpoint"),
        (r"experts\.10\.up_proj\.qweight", r"experts\.10\.up_proj\.qweight is not in the checkpoint"),
        (r"experts\.11\.", r"experts\.11\.gate_proj\.weight is not in the checkpoint"),
        (r"experts\.2\.down", r"experts\.2\.down_proj\.weight is not in the checkpoint"),
        (r"experts.*up_proj", r"gate_up_proj needs tensors named .*up_proj"),
        (r"q_proj\.qzeros", r"q_proj\.qzeros is not in the checkpoint"),
        (r"q_proj", r"q_proj\.weight is not in the checkpoint"),
        (r"model\.norm", r"model\.norm\.weight is not in the checkpoint"),
    ],
)
def test_a_missing_tensor_is_refused(tmp_path, absent, message):
    tensors, _ = export(tmp_path, tiny("qwen3_moe"), "gptq")
    write(tmp_path, {name: each for name, each in tensors.items() if not re.search(absent, name)})
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("absent", [r"experts\.3\.w1", r"experts\.3\.", "q_proj", "model.norm"])
def test_a_missing_dense_tensor_is_refused(tmp_path, absent):
    tiny("mixtral").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    write(tmp_path, {name: each.clone() for name, each in tensors.items() if not re.search(absent, name)})
    with pytest.raises(ValueError, match="is not in the checkpoint"):
        from_pretrained(tmp_path, format="int4")


def test_tensors_that_mean_nothing_or_too_much(tmp_path):
    tensors, twin = export(tmp_path, tiny("qwen3_moe"), "gptq")
    harmless = {f"{LAYER}.self_attn.{name}": torch.ones(()) for name in ("k_scale", "kv_scale", "v_proj.v_scale")}
    harmless |= {f"{LAYER}.self_attn.o_proj.bias": torch.zeros(128), f"{EXPERTS}.3.up_proj.bias": torch.zeros(64)}
    write(tmp_path, tensors | harmless)
    assert_like_twin(load(tmp_path), twin)
    assert_like_twin(load_checkpoint(on_meta(twin), tmp_path), twin)
    within = [f"self_attn.o_proj.{end}" for end in ("pre_quant_scale", "lora_A.weight", "input_quantizer._scale")]
    for name in (f"{LAYER}.{end}" for end in (*within, "mlp.experts.3.up_proj.bias", "mlp.scales")):
        write(tmp_path, tensors | {name: torch.ones(64)})
        with pytest.raises(ValueError, match=name):
            from_pretrained(tmp_path)


def test_it_reports_the_tensors_that_transformers_would(tmp_path):
    tiny("llama", num_hidden_layers=2).save_pretrained(tmp_path)
    options = {"attention_bias": False, "num_hidden_layers": 1, "output_loading_info": True}
    _, info = from_pretrained(tmp_path, format="int4", **options)
    assert f"{LAYER}.self_attn.q_proj.bias" in info["unexpected_keys"]
    assert info == transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)[1]


def test_a_new_head_does_not_excuse_a_missing_tensor(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    transformers.LlamaForSequenceClassification(tiny("llama").config).save_pretrained(tmp_path)
    options = {"format": "int4", "num_labels": 3, "ignore_mismatched_sizes": True}
    assert from_pretrained(tmp_path, **options)(IDS).logits.shape == (1, 3)
    tensors = load_file(tmp_path / "model.safetensors")
    write(tmp_path, {name: each.clone() for name, each in tensors.items() if name != "model.norm.weight"})
    with pytest.raises(ValueError, match=r"model\.norm\.weight is not in the checkpoint; to leave it random"):
        from_pretrained(tmp_path, **options)
    assert "MISSING" in caplog.text
    assert "UNEXPECTED" not in caplog.text


def test_a_dense_shape_that_transformers_lets_pass_is_refused(tmp_path, monkeypatch):
    """As version 5.17 does under any quantizer. This one would broadcast."""
    tensors, _ = export(tmp_path, tiny("llama"), "gptq")
    write(tmp_path, tensors | {"model.norm.weight": torch.ones(1)})
    set_parameter = transformers.core_model_loading.set_param_for_module
    lax = types.SimpleNamespace(param_needs_quantization=lambda *_: True)
    monkeypatch.setattr("transformers.core_model_loading.set_param_for_module", lambda *x: set_parameter(*x[:-1], lax))
    with pytest.raises(ValueError, match=r"model\.norm\.weight has shape \(1,\); expected \(128,\)"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("differs", [False, True])
def test_a_head_is_quantised_if_the_file_unties_it(tmp_path, differs):
    dense = tiny("llama")
    if not differs:
        dense.lm_head.weight.data.copy_(dense.model.embed_tokens.weight)
    dense.save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    model = load(tmp_path, format="int4")
    assert isinstance(model.lm_head, Linear) == differs
    assert_same_state(model, convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), format="int4"))
    assert_round_trip(model, tmp_path / "saved")


@pytest.mark.parametrize(
    ("experts", "projections", "shape", "message"),
    [
        (range(12), ["up"], (64, 64), "differ in their number of experts or of inputs"),
        ([12], ["up"], (64, 128), "differ in their number of experts or of inputs"),
        ([12], ["gate", "up"], (64, 128), r"has shape \(13, 128, 128\); expected \(12, 128, 128\)"),
        (range(12), ["up"], (32, 128), r"has shape \(12, 96, 128\); expected \(12, 128, 128\)"),
        ([3], ["up"], (32, 128), "differ in shape"),
    ],
)
def test_experts_of_another_shape_are_refused(tmp_path, experts, projections, shape, message):
    tensors, _ = export(tmp_path, tiny("qwen3_moe"), "gptq")
    for layer in (f"{EXPERTS}.{index}.{each}_proj" for index in experts for each in projections):
        tensors |= {f"{layer}.{key}": each for key, each in cases.gptq(*shape)[0].items()}
    write(tmp_path, tensors)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


def test_experts_with_an_activation_order_are_refused(tmp_path):
    export(tmp_path, tiny("mixtral"), "gptq ordered")
    with pytest.raises(ValueError, match="gives experts an activation order"):
        from_pretrained(tmp_path)


def test_a_checkpoint_in_torchs_format(tmp_path):
    tensors, twin = export(tmp_path, tiny("llama"), "gptq")
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_like_twin(load(tmp_path), twin)


def test_a_config_within_that_of_a_multimodal_model(tmp_path):
    """Its files also have other prefixes than the model."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=FAMILIES["llama"], vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    _, twin = export(
        tmp_path, transformers.Gemma3ForConditionalGeneration(config), "awq", r"language_model.*_proj\.weight"
    )
    edit_config(
        tmp_path,
        quantization_config=None,
        text_config=config.text_config.to_dict() | {"quantization_config": cases.AWQ},
    )
    model = load(tmp_path)
    assert (type(model), len(packed_layers(model))) == (type(twin), 7)
    assert_like_twin(model, twin)
    assert_round_trip(model, tmp_path / "saved")
    text = load(tmp_path, text_config={"sliding_window": 7}).config.text_config
    assert (text.sliding_window, text.hidden_size) == (7, 128)


@pytest.mark.parametrize("task", ["ForCausalLM", "ForSequenceClassification", "Model"])
def test_a_class_whose_name_is_out_of_date(tmp_path, task):
    """Ministral is published as Mistral, which has one kind of attention in all layers."""
    config = transformers.MinistralConfig(**FAMILIES["llama"], sliding_window=2, layer_types=["full_attention"])
    torch.manual_seed(0)
    (right := getattr(transformers, f"Ministral{task}"))(config).save_pretrained(tmp_path)
    dense = right.from_pretrained(tmp_path, dtype=torch.bfloat16)
    edit_config(tmp_path, model_type="mistral", architectures=[f"Mistral{task}"])
    assert torch.equal(load(tmp_path, format="mxfp8")(IDS)[0], convert(dense)(IDS)[0])


def test_a_checkpoints_own_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    tiny("llama").model.save_pretrained(tmp_path)
    edit_config(tmp_path, auto_map={"AutoProcessor": "absent.Processor"})
    options = {"format": "int4", "trust_remote_code": True, "code_revision": "main"}
    assert type(load(tmp_path, **options)) is transformers.LlamaModel
    (tmp_path / "own.py").write_text("import transformers\nclass Encoder(transformers.LlamaModel): pass\n")
    edit_config(tmp_path, auto_map={"AutoModel": "own.Encoder"}, architectures=["Encoder"])
    assert type(load(tmp_path, **options)).__name__ == "Encoder"


def test_an_adapter_loads_over_it(tmp_path):
    import peft

    _, twin = export(tmp_path, tiny("llama"), "gptq")
    twin.add_adapter(peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False, lora_alpha=32))
    twin.peft_config["default"].base_model_name_or_path = str(tmp_path)
    twin.save_pretrained(tmp_path / "adapter")
    model = load(tmp_path)
    model.load_adapter(tmp_path / "adapter")
    assert_logits(model(IDS).logits, twin(IDS).logits)
    model.save_pretrained(tmp_path / "again")  # only the adapter, which names its base
    again = load(tmp_path / "again")
    assert packed_layers(again).keys() == packed_layers(model).keys()
    assert_logits(again(IDS).logits, twin(IDS).logits)


@pytest.mark.parametrize(
    ("case", "file", "settings"),
    [
        ("modelopt nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "sym": False, "desc_act": False}),
    ],
)
def test_a_config_in_a_file_of_its_own(tmp_path, case, file, settings):
    _, twin = export(tmp_path, tiny("llama"), case)
    edit_config(tmp_path, quantization_config=None)
    ways = lambda: load(tmp_path), lambda: load_checkpoint(on_meta(twin), tmp_path)
    for way in ways:
        with pytest.raises(ValueError, match="Any other format needs a quantization_config"):
            way()
    (tmp_path / file).write_text(json.dumps(settings))
    for way in ways:
        assert_like_twin(way(), twin)


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_an_early_config_of_compressed_tensors(tmp_path, key):
    tensors, twin = export(tmp_path, tiny("llama"), "ct fp8 tensor")
    early = {"format": "naive-quantized", "quantization_status": "frozen"}
    early["sparsity_config"] = {"format": "dense", "global_sparsity": 0.14, "sparsity_structure": "unstructured"}
    edit_config(tmp_path, **{"quantization_config": None, key: CASES["ct fp8 tensor"][0] | early})
    assert_like_twin(model := load(tmp_path), twin)
    assert_like_twin(load_checkpoint(on_meta(twin), tmp_path), twin)
    assert_round_trip(model, tmp_path / "saved")
    write(tmp_path, {name: each.bfloat16() for name, each in tensors.items()})  # frozen, and not compressed
    with pytest.raises(ValueError, match=r"_proj\.weight has dtype torch\.bfloat16"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *zip(["qwen3_moe", "mixtral", "llama"] * 3, FORMATS, strict=True),
        *zip(["gpt_oss", "gpt2", "gpt_neox", "deepseek_v4"], ["mxfp4", "mxfp8", "int4", "uint4"], strict=True),
    ],
)
def test_quantising_as_it_loads_is_as_converting_afterwards(tmp_path, family, format):
    dense = tiny(family)
    dense.save_pretrained(tmp_path, max_shard_size="200KB")
    options = {"format": format} | ({"group_size": 32} if format == "uint4" else {})
    model = load(tmp_path, **options)
    assert packed_layers(model)
    converted = convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), **options)
    assert_same_state(model, converted)
    assert_round_trip(model, tmp_path / "loaded")
    assert_round_trip(converted, tmp_path / "converted")
    assert_same_state(load_checkpoint(on_meta(dense), tmp_path / "converted"), converted)


@pytest.mark.parametrize("family", ["lara_mini", "jamba"])
def test_families_that_notice_how_they_are_loaded(tmp_path, family):
    """One splits a tensor into layers that are packed and that are not. The other asks whether it is quantised."""
    families.tiny(family).save_pretrained(tmp_path)
    model = load(tmp_path, format="int4")
    converted = convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), format="int4")
    assert_same_state(model, converted)
    assert torch.equal(model(IDS).logits, converted(IDS).logits)
    assert_round_trip(model, tmp_path / "saved")


def test_layers_that_a_model_keeps_in_fp32(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    model = load(tmp_path, format="mxfp8", dtype=torch.float16)
    block = model.encoder.block[0].layer[1].DenseReluDense
    assert (type(block.wi), type(block.wo), block.wo.weight.dtype) == (Linear, torch.nn.Linear, torch.float32)
    assert model(IDS, decoder_input_ids=IDS).logits.isfinite().all()


def test_only_one_weight_is_unpacked_or_dense_at_a_time(tmp_path, monkeypatch):
    tiny("mixtral", num_hidden_layers=2).save_pretrained(tmp_path)
    read, alive = layers.Replacement.read, []

    def watched(self, name, *arguments):
        assert not any(each() is not None for each in alive)
        assert self.module._parameters[name].is_meta
        weight, bias = read(self, name, *arguments)
        alive.append(weakref.ref(weight))
        return weight, bias

    monkeypatch.setattr(layers.Replacement, "read", watched)
    load(tmp_path, format="int4")
    assert len(alive) == 2 * 6 + 1


def test_the_progress_bar(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    tiny("llama").save_pretrained(tmp_path)
    for progress in (True, False):
        from_pretrained(tmp_path, format="int4", progress=progress)
        assert ("Quantising to INT4" in capsys.readouterr().err) == progress


def test_the_arguments(tmp_path, caplog):
    tiny("llama").float().save_pretrained(tmp_path / "dense")
    _, twin = export(tmp_path / "fp8", tiny("llama"), "fp8 blocks")
    for given, rounds in (None, True), (False, False):
        assert (
            load(tmp_path / "fp8", fp8_activations=given).get_submodule(f"{LAYER}.mlp.up_proj").fp8_activations
            == rounds
        )
    model = load(tmp_path, subfolder="fp8", dtype="float16", attn_implementation="eager", use_cache=False)
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.float16, "eager", False)
    assert_like_twin(model, twin)
    assert model.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (1, 14)
    assert_like_twin(load(tmp_path / "fp8", quantization_config=None), twin)
    (model := load(tmp_path / "dense", format="int4")).save_pretrained(tmp_path / "saved")
    assert model.dtype is torch.bfloat16
    with caplog.at_level(logging.WARNING, "nvkern"):
        assert not packed_layers(load(tmp_path / "dense"))
    assert "the checkpoint is not quantised" in caplog.text

    export(tmp_path / "int4", tiny("llama"), "gptq")
    for folder, options, message in [
        ("fp8", {"format": "int4"}, "format is 'int4', but .* is already quantised"),
        ("fp8", {"group_size": 64}, "group_size is 64, but format is None"),
        ("fp8", {"dtype": torch.float32}, "dtype is torch.float32"),
        ("fp8", {"device": "meta"}, "device is meta"),
        ("fp8", {"device": "cuda", "device_map": "auto"}, "device_map places the model too"),
        ("fp8", {"quantization_config": GPTQ}, "quantization_config was given"),
        ("fp8", {"device": "cuda", "tp_size": 2}, "tp_size places the model too"),
        ("fp8", {"disable_mmap": True}, "disable_mmap is True"),
        ("fp8", {"kernel_config": transformers.KernelConfig({"Absent": 1})}, "Absent"),
        ("saved", {"key_mapping": {"^model": "body"}}, "key_mapping was given"),
        ("int4", {"fp8_activations": True}, "fp8_activations is True, but the layers are uint4"),
        ("dense", {"fp8_activations": True}, "fp8_activations is True, but the layers are dense"),
        ("dense", {"format": "int3"}, "format is 'int3'"),
        ("dense", {"format": "mxfp4", "group_size": 64}, "group_size is 64"),
        ("dense", {"format": "int4", "fp8_activations": True}, "fp8_activations is True"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_pretrained(tmp_path / folder, **options)


def test_a_device_map(tmp_path):
    _, twin = export(tmp_path, tiny("mixtral"), "awq")
    assert_like_twin(load(tmp_path, device_map="auto", max_memory={"cpu": "200KB"}), twin)
    places = {"model": "cpu", "lm_head": "disk"}
    assert_like_twin(from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk"), twin)
    with pytest.raises(ValueError, match=r"device_map offloads model\.layers\.0\.\S+ to the disk"):
        from_pretrained(tmp_path, device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=tmp_path / "disk")


@pytest.mark.parametrize("format", ["mxfp8", "fp8_row", "int4"])
def test_transformers_alone_never_takes_codes_for_weights(tmp_path, monkeypatch, format):
    model = tiny("llama")
    convert(model.model.layers[0].mlp, format=format)  # a part, which does not know its whole
    model.save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_state(plain, model)
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "nvkern")
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_model_without_packed_layers_is_saved_as_ever(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    load(tmp_path).save_pretrained(tmp_path / "again")
    assert "quantization_config" not in (tmp_path / "again" / "config.json").read_text()
    assert (
        load_file(tmp_path / "again" / "model.safetensors").keys() == load_file(tmp_path / "model.safetensors").keys()
    )


def test_a_config_that_is_saved_back_still_describes_the_files(tmp_path):
    export(tmp_path / "gptq", tiny("llama"), "gptq")
    convert(tiny("llama"), format="nvfp4").save_pretrained(tmp_path / "saved")
    tiny("llama").save_pretrained(tmp_path / "dense")
    for folder, options in ("gptq", {}), ("saved", {}), ("dense", {"format": "int4"}):
        model = load(tmp_path / folder, **options)
        model.config.save_pretrained(tmp_path / folder)
        assert_same_state(load(tmp_path / folder, **options), model)
        assert_same_state(load(tmp_path / folder, config=model.config, **options), model)


@pytest.mark.parametrize("variant", [None, "small"])
def test_the_last_save_into_a_folder_is_the_one_that_loads(tmp_path, caplog, variant):
    """Each goes over the folder that its model came from. transformers leaves one file beside later shards."""
    tiny("llama").save_pretrained(tmp_path, variant=variant)
    model = load(tmp_path, format="int4", variant=variant)
    for size in "100KB", "1GB", "1GB", "100KB", "50KB":
        model.model.norm.weight.data.add_(1)
        model.save_pretrained(tmp_path, max_shard_size=size, variant=variant)
        caplog.clear()
        assert_same_state(again := load(tmp_path, variant=variant), model)
        assert ("so the shards are read" in caplog.text) == (size != "1GB")
        assert_same_state(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, variant=variant), model)
        if not variant:
            assert_same_state(load_checkpoint(on_meta(model), tmp_path), model)
        model = again
    places = {"offload_folder": tmp_path / "disk", "device_map": {"model.embed_tokens": "disk", "model.norm": "disk"}}
    places["device_map"] |= dict.fromkeys(["model.layers", "model.rotary_emb", "lm_head"], "cpu")
    assert torch.equal(from_pretrained(tmp_path, variant=variant, **places)(IDS).logits, model(IDS).logits)


def test_an_exporters_file_beside_shards_is_read_with_a_warning(tmp_path, caplog):
    tensors, twin = export(tmp_path, tiny("llama"), "gptq")
    write(tmp_path, {name: torch.zeros_like(each) for name, each in tensors.items()}, files=2)
    save_file({name: each.contiguous() for name, each in tensors.items()}, tmp_path / "model.safetensors")
    assert_like_twin(load(tmp_path), twin)
    assert "so the one file is read; delete the older" in caplog.text


def test_a_state_dict_is_not_read_by_the_config_of_interleaved_experts(tmp_path):
    _, twin = export(tmp_path, tiny("gpt_oss"), "gpt-oss", r"experts\.\w+_proj$")
    write(tmp_path, {name: each.clone() for name, each in load(tmp_path).state_dict().items()})
    for way in lambda: load(tmp_path), lambda: load_checkpoint(on_meta(twin), tmp_path):
        with pytest.raises(ValueError, match="gate_up_proj is named as in nvkern's state dict"):
            way()


@pytest.mark.parametrize(
    ("family", "case", "format", "chosen"),
    [("gpt_oss", "gpt-oss", "mxfp4", r"experts\.\w+_proj$"), ("mixtral", "ct mxfp8", "mxfp8", r"experts\.")],
)
def test_a_checkpoint_overwrites_experts_that_are_packed_already(tmp_path, family, case, format, chosen):
    _, twin = export(tmp_path, tiny(family), case, chosen)
    model = convert(tiny(family), lambda layer, name: name.endswith("experts"), format=format)
    assert_like_twin(load_checkpoint(model, tmp_path), twin)


def test_the_body_of_a_model_loads_without_its_head(tmp_path):
    model = convert(tiny("llama"), format="int4")
    model.save_pretrained(tmp_path)
    body, info = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert_same_state(body, model.model)
    assert all(key.startswith("lm_head.") for key in info["unexpected_keys"])


def test_a_newer_version_is_refused(tmp_path):
    convert(tiny("llama")).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (saved["quant_method"], saved["version"]) == ("nvkern", 1)
    edit_config(tmp_path, quantization_config=saved | {"version": 2})
    with pytest.raises(ValueError, match="version is 2; nvkern reads up to 1, so upgrade it"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_neox", "deepseek_v4"])
def test_what_the_first_release_saved(tmp_path, family):
    """It had MXFP8 layers and dense experts, under the names of the model's own files, and no config of its own."""
    model = convert(tiny(family), lambda layer, name: not name.endswith("experts"))
    model.hf_quantizer = None
    model.generation_config.eos_token_id = [2, 7]
    model.save_pretrained(tmp_path)
    for loaded in load(tmp_path), load_checkpoint(on_meta(model), tmp_path):
        assert_same_state(loaded, model)
        assert loaded.generation_config.eos_token_id == [2, 7]


def test_a_copy_or_a_pickle_saves_too(tmp_path):
    export(tmp_path, tiny("llama"), "ct mxfp8")
    model = load(tmp_path)
    torch.save(model, file := io.BytesIO())
    assert b"nvkern.torch." not in pickle.dumps(model)
    for other in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_round_trip(other, tmp_path / "saved")


@pytest.fixture
def warmed(monkeypatch):
    """The models that would have been warmed up, which compiles far more kernels than a test needs."""
    monkeypatch.setattr(pretrained, "warm_up", (models := []).append)
    return models


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "case", "chosen"),
    [
        ("llama", "gptq ordered", PROJECTIONS),
        ("qwen3_moe", "awq", PROJECTIONS),
        ("mixtral", "fp8 blocks, e8m0", PROJECTIONS),
        ("gpt_oss", "gpt-oss", r"experts\.\w+_proj$"),
    ],
)
def test_onto_the_gpu(tmp_path, warmed, family, case, chosen):
    _, twin = export(tmp_path, tiny(family), case, chosen)
    model = load(tmp_path, device="cuda")
    assert warmed == [model]
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {"cuda"}
    assert_like_twin(model, twin)
    assert_round_trip(model, tmp_path / "saved", device_map="cuda")


@pytest.mark.gpu
def test_the_peak_of_gpu_memory(tmp_path, warmed):
    dense = tiny("mixtral", num_hidden_layers=8, hidden_size=256, intermediate_size=512)
    dense.save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    model = load(tmp_path, format="uint4", device="cuda")
    one_layer = sum(each.nbytes for each in dense.model.layers[0].parameters())
    assert torch.cuda.max_memory_allocated() <= torch.cuda.memory_allocated() + one_layer
    assert_same_state(model, convert(dense, format="uint4"))

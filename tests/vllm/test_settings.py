"""vLLM's other features work, keep its own kernels, or are refused at start-up."""

import copy
import json
import pickle

import pytest
import torch

from tests.support.checkpoint_cases import INT4, compressed
from tests.vllm import host, twins
from tests.vllm.tiny_models import HIDDEN, INNER, VOCABULARY, Checkpoint

# isort: split
import vllm
from vllm.config import set_current_vllm_config
from vllm.lora.layers import LoRAMapping, MergedColumnParallelLinearWithLoRA
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_inspection import collect_layer_backends

from nvkern.vllm import startup
from nvkern.vllm.experts import ExpertsMethod
from nvkern.vllm.layouts import Declined
from nvkern.vllm.method import Method


def logged():
    return [record.getMessage() for record in host.LOG.buffer]


def test_the_log_says_what_was_taken_and_what_was_left(tmp_path):
    def check(model, checkpoint, config):
        assert logged() == [
            "nvkern runs 1 x uint4 experts, 5 x uint4 linear, 1 x uint4 linear with swiglu",
            "nvkern leaves 1 x gate to vLLM: not quantised",
        ]

    host.on_each_rank(check, Checkpoint(tmp_path, "qwen3_moe", "awq"))


@pytest.mark.parametrize("format", ["ct int4", "fp8 blocks", "modelopt nvfp4"])
def test_vllms_own_log_names_no_kernel_that_does_not_run(format, tmp_path):
    def check(model, checkpoint, config):
        named = {(each.kind, each.backend) for each in collect_layer_backends(model) if each.kind != "attention"}
        assert named == {("linear", "Nvkern"), ("moe", "Nvkern"), ("linear", "unquantized")}

    host.on_each_rank(check, Checkpoint(tmp_path, "qwen3_moe", format))


def test_without_the_flag_vllm_has_its_own_config(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    config = host.configured(Checkpoint(tmp_path, "llama", "fp8 blocks"), quantization=None)
    assert (config.model_config.quantization, type(config.quant_config)) == ("fp8", Fp8Config)


@pytest.mark.parametrize("format", ["fp8 blocks", "gptq", "ct nvfp4", "modelopt nvfp4"])
def test_the_config_reaches_a_worker(format, tmp_path):
    config = host.configured(Checkpoint(tmp_path, "llama", format)).quant_config
    for other in pickle.loads(pickle.dumps(config)), copy.deepcopy(config):
        assert type(other) is type(config) and vars(other) == vars(config)
    assert config.get_min_capability() >= 80


def test_modelopt_may_keep_its_config_in_a_file_of_its_own(tmp_path):
    checkpoint = Checkpoint(tmp_path, "llama", "modelopt nvfp4")
    checkpoint.save(tmp_path, checkpoint.tensors, checkpoint.config)
    scheme = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": scheme})
    )
    host.on_each_rank(twins.check, checkpoint)


def test_modelopt_may_mix_formats(tmp_path):
    checkpoint, other = (Checkpoint(tmp_path, "llama", f"modelopt {each}") for each in ("nvfp4", "fp8"))
    for name in "tensors", "twin":
        kept = {key: tensor for key, tensor in getattr(checkpoint, name).items() if "self_attn" not in key}
        setattr(
            checkpoint, name, kept | {key: each for key, each in getattr(other, name).items() if "self_attn" in key}
        )
    layers = [name.removesuffix(".weight") for name in checkpoint.twin if name.endswith("_proj.weight")]
    layers = {name: {"quant_algo": "FP8" if "self_attn" in name else "NVFP4", "group_size": 16} for name in layers}
    scheme = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    checkpoint.save(tmp_path, checkpoint.tensors, checkpoint.config | {"quantization_config": scheme})

    def check(model, checkpoint, config):
        assert logged() == ["nvkern runs 4 x fp8_row linear, 2 x nvfp4 linear, 2 x nvfp4 linear with swiglu"]
        twins.check(model, checkpoint, config)

    host.on_each_rank(check, checkpoint)


@pytest.mark.parametrize(("model", "format"), [("qwen3_moe", "gptq"), ("llama", "fp8 tensor"), ("gpt_oss", "gpt-oss")])
def test_reloaded_weights_go_into_the_same_memory(model, format, tmp_path):
    def check(model, checkpoint, config):
        addresses = {name: each.data_ptr() for name, each in model.named_parameters()}
        reload_weights_from_iterator(config, model, iter(other.tensors.items()), is_checkpoint_format=True)
        assert {name: each.data_ptr() for name, each in model.named_parameters()} == addresses
        twins.check(model, other, config)

    other = Checkpoint(tmp_path / "other", model, format, seed=1)
    host.on_each_rank(check, Checkpoint(tmp_path / "first", model, format))


def test_an_adapter_adds_to_the_gate_before_its_activation(tmp_path):
    def check(model, checkpoint, config):
        mlp, name, twin = model.model.layers[0].mlp, "model.layers.0.mlp", dict(checkpoint.twin)
        x, first, second = (
            torch.randn(shape).to(checkpoint.dtype) / 4 for shape in ((3, HIDDEN), (8, HIDDEN), (INNER, 8))
        )
        twin[f"{name}.gate_proj.weight"] = twin[f"{name}.gate_proj.weight"] + second.double() @ first.double()
        punica = PunicaWrapperCPU(8, 8, "cpu")
        punica.update_metadata(LoRAMapping([1] * len(x), [1]), [1], 1, VOCABULARY)
        mlp.gate_up_proj = MergedColumnParallelLinearWithLoRA(mlp.gate_up_proj)
        mlp.gate_up_proj.create_lora_weights(1, config.lora_config)
        mlp.gate_up_proj.set_mapping(punica)
        mlp.gate_up_proj.set_lora(0, [first, None], [second, None])
        want = twins.mlp(twin, name, x.double())
        assert (mlp(x) - want).abs().max() <= twins.rounding(checkpoint) * want.abs().max()

    host.on_each_rank(check, Checkpoint(tmp_path, "llama", "awq"), enable_lora=True)


@pytest.mark.parametrize(
    ("format", "quantization", "inputs", "reason"),
    [
        ("ct int4", compressed("pack", **INT4 | {"num_bits": 8}), 256, "integers of 8 bits, where nvkern has 4"),
        ("ct int4", compressed("pack", **INT4 | {"group_size": 16}), 256, "groups of 16"),
        ("fp8 blocks", {"weight_block_size": [64, 64]}, 256, "FP8 blocks of 64x64"),
        ("fp8 tensor", {}, 48, "48 inputs, which is not a multiple of 32"),
        ("modelopt fp8", {"quant_algo": "FP8_PB_WO"}, 256, "no format for this ModelOptLinearMethod"),
    ],
)
def test_a_linear_layer_that_nvkern_cannot_run_keeps_its_method(format, quantization, inputs, reason, tmp_path):
    def check(model, checkpoint, config):
        quant_config = host.configured(Checkpoint(tmp_path / "other", "llama", format, 0, quantization)).quant_config
        layer = ReplicatedLinear(inputs, 128, prefix="o_proj", params_dtype=torch.float16)
        assert not isinstance(quant_config.get_quant_method(layer, "o_proj"), Method)
        layer.process_weights_after_loading()
        assert logged()[-2] == "nvkern runs no layer" and reason in logged()[-1]

    host.on_each_rank(check, Checkpoint(tmp_path, "llama", "awq"))


def test_experts_that_nvkern_cannot_run_are_declined(tmp_path):
    def check(model, checkpoint, config):
        layer = model.model.layers[1].mlp.experts.routed_experts
        method, moe = layer.quant_method, layer.moe_config
        changes = [
            (moe, "is_lora_enabled", True, "LoRA"),
            (moe.moe_parallel_config, "enable_eplb", True, "load balancing"),
            (layer, "apply_router_weight_on_input", True, "the experts' input"),
            (layer, "activation", type(layer.activation).GELU, "the activation gelu"),
            (layer, "swiglu_alpha", 1.702, "with alpha 1.702"),
            (layer, "top_k", 17, "more than 16"),
            (layer.expert_map_manager, "_expert_map", torch.tensor([0, -1, 1, -1, 2, -1, 3, -1]), "not adjacent"),
            (moe, "intermediate_size_per_partition", 96, "96 inputs, which is not a multiple of 64"),
        ]
        for owner, name, value, reason in changes:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(Declined, match=reason):
                patch.setattr(owner, name, value)
                ExpertsMethod.check(method, layer, method.layout)

    host.on_each_rank(check, Checkpoint(tmp_path, "qwen3_moe", "awq"))


def test_a_limit_clamps_the_experts_and_padding_rows_add_nothing(tmp_path):
    def check(model, checkpoint, config):
        with torch.device("cpu"):
            settings = {
                "quant_config": config.quant_config,
                "params_dtype": checkpoint.dtype,
                "prefix": "other.experts",
            }
            layer = FusedMoEFactory(4, 2, HIDDEN, HIDDEN, swiglu_limit=0.5, **settings).routed_experts
        prefix = "model.layers.1.mlp.experts."
        list(
            layer.load_weights(
                (name.removeprefix(prefix), each) for name, each in checkpoint.tensors.items() if prefix in name
            )
        )
        layer.quant_method.process_weights_after_loading(layer)
        x, ids = torch.randn(2, HIDDEN, dtype=checkpoint.dtype), torch.tensor([[3, -1], [-1, -1]], dtype=torch.int32)
        gate, up, down = (checkpoint.twin[f"{prefix}3.{each}_proj.weight"].T for each in ("gate", "up", "down"))
        hidden = torch.nn.functional.silu((x[0].double() @ gate).clamp(max=0.5)) * (x[0].double() @ up).clamp(-0.5, 0.5)
        got, want = layer.forward_modular(x, torch.ones(2, 2), ids), hidden @ down
        assert (got[0] - want).abs().max() <= twins.rounding(checkpoint) * want.abs().max() and not got[1].any()

    host.on_each_rank(check, Checkpoint(tmp_path, "qwen3_moe", "ct mxfp4"))


def test_another_version_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.0")
    with pytest.raises(ValueError, match=r"this is vLLM 0\.36\.0; install vLLM 0\.35"):
        host.configured(Checkpoint(tmp_path, "llama", "awq"))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [({}, "has no quantization_config"), ({"quantization_config": {"quant_method": "quark"}}, "method is 'quark'")],
)
def test_other_checkpoints_are_refused(scheme, message, tmp_path):
    checkpoint = Checkpoint(tmp_path, "llama", "awq")
    checkpoint.save(tmp_path, checkpoint.tensors, checkpoint.config | scheme)
    with pytest.raises(ValueError, match=message):
        host.configured(checkpoint)


@pytest.mark.parametrize(
    ("settings", "reloading", "message"),
    [
        ({"cpu_offload_gb": 1}, "auto", "offloaded"),
        ({"offload_group_size": 2}, "auto", "offloaded"),
        ({"quantization_config": {"linear": "fp8_per_tensor"}}, "auto", "quantization_config is set too"),
        ({}, "direct", "set VLLM_RELOAD_MODE=layerwise"),
    ],
)
def test_other_settings_are_refused_before_any_weight_loads(settings, reloading, message, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", reloading)
    with pytest.raises(
        RuntimeError, match=f"(?s)in initialize_model.*ValueError: quantization is 'nvkern', .*{message}"
    ):
        host.on_each_rank(twins.check, Checkpoint(tmp_path, "llama", "awq"), **settings)


def test_a_model_with_kernels_of_its_own_is_refused(tmp_path, monkeypatch):
    config = host.configured(Checkpoint(tmp_path, "llama", "awq"))
    model = type("KimiK3ForCausalLM", (), {"__module__": "vllm.models.kimi_k3.nvidia.model"})
    monkeypatch.setattr(startup, "get_model_architecture", lambda _: (model, model.__name__))
    with set_current_vllm_config(config), pytest.raises(ValueError, match="KimiK3ForCausalLM has kernels of its own"):
        startup.startup_of(config.quant_config)

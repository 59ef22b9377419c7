"""Checkpoints of each format through vLLM's own loader, on the host."""

import gc

import pytest
import torch

from tests.vllm import host, twins
from tests.vllm.tiny_models import FORMATS, HIDDEN, Checkpoint

# isort: split
from vllm.model_executor.layers.attention.mla_attention import MLAAttention

from nvkern.core import dispatch, plan
from nvkern.tuning import tokens
from nvkern.vllm import experts, linear
from nvkern.vllm.method import Method, layouts_of

LINEAR = {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}
EXPERTS = {"routed_experts"}
DENSE_ONLY = "ct int4 rows", "ct fp8 weights"  # vLLM loads their experts only for its own kernels, or not at all
MANY_TOKENS = 96


def runs(expected):
    def check(model, checkpoint, config):
        assert twins.taken(model) == expected
        twins.check(model, checkpoint, config)

    return check


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("format", FORMATS)
def test_each_layer_gives_its_twins_result(format, ranks, tmp_path):
    model = "gpt_oss" if format == "gpt-oss" else "llama" if format in DENSE_ONLY else "qwen3_moe"
    expected = {"gpt_oss": EXPERTS, "llama": LINEAR, "qwen3_moe": LINEAR | EXPERTS}[model]
    host.on_each_rank(runs(expected), Checkpoint(tmp_path, model, format), ranks)


@pytest.mark.parametrize(("model", "format"), [("qwen3_moe", "awq"), ("gpt_oss", "gpt-oss")])
def test_each_rank_may_have_whole_experts(model, format, tmp_path):
    def check(model, checkpoint, config):
        assert model.model.layers[1].mlp.experts.routed_experts.local_num_experts == 2
        assert twins.taken(model) >= EXPERTS
        twins.check(model, checkpoint, config)

    host.on_each_rank(check, Checkpoint(tmp_path, model, format), ranks=2, enable_expert_parallel=True)


@pytest.mark.parametrize(
    ("model", "code", "built_as", "activation"),
    [
        ("llama", "auto", "TransformersForCausalLM", "swiglu"),
        ("gemma2", "auto", "Gemma2ForCausalLM", "geglu"),
        ("gemma2", "transformers", "TransformersForCausalLM", "geglu"),
    ],
)
def test_an_mlps_activation_runs_inside_its_first_product(model, code, built_as, activation, tmp_path):
    def check(model, checkpoint, config):
        assert type(model).__name__ == built_as
        assert [layer.mlp.gate_up_proj.quant_method.activation for layer in model.model.layers] == [activation] * 2
        twins.check(model, checkpoint, config)

    host.on_each_rank(check, Checkpoint(tmp_path, model, "fp8 tensor"), ranks=2, model_impl=code)


def test_experts_of_a_model_that_vllm_builds_from_transformers_code(tmp_path):
    """That is how it runs OLMoE and Qwen2-MoE."""
    checkpoint = Checkpoint(tmp_path, "qwen3_moe", "awq")
    host.on_each_rank(runs(LINEAR | EXPERTS), checkpoint, ranks=2, model_impl="transformers")


def test_latent_attention_gets_its_weights_and_shared_experts_run(tmp_path):
    def check(model, checkpoint, config):
        assert twins.taken(model) >= {"fused_qkv_a_proj", "kv_b_proj", *EXPERTS}
        attention = next(module for module in model.modules() if isinstance(module, MLAAttention))
        keys = checkpoint.twin["model.layers.0.self_attn.kv_b_proj.weight"].unflatten(0, (2, 256))[:, :128]
        torch.testing.assert_close(attention.W_UK_T, keys.bfloat16())
        twins.check(model, checkpoint, config)

    host.on_each_rank(check, Checkpoint(tmp_path, "deepseek_v2", "fp8 blocks"))


@pytest.mark.parametrize(
    ("model", "format", "is_invariant", "rounds"),
    [
        ("qwen3_moe", "fp8 blocks", False, True),
        ("qwen3_moe", "ct fp8 rows", False, True),
        ("qwen3_moe", "fp8 blocks", True, False),
        ("llama", "ct fp8 weights", False, False),
    ],
)
def test_many_tokens_are_rounded_to_fp8_where_that_is_asked_for(
    model, format, is_invariant, rounds, tmp_path, monkeypatch
):
    def check(model, checkpoint, config):
        errors = twins.errors(model, checkpoint, config, MANY_TOKENS)
        assert ((errors > twins.rounding(checkpoint)) == rounds).all(), errors
        assert errors.max() < torch.finfo(torch.float8_e4m3fn).eps
        assert plan.batch_invariant() == is_invariant

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(is_invariant)))
    host.on_each_rank(check, Checkpoint(tmp_path, model, format))


def test_one_trace_serves_few_tokens_and_many(tmp_path):
    def check(model, checkpoint, config):
        mlp = model.model.layers[0].mlp
        options = {"guard_filter_fn": lambda guards: [False] * len(guards)}  # as vLLM does
        compiled = torch.compile(
            mlp, fullgraph=True, dynamic=True, backend=lambda graph, *_, **__: graph, options=options
        )
        for count in MANY_TOKENS, 3:
            x = torch.randn(count, HIDDEN, dtype=checkpoint.dtype)
            assert torch.equal(compiled(x), mlp(x))
        arguments = mlp.gate_up_proj.weight, mlp.gate_up_proj.bias, *mlp.gate_up_proj.quant_method._options
        torch.library.opcheck(
            torch.ops.vllm.nvkern_linear, (x, *arguments, "swiglu", True), test_utils="test_faketensor"
        )

    host.on_each_rank(check, Checkpoint(tmp_path, "llama", "fp8 blocks"))


@pytest.mark.parametrize(("model", "format"), [("qwen3_moe", "fp8 blocks"), ("llama", "awq"), ("gpt_oss", "gpt-oss")])
def test_what_is_compiled_at_start_up_is_what_the_layers_call(model, format, tmp_path):
    def check(model, checkpoint, config):
        def noting(op, arrays, options, scalars):
            made.append(plan.Signature(op, layouts_of(*arrays), options))
            return dispatch.call(op, arrays, options, scalars)

        made = []
        linear.call = experts.call = noting
        for count in 2, 63, 64:
            twins.errors(model, checkpoint, config, count)
        layers = [module for module in model.modules() if isinstance(getattr(module, "quant_method", None), Method)]
        foreseen = {call: counts for layer in layers for call, counts in layer.quant_method.calls(layer).items()}
        assert made
        for call in made:
            count = tokens.count(call)
            assert any(count in foreseen[each] and tokens.resized(each, count) == call for each in foreseen), call

    host.on_each_rank(check, Checkpoint(tmp_path, model, format))


@pytest.mark.parametrize("format", ["fp8 blocks", "gptq"])
def test_no_tensor_of_the_checkpoint_outlives_its_packing(format, tmp_path):
    def stored():
        gc.collect()
        tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and not each.is_meta)
        return {each.data_ptr(): each.nbytes for each in tensors if each.dtype in kinds and each.numel() > HIDDEN}

    def check(model, checkpoint, config):
        weights = sum(size for address, size in stored().items() if address not in before)
        assert 1 <= weights / sum(each.nbytes for each in checkpoint.tensors.values() if each.dtype in kinds) < 1.15

    kinds = torch.uint8, torch.int32, torch.float8_e4m3fn
    checkpoint = Checkpoint(tmp_path, "qwen3_moe", format)
    before = stored()
    host.on_each_rank(check, checkpoint)

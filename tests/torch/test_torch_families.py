"""`convert` on transformers' models. `python -m tests.support.families` runs every causal family."""

import copy
import logging
import random

import pytest
import torch
import transformers
from rich.filesize import decimal
from torch import nn

from nvkern.torch import Experts, Linear, convert
from nvkern.weights.formats import FORMATS
from tests.support.families import FAMILIES, NOT_BUILT, assert_like_twin, tiny, twin_of

USUAL = ["llama", "gpt2", "mamba", "gpt_oss", "deepseek_v3", "deepseek_v4", "gemma3_text", "phi3", "qwen3_next"]
SAMPLE = random.Random(0).sample([each for each in FAMILIES if each not in (*USUAL, *NOT_BUILT)], 9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "format"), list(zip(USUAL + SAMPLE, [*FORMATS] * 2, strict=True)))
def test_a_converted_model_gives_its_twins_logits(family, format):
    dense = tiny(family)
    model = convert(copy.deepcopy(dense), format=format)
    assert {each.weight.format for each in model.modules() if isinstance(each, Linear)} == {format}
    assert_like_twin(model, twin_of(model, dense))


def test_the_twin_shows_a_wrong_layer():
    dense = tiny("gpt_oss")
    model = convert(copy.deepcopy(dense))
    model.model.layers[1].mlp.experts.activation = "swiglu"
    with pytest.raises(AssertionError):
        assert_like_twin(model, twin_of(model, dense))


def test_a_filter_is_always_shown_a_linear_layer():
    seen = {}

    def wide(layer, name):
        assert isinstance(layer, nn.Linear) and layer.weight.shape == (layer.out_features, layer.in_features)
        seen[name.rpartition(".")[2]] = layer.out_features, float(layer.weight.detach().abs().max()) > 0
        return layer.out_features > 64

    block, layer = convert(tiny("gpt2"), wide).transformer.h[0], convert(tiny("gpt_oss"), wide).model.layers[0]
    assert (seen["c_attn"], seen["experts"]) == ((192, True), (192, True))
    assert isinstance(block.attn.c_attn, Linear) and not isinstance(block.attn.c_proj, Linear)
    assert isinstance(layer.mlp.experts, Experts)


@pytest.mark.parametrize(
    ("family", "sizes", "line"),
    [
        ("nemotron_h", {"layers_block_type": ["moe", "mlp"]}, "experts: its experts have no gate"),
        ("llama4_text", {}, "experts: Llama4TextExperts has a forward of its own"),
        ("mixtral", {"hidden_act": "gelu"}, "experts: its activation is none of swiglu"),
        ("mixtral", {"intermediate_size": 48}, "experts: intermediate_size is 48; use a multiple of 32"),
        ("mixtral", {"num_local_experts": 20, "num_experts_per_tok": 17}, "a token has more than 16 experts"),
        ("deepseek_v4", {}, "o_a_proj: it is a DeepseekV4GroupedLinear, not a plain nn.Linear"),
    ],
)
def test_the_report_has_the_bytes_and_what_was_left(family, sizes, line, caplog):
    model = tiny(family, **sizes)
    before = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    with caplog.at_level(logging.INFO, "nvkern"):
        convert(model)
    (message,) = [each for each in caplog.messages if each.startswith("nvkern: converted")]
    assert f"{decimal(before)} before, {decimal(round(model.get_memory_footprint()))} after" in message
    assert line in message


@pytest.mark.parametrize("every", [0, 1])
def test_layers_that_a_model_rescales_at_its_first_call_stay(every):
    converted = convert(tiny("rwkv", rescale_every=every))
    block = converted.rwkv.blocks[1]
    assert {type(block.attention.output), type(block.feed_forward.value)} == {nn.Linear if every else Linear}
    assert type(block.attention.key) is Linear
    assert_like_twin(converted, twin_of(converted, tiny("rwkv", rescale_every=every)))


def test_a_router_stays_dense_beside_converted_experts():
    model = tiny("qwen3_moe", num_local_experts=16)
    block = model.model.layers[0].mlp
    block.gate = nn.Linear(64, 16, dtype=torch.bfloat16)
    convert(model)
    assert (type(block.gate), type(block.experts)) == (nn.Linear, Experts)


def test_layers_that_a_16_bit_model_keeps_in_fp32_stay(caplog):
    sizes = {"vocab_size": 64, "d_model": 64, "d_ff": 64, "num_layers": 1, "feed_forward_proj": "gated-gelu"}
    model = transformers.T5EncoderModel(transformers.T5Config(**sizes)).eval().half()
    dense = model.encoder.block[0].layer[1].DenseReluDense
    dense.wo.float().weight.data *= 1e5  # as in flan-t5, whose results here overflow fp16
    convert(model)
    assert (type(dense.wo), type(dense.wi_0)) == (nn.Linear, Linear)
    assert "wo: the model keeps it in fp32" in caplog.text
    assert model(torch.arange(6)[None]).last_hidden_state.isfinite().all()


def test_layers_that_stay_in_another_format_are_named(caplog):
    model = convert(nn.Sequential(nn.Linear(64, 64)).bfloat16(), format="int4")
    convert(model, format="int4")
    assert "packed already" not in caplog.text
    convert(model, format="fp8_row")
    assert "0: it is packed already, as int4" in caplog.text

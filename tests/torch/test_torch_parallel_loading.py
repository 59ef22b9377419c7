"""`from_pretrained` and `save_pretrained` under transformers' tensor and expert parallelism, on two ranks over gloo."""

import pytest
import torch

from nvkern.torch import from_pretrained
from tests.support.pretrained_cases import IDS, PROJECTIONS, assert_logits, export, packed_layers, tiny
from tests.support.processes import two_ranks

ATTENTION = "model.layers.0.self_attn"
# By the name of its folder: the family, changes to it, and the layout, if it is quantised
MODELS = {
    "tp gptq": ("llama", {"intermediate_size": 192}, "gptq"),  # its MLP is cut within a group
    "tp fp8": ("llama", {}, "fp8 blocks"),  # its keys are cut within a block
    "tp nvfp4": ("llama", {"tie_word_embeddings": True}, "ct nvfp4"),
    "tp-fp8_row": ("llama", {}, None),
    "tp awq": ("mixtral", {}, "awq"),
    "ep gptq": ("qwen3_moe", {}, "gptq"),
    "ep gpt-oss": ("gpt_oss", {}, "gpt-oss"),
    "ep-nvfp4": ("mixtral", {}, None),
    "ep dequantised": ("mixtral", {"hidden_act": "relu"}, "ct fp8 rows"),
    "tp ordered": ("llama", {}, "gptq ordered"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    for name, (family, changes, case) in MODELS.items():
        if case:
            export(
                root / name, tiny(family, **changes), case, r"experts\.\w+_proj$" if case == "gpt-oss" else PROJECTIONS
            )
        else:
            tiny(family, **changes).save_pretrained(root / name)
    result = two_ranks("-m", "tests.torch.parallel_loading", *(root / name for name in MODELS))
    assert result.returncode == 0, result.stderr
    return root


@pytest.mark.parametrize("name", [name for name in MODELS if "ordered" not in name])
def test_two_ranks_match_one_process(root, name):
    whole = from_pretrained(root / name, format=name.partition(" ")[0].partition("-")[2] or None)
    logits = whole(IDS).logits
    for rank in range(2):
        found = torch.load(root / name / f"rank {rank}.pt")
        assert_logits(found["logits"], logits)
        assert_logits(found["with gradients"], logits)
        assert found["shapes"].keys() == packed_layers(whole).keys()
        if name.startswith("tp"):
            assert [found["shapes"][f"{ATTENTION}.{each}_proj"] for each in "ko"] == [(64, 128), (128, 128)]
        elif "dequantised" not in name:
            assert (
                2 * found["shapes"][experts := "model.layers.0.mlp.experts"][0]
                == whole.get_submodule(experts).num_experts
            )

    again = from_pretrained(root / name / "saved")
    for (key, saved), original in zip(again.named_parameters(), whole.parameters(), strict=True):
        saved, original = (each.unpack().values() if hasattr(each, "unpack") else each for each in (saved, original))
        assert torch.equal(saved, original), key


def test_an_activation_order_is_not_cut(root):
    message = torch.load(root / "tp ordered" / "rank 1.pt")
    assert message.startswith(
        f"{ATTENTION}.o_proj.weight cannot be shared among these ranks: a weight with an activation"
    )

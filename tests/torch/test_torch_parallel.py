"""The examples with several ranks, under a real torchrun."""

import runpy

import torch

from tests.support.processes import ROOT, two_ranks


def on_two_ranks(name, tmp_path):
    """The example's result over gloo, and its names."""
    example = ROOT / "examples" / name
    result = two_ranks(example, "--device", "cpu", "--save", tmp_path / "y.pt")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("2 ranks on cpu")
    return torch.load(tmp_path / "y.pt"), runpy.run_path(str(example))


def test_tensor_parallel_ranks_match_one_process(tmp_path):
    y, names = on_two_ranks("tensor_parallel.py", tmp_path)
    block, x = names["whole_block_and_input"]()
    hidden = torch.nn.functional.silu(block.gate(x)) * block.up(x)
    first_half = torch.arange(hidden.shape[1]) < hidden.shape[1] // 2
    whole, first = block.down(hidden).float(), block.down(hidden * first_half).float()
    # Half an ulp of bf16 for each of the two terms and for the whole, and a little for the rounding of these sizes.
    allowed = 1.05 * 2**-8 * (first.abs() + (whole - first).abs() + whole.abs())
    assert ((y - whole).abs() <= allowed).all()


def test_expert_parallel_ranks_match_one_process(tmp_path):
    y, names = on_two_ranks("expert_parallel.py", tmp_path)
    whole, second = (names["Layer"](*rank, torch.device("cpu"))(names["tokens"]()).float() for rank in ((0, 1), (1, 2)))
    allowed = 1.05 * 2**-8 * (second.abs() + (whole - second).abs() + whole.abs())
    assert second.any() and ((y - whole).abs() <= allowed).all()

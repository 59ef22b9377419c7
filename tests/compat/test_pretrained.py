"""The folders that `save_pretrained` wrote, by write_pretrained.py, must open whole. They are never written again."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import nvkern.torch
from nvkern import migrations
from tests.compat.test_releases import assert_same_tensors
from tests.support.pretrained_cases import assert_logits


@pytest.mark.parametrize("name", ["0.1.0", *(f"version-{n + 1}" for n in range(migrations.PRETRAINED.version))])
def test_a_saved_folder(name):
    root = Path(__file__).with_name("pretrained")
    model, expected = nvkern.torch.from_pretrained(root / name), load_file(root / f"{name}.safetensors")
    assert_logits(model(torch.arange(8)[None]).logits, expected.pop("logits"))
    assert_same_tensors(model.state_dict(), expected)

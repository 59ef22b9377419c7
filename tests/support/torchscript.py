"""TorchScript, which torch 2.16 lacks."""

import pytest
import torch


def jit(name):
    return getattr(torch.jit, name, None) or pytest.skip(f"torch {torch.__version__} has no torch.jit.{name}")

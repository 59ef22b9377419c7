"""examples/fp8_training.py, held to bf16 and to torch's own FP8 types."""

import sys

import numpy as np
import pytest
import torch

from examples import fp8_training
from examples.fp8_training import Fp8Linear, bf16_linear, train

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def rounded(x, dtype):
    multiplier = torch.tensor(torch.finfo(dtype).max) / x.abs().max().float()
    return (x.float() * multiplier).to(dtype).double() / multiplier


@each_device
def test_gradients_are_those_of_the_rounded_operands_and_add_up(device):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(48, 32, generator=generator)
    parameter, expected = weight.to(device, copy=True).requires_grad_(), 0
    for tokens in 250, 7:
        x, dy = (torch.randn(tokens, width, generator=generator) for width in (32, 48))
        input = x.to(device, copy=True).requires_grad_()
        y = Fp8Linear.apply(input, parameter)
        y.backward(dy.bfloat16().to(device))
        x8, w8 = rounded(x, torch.float8_e4m3fn), rounded(weight, torch.float8_e4m3fn)
        dy8 = rounded(dy.bfloat16(), torch.float8_e5m2)
        expected += dy8.T @ x8
        for ours, theirs in (y, x8 @ w8.T), (input.grad, dy8 @ w8), (parameter.grad, expected):
            assert (ours.cpu() - theirs).norm() <= 2**-8 * theirs.norm()


@each_device
def test_the_loss_follows_that_of_bf16(device):
    fp8, bf16 = (np.array(train(linear, device, 40)) for linear in (Fp8Linear.apply, bf16_linear))
    assert bf16[-5:].mean() < bf16[0] / 2
    np.testing.assert_allclose(fp8, bf16, rtol=0.04)
    np.testing.assert_allclose(fp8[-10:].mean(), bf16[-10:].mean(), rtol=0.02)


def test_it_prints_both_losses(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fp8_training.py", "--device", "cpu", "--steps", "2"])
    fp8_training.main()
    rows = np.loadtxt(capsys.readouterr().out.splitlines(), skiprows=1)
    assert rows[:, 0].tolist() == [1, 2] and np.allclose(rows[:, 1], rows[:, 2], rtol=0.02)

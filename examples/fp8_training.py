"""Trains a small model with all three products of each layer in FP8, and again in bf16 to compare.

    python examples/fp8_training.py [--device cpu] [--steps 60]

Weights and their gradients stay in fp32. Activations and weights are rounded to e4m3 and gradients to e5m2, each under
one scale. A step has two batches of 250 tokens, whose weight gradients are added by the product itself.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import nvkern

FEATURES, HIDDEN, CLASSES = 64, 128, 16
TOKENS, BATCHES = 250, 2
TENSOR = nvkern.ScalingType.TensorWise

Linear = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Fp8Linear(torch.autograd.Function):
    """`x @ weight.T`. The backward pass adds into `weight.grad` itself, so no hook on the weight is called."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        x8, x_scale = nvkern.quantize(x, "fp8_tensor")
        w8, w_scale = nvkern.quantize(weight, "fp8_tensor")
        # A transpose has the same scale, so it takes one pass. Its rows have one value a token, of any count.
        ctx.x_t = nvkern.quantize(x.T, "fp8_tensor", scale=x_scale, align_rows=True)
        ctx.w_t = nvkern.quantize(weight.T, "fp8_tensor", scale=w_scale)
        ctx.weight = weight
        return nvkern.scaled_mm(x8, w8.T, x_scale, TENSOR, w_scale, TENSOR)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, None]:
        (x_t, x_scale), (w_t, w_scale), weight = ctx.x_t, ctx.w_t, ctx.weight
        dy_t, dy_scale = nvkern.quantize(dy.T, "fp8_tensor", dtype=torch.float8_e5m2, align_rows=True)
        is_first = weight.grad is None
        if is_first:
            weight.grad = torch.empty_like(weight)
        nvkern.scaled_addmm_(weight.grad, dy_t, x_t.T, dy_scale, TENSOR, x_scale, TENSOR, beta=0 if is_first else 1)
        if not ctx.needs_input_grad[0]:
            return None, None
        dy8, _ = nvkern.quantize(dy, "fp8_tensor", dtype=torch.float8_e5m2, scale=dy_scale)
        return nvkern.scaled_mm(dy8, w_t.T, dy_scale, TENSOR, w_scale, TENSOR), None


def bf16_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weight.bfloat16())


def predict(linear: Linear, weights: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    for weight in weights[:-1]:
        x = F.gelu(linear(x, weight))
    return linear(x, weights[-1]).float()


def train(linear: Linear, device: str, steps: int) -> list[float]:
    """The loss at each step, of a model that learns the labels of a random one. Each run has the same data."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def model(*widths: int) -> list[torch.Tensor]:
        return [normal(n, k) * (2 / k) ** 0.5 for k, n in itertools.pairwise(widths)]

    teacher = model(FEATURES, CLASSES)
    weights = [weight.requires_grad_() for weight in model(FEATURES, HIDDEN, HIDDEN, CLASSES)]
    optimizer, losses = torch.optim.Adam(weights, lr=3e-3), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(0.0)
        for _ in range(BATCHES):
            x = normal(TOKENS, FEATURES).bfloat16()
            loss = F.cross_entropy(predict(linear, weights, x), predict(bf16_linear, teacher, x).argmax(1)) / BATCHES
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    runs = [train(linear, args.device, args.steps) for linear in (Fp8Linear.apply, bf16_linear)]
    print("step  FP8 loss  bf16 loss")
    for step, (fp8, bf16) in enumerate(zip(*runs, strict=True), 1):
        if step in (1, args.steps) or step % 10 == 0:
            print(f"{step:4}  {fp8:8.4f}  {bf16:9.4f}")


if __name__ == "__main__":
    main()

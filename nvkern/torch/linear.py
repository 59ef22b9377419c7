"""`nn.Linear` over a packed weight."""

import math
from typing import Any, ClassVar, Self

import torch

from nvkern.core import checks
from nvkern.gemm.product import MAX_SIZE
from nvkern.ops.linear.linear import LINEAR, NO_LIMIT
from nvkern.torch.custom_ops import layer_call
from nvkern.torch.layer import PackedLayer, checked_dtype, half, wants_gradient, wrapped
from nvkern.torch.packed_tensor import PackedTensor, described, refuse
from nvkern.torch.parameters import loaded_weight
from nvkern.torch.rounding import FEWEST_TOKENS, rounds
from nvkern.weights.packed import PackedWeight


class Linear(PackedLayer, torch.nn.Linear):
    """`nn.Linear` with a frozen, quantised weight, on bf16 or fp16 activations. `in_features` is a multiple of 32.

    `format` and `group_size` are those of `quantize`. `dtype` is the one that `weight` shows, by default bf16, and that
    of the bias until one is loaded, by default fp32. A new layer raises until `load_state_dict` has given it its
    weight. With `fp8_activations`, which needs an `fp8_` format, it rounds its input to FP8 from 64 tokens on.
    """

    _NAMES: ClassVar = {"weight": "bias"}
    _shared: Any = None  # the `SharedInput` of a layer whose weight was joined with others
    weight: PackedTensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        format: str = "mxfp8",
        group_size: int | None = None,
        fp8_activations: bool = False,
    ) -> None:
        k = checks.integer("in_features", in_features, 1, MAX_SIZE)
        n = checks.integer("out_features", out_features, 1, MAX_SIZE)
        if k % 32:
            raise ValueError(f"in_features is {k}; use a multiple of 32")
        shown = checked_dtype(dtype)
        weight = PackedTensor.blank(described(format, group_size, (n, k), shown), shown, device)
        zeros = torch.zeros(n, dtype=dtype or torch.float32, device=device) if bias else None
        self._hold((weight,), (zeros,), fp8_activations)
        self.out_features, self.in_features = n, k

    @classmethod
    def from_packed(
        cls,
        weight: PackedWeight,
        bias: torch.Tensor | None = None,
        *,
        dtype: Any = torch.bfloat16,
        fp8_activations: bool = False,
    ) -> Self:
        """A layer over the memory of `weight` and `bias`."""
        layer = cls.__new__(cls)
        layer._hold((wrapped("weight", weight, dtype, 2),), (bias,), fp8_activations)
        layer.out_features, layer.in_features = weight.shape
        return layer

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        parameters = self._parameters  # `self.weight` would take a microsecond
        weight = loaded_weight(parameters, "weight")
        # One that is pruned or parametrised is no parameter.
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if weight is None:
            self._refuse_to_run()
        if torch.is_grad_enabled() and type(input) is not torch.fx.Proxy and wants_gradient(input, weight, bias):
            with torch.no_grad():
                result = Linear.forward(self, input)  # accelerate gives a layer a `forward` of its own
            return _Differentiable.apply(result, input, weight, bias)
        if weight.is_joined and self._shared is not None and (result := self._shared.take(self, input)) is not None:
            return result
        if input.dtype is torch.float32 or torch._C._is_any_autocast_enabled():
            input = half(input, "Linear")
        if not weight.is_joined:
            return product(input, weight, bias, self.fp8_activations)
        padding = weight.start, weight.form.whole.n - weight.stop
        padded = None if bias is None else torch.nn.functional.pad(bias, padding)
        return product(input, weight, padded, self.fp8_activations)[..., weight.start : weight.stop].contiguous()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._format_repr()}"


def product(
    x: torch.Tensor,
    weight: PackedTensor,
    bias: torch.Tensor | None,
    may_round: bool,
    activation: str | None = None,
    limit: tuple[float] = NO_LIMIT,
) -> torch.Tensor:
    """With all the rows of the weight's buffer."""
    is_rounded = may_round and rounds(math.prod(x.shape[:-1]), FEWEST_TOKENS, x.device)
    return layer_call(LINEAR, (x, weight.packed, bias, None), (*weight.options, activation, is_rounded), limit)


class _Differentiable(torch.autograd.Function):
    """Lets gradients pass, so that adapters can be trained. The dense weight exists only during the backward step."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, x: torch.Tensor, weight: PackedTensor, bias: Any) -> torch.Tensor:
        ctx.save_for_backward(weight)
        return result.clone()  # autograd would refuse writes to a view

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple:
        (weight,), (_, of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        if of_weight:
            refuse("a gradient")
        sums = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32) if of_bias else None
        return None, gradient @ weight.to(gradient.dtype) if of_x else None, None, sums

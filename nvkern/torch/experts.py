"""A layer of experts over packed weights."""

import math
from typing import Any, ClassVar, Self

import torch

from nvkern.core import checks
from nvkern.gemm.product import ACTIVATIONS, MAX_SIZE
from nvkern.ops.linear.linear import checked_limit
from nvkern.ops.moe.layer import MOE
from nvkern.ops.moe.layer_plans import STACK_OPTIONS
from nvkern.ops.moe.route import MAX_EXPERTS
from nvkern.torch.custom_ops import layer_call
from nvkern.torch.layer import PackedLayer, checked_dtype, half, wants_gradient, wrapped
from nvkern.torch.packed_tensor import PackedTensor, described, refuse
from nvkern.torch.parameters import loaded_weight
from nvkern.torch.rounding import FEWEST_TOKENS_AN_EXPERT, rounds
from nvkern.weights.packed import PackedWeight

_OWN = len(STACK_OPTIONS)


class Experts(PackedLayer):
    """`nvkern.moe` as a module, with the call and the parameters' names of transformers' experts.

    `gate_up_proj` is `[E, 2I, H]`, the gate's rows first, and `down_proj` is `[E, H, I]`. H and I are multiples of 32.
    `activation`, `clamp_limit` and `first_expert` are those of `moe`, and the rest is as in `Linear`. With
    `fp8_activations` it rounds to FP8 once an expert has 32 tokens on average.
    """

    _NAMES: ClassVar = {"gate_up_proj": "gate_up_proj_bias", "down_proj": "down_proj_bias"}
    gate_up_proj: PackedTensor
    down_proj: PackedTensor

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        format: str = "mxfp8",
        group_size: int | None = None,
        activation: str = "swiglu",
        clamp_limit: float | None = None,
        fp8_activations: bool = False,
        first_expert: int = 0,
    ) -> None:
        count, shown = checks.integer("num_experts", num_experts, 1, MAX_EXPERTS), checked_dtype(dtype)
        for name, size in ("hidden_size", hidden_size), ("intermediate_size", intermediate_size):
            if checks.integer(name, size, 1, MAX_SIZE) % 32:
                raise ValueError(f"{name} is {size}; use a multiple of 32")
        shapes = (count, 2 * intermediate_size, hidden_size), (count, hidden_size, intermediate_size)
        weights = [PackedTensor.blank(described(format, group_size, each, shown), shown, device) for each in shapes]
        zeros = [
            torch.zeros(each[:2], dtype=dtype or torch.float32, device=device) if bias else None for each in shapes
        ]
        self._hold(tuple(weights), tuple(zeros), fp8_activations)
        self._configure(activation, clamp_limit, first_expert)

    @classmethod
    def from_packed(
        cls,
        gate_up: PackedWeight,
        down: PackedWeight,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        *,
        dtype: Any = torch.bfloat16,
        activation: str = "swiglu",
        clamp_limit: float | None = None,
        fp8_activations: bool = False,
        first_expert: int = 0,
    ) -> Self:
        """A layer over the memory of the stacks and the biases."""
        weights = wrapped("gate_up", gate_up, dtype, 3), wrapped("down", down, dtype, 3)
        count, width, inner = down.shape
        if gate_up.shape != (count, 2 * inner, width):
            raise ValueError(
                f"gate_up has shape {gate_up.shape}; expected {(count, 2 * inner, width)}, to go with down's"
            )
        layer = cls.__new__(cls)
        layer._hold(weights, (gate_up_bias, down_bias), fp8_activations)
        layer._configure(activation, clamp_limit, first_expert)
        return layer

    def _configure(self, activation: str, clamp_limit: float | None, first_expert: int) -> None:
        if not isinstance(activation, str) or activation not in ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}; expected one of {', '.join(ACTIVATIONS)}")
        self.num_experts, self.hidden_size, self.intermediate_size = self.down_proj.shape
        self.activation, self.first_expert = activation, checks.integer("first_expert", first_expert, 0)
        self.clamp_limit = None if clamp_limit is None else checked_limit(clamp_limit, activation)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """`[T, H]` from `[T, H]`, and ids and weights of `[T, top_k]`. An id of no expert here adds nothing."""
        parameters, x = self._parameters, hidden_states
        gate_up, down = loaded_weight(parameters, "gate_up_proj"), loaded_weight(parameters, "down_proj")
        if gate_up is None or down is None:
            self._refuse_to_run()
        if x.dtype is torch.float32 or torch._C._is_any_autocast_enabled():
            x, top_k_weights = half(x, "Experts"), top_k_weights.float()
        try:
            biases = parameters["gate_up_proj_bias"], parameters["down_proj_bias"]
        except KeyError:  # one is pruned or parametrised
            biases = self.gate_up_proj_bias, self.down_proj_bias
        arrays = x, top_k_index, top_k_weights, gate_up, down, *biases
        # torch.compile cannot trace that backward step, which loops over the chosen experts.
        if not torch.compiler.is_compiling() and type(x) is torch.Tensor and wants_gradient(*arrays):
            result = _Differentiable.apply(self, *arrays)
        else:
            result = self._run(*arrays)
        return result if x is hidden_states else result.to(hidden_states.dtype)

    def _run(self, x: Any, ids: Any, weights: Any, gate_up: PackedTensor, down: PackedTensor, *biases: Any) -> Any:
        is_rounded = self.fp8_activations and rounds(ids.numel(), FEWEST_TOKENS_AN_EXPERT * self.num_experts, x.device)
        arrays = x, ids, weights, gate_up.packed, down.packed, *biases, None
        return layer_call(MOE, arrays, self._options(gate_up, down, is_rounded), (self.clamp_limit or math.inf,))

    def _options(self, gate_up: PackedTensor, down: PackedTensor, is_rounded: bool) -> tuple:
        return *gate_up.options[:_OWN], *down.options[:_OWN], self.activation, is_rounded, self.first_expert

    def extra_repr(self) -> str:
        sizes = ", ".join(
            f"{name}={getattr(self, name)}" for name in ("num_experts", "hidden_size", "intermediate_size")
        )
        return f"{sizes}, activation={self.activation!r}, {self._format_repr()}"


def gated(gate: torch.Tensor, up: torch.Tensor, activation: str, limit: float | None) -> torch.Tensor:
    """The activations of `linear` and `moe`, in torch's own functions."""
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu_oai":
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    return up * (torch.nn.functional.gelu(gate, approximate="tanh") if activation == "geglu" else gate * gate.sigmoid())


class _Differentiable(torch.autograd.Function):
    """Lets gradients pass, so that adapters elsewhere in the model can be trained. It computes each expert again."""

    @staticmethod
    def forward(ctx: Any, layer: Experts, *arrays: Any) -> torch.Tensor:
        ctx.layer = layer
        ctx.save_for_backward(*arrays)
        return layer._run(*arrays)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise ValueError("an input has a tangent, but nvkern has no forward-mode derivative; pass its primal")

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple:
        layer, wanted = ctx.layer, ctx.needs_input_grad[1:]
        if wanted[3] or wanted[4]:
            refuse("a gradient")
        leaves = [
            each.detach().requires_grad_() if want else each
            for each, want in zip(ctx.saved_tensors, wanted, strict=True)
        ]
        x, ids, weights, *stacks, first_bias, second_bias = leaves
        gate_up, down = (each.dequantize().to(x.dtype) for each in stacks)

        def project(rows: torch.Tensor, stack: torch.Tensor, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
            return torch.nn.functional.linear(rows, stack[expert], None if bias is None else bias[expert].to(x.dtype))

        with torch.enable_grad():
            total = torch.zeros((), device=x.device)
            for expert in range(layer.num_experts):
                tokens, slots = torch.where(ids == expert + layer.first_expert)
                gate, up = project(x[tokens], gate_up, first_bias, expert).float().chunk(2, -1)
                y = project(gated(gate, up, layer.activation, layer.clamp_limit).to(x.dtype), down, second_bias, expert)
                total = total + (y.float() * weights[tokens, slots, None] * gradient[tokens]).sum()
        found = iter(torch.autograd.grad(total, [each for each, want in zip(leaves, wanted, strict=True) if want]))
        return None, *(next(found) if want else None for want in wanted)

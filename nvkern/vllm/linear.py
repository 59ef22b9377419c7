"""vLLM's linear layers on `linear`."""

from typing import Any

import torch
from vllm.utils.torch_utils import direct_register_custom_op

from nvkern.core.dispatch import call
from nvkern.core.plan import Signature
from nvkern.ops.linear.linear import LINEAR, NO_LIMIT
from nvkern.torch import rounding
from nvkern.torch.checkpoints.layouts import Layout
from nvkern.vllm.method import Method, check_sizes, layouts_of


class LinearMethod(Method):
    activation: str | None = None

    @staticmethod
    def check(method: Any, layer: Any, layout: Layout) -> None:
        check_sizes(layer.params_dtype, layout, getattr(layer, "input_size_per_partition", layer.input_size))

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *rest: Any, **options: Any
    ) -> None:
        super().create_weights(layer, input_size_per_partition, output_partition_sizes, *rest, **options)
        self._widths = output_partition_sizes
        layer.input_size_per_partition = input_size_per_partition
        # For MLA, vLLM decodes a stock FP8 layer's weight itself, unless this says that it has been repacked.
        self.use_marlin = True

    def process_weights_after_loading(self, layer: Any) -> None:
        self._name, self.weight = self._pack(layer, "", self._widths)
        format, _, n, k, group_size, scale_dtype, _ = self.weight.options
        self._options = format, n, k, group_size, scale_dtype

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        weight, may_round = getattr(layer, self._name), self.layout.fp8_activations
        return torch.ops.vllm.nvkern_linear(x, weight, bias, *self._options, self.activation, may_round)

    def calls(self, layer: Any) -> dict[Signature, range]:
        weight, calls = getattr(layer, self._name), {}
        for rounds, counts in self._token_ranges(rounding.FEWEST_TOKENS, weight.device).items():
            x = torch.empty(counts.start, self.weight.k, dtype=layer.params_dtype, device="meta")
            for bias in None, getattr(layer, "bias", None):  # a layer may add its bias later, or on one rank
                options = *self.weight.options, self.activation, rounds
                calls[Signature(LINEAR, layouts_of(x, weight, bias, None), options)] = counts
        return calls


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    format: str,
    n: int,
    k: int,
    group_size: int | None,
    scale_dtype: str | None,
    activation: str | None,
    may_round: bool,
) -> torch.Tensor:
    """vLLM traces a model once for all token counts, so the choice of FP8 tokens has to hide in an op."""
    rounds = may_round and rounding.rounds(x.numel() // k, rounding.FEWEST_TOKENS, x.device)
    options = format, None, n, k, group_size, scale_dtype, False, activation, rounds
    return call(LINEAR, (x, weight, bias, None), options, NO_LIMIT)


def _fake_linear(x: torch.Tensor, weight: Any, bias: Any, format: str, n: int, *rest: Any) -> torch.Tensor:
    *_, activation, _ = rest
    return x.new_empty(*x.shape[:-1], n // 2 if activation else n)


direct_register_custom_op("nvkern_linear", _linear, fake_impl=_fake_linear)

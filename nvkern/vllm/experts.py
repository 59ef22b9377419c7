"""vLLM's routed experts on `moe`. vLLM routes, runs the shared experts and sums over the ranks."""

import math
from typing import Any

import torch

from nvkern.core.dispatch import call
from nvkern.core.formats import ceil_div
from nvkern.core.plan import Signature
from nvkern.ops.moe.layer import MOE
from nvkern.ops.moe.layer_plans import STACK_OPTIONS
from nvkern.ops.moe.route import MAX_EXPERTS, MAX_TOP_K
from nvkern.torch import rounding
from nvkern.torch.checkpoints.layouts import Layout
from nvkern.torch.checkpoints.plain import gate_first
from nvkern.vllm.layouts import Declined
from nvkern.vllm.method import Method, check_sizes, layouts_of

_INTERLEAVED = "swigluoai"
# vLLM's name: nvkern's, and the alpha, beta and limit that go with it
_ACTIVATIONS = {
    "silu": ("swiglu", 1.0, 0.0, math.inf),
    "gelu_tanh": ("geglu", 1.0, 0.0, math.inf),
    _INTERLEAVED: ("swiglu_oai", 1.702, 1.0, 7.0),
}


class ExpertsMethod(Method):
    is_monolithic = supports_eplb = skip_forward_padding = has_unpadded_output = False

    @staticmethod
    def check(method: Any, layer: Any, layout: Layout) -> None:
        config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
        obstacles = {
            "LoRA needs vLLM's own experts": config.is_lora_enabled,
            "expert load balancing moves vLLM's own experts": parallel.enable_eplb,
            "all-to-all dispatch needs vLLM's own experts": parallel.use_all2all_kernels,
            "the router's weights scale the experts' input": layer.apply_router_weight_on_input,
            "shared experts lie among the routed ones": layer.expert_map_manager.num_fused_shared_experts,
            f"more than {MAX_EXPERTS} experts a rank": layer.local_num_experts > MAX_EXPERTS,
            f"more than {MAX_TOP_K} experts a token": layer.top_k > MAX_TOP_K,
        }
        if reason := next(filter(obstacles.get, obstacles), None):
            raise Declined(reason)
        _activation(layer)
        _first_expert(layer)
        sizes = config.hidden_dim, config.intermediate_size_per_partition
        padded = method.maybe_roundup_sizes(*sizes, config.in_dtype, parallel)
        check_sizes(config.in_dtype, layout, *padded)

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        super().create_weights(layer, *arguments, **options)
        self._first_expert = _first_expert(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        interleaved = layer.activation.value == _INTERLEAVED
        widths = [layer.intermediate_size_per_partition] * 2
        gate_up, self.weight = self._pack(layer, "w13_", widths, interleaved)
        down, down_weight = self._pack(layer, "w2_", [layer.hidden_size])
        for name in "w13_bias", "w2_bias":
            # GPTQ's method makes biases whether or not the model has any.
            if not hasattr(layer, name) or not (layer.moe_config.has_bias or name in layer._loaded_expert_biases):
                layer.register_parameter(name, None)
        if interleaved and (bias := layer.w13_bias) is not None:
            bias.data = gate_first(bias.data)
        activation, limit = _activation(layer)
        self._names, self._scalars = (gate_up, down, "w13_bias", "w2_bias"), (limit,)
        own = len(STACK_OPTIONS)
        self._options = (*self.weight.options[:own], *down_weight.options[:own], activation)
        self._fewest_rounded = ceil_div(rounding.FEWEST_TOKENS_AN_EXPERT * layer.global_num_experts, layer.top_k)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: Any,
    ) -> torch.Tensor:
        """It runs inside an op of vLLM's, and so is never traced. vLLM has run the shared experts."""
        rounds = self.layout.fp8_activations and rounding.rounds(len(x), self._fewest_rounded, x.device)
        arrays = x, topk_ids, topk_weights, *map(layer._parameters.get, self._names), None
        return call(MOE, arrays, (*self._options, rounds, self._first_expert), self._scalars)

    def calls(self, layer: Any) -> dict[Signature, range]:
        weights, calls = list(map(layer._parameters.get, self._names)), {}
        columns = (self.weight.k, layer.moe_config.in_dtype), (layer.top_k, torch.int32), (layer.top_k, torch.float32)
        for rounds, counts in self._token_ranges(self._fewest_rounded, weights[0].device).items():
            tokens = (torch.empty(counts.start, width, dtype=dtype, device="meta") for width, dtype in columns)
            options = *self._options, rounds, self._first_expert
            calls[Signature(MOE, layouts_of(*tokens, *weights, None), options)] = counts
        return calls


def _activation(layer: Any) -> tuple[str, float]:
    """nvkern's name for it, and its limit."""
    if (stock := layer.activation.value) not in _ACTIVATIONS:
        raise Declined(f"the activation {stock}")
    name, alpha, beta, limit = _ACTIVATIONS[stock]
    if layer.swiglu_alpha not in (None, alpha) or layer.swiglu_beta not in (None, beta):
        raise Declined(f"the activation {stock} with alpha {layer.swiglu_alpha} and beta {layer.swiglu_beta}")
    if stock != "silu" and layer.swiglu_limit not in (None, limit):  # vLLM's own kernels disagree on what that does
        raise Declined(f"the activation {stock} with the limit {layer.swiglu_limit}")
    return name, layer.swiglu_limit or limit


def _first_expert(layer: Any) -> int:
    if layer.expert_map_manager.expert_map is None:
        return 0
    local_ids, count = layer.expert_map_manager.expert_map.tolist(), layer.local_num_experts
    if not count or local_ids[(first := local_ids.index(0)) : first + count] != list(range(count)):
        raise Declined("a rank's experts are not adjacent")
    return first

"""What torch's `FlopCounterMode` counts for a call: as for torch's own ops, two for each term of a matrix product."""

from collections.abc import Callable

import torch

from nvkern.core.plan import Arguments

_TWO_A_BYTE = (torch.float4_e2m1fn_x2, torch.uint8)


def _product(a: torch.Tensor, out: torch.Tensor) -> int:
    return 2 * out.numel() * a.shape[-1] * (2 if a.dtype in _TWO_A_BYTE else 1)


def _experts(a: Arguments) -> int:
    """Ids are not read, so one that names no expert here counts too. The down projection is half of gate and up."""
    return 3 * a.expert_ids.numel() * a.x.shape[-1] * (a.gate_up_n or a.gate_up.shape[1])


def _projection(streams: torch.Tensor, fn: torch.Tensor) -> int:
    return 2 * streams.numel() * fn.shape[0]


def _mix(streams: torch.Tensor) -> int:
    return 2 * streams.numel() * streams.shape[-2]


# By op. Each takes the call's arrays, options and outputs.
FLOPS: dict[str, Callable[[Arguments], int]] = {
    "linear": lambda a: _product(a.x, a.out) * (2 if a.activation else 1),
    "mxfp8_linear": lambda a: _product(a.input, a.out),
    "scaled_mm": lambda a: _product(a.mat_a, a.out),
    "scaled_addmm": lambda a: _product(a.mat1, a.out),
    "tgv_gemm": lambda a: _product(a.a, a.out),
    "grouped_mm": lambda a: _product(a.mat_a, a.out),
    "scaled_grouped_mm": lambda a: _product(a.mat_a, a.out),
    "moe": _experts,
    "mhc_pre": lambda a: _projection(a.residual, a.fn),
    "mhc_post": lambda a: _mix(a.residual),
    "mhc_fused_post_pre": lambda a: _mix(a.residual) + _projection(a.residual, a.fn),
    "hc_head": lambda a: _projection(a.hidden_states, a.hc_fn),
}

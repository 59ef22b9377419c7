"""The RMSNorm that most of transformers' models write out in eight launches, in one, which rounds only its result.

Where a gradient is wanted it takes two, with the roundings of the model's own.
"""

import torch

from nvkern.torch.fusion import reading
from nvkern.torch.fusion.fused import Fused
from nvkern.torch.layer import wants_gradient

_WIDE = "x.to(torch.float32)"
_NORMED = f"{_WIDE} * torch.rsqrt({_WIDE}.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)"


class RmsNorm(Fused):
    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        x = hidden_states
        if self._steps_aside(x):
            return super().forward(x)
        # Only CUDA has the one kernel, and a compiler fuses the steps with their neighbours.
        if torch.compiler.is_compiling() or not x.is_cuda or x.dtype is torch.float64 or torch.is_autocast_enabled():
            return super().forward(x)
        weight, size = self.weight, x.shape[-1:]
        if weight.dtype is x.dtype and weight.shape == size and not wants_gradient(x, weight):
            return torch.rms_norm(x, size, weight, self.variance_epsilon)
        return weight * torch.rms_norm(x, size, None, self.variance_epsilon)


def fuse(module: torch.nn.Module) -> bool:
    if "variance_epsilon" not in vars(module) or not reading.takes_one_argument(forward := type(module).forward):
        return False
    is_known = reading.formula(forward) == f"self.weight * ({_NORMED}).to(x.dtype)"
    return is_known and "hidden_states" in forward.__code__.co_varnames[1:2] and RmsNorm.adopt(module)

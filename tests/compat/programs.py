"""A user's code, which the stored files name. Nothing here may be renamed, and the kernel's text may not change."""

import torch

import nvkern
import nvkern.torch

DOUBLE = nvkern.Kernel("__global__ void twice(float* x) { x[threadIdx.x] *= 2; }", "twice")


class GatedMlp(torch.nn.Module):
    def __init__(self, gate_proj, up_proj, down_proj):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj, self.act_fn = gate_proj, up_proj, down_proj, torch.nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Block(torch.nn.Module):
    def __init__(self, device=None):
        super().__init__()
        linear, placed = nvkern.torch.Linear, {"device": device, "dtype": torch.bfloat16}
        gate, up = (linear(64, 32, bias=False, format="uint4", group_size=32, **placed) for _ in range(2))
        self.mlp = GatedMlp(gate, up, linear(32, 64, format="nvfp4", **placed))
        self.rounding = linear(64, 64, format="fp8_128x128", fp8_activations=True, **placed)
        options = {"activation": "swiglu_oai", "clamp_limit": 7.0, "first_expert": 1}
        self.experts = nvkern.torch.Experts(3, 64, 32, bias=True, format="mxfp4", **placed, **options)

    def forward(self, x, ids, weights):
        return {"mlp": self.mlp(x), "rounding": self.rounding(x), "experts": self.experts(x, ids, weights)}

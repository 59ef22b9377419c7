"""DeepSeek-V4's hyper-connections through the mHC ops."""

from typing import Any, NamedTuple

import torch

from nvkern.ops.mhc.mhc_checks import LOGITS, STREAMS, VECTOR
from nvkern.ops.mhc.mhc_post import mhc_post
from nvkern.ops.mhc.mhc_project import hc_head, mhc_pre
from nvkern.torch.fusion import reading
from nvkern.torch.fusion.fused import (
    Fused,
    drawn,
    is_of_transformers,
    is_plain,
    kinds_of_children,
    may_skip,
    stand_in,
)

_TRIAL_WIDTH = 64
# What transformers' releases pass to the attention. Either way it gets the layer's keywords, but for `input_ids`.
_ATTENTION_ARGUMENTS = (
    "{}, **kwargs",
    "hidden_states={}, attention_mask=attention_mask, position_ids=position_ids, cache=cache, "
    "position_embeddings=position_embeddings, **kwargs",
)


class Mixing(NamedTuple):
    epsilon: str  # the name that its norm has for it
    children: tuple  # with their kinds


def _suits(module: Fused, streams: torch.Tensor, *tensors: torch.Tensor) -> bool:
    if module._steps_aside(streams):
        return False
    is_shaped = streams.ndim == 4 and streams.shape[2] == STREAMS and streams.shape[3] % VECTOR == 0
    return is_shaped and streams.dtype is torch.bfloat16 and is_plain(streams, *tensors)


class HyperConnection(Fused):
    _fusion: Mixing

    def forward(self, hidden_streams: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = self.fn, self.scale, self.base
        if not (_suits(self, hidden_streams, *tensors) and may_skip(self, self._fusion.children)):
            return super().forward(hidden_streams)
        epsilons = getattr(self.input_norm, self._fusion.epsilon), self.hc_eps, self.hc_eps
        fn, scale, base = (each.float() for each in tensors)
        post, comb, collapsed = mhc_pre(hidden_streams, fn, scale, base, *epsilons, 2.0, self.hc_sinkhorn_iters)
        return post.squeeze(-1), comb, collapsed


class HyperHead(Fused):
    _fusion: Mixing

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tensors = self.hc_fn, self.hc_scale, self.hc_base
        if not (_suits(self, x, *tensors) and may_skip(self, self._fusion.children)):
            return super().forward(x)
        fn, scale, base = (each.float() for each in tensors)
        return hc_head(x, fn, scale, base, getattr(self.input_norm, self._fusion.epsilon), self.eps)


class DecoderLayer(Fused):
    """The mix that follows a sublayer is no module, but a line of the layer's own `forward`."""

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args or torch.is_grad_enabled() or "position_embeddings" not in kwargs or not _suits(self, hidden_states):
            return super().forward(hidden_states, *args, **kwargs)
        input_ids = kwargs.pop("input_ids", None)
        post, comb, x = self.attn_hc(hidden_states)
        x = self.self_attn(self.input_layernorm(x), **{"attention_mask": None, "position_ids": None, **kwargs})[0]
        hidden_states = mhc_post(x, hidden_states, post, comb)
        post, comb, x = self.ffn_hc(hidden_states)
        x = self.mlp(self.post_attention_layernorm(x), input_ids=input_ids)
        return mhc_post(x, hidden_states, post, comb)


def _layer_formula(attention_arguments: str) -> str:
    def mixed(mixes: str, output: str, residual: str) -> str:
        added = f"{mixes}[0].to(x.dtype).unsqueeze(-1) * {output}.unsqueeze(-2)"
        return f"{added} + torch.matmul({mixes}[1].to(x.dtype).transpose(-1, -2), {residual})"

    attention = f"self.self_attn({attention_arguments.format('self.input_layernorm(self.attn_hc(x)[2])')})[0]"
    middle = mixed("self.attn_hc(x)", attention, "x")
    mlp = f"self.mlp(self.post_attention_layernorm(self.ffn_hc({middle})[2]), input_ids=input_ids)"
    return mixed(f"self.ffn_hc({middle})", mlp, middle)


def fuse(module: Any) -> bool:
    name = type(module).__name__
    if not name.startswith("DeepseekV4"):
        return False
    if name.endswith("HyperConnection"):
        return _adopt_after_trial(module, HyperConnection, LOGITS, ("fn", "base", "scale"))
    if name.endswith("HyperHead"):
        return _adopt_after_trial(module, HyperHead, STREAMS, ("hc_fn", "hc_base", "hc_scale"))
    is_known = reading.formula(type(module).forward) in map(_layer_formula, _ATTENTION_ARGUMENTS)
    return is_known and DecoderLayer.adopt(module)


def _adopt_after_trial(module: Any, fused: type[Fused], logits: int, names: tuple[str, str, str]) -> bool:
    """On the host, with tokens both far above the norm's epsilon and near it."""
    if not is_of_transformers(module) or module.state_dict().keys() != set(names):
        return False
    if module.hc_mult != STREAMS or not may_skip(module, children := kinds_of_children(module)):
        return False
    if (projection := getattr(module, names[0])).data_ptr() % 16:  # a tensor mapped from a file may start anywhere
        projection.data = projection.data.clone()
    mixing = Mixing("eps" if hasattr(module.input_norm, "eps") else "variance_epsilon", children)
    fn, scale = drawn(0, logits, STREAMS * _TRIAL_WIDTH) / 16, drawn(1, len(getattr(module, names[2]))).abs() + 0.5
    tensors = dict(zip(names, (fn, drawn(2, logits), scale), strict=True))
    theirs, ours = stand_in(module, **tensors), stand_in(module, **tensors)
    fused.adopt(ours, mixing)
    x = drawn(3, 2, 4, STREAMS, _TRIAL_WIDTH)
    x = torch.stack([x[0], x[1] * getattr(module.input_norm, mixing.epsilon) ** 0.5]).bfloat16()
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            pairs = [each if isinstance(each, tuple) else (each,) for each in (ours(x), theirs(x))]
    except ValueError:  # an epsilon or a count that the op refuses
        return False
    for got, wanted in zip(*pairs, strict=True):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return False
        allowed = (2**-7 if got.dtype is torch.bfloat16 else 2**-12) * wanted.float().flatten(1).norm(dim=1)
        if not ((got - wanted).float().flatten(1).norm(dim=1) <= allowed).all():
            return False
    return fused.adopt(module, mixing)

"""mhc_pre, mhc_fused_post_pre and hc_head: the ops that project the residual themselves.

A two-pass plan reads the residual twice: one launch leaves the projection's partial sums in scratch, and a second mixes
and collapses from there. mhc_one_pass.py has the plans that read it once.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nvkern.core import checks, sampling
from nvkern.core.dispatch import call
from nvkern.core.formats import DType, ceil_div
from nvkern.core.plan import CONTIGUOUS, Arguments, Op, Option, Plan, Sample
from nvkern.core.sampling import blank, by_array
from nvkern.core.token_axes import MATRIX_A_TOKEN
from nvkern.interop.view import Layout
from nvkern.ops.mhc import mhc_one_pass
from nvkern.ops.mhc.mhc_checks import (
    DENSE,
    LOGITS,
    MAX_SINKHORN_REPEAT,
    MIX_OUTPUTS,
    MIX_RULES,
    MIX_SCALARS,
    SAMPLE_SIZES,
    STREAMS,
    TOKEN_ROWS,
    TOKEN_STREAMS,
    blank_residual,
    blank_scale_and_base,
    check_post_inputs,
    check_residual,
    epsilon,
    mix_outputs,
    mix_scalars,
    require,
    sinkhorn_rounds,
    tokens_and_hidden,
)
from nvkern.ops.mhc.mhc_mix import COLLAPSE_KERNEL, NORM_KERNEL, Mix
from nvkern.ops.mhc.mhc_post import POST, blank_post_inputs, post_params
from nvkern.reference import mhc_ops as reference
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import Address
from nvkern.runtime.sources import Variant, variant


def mhc_pre(
    residual: Any,
    fn: Any,
    hc_scale: Any,
    hc_base: Any,
    rms_eps: float = 1e-6,
    mhc_pre_eps: float = 1e-6,
    mhc_sinkhorn_eps: float = 1e-6,
    mhc_post_mult_value: float = 1.0,
    sinkhorn_repeat: int = 20,
    backend: str = "auto",
    *,
    norm_weight: Any = None,
    norm_eps: float = 1e-5,
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> tuple[Any, Any, Any]:
    """`mhc_pre_big_fuse` with its projection: `dot_mix = fn @ r`, `sqrsum = r @ r` and `k = 4 * H`.

    `r` is a token's residual, flattened. `fn` is fp32 `[24, 4 * H]`, row-major; 16 bits of each weight count.
    With a bf16 `norm_weight` `[H]`, `layer_input` goes through an RMSNorm: `s` becomes
    `bf16(s) * norm_weight / sqrt(mean(s ** 2) + norm_eps)`. `backend` is accepted for compatibility.
    """
    if not isinstance(backend, str):
        raise ValueError(f"backend is {backend!r}; expected a string, such as 'auto'")
    options = (sinkhorn_rounds(sinkhorn_repeat),)
    scalars = (*mix_scalars(rms_eps, mhc_pre_eps, mhc_sinkhorn_eps, mhc_post_mult_value), epsilon("norm_eps", norm_eps))
    return call(
        PRE,
        arrays=(residual, fn, hc_scale, hc_base, norm_weight),
        options=options,
        scalars=scalars,
        out=out,
        pdl=pdl,
        stream=stream,
    )


def mhc_fused_post_pre(
    x: Any,
    residual: Any,
    post_layer_mix: Any,
    comb_res_mix: Any,
    fn: Any,
    hc_scale: Any,
    hc_base: Any,
    norm_weight: Any,
    rms_eps: float = 1e-5,
    hc_pre_eps: float = 1e-6,
    hc_sinkhorn_eps: float = 1e-6,
    hc_post_mult_value: float = 2.0,
    sinkhorn_repeat: int = 20,
    norm_eps: float = 1e-5,
    out: Any = None,
    fallback: bool = True,
    *,
    pdl: bool | None = None,
    stream: Any = None,
) -> tuple[Any, Any, Any, Any]:
    """`mhc_post`, then `mhc_pre` of its bf16 result. Returns `(residual, post_mix, comb_mix, layer_input)`.

    The defaults of `rms_eps` and `hc_post_mult_value` differ from `mhc_pre`'s. `norm_weight=None` leaves out the
    RMSNorm. `out[0]` may be `residual`, and the mixes in `out` may also be `[..., 4]` and `[..., 16]`. `fallback` is
    accepted for compatibility: every supported GPU runs this op.
    """
    checks.flag("fallback", fallback)
    arrays = (x, residual, post_layer_mix, comb_res_mix, fn, hc_scale, hc_base, norm_weight)
    scalars = (
        epsilon("rms_eps", rms_eps),
        epsilon("hc_pre_eps", hc_pre_eps),
        epsilon("hc_sinkhorn_eps", hc_sinkhorn_eps),
        checks.real("hc_post_mult_value", hc_post_mult_value),
        epsilon("norm_eps", norm_eps),
    )
    return call(
        POST_PRE,
        arrays=arrays,
        options=(sinkhorn_rounds(sinkhorn_repeat),),
        scalars=scalars,
        out=out,
        pdl=pdl,
        stream=stream,
    )


def hc_head(
    hidden_states: Any,
    hc_fn: Any,
    hc_scale: Any,
    hc_base: Any,
    rms_norm_eps: float,
    hc_eps: float,
    *,
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> Any:
    """The model's last collapse of the streams: `mhc_pre`'s `layer_input` alone, as bf16 `[..., H]`.

    `hidden_states` is bf16 `[..., 4, H]`. `hc_fn` `[4, 4 * H]`, `hc_scale` `[1]` and `hc_base` `[4]` are fp32.
    """
    scalars = (epsilon("rms_norm_eps", rms_norm_eps), epsilon("hc_eps", hc_eps))
    return call(
        HEAD, arrays=(hidden_states, hc_fn, hc_scale, hc_base), scalars=scalars, out=out, pdl=pdl, stream=stream
    )


def _check_weights(a: Arguments, fn_name: str, hidden: int, logits: int, scales: int) -> None:
    fn = getattr(a, fn_name)
    require(fn_name, fn, DType.FP32, (logits, STREAMS * hidden))
    if not TOKEN_ROWS.fits(fn):
        raise ValueError(
            f"{fn_name} has strides {fn.strides} and {fn.alignment}-byte alignment; it must be {TOKEN_ROWS}"
        )
    require("hc_scale", a.hc_scale, DType.FP32, (scales,))
    require("hc_base", a.hc_base, DType.FP32, (logits,))


def _infer_pre(a: Arguments) -> list[Layout]:
    checks.within("sinkhorn_repeat", a.sinkhorn_repeat, 1, MAX_SINKHORN_REPEAT)
    leading, hidden = check_residual("residual", a.residual)
    _check_weights(a, "fn", hidden, LOGITS, 3)
    if a.norm_weight is not None:
        require("norm_weight", a.norm_weight, DType.BF16, (hidden,))
    return mix_outputs(leading, hidden)


def _infer_post_pre(a: Arguments) -> list[Layout]:
    check_post_inputs(a, *check_residual("residual", a.residual))
    return [Layout.dense(a.residual.shape, DType.BF16), *_infer_pre(a)]


def _infer_head(a: Arguments) -> list[Layout]:
    leading, hidden = check_residual("hidden_states", a.hidden_states)
    _check_weights(a, "hc_fn", hidden, STREAMS, 1)
    return [Layout.dense((*leading, hidden), DType.BF16)]


_THREADS = 256


class _Tiling(NamedTuple):
    """The template arguments of mhc/project.cu, and the sizes that follow from them there."""

    columns: int  # of a split: 128 or 256. It sets the order of the sums
    post: bool

    @property
    def tile_tokens(self) -> int:
        return _THREADS * 8 // self.columns

    @property
    def kernel(self) -> Variant:
        return variant("mhc/project.cu", "mhc_project", *self)

    @property
    def stage_bytes(self) -> int:
        return self.tile_tokens * (10 * self.columns + 96 if self.post else 8 * self.columns + 32)

    def shared_bytes(self, tiles_per_block: int) -> int:
        sums_bytes = 2 * _THREADS // 32 * (LOGITS + 4) * 4
        stages = 3 if self.columns == 128 else 4
        return self.tile_tokens * sums_bytes + min(stages, tiles_per_block) * self.stage_bytes


class _Projection(NamedTuple):
    """An op's projection, by the names of its arrays."""

    residual: str
    fn: str
    post: bool = False

    def choose(self, a: Arguments, gpu: Gpu) -> Iterator[Plan]:
        tokens, hidden = tokens_and_hidden(getattr(a, self.residual))
        two_pass, one_pass = self._two_pass_plans(a, gpu), self._one_pass_plans(a, gpu)
        if mhc_one_pass.is_faster(tokens, hidden, self.post):
            return itertools.chain(one_pass, two_pass)
        return itertools.chain(two_pass, one_pass)

    def variants(self, gpu: Gpu, norms: tuple[bool, ...] = (False, True)) -> list[Variant]:
        projections = [_Tiling(columns, self.post).kernel for columns in (128, 256)]
        mixes = [NORM_KERNEL if norm else COLLAPSE_KERNEL for norm in norms]
        return projections + mixes + mhc_one_pass.variants(gpu, self.post, norms)

    def _two_pass_plans(self, a: Arguments, gpu: Gpu) -> Iterator[Plan]:
        tokens, hidden = tokens_and_hidden(getattr(a, self.residual))
        # Splits of 128 columns put more SMs on fn and reread less of it. Those of 256 leave half as many partial sums.
        blocks_of_128 = 2 if ceil_div(hidden, 128) * 3 > gpu.sms else 1
        default = (128, blocks_of_128) if tokens * hidden <= 4096 * gpu.sms else (256, 1)
        choices = [(256, 1)] if a.batch_invariant else [default, (128, 1), (128, 2), (256, 1)]
        for columns, blocks_per_sm in dict.fromkeys(choices):
            tiling = _Tiling(columns, self.post)
            mix = self._mix(a, tiling)
            for threads in mix.block_limits[:2]:
                launches = [self._launch(a, gpu, tiling, blocks_per_sm), mix.launch(gpu, threads)]
                config = {"columns": columns, "blocks_per_sm": blocks_per_sm, "threads": threads}
                yield Plan(config, launches, mix.partial_sums)

    def _one_pass_plans(self, a: Arguments, gpu: Gpu) -> Iterator[Plan]:
        tiling = _Tiling(mhc_one_pass.COLUMNS, self.post)
        yield from mhc_one_pass.plans(self._launch(a, gpu, tiling, 1), self._mix(a, tiling), tiling.stage_bytes, gpu)

    def _mix(self, a: Arguments, tiling: _Tiling) -> Mix:
        logits, k = getattr(a, self.fn).shape
        residual, splits = "new_residual" if self.post else self.residual, ceil_div(k // STREAMS, tiling.columns)
        norm = getattr(a, "norm_weight", None) is not None
        return Mix(a, residual, "hc_scale", "hc_base", k, splits, logits, norm=norm, projected=True)

    def _launch(self, a: Arguments, gpu: Gpu, tiling: _Tiling, blocks_per_sm: int) -> Launch:
        residual, fn = getattr(a, self.residual), getattr(a, self.fn)
        tokens, hidden = tokens_and_hidden(residual)
        splits, tiles = ceil_div(hidden, tiling.columns), ceil_div(tokens, tiling.tile_tokens)
        tiles_per_block = ceil_div(tiles, max(blocks_per_sm * gpu.sms // splits, 1))
        params = {
            "residual": Address(self.residual),
            "fn": Address(self.fn),
            "dot_mix": Address("dot_mix"),
            "sqrsum": Address("sqrsum"),
            "residual_stride": residual.row_stride(2),
            "fn_stride": fn.row_stride(),
            "tokens": tokens,
            "hidden": hidden,
            "logits": fn.shape[0],
        } | (post_params(a) if self.post else {})
        grid = (splits, ceil_div(tiles, tiles_per_block), 1)
        return Launch(tiling.kernel, grid, _THREADS, {"projection": params}, tiling.shared_bytes(tiles_per_block))


def _pre_reference(a: Arguments, residual: np.ndarray) -> list[np.ndarray]:
    return reference.mix(a, reference.projected_logits(a, residual, a.fn), residual, a.norm_weight)


def _post_pre_reference(a: Arguments) -> list[np.ndarray]:
    residual = reference.post(a.x, a.residual, a.post_layer_mix, a.comb_res_mix)
    return [residual, *_pre_reference(a, residual)]


def _sample_pre(format: str, tokens: int, hidden: int) -> None:
    mhc_pre(blank_residual(tokens, hidden), blank(DType.FP32, LOGITS, STREAMS * hidden), *blank_scale_and_base())


def _sample_post_pre(format: str, tokens: int, hidden: int) -> None:
    weights = blank(DType.FP32, LOGITS, STREAMS * hidden), *blank_scale_and_base(), blank(DType.BF16, hidden)
    mhc_fused_post_pre(*blank_post_inputs(tokens, hidden), *weights)


def _sample_head(format: str, tokens: int, hidden: int) -> None:
    weights = blank(DType.FP32, STREAMS, STREAMS * hidden), blank(DType.FP32, 1), blank(DType.FP32, STREAMS)
    hc_head(blank_residual(tokens, hidden), *weights, 1e-6, 1e-6)


_PLAIN = _Projection("residual", "fn")
_AFTER_POST = _Projection("residual", "fn", post=True)
_FINAL = _Projection("hidden_states", "hc_fn")
_RULES = {"residual": TOKEN_STREAMS, "hc_scale": CONTIGUOUS, "hc_base": CONTIGUOUS, "norm_weight": DENSE} | MIX_RULES
_SMALL_WEIGHTS = sampling.normal(0.01)  # larger ones would saturate the sigmoids

PRE = Op(
    name="mhc_pre",
    arrays=("residual", "fn", "hc_scale", "hc_base", "norm_weight"),
    outputs=MIX_OUTPUTS,
    infer=_infer_pre,
    choose=_PLAIN.choose,
    reference=lambda a: _pre_reference(a, a.residual),
    variants=_PLAIN.variants,
    optional=("norm_weight",),
    options={"sinkhorn_repeat": Option(int)},
    scalars=(*MIX_SCALARS, "norm_eps"),
    rules=_RULES,
    token_axes={"residual": MATRIX_A_TOKEN},
    operands=by_array(fn=_SMALL_WEIGHTS, hc_scale=sampling.scales),
    sample=Sample(_sample_pre, SAMPLE_SIZES),
)

POST_PRE = Op(
    name="mhc_fused_post_pre",
    arrays=("x", "residual", "post_layer_mix", "comb_res_mix", "fn", "hc_scale", "hc_base", "norm_weight"),
    outputs=("new_residual", *MIX_OUTPUTS),
    infer=_infer_post_pre,
    choose=_AFTER_POST.choose,
    reference=_post_pre_reference,
    variants=_AFTER_POST.variants,
    optional=("norm_weight",),
    options={"sinkhorn_repeat": Option(int)},
    scalars=(*MIX_SCALARS, "norm_eps"),
    rules=_RULES | {"x": TOKEN_ROWS, "post_layer_mix": DENSE, "comb_res_mix": DENSE, "new_residual": TOKEN_STREAMS},
    in_place={"new_residual": "residual"},
    token_axes=POST.token_axes,
    operands=by_array(fn=_SMALL_WEIGHTS, hc_scale=sampling.scales),
    sample=Sample(_sample_post_pre, SAMPLE_SIZES),
)

HEAD = Op(
    name="hc_head",
    arrays=("hidden_states", "hc_fn", "hc_scale", "hc_base"),
    outputs=("layer_input",),
    infer=_infer_head,
    choose=_FINAL.choose,
    reference=lambda a: [reference.head(a)],
    variants=lambda gpu: _FINAL.variants(gpu, norms=(False,)),
    scalars=("rms_eps", "pre_eps"),
    rules={"hidden_states": TOKEN_STREAMS, "hc_scale": CONTIGUOUS, "hc_base": CONTIGUOUS, "layer_input": TOKEN_ROWS},
    token_axes={"hidden_states": MATRIX_A_TOKEN},
    operands=by_array(hc_fn=_SMALL_WEIGHTS, hc_scale=sampling.scales),
    sample=Sample(_sample_head, SAMPLE_SIZES),
)

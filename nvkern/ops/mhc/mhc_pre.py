"""mhc_pre_big_fuse and its prenorm form: the mixes and a layer's input, from a projection that the caller has made."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nvkern.core import checks, sampling, token_axes
from nvkern.core.dispatch import call
from nvkern.core.formats import DType
from nvkern.core.plan import CONTIGUOUS, Arguments, Op, Option, Plan, Sample
from nvkern.core.sampling import blank, by_array
from nvkern.core.token_axes import MATRIX_A_TOKEN, Resize, each_token
from nvkern.interop.view import Layout
from nvkern.ops.mhc.mhc_checks import (
    DENSE,
    LOGITS,
    MAX_SINKHORN_REPEAT,
    MIX_OUTPUTS,
    MIX_RULES,
    MIX_SCALARS,
    SAMPLE_SIZES,
    STREAMS,
    TOKEN_STREAMS,
    blank_residual,
    blank_scale_and_base,
    check_residual,
    mix_outputs,
    mix_scalars,
    require,
    sinkhorn_rounds,
)
from nvkern.ops.mhc.mhc_mix import COLLAPSE_KERNEL, PRENORM_KERNEL, Mix
from nvkern.reference import mhc_ops as reference
from nvkern.runtime.gpu import Gpu


def mhc_pre_big_fuse(
    dot_mix: Any,
    sqrsum: Any,
    residual: Any,
    mhc_scale: Any,
    mhc_base: Any,
    k: int,
    rms_eps: float = 1e-6,
    mhc_pre_eps: float = 1e-6,
    mhc_sinkhorn_eps: float = 1e-6,
    mhc_post_mult_value: float = 1.0,
    sinkhorn_repeat: int = 20,
    num_splits: int = 1,
    block_size: int = 0,
    *,
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> tuple[Any, Any, Any]:
    """Returns `(post_mix, comb_mix, layer_input)`: fp32 `[..., 4, 1]`, fp32 `[..., 4, 4]` and bf16 `[..., H]`.

    A token's 24 logits are `z = dot_mix / sqrt(sqrsum / k + rms_eps) * scale + mhc_base`, where `scale` is
    `mhc_scale[0]` for the first four, `mhc_scale[1]` for the next four and `mhc_scale[2]` for the rest.

    - `layer_input` is the sum of the four streams of `residual`, weighted by `sigmoid(z[:4]) + mhc_pre_eps`.
    - `post_mix` is `sigmoid(z[4:8]) * mhc_post_mult_value`. DeepSeek-V4 needs 2.0 there.
    - `comb_mix` is the softmax of each row of `z[8:]` as a 4 x 4 matrix, after `sinkhorn_repeat` Sinkhorn rounds.

    `residual` is bf16 `[..., 4, H]`, with H a multiple of 8. The rest is fp32: `dot_mix` `[..., 24]`, `sqrsum` `[...]`,
    `mhc_scale` `[3]` and `mhc_base` `[24]`. With `num_splits` above 1, `dot_mix` and `sqrsum` have a leading axis of
    that length, which is summed. `block_size` is accepted for compatibility; the plan picks its own. A token's results
    do not depend on the batch around it. In `out`, the two mixes may also be `[..., 4]` and `[..., 16]`.
    """
    checks.integer("block_size", block_size, 0)
    options = (
        sinkhorn_rounds(sinkhorn_repeat),
        checks.integer("k", k, 1),
        checks.integer("num_splits", num_splits, 1),
    )
    scalars = mix_scalars(rms_eps, mhc_pre_eps, mhc_sinkhorn_eps, mhc_post_mult_value)
    return call(
        BIG_FUSE,
        arrays=(dot_mix, sqrsum, residual, mhc_scale, mhc_base),
        options=options,
        scalars=scalars,
        out=out,
        pdl=pdl,
        stream=stream,
    )


def mhc_pre_big_fuse_with_prenorm(
    dot_mix: Any,
    residual: Any,
    mhc_scale: Any,
    mhc_base: Any,
    rms_eps: float = 1e-6,
    mhc_pre_eps: float = 1e-6,
    mhc_sinkhorn_eps: float = 1e-6,
    mhc_post_mult_value: float = 1.0,
    sinkhorn_repeat: int = 20,
    block_size: int = 0,
    *,
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> tuple[Any, Any, Any]:
    """`mhc_pre_big_fuse` with `sqrsum` taken from `residual`, and `k = 4 * H`.

    `dot_mix` is `[..., 24]` or `[1, ..., 24]`. The residual is read once, up to H = 16384.
    """
    checks.integer("block_size", block_size, 0)
    options = (sinkhorn_rounds(sinkhorn_repeat),)
    scalars = mix_scalars(rms_eps, mhc_pre_eps, mhc_sinkhorn_eps, mhc_post_mult_value)
    return call(
        PRENORM,
        arrays=(dot_mix, residual, mhc_scale, mhc_base),
        options=options,
        scalars=scalars,
        out=out,
        pdl=pdl,
        stream=stream,
    )


def _check_sums(name: str, sums: Layout, shape: tuple[int, ...], splits: int) -> None:
    require(name, sums, DType.FP32, *([shape] if splits == 1 else []), (splits, *shape))


def _infer_big_fuse(a: Arguments) -> list[Layout]:
    checks.within("k", a.k, 1)
    leading, hidden = check_residual("residual", a.residual)
    if len(a.dot_mix.shape) == len(leading) + 2 and a.dot_mix.shape[0] != a.num_splits:
        raise ValueError(
            f"dot_mix has shape {a.dot_mix.shape}, and num_splits is {a.num_splits}; it must equal the leading axis"
        )
    outputs = _infer(a, leading, hidden, a.num_splits)
    _check_sums("sqrsum", a.sqrsum, leading, a.num_splits)
    return outputs


def _infer(a: Arguments, leading: tuple[int, ...], hidden: int, splits: int = 1) -> list[Layout]:
    checks.within("sinkhorn_repeat", a.sinkhorn_repeat, 1, MAX_SINKHORN_REPEAT)
    _check_sums("dot_mix", a.dot_mix, (*leading, LOGITS), splits)
    require("mhc_scale", a.mhc_scale, DType.FP32, (3,))
    require("mhc_base", a.mhc_base, DType.FP32, (LOGITS,))
    return mix_outputs(leading, hidden)


def _choose(a: Arguments, gpu: Gpu, **kind: Any) -> Iterator[Plan]:
    mix = Mix(a, "residual", "mhc_scale", "mhc_base", **kind)
    return (Plan({"threads": threads}, [mix.launch(gpu, threads)]) for threads in mix.block_limits)


def _reference(a: Arguments, sqrsum: np.ndarray | None, k: int) -> list[np.ndarray]:
    return reference.mix(a, reference.given_logits(a, sqrsum, k), a.residual)


def _partial_sums(*shape: int) -> Resize:
    """With several splits, theirs is the leading axis."""
    return lambda old, a, tokens: token_axes.shaped(old, (*[a.num_splits] * (a.num_splits > 1), tokens, *shape))


def _sample_big_fuse(format: str, tokens: int, hidden: int) -> None:
    sums = blank(DType.FP32, tokens, LOGITS), blank(DType.FP32, tokens)
    mhc_pre_big_fuse(*sums, blank_residual(tokens, hidden), *blank_scale_and_base(), STREAMS * hidden)


def _sample_prenorm(format: str, tokens: int, hidden: int) -> None:
    dot_mix = blank(DType.FP32, tokens, LOGITS)
    mhc_pre_big_fuse_with_prenorm(dot_mix, blank_residual(tokens, hidden), *blank_scale_and_base())


_RULES = {"dot_mix": DENSE, "residual": TOKEN_STREAMS, "mhc_scale": CONTIGUOUS, "mhc_base": CONTIGUOUS} | MIX_RULES

BIG_FUSE = Op(
    name="mhc_pre_big_fuse",
    arrays=("dot_mix", "sqrsum", "residual", "mhc_scale", "mhc_base"),
    outputs=MIX_OUTPUTS,
    infer=_infer_big_fuse,
    choose=lambda a, gpu: _choose(a, gpu, k=a.k, splits=a.num_splits),
    reference=lambda a: _reference(a, a.sqrsum, a.k),
    variants=lambda gpu: [COLLAPSE_KERNEL],
    options={"sinkhorn_repeat": Option(int), "k": Option(int), "num_splits": Option(int)},
    scalars=MIX_SCALARS,
    rules=_RULES | {"sqrsum": CONTIGUOUS},
    token_axes={"residual": MATRIX_A_TOKEN, "dot_mix": _partial_sums(LOGITS), "sqrsum": _partial_sums()},
    operands=by_array(sqrsum=sampling.uniform(1024, 4096), mhc_scale=sampling.scales),
    sample=Sample(_sample_big_fuse, SAMPLE_SIZES),
)

PRENORM = Op(
    name="mhc_pre_big_fuse_with_prenorm",
    arrays=("dot_mix", "residual", "mhc_scale", "mhc_base"),
    outputs=MIX_OUTPUTS,
    infer=lambda a: _infer(a, *check_residual("residual", a.residual)),
    choose=lambda a, gpu: _choose(a, gpu, k=STREAMS * a.residual.shape[-1], prenorm=True),
    reference=lambda a: _reference(a, None, STREAMS * a.residual.shape[-1]),
    variants=lambda gpu: [PRENORM_KERNEL],
    options={"sinkhorn_repeat": Option(int)},
    scalars=MIX_SCALARS,
    rules=_RULES,
    token_axes={"residual": MATRIX_A_TOKEN, "dot_mix": each_token(LOGITS)},
    operands=by_array(mhc_scale=sampling.scales),
    sample=Sample(_sample_prenorm, SAMPLE_SIZES),
)

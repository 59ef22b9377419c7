"""Grouped products: one of the two of a layer of experts, on ragged groups."""

import random
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tools.bench import pools, weights
from tools.bench.cases import experts, products
from tools.bench.contenders import BOTH, CASES, Call, Case, Shape, contender, ours
from tools.bench.layers import EXPERTS, draw_experts
from tools.bench.pools import BF16
from tools.bench.problems import Problem, Unfinished, nbytes
from tools.bench.weights import BLOCKS, ROWS, Weight, as_stored

FORMATS = ["bf16", BLOCKS, ROWS]
NAMES = [f"grouped_{name}" for name in FORMATS]


def problem(name: str, groups: int, m: int, n: int, k: int) -> Problem:
    """Each row falls in a group at random."""
    weight, owners = weights.random(name, groups, n, k), torch.randint(groups, (m,)).sort().values
    a = [pools.fresh("bf16" if name == "bf16" else "e4m3", m, k)]
    a += [] if name == "bf16" else [pools.fresh("fp32 scale", m, k // 128 if name == BLOCKS else 1)]
    rows, columns = products.spread(m, products.SAMPLE_ROWS), products.spread(n, products.SAMPLE_ROWS)

    def reference(**_: Any) -> list[Tensor]:
        stacked = tuple(part.flatten(0, 1) for part in weight.operand())
        picked = products.rows_of(stacked, (torch.arange(groups, device=rows.device)[:, None] * n + columns).flatten())
        with_each = (products.rows_of(tuple(a), rows) @ picked.T).unflatten(1, (groups, -1))
        return [with_each.take_along_dim(owners[rows, None, None], 1).squeeze(1)]

    def rotate(index: int) -> dict[str, Any]:
        return {"weight": weight.copy() if index else weight}

    shared = {"a": a[0], "scale_a": a[1] if a[1:] else None, "ends": owners.bincount(minlength=groups).cumsum(0).int()}
    others: dict[str, Any] = {"sample": (rows, columns), "rotate": rotate, "rotated_bytes": weight.nbytes}
    return Problem(shared, rotate(0), reference, nbytes(*a) + weight.nbytes + 2 * m * n, 2 * m * n * k, **others)


def _draw(name: str, seed: int) -> list[Shape]:
    """Each model at 1024 to 8192 tokens. Its two products take turns."""
    generator = random.Random(f"{seed} grouped {name}")
    turn, drawn = generator.randrange(2), []
    for index, model in enumerate(draw_experts(seed)):
        (count, top_k, *_), (hidden, inner) = EXPERTS[model], experts.sizes(name, model)
        n, k = (hidden, inner) if (turn + index) % 2 else (2 * inner, hidden)
        drawn.append((count, top_k * round(1024 * 8 ** generator.random()), n, k))
    return drawn


for _name in FORMATS:
    CASES[f"grouped_{_name}"] = Case("groups m n k", partial(problem, _name), draw=partial(_draw, _name))


@ours(" ".join(NAMES))
def grouped_mm(nvkern: Any, a: Tensor, scale_a: Tensor, ends: Tensor, weight: Weight) -> Call:
    (b, scale_b), kinds = as_stored(weight), nvkern.ScalingType
    if weight.format == "bf16":
        return partial(nvkern.grouped_mm, a, b.mT, offs=ends)
    scaling = scale_a[:, 0], kinds.RowWise, scale_b[..., 0], kinds.RowWise
    if weight.format == BLOCKS:
        scaling = scale_a, kinds.BlockWise1x128, scale_b.mT, kinds.BlockWise128x128
    return partial(nvkern.scaled_grouped_mm, a, b.mT, *scaling, offs=ends)


@contender("grouped_bf16", "torch")
def torch_bf16(a: Tensor, ends: Tensor, weight: Weight, **_: Any) -> Call:
    return partial(torch._grouped_mm, a, as_stored(weight)[0].mT, ends)


@contender(f"grouped_{ROWS}", "torch", fast=BOTH)
def torch_fp8(a: Tensor, scale_a: Tensor, ends: Tensor, weight: Weight, fast: bool) -> Call:
    b, scale_b = as_stored(weight)
    operands = a, b.mT, scale_a.squeeze(-1), scale_b.squeeze(-1), ends
    return partial(torch._scaled_grouped_mm, *operands, out_dtype=BF16, use_fast_accum=fast)


def padded_rows(ends: Tensor, multiple: int) -> tuple[Tensor, Tensor]:
    """If each group starts at such a multiple, each row's place and each group's end."""
    sizes = ends.diff(prepend=ends.new_zeros(1))
    padded = sizes + -sizes % multiple
    moved = padded.cumsum(0) - padded + sizes
    shifts = (moved - ends).repeat_interleave(sizes)
    return shifts + torch.arange(len(shifts), device=ends.device), moved.int()


@contender(f"grouped_bf16 grouped_{BLOCKS}", "deep_gemm", "deep_gemm", multiple=[64, 128])
def deep_gemm(a: Tensor, scale_a: Tensor, ends: Tensor, weight: Weight, multiple: int) -> Call:
    """Moving the rows to their places is not timed."""
    import deep_gemm

    deep_gemm.set_pdl(True)
    deep_gemm.set_mk_alignment_for_contiguous_layout(multiple)
    (places, ends), b = padded_rows(ends, multiple), as_stored(weight)
    count = int(ends[-1]) + -int(ends[-1]) % multiple

    def moved(rows: Tensor) -> Tensor:
        bits = rows.view(torch.uint8)
        return bits.new_zeros(count, bits.size(1)).index_copy_(0, places, bits).view(rows.dtype)

    out = a.new_empty(count, weight.shape[1], dtype=BF16)
    if weight.format == "bf16":
        product = partial(deep_gemm.m_grouped_bf16_gemm_nt_contiguous, moved(a), b[0])
    else:
        product = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (moved(a), moved(scale_a).T.contiguous().T), b)
    return lambda: product(out, ends, use_psum_layout=True) or Unfinished(out, lambda: out[places])

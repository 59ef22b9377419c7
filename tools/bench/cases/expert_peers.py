"""The peers of `moe`. Each runs the stages that vLLM runs for it, and is left out where it is far from the fastest."""

import json
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.bench import humming_layers, marlin, moe_stages, vllm_ops
from tools.bench.cases import experts
from tools.bench.contenders import BOTH, Call, contender
from tools.bench.layers import EXPERTS
from tools.bench.pools import FP8
from tools.bench.weights import BLOCKS, Weight, once_per_weight

PACKED_CASES = f"moe_{BLOCKS} moe_int4 moe_mxfp4"
LIBRARIES = "vllm vllm_moe"


def _humming_can_win(call: SimpleNamespace) -> bool:
    return (call.layout == "indexed" or call.m >= 512) and (call.pdl or call.m <= 8)


_HUMMING = "humming", f"humming {LIBRARIES} triton", _humming_can_win
_LAYOUTS = ["indexed", "grouped_contiguous"]


@contender(PACKED_CASES, *_HUMMING, layout=_LAYOUTS, pdl=BOTH)
def humming(
    x: Tensor, ids: Tensor, gates: Tensor, gate_up: Weight, down: Weight, layout: str, pdl: bool, fp8: bool = False
) -> Call:
    from humming.forward import may_process_input

    count, both = len(down.data), (gate_up, down)
    products = [humming_layers.product(each, fp8, ids.numel(), pdl, layout) for each in both]
    prepare, activate = (partial(may_process_input, each.args[0], use_pdl=pdl) for each in products)
    activate = partial(activate, **humming_layers.SWIGLU)

    def multiply(index: int, a: tuple, **where: Any) -> Tensor:
        return products[index](a[0], input_scale=a[1], valid_shape_m=ids.numel(), **where)

    if layout == "indexed":
        sizes = [json.loads(each.keywords["tuning_config"])["block_shape"][0] for each in products]
        weighted_sum = moe_stages.source("moe_fused_mul_sum").moe_fused_mul_sum

        def indexed() -> Tensor:
            blocks = {size: moe_stages.in_blocks(ids, size, count) for size in set(sizes)}
            names = "sorted_ids", "expert_ids", "num_tokens_padded"
            first, second = (dict(zip(names, blocks[size], strict=True)) for size in sizes)
            y = multiply(1, activate(multiply(0, prepare(x), top_k=ids.size(1), **first)), **second)
            return weighted_sum(y.view(*ids.shape, -1), gates)

        return indexed

    sorter = moe_stages.Sorter(ids, count)

    def grouped() -> Tensor:
        starts, rows = sorter.sort()
        y = multiply(0, prepare(x, layout="scatter", scatter_idx=rows), expert_layout=starts)
        return moe_stages.gather_slots(multiply(1, activate(y), expert_layout=starts), gates, rows)

    return grouped


contender("moe_w8a8", *_HUMMING, layout=_LAYOUTS, pdl=[True])(partial(humming, fp8=True))


def _is_in_whole_tiles(call: SimpleNamespace) -> bool:
    return all(size % 128 == 0 for size in EXPERTS[call.model][2:])


@contender(f"moe_{BLOCKS} moe_int4 portable_moe", "marlin", LIBRARIES)
@contender("moe_mxfp4", "marlin", LIBRARIES, _is_in_whole_tiles)
def marlin_moe(x: Tensor, ids: Tensor, gates: Tensor, gate_up: Weight, down: Weight) -> Call:
    count, slots = len(down.data), ids.numel()
    size = next((size for size in (8, 16, 32, 48) if slots < 0.9 * size * count), 64)
    gemm, locks = moe_stages.ops().moe_wna16_marlin_gemm, marlin.locks(x.device)

    def multiply(a: Tensor, weight: Weight, blocks: moe_stages.Blocks) -> Tensor:
        codes, scales, *others = marlin.pack(weight)
        operands = a, a.new_empty(slots, weight.shape[1]), codes, None, scales, *others, locks, *blocks, gates
        settings = size, slots // len(a), weight is down, vllm_ops.TYPE_IDS[weight.format]
        return gemm(*operands, *settings, len(a), *weight.shape[1:], False, True, False, -1, -1, -1)

    def layer() -> Tensor:
        blocks = moe_stages.in_blocks(ids, size, count)
        return moe_stages.sum_slots(multiply(moe_stages.swiglu(multiply(x, gate_up, blocks)), down, blocks), len(x))

    return layer


@contender("moe_bf16 moe_w8a8", "vllm_triton", "vllm_moe vllm triton", tuned=BOTH)
def vllm_triton(x: Tensor, ids: Tensor, gates: Tensor, gate_up: Weight, down: Weight, tuned: bool) -> Call:
    import triton.language as tl

    source, (m, top_k), (count, hidden, inner) = moe_stages.source("fused_moe"), ids.shape, down.shape
    fp8 = down.format == BLOCKS
    kind, block = ("fp8_w8a8", [128, 128]) if fp8 else (None, None)
    tiles = source.get_default_config(m, count, inner, hidden, top_k, kind, block)
    tiles = moe_stages.tuned_tiles(count, inner, fp8, m) if tuned else tiles

    def room(rows: int, k: int) -> tuple[Tensor, Tensor]:
        return x.new_empty(rows, k, dtype=FP8), gates.new_empty(rows, k // 128)

    def multiply(a: Tensor, scale: Tensor | None, weight: Weight, blocks: moe_stages.Blocks) -> Tensor:
        out, is_last = x.new_empty(m, top_k, weight.shape[1]), weight is down
        operands = a, weight.data, out, scale, weight.scale if fp8 else None, gates if is_last else None, *blocks
        settings = is_last, 1 if is_last else top_k, tiles, tl.bfloat16, fp8, False, False, False, False, block
        source.invoke_fused_moe_triton_kernel(*operands, *settings)
        return out.flatten(0, 1)

    def layer() -> Tensor:
        blocks = source._prepare_expert_assignment(ids, tiles, m, top_k, count, None)
        if not fp8:
            y = multiply(moe_stages.swiglu(multiply(x, None, gate_up, blocks)), None, down, blocks)
            return moe_stages.sum_slots(y, m)
        tokens, (codes, scales) = room(m, hidden), room(m * top_k, inner)
        vllm_ops.ops().per_token_group_fp8_quant(x, *tokens, *vllm_ops.GROUPS_OF_128, False, False)
        vllm_ops.ops().silu_and_mul_per_block_quant(codes, multiply(*tokens, gate_up, blocks), scales, 128)
        return moe_stages.sum_slots(multiply(codes, scales, down, blocks), m)

    return layer


@contender("moe_bf16", "torch", LIBRARIES, lambda call: call.m >= 64)
def torch_moe(x: Tensor, ids: Tensor, gates: Tensor, gate_up: Weight, down: Weight) -> Call:
    sorter = moe_stages.Sorter(ids, len(down.data))

    def layer() -> Tensor:
        a, starts, rows = sorter.copy_rows(x)
        ends = starts[1:].int()
        y = moe_stages.swiglu(torch._grouped_mm(a, gate_up.data.mT, ends))
        return moe_stages.gather_slots(torch._grouped_mm(y, down.data.mT, ends), gates, rows)

    return layer


@once_per_weight
def _for_triton_kernels(weight: Weight, is_gated: bool) -> tuple[Any, Any]:
    """The weight and its `PrecisionConfig`. The rows of a gate and of its up projection alternate."""
    from triton_kernels.matmul_ogs import PrecisionConfig
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    def ordered(rows: Tensor) -> Tensor:
        return rows.unflatten(1, (1 + is_gated, -1)).transpose(1, 2).flatten(1, 2)

    if weight.format == "bf16":
        return ordered(weight.data).mT, PrecisionConfig()
    kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    codes = convert_layout(wrap_torch_tensor(ordered(weight.data).mT, dtype=FP4), kind, **options)
    kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    scales = F.pad(ordered(weight.scale.view(torch.uint8)), (0, -weight.scale.size(2) % 4))
    return codes, PrecisionConfig(weight_scale=convert_layout(wrap_torch_tensor(scales.mT), kind, **options))


@contender("moe_bf16", "triton_kernels", "triton_kernels vllm_moe triton", lambda call: call.m >= 512)
@contender("moe_mxfp4", "triton_kernels", "triton_kernels vllm_moe triton", lambda call: call.m >= 16)
def triton_kernels(x: Tensor, ids: Tensor, gates: Tensor, gate_up: Weight, down: Weight) -> Call:
    """Their SwiGLU is gpt-oss's, which adds 1 to the up projection. A bias takes that back."""
    from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints

    update_opt_flags_constraints({"split_k": 1})  # as vLLM does on Hopper
    source, (count, _, inner) = moe_stages.source("experts/gpt_oss_triton_kernels_moe"), down.shape
    (first, precision), (second, last) = _for_triton_kernels(gate_up, True), _for_triton_kernels(down, False)
    bias = gates.new_tensor([0, -1]).repeat(count, inner)
    config = SimpleNamespace(w1_bias=bias, w1_precision=precision, w2_bias=None, w2_precision=last)
    run = partial(source.triton_kernel_fused_experts, quant_config=config, swiglu_alpha=1.0, swiglu_limit=1e9)
    return lambda: run(torch.empty_like(x), x, first, second, *source.make_routing_data(ids, gates, count), ids.size(1))


@once_per_weight
def _for_mega_moe(gate_up: Weight, down: Weight) -> tuple:
    import deep_gemm

    return deep_gemm.transform_weights_for_mega_moe((gate_up.data, gate_up.scale), (down.data, down.scale))


@once_per_weight
def _mega_buffer(down: Weight, m: int, top_k: int) -> Any:
    import deep_gemm

    alone = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)
    return deep_gemm.SymmBuffer(alone, len(down.data), m, top_k, *down.shape[1:], mma_type="fp8xfp8")


def _mega_moe_takes(call: SimpleNamespace) -> bool:
    return all(size % 256 == 0 for size in experts.sizes(BLOCKS, call.model))


@contender("moe_w8a8", "mega_moe", "deep_gemm vllm_moe triton", _mega_moe_takes)
def mega_moe(x: Tensor, ids: Tensor, gates: Tensor, gate_up: Weight, down: Weight) -> Call:
    """DeepGEMM's layer in one kernel, for expert parallelism, on a group of one GPU."""
    import deep_gemm

    deep_gemm.set_pdl(True)
    source, buffer = moe_stages.source("prepare_megamoe"), _mega_buffer(down, *ids.shape)
    source._resolve_hidden_quant = lambda *_: (128, False)  # groups of 128, with fp32 scales
    inputs = [part[: len(x)] for part in (buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights)]

    def layer() -> Tensor:
        source.prepare_megamoe_inputs(x, gates, ids, *inputs)
        deep_gemm.fp8_fp4_mega_moe(out := torch.empty_like(x), *_for_mega_moe(gate_up, down), buffer)
        return out

    return layer

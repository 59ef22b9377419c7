"""Marlin, from vLLM's library of kernels, and the layouts of its weights. N and K are multiples of 128."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tools.bench import vllm_ops
from tools.bench.pools import BF16, FP8
from tools.bench.problems import once_per_tensor
from tools.bench.weights import EIGHT_BIT, FOUR_BIT, Weight, nibbles, once_per_weight

LOCKS_PER_SM = 4
# The kernel moves an FP8 code's bits into a bf16, and leaves the difference of the exponents' biases to the scale.
FP8_BIAS = 2.0**120

Packed = tuple[Tensor, Tensor, Tensor | None, Tensor | None]  # codes, scales, the tensor's scale and zero points


def pack_codes(codes: Tensor) -> Tensor:
    """Tiles of 16 along K by 64 along N. A lane has 32 adjacent bytes of each: its B fragments of eight MMAs."""
    *stack, n, k = codes.shape
    parts = codes.view(torch.uint8).view(-1, n // 64, 8, 8, k // 16, 2, 4, 2)
    return parts.permute(0, 4, 1, 3, 6, 2, 7, 5).reshape(*stack, k // 16, n * 16).view(torch.int32)


def pack_nibbles(codes: Tensor) -> Tensor:
    """The same tiles. A word has the fragments of two MMAs, with the even columns of K in its low half."""
    *stack, n, k = codes.shape
    parts = codes.view(-1, n // 64, 4, 2, 8, k // 16, 2, 4, 2).permute(0, 5, 1, 4, 7, 2, 8, 3, 6)
    return (parts[..., 0] | parts[..., 1] << 4).reshape(*stack, k // 16, n * 8).view(torch.int32)


def pack_scales(scales: Tensor) -> Tensor:
    """A lane has the scales of its eight MMAs side by side, or a row's single scale beside those of its results."""
    columns = scales.mT
    if scales.size(-1) == 1:
        return columns.reshape(-1, 4, 4, 2).transpose(1, 2).reshape(columns.shape)
    return columns.reshape(-1, 8, 8).mT.reshape(columns.shape)


def _pack_byte_scales(scales: Tensor) -> Tensor:
    """The kernel widens the even bytes of a word first, and then the odd ones."""
    packed = pack_scales(scales.view(torch.uint8))
    return packed.view(-1, 2, 2).mT.reshape(packed.shape).view(scales.dtype)


def _pack_nvfp4_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """A byte is fp16's exponent and three bits of mantissa, and the exponent's top bit must be set.

    So the scales are made as large as they can be. The tensor's scale undoes that, and FP4's bias.
    """
    gain = (448 / scales.float().max()).log2().floor().exp2() * 128
    bits = (scales.float() * gain).half().view(torch.int16) >> 7
    return _pack_byte_scales(bits.to(torch.uint8).view(FP8)), (2.0**126 / gain).view(1)


def _pack_zeros(zeros: Tensor) -> Tensor:
    """In the order of the scales, with the even ones of each eight in a word's low half."""
    *stack, n, groups = zeros.shape
    parts = pack_scales(zeros).view(-1, 2, 2, 2).permute(0, 3, 1, 2)
    return (parts[..., 0] | parts[..., 1] << 4).reshape(*stack, groups, n // 2).view(torch.int32)


@once_per_weight
def pack(weight: Weight) -> Packed:
    codes = pack_nibbles(nibbles(weight.data)) if weight.format in FOUR_BIT else pack_codes(weight.data)
    if weight.format in EIGHT_BIT:
        by_row = weight.scale.repeat_interleave(weight.shape[-2] // weight.scale.size(-2), -2)
        return codes, pack_scales((by_row * FP8_BIAS).to(BF16)), None, None
    if weight.format == "nvfp4":
        return codes, *_pack_nvfp4_scales(weight.scale), None
    if weight.format == "mxfp4":
        return codes, _pack_byte_scales(weight.scale), None, None
    return codes, pack_scales(weight.scale), None, None if weight.zero is None else _pack_zeros(weight.zero)


@once_per_tensor
def in_groups_of_32(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """MXFP8 as it is."""
    return pack_codes(codes), _pack_byte_scales(scales)


@once_per_tensor
def in_groups_of_128(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """As for an FP8 checkpoint, with bf16 scales. Each is the largest of four, which rounds only subnormal codes."""
    fours = scales.float().view(len(codes), -1, 4, 1)
    largest = fours.amax(2, keepdim=True)
    shifted = codes.to(BF16).view(len(codes), -1, 4, 32) * (fours / largest).to(BF16)
    return pack_codes(shifted.to(FP8).view(codes.shape)), pack_scales((largest.flatten(1) * FP8_BIAS).to(BF16))


@functools.cache
def locks(device: torch.device) -> Tensor:
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    return torch.zeros(sms * LOCKS_PER_SM, dtype=torch.int32, device=device)


def _product(x: Tensor, name: str, packed: Packed, atomic: bool = False) -> Callable[[], Tensor]:
    """vLLM's default is to reduce partial sums in fp32, without atomics."""
    codes, scales, *others = packed
    operands = x, None, codes, None, scales, *others, locks(x.device), vllm_ops.TYPE_IDS[name]
    sizes = len(x), scales.size(1), x.size(1)
    return functools.partial(vllm_ops.ops().marlin_gemm, *operands, *sizes, atomic, True, False)


def linear(x: Tensor, weight: Weight, atomic: bool) -> Callable[[], Tensor]:
    return _product(x, weight.format, pack(weight), atomic)


def plan(a: Tensor, b: Tensor, scale_b: Tensor, group: int) -> Callable[[], Tensor]:
    codes, scales = {32: in_groups_of_32, 128: in_groups_of_128}[group](b, scale_b)
    return _product(a, "mxfp8", (codes, scales, None, None))

"""Random quantised layers in each exporter's layout, with the values that they stand for.

They are written from the exporters' descriptions, with none of nvkern's code. tests/torch/test_torch_exporters.py
holds the readers to the exporters themselves.
"""

import functools

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(codes, order=range(8)):
    """Eight codes to an int32, along the last axis."""
    runs = codes.long().unflatten(-1, (-1, 8))
    return sum(runs[..., code] << 4 * place for place, code in enumerate(order)).int()


def spread(scales, rows, columns, shape):
    return scales.double().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


def integers(n, k, group, symmetric, shuffled=False):
    group = k if group == -1 else group
    codes, groups = torch.randint(16, (n, k)), torch.arange(k) // group
    groups = groups[torch.randperm(k)] if shuffled else groups
    scales = ((torch.rand(n, -(-k // group)) + 0.5) / 64).half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(16, scales.shape)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales.double()[:, groups]


def awq(n, k, group=64):
    codes, scales, zeros, _, values = integers(n, k, group, False)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}, values


def gptq(n, k, group=64, symmetric=False, shuffled=False, version=1):
    codes, scales, zeros, groups, values = integers(n, k, group, symmetric, shuffled)
    zeros = words(zeros.T) - (0x11111111 if version == 1 else 0)
    return {"qweight": words(codes).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups}, values


def compressed_integers(n, k, group=64, symmetric=True, shuffled=False):
    codes, scales, zeros, groups, values = integers(n, k, group, symmetric, shuffled)
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
    return tensors | ({"weight_g_idx": groups} if shuffled else {}), values


def powers(shape, middle):
    codes = torch.randint(middle - 1, middle + 2, shape, dtype=torch.uint8)
    return codes, torch.exp2(codes.double() - 127)


def fp8(n, k, block=(128, 128), key="weight_scale_inv", dtype=torch.float32, shape=None):
    """A block's size of None is the whole axis."""
    rows, columns = block[0] or n, block[1] or k
    data, blocks = (torch.randn(n, k) * 64).clamp(-448, 448).to(torch.float8_e4m3fn), (-(-n // rows), -(-k // columns))
    if dtype.itemsize == 1:
        stored, scales = powers(blocks, 117)
    else:
        stored = scales = ((torch.rand(blocks) + 0.5) / 1024).to(dtype)
    stored = stored.view(dtype).reshape(blocks if shape is None else shape)
    return {"weight": data, key: stored}, data.double() * spread(scales, rows, columns, (n, k))


def fp4(n, k):
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    return codes[:, 0::2] + 16 * codes[:, 1::2], E2M1[codes.long()].double()


def mxfp4(n, k, keys=("weight_packed", "weight_scale"), dtype=torch.uint8):
    (data, values), (stored, scales) = fp4(n, k), powers((n, k // 32), 121)
    return dict(zip(keys, (data.view(dtype), stored), strict=True)), values * spread(scales, 1, 32, (n, k))


def gpt_oss(n, k):
    tensors, values = mxfp4(n, k, ("weight_blocks", "weight_scales"))
    return tensors | {"weight_blocks": tensors["weight_blocks"].view(n, -1, 16)}, values


def nvfp4(n, k, divides):
    (data, values), scales = fp4(n, k), (torch.rand(n, k // 16) * 200 + 100).to(torch.float8_e4m3fn)
    second = (torch.rand(()) + 0.5) / 8192
    values = values * spread(scales, 1, 16, (n, k))
    if divides:
        second = 1 / second[None]
        return {"weight_packed": data, "weight_scale": scales, "weight_global_scale": second}, values / second
    tensors = {"weight": data, "weight_scale": scales, "weight_scale_2": second, "input_scale": torch.ones(())}
    return tensors, values * second


def modelopt_blocks(n, k):
    return fp8(n, k, key="weight_scale", shape=(-(-n // 128), 1, -(-k // 128), 1) if max(n, k) > 128 else ())


def compressed(format, tokens=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": tokens}
    config = {"quant_method": "compressed-tensors", "format": f"{format}-quantized", "config_groups": {"g": group}}
    return config | {"quantization_status": "compressed", "ignore": ["lm_head"], "sparsity_config": {}}


def _with(function, **settings):
    return functools.partial(function, **settings)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
BLOCKS = FP8 | {"weight_block_size": [128, 128]}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
FLOAT8, FLOAT4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
_per_tensor = _with(fp8, block=(None, None), key="weight_scale", shape=())
_mxfp8 = _with(fp8, block=(1, 32), key="weight_scale", dtype=torch.uint8)

# The `quantization_config`, and a function from N and K to a layer's tensors and values
CASES = {
    "fp8 blocks": (BLOCKS, fp8),
    "fp8 blocks, bf16": (BLOCKS, _with(fp8, dtype=torch.bfloat16)),
    "fp8 blocks, e8m0": (BLOCKS | {"scale_fmt": "ue8m0"}, _with(fp8, key="scale", dtype=torch.float8_e8m0fnu)),
    "fp8 tensor": (FP8, _per_tensor),
    "awq": (AWQ, awq),
    "gptq": (GPTQ, gptq),
    "gptq v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, _with(gptq, version=2)),
    "gptq symmetric": (GPTQ | {"sym": True}, _with(gptq, symmetric=True)),
    "gptq rows": (GPTQ | {"group_size": -1}, _with(gptq, group=-1)),
    "gptq ordered": (GPTQ | {"desc_act": True}, _with(gptq, shuffled=True)),
    "ct int4": (compressed("pack", **INT4, actorder="weight"), compressed_integers),
    "ct uint4": (compressed("pack", **INT4, symmetric=False), _with(compressed_integers, symmetric=False)),
    "ct int4 rows": (compressed("pack", **INT4 | {"strategy": "channel"}), _with(compressed_integers, group=-1)),
    "ct int4 ordered": (compressed("pack", **INT4, actorder="group"), _with(compressed_integers, shuffled=True)),
    "ct fp8 rows": (
        compressed("float", FLOAT8, **FLOAT8, strategy="channel"),
        _with(fp8, block=(1, None), key="weight_scale", dtype=torch.bfloat16),
    ),
    "ct fp8 tensor": (compressed("float", **FLOAT8, strategy="tensor"), _with(_per_tensor, shape=(1,))),
    "ct fp8 blocks": (
        compressed("float", FLOAT8, **FLOAT8, strategy="block", block_structure=[128, 128]),
        _with(fp8, key="weight_scale", dtype=torch.float16),
    ),
    "ct nvfp4": (
        compressed("nvfp4-pack", **FLOAT4, strategy="tensor_group", group_size=16),
        _with(nvfp4, divides=True),
    ),
    "ct mxfp4": (compressed("mxfp4-pack", **FLOAT4, strategy="group", group_size=32), mxfp4),
    "ct mxfp8": (compressed("mxfp8", **FLOAT8, strategy="group", group_size=32), _mxfp8),
    "modelopt nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, _with(nvfp4, divides=False)),
    "modelopt fp8": ({"quant_method": "modelopt", "quant_algo": "FP8"}, _per_tensor),
    "modelopt mxfp8": ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, _mxfp8),
    "minimax": ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, _with(_mxfp8, key="weight_scale_inv")),
    "modelopt fp8 rows": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        _with(fp8, block=(1, None), key="weight_scale", shape=(-1,)),
    ),
    "modelopt fp8 blocks": ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, modelopt_blocks),
    "modelopt mxfp4": (
        {"quant_method": "modelopt", "quant_algo": "MXFP4", "group_size": 32},
        _with(mxfp4, keys=("weight", "weight_scale")),
    ),
    "modelopt w4a16": ({"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}, _with(nvfp4, divides=False)),
    "gpt-oss": ({"quant_method": "mxfp4"}, gpt_oss),
}


def stacked(make, count, n, k):
    """Tensors with a leading axis, and their values."""
    layers, values = zip(*(make(n, k) for _ in range(count)), strict=True)
    return {key: torch.stack([layer[key] for layer in layers]) for key in layers[0]}, torch.stack(values)

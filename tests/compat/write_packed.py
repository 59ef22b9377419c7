"""write.py's part for packed weights, experts and users' kernels. The results of its day are stored with them."""

import pickle

import torch
from safetensors.torch import save_file

import nvkern
import nvkern.torch
from nvkern import ScalingType
from nvkern.weights.formats import FORMATS
from tests.compat.programs import DOUBLE, Block
from tests.support.backends import BACKENDS


def quantized(format, *shape, **options):
    return nvkern.quantize(torch.randn(shape).bfloat16(), format, **options)


def write_weights(folder):
    """torch's weights are packed from the same bytes as NumPy's."""
    plain = {format: (*quantized(format, 20, 64), format, {}) for format in FORMATS}
    order = torch.randperm(64).int()
    plain["ordered"] = *quantized("uint4", 20, 64, group_size=32), "uint4", {"group_size": 32, "order": order}
    plain["stack"] = *quantized("nvfp4", 2, 20, 64), "nvfp4", {}
    plain["fp16 scales"] = plain["fp8_row"][0], plain["fp8_row"][1].half(), "fp8_row", {}

    def packed(move):
        weights = {}
        for name, (data, scale, format, options) in plain.items():
            scale = [*map(move, scale)] if isinstance(scale, list) else move(scale)
            options = options | ({"order": move(order)} if "order" in options else {})
            weights[name] = nvkern.PackedWeight(move(data), scale, format, **options)
        return weights

    weights, stored = packed(torch.clone), {"order": order}
    torch.save(weights, folder / "weights.pt")
    (folder / "weights.pickle").write_bytes(pickle.dumps(packed(BACKENDS["torch-cpu"].get)))
    for name, (data, scale, *_) in plain.items():
        arrays = data, *(scale if isinstance(scale, list) else [scale])
        stored |= {f"{name}.{index}": each.contiguous().view(torch.uint8).clone() for index, each in enumerate(arrays)}
        if name != "stack":
            stored[f"{name}.values"] = nvkern.linear(torch.eye(64).bfloat16(), weights[name])
    save_file(stored, folder / "weights.safetensors")


def random_like(parameter):
    values = torch.randn(parameter.shape).bfloat16() / 8
    if not isinstance(parameter, nvkern.torch.PackedTensor):
        return values
    options = {"format": parameter.format, "group_size": parameter.group_size}
    return nvkern.PackedWeight(*nvkern.quantize(values, **options), **options)


def write_block(folder, export):
    block = Block()
    for layer in block.mlp.gate_proj, block.mlp.up_proj, block.mlp.down_proj, block.rounding, block.experts:
        own = sorted(layer.parameters(), key=lambda each: not isinstance(each, nvkern.torch.PackedTensor))
        layer.load_state_dict(type(layer).from_packed(*map(random_like, own)).state_dict())
    nvkern.torch.fuse(block.eval().requires_grad_(False))
    inputs = {"x": torch.randn(5, 64).bfloat16(), "ids": torch.randint(5, (5, 2)), "weights": torch.rand(5, 2)}
    torch.save(block, folder / "block.pt")
    torch.save(dict(block.named_parameters()), folder / "block_parameters.pt")
    save_file({name: each.contiguous() for name, each in block.state_dict().items()}, folder / "block.safetensors")
    export(block, tuple(inputs.values()), "block.pt2")
    save_file(inputs | block(**inputs), folder / "block_results.safetensors")


class Ops(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nvkern.PackedWeight(*quantized("uint4", 32, 128), "uint4", order=torch.randperm(128).int())
        self.rounding = nvkern.PackedWeight(*quantized("fp8_row", 16, 128), "fp8_row")
        self.gate_up = nvkern.PackedWeight(*quantized("int4", 2, 32, 128), "int4")

    def forward(self, t):
        x, r = t["x"], {}
        r["gated"] = nvkern.linear(x, self.weight, t["bias"], addend=t["addend"], activation="geglu", clamp_limit=4.0)
        r["rounded"] = nvkern.linear(x, self.rounding, fp8_activations=True, out=torch.empty_like(t["addend"]))
        r["plain"] = nvkern.linear(x, t["stack"][0])
        route = {"scoring": "sigmoid", "renormalize": True, "groups": 2, "top_groups": 1, "scale": 2.5}
        r["ids"], r["weights"] = nvkern.moe_route(t["logits"], 2, bias=t["router_bias"], **route)
        r["moe"] = nvkern.moe(x, r["ids"], r["weights"], self.gate_up, t["down"], addend=x, first_expert=1)
        r["grouped_mm"] = nvkern.grouped_mm(x, t["stack"].mT, offs=t["offs"])
        (a, a_scale), (b, b_scale) = nvkern.quantize(x, "fp8_row"), nvkern.quantize(t["stack"], "fp8_row")
        scales = a_scale[:, 0], ScalingType.RowWise, b_scale[..., 0], ScalingType.RowWise
        r["scaled_grouped_mm"] = nvkern.scaled_grouped_mm(a, b.mT, *scales, offs=t["offs"])

        r["int4"], r["int4_scale"] = nvkern.quantize(x, "int4", group_size=32)
        r["uint4"], scale = nvkern.quantize(x, "uint4", group_size=64)
        r["uint4_scale"], r["uint4_zeros"] = scale
        r["dequantized"] = nvkern.dequantize(r["uint4"], scale, "uint4", group_size=64)
        delayed = {"dtype": torch.float8_e5m2, "scale": t["scale"], "return_amax": True}
        data, _, r["amax"] = nvkern.quantize(x.T, "fp8_tensor", **delayed)
        r["e5m2"] = data.view(torch.uint8)
        return r


def write_ops(folder, export):
    halves = {"x": (5, 128), "bias": (32,), "addend": (5, 16), "stack": (2, 16, 128), "down": (2, 128, 16)}
    t = {name: torch.randn(shape).bfloat16() / 4 for name, shape in halves.items()}
    t |= {"logits": torch.randn(5, 4), "router_bias": torch.randn(4) / 50, "scale": torch.tensor([1e-4])}
    t = dict(sorted((t | {"offs": torch.tensor([1, 4]).int()}).items()))
    ops = Ops()
    export(ops, (t,), "packed_ops.pt2")
    save_file(t, folder / "packed_ops_inputs.safetensors")
    save_file({name: each.contiguous() for name, each in ops(t).items()}, folder / "packed_ops_results.safetensors")


class Doubling(torch.nn.Module):
    def forward(self, x):
        DOUBLE(y := x.clone(), grid=1, block=32)
        return y


def write(folder, export):
    write_weights(folder)
    write_block(folder, export)
    write_ops(folder, export)
    (folder / "kernel.pickle").write_bytes(pickle.dumps(DOUBLE))
    export(Doubling(), (torch.ones(32),), "kernel.pt2")

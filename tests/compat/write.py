"""Writes one of each file that users store, into a folder named after a release.

Run it on that release's code, and never once the release is out: `python -m tests.compat.write VERSION`
"""

import os
import pickle
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import nvkern
import nvkern.torch
from nvkern import ScalingType, SwizzleType
from nvkern.core import plan
from nvkern.runtime.gpu import TYPICAL
from nvkern.tuning import calls, samples, tuning_file
from tests.compat import write_packed
from tests.compat.programs import DOUBLE

FOLDER = Path(__file__).with_name(sys.argv[1])
H100, A100 = TYPICAL["sm_90a"], TYPICAL["sm_80"]

# A call, and what tells the plan to store from the others that are not its default.
TUNED = [
    ("tgv_gemm", (8, 4096, 4096), "bf16", lambda config: config["kernel"] == "small"),
    ("MxFp8MarlinLinear", (32, 4096, 4096), "bf16", lambda config: config["kernel"] == "split_k"),
    ("tgv_gemm", (128, 4096, 4096), "bf16", lambda config: config["kernel"] == "direct"),
    ("scaled_mm", (4096, 4096, 4096), "fp8_row", lambda config: config["kernel"] == "persistent"),
    ("scaled_addmm", (4096, 7168, 2048), "mxfp8", lambda config: "tail_kernel" in config),
    ("tgv_gemm", (16, 4096, 4096), "nvfp4", lambda config: config["kernel"] == "split_k"),
    ("tgv_gemm", (1, 4096, 4096), "mxfp8", None),
    ("mhc_post", (64, 4096), "bf16", bool),
    ("mhc_pre", (16, 4096), "bf16", bool),
    ("mhc_pre_big_fuse", (16, 4096), "bf16", bool),
    ("mhc_fused_post_pre", (256, 4096), "bf16", bool),
    ("linear", (4, 4096, 4096), "int4", lambda config: config.get("strips") == 2),
    ("linear", (64, 256, 14336), "nvfp4", lambda config: config.get("planes", 1) > 1),
    ("moe", (16, 128, 8, 2048, 768), "int4", lambda config: config["kernel"] == "scan"),
    ("moe", (4, 128, 8, 2048, 768), "mxfp4", lambda config: config["kernel"] == "small"),
    ("moe", (2048, 128, 8, 2048, 768), "fp8_128x128+fp8", lambda config: config["tile_m"] == 64),
    ("grouped_mm", (4096, 8, 1024, 2048), "bf16", lambda config: config["pairs"]),
    ("scaled_grouped_mm", (256, 8, 1024, 2048), "fp8_row", bool),
    ("moe_route", (64, 256, 8), "sigmoid", bool),
    ("quantize", (64, 4096), "uint4", None),
]
TUNED_WITHOUT_WGMMA = [
    ("linear", (128, 14336, 4096), "int4", lambda config: "tail_kernel" in config),
    ("linear", (64, 256, 14336), "bf16", lambda config: config.get("planes", 1) > 1),
    ("moe", (512, 128, 8, 2048, 768), "int4", lambda config: config["kernel"] == "tiled"),
]


def write_calls():
    os.environ["NVKERN_RECORD"] = str(FOLDER / "calls.jsonl")
    for name in samples.names():
        for format in samples.sample_of(name).formats:
            samples.rehearse(name, format=format)
    parts = [nvkern.MxFp8MarlinLinear(64, 16) for _ in range(2)]
    for part in parts:
        part.set_weight(*nvkern.quantize(torch.ones(16, 64), "mxfp8"))
    pickle.dumps(nvkern.MxFp8MarlinLinear.fuse(*parts))
    wide = torch.ones(16, 130, dtype=torch.bfloat16)
    nvkern.tgv_gemm(wide[:3, 1:65], wide[:, :64].clone().T, pdl=True, out=wide[:3, :16].clone(), constant_b=True)
    calls.record(calls.Call(samples.rehearse("mhc_post")[0][0], None, H100))
    del os.environ["NVKERN_RECORD"]


def write_tuning():
    """Nothing is timed, so the entries have no times."""
    os.environ["NVKERN_TUNING"] = str(FOLDER / "tuning.json")
    tuned = [(H100, *each) for each in TUNED] + [(A100, *each) for each in TUNED_WITHOUT_WGMMA]
    for gpu, name, sizes, format, is_wanted in tuned:
        signature = samples.rehearse(name, sizes, format)[-1][0]
        _, *others = signature.op.choose(plan.check(signature).arguments, gpu)
        config = is_wanted and next(each.config for each in others if is_wanted(each.config))
        pdl = False if name in ("mhc_post", "tgv_gemm") else None
        tuning_file.save([tuning_file.Entry(calls.Call(signature, None, gpu), config, pdl)])
    tuning_file.save([tuning_file.KernelEntry(DOUBLE._place(64, H100), "wide", 2.0, 1.0)])


def export(module, inputs, name, **options):
    program = torch.export.export(module, inputs, strict=True, **options)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of this machine
    program.example_inputs = None
    torch.export.save(program, FOLDER / name)


def write_model():
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 32, bias=False))
    nvkern.torch.convert(model.bfloat16().eval())
    torch.save(model, FOLDER / "model.pt")
    save_file(model.state_dict(), FOLDER / "model.safetensors")
    tokens = ({0: torch.export.Dim("tokens", min=2)},)
    export(model, (torch.randn(3, 64).bfloat16(),), "model.pt2", dynamic_shapes=tokens)

    weight, scale, bias = (model[0].state_dict()[name] for name in ("weight", "weight_scale", "bias"))
    layer = nvkern.MxFp8MarlinLinear(64, 128)
    layer.set_weight(weight, scale, bias=bias)
    torch.save(layer, FOLDER / "layer.pt")
    layer = nvkern.MxFp8MarlinLinear(64, 128)
    layer.set_weight(weight.view(torch.uint8).numpy(), scale.numpy(), bias=bias.float().numpy())
    (FOLDER / "layer.pickle").write_bytes(pickle.dumps(layer))


class Ops(torch.nn.Module):
    """Each result depends on the inputs alone, or on other results, so each op can be judged by itself."""

    def forward(self, t):
        r = {}
        r["a"], r["a_scale"] = nvkern.quantize(t["x"], "mxfp8")
        r["b"], r["b_scale"] = nvkern.quantize(t["w"], "mxfp8")
        r["a_swizzled"] = nvkern.swizzle_scales(r["a_scale"])
        r["b_swizzled"] = nvkern.quantize(t["w"], "mxfp8", swizzle=True)[1]
        r["dequantized"] = nvkern.dequantize(r["a"], r["a_scale"], "mxfp8")
        r["swiglu"], r["swiglu_scale"] = nvkern.fused_weighted_swiglu_act_quant(t["x"], t["prob"], limit=1.5)

        a, b, plain = r["a"], r["b"].T, SwizzleType.NO_SWIZZLE
        swizzled = {"a_descale": r["a_swizzled"], "b_descale": r["b_swizzled"]}
        r["tgv_dense"] = nvkern.tgv_gemm(t["x"], t["w"].T, t["bias"])
        r["tgv_swizzled"] = nvkern.tgv_gemm(a, b, t["bias"], **swizzled)
        r["tgv_out"] = nvkern.tgv_gemm(a, b, t["bias"], out=torch.empty_like(t["addend"]), **swizzled)
        r["tgv_plain"] = nvkern.tgv_gemm(a, b, t["bias"], a_descale=r["a_scale"], b_descale=r["b_scale"], swizzle=plain)
        nvfp4 = {"a_descale": t["a4_scale"], "b_descale": t["b4_scale"], "global_scale": t["global_scale"]}
        r["tgv_nvfp4"] = nvkern.tgv_gemm(t["a4"], t["b4"].T, **nvfp4)
        scaled = a, b, r["a_scale"], ScalingType.BlockWise1x32, r["b_scale"], ScalingType.BlockWise1x32, plain, plain
        r["scaled_mm"] = nvkern.scaled_mm(*scaled, bias=t["bias"])
        r["scaled_addmm"] = nvkern.scaled_addmm(t["addend"], *scaled, beta=0.5, alpha=2.0)
        r["scaled_addmm_"] = nvkern.scaled_addmm_(t["addend"].clone(), *scaled, beta=0.5, alpha=2.0)

        residual, weights = t["residual"], (t["hc_scale"], t["hc_base"])
        post = t["layer_output"], residual, t["post_mix"], t["comb_mix"]
        r["mhc_pre"] = nvkern.mhc_pre(residual, t["fn"], *weights)
        r["mhc_pre_big_fuse"] = nvkern.mhc_pre_big_fuse(t["dot_mix"], t["sqrsum"], residual, *weights, 256)
        r["mhc_pre_big_fuse_with_prenorm"] = nvkern.mhc_pre_big_fuse_with_prenorm(t["dot_mix"], residual, *weights)
        r["mhc_post"] = nvkern.mhc_post(*post)
        r["mhc_fused_post_pre"] = nvkern.mhc_fused_post_pre(*post, t["fn"], *weights, t["norm_weight"])
        r["hc_head"] = nvkern.hc_head(residual, t["fn"][:4], t["hc_scale"][:1], t["hc_base"][:4], 1e-6, 1e-6)
        return r


def write_ops():
    halves = {"x": (5, 256), "w": (32, 256), "bias": (32,), "addend": (5, 32)}
    halves |= {"residual": (5, 4, 64), "layer_output": (5, 64), "norm_weight": (64,)}
    floats = {"prob": (5,), "hc_scale": (3,), "hc_base": (24,), "post_mix": (5, 4, 1), "comb_mix": (5, 4, 4)}
    t = {name: torch.randn(shape).bfloat16() for name, shape in halves.items()}
    t |= {name: torch.rand(shape) for name, shape in floats.items()}
    for name in ("x", "w"):  # each block has a size of its own, so that a misplaced scale shows
        t[name] *= 2.0 ** torch.randint(-3, 2, (len(t[name]), 8)).repeat_interleave(32, 1)
    t["fn"] = (torch.randn(24, 256) / 16).bfloat16().float()
    t["dot_mix"], t["sqrsum"] = torch.randn(5, 24), 200 + 100 * torch.rand(5)
    for name, rows in ("a4", 5), ("b4", 32):  # as bytes, since torch.export cannot store the FP4 type
        t[name] = torch.randint(256, (rows, 128), dtype=torch.uint8)
        t[f"{name}_scale"] = (0.25 + torch.rand(128 * 16)).to(torch.float8_e4m3fn)
    t["global_scale"] = torch.rand(1)
    t = dict(sorted(t.items()))
    save_file(t, FOLDER / "ops_inputs.safetensors")
    export(Ops(), (t,), "ops.pt2")


def pin_new_schemas():
    file = Path(__file__).with_name("custom_op_schemas.txt")
    pinned = {line.partition("(")[0] for line in file.read_text().splitlines()}
    ours = [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("nvkern::")]
    with file.open("a") as text:
        text.writelines(sorted(f"{schema}\n" for schema in ours if schema.name not in pinned))


if __name__ == "__main__":
    FOLDER.mkdir()
    torch.manual_seed(0)
    pin_new_schemas()
    write_calls()
    write_tuning()
    write_model()
    write_ops()
    write_packed.write(FOLDER, export)

"""A released name stays for good, so each is pinned here with its signature. So is the direction of imports."""

import ast
import inspect
import json
import operator
from pathlib import Path

import pytest

import nvkern
from nvkern.core.plan import OPS

PACKAGE = Path(nvkern.__file__).parent
LAUNCH = "out=None, pdl=None, stream=None"
SCALING = "scale_a, scale_recipe_a, scale_b, scale_recipe_b, swizzle_a=None, swizzle_b=None"
ADDMM = (
    f"input, mat1, mat2, {SCALING}, contraction_dim=(), use_fast_accum=False, *, beta=1.0, alpha=1.0, constant_b=False"
)
EPS = "rms_eps=1e-06, mhc_pre_eps=1e-06, mhc_sinkhorn_eps=1e-06, mhc_post_mult_value=1.0, sinkhorn_repeat=20"
TGV = (
    "a, b, bias=None, pdl=None, out=None, a_descale=None, b_descale=None, "
    "*, constant_b=False, swizzle=None, global_scale=None, stream=None"
)

SIGNATURES = {
    "fused_weighted_swiglu_act_quant": f"x, prob=None, using_pow2_scaling=False, name=None, *, limit=None, {LAUNCH}",
    "scaled_mm": (
        f"mat_a, mat_b, {SCALING}, bias=None, output_dtype='bfloat16', contraction_dim=(), use_fast_accum=False, "
        f"*, constant_b=False, {LAUNCH}"
    ),
    "scaled_addmm": f"{ADDMM}, {LAUNCH}",
    "scaled_addmm_": f"{ADDMM}, pdl=None, stream=None",
    "tgv_gemm": TGV,
    "tgv_gemm_sm100": TGV,
    "linear": (
        f"x, weight, bias=None, *, addend=None, activation=None, clamp_limit=None, fp8_activations=False, {LAUNCH}"
    ),
    "moe": (
        "x, expert_ids, expert_weights, gate_up, down, *, gate_up_bias=None, down_bias=None, addend=None, "
        f"activation='swiglu', clamp_limit=None, fp8_activations=False, first_expert=0, {LAUNCH}"
    ),
    "moe_route": (
        "logits, top_k, *, scoring='softmax', renormalize=False, bias=None, groups=1, top_groups=1, scale=1.0, "
        + LAUNCH
    ),
    "grouped_mm": f"mat_a, mat_b, *, offs=None, bias=None, out_dtype=None, {LAUNCH}",
    "scaled_grouped_mm": (
        f"mat_a, mat_b, {SCALING}, bias=None, offs=None, output_dtype='bfloat16', contraction_dim=(), "
        f"use_fast_accum=False, *, {LAUNCH}"
    ),
    "PackedWeight": "data, scale, format, *, group_size=None, order=None, stream=None",
    "PackedWeight.unpack": "self, *, stream=None",
    "PackedWeight.copy_": "self, data, scale, *, stream=None",
    "PackedWeight.concatenate": "parts, *, stream=None",
    "MxFp8MarlinLinear": "in_features, out_features",
    "MxFp8MarlinLinear.set_weight": "self, weight, scale, *, bias=None, stream=None",
    "MxFp8MarlinLinear.forward": f"self, input, *, {LAUNCH}",
    "MxFp8MarlinLinear.__call__": f"self, input, *, {LAUNCH}",
    "MxFp8MarlinLinear.fuse": "*parts, stream=None",
    "MxFp8MarlinLinear.close": "self",
    "mhc_pre_big_fuse": (
        f"dot_mix, sqrsum, residual, mhc_scale, mhc_base, k, {EPS}, num_splits=1, block_size=0, *, {LAUNCH}"
    ),
    "mhc_pre_big_fuse_with_prenorm": f"dot_mix, residual, mhc_scale, mhc_base, {EPS}, block_size=0, *, {LAUNCH}",
    "mhc_pre": f"residual, fn, hc_scale, hc_base, {EPS}, backend='auto', *, norm_weight=None, norm_eps=1e-05, {LAUNCH}",
    "mhc_post": f"x, residual, post_layer_mix, comb_res_mix, *, {LAUNCH}",
    "mhc_fused_post_pre": (
        "x, residual, post_layer_mix, comb_res_mix, fn, hc_scale, hc_base, norm_weight, rms_eps=1e-05, "
        "hc_pre_eps=1e-06, hc_sinkhorn_eps=1e-06, hc_post_mult_value=2.0, sinkhorn_repeat=20, norm_eps=1e-05, "
        "out=None, fallback=True, *, pdl=None, stream=None"
    ),
    "hc_head": f"hidden_states, hc_fn, hc_scale, hc_base, rms_norm_eps, hc_eps, *, {LAUNCH}",
    "quantize": (
        "x, format, *, swizzle=False, group_size=None, dtype=None, scale=None, return_amax=False, align_rows=False, "
        + LAUNCH
    ),
    "dequantize": f"data, scale, format, *, swizzle=False, group_size=None, {LAUNCH}",
    "swizzle_scales": f"scale, *, {LAUNCH}",
    "transposed": "array",
    "Kernel": "source, name, *, options=(), strided=False",
    "Kernel.__call__": "self, *args, grid, block, shared_bytes=0, cluster=None, pdl=False, stream=None",
    "Kernel.compile": "self, arch=None",
    "Kernel.tune": "self, *args, key, candidates, check, again=False",
    "Kernel.tuned": "self, key, candidates",
}
TORCH_SIGNATURES = {
    "Linear": "in_features, out_features, bias=True, device=None, dtype=None, *, format='mxfp8', "
    "group_size=None, fp8_activations=False",
    "Experts": "num_experts, hidden_size, intermediate_size, bias=False, device=None, dtype=None, *, format='mxfp8', "
    "group_size=None, activation='swiglu', clamp_limit=None, fp8_activations=False, first_expert=0",
    "PackedTensor": "source, requires_grad=False",
    "convert": "model, filter=None, *, format='mxfp8', group_size=None, fp8_activations=False, progress=True",
    "fuse": "model",
    "warm_up": "model",
    "from_pretrained": "name_or_folder, *, format=None, group_size=None, fp8_activations=None, device='cpu', "
    "progress=True, **kwargs",
    "load_checkpoint": "model, path, *, device='cpu', strict=True, progress=True",
}
MEMBERS = {
    "ScalingType": ["TensorWise", "RowWise", "BlockWise1x16", "BlockWise1x32", "BlockWise1x128", "BlockWise128x128"],
    "SwizzleType": ["NO_SWIZZLE", "SWIZZLE_32_4_4", "SWIZZLE_32_8", "SWIZZLE_MN_K4", "SWIZZLE_128"],
}

# From the top. A part may import itself and those on later lines. A module belongs to the longest name that fits it.
LAYERS = [
    ["__main__"],
    ["vllm"],
    ["cli", "jax", "torch"],
    ["tuning"],
    ["__init__"],
    ["ops", "runtime.kernel"],
    ["weights", "tuning.kernel_tuner", "runtime.kernel_repeats"],
    ["tuning.search", "runtime.kernel_launch"],
    ["gemm", "core"],
    ["tuning.tuning_file"],
    ["tuning.calls", "tuning.tokens"],
    ["reference"],
    ["weights.description"],
    ["weights.formats"],
    ["core.plan", "core.checks", "migrations"],
    ["core.sampling", "core.token_axes"],
    ["interop"],
    ["runtime"],
    ["core.formats"],
]
# The only files or packages that import each library.
IMPORTERS = {
    "cuda": ("runtime/",),
    "vllm": ("vllm/",),
    "torch": ("torch/", "vllm/", "interop/torch_adapter.py"),
    "cupy": ("interop/cupy_adapter.py",),
    "jax": ("jax/",),
    "rich": ("cli/", "torch/", "runtime/progress.py"),
}


def spelled(function):
    """Its parameters and their defaults, with no annotations."""
    plain = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(plain))[1:-1]


def public(thing):
    return {name for name, value in vars(thing).items() if not name.startswith("_") and not inspect.ismodule(value)}


def test_the_public_names():
    names = {name for name in SIGNATURES if "." not in name} | set(MEMBERS) | {"Error"}
    assert set(nvkern.__all__) == public(nvkern) >= names
    calls = [
        line for file in Path(__file__).parent.glob("compat/*/calls.jsonl") for line in file.read_text().splitlines()
    ]
    released = {OPS[json.loads(line)["op"]].public_name for line in calls}
    assert released and released <= names, "a release pins the signatures of its new ops"
    assert [name for name in nvkern.__all__ if not getattr(nvkern, name).__doc__] == []
    assert nvkern.tgv_gemm_sm100 is nvkern.tgv_gemm
    assert issubclass(nvkern.Error, RuntimeError)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    assert spelled(operator.attrgetter(name)(nvkern)) == SIGNATURES[name]


def test_the_public_members():
    properties = {"in_features", "out_features", "is_loaded"}
    assert public(nvkern.MxFp8MarlinLinear) == {"set_weight", "forward", "fuse", "close"} | properties
    assert all(isinstance(getattr(nvkern.MxFp8MarlinLinear, name), property) for name in properties)
    kernel = nvkern.Kernel("__global__ void f() {}", "f")
    assert public(nvkern.MxFp8MarlinLinear(32, 16)) == public(kernel) == set()
    assert public(nvkern.Kernel) == {"compile", "tune", "tuned"}


@pytest.mark.parametrize("name", MEMBERS)
def test_enums_have_torchs_names_and_values(name):
    assert [(member.value, member.name) for member in getattr(nvkern, name)] == list(enumerate(MEMBERS[name]))


def test_the_names_for_torch():
    import nvkern.torch as module

    assert set(module.__all__) == public(module)
    assert {name: spelled(getattr(module, name)) for name in module.__all__} == TORCH_SIGNATURES


def test_the_names_for_jax():
    import nvkern.jax as module

    assert set(module.__all__) == public(module)
    assert {name: spelled(getattr(module, name)) for name in module.__all__} == {
        "launch": "kernel, *args, grid, block, shared_bytes=0, cluster=None, pdl=False",
        "overlap": "function",
    }


def imports():
    """Each file's path in the package, with the full name of each thing that it imports anywhere."""
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                yield from (
                    (path.relative_to(PACKAGE).as_posix(), prefix + each.name.split(".")) for each in node.names
                )


def test_imports_point_down():
    depths = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}

    def part_of(names):
        fitting = [part for length in (2, 1) if (part := ".".join(names[:length])) in depths]
        return fitting[0] if fitting else None

    wrong = []
    for file, (library, *inside) in imports():
        source, target = part_of(file.removesuffix(".py").split("/")), part_of(inside) or "__init__"
        assert source, f"{file} needs a place in LAYERS"
        if library == "nvkern" and source != target and depths[target] <= depths[source]:
            wrong.append(f"{file} imports {target}")
    assert wrong == []


def test_each_library_is_imported_in_its_own_place():
    found = {(file, library) for file, (library, *_) in imports() if library in IMPORTERS}
    assert {library for _, library in found} == set(IMPORTERS)
    assert {(file, library) for file, library in found if not file.startswith(IMPORTERS[library])} == set()

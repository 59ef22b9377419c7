"""The custom ops, and torch.compile through the ordinary functions. Each result must have the eager call's bits."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import nvkern
import nvkern.torch
from nvkern import ScalingType, SwizzleType
from nvkern.core import dispatch
from nvkern.core.plan import OPS
from nvkern.tuning import operands, samples
from nvkern.weights.description import LAYOUT_VERSION
from tests.support import op_calls
from tests.support.backends import BACKENDS
from tests.support.processes import ROOT

N, K, H = 48, 256, 64
TOKENS = (7, 2, 4, 24, 130)  # 4 and 24 are also sizes of fixed axes, and 130 needs a second tile of swizzled scales
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TorchScaling, TorchSwizzle = torch.nn.functional.ScalingType, torch.nn.functional.SwizzleType


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


class Data:
    """Weights. The functions below take it, bf16 `x` of `[tokens, K]`, and fp32 `mix` of `[tokens, 24]`."""

    def __init__(self, device):
        self.device = device
        self.dense, self.bias, self.norm = self.half(N, K), self.half(N), self.half(H)
        self.row, self.block = nvkern.quantize(self.dense, "fp8_row"), nvkern.quantize(self.dense, "fp8_128x128")
        self.mx, self.nv = nvkern.quantize(self.dense, "mxfp8"), nvkern.quantize(self.dense, "nvfp4", swizzle=True)
        self.fn, self.scale, self.base = self.half(24, K).float() / 16, self.half(3).float(), self.half(24).float()
        self.layer = nvkern.MxFp8MarlinLinear(K, N)
        self.layer.set_weight(*self.mx, bias=self.bias)
        order = torch.randperm(K, dtype=torch.int32, device=device)
        self.uint4 = nvkern.PackedWeight(*nvkern.quantize(self.half(64, K), "uint4"), "uint4", order=order)
        self.fp8 = nvkern.PackedWeight(*self.block, "fp8_128x128")
        self.gate_up, self.down = self.half(3, 2 * H, K), self.half(3, K, H)
        self.stacks = [
            nvkern.PackedWeight(*nvkern.quantize(w, "fp8_row"), "fp8_row") for w in (self.gate_up, self.down)
        ]
        self.offs = torch.tensor([1, 1, 100], dtype=torch.int32, device=device)
        self.block_stack = nvkern.quantize(self.gate_up, "fp8_128x128")
        self.module = nvkern.torch.convert(torch.nn.Linear(K, N, device=device))

    def half(self, *shape):
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16)

    def inputs(self, tokens):
        return self.half(tokens, K), self.half(tokens, 24).float()


def swiglu(d, x, mix):
    plain = nvkern.fused_weighted_swiglu_act_quant(x)
    return plain, nvkern.fused_weighted_swiglu_act_quant(x, mix[:, 0], True, limit=1.5)


def formats(d, x, mix):
    results = [nvkern.swizzle_scales(nvkern.quantize(x, "mxfp8")[1]), nvkern.quantize(d.dense, "fp8_128x128")]
    for format in ("fp8_tensor", "fp8_row", "fp8_1x128", "mxfp8", "mxfp4", "nvfp4", "int4", "uint4"):
        swizzle = format in ("mxfp4", "nvfp4")
        results.append(nvkern.dequantize(*nvkern.quantize(x, format, swizzle=swizzle), format, swizzle=swizzle))
    scale, tensor = x.new_full((1,), 0.01, dtype=torch.float32), ScalingType.TensorWise
    a, _, amax = nvkern.quantize(
        x.T, "fp8_tensor", dtype=torch.float8_e5m2, scale=scale, return_amax=True, align_rows=True
    )
    b, scale_b = nvkern.quantize(x.T, "fp8_tensor", align_rows=True)
    return [*results, a, amax, nvkern.scaled_mm(a, b.T, scale, tensor, scale_b, tensor)]


def scaled_products(d, x, mix):
    (a, scale), row = nvkern.quantize(x, "fp8_row"), ScalingType.RowWise
    product = nvkern.scaled_mm(a, d.row[0].T, scale, row, d.row[1].T, row, bias=d.bias)
    a, scale = nvkern.quantize(x, "fp8_1x128")
    blocks = (a, d.block[0].T, scale, ScalingType.BlockWise1x128, d.block[1].T, ScalingType.BlockWise128x128)
    wide = nvkern.scaled_mm(*blocks, output_dtype=torch.float32, contraction_dim=(1, 0))
    nvkern.scaled_addmm_(wide, *blocks, alpha=2)
    return nvkern.scaled_addmm(product, *blocks, alpha=0.5, beta=-1.0), wide


def torch_enums(d, x, mix):
    a, scales = nvkern.quantize(x, "nvfp4", swizzle=True)
    recipes = [TorchScaling.BlockWise1x16, TorchScaling.TensorWise]
    swizzles = [TorchSwizzle.SWIZZLE_32_4_4, TorchSwizzle.NO_SWIZZLE]
    return nvkern.scaled_mm(a, d.nv[0].T, scales, recipes, d.nv[1], recipes, swizzles, swizzles)


def tgv(d, x, mix):
    a, scale = nvkern.quantize(x, "mxfp8")
    scaled = nvkern.tgv_gemm(a, d.mx[0].T, a_descale=scale, b_descale=d.mx[1], swizzle=SwizzleType.NO_SWIZZLE)
    dense = nvkern.tgv_gemm_sm100(x, nvkern.transposed(d.dense), d.bias, pdl=True, constant_b=True)
    a, scales = nvkern.quantize(x, "nvfp4")  # plain, beside the weight's swizzled ones
    two_levels = {"a": a, "b": d.nv[0].T, "a_descale": scales, "b_descale": d.nv[1]}
    return scaled, dense, nvkern.tgv_gemm(**two_levels), nvkern.tgv_gemm(**two_levels, out=torch.empty_like(dense))


def layers(d, x, mix):
    return d.layer(x), d.module(x[None]), d.module(x.half())


def packed(d, x, mix):
    gated = nvkern.linear(x[None], d.uint4, activation="swiglu_oai", clamp_limit=7.0)
    total = nvkern.linear(x, d.dense, d.bias)
    nvkern.linear(x, d.fp8, addend=total, fp8_activations=True, out=total)
    return gated, total


def experts(d, x, mix):
    ids, weights = nvkern.moe_route(mix[:, :4], 2)
    total = nvkern.moe(x, ids, weights, d.gate_up, d.stacks[1], activation="geglu", clamp_limit=7.0, first_expert=1)
    nvkern.moe(x, ids.long(), weights, *d.stacks, addend=total, fp8_activations=True, out=total)
    (a, scale), (b, scale_b) = nvkern.quantize(x, "fp8_1x128"), d.block_stack
    scaling = scale, TorchScaling.BlockWise1x128, scale_b.mT, TorchScaling.BlockWise128x128
    scaled = nvkern.scaled_grouped_mm(a, b.mT, *scaling, offs=d.offs)
    return total, scaled, nvkern.grouped_mm(x, nvkern.transposed(d.gate_up), offs=d.offs)


def mhc(d, x, mix):
    residual = x.view(-1, 4, H)
    given = nvkern.mhc_pre_big_fuse(mix, mix[:, 0].abs(), residual, d.scale, d.base, 4 * residual.shape[-1])
    prenorm = nvkern.mhc_pre_big_fuse_with_prenorm(mix[None], residual, d.scale, d.base, sinkhorn_repeat=3)
    post, comb, y = nvkern.mhc_pre(residual, d.fn, d.scale, d.base, mhc_post_mult_value=2.0)
    residual = nvkern.mhc_post(y, residual, post, comb)
    fused = nvkern.mhc_fused_post_pre(y, residual, post, comb, d.fn, d.scale, d.base, d.norm)
    return given, prenorm, fused, nvkern.hc_head(fused[0], d.fn[:4], d.scale[:1], d.base[:4], 1e-6, 1e-6)


def given_outputs(d, x, mix):
    wide, scale = x.new_zeros(len(x), 2 * N), mix.new_empty(len(x), 1)
    d.layer(x, out=wide[:, N:])
    data, _ = nvkern.quantize(x, "fp8_row", out=(torch.empty_like(x, dtype=torch.float8_e4m3fn), scale))
    residual = x.view(-1, 4, H).clone()
    nvkern.mhc_post(x[:, :H], residual, mix[:, :4], mix[:, 8:].view(-1, 4, 4), out=residual)
    return wide, data, scale, residual


FUNCTIONS = (swiglu, formats, scaled_products, torch_enums, tgv, layers, packed, experts, mhc, given_outputs)


def bits(tensor):
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))


def assert_same_bits(actual, expected):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert torch.equal(bits(got), bits(wanted))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_one_graph_serves_every_token_count(function):
    data, counter = Data("cpu"), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for tokens in TOKENS:
        inputs = data.inputs(tokens)
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_same_bits(compiled(data, *inputs), function(data, *inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("function", (scaled_products, layers, packed, experts, mhc))
def test_every_size_and_number_may_be_dynamic(function):
    data = Data("cpu")
    compiled = torch.compile(function, backend="eager", fullgraph=True, dynamic=True)
    for tokens in (7, 9, 1):
        inputs = data.inputs(tokens)
        assert_same_bits(compiled(data, *inputs), function(data, *inputs))


@pytest.mark.parametrize("function", (swiglu, torch_enums, tgv, layers, mhc))
def test_token_count_may_depend_on_data(function):
    data = Data("cpu")

    def expert(x, mix):
        (chosen,) = torch.where(mix[:, 0] > 0)
        return function(data, x[chosen], mix[chosen])

    compiled = torch.compile(expert, backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x, mix in (data.inputs(9), (data.half(9, K), -torch.ones(9, 24))):
            assert_same_bits(compiled(x, mix), expert(x, mix))


def test_a_changed_scalar_is_not_stale():
    x = Data("cpu").half(3, K)

    def clamped(x, limit):
        return nvkern.fused_weighted_swiglu_act_quant(x, limit=limit)

    compiled = torch.compile(clamped, backend="aot_eager", fullgraph=True)
    for limit in (0.5, 1.0, 1.5, float("inf"), 0.5):
        assert_same_bits(compiled(x, limit), clamped(x, limit))


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_keeps_weight_layouts_and_in_place_writes(device):
    data = Data(device)

    def block(total, x, mix):
        a, scale = nvkern.quantize(x, "fp8_row")
        nvkern.scaled_addmm_(total, a, data.row[0].T, scale, ScalingType.RowWise, data.row[1].T, ScalingType.RowWise)
        return [function(data, x, mix) for function in (swiglu, torch_enums, tgv, layers, packed)]

    compiled = torch.compile(block, fullgraph=True)
    for tokens in (7, 12):
        total, inputs = data.half(tokens, N), data.inputs(tokens)
        expected_total = total.clone()
        for tensor in (total, *inputs):
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_same_bits((compiled(total, *inputs), total), (block(expected_total, *inputs), expected_total))


@pytest.mark.gpu
def test_compiled_cuda_graphs_replay_and_see_new_weights():
    def build():
        return nvkern.torch.convert(torch.nn.Sequential(torch.nn.Linear(K, 64), torch.nn.Linear(64, N)).cuda())

    model, counters = build(), torch._dynamo.utils.counters
    counters.clear()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for step in range(6):  # the first call warms up, the second records and the rest replay
            if step == 4:
                model.load_state_dict(build().state_dict())
            x = torch.randn(3, K, device="cuda", dtype=torch.bfloat16)
            assert_same_bits(compiled(x), model(x))
    assert counters["inductor"]["cudagraph_skips"] == 0


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "nvkern":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


def test_every_op_passes_opcheck(monkeypatch):
    data, recorder = Data("cpu"), Recorder()
    inputs, sampled = data.inputs(5), []
    for signature, scalars in (samples.rehearse(name)[-1] for name in op_calls.SAMPLED):
        arrays = tuple(map(BACKENDS["torch-cpu"].put, operands.values_of(signature)))
        sampled.append((signature.op, arrays, signature.options, scalars))
    with monkeypatch.context() as patch, recorder:
        for module in [module for name, module in sys.modules.items() if name.startswith("nvkern.ops.")]:
            patch.setattr(module, "call", nvkern.torch.custom_ops._traced_call, raising=False)
        for function in FUNCTIONS:
            function(data, *inputs)
        torch.ops.nvkern._mxfp8_unpack(*torch.ops.nvkern._mxfp8_pack(*data.mx, None, N, K, None), None)
        buffer = torch.ops.nvkern._pack_weight(*data.mx, None, None, "mxfp8", None, None, LAYOUT_VERSION)
        torch.ops.nvkern._unpack_weight(buffer, "mxfp8", None, N, K, None, None, False, False, None, LAYOUT_VERSION)
        for op, arrays, options, scalars in sampled:
            results = nvkern.torch.custom_ops._traced_call(op, arrays, options, scalars)
            nvkern.torch.custom_ops._traced_call(op, arrays, options, scalars, results)
    assert {op._opname.lstrip("_").removesuffix("_out") for op in recorder.calls} == OPS.keys() - {"mxfp8_fuse"}
    # opcheck looks for a changed input with allclose, which torch lacks for one-byte floats.
    monkeypatch.setattr(torch, "allclose", lambda a, b, **_: torch.equal(bits(a), bits(b)))
    for op, arguments in recorder.calls.items():
        torch.library.opcheck(op, arguments)


def test_each_schema_extends_the_one_that_exported_files_store():
    """The file has each op as it was first released. write.py adds a release's new ops, and no line is changed."""
    schemas = {schema.name: schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("nvkern::")}
    released = list(map(torch._C.parse_schema, (ROOT / "tests/compat/custom_op_schemas.txt").read_text().splitlines()))
    assert schemas.keys() >= {old.name for old in released}
    for old in released:
        new = schemas[old.name]
        (old_inputs, old_results), (inputs, results) = (str(each).split(") -> ") for each in (old, new))
        assert f"{inputs}, ".startswith(f"{old_inputs}, ") and results == old_results
        assert all(argument.has_default_value() for argument in new.arguments[len(old.arguments) :])
    names = {name.removeprefix("nvkern::").removesuffix("_out") for name in schemas}
    assert {name for name in names if not name.startswith("_")} <= set(nvkern.__all__)


def test_a_call_without_the_added_arguments_keeps_its_meaning():
    data = Data("cpu")
    a, (scale, factor) = nvkern.quantize(data.half(128, K), "nvfp4", swizzle=True)
    b, b_scale = data.nv[0].T, data.nv[1][0]
    expected = nvkern.tgv_gemm(a, b, a_descale=scale, b_descale=b_scale, global_scale=factor)
    stored, out = (a, b, None, scale.view(128, -1), b_scale, factor, False, 1, False), torch.empty_like(expected)
    torch.ops.nvkern.tgv_gemm_out(*stored, out)
    assert_same_bits([torch.ops.nvkern.tgv_gemm(*stored), out], [expected] * 2)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_write_into_a_saved_tensor_is_noticed(backend):
    data = Data("cpu")
    x, out = data.half(3, K), data.half(3, N)
    loss = (data.half(3, N).requires_grad_() * out).sum()
    torch.compile(lambda: data.layer(x, out=out), backend=backend, fullgraph=True)()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_eager_calls_bypass_the_dispatcher():
    data = Data("cpu")
    with Recorder() as recorder:
        layers(data, *data.inputs(2))
    assert recorder.calls == {}
    assert nvkern.ops.linear.mxfp8.call is dispatch.call
    assert dispatch.call.__code__.co_filename == dispatch.__file__


def test_importing_nvkern_leaves_torch_alone():
    subprocess.run(
        [sys.executable, "-c", "import sys, nvkern; assert 'torch' not in sys.modules"], check=True, cwd=ROOT
    )


@pytest.mark.parametrize("how", ["eager", "op", "compiled"])
def test_forward_works_and_backward_raises(how):
    data = Data("cpu")
    x = data.half(3, K).requires_grad_()

    def residual(x):  # the sum gives x another way to a gradient, which must not hide the missing one
        return data.layer(x).sum() + nvkern.fused_weighted_swiglu_act_quant(x)[1].sum() + x.sum()

    def through_op(x):
        return torch.ops.nvkern._mxfp8_linear(x, *data.layer._weight, True, None).sum() + x.sum()

    compiled = torch.compile(residual, backend="aot_eager", fullgraph=True)
    loss = {"eager": residual, "op": through_op, "compiled": compiled}[how](x)
    with pytest.raises(RuntimeError, match="for inference and have no backward"):
        loss.backward()


def test_writing_into_out_is_refused_where_a_gradient_is_wanted():
    data = Data("cpu")
    x, out = data.half(3, K).requires_grad_(), data.half(3, N)
    compiled = torch.compile(lambda: data.layer(x, out=out), backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="have no backward"):
        compiled()
    with torch.no_grad():
        assert_same_bits(compiled(), data.layer(x))


def tgv_of_plain_scales(d, x):
    a, scale = nvkern.quantize(x, "mxfp8")
    return nvkern.tgv_gemm(a, d.mx[0].T, a_descale=scale, b_descale=d.mx[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d, x: d.module(x[:, :64]), "must be the weight's K, 256"),
        (lambda d, x: nvkern.tgv_gemm(x, d.dense.T.contiguous()), "it must be column-major"),
        (lambda d, x: nvkern.quantize(x.to(torch.complex64), "mxfp8"), "x has dtype torch.complex64"),
        (lambda d, x: nvkern.quantize(x, "mxfp8", stream=0), "stream was given"),
        (lambda d, x: nvkern.linear(x, d.uint4, fp8_activations=True), "the weight is uint4"),
        (lambda d, x: d.layer(x, out=x), "out is bfloat16"),
        (lambda d, x: tgv_of_plain_scales(d, x.repeat(128, 1)), "fits both plain and swizzled"),
    ],
)
def test_compiled_code_gives_the_same_complaints(call, message):
    data = Data("cpu")
    with pytest.raises((RuntimeError, ValueError), match=message):
        torch.compile(call, backend="aot_eager", fullgraph=True)(data, data.half(3, K))


def test_a_graph_break_leaves_the_result_alone():
    data = Data("cpu")

    def reload_and_run(x):
        data.layer.set_weight(*nvkern.quantize(data.dense * 2, "mxfp8"))
        return data.layer(x + 1) * 2

    x = data.half(3, K)
    assert_same_bits(torch.compile(reload_and_run, backend="eager")(x), reload_and_run(x))


def test_an_exported_model_runs():
    data = Data("cpu")
    tokens = {"input": {0: torch.export.Dim("tokens", min=2)}}
    exported = torch.export.export(data.module, (data.half(3, K),), dynamic_shapes=tokens, strict=True)
    x = data.half(9, K)
    assert_same_bits(exported.module()(x), data.module(x))


class Gated(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return nvkern.linear(x, self.weight, activation="swiglu")


def test_one_compiled_function_serves_packed_weights_of_any_size_and_sees_new_values():
    data = Data("cpu")
    compiled = torch.compile(nvkern.linear, backend="aot_eager", fullgraph=True)
    for format, n, k in ("int4", 40, 96), ("int4", 17, 256), ("int4", 300, 384), ("nvfp4", 17, 256):
        x, weight = data.half(3, k), nvkern.PackedWeight(*nvkern.quantize(data.half(n, k), format), format)
        for _ in range(2):
            assert_same_bits(compiled(x, weight), nvkern.linear(x, weight))
            weight.copy_(*nvkern.quantize(data.half(n, k), format))


def test_an_exported_program_holds_its_packed_weight_and_refuses_another_layout(tmp_path):
    data = Data("cpu")
    model, x = Gated(data.uint4), data.half(9, K)
    tokens = {"x": {0: torch.export.Dim("tokens", min=2)}}
    exported = torch.export.export(model, (data.half(3, K),), dynamic_shapes=tokens, strict=True)
    torch.export.save(exported, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert_same_bits(loaded(x), model(x))

    (node,) = loaded.graph.find_nodes(op="call_function", target=torch.ops.nvkern.linear.default)
    assert node.args[-1] == LAYOUT_VERSION
    node.args = (*node.args[:-1], LAYOUT_VERSION + 1)
    loaded.recompile()
    with pytest.raises(ValueError, match=f"packed layout {LAYOUT_VERSION + 1}, but this nvkern has layout"):
        loaded(x)


def test_exported_experts_serve_any_number_of_tokens(tmp_path):
    data = Data("cpu")

    class Experts(torch.nn.Module):
        def forward(self, x, mix):
            routed = nvkern.moe(x, *nvkern.moe_route(mix[:, :4], 2), data.gate_up, data.stacks[1])
            return nvkern.grouped_mm(routed, data.gate_up.mT, offs=data.offs)

    tokens, inputs = {0: torch.export.Dim("tokens", min=2)}, data.inputs(9)
    exported = torch.export.export(Experts(), data.inputs(3), dynamic_shapes=(tokens, tokens), strict=True)
    torch.export.save(exported, tmp_path / "model.pt2")
    assert_same_bits(torch.export.load(tmp_path / "model.pt2").module()(*inputs), Experts()(*inputs))


def test_an_eager_write_of_a_result_that_wants_a_gradient_is_refused():
    x = torch.ones(2, 32, dtype=torch.bfloat16, requires_grad=True)
    weight, out = torch.ones(16, 32, dtype=torch.bfloat16), torch.zeros(2, 16, dtype=torch.bfloat16)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no backward pass"):
        nvkern.tgv_gemm(x, weight.T, out=out)
    assert not out.any()
    with torch.no_grad():
        assert nvkern.tgv_gemm(x, weight.T, out=out).eq(32).all()

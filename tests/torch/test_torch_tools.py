"""What walks, wraps, traces or adapts a converted model either works, or raises a message that names nvkern's layer."""

import copy
import io

import accelerate
import peft
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

import nvkern
from nvkern import ScalingType, SwizzleType
from nvkern.torch import Linear, PackedTensor, convert
from tests.support.families import assert_like_twin, prompt, tiny, twin_of
from tests.support.torchscript import jit

NAMED = r"nvkern\.torch\.Linear|nvkern's layer"
MX, SWIZZLED = ScalingType.BlockWise1x32, SwizzleType.SWIZZLE_32_4_4


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def mlp(**options):
    return convert(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)).bfloat16(), **options)


def rows(count=3, width=64):
    return torch.randn(count, width, dtype=torch.bfloat16)


def pair(family, **sizes):
    dense = tiny(family, **sizes)
    model = convert(copy.deepcopy(dense), format="int4", group_size=32)
    return model, twin_of(model, dense)


def test_a_model_counts_its_parameters_and_their_real_bytes():
    model, twin = pair("llama")
    assert model.num_parameters() == twin.num_parameters() and model.dtype == torch.bfloat16
    assert [(name, p.shape) for name, p in model.named_parameters()] == [
        (n, p.shape) for n, p in twin.named_parameters()
    ]
    stored = sum(each.nbytes for each in model.state_dict().values())
    assert stored < model.get_memory_footprint(False) < 1.2 * stored  # a packed row also has a factor


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_products_with_a_weight_dequantise_it(mode):
    weight, x = mlp(format="nvfp4")[0].weight, rows(6).view(2, 3, 64)
    products = [
        lambda w: functional.linear(x, w),
        lambda w: x @ w.T,
        lambda w: w @ x.mT,
        lambda w: torch.einsum("abk,nk->abn", x, w),
        lambda w: x @ w.view(2, 64, 64)[1, 16:].t(),
    ]
    with mode():
        for product in products:
            torch.testing.assert_close(product(weight), product(weight.dequantize()))


@pytest.mark.parametrize(
    "use",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.weight.data.copy_(torch.zeros(128, 64)),
        lambda layer: setattr(layer.weight, "data", torch.zeros(128, 64)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(128, 64))),
        lambda layer: layer.weight.chunk(2),
        lambda layer: layer.weight.numpy(),
        lambda layer: layer.reset_parameters(),
        lambda layer: nn.utils.parameters_to_vector(layer.parameters()),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: parametrizations.weight_norm(layer)(rows()),
        lambda layer: jit("script")(nn.Sequential(layer)),
        lambda layer: get_model_state_dict(nn.Sequential(layer)),
        lambda layer: torch.func.functional_call(layer, {"weight": torch.zeros(128, 64)}, rows()),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_all_else_is_refused_by_name(use, mode):
    layer = mlp()[0]
    with mode(), pytest.raises((RuntimeError, AttributeError), match=NAMED):
        use(layer)


def test_a_layer_is_never_sharded_or_replicated_as_a_dense_copy():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        for wrap in (
            lambda model: parallelize_module(model, mesh, {"0": ColwiseParallel()}),
            lambda model: fully_shard(model, mesh=mesh),
            lambda model: nn.parallel.DistributedDataParallel(model.append(nn.LayerNorm(32))),
        ):
            with pytest.raises(RuntimeError, match=NAMED):
                wrap(mlp())
    finally:
        torch.distributed.destroy_process_group()


def test_a_layer_made_under_inference_mode_or_with_empty_weights_loads():
    with torch.inference_mode():
        frozen = mlp()[0]
    with accelerate.init_empty_weights():
        empty = Linear(64, 128)
    source, x = mlp()[0], rows()
    for layer in (frozen, empty):
        layer.load_state_dict(source.state_dict())
        assert torch.equal(layer(x), source(x))
    assert source.to("meta")(x.to("meta")).shape == (3, 128)


def test_lora_on_experts_is_refused_by_name():
    config = peft.LoraConfig(target_modules=[], target_parameters=["mlp.gate.weight", "mlp.experts.down_proj"])
    with pytest.raises(RuntimeError, match=r"down_proj of an nvkern\.torch\.\w*Experts was replaced"):
        peft.get_peft_model(convert(tiny("qwen3_moe")), config)(prompt())


def test_functional_call_takes_another_models_parameters():
    model, other, x = mlp(), mlp(format="int4"), rows()
    assert torch.equal(torch.func.functional_call(model, dict(other.named_parameters()), x), other(x))
    model.load_state_dict((other := mlp()).state_dict(keep_vars=True))
    assert torch.equal(model(x), other(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
        lambda model, x: jit("trace")(lambda x: model(x), (x,)),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: make_fx(model)(x),
    ],
)
def test_a_traced_model_follows_its_input(trace):
    model, x = mlp(), rows()
    assert torch.equal(trace(model, rows())(x), model(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_fused_model_is_saved_and_serves_any_token_count(strict):
    layer = convert(tiny("qwen2_moe"), format="fp8_row").model.layers[0].mlp
    shapes, file, x = ({1: torch.export.Dim("tokens", min=2)},), io.BytesIO(), rows(9)[None]
    torch.export.save(
        torch.export.export(layer, (rows()[None].requires_grad_(),), dynamic_shapes=shapes, strict=strict), file
    )
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), layer(x))


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v4", "mamba"])
def test_a_fused_model_compiles_whole_and_its_weights_are_static_inputs(family):
    model, inputs = convert(tiny(family, num_hidden_layers=2), format="int4", group_size=32), []

    def backend(graph, examples):
        nodes = graph.graph.find_nodes(op="placeholder")
        inputs.extend(node for node, x in zip(nodes, examples, strict=True) if getattr(x, "dtype", 0) is torch.uint8)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples) if family == "mamba" else graph

    with torch.no_grad():
        compiled = torch.compile(model, backend=backend, fullgraph=True)(prompt(2), use_cache=False).logits
        assert torch.equal(compiled, model(prompt(2), use_cache=False).logits)
    # A CUDA graph would copy any other input before each replay.
    assert inputs and all(node.meta["tensor_dict"]["_dynamo_static_input_type"] for node in inputs)


@torch.no_grad()
def test_a_compiled_model_follows_its_parameters_however_they_change():
    model, x = mlp(), rows()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), model(x))
    for change in (
        lambda other: model.load_state_dict(other.state_dict()),
        lambda other: model[0]._parameters.update(weight=other[0].weight),
        lambda other: setattr(model[2].weight, "data", other[2].weight),
        lambda other: accelerate.utils.set_module_tensor_to_device(model, "0.weight", "cpu", other[0].weight),
    ):
        before = model(x)
        change(mlp())
        assert torch.equal(compiled(x), model(x)) and not torch.equal(model(x), before)
    other = mlp()
    swapped = torch.compile(
        lambda: torch.func.functional_call(model, dict(other.named_parameters()), x), backend="eager"
    )
    assert torch.equal(swapped(), other(x)) and torch.equal(compiled(x), model(x))
    assert torch.equal(torch.compile(copy.deepcopy(other), backend="eager", fullgraph=True)(x), other(x))


def test_a_compiled_layer_passes_gradients():
    model, x = mlp(), rows().requires_grad_()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (compiled, model)))


def test_compiled_and_exported_layers_round_many_tokens_to_fp8():
    model = mlp(format="fp8_row", fp8_activations=True)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for x in map(rows, (3, 70, 5)):
        assert torch.equal(compiled(x), model(x))
    exported = torch.export.export(model, (rows(),), dynamic_shapes=({0: torch.export.Dim("tokens", min=2)},))
    assert torch.equal(exported.module()(x := rows(70)), model(x))


def test_fake_tensors_get_the_results_shapes():
    model, real = mlp(), rows()
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = rows(5)
        results = model(x), *nvkern.quantize(x, "mxfp8"), nvkern.quantize(real, "fp8_row")[1]
    assert [tuple(each.shape) for each in results] == [(5, 32), (5, 64), (5, 2), (3, 1)]
    assert all(type(each) is type(x) for each in results)


def mx_operands(x, weight):
    (a, scale_a), (b, scale_b) = (nvkern.quantize(each, "mxfp8", swizzle=True) for each in (x, weight))
    return a, b.T, scale_a, MX, scale_b, MX, SWIZZLED, SWIZZLED


@pytest.mark.parametrize(
    "transform", [torch.func.functionalize, torch.compile(fullgraph=True)], ids=["pure", "inductor"]
)
def test_writes_with_e8m0_scales_can_be_transformed(transform):
    def accumulate(total, x, weight):
        total = total.clone()
        nvkern.scaled_addmm_(total, *mx_operands(x, weight))
        out = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(len(x), 4, dtype=torch.uint8)
        nvkern.quantize(x, "mxfp8", out=(out[0], out[1].view(torch.float8_e8m0fnu)))
        return total, nvkern.scaled_mm(*mx_operands(x, weight), out=torch.empty_like(total)), out[1]

    inputs = rows(3, 32), rows(3, 128), rows(32, 128)
    assert all(map(torch.equal, transform(accumulate)(*inputs), accumulate(*inputs)))


def test_swizzled_scales_of_a_token_count_that_depends_on_data():
    def chosen(x, weight):
        operands = mx_operands(x[x[:, 0] > 0], weight)
        a, b, scale_a, _, scale_b, *_ = operands
        return nvkern.scaled_mm(*operands), nvkern.tgv_gemm(a, b, a_descale=scale_a, b_descale=scale_b)

    compiled, weight = torch.compile(chosen, backend="aot_eager", fullgraph=True), rows(32, 128)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in rows(9, 128), -rows(9, 128).abs():
            assert all(map(torch.equal, compiled(x, weight), chosen(x, weight)))


def test_autocast_sets_the_type_of_a_layers_result():
    model, x = mlp(), rows()
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(model(x), model(x.half()))
    model, twin = (each.float() for each in pair("qwen3_moe"))
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        found, expected = (each(prompt()).logits for each in (model, twin))
    assert (
        found.dtype == expected.dtype and torch.cosine_similarity(found.float(), expected.float(), -1).median() > 0.999
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("where", ["memory", "disk", "by map"])
@pytest.mark.parametrize("preloaded", [None, ["Qwen3MoeDecoderLayer"], ["Qwen3MoeAttention", "Experts"]])
def test_accelerate_offloads_the_weights(device, where, preloaded, tmp_path):
    model, twin = pair("qwen3_moe")
    if where == "memory":
        accelerate.cpu_offload(model, torch.device(device), preload_module_classes=preloaded)
    elif where == "disk":
        accelerate.disk_offload(model, tmp_path, torch.device(device), preload_module_classes=preloaded)
    else:
        places = {"model": "disk", "lm_head": "disk"}
        accelerate.dispatch_model(model, places, device, offload_dir=tmp_path, preload_module_classes=preloaded)
    with torch.no_grad():
        found, expected = model(prompt()).logits.float().cpu(), twin(prompt()).logits.float()
    assert torch.cosine_similarity(found, expected, -1).median() > 0.999
    assert all(each.packed.is_meta for each in model.parameters() if isinstance(each, PackedTensor))


@pytest.mark.parametrize("preloaded", [None, ["Sequential"]])
def test_weights_come_back_when_accelerates_hooks_are_removed(preloaded):
    model, x = mlp(), rows()
    expected = model(x)
    accelerate.hooks.remove_hook_from_submodules(accelerate.cpu_offload(model, preload_module_classes=preloaded))
    assert torch.equal(model(x), expected)


def test_an_offloaded_model_is_saved_only_once_its_weights_are_back(tmp_path):
    model, _ = pair("llama")
    expected = model(prompt()).logits
    with pytest.raises(RuntimeError, match=r"weight of nvkern's layer has no values .*remove_hook_from_submodules"):
        accelerate.cpu_offload(model).save_pretrained(tmp_path)
    accelerate.hooks.remove_hook_from_submodules(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(nvkern.torch.from_pretrained(tmp_path)(prompt()).logits, expected)


def test_offloaded_dense_weights_are_refused_by_name():
    dense = nn.Sequential(nn.Linear(64, 32)).bfloat16()
    with pytest.raises(RuntimeError, match=r"lack '0\.weight_scale', which nvkern's layer needs"):
        convert(accelerate.cpu_offload(dense, preload_module_classes=["Sequential"]))(rows())


@pytest.mark.filterwarnings("ignore:The following device_map keys")
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_accelerate_ties_only_a_layer_that_comes_twice(place, tmp_path):
    twice, x = nn.Linear(64, 64), rows()
    model = convert(nn.Sequential(twice, nn.Linear(64, 64), twice, nn.Linear(64, 64)).bfloat16())
    expected = model(x)
    accelerate.dispatch_model(
        model, {"0": "cpu", "1": place, "2": "cpu", "3": "cpu"}, None, None, tmp_path, force_hooks=True
    )
    assert torch.equal(model(x), expected)


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        function(*inputs)
    return counter.get_total_flops()


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_moe", "deepseek_v4"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_model_counts_its_twins_flops(family, mode):
    model, twin = pair(family)
    twin.set_experts_implementation("eager")  # torch counts nothing for its own grouped product
    with mode():
        assert flops(model, prompt()) == flops(twin, prompt()) > 0


@pytest.mark.gpu
def test_a_model_that_has_run_on_a_gpu_counts_its_flops():
    (model, _), ids = pair("deepseek_v4"), prompt(device="cuda")
    with torch.no_grad():
        first = flops(model.cuda(), ids)
        assert flops(model, ids) == first > 0


def test_the_products_count_two_flops_for_each_term():
    m, n, k, row = 3, 32, 128, ScalingType.RowWise
    x, weight, stack, offs = rows(m, k), rows(n, k), rows(2 * n, k).view(2, n, k), torch.tensor([1, m]).int()
    (a, scale), (b, scale_b) = (nvkern.quantize(each, "fp8_row") for each in (x, stack))
    (a4, scale4), (b4, scale_b4) = (nvkern.quantize(each, "mxfp4") for each in (x, weight))
    order = torch.randperm(k, dtype=torch.int32)

    def marlin():
        layer = nvkern.MxFp8MarlinLinear(k, n)
        layer.set_weight(*nvkern.quantize(weight, "mxfp8"))
        return nvkern.MxFp8MarlinLinear.fuse(layer)(x)

    products = [
        lambda: nvkern.linear(x[None], weight, activation="swiglu"),
        lambda: nvkern.linear(x, nvkern.PackedWeight(b4, scale_b4, "mxfp4", order=order), out=rows(m, n)),
        marlin,
        lambda: nvkern.scaled_mm(*mx_operands(x, weight)),
        lambda: nvkern.scaled_addmm_(rows(m, n), *mx_operands(x, weight)),
        lambda: nvkern.tgv_gemm(a4, b4.T, a_descale=scale4, b_descale=scale_b4),
        lambda: nvkern.grouped_mm(x, stack.mT, offs=offs),
        lambda: nvkern.scaled_grouped_mm(a, b.mT, scale[:, 0], row, scale_b[..., 0], row, offs=offs),
    ]
    assert list(map(flops, products)) == [2 * m * n * k] * len(products)
    routed, down = nvkern.moe_route(rows(m, 2), 2), rows(k, n)[None]
    assert flops(nvkern.moe, x, *routed, stack.view(1, 2 * n, k), down) == 2 * 2 * m * 3 * n * k
    arrays = x, rows(4 * m, k).view(m, 4, k), *map(torch.ones, ((m, 4), (m, 16), (24, 4 * k), 3, 24)), None
    assert flops(nvkern.mhc_fused_post_pre, *arrays) == 2 * m * 4 * k * (4 + 24)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", [lambda f, x: jit("trace")(f, x), lambda f, x: make_fx(f)(x)], ids=["jit", "make_fx"])
@torch.no_grad()
def test_traced_ops_and_hyper_connections_follow_their_input(trace):
    mixer, weight = convert(tiny("deepseek_v4")).model.layers[0].attn_hc.requires_grad_(False), rows(32)

    def function(x):
        return nvkern.linear(mixer(x.view(1, 2, 4, 64))[2], weight)

    assert torch.equal(trace(function, rows(8))(x := rows(8)), function(x))


def test_a_weight_can_be_put_in_shared_memory():
    layer, x = mlp()[0], rows()
    expected = layer(x)
    assert not layer.weight.is_shared() and layer.weight.share_memory_().is_shared()
    assert torch.equal(layer(x), expected)


def test_a_backward_pass_refuses_a_weight_that_was_loaded_since():
    model = mlp()
    result = model(rows().requires_grad_())
    model.load_state_dict(mlp().state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("llama", {"use_dora": True}), ("qwen3_moe", {})])
def test_lora_adapters_run_and_learn_over_converted_layers(family, options):
    targets = ["q_proj", "v_proj", "o_proj", *["up_proj"] * (family == "llama")]
    adapted = []
    for model in pair(family, num_experts_per_tok=8):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options)
        adapted.append(peft.get_peft_model(model, config))
    assert_like_twin(*adapted)
    for model in adapted:
        model(prompt(), labels=prompt()).loss.backward()
    found, expected = (torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]) for each in adapted)
    assert torch.cosine_similarity(found, expected, 0) > 0.995
    with pytest.raises(RuntimeError, match=NAMED):
        adapted[0].merge_and_unload()


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))


@torch.no_grad()
def test_an_adapter_is_disabled_saved_loaded_and_unloaded(tmp_path):
    model = convert(tiny("llama"))
    base = model(prompt()).logits
    adapted = with_lora(model)
    expected = adapted(prompt()).logits
    adapted.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(convert(tiny("llama")), tmp_path)
    assert torch.equal(loaded(prompt()).logits, expected) and not torch.equal(expected, base)
    with adapted.disable_adapter():
        assert torch.cosine_similarity(adapted(prompt()).logits.float(), base.float(), -1).min() > 0.999
    assert torch.equal(adapted.unload()(prompt()).logits, base)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(is_reentrant):
    found = []
    for is_checkpointed in False, True:
        model = convert(tiny("llama", attention_dropout=0.25))
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        adapted = with_lora(model).train()
        adapted(prompt(), labels=prompt(), use_cache=False).loss.backward()
        found.append(torch.cat([each.grad.flatten() for each in adapted.parameters() if each.requires_grad]))
    assert torch.equal(*found) and found[0].any()


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_vocabulary_can_be_resized(is_tied):
    model, twin = pair("llama", tie_word_embeddings=is_tied)
    assert isinstance(model.lm_head, Linear) != is_tied
    for each in (model, twin):
        torch.manual_seed(1)
        each.resize_token_embeddings(150)
    assert torch.equal(model.lm_head.weight[:128], twin.lm_head.weight[:128])
    assert_like_twin(model, twin)

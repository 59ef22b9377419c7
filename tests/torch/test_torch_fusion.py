"""`fuse`: which launches a model makes, and that nothing else about it changes."""

import collections
import copy
import gc
import inspect
import io
import pickle
import weakref

import accelerate
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from nvkern.core.preparation import rehearsal
from nvkern.runtime.gpu import TYPICAL
from nvkern.torch import Linear, convert, fuse, warmup
from nvkern.torch.fusion.fused import Fused
from nvkern.tuning import ahead, tokens
from nvkern.tuning import warmup as planning
from nvkern.weights.formats import FORMATS
from tests.support import families
from tests.support.families import assert_like_twin, prompt, tiny, twin_of
from tests.support.processes import own_cache  # noqa: F401

H = 128


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def signatures(model, *inputs):
    with rehearsal() as calls:
        model(*inputs)
    return [signature for signature, _ in calls]


def launches(model, *inputs):
    return collections.Counter(each.op.name for each in signatures(model, *inputs))


def bits(model):
    return {name: (t.dtype, t.shape, t.view(torch.uint8).tolist()) for name, t in model.state_dict().items()}


class Attention(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(H, 256, bias), nn.Linear(H, 128, bias), nn.Linear(H, 128, bias)

    def forward(self, x):
        q = self.q(x).view(-1, 32)
        return torch.cat([q, self.k(x).view(-1, 32), self.v(x).view(-1, 32)])


class Mlp(nn.Module):
    def __init__(self, act=nn.SiLU):
        super().__init__()
        self.gate, self.up, self.down, self.act = nn.Linear(H, 64), nn.Linear(H, 64), nn.Linear(64, H), act()

    def forward(self, x):
        gate = self.act(self.gate(x))
        return self.down(self.up(x) * gate)


def fused_and_not(module, **options):
    apart = copy.deepcopy(module.bfloat16())
    for name, child in apart.named_children():
        setattr(apart, name, convert(child, **options))
    return convert(module, **options), apart


def rows(device="cpu"):
    return torch.randn(3, H, dtype=torch.bfloat16, device=device)


def assert_near(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).float().norm() <= 2**-7 * expected.float().norm()


@pytest.mark.parametrize("format", FORMATS)
def test_joined_layers_are_one_launch_with_their_own_results_and_state_dicts(format):
    (model, apart), x = fused_and_not(Attention(), format=format), rows()
    assert launches(model, x) == {"linear": 1}
    assert torch.equal(model(x), apart(x)) and torch.equal(model.k(x), apart.k(x))
    assert bits(model) == bits(apart)

    buffer, new = model.k.weight.packed, convert(nn.Linear(H, 128).bfloat16(), format=format).state_dict()
    for each in (model, apart):
        each.k.load_state_dict(new)
        each.v.bias.neg_()
    assert model.k.weight.packed is buffer and launches(model, x) == {"linear": 1}
    assert torch.equal(model(x), apart(x)) and bits(model) == bits(apart)


def test_a_fused_module_survives_copies_moves_and_pickles(device):
    model, apart = fused_and_not(nn.Sequential(Mlp(), Attention()), format="int4")
    file, x = io.BytesIO(), rows()
    torch.save(model, file)
    with torch.serialization.safe_globals([nn.Sequential, Mlp, Attention, nn.SiLU, Linear]):
        opened = torch.load(io.BytesIO(file.getvalue()), device, weights_only=True)
    for each in (opened, copy.deepcopy(model).to(device), fuse(copy.deepcopy(model)).half().bfloat16().to(device)):
        assert each[1].q.weight.packed is each[1].v.weight.packed is not model[1].q.weight.packed
        assert_near(each(x.to(device)).cpu(), apart(x))
        assert launches(each.cpu(), x) == {"linear": 3}
    assert model.to("meta")[1].q.weight.packed is model[1].v.weight.packed


def test_a_fused_module_keeps_its_name_and_signature():
    model = convert(Attention())
    assert isinstance(model, Fused) and repr(model).startswith("Attention(")
    assert list(inspect.signature(model.forward).parameters) == ["x"]


def test_a_deleted_model_is_freed_at_once():
    model = convert(nn.Sequential(Mlp(), Attention()).bfloat16())
    model(rows())
    gc.collect()
    buffers = [weakref.ref(each.weight.packed) for each in model.modules() if isinstance(each, Linear)]
    gc.disable()
    try:
        del model
        assert not any(each() is not None for each in buffers)
    finally:
        gc.enable()


def test_joined_layers_stay_one_launch_where_gradients_pass():
    (model, apart), x = fused_and_not(Attention()), rows().requires_grad_()
    with torch.enable_grad():
        assert launches(model, x) == {"linear": 1}
        assert torch.equal(*(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (model, apart)))


@pytest.mark.parametrize(("make", "one", "other"), [(Attention, "k", "v"), (Mlp, "gate", "up")])
def test_joined_layers_may_be_swapped_or_replaced(make, one, other):
    (model, apart), x, dense = fused_and_not(make()), rows(), make().bfloat16()
    for each in (model, apart):
        each._modules[one], each._modules[other] = each._modules[other], each._modules[one]
    assert torch.equal(model(x), apart(x))
    for each in (model, apart):
        setattr(each, one, getattr(dense, one))
    assert torch.equal(model(x), apart(x))


CHANGES = {
    "pre-hook that writes": lambda layer: layer.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(3)),
    "pruned bias": lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
    "parametrised bias": lambda layer: parametrize.register_parametrization(layer, "bias", nn.Softplus()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("make", "name"), [(Attention, "k"), (Mlp, "gate")])
def test_a_joined_layer_may_be_changed(make, name, change):
    (model, apart), x = fused_and_not(make()), rows()
    before = apart(x)
    for each in (model, apart):
        CHANGES[change](getattr(each, name))
    assert torch.equal(model(x.clone()), apart(x.clone())) and not torch.equal(apart(x.clone()), before)


def test_a_hook_gets_a_joined_layers_result_as_a_tensor_of_its_own():
    model, seen = convert(tiny("llama")), []
    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda layer, inputs, y: seen.append(y))
    model(prompt())
    assert [each.is_contiguous() for each in seen] == [True]


@pytest.mark.parametrize("family", ["llama", "deepseek_v4"])
def test_a_hook_for_all_modules_sees_each_call(family):
    def calls(model):
        names, seen = {module: name for name, module in model.named_modules()}, []
        with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(names.get(module, ""))):
            model(prompt())
        return [name for name in seen if ".experts." not in name]

    assert calls(convert(tiny(family))) == calls(tiny(family))


@pytest.mark.parametrize(
    ("family", "name", "change"),
    [
        ("gpt_oss", "mlp.router", CHANGES["pruned bias"]),
        ("gpt_oss", "mlp.router", CHANGES["parametrised bias"]),
        ("deepseek_v4", "mlp.gate", lambda router: setattr(router, "score_fn", nn.Softmin(-1))),
        ("deepseek_v4", "attn_hc", lambda mixer: setattr(mixer, "input_norm", nn.Identity())),
        ("deepseek_v4", "attn_hc", lambda mixer: mixer.input_norm.register_forward_hook(lambda _, x, y: -y)),
    ],
)
def test_a_router_or_a_mix_that_is_changed_runs_its_own_steps(family, name, change):
    modules = [layer.get_submodule(name) for layer in tiny(family).model.layers]
    plain = next(each for each in modules if "Hash" not in type(each).__name__)
    fused, x = fuse(copy.deepcopy(plain)), torch.randn((2, 3, 4, 64) if name == "attn_hc" else (6, 64)).bfloat16()
    assert launches(fused, x)
    for each in (fused, plain):
        change(each)
    assert all(map(torch.equal, fused(x), plain(x)))


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v4"])
def test_a_forward_that_a_class_gets_later_is_obeyed(family, monkeypatch, device):
    model, seen = convert(tiny(family)).to(device), set()
    kinds = {each._original for each in model.modules() if isinstance(each, Fused)}
    for kind in kinds:

        def forward(*args, kind=kind, old=kind.forward, **kwargs):
            seen.add(kind)
            return old(*args, **kwargs)

        monkeypatch.setattr(kind, "forward", forward)
    model(prompt(device=device))
    assert seen == kinds and len(kinds) > 3


def test_fusing_again_keeps_the_launches_of_a_module_with_hooks():
    model = convert(Attention().bfloat16())
    model.register_forward_hook(lambda *_: None)
    assert launches(fuse(model), rows()) == {"linear": 1}


def test_a_fused_module_is_pickled_after_accelerate_has_removed_its_hook():
    (model, apart), x = fused_and_not(Attention()), rows()
    accelerate.hooks.remove_hook_from_submodules(accelerate.cpu_offload(model))
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), apart(x))


@pytest.mark.parametrize("make", [Attention, Mlp])
def test_torch_fx_traces_a_fused_module(make):
    (model, apart), x = fused_and_not(make()), rows()
    for root in model, nn.Sequential(model):
        assert torch.equal(torch.fx.symbolic_trace(root)(x), apart(x))


@pytest.mark.parametrize("name", ["input_layernorm", "mlp.gate"])
def test_torch_fx_traces_a_fused_norm_or_router(name):
    plain, x = tiny("qwen3_moe").model.layers[0].get_submodule(name), torch.randn(3, 64).bfloat16()
    fused = fuse(copy.deepcopy(plain))
    assert isinstance(fused, Fused) and all(map(torch.equal, torch.fx.symbolic_trace(fused)(x), plain(x)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_fused_norm_gives_what_it_gave(device, dtype):
    plain = tiny("qwen3_moe").model.layers[0].input_layernorm.to(device, dtype)
    plain.weight.normal_()
    fused, x = fuse(copy.deepcopy(plain)), torch.randn(2, 3, 64, device=device).bfloat16()
    assert isinstance(fused, Fused)
    assert_near(fused(x), plain(x))


def test_a_layer_called_alone_never_gets_an_old_result():
    (model, apart), x = fused_and_not(Attention()), rows()
    model.q(x)
    assert torch.equal(model.k(x.neg_()), apart.k(x))


class Writes(Attention):
    def forward(self, x):
        alias = x
        q = self.q(x)
        alias.mul_(2)
        return torch.cat([q, self.k(x), self.v(x)], 1)


class Rebinds(Attention):
    def forward(self, x):
        q = self.q(x)
        x = x + 1
        return torch.cat([q, self.k(x), self.v(x)], 1)


class Branches(Attention):
    def forward(self, x):
        return self.q(x) if len(x) > 1 else self.k(x) + self.v(x)


class Scales(Mlp):
    def forward(self, x):
        return 2 * super().forward(x)


class Swaps(Mlp):
    def forward(self, x):
        if len(x) > 100:
            return x
        return self.down(self.act(self.gate(x)) * self.up(x))


@pytest.mark.parametrize(
    "make", [Writes, Rebinds, Branches, Scales, Swaps, lambda: Mlp(nn.GELU), lambda: Mlp(nn.PReLU)]
)
def test_a_module_that_computes_something_else_keeps_its_bits(make):
    (model, apart), x = fused_and_not(make()), rows()
    assert torch.equal(model(x.clone()), apart(x.clone()))
    assert not any(each.by_name().activation for each in signatures(model, x))


@pytest.mark.parametrize(("act", "name"), [(nn.SiLU, "swiglu"), (lambda: nn.GELU("tanh"), "geglu")])
def test_a_gated_mlp_has_its_activation_in_the_product_until_it_is_hooked_or_changed(act, name):
    (model, apart), x = fused_and_not(Mlp(act)), rows()
    assert [each.by_name().activation for each in signatures(model, x)] == [name, None]
    assert_near(model(x), apart(x))
    for each in (model, apart):
        each.up.register_forward_hook(lambda layer, inputs, y: y + 1)
    assert torch.equal(model(x), apart(x)) and launches(model, x) == {"linear": 2}
    model, apart = fused_and_not(Mlp(act))
    model.act = apart.act = nn.Tanh()
    assert torch.equal(model(x), apart(x))


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"linear": 2 * 4 + 1}),
        ("phi3", {"linear": 2 * 4 + 1}),
        ("qwen3_moe", {"linear": 2 * 2 + 1, "moe_route": 2, "moe": 2}),
        ("gpt_oss", {"linear": 2 * 2 + 1, "moe_route": 2, "moe": 2}),
        ("deepseek_v3", {"moe_route": 1, "moe": 1}),
        ("deepseek_v4", {"moe_route": 1, "moe": 2, "mhc_pre": 4, "mhc_post": 4, "hc_head": 1}),
    ],
)
def test_a_model_makes_these_calls_and_warm_up_foresees_their_kernels(family, expected):
    model, gpu = convert(tiny(family), format="fp8_row", fp8_activations=True), TYPICAL["sm_90a"]
    made = signatures(model, prompt(1)[:1]) + signatures(model, prompt(30))
    counts = collections.Counter(each.op.name for each in made)
    assert {name: counts[name] // 2 for name in expected} == expected

    needed, foreseen = planning._programs_of(made, gpu), set()
    for signature, counts in warmup.calls_of(model)[model.device].items():
        foreseen |= planning._programs_of(tokens.at_counts(signature, [n for n in (1, 240) if n in counts]), gpu)
    assert needed <= foreseen


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v4"])
def test_a_fused_model_on_a_gpu_gives_its_twins_logits(family):
    dense = tiny(family).cuda()
    model = convert(copy.deepcopy(dense), format="int4")
    assert_like_twin(model, twin_of(model, dense))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v2", "deepseek_v3", "deepseek_v4"])
def test_a_router_gives_what_it_gave(family):
    modules = tiny(family, torch.float32).modules()
    plain = next(each for each in modules if type(each).__name__.lower().endswith("topkrouter"))
    router, x = fuse(copy.deepcopy(plain)), torch.randn(9, 64)
    assert isinstance(router, Fused) and launches(router, x) == {"moe_route": 1}
    for top_k in (2, 3):
        router.top_k = plain.top_k = top_k
        found, expected = ((z, torch.zeros_like(z).scatter(1, ids, w)) for z, w, ids in (router(x), plain(x)))
        torch.testing.assert_close(found, expected)
    types = [[each.dtype for each in module.bfloat16()(x.bfloat16())] for module in (fuse(router), plain)]
    assert types[0] == types[1]


def test_routers_and_mixes_with_other_steps_are_left_alone(monkeypatch):
    model = tiny("deepseek_v4")
    for layer in model.model.layers:
        layer.mlp.gate.score_fn = nn.Softsign()
    monkeypatch.setattr(type(model.model.hc_head.input_norm), "forward", lambda self, x: x)
    assert not {"Router", "HyperConnection", "HyperHead"} & set(families.fusions(fuse(model)))
    with torch.autocast("cpu"):
        assert not {"HyperConnection", "HyperHead"} & set(families.fusions(fuse(model)))
    assert not {"Router"} & set(families.fusions(convert(tiny("phimoe"))))


def test_router_logits_are_still_recorded():
    model = convert(tiny("qwen3_moe"))
    assert [each.shape for each in model(prompt(), output_router_logits=True).router_logits] == [(48, 8)] * 2


def test_kernels_are_compiled_ahead_in_another_process(own_cache, monkeypatch, caplog):  # noqa: F811
    from nvkern.runtime import compiler

    router = fuse(tiny("mixtral").model.layers[0].mlp.gate)
    (calls,), gpu = warmup.calls_of(router).values(), TYPICAL["sm_80"]
    calls = dict.fromkeys(calls, range(1, 2))
    monkeypatch.setenv("NVKERN_COMPILE", "error")
    ahead.compile_ahead(calls, gpu)
    programs = ahead.programs_of(calls, gpu)
    assert len(programs) == 2 and not any(map(compiler.cached, programs))
    monkeypatch.delenv("NVKERN_COMPILE")
    ahead.compile_ahead(calls, gpu)
    assert all(map(compiler.cached, programs)) and not caplog.records


@pytest.mark.gpu
def test_a_warm_model_compiles_nothing_at_any_prompt_length(monkeypatch):
    model = convert(tiny("qwen3_moe", max_position_embeddings=1024).cuda(), format="int4")
    warmup.warm_up(model)
    monkeypatch.setenv("NVKERN_COMPILE", "error")
    for count in (1, 3, 17, 100, 700):
        assert model(prompt(count, "cuda")[:1]).logits.isfinite().all()

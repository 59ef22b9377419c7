"""`Linear` and `Experts` in every format, against the ops on the same weights."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize, prune

import nvkern
from nvkern.torch import Experts, Linear
from nvkern.weights.formats import FORMATS

N, K, E, INNER = 40, 256, 3, 64
SECOND = {"uint4": "_zero_point", "nvfp4": "_scale_2"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def half(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def packed(device, format, *shape, **options):
    return nvkern.PackedWeight(*nvkern.quantize(half(device, *shape) / 16, format), format, **options)


def routing(device, tokens):
    return half(device, tokens, K), *nvkern.moe_route(half(device, tokens, E), 2)


def bits(state):
    return {name: (each.dtype, each.shape, each.view(torch.uint8).tolist()) for name, each in state.items()}


def copies(layer, blank):
    file = io.BytesIO()
    torch.save(layer, file)
    with torch.serialization.safe_globals([type(layer)]):
        opened = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    blank.load_state_dict(layer.state_dict())
    return layer, blank, opened, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))


@pytest.mark.parametrize("format", FORMATS)
def test_a_linear_layer_is_its_op_and_keeps_its_bits(device, format):
    weight, bias, x = packed(device, format, N, K), half(device, N), half(device, 2, 3, K)
    layer = Linear.from_packed(weight, bias)
    state = layer.state_dict()
    assert list(state) == ["weight", "weight_scale", *["weight" + SECOND.get(format, "")] * (format in SECOND), "bias"]
    assert f"bias=True, format='{format}'" in repr(layer)
    assert torch.equal(layer.weight.dequantize(), nvkern.dequantize(*weight.unpack(), format).bfloat16())
    for each in copies(layer, Linear(K, N, device="meta", format=format)):
        assert torch.equal(each(x), nvkern.linear(x, weight, bias))
        assert bits(each.state_dict()) == bits(state)


@pytest.mark.parametrize("format", FORMATS)
def test_experts_are_their_op_and_keep_their_bits(device, format):
    if device == "cuda" and format not in ("int4", "fp8_128x128"):
        pytest.skip("the op's own tests have every format, and each takes seconds to compile")
    stacks = packed(device, format, E, 2 * INNER, K), packed(device, format, E, K, INNER)
    biases, inputs = (half(device, E, 2 * INNER), half(device, E, K)), routing(device, 5)
    options = {"activation": "swiglu_oai", "clamp_limit": 0.5, "first_expert": 1}
    layer = Experts.from_packed(*stacks, *biases, **options)
    expected = nvkern.moe(*inputs, *stacks, gate_up_bias=biases[0], down_bias=biases[1], **options)
    for each in copies(layer, Experts(E, K, INNER, True, "meta", format=format, **options)):
        assert torch.equal(each(*inputs), expected)
        assert bits(each.state_dict()) == bits(layer.state_dict())


def test_a_layer_takes_an_order_and_other_scales_from_a_state_dict(device):
    dense, x, order = half(device, N, K), half(device, 3, K), torch.randperm(K, dtype=torch.int32, device=device)
    data, (blocks, second) = nvkern.quantize(dense, "nvfp4")
    codes, scale = nvkern.quantize(dense, "fp8_128x128")
    weights = [
        nvkern.PackedWeight(*nvkern.quantize(dense.half(), "int4"), "int4", order=order),
        nvkern.PackedWeight(data, [blocks, second * torch.rand(N, 1, device=device)], "nvfp4"),
        nvkern.PackedWeight(codes, scale.to(torch.float8_e8m0fnu), "fp8_128x128"),
    ]
    for weight in weights:
        state = Linear.from_packed(weight).state_dict()
        layer = Linear(K, N, False, device, format=weight.format)
        layer.load_state_dict(state)
        assert torch.equal(layer(x), nvkern.linear(x, weight))
        assert bits(layer.state_dict()) == bits(state)
        exact = nn.functional.linear(x.double(), layer.weight.double())
        assert (layer(x) - exact).norm() < 2**-7 * exact.norm()


def test_tokens_are_rounded_to_fp8_only_where_there_are_many(device, monkeypatch):
    weight = packed(device, "fp8_row", N, K)
    stacks = packed(device, "fp8_row", E, 2 * INNER, K), packed(device, "fp8_row", E, K, INNER)
    layer, experts = (
        Linear.from_packed(weight, fp8_activations=True),
        Experts.from_packed(*stacks, fp8_activations=True),
    )
    has_fp8 = device == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
    for fewer in (0, 1):
        x, inputs, rounds = half(device, 64 - fewer, K), routing(device, 48 - fewer), has_fp8 and not fewer
        assert torch.equal(layer(x), nvkern.linear(x, weight, fp8_activations=rounds))
        assert torch.equal(experts(*inputs), nvkern.moe(*inputs, *stacks, fp8_activations=rounds))
    monkeypatch.setenv("NVKERN_BATCH_INVARIANT", "1")
    assert torch.equal(layer(x := half(device, 65, K)), nvkern.linear(x, weight))


def test_a_pruned_bias_is_added_saved_and_loaded():
    torch.manual_seed(0)
    weight, x = packed("cpu", "int4", N, K), half("cpu", 3, K)
    layer, blank = Linear.from_packed(weight, half("cpu", N)), Linear(K, N, dtype=torch.bfloat16, format="int4")
    for each in (layer, blank):
        prune.l1_unstructured(each, "bias", 0.5)
    blank.load_state_dict(layer.state_dict())
    for each in (layer, blank, pickle.loads(pickle.dumps(layer))):
        assert torch.equal(each(x), nvkern.linear(x, weight, layer.bias_orig * layer.bias_mask))


def test_experts_add_a_parametrised_bias():
    torch.manual_seed(0)
    stacks = packed("cpu", "int4", E, 2 * INNER, K), packed("cpu", "int4", E, K, INNER)
    bias, inputs = half("cpu", E, K), routing("cpu", 5)
    layer = parametrize.register_parametrization(Experts.from_packed(*stacks, None, bias), "down_proj_bias", nn.Tanh())
    assert torch.equal(layer(*inputs), nvkern.moe(*inputs, *stacks, down_bias=bias.tanh()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("wants_gradient", [False, True])
def test_a_forward_mode_derivative_is_refused(device, mode, wants_gradient):
    weight, x = packed(device, "int4", N, K), half(device, 3, K).requires_grad_(wants_gradient)
    experts = Experts.from_packed(packed(device, "int4", 2, 64, K), packed(device, "int4", 2, K, 32))
    routed = nvkern.moe_route(half(device, 3, 2), 1)
    for function in Linear.from_packed(weight), lambda x: nvkern.linear(x, weight), lambda x: experts(x, *routed):
        with mode():
            expected = [function(x) for _ in range(3)][-1]
            with forward_ad.dual_level():
                assert torch.equal(function(x), expected)
                with pytest.raises(ValueError, match="has a tangent, but nvkern has no forward-mode derivative"):
                    function(forward_ad.make_dual(x, x.detach()))


@pytest.mark.parametrize(
    ("add", "reason"),
    [
        (lambda layer: layer.register_full_backward_hook(lambda *_: None), "it has hooks"),
        (lambda layer: layer.register_state_dict_post_hook(lambda *_: None), "it has hooks"),
        (lambda layer: layer.register_buffer("mask", torch.ones(3)), "it also has mask"),
        (lambda layer: layer.add_module("norm", nn.LayerNorm(3)), "it also has norm.weight"),
    ],
)
def test_convert_leaves_a_layer_that_would_lose_something(add, reason, caplog):
    add(layer := nn.Linear(64, 16))
    assert nvkern.torch.convert(nn.Sequential(layer))[0] is layer
    assert f"0: {reason}, which would be lost" in caplog.text


def assert_near(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.double() - wanted).norm() < 2**-6 * wanted.norm()


def test_gradients_pass_through_a_linear_layer(device):
    layer, x = Linear.from_packed(packed(device, "int4", N, K), half(device, N)), half(device, 2, 3, K).requires_grad_()
    gradient, weight = half(device, 2, 3, N), layer.weight.dequantize().double()
    inputs = x, layer.bias.requires_grad_()
    found = torch.autograd.grad(layer(x), inputs, gradient)
    assert_near(found, (gradient.double() @ weight, gradient.double().sum((0, 1))))
    with pytest.raises(RuntimeError, match=r"a gradient is not supported on the packed weight of an nvkern\.torch"):
        layer.requires_grad_()(x).sum().backward()


def test_gradients_pass_through_experts(device):
    layer = Experts.from_packed(packed(device, "int4", E, 2 * INNER, K), packed(device, "int4", E, K, INNER))
    (x, ids, weights), gradient = routing(device, 5), half(device, 5, K)
    inputs = x.requires_grad_(), weights.requires_grad_()
    gate_up, down = (each.dequantize().double()[ids] for each in (layer.gate_up_proj, layer.down_proj))
    gate, up = torch.einsum("tsnk,tk->tsn", gate_up, x.double()).chunk(2, -1)
    exact = torch.einsum("tsnk,tsk,ts->tn", down, nn.functional.silu(gate) * up, weights.double())
    expected = torch.autograd.grad(exact, inputs, gradient.double())
    assert_near(torch.autograd.grad(layer(x, ids, weights), inputs, gradient), [each.double() for each in expected])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(K, N, format="int3"), "format is 'int3'; expected one of int4"),
        (lambda: Linear(K, N, format="int4", group_size=96), "group_size is 96; expected 32, 64"),
        (lambda: Linear(K, N, group_size=32), "mxfp8 has fixed blocks"),
        (lambda: Linear(K, N, fp8_activations=True), "weight is mxfp8; it needs an fp8_ format"),
        (lambda: Linear.from_packed(half("cpu", N, K)), "weight is a Tensor; expected a PackedWeight"),
        (lambda: Linear.from_packed(packed("cpu", "int4", E, N, K)), "expected one matrix"),
        (lambda: Linear.from_packed(packed("cpu", "int4", N, K), half("cpu", 3)), r"bias has shape \(3,\)"),
        (lambda: Experts(E, K, 48), "intermediate_size is 48; use a multiple of 32"),
        (lambda: Experts(E, K, INNER, activation="relu"), "activation is 'relu'"),
        (lambda: Experts.from_packed(*[packed("cpu", "int4", E, K, K)] * 2), r"expected \(3, 512, 256\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_state_of_another_format_is_refused_even_if_not_strict():
    signed, unsigned = (nvkern.torch.convert(nn.Linear(64, 16), format=each) for each in ("int4", "uint4"))
    before = signed.weight.dequantize()
    with pytest.raises(RuntimeError, match="weight_zero_point would change the weight; this int4 layer has none"):
        signed.load_state_dict(unsigned.state_dict(), strict=False)
    assert torch.equal(signed.weight.dequantize(), before)

"""`nvkern.torch.Linear` and `convert`, against torch's own arithmetic on the dequantised weight."""

import copy
import gc
import io
import logging
import weakref

import pytest
import torch
from torch import nn

import nvkern
from nvkern.torch import Linear, convert
from tests.support.backends import no_collection

N, K = 48, 96


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_state(bias=torch.bfloat16):
    weight = (64 * torch.randn(N, K)).to(torch.float8_e4m3fn)
    state = {"weight": weight, "weight_scale": torch.randint(115, 125, (N, K // 32), dtype=torch.uint8)}
    return state | ({"bias": torch.randn(N).to(bias)} if bias else {})


def loaded(state, device):
    layer = Linear(K, N, "bias" in state, device)
    layer.load_state_dict(state)
    return layer


def tokens(device, dtype=torch.bfloat16):
    return torch.randn(2, 3, K, device=device, dtype=dtype)


def assert_computes(y, x, state):
    scales = torch.exp2(state["weight_scale"].cpu().double() - 127).repeat_interleave(32, 1)
    weight, wide = state["weight"].cpu().double() * scales, x.cpu().double()
    expected = wide @ weight.T + (state["bias"].cpu().double() if "bias" in state else 0)
    allowed = torch.finfo(y.dtype).eps * expected.abs() + 2**-18 * (wide.abs() @ weight.abs().T)
    assert y.dtype == x.dtype
    assert ((y.cpu().double() - expected).abs() <= allowed).all()


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype
        assert torch.equal(actual[name].view(torch.uint8).cpu(), tensor.view(torch.uint8).cpu()), name


@pytest.mark.parametrize("bias", [None, torch.bfloat16, torch.float16, torch.float32])
def test_forward_and_state_dict(device, bias):
    state = random_state(bias)
    layer = loaded(state, device)
    for x in (tokens(device), tokens(device, torch.float16)):
        assert_computes(layer(x), x, state)
    assert_same_state(layer.state_dict(), state)
    assert (layer.bias is None) == (bias is None)


def test_every_code_survives_the_state_dict(device):
    state = random_state(None)
    state["weight"] = (torch.arange(N * K) % 256).to(torch.uint8).view(N, K).view(torch.float8_e4m3fn)
    state["weight_scale"] = torch.randint(0, 256, (N, K // 32), dtype=torch.uint8)
    state["weight_scale"][:2] = torch.tensor([[0, 255, 254], [0, 0, 1]])
    typed = state | {"weight_scale": state["weight_scale"].view(torch.float8_e8m0fnu)}
    assert_same_state(loaded(typed, device).state_dict(), state)


def test_a_layer_raises_until_its_weight_and_its_scales_have_both_come(device):
    layer, first, second, x = Linear(K, N, device=device), random_state(), random_state(), tokens(device)
    assert layer.state_dict()["weight"].is_meta
    with pytest.raises(RuntimeError, match=r"nvkern\.torch\.Linear has not been given weight and weight_scale"):
        layer(x)
    layer.load_state_dict(first)
    layer.load_state_dict({"weight": second["weight"]}, strict=False)
    for use in (layer, lambda x: x @ layer.weight.T, copy.deepcopy(layer).half()):
        with pytest.raises(RuntimeError, match=r"has not been given weight_scale;|has no values yet"):
            use(x)
    layer.load_state_dict({"weight_scale": second["weight_scale"]}, strict=False)
    assert_computes(layer(x), x, second | {"bias": first["bias"]})
    with pytest.raises(RuntimeError, match="has not been given"):
        layer.to("meta").to_empty(device=device)(x)


def test_a_cast_changes_the_bias_and_no_value_of_the_weight(device):
    state = random_state(torch.float32)
    model = nn.Sequential(loaded(state, device))
    address = model[0].weight.packed.data_ptr()
    for dtype, cast in (torch.float64, model.to), (torch.float16, model.to), (torch.bfloat16, model.type):
        cast(dtype)
        state["bias"] = state["bias"].to(dtype)
        assert_same_state(model[0].state_dict(), state)
        assert [each.dtype for each in model.parameters()] == [dtype] * 2
    assert model[0].weight.packed.data_ptr() == address


def test_a_write_to_the_bias_counts(device):
    state, x = random_state(), tokens(device)
    layer = loaded(state, device)
    layer.bias.mul_(2)
    assert_computes(layer(x), x, state | {"bias": 2 * state["bias"]})
    layer.bias = None
    assert_computes(layer(x), x, {name: state[name] for name in ("weight", "weight_scale")})


def test_copies_and_moves(device):
    state, x = random_state(), tokens(device)
    layer, file = loaded(state, "cpu").to(device), io.BytesIO()
    assert_computes(layer(x), x, state)
    torch.save(layer, file)
    copies = [copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    layer.load_state_dict(other := random_state())
    for each in copies:
        assert_computes(each(x), x, state)
    assert_computes(layer.cpu()(x.cpu()), x, other)


@pytest.mark.gpu
def test_a_captured_graph_sees_new_weights():
    first, second, x = random_state(), random_state(), tokens("cuda")
    layer, graph = loaded(first, "cuda"), torch.cuda.CUDAGraph()
    layer(x)
    with no_collection(), torch.cuda.graph(graph):
        y = layer(x)
    for state in (first, second):
        layer.load_state_dict(state, assign=True)
        graph.replay()
        assert_computes(y, x, state)


def test_a_meta_layer_is_made_where_its_weight_is(device):
    state, layer = {name: tensor.to(device) for name, tensor in random_state().items()}, Linear(K, N, device="meta")
    assert [each.shape for each in layer.state_dict().values()] == [each.shape for each in state.values()]
    layer.load_state_dict(state, assign=True)
    assert layer.weight.packed.device.type == device
    assert_same_state(layer.state_dict(), state)


def test_parts_load_one_by_one_and_from_slices(device):
    state, layer = random_state(), Linear(K, N, device=device)
    wider = torch.zeros(N, K + 3, dtype=torch.uint8, device=device)
    wider[:, 3:] = state["weight"].view(torch.uint8)
    for name, tensor in (state | {"weight": wider[:, 3:].view(torch.float8_e4m3fn)}).items():
        assert len(layer.load_state_dict({name: tensor}, strict=False).missing_keys) == 2
    assert_same_state(layer.state_dict(), state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(N, K)}, "0.weight has dtype torch.float32; expected torch.float8_e4m3fn"),
        ({"weight_scale": torch.zeros(N, 1, dtype=torch.uint8)}, r"0.weight_scale has shape \(48, 1\); expected"),
        ({"weight_scale": torch.ones(N, K // 32)}, "0.weight_scale has dtype torch.float32"),
        ({"bias": torch.zeros(N, device="meta")}, "0.bias is on the meta device"),
        ({"bias": [0.0] * N}, "0.bias is a list"),
    ],
)
def test_a_bad_state_dict_is_named_and_changes_nothing(change, message):
    state = random_state()
    model = nn.Sequential(loaded(state, "cpu"))
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict({f"0.{name}": tensor for name, tensor in (random_state() | change).items()})
    assert_same_state(model[0].state_dict(), state)


def test_missing_and_unexpected_keys_are_reported():
    result = Linear(K, N).load_state_dict(random_state(None) | {"packed": torch.zeros(1)}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["bias"], ["packed"])


def test_fp32_input_needs_autocast(device):
    state, x = random_state(), tokens(device, torch.float32)
    layer = loaded(state, device)
    with pytest.raises(ValueError, match=r"cast the model with .to\(torch.bfloat16\)"):
        layer(x)
    with torch.autocast(device, torch.float16):
        assert_computes(layer(x), x.half(), state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_convert_quantises_as_quantize_does(device, dtype):
    dense = nn.Linear(K, 5 * 16, device=device, dtype=dtype)
    model = nn.Sequential(nn.ReLU(), nn.Sequential(dense)).eval()
    assert convert(model) is model
    weight, scale = nvkern.quantize(dense.weight.detach(), "mxfp8")
    expected = {"weight": weight, "weight_scale": scale.view(torch.uint8), "bias": dense.bias.detach()}
    assert_same_state(model[1][0].state_dict(), expected)
    assert_same_state(convert(dense).state_dict(), expected)
    assert not model[1][0].training


def test_convert_says_what_it_leaves(caplog):
    class Scaled(nn.Linear):
        pass

    names = ("plain", "skipped", "head", "alias", "source", "hooked")
    model = nn.ModuleDict({name: nn.Linear(K, N) for name in names})
    model.update({"embedding": nn.Embedding(N, K), "narrow": nn.Linear(K, 10), "short": nn.Linear(40, N)})
    model.update({"subclass": Scaled(K, N), "wide": nn.Linear(K, N).double(), "twice": model.plain})
    model.head.weight = model.embedding.weight
    model.alias.weight = nn.Parameter(model.source.weight.data)
    model.hooked.register_forward_hook(lambda *_: None)
    with caplog.at_level(logging.WARNING, "nvkern"):
        convert(model, lambda layer, name: name != "skipped")
    assert [name for name, module in model.items() if isinstance(module, Linear)] == ["plain", "twice"]
    assert model.twice is model.plain
    assert model.head.weight is model.embedding.weight
    assert caplog.messages[0].splitlines()[1:] == [
        "  head, alias, source: its weight is tied to another",
        "  hooked: it has hooks, which would be lost",
        "  narrow: out_features is 10; use a multiple of 16",
        "  short: in_features is 40; use a multiple of 32",
        "  subclass: it is a Scaled, not a plain nn.Linear",
        "  wide: its weight is a Parameter of torch.float64, not a plain bf16, fp16 or fp32 parameter",
    ]


def test_torch_transformer_still_runs_after_convert():
    model = nn.Transformer(32, 2, 1, 1, 64, batch_first=True).eval().bfloat16()
    x = torch.randn(1, 5, 32, dtype=torch.bfloat16)
    with torch.no_grad():
        before, after = model(x, x), convert(model)(x, x)
    assert isinstance(model.decoder.layers[0].linear1, Linear)
    assert torch.cosine_similarity(before.float(), after.float(), -1).min() > 0.995


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_transformers_models_run_after_convert(kind):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=128, d_ff=128, **sizes)
    model, ids = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval(), torch.arange(6)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if kind == "t5" else {})
    before, after = model(**inputs).last_hidden_state, convert(model)(**inputs).last_hidden_state
    assert not any(type(module) is nn.Linear for module in model.modules())
    assert torch.cosine_similarity(before.float(), after.float(), -1).min() > 0.99


def test_a_meta_model_converts_and_then_loads():
    with torch.device("meta"):
        model = convert(nn.Sequential(nn.Linear(K, N)))
    state = {f"0.{name}": tensor for name, tensor in random_state().items()}
    model.load_state_dict(state, assign=True)
    assert_same_state(model.state_dict(), state)


def test_each_old_layer_is_freed_before_the_new_one_is_packed(monkeypatch):
    model = nn.Sequential(*(nn.Linear(K, N) for _ in range(3)))
    weights, alive = [weakref.ref(layer.weight) for layer in model], []
    filled = nvkern.torch.conversion._filled

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return filled(*arguments)

    monkeypatch.setattr(nvkern.torch.conversion, "_filled", counting)
    convert(model)
    assert alive == [2, 1, 0]


@pytest.mark.gpu
def test_peak_memory_is_under_the_model_plus_one_layer():
    gc.collect()
    start, layer_bytes = torch.cuda.memory_allocated(), 2 * 512 * 512
    model = nn.Sequential(*(nn.Linear(512, 512, False, "cuda", torch.bfloat16) for _ in range(4)))
    torch.cuda.reset_peak_memory_stats()
    convert(model)
    assert torch.cuda.max_memory_allocated() - start < 5 * layer_bytes
    assert torch.cuda.memory_allocated() - start < 0.53 * 4 * layer_bytes


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys, progress):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    convert(nn.Sequential(nn.Linear(K, N)), progress=progress)
    captured = capsys.readouterr()
    assert ("Converting to MXFP8" in captured.err, captured.out) == (progress, "")


def test_bad_arguments():
    with pytest.raises(TypeError, match="model is a dict"):
        convert({})
    with pytest.raises(TypeError, match="filter is a list"):
        convert(nn.Sequential(), ["lm_head"])
    with pytest.raises(ValueError, match="in_features is 33; use a multiple of 32"):
        Linear(33, N)


def test_dtype_is_that_of_the_bias_until_one_is_loaded():
    layer = Linear(K, N, dtype=torch.float16)
    assert (layer.bias.dtype, Linear(K, N, False, dtype=torch.float16).bias) == (torch.float16, None)
    layer.load_state_dict(state := random_state())
    assert_same_state(layer.state_dict(), state)
    with pytest.raises(ValueError, match=r"dtype is torch\.int8; expected torch\.bfloat16 or"):
        Linear(K, N, dtype=torch.int8)

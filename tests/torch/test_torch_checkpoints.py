"""`load_checkpoint`. torchao and compressed-tensors write their own files, and give the values to expect."""

import copy
import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import nvkern
from nvkern.torch import Linear, convert, load_checkpoint

IDS = torch.arange(8)[None]
UP = "model.layers.0.mlp.up_proj"


def llama(device="cpu", **changes):
    """The MLP is wider than one tile of swizzled scales, and ends in a partial one."""
    sizes = {"vocab_size": 80, "hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes | changes, num_attention_heads=2, attention_bias=True)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # so that biases count, and neighbouring blocks differ in scale
            parameter.add_(torch.randn_like(parameter).pow(5) / 500)
    return model


@pytest.fixture(scope="module")
def converted():
    return convert(llama())


def weights_of(model):
    """Each MXFP8 layer's values, by torch's arithmetic."""
    states = {name: module.state_dict() for name, module in model.named_modules() if isinstance(module, Linear)}
    return {
        name: state["weight"].float() * torch.exp2(state["weight_scale"].float() - 127).repeat_interleave(32, 1)
        for name, state in states.items()
    }


def assert_same_model(actual, expected):
    torch.testing.assert_close(weights_of(actual), weights_of(expected), rtol=0, atol=0)
    assert torch.equal(actual(IDS).logits, expected(IDS).logits)


def assert_loads_as(folder, dense, layers):
    """`dense` holds the values that the exporter's own reader gives."""
    model = load_checkpoint(llama("meta"), folder)
    weights = weights_of(model)
    assert len(weights) == layers
    for name, weight in weights.items():
        assert torch.equal(weight, dense.get_submodule(name).weight.float()), name
    assert torch.cosine_similarity(model(IDS).logits.float(), dense(IDS).logits.float(), -1).min() > 0.999


@pytest.mark.parametrize("swizzled", [True, False])
def test_torchao(tmp_path, swizzled):
    from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import quantize_

    model, dense = llama(), llama()
    if swizzled:
        quantize_(model, MXDynamicActivationMXWeightConfig())
    state = model.state_dict()
    for name, module in dense.named_modules():
        if isinstance(module, nn.Linear):
            if not swizzled:
                state[f"{name}.weight"] = MXTensor.to_mx(state[f"{name}.weight"], torch.float8_e4m3fn)
            module.weight.data = state[f"{name}.weight"].dequantize(torch.bfloat16)
    tensors, metadata = flatten_tensor_state_dict(state)
    assert tensors[f"{UP}._weight_scale"].shape == ((64, 16) if swizzled else (160, 2))
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    assert_loads_as(tmp_path, dense, 15)


def export_compressed_tensors(folder, scheme):
    """Returns the model as that library decompresses it."""
    import compressed_tensors as library
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = llama()
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.detach().view(*module.weight_scale.shape, -1)
            scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), module.quantization_scheme.weights)
            module.weight_scale.data.copy_(scale)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="20KB")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    dense = llama()
    dense.load_state_dict(model.state_dict(), strict=False)
    return dense


@pytest.mark.parametrize("scheme", ["MXFP8", "MXFP8A16"])
def test_compressed_tensors(tmp_path, scheme):
    dense = export_compressed_tensors(tmp_path, scheme)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] == "mxfp8-quantized"
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_loads_as(tmp_path, dense, 14)


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "MXFP4A16"])
def test_other_formats_need_their_config(tmp_path, scheme):
    export_compressed_tensors(tmp_path, scheme)
    assert load_checkpoint(llama("meta"), tmp_path).get_submodule(UP).weight.format in ("fp8_row", "mxfp4")
    with pytest.raises(ValueError, match=r"q_proj\.weight is not in the checkpoint as MXFP8, as its layer needs"):
        load_checkpoint(convert(llama()), tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match=r"q_proj\.weight_\w+ has dtype .*, which is another quantisation"):
        load_checkpoint(llama("meta"), tmp_path)


def save_sharded(state, folder):
    """Neighbours go into different files, so a weight and its scale are apart."""
    files = {name: f"part-{position % 3}.safetensors" for position, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in state.items() if files[name] == file}, folder / file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}), "utf-8-sig")
    return index


@pytest.mark.parametrize("scale_name", ["weight_scale", "weight_scale_inv"], ids=["modelopt", "minimax"])
@pytest.mark.parametrize("given", ["folder", "index", "shards alone", "file"])
def test_plain_layouts(tmp_path, converted, scale_name, given):
    state = {name.replace("weight_scale", scale_name): tensor for name, tensor in converted.state_dict().items()}
    index, file = save_sharded(state, tmp_path), tmp_path / "whole.safetensors"
    if given == "shards alone":
        index.unlink()
    else:
        save_file(state, file)
    model = llama("meta")
    assert load_checkpoint(model, {"index": index, "file": str(file)}.get(given, tmp_path)) is model
    assert_same_model(model, converted)


@pytest.mark.parametrize("tied", [False, True])
def test_what_transformers_saves_of_a_converted_model(tmp_path, tied):
    original = convert(llama(tie_word_embeddings=tied))
    original.save_pretrained(tmp_path, max_shard_size="30KB")
    model = load_checkpoint(llama("meta", tie_word_embeddings=tied), tmp_path)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_same_model(model, original)


def test_a_head_of_the_files_own_is_not_tied(tmp_path):
    original = convert(llama(), lambda layer, name: name != "lm_head")
    original.save_pretrained(tmp_path)
    for device in "meta", "cpu":
        model = load_checkpoint(llama(device, tie_word_embeddings=True), tmp_path)
        model.tie_weights()
        assert_same_model(model, original)


def test_one_file_saved_over_several(tmp_path, converted):
    converted.save_pretrained(tmp_path, max_shard_size="30KB")
    converted.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_same_model(load_checkpoint(llama("meta"), tmp_path), converted)


def test_a_model_in_memory_is_overwritten_in_place(tmp_path, converted):
    save_sharded(converted.state_dict(), tmp_path)
    model = llama()
    for parameter in model.parameters():
        parameter.data.neg_()
    convert(model, lambda layer, name: "mlp" in name)
    kept = [model.get_submodule(UP).weight.packed, model.model.norm.weight]
    assert_same_model(load_checkpoint(model, tmp_path), converted)
    assert model.get_submodule(UP).weight.packed is kept[0]
    assert model.model.norm.weight is kept[1]


@pytest.mark.gpu
def test_straight_onto_the_gpu(tmp_path, converted):
    save_sharded(converted.state_dict(), tmp_path)
    model, moved = load_checkpoint(llama("meta"), tmp_path, device="cuda"), copy.deepcopy(converted).cuda()
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"cuda"}
    assert torch.equal(model(IDS.cuda()).logits, moved(IDS.cuda()).logits)


def test_weights_that_no_layer_takes_are_dequantised(tmp_path, caplog):
    dense, state = llama(vocab_size=70), convert(llama(vocab_size=70)).state_dict()
    expected = {}
    for name in ("model.embed_tokens", "lm_head"):
        quantised = nvkern.quantize(dense.get_submodule(name).weight.detach(), "mxfp8")
        state[f"{name}.weight"], state[f"{name}.weight_scale"] = quantised
        expected[name] = nvkern.dequantize(*quantised, "mxfp8").bfloat16()
    save_sharded(state, tmp_path)
    caplog.clear()
    with caplog.at_level(logging.WARNING, "nvkern"):
        model = load_checkpoint(llama("meta", vocab_size=70), tmp_path)
    assert "were dequantised" in caplog.text
    assert "lm_head: out_features is 70" in caplog.text
    assert all(torch.equal(model.get_submodule(name).weight, weight) for name, weight in expected.items())


BYTES = {"dtype": torch.uint8}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale": None}, f"{UP}.weight_scale is not in the checkpoint"),
        ({"weight": None}, f"{UP}.weight is not in the checkpoint"),
        ({"weight_scale": torch.zeros(160, 4, **BYTES)}, rf"{UP}.weight_scale has shape \(160, 4\); expected \(160, 2"),
        ({"weight_scale": torch.zeros(64, 16, **BYTES)}, rf"{UP}.weight_scale has shape \(64, 16\)"),
        (
            {"weight": torch.zeros(64, 160).to(torch.float8_e4m3fn)},
            rf"{UP}.weight_scale has shape \(160, 2\); expected",
        ),
        ({"weight_scale": None, "weight_scale_inv": torch.ones(2, 1)}, f"{UP}.weight_scale_inv has dtype .*another"),
        ({"weight": torch.zeros(160, 32, **BYTES)}, f"{UP}.weight has dtype torch.uint8, which is another"),
        ({"weight": torch.zeros(160, 64).to(torch.float8_e5m2)}, f"{UP}.weight has dtype torch.float8_e5m2"),
        ({"weight_scale_2": torch.ones(1)}, f"{UP}.weight_scale_2 would change the weight"),
        ({"weight": torch.zeros(160, 64)}, f"{UP}.weight has dtype torch.float32"),
        ({"bias": torch.ones(160)}, f"{UP}.bias is not zero, but the model has no such"),
        ({"weight": torch.zeros(3, 64), "weight_scale": None}, rf"{UP}.weight has shape \(3, 64\)"),
    ],
)
def test_a_fault_names_its_tensor_and_loads_nothing(tmp_path, converted, changes, message):
    state = converted.state_dict() | {f"{UP}.{name}": tensor for name, tensor in changes.items()}
    save_sharded({name: tensor for name, tensor in state.items() if tensor is not None}, tmp_path)
    model = llama("meta")
    with pytest.raises(ValueError, match=message):
        load_checkpoint(model, tmp_path, strict=False)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def test_other_modules_need_strict_false(tmp_path, converted):
    save_sharded(converted.state_dict() | {"draft.norm.weight": torch.ones(4)}, tmp_path)
    with pytest.raises(ValueError, match=r"draft\.norm\.weight: the model has no such tensor; pass strict=False"):
        load_checkpoint(llama("meta"), tmp_path)
    assert_same_model(load_checkpoint(llama("meta"), tmp_path, strict=False), converted)


def test_faults_of_files(tmp_path, converted):
    def refused(kind, message, path=tmp_path):
        with pytest.raises(kind, match=message):
            load_checkpoint(llama("meta"), path)

    refused(FileNotFoundError, "holds no .safetensors file")
    refused(FileNotFoundError, "does not exist; pass a local folder", tmp_path / "org" / "name")
    index, shard = save_sharded(converted.state_dict(), tmp_path), tmp_path / "part-1.safetensors"
    tensors, content = load_file(tmp_path / "part-0.safetensors"), shard.read_bytes()
    for broken in (content[:-1], b"version 1 of a pointer to a large file\n", b""):
        shard.write_bytes(broken)
        refused(ValueError, "part-1.safetensors is not a whole safetensors file")
    save_file(tensors, shard)
    refused(ValueError, "is in .*part-1.safetensors and in another file")
    shard.unlink()
    refused(FileNotFoundError, "in part-1.safetensors, which is missing")
    index.write_text('{"weight_map": {"a": "../part-0.safetensors"}}')
    refused(ValueError, "outside its folder")
    index.write_text("{}")
    refused(ValueError, 'is not an index with a "weight_map"')


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 16)
        self.register_buffer("steps", torch.tensor(3))
        self.register_buffer("mask", torch.arange(16) % 2 == 0, persistent=False)
        self.register_buffer("same", torch.ones(16, dtype=torch.bool), persistent=False)


class Resettable(Masked):
    def reset_parameters(self):
        self.mask.copy_(torch.arange(16) % 2 == 0)
        self.same.fill_(True)


def test_buffers_that_no_checkpoint_holds(tmp_path):
    save_sharded(convert(Masked()).state_dict(), tmp_path)
    with torch.device("meta"):
        plain, resettable = Masked(), Resettable()
    with pytest.raises(ValueError, match="mask is a buffer on the meta device that no checkpoint holds"):
        load_checkpoint(plain, tmp_path)
    assert plain.mask.is_meta
    torch.testing.assert_close(
        dict(load_checkpoint(resettable, tmp_path).named_buffers(recurse=False)), Masked()._buffers
    )

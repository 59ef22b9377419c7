"""The files that each release wrote, by write.py, must open whole. They are never written again.

Expected values come from the manual's formulas in float64, on tensors that safetensors alone has read.
"""

import json
import logging
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.export.passes import move_to_device_pass

import nvkern.torch
from nvkern import migrations
from nvkern.core import plan, preparation
from nvkern.tuning import calls, tuning_file
from tests.support.processes import own_tuning  # noqa: F401

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
pytestmark = pytest.mark.parametrize("folder", RELEASES, ids=[each.name for each in RELEASES])
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).cpu()


def assert_same_tensors(found, expected):
    assert {name: (t.dtype, t.shape) for name, t in found.items()} == {
        name: (t.dtype, t.shape) for name, t in expected.items()
    }
    for name in expected:
        assert torch.equal(as_bytes(found[name]), as_bytes(expected[name])), name


def assert_rounded(result, expected, magnitude, share=2**-20):
    """Within one ulp of bf16, plus that share of the sum of its terms' sizes."""
    assert (result.dtype, result.shape) == (torch.bfloat16, expected.shape)
    ulp = 2.0 ** (expected.abs().log2().floor() - 7)
    assert ((result.cpu().double() - expected).abs() <= ulp + share * magnitude).all()


def assert_product(result, a, b, addend=0.0):
    assert_rounded(result, a @ b.T + addend, a.abs() @ b.abs().T + abs(addend))


def mxfp8_values(data, scale):
    return data.cpu().double() * 2.0 ** (as_bytes(scale).double() - 127).repeat_interleave(32, 1)


def unswizzled(scale, rows, blocks):
    return scale.cpu().view(blocks // 4, 32, 4, 4).permute(2, 1, 0, 3).reshape(128, blocks)[:rows]


def tokens(count, device):
    return torch.randn(count, 64, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)


def assert_layer(result, x, stored, name):
    weight = mxfp8_values(stored[f"{name}.weight"], stored[f"{name}.weight_scale"])
    assert_product(result, x.cpu().double(), weight, stored.get(f"{name}.bias", torch.zeros(1)).double())


def assert_model(model, folder, device):
    stored, x = load_file(folder / "model.safetensors"), tokens(7, device)
    assert_same_tensors(model.state_dict(), stored)
    assert_layer(model[0](x), x, stored, 0)
    assert_layer(model(x), model[0](x).relu(), stored, 2)


def exported(path, device):
    try:
        return move_to_device_pass(torch.export.load(path), device).module()
    except Exception:
        if torch.__version__ < "2.13":
            pytest.skip(f"torch {torch.__version__} cannot open what torch 2.13 exported")
        raise


def test_no_file_holds_a_path(folder):
    for file in folder.iterdir():
        assert b'.py\\"' not in file.read_bytes() and b"site-packages" not in file.read_bytes(), file


def test_the_calls_file(folder):
    lines = [json.loads(line) for line in (folder / "calls.jsonl").read_text().splitlines()]
    found = calls.read(folder / "calls.jsonl")
    assert len({line["op"] for line in lines}) >= 18
    for line, call in zip(lines, found, strict=True):
        again = json.loads(json.dumps(calls.encode(call)))
        assert line.pop("options").items() <= again.pop("options").items()
        assert line == again | {"version": line["version"]}


def test_the_tuning_file(folder, own_tuning, caplog):  # noqa: F811
    shutil.copy(folder / "tuning.json", own_tuning)
    document = json.loads(own_tuning.read_text())
    stored = [migrations.TUNING_ENTRY.upgraded(each, document["version"]) for each in document["entries"]]
    stored = [each for each in stored if "kernel" not in each]  # test_packed.py has those of users' kernels
    entries = [entry for op in plan.OPS.values() for entry in tuning_file.table().entries(op)]
    assert len(entries) == len(stored)
    for value in stored:
        call = calls.decode(value["call"])
        checked = plan.check(call.signature)
        default = next(iter(call.signature.op.choose(checked.arguments, call.gpu)))
        chosen = preparation.select_plan(call.signature, checked, call.gpu)
        assert chosen.config == (value["config"] or default.config)
        assert chosen.pdl == (default.pdl if value["pdl"] is None else value["pdl"])
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_pickle_of_a_layer(folder):
    stored, x = load_file(folder / "model.safetensors"), tokens(7, "cpu")
    layer = pickle.loads((folder / "layer.pickle").read_bytes())
    state = layer.__getstate__()
    assert state["weight"].tobytes() == as_bytes(stored["0.weight"]).numpy().tobytes()
    assert state["scale"].tolist() == stored["0.weight_scale"].tolist()
    assert state["bias"].tolist() == stored["0.bias"].tolist()
    assert_layer(layer(x), x, stored, 0)


@on_each_device
def test_a_saved_layer(folder, device):
    stored, x = load_file(folder / "model.safetensors"), tokens(7, device)
    layer = torch.load(folder / "layer.pt", device, weights_only=False)
    expected = {"weight": as_bytes(stored["0.weight"]), "scale": stored["0.weight_scale"]}
    expected["bias"] = stored["0.bias"].float()
    assert_same_tensors({name: layer.__getstate__()[name] for name in expected}, expected)
    assert_layer(layer(x), x, stored, 0)


@on_each_device
def test_a_saved_model(folder, device):
    assert_model(torch.load(folder / "model.pt", device, weights_only=False), folder, device)


@on_each_device
def test_the_safetensors_of_a_model(folder, device):
    def mlp(linear, **options):
        layers = linear(64, 128, **options), torch.nn.ReLU(), linear(128, 32, bias=False, **options)
        return torch.nn.Sequential(*layers)

    empty = mlp(torch.nn.Linear, device="meta", dtype=torch.bfloat16)
    assert_model(nvkern.torch.load_checkpoint(empty, folder / "model.safetensors", device=device), folder, device)
    model = mlp(nvkern.torch.Linear, device=device)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    assert_model(model, folder, device)


@on_each_device
def test_an_exported_model(folder, device):
    x, model = tokens(7, device), torch.load(folder / "model.pt", device, weights_only=False)
    result = exported(folder / "model.pt2", device)(x)
    assert_layer(result, model[0](x).relu(), load_file(folder / "model.safetensors"), 2)


def run_ops(folder, device):
    """The inputs as float64, but for bytes, and the results."""
    inputs = dict(sorted(load_file(folder / "ops_inputs.safetensors").items()))
    results = exported(folder / "ops.pt2", device)({name: t.to(device, copy=True) for name, t in inputs.items()})
    return {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}, results


@on_each_device
def test_exported_quantisers(folder, device):
    t, r = run_ops(folder, device)
    for name, values in ("a", t["x"]), ("b", t["w"]):
        exponents = (values.abs().unflatten(1, (8, 32)).amax(2) / 448).log2().ceil()
        codes = (values / 2 ** exponents.repeat_interleave(32, 1)).to(torch.float8_e4m3fn)
        assert torch.equal(as_bytes(r[name]), as_bytes(codes))
        assert torch.equal(as_bytes(r[f"{name}_scale"]), (exponents + 127).byte())
        assert torch.equal(unswizzled(as_bytes(r[f"{name}_swizzled"]), len(values), 8), (exponents + 127).byte())
    assert torch.equal(r["dequantized"].cpu().double(), mxfp8_values(r["a"], r["a_scale"]))

    gate, up = t["x"][:, :128].clamp(max=1.5), t["x"][:, 128:].clamp(-1.5, 1.5)
    values = gate * gate.sigmoid() * up * t["prob"][:, None]
    scale = values.abs().amax(1, keepdim=True) / 448
    torch.testing.assert_close(r["swiglu_scale"].cpu().double(), scale, rtol=4 * 2**-23, atol=0)
    assert (as_bytes(r["swiglu"]).int() - as_bytes((values / scale).to(torch.float8_e4m3fn)).int()).abs().max() <= 1


@on_each_device
def test_exported_products(folder, device):
    t, r = run_ops(folder, device)
    a, b = mxfp8_values(r["a"], r["a_scale"]), mxfp8_values(r["b"], r["b_scale"])
    assert_product(r["tgv_dense"], t["x"], t["w"], t["bias"])
    for name in "tgv_swizzled", "tgv_out", "tgv_plain", "scaled_mm":
        assert_product(r[name], a, b, t["bias"])
    for name in "scaled_addmm", "scaled_addmm_":
        assert_product(r[name], 2 * a, b, 0.5 * t["addend"])

    def nvfp4_values(name):
        codes = torch.stack([t[name] & 15, t[name] >> 4], 2).flatten(1).long()
        return E2M1[codes] * unswizzled(t[f"{name}_scale"], len(codes), 16).repeat_interleave(16, 1)

    assert_product(r["tgv_nvfp4"], nvfp4_values("a4") * t["global_scale"], nvfp4_values("b4"))


@on_each_device
def test_exported_hyper_connections(folder, device):
    t, r = run_ops(folder, device)

    def expected(residual, dot_mix=None, sqrsum=None, rms_eps=1e-6):
        """The post mix, the comb mix, the layer's input and the size of its terms."""
        dot_mix = residual.flatten(1) @ t["fn"].T if dot_mix is None else dot_mix
        sqrsum = residual.square().sum((1, 2)) if sqrsum is None else sqrsum
        scales = t["hc_scale"].repeat_interleave(torch.tensor([4, 4, 16]))
        z = dot_mix / (sqrsum[:, None] / 256 + rms_eps).sqrt() * scales + t["hc_base"]
        comb = z[:, 8:].view(-1, 4, 4).softmax(2) + 1e-6
        for axis in [1] + [2, 1] * 19:
            comb = comb / (comb.sum(axis, keepdim=True) + 1e-6)
        terms = (z[:, :4, None].sigmoid() + 1e-6) * residual
        return z[:, 4:8, None].sigmoid(), comb, terms.sum(1), terms.abs().sum(1)

    def assert_mixes(results, *mixes):
        torch.testing.assert_close([each.cpu().double() for each in results], list(mixes), rtol=0, atol=1e-5)

    residual = t["residual"]
    given = {"mhc_pre": (), "mhc_pre_big_fuse": (t["dot_mix"], t["sqrsum"])}
    for name, sums in (given | {"mhc_pre_big_fuse_with_prenorm": (t["dot_mix"],)}).items():
        post, comb, *layer_input = expected(residual, *sums)
        assert_mixes(r[name][:2], post, comb)
        assert_rounded(r[name][2], *layer_input)
    assert_rounded(r["hc_head"], *expected(residual)[2:])

    added, comb = t["post_mix"] * t["layer_output"][:, None], t["comb_mix"].mT
    new_residual, *mixes, normed = r["mhc_fused_post_pre"]
    for result in r["mhc_post"], new_residual:
        assert_rounded(result, added + comb @ residual, added.abs() + comb @ residual.abs())
    post, comb, values, magnitude = expected(new_residual.cpu().double(), rms_eps=1e-5)
    assert_mixes(mixes, 2 * post, comb)
    factor = t["norm_weight"] / (values.square().mean(1, keepdim=True) + 1e-5).sqrt()
    assert_rounded(normed, values.bfloat16().double() * factor, (magnitude * factor).abs())

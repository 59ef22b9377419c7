import dataclasses
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from safetensors.numpy import save_file

from examples import ffn_block
from tests.support import fake_driver

HIDDEN, INTERMEDIATE = 96, 320  # no expert fills a block of 128


@pytest.fixture
def layer():
    return ffn_block.seeded_weights(HIDDEN, INTERMEDIATE)


def save(tmp_path, **layers):
    path = tmp_path / "model.safetensors"
    save_file({f"model.layers.{n[1:]}.{name}": w for n, each in layers.items() for name, w in each.items()}, path)
    return path


def run_on_host(weights):
    trace = ffn_block.Trace()
    block = ffn_block.Block(trace, weights, 5, lambda array: array)
    block.forward(trace)
    return trace, block


def test_the_router_and_the_experts_are_deepseek_v4s():
    import torch
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Config, DeepseekV4SparseMoeBlock

    count, width = ffn_block.EXPERTS, 32
    layer = ffn_block.seeded_weights(HIDDEN, (count + 1) * width)
    trace, block = run_on_host(layer)
    results = {step.name: step.result for step in trace}

    def tensor(array):
        return torch.from_numpy(array.astype(np.float32))

    config = DeepseekV4Config(hidden_size=HIDDEN, moe_intermediate_size=width, n_routed_experts=count)
    config._experts_implementation = "eager"
    theirs = DeepseekV4SparseMoeBlock(config, config.num_hidden_layers - 1)
    gate, up = (tensor(layer[f"mlp.{name}_proj.weight"]).view(-1, width, HIDDEN) for name in ("gate", "up"))
    down = tensor(layer["mlp.down_proj.weight"]).view(HIDDEN, -1, width).transpose(0, 1)
    theirs.load_state_dict(
        {
            "gate.weight": tensor(block.routed.router),
            "gate.e_score_correction_bias": tensor(block.routed.bias),
            "experts.gate_up_proj": torch.cat([gate, up], dim=1)[:-1],
            "experts.down_proj": down[:-1],
            **{f"shared_experts.{n}_proj.weight": w[-1] for n, w in (("gate", gate), ("up", up), ("down", down))},
        }
    )
    want = theirs(tensor(results["mhc_fused_post_pre"][3])[None])[0].detach().numpy()
    error = ffn_block.relative_error(results["moe"], want)
    # Errors add in squares. The shared expert has four roundings to e4m3, of about 2.7% each. The routed ones have
    # three to MXFP4, of about 11.5%, and the squares of their six weights add up to about 0.375.
    assert error < 1.25 * np.sqrt((4 * 0.027**2 + 0.375 * 3 * 0.115**2) / 1.375)
    assert ffn_block.quantisation_loss(trace, layer) == pytest.approx(error, rel=1e-2)


def test_an_ops_error_shows_a_wrong_result(layer):
    trace, _ = run_on_host(layer)
    assert [ffn_block.op_error(step, step) for step in trace] == [0] * len(trace)
    wrong = dataclasses.replace(trace[-1], result=trace[-1].result * bfloat16(2))
    assert ffn_block.op_error(wrong, trace[-1]) == pytest.approx(1)


@pytest.mark.parametrize("compiles", [True, False])
def test_without_a_gpu_it_says_that_no_kernel_ran(layer, tmp_path, monkeypatch, capsys, compiles):
    monkeypatch.setattr(ffn_block, "why_no_gpu", lambda: "there is none")
    monkeypatch.setattr(ffn_block, "compile_kernels", lambda ops: compiles)
    assert ffn_block.main(["--weights", str(save(tmp_path, l0=layer))]) == (not compiles)
    printed = capsys.readouterr().out
    assert "None of them ran" in printed
    for name in "quantize", "swiglu", "MxFp8MarlinLinear", "scaled_mm", "moe_route, moe", "mhc_pre", "tgv_gemm":
        assert name in printed


@pytest.mark.parametrize("cause", ["import of cupy", "cudaErrorInsufficientDriver"])
def test_a_gpu_that_cupy_cannot_use_is_a_failure(layer, tmp_path, monkeypatch, fake, cause):
    for_cuda_13 = mock.Mock(["cuda"], **{"cuda.runtime.getDeviceCount.side_effect": RuntimeError(cause)})
    monkeypatch.setitem(sys.modules, "cupy", None if "import" in cause else for_cuda_13)
    with pytest.raises(SystemExit, match=f"has a GPU, but CuPy cannot use it: {cause}"):
        ffn_block.main(["--weights", str(save(tmp_path, l0=layer))])


@pytest.mark.parametrize(("cards", "version", "reason"), [([], (13, 0), "sees no GPU"), ([], None, "no NVIDIA driver")])
def test_it_tells_why_there_is_no_gpu(cards, version, reason):
    with fake_driver.installed(cards, version):
        assert reason in ffn_block.why_no_gpu()


@pytest.mark.gpu
def test_on_a_gpu_it_is_right_and_needs_no_torch(layer, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from examples.ffn_block import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "--weights", save(tmp_path, l0=layer)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0 and "All results are right" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_it_loads_the_first_whole_layer(layer, tmp_path, dtype):
    stored = {name: weight.astype(dtype) for name, weight in layer.items()}
    part = {"mlp.gate_proj.weight": stored["mlp.gate_proj.weight"]}
    weights, prefix = ffn_block.load_weights(save(tmp_path, l1=part, l10=stored, l2=stored))
    assert prefix == "model.layers.2."
    assert {name: w.tobytes() for name, w in weights.items()} == {
        n: w.astype(bfloat16).tobytes() for n, w in stored.items()
    }


def refusal(capsys, path):
    with pytest.raises(SystemExit, match="2"):
        ffn_block.main(["--weights", str(path)])
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("mlp.gate_proj.weight", None, "no name ends in mlp.gate_proj.weight"),
        ("mlp.up_proj.weight", None, "lacks mlp.up_proj.weight"),
        ("mlp.up_proj.weight", lambda w: w.astype(float8_e4m3fn), "is F8_E4M3; expected BF16"),
        ("mlp.down_proj.weight", lambda w: w.T.copy(), "has shape (320, 96); expected [H, I]"),
        ("mlp.gate_proj.weight", np.ravel, "has shape (30720,); expected [I, H]"),
        ("input_layernorm.weight", lambda w: w * bfloat16("inf"), "NaN or infinity"),
        ("self_attn.o_proj.weight", lambda w: w[:, :12].copy(), "attention size is 12; expected a positive multiple"),
    ],
)
def test_a_wrong_layer_is_refused_with_its_cause(layer, tmp_path, capsys, name, change, cause):
    weight = layer.pop(name)
    assert cause in refusal(capsys, save(tmp_path, l0=layer | ({name: change(weight)} if change else {})))


def test_a_layer_too_narrow_for_two_experts_is_refused(tmp_path, capsys):
    assert "expected at least 64" in refusal(capsys, save(tmp_path, l0=ffn_block.seeded_weights(HIDDEN, 32)))


def test_a_wrong_file_is_refused_with_its_cause(layer, tmp_path, capsys):
    assert "no such file" in refusal(capsys, tmp_path / "absent")
    assert "is a folder" in refusal(capsys, tmp_path)
    path = save(tmp_path, l0=layer)
    for content in path.read_bytes()[:-100], b"", b"version https://git-lfs.github.com/spec/v1\n", b"PK\x03\x04" * 9:
        path.write_bytes(content)
        assert "not a whole safetensors file" in refusal(capsys, path)

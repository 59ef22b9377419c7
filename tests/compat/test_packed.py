"""The files of write_packed.py must open whole, and give the results that were stored with them."""

import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file

import nvkern
import nvkern.torch
from nvkern.runtime.gpu import TYPICAL
from nvkern.tuning import tuning_file
from tests.compat.programs import DOUBLE, Block, GatedMlp
from tests.compat.test_releases import RELEASES, as_bytes, assert_same_tensors, exported, on_each_device
from tests.support.backends import BACKENDS
from tests.support.op_calls import flat
from tests.support.processes import own_tuning  # noqa: F401

pytestmark = pytest.mark.parametrize("folder", RELEASES[1:], ids=[each.name for each in RELEASES[1:]])


def assert_results(results, stored):
    """The host repeats its bits. A GPU adds in another order, and may then round an activation the other way."""
    assert results.keys() == stored.keys()
    for name, result in results.items():
        if result.is_cuda and result.is_floating_point():
            typical = stored[name].float().square().mean().sqrt().item()
            torch.testing.assert_close(result.cpu(), stored[name], rtol=2**-7, atol=2**-5 * typical)
        else:
            assert_same_tensors({name: result}, {name: stored[name]})


def assert_weights(weights, folder, backend):
    stored, identity = load_file(folder / "weights.safetensors"), BACKENDS["torch-cpu"].get(torch.eye(64).bfloat16())
    assert weights.keys() == {name.partition(".")[0] for name in stored} - {"order"}
    for name, weight in weights.items():
        arrays = [backend.get(each).tobytes() for each in flat(weight.unpack())]
        assert arrays == [as_bytes(stored[key]).numpy().tobytes() for key in sorted(stored) if key[:-1] == f"{name}."]
        if name != "stack":
            values = BACKENDS["torch-cpu"].put(backend.get(nvkern.linear(backend.put(identity), weight)))
            torch.testing.assert_close(values, stored[f"{name}.values"], rtol=2**-7 * backend.on_gpu, atol=0)


def test_pickled_weights(folder):
    assert_weights(pickle.loads((folder / "weights.pickle").read_bytes()), folder, BACKENDS["numpy"])


@on_each_device
def test_saved_weights(folder, device):
    with torch.serialization.safe_globals([nvkern.PackedWeight]):
        weights = torch.load(folder / "weights.pt", device, weights_only=True)
    assert_weights(weights, folder, BACKENDS["torch-cpu" if device == "cpu" else "torch"])


def assert_block(block, folder, device):
    stored = load_file(folder / "block_results.safetensors")
    assert_results(block(*(stored.pop(name).to(device) for name in ("x", "ids", "weights"))), stored)


@on_each_device
def test_a_saved_block_is_fused_again(folder, device):
    with torch.serialization.safe_globals([Block, GatedMlp, torch.nn.SiLU, nvkern.torch.Linear, nvkern.torch.Experts]):
        block = torch.load(folder / "block.pt", device, weights_only=True)
    assert_same_tensors(block.state_dict(), load_file(folder / "block.safetensors"))
    assert type(block.mlp) is not GatedMlp and block.rounding.fp8_activations
    assert_block(block, folder, device)


@on_each_device
@pytest.mark.parametrize("file", ["block.safetensors", "block_parameters.pt"])
def test_a_blocks_tensors(folder, device, file):
    block, path = Block(device).requires_grad_(False), folder / file
    block.load_state_dict(load_file(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=False))
    assert_same_tensors(block.state_dict(), load_file(folder / "block.safetensors"))
    assert_block(nvkern.torch.fuse(block), folder, device)


@on_each_device
def test_an_exported_block(folder, device):
    assert_block(exported(folder / "block.pt2", device), folder, device)


@on_each_device
def test_exported_ops(folder, device):
    inputs = {
        name: t.to(device, copy=True) for name, t in sorted(load_file(folder / "packed_ops_inputs.safetensors").items())
    }
    results = exported(folder / "packed_ops.pt2", device)(inputs)
    assert_results(results, load_file(folder / "packed_ops_results.safetensors"))


def test_a_kernel_is_found_by_its_pickle_its_tuning_entry_and_its_program(folder, own_tuning):  # noqa: F811
    shutil.copy(folder / "tuning.json", own_tuning)
    for kernel in DOUBLE, pickle.loads((folder / "kernel.pickle").read_bytes()):
        assert tuning_file.table().launch_for(kernel._place(64, TYPICAL["sm_90a"])) == "wide"
    nodes = exported(folder / "kernel.pt2", "cpu").graph.nodes
    assert [node.args[0] for node in nodes if node.target is torch.ops.nvkern._launch.default] == [DOUBLE._digest]

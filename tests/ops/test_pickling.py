"""Copies and pickles of the layers. What a release has stored must open in every later one."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import nvkern
import nvkern.torch
from nvkern import migrations
from nvkern.core.formats import DType
from nvkern.interop.general import Buffer
from nvkern.interop.view import HOST, Layout
from nvkern.torch import Linear, convert
from tests.support.gemm_cases import BF16, random_case
from tests.support.processes import python

COPIERS = [copy.copy, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def saved_and_loaded(thing, map_location=None, **options):
    file = io.BytesIO()
    torch.save(thing, file, **options)
    return torch.load(io.BytesIO(file.getvalue()), map_location, weights_only=False)


def version_1(wrap):
    """16 rows of 32 weights of 1.5, with the scale 2 and the bias 4. Ones give 100."""
    weight, scale, bias = np.full((16, 32), 0x3C, np.uint8), np.full((16, 1), 128, np.uint8), np.full(16, 4, np.float32)
    arrays = {"weight": wrap(weight), "scale": wrap(scale), "bias": wrap(bias)}
    return {"version": 1, "sample": [0x3C] * 32 + [128] * 16} | arrays


def opened(module, name, state):
    layer = object.__new__(pickle.Unpickler(io.BytesIO()).find_class(module, name))
    layer.__setstate__(state)
    return layer


@pytest.mark.parametrize("copier", COPIERS)
def test_a_buffer_is_not_copied_as_an_address(copier):
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        copier(Buffer(Layout.dense((4,), DType.UINT8), HOST))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_of_a_layer_has_its_own_weight(framework, copier):
    case, other = (random_case("layer-bf16", 5, 48, 96, "bias", seed=seed) for seed in (0, 1))
    bound = case.bind(framework)
    layer = copier(bound.func)
    bound.func.set_weight(framework.put(other.b.data), framework.put(other.b.scale))
    bound.func.close()
    case.check(framework, framework.get(layer(bound.keywords["input"])))
    assert (repr(copier(bound.func)), copier(bound.func).is_loaded) == (repr(layer), False)


def test_version_1_of_the_layer():
    state = version_1(np.asarray) | {"in_features": 32, "out_features": 16, "gpu": None}
    layer = opened("nvkern.ops.linear", "MxFp8MarlinLinear", state)
    assert layer(np.ones(32, BF16)).tolist() == [100] * 16
    np.testing.assert_equal(layer.__getstate__(), state)


def test_version_1_of_the_module():
    module = vars(torch.nn.Module()) | {"in_features": 32, "out_features": 16}
    layer = opened("nvkern.torch.linear", "Linear", version_1(torch.from_numpy) | {"module": copy.deepcopy(module)})
    assert layer(torch.ones(32, dtype=torch.bfloat16)).tolist() == [100] * 16
    assert (layer.weight.format, layer.weight.dtype, layer.bias.tolist()) == ("mxfp8", torch.bfloat16, [4] * 16)


@pytest.mark.parametrize("layer", [nvkern.MxFp8MarlinLinear(32, 16), Linear(32, 16)], ids=["layer", "module"])
def test_a_later_version_is_refused(layer):
    newest = layer.__getstate__()["version"]
    with pytest.raises(ValueError, match=f"format version {newest + 1}; expected {newest}, so upgrade nvkern"):
        layer.__setstate__(layer.__getstate__() | {"version": newest + 1})


def test_a_weight_that_is_not_filled_in_yet_is_refused():
    state = version_1(torch.from_numpy) | {"module": vars(torch.nn.Module())}
    state["weight"].zero_()
    with pytest.raises(ValueError, match="default zip format"):
        opened("nvkern.torch.linear", "Linear", state)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("copier", [*COPIERS[1:], saved_and_loaded])
def test_a_model_keeps_its_layers(device, copier):
    torch.manual_seed(0)
    shared, x = torch.nn.Linear(32, 32), torch.randn(3, 32, device=device, dtype=torch.bfloat16)
    model = convert(torch.nn.Sequential(shared, shared, torch.nn.Linear(32, 16, False)).to(device, x.dtype)).eval()
    copied = copier(model)
    assert torch.equal(copied(x), model(x))
    assert copied[0] is copied[1] and copied[0].weight.packed.data_ptr() != model[0].weight.packed.data_ptr()
    assert (copied[0].bias.dtype, copied[2].bias, copied[0].training) == (x.dtype, None, False)
    assert list(copied.state_dict()) == list(model.state_dict())


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_map_location_moves_a_module(device):
    assert saved_and_loaded(Linear(32, 16), device).weight.packed.device.type == device
    assert saved_and_loaded(Linear(32, 16, device="meta")).weight.packed.is_meta


@pytest.mark.parametrize("package", [nvkern, nvkern.torch], ids=["nvkern", "nvkern.torch"])
def test_a_new_pickle_names_no_module_inside_the_package(package):
    for each in map(vars(package).get, package.__all__):
        assert pickle.dumps(each, 0).startswith(f"c{package.__name__}\n{each.__name__}\n".encode())


def test_an_old_pickle_finds_what_moved_in_a_process_that_has_not_imported_nvkern():
    code = """
import pickle, sys
for name in sys.argv[1:]:
    print(pickle.loads("c{}\\n{}\\n.".format(*name.split(":")).encode()).__name__)
"""
    moved = {name: path for path, names in migrations.OLD_MODULES.items() for name in names}
    done = python("-c", code, *(f"{path}:{name}" for name, path in moved.items()))
    assert done.stdout.split() == list(moved), done.stderr

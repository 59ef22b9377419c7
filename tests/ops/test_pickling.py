"""Copies and pickles of the layers. What a release has stored must open in every later one."""

import copy
import io
import pickle
import zlib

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
from nvkern.weights.checksums import checksum
from tests.support.fake_driver import Array, FakeBackend, GuardedArray, Producer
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
    stored = layer.__getstate__()
    np.testing.assert_equal(*([each[name] for name in ("weight", "scale", "bias")] for each in (stored, state)))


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


@pytest.mark.parametrize("place", [("nvkern.torch.linear", "Linear"), ("nvkern.ops.linear", "MxFp8MarlinLinear")])
def test_a_weight_of_version_1_that_is_not_filled_in_yet_is_refused(place):
    state = version_1(torch.from_numpy) | {"module": vars(torch.nn.Module())}
    state["weight"].zero_()
    with pytest.raises(ValueError, match="default zip format"):
        opened(*place, state)


def holder_of_a_weight(kind, rows, device="cpu"):
    torch.manual_seed(rows)
    dense = torch.nn.Linear(512, rows).to(device, torch.bfloat16).requires_grad_(False)
    if kind == "module":
        return convert(torch.nn.Sequential(dense), format="uint4")[0]
    if kind == "weight":
        return nvkern.PackedWeight(*nvkern.quantize(dense.weight, "nvfp4"), "nvfp4")
    layer = nvkern.MxFp8MarlinLinear(512, rows)
    layer.set_weight(*nvkern.quantize(dense.weight, "mxfp8"), bias=dense.bias)
    return layer


def packed_from(state):
    """The tensors of a state that are packed as it opens."""
    tensors = state["weights"]["weight"]["tensors"] if "weights" in state else state
    return [each for each in tensors.values() if isinstance(each, torch.Tensor)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["layer", "module", "weight"])
def test_a_wrong_byte_anywhere_in_a_pickled_weight_is_refused(kind, device):
    holder, rng = holder_of_a_weight(kind, 64, device), np.random.default_rng(0)
    tensors = packed_from(state := holder.__getstate__())
    assert len(tensors) == 3
    for tensor in tensors:
        stored = tensor.view(-1).view(torch.uint8)
        for index in (0, *rng.integers(len(stored), size=4), -1):
            stored[index] ^= 1
            with pytest.raises(ValueError, match="default zip format"):
                object.__new__(type(holder)).__setstate__(state)
            stored[index] ^= 1
    object.__new__(type(holder)).__setstate__(state)


@pytest.mark.parametrize("kind", [Array, GuardedArray, Producer])
def test_a_checksum_reads_a_gpus_arrays_as_it_does_the_hosts(fake, kind):
    arrays = [np.arange(96, dtype=np.uint8).reshape(3, 32), np.float32([1.5, -2])]
    expected = zlib.crc32(b"".join(each.tobytes() for each in arrays))
    assert checksum([FakeBackend(kind).put(each) for each in arrays]) == checksum(arrays) == expected


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
@pytest.mark.parametrize("kind", ["layer", "module", "weight"])
def test_the_legacy_format_of_torch_never_gives_a_wrong_weight(kind):
    """Its tensors start with what the allocator last held, which now and then is the whole of the right one."""
    for holder in [holder_of_a_weight(kind, rows) for rows in (16, 64, 128, 512)] * 10:
        try:
            loaded = saved_and_loaded(holder, _use_new_zipfile_serialization=False)
        except ValueError as error:
            assert "default zip format" in str(error)
        else:
            assert all(map(torch.equal, packed_from(loaded.__getstate__()), packed_from(holder.__getstate__())))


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

"""The readers of checkpoint layouts, and the cuts and joins of what they read."""

import itertools

import pytest
import torch

import nvkern
from nvkern.torch.checkpoints.configs import read_config
from nvkern.torch.checkpoints.layouts import is_quantised
from nvkern.torch.checkpoints.plain import COLUMNS, MATRICES, ROWS, Plain
from tests.support import checkpoint_cases as cases
from tests.support.checkpoint_cases import AWQ, BLOCKS, CASES, FLOAT8, GPTQ, INT4, compressed, stacked

UNORDERED = [name for name in CASES if "ordered" not in name]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def read(config, tensors, name="up"):
    return read_config(config)(name).read(tensors, f"{name}.weight")


def made(case, n, k):
    config, make = CASES[case]
    tensors, values = make(n, k)
    return read(config, tensors), values


def assert_values(plain, values):
    """To fp32's last bits, which a second scale rounds."""
    assert plain.shape == values.shape
    torch.testing.assert_close(plain.values().double(), values, rtol=2**-22, atol=0)
    if values.ndim == 2:
        product = nvkern.linear(torch.eye(values.shape[1], dtype=torch.bfloat16), plain.pack())
        torch.testing.assert_close(product.T.double(), values, rtol=2**-8, atol=0)
    else:
        assert plain.pack().shape == values.shape


@pytest.mark.parametrize(("n", "k"), [(192, 192), (136, 320)])
@pytest.mark.parametrize("case", CASES)
def test_a_layer(case, n, k):
    config, make = CASES[case]
    tensors, values = make(n, k)
    assert is_quantised(tensors)
    assert read_config(config)("up").shape({key: each.to("meta") for key, each in tensors.items()}) == (n, k)
    assert_values(read(config, tensors), values)


@pytest.mark.parametrize("case", UNORDERED)
def test_a_stack(case):
    config, make = CASES[case]
    tensors, values = stacked(make, 3, 160, 192)
    plain = read(config, tensors)
    assert_values(plain, values)
    assert_values(Plain.join([plain.cut(MATRICES, 2, 3), plain.cut(MATRICES, 0, 2)], MATRICES), values.roll(1, 0))
    assert_values(plain.deinterleaved(), torch.cat([values[:, 0::2], values[:, 1::2]], 1))


@pytest.mark.parametrize("case", ["gptq ordered", "ct int4 ordered"])
def test_what_an_activation_order_rules_out(case):
    (one, values), (other, _) = made(case, 64, 512), made(case, 64, 512)
    assert_values(Plain.join([one.cut(ROWS, 0, 16), one.cut(ROWS, 16, 64)], ROWS), values)
    with pytest.raises(ValueError, match="cannot be cut along its inputs"):
        one.cut(COLUMNS, 0, 256)
    with pytest.raises(ValueError, match="different activation orders"):
        Plain.join([one, other], ROWS)
    with pytest.raises(ValueError, match="g_idx gives experts an activation order"):
        read(CASES[case][0], stacked(CASES[case][1], 2, 64, 128)[0])


@pytest.mark.parametrize("case", UNORDERED)
def test_cuts_and_joins(case):
    whole, values = made(case, 208, 448)
    ends = (0, 128, 256, 448) if whole.format == "fp8_128x128" else (0, 96, 256, 448)
    for axis, bounds in [(ROWS, (0, 128, 144, 208)), (ROWS, (0, 128, 208)), (COLUMNS, ends)]:
        parts = [whole.cut(axis, start, stop) for start, stop in itertools.pairwise(bounds)]
        for part, (start, stop) in zip(parts, itertools.pairwise(bounds), strict=True):
            assert_values(part, values.narrow(axis, start, stop - start))
        parts = [part.by_rows() for part in parts] if len(bounds) > 3 and axis == ROWS else parts
        assert_values(Plain.join(parts, axis), values)


@pytest.mark.parametrize("case", ["fp8 blocks", "fp8 tensor", "ct nvfp4", "modelopt nvfp4"])
def test_joined_parts_keep_their_own_scales(case):
    config, make = CASES[case]
    (gate, first), (up, second) = stacked(make, 2, 64, 192), stacked(make, 2, 144, 192)
    assert_values(Plain.join([read(config, gate), read(config, up)], ROWS), torch.cat([first, second], 1))


def test_a_cut_within_a_block_of_fp8():
    with pytest.raises(ValueError, match="fp8_128x128 cannot be cut at column 64"):
        made("fp8 blocks", 128, 256)[0].cut(COLUMNS, 64, 128)


@pytest.mark.parametrize("group", [32, 64, 256, -1])
def test_awq_groups(group):
    tensors, values = cases.awq(512, 512, group)
    assert_values(read(AWQ | {"group_size": group}, tensors), values)
    tensors, values = stacked(lambda n, k: cases.awq(n, k, group), 2, 512, 512)
    assert_values(read(AWQ | {"group_size": group}, tensors), values)


@pytest.mark.parametrize("case", ["awq", "gptq", "gptq v2", "ct uint4"])
def test_every_code_against_every_zero_point(monkeypatch, case):
    codes, zeros = torch.arange(64).repeat(16, 1) % 16, torch.arange(16)[:, None]
    drawn = codes, torch.full((16, 1), 0.25).half(), zeros, torch.zeros(64).int(), (codes - zeros).double() / 4
    monkeypatch.setattr(cases, "integers", lambda *_: drawn)
    plain, values = made(case, 16, 64)
    assert torch.equal(nvkern.linear(torch.eye(64, dtype=torch.bfloat16), plain.pack()).T.double(), values)


@pytest.mark.parametrize("ordering", ["static", "weight"])
def test_an_ordering_that_only_the_quantiser_used_permutes_nothing(ordering):
    tensors, values = cases.compressed_integers(64, 512)
    plain = read(compressed("pack", **INT4, actorder=ordering), tensors)
    assert_values(plain.cut(COLUMNS, 256, 512), values[:, 256:])


def test_a_symmetric_gptq_file_has_the_zero_point_8_whatever_it_stores():
    for version in (1, 2):
        tensors, values = cases.gptq(64, 128, symmetric=True, version=version)
        assert_values(read(GPTQ | {"sym": True}, tensors), values)
    with pytest.raises(ValueError, match=r"up\.qzeros has zero points other than 8"):
        read(GPTQ | {"sym": True}, cases.gptq(64, 128)[0])


@pytest.mark.parametrize("method", ["gptq", "compressed-tensors"])
def test_patterns_are_compiled_once(monkeypatch, method):
    """With one for each layer, `re` would forget them all between two layers."""
    config = compressed("pack", **INT4 | {"group_size": 32})
    config["config_groups"]["g"]["targets"] = ["re:.*up"]
    layout_of = read_config(GPTQ | {"dynamic": {".*up": {"group_size": 32}}} if method == "gptq" else config)
    with monkeypatch.context() as patch:
        patch.delattr("re._compile")
        assert layout_of("mlp.up").group_size == 32


def test_settings_by_layer():
    layout_of = read_config(GPTQ | {"dynamic": {r"+:.*\.up": {"group_size": 32, "sym": True}, "-:.*down": {}}})
    assert [(layout_of(name).format, layout_of(name).group_size) for name in ("a.up", "a.o")] == [
        ("int4", 32),
        ("uint4", 64),
    ]
    config = compressed("pack", **INT4) | {"format": "mixed-precision"}
    config["config_groups"]["g"]["format"] = "pack-quantized"
    for target, strategy in [("re:.*up", "channel"), ("b.up", "tensor")]:
        weights = FLOAT8 | {"strategy": strategy}
        config["config_groups"][target] = {"targets": [target], "format": "float-quantized", "weights": weights}
    assert [read_config(config)(name).format for name in ("a.o", "a.up", "b.up")] == ["int4", "fp8_row", "fp8_tensor"]

    tensors, values = cases.mxfp4(32, 64, ("weight", "scale"), torch.int8)
    assert_values(read(BLOCKS | {"expert_dtype": "fp4"}, tensors, "ffn.experts.1.w1"), values)
    assert read_config(BLOCKS | {"expert_dtype": "fp4"})("ffn.shared_experts.w1").format == "fp8_128x128"


def test_which_checkpoints_ask_for_fp8_activations():
    asking = {name for name, (config, _) in CASES.items() if read_config(config)("up").fp8_activations}
    assert asking == {name for name in CASES if name.startswith("fp8")} | {
        "modelopt fp8 rows",
        "ct fp8 rows",
        "ct fp8 blocks",
        "modelopt fp8",
    }


MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
REFUSED = [
    (BLOCKS, {"weight_block_size": [32, 32], "fmt": "e5m2", "expert_dtype": "int4", "modules_to_convert": ["embed"]}),
    (AWQ, {"bits": 8, "zero_point": False, "version": "gemv", "format": "llm-awq", "group_size": 16}),
    (GPTQ, {"bits": 3, "checkpoint_format": "marlin", "format": "bitblas", "is_marlin_format": True}),
    (GPTQ, {"pack_dtype": "int16", "dynamic": {"up": {"bits": 8}}, "rotation": "hadamard", "adapter": {"rank": 8}}),
    (compressed("pack", **INT4), {"format": "marlin-24", "quantization_status": "calibration", "config_groups": None}),
    (compressed("pack", **INT4), dict.fromkeys(("transform_config", "sparsity_config", "moe_sparsity_config"), "x")),
    (compressed("pack", **INT4), {"sparsity_config": {"format": "sparse-24-bitmask"}}),
    (MODELOPT, {"quant_algo": "NVFP4_AWQ", "group_size": 32, "quant_method": "bitsandbytes"}),
    ({"quant_method": "nvkern"}, {"version": 2}),
]


@pytest.mark.parametrize(("config", "changes"), REFUSED)
def test_a_key_that_is_not_handled_is_named(config, changes):
    for key, value in changes.items():
        with pytest.raises(ValueError, match=rf"quantization_config\.{key}\b"):
            read_config(config | {key: value})


def test_a_scheme_that_is_not_handled_is_named():
    for key, value in {"num_bits": 8, "type": "float", "strategy": "tensor", "group_size": 48}.items():
        with pytest.raises(ValueError, match=rf"config_groups\.g\.weights\.{key} is"):
            read_config(compressed("pack", **INT4 | {key: value}))
    with pytest.raises(ValueError, match="block_structure is"):
        read_config(compressed("float", **FLOAT8, strategy="block", block_structure=[64, 64]))


@pytest.mark.parametrize("case", CASES)
def test_a_missing_or_strange_tensor_is_named(case):
    config, make = CASES[case]
    tensors, _ = make(64, 128)
    optional = {"g_idx", "weight_g_idx", "weight_shape", "input_scale"} | ({"qzeros"} if config.get("sym") else set())
    for key in tensors.keys() - optional:
        with pytest.raises(ValueError, match=r"up\.\w+ is not in the checkpoint"):
            read(config, {other: tensors[other] for other in tensors if other != key})
        with pytest.raises(ValueError, match=rf"up\.{key} has dtype torch.int16"):
            read(config, tensors | {key: torch.zeros(tensors[key].shape, dtype=torch.int16)})
        with pytest.raises(ValueError, match=rf"up\.{key} has shape"):
            read(config, tensors | {key: tensors[key][None, None, None]})
    with pytest.raises(ValueError, match=r"up\.pre_quant_scale would change the weight"):
        read(config, tensors | {"pre_quant_scale": torch.ones(128)})

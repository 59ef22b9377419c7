"""What the benchmark does to the peers' libraries and weights."""

import json
import struct
from unittest.mock import MagicMock

import pytest
import torch

from tools.bench import fatbins, marlin, moe_stages, pools, weights
from tools.bench.cases import grouped, products


@pytest.mark.parametrize("pack", [marlin.in_groups_of_32, marlin.in_groups_of_128])
def test_each_of_marlins_lanes_finds_its_fragments_and_scales(pack):
    torch.manual_seed(0)
    weight = products.operand("mxfp8", 128, 256)
    codes, scales = pack(*weight)
    n, k = torch.meshgrid(torch.arange(128), torch.arange(256), indexing="ij")
    lane, mma = n % 8 * 4 + k % 8 // 2, n % 64 // 8
    code = codes.view(pools.FP8).double()[k // 16, n // 64 * 1024 + lane * 32 + mma * 4 + k % 2 * 2 + k % 16 // 8]
    is_mx = scales.dtype == pools.E8M0
    place = torch.tensor([0, 2, 1, 3, 4, 6, 5, 7])[mma] if is_mx else mma
    scale = scales.float().double()[k // (256 // len(scales)), n // 64 * 64 + n % 8 * 8 + place]
    found = code * scale * (1 if is_mx else 2.0**-120)
    assert (found - products.dequantize(*weight)).abs().max() <= (0 if is_mx else 2.0**-18)


def test_a_staged_library_keeps_its_size_and_the_code_for_one_gpu():
    def image(kind, architecture, code):
        return struct.pack("<H2xIQ12xI", kind, 32, len(code), architecture) + code

    def fat(*images, room=0):
        body = b"".join(images)
        return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body + bytes(room)

    ptx, old, own = image(1, 90, b"ptx ptx "), image(2, 80, b"old"), image(2, 90, b"own code")
    library = b"head" + fat(ptx, own, old) + fat(ptx, old) + b"tail"
    expected = b"head" + fat(own, room=len(ptx + old)) + fat(old, room=len(ptx)) + b"tail"
    assert fatbins.keep_only(library, 90) == expected


def test_each_of_marlins_lanes_finds_its_nibbles_and_zero_points():
    torch.manual_seed(0)
    weight = weights.random("uint4", 2, 128, 256)
    codes, scales, _, zeros = marlin.pack(weight)
    n, k = torch.meshgrid(torch.arange(128), torch.arange(256), indexing="ij")
    lane, mma = n % 8 * 4 + k % 8 // 2, n % 64 // 8
    word = codes[1, k // 16, n // 64 * 128 + lane * 4 + mma // 2]
    code = word >> (k % 2 * 16 + mma % 2 * 8 + k % 16 // 8 * 4) & 15
    zero = zeros[1, k // 128, n // 64 * 8 + n % 8] >> (mma % 2 * 16 + mma // 2 * 4) & 15
    scale = scales[1, k // 128, n // 64 * 64 + n % 8 * 8 + mma].double()
    assert torch.equal((code - zero) * scale, products.dequantize(*(part[1] for part in weight.operand())))


def test_marlins_nvfp4_scales_keep_their_values():
    torch.manual_seed(0)
    weight = weights.random("nvfp4", 128, 256)
    _, scales, tensor_scale, _ = marlin.pack(weight)
    bits = scales.view(torch.uint8)
    found = (bits.short() << 7).view(torch.half).double() * tensor_scale.double() / 2.0**126
    assert bits.min() >= 128 and torch.equal(found.flatten().sort()[0], weight.scale.double().flatten().sort()[0])


def test_deep_gemms_groups_start_at_whole_tiles():
    places, ends = grouped.padded_rows(torch.tensor([3, 3, 7, 9], dtype=torch.int32), 4)
    assert (places.tolist(), ends.tolist()) == ([0, 1, 2, 4, 5, 6, 7, 8, 9], [3, 4, 8, 10])


def test_tiles_come_from_the_nearest_table_at_as_many_tokens_for_each_expert(monkeypatch, tmp_path):
    (tmp_path / "configs").mkdir()
    for name in "E=8,N=512", "E=64,N=512", "E=32,N=512,dtype=fp8_w8a8":
        table = {"triton_version": "3", **{str(m): [name, m] for m in (1, 16, 32)}}
        (tmp_path / "configs" / f"{name}.json").write_text(json.dumps(table))
    monkeypatch.setattr(moe_stages, "_folder", lambda: tmp_path)
    assert moe_stages.tuned_tiles(32, 512, False, 16) == ["E=64,N=512", 32]
    assert moe_stages.tuned_tiles(32, 512, True, 16) == ["E=32,N=512,dtype=fp8_w8a8", 16]


def test_a_file_of_vllm_is_read_without_its_other_modules(monkeypatch, tmp_path):
    lines = ["import os.path", "import vllm.a.b as b", "from ..c import answer", "class Layer(b.First, b.Second): pass"]
    (tmp_path / "lone.py").write_text("\n".join([*lines, "def run(): return os.path.basename(answer)"]))
    monkeypatch.setattr(moe_stages, "_folder", lambda: tmp_path)
    monkeypatch.setattr(moe_stages, "_stand_in", lambda: MagicMock(answer="a/b"))
    assert moe_stages.source.__wrapped__("lone").run() == "b"

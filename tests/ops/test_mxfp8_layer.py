import functools
import gc
import weakref

import numpy as np
import pytest
import torch

from nvkern import MxFp8MarlinLinear
from nvkern.core.dispatch import call
from nvkern.ops.linear.packing import MXFP8_PACK, MXFP8_UNPACK
from tests.support.backends import BACKENDS, bits
from tests.support.gemm_cases import BF16, E4M3, E5M2, E8M0, FP16, FP32, check_every_plan, random_case, refused
from tests.support.guarded import placed

HOST = BACKENDS["numpy"]


def loaded(case, backend):
    """The case's layer and its input."""
    bound = case.bind(backend)
    return bound.func, bound.keywords["input"]


def set_weight(layer, case, backend):
    layer.set_weight(backend.put(case.b.data), backend.put(case.b.scale), bias=backend.put(case.bias))


def test_the_worked_example(backend):
    layer = MxFp8MarlinLinear(128, 64)
    weight = np.repeat(np.tile([[1.5], [-1.5]], (32, 1)), 128, axis=1).astype(E4M3)
    layer.set_weight(backend.put(weight), backend.put(np.tile(np.uint8([127, 128, 126, 120]), (64, 1))))
    assert backend.get(layer.forward(backend.put(np.ones(128, BF16)))).tolist() == [168, -168] * 32


def test_the_reference_agrees_with_torch():
    case, backend = random_case("layer-bf16", 9, 48, 96, "bias"), BACKENDS["torch-cpu"]
    x, weight, scale, bias = (backend.put(each).float() for each in (case.a.data, case.b.data, case.b.scale, case.bias))
    theirs = torch.nn.functional.linear(x, weight * scale.repeat_interleave(32, dim=1), bias)
    torch.testing.assert_close(case.bind(backend)().float(), theirs, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("name", ["layer-bf16", "layer-fp16"])
def test_in_each_framework(framework, name):
    case = random_case(name, 5, 48, 96, "bias")
    layer, x = loaded(case, framework)
    result = layer(x)
    assert type(result) is type(x)
    case.check(framework, framework.get(result))
    set_weight(layer, case, framework)
    case.check(framework, framework.get(MxFp8MarlinLinear.fuse(layer)(x)))


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 10), (3, 0)], ids=str)
def test_any_leading_dimensions(backend, leading):
    case = random_case("layer-bf16", int(np.prod(leading)), 48, 96)
    result = case.run(backend, input=case.a.data.reshape(*leading, 96))
    assert result.shape == (*leading, 48)
    case.check(backend, result.reshape(-1, 48))


@pytest.mark.parametrize(
    ("strides", "offset"), [((96, 192, 1), 0), ((400, 96, 1), 0), ((288, 96, 1), 1), ((3, 1, 6), 0)]
)
def test_an_input_in_another_layout_is_taken(backend, strides, offset):
    case = random_case("layer-bf16", 6, 48, 96)
    x = placed(case.a.data.reshape(2, 3, 96), strides, offset)
    case.check(backend, case.run(backend, input=x).reshape(6, 48))


@pytest.mark.parametrize(("n", "k"), [(928, 128), (64, 1856), (16, 32)])
def test_awkward_shards(backend, n, k):
    random_case("layer-bf16", 3, n, k).check(backend)


@pytest.mark.parametrize("m", [3, 150])
@pytest.mark.parametrize(("name", "gain"), [("layer-bf16", 2.0**20), ("layer-fp16", 2.0**14)])
def test_every_weight_byte_under_extreme_scale_bytes(backend, name, gain, m):
    """A weight row has one byte that is not zero. The gains bring the largest and smallest values into range."""
    scales = [0, 1, 127, 135, 254, 255]
    case = random_case(name, m, 256 * len(scales), 32)
    rows = np.arange(case.n)
    case.a.data[...] = np.resize([1, gain, 1 / gain], (m, 1))
    case.b.data[...] = 0
    case.b.data.view(np.uint8)[rows, rows % 31] = rows % 256
    case.b.scale.view(np.uint8)[:, 0] = np.repeat(scales, 256)
    check_every_plan(case, backend)


@pytest.mark.parametrize("m", [3, 150])
@pytest.mark.parametrize("name", ["layer-bf16", "layer-fp16"])
def test_one_nan_byte_spoils_its_output_in_every_row_and_no_other(backend, name, m):
    case = random_case(name, m, 48, 2080, "bias")
    case.a.data[0] = 0
    case.b.data.view(np.uint8)[[1, 24], [0, -1]] = 0x7F, 0xFF
    case.b.scale.view(np.uint8)[47, -1] = 255
    assert np.argwhere(np.isnan(case.run(backend).astype(FP32)))[:, 1].tolist() == [1, 24, 47] * m
    check_every_plan(case, backend)


@pytest.mark.parametrize("m", [3, 150])
@pytest.mark.parametrize(("name", "reach"), [("layer-bf16", 124), ("layer-fp16", 22)])
def test_a_block_within_reach_of_its_rows_largest_scale_is_exact(backend, name, reach, m):
    """The input picks out the low block, which has every finite weight byte."""
    case = random_case(name, m, 256, 64)
    case.a.data[:, :32], case.a.data[:, 32:] = 0, 1
    case.b.data[:, 32:] = 0
    case.b.data.view(np.uint8)[:, 40] = np.where(np.arange(256) & 0x7F == 0x7F, 0, np.arange(256))
    case.b.scale.view(np.uint8)[...] = 127 + reach, 127
    check_every_plan(case, backend)


@pytest.mark.parametrize("name", ["layer-bf16", "layer-fp16"])
def test_blocks_out_of_reach_do_no_harm_beside_the_largest(backend, name):
    case = random_case(name, 3, 128, 96)
    case.b.scale.view(np.uint8)[:, 0], case.b.scale.view(np.uint8)[:, 2] = 0, np.arange(128)
    check_every_plan(case, backend)


def test_raw_bytes_give_the_same_bits_as_typed_ones(backend):
    case = random_case("layer-bf16", 3, 48, 96)
    raw = case.run(backend, weight=case.b.data.view(np.uint8), scale=np.asfortranarray(case.b.scale.view(np.uint8)))
    np.testing.assert_array_equal(bits(raw), bits(case.run(backend)))


@pytest.mark.parametrize(
    ("n", "k", "bias_dtype"), [(16, 32, None), (48, 1056, BF16), (272, 96, FP16), (32, 4128, FP32)]
)
def test_packing_equals_the_reference_and_can_be_undone(backend, n, k, bias_dtype):
    rng = np.random.default_rng(0)
    weight, scale = rng.integers(0, 256, (n, k), np.uint8), rng.integers(0, 256, (n, k // 32), np.uint8)
    weight[::2] &= 0xFE  # rows with no NaN weight
    scale[::4] //= 2
    scale[[2, 4, 6]] = np.array([0, 7, 254])[:, None]
    scale[8, -1] = 255
    bias = None if bias_dtype is None else placed(rng.standard_normal(n).astype(bias_dtype), (2,))
    given = placed(weight, (k + 16, 1)), placed(scale, (k // 32 + 3, 1), 1), bias

    packed = call(MXFP8_PACK, tuple(map(backend.put, given)), (n, k), (), None, None, None)
    unpacked = call(MXFP8_UNPACK, packed, (), (), None, None, None)
    for actual, expected in zip(packed + unpacked, (*call(MXFP8_PACK, given, (n, k)), weight, scale), strict=True):
        np.testing.assert_array_equal(bits(backend.get(actual)), bits(expected))
    assert sum(array.nbytes for array in packed) == n * k + n * k // 32 + 8 * n


def test_a_layers_life(backend):
    first, second = random_case("layer-bf16", 3, 48, 96, "bias"), random_case("layer-bf16", 3, 48, 96, seed=1)
    layer = MxFp8MarlinLinear(96, 48)
    assert not layer.is_loaded
    refused(lambda: layer("not even an array"), "call set_weight first", RuntimeError)
    for case in first, second:
        set_weight(layer, case, backend)
        case.check(backend, backend.get(layer(backend.put(case.a.data))))
    with layer as entered:
        assert entered is layer and layer.is_loaded
    layer.close()
    assert (layer.is_loaded, layer.in_features, layer.out_features) == (False, 96, 48)
    refused(lambda: layer(backend.put(first.a.data)), "call set_weight first", RuntimeError)
    set_weight(layer, first, backend)
    first.check(backend, backend.get(layer(backend.put(first.a.data))))


def test_the_layer_neither_shares_nor_keeps_its_sources(backend):
    case, layer = random_case("layer-bf16", 3, 48, 96, "bias"), MxFp8MarlinLinear(96, 48)
    sources = [
        backend.put(array.copy()) for array in (case.b.data.view(np.uint8), case.b.scale.view(np.uint8), case.bias)
    ]
    layer.set_weight(*sources[:2], bias=sources[2])
    watchers = [weakref.ref(source) for source in sources]
    while sources:
        sources.pop()[...] = 0
    assert [watcher() for watcher in watchers] == [None] * 3
    case.check(backend, backend.get(layer(backend.put(case.a.data))))


def test_fuse_puts_the_outputs_side_by_side_and_closes_the_parts(backend):
    whole, parts = random_case("layer-bf16", 20, 208, 96, "bias"), []
    whole.bias[16:160] = 0
    for rows in slice(0, 16), slice(16, 160), slice(160, 208):
        parts.append(MxFp8MarlinLinear(96, rows.stop - rows.start))
        bias = backend.put(whole.bias[rows]) if whole.bias[rows].any() else None
        parts[-1].set_weight(backend.put(whole.b.data[rows]), backend.put(whole.b.scale[rows]), bias=bias)
    fused = MxFp8MarlinLinear.fuse(*parts)
    assert (fused.in_features, fused.out_features, fused.is_loaded) == (96, 208, True)
    assert [(part.is_loaded, part.out_features) for part in parts] == [(False, 16), (False, 144), (False, 48)]
    np.testing.assert_array_equal(bits(backend.get(fused(backend.put(whole.a.data)))), bits(whole.run(backend)))


def test_a_part_may_be_fused_twice(backend):
    layer, x = loaded(random_case("layer-bf16", 3, 48, 96), backend)
    once = bits(backend.get(layer(x)))
    np.testing.assert_array_equal(bits(backend.get(MxFp8MarlinLinear.fuse(layer, layer)(x))), np.tile(once, 2))


@pytest.mark.gpu
def test_memory_holds_the_weight_and_never_a_temporary_copy():
    def extra_bytes():
        """Now, and at the peak. They are what was asked for, which the pool's rounding does not change."""
        return [torch.cuda.memory_stats()[f"requested_bytes.all.{key}"] - start for key in ("current", "peak")]

    n, k = 1024, 2048
    weight, scale, x = (torch.zeros(s, dtype=torch.uint8, device="cuda") for s in ((n, k), (n, k // 32), (300, 2 * k)))
    out, size = torch.empty((300, n), dtype=torch.bfloat16, device="cuda"), n * k + n * k // 32 + 8 * n
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_stats()["requested_bytes.all.current"]
    parts = [MxFp8MarlinLinear(k, n), MxFp8MarlinLinear(k, n)]
    for part in *parts, *parts:
        part.set_weight(weight, scale)
        part(x.view(torch.bfloat16), out=out)
    assert extra_bytes() == [2 * size, 2 * size]
    fused = MxFp8MarlinLinear.fuse(*parts)
    assert extra_bytes() == [2 * size, 4 * size]
    fused.close()
    assert extra_bytes()[0] == 0


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((48, 16), "in_features is 48; use a multiple of 32"),
        ((32, 24), "out_features is 24; use a multiple of 16"),
        ((0, 16), "in_features is 0; expected 1 to"),
        ((32, -16), "out_features is -16; expected 1 to"),
        ((2**31, 16), "in_features is 2147483648; expected 1 to"),
        ((32.0, 16), "in_features is 32.0; expected an integer"),
    ],
)
def test_refusals_of_sizes(sizes, message):
    refused(lambda: MxFp8MarlinLinear(*sizes), message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": np.zeros((48, 96), BF16)}, "weight has dtype bfloat16; expected float8_e4m3fn or uint8"),
        ({"weight": np.zeros((48, 96), E5M2)}, "weight has dtype float8_e5m2"),
        ({"weight": np.zeros((96, 48), E4M3)}, "weight has shape (96, 48); expected (48, 96)"),
        ({"weight": np.zeros((96, 48), E4M3).T}, "weight has strides (1, 48)...row-major"),
        ({"weight": np.zeros((48, 112), E4M3)[:, 1:97]}, "weight has...1-byte alignment...aligned to 16 bytes"),
        ({"scale": np.ones((48, 3), FP32)}, "scale has dtype float32; expected float8_e8m0fnu or uint8"),
        ({"scale": np.ones(512, E8M0)}, "scale has shape (512,); expected (48, 3)"),
        ({"bias": np.zeros(47, BF16)}, "bias has shape (47,); expected (48,)"),
        ({"bias": np.zeros(48)}, "bias has dtype float64; expected bfloat16 or float16 or float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_weight_leaves_the_layer_as_it_was(changes, message):
    case, fresh = random_case("layer-bf16", 3, 48, 96, "bias"), MxFp8MarlinLinear(96, 48)
    layer, x = loaded(case, HOST)
    arguments = {"weight": np.zeros((48, 96), E4M3), "scale": np.ones((48, 3), E8M0)} | changes
    for each in fresh, layer:
        refused(functools.partial(each.set_weight, **arguments), message)
    assert not fresh.is_loaded
    case.check(HOST, layer(x))


def test_refusals_of_forward():
    layer, x = loaded(random_case("layer-bf16", 3, 48, 96), HOST)
    refused(lambda: layer(x.astype(FP32)), "input has dtype float32; expected bfloat16 or float16")
    refused(lambda: layer(x[:, :64]), "input has shape (3, 64); its last dimension must be in_features, 96")
    refused(lambda: layer(np.zeros((), BF16)), "input has shape (); its last dimension")
    refused(lambda: layer(x, out=np.zeros((3, 48), FP16)), "out is float16 (3, 48); expected bfloat16 (3, 48)")
    refused(lambda: layer(x, out=x[:, :48]), "out overlaps input")
    refused(lambda: layer(x.tolist()), "input is a list", TypeError)
    refused(lambda: layer.set_weight(None, np.ones((48, 3), E8M0)), "weight is None", TypeError)


def test_a_refused_fuse_leaves_the_parts_loaded():
    case = random_case("layer-bf16", 3, 48, 96)
    (layer, x), (narrow, _) = loaded(case, HOST), loaded(random_case("layer-bf16", 3, 48, 64), HOST)
    fuse = MxFp8MarlinLinear.fuse
    refused(fuse, "fuse got no parts")
    refused(lambda: fuse(layer, MxFp8MarlinLinear(96, 48)), "parts[1] has no weight")
    refused(lambda: fuse(layer, narrow), "parts[1] has in_features 64; expected 96")
    refused(lambda: fuse([layer, layer]), "parts[0] is a list; expected an MxFp8MarlinLinear", TypeError)
    assert narrow.is_loaded
    case.check(HOST, layer(x))


@pytest.mark.gpu
def test_a_layer_refuses_a_mix_of_devices_but_can_move():
    case, gpu = random_case("layer-bf16", 3, 48, 96), BACKENDS["torch"]
    (layer, x), (on_gpu, gpu_x) = loaded(case, HOST), loaded(case, gpu)
    refused(lambda: on_gpu(x), "different devices (input on the host")
    refused(lambda: layer.set_weight(gpu.put(case.b.data), case.b.scale), "weight on GPU 0, scale on the host")
    refused(lambda: MxFp8MarlinLinear.fuse(layer, on_gpu), "parts[0] on the host, parts[1] on GPU 0")
    set_weight(layer, case, gpu)
    case.check(gpu, gpu.get(layer(gpu_x)))


def test_set_weight_does_not_keep_its_source(framework):
    case, layer = random_case("layer-bf16", 3, 48, 96), MxFp8MarlinLinear(96, 48)
    weight, scale, x = (framework.put(each.copy()) for each in (case.b.data, case.b.scale, case.a.data))
    framework.synchronise()
    layer.set_weight(weight, scale, stream=framework.new_stream())
    source = weakref.ref(weight)
    del weight
    gc.collect()
    assert source() is None
    case.check(framework, framework.get(layer(x)))


def test_close_frees_a_weight_that_a_given_stream_has_used(streaming):
    layer, x = loaded(random_case("layer-bf16", 3, 48, 96), streaming)
    packed, stream = weakref.ref(layer._weight[0]), streaming.new_stream()
    streaming.synchronise()
    layer(x, stream=stream)
    streaming.synchronise()
    layer.close()
    assert packed() is None

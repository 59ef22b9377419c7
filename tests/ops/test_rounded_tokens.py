import numpy as np
import pytest

from nvkern import quantize
from nvkern.core.dispatch import call
from nvkern.core.formats import DType
from nvkern.core.plan import OPS, Arguments, Op, Plan, Rows
from nvkern.interop.view import Layout
from nvkern.ops.quant import tokens
from nvkern.runtime.gpu import TYPICAL
from tests.support.launches import check_launch
from tests.support.quantizing import BF16, FP16, assert_same, embedded, varied

HOPPER = TYPICAL["sm_90a"]


@pytest.fixture(params=[True, False], ids=["fp8_row", "fp8_1x128"])
def rounding(request):
    """An op whose outputs are the launch's scratch, and the format that it rounds to."""

    def rounded(a, gpu=HOPPER):
        return tokens.rounded_tokens("x", a.x, gpu, by_row=request.param)

    op = Op(
        name="rounded_tokens",
        arrays=("x",),
        outputs=("x.codes", "x.scales"),
        infer=lambda a: list(rounded(a).scratch.values()),
        choose=lambda a, gpu: [Plan({}, [rounded(a, gpu).launch])],
        reference=None,
        variants=lambda gpu: tokens.variants(by_row=request.param),
        rules={"x": Rows()},
    )
    del OPS[op.name]
    return op, "fp8_row" if request.param else "fp8_1x128"


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("shape", [(1, 32), (2, 35, 416), (8192, 7168)])
def test_the_launch_is_legal_and_listed(rounding, shape, arch):
    (op, format), x, gpu = rounding, Layout.dense(shape, DType.BF16), TYPICAL[arch]
    launch, scratch, *_ = tokens.rounded_tokens("x", x, gpu, by_row=format == "fp8_row")
    check_launch(launch, gpu, op, Arguments(x=x), scratch)
    assert [launch.variant] == op.variants(gpu) and launch.variant in tokens.variants()


def test_the_product_is_told_where_the_scales_lie():
    x = Layout.dense((2, 100, 416), DType.FP16)
    _, scratch, operand, row_scales = tokens.rounded_tokens("x", x, HOPPER, by_row=False)
    scales, (r, block) = operand.scales, np.ogrid[:200, :4]
    offsets = r % 32 * scales.row_stride + r // 32 % 4 * scales.band_stride + r // 128 * scales.tile_stride
    written = np.arange(scratch[scales.data.array].size).reshape(4, -1)[:, :200].T
    np.testing.assert_array_equal(offsets + block * scales.word_stride, 4 * written)
    assert (operand.stride_bytes, row_scales) == (416, None)
    _, scratch, operand, row_scales = tokens.rounded_tokens("x", x, HOPPER, by_row=True)
    assert (operand.scales, row_scales.stride_bytes, scratch[row_scales.data.array].size) == (None, 4, 200)


@pytest.mark.parametrize(
    ("shape", "dtype", "margins"), [((1, 32), BF16, (0, 0)), ((70, 416), FP16, (8, 8)), ((3, 33056), BF16, (1, 2))]
)
def test_the_bytes_are_those_of_quantize_in_the_packed_order(gpu, rounding, shape, dtype, margins):
    (op, format), x = rounding, varied(shape, dtype)
    codes, scales = map(gpu.get, call(op, arrays=(gpu.put(embedded(x, *margins)),)))
    data, scale = quantize(x, format)
    assert_same(codes, data.reshape(-1, 2, 4, 2).swapaxes(1, 2).reshape(shape))
    assert_same(scales if format == "fp8_row" else scales[:, : len(x)].T.copy(), scale)

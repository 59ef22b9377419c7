"""A column-major input gives the bytes of its row-major copy, and is read where it lies."""

import numpy as np
import pytest

from nvkern import quantize
from nvkern.core.formats import round_up
from nvkern.core.plan import check
from nvkern.core.preparation import rehearsal
from nvkern.ops.quant import quantize_transposed
from nvkern.ops.quant.quantize import QUANTIZE
from nvkern.ops.quant.quantized_formats import FORMATS
from nvkern.runtime.gpu import TYPICAL
from nvkern.tuning.tokens import resized
from tests.support.backends import BACKENDS
from tests.support.forcing import on_every_plan
from tests.support.guarded import placed
from tests.support.launches import check_launch
from tests.support.quantizing import BF16, E5M2, FP16, FP32, assert_same, check_bytes, copy_late, flat, normal, varied

CALLS = [
    *((format, {}) for format in FORMATS),
    *((format, {"swizzle": True}) for format in ("mxfp8", "nvfp4")),
    *((format, {"group_size": size}) for format in ("int4", "uint4") for size in (32, 256)),
    ("fp8_row", {"dtype": E5M2}),
]
each_call = pytest.mark.parametrize(("format", "options"), CALLS, ids=lambda value: "".join(map(str, value)))


def by_columns(x, multiple=8, offset=0):
    """The same values, with each column padded to a multiple of this many elements, and NaN between them."""
    *stack, rows, columns = x.shape
    pitch = round_up(rows, multiple)
    return placed(x, (*[pitch * columns] * len(stack), 1, pitch), offset)


@pytest.mark.parametrize(
    ("shape", "dtype", "multiple", "offset"),
    [
        ((136, 1162), BF16, 8, 0),
        ((37, 250), FP16, 8, 0),  # each column ends inside a vector
        ((2, 70, 272), FP32, 4, 0),
        ((67, 130), BF16, 1, 0),  # no column is aligned
        ((8, 2), FP32, 4, 1),
    ],
)
@each_call
def test_it_gives_the_bytes_of_a_copy(backend, format, options, shape, dtype, multiple, offset):
    x = varied((np.prod(shape[:-1]), shape[-1]), dtype).reshape(shape)
    check_bytes(backend, by_columns(x, multiple, offset), format, **options)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(("format", "options"), [("fp8_row", {}), ("uint4", {"group_size": 384}), ("fp8_128x128", {})])
def test_nan_infinity_and_rows_of_one_sign(gpu, format, options, dtype):
    x = varied((16, 1100), dtype)
    x[0, 3], x[3, 1099], x[4, 500], x[7, 128] = np.nan, -np.nan, np.inf, -np.inf
    x[8], x[11], x[12] = -abs(x[8]), abs(x[11]), 0
    check_bytes(gpu, by_columns(x), format, **options)


@pytest.mark.parametrize("columns", [4096, 14336, 70001])
def test_a_rows_maximum_is_found_in_any_block_and_round(gpu, columns):
    x = normal((24, columns))
    x[np.arange(24), np.linspace(0, columns - 1, 24).astype(int)] = 100 + np.arange(24)
    check_bytes(gpu, by_columns(x), "fp8_row")


@pytest.mark.parametrize("format", ["fp8_row", "fp8_128x128", "fp8_tensor", "mxfp8"])
def test_every_plan_gives_the_same_bytes(gpu, format):
    x = by_columns(varied((40, 4400)))
    expected = flat(quantize(x.copy(), format))
    on_every_plan(QUANTIZE, lambda: check_bytes(gpu, x, format, expected))


@pytest.mark.parametrize("format", ["fp8_row", "mxfp8"])
def test_in_each_framework(framework, format):
    x = varied((250, 48)).T
    for result, expected in zip(quantize(framework.put(x), format), quantize(x.copy(), format), strict=True):
        assert_same(framework.get(result), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8_row", "fp8_1x128"])
def test_with_pdl_it_sees_an_input_that_is_written_late(format):
    backend, x = BACKENDS["torch"], varied((1024, 64))
    ready, operand = backend.put(x), backend.put(x)
    for _ in range(2):  # the first round compiles, which takes longer than the delay
        operand.zero_()
        copy_late(ready, operand)
        data, _ = quantize(operand.T, format, pdl=True)
    assert_same(backend.get(data), quantize(x.T, format)[0])


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 130, 272), BF16), ((4096, 8192), BF16), ((40, 70002), FP32), ((2, 2**24), BF16)]
)
@each_call
def test_it_is_not_copied_and_has_legal_plans(format, options, shape, dtype, arch):
    with rehearsal() as made:
        quantize(np.empty((*shape[:-2], shape[-1], shape[-2]), dtype).swapaxes(-1, -2), format, **options)
    (signature, _), gpu = made[0], TYPICAL[arch]
    checked, op = check(signature), signature.op
    plans = list(op.choose(checked.arguments, gpu))
    assert not checked.copied and {launch.variant for launch in plans[0].launches} <= {*op.variants(gpu)}
    assert len({str(plan.config) for plan in plans}) == len(plans)
    for plan in plans:
        assert plan.launches[-1].variant.file == quantize_transposed.FILE
        for launch in plan.launches:
            check_launch(launch, gpu, op, checked.arguments, plan.scratch)
    assert check(resized(signature, 77)).outputs[0].shape[0] == 77

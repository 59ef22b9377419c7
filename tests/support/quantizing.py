"""What the tests of SwiGLU and the quantisers share."""

import functools

import numpy as np
import pytest

import nvkern
from nvkern.core.formats import DType
from nvkern.interop.view import Layout
from nvkern.reference.swiglu import swiglu_quant
from tests.support.backends import bits
from tests.support.guarded import Guarded, placed, poison

BF16, FP16, FP32 = DType.BF16.numpy, DType.FP16.numpy, DType.FP32.numpy
E4M3, E5M2, E8M0 = DType.E4M3.numpy, DType.E5M2.numpy, DType.E8M0.numpy

LATE_COPY = """
#include "base.cuh"
__global__ void late_copy(const u32* source, u32* destination, int words) {
  griddep_launch_dependents();
  for (const i64 start = clock64(); clock64() - start < 4000000;) {
  }
  for (int i = threadIdx.x; i < words; i += blockDim.x) destination[i] = source[i];
}
"""


def normal(shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def varied(shape, dtype=BF16, seed=0):
    """Normal values whose size changes every 16 columns and every row, so that a misplaced scale shows."""
    sizes = np.random.default_rng(seed + 100).uniform(-3, 3, (shape[0], shape[1] // 16 + 1))
    return (normal(shape, FP32, seed) * 2 ** sizes.repeat(16, axis=1)[:, : shape[1]]).astype(dtype)


def codes_and_ties(table):
    """In fp32 and with both signs: a format's finite values, the ties between them, and the floats next to each tie."""
    values = np.unique(np.abs(table[np.isfinite(table)])).astype(FP32)
    ties = (values[1:] + values[:-1]) / 2
    magnitudes = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    return np.concatenate([magnitudes, -magnitudes])


def embedded(array, before, after):
    """The same values, as a column slice of an array that is NaN all around them."""
    return placed(array, (before + array.shape[1] + after, 1), before)


def flat(result):
    data, scale = result
    return [data, *scale] if isinstance(scale, list) else [data, scale]


def nested(arrays):
    return arrays[0], list(arrays[1:]) if len(arrays) == 3 else arrays[1]


def assert_same(actual, expected):
    """Bit for bit, except that every fp32 NaN is alike."""
    assert (actual.shape, actual.itemsize) == (expected.shape, expected.itemsize)
    if expected.dtype == FP32:
        actual, expected = (np.where(np.isnan(array), np.float32("nan"), array) for array in (actual, expected))
    np.testing.assert_array_equal(bits(actual), bits(expected))


def check_bytes(backend, x, format, expected=None, **options):
    """Quantise into poisoned outputs with aligned rows. They must hold the host's bytes for a row-major copy of `x`."""
    if expected is None:
        data, scale, *amax = nvkern.quantize(x.copy(), format, **options)
        expected = [*flat((data, scale)), *amax]
    data = Layout.dense(expected[0].shape, DType.UINT8).padded(16)
    guarded = [Guarded(backend, poison(data.shape, expected[0].dtype, data.strides))]
    guarded += [Guarded(backend, poison(each.shape, each.dtype)) for each in expected[1:]]
    out = [each.array for each in guarded]
    options |= {"scale": backend.put(options.get("scale")), "out": out if options.get("return_amax") else nested(out)}
    nvkern.quantize(backend.put(x), format, **options)
    results = [each.result() for each in guarded]
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted)
    return results


@functools.cache
def _late_copy():
    return nvkern.Kernel(LATE_COPY, "late_copy")


def copy_late(source, destination):
    """Copy a dense torch tensor by a kernel that lets the next one start some milliseconds before it writes."""
    import torch

    words = [tensor.view(-1).view(torch.uint8).view(torch.uint32) for tensor in (source, destination)]
    _late_copy()(*words, words[0].numel(), grid=1, block=256)


def huge_zeros(shape, free_gigabytes):
    import torch

    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < free_gigabytes * 1e9:
        pytest.skip(f"needs {free_gigabytes} GB of free GPU memory")
    return torch.zeros(shape, dtype=torch.bfloat16, device="cuda")


def ulps(scale, expected):
    return np.abs(bits(scale).astype(int) - bits(expected.astype(FP32)))


def assert_accurate(result, x, prob=None, pow2=False, limit=np.inf):
    """Bytes within one code and 99.9% equal, and scales within 4 ulp, of the float64 result."""
    data, scale = result
    expected_data, expected_scale = swiglu_quant(x, prob, pow2, limit)
    distance = np.abs(bits(data).astype(int) - bits(expected_data))
    assert distance.max() <= 1
    assert np.count_nonzero(distance) <= np.ceil(data.size / 1000)
    assert ulps(scale, expected_scale).max() <= 4

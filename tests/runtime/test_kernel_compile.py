"""`Kernel.compile`, NVIDIA's headers, and the example that uses both."""

import runpy
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest

import nvkern
from nvkern.core.formats import DType
from nvkern.runtime import cache, compiler, cuda_headers
from tests.support import fake_driver
from tests.support.processes import ROOT, own_cache, own_tuning  # noqa: F401
from tests.support.user_kernels import SOURCE

NARROW = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda/std/cstdint>
#include "formats.cuh"

__global__ void narrow(__nv_fp8_e4m3* out, const __nv_fp8_e5m2* a, const __half* b, const __nv_bfloat16* c,
                       __nv_bfloat16 d, cuda::std::int64_t i) {
  out[i] = __nv_fp8_e4m3(float(a[i]) + float(b[i]) + float(c[i]) + float(d));
}
"""
HUNGRY = """
__global__ void first(float* x) { *x = 1; }
__global__ void hungry(float* x, int n) {
  __shared__ float shared[100];
  float values[64];
  x += 64 * threadIdx.x;
  for (int i = 0; i < 64; ++i) values[i] = x[i];
  for (int turn = 0; turn < n; ++turn)
#pragma unroll
    for (int i = 0; i < 64; ++i) values[i] = values[i] * values[(i + 1) % 64] + 1;
  shared[threadIdx.x] = n;
  __syncthreads();
  for (int i = 0; i < 64; ++i) x[i] = values[i] + shared[i];
}
"""


@pytest.fixture
def no_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_headers, "_DEFAULT_PLACE", tmp_path)
    monkeypatch.setattr(cuda_headers, "_WHEELS", {})
    for name in "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX":
        monkeypatch.delenv(name, raising=False)


def test_it_reports_each_kernels_own_registers_and_spills():
    free, tight, first = (
        nvkern.Kernel(HUNGRY, name, options=options).compile("sm_80")
        for name, options in (("hungry", []), ("hungry", ["--maxrregcount=32"]), ("first", []))
    )
    assert free.registers > 64 and (free.spill_store_bytes, free.spill_load_bytes, free.stack_bytes) == (0, 0, 0)
    assert tight.registers == 32 and min(tight.spill_store_bytes, tight.spill_load_bytes, tight.stack_bytes) >= 128
    assert (free.arch, free.static_shared_bytes, first.static_shared_bytes) == ("sm_80", 400, 0)
    assert 0 < first.registers < 16


@pytest.mark.usefixtures("own_cache")
def test_a_cache_filled_with_no_gpu_serves_one_that_may_not_compile_and_has_no_headers(monkeypatch, request):
    monkeypatch.setenv("NVKERN_COMPILE", "error")
    with fake_driver.installed(version=None):
        assert nvkern.Kernel(NARROW, "narrow").compile("9.0").arch == "sm_90a"
        with pytest.raises(ValueError, match=r'^arch is None \(no NVIDIA driver.*compile\("sm_90a"\)'):
            nvkern.Kernel(NARROW, "narrow").compile()
    request.getfixturevalue("no_headers")
    args = (None, None, None, None, b"00", 0)
    with fake_driver.installed([fake_driver.H100]) as fake:
        nvkern.Kernel(NARROW, "narrow")(*args, grid=1, block=1)
        assert len(fake.launches) == len(cache.files()) == 1
        assert nvkern.Kernel(NARROW, "narrow").compile().arch == "sm_90a"
    with fake_driver.installed([fake_driver.A100]), pytest.raises(nvkern.Error, match=r'compile\("sm_80"\)'):
        nvkern.Kernel(NARROW, "narrow")(*args, grid=1, block=1)


@pytest.mark.parametrize(
    ("arch", "error", "message"),
    [
        (90, ValueError, "^arch is 90; expected"),
        ("sm_75", nvkern.Error, "needs sm_80"),
        ("sm_99", nvkern.Error, "sm_99"),
    ],
)
def test_a_bad_architecture_is_refused(arch, error, message):
    with pytest.raises(error, match=message):
        nvkern.Kernel(SOURCE, "scale_add").compile(arch)


def test_a_cache_that_cannot_be_written_is_told_of(own_cache, caplog):  # noqa: F811
    own_cache.touch()
    assert nvkern.Kernel(SOURCE, "scale_add").compile("sm_80").registers
    assert "scale_add was compiled, but not cached" in caplog.text


def test_nvidias_narrow_types_take_only_their_own_format_or_integers():
    *pointers, number, index = nvkern.Kernel(NARROW, "narrow")._prototype().parameters

    def takes(parameter, dtype):
        try:
            return bool(parameter.pack_address(256, dtype, True))
        except ValueError:
            return False

    assert [[dtype for dtype in DType if takes(each, dtype)] for each in pointers] == [
        ["float8_e4m3fn", "uint8", "int8", "bool"],
        ["float8_e5m2", "uint8", "int8", "bool"],
        ["float16", "int16", "uint16"],
        ["bfloat16", "int16", "uint16"],
    ]
    assert (number.pack_value(ml_dtypes.bfloat16(1)), index.type_name) == (b"\x80\x3f", "int64")
    with pytest.raises(ValueError, match="the kernel takes bfloat16"):
        number.pack_value(np.float16(1))


def test_a_vector_of_narrow_floats_takes_no_other_float_format():
    vectors = {"__half2": DType.FP16, "__nv_bfloat162": DType.BF16}
    vectors |= {f"__nv_fp8x{count}_{name.lower()}": DType[name] for count in (2, 4) for name in ("E4M3", "E5M2")}
    source = f"#include <cuda_fp8.h>\n__global__ void k({', '.join(f'{each}*' for each in vectors)}) {{}}"
    for parameter, own in zip(nvkern.Kernel(source, "k")._prototype().parameters, vectors.values(), strict=True):
        assert parameter.pack_address(256, own, True) == parameter.pack_address(256, DType.UINT8, True)
        for other in {DType.FP16, DType.BF16, DType.E4M3, DType.E5M2, DType.FP32} - {own}:
            with pytest.raises(ValueError, match=f"takes a pointer to {own}"):
                parameter.pack_address(256, other, True)


def test_a_reference_takes_an_array():
    references, pointers = (
        nvkern.Kernel(f"__global__ void k(float{mark} a, const int{mark} b) {{ (void)a, (void)b; }}", "k")._prototype()
        for mark in "&*"
    )
    assert references.parameters == pointers.parameters


@pytest.mark.usefixtures("own_cache", "no_headers")
@pytest.mark.parametrize("header", ["cuda_bf16.h", "cuda_fp16.h", "cuda_fp8.h", "cuda/std/cstdint", "mine.h"])
def test_without_the_headers_the_error_names_the_cure(header):
    with pytest.raises(nvkern.Error, match=f'open source file "{header}"') as caught:
        nvkern.Kernel(f"#include <{header}>\n__global__ void k() {{}}", "k").compile("sm_80")
    major, minor = compiler.version()
    cures = 'pip install "cuda-toolkit[cudart,cccl', f'=={major}.{minor}.*"', "CUDA_HOME"
    assert {cure in str(caught.value) for cure in cures} == {header != "mine.h"}


@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize(("header", "cure"), [("stdint.h", "cstdint"), ("cstdint", "cstdint"), ("math.h", "cmath")])
def test_a_standard_header_is_answered_with_nvidias(header, cure):
    with pytest.raises(nvkern.Error, match=f"include <cuda/std/{cure}>"):
        nvkern.Kernel(f"#include <{header}>\n__global__ void k() {{}}", "k").compile("sm_80")


def test_wheels_come_before_a_toolkit_and_both_are_of_nvrtcs_version(tmp_path, monkeypatch, request):
    wheels = cuda_headers._WHEELS
    request.getfixturevalue("no_headers")
    monkeypatch.setattr(cuda_headers, "_WHEELS", wheels)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for folder in "nvidia/cu13/include/cccl", "nvidia/cuda_runtime/include":
        (tmp_path / folder).mkdir(parents=True)
    for folder, number in ("cuda/include", 13000), ("cuda-12.8/include", 12080), ("env/targets/sbsa/include", 13010):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "cuda_runtime_api.h").write_text(f"#define CUDART_VERSION  {number}\n")

    def found(major):
        return [each.relative_to(tmp_path).as_posix() for each in cuda_headers.folders(major)]

    assert found(13) == ["nvidia/cu13/include", "nvidia/cu13/include/cccl", "cuda/include"]
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "env"))
    shutil.rmtree(tmp_path / "nvidia/cu13")
    assert (found(13), found(12)) == (
        ["env/targets/sbsa/include"],
        ["nvidia/cuda_runtime/include", "cuda-12.8/include"],
    )


def example(choice, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["custom_kernel.py", choice])
    runpy.run_path(str(ROOT / "examples/custom_kernel.py"), run_name="__main__")
    return capsys.readouterr().out


def test_the_example_compiles_with_no_gpu(monkeypatch, capsys):
    assert "spill_store_bytes=0" in example("sm_90a", monkeypatch, capsys)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cupy", "jax", "torch"])
def test_the_example_tunes_and_runs(name, own_tuning, monkeypatch, capsys, caplog):  # noqa: F811
    printed = example(name, monkeypatch, capsys)
    assert "spill_store_bytes=0" in printed and "registers=0" not in printed and printed.endswith("matches\n")
    assert '"kernel": "add_rms_norm"' in own_tuning.read_text() and "rejected" not in caplog.text

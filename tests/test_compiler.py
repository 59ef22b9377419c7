import dataclasses
import locale
import re
import threading
from pathlib import Path

import pytest
from processes import own_cache, python  # noqa: F401

import nvkern
from nvkern.cli.parallel import compile_missing
from nvkern.plan import OPS
from nvkern.runtime import cache, compiler
from nvkern.runtime.gpu import TYPICAL

pytestmark = pytest.mark.usefixtures("own_cache")

H100 = TYPICAL["sm_90a"]
BUILTIN = compiler.program_of(*OPS["swizzle_scales"].variants(H100), H100)
USERS = compiler.Program("__global__ void mine() {}", "mine.cu", "mine", compiler.target_options(H100))


def test_it_needs_no_nvcc_toolkit_or_library_path(tmp_path):
    hidden = dict.fromkeys(("PATH", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH", "CPATH"), str(tmp_path))
    result = python("-m", "nvkern", "warmup", "--arch", "sm_90a", "--op", "swizzle_scales", **hidden)
    assert (result.returncode, result.stderr) == (0, "")
    assert compiler.cached(BUILTIN)


def test_what_the_driver_gets_is_machine_code():
    image = compiler.get_cubin(BUILTIN).image
    assert image.startswith(b"\x7fELF") and b".entry" not in image


def test_nvrtc_may_be_a_minor_version_ahead_of_the_driver(monkeypatch):
    major, _ = compiler.version()
    monkeypatch.setattr(compiler, "version", lambda: (major, 9))
    assert compiler.require_match((major, 0), H100) is None


@pytest.mark.parametrize(("behind", "arch", "words"), [(1, "sm_90a", "too new"), (0, "sm_990", "too old")])
def test_a_mismatch_names_both_versions_and_the_library(behind, arch, words):
    major, minor = compiler.version()
    with pytest.raises(nvkern.Error, match=rf"NVRTC {major}\.{minor} .* {words} .* CUDA {major - behind}\.7") as caught:
        compiler.require_match((major - behind, 7), dataclasses.replace(H100, arch=arch))
    library = Path(re.search(r"\((/.*?)\) is", str(caught.value))[1])
    assert library.is_file() and library.name.startswith("libnvrtc.so")


@pytest.mark.parametrize("programs", [[USERS], [USERS, BUILTIN]], ids=["one", "two"])
def test_a_compiler_that_resets_the_locale_leaves_the_preferred_encoding_alone(monkeypatch, programs):
    def as_before_12_6_2(*arguments, real=compiler.nvrtc.nvrtcCompileProgram):
        locale.setlocale(locale.LC_ALL, "C")
        return real(*arguments)

    monkeypatch.setattr(compiler.nvrtc, "nvrtcCompileProgram", as_before_12_6_2)
    usual = locale.setlocale(locale.LC_ALL)
    try:
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
        compiler.get_cubins(programs)
        assert locale.getencoding() == "UTF-8"
    finally:
        locale.setlocale(locale.LC_ALL, usual)


def test_error_refuses_a_miss_and_names_a_command_that_cures_it(monkeypatch):
    monkeypatch.setenv("NVKERN_COMPILE", "error")
    with pytest.raises(nvkern.Error, match=r"lacks swizzle_scales .* run: nvkern warmup --arch sm_90a$") as caught:
        compiler.get_cubin(BUILTIN)
    assert not cache.files()
    assert python("-m", *str(caught.value).partition("run: ")[2].split(), "--op", "swizzle_scales").returncode == 0
    assert compiler.get_cubin(BUILTIN).symbol


def test_warn_reports_a_miss_and_no_hit(monkeypatch, caplog):
    monkeypatch.setenv("NVKERN_COMPILE", " Warn\r")
    assert compiler.get_cubin(BUILTIN) == compiler.get_cubin(BUILTIN)
    (warning,) = caplog.messages
    assert "nvkern warmup --arch sm_90a" in warning


def test_warm_up_is_not_named_for_a_users_kernel(monkeypatch):
    monkeypatch.setenv("NVKERN_COMPILE", "error")
    with pytest.raises(nvkern.Error, match="run: this program once"):
        compiler.get_cubin(USERS)


def test_a_misspelt_policy_is_refused_even_on_a_hit(monkeypatch):
    compiler.get_cubin(USERS)
    monkeypatch.setenv("NVKERN_COMPILE", "eror")
    with pytest.raises(ValueError, match="NVKERN_COMPILE is 'eror'; expected warn or error"):
        compiler.get_cubin(USERS)


def test_the_kernels_of_one_call_compile_at_the_same_time(monkeypatch):
    def once_both_have_begun(program, both=threading.Barrier(2), real=compiler.run_nvrtc):  # noqa: B008
        both.wait(60)
        return real(program)

    monkeypatch.setattr(compiler, "run_nvrtc", once_both_have_begun)
    assert compiler.get_cubins([USERS, BUILTIN]) == [compiler.cached(USERS), compiler.cached(BUILTIN)]


@pytest.mark.parametrize("place", [0, 1])
def test_a_fault_in_any_of_them_reaches_the_caller(place):
    programs = [BUILTIN]
    programs.insert(place, dataclasses.replace(USERS, source="__global__ void mine() { oops; }"))
    with pytest.raises(nvkern.Error, match="oops"):
        compiler.get_cubins(programs)
    assert compiler.cached(BUILTIN)


def test_they_compile_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert compiler.get_cubins([USERS, BUILTIN]) == [compiler.cached(USERS), compiler.cached(BUILTIN)]


def test_they_compile_in_a_thread_that_outlives_the_main_one():
    code = """
import threading
from nvkern.runtime import compiler, gpu

def serve():
    threading.main_thread().join()
    options = compiler.target_options(gpu.TYPICAL["sm_80"])
    programs = [compiler.Program(f"__global__ void {name}() {{}}", "mine.cu", name, options) for name in "fg"]
    print(*(cubin.symbol for cubin in compiler.get_cubins(programs)))

threading.Thread(target=serve).start()
"""
    assert python("-c", code).stdout == "_Z1fv _Z1gv\n"


def test_one_failure_stops_no_other_parallel_compile():
    broken = dataclasses.replace(USERS, source="__global__ void mine() { oops; }")
    (fault,) = filter(None, compile_missing([broken, USERS, BUILTIN], jobs=2))
    assert isinstance(fault, nvkern.Error) and "oops" in str(fault)
    assert compiler.cached(USERS) and compiler.cached(BUILTIN)

"""`import nvkern` touches no driver, framework or file."""

import json

import pytest

from tests.support.processes import python

WATCHED_IMPORT = """
import json, os, sys, threading
import numpy
from cuda.bindings import driver, nvrtc  # their own import runs ldconfig

touched = []

def watch(event, arguments):
    if event == "open":
        path, flags = str(arguments[0]), arguments[2]
        if flags & (os.O_WRONLY | os.O_RDWR) or path.startswith(sys.argv[1]) or path.endswith((".cu", ".cuh")):
            touched.append(path)
    elif event in ("os.mkdir", "os.rename", "os.remove", "subprocess.Popen"):
        touched.append(f"{event} {arguments[0]}")

sys.addaudithook(watch)
environment = dict(os.environ)
import nvkern

report = {"touched": list(touched), "modules": list(sys.modules), "threads": threading.active_count()}
print(json.dumps(report | {"maps": open("/proc/self/maps").read(), "same_environment": environment == os.environ}))
"""

FORK_THEN_CALL = """
import os, sys
import numpy as np
import nvkern

if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))

from nvkern.core.formats import DType
from nvkern.interop.general import Buffer
from nvkern.interop.view import Layout

scale = np.arange(24, dtype=np.uint8).reshape(4, 6)
on_gpu = Buffer.from_numpy(scale, Layout.dense(scale.shape, DType.UINT8), 0)
print(np.array_equal(nvkern.swizzle_scales(on_gpu).to_numpy(), nvkern.swizzle_scales(scale)))
print(sorted({"torch", "cupy", "jax"} & set(sys.modules)))
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    places = {name: str(home / name) for name in ("NVKERN_CACHE_DIR", "NVKERN_TUNING", "NVKERN_RECORD")}
    done = python("-B", "-c", WATCHED_IMPORT, home, **places)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout) | {"made": list(home.iterdir())}


def test_it_imports_no_framework_and_nothing_slow(report):
    unwanted = {"torch", "cupy", "jax", "ml_dtypes", "rich", "safetensors", "vllm", "nvkern.cli", "nvkern.torch"}
    assert "nvkern.core.dispatch" in report["modules"]
    assert unwanted & set(report["modules"]) == set()


def test_it_loads_neither_the_driver_nor_the_compiler(report):
    assert "libc.so" in report["maps"]
    assert [library for library in ("libcuda.so", "libnvrtc") if library in report["maps"]] == []


def test_it_writes_no_file_and_reads_none_of_its_own(report):
    assert (report["touched"], report["made"]) == ([], [])


def test_it_starts_no_thread_and_sets_no_variable(report):
    assert (report["threads"], report["same_environment"]) == (1, True)


@pytest.mark.gpu
def test_a_child_forked_afterwards_can_use_the_gpu_with_no_framework():
    done = python("-c", FORK_THEN_CALL)
    assert (done.returncode, done.stdout) == (0, "True\n[]\n"), done.stderr

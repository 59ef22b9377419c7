import contextlib
import os
import sys
from unittest import mock

import pytest

from nvkern.core.plan import OPS
from nvkern.core.strided_copy import variants_of
from nvkern.interop import staging
from nvkern.runtime.compiler import program_of
from nvkern.runtime.device import get_device
from nvkern.runtime.parallel import compile_missing
from tests.support.backends import BACKENDS, sm_80_paths, why_no_gpu
from tests.support.fake_driver import fake  # noqa: F401

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["NVKERN_TUNING"] = "0"  # so that a developer's own tuning changes no test's plans


class SkipFrameworks:
    """An import hook. A skip is not an `ImportError`, so no code under test can catch it.

    An import at the top of a test file is an error, so a whole file is never left out unnoticed.
    """

    def find_spec(self, name, path=None, target=None):
        if name in ("jax", "torch", "torchao", "transformers"):
            pytest.skip(f"--no-frameworks, and it needs {name}")


def pytest_addoption(parser):
    parser.addoption("--no-frameworks", action="store_true", help="leave out the tests that import torch or JAX")
    parser.addoption("--all-variants", action="store_true", help="compile every default kernel, and not a sample")


def pytest_configure(config):
    if workers := len(getattr(config.option, "tx", ())):
        # By default each worker's BLAS and torch start a thread a core, and those spin while they wait for each other.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // workers, 1)))
    if config.getoption("--no-frameworks"):
        sys.meta_path.insert(0, SkipFrameworks())
    config.addinivalue_line("markers", "long: repeats a call ten thousand times or more")


def pytest_sessionstart(session):
    """Before xdist's workers start, compile on every core what each of them would otherwise compile for itself."""
    if getattr(session.config.option, "numprocesses", None) and not why_no_gpu():
        with sm_80_paths():
            portable = get_device(0).gpu
        gpus = (get_device(0).gpu, portable)
        ops = [op for op in OPS.values() if op.name not in ("linear", "moe")]  # their tests use few of their kernels
        compile_missing(program_of(each, gpu) for gpu in gpus for op in ops for each in variants_of(op, gpu))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(f"needs a GPU: {reason}")


def _backend_fixture(*names):
    params = [pytest.param(n, marks=[pytest.mark.gpu] * BACKENDS[n.removesuffix("-sm_80")].on_gpu) for n in names]

    @pytest.fixture(params=params)
    def fixture(request):
        chosen = BACKENDS[request.param.removesuffix("-sm_80")]
        paths = sm_80_paths() if request.param.endswith("-sm_80") else contextlib.nullcontext()
        # JAX stands for any DLPack producer here, even if an earlier test has imported nvkern.jax.
        with paths, mock.patch.object(staging, "STAGERS", []) if chosen.module == "jax" else contextlib.nullcontext():
            yield chosen

    return fixture


# For an op's numerics: the host path, and the GPU's own and sm_80 code paths.
backend = _backend_fixture("numpy", "torch", "torch-sm_80")
# For what only a kernel can get wrong.
gpu = _backend_fixture("torch", "torch-sm_80")
# For one call of an op in each framework.
framework = _backend_fixture(*BACKENDS)
# For layouts and `out=`: the frameworks whose arrays have strides and can be written.
strided = _backend_fixture("numpy", "torch-cpu", "torch", "cupy")
# For streams and graphs.
streaming = _backend_fixture("torch", "cupy")

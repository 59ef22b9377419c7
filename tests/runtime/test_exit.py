"""A process may end while another thread compiles."""

import signal

import pytest

from tests.support.processes import (
    own_cache,  # noqa: F401
    python,
)

pytestmark = pytest.mark.usefixtures("own_cache")

# The real NVRTC, with a line printed as it returns. The kernel is only slow enough to outlast an exit.
PRELUDE = """
import atexit, os, signal, sys, threading

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
inside = threading.Event()

def compile(*names):
    from nvkern.runtime import compiler, gpu

    def announced(*arguments, real=compiler.nvrtc.__dict__.setdefault("real", compiler.nvrtc.nvrtcCompileProgram)):
        inside.set()
        result = real(*arguments)
        os.write(1, b"compiled ")
        return result

    compiler.nvrtc.nvrtcCompileProgram = announced
    body = "".join(f"x[{i}] = sinf(x[{i + 1}]);" for i in range(40))
    options = compiler.target_options(gpu.TYPICAL["sm_80"])
    source = "__global__ void slow(float* x) {" + body + "} // "
    compiler.get_cubins([compiler.Program(source + name, "mine.cu", "slow", options) for name in names])

def in_a_daemon(*names):
    (thread := threading.Thread(target=compile, args=names, daemon=True)).start()
    inside.wait()
    return thread
"""


def ending(code):
    done = python("-c", PRELUDE + code)
    return done.returncode, done.stdout.count("compiled"), done.stderr


def test_the_exit_waits_for_a_daemons_compile():
    assert ending("in_a_daemon('a'); sys.exit(3)") == (3, 1, "")


def test_it_waits_for_one_that_an_exit_handler_starts_before_any_import():
    code = "go = threading.Event()\nthreading.Thread(target=lambda: (go.wait(), compile('a')), daemon=True).start()\n"
    assert ending(code + "atexit.register(lambda: (go.set(), inside.wait()))") == (0, 1, "")


def test_it_does_not_wait_for_ever_for_daemons_that_keep_compiling():
    code = """
for thread in "ab":
    threading.Thread(target=lambda t=thread: [compile(f"{t}{i}") for i in range(1000)], daemon=True).start()
inside.wait()
"""
    status, compiled, errors = ending(code)
    assert (status, errors) == (0, "") and 1 <= compiled < 100


def test_an_exit_handler_may_compile_and_wait_for_a_daemon_that_does():
    code = """
go = threading.Event()
(worker := threading.Thread(target=lambda: (go.wait(), compile("a")), daemon=True)).start()
atexit.register(lambda: (go.set(), worker.join(), compile("b", "c")))
import nvkern
"""
    assert ending(code) == (0, 3, "")


def test_ctrl_c_while_waiting_for_a_calls_other_kernel():
    code = """
from nvkern.runtime import compiler

def interrupted(program, real=compiler.get_cubin):
    if program.source.endswith("b"):
        return real(program)
    inside.wait()
    threading.Timer(0.02, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    return True

compiler.get_cubin = interrupted
compile("a", "b")
while True:  # a signal that comes just before a wait does not end it
    threading.Event().wait(0.05)
"""
    status, compiled, errors = ending(code)
    assert (status, compiled) == (-signal.SIGINT, 1) and errors.endswith("KeyboardInterrupt\n")


def test_ctrl_c_while_the_exit_waits():
    code = """
from nvkern.runtime import exit_guard

def work():
    with exit_guard.delaying_exit():
        inside.set()
        while exit_guard._gate.acquire(blocking=False):
            exit_guard._gate.release()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        threading.Event().wait(0.3)
        os.write(1, b"compiled")

threading.Thread(target=work, daemon=True).start()
inside.wait()
"""
    assert ending(code) == (0, 1, "")


def test_a_forked_child_does_not_wait_for_its_parents_compile():
    code = """
import warnings
from nvkern.runtime import exit_guard

def work(done=threading.Event()):
    with exit_guard.delaying_exit():
        inside.set()
        done.wait()

threading.Thread(target=work, daemon=True).start()
inside.wait()
warnings.simplefilter("ignore")
if os.fork():
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
sys.exit(3)
"""
    assert ending(code) == (3, 0, "")


@pytest.mark.gpu
def test_a_process_ends_during_a_daemons_first_call():
    code = """
import numpy as np
import nvkern
from nvkern.core.formats import DType
from nvkern.interop.general import Buffer
from nvkern.interop.view import Layout
from nvkern.runtime import compiler

compiler.nvrtc.nvrtcCompileProgram = lambda *a, real=compiler.nvrtc.nvrtcCompileProgram: (inside.set(), real(*a))[1]
x = Buffer.from_numpy(np.ones((8, 256), np.float16), Layout.dense((8, 256), DType.FP16), 0)
threading.Thread(target=nvkern.fused_weighted_swiglu_act_quant, args=(x,), daemon=True).start()
assert inside.wait(120)
"""
    assert ending(code) == (0, 0, "")

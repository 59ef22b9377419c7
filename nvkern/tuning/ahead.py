"""Warm-up from inside a program, before the calls come.

The work runs in a Python of its own. The caller's could not start the workers if it is a daemonic process, and they
would run its script again if that has no `__main__` guard.
"""

import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping

from nvkern.core.plan import Signature
from nvkern.core.strided_copy import STRIDED_COPY
from nvkern.runtime import compiler, files
from nvkern.runtime.errors import Error
from nvkern.runtime.gpu import Gpu
from nvkern.tuning import warmup

log = logging.getLogger("nvkern")

ALL_TOKENS = range(1, 2**31)


def compile_ahead(calls: Mapping[Signature, range], gpu: Gpu) -> None:
    """Fill the cache, on all cores, with what each call needs at any token count in its range.

    It does nothing if the cache is off or NVKERN_COMPILE is error. A failure is only a warning: a call that lacks its
    kernel compiles it, or names the fault.
    """
    if not calls or files.cache_folder() is None or compiler.miss_policy() == "error":
        return
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    job = pickle.dumps((dict(calls), gpu))
    done = subprocess.run([sys.executable, "-P", "-m", __name__], input=job, stdout=subprocess.PIPE, env=environment)
    if done.returncode:
        reason = done.stdout.decode(errors="replace").strip() or f"exit status {done.returncode}"
        log.warning("nvkern: kernels could not be compiled ahead, so some calls will wait for theirs: %s", reason)


def programs_of(calls: Mapping[Signature, range], gpu: Gpu) -> set[compiler.Program]:
    sweeps = [(call, gpu, tuple(n for n in warmup.TOKEN_COUNTS if n in counts)) for call, counts in calls.items()]
    return {compiler.program_of(STRIDED_COPY, gpu)} | warmup.sweep(sweeps, None)


if __name__ == "__main__":
    try:
        warmup.compile_all(programs_of(*pickle.load(sys.stdin.buffer)), None)
    except Error as error:
        print(error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)

"""How much memory the process holds, for the tests that it stays flat."""

import gc
import mmap
import sys
from pathlib import Path

import numpy as np


def memory_in_use(backend):
    """Python's blocks, the process's resident bytes, and the bytes that the framework's pool has lent."""
    backend.synchronise()
    gc.collect()
    pages, module = int(Path("/proc/self/statm").read_text().split()[1]), sys.modules[backend.module]
    lent = {
        "numpy": lambda: 0,
        "torch": lambda: module.cuda.memory_allocated(),
        "cupy": lambda: module.get_default_memory_pool().used_bytes(),
    }
    return np.array([sys.getallocatedblocks(), pages * mmap.PAGESIZE, lent[backend.module]()])

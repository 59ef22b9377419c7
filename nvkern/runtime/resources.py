"""What a compiled kernel takes of an SM, read from the assembler's report."""

import re
from dataclasses import dataclass

from nvkern.runtime.compiler import Cubin


@dataclass(frozen=True)
class Resources:
    arch: str
    registers: int  # for each thread, as are the next three
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int  # spills, and arrays that could not stay in registers
    static_shared_bytes: int


def resources_of(cubin: Cubin, arch: str) -> Resources:
    """The report has a part for each kernel of the source, which starts with the kernel's own figures."""
    part = cubin.report.partition(f"Compiling entry function '{cubin.symbol}'")[2].partition("Compiling entry")[0]
    units = "registers", "bytes spill stores", "bytes spill loads", "bytes stack frame", "bytes smem"
    return Resources(arch, *(int(found[1]) if (found := re.search(rf"(\d+) {unit}", part)) else 0 for unit in units))

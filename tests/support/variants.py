"""The kernels that default plans can launch, and a sample that stands for them where all would take too long."""

import functools
import importlib.metadata
import re
import subprocess
import tempfile
import zlib

from nvkern.core.plan import OPS
from nvkern.core.strided_copy import variants_of
from nvkern.runtime.gpu import TYPICAL


@functools.cache
def every_variant(arch):
    return list(dict.fromkeys(variant for op in OPS.values() for variant in variants_of(op, TYPICAL[arch])))


def traits(variant):
    """Its family, each template argument with its place, and its format: all the types that it names, taken together.

    A Hopper GEMM's scheduler and epilogue serve any format, and its main loop tells fast accumulation from promotion.
    """
    family, *words = re.findall(r"\w+|[<,>]", variant.name)
    found, path, last = {("family", family)}, [], family
    for word in words:
        if word == "<":
            path += [last, 0]
        elif word == ",":
            path[-1] += 1
        elif word == ">":
            del path[-2:]
        else:
            found.add(("argument", tuple(path), last := word))
    types = re.findall(
        r"\b(?:[BF][fp]16|E\dm\d|Mxfp\d|Nvfp4|\w*Fp8\b|Int4|Grouped|\w+Scale|Direct(?=Loop)|Promoted(?=\w*Loop))",
        variant.name,
    )
    return found | {("format", family, *types)}


@functools.cache
def covering_sample(arch):
    """For Hopper, few kernels that have every trait between them. For the others, one of each family."""
    wanted = ("family", "format", "argument") if arch == "sm_90a" else ("family",)
    # Each architecture breaks ties in its own way, so that together they try more kernels of a family.
    shuffled = sorted(every_variant(arch), key=lambda variant: zlib.crc32(f"{arch} {variant.name}".encode()))
    uncovered, sample = {variant: {each for each in traits(variant) if each[0] in wanted} for variant in shuffled}, []
    while covered := uncovered[best := max(uncovered, key=lambda variant: len(uncovered[variant]))]:
        sample.append(best)
        uncovered = {variant: rest - covered for variant, rest in uncovered.items()}
    return sample


@functools.cache
def _nvdisasm():
    (tool,) = (file.locate() for file in importlib.metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    return tool


def machine_code(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin.image)
        file.flush()
        return subprocess.check_output([_nvdisasm(), "--no-dataflow", "--print-code", file.name], text=True)

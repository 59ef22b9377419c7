"""The default plans of many calls, so that a change shows in a diff. `python -m tests.plans` rewrites plans.txt."""

import pickle
from pathlib import Path

import numpy as np

import nvkern
from nvkern.core import plan, preparation
from nvkern.runtime.gpu import TYPICAL
from nvkern.tuning import samples

TABLE = Path(__file__).with_name("plans.txt")
ARCHITECTURES = ("sm_90a", "sm_80")

_GEMM_SIZES = [
    *((m, 4096, 4096) for m in (1, 8, 16, 32, 128, 512, 4096)),
    (1, 1024, 7168),
    (16, 14336, 4096),
    (64, 4096, 14336),
    (256, 2112, 7168),
    (4096, 7168, 2048),
]
_ROW_SIZES = [(1, 4096), (16, 7168), (256, 4096), (8192, 7168)]
# The other formats of these ops are planned as those of `scaled_mm`, or as bf16 is.
_FORMATS = {"scaled_addmm": ("fp8_128x128", "fp8_row"), "tgv_gemm": ("bf16", "mxfp8", "mxfp4", "nvfp4")}
_FORMATS["linear"] = ("int4", "int4+swiglu", "nvfp4", "fp8_128x128", "fp8_128x128+fp8")
_FORMATS["moe"] = ("int4", "bf16", "fp8_128x128+fp8")
_OWN_SIZES = {"moe": [(tokens, 128, 8, 2048, 768) for tokens in (1, 8, 16, 64, 256, 1024, 8192)]}
_OWN_SIZES |= dict.fromkeys(("grouped_mm", "scaled_grouped_mm"), tuple((m, 64, 1536, 2048) for m in (64, 4096, 65536)))


def _weight_calls():
    with preparation.rehearsal() as made:
        layer = nvkern.MxFp8MarlinLinear(4096, 1024)
        layer.set_weight(np.empty((1024, 4096), np.uint8), np.empty((1024, 128), np.uint8))
        pickle.dumps(nvkern.MxFp8MarlinLinear.fuse(layer))
        nvkern.PackedWeight(np.empty((1024, 2048), np.uint8), np.empty((1024, 32), np.float16), "int4").unpack()
    return [(f"{signature.op.name} 1024,4096", signature) for signature, _ in made]


def _sizes(sample):
    if tuple(sample.sizes) == ("M", "N", "K"):
        return _GEMM_SIZES
    _, *others = sample.sizes.values()
    return _ROW_SIZES if len(others) == 1 else [(tokens, *others) for tokens, _ in _ROW_SIZES]


def calls():
    """Each with its label: the op, and the `--format` and `--shape` that give the call."""
    for name in samples.names():
        sample = samples.sample_of(name)
        for format in _FORMATS.get(name, sample.formats):
            for sizes in _OWN_SIZES.get(name) or _sizes(sample):
                yield f"{name} {format} {','.join(map(str, sizes))}", samples.rehearse(name, sizes, format)[-1][0]
    yield from _weight_calls()


def _extent(sizes):
    return "x".join(map(str, sizes)).removesuffix("x1").removesuffix("x1")


def _describe(launch):
    cluster = "" if launch.cluster == (1, 1, 1) else f" cluster {_extent(launch.cluster)}"
    return f"{launch.variant.name} grid {_extent(launch.grid)}{cluster}"


def lines():
    labelled = list(calls())
    for arch in ARCHITECTURES:
        for label, signature in labelled:
            default = next(iter(signature.op.choose(plan.check(signature).arguments, TYPICAL[arch])))
            config = " ".join(f"{name}={value}" for name, value in default.config.items()) or "-"
            yield " | ".join([f"{arch} {label}", config, *map(_describe, default.launches)])


if __name__ == "__main__":
    TABLE.write_text("".join(f"{line}\n" for line in lines()))

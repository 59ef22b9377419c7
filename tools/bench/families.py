"""The kinds of product that the cost model is fitted on, described with no arrays and no framework."""

from typing import NamedTuple

from nvkern.core.formats import DType, ceil_div
from nvkern.gemm import packings
from nvkern.gemm.arrays import Matrix, Operand, Scales, Vector
from nvkern.gemm.packings import STRIP_ROWS, Records
from nvkern.gemm.product import BITS, Format, Product
from nvkern.interop.view import Layout
from nvkern.runtime.params import Address, Scalar
from tools.bench import layers


class Family(NamedTuple):
    format: Format
    share: float  # of the usual number of products
    tokens: range = range(1, layers.MOST_TOKENS + 1)
    pdl: bool = True
    constant_b: bool = False
    block_k: int = 0  # of a packed weight's records


def _packed(trait: str, share: float, block_k: int = 0) -> Family:
    return Family(Format("Bf16", trait), share, constant_b=True, block_k=block_k)


_DENSE, _FP8, _BLOCKS = Format("Bf16", "Bf16"), Format("E4m3", "E4m3"), Format("E4m3", "E4m3", "Fp32Scale")
FAMILIES = {
    "dense": Family(_DENSE, 1.3),
    "dense_constant": Family(_DENSE, 0.6, range(1, 257), constant_b=True),
    "layer": _packed("Mxfp8", 1),
    "int4": _packed(packings.int4(False, 128, False), 1, 128),
    "uint4": _packed(packings.int4(True, 128, False), 0.4, 128),
    "mixed_int4": _packed(packings.int4(False, 128, True), 0.4, 128),
    "packed_mxfp4": _packed("Mxfp4", 0.6, 32),
    "packed_nvfp4": _packed("Nvfp4", 0.6, 16),
    "packed_fp8": _packed("Fp8", 0.4),
    "packed_blocks": _packed("BlockFp8", 0.6, 128),
    "fp8_tensor": Family(_FP8, 0.8),
    "fp8_row": Family(_FP8, 0.4),
    "fp8_fast": Family(_FP8, 0.4, range(128, layers.MOST_TOKENS + 1)),
    "fp8_128x128": Family(_BLOCKS, 1),
    "fp8_1x128": Family(_BLOCKS, 0.4),
    "mxfp8": Family(Format("E4m3", "E4m3", "MxScale"), 0.3),
    "nvfp4": Family(Format("E2m1", "E2m1", "NvScale"), 0.4),
}


class Trial(NamedTuple):
    family: str
    m: int
    n: int
    k: int
    adds: bool  # whether it has an addend

    @property
    def least_us(self) -> float:
        """Roughly, on an H100."""
        form = FAMILIES[self.family].format
        bits = form.packing.bits if form.packing else BITS[form.b]
        return 3 + max(
            self.n * self.k * bits / 8 / 3e6,
            self.m * self.n * self.k / (7e8 if self.family.startswith("fp8_") else 3.7e8),
        )

    @property
    def product(self) -> Product:
        family, (_, m, n, k, adds) = FAMILIES[self.family], self
        form, blocks = family.format, ceil_div(k, 128)
        a_scales = b_scales = scale_m = scale_n = bias = records = None
        if form.is_microscaled:
            count, layout = k // (16 if form.scale == "NvScale" else 32), Layout.dense((), DType.UINT8)
            a_scales, b_scales = (Scales.swizzled(name, layout, count) for name in ("a_scale", "b_scale"))
        elif form.scale == "Fp32Scale":
            a_scales, b_scales = Scales.fp32("a_scale", k, 1, m), Scales.fp32("b_scale", k, 1, n)
            if self.family == "fp8_128x128":
                b_scales = Scales.fp32("b_scale", k, blocks, 1, rows_share=True)
        elif form == _FP8:
            scale_m = scale_n = Vector(Address("vector"), DType.FP32, 0 if self.family == "fp8_tensor" else 4, 16)
        elif form == _DENSE:
            bias = Vector(Address("bias"), DType.BF16, 2, 16)
        elif form.packing and form.packing.has_factors:
            scale_n = Vector(Address("factors"), DType.FP32, 4, 16)
        if family.block_k:
            size = 32 if self.family == "mixed_int4" else 16 if form.b == "BlockFp8" else form.record_bytes
            records = Records(Address("b_scale"), ceil_div(n, STRIP_ROWS) * size, size, family.block_k)
        return Product(
            m,
            n,
            k,
            form,
            Operand(Address("a"), k * BITS[form.a] // 8, a_scales),
            Operand(Address("b"), form.line_bytes(k), b_scales, records),
            Matrix(Address("out"), DType.BF16, 2 * n, 16),
            scale_m,
            scale_n,
            bias,
            Matrix(Address("addend"), DType.BF16, 2 * n, 16) if adds else None,
            Scalar("alpha") if adds else None,
            Scalar("beta") if adds else None,
            constant_b=family.constant_b,
            fast_accumulation=self.family == "fp8_fast",
        )


def trials(name: str, seed: str, count: int) -> list[Trial]:
    family = FAMILIES[name]
    shapes = layers.draw(f"{seed} {name}", round(count * family.share), 32)
    if name == "dense":  # no model has such a layer, but the model has to know what a long K on few rows costs
        shapes += [(40, 128, 2**20), (5, 256, 2**17), (200, 384, 2**16), (16, 512, 2**15)]
    may_add = BITS[family.format.a] < 16
    return [
        Trial(name, *shape, may_add and index % 2 == 1)
        for index, shape in enumerate(shapes)
        if shape[0] in family.tokens
    ]

"""The launches that may come before and after a tiled GEMM: gemm/expand.cu and gemm/sum.cu."""

import dataclasses

from nvkern.core.formats import DType, ceil_div, round_up
from nvkern.gemm.arrays import Operand
from nvkern.gemm.product import Format, Product
from nvkern.interop.view import Layout
from nvkern.runtime.launch import MAX_GRID, Launch
from nvkern.runtime.sources import Variant, variant

MAX_PLANES = 128
MAX_SUMMED = 2**29  # outputs, which gemm/sum.cu counts in 32 bits


def _expand_kernel(form: Format) -> Variant:
    return variant("gemm/expand.cu", "gemm_expand", form.a, form.scale)


def _sum_kernel(gated: bool) -> Variant:
    return variant("gemm/sum.cu", "gemm_sum", gated)


def variants(form: Format, gated: bool) -> list[Variant]:
    return [_sum_kernel(gated), *([_expand_kernel(form)] if form.is_microscaled else [])]


@dataclasses.dataclass
class Passes:
    """Collects one product's launches, and their scratch."""

    launches: list[Launch] = dataclasses.field(default_factory=list)
    scratch: dict[str, Layout] = dataclasses.field(default_factory=dict)

    def add(self, launch: Launch) -> None:
        self.launches.append(dataclasses.replace(launch, follows_own=True) if self.launches else launch)

    def expand(self, p: Product) -> Product:
        """Turns microscaled tokens into bf16, and returns the product that is then left."""
        if not p.format.is_microscaled:
            return p
        expanded, blocks = p.scratch("expanded"), ceil_div(p.k, 32)
        params = {"a": p.a.params, "out": expanded, "m": p.m, "k": p.k, "blocks": blocks}
        layers = ceil_div(along_k := ceil_div(4 * blocks, 256), MAX_GRID[1])
        self.add(Launch(_expand_kernel(p.format), (ceil_div(p.m, 4), ceil_div(along_k, layers), layers), 256, params))
        self.scratch[expanded.array] = Layout.dense((p.m, 32 * blocks), DType.BF16)
        return dataclasses.replace(p, a=Operand(expanded, 64 * blocks))

    def sum(self, p: Product, count: int) -> None:
        """Finishes a product whose kernel has left this many planes of sums, if more than one."""
        if count > 1:
            planes = p.scratch("planes")
            self.scratch[planes.array] = Layout.dense((count, p.m, round_up(p.n, 4)), DType.FP32)
            params = {"planes": planes, "epilogue": p.epilogue_params, "count": count, "m": p.m, "n": p.n}
            grid = (ceil_div(p.m * ceil_div(p.n // p.parts, 4), 32), 1, 1)
            self.add(Launch(_sum_kernel(bool(p.gate)), grid, 128, params))

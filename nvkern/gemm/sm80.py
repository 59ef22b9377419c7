"""The tiles and launches of the GEMM for GPUs without wgmma, kernels_src/gemm/tiled.cu.

The arithmetic here serves one tile, whose fields are numbers, and a table of them, whose fields are NumPy arrays.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nvkern.core.formats import ceil_div, round_up
from nvkern.core.plan import Plan
from nvkern.gemm.arrays import CUT_ROWS
from nvkern.gemm.packings import STEP_K, STRIP_ROWS, divisor
from nvkern.gemm.passes import MAX_PLANES, MAX_SUMMED, Passes
from nvkern.gemm.product import BITS, DENSE_FORMATS, Format, Product, Terms
from nvkern.gemm.tiling import Problem, tail_config
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import MAX_GRID, Launch
from nvkern.runtime.sources import Variant, template, variant

FILE = "gemm/tiled.cu"
_MAX_STAGES = 6  # as in gemm/sm80/params.cuh
_MAX_BAND = 16  # tiles
_PLANES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64)


class Tile(NamedTuple):
    """A warp has `strips` of 16 weight rows by `groups` of 8 tokens, and one of `warps_k` parts of each step."""

    strips: Any
    groups: Any
    warps_n: Any
    warps_m: Any
    warps_k: Any
    step_k: Any
    planes: Any = 1  # splits of K among blocks; another launch then adds up their sums

    @property
    def tokens(self) -> Any:
        return 8 * self.groups * self.warps_m

    @property
    def weight_rows(self) -> Any:
        return 16 * self.strips * self.warps_n

    @property
    def warps(self) -> Any:
        return self.warps_n * self.warps_m * self.warps_k

    @property
    def blocks_per_sm(self) -> Any:
        return 8 // self.warps

    def blocks(self, m: Any, n: Any) -> Any:
        return ceil_div(m, self.tokens) * ceil_div(n, self.weight_rows) * self.planes

    def line_bytes(self, form: Format) -> tuple[Any, Any]:
        """Of each operand in one step."""
        return _line_bytes(form, self.step_k)

    def stage_bytes(self, form: Format) -> Any:
        """As in gemm/sm80/params.cuh."""
        of_token, of_weights = self.line_bytes(form)
        tokens = self.tokens * (of_token + 4 * (form.scale == "Fp32Scale"))
        weights = self.weight_rows // form.line_rows * (of_weights + 4 * (form.scale != "NoScale"))
        weights += self.weight_rows // STRIP_ROWS * self.step_k // STEP_K * form.record_bytes
        return round_up(tokens, 128) + round_up(weights, 128)

    def stages(self, form: Format, gpu: Gpu) -> Any:
        return np.minimum(gpu.shared_bytes_each(self.blocks_per_sm) // self.stage_bytes(form), _MAX_STAGES)

    def allows(self, form: Format, terms: Terms, gpu: Gpu) -> Any:
        return (self.strips >= 1 + terms.gated) & (self.stages(form, gpu) >= 2)

    def suits(self, p: Problem, gpu: Gpu) -> Any:
        can_sum = (self.planes <= ceil_div(p.k, self.step_k)) & (p.m * round_up(p.n, 4) < MAX_SUMMED)
        keeps_order = self.planes * self.warps_k == 1  # all such tiles give the same bits
        fits_grid = ceil_div(p.m, self.tokens * _MAX_BAND) <= MAX_GRID[1]
        exists = self.allows(p.format, p.kind.terms, gpu)
        return exists & fits_grid & (keeps_order if p.batch_invariant else (self.planes == 1) | can_sum)

    def where(self, mask: np.ndarray) -> "Tile":
        return Tile(*(field[mask] for field in self))

    def row(self, index: Any) -> "Tile":
        return Tile(*(int(field[index]) for field in self))

    def kernel(self, form: Format, terms: Terms, is_grouped: bool = False) -> Variant:
        tile = template("Tile", "Bf16" if form.is_microscaled else form.a, form.b, form.scale, *self[:-1])
        return variant(FILE, "gemm_tiled", tile, "Grouped" if is_grouped else "InOrder", terms)

    def even_rows(self, m: Any, n: Any, gpu: Gpu) -> Any:
        """The most weight rows whose blocks are no more than an equal number for each SM."""
        of_row = ceil_div(m, self.tokens) * self.planes
        return self.blocks(m, n) // gpu.sms * gpu.sms // of_row * self.weight_rows // CUT_ROWS * CUT_ROWS

    def plan(self, p: Product, gpu: Gpu, tail: "Tile | None" = None) -> Plan:
        """With `tail`, the weight rows past the even ones get a launch of their own, with that tile."""
        passes = Passes()
        parts = [(p := passes.expand(p), self)]
        if tail and 0 < (rows := self.even_rows(p.m, p.n, gpu)) < p.n:
            parts = [(dataclasses.replace(p, n=rows), self), (p.from_corner(0, rows), tail)]
        for part, tile in parts:
            passes.add(tile.launch(part, gpu, ceil_div(p.m, tile.tokens)))
            passes.sum(part, tile.planes)
        return Plan(self.config | tail_config(tail.config if tail else {}), passes.launches, passes.scratch)

    @property
    def config(self) -> dict[str, Any]:
        return {"kernel": "tiled", **self._asdict()}

    def launch(self, p: Product, gpu: Gpu, tiles_m: int) -> Launch:
        form = p.format
        steps, longer_splits = divmod(ceil_div(p.k, self.step_k), self.planes)
        stages = int(self.stages(form, gpu))
        # Blocks with no tile would take their turns for an SM, and the others would then lie unevenly.
        band = ceil_div(tiles_m, bands := ceil_div(tiles_m, _MAX_BAND))
        params = {
            **({"a": p.a.params, "b": p.b_params} if p.k else {}),
            **(
                {"planes": p.scratch("planes"), "epilogue": p.gate_params}
                if self.planes > 1
                else {"epilogue": p.epilogue_params}
            ),
            "groups": p.group_params,
            "m": p.m,
            "n": p.n,
            "a_chunks": ceil_div(_line_bytes(form, round_up(p.k, 32) if form.is_microscaled else p.k)[0], 16),
            "b_chunks": ceil_div(_line_bytes(form, p.k)[1], 16),
            "steps_of_64": ceil_div(p.k, STEP_K),
            "steps": steps,
            "longer_splits": longer_splits,
            "band": divisor(band),
            "stages": stages,
        }
        grid = (ceil_div(p.n, self.weight_rows) * band, bands, self.planes)
        staging_bytes = self.warps * 16 * (16 * self.strips + 4) * 4  # as in gemm/sm80/epilogue.cuh
        shared_bytes = max(stages * self.stage_bytes(form), staging_bytes)
        kernel = self.kernel(form, p.terms, bool(p.groups)) if p.k else EMPTY_KERNEL
        return Launch(kernel, grid, 32 * self.warps, params, shared_bytes)


def _line_bytes(form: Format, k: Any) -> tuple[Any, Any]:
    return k * (2 if form.is_microscaled else BITS[form.a] // 8), form.line_bytes(k)


EMPTY_TILE = Tile(4, 8, 2, 2, 1, 32)  # for K = 0, on any GPU
EMPTY_KERNEL = EMPTY_TILE.kernel(DENSE_FORMATS[0], Terms())

# Each is a cubin. Where weights are decoded, one warp has all of a tile's tokens, and so decodes them once.
_TILES = {
    "half": [
        (4, 8, 4, 2, 1, 64), (4, 6, 4, 2, 1, 64), (4, 8, 2, 2, 1, 64), (4, 6, 2, 2, 1, 64),
        (4, 4, 2, 2, 1, 64), (4, 10, 2, 2, 2, 64), (4, 8, 2, 2, 2, 64), (4, 6, 2, 2, 2, 64), (4, 4, 2, 2, 2, 64),
        (4, 6, 1, 2, 4, 128), (4, 4, 1, 2, 4, 128), (2, 4, 2, 2, 1, 64), (2, 6, 2, 1, 4, 128), (2, 4, 2, 1, 4, 128),
        (2, 4, 1, 2, 4, 128), (2, 4, 1, 1, 4, 128), (1, 4, 4, 1, 1, 64),
    ],
    "packed": [
        (2, 16, 8, 1, 1, 64), (2, 12, 8, 1, 1, 64), (2, 16, 4, 1, 1, 64), (2, 14, 4, 1, 1, 64), (2, 12, 4, 1, 1, 64),
        (2, 10, 4, 1, 1, 64), (2, 8, 4, 1, 1, 64), (2, 12, 4, 1, 2, 64), (2, 10, 4, 1, 2, 64), (2, 6, 4, 1, 2, 128),
        (2, 4, 4, 1, 1, 64), (2, 12, 2, 1, 4, 128), (2, 6, 2, 1, 4, 128), (2, 4, 2, 1, 4, 256), (2, 4, 2, 1, 2, 128),
        (2, 4, 1, 1, 8, 256),
    ],
    "fp8": [
        (4, 6, 4, 2, 1, 64), (4, 4, 2, 4, 1, 64), (4, 4, 2, 2, 2, 128), (2, 4, 2, 2, 1, 64), (2, 4, 2, 1, 2, 128),
    ],
    "blocks": [(4, 4, 2, 4, 1, 64), (4, 4, 2, 2, 2, 128), (2, 4, 2, 2, 1, 64), (2, 4, 2, 1, 2, 128)],
    "micro": [(2, 16, 8, 1, 1, 64), (2, 16, 4, 1, 2, 64), (2, 8, 4, 1, 1, 64), (2, 4, 2, 1, 2, 64)],
}  # fmt: skip


def tiles(form: Format) -> list[Tile]:
    return [
        Tile(*each) for each in _TILES["micro" if form.is_microscaled else "packed" if form.packing else form.family]
    ]


@functools.cache
def table(form: Format) -> Tile:
    """Each tile with each number of planes, as arrays."""
    return Tile(*np.array([each._replace(planes=planes) for each in tiles(form) for planes in _PLANES]).T)


def named(p: Problem, gpu: Gpu, config: Mapping[str, Any]) -> Tile | None:
    fields: list[Any] = [config.get(name) for name in Tile._fields]
    if (
        config.get("kernel") != "tiled"
        or len(config) != len(fields) + 1
        or any(type(value) is not int for value in fields)
    ):
        return None
    t = Tile(*fields)
    return t if t._replace(planes=1) in tiles(p.format) and 1 <= t.planes <= MAX_PLANES and t.suits(p, gpu) else None

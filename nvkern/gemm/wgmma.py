"""Launches of the Hopper GEMM, kernels_src/gemm_wgmma.cu."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from nvkern.formats import DType, ceil_div, round_up
from nvkern.gemm.product import BITS, PACKED_BLOCK_BYTES, PACKED_ROWS, Format, Operand, Product, Vector
from nvkern.interop.view import Layout
from nvkern.plan import Plan
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import Address, TensorMap, WithPdl
from nvkern.runtime.sources import Variant, variant

TILE_ROWS = 128
_SLAB_BYTES = 8192
_BAND_ROW_TILES_LOG2 = 4
_PREFETCH_STEPS = 6


def dequantises(form: Format) -> bool:
    """Whether the weights are decoded in the main loop. An earlier launch expands microscaled tokens to bf16."""
    return form.b == "Packed" or form.is_microscaled


def step_k(form: Format) -> int:
    return 64 if dequantises(form) or BITS[form.a] == 16 else 128


def narrow_widths(form: Format) -> tuple[int, ...]:
    """The rarer formats have fewer, to keep a full warm-up short."""
    return (64,) if form.is_microscaled or "E5m2" in (form.a, form.b) else (16, 32, 64, 128)


def flat_widths(form: Format) -> tuple[int, ...]:
    """A tile of 48 could straddle two 128x128 scales, which the scale copier does not allow for."""
    if dequantises(form) or "E5m2" in (form.a, form.b):
        return ()
    return (32, 48) if form.scale == "NoScale" else (32,)


def wide_widths(form: Format) -> tuple[int, ...]:
    """FP8 adds up its sums 128 columns at a time, and the microscaled formats are too many for a third width."""
    return (256, 192, 128) if BITS[form.a] == 16 else (256, 128)


def _kernel(form: Format, width: int, kind: str, *, fast: bool = False, tile_scales: bool = False) -> Variant:
    a = "Bf16" if form.is_microscaled else form.a
    scale = "Fp32TileScale" if tile_scales and form.scale == "Fp32Scale" else form.scale
    promote = BITS[a] == 8 and not (fast and form.scale == "NoScale")
    return variant("gemm_wgmma.cu", "gemm_wgmma", a, form.b, scale, width, f"{kind.upper()}_FORM", promote)


def has_tile_scales(p: Product) -> bool:
    return p.b.scales is not None and p.b.scales.row_stride == 0


def _expand_kernel(form: Format) -> Variant:
    return variant("gemm_expand.cu", "gemm_expand", form.a, form.scale)


def variants(form: Format) -> Iterator[Variant]:
    yield from (_kernel(form, width, "narrow") for width in narrow_widths(form))
    for width in flat_widths(form):
        yield from {_kernel(form, width, "flat"), _kernel(form, width, "flat", tile_scales=True)}
    for width in wide_widths(form):
        yield from {_kernel(form, width, "wide"), _kernel(form, width, "wide", fast=True, tile_scales=True)}
    if form.is_microscaled:
        yield _expand_kernel(form)


def can_go_wide(p: Product) -> bool:
    """TMA moves the output and the addend, and vectors along the columns are read two entries at a time."""

    def is_paired(vector: Vector | None) -> bool:
        size = vector.dtype.itemsize if vector else 0
        return not vector or (vector.stride_bytes == size and vector.alignment % (2 * size) == 0)

    matrices_fit = all(layout.rows_aligned(16) for layout in (p.out, p.addend) if layout)
    scale_fits = is_paired(p.scale_n) or (p.scale_n is not None and p.scale_n.stride_bytes == 0)
    vectors_fit = dequantises(p.format) or (is_paired(p.bias) and scale_fits)
    return matrices_fit and vectors_fit and p.out.dtype.itemsize > 1 and p.n * p.out.dtype.itemsize % 16 == 0


@dataclass(frozen=True)
class Narrow:
    """Tiles of 128 weight rows by `width` tokens, each on a cluster of `splits` blocks."""

    width: int
    splits: int
    blocks_per_sm: int

    def blocks(self, p: Product) -> int:
        return ceil_div(p.n, TILE_ROWS) * ceil_div(p.m, self.width) * self.splits

    def plan(self, p: Product, gpu: Gpu) -> Plan:
        # With a buffer for the partial sums, 1 KB for each pair of tokens, no block waits for the slowest before it
        # sends. That is worth a shallower ring if there is room, or if the blocks' shares of K differ.
        is_uneven = ceil_div(p.k, step_k(p.format)) % self.splits != 0
        has_room = (
            self.width <= 64 if self.blocks_per_sm == 1 else self.width <= 32 and is_uneven and dequantises(p.format)
        )
        has_buffer = self.splits > 1 and has_room
        buffer_bytes = 1024 * round_up(self.width // 2, self.splits) if has_buffer else 0
        # The next kernel's early loads would queue ahead of this one's, unless it is bound by the weights alone.
        is_busy = dequantises(p.format) and self.width >= 64 and self.splits > 1
        params = {
            "order": _order(ceil_div(p.n, TILE_ROWS), ceil_div(p.m, self.width), 0),
            "cluster": _divisor(self.splits),
            "own_slabs": ceil_div(buffer_bytes, 2 * _SLAB_BYTES),
            "late_trigger": is_busy or not p.constant_b,
        }
        kernel, shared_bytes = _kernel(p.format, self.width, "narrow"), gpu.shared_bytes_each(self.blocks_per_sm)
        launch = Launch(kernel, (self.blocks(p), 1, 1), 320, params, shared_bytes, (self.splits, 1, 1))
        return _plan(p, {"kernel": "narrow", **vars(self)}, _Gemm(launch, self.width, TILE_ROWS))


@dataclass(frozen=True)
class Flat:
    """Tiles of 128 tokens by `width` weight rows, a block each."""

    width: int

    def blocks(self, p: Product) -> int:
        return ceil_div(p.m, TILE_ROWS) * ceil_div(p.n, self.width)

    def plan(self, p: Product, gpu: Gpu) -> Plan:
        order = _order(ceil_div(p.m, TILE_ROWS), ceil_div(p.n, self.width), 0)
        params = {"order": order, "cluster": _divisor(1), "late_trigger": not p.constant_b}
        kernel = _kernel(p.format, self.width, "flat", tile_scales=has_tile_scales(p))
        launch = Launch(kernel, (self.blocks(p), 1, 1), 320, params, gpu.shared_bytes)
        return _plan(p, {"kernel": "flat", **vars(self)}, _Gemm(launch, TILE_ROWS, self.width))


@dataclass(frozen=True)
class Wide:
    """Tiles of 128 rows by `width` columns, on persistent blocks. With `cluster` 2, pairs share their columns.

    With `tail`, the rows that would leave the last wave part empty get a second launch, of tiles that wide.
    """

    width: int
    cluster: int
    tail: int = 0

    def parts(self, p: Product, gpu: Gpu) -> list["Part"]:
        rows, columns = (p.n, p.m) if dequantises(p.format) else (p.m, p.n)
        down, across = ceil_div(rows, TILE_ROWS * self.cluster), ceil_div(columns, self.width)
        wave = gpu.sms // self.cluster
        first = down * across // wave * wave // across if self.tail else down
        parts = [Part(self.width, 0, first, across)]
        if self.tail:
            parts.append(Part(self.tail, first, down - first, ceil_div(columns, self.tail)))
        return [part for part in parts if part.down]

    def plan(self, p: Product, gpu: Gpu) -> Plan:
        return _plan(p, {"kernel": "wide", **vars(self)}, *(self._gemm(p, gpu, part) for part in self.parts(p, gpu)))

    def _gemm(self, p: Product, gpu: Gpu, part: "Part") -> "_Gemm":
        swap, itemsize = dequantises(p.format), p.out.dtype.itemsize

        def slabs(array: str, stride_bytes: int) -> TensorMap:
            if swap and itemsize == 4:
                return TensorMap(array, itemsize, (p.m, p.n), stride_bytes, (32, 64), swizzled=False)
            return TensorMap(array, itemsize, (p.m, p.n), stride_bytes, (64, 128 // itemsize), swizzled=True)

        order = _order(part.down, part.across, _BAND_ROW_TILES_LOG2 + 1 - self.cluster)
        slab_count = 64 * part.width * itemsize // _SLAB_BYTES
        params = {
            "out": slabs("out", p.out_stride_bytes),
            "addend": slabs("input", p.addend_stride_bytes) if p.addend else None,
            "order": order | {"first_row": part.first * self.cluster * TILE_ROWS},
            "cluster": _divisor(self.cluster),
            "own_slabs": 2,
            "pace": ceil_div(p.k, step_k(p.format)) // (slab_count + 1),
        }
        # No more blocks than the number of waves needs: the idle SMs' power goes to the clock.
        clusters = ceil_div(order["units"], ceil_div(order["units"], gpu.sms // self.cluster))
        kernel = _kernel(p.format, part.width, "wide", fast=p.fast_accumulation, tile_scales=has_tile_scales(p))
        launch = Launch(kernel, (clusters * self.cluster, 1, 1), 384, params, gpu.shared_bytes, (self.cluster, 1, 1))
        boxes = (part.width // self.cluster, TILE_ROWS) if swap else (TILE_ROWS, part.width // self.cluster)
        return _Gemm(launch, *boxes)


class Part(NamedTuple):
    """One launch of a wide tiling. It counts units, which are a cluster's tiles."""

    width: int
    first: int  # of the rows of units
    down: int
    across: int


class _Gemm(NamedTuple):
    """A launch that lacks its operands, and the rows that one copy moves of each."""

    launch: Launch
    token_box: int
    weight_box: int


def _divisor(value: int) -> dict[str, int]:
    return {"value": value, "inverse": 2**62 // value + 1}


def _order(down: int, across: int, height_log2: int) -> dict[str, Any]:
    """hopper/pipeline.cuh's TileOrder."""
    full_bands, last_height = divmod(down, 1 << height_log2)
    return {
        "band_units": _divisor(across << height_log2),
        "last_height": _divisor(max(last_height, 1)),
        "height_log2": height_log2,
        "full_bands": full_bands,
        "units": down * across,
    }


def _boxes(matrix: TensorMap) -> dict[str, TensorMap | None]:
    """hopper/pipeline.cuh's Boxes, with only the maps that some tile uses."""
    whole, rest = divmod(matrix.shape[0], matrix.box[0])
    last = dataclasses.replace(matrix, box=(rest, matrix.box[1]))
    return {"whole": matrix if whole else None, "last": last if rest else None}


def _expand(p: Product) -> tuple[Launch, Layout]:
    blocks = ceil_div(p.k, 32)
    params = {"a": p.a.params, "out": Address("expanded"), "m": p.m, "k": p.k, "blocks": blocks}
    launch = Launch(_expand_kernel(p.format), (ceil_div(p.m, 4), ceil_div(4 * blocks, 256), 1), 256, params)
    return launch, Layout.dense((p.m, 32 * blocks), DType.BF16)


def _plan(p: Product, config: dict[str, Any], *gemms: _Gemm) -> Plan:
    """Puts before the GEMMs the launch that expands the tokens, if they need one."""
    launches, scratch, token_bytes = [], {}, p.k * BITS[p.format.a] // 8
    if p.format.is_microscaled:
        launch, scratch["expanded"] = _expand(p)
        launches.append(launch)
        token_bytes = 2 * round_up(p.k, 32)
        p = dataclasses.replace(p, a=Operand("expanded", token_bytes))
    for gemm in gemms:
        # A launch lets the next one start only once all earlier kernels are done, so the weights are then complete.
        launches.append(_with_operands(dataclasses.replace(p, constant_b=True) if launches else p, gemm, token_bytes))
    return Plan(config, launches, scratch)


def _with_operands(p: Product, gemm: _Gemm, token_bytes: int) -> Launch:
    launch, token_box, weight_box = gemm
    # Long 16-bit rows stream faster in pieces of 256 bytes. Together with a prefetch, those lose.
    streams_dense = BITS[p.format.b] == 16 and p.m <= 256
    if p.format.b == "Packed":
        shape = (p.n // PACKED_ROWS, p.k // 32 * PACKED_BLOCK_BYTES // 8)
        box = (TILE_ROWS // PACKED_ROWS, 2 * PACKED_BLOCK_BYTES // 8)
        weights = TensorMap(p.b.array, 8, shape, p.b.stride_bytes, box, swizzled=False)
    else:
        bits = BITS[p.format.b]
        box = (weight_box, step_k(p.format) * bits // 8)
        shape, swizzled = (p.n, p.k * bits // 8), not dequantises(p.format)
        weights = TensorMap(p.b.array, 1, shape, p.b.stride_bytes, box, swizzled, 256 if streams_dense else 128)
    a = _boxes(TensorMap(p.a.array, 1, (p.m, token_bytes), p.a.stride_bytes, (token_box, 128), swizzled=True))
    b = _boxes(weights)
    params = {
        "a": a,
        "b": b,
        "a_has_whole": a["whole"] is not None,
        "b_has_whole": b["whole"] is not None,
        "a_scales": p.a.params["scales"],
        "b_scales": p.b.params["scales"],
        "epilogue": p.epilogue_params,
        "m": p.m,
        "n": p.n,
        "k": p.k,
        "early": WithPdl(p.constant_b),
        "prefetch": WithPdl(0 if streams_dense or p.constant_b else _PREFETCH_STEPS),
    }
    return dataclasses.replace(launch, params=params | dict(launch.params))

"""What the plans of `quantize` share: the host's side of kernels_src/include/quant/quantizers.cuh."""

from dataclasses import replace
from typing import Any

from nvkern.core.formats import DType, round_up
from nvkern.core.plan import Arguments, Plan
from nvkern.interop.view import Layout
from nvkern.ops.quant import spans
from nvkern.ops.quant.quantized_formats import TENSOR_SCALED, Format, format_of
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Extent, Launch
from nvkern.runtime.params import Address
from nvkern.runtime.sources import Variant, variant

SPAN, MAX_PARTIALS = 16, 128  # as in the kernels
BLOCK_RULES = {
    "fp8_tensor": "FromAmax<Fp8Tensor>",
    "fp8_1x128": "Fp8Block<InOrder>",
    "fp8_128x128": "Fp8Tile",
    "mxfp8": "Mx<Fp8>",
    "mxfp4": "Mx<Fp4>",
    "nvfp4": "FromAmax<Nvfp4>",
    "int4": "ShortGroups<Int4>",
    "uint4": "ShortGroups<Uint4>",
}
GIVEN_SCALE_RULES = {"fp8_tensor": "FromScale<Fp8Tensor>", "nvfp4": "FromScale<Nvfp4>"}
ROW_RULES = {"fp8_row": "Fp8Row<InOrder>", "int4": "Int4", "uint4": "Uint4"}
AMAX_THREADS, AMAX_SPANS = 1024, 2
AMAX_KERNEL = variant("quant/quantize.cu", "partial_amax", AMAX_THREADS, AMAX_SPANS)


def format_in(a: Arguments) -> Format:
    return format_of(a.format, a.group_size, a.x.shape[-1], DType(str(a.x.dtype)))


def group_size(a: Arguments) -> int:
    """The values of a row that share a scale, at most."""
    columns = a.x.shape[-1]
    return min(format_in(a).block_columns or columns, columns)


def has_long_groups(a: Arguments) -> bool:
    """Whether it takes one of the ROW_RULES."""
    return a.format == "fp8_row" or (a.format in ROW_RULES and group_size(a) > spans.SEGMENT)


def block_rule(a: Arguments) -> str:
    return (GIVEN_SCALE_RULES if a.given_scale else BLOCK_RULES)[a.format]


def block_rules(format: str) -> list[str]:
    """All that its calls may take."""
    return [rules[format] for rules in (BLOCK_RULES, GIVEN_SCALE_RULES) if format in rules]


def covered_rows(a: Arguments) -> int:
    """With swizzled scales the grid also covers their padding, to zero it."""
    return round_up(a.x.shape[-2], 128) if a.swizzle else a.x.shape[-2]


def is_transposed(x: Layout) -> bool:
    return x.row_stride() is None


def source_params(name: str, x: Layout, prefetches: int = 0) -> dict[str, Any]:
    matrices, rows, columns = spans.stack_shape(x)
    stored = x.transposed if is_transposed(x) else x
    aligned = stored.rows_aligned(16) and (stored is not x or columns % SPAN == 0)
    problem = spans.problem(rows, columns, aligned, prefetches if matrices == 1 else 0, matrices)
    return {"x": spans.source(name, stored), "problem": problem}


def launch(a: Arguments, gpu: Gpu, kernel: Variant, grid: Extent, threads: int, **more: Any) -> Launch:
    format = format_in(a)
    follows_amax = a.format in TENSOR_SCALED and not a.given_scale  # that launch has read x
    params = source_params("x", a.x, 0 if follows_amax else spans.prefetches(gpu, threads)) | {
        "data": spans.target("data", a.data),
        "scale": spans.target("scale", a.scale),
        "data_aligned": int(a.data.rows_aligned(SPAN // format.per_byte)),
        "is_e5m2": int(a.data.dtype is DType.E5M2),
    }
    if a.format in ROW_RULES:
        params |= {"group_size": group_size(a), "groups": a.scale.shape[-1]}
    if a.format in TENSOR_SCALED:
        name = "global_scale" if a.format == "nvfp4" else "scale"
        params |= {"global_scale": spans.target(name, getattr(a, name)), "given_scale": Address("given_scale")}
    if a.format == "uint4":
        params["zero_point"] = spans.target("zero_point", a.zero_point)
    if a.swizzle:
        params |= {"swizzled_tiles": format.swizzled_tiles(a.x.shape[-1]), "padded_rows": covered_rows(a)}
    return Launch(kernel, grid, threads, params | more)


def _amax_launch(name: str, x: Layout, partials: str, count: int) -> Launch:
    """Leaves `count` partial maxima of each row-major matrix."""
    params = source_params(name, x) | {"partials": Address(partials), "partial_count": count}
    return Launch(AMAX_KERNEL, (count, spans.stack_shape(x)[0], 1), AMAX_THREADS, params)


def block_plan(a: Arguments, gpu: Gpu, config: dict[str, Any], main: Launch) -> Plan:
    """With the launches that find the tensor's amax: before it for the scale, and after it for the caller."""
    gives_amax, matrices = hasattr(a, "amax"), main.grid[1]
    if a.format not in TENSOR_SCALED or (a.given_scale and not gives_amax):
        return Plan(config, [main])
    launches, count = [], main.grid[0] * main.grid[2]
    if not a.given_scale:
        stored = a.x.transposed if is_transposed(a.x) else a.x
        count = min(
            spans.grid(stored.shape[-2], stored.shape[-1], SPAN, AMAX_SPANS, AMAX_THREADS)[0], gpu.sms, MAX_PARTIALS
        )
        launches.append(_amax_launch("x", stored, "partials", count))
    launches.append(replace(main, params={**main.params, "partials": Address("partials"), "partial_count": count}))
    partials = Layout.dense((matrices, 1, count), DType.FP32)
    if gives_amax:
        launches.append(_amax_launch("partials", partials, "amax", 1))
    return Plan(config, launches, {"partials": partials})

"""The formats that `quantize` makes and `dequantize` reads, as data."""

from dataclasses import dataclass, replace
from typing import Any

from nvkern.core import checks, token_axes
from nvkern.core.formats import DType, ceil_div
from nvkern.core.plan import Arguments, Option
from nvkern.core.sampling import blank
from nvkern.interop.view import Layout
from nvkern.reference.formats import swizzled_size


@dataclass(frozen=True)
class Format:
    element: DType  # UINT8 holds two 4-bit integers
    scale: DType
    # The rows and columns that share a scale. None: all of them.
    block_rows: int | None
    block_columns: int | None

    @property
    def can_swizzle(self) -> bool:
        return self.scale.itemsize == 1

    @property
    def is_integer(self) -> bool:
        """If so, a call has its own `scale` and `block_columns`: see `format_of`."""
        return self.element is DType.UINT8

    @property
    def per_byte(self) -> int:
        """The values in one element of `data`."""
        return 1 if self.element is DType.E4M3 else 2

    def scale_grid(self, rows: int, columns: int) -> tuple[int, int]:
        down = ceil_div(rows, self.block_rows) if self.block_rows else 1
        return down, ceil_div(columns, self.block_columns) if self.block_columns else 1

    def swizzled_tiles(self, columns: int) -> int:
        """The 128x4 tiles that lie side by side."""
        return ceil_div(self.scale_grid(1, columns)[1], 4)

    def scale_shape(self, rows: int, columns: int, swizzle: bool) -> tuple[int, ...]:
        if swizzle:
            return (swizzled_size(*self.scale_grid(rows, columns)),)
        return self.scale_grid(rows, columns) if self.block_rows else (1,)


FORMATS = {
    "fp8_tensor": Format(DType.E4M3, DType.FP32, None, None),
    "fp8_row": Format(DType.E4M3, DType.FP32, 1, None),
    "fp8_1x128": Format(DType.E4M3, DType.FP32, 1, 128),
    "fp8_128x128": Format(DType.E4M3, DType.FP32, 128, 128),
    "mxfp8": Format(DType.E4M3, DType.E8M0, 1, 32),
    "mxfp4": Format(DType.FP4, DType.E8M0, 1, 32),
    "nvfp4": Format(DType.FP4, DType.E4M3, 1, 16),
    "int4": Format(DType.UINT8, DType.BF16, 1, 128),
    "uint4": Format(DType.UINT8, DType.BF16, 1, 128),
}
# What `scale` lists, in the formats where it is two arrays.
SCALE_PAIRS = {"nvfp4": "[block scales, global scale]", "uint4": "[scales, zero points]"}
TENSOR_SCALED = ("fp8_tensor", "nvfp4")  # they have a scale for a whole matrix

MICROSCALED = tuple(name for name, format in FORMATS.items() if format.can_swizzle)
INTEGER_FORMATS = tuple(name for name, format in FORMATS.items() if format.is_integer)
FORMAT_OPTIONS = {"format": Option(str), "swizzle": Option(bool), "group_size": Option(int)}
SAMPLE_SIZES = {"ROWS": 5, "COLUMNS": 512}


def formats_from(first: str) -> tuple[str, ...]:
    """All of them, for a `Sample` that has this one as its default."""
    return first, *(name for name in FORMATS if name != first)


def format_options(format: Any, swizzle: Any, group_size: Any = None) -> tuple[str, bool, int | None]:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format is {format!r}; expected one of {', '.join(FORMATS)}")
    swizzle = checks.flag("swizzle", swizzle)
    if swizzle and not FORMATS[format].can_swizzle:
        scales = "scales of the type of x" if FORMATS[format].is_integer else "fp32 scales"
        raise ValueError(f"swizzle is True, but {format} has {scales}; only mxfp8, mxfp4 and nvfp4 can be swizzled")
    if group_size is not None:
        if not FORMATS[format].is_integer:
            raise ValueError(
                f"group_size is {group_size!r}, but {format} has fixed blocks; only int4 and uint4 take it"
            )
        group_size = checks.integer("group_size", group_size, 1)
    return format, swizzle, group_size


def resolved_options(a: Arguments) -> tuple[str, bool, int | None]:
    has_default = a.group_size is None and a.format in INTEGER_FORMATS
    return a.format, a.swizzle, FORMATS[a.format].block_columns if has_default else a.group_size


def format_of(name: str, group_size: int | None, columns: int, scale: DType) -> Format:
    """The format of a call with rows of this length. Only the integer formats take its group size and scale type."""
    format = FORMATS[name]
    if not format.is_integer:
        return format
    if group_size is None:
        return replace(format, scale=scale)
    checks.require_group_size(group_size, columns)
    return replace(format, scale=scale, block_columns=group_size)


def require_matrices(name: str, layout: Layout) -> None:
    """One matrix, or a stack of them."""
    if len(layout.shape) not in (2, 3):
        raise ValueError(f"{name} has shape {layout.shape}; expected 2 dimensions, or 3 for a stack of matrices")


def resized_tensor_scale(old: Layout, a: Arguments, tokens: int) -> Layout:
    """With another number of tokens, a stack becomes one matrix."""
    return old if old.size == 1 else token_axes.shaped(old, (1,))


def scale_pair(name: str, scale: Any, format: str) -> tuple[Any, Any]:
    if not isinstance(scale, list | tuple) or len(scale) != 2 or scale[0] is None or scale[1] is None:
        raise ValueError(f"{name} must be a list of two arrays for {format}: {SCALE_PAIRS[format]}")
    return scale[0], scale[1]


def blank_quantized(format: str, rows: int, columns: int) -> tuple[Any, Any]:
    """Arrays like those that `quantize` returns, for sample calls. One-byte scales are swizzled."""
    kind = FORMATS[format]
    if columns % kind.per_byte:
        name = format if kind.is_integer else "FP4"
        raise ValueError(f"K is {columns}; {name} packs two values a byte, so it must be even")
    data = blank(kind.element, rows, columns // kind.per_byte)
    scale = blank(kind.scale, *kind.scale_shape(rows, columns, kind.can_swizzle))
    if format not in SCALE_PAIRS:
        return data, scale
    return data, [scale, blank(DType.UINT8, *scale.shape) if kind.is_integer else blank(DType.FP32, 1)]

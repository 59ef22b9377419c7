"""The checks on operands and one-byte block scales that `scaled_mm` and `tgv_gemm` share."""

from nvkern.core import checks
from nvkern.core.formats import DType, SwizzleType, ceil_div, round_up
from nvkern.gemm.arrays import Scales
from nvkern.gemm.product import MAX_SIZE
from nvkern.interop.view import Layout


def element_of(operand: Layout) -> DType:
    return DType.FP4 if operand.dtype is DType.UINT8 else operand.dtype


def check_sizes(m: int, n: int, k: int) -> None:
    if max(n, k) > MAX_SIZE or (isinstance(m, int) and m > MAX_SIZE):
        raise ValueError(f"M, N and K are {m}, {n} and {k}; each may be at most 2^30")


def sizes(a_name: str, a: Layout, b_name: str, b: Layout) -> tuple[int, int, int]:
    """M, N and the logical K of `a @ b`."""
    checks.require_rank(a_name, a, 2)
    checks.require_rank(b_name, b, 2)
    k = a.shape[1] * (2 if element_of(a) is DType.FP4 else 1)
    b_k = b.shape[0] * (2 if element_of(b) is DType.FP4 else 1)
    if k != b_k:
        raise ValueError(
            f"{a_name} has shape {a.shape}, so K = {k}, but {b_name} has shape {b.shape}, so K = {b_k}; "
            "expected [M, K] and [K, N], with K halved for FP4"
        )
    check_sizes(a.shape[0], b.shape[1], k)
    return a.shape[0], b.shape[1], k


def check_weight(name: str, b: Layout, pads_ragged: bool = False) -> None:
    if b.transposed.row_stride() is None:
        raise ValueError(
            f"{name} has shape {b.shape} and strides {b.strides}; it must be column-major. "
            "Store the weight as row-major [N, K], and pass its .T or nvkern.transposed(weight)"
        )
    if not b.transposed.rows_aligned(16) and not (pads_ragged and b.shape[0] % 16):
        raise ValueError(
            f"{name} has strides {b.strides} and {b.alignment}-byte alignment; "
            "each column must start at a multiple of 16 bytes, so copy the weight once"
        )


def evident_swizzle(name: str, scale: Layout, rows: int, k: int, block_k: int) -> int:
    """The layout of scales whose caller names none. Those that fit neither are left to `check_byte_scales`."""
    blocks = ceil_div(k, block_k)
    if scale.shape != (rows, blocks):
        if scale.size and scale.shape == (blocks, rows):
            raise ValueError(
                f"{name} has shape {scale.shape}, as the transpose of {(rows, blocks)} scales has. If it is one, "
                f"leave off the .T. If it is swizzled as it lies, pass {name}.reshape(-1) in its place"
            )
        return SwizzleType.SWIZZLE_32_4_4.value
    if scale.size and rows % 128 == blocks % 4 == 0 and scale.is_contiguous:
        raise ValueError(
            f"{name} has shape {scale.shape}, which fits both plain and swizzled scales. If it is plain, as quantize "
            f"gives by default, pass swizzle=SwizzleType.NO_SWIZZLE, or nvkern.swizzle_scales({name}) in its place. "
            f"If it is swizzled, pass swizzle=SwizzleType.SWIZZLE_32_4_4, or {name}.reshape(-1) in its place"
        )
    return SwizzleType.NO_SWIZZLE.value


def swizzled_size(rows: int, k: int, block_k: int, swizzle: int) -> int:
    return round_up(rows, 4 if swizzle == SwizzleType.SWIZZLE_MN_K4 else 128) * round_up(ceil_div(k, block_k), 4)


def check_byte_scales(name: str, scale: Layout, rows: int, k: int, block_k: int, swizzle: int) -> None:
    blocks = ceil_div(k, block_k)
    if swizzle == SwizzleType.NO_SWIZZLE:
        if scale.shape != (rows, blocks):
            raise ValueError(f"{name} has shape {scale.shape}; with NO_SWIZZLE, expected {(rows, blocks)}")
        return
    if scale.size != (size := swizzled_size(rows, k, block_k, swizzle)):
        raise ValueError(
            f"{name} has {scale.size} elements; with {SwizzleType(swizzle).name}, expected {size} for {rows} rows of "
            f"{blocks} blocks. Plain {(rows, blocks)} scales go with NO_SWIZZLE"
        )
    if not scale.is_contiguous:
        raise ValueError(f"{name} has strides {scale.strides}; swizzled scales must be contiguous, so leave off any .T")


def byte_scales(name: str, scale: Layout, rows: int, k: int, block_k: int, swizzle: int) -> Scales:
    if swizzle == SwizzleType.NO_SWIZZLE:
        return Scales.plain(name, scale)
    if swizzle == SwizzleType.SWIZZLE_MN_K4:
        return Scales.mn_k4(name, scale, rows, k, block_k)
    return Scales.swizzled(name, scale, ceil_div(k, block_k))

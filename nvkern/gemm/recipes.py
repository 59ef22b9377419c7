"""torch's scaling recipes: which scales go with which operands, and how the kernels read them."""

from dataclasses import dataclass

from nvkern.core import checks
from nvkern.core.formats import BLOCK_K, DType, ScalingType, SwizzleType, ceil_div, round_up
from nvkern.gemm import operands
from nvkern.gemm.arrays import Scales, Vector
from nvkern.interop.view import Layout

_PER_128 = (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128)
_PAIRS = (
    "FP8 takes any pair of TensorWise, RowWise, BlockWise1x128 and BlockWise128x128, or BlockWise1x32 on both sides; "
    "FP4 takes BlockWise1x32 or BlockWise1x16 on both sides"
)


@dataclass(frozen=True)
class Side:
    """One operand's scaling."""

    letter: str  # "a" or "b"
    element: DType
    rows: int  # M or N
    k: int
    scale: Layout
    global_scale: Layout | None
    recipe: ScalingType
    swizzle: int | None

    @property
    def name(self) -> str:
        return f"scale_{self.letter}"

    @property
    def has_byte_scales(self) -> bool:
        microscaled = self.recipe in (ScalingType.BlockWise1x16, ScalingType.BlockWise1x32)
        return microscaled or (self.recipe is ScalingType.BlockWise1x128 and self.swizzle == SwizzleType.SWIZZLE_MN_K4)


def check_pair(a: Side, b: Side) -> None:
    recipes = f"scale_recipe_a is {a.recipe.name} and scale_recipe_b is {b.recipe.name}"
    fp4 = a.element is DType.FP4
    if a.has_byte_scales or b.has_byte_scales:
        fits = a.recipe is b.recipe and a.has_byte_scales == b.has_byte_scales
        fits = fits and a.recipe is not (ScalingType.BlockWise1x128 if fp4 else ScalingType.BlockWise1x16)
    else:
        fits = not fp4
    if not fits:
        raise ValueError(f"{recipes}, on {a.element} operands; {_PAIRS}")
    if scale_trait(a, b) == "Fp32Scale" and {a.element, b.element} != {DType.E4M3}:
        raise ValueError(f"{recipes}, on {a.element} and {b.element}; the 128 recipes take only float8_e4m3fn")
    for side in a, b:
        _check_swizzle(side)
        _check_scale(side)


def _check_swizzle(side: Side) -> None:
    allowed = [SwizzleType.NO_SWIZZLE]
    if side.recipe in (ScalingType.BlockWise1x16, ScalingType.BlockWise1x32):
        allowed.append(SwizzleType.SWIZZLE_32_4_4)
    if side.recipe in (ScalingType.BlockWise1x32, ScalingType.BlockWise1x128) and side.element is not DType.FP4:
        allowed.append(SwizzleType.SWIZZLE_MN_K4)
    # Plain and swizzled scales can have the same size, so for them the layout has to be said.
    if side.swizzle not in allowed and (side.swizzle is not None or side.has_byte_scales):
        given = None if side.swizzle is None else SwizzleType(side.swizzle).name
        names = " or ".join(swizzle.name for swizzle in allowed)
        raise ValueError(f"swizzle_{side.letter} is {given}; {side.recipe.name} on {side.element} takes {names}")


def _check_scale(side: Side) -> None:
    name, scale, blocks = side.name, side.scale, ceil_div(side.k, 128)
    if side.global_scale:
        checks.require_one_fp32(f"{name}[1]", side.global_scale)
    if side.has_byte_scales:
        nvfp4 = side.recipe is ScalingType.BlockWise1x16
        checks.require_dtype(name, scale, *((DType.E4M3,) if nvfp4 else (DType.E8M0, DType.UINT8)))
        operands.check_byte_scales(name, scale, side.rows, side.k, BLOCK_K[side.recipe], side.swizzle or 0)
        return
    checks.require_dtype(name, scale, DType.FP32)
    if side.recipe is ScalingType.TensorWise:
        checks.require_one_fp32(name, scale)
    elif side.recipe is ScalingType.RowWise:
        checks.require_shape(name, scale, (side.rows, 1) if side.letter == "a" else (1, side.rows))
    elif side.recipe is ScalingType.BlockWise1x128:
        checks.require_shape(name, scale, (side.rows, blocks))
    else:
        tiles = ceil_div(side.rows, 128)
        fits = scale.shape in ((blocks, tiles), (round_up(blocks, 4), tiles))
        # A square scale that was not transposed has the right shape, so only its strides can give it away.
        if not fits or (blocks > 1 and scale.strides[0] != 1 and tiles > 1):
            raise ValueError(
                f"{name} has shape {scale.shape} and strides {scale.strides}; BlockWise128x128 takes {(blocks, tiles)} "
                f"with stride 1 along K. Pass the .T of a checkpoint's row-major {(tiles, blocks)} scale"
            )


def scale_trait(a: Side, b: Side) -> str:
    if a.has_byte_scales:
        return "NvScale" if a.recipe is ScalingType.BlockWise1x16 else "MxScale"
    return "Fp32Scale" if a.recipe in _PER_128 or b.recipe in _PER_128 else "NoScale"


def kernel_scales(side: Side, trait: str) -> tuple[Scales | None, Vector | None]:
    """The side's scales in the main loop, and in the epilogue."""
    name, scale = side.name, side.scale
    if trait == "NoScale":
        return None, Vector.of(name, scale)
    if side.has_byte_scales:
        blocks = operands.byte_scales(name, scale, side.rows, side.k, BLOCK_K[side.recipe], side.swizzle or 0)
        return blocks, Vector.of(f"global_scale_{side.letter}", side.global_scale)
    if side.recipe is ScalingType.BlockWise1x128:
        return Scales.fp32(name, side.k, *scale.strides), None
    if side.recipe is ScalingType.BlockWise128x128:
        return Scales.fp32(name, side.k, scale.strides[1], scale.strides[0], rows_share=True), None
    # Beside a 128 recipe, a tensor or row scale is a block scale that does not change along K.
    row_stride = 0 if side.recipe is ScalingType.TensorWise else scale.strides[0 if side.letter == "a" else 1]
    return Scales.fp32(name, side.k, row_stride, 0), None

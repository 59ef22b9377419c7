"""Fast LLM kernels, compiled by NVRTC at first use, for CuPy, PyTorch and any DLPack array."""

from nvkern import migrations
from nvkern.core.formats import ScalingType, SwizzleType
from nvkern.interop.arrays import transposed
from nvkern.ops.linear.linear import linear
from nvkern.ops.linear.mxfp8 import MxFp8MarlinLinear
from nvkern.ops.linear.scaled_mm import scaled_addmm, scaled_addmm_, scaled_mm
from nvkern.ops.linear.tgv import tgv_gemm, tgv_gemm_sm100
from nvkern.ops.mhc.mhc_post import mhc_post
from nvkern.ops.mhc.mhc_pre import mhc_pre_big_fuse, mhc_pre_big_fuse_with_prenorm
from nvkern.ops.mhc.mhc_project import hc_head, mhc_fused_post_pre, mhc_pre
from nvkern.ops.moe.grouped_mm import grouped_mm, scaled_grouped_mm
from nvkern.ops.moe.layer import moe
from nvkern.ops.moe.route import moe_route
from nvkern.ops.quant.dequantize import dequantize
from nvkern.ops.quant.quantize import quantize
from nvkern.ops.quant.swiglu import fused_weighted_swiglu_act_quant
from nvkern.ops.quant.swizzle import swizzle_scales
from nvkern.runtime.errors import Error
from nvkern.runtime.kernel import Kernel
from nvkern.weights.packed import PackedWeight

__version__ = "0.2.0"

__all__ = [
    "Error",
    "Kernel",
    "MxFp8MarlinLinear",
    "PackedWeight",
    "ScalingType",
    "SwizzleType",
    "dequantize",
    "fused_weighted_swiglu_act_quant",
    "grouped_mm",
    "hc_head",
    "linear",
    "mhc_fused_post_pre",
    "mhc_post",
    "mhc_pre",
    "mhc_pre_big_fuse",
    "mhc_pre_big_fuse_with_prenorm",
    "moe",
    "moe_route",
    "quantize",
    "scaled_addmm",
    "scaled_addmm_",
    "scaled_grouped_mm",
    "scaled_mm",
    "swizzle_scales",
    "tgv_gemm",
    "tgv_gemm_sm100",
    "transposed",
]

migrations.name_for_pickles(__name__)

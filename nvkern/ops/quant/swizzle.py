"""Plain block scales to the 128x4 layout."""

from collections.abc import Iterator
from typing import Any

from nvkern.core import checks, sampling
from nvkern.core.dispatch import call
from nvkern.core.formats import DType, ceil_div
from nvkern.core.plan import Arguments, Op, Plan, Rows, Sample
from nvkern.core.sampling import blank, by_array
from nvkern.core.token_axes import ROW_A_TOKEN
from nvkern.interop.view import Layout
from nvkern.ops.quant.quantized_formats import (
    FORMATS,
    MICROSCALED,
)
from nvkern.reference.formats import swizzle, swizzled_size
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import Address
from nvkern.runtime.sources import variant

KERNEL = variant("quant/swizzle_scales.cu", "swizzle_scales")
THREADS = 256


def swizzle_scales(scale: Any, *, out: Any = None, pdl: bool | None = None, stream: Any = None) -> Any:
    """Rearrange e8m0, e4m3 or uint8 scales of shape `[R, C]` into the layout `SWIZZLE_32_4_4`.

    The result is flat and has the same dtype. R is padded to a multiple of 128 and C to one of 4, with zero bytes.
    """
    return call(SWIZZLE_SCALES, arrays=(scale,), out=out, pdl=pdl, stream=stream)


def _infer(a: Arguments) -> list[Layout]:
    checks.require_dtype("scale", a.scale, DType.E8M0, DType.E4M3, DType.UINT8)
    checks.require_rank("scale", a.scale, 2)
    return [Layout.dense((swizzled_size(*a.scale.shape),), a.scale.dtype)]


def _choose(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    rows, columns = a.scale.shape
    params = {
        "scale": Address("scale"),
        "out": Address("out"),
        "stride_bytes": a.scale.row_stride(),
        "rows": rows,
        "columns": columns,
        "tiles": a.out.size // 512,
    }
    yield Plan({}, [Launch(KERNEL, (ceil_div(a.out.size // 16, THREADS), 1, 1), THREADS, params)])


def _sample(format: str, rows: int, columns: int) -> None:
    swizzle_scales(blank(FORMATS[format].scale, rows, columns))


SWIZZLE_SCALES = Op(
    name="swizzle_scales",
    arrays=("scale",),
    outputs=("out",),
    infer=_infer,
    choose=_choose,
    reference=lambda a: [swizzle(a.scale)],
    variants=lambda gpu: [KERNEL],
    rules={"scale": Rows(), "out": Rows(axes=None, alignment=16)},
    token_axes={"scale": ROW_A_TOKEN},
    operands=by_array(scale=sampling.scales),
    sample=Sample(_sample, {"ROWS": 5, "COLUMNS": 16}, MICROSCALED, usual_sizes=(128,)),
)

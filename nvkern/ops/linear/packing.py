"""The ops that load the MXFP8 layer. Exported programs hold their schemas, so they keep two arrays for one weight.

`packed` is the codes of an mxfp8 `PackedWeight`, and `rows` has each row's factor beside its bias.
"""

from collections.abc import Iterator

import numpy as np

from nvkern.core import checks, sampling
from nvkern.core.formats import HALF_TYPES, DType, ceil_div
from nvkern.core.plan import VECTOR, Arguments, Op, Option, Plan, Rows
from nvkern.core.sampling import by_array
from nvkern.interop.view import Layout
from nvkern.reference import packing as reference
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import Address
from nvkern.weights import packing
from nvkern.weights.description import MX_CELL_BYTES, STRIP_ROWS, Description, Regions
from nvkern.weights.packing import COPY_KERNEL, FENCE
from nvkern.weights.products import Places

LAYER_NAME = "MxFp8MarlinLinear"
_RANDOM_BLOCKS = 1901  # a prime, so that no two strips of a large weight are alike
PACKED_RULES = dict.fromkeys(("packed", "rows"), Rows(axes=None, alignment=16))
PLACES = Places(Address("packed"), Address("rows"), factor_stride_bytes=8)


def described(n: int, k: int) -> Description:
    return Description("mxfp8", None, n, k, None, DType.E8M0)


def in_memory(packed: np.ndarray, rows: np.ndarray) -> tuple[Description, reference.Memory]:
    weight, none = described(len(rows), packed.shape[1] // MX_CELL_BYTES * 32), np.empty(0, np.uint32)
    return weight, Regions(packed.reshape(-1), none, rows[:, 0].view(np.uint32), none, none)


def _pack_reference(weight: np.ndarray, scale: np.ndarray, bias: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    packed, rows = (np.zeros(each.shape, each.dtype.numpy) for each in packed_layouts(*weight.shape))
    reference.pack_into(*in_memory(packed, rows), weight, scale, None)
    if bias is not None:
        rows[:, 1] = bias.reshape(-1)
    return packed, rows


def packed_layouts(n: int, k: int) -> tuple[Layout, Layout]:
    # Users' calls files and tuning files record these shapes, so a change needs steps in migrations.py.
    # A program from torch.export holds the packed bytes themselves, so it also needs new names for the custom ops.
    return Layout.dense((n // STRIP_ROWS, k // 32 * MX_CELL_BYTES), DType.UINT8), Layout.dense((n, 2), DType.FP32)


def packed_sizes(packed: Layout, rows: Layout) -> tuple[int, int]:
    """N and K."""
    checks.require_rank("packed", packed, 2)
    n, k = packed.shape[0] * STRIP_ROWS, packed.shape[1] // MX_CELL_BYTES * 32
    for name, given, expected in zip(("packed", "rows"), (packed, rows), packed_layouts(n, k), strict=True):
        checks.require_dtype(name, given, expected.dtype)
        checks.require_shape(name, given, expected.shape)
    return n, k


def packed_operands(*prefixes: str) -> sampling.Maker:
    """Random weights for the arrays `packed` and `rows` with each prefix. A packed strip stays valid when repeated."""

    def make(a: Arguments, generator: "np.random.Generator") -> dict[str, np.ndarray]:
        weight = sampling.ordinary(Layout.dense((STRIP_ROWS, 32 * _RANDOM_BLOCKS), DType.E4M3), generator)
        scale = sampling.scales(Layout.dense((STRIP_ROWS, _RANDOM_BLOCKS), DType.E8M0), generator)
        strip = dict(zip(("packed", "rows"), _pack_reference(weight, scale, None), strict=True))
        return {
            prefix + name: np.resize(values, getattr(a, prefix + name).shape)
            for prefix in prefixes
            for name, values in strip.items()
        }

    return make


def _infer_pack(a: Arguments) -> tuple[Layout, Layout]:
    checks.require_dtype("weight", a.weight, DType.E4M3, DType.UINT8)
    checks.require_shape("weight", a.weight, (a.n, a.k))
    checks.require_dtype("scale", a.scale, DType.E8M0, DType.UINT8)
    checks.require_shape("scale", a.scale, (a.n, a.k // 32))
    if a.bias:
        checks.require_dtype("bias", a.bias, *HALF_TYPES, DType.FP32)
        checks.require_size("bias", a.bias, a.n)
    if not a.weight.rows_aligned(16):
        raise ValueError(
            f"weight has strides {a.weight.strides} and {a.weight.alignment}-byte alignment; it must be {Rows(1, 16)}"
        )
    return packed_layouts(a.n, a.k)


def _launch(a: Arguments, unpacks: bool, **more: dict) -> Launch:
    arrays = {"data": packing.plain("weight", a.weight), "scale": packing.plain("scale", a.scale)}
    return packing.launch(described(*a.weight.shape), PLACES, unpacks, arrays | more)


def _choose_pack(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    column = a.bias and Layout((a.n, 1), (a.bias.step, 1), a.bias.dtype)
    yield Plan({}, [_launch(a, False, bias=packing.plain("bias", column) if column else {}), FENCE], pdl=False)


def _infer_unpack(a: Arguments) -> tuple[Layout, Layout]:
    n, k = packed_sizes(a.packed, a.rows)
    return Layout.dense((n, k), DType.E4M3), Layout.dense((n, k // 32), DType.UINT8)


def _infer_fuse(a: Arguments) -> tuple[Layout, Layout]:
    (n, k), (part_n, part_k) = packed_sizes(a.whole_packed, a.whole_rows), packed_sizes(a.part_packed, a.part_rows)
    if part_k != k or a.first_row % STRIP_ROWS or not 0 <= a.first_row <= n - part_n:
        raise ValueError(f"a weight of {(part_n, part_k)} cannot start at row {a.first_row} of one of {(n, k)}")
    return packed_layouts(n, k)


def _choose_fuse(a: Arguments, gpu: Gpu) -> Iterator[Plan]:
    def copy(name: str) -> Launch:
        part, whole = getattr(a, f"part_{name}"), getattr(a, name)
        vectors = part.size * part.dtype.itemsize // 16
        offset = whole.size * whole.dtype.itemsize * a.first_row // a.rows.shape[0] // 16
        params = {"source": Address(f"part_{name}"), "destination": Address(name), "offset": offset, "vectors": vectors}
        return Launch(COPY_KERNEL, (ceil_div(vectors, 256), 1, 1), 256, params)

    yield Plan({}, [copy("packed"), copy("rows"), FENCE], pdl=False)


def _fuse_reference(a: Arguments) -> tuple[np.ndarray, np.ndarray]:
    first_strip = a.first_row // STRIP_ROWS
    a.whole_packed[first_strip : first_strip + len(a.part_packed)] = a.part_packed
    a.whole_rows[a.first_row : a.first_row + len(a.part_rows)] = a.part_rows
    return a.whole_packed, a.whole_rows


MXFP8_PACK = Op(
    name="mxfp8_pack",
    arrays=("weight", "scale", "bias"),
    optional=("bias",),
    options={"n": Option(int), "k": Option(int)},
    outputs=("packed", "rows"),
    rules={"scale": Rows(), "bias": VECTOR, **PACKED_RULES},
    loads_weights=True,
    infer=_infer_pack,
    choose=_choose_pack,
    reference=lambda a: _pack_reference(a.weight, a.scale, a.bias),
    variants=lambda gpu: (packing.kernel("mxfp8", False), COPY_KERNEL),
    operands=by_array(scale=sampling.scales),
    public_name=LAYER_NAME,
)

MXFP8_UNPACK = Op(
    name="mxfp8_unpack",
    arrays=("packed", "rows"),
    outputs=("weight", "scale"),
    rules={"weight": Rows(alignment=16), **PACKED_RULES},
    infer=_infer_unpack,
    choose=lambda a, gpu: [Plan({}, [_launch(a, True)], pdl=False)],
    reference=lambda a: reference.unpack(*in_memory(a.packed, a.rows))[:2],
    variants=lambda gpu: (packing.kernel("mxfp8", True),),
    operands=packed_operands(""),
    public_name=LAYER_NAME,
)

# Writes one part into the weight of a fused layer. The outputs must be that weight itself.
MXFP8_FUSE = Op(
    name="mxfp8_fuse",
    arrays=("whole_packed", "whole_rows", "part_packed", "part_rows"),
    options={"first_row": Option(int)},
    outputs=("packed", "rows"),
    rules=PACKED_RULES | {f"part_{name}": rule for name, rule in PACKED_RULES.items()},
    in_place={"packed": "whole_packed", "rows": "whole_rows"},
    loads_weights=True,
    infer=_infer_fuse,
    choose=_choose_fuse,
    reference=_fuse_reference,
    variants=lambda gpu: (COPY_KERNEL,),
    operands=packed_operands("whole_", "part_"),
    public_name=LAYER_NAME,
)

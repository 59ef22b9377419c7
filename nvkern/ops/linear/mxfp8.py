"""A linear layer with MXFP8 weights and 16-bit activations."""

import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from nvkern.core import checks
from nvkern.core.dispatch import call
from nvkern.core.formats import HALF_TYPES, DType
from nvkern.core.plan import Arguments, Op, Option, Plan, Rows, Sample
from nvkern.core.sampling import HALF_FORMATS, blank
from nvkern.core.strided_copy import contiguous_copy
from nvkern.core.token_axes import ROW_A_TOKEN
from nvkern.gemm import choice, operands
from nvkern.gemm.arrays import Matrix, Operand, Vector
from nvkern.gemm.product import LAYER_FORMATS, MAX_SIZE, Product
from nvkern.interop.arrays import adapter_of, allocate_beside
from nvkern.interop.general import Buffer, is_jax
from nvkern.interop.staging import stager_of
from nvkern.interop.streams import common_device
from nvkern.interop.view import HOST, Layout
from nvkern.ops.linear import pickling
from nvkern.ops.linear.packing import (
    LAYER_NAME,
    MXFP8_FUSE,
    MXFP8_PACK,
    MXFP8_UNPACK,
    PACKED_RULES,
    PLACES,
    described,
    in_memory,
    packed_layouts,
    packed_operands,
    packed_sizes,
)
from nvkern.reference import linear as reference
from nvkern.reference.packing import values as packed_values
from nvkern.runtime.device import open_devices
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.params import Address
from nvkern.weights import products
from nvkern.weights.arrays import to_host
from nvkern.weights.description import STRIP_ROWS


class MxFp8MarlinLinear:
    """`y[..., n] = sum over k of x[..., k] * weight[n, k] * 2^(scale[n, k // 32] - 127), plus bias[n]`.

    The weight stays MXFP8 in memory, at 1 + 1/32 bytes an element and 8 bytes a row. It needs no FP8 hardware.
    `in_features` is a multiple of 32, and `out_features` of 16.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        self._k = checks.integer("in_features", in_features, 1, MAX_SIZE)
        self._n = checks.integer("out_features", out_features, 1, MAX_SIZE)
        if self._k % 32:
            raise ValueError(f"in_features is {self._k}; use a multiple of 32")
        if self._n % STRIP_ROWS:
            raise ValueError(f"out_features is {self._n}; use a multiple of {STRIP_ROWS}")
        self._weight: tuple | None = None  # `packed` and `rows`, as in packing.py

    @property
    def in_features(self) -> int:
        return self._k

    @property
    def out_features(self) -> int:
        return self._n

    @property
    def is_loaded(self) -> bool:
        return self._weight is not None

    def set_weight(self, weight: Any, scale: Any, *, bias: Any = None, stream: Any = None) -> None:
        """Repack `weight`, e4m3 `[N, K]`, and `scale`, e8m0 or uint8 `[N, K / 32]`, into the layer's own memory.

        `bias` is `[N]`, bf16, fp16 or fp32. A later call on the same device reuses that memory, so a captured graph
        sees the new weight. A call that fails keeps the old one.
        """
        arrays, memory = (weight, scale, bias), self._weight
        if memory and is_jax(memory[0]):  # which cannot be written
            memory = None
        if memory or not stager_of(arrays, stream):
            device = common_device(("weight", "scale", "bias"), arrays)
            if memory is None or common_device(("packed",), memory) != device:
                memory = allocate_beside(weight, packed_layouts(self._n, self._k), device, stream)
        self._weight = call(MXFP8_PACK, arrays=arrays, options=(self._n, self._k), out=memory, stream=stream)

    def forward(self, input: Any, *, out: Any = None, pdl: bool | None = None, stream: Any = None) -> Any:
        """bf16 or fp16 `[..., K]` to `[..., N]` of the same dtype."""
        if self._weight is None:
            raise RuntimeError("the layer has no weight; call set_weight first")
        return call(MXFP8_LINEAR, arrays=(input, *self._weight), options=(True,), out=out, pdl=pdl, stream=stream)

    __call__ = forward

    @staticmethod
    def fuse(*parts: "MxFp8MarlinLinear", stream: Any = None) -> "MxFp8MarlinLinear":
        """A new layer whose output is the parts' outputs, side by side. On success the parts are closed."""
        if not parts:
            raise ValueError("fuse got no parts; pass one or more loaded layers")
        weights = []
        for index, part in enumerate(parts):
            if not isinstance(part, MxFp8MarlinLinear):
                raise TypeError(f"parts[{index}] is a {type(part).__name__}; expected an MxFp8MarlinLinear")
            if part._weight is None:
                raise ValueError(f"parts[{index}] has no weight; call its set_weight first")
            if part._k != parts[0]._k:
                raise ValueError(f"parts[{index}] has in_features {part._k}; expected {parts[0]._k}, as in parts[0]")
            weights.append(part._weight)
        device = common_device([f"parts[{index}]" for index in range(len(parts))], [packed for packed, _ in weights])

        fused, first_row = MxFp8MarlinLinear(parts[0]._k, sum(part._n for part in parts)), 0
        whole = fused._weight = allocate_beside(weights[0][0], packed_layouts(fused._n, fused._k), device, stream)
        for part, weight in zip(parts, weights, strict=True):
            call(MXFP8_FUSE, arrays=whole + weight, options=(first_row,), out=whole, stream=stream)
            first_row += part._n
        for part in parts:
            part.close()
        return fused

    def close(self) -> None:
        """Free the weight. `set_weight` may load the layer again."""
        self._weight = None
        for device in open_devices():  # a call with `stream=` has kept the weight alive
            device.drop_finished()

    def __getstate__(self) -> dict[str, Any]:
        """For `pickle` and `copy`. Weights of a DLPack producer go as NumPy arrays, with the index of their GPU."""
        sizes = {"in_features": self._k, "out_features": self._n}
        if self._weight is None:
            return pickling.stored(None, None, None) | sizes
        weight, scale = call(MXFP8_UNPACK, arrays=self._weight)
        rows = self._weight[1]
        if adapter_of(rows):
            bias, gpu = contiguous_copy(rows[:, 1]), None
        else:
            gpu = None if (device := common_device(["rows"], [rows])) == HOST else device
            weight, scale, rows = (to_host("the weight", each, None) for each in (weight, scale, rows))
            bias = rows[:, 1].copy()
        return pickling.stored(weight, scale, bias) | sizes | {"gpu": gpu}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight, scale, bias = arrays = pickling.restored(state)
        MxFp8MarlinLinear.__init__(self, state["in_features"], state["out_features"])
        if weight is None:
            return
        if state["gpu"] is not None:
            weight, scale, bias = (
                Buffer.from_numpy(each, Layout.dense(each.shape, DType(each.dtype.name)), state["gpu"])
                for each in arrays
            )
        self.set_weight(weight, scale, bias=bias)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"MxFp8MarlinLinear(in_features={self._k}, out_features={self._n})"


def _infer(a: Arguments) -> tuple[Layout]:
    n, k = packed_sizes(a.packed, a.rows)
    checks.require_dtype("input", a.input, *HALF_TYPES)
    if a.input.shape[-1:] != (k,):
        raise ValueError(f"input has shape {a.input.shape}; its last dimension must be in_features, {k}")
    operands.check_sizes(math.prod(a.input.shape[:-1]), n, k)
    return (Layout.dense((*a.input.shape[:-1], n), a.input.dtype),)


def _choose(a: Arguments, gpu: Gpu) -> Iterable[Plan]:
    weight = described(*packed_sizes(a.packed, a.rows))
    form, b, factors = products.decoded(weight, a.input.dtype, PLACES)
    product = Product(
        a.input.size // weight.k,
        weight.n,
        weight.k,
        form,
        Operand.of("input", a.input),
        b,
        Matrix.of("out", a.out),
        scale_n=factors,
        bias=Vector(Address("rows") + 4, DType.FP32, stride_bytes=8, alignment=4),
        constant_b=a.constant_b,
        batch_invariant=a.batch_invariant,
    )
    return choice.choose(product, gpu)


def _reference(a: Arguments) -> tuple[np.ndarray]:
    weight, memory = in_memory(a.packed, a.rows)
    return (reference.linear(a.input, packed_values(weight, memory), weight.n, a.rows[:, 1]),)


def _sample(format: str, m: int, n: int, k: int) -> None:
    layer = MxFp8MarlinLinear(k, n)
    layer.set_weight(blank(DType.E4M3, n, k), blank(DType.E8M0, n, k // 32))
    layer(blank(HALF_FORMATS[format], m, k))


MXFP8_LINEAR = Op(
    name="mxfp8_linear",
    arrays=("input", "packed", "rows"),
    options={"constant_b": Option(bool)},
    outputs=("out",),
    rules={"input": Rows(alignment=16), "out": Rows(), **PACKED_RULES},
    infer=_infer,
    choose=_choose,
    reference=_reference,
    variants=lambda gpu: choice.variants(LAYER_FORMATS, gpu),
    token_axes={"input": ROW_A_TOKEN},
    operands=packed_operands(""),
    public_name=LAYER_NAME,
    sample=Sample(_sample, {"M": 5, "N": 256, "K": 512}, tuple(HALF_FORMATS)),
)

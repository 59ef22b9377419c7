"""The launches of `moe`: [round x], [sort], the gate and up products, [round], the down products, combine."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from nvkern.core.formats import HALF_TYPES, DType, ceil_div, round_up
from nvkern.core.plan import Arguments, Shortlist
from nvkern.gemm import grouped
from nvkern.gemm.arrays import Matrix, Operand, Scales, Vector
from nvkern.gemm.passes import Passes
from nvkern.gemm.product import ELEMENTS, Format, Gate, Groups, Ids, Product
from nvkern.interop.view import Layout
from nvkern.ops.moe import groups
from nvkern.ops.moe.groups import MAX_GROUPS, TABLE
from nvkern.ops.quant import tokens
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.params import Address, Scalar
from nvkern.runtime.sources import Variant, variant
from nvkern.weights import products
from nvkern.weights.description import OPTIONS, STRIP_ROWS, Description

SORT_KERNEL = variant("moe/sort.cu", "sort_slots")
COMBINE_THREADS, MOST_SLOTS = 128, (8, 16)  # as in moe/combine.cu
# The scratch. All but the last have a row for each slot.
HIDDEN = "hidden"  # the activation's results
RESULTS = "results"  # the experts' results; before them, the sorted tokens
ROWS, SOURCES, SORTED_SCALES = "rows", "sources", "sorted.scales"
STACK_OPTIONS = [name for name in OPTIONS if name != "has_order"]


class Stack(NamedTuple):
    """`gate_up` or `down`."""

    name: str
    layout: Layout
    packed: Description | None
    bias: Layout | None

    @staticmethod
    def of(a: Arguments, name: str) -> "Stack":
        own = Arguments(**{option: getattr(a, f"{name}_{option}") for option in STACK_OPTIONS}, has_order=False)
        packed = None if own.format is None else Description.of_options(own)
        return Stack(name, getattr(a, name), packed, getattr(a, f"{name}_bias"))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packed.shape if self.packed else self.layout.shape


class _Tokens(NamedTuple):
    """A product's `a` and `scale_m`, and the launch that rounds them to FP8, with its scratch."""

    operand: Operand
    row_scales: Vector | None = None
    launch: Launch | None = None
    scratch: dict[str, Layout] = {}  # noqa: RUF012

    @staticmethod
    def of(a: Arguments, array: str, layout: Layout, stack: Stack, gpu: Gpu) -> "_Tokens":
        if not (a.fp8_activations and stack.packed):
            return _Tokens(Operand.of(array, layout))
        made = tokens.rounded_tokens(array, layout, gpu, by_row=not stack.packed.kind.has_blocks)
        return _Tokens(made.operand, made.row_scales, made.launch, made.scratch)

    def add_to(self, passes: Passes) -> None:
        if self.launch:
            passes.add(self.launch)
        passes.scratch |= self.scratch


def _product(
    a: Arguments, stack: Stack, rows: _Tokens, out: Matrix, ids: Ids | None, sources: Address | None, **more: Any
) -> Product:
    (count, n, k), packed, bias = stack.shape, stack.packed, None
    if packed is None:
        element, apart, scales_bytes = ELEMENTS[a.x.dtype], groups.rows_apart(stack.layout), 0
        b = products.Weights(Format(element, element), groups.stack_operand(stack.name, stack.layout), None)
    else:
        places, apart = products.Places.of(stack.name, packed), STRIP_ROWS * packed.matrix_strips
        b = products.as_fp8(packed, places) if a.fp8_activations else products.decoded(packed, a.x.dtype, places)
        scales_bytes = packed.matrix_strips * packed.record_strides[0] if b.operand.scales else 0
    bias_bytes = stack.bias.strides[0] * stack.bias.dtype.itemsize if stack.bias else 0
    if stack.bias:
        dtype, alignment = stack.bias.dtype, math.gcd(stack.bias.alignment, bias_bytes)
        bias = Vector(Address(f"{stack.name}_bias"), dtype, dtype.itemsize, alignment)
    factors_bytes = apart * b.factors.stride_bytes if b.factors else 0
    return Product(
        a.expert_ids.size,
        n,
        k,
        b.format,
        rows.operand,
        b.operand,
        out,
        scale_m=rows.row_scales,
        scale_n=b.factors,
        bias=bias,
        batch_invariant=a.batch_invariant,
        groups=Groups(count, apart, scales_bytes, factors_bytes, bias_bytes, None if ids else TABLE, ids, sources),
        **more,
    )


def _combine_kernel(dtype: DType, most_slots: int) -> Variant:
    return variant("moe/combine.cu", "combine_slots", ELEMENTS[dtype], most_slots)


def _row_bytes(layout: Layout) -> int:
    return (layout.row_stride() or 0) * layout.dtype.itemsize


class _Layer:
    """What a call's plans have in common."""

    def __init__(self, a: Arguments, gpu: Gpu) -> None:
        self.a, self.gpu, self.slots, self.top_k = a, gpu, a.expert_ids.size, a.expert_ids.shape[1]
        self.gate_up, self.down = Stack.of(a, "gate_up"), Stack.of(a, "down")
        self.experts, self.width, self.inner = self.down.shape
        self.scratch = {
            HIDDEN: Layout.dense((self.slots, self.inner), a.x.dtype),
            RESULTS: Layout.dense((self.slots, self.width), a.x.dtype),
        }
        self.x = _Tokens.of(a, "x", a.x, self.gate_up, gpu)
        self.hidden = _Tokens.of(a, HIDDEN, self.scratch[HIDDEN], self.down, gpu)
        self.sorted_x = self._sorted_tokens()

    def _sorted_tokens(self) -> _Tokens:
        if not self.x.launch:
            return _Tokens(Operand.of(RESULTS, self.scratch[RESULTS]))
        blocks = 1 if self.x.row_scales else ceil_div(self.width, 128)
        scales = Layout.dense((blocks, round_up(self.slots, tokens.LINE_SCALES)), DType.FP32)
        by_block = None if self.x.row_scales else Scales.fp32(SORTED_SCALES, self.width, 1, scales.shape[1])
        by_row = self.x.row_scales and Vector(Address(SORTED_SCALES), DType.FP32, 4, 16)
        return _Tokens(Operand(Address(RESULTS), self.width, by_block), by_row, None, {SORTED_SCALES: scales})

    def products(self, scans: bool, gathers: bool = False) -> tuple[Product, Product]:
        """A product may read its weights, and its table or ids, early if neither comes from the launch just before."""
        a, hidden, results = self.a, *(Matrix.of(name, self.scratch[name]) for name in (HIDDEN, RESULTS))

        def ids(repeats: int) -> Ids | None:
            return Ids(Address("expert_ids"), a.expert_ids.dtype, a.first_expert, repeats) if scans else None

        x, gate = self.x if scans or gathers else self.sorted_x, Gate(a.activation, self.inner, Scalar("clamp_limit"))
        sources, is_early = Address(SOURCES) if gathers else None, scans and a.fp8_activations
        return (
            _product(a, self.gate_up, x, hidden, ids(self.top_k), sources, gate=gate, constant_b=is_early),
            _product(a, self.down, self.hidden, results, ids(1), None, constant_b=True),
        )

    def passes(self, choice: grouped.Choice) -> Passes:
        passes, (first, second) = Passes(scratch=dict(self.scratch)), self.products(choice.scans, choice.gathers)
        self.x.add_to(passes)
        if not choice.scans:
            passes.scratch |= {ROWS: Layout.dense((self.slots,), DType.INT32), **self.sorted_x.scratch}
            passes.scratch |= {SOURCES: passes.scratch[ROWS]} if choice.gathers else {}
            passes.add(self._sort(groups.add_table(passes, choice, self.slots, self.experts), choice.gathers))
        passes.add(choice.launch(first, self.gpu))
        self.hidden.add_to(passes)
        passes.add(choice.launch(second, self.gpu))
        passes.add(self._combine(is_sorted=not choice.scans))
        return passes

    @property
    def _ids(self) -> dict[str, Any]:
        """The kernels' `SlotIds`."""
        has_64_bits = int(self.a.expert_ids.dtype is DType.INT64)
        return dict(data=Address("expert_ids"), has_64_bits=has_64_bits, first=self.a.first_expert, count=self.experts)

    def _sort(self, table: dict[str, Any], gathers: bool) -> Launch:
        source, vectors = self.x.operand, self.sorted_x.operand.stride_bytes // 16
        block_slots = max(ceil_div(self.slots, max(self.gpu.sms - 1, 1)), MAX_GROUPS * gathers)
        params = {
            "ids": self._ids,
            "table": table,
            "rows": Address(ROWS),
            "sources": Address(SOURCES) if gathers else None,
            "x": source.data,
            "stride_bytes": source.stride_bytes,
            "sorted": Address(RESULTS),
            "vectors": vectors,
            "top_k": self.top_k,
            "slots": self.slots,
            "block_slots": block_slots,
        }
        if scales := source.scales or self.x.row_scales:
            count, stride = self.sorted_x.scratch[SORTED_SCALES].shape
            params |= {"scales": scales.data, "scale_count": count}
            params |= {"scale_stride": source.scales.word_stride // 4 if source.scales else 0}
            params |= {"sorted_scales": Address(SORTED_SCALES), "sorted_scale_stride": stride}
        threads = round_up(min(max(self.experts, 0 if gathers else vectors, self.slots), MAX_GROUPS), 32)
        return Launch(SORT_KERNEL, (ceil_div(self.slots, block_slots) + 1, 1, 1), threads, params)

    def _combine(self, is_sorted: bool) -> Launch:
        a, row_blocks = self.a, ceil_div(self.width // 8, COMBINE_THREADS)
        params = {
            "ids": {"data": Address(ROWS), "count": self.slots} if is_sorted else self._ids,
            "results": Address(RESULTS),
            "is_sorted": int(is_sorted),
            "has_fp32_weights": int(a.expert_weights.dtype is DType.FP32),
            "top_k": self.top_k,
            "vectors": self.width // 8,
            "row_blocks": row_blocks,
        }
        for member, array in {"weights": "expert_weights", "addend": "addend", "out": "out"}.items():
            if layout := getattr(a, array):
                params |= {member: Address(array), f"{member}_stride_bytes": _row_bytes(layout)}
        kernel = _combine_kernel(a.x.dtype, next(most for most in MOST_SLOTS if most >= self.top_k))
        return Launch(kernel, (a.x.shape[0] * row_blocks, 1, 1), COMBINE_THREADS, params)


def choose(a: Arguments, gpu: Gpu) -> Shortlist:
    layer = _Layer(a, gpu)
    return groups.plans(layer.products(scans=False), gpu, layer.passes, may_scan=True)


def variants(formats: list[Format], gpu: Gpu) -> Iterator[Variant]:
    yield SORT_KERNEL
    yield from (_combine_kernel(dtype, most) for dtype in HALF_TYPES for most in MOST_SLOTS)
    for form in formats:
        if form.a == "E4m3":
            yield from tokens.variants(by_row=form.scale == "NoScale")
    for gated in True, False:
        yield from grouped.variants(formats, gpu, gated, of_layer=True)

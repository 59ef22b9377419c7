"""A packed weight as a tensor, so that a layer can show it as a parameter."""

import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch.utils._pytree import tree_map_only

from nvkern.core import checks
from nvkern.core.dispatch import call
from nvkern.core.formats import DType
from nvkern.migrations import PACKED_TENSOR
from nvkern.torch.checkpoints.plain import ROWS, Plain
from nvkern.torch.entries import FLOAT_TYPES, Entries, entries_of, on_meta, plain_of
from nvkern.weights.checksums import checksum, require_as_saved
from nvkern.weights.description import STRIP_ROWS, Description
from nvkern.weights.formats import format_named
from nvkern.weights.packed import PackedWeight
from nvkern.weights.packing import UNPACK_WEIGHT, unpack_options

aten = torch.ops.aten
_VIEWS = {aten.t, aten.transpose, aten.permute, aten.expand, aten.view, aten._unsafe_view, aten.unsqueeze}
_VIEWS |= {aten.squeeze, aten.slice, aten.select}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.linear, aten.matmul, aten.einsum}
# There is no general fallback, under which DTensor or FSDP would make a dense copy in silence. The sums are what DoRA
# and transformers' resize_token_embeddings need.
_READS = {*_PRODUCTS, aten.add, aten.sub, aten.mean}
_FACTORIES = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.new_empty, aten.new_zeros, aten.new_ones}


class Form(NamedTuple):
    """All of a `PackedTensor` but its bytes."""

    own: Description
    dtype: torch.dtype
    is_loaded: bool = True
    whole: Description | None = None  # of the buffer, if that has the rows of other weights too
    first_row: int = 0
    views: tuple = ()  # the calls that lead from the weight to this view of it


class PackedTensor(torch.Tensor):
    """A read-only `[N, K]` or `[E, N, K]` tensor over a `PackedWeight`'s memory, in a model's dtype.

    A product with it dequantises it first. Writes, and most other functions, raise a `RuntimeError`.
    """

    packed: torch.Tensor
    form: Form
    options: tuple  # those that describe `packed` to an op; empty until it has values
    is_joined: bool
    start: int  # its rows in `packed` are these
    stop: int
    _is_hf_initialized = True  # or transformers would fill it with random values
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, source: Any, requires_grad: bool = False) -> "PackedTensor":
        """From a `PackedWeight` of torch tensors, which gives bf16, or another `PackedTensor`. Neither is copied."""
        if isinstance(source, dict):
            source = _restored(source)
        if isinstance(source, PackedTensor):
            made = cls.over(source.packed, source.form)
        elif isinstance(source, PackedWeight) and isinstance(source._buffer, torch.Tensor):
            made = cls.of(source, torch.bfloat16)
        else:
            raise TypeError(f"nvkern's layers take a PackedWeight of torch tensors, not this {type(source).__name__}")
        made._is_param = True
        return made.requires_grad_(requires_grad)

    def __init__(self, source: Any, requires_grad: bool = False) -> None:
        pass

    @classmethod
    def over(cls, packed: torch.Tensor, form: Form) -> "PackedTensor":
        shape, layout = form.own.shape, {}
        if form.views:
            view = _viewed(torch.empty(shape, device="meta"), form.views)
            shape, layout = view.shape, {"strides": view.stride(), "storage_offset": view.storage_offset()}
        made = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=form.dtype, device=packed.device, **layout)
        made.become(packed, form)
        return made

    @classmethod
    def blank(cls, description: Description, dtype: torch.dtype, device: Any) -> "PackedTensor":
        packed = torch.empty(description.buffer.shape, dtype=torch.uint8, device=device)
        return cls.over(packed, Form(description, dtype, is_loaded=False))

    @classmethod
    def of(cls, weight: PackedWeight, dtype: torch.dtype) -> "PackedTensor":
        return cls.over(weight._buffer, Form(weight._description, dtype))

    def become(self, packed: torch.Tensor, form: Form) -> None:
        """The shape, the dtype and the device must stay."""
        self.packed, self.form, self.is_joined = packed, form, form.whole is not None
        self.start, self.stop = form.first_row, form.first_row + form.own.n
        # torch.compile compares this at each call, and plain tuples are compared without running Python.
        self._context = tuple(tuple(vars(each).values()) if isinstance(each, Description) else each for each in form)
        self.options = (form.whole or form.own).options if form.is_loaded else ()

    @property
    def description(self) -> Description:
        return self.form.own

    @property
    def format(self) -> str:
        return self.form.own.format

    @property
    def group_size(self) -> int | None:
        return self.form.own.group_size

    @property
    def nbytes(self) -> int:
        return self.form.own.buffer.size

    def element_size(self) -> float:
        """A fraction, since tools take a model's memory to be the sum of `numel() * element_size()`."""
        own = self.form.own
        return own.buffer.size / ((own.matrices or 1) * own.n * own.k)

    @property
    def has_values(self) -> bool:
        return self.form.is_loaded and not self.packed.is_meta

    def unpack(self) -> Plain:
        """Copies of the tensors that it was packed from."""
        own, whole, start = self.form.own, self.form.whole, self.form.first_row
        if not self.form.is_loaded:
            raise RuntimeError("the weight of nvkern's layer has no values yet; load them with load_state_dict")
        if whole is None:
            return _unpacked(self.packed, own)
        rows = _unpacked(self.packed, whole).cut(ROWS, start, start + own.n)
        # Joining repeated, for each row, a scale that the whole part had.
        data, scale, extra = (
            None if each is None else (each[0] if len(layout.shape) == 1 else each).clone()
            for each, layout in zip((rows.data, rows.scale, rows.extra), own.plain_layouts, strict=True)
        )
        return Plain(data, scale, own.format, extra, own.group_size, rows.order)

    def entries(self) -> Entries:
        """They are on the meta device if it has no values."""
        return entries_of(self.unpack()) if self.has_values else on_meta(self.form.own)

    def dequantize(self) -> torch.Tensor:
        """An ordinary tensor of its values."""
        if self.is_meta:
            return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")
        return _viewed(self.unpack().values().to(self.dtype), self.form.views)

    def write(self, values: Plain) -> None:
        """They are on its device, and go into the memory that it has if they are laid out alike."""
        new, (own, dtype, _, whole, start, _) = values.pack(), self.form
        torch.autograd.graph.increment_version(self)  # so that a backward pass which needs the old values raises
        if new._description.options != own.options or (whole and (new._description != own or own.has_order)):
            self.become(new._buffer, Form(new._description, dtype))
            return
        form = Form(new._description, dtype, True, whole, start)
        if whole:
            old = _unpacked(self.packed, whole)
            before = [old.cut(ROWS, 0, start)] if start else []
            after = [old.cut(ROWS, start + own.n, whole.n)] if start + own.n < whole.n else []
            new = Plain.join([*before, values, *after], ROWS).pack()
        with torch.inference_mode(self.packed.is_inference()):
            fence(self.packed.copy_(new._buffer))
        self.become(self.packed, form)

    def _copied(self, device: torch.device, dtype: torch.dtype) -> "PackedTensor":
        """A copy has only its own rows."""
        if device.type == "meta" or not self.has_values:
            return self.blank(self.form.own, dtype, device)
        packed = self.unpack().pack()._buffer.to(device) if self.is_joined else self.packed.to(device, copy=True)
        return self.over(fence(packed), Form(self.form.own, dtype))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        op, kwargs = func.overloadpacket, kwargs or {}
        first: Any = args[0] if args else None
        is_first = isinstance(first, cls)
        if op in _READS and not isinstance(kwargs.get("out"), cls):
            return func(*tree_map_only(cls, cls.dequantize, args), **kwargs)
        if op is aten.copy_ and not is_first:
            return first.copy_(args[1].dequantize())
        if not is_first:
            refuse(op.__name__)
        if op in (aten.detach, aten.alias) or (op in _VIEWS and func is not aten.view.dtype):
            views = (*first.form.views, *[(str(func), args[1:])] * (op in _VIEWS))
            with torch.inference_mode(first.is_inference()):  # a view is of its base's kind
                return cls.over(first.packed, first.form._replace(views=views))
        if op in _FACTORIES:
            return func(first.packed.new_empty(1, dtype=first.dtype).expand(first.shape), *args[1:], **kwargs)
        if op in (aten.clone, aten._to_copy) and first.form.views:  # a product copies an operand that it cannot walk
            return func(first.dequantize(), **kwargs)
        if op in (aten.clone, aten._to_copy) and (dtype := kwargs.get("dtype") or first.dtype).is_floating_point:
            return first._copied(torch.device(kwargs.get("device") or first.device), dtype)
        # Under inference_mode, composite functions come whole.
        if (result := func.decompose(*args, **kwargs)) is NotImplemented:
            refuse(op.__name__)
        return result

    @property
    def data(self) -> "PackedTensor":
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, PackedTensor) or value.form.views or value.shape != self.shape:
            refuse("assignment to .data")
        torch.Tensor.data.__set__(self, value)
        self.become(value.packed, value.form)

    def data_ptr(self) -> int:
        """accelerate takes weights with equal pointers to be tied. This one tells them apart, and is no address."""
        return 0 if self.is_meta else ~(self.packed.data_ptr() + self.start)

    def share_memory_(self) -> Self:
        self.packed.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.packed.is_shared()

    def numpy(self, *, force: bool = False) -> NoReturn:
        refuse("numpy")

    def tolist(self) -> NoReturn:
        refuse("tolist")

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        return ["packed"], self._context

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Any], context: tuple, size: Any, stride: Any) -> "PackedTensor":
        own, dtype, is_loaded, whole, *rest = context
        form = Form(Description(*own), dtype, is_loaded, whole and Description(*whole), *rest)
        return PackedTensor.over(inner["packed"], form)

    def _stable_hash_for_caching(self) -> str:
        return repr((self.form, self.device, self.requires_grad))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedTensor":
        """Weights that share a buffer share its copy."""
        return PackedTensor(self.over(fence(copy.deepcopy(self.packed, memo)), self.form), self.requires_grad)

    def stored(self) -> dict[str, Any]:
        """What a pickle holds: plain tensors, since the packed layout may change in any release."""
        if self.form.views:
            refuse("pickling a view")
        own, entries = self.form.own, self.entries().items() if self.has_values else ()
        # Plain `pickle` cannot open torch's floats of one byte.
        tensors = {name: each.view(torch.uint8) if each.itemsize == 1 else each for name, each in entries}
        return {
            "version": PACKED_TENSOR.version,
            "format": own.format,
            "group_size": own.group_size,
            "shape": own.shape,
            "dtype": str(self.dtype).removeprefix("torch."),
            "tensors": tensors,
            "checksum": checksum(tensors.values()),
            "place": self.packed.new_empty(1),  # which `map_location` moves
        }

    def __reduce_ex__(self, protocol: Any) -> tuple:
        """A joined weight keeps its whole buffer, since an exported program multiplies by all the rows."""
        own, whole = self.form.own, self.form.whole
        if whole is None:
            return PackedTensor, (self.stored(), self.requires_grad)
        state = self.over(self.packed, self.form._replace(own=whole, whole=None, first_row=0)).stored()
        part = {"first_row": self.form.first_row, "n": own.n, "format": own.format, "by_rows": own.by_rows}
        return PackedTensor, (state | {"part": part}, self.requires_grad)

    def __repr__(self) -> str:
        group = "" if self.group_size is None else f", group_size={self.group_size}"
        facts = f"shape={tuple(self.shape)}, format={self.format!r}{group}, dtype={self.dtype}, device='{self.device}'"
        return f"PackedTensor({facts})"


def refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} is not supported on the packed weight of an nvkern.torch.Linear or Experts. Read its values with "
        "weight.dequantize() and write them with load_state_dict, or leave the layer out with convert's filter"
    )


def fence(packed: torch.Tensor) -> torch.Tensor:
    """A product reads its weight while the preceding kernel still runs, so that kernel must not be the writer."""
    if packed.is_cuda:
        packed.new_ones(1)
    return packed


def described(format: str, group_size: int | None, shape: Sequence[int], dtype: torch.dtype) -> Description:
    """What `quantize` makes of a weight of this shape and dtype."""
    kind = format_named(format)
    if group_size is not None or kind.has_groups:
        group_size = checks.integer("group_size", 128 if group_size is None else group_size, 1)
    scale_dtype = DType(str(dtype).removeprefix("torch.")) if kind.has_groups else kind.scale_types[0]
    return Description(format, shape[0] if len(shape) == 3 else None, shape[-2], shape[-1], group_size, scale_dtype)


def _unpacked(packed: torch.Tensor, weight: Description) -> Plain:
    data, scale, extra = call(UNPACK_WEIGHT, arrays=(packed,), options=unpack_options(weight))
    order = packed[weight.offsets.order :].view(torch.int32).clone() if weight.has_order else None
    data = data.view(torch.uint8) if weight.kind.per_byte > 1 else data
    return Plain(data, scale, weight.format, extra if extra.numel() else None, weight.group_size, order)


def join(parts: Sequence[PackedTensor]) -> bool:
    """Move the weights into one buffer, as the rows of one matrix, if that costs nothing. Tells whether it did."""
    first = parts[0]

    def facts(part: PackedTensor) -> tuple:
        return dataclasses.replace(part.description, n=1, by_rows=False), part.device

    starts = [0, *itertools.accumulate(part.description.n for part in parts)]
    places = [(id(part.packed), part.form.first_row) for part in parts]
    if first.form.whole and first.form.whole.n == starts[-1] and places == [(places[0][0], at) for at in starts[:-1]]:
        return True
    if any(facts(part) != facts(first) or not part.has_values for part in parts) or len(set(places)) < len(parts):
        return False
    if any(part.description.n % max(first.description.block_rows, STRIP_ROWS) for part in parts):
        return False
    values = [part.unpack() for part in parts]
    if first.description.has_order and not all(torch.equal(each.order, values[0].order) for each in values):
        return False
    values = [Plain.join(values, ROWS)]  # which frees the parts' copies
    whole = values[0].pack()
    for part, start in zip(parts, starts, strict=False):
        part.become(whole._buffer, part.form._replace(whole=whole._description, first_row=start))
    return True


def _restored(state: dict[str, Any]) -> PackedTensor:
    if not PACKED_TENSOR.knows(version := state.get("version")):
        raise ValueError(
            f"the pickled weight has format version {version}; expected {PACKED_TENSOR.version}, so upgrade nvkern"
        )
    state = PACKED_TENSOR.upgraded(state, version)
    if part := state.get("part"):
        whole = _restored(state | {"version": PACKED_TENSOR.version, "part": None})
        own = dataclasses.replace(whole.description, n=part["n"], format=part["format"], by_rows=part["by_rows"])
        form = whole.form._replace(own=own, whole=whole.description, first_row=part["first_row"])
        return PackedTensor.over(whole.packed, form)
    tensors, dtype = state["tensors"], getattr(torch, state["dtype"])
    if not tensors or tensors[""].is_meta:
        scale_type = dtype if dtype in FLOAT_TYPES else torch.float32
        description = described(state["format"], state["group_size"], state["shape"], scale_type)
        return PackedTensor.blank(description, dtype, state["place"].device)
    require_as_saved(tensors.values(), state["checksum"])
    return PackedTensor.of(plain_of(tensors, state["format"], state["group_size"]).pack(), dtype)


def _viewed(tensor: torch.Tensor, views: tuple) -> torch.Tensor:
    for name, arguments in views:
        _, op, overload = name.split(".")
        tensor = getattr(getattr(aten, op), overload)(tensor, *arguments)
    return tensor

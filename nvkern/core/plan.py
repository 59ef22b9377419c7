"""What an op declares, and the pure half of a call: its checks and its choice of kernel. It needs no GPU."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from nvkern.core.formats import DType
from nvkern.core.sampling import Maker, by_array
from nvkern.core.token_axes import Resize
from nvkern.interop.view import Layout
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.launch import Launch
from nvkern.runtime.sources import Variant

# A call's arguments by name. An array is a `Layout` in `infer` and `choose`, and a NumPy array in `reference`.
Arguments = SimpleNamespace
SUM_ERROR = 2**-7  # of a typical result: room for sums in another order, even in FP8 tensor cores' 14 bits


@dataclass(frozen=True)
class Rows:
    """A layout that a kernel can walk: contiguous rows of the last `axes` axes, at even steps. None: one row of all."""

    axes: int | None = 1
    alignment: int = 1  # of each row, in bytes

    def fits(self, layout: Layout) -> bool:
        if self.axes is None:
            return layout.is_contiguous and (layout.size == 0 or layout.alignment % self.alignment == 0)
        return layout.rows_aligned(self.alignment, self.axes)

    def shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """Those that `out` may have, for a result of this shape."""
        return (shape,)

    def __str__(self) -> str:
        order = "contiguous" if self.axes is None else "row-major, with evenly spaced rows"
        return order + (f", and aligned to {self.alignment} bytes" if self.alignment > 1 else "")


class _EvenSteps(Rows):
    """An input that is read as a vector, whatever its shape."""

    def fits(self, layout: Layout) -> bool:
        return layout.step is not None


CONTIGUOUS = Rows(axes=None)
VECTOR = _EvenSteps()


@dataclass(frozen=True)
class Plan:
    """One way to run a call."""

    config: Mapping[str, int | str]  # tells it from the call's other plans, and names it in a tuning file
    launches: Sequence[Launch]
    scratch: Mapping[str, Layout] = field(default_factory=dict)
    pdl: bool = True  # what `pdl=None` means


@dataclass(frozen=True)
class Shortlist:
    """What `choose` gives for a call with too many legal plans to list: those worth timing, and any one by name."""

    best: Iterable[Plan]
    named: Callable[[Mapping[str, Any]], Plan | None]

    def __iter__(self) -> Iterator[Plan]:
        return iter(self.best)


def named_plan(plans: Iterable[Plan], config: Mapping[str, Any]) -> Plan | None:
    """The plan with this config, if it is legal for the call for which `choose` gave `plans`."""
    if isinstance(plans, Shortlist):
        return plans.named(config)
    return next((each for each in plans if each.config == config), None)


@dataclass(frozen=True)
class Option:
    """A value that plans depend on. One that an op gains has its default in `Op.added`."""

    type: type[bool | int | str]
    mirrors: str | None = None  # the scalar of which it only tells whether it is other than zero
    is_optional: bool = False  # whether a flag may be None, as any other option may


@dataclass(frozen=True)
class Sample:
    """A call as a user would write it, for `--op`, `--shape` and `--format`, and for `nvkern check`."""

    call: Callable[..., Any]  # takes a format and the sizes, and calls the public function on `sampling.blank` arrays
    sizes: Mapping[str, int]  # the token count first, each with a small value
    formats: tuple[str, ...] = ("bf16",)  # the default first
    usual_sizes: tuple[int, ...] | None = None  # what `nvkern bench` takes after the token count; None: 4096 for each
    tokens_repeat: bool = True  # whether a batch that repeats its first tokens also repeats their results
    # Those of the op's `variants` that one format needs, for an op with too many to warm up all.
    variants: Callable[[str, Gpu], Iterable[Variant]] | None = None


@dataclass(frozen=True, eq=False)
class Op:
    """All that is known about an op. Nothing outside its own file may look anything up by its names."""

    name: str
    arrays: tuple[str, ...]  # the first decides the framework of the results
    outputs: tuple[str, ...]
    # Makes every check and gives the outputs' layouts, dense or `padded`. It must also work on torch's symbolic sizes.
    infer: Callable[[Arguments], Sequence[Layout]]
    # Yields the candidate plans, the default first. Its arguments include `batch_invariant`, and the outputs, of which
    # some is not empty.
    choose: Callable[[Arguments, Gpu], Iterable[Plan]]
    # Gives the outputs from NumPy arrays. It works in pieces, and rounds each to its output's type.
    reference: Callable[[Arguments], Sequence[Any]]
    # Lists every kernel that a default plan may launch.
    variants: Callable[[Gpu], Iterable[Variant]]
    optional: tuple[str, ...] = ()  # the arrays that may be None
    options: Mapping[str, Option] = field(default_factory=dict)
    scalars: tuple[str, ...] = ()  # numbers that only the kernel and the reference see
    # The arrays and options that came after the op's first release, oldest first, each with the value that means what
    # the op did without it. Stored calls may lack them, and the torch schema has them last.
    added: Mapping[str, Any] = field(default_factory=dict)
    # Gives all the options, from a call that leaves some of them to be told from its arrays' layouts. `infer` still
    # meets such a call under torch.compile, where the telling waits for the real arrays.
    resolve: Callable[[Arguments], tuple[Any, ...]] | None = None
    # An input that does not fit its rule is copied first. An output is refused; its default is CONTIGUOUS.
    rules: Mapping[str, Rows] = field(default_factory=dict)
    in_place: Mapping[str, str] = field(default_factory=dict)  # output: the input that it may be
    # It only copies a weight into a layer. No gradient is expected to pass, and the source is too large to keep alive.
    loads_weights: bool = False
    # That of the packed bytes which it reads or writes. Exported programs hold such bytes, so its torch schema has it.
    layout_version: int | None = None
    # The arrays that grow with the tokens. The first with `LeadingAxes` counts them. An op on weights has none.
    token_axes: Mapping[str, Resize] = field(default_factory=dict)
    # Gives valid random values for some of a call's arrays, from all its layouts and options, and a generator. It must
    # give every array of integers, such as offsets or ids. The other arrays get `sampling.ordinary` values.
    operands: Maker = field(default_factory=by_array)
    # By how much of a typical element two right results of a call may differ, beyond one step of their type
    tolerance: Callable[[Arguments], float] = lambda a: SUM_ERROR
    public_name: str = ""  # the function or class through which users reach it; by default `name`
    aliases: tuple[str, ...] = ()  # other public names of the same
    sample: Sample | None = None  # None: another op of the same public name has it
    prepared: dict[Any, Any] = field(default_factory=dict, repr=False)  # the memo of `repeats`

    def __post_init__(self) -> None:
        object.__setattr__(self, "public_name", self.public_name or self.name)
        OPS[self.name] = self

    def __reduce__(self) -> tuple:
        """Another process has the same op, under the same name."""
        return _op_named, (self.name,)


OPS: dict[str, Op] = {}
FAMILIES: dict[Any, Any] = {}  # the memo of `ranges`


def forget_plans() -> None:
    """Check and plan every call anew."""
    FAMILIES.clear()
    for op in OPS.values():
        op.prepared.clear()


def _op_named(name: str) -> Op:
    return OPS[name]


@dataclass(frozen=True)
class Signature:
    """All of a call that its plan depends on. Its options are resolved, so two spellings of a call are equal."""

    op: Op
    arrays: tuple[Layout | None, ...]
    options: tuple[Any, ...]
    out: tuple[Layout, ...] | None = None

    def __post_init__(self) -> None:
        if self.op.resolve:
            object.__setattr__(self, "options", self.op.resolve(self.by_name()))

    def by_name(self) -> Arguments:
        return Arguments(**dict(zip((*self.op.arrays, *self.op.options), self.arrays + self.options, strict=True)))

    @property
    def tolerance(self) -> float:
        return self.op.tolerance(self.by_name())


@dataclass(frozen=True)
class Checked:
    """A legal call, as its kernel will see it."""

    arguments: Arguments
    outputs: tuple[Layout, ...]
    copied: tuple[int, ...]  # the arrays that have to be made contiguous first, by position

    @property
    def is_empty(self) -> bool:
        return all(output.size == 0 for output in self.outputs)


def batch_invariant() -> bool:
    """Whether a token's bits must not depend on its batch. `choose` then offers only plans that all give the same."""
    value = os.environ.get("NVKERN_BATCH_INVARIANT", "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"NVKERN_BATCH_INVARIANT is {value!r}; expected 1 or 0")
    return value in ("1", "true", "yes", "on")


def check(signature: Signature) -> Checked:
    op, arguments = signature.op, signature.by_name()
    copied = []
    for position, (name, layout) in enumerate(zip(op.arrays, signature.arrays, strict=True)):
        if layout is None:
            if name not in op.optional:
                raise TypeError(f"{name} is None; expected an array")
        elif name in op.rules and not op.rules[name].fits(layout):
            copied.append(position)
            setattr(arguments, name, Layout.dense(layout.shape, layout.dtype))
        elif layout.size != 0 and layout.alignment % layout.dtype.itemsize:
            raise ValueError(f"{name} is not aligned to its {layout.dtype.itemsize}-byte elements; copy it")
    outputs = tuple(op.infer(arguments))
    if signature.out is not None:
        outputs = tuple(_check_out(op, *each) for each in zip(op.outputs, signature.out, outputs, strict=True))
    vars(arguments).update(zip(op.outputs, outputs, strict=True), batch_invariant=batch_invariant())
    return Checked(arguments, outputs, tuple(copied))


def _check_out(op: Op, name: str, given: Layout, expected: Layout) -> Layout:
    label = "out" if len(op.outputs) == 1 else f"out[{op.outputs.index(name)}]"
    if given.dtype is DType.UINT8 and expected.dtype in (DType.FP4, DType.E8M0):
        given = dataclasses.replace(given, dtype=expected.dtype)
    rule = op.rules.get(name, CONTIGUOUS)
    if given.shape not in rule.shapes(expected.shape) or given.dtype is not expected.dtype:
        shapes = " or ".join(map(str, rule.shapes(expected.shape)))
        raise ValueError(f"{label} is {given.dtype} {given.shape}; expected {expected.dtype} {shapes}")
    if not rule.fits(given) or (given.size != 0 and given.alignment % given.dtype.itemsize):
        raise ValueError(f"{label} has strides {given.strides} and {given.alignment}-byte alignment; it must be {rule}")
    return given

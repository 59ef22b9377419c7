"""A kernel's one parameter, `struct Params`. Its layout is read from the CUDA source, so it is written only there."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nvkern.core.formats import round_up
from nvkern.runtime import sources
from nvkern.runtime.errors import Error


@dataclass(frozen=True)
class Address:
    """The address of the call's array, output or scratch of this name; null for one that is absent."""

    array: str
    offset_bytes: int = 0

    def __add__(self, offset_bytes: int) -> "Address":
        return Address(self.array, self.offset_bytes + offset_bytes)


@dataclass(frozen=True)
class Scalar:
    """The call's run-time scalar of this name."""

    name: str


@dataclass(frozen=True)
class WithPdl:
    """An integer that is zero in a launch without PDL."""

    value: int


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor of a row-major matrix, moved in boxes. What lies outside it reads as zero and is not written."""

    data: Address
    itemsize: int
    shape: tuple[int, int]
    stride_bytes: int
    box: tuple[int, int]
    swizzled: bool  # over a box's row, of 64 or 128 bytes
    # With a run, the matrix takes that many rows from `data` and from `apart` rows further, in turn. A box has whole
    # turns, and its place counts them.
    run: int = 0
    apart: int = 0
    ragged: bool = False  # for ptx/tma.cuh's tma_store_rows


@dataclass(frozen=True)
class Field:
    path: tuple[str, ...]
    offset: int
    code: str  # in the notation of the struct module


TENSOR_MAP_CODE = "128s"
_POINTER = ("Q", 8)
_PRIMITIVES = {"int": ("i", 4), "u32": ("I", 4), "i64": ("q", 8), "float": ("f", 4)}
_PRIMITIVES["TensorMap"] = (TENSOR_MAP_CODE, 128)
_DECLARATION = re.compile(r"(?:const\s+)?(\w+\*?)\s+(\w+(?:,\s*\w+)*)")


@functools.cache
def fields(file: str) -> tuple[tuple[Field, ...], int]:
    """The fields of the file's `Params`, with nested structs flattened, and its size.

    A member is a pointer, an int, u32, i64, float or TensorMap, or a struct of these. There are no arrays.
    """
    source = sources.read(file)
    text = re.sub(r"//.*", "", "\n".join([source, *sources.includes(source).values()]))
    bodies = dict(re.findall(r"^struct (\w+) \{([^{}]*)\};", text, re.MULTILINE))
    try:
        members, size, _ = _lay_out("Params", bodies)
    except ValueError as error:
        raise Error(f"the host cannot read the Params of {file}: {error}") from None
    return tuple(members), size


def _lay_out(kind: str, bodies: Mapping[str, str]) -> tuple[list[Field], int, int]:
    if kind.endswith("*") or kind in _PRIMITIVES:
        code, size = _PRIMITIVES.get(kind, _POINTER)
        return [Field((), 0, code)], size, size
    if kind not in bodies:
        raise ValueError(f"{kind} is not a pointer, {', '.join(_PRIMITIVES)} or a struct of nothing but these")
    members: list[Field] = []
    size, alignment = 0, 1
    for declaration in filter(None, map(str.strip, bodies[kind].split(";"))):
        if not (match := _DECLARATION.fullmatch(declaration)):
            raise ValueError(f"{kind} has `{declaration}`; expected `type name, name` or `type* name`")
        inner, inner_size, inner_alignment = _lay_out(match[1], bodies)
        for name in re.findall(r"\w+", match[2]):
            start = round_up(size, inner_alignment)
            members += [Field((name, *field.path), start + field.offset, field.code) for field in inner]
            size, alignment = start + inner_size, max(alignment, inner_alignment)
    return members, round_up(size, alignment), alignment


def assertions(file: str) -> str:
    """Source for the end of the file. It compiles only if the compiler lays `Params` out as `fields` says."""
    members, size = fields(file)
    kinds = {code: kind for kind, (code, _) in _PRIMITIVES.items()} | {_POINTER[0]: "void*"}
    lines = [f"ASSERT_MEMBER({'.'.join(each.path)}, {kinds[each.code]}, {each.offset});" for each in members]
    return "\n".join(["", '#include "assert_params.cuh"', *lines, f"ASSERT_SIZE({size});", ""])


def _flatten(values: Mapping[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def assign(file: str, values: Mapping[str, Any], pdl: bool = False) -> list[tuple[Field, Any]]:
    """Pair each of `values`, which nest as the structs do, with its field. A field that is left out is zero."""
    by_path = {field.path: field for field in fields(file)[0]}
    pairs = [(by_path[path], value) for path, value in _flatten(values) if value is not None]
    pairs = [(field, value.value * pdl if isinstance(value, WithPdl) else value) for field, value in pairs]
    for field, value in pairs:
        if field.code == "i" and isinstance(value, int) and not -(2**31) <= value < 2**31:
            # A nested struct describes one array.
            arrays = (a.array for f, a in pairs if isinstance(a, Address) and f.path[:-1] == field.path[:-1] != ())
            subject = "'s ".join([*itertools.islice(arrays, 1), field.path[-1]])
            raise ValueError(f"{subject} is {value}; the kernel takes at most 2^31 - 1")
    return sorted(pairs, key=lambda pair: pair[0].offset)

"""The calls file: a program's distinct calls, one JSON object a line. docs/files.md describes the format."""

import atexit
import contextlib
import functools
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvkern import migrations
from nvkern.core import plan
from nvkern.core.formats import DType
from nvkern.core.plan import OPS, Signature
from nvkern.interop.view import MAX_ALIGNMENT, Layout, View, row_major_strides
from nvkern.runtime import files
from nvkern.runtime.gpu import TYPICAL, Gpu, describe
from nvkern.runtime.journal import Journal

log = logging.getLogger("nvkern")

_LINE_START = '{"version": '
_MOST_AXES = 64  # NumPy's limit
_LARGEST = 2**63 - 1


@dataclass(frozen=True)
class Call:
    signature: Signature
    pdl: bool | None
    gpu: Gpu | None  # None: it ran on host arrays, or was typed


def _encode_layout(layout: Layout) -> dict[str, Any]:
    encoded: dict[str, Any] = {"dtype": layout.dtype, "shape": layout.shape}
    if layout.strides != row_major_strides(layout.shape):
        encoded["strides"] = layout.strides
    if layout.alignment != MAX_ALIGNMENT:
        encoded["alignment"] = layout.alignment
    return encoded


def encode_gpu(gpu: Gpu) -> dict[str, Any]:
    return {"name": gpu.name, "arch": gpu.arch, "sms": gpu.sms, "shared_bytes": gpu.shared_bytes}


def encode(call: Call) -> dict[str, Any]:
    """An option that the op gained is left out at its default, so a call's line stays the same across releases."""
    signature, op, gpu = call.signature, call.signature.op, call.gpu
    arrays = zip(op.arrays, signature.arrays, strict=True)
    options = zip(op.options, signature.options, strict=True)
    encoded = {
        "op": op.name,
        "arrays": {name: _encode_layout(layout) for name, layout in arrays if layout},
        "options": {name: value for name, value in options if (name, value) not in op.added.items()},
        "out": signature.out and [_encode_layout(layout) for layout in signature.out],
        "pdl": call.pdl,
        "gpu": gpu and encode_gpu(gpu),
    }
    return {name: value for name, value in encoded.items() if value is not None}


def wrong(name: str, value: Any, expected: str) -> ValueError:
    return ValueError(f"{name} is {json.dumps(value)[:60]}; expected {expected}")


def members(name: str, value: Any, required: Sequence[str], optional: Sequence[str] = ()) -> Mapping[str, Any]:
    """A JSON object with these members. A misspelt one is refused, since leaving it out would mean another call."""
    if not isinstance(value, dict):
        raise wrong(name, value, "an object")
    if unknown := [member for member in value if member not in (*required, *optional)]:
        known = ", ".join([*required, *optional]) or "none"
        raise ValueError(f"{name} has the unknown member {json.dumps(unknown[0])[:60]}; expected {known}")
    if missing := [member for member in required if member not in value]:
        raise ValueError(f'{name} lacks the member "{missing[0]}"')
    return value


def version_of(document: Any, format: migrations.Format) -> int:
    if not isinstance(document, dict):
        raise wrong("the content", document, 'an object with a "version"')
    if not format.knows(found := document.get("version")):
        newer = type(found) is int and found > format.version
        raise wrong("version", found, f"{format.version}" + (", so upgrade nvkern to read it" if newer else ""))
    return found


def _integer(name: str, value: Any, least: int, most: int = _LARGEST) -> int:
    if type(value) is not int or not least <= value <= most:
        raise wrong(name, value, f"a whole number from {least} to {most}")
    return value


def integers(name: str, value: Any, least: int) -> tuple[int, ...]:
    if not isinstance(value, list) or len(value) > _MOST_AXES:
        raise wrong(name, value, f"a list of up to {_MOST_AXES} whole numbers")
    return tuple(_integer(f"{name}[{axis}]", each, least) for axis, each in enumerate(value))


def optional_flag(name: str, value: Any) -> bool | None:
    if value is not None and not isinstance(value, bool):
        raise wrong(name, value, "true, false or null")
    return value


def _decode_layout(name: str, value: Any) -> Layout:
    value = members(name, value, ("dtype", "shape"), ("strides", "alignment"))
    if value["dtype"] not in list(DType):
        raise wrong(f"{name}.dtype", value["dtype"], "a type's name in torch, such as bfloat16 or float8_e4m3fn")
    shape = integers(f"{name}.shape", value["shape"], 0)
    strides = integers(f"{name}.strides", value.get("strides", list(row_major_strides(shape))), -_LARGEST)
    if len(strides) != len(shape):
        raise wrong(f"{name}.strides", strides, f"one for each axis of {list(shape)}")
    alignment = _integer(f"{name}.alignment", value.get("alignment", MAX_ALIGNMENT), 1)
    return View.of(alignment, shape, strides, DType(value["dtype"]), 0).layout


def _decode_option(name: str, value: Any, option: plan.Option) -> Any:
    kind = option.type
    if type(value) is not kind and not (value is None and (kind is not bool or option.is_optional)):
        raise wrong(name, value, {bool: "true or false", int: "a whole number", str: "a string"}[kind])
    return value


def decode_gpu(value: Any) -> Gpu:
    value = members("gpu", value, ("name", "arch", "sms", "shared_bytes"))
    if not isinstance(value["name"], str) or not value["name"].isprintable():
        raise wrong("gpu.name", value["name"], "a string of printable characters")
    sms = _integer("gpu.sms", value["sms"], 1, 2**16)
    shared_bytes = _integer("gpu.shared_bytes", value["shared_bytes"], TYPICAL["sm_89"].shared_bytes, 2**24)
    arch = re.fullmatch(r"sm_([89]|[1-9][0-9])([0-9])a?", str(value["arch"]))
    if not arch or (gpu := describe(value["name"], int(arch[1]), int(arch[2]), sms, shared_bytes)).arch != arch[0]:
        raise wrong("gpu.arch", value["arch"], "what nvkern compiles for, such as sm_80, sm_89, sm_90a or sm_100")
    return gpu


def decode(value: Any) -> Call:
    """The call, if it is a legal one. Raises `ValueError` otherwise."""
    value = members("the call", value, ("op", "arrays"), ("options", "out", "pdl", "gpu"))
    if value["op"] not in list(OPS):
        raise wrong("op", value["op"], f"one of {', '.join(sorted(OPS))}")
    op = OPS[value["op"]]
    arrays = members("arrays", value["arrays"], [name for name in op.arrays if name not in op.optional], op.optional)
    gained = [name for name in op.options if name in op.added]
    options = members("options", value.get("options", {}), [name for name in op.options if name not in gained], gained)
    out = value.get("out")
    if out is not None and (not isinstance(out, list) or len(out) != len(op.outputs)):
        raise wrong("out", out, f"a list of {len(op.outputs)} arrays")
    present = [name for name in op.arrays if arrays.get(name) is not None or name not in op.optional]
    signature = Signature(
        op,
        tuple(_decode_layout(name, arrays[name]) if name in present else None for name in op.arrays),
        tuple(
            _decode_option(name, options[name], option) if name in options else op.added[name]
            for name, option in op.options.items()
        ),
        tuple(_decode_layout(f"out[{position}]", each) for position, each in enumerate(out)) if out else None,
    )
    gpu = None if value.get("gpu") is None else decode_gpu(value["gpu"])
    try:
        plan.check(signature)
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:  # options that no public call gives
        raise wrong("options", options, f"what a call of {op.name} records") from error
    return Call(signature, optional_flag("pdl", value.get("pdl")), gpu)


def read_text(path: Path, content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: the text is not UTF-8; save the file as UTF-8") from None


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the member {json.dumps(name)[:60]} is repeated; join its values, or keep one")
    return found


def parse_json(text: str) -> Any:
    """`json.loads` would keep only the last of two members of one name, as a merge of two files may leave them."""
    return json.loads(text, object_pairs_hook=_distinct)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers. Files that were joined may each lack an end, or have a mark."""
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        for part in re.split(f"(?={re.escape(_LINE_START)})", line):
            if part := part.replace("\ufeff", "").strip():
                yield number, part


def _is_cut_short(line: str) -> bool:
    """Whether it is the start of a recorded line, as a writer leaves it that is killed or finds the disk full."""
    return _LINE_START.startswith(line[: len(_LINE_START)]) and line.count("{") > line.count("}")


def read(path: Path) -> list[Call]:
    """The file's distinct calls, in order. A `ValueError` names the first whole line that is not a legal call."""
    content = path.read_bytes()
    text = read_text(path, content)
    _check_head(path, content)
    found: dict[Call, None] = {}
    for number, line in _lines(text):
        try:
            document = parse_json(line)
            version = version_of(document, migrations.CALL)
            del document["version"]
            found[decode(migrations.CALL.upgraded(document, version))] = None
        except json.JSONDecodeError as error:
            if not _is_cut_short(line):
                cause = f"{error.msg} at column {error.colno}"
                raise ValueError(f"{path}, line {number}: {cause}; expected one JSON object a line") from None
            log.warning("%s, line %d: skipping a call that was cut short; record again if it is needed", path, number)
        except (RecursionError, ValueError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return list(found)


def _check_head(path: Path, head: bytes) -> None:
    """Refuses a file of another kind. The first whole line of a calls file has these members, in any version."""
    for number, line in _lines(head.decode(errors="replace")):
        if line.startswith("{") and all(f'"{member}"' in line for member in ("version", "op", "arrays")):
            if '"entries"' not in line:  # as a tuning file on one line has
                return
        elif _is_cut_short(line):
            continue
        raise ValueError(f"{path}, line {number}: this is no calls file; expected one call a line, as JSON")


_journals: dict[Path, Journal] = {}
_warned: set[str | None] = set()


def _journal(path: Path) -> Journal:
    if path not in _journals:
        fixed = path.absolute()  # the program may change its folder
        if (tuning := files.tuning_path()) and os.path.realpath(tuning) == os.path.realpath(fixed):
            raise ValueError(f"{path} is the tuning file; name another, such as calls.jsonl")
        _journals.setdefault(path, Journal(fixed, functools.partial(_check_head, fixed)))
    return _journals[path]


def is_recording() -> bool:
    """Also if the variable has a value that `record` will warn of."""
    try:
        return files.named_by("NVKERN_RECORD") is not None
    except ValueError:
        return True


def record(call: Call) -> None:
    """Add the call to the file that NVKERN_RECORD names, unless some process has. A fault never fails the call."""
    try:
        if path := files.named_by("NVKERN_RECORD"):
            journal = _journal(path)
            journal.add(json.dumps({"version": migrations.CALL.version, **encode(call)}).encode())
            journal.write()
    except (OSError, ValueError) as error:
        if (name := os.environ.get("NVKERN_RECORD")) not in _warned:
            _warned.add(name)
            log.warning("NVKERN_RECORD: calls are not being recorded: %s", error)


@atexit.register
def _write_lost_calls() -> None:
    """A repeated call never reaches `record`, so nothing else would make up for a file that was deleted since."""
    for journal in list(_journals.values()):
        with contextlib.suppress(OSError, ValueError):
            if journal.path.parent.is_dir():  # a temporary folder stays deleted
                journal.write()

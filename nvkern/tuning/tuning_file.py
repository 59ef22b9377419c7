"""The tuning file: the plans that `nvkern tune` measured to be best. docs/files.md describes the format.

An entry only names a plan, and serves while its op finds that plan legal for the call at hand. So it outlasts changes
to the kernels, and no file can cause an illegal launch. A fault of the file never fails a call.
"""

import dataclasses
import functools
import json
import logging
import os
import shutil
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nvkern import migrations
from nvkern.core import plan
from nvkern.core.plan import Checked, Op, Plan, Signature
from nvkern.runtime import files
from nvkern.runtime.gpu import Gpu
from nvkern.tuning import calls, tokens
from nvkern.tuning.calls import Call

log = logging.getLogger("nvkern")

LOCK_WAIT_S = 10.0


@dataclass(frozen=True)
class Entry:
    call: Call  # the one that was timed, with its GPU
    config: Mapping[str, Any] | None  # None: that of the default plan at each token count
    pdl: bool | None  # what `pdl=None` means; None: as the plan says
    default_us: float | None = None
    tuned_us: float | None = None


class KernelPlace(NamedTuple):
    """What the entry of a user's kernel is for."""

    kernel: str
    source: str  # a digest: two projects may give their kernels one name
    key: str | int
    gpu: Gpu


@dataclass(frozen=True)
class KernelEntry:
    place: KernelPlace
    launch: str  # the user's name for the winner. The launch itself always comes from the program
    default_us: float
    tuned_us: float


def path() -> Path:
    """For the commands that need a file."""
    if (file := files.tuning_path()) is None:
        cause = "NVKERN_TUNING" if files.cache_folder() else "NVKERN_CACHE_DIR"
        raise ValueError(f"{cause} switches tuning off; name a file in NVKERN_TUNING")
    return file


def token_range(count: int) -> tuple[int, int]:
    """The first and last token count that share an entry with this one: 1, 2, 3 to 4, 5 to 8 and so on."""
    last = 1 << max(count - 1, 0).bit_length()
    return last // 2 + 1, last


def key_of(signature: Signature) -> Hashable:
    """What calls that share an entry have in common: all but strides, alignment, `out` and the exact token count."""
    typical = tokens.resized(dataclasses.replace(signature, out=None), token_range(tokens.count(signature))[1])
    return typical.op.name, typical.options, *(each and (each.dtype, each.shape) for each in typical.arrays)


def _encode(entry: Entry | KernelEntry) -> dict[str, Any]:
    if isinstance(entry, KernelEntry):
        place = entry.place._asdict() | {"gpu": calls.encode_gpu(entry.place.gpu)}
        return place | {"launch": entry.launch, "default_us": entry.default_us, "tuned_us": entry.tuned_us}
    return {
        "call": calls.encode(entry.call),
        "tokens": token_range(tokens.count(entry.call.signature)),
        "config": None if entry.config is None else dict(entry.config),
        "pdl": entry.pdl,
        "default_us": entry.default_us,
        "tuned_us": entry.tuned_us,
    }


def _decode(value: Any) -> Entry:
    value = calls.members("it", value, ("call", "tokens"), ("config", "pdl", "default_us", "tuned_us"))
    call = calls.decode(value["call"])
    if call.gpu is None:
        raise ValueError('the call lacks the member "gpu"')
    if calls.integers("tokens", value["tokens"], 1) != (expected := token_range(tokens.count(call.signature))):
        raise calls.wrong("tokens", value["tokens"], f"{list(expected)}, the range that holds the call's token count")
    config = value.get("config")
    if config is not None and not (isinstance(config, dict) and {*map(type, config.values())} <= {int, str}):
        raise calls.wrong("config", config, "an object of whole numbers and strings, or null")
    times = [value.get(name) if type(value.get(name)) in (int, float) else None for name in ("default_us", "tuned_us")]
    return Entry(call, config, calls.optional_flag("pdl", value.get("pdl")), *times)


def _is_kernels(value: Any) -> bool:
    return isinstance(value, dict) and "kernel" in value


def _decode_kernels(value: Any) -> tuple[KernelPlace, str]:
    value = calls.members("it", value, (*KernelPlace._fields, "launch"), ("default_us", "tuned_us"))
    for name in "kernel", "source", "key", "launch":
        if not (type(value[name]) is str or (name == "key" and type(value[name]) is int)):
            raise calls.wrong(name, value[name], "a string" + " or a whole number" * (name == "key"))
    return KernelPlace(value["kernel"], value["source"], value["key"], calls.decode_gpu(value["gpu"])), value["launch"]


def _parse(file: Path, content: bytes) -> list[Any]:
    """The entries as JSON values of the newest version. An empty file has none."""
    if not (text := calls.read_text(file, content)).strip():
        return []
    try:
        document = calls.parse_json(text)
        version = calls.version_of(document, migrations.TUNING_ENTRY)
        entries = calls.members("the content", document, ("version", "entries"))["entries"]
        if not isinstance(entries, list):
            raise calls.wrong("entries", entries, "a list")
    except json.JSONDecodeError as error:
        raise ValueError(f"{file}, line {error.lineno}: {error.msg} at column {error.colno}") from None
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from None
    return [migrations.TUNING_ENTRY.upgraded(each, version) for each in entries]


def _op_named_by(value: Any) -> Op | None:
    call = value.get("call") if isinstance(value, dict) else None
    return plan.OPS.get(str(call.get("op"))) if isinstance(call, dict) else None


def _offered(entry: Entry, signature: Signature, checked: Checked, gpu: Gpu) -> Plan | None:
    plans = signature.op.choose(checked.arguments, gpu)
    found = next(iter(plans)) if entry.config is None else plan.named_plan(plans, entry.config)
    return found if found is None or entry.pdl is None else dataclasses.replace(found, pdl=entry.pdl)


def _is_gone(entry: Entry, gpu: Gpu) -> bool:
    """Whether its plan is no longer legal even for the call that was timed."""
    checked = plan.check(entry.call.signature)
    return checked.is_empty or _offered(entry, entry.call.signature, checked, gpu) is None


class Table:
    """The file as it was when first needed, so that a process keeps its plans, and so its bits."""

    def __init__(self, file: Path | None) -> None:
        self.file = file
        self._warned: set[Hashable] = set()
        self._values: dict[Op | None, list[tuple[int, Any]]] = {}
        self._entries: dict[Op | None, dict[Hashable, dict[Gpu | None, Entry]]] = {}
        self._launches: dict[KernelPlace, str] = {}
        try:
            for number, value in enumerate(_parse(file, file.read_bytes()) if file else (), 1):
                if _is_kernels(value):
                    self._add_launch(number, value)
                else:
                    self._values.setdefault(_op_named_by(value), []).append((number, value))
        except FileNotFoundError:
            if os.environ.get("NVKERN_TUNING"):
                log.warning("NVKERN_TUNING names %s, which does not exist, so calls use their default plans", file)
        except (OSError, ValueError) as error:
            log.warning("the tuning file cannot be read, so calls use their default plans: %s", error)
        self._entries_of(None)

    def _warn_once(self, about: Hashable, fault: str, cure: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            log.warning("%s: %s; using the default plan. %s", self.file, fault, cure)

    def _add_launch(self, number: int, value: Any) -> None:
        try:
            self._launches.update([_decode_kernels(value)])
        except ValueError as error:
            self._warn_once("corrupt kernel", f"entry {number}: {error}", "Mend the entry, or remove it")

    def launch_for(self, place: KernelPlace) -> str | None:
        return self._launches.get(place)

    def _entries_of(self, op: Op | None) -> dict[Hashable, dict[Gpu | None, Entry]]:
        """By key and GPU. They are decoded an op at a time, to keep first calls quick."""
        if op not in self._entries:
            found: dict[Hashable, dict[Gpu | None, Entry]] = {}
            for number, value in self._values.get(op, ()):
                try:
                    entry = _decode(value)
                    found.setdefault(key_of(entry.call.signature), {})[entry.call.gpu] = entry
                except ValueError as error:
                    self._warn_once(("corrupt", op), f"entry {number}: {error}", "Mend the entry, or remove it")
            self._entries[op] = found
        return self._entries[op]

    def entries(self, op: Op) -> list[Entry]:
        return [entry for by_gpu in self._entries_of(op).values() for entry in by_gpu.values()]

    def _by_gpu(self, signature: Signature) -> Mapping[Gpu | None, Entry]:
        entries = self._entries_of(signature.op)
        return entries.get(key_of(signature), {}) if entries else {}

    def sound_entry(self, signature: Signature, gpu: Gpu) -> Entry | None:
        entry = self._by_gpu(signature).get(gpu)
        return None if entry is None or _is_gone(entry, gpu) else entry

    def plan_for(self, signature: Signature, checked: Checked, gpu: Gpu) -> Plan | None:
        op, by_gpu = signature.op, self._by_gpu(signature)
        if (entry := by_gpu.get(gpu)) is None:
            if theirs := " and ".join(f"{other.name} with {other.sms} SMs" for other in by_gpu if other):
                fault = f"{op.name} was tuned for {theirs}, not for {gpu.name} with {gpu.sms} SMs"
                self._warn_once(gpu, fault, "To time the file's calls on this GPU, run: nvkern tune")
            return None
        if found := _offered(entry, signature, checked, gpu):
            return found
        if not checked.arguments.batch_invariant and _is_gone(entry, gpu):
            fault = f"{op.name} has no plan with the config {json.dumps(entry.config)[:200]}"
            self._warn_once("gone", fault, "To time all such entries again, run: nvkern tune")
        return None  # or the entry is sound, but the strides, the token count or batch invariance rule its plan out


_table = functools.cache(Table)


def table() -> Table:
    return _table(files.tuning_path())


def forget() -> None:
    """Read the file again, and plan every call anew."""
    _table.cache_clear()
    plan.forget_plans()


def tuned_plan(signature: Signature, checked: Checked, gpu: Gpu) -> Plan | None:
    return table().plan_for(signature, checked, gpu)


def _place(value: Any) -> Hashable:
    try:
        return _decode_kernels(value)[0] if _is_kernels(value) else _place_of(_decode(value))
    except ValueError:
        return None


def _place_of(entry: Entry | KernelEntry) -> Hashable:
    return entry.place if isinstance(entry, KernelEntry) else (key_of(entry.call.signature), entry.call.gpu)


def _format(values: list[Any]) -> str:
    """JSON with a line for each member of an entry, which reads better than one for each number."""

    def format_entry(value: Any) -> str:
        if not isinstance(value, dict):
            return f"\n    {json.dumps(value)}"
        lines = ",".join(f"\n      {json.dumps(name)}: {json.dumps(member)}" for name, member in value.items())
        return f"\n    {{{lines}\n    }}"

    version = migrations.TUNING_ENTRY.version
    return f'{{\n  "version": {version},\n  "entries": [{",".join(map(format_entry, values))}\n  ]\n}}\n'


def save(entries: Iterable[Entry | KernelEntry]) -> None:
    """Merge these into the file as it is now. Entries that this version cannot read are kept for one that can.

    A file that cannot be read at all raises `ValueError`, and is left as it is.
    """
    file = path().resolve()
    new = {_place_of(entry): entry for entry in entries}
    ops = {entry.call.signature.op if isinstance(entry, Entry) else None for entry in new.values()}
    with files.locked(file, LOCK_WAIT_S) as (stream, has_lock):
        stream.seek(0)
        kept = [
            each for each in _parse(file, stream.read()) if _op_named_by(each) not in ops or _place(each) not in new
        ]
        # The lock's holders share a name, so that each clears away what a killed one left.
        partial = file.with_name(f".{file.name}.partial{'' if has_lock else os.getpid()}")
        try:
            with partial.open("w", encoding="utf-8") as text:
                text.write(_format(kept + [_encode(entry) for entry in new.values()]))
                text.flush()
                os.fsync(text.fileno())  # or a crash of the machine could leave the new name with no content
            shutil.copymode(file, partial)
            partial.replace(file)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
    forget()

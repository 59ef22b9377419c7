"""The headers of a user's kernel.

NVRTC reads the user's own from disk, and cannot tell which it read. So that an edit or a new file misses the cache,
they are searched for here too, generously: every file that an #include may stand for, under any macro or condition.
"""

import codecs
import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nvkern.runtime import sources

OWN_PREFIX = "nvkern/"

_COMMENT = r"(?>/\*(?s:.*?)\*/)"
_GAP = rf"(?:[^\S\n]|{_COMMENT})*+"
_REST = rf'((?:"[^"\n]*"|//.*|{_COMMENT}|.)*+)'
# Lookaheads, so that a match in a comment cannot swallow a real directive.
_INCLUDE = re.compile(rf"(?=(?:(?:#|%:){_GAP}(?:include|embed)(?:_next)?\b|__has_include\w*{_GAP}\(){_GAP}{_REST})")
_DEFINE = re.compile(rf"(?=(?:#|%:){_GAP}define\b{_GAP}(\w+){_REST})")
_LITERAL = re.compile(r'"([^"]+)"|<([^>]+)>')


class Header(NamedTuple):
    name: str  # as an #include spells it
    digest: str
    path: Path

    def has_changed(self) -> bool:
        return _digest(_content(self.path) or b"") != self.digest


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _content(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):  # what cannot be read here, the compiler cannot read either
        return path.read_bytes() if path.is_file() else None
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _values(options: Sequence[str], spellings: str) -> list[str]:
    """NVRTC drops the white space around an option, such as the CR of a line that was read from a file."""
    return re.findall(rf"^(?:{spellings})[=\s]*(.+)$", "\n".join(map(str.strip, options)), re.MULTILINE)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+|\W", text + " "))


def _can_spell(words: set[str], name: str) -> bool:
    """Whether pasting and stringifying could make `name` of these words and marks."""
    reached = [0]
    for start in reached:
        reached += [end for end in range(start + 1, len(name) + 1) if name[start:end] in words and end not in reached]
    return len(name) in reached


def _with_macros(text: str, macros: Iterable[tuple[str, str]]) -> str:
    """`text`, and the body of each macro that its expansion may reach."""
    unused = set(macros)
    while True:
        words = _words(text)
        if not (reached := {(name, body) for name, body in unused if _can_spell(words, name)}):
            return text
        unused -= reached
        text = "\n".join([text, *(body for _, body in reached)])


def _computed_names(text: str, places: Sequence[Path]) -> Iterator[str]:
    """The paths, from one of `places` or from the root, that a macro could make of `text`."""
    words, seen = _words(text), set()
    pending = [(place, "") for place in places] + [(Path(), "/")] * ("/" in text)
    while pending:
        place, start = pending.pop(0)
        if (folder := os.path.realpath(place / start)) not in seen:
            seen.add(folder)
            with contextlib.suppress(OSError):
                for entry in sorted(os.listdir(folder)) + [".."] * (".." in text):
                    if _can_spell(words, entry):
                        yield start + entry
                        pending.append((place, f"{start}{entry}/"))


def headers(source: str, folder: Path, options: Sequence[str]) -> tuple[Header, ...]:
    """Every file that `source`, which lies in `folder`, may include."""
    searched = [Path(value) for value in _values(options, "-I|--include-path")]
    macros = [(value.partition("=")[0].partition("(")[0], value) for value in _values(options, "-D|--define-macro")]
    pending = [(name, (Path(), folder, *searched)) for name in _values(options, "--pre-include|-include")]
    computed: dict[tuple[Path, ...], str] = {}  # the operands that are macros, by the places that they search
    tried: set[tuple[Path, str]] = set()
    found: list[Header] = []

    def scan(text: str, beside: Path) -> None:
        text, places = re.sub(r"\\\r?\n", "", text), (beside, *searched)
        macros.extend(_DEFINE.findall(text))
        for operand in _INCLUDE.findall(text):
            if literal := _LITERAL.match(operand):
                pending.append((literal[1], places) if literal[1] else (literal[2], places[1:] or (Path("/"),)))
            else:
                computed[places] = f"{computed.get(places, '')}\n{operand}"

    scan(source, folder)
    while True:
        count = len(found)
        for places, operands in computed.items():
            pending += [(name, places) for name in _computed_names(_with_macros(operands, macros), places)]
        while pending:
            name, places = pending.pop()
            for place in places:
                if (place, name) not in tried:
                    tried.add((place, name))
                    if (content := _content(path := place / name)) is not None:
                        found.append(Header(name, _digest(content), path))
                        scan(content.decode(errors="replace"), path.parent.resolve())
        if len(found) == count:
            return tuple(found)


def _without_marks(users: Sequence[Header]) -> dict[str, str]:
    """NVRTC cannot read a byte-order mark, so it gets the text of such a header from memory.

    The text lies under its whole path, so its own includes are still found beside it. A name that may stand for
    several files cannot be redirected, and is left to NVRTC.
    """
    texts: dict[str, str] = {}
    for name, _, path in users:
        if (_content(path) or b"").startswith(codecs.BOM_UTF8):
            whole, *others = {os.path.realpath(each.path) for each in users if each.name == name}
            if not others:
                texts |= {name: f'#include "{whole}"\n', whole: read(path)}
    return texts


def own_headers(users: Sequence[Header]) -> dict[str, str]:
    """The headers that NVRTC is given in memory: nvkern's, and those of the user's that it could not read.

    NVRTC prefers a header in memory to any file. So ours lie under a prefix, by which they also include one another,
    and have their plain names only where the user has no such file.
    """
    plain = sorted(sources.header_names() - {header.name for header in users})
    texts = {name: f'#include "{OWN_PREFIX}{name}"\n' for name in plain} | _without_marks(users)
    return texts | {
        OWN_PREFIX + name: sources.read(f"include/{name}").replace('#include "', f'#include "{OWN_PREFIX}')
        for name in sorted(sources.header_names())
    }

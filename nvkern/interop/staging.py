"""Calls that go into a framework's own program, in place of running at once: those on its tracers, for one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Stager(NamedTuple):
    takes: Callable[[Sequence[Any], Any], bool]  # is given all of a call's arrays and outputs, and its stream
    call: Callable[..., Any]  # has the parameters and the result of `dispatch.call`
    launch: Callable[..., None] | None = None  # and those of `kernel.launch`, if the program can write into its arrays


STAGERS: list[Stager] = []  # a framework's package adds its own, when it is imported


def stager_of(arrays: Sequence[Any], stream: Any) -> Stager | None:
    return next((stager for stager in STAGERS if stager.takes(arrays, stream)), None)

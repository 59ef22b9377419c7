"""What converting and loading tell the user: the layers that were left, and progress."""

import collections
import logging
from collections.abc import Collection, Iterable, Mapping

from rich.console import Console
from rich.progress import track

log = logging.getLogger("nvkern")


def report(outcome: str, reasons: Mapping[str, str], opening: str = "") -> None:
    """One warning for all the layers, grouped by reason."""
    groups = collections.defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name or "the model itself")
    if groups:
        lines = [f"  {', '.join(names)}: {reason}" for reason, names in groups.items()]
        log.warning("nvkern: %sthese layers %s:\n%s", opening, outcome, "\n".join(lines))


def console_of(shown: bool) -> Console | None:
    """stderr, if that is a terminal or a notebook."""
    console = Console(stderr=True)
    return console if shown and (console.is_terminal or console.is_jupyter) else None


def with_progress(steps: Collection, title: str, shown: bool) -> Iterable:
    return track(steps, title, console=console) if (console := console_of(shown)) else steps

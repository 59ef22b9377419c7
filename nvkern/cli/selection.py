"""The calls that a command line names: those of calls files, and typed shapes."""

import argparse
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from nvkern.core.plan import OPS, Op
from nvkern.tuning import calls, samples, tokens
from nvkern.tuning.calls import Call

_FORMAT_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16"}


class Several(argparse.Action):
    """An option that takes the words after it, but for the calls files among them. `parse` gives a word's values."""

    def __init__(self, parse: Callable[[str], Iterable[Any]], **options: Any) -> None:
        super().__init__(nargs="+", default=[], **options)
        self._parse = parse

    def __call__(self, parser: Any, namespace: argparse.Namespace, words: Any, option_string: Any = None) -> None:
        takes_calls = "calls_after_options" in namespace
        for position, word in enumerate(words):
            if takes_calls and position and (os.path.isfile(word) or re.search(r"/|\.jsonl?$", word)):
                namespace.calls_after_options = [*namespace.calls_after_options, Path(word)]
                continue
            try:
                setattr(namespace, self.dest, [*getattr(namespace, self.dest), *self._parse(word)])
            except ValueError as error:
                raise argparse.ArgumentError(self, str(error)) from None


class _Once(argparse.Action):
    """The other options add up, so a second value must not replace the first in silence."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        if (earlier := getattr(namespace, self.dest)) not in (None, value):
            raise argparse.ArgumentError(self, f"both {earlier} and {value} were given; run the command once for each")
        setattr(namespace, self.dest, value)


def listed(text: str) -> list[str]:
    """The entries of a list in one word, as in TORCH_CUDA_ARCH_LIST."""
    return re.findall(r"[^,;\s]+", text) or [text]


def _known_names() -> list[str]:
    return sorted([*samples.names(), *samples.aliases()])


def _op_names(text: str) -> list[str]:
    """The names that a calls file has for the ops will also do."""
    names = [OPS[name].public_name if name in OPS else name for name in listed(text)]
    if unknown := [name for name in names if name not in _known_names()]:
        raise ValueError(f"{unknown[0]!r} is no op; expected one of {', '.join(_known_names())}")
    return names


def _shapes(text: str) -> list[tuple[int, ...]]:
    parts = re.split(r"\s*[,xX\u00d7]\s*|\s+", text.strip(" ()[]"))
    if not all(re.fullmatch(r"[0-9]{1,10}", part) and 0 < int(part) < 2**31 for part in parts):
        raise ValueError(f"{text!r} is not a list of sizes from 1 to 2^31 - 1, such as 16,4096,4096")
    return [tuple(map(int, parts))]


def _format(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    return _FORMAT_ALIASES.get(name, name)


def _shape_help() -> str:
    takers: dict[str, list[str]] = {}
    for name in samples.names():
        takers.setdefault(",".join(samples.sample_of(name).sizes), []).append(name)
    return "; ".join(f"{sizes} for {', '.join(names)}" for sizes, names in takers.items())


def add_op(parser: argparse.ArgumentParser) -> None:
    only = f"only these ops: {', '.join(_known_names())}"
    parser.add_argument("--op", metavar="NAME", action=Several, parse=_op_names, help=only)


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        action=_Once,
        type=_format,
        help="the operands' format in those calls, such as bf16, fp8_row or nvfp4",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("calls", metavar="CALLS", nargs="*", type=Path, help="files that NVKERN_RECORD made")
    parser.set_defaults(calls_after_options=[])
    add_op(parser)
    parser.add_argument(
        "--shape",
        metavar="SIZES",
        action=Several,
        parse=_shapes,
        help=f"a call of each --op: {_shape_help()}",
    )
    add_format(parser)


def ops(args: argparse.Namespace) -> list[Op]:
    """Those that --op names. One that reads packed weights, as `moe` does, also needs those that pack them."""
    named = [op for op in OPS.values() if not args.op or any(samples.serves(op, name) for name in args.op)]
    packing = [op for op in OPS.values() if op.layout_version and not tokens.has_tokens(op) and op not in named]
    return named + packing if any(op.layout_version for op in named) else named


def is_whole_format(args: argparse.Namespace) -> bool:
    """Whether the command line names a format with no calls, of ops that can list the kernels of one."""
    if not (args.format and args.op) or args.shape or args.calls or args.calls_after_options:
        return False
    if not all(samples.sample_of(name).variants for name in args.op):
        return False
    for name in args.op:
        samples.rehearse(name, format=args.format)  # refuses a format that the op lacks
    return True


def chosen_calls(args: argparse.Namespace) -> list[Call] | None:
    """None if the command line has neither a file nor a shape."""
    if args.shape and not args.op:
        raise ValueError("--shape needs --op, to tell whose shape it is")
    if args.format and not args.shape:
        raise ValueError(
            "--format belongs to --shape, which is missing; without one, only a warmup of --op linear or moe takes it"
        )
    paths = [*args.calls, *args.calls_after_options]
    if not paths and not args.shape:
        return None
    wanted = ops(args)
    found = [call for path in paths for call in calls.read(path) if call.signature.op in wanted]
    for name in args.op:
        for sizes in args.shape:
            found += [Call(signature, None, None) for signature, _ in samples.rehearse(name, sizes, args.format)]
    if not found:
        of = f" of {' or '.join(args.op)}" if args.op else ""
        raise ValueError(f"{paths[0]} holds no call{of}; run your program with NVKERN_RECORD={paths[0]} first")
    return found

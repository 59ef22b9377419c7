"""Users' kernels under torch.compile. Each launch is a call of one custom op, which names its kernel by a digest."""

from typing import Any

import torch

from nvkern.core import checks
from nvkern.runtime import kernel as runtime
from nvkern.runtime.kernel import KERNELS, Kernel

_LIBRARY = torch.library.Library("nvkern", "FRAGMENT")
# `arguments` has a word for each: the list that it comes from, or the value itself.
_SCHEMA = (
    "_launch(str kernel, str arguments, Tensor(a!)[] written, Tensor[] read, SymInt[] integers, float[] reals, "
    "SymInt[] grid, SymInt[] block, SymInt shared_bytes, SymInt[] cluster, bool pdl) -> ()"
)
_LISTS = ("written", "read", "integer", "real")


def register() -> None:
    _LIBRARY.define(_SCHEMA, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl("_launch", _run, "CompositeExplicitAutograd")
    torch.library.register_fake("nvkern::_launch", lambda *given: None, lib=_LIBRARY)
    torch.compiler.substitute_in_graph(runtime.launch)(traced_launch)
    torch.compiler.assume_constant_result(runtime.tuned_name)


@torch.compiler.assume_constant_result
def _written(digest: str) -> tuple[int, ...]:
    return tuple(KERNELS[digest]._prototype().written)


@torch.compiler.assume_constant_result
def _word_for(value: bytes) -> str:
    return f"bytes:{value.hex()}"


def traced_launch(kernel: Kernel, args: tuple, spelled: tuple, stream: Any) -> None:
    """The arguments are checked when the compiled code runs, as in an eager call."""
    if stream is not None:
        raise ValueError("stream was given, but compiled code runs on torch's current stream; leave it out")
    written, words = _written(kernel._digest), []
    lists: dict[str, list[Any]] = {name: [] for name in _LISTS}
    for position, arg in enumerate(args):
        if arg is None or isinstance(arg, bytes):
            words.append("none" if arg is None else _word_for(arg))
            continue
        if isinstance(arg, torch.Tensor):
            word = "written" if position in written else "read"
        elif isinstance(arg, (int, torch.SymInt)):
            word, arg = "integer", int(arg) if isinstance(arg, bool) else arg
        elif isinstance(arg, (float, torch.SymFloat)):
            word = "real"
        else:
            raise TypeError(
                f"argument {position} of {kernel._name} is a {type(arg).__name__}; "
                "under a trace, as in torch.compile, pass a tensor, None, a Python number or bytes"
            )
        words.append(word)
        lists[word].append(arg)
    grid, block, shared_bytes, cluster, pdl = spelled
    geometry = _sizes(grid), _sizes(block), shared_bytes, _sizes(1 if cluster is None else cluster)
    torch.ops.nvkern._launch(kernel._digest, " ".join(words), *lists.values(), *geometry, checks.flag("pdl", pdl))


def _sizes(extent: Any) -> list[Any]:
    return list(extent) if isinstance(extent, (tuple, list)) else [extent]


def _run(digest: str, arguments: str, *rest: Any) -> None:
    if digest not in KERNELS:
        raise ValueError("the program launches a Kernel that this process lacks; define that Kernel first, as it was")
    *lists, grid, block, shared_bytes, cluster, pdl = rest
    items = dict(zip(_LISTS, map(iter, lists), strict=True))
    args = tuple(
        next(items[word]) if word in items else None if word == "none" else bytes.fromhex(word.partition(":")[2])
        for word in arguments.split()
    )
    runtime.launch(KERNELS[digest], args, (tuple(grid), tuple(block), shared_bytes, tuple(cluster), pdl), None)

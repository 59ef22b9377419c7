"""The stages of vLLM's MoE layers: kernels from its library, and its Triton kernels without the rest of its Python."""

import ast
import builtins
import functools
import importlib
import json
import math
import re
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import Tensor

from tools.bench import vllm_ops

PACKAGE = "vllm_moe"  # as it is staged

Blocks = tuple[Tensor, Tensor, Tensor]  # the slots by expert, each block's expert, and the count of padded slots


def ops() -> Any:
    importlib.import_module(f"{PACKAGE}._moe_C_stable_libtorch")
    return torch.ops._moe_C


def _folder() -> Path:
    return Path(next(iter(importlib.import_module(PACKAGE).__path__)))


def in_blocks(ids: Tensor, size: int, experts: int, *_: Any, **__: Any) -> Blocks:
    """Sorts the slots by expert, and pads each expert's to whole blocks. It ignores what vLLM passes for sharding."""
    most = min(ids.numel() + experts * (size - 1), ids.numel() * size)
    blocks = ids.new_empty(most), ids.new_empty(math.ceil(most / size)), ids.new_empty(1)
    ops().moe_align_block_size(ids, experts, size, *blocks, None)
    return blocks


def swiglu(y: Tensor) -> Tensor:
    vllm_ops.ops().silu_and_mul(out := y.new_empty(len(y), y.size(1) // 2), y)
    return out


def sum_slots(y: Tensor, tokens: int) -> Tensor:
    ops().moe_sum(y.view(tokens, -1, y.size(-1)), out := y.new_empty(tokens, y.size(-1)))
    return out


def gather_slots(y: Tensor, gates: Tensor, rows: Tensor) -> Tensor:
    """The weighted sum of the `rows` of `y` that each token's slots were sorted to."""
    ops().moe_unpermute(y, gates, rows.flatten(), None, gates.size(1), out := y.new_empty(len(gates), y.size(1)))
    return out


class Sorter:
    """Sorts slots by expert. It gives each expert's first row, with the end of the last, and each slot's row."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        self._ids, self._sizes = ids, (None, experts, experts)
        self._slots = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view_as(ids)
        self._results = ids.new_empty(experts + 1, dtype=torch.int64), torch.empty_like(ids)
        room = ids.new_empty(ops().moe_permute_sort_workspace_size(ids.numel(), experts), dtype=torch.int8)
        self._scratch = room, *(torch.empty_like(ids) for _ in range(3))

    def sort(self) -> tuple[Tensor, Tensor]:
        ops().moe_prepare_scatter(self._ids, self._slots, *self._sizes, *self._results, *self._scratch)
        return self._results

    def copy_rows(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """First the tokens in that order."""
        copied, sources = x.new_empty(self._ids.numel(), x.size(1)), self._ids.new_empty(self._ids.numel())
        inputs = x, self._ids, self._slots, *self._sizes, self._ids.size(1)
        ops().moe_permute_with_scratch(*inputs, copied, *self._results, sources, *self._scratch)
        return copied, *self._results


def _stand_in() -> MagicMock:
    """For every module of vLLM. It answers as they do on Hopper, where the functions that are timed depend on that."""
    import triton

    platform = MagicMock(is_rocm=lambda: False, is_cuda=lambda: True, is_integrated_gpu=lambda _: False)
    platform.configure_mock(get_device_capability=lambda _: (9, 0), is_device_capability_family=lambda each: each == 90)
    made = MagicMock(triton=triton, tl=triton.language, current_platform=platform, moe_align_block_size=in_blocks)
    made.configure_mock(
        envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        enable_swap_ab=lambda block_m, block_n: block_m < 64 <= block_n,
        resolve_moe_use_td=lambda: False,
        get_triton_kernels_version=lambda: "3.5.1",
        _resize_cache=lambda tensor, shape: tensor.view(shape),
        eplb_map_and_record=None,
    )
    return made


@functools.cache
def source(name: str) -> Any:
    """One of the staged files as a module, without its classes, whose bases are in other files."""
    stand_in, module, path = _stand_in(), ModuleType(f"{PACKAGE}.{Path(name).name}"), _folder() / f"{name}.py"

    def imported(name: str, _: Any = None, __: Any = None, names: Any = (), level: int = 0) -> Any:
        return stand_in if level or name.partition(".")[0] == "vllm" else __import__(name, fromlist=names)

    vars(module)["__builtins__"] = vars(builtins) | {"__import__": imported}
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [each for each in tree.body if not isinstance(each, ast.ClassDef)]
    exec(compile(tree, path, "exec"), vars(module))
    return module


def tuned_tiles(experts: int, inner: int, is_fp8: bool, tokens: int) -> dict[str, Any]:
    """From the nearest table that vLLM ships for Hopper, at as many tokens for each expert."""

    def sizes(path: Path) -> list[int]:
        return [int(each) for each in re.findall(r"\b[EN]=(\d+)", path.name)]

    def distance(path: Path) -> float:
        return sum(abs(math.log(theirs / ours)) for theirs, ours in zip(sizes(path), (experts, inner), strict=True))

    nearest = min(
        (path for path in sorted(_folder().glob("configs/*")) if ("fp8" in path.name) == is_fp8), key=distance
    )
    table, tokens = json.loads(nearest.read_text()), max(1, tokens * sizes(nearest)[0] // experts)
    return table[min(filter(str.isdecimal, table), key=lambda count: abs(int(count) - tokens))]

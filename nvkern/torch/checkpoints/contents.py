"""What a checkpoint holds for each tensor of a model, which may rename and stack those of the file."""

import collections
import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from nvkern.torch.checkpoints.layouts import BESIDE, Layout, Tensors, is_quantised
from nvkern.torch.checkpoints.plain import MATRICES, ROWS, Plain

_STACK = re.compile(r"((?:gate_up|gate|up|down)_proj)(?:_(.+))?")  # its tensors' names go on from its own
_NUMBER = re.compile(r"(.*\.)(\d+)(\..*)")


@dataclasses.dataclass(frozen=True, eq=False)
class Quantised:
    """A weight of the file. `name` is that which it would have if it were dense."""

    name: str
    tensors: Tensors
    layout: Layout

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape(self.tensors, self.name)

    @property
    def kind(self) -> tuple:
        """Weights of one kind can be stacked."""
        types = frozenset((key, each.dtype, each.ndim) for key, each in self.tensors.items() if key not in BESIDE)
        return self.layout, types

    def read(self, device: Any) -> Plain:
        return self.layout.read({key: each.to(device) for key, each in self.tensors.items()}, self.name)


@dataclasses.dataclass(eq=False)
class Source:
    """The parts of the file that make one tensor. transformers' `converter` knows how, if they are not that tensor.

    `Contents` adds all the parts before anything is asked of them.
    """

    model: torch.nn.Module
    name: str
    converter: Any = None
    # By the converter's pattern, and then by name in the file
    parts: dict[str | None, dict[str, Any]] = dataclasses.field(default_factory=dict)
    output: str | None = None  # if the converter makes several tensors, of which `name` is the first

    def __post_init__(self) -> None:
        self.output = self.output or self.name

    @functools.cached_property
    def keys(self) -> list[str]:
        return [key for part in self.parts.values() for key in part]

    @functools.cached_property
    def quantised(self) -> list[Quantised]:
        return [each for part in self.parts.values() for each in part.values() if isinstance(each, Quantised)]

    @property
    def is_stacked(self) -> bool:
        """Whether each expert is a layer of the file, and the converter only stacks them and joins their rows."""
        steps = [(type(op).__name__, getattr(op, "dim", None)) for op in getattr(self.converter, "operations", ())]
        return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])

    @property
    def is_whole(self) -> bool:
        """Whether it is one quantised weight of the file, which is `[..., N, K]` however the model keeps it."""
        is_one = len(self.keys) == len(self.quantised) == 1
        return is_one and (self.converter is None or len(self.quantised[0].shape) == 3)

    def obstacle(self) -> str | None:
        """Why it cannot stay quantised."""
        if len(self.quantised) < len(self.keys):
            return "the checkpoint has only a part of it quantised"
        if not (self.is_whole or self.is_stacked):
            return "transformers rearranges its values"
        if len({each.kind for each in self.quantised}) > 1:
            return "its parts are quantised in different ways"
        return None

    def _rows(self) -> list[list[Any]]:
        """For each of the converter's patterns, in its order, the parts in that of their numbers."""
        if self.converter is None:
            return [[*self.parts[None].values()]]
        return [[*self.parts.get(pattern, {}).values()] for pattern in self.converter.source_patterns]

    def require_experts(self, count: int) -> None:
        for pattern in self.converter.source_patterns if self.is_stacked else ():
            if pattern not in self.parts:
                raise ValueError(f"{self.name} needs tensors named {pattern}, and the checkpoint has none")
            found = [match for key in self.parts[pattern] if (match := _NUMBER.fullmatch(key))]
            if absent := set(range(count)) - {int(match[2]) for match in found}:
                raise ValueError(f"{found[0][1]}{min(absent)}{found[0][3]} is not in the checkpoint")
            if len({each.shape for each in self.parts[pattern].values()}) > 1:
                raise ValueError(f"the tensors of {self.name} named {pattern} differ in shape")

    @functools.cached_property
    def on_meta(self) -> torch.Tensor:
        """With the shape and dtype of `dense`. A stack must have passed `require_experts`."""
        if self.is_stacked and self.quantised:  # transformers' converter would visit every expert
            rows = self._rows()
            if len(sizes := {(len(row), *row[0].shape[1:]) for row in rows}) > 1:
                raise ValueError(f"the parts of {self.name} differ in their number of experts or of inputs")
            (count, *inputs), outputs = sizes.pop(), sum(row[0].shape[0] for row in rows)
            return torch.empty(count, outputs, *inputs, device="meta")
        return self._converted(lambda each: torch.empty(each.shape, dtype=getattr(each, "dtype", None), device="meta"))

    def dense(self) -> torch.Tensor:
        """On the host. It may map the file."""
        return self._converted(lambda each: each.read("cpu").values() if isinstance(each, Quantised) else each)

    def _converted(self, read: Callable[[Any], torch.Tensor]) -> torch.Tensor:
        if self.converter is None or self.is_whole:
            return read(next(each for row in self._rows() for each in row))
        converter = copy.deepcopy(self.converter)
        for pattern, row in zip(converter.source_patterns, self._rows(), strict=True):
            for each in row:
                converter.add_tensor(self.name, self.name, pattern, functools.partial(read, each))
        made = converter.convert(self.name, model=self.model, config=self.model.config)[self.output]
        return made[0] if isinstance(made, list) else made

    def plain(self, device: Any, matrices: tuple[int, int] | None = None) -> Plain:
        """It must have no obstacle. Of a stack it reads only the `matrices` from the first up to the second."""
        if not self.is_stacked:
            whole = self.quantised[0].read(device)
            return whole if matrices is None else whole.cut(MATRICES, *matrices)
        stacks = []
        for row in self._rows():
            row = row if matrices is None else row[slice(*matrices)]
            first = row[0]
            tensors = {
                key: _stacked([each.tensors[key] for each in row], device) for key in first.tensors.keys() - BESIDE
            }
            stacks.append(Quantised(first.name, tensors, first.layout).read(device))
        return Plain.join(stacks, ROWS)


def _stacked(tensors: Sequence[torch.Tensor], device: Any) -> torch.Tensor:
    """Each goes straight from its file to the device."""
    stack = torch.empty(len(tensors), *tensors[0].shape, dtype=tensors[0].dtype, device=device)
    for place, each in zip(stack, tensors, strict=True):
        place.copy_(each)
    return stack


class Contents:
    """`conversions` are transformers' renamings and converters. `layout_of` takes a layer's name and its tensors."""

    def __init__(
        self,
        model: torch.nn.Module,
        tensors: Tensors,
        layout_of: Callable[[str, Tensors], Layout],
        conversions: Sequence[Any] = (),
    ) -> None:
        self._model, self._conversions = model, conversions
        self._places: dict[str, tuple[str, Any, str | None]] = {}
        self._names = dict(model.named_parameters(remove_duplicate=False))
        self._names |= dict(model.named_buffers(remove_duplicate=False))
        self.sources: dict[str, Source] = {}  # by the name in the model, which may lack it
        entries: dict[str, Any] = dict(tensors)
        for layer, name, keys in self._quantised(tensors):
            # A bias is a tensor of its own, unless the model has none.
            if "bias" in keys and self._place(keys["bias"])[0] in self._names:
                del keys["bias"]
            parts = {key: entries.pop(whole) for key, whole in keys.items()}
            entries[name] = Quantised(name, parts, layout_of(layer, parts))
        for key in sorted(entries, key=_by_numbers):
            self._add(key, entries[key])

    def _quantised(self, tensors: Tensors) -> Iterable[tuple[str, str, dict[str, str]]]:
        """Those of `_weights` that are quantised, and that the model has.

        transformers may have saved a weight under another name than its scale, so those of one place are put together.
        """
        found: dict[str, tuple[str, str, dict[str, str]]] = {}
        for (layer, name), keys in _weights(tensors).items():
            if is_quantised({key: tensors[whole] for key, whole in keys.items()}):
                place, converter, _ = self._place(name)
                if place in self._names:
                    found.setdefault(name if converter else place, (layer, name, {}))[2].update(keys)
        return found.values()

    def _add(self, key: str, entry: Any) -> None:
        if isinstance(entry, Quantised) and "bias" in entry.tensors and entry.tensors["bias"].any():
            raise ValueError(f"{key.removesuffix('weight')}bias is not zero, but the model has no such tensor")
        name, converter, pattern = self._place(key)
        if name not in self.sources:
            source = self.sources[name] = Source(self._model, name, converter)
            first, *others = getattr(converter, "target_patterns", [name])
            for output in (name.replace(first, other) for other in others):
                self.sources[output] = dataclasses.replace(source, output=output)
        self.sources[name].parts.setdefault(pattern, {})[key] = entry

    def _place(self, key: str) -> tuple[str, Any, str | None]:
        """Its name in the model, and the converter and pattern that take it."""
        if key not in self._places:
            self._places[key] = self._renamed(key)
        return self._places[key]

    def _renamed(self, key: str) -> tuple[str, Any, str | None]:
        if not hasattr(self._model, "base_model_prefix"):
            return key, None, None
        name, pattern = self._rename(key, *self._kinds, self._model.base_model_prefix, self._names)
        if name not in self._names and key in self._names:
            return key, None, None
        converters = (each for each in reversed(self._kinds[1]) if pattern in each.source_patterns)
        return name, next(converters, None), pattern

    @functools.cached_property
    def _rename(self) -> Any:
        from transformers.core_model_loading import rename_source_key

        return rename_source_key

    @functools.cached_property
    def _kinds(self) -> tuple[list, list]:
        """The renamings, and the converters."""
        converters = [each for each in self._conversions if hasattr(each, "operations")]
        return [each for each in self._conversions if each not in converters], converters

    def find(self, names: Sequence[str], attribute: str) -> Source | None:
        """That of a tensor of the module with these names."""
        return next(filter(None, (self.sources.get(f"{name}.{attribute}".lstrip(".")) for name in names)), None)


def _weights(tensors: Tensors) -> dict[tuple[str, str], dict[str, str]]:
    """By a layer's name and that of its dense weight, the keys of its tensors and their whole names."""
    weights: dict[tuple[str, str], dict[str, str]] = collections.defaultdict(dict)
    for whole in tensors:
        layer, dot, key = whole.rpartition(".")
        name = f"{layer}{dot}weight"
        if stack := _STACK.fullmatch(key):
            name = layer = layer + dot + stack[1]
            end = stack[2]
            key = "weight" if end is None else end if end in BESIDE else f"weight_{end}"
        weights[layer, name][key] = whole
    return weights


def _by_numbers(key: str) -> list[str]:
    """Expert 2 comes before expert 10."""
    return [part.zfill(12) if part.isdigit() else part for part in key.split(".")]

"""What a safetensors checkpoint holds, and which of its tensors make up an MXFP8 weight."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch

from nvkern.core.formats import ceil_div
from nvkern.reference.formats import unswizzle
from nvkern.torch.entries import misfit

Tensors = Mapping[str, torch.Tensor]
SCALE_TYPES = (torch.uint8, torch.float8_e8m0fnu)

# The names of a weight's elements and scales, after its module's: ModelOpt and compressed-tensors; MiniMax; torchao.
_LAYOUTS = (("weight", "weight_scale"), ("weight", "weight_scale_inv"), ("_weight_qdata", "_weight_scale"))
_MXFP8 = "MXFP8 has float8_e4m3fn weights, and one e8m0 scale for each 32 of a row"


def open_tensors(path: Path) -> dict[str, torch.Tensor]:
    """The tensors of a file, an index or a folder. They map the files, so nothing is read until it is used."""
    tensors: dict[str, torch.Tensor] = {}
    for file in _files(path):
        try:
            with safetensors.safe_open(file, "pt") as opened:
                shard = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 (it is not iterable)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{file} is not a whole safetensors file ({error}); download it again") from None
        if repeated := tensors.keys() & shard.keys():
            raise ValueError(f"{min(repeated)} is in {file} and in another file; pass one checkpoint's file or index")
        tensors |= shard
    return tensors


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; pass a local folder, .safetensors file or index")
    if path.is_dir():
        indexes = sorted(path.glob("[!.]*.safetensors.index.json"))
        if len(indexes) > 1:
            raise ValueError(f"{path} has the indexes {', '.join(index.name for index in indexes)}; pass one of them")
        if not (files := _files(indexes[0]) if indexes else sorted(path.glob("[!.]*.safetensors"))):
            raise FileNotFoundError(f"{path} holds no .safetensors file")
        return files
    if path.suffix != ".json":
        return [path]
    try:
        shards = {Path(name): tensor for tensor, name in json.loads(path.read_bytes())["weight_map"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f'{path} is not an index with a "weight_map" from tensors to files: {error!r}') from None
    for shard, tensor in shards.items():
        if shard.is_absolute() or ".." in shard.parts:
            raise ValueError(f"{path} puts {tensor} in {shard}, which is outside its folder")
        if not (path.parent / shard).is_file():
            raise FileNotFoundError(f"{path} puts {tensor} in {shard}, which is missing")
    return [path.parent / shard for shard in shards]


@dataclass(frozen=True)
class Mxfp8Weight:
    """One weight of a checkpoint, by the names of its two tensors."""

    elements: str
    scales: str

    def read(self, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """e4m3 `[N, K]` and plain uint8 `[N, K / 32]`."""
        elements, scales = tensors[self.elements], tensors[self.scales].view(torch.uint8)
        plain = (len(elements), elements.shape[1] // 32)
        return elements, scales if scales.shape == plain else torch.from_numpy(unswizzle(scales.numpy(), *plain))


def find_mxfp8(tensors: Tensors, prefix: str, shape: tuple[int, ...]) -> Mxfp8Weight | None:
    """The weight of the module with that prefix, or None if it is not quantised. Any other form is refused."""
    stored = [(prefix + elements, prefix + scales) for elements, scales in _LAYOUTS if prefix + elements in tensors]
    if not stored:
        return None
    name, dtype = stored[0][0], tensors[stored[0][0]].dtype
    if name == prefix + "weight" and dtype.is_floating_point and dtype.itemsize > 1:
        return None
    if dtype != torch.float8_e4m3fn:
        raise ValueError(f"{name} has dtype {dtype}, which is another quantisation; {_MXFP8}")
    if fault := misfit(name, tensors[name], shape, (dtype,)):
        raise ValueError(fault)
    scale_name = next((scales for _, scales in stored if scales in tensors), None)
    if scale_name is None:
        raise ValueError(f"{name} has no scale; expected {' or '.join(scales for _, scales in stored)}")

    (n, k), scales = shape, tensors[scale_name]
    if scales.dtype not in SCALE_TYPES:
        raise ValueError(f"{scale_name} has dtype {scales.dtype}, which is another quantisation; {_MXFP8}")
    if k % 32:
        raise ValueError(f"{name} has shape {shape}; MXFP8 needs a multiple of 32 columns")
    # torchao may swizzle its scales. They are then four times as wide as plain ones, so the shape tells which it did.
    shapes = [(n, k // 32), *([(32 * ceil_div(n, 128), 16 * ceil_div(k, 128))] if name.endswith("qdata") else [])]
    if scales.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"{scale_name} has shape {tuple(scales.shape)}; expected {expected}, since {_MXFP8}")
    return Mxfp8Weight(name, scale_name)

"""The files of a checkpoint."""

import json
import logging
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import torch

log = logging.getLogger("nvkern")


def open_files(files: Iterable[Path]) -> dict[str, torch.Tensor]:
    """The tensors map the files, so nothing is read until it is used."""
    tensors: dict[str, torch.Tensor] = {}
    for file in files:
        shard = _open(file)
        if repeated := tensors.keys() & shard.keys():
            raise ValueError(f"{min(repeated)} is in {file} and in another file; pass one checkpoint's file or index")
        tensors |= shard
    return tensors


def _open(file: Path) -> dict[str, torch.Tensor]:
    if file.suffix == ".bin":
        return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    try:
        with safetensors.safe_open(file, "pt") as opened:
            return {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 (it is not iterable)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is not a whole safetensors file ({error}); download it again") from None


def settings_beside(path: Path, name: str) -> dict[str, Any]:
    """The JSON file of that name in a checkpoint's folder. It is empty if there is none."""
    file = (path if path.is_dir() else path.parent) / name
    return json.loads(file.read_bytes()) if file.is_file() else {}


def choose(found: list[Path], prefers_shards: bool) -> list[Path]:
    """`found`, unless it is one file beside the shards of another save, and those are preferred. It warns of both.

    When transformers saves shards over one file, it leaves that file, and goes on loading it. When it saves one file
    over shards, it deletes those. So in a folder that only it has written, the shards are the newer.
    """
    if len(found) != 1 or (whole := found[0]).suffix != ".safetensors":
        return found
    stem, dot, variant = whole.stem.partition(".")
    try:
        shards = files_of(index := whole.with_name(f"{stem}.safetensors.index{dot}{variant}.json"))
    except (FileNotFoundError, ValueError):
        return found
    if whole in shards:
        return found
    log.warning(
        "nvkern: %s holds both %s and the shards of %s, so %s; delete the older",
        *(whole.parent, whole.name, index.name, "the shards are read" if prefers_shards else "the one file is read"),
    )
    return shards if prefers_shards else found


def files_of(path: Path) -> list[Path]:
    """Those of a file, an index or a folder."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; pass a local folder, .safetensors file or index")
    if path.is_dir():
        indexes = sorted(path.glob("[!.]*.safetensors.index.json"))
        if len(indexes) > 1:
            raise ValueError(f"{path} has the indexes {', '.join(index.name for index in indexes)}; pass one of them")
        if indexes:
            whole = indexes[0].with_name(indexes[0].name.removesuffix(".index.json"))
            return choose([whole], prefers_shards=True) if whole.is_file() else files_of(indexes[0])
        if not (files := sorted(path.glob("[!.]*.safetensors"))):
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

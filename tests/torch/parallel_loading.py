"""One rank of test_torch_parallel_loading.py: it loads each folder that it is given, runs it, and saves it again."""

import sys
from pathlib import Path

import torch
from transformers.distributed import DistributedConfig

from nvkern.torch import from_pretrained
from tests.support.pretrained_cases import IDS, packed_layers


def run(folder):
    """A folder's name has the kind of parallelism, and then any format to quantise to."""
    kind, _, format = folder.name.partition(" ")[0].partition("-")
    experts = {"ep_size": 2} if hasattr(DistributedConfig, "ep_size") else {"enable_expert_parallel": True}
    config = DistributedConfig(tp_size=2, **experts if kind == "ep" else {})
    try:
        model = from_pretrained(folder, format=format or None, distributed_config=config)
    except ValueError as error:
        return str(error)
    with torch.no_grad():
        logits = model(IDS).logits
    model.save_pretrained(folder / "saved")
    shapes = {name: tuple(next(layer.parameters()).shape) for name, layer in packed_layers(model).items()}
    return {"logits": logits, "with gradients": model(IDS).logits.detach(), "shapes": shapes}


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for folder in map(Path, sys.argv[1:]):
        torch.save(run(folder), folder / f"rank {torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()

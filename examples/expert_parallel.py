"""A layer of INT4 experts, split between ranks with torch.distributed.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py [--device cpu] [--save FILE]

Each rank holds a run of the experts. It routes all the tokens, and `first_expert` makes `moe` pass over the slots of
other ranks' experts. One all-reduce then adds the ranks' shares. It runs over NCCL with a GPU for each rank, or over
gloo on host arrays.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist

import nvkern

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, TOKENS = 256, 128, 13, 4, 8


class Layer:
    """The experts of one rank. The weights are seeded, so all ranks agree. A real model's come from a checkpoint."""

    def __init__(self, rank: int, ranks: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)

        def seeded(*shape: int) -> torch.Tensor:
            return (torch.randn(shape, generator=generator) * shape[-1] ** -0.5).bfloat16()

        def packed(weight: torch.Tensor) -> nvkern.PackedWeight:
            return nvkern.PackedWeight(*nvkern.quantize(weight.to(device), "int4"), "int4")

        own = slice(EXPERTS * rank // ranks, EXPERTS * (rank + 1) // ranks)
        shapes = (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
        self.router, self.first_expert = seeded(EXPERTS, HIDDEN).to(device), own.start
        self.routed = [packed(seeded(EXPERTS, *shape)[own]) for shape in shapes]
        # Every token goes through the shared expert, so only one rank may add it.
        self.shared = [packed(seeded(*shape)) for shape in shapes] if rank == 0 else None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        logits = nvkern.linear(x, self.router)
        ids, weights = nvkern.moe_route(logits, TOP_K, scoring="sigmoid", renormalize=True, scale=2.5)
        shared = self.shared and nvkern.linear(nvkern.linear(x, self.shared[0], activation="swiglu"), self.shared[1])
        return nvkern.moe(x, ids, weights, *self.routed, addend=shared, first_expert=self.first_expert)


def tokens() -> torch.Tensor:
    return torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(1)).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", metavar="FILE", help="write the result there, with torch.save")
    arguments = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun")
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if ranks > EXPERTS:
        parser.error(f"{ranks} ranks cannot share {EXPERTS} experts")
    device = torch.device(arguments.device)
    if device.type == "cuda":
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            parser.error(f"each rank needs a GPU, and there are {torch.cuda.device_count()}; try --device cpu")
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    x = tokens().to(device)
    y = Layer(rank, ranks, device)(x).float()
    dist.all_reduce(y)
    dist.destroy_process_group()

    if rank == 0:
        expected = Layer(0, 1, device)(x).float()
        error = float((y - expected).norm() / expected.norm())
        print(f"{ranks} ranks on {device.type}: relative error {error:.1e} against the whole layer")
        if arguments.save:
            torch.save(y.cpu(), arguments.save)
        if not error < 2**-7:  # each rank rounds its share to bf16
            sys.exit("that is more than rounding explains")


if __name__ == "__main__":
    main()

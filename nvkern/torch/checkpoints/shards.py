"""A rank's part of a weight under transformers' tensor and expert parallelism.

transformers shards the dense parameters while they are on the meta device. Their placements then say where to cut.
"""

import io
import itertools
from typing import Any, NamedTuple

import torch

from nvkern.torch.checkpoints.plain import COLUMNS, MATRICES, ROWS, Plain


class Cut(NamedTuple):
    axis: int  # MATRICES, ROWS or COLUMNS
    ranges: list[tuple[int, int]]  # two, if the rank has some of the gate's rows and the same of up's

    def of_weight(self, whole: Plain) -> Plain:
        return Plain.join([whole.cut(self.axis, *each) for each in self.ranges], self.axis)

    def of_bias(self, whole: torch.Tensor) -> torch.Tensor:
        """Ranks that part the columns add their results, so only the first adds the bias."""
        if self.axis == COLUMNS:
            return whole if self.ranges[0][0] == 0 else torch.zeros_like(whole)
        return self.of_tensor(whole[..., None])[..., 0]

    def of_tensor(self, whole: torch.Tensor) -> torch.Tensor:
        return torch.cat([whole.narrow(self.axis, start, stop - start) for start, stop in self.ranges], self.axis)


def cut_of(parameter: Any, is_transposed: bool = False) -> Cut | None:
    """None unless it is a DTensor that is sharded."""
    cuts = []
    for index, placement in enumerate(getattr(parameter, "placements", ())):
        mesh = parameter.device_mesh
        if placement.is_replicate() or mesh.size(index) == 1:
            continue
        axis = placement.dim % parameter.ndim - parameter.ndim
        part = parameter.shape[axis] // (parts := int(getattr(placement, "split_factor", 1)))
        step, rank = -(-part // mesh.size(index)), mesh.get_local_rank(index)
        ranges = [
            (at + min(rank * step, part), at + min((rank + 1) * step, part)) for at in range(0, parts * part, part)
        ]
        cuts.append(Cut(ROWS + COLUMNS - axis if is_transposed and axis != MATRICES else axis, ranges))
    if len(cuts) > 1:
        raise ValueError("the parallel plan shards a weight twice; nvkern takes one cut of each")
    return cuts[0] if cuts else None


def gathered(cut: Cut, weight: Plain, bias: torch.Tensor | None) -> tuple[Plain, torch.Tensor | None]:
    """The whole, from each rank's part on the host. Every rank must call it."""
    ends = [0, *itertools.accumulate(stop - start for start, stop in cut.ranges)]
    own = {}
    for (start, _), local in zip(cut.ranges, itertools.pairwise(ends), strict=True):
        of_bias = bias if bias is None or cut.axis == COLUMNS else Cut(cut.axis, [local]).of_bias(bias)
        own[start] = weight.cut(cut.axis, *local), of_bias
    torch.save(own, message := io.BytesIO())  # `pickle` alone does not read FP8 tensors back
    messages: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(messages, message)
    of_ranks = [torch.load(io.BytesIO(each.getvalue()), weights_only=False) for each in messages]
    pieces = {start: piece for each in of_ranks for start, piece in each.items()}
    weights, biases = zip(*(pieces[start] for start in sorted(pieces)), strict=True)
    if bias is not None:
        bias = biases[0] if cut.axis == COLUMNS else torch.cat(biases, cut.axis + 1)
    return Plain.join(weights, cut.axis), bias

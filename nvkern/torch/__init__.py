"""nvkern in PyTorch models. Importing it also lets torch.compile trace nvkern's functions and layers."""

from nvkern import migrations
from nvkern.torch import custom_ops, kernels
from nvkern.torch.checkpoints.loading import load_checkpoint
from nvkern.torch.checkpoints.pretrained import from_pretrained
from nvkern.torch.conversion import convert
from nvkern.torch.experts import Experts
from nvkern.torch.fusion import fuse
from nvkern.torch.linear import Linear
from nvkern.torch.packed_tensor import PackedTensor
from nvkern.torch.warmup import warm_up

__all__ = ["Experts", "Linear", "PackedTensor", "convert", "from_pretrained", "fuse", "load_checkpoint", "warm_up"]

custom_ops.register()
kernels.register()
migrations.name_for_pickles(__name__)

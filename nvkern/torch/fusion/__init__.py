"""Fewer launches for the modules around a model's layers, where it is known what those modules compute."""

import torch

from nvkern.torch.fusion import hyper_connections, norms, projections, routers
from nvkern.torch.fusion.fused import Fused
from nvkern.torch.sources import has_hooks, require_module

_FUSIONS = (projections.fuse, routers.fuse, hyper_connections.fuse, norms.fuse)


def fuse(model: torch.nn.Module) -> torch.nn.Module:
    """Give the model's modules fewer launches, in place. Returns the model. `convert` and `from_pretrained` call it.

    Packed layers that share an input become one product, with the activation of a gated MLP. Routers, hyper-connections
    and RMSNorms take fused kernels. Names and state dicts stay as they are. A module with hooks is left alone, and so
    is one that might compute anything else.
    """
    require_module(model)
    for module in list(model.modules()):
        if has_hooks(module) or hasattr(module, "save_pretrained"):  # which records the class
            continue
        if isinstance(module, Fused):
            module.unfuse()
        any(each(module) for each in _FUSIONS)
    return model


Fused.restore = staticmethod(fuse)
torch.serialization.add_safe_globals([(fuse, "nvkern.torch.fuse")])

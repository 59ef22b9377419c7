"""A layer's parameters, which show torch.compile its packed weights as plain objects.

torch guards a tensor subclass in Python, before each call of a compiled graph. With hundreds of weights that holds up
every token. accelerate and torch write straight into `_parameters`, so only that dict can keep
the plain objects up to date.
"""

from collections.abc import Callable
from typing import Any

import torch

from nvkern.torch.offload import prepare_for_offloading
from nvkern.torch.packed_tensor import PackedTensor
from nvkern.torch.rounding import is_exporting


class _Attributes:
    def __init__(self, weight: PackedTensor) -> None:
        self.__dict__ = weight.__dict__


def _noted(change: Any) -> Callable:
    @torch.compiler.disable
    def noting(self: "Parameters", *args: Any, **kwargs: Any) -> Any:
        result = change(self, *args, **kwargs)
        self.plain = {name: _Attributes(each) for name, each in self.items() if isinstance(each, PackedTensor)}
        prepare_for_offloading()  # which starts with such a change, to the meta device
        return result

    return noting


class Parameters(dict):
    plain: dict[str, _Attributes]
    __init__, __setitem__, __delitem__ = map(_noted, (dict.__init__, dict.__setitem__, dict.__delitem__))
    update, pop, popitem, clear = map(_noted, (dict.update, dict.pop, dict.popitem, dict.clear))

    def __reduce__(self) -> tuple:
        return Parameters, (dict(self),)


def loaded_weight(parameters: dict, name: str) -> Any:
    """The `PackedTensor`, or its attributes where no gradient or export needs the tensor. None if it cannot run."""
    is_enough = torch.compiler.is_dynamo_compiling() and not (torch.is_grad_enabled() or is_exporting())
    if is_enough and isinstance(parameters, Parameters):
        weight: Any = parameters.plain.get(name)
        return weight if weight is not None and weight.options else None
    weight = parameters.get(name)
    return weight if isinstance(weight, PackedTensor) and weight.options else None

"""How a module gets another `forward`: it becomes an instance of a subclass of its class, with the same name.

transformers finds modules by class and by name. A `forward` on the instance would be a cycle, which keeps the weights
of a deleted model until the next garbage collection.
"""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch.fx import Proxy
from torch.nn.modules import module as every_module

from nvkern.torch.layer import wants_gradient
from nvkern.torch.sources import has_hooks


class Fused(torch.nn.Module):
    """A subclass's `forward` falls back on `super().forward`, which is the module's own."""

    restore: ClassVar[Callable]  # what fuses a module that comes out of a pickle
    _original: ClassVar[Any]
    _known_forward: ClassVar[Callable]  # that class's, when the module was fused
    _fusion: Any  # what the subclass found out about the module

    @classmethod
    def adopt(cls, module: torch.nn.Module, fusion: Any = None) -> bool:
        classes: tuple[Any, Any] = cls, type(module)
        module.__class__ = _subclass(*classes, type(module).forward)
        module._fusion = fusion
        return True

    def _steps_aside(self, x: Any = None) -> bool:
        """Whether its class has been given another `forward` since, or `x` is torch.fx's and cannot be asked about."""
        kind = type(self)
        return kind._original.forward is not kind._known_forward or type(x) is Proxy

    def unfuse(self) -> None:
        if self._original in type(self).__bases__:  # unless another library has since made a subclass of its own
            del self._fusion
            self.__class__ = self._original

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        module = memo[id(self)] = object.__new__(type(self))
        module.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return module

    def __reduce_ex__(self, protocol: Any) -> tuple:
        """A pickle holds the module as it was."""
        module = stand_in(self)
        if self.forward == types.MethodType(type(self).forward, self):  # accelerate leaves that when it removes a hook
            vars(module).pop("forward", None)
        return Fused.restore, (module,)


@functools.cache
def _subclass(fused: Any, original: Any, known_forward: Callable) -> type:
    """Its `forward` is a copy of the function, which shows the original's signature and costs no further call."""
    own = fused.forward
    forward: Any = types.FunctionType(own.__code__, own.__globals__, closure=own.__closure__)
    forward.__wrapped__ = known_forward
    members = {
        "forward": forward,
        "_original": original,
        "_known_forward": known_forward,
        "__module__": original.__module__,
    }
    return type(original.__name__, (fused, original), members)


def stand_in(module: torch.nn.Module, **tensors: torch.Tensor) -> Any:
    """A shallow copy, not fused, in which these parameters or buffers are replaced."""
    made: Any = object.__new__(module._original if isinstance(module, Fused) else type(module))
    vars(made).update({name: each for name, each in vars(module).items() if name != "_fusion"})
    for kind in "_parameters", "_buffers":
        vars(made)[kind] = {name: tensors.get(name, each) for name, each in vars(module)[kind].items()}
    return made


def is_plain(*tensors: Any) -> bool:
    """Whether an op can take them as they are, with no gradient to pass on and no autocast to obey."""
    return not (wants_gradient(*tensors) or torch._C._is_any_autocast_enabled() or tensors[0].is_meta)


def has_global_hooks() -> bool:
    return bool(every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


def kinds_of_children(module: torch.nn.Module) -> tuple[tuple[str, type], ...]:
    return tuple((name, type(child)) for name, child in module.named_children())


def may_skip(module: torch.nn.Module, children: tuple[tuple[str, type], ...]) -> bool:
    """Whether these children are still of these kinds, and no hook waits for their calls."""
    for name, kind in children:
        if type(child := module._modules.get(name)) is not kind or has_hooks(child) or has_global_hooks():
            return False
    return True


def is_of_transformers(module: torch.nn.Module) -> bool:
    """Whether its `forward` is that of one of transformers' own models, and its tensors are ordinary ones."""
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    tensors = (*module.parameters(False), *module.buffers(False))
    return home.startswith("transformers.models.") and all(
        type(each) in (torch.Tensor, torch.nn.Parameter) for each in tensors
    )


def drawn(seed: int, *shape: int) -> torch.Tensor:
    """Normal values for a trial on the host. They leave the caller's random numbers alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")

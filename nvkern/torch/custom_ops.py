"""Every op as `torch.ops.nvkern.<name>`, and as `<name>_out`, which writes into given tensors.

Only a call that is traced or counted is sent to them, so an ordinary one never passes through torch's dispatcher. An op
with no public function of its name is `_<name>`. Files from torch.export store names and schemas, so a schema may only
grow at its end, by arguments that have defaults.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils.flop_counter import _FlopCounterMode, register_flop_formula

import nvkern
from nvkern.core import checks, dispatch
from nvkern.core.plan import OPS, Arguments, Op
from nvkern.interop.adapter import NO_BACKWARD
from nvkern.interop.arrays import transposed
from nvkern.interop.staging import STAGERS, Stager
from nvkern.interop.torch_adapter import FROM_TORCH, TO_TORCH
from nvkern.interop.view import Layout, row_major_strides
from nvkern.runtime.kernel import Kernel, launch
from nvkern.torch.flops import FLOPS
from nvkern.torch.kernels import traced_launch

_LIBRARY = torch.library.Library("nvkern", "DEF")
_NAMES = {name: name if name in nvkern.__all__ else f"_{name}" for name in OPS}
_is_jit_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack


def register() -> None:
    _define("_no_backward", "(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor", _raise, _fake_gradient)
    for op in OPS.values():
        if not (op.loads_weights and op.in_place):  # one that fills part of a layer is no function of its inputs alone
            _register(op)
    torch.compiler.substitute_in_graph(dispatch.call)(_traced_call)
    torch.compiler.substitute_in_graph(transposed)(_traced_transposed)
    STAGERS.extend(
        [Stager(_has_tracer, _staged_call, traced_launch), Stager(_has_watcher, _watched_call, _watched_launch)]
    )


def _has_tracer(arrays: Sequence[Any], stream: Any) -> bool:
    """Those of FakeTensorMode, torch.export and functionalize have no memory. Under that mode, no new tensor has."""
    tensors = [each for each in arrays if isinstance(each, torch.Tensor)]
    if tensors and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
        return True
    return any(isinstance(each, FakeTensor | FunctionalTensor) or torch._is_functional_tensor(each) for each in tensors)


def _staged_call(op: Op, arrays: tuple, options: tuple, scalars: tuple, out: Any, pdl: Any, stream: Any) -> Any:
    """torch.func.functionalize can undo the writes of torch's own ops only, so there a copy does the writing."""
    targets = out if isinstance(out, tuple | list) else (out,)
    if out is None or not all(map(torch._is_functional_tensor, targets)):
        return _traced_call(op, arrays, options, scalars, out, pdl, stream)
    results = _traced_call(op, arrays, options, scalars, None, pdl, stream)
    for target, result in zip(targets, results if len(op.outputs) > 1 else (results,), strict=True):
        result = result.view(torch.uint8) if target.dtype is torch.uint8 and result.itemsize == 1 else result
        if (target.dtype, target.numel()) != (result.dtype, result.numel()):
            found, expected = (f"{each.dtype} {tuple(each.shape)}" for each in (target, result))
            raise ValueError(f"out is {found}; expected {expected}")
        target.copy_(result.view(target.shape))
    return out


def _is_mode_watching() -> bool:
    return bool(get_proxy_mode()) or any(type(each) is _FlopCounterMode for each in _get_current_dispatch_mode_stack())


def _has_watcher(arrays: Sequence[Any], stream: Any) -> bool:
    """torch.jit.trace, make_fx and the FLOP counter run on real tensors, and see only torch's ops."""
    is_watched = _is_jit_tracing() or (_dispatch_modes() and _is_mode_watching())
    return bool(is_watched) and stream is None and all(isinstance(each, torch.Tensor | None) for each in arrays)


def _watched_call(op: Op, arrays: tuple, options: tuple, *rest: Any) -> Any:
    if _is_jit_tracing():  # TorchScript takes no bool for a Scalar
        options = tuple(int(each) if isinstance(each, bool) else each for each in options)
    elif op.loads_weights:  # not all of these are custom ops, and an order comes as a NumPy array
        with _disable_current_modes():
            arrays = tuple(x if x is None else torch.as_tensor(x, device=arrays[0].device) for x in arrays)
            return dispatch.call(op, arrays, options, *rest)
    return _traced_call(op, arrays, options, *rest)


def _watched_launch(kernel: Kernel, *call: Any) -> None:
    if _is_jit_tracing():
        raise RuntimeError("torch.jit.trace cannot record an nvkern.Kernel; use torch.export or torch.compile")
    if get_proxy_mode():
        traced_launch(kernel, *call)
    else:  # the FLOP counter has no formula for it
        with _disable_current_modes():
            launch(kernel, *call)


def layer_call(op: Op, arrays: tuple, options: tuple, scalars: tuple) -> Any:
    """`dispatch.call`, but torch.fx sees it too, and torch.jit before any size is read.

    A meta tensor gets the result's shape.
    """
    is_watched = not torch.compiler.is_dynamo_compiling() and (
        type(x := arrays[0]) is not torch.Tensor or x.is_meta or _is_jit_tracing()
    )
    if not is_watched:
        return dispatch.call(op, arrays, options, scalars)
    return _watched_call(op, arrays, options, scalars)


def _traced_call(
    op: Op,
    arrays: tuple,
    options: tuple = (),
    scalars: tuple = (),
    out: Any = None,
    pdl: bool | None = None,
    stream: Any = None,
) -> Any:
    """What torch.compile traces in place of `dispatch.call`."""
    if stream is not None:
        raise ValueError("stream was given, but compiled code runs on torch's current stream; leave it out")
    if out is not None:
        arrays = tuple(map(_e8m0_as_bytes, arrays))
    named = dict(zip((*op.arrays, *op.options), arrays + options, strict=True))
    added = [named.pop(name) for name in op.added]
    arguments = (*named.values(), *scalars, None if pdl is None else checks.flag("pdl", pdl))
    if op.layout_version is not None:
        arguments += (op.layout_version,)
    if out is None:
        return getattr(torch.ops.nvkern, _NAMES[op.name])(*arguments, *added)
    targets = out if isinstance(out, (tuple, list)) else (out,)
    if torch.is_grad_enabled() and any(array is not None and array.requires_grad for array in (*arrays, *targets)):
        raise RuntimeError(NO_BACKWARD)
    getattr(torch.ops.nvkern, _NAMES[op.name] + "_out")(*arguments, *map(_e8m0_as_bytes, targets), *added)
    return out


def _e8m0_as_bytes(array: torch.Tensor | None) -> torch.Tensor | None:
    """Inductor cannot lower a call that writes to one argument if any is e8m0."""
    return array.view(torch.uint8) if array is not None and array.dtype is torch.float8_e8m0fnu else array


def _traced_transposed(array: torch.Tensor) -> torch.Tensor:
    return array.mT


def _define(name: str, schema: str, run: Any, fake: Any) -> None:
    # With other strides a weight would be refused, and an activation copied.
    _LIBRARY.define(name + schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"nvkern::{name}", fake, lib=_LIBRARY)


def _register(op: Op) -> None:
    inputs = {
        **{name: f"Tensor{'?' * (name in op.optional)}" for name in op.arrays},
        **{name: "str?" if option.type is str else "Scalar?" for name, option in op.options.items()},
        **dict.fromkeys(op.scalars, "float"),
        "pdl": "bool?",
        **({} if op.layout_version is None else {"layout_version": "int"}),
    }
    targets = {f"into_{name}": f"Tensor(a{index}!)" for index, name in enumerate(op.outputs)}
    plain, into = _Parameters(op, inputs), _Parameters(op, inputs | targets)

    def run(*given: Any) -> Any:
        arrays, options, scalars, (pdl,) = plain.split(given)
        return dispatch.call(op, arrays=arrays, options=options, scalars=scalars, pdl=pdl)

    def run_into(*given: Any) -> None:
        arrays, options, scalars, (pdl, *out) = into.split(given)
        dispatch.call(
            op, arrays=arrays, options=options, scalars=scalars, out=out[0] if len(out) == 1 else out, pdl=pdl
        )

    def fake(*given: Any) -> Any:
        return _fake(op, *plain.split(given)[:2])

    def count(arrays: tuple, options: tuple, outputs: Sequence[torch.Tensor]) -> int:
        names = *op.arrays, *op.options, *op.outputs
        return FLOPS[op.name](Arguments(**dict(zip(names, (*arrays, *options, *outputs), strict=True))))

    def flops(*given: Any, out_val: Any) -> int:
        return count(*plain.split(given)[:2], out_val if len(op.outputs) > 1 else (out_val,))

    def flops_into(*given: Any, out_val: None) -> int:
        arrays, options, _, (_, *out) = into.split(given)
        return count(arrays, options, out)

    name, results = _NAMES[op.name], ", ".join("Tensor" for _ in op.outputs)
    _define(name, f"({plain.schema}) -> ({results})", run, fake)
    _define(f"{name}_out", f"({into.schema}) -> ()", run_into, lambda *given: None)
    torch.library.register_autograd(f"nvkern::{name}", _backward, setup_context=_note_inputs, lib=_LIBRARY)
    if op.name in FLOPS:
        register_flop_formula(getattr(torch.ops.nvkern, name), get_raw=True)(flops)
        register_flop_formula(getattr(torch.ops.nvkern, f"{name}_out"), get_raw=True)(flops_into)


class _Parameters:
    """Those of one schema. `types` has them by name in the op's own order; the schema has the added ones last."""

    def __init__(self, op: Op, types: dict[str, str]) -> None:
        self._op = op
        order = [*(name for name in types if name not in op.added), *op.added]
        self.schema = ", ".join(
            f"{types[name]} {name}" + (f"={op.added[name]!r}" if name in op.added else "") for name in order
        )
        self._defaults = tuple(map(op.added.get, order))
        self._in_own_order = operator.itemgetter(*map(order.index, types))
        self._ends = tuple(itertools.accumulate(map(len, (op.arrays, op.options, op.scalars))))

    def split(self, given: tuple) -> tuple[tuple, tuple, tuple, tuple]:
        """The arrays, the options, the scalars and the rest. torch leaves out last arguments that are defaults."""
        values = self._in_own_order(given + self._defaults[len(given) :])
        arrays, options, scalars = self._ends
        rest = values[scalars:]
        if self._op.layout_version is not None:
            if rest[1] != self._op.layout_version:
                raise ValueError(
                    f"the program holds weights in packed layout {rest[1]}, but this nvkern has layout "
                    f"{self._op.layout_version}; export it again, or use the nvkern that exported it"
                )
            rest = rest[:1] + rest[2:]
        return values[:arrays], values[arrays:options], values[options:scalars], rest


class _Dense(Layout):
    """It is known to be row-major, so nobody need ask whether a size that depends on data is 0 or 1."""

    def row_stride(self, row_axes: int = 1) -> int:
        return math.prod(self.shape[max(len(self.shape) - row_axes, 0) :])


def _fake(op: Op, arrays: tuple, options: tuple) -> Any:
    """The results' shapes and dtypes. The checks that need an address, and those of `out`, wait for the real call."""
    arguments = dict(zip((*op.arrays, *op.options), arrays + options, strict=True))
    for name in op.arrays:
        if (tensor := arguments[name]) is None:
            continue
        if tensor.dtype not in FROM_TORCH:
            raise ValueError(f"{name} has dtype {tensor.dtype}, which nvkern does not take")
        shape, dtype = tuple(tensor.shape), FROM_TORCH[tensor.dtype]
        # An array with a rule is copied when it breaks it, so a guard on its strides would be for nothing.
        strides = row_major_strides(shape)
        is_dense = name in op.rules or all(map(statically_known_true, map(operator.eq, tensor.stride(), strides)))
        arguments[name] = _Dense(shape, strides, dtype) if is_dense else Layout(shape, tensor.stride(), dtype)
    layouts = op.infer(Arguments(**arguments))
    results = [arrays[0].new_empty_strided(each.shape, each.strides, dtype=TO_TORCH[each.dtype]) for each in layouts]
    return results[0] if len(results) == 1 else tuple(results)


def _note_inputs(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.wanted = [(each.shape, each.dtype) if getattr(each, "requires_grad", False) else None for each in inputs]


def _backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple:
    """torch.compile traces this along with the forward pass, so the error has to come from an op, when that runs."""
    gradient = next(each for each in gradients if each is not None)
    return tuple(wanted and torch.ops.nvkern._no_backward(gradient, *wanted) for wanted in ctx.wanted)


def _raise(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise RuntimeError(NO_BACKWARD)


def _fake_gradient(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return gradient.new_empty(shape, dtype=dtype)

"""Joining calls that follow one another into one custom call, so that PDL holds between them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun

from nvkern.jax.primitive import PRIMITIVE, Wired


def overlap(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with each of its nvkern calls free to start while the preceding one still runs, as in a CUDA graph.

    The results keep their bits. Calls are joined until other JAX code needs one's result, and all the results of joined
    calls are in memory at once. It does not look into inner `jit`s or loops, so wrap a loop's body. Use it under `jit`.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; expected a function")

    @functools.wraps(function)
    def overlapped(*args: Any, **kwargs: Any) -> Any:
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        joined = ClosedJaxpr(traced.jaxpr.replace(eqns=list(_rearranged(traced.eqns))), traced.consts)
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(joined)())

    return overlapped


def _rearranged(equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Other code goes ahead of the calls that it does not need. The primitive has no effects, so none change order."""
    calls: list[JaxprEqn] = []
    made: set[Var] = set()
    for equation in equations:
        if is_ours := equation.primitive is PRIMITIVE:
            ends_run = equation.params["steps"][0].step.aliases
        else:
            ends_run = any(isinstance(each, Var) and each in made for each in equation.invars)
        if calls and ends_run:
            yield _joined(calls)
            calls, made = [], set()
        if is_ours:
            calls.append(equation)
            made.update(equation.outvars)
        else:
            yield equation
    if calls:
        yield _joined(calls)


def _joined(calls: Sequence[JaxprEqn]) -> JaxprEqn:
    """Each use of an outside value is an operand of its own, so one that the first step updates is not read later."""
    results = [each for call in calls for each in call.outvars]
    inside = {id(each): place for place, each in enumerate(results)}  # by identity, since a literal has no hash
    operands = [each for call in calls for each in call.invars if id(each) not in inside]
    outside, steps, done = iter(range(len(operands))), [], len(operands)
    for call in calls:
        places = [len(operands) + inside[id(each)] if id(each) in inside else next(outside) for each in call.invars]
        places += range(done, done := done + len(call.outvars))
        steps += [Wired(step, tuple(places[each] for each in sources)) for step, sources in call.params["steps"]]
    return calls[0].replace(invars=operands, outvars=results, params={"steps": tuple(steps)})

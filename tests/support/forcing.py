"""The one way in which a test makes a call take a plan other than its default."""

from contextlib import contextmanager
from unittest import mock

from nvkern.core import preparation
from nvkern.core.plan import Plan
from tests.support.backends import forget_plans

NO_LAUNCH = Plan({}, [])


@contextmanager
def forcing(plan, op=None):
    """Each GPU call inside, or each of `op`, takes `plan`: a `Plan`, or the number of a candidate modulo their count.

    Yields a list that holds the candidates of the latest such call. A `Plan` other than NO_LAUNCH leaves it empty.
    `plan` may also be a function of the candidates, and the list then holds what it gave.
    """
    usual, offered = preparation.select_plan, []

    def select_plan(signature, checked, gpu):
        if op not in (None, signature.op):
            return usual(signature, checked, gpu)
        if callable(plan):
            offered[:] = [plan(signature.op.choose(checked.arguments, gpu))]
            return offered[0]
        if plan is NO_LAUNCH or not isinstance(plan, Plan):
            offered[:] = signature.op.choose(checked.arguments, gpu)
        return plan if isinstance(plan, Plan) else offered[plan % len(offered)]

    forget_plans()
    try:
        with mock.patch.object(preparation, "select_plan", select_plan):
            yield offered
    finally:
        forget_plans()


def on_every_plan(op, run):
    """The results of `run()`, which calls `op` once, under each of that call's candidates."""
    with forcing(0, op) as offered:
        results = [run()]
    assert offered, f"no GPU call of {op.name} was planned"
    for plan in offered[1:]:
        with forcing(plan, op):
            results.append(run())
    return results


def form_of(plan):
    """Plans of one form run the same code."""
    return tuple((each.variant, each.cluster != (1, 1, 1)) for each in plan.launches)

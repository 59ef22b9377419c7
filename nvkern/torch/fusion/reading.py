"""What the source of a module's `forward` says. Nothing in it is run."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import NamedTuple

_LONGEST = 8192  # characters of a formula, which may double with each statement
_BRANCHING = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FACTS = ("shape", "size", "dtype", "device", "ndim", "dim")


class Use(NamedTuple):
    """`self.child(argument)`"""

    child: str
    argument: str
    statement: int
    only_splits_rows: bool  # it is followed by transformers' `.view(hidden_shape)`, which takes rows that lie apart


@functools.cache
def _definition(forward: Callable) -> ast.FunctionDef | None:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(forward))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(node, ast.FunctionDef) or [each.arg for each in node.args.args[:1]] != ["self"]:
        return None
    node.body = node.body[ast.get_docstring(node) is not None :]
    return node


@functools.cache
def formula(forward: Callable) -> str:
    """The one expression that it returns, with its locals written out and its first argument called x.

    It is empty for a function that does anything else, such as to branch.
    """
    node = _definition(forward)
    if node is None or len(node.args.args) < 2 or not node.body or not isinstance(node.body[-1], ast.Return):
        return ""
    renames = [each for each in node.decorator_list if ast.unparse(each).startswith("deprecate_kwarg(")]
    if renames != node.decorator_list or hasattr(forward, "__wrapped__") != bool(renames):
        return ""
    values, parts = {node.args.args[1].arg: "x"}, []

    def written_out(expression: ast.expr | None) -> str:
        tree = ast.parse(ast.unparse(expression) if expression else "None")
        for each in ast.walk(tree):
            if isinstance(each, ast.Name) and each.id in values:
                each.id = f"({values[each.id]})"
        return ast.unparse(ast.parse(ast.unparse(tree)))

    for statement in node.body[:-1]:
        if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
            return ""
        (target,), text = statement.targets, written_out(statement.value)
        names = target.elts if isinstance(target, ast.Tuple) else [target]
        if len(text) > _LONGEST or not all(isinstance(each, ast.Name) for each in names):
            return ""
        parts.append(text)
        for index, name in enumerate(names):
            values[ast.unparse(name)] = f"({text})[{index}]" if isinstance(target, ast.Tuple) else text
    result = written_out(node.body[-1].value)
    return result if all(part in result for part in parts) else ""  # an unused one may be there for its effects


def takes_one_argument(forward: Callable) -> bool:
    return len(inspect.signature(forward).parameters) == 2


def _is_child(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"


@functools.cache
def uses(forward: Callable) -> list[Use]:
    """The calls of a child on one variable that always happen, and are that child's only mention."""
    if (node := _definition(forward)) is None:
        return []
    mentions = [ast.unparse(each) for each in ast.walk(node) if _is_child(each)]
    has_shape = ast.unparse(node).count("hidden_shape = ") == 1 and "hidden_shape = (*input_shape, -1, " in ast.unparse(
        node
    )
    found = []
    for index, statement in enumerate(node.body):
        if not isinstance(statement, ast.Assign | ast.Return):
            continue
        for call in _unconditional(statement):
            match call:
                case ast.Call(ast.Attribute(ast.Name("self"), child), [ast.Name(argument)], []):
                    if mentions.count(f"self.{child}") == 1:
                        is_viewed = f"{ast.unparse(call)}.view(hidden_shape)" in ast.unparse(statement)
                        found.append(Use(child, argument, index, has_shape and is_viewed))
    return found


def _unconditional(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, _BRANCHING):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _unconditional(child)


def sees_one_value(forward: Callable, group: list[Use]) -> bool:
    """Whether nothing between these calls can replace their argument or write to it."""
    node, argument = _definition(forward), group[0].argument
    assert node
    statements = node.body[group[0].statement : group[-1].statement + 1]
    if not all(isinstance(each, ast.Assign | ast.Return) for each in statements):
        return False
    targets = [target for each in statements[:-1] for target in getattr(each, "targets", ())]
    nodes = [each for part in (*targets, *(s.value for s in statements)) if part for each in ast.walk(part)]  # type: ignore[attr-defined]
    mentions = sum(isinstance(each, ast.Name) and each.id == argument for each in nodes)
    attributes = [each for each in nodes if isinstance(each, ast.Attribute)]
    looks = sum(each.attr in _FACTS and ast.unparse(each.value) == argument for each in attributes)
    writes = (
        any(each.attr.endswith("_") for each in attributes)
        or any(isinstance(each, ast.keyword) and each.arg in ("out", "inplace") for each in nodes)
        or any(isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store) for each in nodes)
    )
    return not writes and mentions == len(group) + looks

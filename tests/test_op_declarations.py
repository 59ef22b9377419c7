"""An `Op` carries all that is known about it, so that adding one changes no table elsewhere."""

import ast
from pathlib import Path

import pytest

import nvkern
from nvkern.core.formats import DType
from nvkern.core.plan import OPS
from nvkern.core.token_axes import LeadingAxes
from nvkern.interop.view import Layout
from nvkern.tuning import samples

PACKAGE = Path(nvkern.__file__).parent
# What serves every op alike. The rest of `torch` is about one layer, and `gemm` and `reference` about their own ops.
GENERIC = ("cli", "core", "interop", "jax", "runtime", "tuning", "torch/custom_ops.py")

each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def lookups(source):
    """What looks like a table, or a test, keyed by names of ops or their arguments.

    One such name among other keys proves nothing, since `rows` and `data` have other senses too.
    """
    names = {name for op in OPS.values() for name in (op.name, op.public_name, *op.aliases)}
    names |= {name for op in OPS.values() for name in (*op.arrays, *op.options, *op.scalars, *op.outputs)}
    for node in ast.walk(ast.parse(source)):
        keys = [key for part in ("keys", "elts", "comparators") for key in getattr(node, part, ())]
        if keys and all(isinstance(key, ast.Constant) and key.value in names - {"out"} for key in keys):
            yield ast.unparse(node)


def test_no_generic_code_looks_up_an_op_or_an_argument_by_name():
    paths = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).as_posix().startswith(GENERIC)]
    assert paths and [each for path in paths for each in lookups(path.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize("source", ['{"mhc_post": 1}', '("format", "output_dtype")', 'name == "sqrsum"'])
def test_such_a_lookup_would_be_found(source):
    assert len(list(lookups(source))) == 1


def test_the_public_ops_are_those_that_the_package_exports():
    others = {"Error", "Kernel", "PackedWeight", "ScalingType", "SwizzleType", "transposed"}
    assert {*samples.names(), *samples.aliases()} == set(nvkern.__all__) - others


@each_op
def test_it_speaks_only_of_its_own_arguments(op):
    assert {*op.token_axes, *op.optional} <= set(op.arrays)
    assert set(op.added) <= {*op.optional, *op.options}
    assert {option.mirrors for option in op.options.values()} <= {None, *op.scalars}


@each_op
def test_an_op_with_a_sample_counts_its_tokens(op):
    assert any(isinstance(each, LeadingAxes) for each in op.token_axes.values()) == (op.sample is not None)


@pytest.mark.parametrize(("row_axes", "count", "shape"), [(0, 24, (5,)), (1, 6, (5, 4)), (2, 2, (5, 3, 4))])
def test_leading_axes_count_the_tokens_and_become_one(row_axes, count, shape):
    axes, layout = LeadingAxes(row_axes), Layout.dense((2, 3, 4), DType.INT32)
    assert (axes.count(layout), axes(layout, None, 5)) == (count, Layout.dense(shape, DType.INT32))


@pytest.mark.parametrize("name", samples.names())
def test_options_have_their_declared_types_and_mirror_their_scalars(name):
    for format in samples.sample_of(name).formats:
        for signature, scalars in samples.rehearse(name, format=format):
            op = signature.op
            for option, value in zip(op.options.values(), signature.options, strict=True):
                assert value is None or type(value) is option.type
                assert not option.mirrors or value == (scalars[op.scalars.index(option.mirrors)] != 0)

"""Scaled products whose rows end inside a 16-byte chunk. The bytes after each row are NaN."""

import pytest

from nvkern.core.plan import named_plan
from nvkern.core.strided_copy import variants_of, with_copies
from nvkern.gemm import ragged
from nvkern.runtime.gpu import TYPICAL
from tests.support import op_calls
from tests.support.gemm_cases import FP32, check_every_plan, random_case
from tests.support.guarded import placed
from tests.support.launches import check_launch

NAMES = ["fp8-e5m2-e4m3", "fp8-1x128-128x128", "mxfp8-swizzled", "mxfp4-plain", "nvfp4-global", "nvfp4-plain"]


def case_of(name, m, k, layout):
    return random_case(name, m, 48, k, "input", dtype=FP32, layout=layout, any_k=True)


@pytest.mark.parametrize(("m", "k", "layout"), [(1, 1, "padded"), (5, 137, "dense"), (70, 250, "padded")])
@pytest.mark.parametrize("name", NAMES)
def test_any_k(backend, name, m, k, layout):
    case_of(name, m, k, layout).check(backend)


@pytest.mark.parametrize("name", ["fp8-e5m2-e4m3", "nvfp4-global"])
def test_every_plan(gpu, name):
    check_every_plan(case_of(name, 13, 1033, "padded"), gpu)


@pytest.mark.parametrize("strides", [(251, 1), (1, 5)])
def test_tokens_in_any_layout(backend, strides):
    case = case_of("fp8-e5m2-e4m3", 5, 250, "padded")
    case.check(backend, case.run(backend, mat1=placed(case.a.data, strides, 3)))


def test_in_each_framework(framework):
    case_of("fp8-e5m2-e4m3", 5, 137, "dense").check(framework)


@pytest.mark.parametrize(
    ("arch", "name", "layout", "copied"),
    [
        ("sm_90a", "fp8-e5m2-e4m3", "padded", []),
        ("sm_90a", "fp8-1x128-128x128", "padded", []),
        ("sm_90a", "fp8-e5m2-e4m3", "dense", ["mat2", "mat1"]),
        ("sm_90a", "nvfp4-global", "padded", ["mat1"]),
        ("sm_89", "fp8-e5m2-e4m3", "padded", ["mat2", "mat1"]),
        ("sm_80", "mxfp8-swizzled", "dense", ["mat2", "mat1"]),
    ],
)
@pytest.mark.parametrize("m", [3, 300])
def test_only_tma_reads_such_rows_where_they_lie(arch, name, layout, copied, m):
    ((signature, checked, _),), gpu = op_calls.gemm(case_of(name, m, 250, layout)).rehearsed(), TYPICAL[arch]
    op, listed = signature.op, variants_of(signature.op, gpu)
    plans = list(op.choose(checked.arguments, gpu))
    assert all(launch.variant in listed for launch in plans[0].launches)
    for plan in plans:
        assert plan.config["kernel"] != "small" and with_copies(plan, signature, checked) is plan
        assert [each.params["source"].array for each in plan.launches if each.variant == ragged.KERNEL] == copied
        assert named_plan(op.choose(checked.arguments, gpu), plan.config) == plan
        for launch in plan.launches:
            check_launch(launch, gpu, op, checked.arguments, plan.scratch)
    small = {"kernel": "small", "warps": 1, "splits": 1, "prefetch": 0, "strips": 1}
    assert named_plan(op.choose(checked.arguments, gpu), small) is None


@pytest.mark.parametrize(("layout", "is_early"), [("padded", True), ("dense", False)])
def test_a_copy_of_b_is_not_constant(layout, is_early):
    case = random_case("fp8-e5m2-e4m3", 3, 48, 250, layout=layout, constant_b=True, any_k=True)
    assert case.default_plan(TYPICAL["sm_90a"]).launches[-1].params["early"].value == is_early

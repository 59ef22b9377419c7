"""The kernels that default plans can launch. `make variants` compiles all of them, and any other run a sample."""

import itertools
import re

import pytest

from nvkern.core.formats import HALF_TYPES, DType
from nvkern.core.plan import OPS
from nvkern.core.strided_copy import variants_of
from nvkern.gemm import choice, grouped, product, sm90, sm90_choice
from nvkern.runtime import compiler
from nvkern.runtime.gpu import ARCHITECTURES, TYPICAL
from nvkern.runtime.sources import Variant
from tests.support.variants import covering_sample, every_variant, machine_code, traits

MOST_CUBINS = 24  # of one op in one format
SHARDS = 4  # of an architecture's kernels, for xdist to spread over the cores
GEMM_FORMATS = {*product.DENSE_FORMATS, *product.PACKED_FORMATS, *product.FP8_FORMATS, *product.MICROSCALED_FORMATS}


def kernels_of_each_kind(form, gpu):
    """Fast accumulation, 128x128 scales, a gate and a plain weight's addend count as formats of their own."""
    for adds, gated in (False, False), (True, False), (True, True):
        common = {variant for variant in choice.variants([form], gpu, adds, gated) if variant.file != sm90.FILE}
        for kind in sm90_choice.kinds(form, product.Terms.usual(form, adds, gated)):
            yield kind, common.union(sm90_choice.variants(kind) if gpu.has_wgmma else ())


def kernels_of_groups(form, gpu):
    """Those of a grouped product, and of both of a layer of experts, for each type of output."""
    one, down, gate_up = (
        set(grouped.variants([form], gpu, gated, (*HALF_TYPES, DType.FP32), of_layer=of_layer))
        for gated, of_layer in [(False, False), (False, True), (True, True)]
    )
    for dtype, (label, kernels) in itertools.product(
        ("BF16", "FP16", "FP32"), {"one": one, "both": down | gate_up}.items()
    ):
        yield (form, dtype, label), {each for each in kernels if dtype in each.name}


def launched_beside(form, others):
    """One format takes one kernel of each other file. Only FP8 tokens are rounded, and no plain weight's gathered."""
    unused = {"quant/quantize.cu": form.a != "E4m3", "weights/gather.cu": form in product.DENSE_FORMATS}
    return sum(not unused.get(file) for file in {each.file for each in others})


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_an_op_has_few_cubins_in_one_format(arch):
    gpu, counts = TYPICAL[arch], {}
    kinds = dict(pair for form in GEMM_FORMATS for pair in kernels_of_each_kind(form, gpu))
    kinds |= dict(
        pair for form in GEMM_FORMATS - {*product.MICROSCALED_FORMATS} for pair in kernels_of_groups(form, gpu)
    )
    for op in OPS.values():
        listed = set(variants_of(op, gpu))
        own = {kind: kernels for kind, kernels in kinds.items() if kernels and kernels <= listed}
        others = listed.difference(*own.values())
        assert not (own and any(each.file.startswith("gemm/") for each in others - {choice.EMPTY_KERNEL})), op.name
        counts |= {(op.name, kind): len(each) + launched_beside(kind[0], others) for kind, each in own.items()}
        counts |= {} if own else {op.name: len(listed)}
    assert {key: count for key, count in counts.items() if not 0 < count <= MOST_CUBINS} == {}


def test_the_traits_of_a_kernel_are_its_arguments_by_place_and_its_format():
    found = traits(Variant("f.cu", "f<Tile<E4m3, Span<16>, 64>, Loop<2>, 64>"))
    assert {each for each in found if each[0] == "argument"} == {
        ("argument", path, value)
        for path, value in [
            (("f", 0), "Tile"),
            (("f", 0, "Tile", 0), "E4m3"),
            (("f", 0, "Tile", 1), "Span"),
            (("f", 0, "Tile", 1, "Span", 0), "16"),
            (("f", 0, "Tile", 2), "64"),
            (("f", 1), "Loop"),
            (("f", 1, "Loop", 0), "2"),
            (("f", 2), "64"),
        ]
    }


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_sample_covers_each_family_and_on_hopper_each_format_and_argument(arch):
    sample, listed = covering_sample(arch), every_variant(arch)
    assert {each.name.partition("<")[0] for each in sample} == {each.name.partition("<")[0] for each in listed}
    if arch == "sm_90a":
        assert set().union(*map(traits, sample)) == set().union(*map(traits, listed))
        hopper = {each for variant in sample if variant.file == sm90.FILE for each in traits(variant)}
        for form in GEMM_FORMATS:
            for kind in sm90_choice.kinds(form, product.Terms.usual(form)):
                formats = {
                    each for variant in sm90_choice.variants(kind) for each in traits(variant) if each[0] == "format"
                }
                assert formats <= hopper, kind


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_kernels_have_no_spills_serialised_wgmma_or_non_coherent_loads(pytestconfig, arch, shard):
    chosen = every_variant(arch) if pytestconfig.getoption("--all-variants") else covering_sample(arch)
    faults, loads = [], []
    for variant in chosen[shard::SHARDS]:
        cubin = compiler.get_cubin(compiler.program_of(variant, TYPICAL[arch]))
        assert "spill stores" in cubin.report
        # C75xx is ptxas saying that it had to serialise wgmma instructions, or to ignore setmaxnreg.
        found = re.findall(r"\b[1-9]\d* bytes spill \w+|.*\bC75\d\d\b.*", cubin.report)
        if arch == "sm_90a":
            # The compiler may move a non-coherent load, ld.global.nc in PTX, above the wait for the preceding kernel.
            loads += (own := re.findall(r"\bLDG[.\w]*", machine_code(cubin)))
            found += [load for load in own if ".CONSTANT" in load]
        faults += [f"{variant.name}: {fault}" for fault in dict.fromkeys(found)]
    assert not faults, "\n".join(faults)
    assert loads or arch != "sm_90a"

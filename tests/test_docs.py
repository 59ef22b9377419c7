"""The manual's Python samples run, and its links lead somewhere.

A page's samples run in order, in one namespace. One that says "cuda" or "cupy" needs a GPU, and no other sample may
depend on it. One for several ranks runs by itself. A tiny model in a folder of the same name stands for one of the hub.
"""

import ast
import operator
import re
import textwrap

import pytest

import nvkern
from tests.support.backends import no_collection
from tests.support.processes import ROOT, two_ranks
from tests.test_public_api import SIGNATURES, spelled

PAGES = [path.relative_to(ROOT).as_posix() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
HUB_MODELS = {"Qwen/Qwen3-30B-A3B-GPTQ-Int4": ("qwen3_moe", "gptq symmetric"), "Qwen/Qwen3-8B": ("llama", None)}


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def samples(text):
    """Each starts with enough empty lines that a traceback gives the page's own line numbers."""
    found = (match for match in FENCE.finditer(text) if match[1] == "python")
    return ["\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2]) for match in found]


def needs_gpu(sample):
    return "cuda" in sample or "cupy" in sample


def needs_ranks(sample):
    return "distributed_config" in sample


def write_models(folder, text):
    for name, (family, layout) in HUB_MODELS.items():
        if f'"{name}"' in text:
            from tests.support.pretrained_cases import export, tiny

            export(folder / name, tiny(family), layout) if layout else tiny(family).save_pretrained(folder / name)


def runs():
    for page in PAGES:
        every = [sample for sample in samples(read(page)) if not needs_ranks(sample)]
        if on_host := [sample for sample in every if not needs_gpu(sample)]:
            yield pytest.param(page, on_host, id=f"{page}-host")
        if on_host != every:
            yield pytest.param(page, every, id=f"{page}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "chosen"), list(runs()))
def test_the_samples_run(page, chosen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NVKERN_TUNING", str(tmp_path / "tuning.json"))  # a sample may tune
    write_models(tmp_path, "".join(chosen))
    namespace = {"__name__": "__main__"}
    with no_collection():  # a sample may capture a graph
        for sample in chosen:
            exec(compile(sample, ROOT / page, "exec"), namespace)


def test_the_sample_for_two_ranks_runs(tmp_path):
    (sample,) = (sample for page in PAGES for sample in samples(read(page)) if needs_ranks(sample))
    write_models(tmp_path, sample)
    (tmp_path / "sample.py").write_text(sample)
    result = two_ranks("sample.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES)
def test_no_sample_is_missed_and_each_is_python(page):
    text = read(page)
    assert len(samples(text)) == text.lower().count("```py")
    for sample in samples(text):
        compile(sample, ROOT / page, "exec")


def anchors(path):
    headings = re.findall(r"^#+ (.+)$", FENCE.sub("", read(path)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", read(page)))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)", prose):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES)
def test_the_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_missing_page_or_heading_is_caught(tmp_path):
    (tmp_path / "page.md").write_text("## `A`, b\n[1](#a-b) [2](page.md#a-b) [3](#c) ![4](gone.png) `x[5](y)`")
    assert list(broken_links(tmp_path / "page.md")) == ["#c", "gone.png"]


def test_the_manual_has_every_public_name():
    assert set(nvkern.__all__) - set(re.findall(r"\w+", "".join(map(read, PAGES)))) == set()


def test_the_manual_gives_each_signature_whole():
    blocks = (match[2] for page in PAGES for match in FENCE.finditer(read(page)) if match[1] == "text")
    lines = re.sub(r"\n +", " ", "".join(blocks))
    written = dict(re.findall(r"^(?:\w+\.)?(\w+)\((.*?)\)(?: ->.*)?$", lines, re.MULTILINE))
    members = [name for name in SIGNATURES if re.fullmatch(r"(PackedWeight|MxFp8\w+|Kernel)\.(?!_)\w+", name)]
    for name in {*nvkern.__all__, *members} - {"Error", "ScalingType", "SwizzleType"}:
        function = operator.attrgetter(name)(nvkern)
        parameters = ast.parse(f"def f({written[function.__name__]}): ...").body[0].args
        assert ast.unparse(parameters) == re.sub("^self(, )?", "", spelled(function)), name

"""Which headers a user's kernel gets, and that the cache follows them. A header's text shows in a parameter's type."""

import pytest

import nvkern
from nvkern.runtime import arguments, cache, compiler, sources
from nvkern.runtime.gpu import TYPICAL
from tests.support.processes import own_cache  # noqa: F401

pytestmark = pytest.mark.usefixtures("own_cache")

STRING = "#define QUOTE(x) #x\n#define STRING(x) QUOTE(x)\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def define(path, number):
    write(path, f"using Number = {number};")


def program(project, includes, *options):
    source = write(project / "src/k.cu", f"{includes}\n__global__ void k(Number x) {{}}")
    return nvkern.Kernel(source, "k", options=options)._program(TYPICAL["sm_90a"])


def number(project, includes, *options):
    return arguments.parameters(compiler.get_cubin(program(project, includes, *options)).probe_symbol)[0].type_name


@pytest.mark.parametrize(
    ("includes", "options", "file"),
    [
        ('#include "h.cuh"', [], "src/h.cuh"),
        ('/* c */ #include "h.cuh"', [], "src/h.cuh"),
        ('# /* a */ include /* b\n */ "h.cuh" // c', [], "src/h.cuh"),
        ('#inc\\\nlude \\\n"h.cuh"', [], "src/h.cuh"),
        ('// #include /*\n#include "h.cuh"\n// */', [], "src/h.cuh"),
        ('#include "../h.cuh"', [], "h.cuh"),
        ("#include <h.cuh>", ["-Iinc"], "inc/h.cuh"),
        ("#include <h.cuh>", ["--include-path=ROOT/inc"], "inc/h.cuh"),
        ("#include <h.cuh>", ["-Iinc "], "inc/h.cuh"),
        ("#include <h.cuh>", ["-I", " inc\r"], "inc/h.cuh"),
        ("", ["--pre-include=ROOT/h.cuh"], "h.cuh"),
        ("", ["--pre-include=ROOT/h.cuh\r\n"], "h.cuh"),
        ('#include "outer/outer.cuh"', [], "src/outer/inner.cuh"),
        ('#define H "h.cuh"\n#include H', [], "src/h.cuh"),
        ('#include "outer/names.cuh"\n#include NAMED', [], "src/named.cuh"),
        ("#include H", ["-DH=<deep/h.cuh>", "-Iinc"], "inc/deep/h.cuh"),
        ("#include H", ['-DH="ROOT/far away/h.cuh"'], "far away/h.cuh"),
        ("#include H", ['-DH="../h.cuh"'], "h.cuh"),
        (f"{STRING}#define TILE(n) STRING(tiles/t##n.cuh)\n#include TILE(64)", [], "src/tiles/t64.cuh"),
        ('#define H2 "h.cuh"\n#define PICK(n) H##n\n#include PICK(2)', [], "src/h.cuh"),
        ('#include "formats.cuh"', [], "src/formats.cuh"),
        ("#include <formats.cuh>", ["-Iinc"], "inc/formats.cuh"),
        ('#define H "gemm/scales.cuh"\n#include H', [], "src/gemm/scales.cuh"),
        (f'#include "{arguments.PROBE_HEADER}"', [], f"src/{arguments.PROBE_HEADER}"),
    ],
)
def test_an_edit_of_a_header_misses_and_nothing_else_does(project, monkeypatch, includes, options, file):
    options = [option.replace("ROOT", str(project)) for option in options]
    write(project / "src/outer/outer.cuh", '#include "inner.cuh"')
    write(project / "src/outer/names.cuh", '#define NAMED "named.cuh"')
    for c_name, name in [("short", "int16"), ("float", "float32")]:
        define(project / file, c_name)
        assert number(project, includes, *options) == name
    define(project / "src/unrelated.cuh", "int")
    monkeypatch.setenv("NVKERN_COMPILE", "error")
    assert number(project, includes, *options) == "float32"


@pytest.mark.parametrize("includes", ['#include "h.cuh"', '#define H "h.cuh"\n#include H'])
def test_a_new_file_that_shadows_another_misses(project, includes):
    for folder, c_name, name in [("second", "short", "int16"), ("first", "float", "float32"), ("src", "bool", "bool")]:
        define(project / folder / "h.cuh", c_name)
        assert number(project, includes, "-Ifirst", "-Isecond") == name


@pytest.mark.parametrize(
    ("includes", "options"),
    [
        ('#include "deep/h.cuh"\n#include "../src/deep/h.cuh"', []),
        ("#include <h.cuh>", ["-Isrc/deep"]),
        ('#include "ROOT/src/deep/h.cuh"', []),
        ("", ["--pre-include=src/deep/h.cuh"]),
    ],
)
def test_headers_may_have_a_byte_order_mark_and_crlf(project, includes, options):
    define(project / "src/deep/beside.cuh", "short")
    define(project / "src/beside.cuh", "bool")
    includes = includes.replace("ROOT", str(project))
    for text, name in [('#include "beside.cuh"', "int16"), ("using Number = float;", "float32")]:
        (project / "src/deep/h.cuh").write_text(f"#pragma once\r\nstruct Once {{}};\r\n{text}\r\n", "utf-8-sig")
        assert number(project, includes, *options) == name


def test_a_header_with_a_mark_does_not_hide_an_earlier_one_of_its_name(project):
    define(project / "first/h.cuh", "short")
    write(project / "second/h.cuh", "").write_text("using Number = float;", "utf-8-sig")
    assert number(project, '#include "h.cuh"', "-Ifirst", "-Isecond") == "int16"


def test_a_new_file_that_shadows_one_of_ours_misses(project):
    includes = '#include "base.cuh"\nusing Number = u16;'
    assert number(project, includes) == "uint16"
    write(project / "src/base.cuh", "using u16 = float;")
    assert number(project, includes) == "float32"


def test_a_new_file_that_the_source_asks_after_misses(project):
    includes = '#if __has_include("flag.cuh")\nusing Number = float;\n#else\nusing Number = short;\n#endif'
    assert number(project, includes) == "int16"
    write(project / "src/flag.cuh", "")
    assert number(project, includes) == "float32"


@pytest.mark.parametrize("ours", ["formats.cuh", "gemm/scales.cuh", "nvkern/base.cuh"])
def test_our_headers_get_our_siblings_whatever_the_user_has(project, ours):
    write(project / "src/base.cuh", "template <class Type> using Mine = Type;")
    includes = f'#include "base.cuh"\n#include "{ours}"\nusing Number = Mine<u16>;'
    assert number(project, includes, "-Isrc") == "uint16"


@pytest.mark.parametrize("options", [[], [f"-I{sources.folder() / 'include'}"]], ids=["built-in", "by-path"])
def test_our_headers_are_found_however_they_are_named(project, options):
    includes = '#define H "formats.cuh"\n#include H\n/* c */ #include <base.cuh>\nusing Number = i64;'
    assert number(project, includes, *options) == "int64"


def test_headers_and_folders_may_form_cycles(project):
    write(project / "src/h.cuh", '#pragma once\n#define H "loop/h.cuh"\n#if 0\n#include H\n#endif\nusing Number = int;')
    (project / "src/loop").symlink_to(".")
    assert number(project, '#include "h.cuh"') == "int32"


def test_a_header_that_is_edited_during_the_compile_leaves_no_entry(project):
    define(project / "src/h.cuh", "short")
    outdated = program(project, '#include "h.cuh"')
    define(project / "src/h.cuh", "float")
    compiler.get_cubin(outdated)
    assert not cache.files()

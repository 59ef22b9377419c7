import dataclasses
import fcntl
import json
import re
from unittest import mock

import numpy as np
import pytest

import nvkern
from nvkern.core.formats import DType
from nvkern.core.plan import OPS, Option, Signature
from nvkern.interop.view import Layout
from nvkern.runtime import journal
from nvkern.runtime.device import get_device
from nvkern.runtime.gpu import TYPICAL, describe
from nvkern.tuning import calls, samples, tuning_file
from nvkern.tuning.calls import Call
from tests.support.backends import forget_plans
from tests.support.processes import python, race

# Files like this exist for ever, so it never changes.
VERSION_1 = """\
{"version": 1, "op": "tgv_gemm", "arrays": {"a": {"dtype": "bfloat16", "shape": [8, 512]}, \
"b": {"dtype": "bfloat16", "shape": [512, 64], "strides": [1, 512]}}, "options": {"constant_b": false, "swizzle": 1}, \
"pdl": false, "gpu": {"name": "NVIDIA H100 80GB HBM3", "arch": "sm_90a", "sms": 132, "shared_bytes": 232448}}
{"version": 1, "op": "swizzle_scales", "arrays": {"scale": {"dtype": "uint8", "shape": [3, 4], "alignment": 2}}, \
"options": {}, "out": [{"dtype": "uint8", "shape": [512]}]}
"""
TGV = Layout.dense((8, 512), DType.BF16), Layout((512, 64), (1, 512), DType.BF16), *[None] * 5
SWIZZLE = (Layout((3, 4), (4, 1), DType.UINT8, 2),), (), (Layout.dense((512,), DType.UINT8),)
CALLS = [
    Call(Signature(OPS["tgv_gemm"], TGV, (False, 1, None)), False, TYPICAL["sm_90a"]),
    Call(Signature(OPS["swizzle_scales"], *SWIZZLE), None, None),
]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("NVKERN_RECORD", str(path := tmp_path / "new folder" / "calls.jsonl"))
    forget_plans()
    return path


def read(tmp_path, content):
    (path := tmp_path / "edited.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return calls.read(path)


def test_version_1_is_written_and_read_as_promised(file):
    for call in CALLS:
        calls.record(call)
    assert file.read_text() == VERSION_1
    assert calls.read(file) == CALLS


def test_every_ops_call_survives_the_file(file):
    formats = [(name, format) for name in samples.names() for format in samples.sample_of(name).formats]
    made = [signature for name, format in formats for signature, _ in samples.rehearse(name, format=format)]
    assert [call.signature for call in calls.read(file)] == list(dict.fromkeys(made))


def test_distinct_calls_are_recorded_with_their_gpu(file, backend):
    for rows, limit in [(3, None), (3, 7.0), (5, None), (3, None)]:
        nvkern.fused_weighted_swiglu_act_quant(backend.put(np.ones((rows, 256), np.float16)), limit=limit)
    recorded = calls.read(file)
    assert len(file.read_text().splitlines()) == 2
    assert [call.signature.arrays[0].shape for call in recorded] == [(3, 256), (5, 256)]
    assert {call.gpu and call.gpu.name for call in recorded} == {get_device(0).gpu.name if backend.on_gpu else None}


def test_a_repeated_call_does_not_reach_the_recorder(file, backend, monkeypatch):
    x = backend.put(np.ones((3, 256), np.float16))
    monkeypatch.setattr(calls, "record", record := mock.Mock())
    for _ in range(3):
        nvkern.fused_weighted_swiglu_act_quant(x)
    assert record.call_count == 1


def test_a_refused_call_is_not_recorded(file):
    with pytest.raises(ValueError, match="even"):
        nvkern.fused_weighted_swiglu_act_quant(np.ones((3, 255), np.float16))
    assert not file.exists()


def test_many_processes_record_each_call_once(file):
    shared_then_own = "[*range(1, 41), *range(100 * rank + 100, 100 * rank + 120)]"
    race(6, "import numpy, nvkern", f"for n in {shared_then_own}: nvkern.swizzle_scales(numpy.zeros((n, 4), 'uint8'))")
    rows = [json.loads(line)["arrays"]["scale"]["shape"][0] for line in file.read_text().splitlines()]
    assert sorted(rows) == [*range(1, 41), *(start + n for start in range(100, 700, 100) for n in range(20))]


def test_recording_goes_on_in_a_file_that_an_editor_saved(file):
    file.parent.mkdir()
    file.write_bytes(VERSION_1.rstrip().replace("\n", "\r\n").encode())
    third = dataclasses.replace(CALLS[0], pdl=True)
    for call in [*CALLS, third]:
        calls.record(call)
    assert calls.read(file) == [*CALLS, third]
    assert len(file.read_text().splitlines()) == 3


def test_a_file_that_cannot_be_written_is_warned_of_once_and_fails_no_call(file, caplog):
    file.mkdir(parents=True)
    assert [nvkern.swizzle_scales(np.zeros((rows, 4), np.uint8)).size for rows in (1, 129)] == [512, 1024]
    (warning,) = caplog.messages
    assert str(file) in warning


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", " \t\n\n  "),
        lambda text: text.rstrip(),
        lambda text: text.rstrip() + text,
        lambda text: f"\ufeff{text}\ufeff{text}",
        lambda text: "".join(json.dumps(json.loads(line), sort_keys=True) + "\n" for line in text.splitlines()),
    ],
    ids=["crlf", "cr", "blank lines", "no last end", "joined with no end", "joined with marks", "sorted members"],
)
def test_a_file_reads_the_same_however_it_was_saved(edit, tmp_path):
    assert read(tmp_path, edit(VERSION_1)) == CALLS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[512]}]}", "[512}]}", "line 2: Expecting ',' delimiter"),
        ('1, "op": "swizzle', '2, "op": "swizzle', "line 2: version is 2; expected 1, so upgrade nvkern"),
        ('"swizzle_scales"', '"swizle"', 'line 2: op is "swizle"; expected one of'),
        ('"strides"', '"stride"', 'line 1: b has the unknown member "stride"'),
        ("[1, 512]", "[1]", "line 1: b.strides is [1]; expected one for each axis"),
        ("[8, 512]", "[8, 504]", "line 1: "),
        ("[3, 4]", '["3", 4]', 'line 2: scale.shape[0] is "3"; expected a whole number'),
        ("[3, 4]", "[-3, 4]", "line 2: scale.shape[0] is -3"),
        ('"uint8", "shape": [3', '"u8", "shape": [3', 'line 2: scale.dtype is "u8"'),
        ('"constant_b": false, ', "", 'line 1: options lacks the member "constant_b"'),
        ('"constant_b": false', '"constant_b": "no"', 'line 1: constant_b is "no"; expected true or false'),
        ('"constant_b": false', '"constant_b": null', "line 1: constant_b is null; expected true or false"),
        ('"swizzle": 1', '"swizzle": true', "line 1: swizzle is true; expected a whole number"),
        ('"pdl": false', '"pdl": false, "pdl": true', 'line 1: the member "pdl" is repeated'),
        ('"pdl": false', '"pdl": "no"', 'line 1: pdl is "no"'),
        ('"sm_90a"', '"sm_90a -I/etc"', "line 1: gpu.arch is"),
        ("NVIDIA", "\\u001b[2J", 'line 1: gpu.name is "\\u001b[2J'),
        ('"sms": 132', '"sms": 0', "line 1: gpu.sms is 0"),
        ('"options": {}', '"options": ' + "[" * 100_000, "line 2: "),  # the words depend on Python's version
    ],
    ids=range(19),
)
def test_a_fault_names_its_line(old, new, message, tmp_path):
    assert VERSION_1.count(old) == 1
    with pytest.raises(ValueError, match=re.escape(f"edited.jsonl, {message}")):
        read(tmp_path, VERSION_1.replace(old, new))


@pytest.mark.parametrize(
    ("op", "option", "value"),
    [("moe_route", "scoring", "soft"), ("mhc_pre_big_fuse", "k", 0), ("mhc_pre", "sinkhorn_repeat", 0)],
)
def test_an_option_that_no_call_could_have_is_refused(op, option, value):
    ((signature, _),) = samples.rehearse(op)
    line = json.loads(json.dumps(calls.encode(Call(signature, None, None))))
    line["options"][option] = value
    with pytest.raises(ValueError, match=f"^{option} is {value!r}; expected"):
        calls.decode(line)


@pytest.mark.parametrize("version", [(8, 7), (10, 1), (11, 0), (8, 6), (12, 1)])
def test_every_gpu_survives_the_file(version, file):
    calls.record(call := dataclasses.replace(CALLS[0], gpu=describe("a card", *version, 16, 166912)))
    assert calls.read(file) == [call]


def test_an_op_that_gained_arguments_reads_and_writes_its_old_lines(tmp_path):
    old = CALLS[1].signature
    with mock.patch.dict(OPS):
        gains = {"arrays": ("scale", "mask"), "optional": ("mask",), "options": {"tile": Option(int)}}
        op = dataclasses.replace(old.op, **gains, added={"mask": None, "tile": 128})
        call = read(tmp_path, VERSION_1)[1]
        assert call.signature == Signature(op, (*old.arrays, None), (128,), old.out)
        assert calls.encode(call) == calls.encode(CALLS[1])
        other = Call(dataclasses.replace(call.signature, options=(64,)), None, None)
        assert calls.decode(json.loads(json.dumps(calls.encode(other)))) == other


@pytest.mark.parametrize("end", ["\n", ""], ids=["recorded on", "joined"])
def test_a_line_that_was_cut_short_anywhere_costs_only_its_call(end, tmp_path, caplog):
    first, second = VERSION_1.splitlines()
    for length in range(1, len(first)):
        caplog.clear()
        assert read(tmp_path, f"{first[:length]}{end}{second}\n{first[:length]}") == CALLS[1:]
        assert len(caplog.messages) == 2 and "line 1: skipping a call that was cut short" in caplog.messages[0]


def test_recording_goes_on_after_the_half_line_of_a_killed_writer(file):
    file.parent.mkdir()
    file.write_text(VERSION_1[:70])
    for call in CALLS:
        calls.record(call)
    assert file.read_text() == f"{VERSION_1[:70]}\n{VERSION_1}"


PROGRAM = """
import os, resource, signal, numpy, nvkern
name = os.environ["NVKERN_RECORD"]
def call(rows): nvkern.swizzle_scales(numpy.zeros((rows, 4), "uint8"))
def limit(size): resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
"""


def recorded_rows(file):
    return [json.loads(line)["arrays"]["scale"]["shape"][0] for line in file.read_text().splitlines()]


def test_a_failed_write_leaves_no_half_line_and_is_made_up_for(file):
    steps = "call(1); size = os.path.getsize(name); limit(size + 50); call(2); assert os.path.getsize(name) == size"
    result = python("-B", "-c", f"{PROGRAM}{steps}; limit(10**6); call(3); os._exit(0)")
    assert result.returncode == 0 and "File too large" in result.stderr
    assert recorded_rows(file) == [1, 2, 3]


@pytest.mark.parametrize("change", ["deleted", "emptied", "replaced", "overwritten"])
def test_no_call_is_lost_with_the_file(change, file):
    theirs = [dataclasses.replace(CALLS[0], pdl=pdl) for pdl in (True, None)]
    text = "".join(json.dumps({"version": 1, **calls.encode(call)}) + "\n" for call in theirs)
    calls.record(CALLS[0])
    if change in ("deleted", "replaced"):
        file.unlink()
    if change != "deleted":
        file.write_text("" if change == "emptied" else text)
    calls.record(CALLS[1])
    assert calls.read(file) == (CALLS if change in ("deleted", "emptied") else theirs + CALLS)


def test_a_file_that_is_deleted_after_the_last_new_call_is_back_at_exit(file):
    assert python("-c", f"{PROGRAM}call(1); call(2); os.remove(name); call(1)").stderr == ""
    assert recorded_rows(file) == [1, 2]


def test_the_file_stays_where_it_was_when_the_program_changes_its_folder(tmp_path):
    (tmp_path / "other").mkdir()
    python("-c", f"{PROGRAM}call(1); os.chdir('other'); call(2)", cwd=tmp_path, NVKERN_RECORD="calls.jsonl")
    assert recorded_rows(tmp_path / "calls.jsonl") == [1, 2] and not list((tmp_path / "other").iterdir())


def test_a_lock_that_is_never_freed_is_waited_for_once_and_costs_no_call(file, monkeypatch):
    monkeypatch.setattr(journal, "LOCK_WAIT_S", 0.05)
    file.parent.mkdir()
    with file.open("w") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        calls.record(CALLS[0])
        with mock.patch("time.sleep", side_effect=AssertionError):
            calls.record(CALLS[1])
        assert calls.read(file) == CALLS


TUNING = '{\n  "version": 2,\n  "entries": [\n    {\n      "call": {"op": "mhc_post", "arrays": {}}\n    }\n  ]\n}\n'


@pytest.mark.parametrize(
    "content",
    [
        TUNING.encode(),
        TUNING.replace("\n", "").encode(),
        b'{"text": "a data set"}\n',
        b"import os\n",
        b"\xff\0" * 10**5,
    ],
    ids=["tuning", "tuning on one line", "other JSON lines", "text", "binary"],
)
def test_a_file_of_another_kind_is_left_alone(content, file, caplog):
    file.parent.mkdir()
    file.write_bytes(content)
    for call in CALLS:
        calls.record(call)
    (warning,) = caplog.messages
    assert "this is no calls file" in warning and file.read_bytes() == content


def test_the_tuning_file_is_refused_even_before_it_exists(file, tmp_path, monkeypatch, caplog):
    (tmp_path / "link").symlink_to(file)
    monkeypatch.setenv("NVKERN_TUNING", str(tmp_path / "link"))
    calls.record(CALLS[0])
    assert "is the tuning file" in caplog.text and not tuning_file.path().exists()


@pytest.mark.parametrize(("value", "warnings"), [("0", 0), ("False", 0), ("off", 0), (" ", 0), ("1", 1), ("true", 1)])
def test_a_switch_is_no_name_of_a_file(value, warnings, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NVKERN_RECORD", value)
    for call in CALLS:
        calls.record(call)
    assert not list(tmp_path.iterdir())
    assert len(caplog.messages) == caplog.text.count("expected the path of a file") == warnings


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(ValueError, match="line 1: the text is not UTF-8"):
        read(tmp_path, VERSION_1.encode("utf-16"))

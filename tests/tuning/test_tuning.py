import dataclasses
import fcntl
import json
import signal
from unittest import mock

import numpy as np
import pytest

import nvkern
from nvkern import migrations
from nvkern.cli import main
from nvkern.core import plan, preparation, sampling
from nvkern.core.formats import DType
from nvkern.core.plan import OPS
from nvkern.interop.general import Buffer
from nvkern.interop.view import Layout
from nvkern.runtime.device import get_device
from nvkern.runtime.gpu import TYPICAL
from nvkern.tuning import bench, comparison, operands, samples, self_check, tokens, tuner, tuning_file
from nvkern.tuning.calls import Call
from nvkern.tuning.search import DEFAULT, Candidate, search
from tests.support.fake_driver import A100, T4, Card, installed
from tests.support.processes import (
    finish,
    own_tuning,  # noqa: F401
    race,
    start,
)

pytestmark = pytest.mark.usefixtures("own_tuning")

H100, POST = TYPICAL["sm_90a"], OPS["mhc_post"]

# Files like this exist for ever, so it never changes.
VERSION_1 = """\
{
  "version": 1,
  "entries": [
    {
      "call": {"op": "swizzle_scales", "arrays": {"scale": {"dtype": "uint8", "shape": [12, 4]}}, "options": {}, \
"gpu": {"name": "NVIDIA H100 80GB HBM3", "arch": "sm_90a", "sms": 132, "shared_bytes": 232448}},
      "tokens": [9, 16],
      "kernels": "0123456789abcdef",
      "config": {"threads": 64},
      "pdl": false,
      "default_us": 2.5,
      "tuned_us": 2.25
    }
  ]
}
"""
VERSION_2 = VERSION_1.replace('"version": 1', '"version": 2').replace('      "kernels": "0123456789abcdef",\n', "")


def post(count=12, h=1024):
    return samples.rehearse("mhc_post", (count, h))[0][0]


def plans_of(signature, gpu=H100):
    return list(signature.op.choose(plan.check(signature).arguments, gpu))


def selected(signature, gpu=H100):
    return preparation.select_plan(signature, plan.check(signature), gpu)


def entry_for(signature, gpu=H100, **changes):
    """It names a plan that needs 16-byte rows, and is the default at no token count."""
    config = next(each.config for each in reversed(plans_of(signature, gpu)) if each.config["columns"] == 8)
    entry = tuning_file.Entry(Call(signature, None, gpu), config, False, 3.0, 2.0)
    return dataclasses.replace(entry, **changes)


def rewrite(edit):
    content = edit(tuning_file.path().read_text())
    tuning_file.path().write_bytes(content if isinstance(content, bytes) else content.encode())
    tuning_file.forget()


@pytest.mark.parametrize("text", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_each_version_is_read_and_the_newest_is_written(text):
    tuning_file.path().write_text(text)
    (entry,) = tuning_file.table().entries(OPS["swizzle_scales"])
    assert (entry.call.gpu, entry.config, entry.pdl, entry.tuned_us) == (H100, {"threads": 64}, False, 2.25)
    tuning_file.save([entry])
    assert tuning_file.path().read_text() == VERSION_2


def test_an_upgrade_keeps_null_configs_and_entries_that_cannot_be_read():
    old = json.loads(VERSION_1)["entries"][0] | {"config": None}
    unreadable = [7, {"call": "from a fork", "config": [1]}]
    tuning_file.path().write_text(json.dumps({"version": 1, "entries": [old, *unreadable]}))
    tuning_file.save([])
    del old["kernels"]
    assert json.loads(tuning_file.path().read_text()) == {"version": 2, "entries": [old, *unreadable]}


@pytest.mark.parametrize(
    ("op", "scale", "old", "new"),
    [
        ("tgv_gemm", None, {"kernel": "flat", "width": 48}, ("direct", 128, 48, 0)),
        (
            "tgv_gemm",
            None,
            {"kernel": "narrow", "width": 32, "splits": 3, "blocks_per_sm": 2},
            ("split_k", 32, 128, 3, 1, 1, 2),
        ),
        (
            "scaled_mm",
            "float32",
            {"kernel": "wide", "width": 256, "cluster": 1, "tail": 0},
            ("persistent", 128, 256, 0, 0),
        ),
        (
            "scaled_mm",
            "uint8",
            {"kernel": "wide", "width": 256, "cluster": 2, "tail": 0},
            ("persistent", 256, 128, 1, 1),
        ),
        (
            "mxfp8_linear",
            None,
            {"kernel": "wide", "width": 192, "cluster": 2, "tail": 128},
            ("persistent", 192, 128, 1, 1, "persistent", 128, 128, 1, 1),
        ),
        ("mhc_post", None, {"columns": 8, "threads": 64}, (8, 64)),
    ],
)
def test_an_upgrade_names_the_same_tiles(op, scale, old, new):
    call = {"op": op, "arrays": {"scale_a": {"dtype": scale}} if scale else {}}
    assert tuple(migrations.TUNING_ENTRY.upgraded({"call": call, "config": old}, 1)["config"].values()) == new


def test_an_entry_serves_an_op_that_gained_arguments(caplog):
    tuning_file.save([entry := entry_for(post())])
    arrays = (*post().arrays, None)
    with mock.patch.dict(OPS):
        gains = {"arrays": (*POST.arrays, "mask"), "optional": ("mask",), "options": {"clamps": plan.Option(bool)}}
        op = dataclasses.replace(POST, **gains, added={"mask": None, "clamps": False})
        assert selected(plan.Signature(op, arrays, (False,))).config == entry.config
        assert selected(other := plan.Signature(op, arrays, (True,))) == plans_of(other)[0]
    assert not caplog.messages


def with_shortlist(signature):
    """Its op lists only one plan, and which one depends on the token count."""

    def choose(a, gpu):
        plans = list(POST.choose(a, gpu))
        return plan.Shortlist([plans[a.x.shape[0] % 2]], lambda config: plan.named_plan(plans, config))

    return dataclasses.replace(signature, op=dataclasses.replace(POST, choose=choose))


def test_an_entry_serves_while_its_plan_is_legal_though_not_listed(caplog):
    tuning_file.save([entry := entry_for(signature := post())])
    with mock.patch.dict(OPS):
        assert selected(with_shortlist(signature)).config == entry.config
    assert not caplog.messages


def test_a_plan_that_is_listed_at_one_token_count_is_timed_at_both():
    first, second = (each.config for each in plans_of(post())[:2])
    with mock.patch.dict(OPS):
        group = [Call(with_shortlist(post(count)), None, None) for count in (9, 16)]
    assert [[each.config for each in plans] for plans in bench.candidates(group, H100)] == [
        [second, first],
        [first, second],
    ]


@pytest.mark.parametrize(
    "name", [name for name in samples.names() if {"K", "I"}.isdisjoint(samples.sample_of(name).sizes)]
)
def test_but_for_the_gemms_every_plan_is_on_offer_at_every_token_count(name):
    declared = samples.sample_of(name)
    for format in declared.formats:
        sizes = [5, *(declared.usual_sizes or [4096] * (len(declared.sizes) - 1))]
        signature = samples.rehearse(name, sizes, format)[-1][0]
        resized = [tokens.resized(signature, count) for count in (1, 5, 130, 1000, 100_000)]
        assert len({frozenset(str(each.config) for each in plans_of(call)) for call in resized}) == 1


def test_token_ranges():
    expected = [(1, 1), (2, 2), (3, 4), (3, 4), (5, 8), (4097, 8192), (8193, 16384)]
    assert [tuning_file.token_range(count) for count in (1, 2, 3, 4, 5, 8192, 8193)] == expected


def test_an_entry_serves_its_range_and_shape_alone(caplog):
    tuning_file.save([entry := entry_for(post())])
    for count in (9, 12, 16):
        assert (selected(post(count)).config, selected(post(count)).pdl) == (entry.config, False)
    for other in (post(8), post(17), post(12, 2048)):
        assert selected(other) == plans_of(other)[0]
    assert not caplog.messages


def test_the_file_lies_in_the_cache_unless_another_is_named(tmp_path, monkeypatch):
    tuning_file.save([entry_for(post())])
    monkeypatch.delenv("NVKERN_TUNING")
    monkeypatch.setenv("NVKERN_CACHE_DIR", str(tmp_path / "cache"))
    assert tuning_file.path() == tmp_path / "cache/tuning.json"
    assert selected(post()) == plans_of(post())[0]


def test_an_entry_that_is_illegal_for_the_calls_strides_gives_the_default(caplog):
    tuning_file.save([entry_for(post())])
    x, *rest = post().arrays
    odd = dataclasses.replace(post(), arrays=(dataclasses.replace(x, strides=(1025, 1)), *rest))
    assert tuning_file.key_of(odd) == tuning_file.key_of(post())
    assert selected(odd) == plans_of(odd)[0]
    assert not caplog.messages


FAULTS = {
    "cut short": (lambda text: text[:-40], "tuning.json, line "),
    "a comma too many": (lambda text: text.replace("2.0", "2.0,"), "tuning.json, line 1"),
    "not UTF-8": (lambda text: text.encode("utf-16"), "line 1: the text is not UTF-8"),
    "not ours": (lambda text: "[1, 2]", "expected an object"),
    "newer": (lambda text: text.replace('"version": 2', '"version": 3'), "upgrade nvkern"),
    "corrupt entry": (lambda text: text.replace('"pdl": false', '"pdl": 7'), "entry 1: pdl is 7"),
    "widened range": (lambda text: text.replace("[9, 16]", "[1, 16]"), "entry 1: tokens is [1, 16]"),
    "unknown op": (lambda text: text.replace("mhc_post", "mhc_past"), 'entry 1: op is "mhc_past"'),
    "unknown plan": (lambda text: text.replace('"columns": 8', '"columns": "8>; evil"'), "has no plan with"),
    "not a config": (lambda text: text.replace('"columns": 8', '"columns": [8]'), "entry 1: config is"),
    "other GPU": (lambda text: text.replace('"sms": 132', '"sms": 114'), "with 114 SMs, not for"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gives_the_default_and_one_warning(fault, caplog):
    tuning_file.save([entry_for(post()), entry_for(post(100))])
    edit, words = FAULTS[fault]
    rewrite(edit)
    for count in (12, 13, 12):
        assert selected(post(count)) == plans_of(post(count))[0]
    selected(post(100))
    (warning,) = caplog.messages
    assert words in warning and str(tuning_file.path()) in warning


def test_a_corrupt_entry_spoils_no_other_and_survives_a_save():
    tuning_file.save([entry_for(post(), default_us=77), good := entry_for(post(100))])
    rewrite(lambda text: text.replace('"default_us": 77', '"from": "a later version"'))
    tuning_file.save([entry_for(post(1))])
    assert selected(post(100)).config == good.config
    assert "a later version" in tuning_file.path().read_text()


def test_a_file_that_cannot_be_read_is_never_overwritten():
    tuning_file.path().write_text("my notes")
    with pytest.raises(ValueError, match="line 1"):
        tuning_file.save([entry_for(post())])
    assert tuning_file.path().read_text() == "my notes"


def test_a_merge_that_left_two_lists_of_entries_loses_neither():
    tuning_file.save([entry_for(post())])
    rewrite(lambda text: text.replace("\n  ]\n", '\n  ],\n  "entries": []\n'))
    merged = tuning_file.path().read_text()
    with pytest.raises(ValueError, match='the member "entries" is repeated'):
        tuning_file.save([entry_for(post(100))])
    assert tuning_file.path().read_text() == merged


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace("\n", "\r").rstrip(),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True),
    ],
    ids=["windows", "cr", "reformatted"],
)
def test_a_file_reads_the_same_however_it_was_saved(edit, caplog):
    tuning_file.save([entry := entry_for(post())])
    rewrite(edit)
    assert selected(post()).config == entry.config
    assert not caplog.messages


def test_gpus_share_a_file_and_a_new_entry_replaces_the_old(caplog):
    a100 = TYPICAL["sm_80"]
    tuning_file.save([entry_for(post(9)), theirs := entry_for(post(), a100)])
    tuning_file.save([ours := entry_for(post(16), config=None)])
    assert sorted(tuning_file.table().entries(POST), key=lambda entry: entry.call.gpu.sms) == [theirs, ours]
    assert selected(post()) == dataclasses.replace(plans_of(post())[0], pdl=False)
    assert not caplog.messages


SAVER = """
from nvkern.tuning import calls, samples, tuning_file
from nvkern.runtime.gpu import TYPICAL
def save(h):
    call = calls.Call(samples.rehearse("mhc_post", (1, h))[0][0], None, TYPICAL["sm_90a"])
    tuning_file.save([tuning_file.Entry(call, None, None)])
"""


def saved_widths():
    tuning_file.forget()
    return sorted(entry.call.signature.arrays[0].shape[1] for entry in tuning_file.table().entries(POST))


def test_processes_that_save_at_once_lose_nothing():
    # Each also reads the file while the others replace it. A partial one would be warned of.
    race(4, SAVER, "for h in range(1 + rank, 41, 4):\n    save(h)\n    tuning_file.table()")
    assert saved_widths() == list(range(1, 41))


def test_a_process_killed_while_saving_loses_nothing_and_leaves_no_lock():
    stall = "import pathlib, time\npathlib.Path.replace = lambda *_: (print(flush=True), time.sleep(300))"
    process = start("-c", f"{SAVER}\nsave(1)\n{stall}\nsave(2)")
    assert process.stdout.readline() == "\n"
    process.kill()
    assert finish(process).returncode == -signal.SIGKILL
    tuning_file.save([entry_for(post(h=8))])
    assert saved_widths() == [1, 8]


def test_a_failed_write_leaves_the_file_as_it_was_and_nothing_beside_it():
    tuning_file.save([entry_for(post(h=8))])
    with mock.patch("os.fsync", side_effect=OSError("the disk is full")), pytest.raises(OSError, match="full"):
        tuning_file.save([entry_for(post(h=16))])
    assert saved_widths() == [8] and list(tuning_file.path().parent.iterdir()) == [tuning_file.path()]


def test_a_lock_that_is_never_freed_costs_no_entry(monkeypatch):
    monkeypatch.setattr(tuning_file, "LOCK_WAIT_S", 0.05)
    tuning_file.save([entry_for(post(h=8))])
    with tuning_file.path().open() as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        tuning_file.save([entry_for(post(h=16))])
    assert saved_widths() == [8, 16]


def test_a_named_file_that_does_not_exist_is_warned_of_once(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("NVKERN_TUNING", str(tmp_path / "tunning.json"))
    assert [selected(post(count)) for count in (1, 12)] == [plans_of(post(count))[0] for count in (1, 12)]
    (warning,) = caplog.messages
    assert "tunning.json, which does not exist" in warning


def test_tuning_can_be_switched_off_and_on(monkeypatch, tmp_path, caplog, capsys):
    tuning_file.save([entry := entry_for(post())])
    monkeypatch.setenv("NVKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NVKERN_TUNING", "0")
    assert selected(post()) == plans_of(post())[0]
    assert main(["tune"]) == 1 and "NVKERN_TUNING switches tuning off" in capsys.readouterr().err
    monkeypatch.setenv("NVKERN_TUNING", "1")
    assert selected(post()).config == entry.config and not caplog.messages


@pytest.fixture
def machine(monkeypatch):
    """The command, on a fake H100 behind an old card. Every plan is right there, and all take the same time."""
    monkeypatch.setattr(bench.GpuBench, "fault", lambda self, config: None)
    monkeypatch.setattr(tuner, "compile_missing", list)
    with installed([T4, Card(H100.name, 9, 0, H100.sms, H100.shared_bytes), A100]) as fake:
        yield fake


def test_it_opens_the_first_gpu_that_it_can_use_and_names_the_default_if_that_wins(machine, capsys):
    assert main(["tune", "--op", "mhc_post", "--shape", "12,64"]) == 0
    (entry,) = tuning_file.table().entries(POST)
    assert (entry.call.gpu, entry.config) == (H100, plans_of(post(12, 64))[0].config)
    assert list(machine.primaries) == [1] and "default" in capsys.readouterr().out.splitlines()[-2]


def test_with_no_arguments_it_times_what_was_warned_of_and_keeps_the_rest(machine, caplog, capsys):
    sound, foreign = entry_for(post(h=8)), entry_for(post(h=24), TYPICAL["sm_80"])
    tuning_file.save([sound, entry_for(post(h=16), config={"columns": 3}), foreign])
    for h in (8, 16, 24):
        selected(post(h=h))
    assert [message.endswith("run: nvkern tune") for message in caplog.messages] == [True, True]

    assert main(["tune"]) == 0 and "Saved 2 entries" in capsys.readouterr().out
    caplog.clear()
    assert [tuning_file.table().sound_entry(post(h=h), H100) is not None for h in (16, 24)] == [True, True]
    assert all(each in tuning_file.table().entries(POST) for each in (sound, foreign)) and not caplog.messages
    assert main(["tune"]) == 0 and "Saved 0 entries" in capsys.readouterr().out
    assert main(["tune", "--again"]) == 0 and "Saved 3 entries" in capsys.readouterr().out


def test_a_file_that_is_deleted_during_a_run_gets_the_runs_entries_back(machine, monkeypatch):
    monkeypatch.setattr(tuner, "search", lambda benches: tuning_file.path().unlink() or search(benches))
    assert main(["tune", "--op", "mhc_post", "--shape", "1,8", "1,16"]) == 0
    assert saved_widths() == [8, 16]


class Scripted:
    """A bench whose plans, named by `n`, take the given times. The first is the default."""

    def __init__(self, *times, wrong=(), without_pdl=1.5):
        self.times, self.wrong, self.without_pdl = times, wrong, without_pdl
        self.configs = [{"n": n} for n in range(len(times))]

    def fault(self, config):
        return "wrong" if (config or {"n": 0})["n"] in self.wrong else None

    def other_pdl(self, config):
        return False

    def times_us(self, candidates, replays):
        factors = {None: 1, False: self.without_pdl}
        return [self.times[(config or {"n": 0})["n"]] * factors[pdl] for config, pdl in candidates]


@pytest.mark.parametrize(
    ("benches", "winner"),
    [
        ([Scripted(10, 12, 11, 9.5, 8, 13, 9)], Candidate({"n": 4}, None)),
        ([Scripted(10, 9.8, 9.9)], Candidate({"n": 0}, None)),
        ([Scripted(10, 1, 9, wrong=[1])], Candidate({"n": 2}, None)),
        ([Scripted(10, 1, wrong=[0])], Candidate({"n": 0}, None)),
        ([Scripted(10, without_pdl=0.9)], Candidate({"n": 0}, False)),
        ([Scripted(10, 10.5, 9.9), Scripted(20, 10, 18)], Candidate({"n": 2}, None)),
        ([Scripted(10, 9), Scripted(20, 19, 1)], Candidate({"n": 1}, None)),
    ],
    ids=["fastest", "near tie", "fast but wrong", "wrong default", "pdl", "slower at one end", "illegal at one end"],
)
def test_the_search_keeps(benches, winner):
    outcome = search(benches)
    assert outcome.winner == winner
    assert (outcome.default_us, outcome.tuned_us) == tuple(benches[-1].times_us([DEFAULT, winner], 1))
    assert len(outcome.rejected) == len(benches[0].wrong)


def test_one_lucky_time_does_not_win():
    scripted = Scripted(10, 10, 10, 10, 10, 10)
    honest = scripted.times_us
    scripted.times_us = lambda each, replays: honest(each, replays) if DEFAULT in each else [10, 10, 10, 10, 1]
    assert search([scripted]).winner == Candidate({"n": 0}, None)


def test_different_defaults_that_no_plan_beats_both_stay():
    few, many = Scripted(10, 12), Scripted(10, 12)
    many.configs.reverse()
    assert search([few, many]).winner == DEFAULT


def test_a_range_is_timed_at_its_fewest_and_most_recorded_tokens():
    chosen = [Call(post(count), None, None) for count in (12, 9, 16, 17)]
    chosen += [
        Call(tokens.resized(post(), 0), None, None),
        Call(samples.rehearse("MxFp8MarlinLinear")[0][0], None, None),
    ]
    assert [[tokens.count(call.signature) for call in group] for group in tuner.groups_of(chosen)] == [[9, 16], [17]]


@pytest.mark.parametrize("dtype", [DType.FP32, DType.BF16, DType.FP16, DType.E4M3, DType.E8M0, DType.FP4])
def test_the_comparison_finds_one_poisoned_or_misplaced_element(dtype):
    expected = sampling.ordinary(Layout.dense((50, 100), dtype), np.random.default_rng(0))
    assert comparison.difference(["out"], [expected.copy()], [expected]) is None
    poisoned, misplaced = expected.copy(), expected.copy()
    poisoned.view(f"i{dtype.itemsize}")[7, 9] = -1
    values = expected.astype(np.float32)
    misplaced.flat[values.argmin()] = expected.flat[values.argmax()]
    for wrong in (poisoned, misplaced):
        assert comparison.difference(["out"], [wrong], [expected]) == "1 of the 5000 elements of out are wrong"


@pytest.mark.parametrize("dtype", [DType.FP32, DType.BF16, DType.FP16, DType.E4M3])
def test_the_comparison_allows_another_rounding_and_no_more(dtype):
    expected = sampling.ordinary(Layout.dense((5000,), dtype), np.random.default_rng(0))
    neighbours = (expected.view(f"u{dtype.itemsize}") + 1).view(expected.dtype)
    assert comparison.difference(["out"], [neighbours], [expected]) is None
    factor = 1.3 if dtype is DType.E4M3 else 1.02
    assert comparison.difference(["out"], [(expected.astype(np.float32) * factor).astype(expected.dtype)], [expected])


def test_a_call_never_tunes(backend, monkeypatch):
    monkeypatch.setattr(bench, "GpuBench", mock.Mock(side_effect=AssertionError))
    self_check.results(post(), (), lambda values, layout: backend.put(values))
    assert tuning_file.path().read_text() == ""


@pytest.mark.gpu
def test_tuning_saves_winners_that_calls_pick_up_and_a_second_run_keeps(capsys):
    command = ["tune", "--op", "mhc_post", "--shape", "64,1024"]
    assert main(command) == 0
    (entry,) = tuning_file.table().entries(POST)
    assert entry.call.gpu == get_device(0).gpu and 0 < entry.tuned_us <= entry.default_us
    printed = capsys.readouterr()
    assert f"{entry.default_us:.2f}" in printed.out and "33-64" in printed.out and not printed.err
    assert selected(post(40), entry.call.gpu).config == entry.config
    assert main(command) == 0
    assert "kept 1 from an earlier run" in capsys.readouterr().out
    assert tuning_file.table().entries(POST) == [entry]


@pytest.mark.gpu
def test_a_candidate_that_skips_part_of_the_output_is_rejected():
    def choose(a, gpu):
        yield (default := next(iter(POST.choose(a, gpu))))
        yield dataclasses.replace(default, config={"skips": 0})  # its result must not cover for the next one's
        (launch,) = default.launches
        yield plan.Plan({"skips": 1}, [dataclasses.replace(launch, grid=(launch.grid[0] - 1, 1, 1))])

    with mock.patch.dict(OPS):
        signature = dataclasses.replace(post(), op=dataclasses.replace(POST, choose=choose))
    with bench.benches([Call(signature, None, None)], get_device(0)) as benches:
        outcome = search(benches)
    ((config, fault),) = outcome.rejected
    assert config == {"skips": 1} != outcome.winner.config and "new_residual are wrong" in fault


@pytest.mark.gpu
def test_tuning_an_in_place_call_leaves_the_callers_data_alone(tmp_path, monkeypatch, capsys):
    arrays = [Buffer.from_numpy(*each, 0) for each in zip(operands.values_of(post()), post().arrays, strict=True)]
    monkeypatch.setenv("NVKERN_RECORD", str(tmp_path / "calls.jsonl"))
    nvkern.mhc_post(*arrays, out=arrays[1])
    before = [array.to_numpy().tobytes() for array in arrays]
    assert main(["tune", str(tmp_path / "calls.jsonl")]) == 0
    assert not capsys.readouterr().err and len(tuning_file.table().entries(POST)) == 1
    assert [array.to_numpy().tobytes() for array in arrays] == before


@pytest.mark.gpu
def test_an_interrupted_run_keeps_what_it_has(monkeypatch, capsys):
    monkeypatch.setattr(tuner, "search", mock.Mock(wraps=search, side_effect=[mock.DEFAULT, KeyboardInterrupt]))
    assert main(["tune", "--op", "mhc_post", "--shape", "1,512", "1,1024"]) == 130
    assert "Saved 1 entry" in capsys.readouterr().out
    assert saved_widths() == [512]

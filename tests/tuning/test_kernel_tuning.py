"""`Kernel.tune` and `Kernel.tuned`. On the fake driver a launch's time is a function of its block."""

import contextlib
import json
import shutil

import numpy as np
import pytest

import nvkern
from nvkern.runtime import stopwatch
from nvkern.tuning import tuning_file
from tests.support import fake_driver
from tests.support.fake_driver import FakeBackend, Producer
from tests.support.processes import ROOT, own_tuning  # noqa: F401
from tests.support.user_kernels import SCALE_ADD, SOURCE, emulate

pytestmark = pytest.mark.usefixtures("own_tuning")

# 48 values need 48 threads, so "short" is quick and wrong.
CANDIDATES = {name: {"grid": 1, "block": size} for name, size in {"usual": 128, "short": 32, "best": 64}.items()}
X = np.arange(48, dtype=np.float32)


@pytest.fixture
def timed(fake, monkeypatch):
    """The blocks of the launches that were timed."""
    blocks = []

    def replay_us(graph):
        (launch,) = fake._graphs[graph]
        blocks.append(launch.block[0])
        return float(launch.block[0])

    emulate(fake)
    monkeypatch.setattr(stopwatch, "stopwatch", lambda device: contextlib.nullcontext(replay_us))
    return blocks


def is_right(out, y):
    return np.array_equal(out, 2 * X) and np.array_equal(y, 1 + 2 * X)


def tune(kernel=SCALE_ADD, backend=None, **changes):
    arrays = [(backend or FakeBackend()).put(each) for each in (np.zeros_like(X), np.ones_like(X), X)]
    best = kernel.tune(*arrays, 2.0, 48, **{"key": 48, "candidates": CANDIDATES, "check": is_right} | changes)
    assert (arrays[0].host == 0).all() and (arrays[1].host == 1).all()
    return best


def entries():
    return json.loads(tuning_file.path().read_text())["entries"]


@pytest.mark.parametrize("kind", [fake_driver.Array, Producer])
def test_the_fastest_right_candidate_wins_and_is_saved(fake, timed, caplog, kind):
    assert SCALE_ADD.tuned(48, CANDIDATES) is CANDIDATES["usual"]
    assert tune(backend=FakeBackend(kind)) is CANDIDATES["best"]
    assert set(timed) == {64, 128} and not fake.memory
    assert "rejected the candidate 'short' of scale_add: check found its results wrong" in caplog.text
    (entry,) = entries()
    assert [entry[name] for name in ("kernel", "key", "launch", "tuned_us")] == ["scale_add", 48, "best", 64]
    tuning_file.forget()
    assert nvkern.Kernel(SOURCE, "scale_add").tuned(np.int64(48), CANDIDATES) is CANDIDATES["best"]


def test_it_times_again_only_if_told_to_or_if_the_winner_is_gone(timed):
    tune()
    timed.clear()
    assert tune() is CANDIDATES["best"] and not timed
    fewer = {"usual": CANDIDATES["usual"], "other": {"grid": 1, "block": 96}}
    assert SCALE_ADD.tuned(48, fewer) is fewer["usual"]
    assert tune(candidates=fewer) is fewer["other"]
    assert tune(candidates=fewer | CANDIDATES, again=True) is CANDIDATES["best"] and len(entries()) == 1


def test_an_entry_serves_only_its_own_key_source_and_gpu(timed):
    tune()
    usual = CANDIDATES["usual"]
    assert SCALE_ADD.tuned("48", CANDIDATES) is SCALE_ADD.tuned(49, CANDIDATES) is usual
    assert nvkern.Kernel(SOURCE, "scale_add", options=["-DX"]).tuned(48, CANDIDATES) is usual
    for machine in {"cards": [fake_driver.A100]}, {"version": None}:
        with fake_driver.installed(**machine):
            assert SCALE_ADD.tuned(48, CANDIDATES) is usual


def test_one_launch_is_not_taken_for_candidates():
    with pytest.raises(ValueError, match="expected launches by name"):
        SCALE_ADD.tuned(48, {"grid": 1, "block": 64})


def test_a_near_tie_keeps_the_first_and_a_wrong_first_never_wins(timed):
    close = {"first": {"grid": 1, "block": 100}, "second": {"grid": 1, "block": 99}}
    assert tune(candidates=close) is close["first"]
    bad = {"short": CANDIDATES["short"], "huge": {"grid": 1, "block": 64, "shared_bytes": 2**20}}
    assert tune(key="b", candidates=bad | close) is close["first"]
    with pytest.raises(ValueError, match=r"^no candidate of scale_add.*'short': check.*'huge': shared_bytes is"):
        tune(key="c", candidates=bad)
    assert len(entries()) == 2


def test_arrays_that_overlap_still_do_in_their_copies(timed):
    y, seen = FakeBackend().put(np.ones(49, np.float32)), []
    SCALE_ADD.tune(y[:48], y[1:], y[1:], 2.0, 48, key=0, candidates=CANDIDATES, check=lambda *x: not seen.append(x))
    assert seen[0][1].tolist() == [2] * 47 + [3] and (y.host == 1).all()


def test_it_shares_a_file_with_the_ops_even_one_of_the_first_release(timed, caplog):
    shutil.copy(ROOT / "tests/compat/0.1.0/tuning.json", tuning_file.path())
    count = len(entries())
    tune(candidates={"best": CANDIDATES["best"]})
    ops_entries = [entry for op in nvkern.core.plan.OPS.values() for entry in tuning_file.table().entries(op)]
    tuning_file.save(ops_entries)
    assert len(ops_entries) == count == len(entries()) - 1
    assert SCALE_ADD.tuned(48, CANDIDATES) is CANDIDATES["best"] and not caplog.text


@pytest.mark.parametrize("damage", [{"launch": 3}, {"key": [48]}, {"gpu": None}, {"grid": 9}])
def test_a_damaged_entry_is_warned_of_and_passed_over(timed, caplog, damage):
    tune()
    tuning_file.path().write_text(json.dumps({"version": 2, "entries": [entries()[0] | damage]}))
    tuning_file.forget()
    assert SCALE_ADD.tuned(48, CANDIDATES) is CANDIDATES["usual"] and "entry 1:" in caplog.text


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": (1, 2)}, TypeError, "key is a tuple"),
        ({"candidates": list(CANDIDATES.values())}, ValueError, "candidates is .*expected launches by name"),
        ({"candidates": {}}, ValueError, "candidates is {}"),
        ({"candidates": {64: CANDIDATES["best"]}}, ValueError, "candidates has the name 64"),
        ({"candidates": {"a": {"block": 64}}}, ValueError, r"candidates\['a'\]: .* is no launch"),
        ({"candidates": {"a": {"grid": 1, "block": 0}}}, ValueError, r"candidates\['a'\]: block is 0"),
        ({"candidates": {"a": {"grid": 0, "block": 1}}}, ValueError, r"candidates\['a'\]: grid is empty"),
        ({"check": None}, TypeError, "check is a NoneType"),
        ({"check": lambda *_: None}, TypeError, "check returned a NoneType"),
    ],
)
def test_bad_input_is_refused(fake, timed, changes, error, message):
    with pytest.raises(error, match=f"^{message}"):
        tune(**changes)
    assert not timed and not fake.memory


def test_with_tuning_switched_off_nothing_is_launched(fake, monkeypatch):
    monkeypatch.setenv("NVKERN_TUNING", "0")
    with pytest.raises(ValueError, match="NVKERN_TUNING switches tuning off"):
        tune()
    assert not fake.launches

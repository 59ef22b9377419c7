"""Real processes, for the tests of races and of the commands."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from nvkern.tuning import tuning_file

ROOT = Path(__file__).parents[2]
SETTINGS = ("NVKERN_TUNING", "NVKERN_RECORD", "NVKERN_COMPILE")


@pytest.fixture
def own_tuning(tmp_path, monkeypatch):
    """An empty tuning file, beside the usual cache."""
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NVKERN_TUNING", str(tmp_path / "tuning.json"))
    (tmp_path / "tuning.json").touch()
    tuning_file.forget()
    yield tmp_path / "tuning.json"
    tuning_file.forget()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """A cache folder that does not exist yet."""
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NVKERN_CACHE_DIR", str(tmp_path / "cache"))
    tuning_file.forget()
    yield tmp_path / "cache"
    tuning_file.forget()


def start(*arguments, cwd=ROOT, **environment):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"} | environment
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=cwd, env=environment, text=True, **pipes)


def finish(process):
    output, errors = process.communicate(timeout=300)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def python(*arguments, **options):
    return finish(start(*arguments, **options))


def two_ranks(*arguments, **options):
    """`python` under torchrun, on the host."""
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    return python(*torchrun, *arguments, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", **options)


def race(count, prepare, act):
    """Run `act` in that many processes at once, after each has run `prepare`. Each knows its `rank`."""
    code = f"import sys\nrank = int(sys.argv[1])\n{prepare}\nprint(flush=True)\nsys.stdin.readline()\n{act}"
    processes = [start("-c", code, rank) for rank in range(count)]
    for process in processes:
        assert process.stdout.readline() == "\n", finish(process).stderr
    for process in processes:
        process.stdin.write("\n")
        process.stdin.flush()
    results = [finish(process) for process in processes]
    for result in results:
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return [result.stdout for result in results]

"""Models that vLLM's engine has loaded from files give their twins' log-probabilities."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.processes import ROOT
from tests.vllm.tiny_models import EXPERTS, Checkpoint

pytestmark = pytest.mark.gpu
CASES = [("llama", "fp8 blocks"), ("qwen3_moe", "gptq"), ("qwen3_moe", "fp8 blocks"), ("gpt_oss", "gpt-oss")]


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """They all start at once, since each takes most of a minute of one core."""
    # The tests on the host may have set these.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    started = {}
    for case in CASES:
        # Every token takes every expert, or rounding would now and then change its choice.
        checkpoint = Checkpoint(tmp_path_factory.mktemp("engine"), *case, num_experts_per_tok=EXPERTS)
        with (checkpoint.folder / "log.txt").open("w") as log:
            command = [sys.executable, "-m", "tests.vllm.serving", checkpoint.folder]
            started[case] = checkpoint, subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
    yield started
    for _, process in started.values():
        process.kill()
        process.wait()


def twin(checkpoint, dtype):
    """It runs in transformers, on the host."""
    from transformers import AutoModelForCausalLM

    folder = checkpoint.folder / "twin"
    checkpoint.save(folder, {name: each.float() for name, each in checkpoint.twin.items()}, checkpoint.config)
    settings = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **settings)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def log_probabilities(model, result):
    """Those of the tokens that the engine listed at each step."""
    logits = model(torch.tensor([result["prompt"] + result["new"][:-1]])).logits[0, len(result["prompt"]) - 1 :]
    rows = zip(logits.float().log_softmax(-1), result["steps"], strict=True)
    return torch.stack([row[token] for row, step in rows for token, _ in step])


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_the_engine_gives_the_twins_log_probabilities(case, engines):
    checkpoint, process = engines[case]
    exact, rounded = twin(checkpoint, torch.float32), twin(checkpoint, checkpoint.dtype)
    process.wait(timeout=300)
    log = (checkpoint.folder / "log.txt").read_text()
    assert (checkpoint.folder / "results.json").exists(), log[-3000:]
    assert "nvkern runs" in log and "no layer" not in log
    for result in json.loads((checkpoint.folder / "results.json").read_text()):
        want = log_probabilities(exact, result)
        got = torch.tensor([value for step in result["steps"] for _, value in step])
        error, own = ((each - want).square().mean().sqrt() for each in (got, log_probabilities(rounded, result)))
        print(f"{case}, {len(result['prompt'])} tokens: error {error:.4f}, and {own:.4f} of the 16-bit twin")
        # FP8 has four bits fewer than bf16.
        assert error < own * (16 if "fp8" in case[1] and len(result["prompt"]) > 64 else 3)

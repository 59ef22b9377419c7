"""The engine's benchmark, without a GPU: its models load, and its runs survive engines that fail."""

import math
import os
import time
from types import SimpleNamespace

import pytest

from tests.vllm import host, twins
from tools.bench import engine, engine_cases
from tools.bench.engine_cases import Case


@pytest.mark.parametrize("format", engine_cases.FORMATS)
@pytest.mark.parametrize(("name", "mlp"), [("llama", {"gate_up_proj", "down_proj"}), ("qwen3", {"routed_experts"})])
def test_a_random_model_runs_on_nvkern_with_every_code(name, mlp, format, tmp_path, monkeypatch):
    def check(model, checkpoint, config):
        assert twins.taken(model) == {"qkv_proj", "o_proj", *mlp}
        assert len(next(model.model.layers[0].self_attn.o_proj.parameters()).unique()) > 250

    small = {"num_hidden_layers": 1, "hidden_size": 128, "head_dim": 128, "vocab_size": 128}
    small |= {"num_experts": 8} if name == "qwen3" else {"intermediate_size": 128}
    monkeypatch.setitem(engine_cases.MODELS, name, engine_cases.MODELS[name] | small)
    Case(name, format, "nvkern").write_config(tmp_path)
    engine_cases.fill_integer_weights()
    host.on_each_rank(check, SimpleNamespace(folder=tmp_path), load_format="dummy", dtype="bfloat16")


class Engine:
    """That of Llama's default INT4 kernels crashes, and that of its FP8 ones never starts."""

    def __init__(self, case):
        self.time = {"nvkern": 2, "humming": 3, "default": 4}[case.backend]
        if case == ("llama", "int4", "default"):
            os._exit(1)
        if case == ("llama", "fp8", "default"):
            time.sleep(600)

    def decode_ms(self, batch):
        return self.time

    prefill_ms = decode_ms


def test_each_group_is_compared_with_its_fastest_stock_engine(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "Engine", Engine)
    groups = [Case.parse(each) for each in ("llama,int4", "qwen3,fp8", "qwen3,int4")]
    records = list(engine.run(groups, 80e9, math.inf, tmp_path, ()))
    assert [each["format"] for each in records] == ["int4"] * 6 + ["fp8"] * 3
    assert ["failed" in each for each in records] == [False, True] + [False] * 4 + [True] * 3
    assert records[0]["speed_up"] == records[3]["speed_up"] == {"decode_1": 1.5, "decode_32": 1.5, "prefill": 1.5}


def test_the_engines_that_are_ready_are_timed_before_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "Engine", Engine)
    monkeypatch.setattr(engine, "_TIMING_SECONDS", 600)
    ours, stock = engine.run([Case.parse("llama,fp8,nvkern,default")], math.inf, time.monotonic() + 300, tmp_path, ())
    assert (ours["prefill_ms"], stock["failed"]) == (2, "it had not started in time")


@pytest.mark.parametrize("group", ["llama", "llama,int8", "llama,fp8,marlin"])
def test_an_unknown_name_is_refused(group):
    with pytest.raises(ValueError, match="expected one of"):
        Case.parse(group)

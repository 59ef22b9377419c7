"""vLLM's real loader, on host tensors. Importing this sets vLLM to the CPU for the whole process."""

import contextlib
import gc
import logging.handlers
import multiprocessing
import os
import tempfile
import traceback
from pathlib import Path

import torch

from tests.vllm.tiny_models import ARCHITECTURES
from tools.bench import vllm_process

_SCRATCH = tempfile.TemporaryDirectory()
os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CONFIGURE_LOGGING="0")
vllm_process.prepare(Path(_SCRATCH.name), "TransformersForCausalLM", "TransformersMoEForCausalLM", *ARCHITECTURES)

from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.layers.quantization import get_quantization_config  # noqa: E402
from vllm.model_executor.model_loader import get_model_loader  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402

# The CUDA wheel has no kernels for the CPU, which the first would insist on, and there is no accelerator to empty.
type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
torch.accelerator.empty_cache = lambda: None
LOG = logging.handlers.BufferingHandler(100)
logging.getLogger("vllm.nvkern").addHandler(LOG)
logging.getLogger("vllm.nvkern").setLevel(logging.INFO)
get_quantization_config("fp8")  # imports every method once, and not in each fork
gc.freeze()


def configured(checkpoint, **settings):
    usual = {"quantization": "nvkern", "skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 256}
    usual["compilation_config"] = {"custom_ops": ["none"]}
    return EngineArgs(str(checkpoint.folder), **usual | settings).create_engine_config()


@contextlib.contextmanager
def loaded(config, rank, meeting):
    ranks = config.parallel_config.tensor_parallel_size
    with set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(ranks, rank, f"file://{meeting}", rank, "gloo")
        distributed.initialize_model_parallel(ranks)
        yield get_model_loader(config.load_config).load_model(config, config.model_config)


def on_each_rank(check, checkpoint, ranks=1, **settings):
    """Loads the checkpoint in a fork for each rank, since vLLM keeps its groups in globals, and calls `check` there."""
    context = multiprocessing.get_context("fork")
    faults = context.Queue()

    def work(rank, meeting):
        try:
            torch.set_num_threads(1)
            config = configured(checkpoint, tensor_parallel_size=ranks, **settings)
            with loaded(config, rank, meeting) as model:
                check(model, checkpoint, config)
            faults.put(None)
        except BaseException:
            faults.put(traceback.format_exc())

    with tempfile.TemporaryDirectory() as folder:
        processes = [context.Process(target=work, args=(rank, f"{folder}/meeting")) for rank in range(ranks)]
        try:
            for process in processes:
                process.start()
            for _ in processes:
                if fault := faults.get(timeout=120):
                    raise RuntimeError(fault)
        finally:
            for process in processes:
                process.kill()
                process.join()

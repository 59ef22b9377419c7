"""Runs a tiny checkpoint in vLLM's engine on the GPU, compiled and with graphs, and saves its log-probabilities.

python -m tests.vllm.serving FOLDER
"""

import json
import os
import sys
from pathlib import Path

import torch

from tools.bench import vllm_process

# The prompts' lengths in each batch. Only the last has enough tokens to be rounded to FP8, and too many for a graph.
BATCHES = [9], [5, 6, 4], [150]
SETTINGS = vllm_process.ENGINE_SETTINGS | {"quantization": "nvkern", "kv_cache_memory_bytes": 2**26}
SETTINGS |= {"max_model_len": 256, "max_num_batched_tokens": 256, "max_num_seqs": 4}
SETTINGS |= {"compilation_config": {"max_cudagraph_capture_size": 16}}


def main(folder):
    config = json.loads((folder / "config.json").read_text())
    vllm_process.prepare(folder / "scratch", *config["architectures"])
    from vllm import LLM, SamplingParams

    llm = LLM(str(folder), **SETTINGS)
    os.environ["NVKERN_COMPILE"] = "error"
    sampling, results = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=8, detokenize=False), []
    for lengths in BATCHES:
        prompts = [torch.randint(config["vocab_size"], (length,)).tolist() for length in lengths]
        for result in llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False):
            steps = [[(token, step[token].logprob) for token in step] for step in result.outputs[0].logprobs]
            results.append(
                {"prompt": result.prompt_token_ids, "new": list(result.outputs[0].token_ids), "steps": steps}
            )
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

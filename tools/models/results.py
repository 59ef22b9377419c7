"""Converted pretrained models on a GPU, against bf16 and against the host path.

    python -m tools.models.results [encoder] [layer]

encoder  a sentence encoder's outputs against bf16
layer    a decoder layer on the GPU against the host path

With no part named it runs them all. It fails if one misses its goal. A model is a hub name or a local folder.
"""

import argparse
import copy
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.utils import cached_file

import nvkern.torch
from tools.models.texts import TEXTS

Result = tuple[str, bool]  # a line of the report, and whether it meets its goal


def encoder(arguments: argparse.Namespace) -> Iterator[Result]:
    sentences = [each for name, text in TEXTS.items() if name != "code" for each in text.split(". ")]
    inputs = AutoTokenizer.from_pretrained(arguments.encoder)(sentences, padding=True, return_tensors="pt")
    inputs = inputs.to(arguments.device)
    model = AutoModel.from_pretrained(arguments.encoder, dtype=torch.bfloat16).to(arguments.device)
    before = model(**inputs).last_hidden_state.float()
    after = nvkern.torch.convert(model)(**inputs).last_hidden_state.float()
    real = inputs.attention_mask.bool()
    pooled = torch.cosine_similarity(*((each * real[..., None]).sum(1) for each in (before, after)), -1)
    tokens = torch.cosine_similarity(before[real], after[real], -1)
    yield (
        f"cosine to bf16 of {len(pooled)} sentence embeddings: least {pooled.min():.5f} (goal 0.995), mean "
        f"{pooled.mean():.5f}; of {len(tokens)} token outputs: least {tokens.min():.5f}, mean {tokens.mean():.5f}",
        bool(pooled.min() >= 0.995),
    )


def layer(arguments: argparse.Namespace) -> Iterator[Result]:
    """The model's file need hold no more than that layer."""
    config = AutoConfig.from_pretrained(arguments.decoder)
    config.num_hidden_layers, config.vocab_size, config.pad_token_id = 1, 16, None
    model, prefix = AutoModel.from_config(config, dtype=torch.bfloat16).eval(), f"model.layers.{arguments.layer}."
    tensors = load_file(cached_file(arguments.decoder, "model.safetensors"))
    model.layers[0].load_state_dict({k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)})
    model.norm = torch.nn.Identity()
    there = nvkern.torch.convert(copy.deepcopy(model).to(arguments.device))
    host = nvkern.torch.convert(model)
    states = zip(host.state_dict().values(), there.state_dict().values(), strict=True)
    same = all(torch.equal(one.view(torch.uint8), other.view(torch.uint8).cpu()) for one, other in states)
    yield f"weights converted on {arguments.device} and on the host are {'the same' if same else 'DIFFERENT'}", same
    for tokens in (1, 16, 300):
        x = torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16)
        expected = host(inputs_embeds=x).last_hidden_state.float()
        actual = there(inputs_embeds=x.to(arguments.device)).last_hidden_state.float().cpu()
        error = float((actual - expected).norm() / (expected - x).norm())
        yield f"{tokens} tokens: error {error:.1e} of what the layer adds to its input (goal 2^-6)", error <= 2**-6


PARTS: dict[str, Any] = {"encoder": encoder, "layer": layer}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS))
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--decoder", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model of `layer`")
    parser.add_argument("--layer", type=int, default=10)
    parser.add_argument("--device", default="cuda", help="cpu tries the script out")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    if arguments.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    card = "host" if arguments.device == "cpu" else torch.cuda.get_device_name(arguments.device)
    print(f"{card}, torch {torch.__version__}", flush=True)

    start, passed = time.perf_counter(), True
    for part in map(PARTS.__getitem__, arguments.parts):
        torch.manual_seed(0)
        try:
            for line, meets in part(arguments):
                seconds = time.perf_counter() - start
                print(f"{seconds:5.1f} s  {'ok    ' if meets else 'MISSED'} {part.__name__}: {line}", flush=True)
                passed &= meets
        except Exception:  # the other parts are still worth their run
            traceback.print_exc()
            passed = False
    sys.exit(not passed)


if __name__ == "__main__":
    main()

"""What each weight format costs a real language model: its perplexity, and how far its predictions move from bf16's.

python -m tools.models.quality [--model NAME_OR_FOLDER] [--device cpu] [--formats int4 mxfp8] [--group-size 64]

It fails if an 8-bit format raises the perplexity by more than 3%.
"""

import argparse
import math
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nvkern.torch
from nvkern.weights.formats import FORMATS
from tools.models.texts import TEXTS

LARGEST_RISE = 0.03


def predictions(model: Any, texts: list[torch.Tensor]) -> torch.Tensor:
    """The log probabilities that it gives for every token but each text's first."""
    return torch.cat([model(ids[None].to(model.device)).logits[0, :-1].float().log_softmax(-1).cpu() for ids in texts])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a local folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=list(FORMATS))
    parser.add_argument("--group-size", type=int, default=128, help="for int4 and uint4")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    texts = [tokenizer(text, return_tensors="pt").input_ids[0] for text in TEXTS.values()]
    targets = torch.cat([ids[1:] for ids in texts])
    print(f"{arguments.model} on {arguments.device}, over {len(targets)} tokens\n")
    print("| Format | MB | Perplexity | Change | KL from bf16 |\n|---|---|---|---|---|")

    def report(name: str, model: Any, found: torch.Tensor) -> float:
        """Returns the rise in perplexity."""
        old, new = (math.exp(torch.nn.functional.nll_loss(each, targets)) for each in (expected, found))
        divergence = torch.nn.functional.kl_div(found, expected, reduction="batchmean", log_target=True)
        megabytes = sum(each.nbytes for each in model.parameters()) / 1e6
        print(f"| {name} | {megabytes:.0f} | {new:.2f} | {new / old - 1:+.1%} | {divergence:.4f} |", flush=True)
        return new / old - 1

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(arguments.device)
    expected, failed = predictions(model, texts), []
    report("bf16", model, expected)
    for format in arguments.formats:
        group_size = arguments.group_size if FORMATS[format].has_groups else None
        options = {"format": format, "group_size": group_size, "device": arguments.device, "dtype": torch.bfloat16}
        model = nvkern.torch.from_pretrained(arguments.model, **options)
        rise = report(f"`{format}`" + f", groups of {group_size}" * bool(group_size), model, predictions(model, texts))
        failed += [format] if FORMATS[format].per_byte == 1 and not rise <= LARGEST_RISE else []
    if failed:
        sys.exit(f"the perplexity rose by more than {LARGEST_RISE:.0%} in {', '.join(failed)}")


if __name__ == "__main__":
    main()

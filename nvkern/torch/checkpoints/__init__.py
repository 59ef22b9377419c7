"""Reading quantised checkpoints into models, and saving those again."""

import importlib
import sys


def prepare_for_saving() -> None:
    """Make transformers' `save_pretrained` know packed layers, if a model of its can exist."""
    if "transformers.modeling_utils" in sys.modules:
        importlib.import_module("nvkern.torch.checkpoints.quantizer")

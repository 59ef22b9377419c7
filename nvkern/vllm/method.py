"""What nvkern's methods for linear layers and for experts share. Each is mixed into one of vLLM's own."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from nvkern.core.plan import Signature
from nvkern.interop import view
from nvkern.interop.torch_adapter import FROM_TORCH
from nvkern.torch import rounding
from nvkern.torch.checkpoints.layouts import Layout
from nvkern.tuning.ahead import ALL_TOKENS
from nvkern.vllm.layouts import Declined
from nvkern.weights.description import Description

_CODES = "weight", "weight_packed", "qweight"
_SCALES = "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "scales"


class Nvkern:
    """Its name stands for the kernel in vLLM's log of each layer's back end."""


class Method:
    """vLLM's method makes, loads and shards the parameters. Then one packed buffer replaces each weight's tensors.

    The buffer is a parameter under the name of the weight's codes, as the repacked weights of vLLM's own kernels are.
    So vLLM can reload it in place, and finds the layer's device where it looks for it.
    """

    layout: Layout
    weight: Description  # of experts, the first of the two

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        before = set(layer._parameters)
        with skip_checkpoint_backend_selection():
            super().create_weights(layer, *arguments, **options)  # type: ignore[misc]
        self._stock_names = set(layer._parameters) - before
        # No trace of vLLM's choice of kernel may stay: its log would name it, and models would quantise tokens for it.
        self.kernel = self.fp8_linear = None
        self.experts_cls = Nvkern
        for name in "scheme", "_input_quant_key":
            vars(layer).pop(name, None)

    @property
    def supports_pre_processed_weights(self) -> bool:
        """With False, vLLM refuses its cache of weights that another process has prepared."""
        return False

    @supports_pre_processed_weights.setter
    def supports_pre_processed_weights(self, _: bool) -> None:
        """A stock method may state its own answer."""

    def calls(self, layer: Any) -> dict[Signature, range]:
        """A call of each kind that the layer makes, and the token counts at which it does."""
        raise NotImplementedError

    def _token_ranges(self, fewest_rounded: int, device: torch.device) -> dict[bool, range]:
        """By the value of `fp8_activations`. The scheduler's limit is none for an encoder's layers, or MLA's."""
        if not (self.layout.fp8_activations and rounding.rounding_pays(device)):
            return {False: ALL_TOKENS}
        return {False: range(1, fewest_rounded), True: range(fewest_rounded, ALL_TOKENS.stop)}

    def _pack(
        self, layer: Any, prefix: str, widths: Sequence[int], interleaved: bool = False
    ) -> tuple[str, Description]:
        """Returns the buffer's name and description. `widths` are the rows of each tensor that vLLM has joined."""
        # A buffer is a little larger than the codes that it replaces, so their freed blocks would pile up unused.
        torch.cuda.empty_cache()
        names = [name for name in self._stock_names if name.startswith(prefix) and name != f"{prefix}bias"]
        tensors = {name.removeprefix(prefix): getattr(layer, name).data for name in names}
        codes = next(key for key in _CODES if key in tensors)
        zeros = ("qzeros", "weight_zero_point") if self.layout.format == "uint4" else ()
        wanted = {key: tensor for key, tensor in tensors.items() if key in (codes, *_SCALES, *zeros)}
        stack = tensors[codes].shape[:-2]
        for key, scale in wanted.items():
            if scale.ndim < tensors[codes].ndim:  # one for each joined tensor, or already one for each row
                scale = scale.reshape(*stack, -1)
                if scale.size(-1) == len(widths):
                    scale = scale.repeat_interleave(torch.tensor(widths, device=scale.device), -1)
                wanted[key] = scale[..., None]
        plain = self.layout.read(wanted)
        packed = (plain.deinterleaved() if interleaved else plain).pack()
        for name in names:
            delattr(layer, name)
        layer.register_parameter(prefix + codes, torch.nn.Parameter(packed._buffer, requires_grad=False))
        return prefix + codes, packed._description


def check_sizes(dtype: torch.dtype, layout: Layout, *inputs: int) -> None:
    """`inputs` are the sizes along K of this rank's weights."""
    if dtype not in (torch.bfloat16, torch.float16):
        raise Declined(f"activations in {dtype}, where nvkern has bfloat16 and float16")
    for k in inputs:
        if k % (step := max(layout.group_size or 0, 32)):
            raise Declined(f"{k} inputs, which is not a multiple of {step}")


def layouts_of(*tensors: torch.Tensor | None) -> tuple[view.Layout | None, ...]:
    return tuple(
        None if each is None else view.Layout.dense((*each.shape,), FROM_TORCH[each.dtype]) for each in tensors
    )

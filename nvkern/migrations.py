"""The only code that knows of earlier releases: for each stored format, one step from each version to the next.

Readers upgrade what they find, and then know only the newest version. A step passes over whatever it does not
understand, so that the reader can name the fault. An array or option that an op gains needs no step: see `Op.added`.
tests/compat holds the files that each release wrote.
"""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeGuard

Stored = dict[str, Any]


@dataclass(frozen=True)
class Format:
    steps: tuple[Callable[[Stored], Stored], ...] = ()  # the first takes version 1 to 2

    @property
    def version(self) -> int:
        return len(self.steps) + 1

    def knows(self, version: Any) -> TypeGuard[int]:
        return type(version) is int and 1 <= version <= self.version

    def upgraded(self, value: Any, version: int) -> Any:
        for step in self.steps[version - 1 :] if isinstance(value, dict) else ():
            value = step(value)
        return value


def _tiling_2(config: Stored, call: Stored) -> Stored:
    """Version 1 named a Hopper GEMM by one of three forms and its width. Decoded weights were always wgmma's rows."""
    scale = call["arrays"].get("scale_a") or call["arrays"].get("a_descale")
    swap = call["op"] == "mxfp8_linear" or bool(scale and scale["dtype"] != "float32")

    def persistent(width: Any) -> Stored:
        tile_m, tile_n = (width, 128) if swap else (128, width)
        multicast = config["cluster"] - 1
        return {"kernel": "persistent", "tile_m": tile_m, "tile_n": tile_n, "swap": int(swap), "multicast": multicast}

    match config["kernel"]:
        case "small":  # its blocks had one strip of weight rows
            return config | {"strips": 1}
        case "flat":
            return {"kernel": "direct", "tile_m": 128, "tile_n": config["width"], "multicast": 0}
        case "narrow":
            tile = {"kernel": "split_k", "tile_m": config["width"], "tile_n": 128}
            return tile | {
                "splits": config["splits"],
                "planes": 1,
                "turns": 1,
                "blocks_per_sm": config["blocks_per_sm"],
            }
        case "wide":
            tail = persistent(config["tail"]) if config["tail"] else {}
            return persistent(config["width"]) | {f"tail_{name}": value for name, value in tail.items()}
    return config


def _tuning_entry_2(entry: Stored) -> Stored:
    """Version 1 also had a digest of the op's sources. A null config stays, since it names no plan to keep."""
    entry = {name: member for name, member in entry.items() if name != "kernels"}
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        entry["config"] = _tiling_2(entry["config"], entry["call"])
    return entry


def _layer_2(state: Stored) -> Stored:
    """Version 1 had a sample of its weight in place of a checksum. None passes the reader's check, and -1 fails it."""
    weight, scale = state["weight"], state["scale"]
    if weight is None or getattr(weight, "is_meta", False):
        return state | {"checksum": None}
    sample = weight[0, :32].tolist() + [row[0] for row in scale[:16].tolist()]  # CuPy would compile for a column
    return state | {"checksum": None if sample == state["sample"] else -1}


def _torch_layer_2(state: Stored) -> Stored:
    """Version 1 was an MXFP8 `Linear` with no parameters, whose weight had no dtype."""
    module, weight, bias = state["module"], state["weight"], state["bias"]
    record = {
        "version": 1,
        "format": "mxfp8",
        "group_size": None,
        "shape": tuple(weight.shape),
        "dtype": "float16" if bias is not None and str(bias.dtype) == "torch.float16" else "bfloat16",
        "tensors": {"": weight, "_scale": state["scale"]},
        "checksum": _layer_2(state)["checksum"],
        "place": weight,
    }
    return {"module": module | {"fp8_activations": False}, "weights": {"weight": record}, "biases": {"bias": bias}}


CALL = Format()  # a line of the calls file. A tuning entry holds a call too, so a step here needs one there.
TUNING_ENTRY = Format((_tuning_entry_2,))
LAYER = Format((_layer_2,))  # the state in the pickle of an MxFp8MarlinLinear
PACKED_WEIGHT = Format()  # of a PackedWeight
PACKED_TENSOR = Format()  # of a PackedTensor
TORCH_LAYER = Format((_torch_layer_2,))  # and of a layer of nvkern.torch, which holds those of its PackedTensors
PRETRAINED = Format()  # the `quantization_config` and tensors that `save_pretrained` writes

# The modules in which pickles of earlier releases look for public names. Newer pickles name the package itself.
OLD_MODULES = {
    "nvkern.formats": ("ScalingType", "SwizzleType"),
    "nvkern.kernel": ("Kernel",),
    "nvkern.ops.dequantize": ("dequantize",),
    "nvkern.ops.linear": ("MxFp8MarlinLinear",),
    "nvkern.ops.mhc_post": ("mhc_post",),
    "nvkern.ops.mhc_pre": ("mhc_pre_big_fuse", "mhc_pre_big_fuse_with_prenorm"),
    "nvkern.ops.mhc_project": ("hc_head", "mhc_fused_post_pre", "mhc_pre"),
    "nvkern.ops.quantize": ("quantize",),
    "nvkern.ops.scaled_mm": ("scaled_addmm", "scaled_addmm_", "scaled_mm"),
    "nvkern.ops.swiglu": ("fused_weighted_swiglu_act_quant",),
    "nvkern.ops.swizzle": ("swizzle_scales",),
    "nvkern.ops.tgv": ("tgv_gemm",),
    "nvkern.torch.checkpoints": ("load_checkpoint",),
}


def name_for_pickles(package_name: str) -> None:
    """Make new pickles name the package for each of its public objects, and let old ones find those that moved.

    `pickle` imports a module's parents before it looks in `sys.modules`, so the package's own import is early enough.
    """
    package = sys.modules[package_name]
    for name in package.__all__:
        getattr(package, name).__module__ = package_name
    for path, names in OLD_MODULES.items():
        for name in set(names) & set(package.__all__):
            # An old path may be today's package, as nvkern.ops.linear is. It has been imported by now.
            setattr(sys.modules.setdefault(path, ModuleType(path)), name, getattr(package, name))

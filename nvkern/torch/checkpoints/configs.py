"""From a checkpoint's `quantization_config` to the layout of each of its quantised layers.

A key that changes what the tensors mean is handled or refused by name. Lists of dense layers are not read, since the
tensors tell the same more surely.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from nvkern.core import checks
from nvkern.migrations import PRETRAINED
from nvkern.torch.checkpoints.layouts import Awq, CompressedIntegers, Gptq, Layout, Rows
from nvkern.weights.formats import FORMATS

LayoutOf = Callable[[str], Layout]


class _Keys:
    """A part of the config, and its name for messages."""

    def __init__(self, values: Any, path: str) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{path} is {values!r}; expected a mapping")
        self.values, self.path = values, path

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def part(self, key: str) -> "_Keys":
        return _Keys(self.get(key), f"{self.path}.{key}")

    def one_of(self, key: str, *handled: Any, default: Any = None) -> Any:
        value = self.get(key, default)
        value = list(value) if isinstance(value, tuple) else value.lower() if isinstance(value, str) else value
        if value not in handled:
            raise self.refusal(key, " or ".join(map(repr, handled)))
        return value

    def empty(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                raise self.refusal(key, "only checkpoints without it")

    def group_size(self, default: int | None = None) -> int:
        size = self.get("group_size", default)
        if not isinstance(size, int) or not (size == -1 or checks.suits_any_k(size)):
            raise self.refusal("group_size", "32, 64, a multiple of 128, or -1")
        return size

    def refusal(self, key: str, handled: str) -> ValueError:
        return ValueError(f"{self.path}.{key} is {self.get(key)!r}; nvkern reads {handled}")


def read_config(config: Mapping[str, Any]) -> LayoutOf:
    """A function from a quantised layer's name in the checkpoint to its layout."""
    keys = _Keys(config, "quantization_config")
    default = "modelopt" if keys.get("quant_algo") or keys.get("quantization") else None
    return _METHODS[keys.one_of("quant_method", *_METHODS, default=default)](keys)


def source_of(config: Mapping[str, Any], beside: Callable[[str], dict[str, Any]]) -> dict[str, Any] | None:
    """The `quantization_config` of a model's whole config, or what older exporters wrote in its place.

    `beside` reads the checkpoint's JSON file of a name, and gives an empty one if there is none.
    """
    found = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if found := found or config.get("compression_config"):
        outer = {key: config[key] for key in config.keys() & {"expert_dtype"}}
        return outer | dict(_Keys(found, "quantization_config").values)
    for file, method in ("hf_quant_config.json", "modelopt"), ("quantize_config.json", "gptq"):
        if found := beside(file):
            return {"quant_method": method, **_Keys(found, file).values}
    return None


def _always(layout: Layout) -> LayoutOf:
    return lambda name: layout


def _fp8(keys: _Keys) -> LayoutOf:
    keys.empty("modules_to_convert")
    keys.one_of("fmt", "e4m3", default="e4m3")
    blocks = keys.one_of("weight_block_size", [128, 128], [1, 128], [1, 32], None)
    if blocks == [1, 32]:
        return _mxfp8(keys)
    rounds = keys.one_of("activation_scheme", "dynamic", "static", "none", default="dynamic") != "none"
    layout = Rows(f"fp8_{blocks[0]}x128" if blocks else "fp8_tensor", fp8_activations=rounds)
    if keys.one_of("expert_dtype", "fp8", "fp4", default="fp8") == "fp8":
        return _always(layout)
    return lambda name: Rows("mxfp4") if "experts" in name.split(".") else layout


def _mxfp8(keys: _Keys) -> LayoutOf:
    keys.one_of("weight_block_size", [1, 32], default=[1, 32])
    return _always(Rows("mxfp8"))


def _awq(keys: _Keys) -> LayoutOf:
    keys.one_of("bits", 4, default=4)
    keys.one_of("zero_point", True, default=True)
    for key in ("version", "format", "checkpoint_format"):
        keys.one_of(key, "gemm", default="gemm")
    keys.empty("dynamic", "rotation", "adapter")
    if keys.get("backend") == "llm-awq":
        raise keys.refusal("backend", "the layout of 'autoawq'")
    return _always(Awq("uint4", keys.group_size(128)))


def _gptq(keys: _Keys) -> LayoutOf:
    def layout(keys: _Keys) -> Layout:
        keys.one_of("bits", 4)
        keys.one_of("pack_dtype", "int32", "torch.int32", default="int32")
        keys.empty("is_marlin_format", "rotation", "adapter")
        named = [key for key in ("checkpoint_format", "format") if keys.get(key)]
        if len(versions := {keys.one_of(key, "gptq", "gptq_v2") for key in named}) > 1:
            raise keys.refusal("format", "only checkpoints whose checkpoint_format agrees with it")
        format = "int4" if keys.one_of("sym", True, False, default=True) else "uint4"
        return Gptq(format, keys.group_size(128), zeros_less_one="gptq_v2" not in versions)

    # `dynamic` has other settings for the layers that match a pattern. After "-:" they are dense.
    usual, dynamic = layout(keys), _Keys(keys.get("dynamic", {}), f"{keys.path}.dynamic")
    special = {
        re.compile(pattern.removeprefix("+:")): layout(_Keys({**keys.values, **part.values}, part.path))
        for pattern in dynamic.values
        if not pattern.startswith("-:") and (part := dynamic.part(pattern))
    }
    return lambda name: next((each for pattern, each in special.items() if pattern.match(name)), usual)


def _modelopt(keys: _Keys) -> LayoutOf:
    keys = keys.part("quantization") if keys.get("quantization") else keys
    by_algorithm = {
        "fp8": Rows("fp8_tensor", fp8_activations=True),
        "fp8_per_channel_per_token": Rows("fp8_row", fp8_activations=True),
        "fp8_pb_wo": Rows("fp8_128x128"),
        "mxfp8": Rows("mxfp8"),
        "mxfp4": Rows("mxfp4"),
        "nvfp4": Rows("nvfp4"),
        "w4a16_nvfp4": Rows("nvfp4"),
    }
    layout = by_algorithm[keys.one_of("quant_algo", *by_algorithm)]
    keys.empty("pre_quant_scale")
    if block := FORMATS[layout.format].block_k:
        keys.one_of("group_size", block, None)
    return _always(layout)


def _compressed_tensors(keys: _Keys) -> LayoutOf:
    # Early exporters wrote "frozen" for compressed tensors too. Dense ones are refused for their dtype.
    keys.one_of("quantization_status", "compressed", "frozen", default="compressed")
    keys.empty("transform_config", "moe_sparsity_config")
    if keys.get("sparsity_config"):
        keys.part("sparsity_config").one_of("format", "dense")  # which only counts the zeros
    names, patterns, classes, groups = {}, {}, {}, keys.part("config_groups")
    for group in map(groups.part, groups.values):
        if group.get("weights") is None:
            continue
        layout = _compressed_group(group, keys)
        for target in group.get("targets", ()):
            if target.startswith("re:"):
                patterns[target.removeprefix("re:")] = layout
            elif target.isidentifier() and target[0].isupper():
                classes[target] = layout
            else:
                names[target] = layout

    # A config may have a pattern for each layer, which is more than `re` keeps compiled.
    in_order = {re.compile(pattern): patterns[pattern] for pattern in sorted(patterns)}

    def layout_of(name: str) -> Layout:
        """A name goes before a pattern, and that before a class."""
        matched = (each for pattern, each in in_order.items() if pattern.match(name))
        of_class = classes.get("Embedding" if "embed" in name else "Linear") or next(iter(classes.values()), None)
        if (layout := names.get(name) or next(matched, of_class)) is None:
            raise ValueError(f"{name} is quantised, but is among no targets of {groups.path}")
        return layout

    return layout_of


def _compressed_group(group: _Keys, whole: _Keys) -> Layout:
    formats = [f"{each}-quantized" for each in ("pack", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")]
    stored, weights = (group if group.get("format") else whole).one_of("format", *formats), group.part("weights")
    is_integer = stored == "pack-quantized"
    weights.one_of("type", "int" if is_integer else "float", default="int")
    weights.one_of("num_bits", 4 if "pack" in stored else 8)
    symmetric = weights.one_of("symmetric", *((True, False) if is_integer else (True,)), default=True)
    if is_integer:
        by_rows = weights.one_of("strategy", "group", "channel") == "channel"
        return CompressedIntegers("int4" if symmetric else "uint4", -1 if by_rows else weights.group_size())
    if (format := stored.partition("-")[0]) in FORMATS:
        weights.one_of("strategy", "tensor_group" if format == "nvfp4" else "group")
        weights.one_of("group_size", FORMATS[format].block_k)
        return Rows(format)
    by_strategy = {"channel": "fp8_row", "tensor": "fp8_tensor", "block": "fp8_128x128"}
    if (strategy := weights.one_of("strategy", *by_strategy)) == "block":
        weights.one_of("block_structure", [128, 128])
    tokens = group.get("input_activations", {})
    return Rows(by_strategy[strategy], fp8_activations=(tokens.get("type"), tokens.get("num_bits")) == ("float", 8))


def _saved(keys: _Keys) -> LayoutOf:
    if not PRETRAINED.knows(version := keys.get("version")):
        raise keys.refusal("version", f"up to {PRETRAINED.version}, so upgrade it")
    keys = _Keys(PRETRAINED.upgraded(keys.values, version), keys.path)
    layouts: dict[str, Layout] = {}
    for index, values in enumerate(keys.get("layouts", ())):
        each = _Keys(values, f"{keys.path}.layouts[{index}]")
        layout = Rows(each.one_of("format", *FORMATS), each.get("group_size"), each.get("fp8_activations", False))
        layouts |= dict.fromkeys(each.get("layers", ()), layout)

    def layout_of(name: str) -> Layout:
        if name not in layouts:
            raise ValueError(f"{name} is quantised, but is not in {keys.path}.layouts")
        return layouts[name]

    return layout_of


_METHODS: dict[str, Callable[[_Keys], LayoutOf]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": lambda keys: _always(Rows("mxfp4")),
    "mxfp8": _mxfp8,
    "torchao": lambda keys: _always(Rows("mxfp8")),  # its other kinds of weight have other tensors
    "nvkern": _saved,
}

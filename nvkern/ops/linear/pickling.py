"""What a pickle holds of an MXFP8 layer: its plain arrays, since the packed layout may change in any release.

Every later release must read each version.
"""

from typing import Any

from nvkern.migrations import LAYER
from nvkern.weights.checksums import checksum, require_as_saved


def stored(weight: Any, scale: Any, bias: Any) -> dict[str, Any]:
    """`scale` is uint8. The weight becomes so too, since not every framework can pickle e4m3."""
    weight = None if weight is None else weight.view(scale.dtype)
    arrays = {"weight": weight, "scale": scale, "bias": bias}
    return {"version": LAYER.version, "checksum": checksum(arrays.values())} | arrays


def restored(state: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The uint8 weight, the uint8 scale and the bias."""
    if not LAYER.knows(version := state.get("version")):
        raise ValueError(f"the pickled layer has format version {version}; expected {LAYER.version}, so upgrade nvkern")
    state = LAYER.upgraded(state, version)
    require_as_saved(arrays := (state["weight"], state["scale"], state["bias"]), state["checksum"])
    return arrays

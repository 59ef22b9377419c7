"""`linear`, in float64."""

import functools
import math

import numpy as np

from nvkern.reference import gemm, quantize
from nvkern.reference.formats import Values, scaled_values
from nvkern.reference.pieces import ALL


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-values))


def activated(activation: str, limit: float, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    limit = float(np.float32(limit))
    gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    if activation == "geglu":  # (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel
        return gate * _sigmoid(2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)) * up
    return gate * _sigmoid(1.702 * gate) * (up + 1) if activation == "swiglu_oai" else gate * _sigmoid(gate) * up


def linear(
    x: np.ndarray,
    weights: Values,
    n: int,
    bias: np.ndarray | None = None,
    addend: np.ndarray | None = None,
    activation: str | None = None,
    limit: float = math.inf,
    order: np.ndarray | None = None,
    rounding: str | None = None,
) -> np.ndarray:
    """`rounding` is the format that `x` is first rounded to: fp8_row, or fp8_1x128 if there is no order."""
    rows = x.reshape(-1, x.shape[-1])
    tokens = gemm.dense(rows)
    if rounding == "fp8_row":
        codes, scale = quantize.quantize_fp8_rows(rows)
        tokens = scaled_values(codes if order is None else codes[:, order], scale, (1, ALL))
    elif rounding:
        tokens = scaled_values(*quantize.quantize_fp8(rows, (1, 128)), (1, 128))
    elif order is not None:
        tokens = functools.partial(_gathered, rows, order)
    return gemm.linear(
        tokens,
        weights,
        (len(rows), n, rows.shape[1]),
        x.dtype,
        bias=bias,
        addend=None if addend is None else gemm.dense(addend.reshape(len(rows), -1)),
        activation=functools.partial(activated, activation, limit) if activation else None,
    )


def _gathered(x: np.ndarray, order: np.ndarray, rows: slice, columns: slice) -> np.ndarray:
    return x[rows].take(order[columns], axis=1).astype(np.float64)

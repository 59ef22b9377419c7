"""Argument checks that the ops share. Each message names the argument, what came and what works."""

import enum
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nvkern.core.formats import DType
from nvkern.interop.view import Layout

_FLOAT32_MAX = 3.4028234663852886e38


def require_dtype(name: str, layout: Layout, *allowed: DType) -> None:
    if layout.dtype not in allowed:
        raise ValueError(f"{name} has dtype {layout.dtype}; expected {' or '.join(allowed)}")


def require_shape(name: str, layout: Layout, *allowed: Sequence[int]) -> None:
    # Tuples compare their items before their lengths, and torch cannot compare a size that depends on data.
    if not any(len(layout.shape) == len(shape) and layout.shape == tuple(shape) for shape in allowed):
        expected = " or ".join(dict.fromkeys(str(tuple(shape)) for shape in allowed))
        raise ValueError(f"{name} has shape {layout.shape}; expected {expected}")


def require_rank(name: str, layout: Layout, rank: int, *, or_more: bool = False) -> None:
    if len(layout.shape) < rank or (len(layout.shape) > rank and not or_more):
        raise ValueError(f"{name} has shape {layout.shape}; expected {rank}{' or more' if or_more else ''} dimensions")


def require_one_fp32(name: str, layout: Layout) -> None:
    require_dtype(name, layout, DType.FP32)
    if layout.size != 1:
        raise ValueError(f"{name} has shape {layout.shape}; expected one element")


def require_size(name: str, layout: Layout, size: int) -> None:
    if layout.size != size:
        raise ValueError(f"{name} has shape {layout.shape}; expected ({size},), or another shape of {size} elements")


def member(name: str, value: Any, kind: type[enum.IntEnum]) -> int:
    """The value of one of our enum members, from that member or from torch's of the same name."""
    if isinstance(value, kind):
        return int(value)
    if kind.__name__ in type(value).__name__:
        ours = getattr(kind, getattr(value, "name", ""), None)  # a form that torch.compile can trace
        if isinstance(ours, kind):
            return int(ours)
    raise ValueError(f"{name} is {value!r}; expected a {kind.__name__}: {', '.join(kind.__members__)}")


def real(name: str, value: Any, or_infinity: bool = False) -> float:
    """A number that fits fp32."""
    if type(value) is not float:
        # The scalars of ml_dtypes are not registered as numbers.
        if not isinstance(value, numbers.Real) and not (
            isinstance(value, np.generic) and np.can_cast(value.dtype, float)
        ):
            raise ValueError(f"{name} is {value!r}; expected a real number")
        try:
            value = float(value)
        except OverflowError:
            raise ValueError(f"{name} is beyond 1e308; expected a finite number within float32's range") from None
    if not -_FLOAT32_MAX <= value <= _FLOAT32_MAX and not (or_infinity and value == math.inf):
        raise ValueError(f"{name} is {value}; expected a finite number within float32's range")
    return value


def integer(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise ValueError(f"{name} is {value!r}; expected an integer")
        value = operator.index(value)
    return within(name, value, least, most)


def within(name: str, value: int, least: int, most: int = 2**31 - 1) -> int:
    """For `infer`, where an integer may be symbolic."""
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}; expected {least} to {most}")
    return value


def suits_any_k(group_size: int) -> bool:
    """Whether 4-bit integers may have such groups in a row of any length."""
    return group_size > 0 and (group_size % 128 == 0 or group_size in (32, 64))


def require_group_size(group_size: int | None, k: int) -> None:
    if not (group_size and (suits_any_k(group_size) or group_size == k)):
        raise ValueError(f"group_size is {group_size}; expected 32, 64, a multiple of 128, or K, which is {k}")


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if not isinstance(value, (numbers.Real, np.bool_)):
        came = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise ValueError(f"{name} is {came}; expected True or False")
    if value not in (0, 1):
        raise ValueError(f"{name} is {value!r}; expected True or False")
    return bool(value)

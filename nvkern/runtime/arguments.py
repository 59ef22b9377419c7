"""The parameters of a user's kernel, as the compiler describes them, and the bytes that arguments pass for them."""

import enum
import re
import struct
from dataclasses import dataclass

import numpy as np

from nvkern.core.formats import DType

PROBE_HEADER = "describe_parameters.cuh"


class Kind(enum.IntEnum):
    OTHER = 0
    SIGNED = 1
    UNSIGNED = 2
    FLOAT = 3
    BOOL = 4
    WRAPPED = 5  # any other single number, such as __half


_INTEGERS = (Kind.SIGNED, Kind.UNSIGNED)
_OPAQUE = (Kind.OTHER, Kind.WRAPPED)
_NUMPY_KINDS = {Kind.SIGNED: "iu", Kind.UNSIGNED: "iu", Kind.FLOAT: "f", Kind.BOOL: "b"}
_CUDA_TYPES = (None, DType.FP16, DType.BF16, DType.E4M3, DType.E5M2, DType.E8M0)  # as the probe numbers them
_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}


@dataclass(frozen=True)
class Parameter:
    """For a pointer, `kind`, `size` and `alignment` are those of what it points to."""

    kind: Kind
    size: int
    alignment: int
    is_pointer: bool
    is_const: bool
    format: DType | None  # if it is one of the narrow floats of NVIDIA's headers, or a vector of them

    @property
    def may_write(self) -> bool:
        return self.is_pointer and not self.is_const

    @property
    def type_name(self) -> str:
        if self.format:
            return self.format
        if self.kind in _OPAQUE:
            return f"a struct of {self.size} bytes"
        stems = {Kind.SIGNED: "int", Kind.UNSIGNED: "uint", Kind.FLOAT: "float"}
        return "bool" if self.kind is Kind.BOOL else f"{stems[self.kind]}{8 * self.size}"

    def pack_address(self, address: int, dtype: DType, writable: bool) -> bytes:
        """Narrow types have no C name without headers, so a pointer to integers of their size takes them."""
        if not self.is_pointer:
            raise ValueError(f"is an array; the kernel takes {self.type_name} there")
        if self.kind in _INTEGERS:
            fits = self.size in (1, dtype.itemsize)
        elif self.kind is Kind.WRAPPED:
            fits = self.size == dtype.itemsize and self._takes(dtype)
        elif self.kind is Kind.OTHER:  # void, of size 0, or a vector of whole elements
            fits = self.size % dtype.itemsize == 0 and self._takes(dtype)
        else:
            fits = dtype == self.type_name
        if not fits:
            raise ValueError(
                f"has dtype {dtype}; the kernel takes a pointer to {self.type_name} there. To pass its bits, "
                "view it as that type, or declare a void*"
            )
        if address % self.alignment:
            raise ValueError(f"is not aligned to the {self.alignment} bytes that its parameter's type needs; copy it")
        if self.may_write and not writable:
            raise ValueError(
                "is read-only, as every JAX array is; declare its parameter as a pointer to const, "
                "or call nvkern.jax.launch"
            )
        return struct.pack("Q", address)

    def _takes(self, dtype_name: str) -> bool:
        """Integers may hold any format's bits, but the bits of one float format mean something else in another."""
        return not self.format or dtype_name == self.format or "float" not in dtype_name

    def struct_code(self, kind: type) -> str | None:
        """The code with which `struct` packs and refuses values of this type just as `pack_value` does, if any."""
        if self.is_pointer or kind not in (bool, int, float):
            return None
        if self.kind is Kind.FLOAT:
            return "f" if self.size == 4 else "d"
        if self.kind in _INTEGERS and (code := _INTEGER_CODES.get(self.size)):
            return code if self.kind is Kind.SIGNED else code.upper()
        return "?" if self.kind is Kind.BOOL and kind is bool else None

    def pack_value(self, value: object) -> bytes:
        packed = self._pack_pointer(value) if self.is_pointer else self._pack_number(value)
        if packed is None:
            wanted = "an array or None" if self.is_pointer else self.type_name
            came = f"{len(value)} bytes" if isinstance(value, bytes) else f"{value!r:.60} ({type(value).__name__})"
            raise ValueError(f"is {came}; the kernel takes {wanted} there")
        return packed

    def _pack_pointer(self, value: object) -> bytes | None:
        return bytes(8) if value is None else value.tobytes() if isinstance(value, np.uint64) else None

    def _pack_number(self, value: object) -> bytes | None:
        if isinstance(value, np.generic):
            is_raw = self.kind in _OPAQUE or (self.kind is Kind.UNSIGNED and self.size <= 2)
            fits = value.nbytes == self.size and (is_raw or value.dtype.kind in _NUMPY_KINDS[self.kind])
            return value.tobytes() if fits and (not self.format or self._takes(value.dtype.name)) else None
        if isinstance(value, bytes):
            return value if self.kind in _OPAQUE and len(value) == self.size else None
        try:
            if self.kind is Kind.FLOAT and isinstance(value, int | float):
                return struct.pack("=f" if self.size == 4 else "=d", value)
            if isinstance(value, int) and (self.kind in _INTEGERS or (self.kind is Kind.BOOL and value in (0, 1))):
                return value.to_bytes(self.size, "little", signed=self.kind is Kind.SIGNED)
        except (OverflowError, struct.error):
            raise ValueError(f"is {value!r:.60}, which the kernel's {self.type_name} cannot hold") from None
        return None


def probe_of(name: str) -> str:
    """The name expression whose mangled name `parameters` reads."""
    return f"nvkern_probe<decltype(nvkern_codes_of({name}))>"


def parameters(probe_symbol: str) -> list[Parameter]:
    codes = map(int, re.findall(r"Lx(\d+)E", probe_symbol))
    return [_decode(code) for code in codes]


def _decode(code: int) -> Parameter:
    kind, size, alignment = Kind(code & 7), code >> 14 & 0xFFFF, code >> 5 & 511
    return Parameter(kind, size, alignment, bool(code & 8), bool(code & 16), _CUDA_TYPES[code >> 32])

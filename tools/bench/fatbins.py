"""Drop from a CUDA library the code for other GPUs, which is most of it and does not compress."""

import re
import struct
import subprocess
import tempfile
from pathlib import Path

_START = re.compile(re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)))  # then 8 bytes: the size of its images
_PTX, _CUBIN = 1, 2


def assemble(image: bytes, kernels: str, architecture: int) -> bytes:
    """An image with the machine code of those kernels of a PTX image that match a pattern. It needs zstd and nvcc."""
    header_bytes, packed_bytes = struct.unpack_from("<4xI8xI", image)
    packed = image[header_bytes : header_bytes + packed_bytes]
    ptx = subprocess.run(["zstd", "-dc"], input=packed, stdout=subprocess.PIPE, check=True).stdout.decode().rstrip("\0")
    if not (names := [name for name in re.findall(r"\.entry (\w+)", ptx) if re.search(kernels, name)]):
        return b""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "some.ptx"), Path(folder, "some.fatbin")
        source.write_text(re.sub(r"(?m)^\.version .*", ".version 9.0", ptx))  # CUDA 13.0's
        command = ["nvcc", "-fatbin", f"-gencode=arch=compute_{architecture},code=sm_{architecture}", str(source)]
        command += ["-Xfatbin=-compress-all", *(f"-Xptxas=--entry={name}" for name in names), "-o", str(target)]
        subprocess.run(command, check=True)
        return target.read_bytes()[16:]


def keep_only(library: bytes, architecture: int, from_ptx: str = "") -> bytes:
    """Nothing moves in the file, and freed room is zeroed. A fat binary without such code keeps its smallest image.

    Kernels that match the pattern `from_ptx` are assembled here, since their PTX may be too new for the driver.
    """
    result, place = bytearray(library), 0
    while found := _START.search(library, place):
        first = place = found.end() + 8
        end = first + int.from_bytes(library[found.end() : first], "little")
        images, wanted, portable = [], [], []
        while place < end:
            kind, header_bytes, code_bytes, target = struct.unpack_from("<H2xIQ12xI", library, place)
            images.append(library[place : (place := place + header_bytes + code_bytes)])
            if (kind, target) == (_CUBIN, architecture):
                wanted.append(images[-1])
            elif from_ptx and kind == _PTX and target <= architecture:
                portable.append(images[-1])
        kept = b"".join(wanted or [assemble(each, from_ptx, architecture) for each in portable[-1:]])
        kept = kept or min(images, key=len)
        if len(kept) > end - first:
            raise ValueError(f"the kernels that match {from_ptx} do not fit where their PTX was")
        result[found.end() : end] = len(kept).to_bytes(8, "little") + kept.ljust(end - first, b"\0")
    return bytes(result)

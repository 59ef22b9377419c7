"""NVIDIA's headers, such as cuda_bf16.h, for users' kernels. nvkern's own need none.

They are no part of a cubin's key, so a cache that was filled with them serves a machine that has none.
"""

import contextlib
import os
import re
import sys
from pathlib import Path

# Where NVIDIA's wheels of each CUDA version put them, under site-packages/nvidia
_WHEELS = {
    12: ("cuda_runtime/include", "cuda_cccl/include", "cuda_nvcc/include"),
    13: ("cu13/include", "cu13/include/cccl"),
}
_DEFAULT_PLACE = Path("/usr/local")
_NAMES = "stdint|stddef|math|float"
_STANDARD = re.compile(rf'open source file "(?:c({_NAMES})|({_NAMES})\.h)"')
_MISSING = re.compile(r'open source file "(cuda[_/.]|crt/|nv/|cub/|thrust/|mma\.h|cooperative_groups|vector_)')


def _major_of(folder: Path) -> int | None:
    with contextlib.suppress(OSError):
        if found := re.search(rb"#define CUDART_VERSION\s+(\d+)", (folder / "cuda_runtime_api.h").read_bytes()):
            return int(found[1]) // 1000
    return None


def folders(major: int) -> list[Path]:
    """Those of the wheels, and then of one toolkit. Headers of another major version than NVRTC's do not compile."""
    wheels = [Path(site, "nvidia", folder) for site in sys.path for folder in _WHEELS.get(major, ())]
    roots = [Path(root) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX") if (root := os.environ.get(name))]
    roots += [_DEFAULT_PLACE / "cuda", *sorted(_DEFAULT_PLACE.glob(f"cuda-{major}*"), reverse=True)]
    includes = (folder for root in roots for folder in (root / "include", *root.glob("targets/*/include")))
    toolkit = next(([folder, folder / "cccl"] for folder in includes if _major_of(folder) == major), [])
    return [folder for folder in wheels + toolkit if os.path.isdir(folder)]


def cure(report: str, version: tuple[int, int]) -> str:
    """What to add to the compiler's report, if it lacked one of these headers, or a standard one."""
    if found := _STANDARD.search(report):
        return f"\nNVRTC has no standard headers; include <cuda/std/c{found[1] or found[2]}>, and use cuda::std"
    if not _MISSING.search(report):
        return ""
    major, minor = version
    parts = "cudart,cccl," + ("nvcc" if major == 12 else "crt")
    return (
        f'\nFor NVIDIA\'s headers, run: pip install "cuda-toolkit[{parts}]=={major}.{minor}.*", '
        f"or set CUDA_HOME to a CUDA {major} toolkit"
    )

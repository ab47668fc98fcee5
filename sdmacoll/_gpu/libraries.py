"""Where the vendors' shared libraries may be, best first."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path


def mapped(stem: str) -> list[str]:
    """The copies of a library that this process has loaded, such as the one inside torch."""
    # Wheel repair tools put a hash after the stem.
    pattern = re.compile(rf" (/.*/{stem}(?:-[0-9a-f]+)?\.so[.\w-]*)$", re.MULTILINE)
    try:
        return _unique(pattern.findall(os.fsdecode(Path("/proc/self/maps").read_bytes())))
    except OSError:
        return []


def hip_runtime() -> list[str]:
    # A second copy would not know the first one's streams and allocations.
    # Of two that are loaded, torch's is the one in its own folder.
    loaded = sorted(mapped("libamdhip64"), key=lambda path: "torch" not in Path(path).parts)
    return loaded or _rocm("libamdhip64")


def cuda_driver() -> list[str]:
    return ["libcuda.so.1"]


def hiprtc(runtime_library: str) -> list[str]:
    beside = _inside([Path(runtime_library).parent], "libhiprtc") if "/" in runtime_library else []
    return _unique([*beside, *mapped("libhiprtc"), *_rocm("libhiprtc")])


def nvrtc() -> list[str]:
    wheels = [folder for entry in sys.path for folder in Path(entry).glob("nvidia/*/lib")]
    toolkits = _named_by("CUDA_PATH", "lib64") + _named_by("CUDA_HOME", "lib64")
    return _unique(
        [
            *mapped("libnvrtc"),
            *_inside(wheels + toolkits, "libnvrtc"),
            *(f"libnvrtc.so{version}" for version in (".13", ".12", "")),
            *_inside([Path("/usr/local/cuda/lib64")], "libnvrtc"),
        ]
    )


def _rocm(stem: str) -> list[str]:
    return [
        *_inside(_named_by("ROCM_PATH", "lib"), stem),
        *(f"{stem}.so{version}" for version in ("", ".7", ".6")),
        *_inside([Path("/opt/rocm/lib")], stem),
    ]


def _named_by(variable: str, subfolder: str) -> list[Path]:
    root = os.environ.get(variable)
    return [Path(root, subfolder)] if root else []


def _inside(folders: Iterable[Path], stem: str) -> list[str]:
    return _unique(
        os.path.realpath(path) for folder in folders for path in sorted(folder.glob(f"{stem}.so*"))
    )


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))

"""Where `scripts/setup full` puts the vendors' real headers, libraries and compilers."""

import sys
from pathlib import Path

WHEELS = Path(sys.prefix) / "gpu-references"
CUDA = WHEELS / "nvidia" / "cu13"
HIP_HEADERS = WHEELS / "triton" / "backends" / "amd" / "include"
ROCM = Path(sys.prefix) / "rocm"
LINUX_HEADERS = ROCM / "x86_64-conda-linux-gnu" / "sysroot" / "usr" / "include"

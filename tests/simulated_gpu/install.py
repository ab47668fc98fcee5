"""Builds the simulator into a folder shaped like a ROCm installation, once for each content."""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import topology

HERE = Path(__file__).resolve().parent
NATIVE = HERE / "native"
ROOT = HERE.parents[1]
HOST, INCLUDE = ROOT / "csrc" / "host", ROOT / "csrc" / "include"
PRODUCT_FILES = [HOST / "decoder.cpp", HOST / "decoder.h", INCLUDE / "sdmacoll" / "packets.h"]
COMPILE = ["c++", "-std=c++17", "-O1", "-Wall", "-Wextra", "-pthread", f"-I{HOST}", f"-I{INCLUDE}"]
LIBRARY = ["-shared", "-fPIC"]
HIDDEN = [*LIBRARY, "-fvisibility=hidden", "-Wl,-z,nodelete"]
NO_CXX_RUNTIME = ["-fno-exceptions", "-fno-threadsafe-statics", "-Wl,--as-needed"]


def compile_together(home, target, sources, flags):
    """One translation unit, so that the standard headers are parsed only once."""
    unit = "".join(f'#include "{source}"\n' for source in sources)
    name = Path(target).name
    soname = [f"-Wl,-soname,{name}.7"] if name.endswith(".so") else []
    command = [*COMPILE, *flags, *soname, "-x", "c++", "-", "-o", home / target, "-ldl"]
    subprocess.run(command, input=unit, text=True, check=True)
    if soname:
        os.symlink(name, home / f"{target}.7")


def build(home):
    for folder in ("bin", "lib", "include", "kernels"):
        (home / folder).mkdir(parents=True)
    device = [*sorted(NATIVE.glob("device_*.cpp")), HOST / "decoder.cpp"]
    targets = [
        ("lib/libamdhip64.so", sorted(NATIVE.glob("hip_*.cpp")), HIDDEN),
        ("bin/simulated-gpu", device, ["-rdynamic"]),
        ("lib/libhiprtc.so", [NATIVE / "hiprtc.cpp"], HIDDEN),
        ("lib/preload", [NATIVE / "preload.cpp"], [*LIBRARY, *NO_CXX_RUNTIME]),
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda target: compile_together(home, *target), targets))
    for header in NATIVE.glob("kernel_*.h"):
        shutil.copy(header, home / "include")
    shutil.copy(HERE / "compiler.py", home / "bin")
    topology.write_machines(home / "machines")


@functools.cache
def installed():
    scripts = [HERE / name for name in ("compiler.py", "install.py", "topology.py")]
    inputs = [*sorted(NATIVE.iterdir()), *scripts, *PRODUCT_FILES]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    home = ROOT / "build" / "simulated_gpu" / digest[:16]
    home.parent.mkdir(parents=True, exist_ok=True)
    with open(home.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not home.exists():
            partial = home.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            build(partial)
            partial.rename(home)
    return home

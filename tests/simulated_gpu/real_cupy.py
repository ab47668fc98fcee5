"""The real ROCm wheel of CuPy over the simulator. Its arrays, pool, streams and DLPack work, and
its own kernels do not."""

import os
import re
import subprocess

from support.references import WHEELS

from . import environment as with_stand_in
from .install import installed

PACKAGES = ("cupy", "cupy_backends", "cupyx")
ABSENT = """
#include <cstdio>
#include <cstdlib>
#define ABSENT(name) extern "C" void name() { fputs("absent: " #name "\\n", stderr), abort(); }
// Modules with kernels call these as they load and unload.
#define IGNORED(name) extern "C" void* name() { return nullptr; }
IGNORED(__hipRegisterFatBinary) IGNORED(__hipUnregisterFatBinary)
IGNORED(__hipRegisterFunction) IGNORED(__hipRegisterVar)
"""


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def prepare(folder):
    """Link CuPy's packages there, and each ROCm library that they name and the simulator lacks.
    Those are one library, whose functions all abort."""
    libraries = installed() / "lib"
    modules = [path for name in PACKAGES for path in (WHEELS / name).rglob("*.so")]
    used = re.findall(r"U ((?:hip|roc|nccl|__hipP)\w+)", output_of("nm", "-Du", *modules))
    had = re.findall(r" T (\w+)", output_of("nm", "-D", *libraries.glob("*.so")))
    source = ABSENT + "".join(f"ABSENT({name})\n" for name in sorted(set(used) - set(had)))
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder / "absent"]
    subprocess.run(command, input=source, text=True, check=True)
    needed = re.findall(r"\[(lib(?:hip|roc|rccl).*)\]", output_of("readelf", "-d", *modules))
    for name in set(needed) - set(os.listdir(libraries)):
        (folder / name).symlink_to("absent")
    for name in PACKAGES:
        (folder / name).symlink_to(WHEELS / name)


def environment(folder, **options):
    if not (folder / "absent").exists():
        prepare(folder)
    variables = with_stand_in(**options)
    first = {"LD_PRELOAD": folder / "absent", "LD_LIBRARY_PATH": folder, "PYTHONPATH": folder}
    return variables | {name: f"{path}:{variables[name]}" for name, path in first.items()}

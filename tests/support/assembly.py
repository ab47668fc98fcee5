"""The kernels as clang compiles them for a GPU."""

import re
import sys

from .launch import ROOT, run, succeeded

ZIG = [sys.executable, "-m", "ziglang"]
FLAGS = ["-std=c++17", "-O2", "-Wall", "-Werror", "-Icsrc/include"]


def assembly(source, *flags):
    command = [*ZIG, "clang", *flags, *FLAGS, "--cuda-device-only", "-nogpuinc", "-nogpulib", "-S"]
    return succeeded(run([*command, source, "-o", "-"], deadline=200))


def float_sum_loop():
    """The gfx942 instructions that sum 4 float32 elements of each of 8 ranks. Complex numbers and
    partial results have like loops, and this is the longest."""
    source = ROOT / "csrc" / "kernels" / "collective.cpp"
    text = assembly(source, "-x", "hip", "--offload-arch=gfx942")
    loops = re.findall(r"^(\.LBB\w+):.*\n((?:[\t ].*\n)*?\ts_cbranch\w+ \1\n)", text, re.M)
    found = []
    for _, body in loops:
        names = re.findall(r"^\t(\w+)", body, re.M)
        sums = names.count("v_add_f32_e32") + 2 * names.count("v_pk_add_f32")
        is_average = "v_pk_mul_f32" in names
        if names.count("global_load_dwordx4") == 8 and sums == 4 * 7 and not is_average:
            found.append(names)
    return max(found, key=len)

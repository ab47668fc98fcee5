"""The shared headers compile for GPUs, and the host code for Arm. Nothing here runs the result."""

import re
import sys

import pytest
from support.launch import run, succeeded

pytestmark = pytest.mark.full

ZIG = [sys.executable, "-m", "ziglang"]
FLAGS = ["-std=c++17", "-O2", "-Wall", "-Werror", "-Icsrc/include"]


def assembly(tmp_path, *flags):
    command = [*ZIG, "clang", *flags, *FLAGS, "--cuda-device-only", "-nogpuinc", "-nogpulib", "-S"]
    succeeded(run([*command, "csrc/kernels/run_plan.cpp", "-o", tmp_path / "kernel.s"]))
    return (tmp_path / "kernel.s").read_text()


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
def test_the_interpreter_compiles_as_hip(tmp_path, target):
    text = assembly(tmp_path, "-x", "hip", f"--offload-arch={target}")
    assert f"amdhsa--{target}" in text.replace("unknown", "")
    assert ".amdhsa_kernel sdmacoll_run_plan" in text


def test_gfx942_publishes_with_drains_and_rings_the_doorbell_at_system_scope(tmp_path):
    text = assembly(tmp_path, "-x", "hip", "--offload-arch=gfx942")
    letters = {"ASMSTART": "|", " sc0 sc1": "S", " sc1": "a"}  # drain, system and agent stores
    found = re.findall(r"(ASMSTART)|_store_dwordx2 .*?((?: sc0)? sc1)$", text, re.MULTILINE)
    order = "".join(letters[drain or scope] for drain, scope in found)
    assert order.count("|a|S|a") == order.count("|") // 3 > 0  # wptr, doorbell, committed
    assert "buffer_wbl2 sc0 sc1" in text
    assert "buffer_inv sc0 sc1" in text


def test_the_interpreter_compiles_as_cuda(tmp_path):
    text = assembly(tmp_path, "-x", "cuda", "--cuda-gpu-arch=sm_80", "-Wno-unknown-cuda-version")
    assert ".entry sdmacoll_run_plan" in text


@pytest.mark.parametrize("source", ["copy", "software_engine"])
def test_host_code_compiles_for_arm(tmp_path, source):
    command = [*ZIG, "c++", "-target", "aarch64-linux-gnu", *FLAGS, "-c", f"csrc/host/{source}.cpp"]
    cache = {"ZIG_GLOBAL_CACHE_DIR": str(tmp_path), "ZIG_LOCAL_CACHE_DIR": str(tmp_path)}
    succeeded(run([*command, "-o", tmp_path / "arm.o"], env=cache, deadline=200))
    assert (tmp_path / "arm.o").read_bytes()[18] == 183  # the ELF header's EM_AARCH64

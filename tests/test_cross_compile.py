"""The shared headers compile for GPUs, and the host code for Arm. Nothing here runs the result."""

import re

import pytest
from support.assembly import FLAGS, ZIG, assembly, float_sum_loop
from support.launch import ROOT, run, succeeded
from support.references import CUDA

from sdmacoll._gpu.program import kernel_names

pytestmark = pytest.mark.full

PRODUCERS = {"queue_setup", "collective", "window"}  # files that must be seen to write to rings
KERNELS = sorted(ROOT.glob("csrc/kernels/*.cpp"))
each_file = pytest.mark.parametrize("source", KERNELS, ids=lambda path: path.stem)


def store_order(text, drain, stores):
    """A letter for each 64-bit store, by its scope, and a bar for each drain."""
    kinds = {"|": drain} | stores
    return "".join(
        letter
        for line in text.splitlines()
        for letter, pattern in kinds.items()
        if re.search(pattern, line)
    )


@each_file
@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
def test_kernels_compile_as_hip_and_publish_in_order(source, target):
    text = assembly(source, "-x", "hip", f"--offload-arch={target}")
    assert f"amdhsa--{target}" in text.replace("unknown", "")
    assert re.findall(r"\.amdhsa_kernel (\w+)", text) == kernel_names(source.read_text())
    assert set(re.findall(r"\.amdhsa_private_segment_fixed_size (\d+)", text)) == {"0"}
    text = re.sub(r"ASMSTART\s+s_waitcnt", "DRAIN", text)
    if source.stem not in PRODUCERS and "DRAIN" not in text:
        return
    if target == "gfx90a":  # its stores carry no scope
        order = store_order(text, "DRAIN", {"a": "_store_dwordx2 "})
        publish, fences = "|a|a|a", ["buffer_wbl2", "buffer_invl2"]
    else:
        stores = {"S": "_store_dwordx2 .* sc0 sc1$", "a": "_store_dwordx2 .*(?<! sc0) sc1$"}
        order = store_order(text, "DRAIN", stores)
        publish, fences = "|a|S|a", ["buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1"]
    drains = order.count("|") - (source.stem == "collective")  # which has one before a barrier
    assert 3 * order.count(publish) == drains > 0  # wptr, doorbell, committed
    # The compiler may place blocks in any order, but each publication has its slot's four stores.
    assert order.replace(publish, "-").count("aaaa") >= order.count(publish)
    assert all(fence in text for fence in fences)


def test_a_float32_sum_of_eight_ranks_is_a_short_loop_of_vector_loads():
    names = float_sum_loop()
    assert names.count("global_store_dwordx4") == 1
    assert len(names) < 100


@each_file
def test_kernels_compile_as_cuda(source):
    flags = ["-x", "cuda", "--cuda-gpu-arch=sm_80", "-Wno-unknown-cuda-version"]
    text = assembly(source, *flags)
    assert re.findall(r"\.entry (\w+)", text) == kernel_names(source.read_text())


@each_file
def test_kernels_compile_with_nvcc_and_publish_in_order(tmp_path, source):
    command = [CUDA / "bin" / "nvcc", "-x", "cu", "-std=c++17", "-arch=sm_90", "-Icsrc/include"]
    succeeded(run([*command, "-Werror=all-warnings", "--ptx", source, "-o", tmp_path / "k.ptx"]))
    text = (tmp_path / "k.ptx").read_text()
    assert sorted(re.findall(r"\.entry (\w+)", text)) == sorted(kernel_names(source.read_text()))
    assert "fma." not in text  # it would round unlike the CPU's reductions
    if source.stem in PRODUCERS:
        order = store_order(text, "fence.acq_rel.sys", {"S": "st.relaxed.sys", "c": "atom.*cas"})
        claims = order.count("cSSSS") - (source.stem == "collective")  # one is to report a failure
        assert len(re.findall(r"cS{4,}\|S\|S\|S", order)) == claims > 0


@pytest.mark.parametrize("source", ["copy", "reduce", "software_engine", "net_proxy"])
def test_host_code_compiles_for_arm(tmp_path, source):
    command = [*ZIG, "c++", "-target", "aarch64-linux-gnu", *FLAGS, "-c", f"csrc/host/{source}.cpp"]
    cache = {"ZIG_GLOBAL_CACHE_DIR": str(tmp_path), "ZIG_LOCAL_CACHE_DIR": str(tmp_path)}
    succeeded(run([*command, "-o", tmp_path / "arm.o"], env=cache, deadline=200))
    assert (tmp_path / "arm.o").read_bytes()[18] == 183  # the ELF header's EM_AARCH64

"""The product's loading code against the vendors' real libraries, which need no GPU for this."""

import sys

import pytest
from support.launch import run, succeeded
from support.references import ROCM, WHEELS

from sdmacoll._gpu import discovery, libraries, program
from sdmacoll._gpu.errors import NoGpuError

COMPILE = """
import sys
from sdmacoll._gpu import compiler, errors, kernels, program
vendor, architecture, driver, extra, output = sys.argv[1:]
try:
    found = compiler.find_compiler(vendor, "", (int(driver), 0))
    code = kernels.image(found, program.source() + extra, architecture)
    open(output, "wb").write(code)
    print(found.library)
except errors.CompileError as error:
    print("refused:", error)
"""
LOAD = """
import sys
from sdmacoll._gpu import discovery, errors
try:
    print("found", discovery.load().library)
except errors.NoGpuError as error:
    print(error)
"""
HIDDEN = {"ROCR_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "CUDA_VISIBLE_DEVICES": ""}
# conda-forge's HIP needs its own C++ library, which a Python from there would have loaded.
REAL_HIP = HIDDEN | {"LD_PRELOAD": f"{ROCM}/lib/libstdc++.so.6"}
PLACES = {"amd": ROCM, "nvidia": WHEELS}
ELF_MACHINES = {"amd": 224, "nvidia": 190}


def compile_kernels(folder, vendor, architecture, driver=13, extra=""):
    env = {"ROCM_PATH": str(ROCM), "PYTHONPATH": str(WHEELS), "SDMACOLL_CACHE": f"{folder}/cache"}
    arguments = [vendor, architecture, driver, extra, folder / "code"]
    return succeeded(run([sys.executable, "-c", COMPILE, *arguments], env=env, deadline=200))


@pytest.mark.full
@pytest.mark.parametrize(
    ("vendor", "architectures"),
    [
        ("amd", ["gfx90a", "gfx942:sramecc+:xnack-"]),
        pytest.param("nvidia", ["sm_80", "sm_90"], marks=pytest.mark.matrix),
    ],
)
def test_the_real_compiler_builds_every_kernel(tmp_path, vendor, architectures):
    codes = set()
    for architecture in architectures:
        assert compile_kernels(tmp_path, vendor, architecture).startswith(str(PLACES[vendor]))
        code = (tmp_path / "code").read_bytes()
        assert (code[:4], code[18]) == (b"\x7fELF", ELF_MACHINES[vendor])
        for name in program.kernel_names(program.source()):
            assert name.encode() + b"\0" in code
        codes.add(code)
    assert len(codes) == 2  # one cache served both, and kept them apart


@pytest.mark.full
@pytest.mark.parametrize(("vendor", "architecture"), [("amd", "gfx942"), ("nvidia", "sm_90")])
def test_a_compile_error_quotes_the_log(tmp_path, vendor, architecture):
    output = compile_kernels(tmp_path, vendor, architecture, extra="int x = misspelt;")
    assert f"refused: cannot compile the kernels for {architecture}" in output
    assert "misspelt" in output


@pytest.mark.full
def test_an_nvrtc_newer_than_the_driver_is_passed_over(tmp_path):
    output = compile_kernels(tmp_path, "nvidia", "sm_90", driver=10)
    assert "the driver for 10" in output
    assert "nvidia-cuda-nvrtc" in output


@pytest.mark.full
def test_the_real_hip_has_every_symbol_and_no_device():
    output = succeeded(run([sys.executable, "-c", LOAD], env={"ROCM_PATH": str(ROCM)} | REAL_HIP))
    assert f"{ROCM}/lib/libamdhip64.so" in output
    assert "finds no device: hipError" in output
    assert "/dev/kfd" in output


@pytest.mark.full
def test_a_hip_that_is_already_loaded_wins(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libamdhip64.so").write_text("not a library")
    first = f"import ctypes; ctypes.CDLL('{ROCM}/lib/libamdhip64.so')"
    env = {"ROCM_PATH": str(tmp_path)} | REAL_HIP
    output = succeeded(run([sys.executable, "-c", first + LOAD], env=env))
    assert f"{ROCM}/lib/libamdhip64.so" in output
    assert str(tmp_path) not in output


def test_of_two_hips_that_are_loaded_torchs_wins(monkeypatch):
    system, torchs = "/opt/rocm/lib/libamdhip64.so.7", "/site-packages/torch/lib/libamdhip64.so"
    for loaded in ([system, torchs], [torchs, system]):
        monkeypatch.setattr(libraries, "mapped", lambda stem, loaded=loaded: loaded)
        assert libraries.hip_runtime() == [torchs, system]


def test_missing_and_unsuitable_libraries_are_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "_runtime", None)
    monkeypatch.setattr(discovery, "_owner", 0)
    monkeypatch.setattr(libraries, "hip_runtime", lambda: ["libm.so.6"])
    monkeypatch.setattr(libraries, "cuda_driver", lambda: [f"{tmp_path}/libcuda.so.1"])
    with pytest.raises(NoGpuError, match=r"lacks hipInit.*ROCM_PATH.*libcuda.*install its driver"):
        discovery.load()


@pytest.mark.full
def test_the_built_package_carries_the_kernels(tmp_path):
    succeeded(run([sys.executable, "setup.py", "-q", "build_py", "-d", tmp_path], deadline=200))
    script = "from sdmacoll._gpu import program as p; print(p.get_include()); print(p.source())"
    folder, source = succeeded(run([sys.executable, "-c", script], cwd=tmp_path)).split("\n", 1)
    assert folder.startswith(str(tmp_path))
    assert source == program.source() + "\n"

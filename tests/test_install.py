"""Installs the package as users do, and runs the main job away from the checkout."""

import shutil
import sys
import sysconfig
import tarfile
from itertools import product
from pathlib import Path

import pytest
from support.launch import ROOT, mpirun, run, succeeded

SOURCES = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
BUILD = [sys.executable, "-m", "build", "--no-isolation"]


def build(*command, **options):
    """Without optimisation, which takes most of the time and is tested by everything else."""
    return succeeded(run(command, deadline=600, env={"CXXFLAGS": "-O0"}, **options))


def install_and_run(folder, package, jobs):
    python, pip = folder / "venv" / "bin" / "python", [sys.executable, "-m", "pip"]
    build(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    build(*pip, "--python", python, "install", "--no-compile", f"{package}[mpich]", cwd=folder)
    assert f"in {folder}" in build(python, "-m", "sdmacoll.info", cwd=folder)
    headers = build(python, "-c", "import sdmacoll; print(sdmacoll.get_include())", cwd=folder)
    assert Path(headers.strip(), "sdmacoll", "device.h").is_file()
    for transport, ranks in jobs:
        arguments = ["-m", "sdmacoll.allgather", "--transport", transport, "--device", "cpu"]
        output = succeeded(mpirun(ranks, *arguments, python=python, cwd=folder))
        assert f"on {ranks} rank" in output
        assert f"transport: {transport}" in output
        assert "PASS" in output


@pytest.mark.matrix
def test_an_sdist_builds_from_nothing(tmp_path):
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=SOURCES)
    build(*BUILD, "--sdist", "-o", tmp_path, cwd=checkout)
    jobs = product(["shm", "sdma"], [1, 2, 3, 4, 8])
    install_and_run(tmp_path, next(tmp_path.glob("*.tar.gz")), jobs)


@pytest.mark.matrix
def test_the_sdist_has_every_source_and_the_wheel_runs(tmp_path):
    """The wheel is made of the modules that are built already, so nothing is compiled."""
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=SOURCES)
    needed = [*checkout.glob("sdmacoll/**/*"), *checkout.glob("csrc/**/*"), checkout / "setup.py"]
    # These copies are newer than their sources, so the build takes them for its own.
    shutil.copytree(ROOT / "build/cython", checkout / "build/cython", copy_function=shutil.copy)
    built = checkout / "build" / f"lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
    for module in ROOT.glob("sdmacoll/**/*.so"):
        (folder := built / module.parent.relative_to(ROOT)).mkdir(parents=True, exist_ok=True)
        shutil.copy(module, folder)
    assert "-std=c++17" not in build(*BUILD, "--sdist", "--wheel", "-o", tmp_path, cwd=checkout)

    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        shipped = {checkout / name.partition("/")[2] for name in sdist.getnames()}
    assert not set(filter(Path.is_file, needed)) - shipped
    assert not [path for path in shipped if path.suffix == ".so" or path == checkout / "build"]
    install_and_run(tmp_path, next(tmp_path.glob("*.whl")), [("shm", 8), ("sdma", 2)])

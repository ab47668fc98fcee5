"""Installs the package as users do, and runs the main job away from the checkout."""

import shutil
import sys
from pathlib import Path

import pytest
from support.launch import ROOT, mpirun, run, succeeded

pytestmark = pytest.mark.full


def build(*command, **options):
    """Without optimisation, which takes most of the time and is tested by everything else."""
    return succeeded(run(command, deadline=400, env={"CXXFLAGS": "-O0"}, **options))


def test_the_main_job_passes_when_installed(tmp_path):
    """From clean sources, through an sdist and the wheel that pip makes of it."""
    checkout, python = tmp_path / "checkout", tmp_path / "venv" / "bin" / "python"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, checkout, ignore=ignored)
    build(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, cwd=checkout)
    build(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    sdist = f"{next(tmp_path.glob('*.tar.gz'))}[mpich]"
    build(sys.executable, "-m", "pip", "--python", python, "install", sdist, cwd=tmp_path)
    assert f"in {tmp_path}" in build(python, "-m", "sdmacoll.info", cwd=tmp_path)
    folder = build(python, "-c", "import sdmacoll; print(sdmacoll.get_include())", cwd=tmp_path)
    assert Path(folder.strip(), "sdmacoll", "device.h").is_file()
    for transport in ("shm", "sdma"):
        for ranks in (1, 2, 3, 4, 8):
            arguments = ["-m", "sdmacoll.allgather", "--transport", transport, "--device", "cpu"]
            output = succeeded(mpirun(ranks, *arguments, python=python, cwd=tmp_path))
            assert f"on {ranks} rank" in output
            assert f"transport: {transport}" in output
            assert "PASS" in output

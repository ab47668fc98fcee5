"""Installs the package in each way that users do, and runs the main job away from the checkout."""

import shutil
import sys

import pytest
from support.launch import ROOT, mpirun, run, succeeded

pytestmark = pytest.mark.full


def build(*command, **options):
    """Without optimisation, which takes most of the time and is tested by everything else."""
    return succeeded(run(command, deadline=400, env={"CXXFLAGS": "-O0"}, **options))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository with the working tree's files, and the sdist and wheel built from it."""
    folder = tmp_path_factory.mktemp("sources")
    repository = folder / "repository"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, repository, ignore=ignored)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        build(*git, *command, cwd=repository)
    build(sys.executable, "-m", "build", "--outdir", folder, cwd=repository)
    return {
        "wheel": f"{next(folder.glob('*.whl'))}[mpich]",
        "sdist": f"{next(folder.glob('*.tar.gz'))}[mpich]",
        "git": f"sdmacoll[mpich] @ git+file://{repository}",
    }


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_main_job_passes_when_installed(sources, kind, tmp_path):
    python = tmp_path / "venv" / "bin" / "python"
    build(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    build(sys.executable, "-m", "pip", "--python", python, "install", sources[kind], cwd=tmp_path)
    assert f"in {tmp_path}" in build(python, "-m", "sdmacoll.info", cwd=tmp_path)
    for transport in ("shm", "sdma"):
        for ranks in (1, 2, 3, 4, 8):
            arguments = ["-m", "sdmacoll.allgather", "--transport", transport]
            output = succeeded(mpirun(ranks, *arguments, python=python, cwd=tmp_path))
            assert f"on {ranks} rank" in output
            assert f"transport: {transport}" in output
            assert "PASS" in output

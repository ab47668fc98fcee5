"""What scripts/wheels makes, and installs from a wheel, an sdist and a git URL.

scripts/sites does the three builds, each for another Python, and test_sites.py runs on them too.
"""

import json
import platform
import re
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from support.launch import ROOT, SITES, reports, run, succeeded

from sdmacoll._transport.shm import copy, reduce

DIST = SITES / "checkout" / "dist"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
UNCHANGED_PROGRAM = """
import os
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
comm.Allreduce(np.arange(100_000.0) + comm.rank, total := np.empty(100_000))
assert np.array_equal(total, 2 * np.arange(100_000.0) + 1)
assert comm.allgather(comm.rank) == [0, 1]
os.write(1, f"rank {comm.rank}: {comm.stats()['shm']} calls by shm\\n".encode())
"""


@pytest.fixture(scope="module")
def dist():
    if not (SITES / "built").exists():
        pytest.skip("scripts/sites has not built it")
    return DIST


@pytest.fixture(scope="module")
def wheel(dist):
    [wheel] = dist.glob("sdmacoll-*.whl")
    return wheel


def without_compiler(prefix):
    """The variables of a machine that has no program but those of this environment."""
    assert not any(shutil.which(name, path=prefix / "bin") for name in ("cc", "c++", "g++"))
    return {"PATH": str(prefix / "bin")}


def check_main_job_and_launcher(prefix, folder):
    def python(*arguments, launcher=()):
        command = [*launcher, prefix / "bin" / "python", *arguments]
        return succeeded(run(command, env=without_compiler(prefix), cwd=folder))

    two = [prefix / "bin" / "mpirun", "-np", 2]
    assert f"in {prefix}" in python("-m", "sdmacoll.info")
    output = python("-m", "sdmacoll.allgather", launcher=two)
    assert re.search("on 2 ranks.*transport: shm.*PASS", output, re.DOTALL), output
    (folder / "script.py").write_text(UNCHANGED_PROGRAM)
    output = python("-m", "sdmacoll", "script.py", launcher=two)
    assert reports(output, "2 calls by shm") == [0, 1], output
    headers = python("-c", "import sdmacoll; print(sdmacoll.get_include())").strip()
    assert Path(headers, "sdmacoll", "device.h").is_file()
    report = "from sdmacoll._transport.shm import copy, reduce; print(copy.kernels(), "
    assert python("-c", f"{report}reduce.kernels())") == f"{copy.kernels()} {reduce.kernels()}\n"


@pytest.mark.full
def test_the_wheel_installs_and_runs_with_no_network_and_no_compiler(dist, tmp_path):
    venv = tmp_path / "venv"
    succeeded(run([SITES / "conda" / "bin" / "python", "-m", "venv", "--without-pip", venv]))
    install = ["install", "--no-compile", "--no-index", "--find-links", dist, "sdmacoll[mpich]"]
    command = [*PIP, "--isolated", "--python", venv / "bin" / "python", *install]
    succeeded(run(command, env=without_compiler(venv), cwd=tmp_path, deadline=120))
    check_main_job_and_launcher(venv, tmp_path)


@pytest.mark.full
@pytest.mark.usefixtures("dist")
def test_the_wheel_runs_in_a_conda_environment(tmp_path):
    check_main_job_and_launcher(SITES / "conda", tmp_path)


@pytest.mark.full
@pytest.mark.usefixtures("dist")
@pytest.mark.parametrize(
    ("site", "origin"), [("conda", r"\.whl"), ("newest", r"\.tar\.gz"), ("oldest", "'vcs': 'git'")]
)
def test_each_way_to_install_gives_every_module_and_kernel_source(site, origin):
    [record] = set(map(Path.resolve, SITES.glob(f"{site}/lib/*/*/sdmacoll-*/direct_url.json")))
    assert re.search(origin, str(json.loads(record.read_text())))
    packages = record.parents[1]
    for source in ROOT.glob("sdmacoll/**/*.pyx"):
        assert any(packages.glob(f"{source.relative_to(ROOT).with_suffix('')}.*.so")), source
    for source in [*ROOT.glob("csrc/include/**/*.*"), *ROOT.glob("csrc/kernels/**/*.*")]:
        assert (packages / "sdmacoll" / "_csrc" / source.relative_to(ROOT / "csrc")).is_file()


@pytest.mark.full
def test_the_wheel_needs_nothing_from_where_it_was_built(wheel):
    assert wheel.stem.endswith(f"-manylinux_2_28_{platform.machine()}")
    with zipfile.ZipFile(wheel) as archive:
        libraries = [name for name in archive.namelist() if ".so" in name]
        assert {name.partition("/")[0] for name in libraries} == {"sdmacoll"}
        assert [name for name in libraries if b"build/wheels" in archive.read(name)] == []


@pytest.mark.full
def test_the_wheel_is_optimised_whatever_flags_its_builder_has_set(dist):
    """scripts/sites sets -O0. A compiler takes the last level that it is given."""
    [log] = dist.parent.glob("build/wheels/*.log")
    commands = [line for line in log.read_text().splitlines() if " -c " in line]
    assert len(commands) > len(list(ROOT.glob("sdmacoll/**/*.pyx")))
    assert {re.findall(r" (-O\w*)", command)[-1] for command in commands} == {"-O2"}


@pytest.mark.full
def test_the_sdist_has_nothing_generated(dist):
    [sdist] = dist.glob("sdmacoll-*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = [name.partition("/")[2] for name in archive.getnames()]
    assert "setup.py" in names
    assert [name for name in names if re.match(r"build|dist|sdmacoll/.*\.(cpp|so)$", name)] == []


def test_a_source_install_without_a_compiler_says_what_to_install(tmp_path):
    command = [
        *PIP,
        "install",
        "--dry-run",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        ROOT,
    ]
    process = run(command, env={"PATH": str(tmp_path), "CXX": ""}, cwd=tmp_path)
    assert process.returncode != 0
    remedy = r"\[1 lines of output\]\s+Building sdmacoll needs a C\+\+17 .*apt-get install g\+\+"
    assert re.search(remedy, process.stdout), process.stdout

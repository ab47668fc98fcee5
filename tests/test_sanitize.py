"""scripts/sanitize, and the job that shows ThreadSanitizer both sides of each hand-over."""

import re
import sys

import pytest
from support.launch import JOBS, ROOT, launcher, run, succeeded

SANITIZE = ROOT / "scripts" / "sanitize"


def test_ranks_as_threads_take_every_route():
    output = succeeded(run([sys.executable, JOBS / "ranks_as_threads.py", 50], deadline=200))
    assert output.splitlines() == ["shm eager pull push split staged", "sdma push staged"]


@pytest.mark.full
@pytest.mark.xdist_group("sanitize")  # they share a folder
@pytest.mark.parametrize("kind", ["address", pytest.param("thread", marks=pytest.mark.matrix)])
def test_a_sanitized_build_runs_clean(kind):
    job = [sys.executable, JOBS / "ranks_as_threads.py"]
    assert "sdma" in succeeded(run([SANITIZE, kind, *job], deadline=580))


@pytest.mark.full
@pytest.mark.xdist_group("sanitize")
def test_a_slice_of_the_suite_runs_clean_under_addresssanitizer():
    job = [*launcher(2)[0], sys.executable, "-m", "mpi4py", "-m", "pytest", "tests/ranks", "-xq"]
    job += ["--with-mpi", "-p", "no:cacheprovider", "-k", "(mpi4py and 1) or each_route"]
    output = succeeded(
        run([SANITIZE, "address", *job], env={"SUITE_PATHS": "shm ucx"}, deadline=580)
    )
    assert len(re.findall(r"\d+ passed", output)) == 2

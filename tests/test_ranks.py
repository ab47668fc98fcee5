"""Runs the pytest-mpi suite in tests/ranks as jobs of several sizes."""

import json

import pytest
from support.launch import mpirun, succeeded

JOBS = [(ranks, "mpich") for ranks in (1, 2, 3, 4)]
JOBS += [pytest.param(ranks, "openmpi", marks=pytest.mark.full) for ranks in (2, 3)]


@pytest.mark.parametrize(("ranks", "mpi"), JOBS)
def test_suite(ranks, mpi, tmp_path, pytestconfig):
    # Under `-m mpi4py`, a failure on one rank ends the job instead of hanging the others.
    arguments = ["-m", "mpi4py", "-m", "pytest", "tests/ranks", "--with-mpi", "-xq"]
    arguments += ["--color=no", "-p", "no:cacheprovider", "-o", "faulthandler_timeout=100"]
    arguments += ["--all"] * pytestconfig.getoption("--all")
    succeeded(mpirun(ranks, *arguments, mpi=mpi, env={"RANK_REPORTS": str(tmp_path)}, deadline=400))
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]
    assert reports == [reports[0]] * ranks
    assert reports[0].keys() <= {"passed", "deselected"}
    assert reports[0]["passed"] > 0

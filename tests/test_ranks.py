"""Runs the pytest-mpi suite in tests/ranks as jobs of several sizes."""

import json
import sys

import pytest
import simulated_gpu
from support.launch import mpirun, run, succeeded

JOBS = [(ranks, "mpich") for ranks in (1, 2, 3, 4)]
JOBS += [pytest.param(ranks, "openmpi", marks=pytest.mark.full) for ranks in (2, 3)]
SIMULATED_JOBS = [
    (2, "hardware", "gpu", ""),
]


def run_suite(ranks, folder, config, *selection, mpi="mpich", env=None):
    # Under `-m mpi4py`, a failure on one rank ends the job instead of hanging the others.
    arguments = ["-m", "mpi4py", "-m", "pytest", "tests/ranks", "--with-mpi", "-xq"]
    arguments += ["--color=no", "-p", "no:cacheprovider", "-o", "faulthandler_timeout=100"]
    arguments += ["--all"] * config.getoption("--all")
    env = (env or {}) | {"RANK_REPORTS": str(folder)}
    succeeded(mpirun(ranks, *arguments, *selection, mpi=mpi, env=env, deadline=400))
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    assert reports == [reports[0]] * ranks
    assert reports[0].keys() <= {"passed", "deselected"}
    assert reports[0]["passed"] > 0


@pytest.fixture
def suite(tmp_path, pytestconfig):
    return lambda ranks, *words, **options: run_suite(
        ranks, tmp_path, pytestconfig, *words, **options
    )


@pytest.mark.parametrize(("ranks", "mpi"), JOBS)
def test_suite(suite, ranks, mpi):
    suite(ranks, mpi=mpi)


@pytest.mark.parametrize(("ranks", "engine", "paths", "keywords"), SIMULATED_JOBS)
def test_suite_on_the_simulated_gpu(suite, gpu_job, ranks, engine, paths, keywords):
    env = simulated_gpu.environment() | gpu_job
    env |= {"SDMACOLL_ENGINE": engine, "SUITE_ENGINE": engine, "SUITE_PATHS": paths}
    suite(ranks, "-k", keywords, env=env)


def test_suite_on_a_real_gpu(suite, gpu_job):
    """With the best engine that works there. Ranks share GPUs if there are too few."""
    probe = run([sys.executable, "-c", "import cupy; cupy.zeros(1).get()"], deadline=120)
    if probe.returncode or simulated_gpu.is_active():
        pytest.skip("needs hardware: a GPU that CuPy can use")
    for ranks in (2, 3):
        suite(ranks, "-W", "default:sdmacoll:RuntimeWarning", env=gpu_job)

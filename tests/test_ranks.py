"""Runs the pytest-mpi suite in tests/ranks as jobs of several sizes."""

import json
import sys
from functools import partial

import pytest
import simulated_gpu
from support.launch import mpirun, run, succeeded

full = pytest.mark.full

JOBS = [  # ranks, MPI, and paths
    *((ranks, "mpich", "shm staged sdma mpi") for ranks in (1, 2, 3)),
    (4, "mpich", "shm staged sdma"),  # MPICH's own waits are slow where ranks outnumber cores
    pytest.param(3, "openmpi", "shm mpi", marks=full),
]
BRIEF = "(every_threshold and first) or (mpi4py and 1) or lands_before or replayed_with or computes"
BRIEF += " or long_reductions"
CORNERS = "gpu_streams or gpu_memory or each_route"
THROUGH_HOST = "buffer_forms or windows or each_route or (mpi4pys_results and 0)"
SIMULATED_JOBS = [  # ranks, engine, paths, and keywords for the tests
    pytest.param(2, "hardware", "gpu", "", id="2-hardware"),
    pytest.param(3, "proxy", "gpu", BRIEF, id="3-proxy-brief"),
    pytest.param(3, "proxy", "gpu", f"not ({BRIEF})", id="3-proxy-rest", marks=full),
    pytest.param(4, "hardware", "gpu", BRIEF, id="4-hardware-brief", marks=full),
    pytest.param(2, "host", "gpu", f"{BRIEF} or {CORNERS}", id="2-host-brief", marks=full),
    pytest.param(2, "host", "shm mpi", THROUGH_HOST, id="2-through-host-memory", marks=full),
]


def run_suite(folder, config, ranks, *selection, mpi="mpich", env=None):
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
    return partial(run_suite, tmp_path, pytestconfig)


@pytest.mark.parametrize(("ranks", "mpi", "paths"), JOBS)
def test_suite(suite, ranks, mpi, paths):
    suite(ranks, mpi=mpi, env={"SUITE_PATHS": paths})


def test_five_ranks_reduce_in_order(suite):
    suite(5, "-k", "models_bits or exact_bytes_at_each_size", env={"SUITE_PATHS": "shm"})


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

"""Runs the pytest-mpi suite in tests/ranks as jobs of several sizes."""

import json
import sys
from functools import partial

import pytest
import simulated_gpu
from support.launch import NEWER_UCX, mpirun, run, succeeded

full, matrix = pytest.mark.full, pytest.mark.matrix

# Each list has its longest jobs first.
PLACEMENTS = {  # ranks, path, and options
    "2+2": (4, "hosts", {"hosts": "2+2"}),
    "3+1": (4, "hosts", {"hosts": "3+1", "interleave": True}),
    "tcp": (3, "ucx", {"hosts": "3"}),
    "shared-memory": (3, "ucx", {"hosts": "3"}),
}
ONLY = {"tcp": {"SDMACOLL_UCX_TLS": "tcp"}, "shared-memory": {"SDMACOLL_UCX_TLS": "sm"}}
NETWORKS = {
    "ucx": {"SDMACOLL_NETWORK": "ucx"},
    "newer-ucx": {"SDMACOLL_NETWORK": "ucx"} | NEWER_UCX,
    "mpi": {"SDMACOLL_NETWORK": "mpi"},
}
DATA = "(mpi4py and 1) or each_route or lands_before or agrees_with_numpy or many_pending"
SUMS = "models_bits or bfloat16 or exact_bytes_at_each_size"
ACROSS = f"{DATA} or disagreements or the_log or remote_memory"
NETWORK_JOBS = [  # placement, network, MPI, and keywords for the tests
    *(
        pytest.param(*job, "", id="-".join(job), marks=matrix)
        for job in [
            ("2+2", "newer-ucx", "mpich"),
            ("3+1", "ucx", "mpich"),
            ("tcp", "ucx", "mpich"),
            ("shared-memory", "newer-ucx", "mpich"),
            ("2+2", "mpi", "mpich"),
            ("3+1", "mpi", "openmpi"),
        ]
    ),
    pytest.param("2+2", "ucx", "openmpi", "", id="2+2-ucx-openmpi", marks=full),
    pytest.param("2+2", "mpi", "openmpi", "", id="2+2-mpi-openmpi", marks=full),
    pytest.param("2+2", "ucx", "mpich", ACROSS, id="2+2-ucx-brief"),
    pytest.param(
        "3+1", "mpi", "mpich", f"{SUMS} or (mpi4py and 1)", id="3+1-mpi-brief", marks=matrix
    ),
    pytest.param("tcp", "newer-ucx", "mpich", DATA, id="tcp-newer-ucx-brief", marks=matrix),
    pytest.param("shared-memory", "ucx", "mpich", DATA, id="shared-memory-brief"),
]
JOBS = [  # ranks, MPI, paths, and keywords
    # MPICH's own waits are slow where ranks outnumber cores.
    pytest.param(4, "mpich", "shm staged sdma", "", marks=matrix),
    pytest.param(3, "mpich", "shm staged mpi", "", marks=matrix),
    pytest.param(1, "mpich", "staged sdma", "", marks=matrix),
    pytest.param(3, "openmpi", "shm", "", marks=full),
    (2, "mpich", "shm staged mpi", ""),
    pytest.param(3, "openmpi", "sdma", "", marks=matrix),
    (3, "mpich", "sdma", f"{DATA} or {SUMS}"),
    (1, "mpich", "shm", ""),
    pytest.param(5, "mpich", "shm", SUMS, id="5-mpich-shm-brief"),
]
BRIEF = "(every_threshold and first) or (mpi4py and 1) or lands_before or replayed_with or computes"
BRIEF += " or long_reductions"
THROUGH_HOST = "buffer_forms or windows or each_route or (mpi4pys_results and 0)"
SIMULATED_JOBS = [  # ranks, engine, paths, and keywords for the tests
    pytest.param(2, "hardware", "gpu", "", id="2-hardware"),
    pytest.param(3, "stores", "gpu", f"not ({BRIEF})", id="3-stores-rest", marks=matrix),
    pytest.param(3, "stores", "gpu", BRIEF, id="3-stores-brief"),
    pytest.param(4, "hardware", "gpu", "", id="4-hardware", marks=matrix),
    pytest.param(4, "hardware", "gpu", BRIEF, id="4-hardware-brief", marks=matrix),
    pytest.param(2, "stores", "shm", THROUGH_HOST, id="2-through-host-memory", marks=matrix),
]
OFF_NODE = "lands_before or training_step or long_reductions or (mpi4py and 1)"
OFF_NODE_GPU_JOBS = [  # placement, network, engine, and keywords for the tests
    pytest.param("2+2", "ucx", "hardware", "", id="2+2-ucx-hardware", marks=matrix),
    pytest.param("2+2", "mpi", "hardware", OFF_NODE, id="2+2-mpi-hardware-brief"),
    pytest.param("3+1", "ucx", "stores", OFF_NODE, id="3+1-ucx-stores-brief", marks=matrix),
]


def run_suite(folder, config, ranks, *selection, env=None, **options):
    # Under `-m mpi4py`, a failure on one rank ends the job instead of hanging the others.
    arguments = ["-m", "mpi4py", "-m", "pytest", "tests/ranks", "--with-mpi", "-xq"]
    arguments += ["--color=no", "-p", "no:cacheprovider", "-o", "faulthandler_timeout=100"]
    arguments += ["--all"] * config.getoption("--all")
    # MPI is the oracle, and Open MPI 5.0's han gathers wrongly into a derived type across hosts.
    env = (env or {}) | {"RANK_REPORTS": str(folder), "OMPI_MCA_coll": "^han"}
    succeeded(mpirun(ranks, *arguments, *selection, env=env, deadline=540, **options))
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    assert reports == [reports[0]] * ranks
    assert reports[0].keys() <= {"passed", "deselected"}
    assert reports[0]["passed"] > 0


@pytest.fixture
def suite(tmp_path, pytestconfig):
    return partial(run_suite, tmp_path, pytestconfig)


@pytest.mark.parametrize(("placement", "network", "mpi", "keywords"), NETWORK_JOBS)
def test_suite_over_a_network(suite, placement, network, mpi, keywords):
    ranks, path, options = PLACEMENTS[placement]
    env = {"SUITE_PATHS": path} | ONLY.get(placement, {}) | NETWORKS[network]
    suite(ranks, "-k", keywords, env=env, mpi=mpi, **options)


def test_a_waiter_sleeps_where_ucx_cuts_messages_into_fragments(suite):
    suite(2, "-k", "a_waiter_sleeps", env={"SUITE_PATHS": "ucx"} | ONLY["shared-memory"])


@pytest.mark.parametrize(("ranks", "mpi", "paths", "keywords"), JOBS)
def test_suite(suite, ranks, mpi, paths, keywords):
    suite(ranks, "-k", keywords, mpi=mpi, env={"SUITE_PATHS": paths})


@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [
        pytest.param(5, "not shortcut", marks=matrix),  # which a call on the tree does not take
        pytest.param(3, "not shortcut", marks=matrix),
        pytest.param(4, f"{DATA} or {SUMS} or test_tree", id="4-brief"),
    ],
)
def test_suite_on_a_combining_tree(suite, ranks, keywords):
    suite(ranks, "-k", keywords, env={"SUITE_PATHS": "shm", "SUITE_TREE": "1"})


@pytest.mark.parametrize(
    ("hosts", "keywords"),
    [
        pytest.param("4+1", "", marks=matrix),
        pytest.param("5+2", f"{SUMS} or (mpi4py and 1) or disagreements", id="brief", marks=full),
    ],
)
def test_suite_on_groups_within_a_host(suite, hosts, keywords):
    env = {"SUITE_PATHS": "hosts", "SUITE_GROUP": "2"} | NETWORKS["ucx"]
    suite(sum(map(int, hosts.split("+"))), "-k", keywords, env=env, hosts=hosts, mpi="openmpi")


@pytest.mark.parametrize(("ranks", "engine", "paths", "keywords"), SIMULATED_JOBS)
def test_suite_on_the_simulated_gpu(suite, gpu_job, ranks, engine, paths, keywords):
    env = simulated_gpu.environment() | gpu_job
    env |= {"SDMACOLL_ENGINE": engine, "SUITE_ENGINE": engine, "SUITE_PATHS": paths}
    suite(ranks, "-k", keywords, env=env)


@pytest.mark.parametrize(("placement", "network", "engine", "keywords"), OFF_NODE_GPU_JOBS)
def test_suite_on_simulated_gpus_across_hosts(suite, gpu_job, placement, network, engine, keywords):
    ranks, _, options = PLACEMENTS[placement]
    env = simulated_gpu.environment() | gpu_job | NETWORKS[network]
    env |= {"SDMACOLL_ENGINE": engine, "SUITE_ENGINE": engine, "SUITE_PATHS": "gpu-hosts"}
    suite(ranks, "-k", keywords, env=env, **options)


def test_suite_on_a_real_gpu(suite, gpu_job):
    """With the best engine that works there. Ranks share GPUs if there are too few."""
    probe = run([sys.executable, "-c", "import cupy; cupy.zeros(1).get()"], deadline=120)
    if probe.returncode or simulated_gpu.is_active():
        pytest.skip("needs hardware: a GPU that CuPy can use")
    for ranks in (2, 3):
        suite(ranks, "-W", "default:sdmacoll:RuntimeWarning", env=gpu_job)

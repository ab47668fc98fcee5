"""Whole programs: examples, the benchmark, ucxx as the peer, and processes with MPI or a GPU."""

import sys

import pytest
import simulated_gpu
from support.endpoints import LOOPBACK, OTHER_UCX, PEER, UCXX_PYTHON, asynchronous, port_of, started
from support.launch import JOBS, ROOT, mpirun, run, succeeded

EXAMPLES = ROOT / "docs" / "examples" / "endpoints"
SCENARIOS = JOBS / "endpoint_scenarios.py"
# The UCX in the mpich wheel has no TCP on loopback, which ucxx needs. Its own copy has.
NEWER = {"LD_LIBRARY_PATH": str(OTHER_UCX / "lib")}
TCP = NEWER | {"UCX_TLS": "tcp"}
full = pytest.mark.full


def python(*arguments, env=None):
    return succeeded(run([sys.executable, *arguments], env=LOOPBACK | (env or {})))


@pytest.mark.parametrize(
    "names", ["forked,before_mpi", "crowd", "flood", pytest.param("churn", marks=full)]
)
def test_scenario(names):
    assert python(SCENARIOS, *names.split(",")).endswith("passed\n")


def test_ranks_connect_beside_mpi():
    output = succeeded(mpirun(2, "-m", "mpi4py", SCENARIOS, "beside_mpi", env=LOOPBACK))
    assert output.count("passed") == 2


def test_a_missing_ucx_is_explained():
    assert "LD_LIBRARY_PATH" in python(SCENARIOS, "without_ucx")


def test_arrays_on_the_simulated_gpu():
    assert "passed" in python(SCENARIOS, "device", env=simulated_gpu.environment(latency_us=3000))
    options = ["--object-type", "cupy", "--multi-buffer-transfer"]
    assert "3 cupy" in python(EXAMPLES / "basic.py", *options, env=simulated_gpu.environment())


def test_examples_in_one_process():
    assert "in blocking mode" in python(EXAMPLES / "basic.py", "--progress-mode", "blocking")
    assert python(EXAMPLES / "remote_memory.py") == "[  4 100 101 102 103]\n"


@pytest.mark.parametrize("nbytes", [1000, pytest.param(64 << 20, marks=full)])
@asynchronous
async def test_the_server_and_client_examples(nbytes):
    size = ["--bytes", nbytes]
    async with started(sys.executable, EXAMPLES / "server.py", "--port", 0, *size) as server:
        output = python(EXAMPLES / "client.py", "--port", await port_of(server), *size)
        assert output == f"{nbytes} bytes came back incremented\n"
        assert await server.wait() == 0


def test_the_echo_benchmark():
    output = python("-m", "sdmacoll.bench", "echo", "--sizes", "8", "--samples", "1")
    size, unit, *times = output.splitlines()[-1].split()
    assert (size, unit, len(times)) == ("8", "B", 3)
    assert all(float(microseconds) > 0 for microseconds in times)


@full
@pytest.mark.parametrize(
    "settings", [TCP, NEWER | {"UCX_MM_ERROR_HANDLING": "y"}], ids=["tcp", "shm"]
)
@pytest.mark.parametrize("listener", ["ours", "ucxx"])
@asynchronous
async def test_ucxx_as_the_peer(listener, settings):
    env = LOOPBACK | settings
    commands = [[sys.executable, PEER, "sdmacoll.ucx"], [UCXX_PYTHON, PEER, "ucxx"]]
    serve, visit = commands if listener == "ours" else reversed(commands)
    async with started(*serve, env=env) as server:
        assert "checked" in succeeded(run([*visit, await port_of(server)], env=env))


@full
@pytest.mark.parametrize(
    "settings", [TCP, NEWER | {"UCX_MM_ERROR_HANDLING": "y"}], ids=["tcp", "shm"]
)
@asynchronous
async def test_ucxx_by_address_and_under_flow_control(settings):
    env, job = LOOPBACK | settings, JOBS / "endpoint_ucxx_backlog.py"
    async with started(UCXX_PYTHON, job, env=env) as server:
        address = (await server.stdout.readline()).split()[-1].decode()
        assert "checked" in succeeded(run([sys.executable, job, address], env=env))


@full
def test_failures_remote_memory_and_flow_control_over_tcp():
    files = [f"tests/test_endpoints_{name}.py" for name in ("failures", "remote_memory", "flow")]
    options = ["-q", "-p", "no:cacheprovider", "-k", "not thread and not polling"]
    assert " passed" in python("-m", "pytest", *files, *options, env=TCP)

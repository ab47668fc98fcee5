"""The commands and examples on the simulated GPU. None of this is a run on a real one."""

import json
import re

import pytest
import simulated_gpu
from support.launch import BY_MPI, JOBS, ROOT, mpirun, succeeded

from sdmacoll._cli.selftest.command import STAGES

SCENARIOS = JOBS / "gpu_commands.py"
SELFTEST = ["-m", "sdmacoll.selftest", "--patience", "10"]
HARDWARE_STAGES = ["queue", "doorbell", "delivery", "ring wrap", "warm cache"]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def simulate(cache, tmp_path):
    def start(ranks, *arguments, env=None, **options):
        node = simulated_gpu.environment(**options) | {"SDMACOLL_CACHE": str(cache)}
        return mpirun(ranks, *arguments, env=node | (env or {}), cwd=tmp_path, deadline=120)

    return start


@pytest.fixture
def report(tmp_path):
    return (tmp_path / "sdmacoll-selftest.txt").read_text


def verdicts(text):
    return dict(re.findall(r"^(\S.{11}?) (PASS|FAIL|SKIP|TIMEOUT|NOT RUN|NO GPU) ", text, re.M))


def stages_with(verdict, text):
    return [name.strip() for name, found in verdicts(text).items() if found == verdict]


def test_the_selftests_deadlines_add_up_to_under_a_minute():
    assert sum(stage.seconds for stage in STAGES) < 60


@pytest.mark.parametrize(("ranks", "reach"), [(1, "one GPU only"), (3, "between all of 3 GPUs")])
def test_selftest_passes_without_cupy(simulate, report, ranks, reach):
    output = succeeded(simulate(ranks, SCENARIOS, "without_cupy", "selftest", *SELFTEST[2:]))
    assert report() in output
    assert stages_with("PASS", output) == [stage.name for stage in STAGES]
    assert reach in output
    assert re.search("us by stores, and .* us for 16 bytes more by SDMA.*hardware engine", output)


def test_selftest_exits_77_with_no_gpu(simulate, report):
    job = simulate(2, *SELFTEST, no_device=True)
    assert job.returncode == 77, job.stdout
    assert "HIP_VISIBLE_DEVICES" in report()
    assert "PASS" not in job.stdout


@pytest.mark.parametrize(
    ("fault", "stage", "reason"),
    [
        ({"kfd_denied": True}, "queue", "Join the group"),
        ({"no_ipc": True}, "IPC", "HSA_ENABLE_IPC_MODE_LEGACY"),
        pytest.param({"doorbells": "dead"}, "doorbell", "did not arrive", marks=pytest.mark.full),
    ],
)
def test_selftest_names_the_faulty_stage(simulate, report, fault, stage, reason):
    job = simulate(2, *SELFTEST, **fault)
    assert job.returncode != 0
    assert stages_with("FAIL", report()) == [stage], job.stdout
    assert reason in report()
    assert report().endswith(f"FAIL: {stage}\n")
    assert stages_with("NOT RUN", report())[:3] == HARDWARE_STAGES[2:] or stage == "queue"
    if stage == "queue":  # the stores' work is no pass for the hardware
        assert stages_with("NOT RUN", report()) == HARDWARE_STAGES[1:]
        assert re.search("collectives +PASS .*stores engine", report())


def test_selftest_finds_wrong_data(simulate, report):
    job = simulate(2, SCENARIOS, "with_wrong_data", "selftest", *SELFTEST[2:])
    assert job.returncode != 0
    assert stages_with("FAIL", report()) == ["ring wrap", "warm cache", "collectives"], job.stdout
    assert "rank 1: the signal from rank 0 arrived, but the kernel then read wrong" in report()
    assert "32 of 32 blocks read old data" in report()
    assert "blocking Allgatherv of 13 bytes in ordinary memory: rank 1" in report()


def test_selftest_outlives_a_runtime_call_that_hangs(simulate, report):
    succeeded(simulate(1, "-m", "sdmacoll.allgather", "1"))  # the kernels are now compiled
    job = simulate(2, "-m", "sdmacoll.selftest", "--patience", "0.5", latency_us=600_000_000)
    assert job.returncode != 0
    assert re.search(r"IPC +TIMEOUT .* still in set \(gpu_bytes.py", report()), job.stdout
    assert stages_with("PASS", report()) == ["runtime"]


def test_selftest_ends_when_the_hang_holds_the_gil(simulate, report):
    arguments = ["with_a_hang_that_holds_the_gil", "selftest", "--patience", "0.05"]
    assert simulate(1, SCENARIOS, *arguments).returncode != 0
    assert re.search("runtime +began, and the process ended in it", report())


@pytest.mark.parametrize(
    ("command", "engine", "transport"),
    [
        ("allgather", "auto", "hardware engine"),
        ("broadcast", "stores", "stores engine"),
        ("p2p", "auto", "hardware engine"),
    ],
)
def test_a_command_takes_the_gpu_and_says_what_ran(simulate, command, engine, transport):
    arguments = [SCENARIOS, "without_cupy", command, "--rounds", "3"]
    output = succeeded(simulate(2, *arguments, env={"SDMACOLL_ENGINE": engine}))
    assert re.search(r"GPUs: +rank 0: GPU 0, gfx942.*; rank 1: GPU 1, ", output)
    assert f"transport: sdma, {transport}" in output
    assert "staged by hand" in output
    assert output.count("PASS") == 1


def test_a_command_says_what_carries_gpu_arrays_between_machines(simulate):
    output = succeeded(simulate(2, "-m", "sdmacoll.allgather", "--rounds", "2", env=BY_MPI))
    assert "hardware engine" in output
    assert "between machines, through pinned host memory" in output


def test_a_command_says_when_gpu_arrays_pass_through_the_host(simulate):
    env = BY_MPI | {"MPI4PY_RC_THREAD_LEVEL": "funneled"}
    output = succeeded(simulate(2, "-m", "sdmacoll.p2p", "--rounds", "2", env=env))
    assert "GPU arrays pass through a host copy" in output
    assert "PASS" in output


def test_with_no_gpu_the_default_is_the_cpu_and_asking_for_one_fails(simulate):
    output = succeeded(simulate(1, "-m", "sdmacoll.allgather", no_device=True))
    assert "cpu, as not every rank has a usable GPU" in output
    job = simulate(1, "-m", "sdmacoll.allgather", "--device", "gpu", no_device=True)
    assert job.returncode == 1
    assert "needs a GPU on every rank, but on rank 0: no GPU is usable" in job.stdout


def test_bench_runs_every_operation_and_says_that_rccl_is_missing(simulate):
    arguments = ["--device", "gpu", "--sizes", "5k", "--samples", "1"]
    output = succeeded(simulate(2, "-m", "sdmacoll.bench", *arguments))
    assert re.search("RCCL: +not compared, as CuPy on rank 0 does not have it", output)
    assert re.search(r"5 KiB +[\d.]+ +- \|.* eager +\|.* eager$", output, re.M)
    assert "barrier (on the host)" in output


def test_bench_compares_with_rccl(simulate, tmp_path):
    arguments = ["allgather", "broadcast", "p2p", "put_signal", "--sizes", "9", "--samples", "1"]
    output = succeeded(simulate(2, SCENARIOS, "with_rccl", "bench", *arguments, "--json", "r"))
    times = [row["vendor_seconds"] for row in json.loads((tmp_path / "r").read_text())["results"]]
    assert [seconds is not None for seconds in times] == [True, True, True, False]
    assert f" {times[0] * 1e6:.2f} |" in output


def test_info_shows_the_gpus_and_why_an_engine_is_unusable(simulate):
    output = succeeded(simulate(2, "-m", "sdmacoll.info", kfd_denied=True))
    for line in [
        r"runtime: HIP \d.*libamdhip64",
        r"rank 1: GPU 1, gfx942",
        r"hardware: not usable: .*Join the group",
        r"stores: +usable",
        r"auto: +uses stores",
        "SDMACOLL_ENGINE=auto",
    ]:
        assert re.search(line, output), output


@pytest.mark.parametrize("engine", ["hardware", "stores"])
@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/examples/gpu/*.py")), ids=lambda p: p.stem)
def test_example_passes_its_own_check(simulate, path, engine):
    output = succeeded(simulate(3, "-m", "mpi4py", path, env={"SDMACOLL_ENGINE": engine}))
    assert "all 5 rounds" in output

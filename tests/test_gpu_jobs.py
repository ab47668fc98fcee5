"""What happens to a whole job on the simulated GPU. None of this is a run on a real one."""

import re
import shlex

import pytest
import simulated_gpu
from simulated_gpu import real_cupy
from support.launch import JOBS, LINGERING_SHELL, mpirun, reports, succeeded

full = pytest.mark.full


@pytest.fixture
def scenario(gpu_job):
    def play(*arguments, ranks=2, engine="auto", on_rank_1=None, **options):
        job = {name: options.pop(name) for name in options.keys() - simulated_gpu.OPTIONS.keys()}
        if on_rank_1:
            words = shlex.join(f"{name}={value}" for name, value in on_rank_1.items())
            job["wrapper"] = ["sh", "-c", f'[ "$PMI_RANK" = 1 ] && export {words}; exec "$@"', "sh"]
        env = simulated_gpu.environment(**options) | gpu_job | {"SDMACOLL_ENGINE": engine}
        return mpirun(ranks, JOBS / "gpu_scenarios.py", *arguments, env=env, **job)

    return play


def warnings_in(output):
    return re.findall(r"RuntimeWarning: (.*)", output)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kfd_denied": True}, "Permission denied. Join the group"),
        ({"deaf_to_peers": True}, "copy sent by a kernel delivered wrong data"),
        pytest.param({"free_queues": 0}, "no free queue.*run fewer", marks=full),
        pytest.param({"doorbells": "dead"}, "did not arrive.*sdmacoll.selftest", marks=full),
    ],
    ids=["permission", "deaf to peers", "no free queue", "dead doorbell"],
)
def test_all_ranks_use_stores_if_one_has_no_hardware_queue(scenario, options, reason):
    output = succeeded(scenario("two_communicators", on_rank_1=simulated_gpu.variables(**options)))
    assert reports(output, "engines stores stores") == [0, 1]
    [warning] = warnings_in(output)
    assert re.search(f"rank 1 .*{reason}.*fall back: stores", warning)
    assert "comm.Allgather(" in output  # the line that the warning points at


@pytest.mark.parametrize(
    ("engine", "hosts"),
    [("stores", None), pytest.param("hardware", None, marks=full), ("hardware", "1+1")],
)
@pytest.mark.parametrize(
    ("hazard", "options"),
    [
        ("copy to the host", {"one_copy_engine": True}),
        ("first launch", {"lazy_loading": True}),
        ("priorities", {}),
    ],
)
def test_a_waiting_kernel_needs_no_call_of_the_runtime(scenario, hazard, options, engine, hosts):
    job = scenario("goes_on_behind_a_waiting_kernel", hazard, engine=engine, hosts=hosts, **options)
    assert reports(succeeded(job), f"engine {engine}") == [0, 1]


def test_a_waiting_kernel_holds_up_no_earlier_request(scenario):
    hazards = {"hardware_queues": 1, "one_copy_engine": True, "lazy_loading": True}
    job = scenario("request_before_an_enqueued_call", **hazards)
    assert reports(succeeded(job), "finished") == [0, 1]


def test_no_buffer_is_written_until_all_of_a_machine_agree(scenario):
    assert reports(succeeded(scenario("fails_with_grants_out", ranks=3)), "untouched") == [0, 1, 2]


@full
@pytest.mark.parametrize(
    ("ranks", "hosts"), [(8, None), pytest.param(16, "8+8", marks=pytest.mark.matrix)]
)
def test_whole_nodes(scenario, ranks, hosts):
    output = succeeded(scenario("smoke", ranks=ranks, hosts=hosts, deadline=300))
    assert reports(output, "engine hardware") == list(range(ranks))


@pytest.mark.parametrize(
    ("engine", "on_rank_1", "reason"),
    [
        ("auto", simulated_gpu.variables(no_ipc=True), "rank 1 .*HSA_ENABLE_IPC_MODE_LEGACY"),
        pytest.param(
            "hardware", simulated_gpu.variables(kfd_denied=True), "rank 1 .*Join the", marks=full
        ),
        pytest.param(
            "auto", {"SDMACOLL_ENGINE": "stores"}, "Mismatch.*SDMACOLL_ENGINE", marks=full
        ),
    ],
    ids=["no IPC", "engine insisted on", "engines differ"],
)
def test_a_refusal_reaches_all_ranks_with_its_remedy(scenario, engine, on_rank_1, reason):
    output = succeeded(scenario("refused", engine=engine, on_rank_1=on_rank_1))
    assert reports(output, reason) == [0, 1]


def test_ranks_may_share_a_gpu_but_each_keeps_to_one(scenario):
    output = succeeded(scenario("one_gpu", ranks=3))
    assert reports(output, "engine hardware") == [0, 1, 2]
    assert not warnings_in(output)


@pytest.mark.parametrize("engine", ["hardware", pytest.param("stores", marks=full)])
def test_calls_that_ranks_start_in_different_orders_on_one_hardware_queue(scenario, engine):
    output = succeeded(scenario("crossed_orders", engine=engine, hardware_queues=1))
    assert reports(output, "finished") == [0, 1]


@full
@pytest.mark.parametrize("engine", ["hardware", "stores"])
def test_the_real_cupy_over_the_simulator(gpu_job, tmp_path, engine):
    env = real_cupy.environment(tmp_path) | gpu_job | {"SDMACOLL_ENGINE": engine}
    job = mpirun(2, "-m", "mpi4py", JOBS / "gpu_scenarios.py", "with_the_real_cupy", env=env)
    assert reports(succeeded(job), f"engine {engine}") == [0, 1]


def test_tensors_need_no_cupy(scenario):
    assert reports(succeeded(scenario("without_cupy", latency_us=2000)), "finished") == [0, 1]


@pytest.mark.parametrize(
    ("how", "engine", "reason"),
    [
        ("kill", "hardware", "was killed"),
        pytest.param("raise", "stores", "exited with KeyError: 'no such sample'", marks=full),
        pytest.param("exit", "hardware", "(?:exited|dropped its last reference)", marks=full),
    ],
)
def test_kernels_that_wait_for_a_rank_that_goes_end_and_say_why(scenario, how, engine, reason):
    wrapper = LINGERING_SHELL if how == "kill" else ()
    job = scenario("one_rank_goes", how, engine=engine, wrapper=wrapper)
    assert job.returncode != 0
    assert reports(job.stdout, rf"PeerLostError: .*rank 1 .* which {reason}") == [0] * 5, job.stdout


@pytest.mark.parametrize(
    ("how", "engine"), [("plain", "hardware"), pytest.param("finalize", "stores", marks=full)]
)
def test_exit_with_work_pending_is_clean(scenario, how, engine):
    output = succeeded(scenario("untidy_exit", how, engine=engine))
    assert sorted(output.splitlines()) == ["rank 0: leaving", "rank 1: leaving"]


def test_a_forked_child_can_neither_use_nor_harm_its_parent(scenario):
    assert reports(succeeded(scenario("forks")), "unharmed") == [0, 1]


@pytest.mark.matrix
@pytest.mark.xdist_group("gibibytes")
@pytest.mark.parametrize("engine", ["hardware", "stores"])
def test_sizes_past_two_gibibytes_and_past_a_packet(scenario, engine):
    job = scenario("huge_sizes", engine=engine, deadline=300)
    assert reports(succeeded(job), "exact") == [0, 1]


def across_hosts(gpu_job, hosts, *arguments, env=None, **options):
    env = simulated_gpu.environment() | gpu_job | (env or {})
    ranks, job = sum(map(int, hosts.split("+"))), JOBS / "gpu_network.py"
    return mpirun(ranks, "-m", "mpi4py", job, *arguments, hosts=hosts, env=env, **options)


@pytest.mark.matrix
@pytest.mark.parametrize("hosts", ["2+1+1", "3+2"])
def test_each_byte_enters_each_machine_once(gpu_job, hosts):
    env = {"SDMACOLL_GPU_STAGING": "8M"}
    job = across_hosts(gpu_job, hosts, "crosses_once", env=env, interleave=True, deadline=200)
    output = succeeded(job)
    assert len(reports(output, "exact")) == sum(map(int, hosts.split("+")))


@full
@pytest.mark.parametrize("how", ["cut", pytest.param("kill", marks=pytest.mark.matrix)])
def test_no_kernel_waits_for_ever_on_a_lost_host(gpu_job, how):
    wrapper = ["sh", "-c", '"$@" || sleep 5', "sh"]  # hides the death from the launcher
    env = {"SDMACOLL_SILENCE": "1.5"}
    output = across_hosts(gpu_job, "1+1", "loses_rank_1", how, env=env, wrapper=wrapper).stdout
    assert reports(output, "all four ended") == [0], output

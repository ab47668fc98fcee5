"""Whole jobs across test hosts, over TCP: progress, lost ranks and hosts, and exits."""

import re

import pytest
from support.launch import BY_MPI, JOBS, LINGERING_SHELL, NEWER_UCX, mpirun, reports, succeeded

full = pytest.mark.full

OVER_UCX, OVER_MPI = {"SDMACOLL_NETWORK": "ucx"}, {"SDMACOLL_NETWORK": "mpi"}
each_network = pytest.mark.parametrize("env", [OVER_UCX, OVER_MPI], ids=["over UCX", "over MPI"])
WAITS = ["collective", "receive", "wait_signal"]
ACCESSES = ["quiet", "atomic"]
RANK_1 = r"rank 1 \(pid \d+ on host2\)"


def job(hosts, *arguments, program=("network.py",), **options):
    *flags, name = program
    ranks = sum(map(int, hosts.split("+")))
    return mpirun(ranks, *flags, JOBS / name, *arguments, hosts=hosts, **options)


def assert_endings(output, calls, ending):
    for call in calls:
        assert re.search(rf"rank 0: {call}: {ending}", output), output


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="mpich"),
        pytest.param({"env": NEWER_UCX}, id="newer UCX", marks=full),
        pytest.param({"mpi": "openmpi", "env": OVER_UCX}, id="openmpi", marks=full),
        pytest.param({"env": OVER_MPI}, id="over MPI"),
        pytest.param({"mpi": "openmpi", "env": OVER_MPI}, id="over Open MPI", marks=full),
    ],
)
def test_progress_atomics_and_resources(options):
    program = "-m", "mpi4py", "network.py"
    output = succeeded(job("2+2", "two_by_two", program=program, deadline=120, **options))
    assert reports(output, "nothing_is_left_behind") == [0, 1, 2, 3]
    # Open MPI's launcher at times warns of a race with its own child.
    lines = [line for line in output.splitlines() if "plm:ssh: Warning: setpgid" not in line]
    assert all(line.startswith("rank") for line in lines), output


def test_ucx_is_started_only_between_machines_and_only_if_all_ranks_have_it():
    output = succeeded(job("2+1", "without_need_or_means", program=("-m", "mpi4py", "network.py")))
    assert reports(output, "rank 1 could not start UCX: UCX was not found") == [0, 1, 2]


@full
@pytest.mark.parametrize("before", ["", "endpoints"])
def test_no_port_is_opened_beside_an_mpi_that_does_not_use_ucx(before):
    output = succeeded(job("1+1", "chooses", before, mpi="openmpi"))
    assert reports(output, r"mpi, with new ports \[\]: .*MPI does not use UCX") == [0, 1]


@pytest.mark.parametrize("ucx", [{}, pytest.param(NEWER_UCX, marks=full)], ids=["1.20", "newer"])
def test_our_own_variables_reach_the_transports_of_ucx(ucx):
    env = {"UCX_TCP_PORT_RANGE": "5000-5009", "SDMACOLL_UCX_TCP_PORT_RANGE": "6000-6009", **ucx}
    output = succeeded(job("1+1", "chooses", env=env))
    assert reports(output, r"ucx, with new ports \[600\d(?:, 600\d)*\]") == [0, 1], output


def test_the_choice_of_a_network():
    assert reports(succeeded(job("1+1", "chooses")), "ucx, .*the job's MPI uses it") == [0, 1]
    output = succeeded(job("1+1", "forces_a_network"))
    assert reports(output, "=ucx is unusable: rank 1 could not start UCX: UCX was not") == [0, 1]
    assert reports(output, "rank 0 has ucx and rank 1 has mpi") == [0, 1]


@pytest.mark.parametrize("env", [{}, pytest.param(NEWER_UCX, marks=full)], ids=["1.20", "1.22"])
def test_a_killed_rank_is_named(env):
    output = job("1+1", "loses_rank_1", "kill", wrapper=LINGERING_SHELL, env=env).stdout
    assert_endings(output, WAITS + ACCESSES, f"PeerLostError: .*{RANK_1}, which was killed")


@each_network
@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("raise", "exited with KeyError: 'no such sample'"),
        pytest.param("exit", "exited", marks=full),
    ],
)
def test_a_rank_that_ends_is_named_and_its_windows_stay_usable(how, reason, env):
    process = job("1+1", "loses_rank_1", how, env=env)
    assert_endings(process.stdout, WAITS, f"PeerLostError: .*{RANK_1}, which {reason}")
    assert_endings(process.stdout, ACCESSES, "completed")
    assert bool(process.returncode) == (how == "raise")


def test_a_suspended_job_goes_on_whatever_its_limits():
    assert reports(succeeded(job("1+1", "is_stopped", "all")), r"went on after \[\]") == [0, 1]


def test_a_stopped_rank_gets_a_warning():
    output = succeeded(job("1+1", "is_stopped", "one"))
    assert reports(output, f"went on after .*{RANK_1}, which does not answer") == [0]


@each_network
def test_a_host_that_is_cut_off_is_named(env):
    output = job("1+1", "loses_rank_1", "cut", env=env).stdout
    calls = WAITS + ACCESSES
    assert_endings(
        output,
        [f"timed {call}" for call in calls],
        f"TimeoutError: .*{RANK_1}, which does not answer",
    )
    assert_endings(output, calls, f"PeerLostError: .*{RANK_1}, which has not .*SDMACOLL_SILENCE")


@pytest.mark.parametrize(
    ("hosts", "arguments", "env", "expected"),
    [
        ("1+1", ("untidy_exit", "auto", "finalize"), {"UCX_TLS": "tcp"}, "sum 10"),
        ("2", ("untidy_exit", "ucx", "plain"), {"UCX_TLS": "posix,self"}, "sum 10"),
        ("1+1", ("pending_at_exit", "auto", "fork"), {}, "leaving"),
        ("1+1", ("pending_at_exit", "auto", "plain"), OVER_MPI, "leaving"),
        *(
            pytest.param("1+1", *case, marks=pytest.mark.matrix if env is NEWER_UCX else full)
            for env in (OVER_UCX, OVER_MPI, NEWER_UCX)
            for case in [
                (("untidy_exit", "auto", "plain"), env, "sum 10"),
                (("pending_at_exit", "auto", "finalize"), env, "leaving"),
                (("pending_at_exit", "auto", "free"), env, "leaving"),
                (("forks", "auto"), env, "unharmed"),
                (("long_calls", "auto"), env, "complete"),
            ]
        ),
    ],
)
def test_untidy_programs_end_in_silence(hosts, arguments, env, expected):
    output = succeeded(job(hosts, *arguments, program=("scenarios.py",), env=env))
    assert sorted(output.splitlines()) == [f"rank {rank}: {expected}" for rank in (0, 1)]


FINALIZE_ALONE = """
import os
from pathlib import Path
from mpi4py import MPI
def report(*_):
    names = [task.read_text() for task in Path("/proc/self/task").glob("*/comm")]
    os.write(1, b"threads %d " % names.count("sdmacoll-net\\n"))
MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=report), True)  # it runs after ours
import sdmacoll
sdmacoll.Comm(MPI.COMM_WORLD).Barrier()
report()
MPI.Finalize()
"""


def test_no_thread_of_ours_calls_mpi_during_finalize():
    """MPICH takes no locks there."""
    output = succeeded(mpirun(2, "-c", FINALIZE_ALONE, env=BY_MPI))
    assert sorted(re.findall(r"threads *(\d)", output)) == ["0", "0", "1", "1"], output


@full
@each_network
def test_no_reduction_takes_memory_in_proportion_to_the_ranks(env):
    growth = re.findall(r"grew by (\d+) MiB", succeeded(job("3+3", "reduces", env=env)))
    assert len(growth) == 6
    assert max(map(int, growth)) < 32, growth


@pytest.mark.matrix
@pytest.mark.xdist_group("gibibytes")
def test_sizes_past_two_gibibytes():
    process = job("1+1", "hosts", program=("-m", "mpi4py", "huge.py"), deadline=300)
    assert succeeded(process).count("exact") == 2

"""What happens to a whole job: ranks that die, untidy exits, and unfriendly machines."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.launch import (
    BY_MPI,
    JOBS,
    LINGERING_SHELL,
    MPIS,
    OPEN_MPI_LIBRARY,
    TWO_MACHINES,
    mpirun,
    reports,
    run,
    succeeded,
)

TRANSPORTS = ["shm", "sdma"]


def scenario(ranks, *arguments, **options):
    return mpirun(ranks, JOBS / "scenarios.py", *arguments, **options)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("raise", "exited with KeyError: 'no such sample'"),
        ("bad argument", "exited with ValueError: root is 99"),
        ("exit", "(?:exited|dropped its last reference)"),
        ("finalize", "called MPI.Finalize"),
    ],
)
def test_peers_of_a_rank_that_goes_say_why_and_the_job_fails(transport, how, reason):
    job = scenario(3, "one_rank_goes", transport, how)
    assert job.returncode != 0
    assert reports(job.stdout, rf"PeerLostError: .*rank 1 \(pid .* which {reason}") == [0, 2]


@pytest.mark.parametrize(
    ("how", "reason", "mpi"),
    [
        ("raise", "KeyError", "mpich"),
        pytest.param("error status", r"sys.exit\(3\)", "mpich", marks=pytest.mark.matrix),
        pytest.param("raise", "KeyError", "openmpi", marks=pytest.mark.matrix),
    ],
)
def test_the_same_through_mpi(how, reason, mpi):
    job = scenario(3, "one_rank_goes_through_mpi", how, mpi=mpi)
    assert job.returncode != 0
    loss = rf"call 2 \(Allgather .*rank 1 \(pid .* which exited with {reason}"
    assert reports(job.stdout, loss) == [0, 2], job.stdout


@pytest.mark.full
def test_the_same_under_open_mpi():
    job = scenario(2, "one_rank_goes", "shm", "raise", mpi="openmpi")
    assert job.returncode != 0
    assert reports(job.stdout, "PeerLostError: .*no such sample") == [0]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_killed_rank_is_noticed_when_the_launcher_does_not(transport):
    before = set(os.listdir("/dev/shm"))
    job = scenario(3, "one_rank_goes", transport, "kill", wrapper=LINGERING_SHELL)
    assert job.returncode != 0
    assert reports(job.stdout, r"PeerLostError: .*rank 1 .* was killed") == [0, 2]
    new = set(os.listdir("/dev/shm")) - before  # other tests' MPIs may have made some meanwhile
    assert not [name for name in new if "mpich" not in name and not name.startswith("sm_segment")]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("how", ["plain", "finalize", "handler"])
def test_exit_without_freeing_is_clean(transport, how):
    output = succeeded(scenario(3, "untidy_exit", transport, how))
    expected = ["sum 10", "handler ran"][: 1 + (how == "handler")]
    assert sorted(output.splitlines()) == sorted(
        f"rank {rank}: {text}" for rank in range(3) for text in expected
    )


@pytest.mark.parametrize("how", ["plain", "finalize"])
def test_exit_without_freeing_is_clean_through_mpi(how):
    output = succeeded(scenario(2, "untidy_exit", "auto", how, env=BY_MPI))
    assert sorted(output.splitlines()) == ["rank 0: sum 10", "rank 1: sum 10"]


@pytest.mark.parametrize(("transport", "env"), [("shm", {}), ("sdma", {}), ("auto", BY_MPI)])
def test_a_forked_child_can_neither_use_nor_harm_its_parent(transport, env):
    assert reports(succeeded(scenario(2, "forks", transport, env=env)), "unharmed") == [0, 1]


def test_all_ranks_stage_if_one_may_not_read_its_peers():
    output = succeeded(scenario(3, "denied", "process_vm_readv"))
    assert reports(output, r"\['staged'\].*process_vm_readv: Operation not permitted") == [0, 1, 2]


def test_all_ranks_use_the_network_if_one_cannot_share_memory():
    output = succeeded(scenario(3, "denied", "sendmsg", env={"SDMACOLL_NETWORK": "mpi"}))
    assert reports(output, "'mpi': 1} MPI's own messages to every other rank") == [0, 1, 2]
    assert output.count("shares no memory: rank 1 could not pass shared memory") == 1


def test_memory_is_shared_without_memfd_create():
    assert reports(succeeded(scenario(3, "denied", "memfd_create")), "'shm': 1") == [0, 1, 2]


@pytest.mark.parametrize("prefix", ["MPIR_CVAR", "MPICH"])
def test_a_throttled_mpich_yields_in_its_own_calls_but_not_in_ours(prefix):
    throttle = f"{prefix}_CH4_PROGRESS_THROTTLE"
    env = {throttle: "1", f"{throttle}_NO_PROGRESS_COUNT": "1"}
    output = succeeded(scenario(1, "throttled", env=env))
    assert reports(output, "0 yields in our calls, and some in MPI's") == [0], output


def test_many_arrays_need_few_descriptors_and_a_refused_allocation_reaches_all_ranks():
    output = succeeded(scenario(2, "tight_limits"))
    assert reports(output, r"rank 1 could not reserve .* 3\d{6} bytes .*ulimit -f") == [0, 1]


@pytest.mark.parametrize(
    ("env", "path"), [(TWO_MACHINES, "ucx"), (BY_MPI, "mpi")], ids=["with", "without"]
)
def test_a_communicator_across_machines_uses_ucx_or_else_mpi(env, path):
    output = succeeded(scenario(4, "spans_machines", path, env=env))
    assert reports(output, f"all 2 by {path}, 2 local 2 by shm") == [0, 1, 2, 3]
    assert reports(output, "'shm' is unusable: the communicator spans machines") == [0, 1, 2, 3]


def test_set_up_keeps_the_timeout_and_can_be_tried_again():
    output = succeeded(scenario(2, "late_for_set_up"))
    assert reports(output, "timed out after 0.3 s: .*set-up .* all 2 ranks") == [0, 1]
    assert reports(output, "recovered") == [0, 1]


@pytest.mark.parametrize("call", ["Barrier", "Dup"])
def test_the_timeout_holds_through_mpi(call):
    job = scenario(2, "abandoned_across_machines", call, env=BY_MPI)
    assert reports(job.stdout, "timed out after 1 s") == [0]


def test_wrappers_use_up_no_mpi_contexts():
    assert reports(succeeded(scenario(1, "many_wrappers")), "done") == [0]


def test_a_rank_killed_in_a_copy_is_a_lost_peer():
    job = scenario(2, "killed_in_a_copy", wrapper=LINGERING_SHELL)
    assert reports(job.stdout, "PeerLostError.*rank 1 .* was killed") == [0]


@pytest.mark.parametrize(
    "arguments", [("long_calls", "shm"), ("long_calls", "sdma"), ("overlaps_without_futex_waitv",)]
)
def test_long_nonblocking_calls_finish_while_the_caller_sleeps(arguments):
    assert reports(succeeded(scenario(2, *arguments)), "complete") == [0, 1]


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize(
    ("transport", "how"),
    [("shm", "plain"), ("shm", "fork"), ("shm", "finalize"), ("sdma", "free"), ("sdma", "plain")],
)
def test_exit_with_requests_pending_is_clean(transport, how, mpi):
    output = succeeded(scenario(2, "pending_at_exit", transport, how, mpi=mpi))
    assert sorted(output.splitlines()) == ["rank 0: leaving", "rank 1: leaving"]


@pytest.mark.parametrize("how", ["plain", "finalize"])
def test_a_send_whose_request_was_freed_outlives_the_program(how):
    assert reports(succeeded(scenario(2, "freed_send_at_exit", how)), "received True") == [1]


def test_mpis_own_wait_ends_when_a_rank_is_killed():
    job = scenario(2, "killed_while_mpi_waits", wrapper=LINGERING_SHELL)
    assert reports(job.stdout, "raised") == [0]
    assert re.search(r"a request failed with PeerLostError: .*rank 1 .* was killed", job.stdout)


def test_below_thread_multiple_all_ranks_agree():
    lowering = [
        "sh",
        "-c",
        '[ $PMI_RANK = 0 ] || export MPI4PY_RC_THREAD_LEVEL=funneled; exec "$@"',
    ]
    output = succeeded(scenario(2, "one_rank_lacks_threads", wrapper=[*lowering, "sh"]))
    expected = "'shm': 2, .* 'mpi': 2} 1 thread: .*MPI_THREAD_MULTIPLE.* rank 1's MPI"
    assert reports(output, expected) == [0, 1]


def test_two_jobs_at_once():
    with ThreadPoolExecutor() as pool:
        jobs = pool.map(lambda chunk: mpirun(2, "-m", "sdmacoll.allgather", chunk), ["3", "64k"])
    assert ["PASS" in succeeded(job) for job in jobs] == [True, True]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"SLURM_STEP_NUM_TASKS": "3"}, "srun started 3 ranks"),
        ({"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2"}, "torchrun started 2 ranks"),
    ],
)
def test_a_process_of_several_that_is_alone_in_mpi_is_refused(env, words):
    job = run([sys.executable, "-m", "sdmacoll", "-c", "from mpi4py import MPI"], env=env)
    assert job.returncode != 0
    assert words in job.stdout


def test_slurms_step_of_mpiruns_daemons_is_no_mismatch():
    assert "PASS" in succeeded(
        mpirun(1, "-m", "sdmacoll.allgather", env={"SLURM_STEP_NUM_TASKS": "3"})
    )


@pytest.mark.full
def test_the_launcher_of_another_mpi_is_named():
    job = mpirun(2, "-m", "sdmacoll.allgather", env=OPEN_MPI_LIBRARY)
    assert job.returncode != 0
    assert "launcher started 2 ranks" in job.stdout
    assert "mpi4py loaded Open MPI" in job.stdout


@pytest.mark.full
@pytest.mark.xdist_group("gibibytes")  # one at a time, for their memory
@pytest.mark.parametrize(
    ("path", "mpi"),
    [
        ("shm", "mpich"),
        *(
            pytest.param(path, "mpich", marks=pytest.mark.matrix)
            for path in ("shm+shared", "staged", "sdma", "sdma+shared")
        ),
        pytest.param("mpi", "openmpi", marks=pytest.mark.matrix),
    ],
)
def test_sizes_past_two_gibibytes(path, mpi):
    job = mpirun(2, "-m", "mpi4py", JOBS / "huge.py", path, mpi=mpi, deadline=200)
    assert succeeded(job).count("exact") == 2

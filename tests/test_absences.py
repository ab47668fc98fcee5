"""Whole jobs whose ranks miss a set-up or exit with an error, or whose machine is tight."""

import re

import pytest
from support.launch import BY_MPI, JOBS, mpirun, reports, succeeded

matrix = pytest.mark.matrix

# The launcher hears of a death only when the other ranks have ended too.
PATIENT_SHELL = ["sh", "-c", '"$@"; status=$?; sleep 4; exit $status', "sh"]
PLACES = [
    pytest.param({}, id="one machine"),
    pytest.param({"hosts": "1+2"}, id="hosts", marks=matrix),
    pytest.param({"mpi": "openmpi"}, id="openmpi", marks=matrix),
]


def job(ranks, *arguments, **options):
    return mpirun(ranks, JOBS / "absences.py", *arguments, **options)


@pytest.mark.parametrize("place", PLACES)
def test_a_rank_that_is_interrupted_in_a_set_up_is_named(place):
    output = job(3, "goes_in_set_up", "Split", "interrupt", **place).stdout
    loss = r"Dup, Split or the like\) on rank \d needs .*gave up with KeyboardInterrupt"
    assert reports(output, loss) == [0, 2], output
    assert reports(output, "refused and freed") == [0, 1, 2]


@pytest.mark.parametrize("place", [{}, pytest.param({"hosts": "1+1"}, marks=matrix)])
def test_a_rank_that_is_killed_in_a_set_up_is_named(place):
    process = job(2, "goes_in_set_up", "window", "kill", wrapper=PATIENT_SHELL, **place)
    assert reports(process.stdout, r"of a window .*rank 1 .* was killed") == [0], process.stdout
    assert reports(process.stdout, "refused and freed") == [0]
    assert process.returncode


def test_a_bad_argument_to_a_constructor_reaches_the_ranks_inside_it():
    process = job(2, "one_constructs_badly")
    assert reports(process.stdout, "rank 1 .*TypeError") == [0], process.stdout
    assert process.returncode


@pytest.mark.parametrize("name", ["Create_group", pytest.param("Create_from_group", marks=matrix)])
def test_a_rank_that_misses_the_set_up_of_its_group_is_named(name):
    output = job(3, "misses_a_groups_set_up", name).stdout
    assert reports(output, r"set-up of a communicator .* needs rank 1 \(pid.*KeyError") == [0], (
        output
    )


@pytest.mark.parametrize("place", [{}, {"hosts": "1+1"}])
def test_a_latecomer_hears_that_a_set_up_timed_out(place):
    output = succeeded(job(2, "comes_after_a_timeout", **place))
    assert reports(output, "rank 1 timed out after 0.3 s") == [0]
    assert reports(output, "made another of 2") == [0, 1]


@pytest.mark.parametrize("place", PLACES)
def test_sys_exit_with_an_error_ends_receives_from_any_source_and_set_ups(place):
    process = job(3, "exits_with_an_error", **place)
    loss = r"needs rank 1 \(pid .*, which exited with sys.exit\(3\). Look for"
    assert reports(process.stdout, f"a receive .*{loss}") == [0, 0, 2, 2], process.stdout
    assert reports(process.stdout, f"set-up .*{loss}") == [0, 2]
    assert process.returncode == 3


@pytest.mark.parametrize(
    ("how", "reason"),
    [("exit", "has ended"), pytest.param("finalize", "called MPI.Finalize", marks=matrix)],
)
def test_an_exit_in_good_order_ends_only_set_ups(how, reason):
    output = succeeded(job(3, "exits_in_good_order", how))
    assert reports(output, f"set-up .*needs rank 1 .*{reason}") == [0, 2], output
    assert reports(output, "received True") == [0]


def test_the_log_goes_to_standard_error():
    output = succeeded(mpirun(1, "-c", LOGGED, env={"SDMACOLL_LOG": "debug"}))
    assert output.count("sdmacoll: rank 0: call 1 (Barrier): route eager by shm") == 2


LOGGED = """
import sdmacoll, mpi4py.MPI as MPI
for _ in range(2):
    sdmacoll.Comm(MPI.COMM_WORLD).Barrier()
"""


def test_a_dev_shm_of_one_mebibyte_is_enough():
    output = succeeded(job(2, "small_dev_shm", hosts="2"))
    assert reports(output, "1 by (?:shm|sdma) in 1048576") == [0, 0, 1, 1]


@matrix
def test_eight_ranks_on_two_cores_do_not_spin():
    figures = re.findall(
        r"calls (\S+) wait (\S+)", succeeded(job(8, "oversubscribed", deadline=200))
    )
    assert len(figures) == 8
    assert all(float(calls) < 1 and float(wait) < 0.2 for calls, wait in figures), figures


@matrix
@pytest.mark.parametrize(("env", "path"), [({"SDMACOLL_CMA": "0"}, "shm"), (BY_MPI, "mpi")])
def test_long_sends_cross_when_staged_and_through_mpi(env, path):
    assert reports(succeeded(job(2, "crossing_sends", env=env)), f"'{path}': 2") == [0, 1]


SILENT_INSIDE_MPI = """
import sys, time, pytest, sdmacoll
from mpi4py import MPI
from sdmacoll._api import comm as module
comm = sdmacoll.Comm(MPI.COMM_WORLD)
comm.Barrier()
comm._set_timeout(2)
if comm.rank == 1:  # it has agreed to make the call, and is not heard of again
    module.derive = lambda *_: time.sleep(100)
with pytest.raises(sdmacoll.TimeoutError, match="set-up of a communicator"):
    getattr(comm, sys.argv[1])()
print("gave up", flush=True)
time.sleep(1)
MPI.COMM_WORLD.Abort(3)
"""


@pytest.mark.parametrize("name", ["Dup", "Split"])
def test_a_timeout_ends_a_constructor_across_hosts(name):
    job = mpirun(2, "-m", "mpi4py", "-c", SILENT_INSIDE_MPI, name, hosts="1+1")
    assert "gave up" in job.stdout

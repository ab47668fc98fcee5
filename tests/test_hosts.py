"""scripts/hosts, on which the tests across machines stand."""

import subprocess
import sys

import pytest
from support.launch import HOSTS, JOBS, MPIS, NEWER_UCX, mpirun, succeeded

JOB = ["-m", "mpi4py", JOBS / "hosts.py"]


@pytest.mark.parametrize("mpi", MPIS)
def test_ranks_are_placed_on_hosts_joined_by_tcp(mpi):
    output = succeeded(mpirun(3, *JOB, "placement", hosts="2+1", interleave=True, mpi=mpi))
    assert "host1 host2 host1" in output.splitlines()


def test_a_link_can_be_cut_and_the_job_still_ends_with_its_status():
    process = mpirun(2, *JOB, "cut", hosts="1+1")
    assert process.returncode == 7, process.stdout


def test_terminating_the_script_ends_its_ranks():
    command = [HOSTS, "1", "--", sys.executable, *JOB, "linger"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL) as process:
        assert process.stdout.readline() == b"started\n"
        process.terminate()
        process.communicate(timeout=10)  # the pipe stays open while the launcher lives


@pytest.mark.full
def test_mpi_and_sdmacoll_share_the_newer_ucx():
    (path,) = succeeded(mpirun(1, *JOB, "ucx", hosts="1", env=NEWER_UCX)).split()
    assert "ucx-1.22" in path

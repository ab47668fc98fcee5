"""Programs that initialise MPI themselves, at any thread level, and communicate as they end."""

import pytest
from support.launch import JOBS, MPIS, mpirun, succeeded


def lines_of(*arguments, ranks=2, **options):
    output = succeeded(mpirun(ranks, JOBS / "lifetimes.py", *arguments, **options))
    return sorted(output.splitlines())


@pytest.mark.parametrize(("path", "hosts"), [("shm", None), ("mpi", None), ("ucx", "1+1")])
def test_collectives_in_clean_up_code(path, hosts):
    assert lines_of("collectives_in_clean_up_code", path, hosts=hosts) == [
        f"rank {rank}: {name} 6" for rank in (0, 1) for name in ("cycle", "global", "handler")
    ]


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("level", ["THREAD_MULTIPLE", "THREAD_FUNNELED"])
def test_a_result_is_there_once_mpi_says_that_its_request_is_complete(level, mpi):
    lines = lines_of("requests_that_mpi_carries", ranks=3, mpi=mpi, env={"THREAD_LEVEL": level})
    assert lines == [f"rank {rank}: delivered through MPI: True" for rank in range(3)]


def test_a_long_put_over_mpi_needs_no_thread_of_its_origin():
    env = {"THREAD_LEVEL": "THREAD_FUNNELED"}
    assert lines_of("puts_before_an_inherited_call", env=env) == ["rank 1: landed: True"]

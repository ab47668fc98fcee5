"""The limits that need a whole job, isolation from other users, and what set-up costs."""

import sys

from support.launch import JOBS, ROOT, mpirun, reports, run, succeeded

from sdmacoll._gpu.heap import next_arena_bytes


def test_limits_of_the_system_and_of_mpi_are_named_on_all_ranks():
    output = succeeded(mpirun(3, "-m", "mpi4py", JOBS / "limits.py"))
    assert reports(output, "done") == [0, 1, 2]


def test_another_user_gets_nothing_and_disturbs_nothing():
    output = succeeded(mpirun(2, JOBS / "strangers.py", env={"UCX_NET_DEVICES": "lo"}))
    assert reports(output, "isolated") == [0, 1]


def test_the_gpu_heap_has_arenas_enough_for_a_tebibyte():
    arenas = []
    while sum(arenas) < 1 << 40:
        arenas.append(next_arena_bytes(sum(arenas)))
    assert len(arenas) <= 128
    assert sum(arenas) < 1.1 * (1 << 40)


def test_the_scaling_table():
    output = succeeded(
        run([sys.executable, ROOT / "scripts/scaling.py", "--ranks=2", "--repeats=1"])
    )
    rows = {cells[1]: cells[3:-1] for line in output.splitlines() if (cells := line.split("|"))[1:]}
    exchanges, _, shared, _, descriptors = map(int, rows[" A later `Comm` "])
    assert 0 < exchanges <= 9
    assert 0 < shared <= 1024
    assert descriptors == 0

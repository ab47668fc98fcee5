"""Large machines and jobs, by count and by the cost model."""

import os
import random
import re
from collections import Counter

import pytest
from support.cost_model import Model, regular
from support.launch import JOBS, mpirun, succeeded
from support.planned_calls import allreduce, bcast, call_of, reduce

from sdmacoll._base import topology
from sdmacoll._core.call.operation import Operation
from sdmacoll._core.shm import groups

RANKS = 128
NINETY_SIX = """
import numpy as np, sdmacoll
from mpi4py import MPI
comm = sdmacoll.Comm(MPI.COMM_WORLD, timeout=200)
for turn in range(5):
    comm.Barrier()
    for count in (1, 1000, 2000):
        ramp = np.arange(count) + turn
        comm.Allreduce(MPI.IN_PLACE, total := ramp * comm.rank)
        assert (total == ramp * sum(range(comm.size))).all()
if comm.rank == 0:
    print("barriers", comm._connected().queues.collectives.barriers_on_tree())
"""


def irregular(ranks, seed):
    """Caches of any size, ranks in any order, and some that are not pinned."""
    choose = random.Random(seed).randrange
    return [
        (socket := choose(3), choose(2), 10 * socket + choose(5))[: choose(1, 9)]
        for _ in range(ranks)
    ]


@pytest.mark.parametrize("ranks", [8, 9, 31, 128, 192, 1000])
@pytest.mark.parametrize("seed", [None, 1, 2])
def test_exactly_one_rank_reaches_the_root_in_any_order(ranks, seed):
    paths = groups.paths_to_root(irregular(ranks, seed) if seed else regular(ranks))
    arrived, last = Counter(), []
    for rank in random.Random(ranks).sample(range(ranks), ranks):
        for node in paths[rank]:
            arrived[node] += 1
            if arrived[node] < node.arrivals:
                break
        else:
            last.append(sum(arrived.values()))
    assert last == [sum(node.arrivals for node in arrived)]
    assert len({node[:2] for node in arrived}) == len(arrived)  # each has a line of its own


def test_the_ranks_of_a_cache_meet_first_however_they_are_numbered():
    places = [(rank % 2, 0, rank % 16) for rank in range(RANKS)]
    leaves = [path[0] for path in groups.paths_to_root(places)]
    assert len(set(zip(places, leaves, strict=True))) == len(set(leaves)) == 16


@pytest.mark.parametrize(
    ("cpus", "place"), [({2, 3}, (0, 1, 2)), ({1, 2}, (0,)), ({0, 4}, ()), ({0, 9}, ())]
)
def test_a_process_has_the_place_that_its_cpus_share(tmp_path, monkeypatch, cpus, place):
    for cpu in range(6):  # there is no CPU 9
        files = {
            "topology/physical_package_id": cpu // 4,
            f"node{cpu // 2}/cpulist": "",
            "cache/index0/level": 1,
            "cache/index3/level": 3,
            "cache/index3/shared_cpu_list": f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1},64",
        }
        for name, text in files.items():
            (path := tmp_path / f"cpu{cpu}" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
    monkeypatch.setattr(topology, "CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cpus)
    assert topology.own_place.__wrapped__() == place


@pytest.fixture(scope="module")
def model():
    return Model(regular(RANKS))


def test_short_calls_read_few_remote_lines(model):
    for call in (call_of(Operation.BARRIER, [0] * RANKS), allreduce(RANKS, 8)):
        assert model.cost(call).remote_lines <= 4
        assert Model(regular(RANKS), has_tree=False).cost(call).remote_lines >= 120


@pytest.mark.parametrize("nbytes", [1 << 10, 8 << 10, (8 << 10) + 64, 1 << 20])
def test_an_allreduce_reads_three_times_its_input(model, nbytes):
    assert model.cost(allreduce(RANKS, nbytes)).bytes_read <= 3 * nbytes


@pytest.mark.parametrize("nbytes", [8, 2 << 10, 1 << 20])
def test_an_allreduce_beats_the_textbooks(model, nbytes):
    ways = model.machine.binomial_tree, model.machine.ring
    fastest = min(way(Operation.ALLREDUCE, nbytes) for way in ways)
    assert model.cost(allreduce(RANKS, nbytes)).nanoseconds < fastest


def test_packed_operands_cost_the_same_however_ranks_are_numbered(model):
    cyclic = Model([regular(RANKS)[rank % 16 * 8] for rank in range(RANKS)])
    times = [it.cost(allreduce(RANKS, 8)).nanoseconds for it in (model, cyclic)]
    assert max(times) < 1.1 * min(times)


@pytest.mark.parametrize("nbytes", [16 << 10, 1 << 20])
def test_a_broadcasts_root_makes_no_system_call(model, nbytes):
    call = bcast(RANKS, nbytes, 0)
    assert model.cost(call).root_system_calls == 0
    assert Model(regular(RANKS), has_tree=False).cost(call).root_system_calls == RANKS - 1


@pytest.mark.parametrize("threshold", [32, 64, 8 << 10])
def test_a_reductions_time_does_not_jump(model, threshold):
    for make in (lambda n: allreduce(RANKS, n), lambda n: reduce(RANKS, n, 0)):
        times = [model.cost(make(nbytes)).nanoseconds for nbytes in (threshold, threshold + 8)]
        assert max(times) < 1.5 * min(times)


@pytest.mark.parametrize("threshold", [8 << 10, 32 << 10])
def test_a_broadcasts_time_does_not_jump(model, threshold):
    times = [model.cost(bcast(RANKS, n, 0)).nanoseconds for n in (threshold, threshold + 8)]
    assert max(times) < 1.5 * min(times)


@pytest.mark.full
def test_set_up_would_receive_under_a_mebibyte_in_a_job_of_8192():
    job = mpirun(
        14, JOBS / "set_up_bytes.py", hosts="4+3+4+3", deadline=200, env={"SDMACOLL_NETWORK": "ucx"}
    )
    assert 0 < 8192 * float(re.search(r"(\S+) bytes for each", succeeded(job))[1]) < 1 << 20


@pytest.mark.matrix
def test_a_machine_of_96_ranks():
    """Here Barrier and the shortest calls take the tree too, with nothing injected."""
    job = mpirun(96, "-m", "mpi4py", "-c", NINETY_SIX, mpi="openmpi", deadline=600)
    assert "barriers 30" in succeeded(job)

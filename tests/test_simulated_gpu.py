"""The simulated GPU is as strict as it claims. The cases are in simulated_gpu/cases."""

import signal
import sys
import time
from pathlib import Path

import pytest
import simulated_gpu
from support.launch import MPIS, ROOT, mpirun, run, succeeded

CASES = ["-m", "simulated_gpu.cases"]


def run_cases(*names, env=None, **options):
    env = simulated_gpu.environment(**options) | (env or {})
    return run([sys.executable, *CASES, *names], env=env, cwd=ROOT / "tests", deadline=30)


@pytest.mark.parametrize("module", ["memory", "streams", "kfd"])
def test_a_sound_node(module):
    assert "finished" in succeeded(run_cases(module))


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("streams.one_queue_is_shared_within_a_priority", {"hardware_queues": 1}),
        ("streams", {"latency_us": 500}),
        ("kfd.names_its_arch", {"arch": "gfx950"}),
        ("memory.export_fails", {"no_ipc": True}),
        ("kfd.is_denied", {"kfd_denied": True}),
        ("kfd.is_old", {"kfd_minor": 16}),
        ("kfd.has_no_queues", {"free_queues": 0}),
        ("kfd.is_deaf", {"doorbells": "dead"}),
        ("kfd.has_no_masks", {"no_engine_mask": True}),
        ("kfd.is_absent", {"no_device": True}),
        ("kfd.shows_two_devices", {"env": {"HIP_VISIBLE_DEVICES": "3,1"}}),
    ],
)
def test_options(case, options):
    assert "finished" in succeeded(run_cases(case, **options))


def test_an_unknown_option_is_refused():
    with pytest.raises(TypeError, match="no_devices"):
        simulated_gpu.environment(no_devices=True)


@pytest.mark.parametrize(
    ("case", "death", "message"),
    [
        ("memory.host_touches_device_memory", signal.SIGSEGV, ""),
        ("memory.kernel_touches_pageable_memory", signal.SIGABRT, "Memory access fault by GPU"),
        ("kfd.packet_touches_another_gpu", signal.SIGABRT, "not mapped on this GPU"),
    ],
)
def test_faults(case, death, message):
    process = run_cases(case)
    assert process.returncode == -death, process.stdout
    assert message in process.stdout


@pytest.mark.parametrize("mpi", MPIS)
def test_ranks_share_memory_and_engines(mpi):
    case, env = "kfd.ranks_share_memory_and_engines", simulated_gpu.environment()
    job = mpirun(3, *CASES, case, mpi=mpi, env=env, cwd=ROOT / "tests", deadline=30)
    assert succeeded(job).count("finished") == 3


def is_running(stat):
    try:
        return stat.read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


def test_the_device_dies_with_its_rank():
    (stat,) = map(Path, run_cases("memory.killed_while_a_kernel_spins").stdout.split())
    deadline = time.monotonic() + 10
    while is_running(stat) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_running(stat)

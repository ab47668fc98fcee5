"""Whether a rank has a core of its own, from affinity, control groups and the launcher."""

import os

import pytest

from sdmacoll._base import cpus

EIGHT = 0xFF


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """It has 8 CPUs, and no limit so far."""
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cpus, "_masks", {})
    monkeypatch.setattr(cpus, "CGROUPS", tmp_path)
    monkeypatch.setattr(cpus, "MEMBERSHIPS", tmp_path / "memberships")


def is_oversubscribed(*masks):
    return cpus.is_oversubscribed(dict(enumerate(masks)))


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ([EIGHT] * 8, False),
        ([EIGHT] * 9, True),
        ([1, 2, 4], False),
        ([1, 1, EIGHT], True),
        ([0b011, 0b110, 0b101, 0b011], True),
    ],
)
def test_affinity(masks, expected):
    assert is_oversubscribed(*masks) == expected


def test_ranks_that_an_earlier_communicator_had_still_count():
    assert is_oversubscribed(3, 3, 3)
    assert is_oversubscribed(3)


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"}),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/job",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "50000",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_a_quota_of_any_enclosing_group(tmp_path, memberships, files):
    for name, text in (files | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert not is_oversubscribed(EIGHT, EIGHT)
    assert is_oversubscribed(EIGHT, EIGHT, EIGHT)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MPI_LOCALNRANKS": "9"}, True),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, False),
        ({"SLURM_STEP_TASKS_PER_NODE": "9(x2),3", "SLURM_NODEID": "1"}, True),
        ({"SLURM_STEP_TASKS_PER_NODE": "9(x2),3", "SLURM_NODEID": "2"}, False),
        ({"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "2"}, True),
    ],
)
def test_ranks_that_only_the_launcher_knows_of(variables, expected):
    os.environ.update(variables)
    assert is_oversubscribed(EIGHT) == expected


def test_ranks_of_other_containers_share_the_cpus_but_not_the_quota(tmp_path):
    (tmp_path / "memberships").write_text("0::/")
    (tmp_path / "cpu.max").write_text("200000 100000")
    assert not cpus.is_oversubscribed({0: EIGHT, 1: EIGHT}, [EIGHT] * 6)
    assert cpus.is_oversubscribed({0: EIGHT, 1: EIGHT}, [EIGHT] * 7)

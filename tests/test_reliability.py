"""A slice of the fault campaign and of the soak, and proof that their judges can fail."""

import sys
from dataclasses import replace

import campaign
import pytest
from reliability.judge import Record, complaints
from reliability.plan import FAULTS, PATHS, POINTS, Plan
from support.launch import JOBS, ROOT, mpirun, succeeded

SOAK = ROOT / "scripts" / "soak.py"
SLICE = [0, 1, 12, 13]
KILL = Plan.of(745)  # kills rank 1 of 2, late


def test_the_campaign_has_every_combination():
    plans = list(map(Plan.of, campaign.ALL_SEEDS))
    faults = set(FAULTS) - {"cut"}
    assert {(plan.path, plan.fault, plan.point) for plan in plans} == {
        (path, fault, point)
        for path in PATHS
        for fault in faults | ({"cut"} if path == "hosts" else set())
        for point in POINTS
    }
    assert {plan.ranks for plan in plans} == {2, 3, 4}
    assert sum(plan.hidden for plan in plans) > 0.8 * len(plans) >= 0.8 * 300


@pytest.mark.parametrize("seed", SLICE, ids=lambda seed: str(Plan.of(seed)))
def test_a_fault_ends_the_job_with_the_right_errors(seed):
    record = campaign.run(Plan.of(seed))
    assert complaints(Plan.of(seed), record) == [], record.output


def judged(command, deadline=campaign.DEADLINE):
    """The complaints about a shell command that stands in for the job."""
    record = campaign.run(KILL, deadline, lambda *_: (["sh", "-c", command], {}))
    return "\n".join(complaints(KILL, record))


def test_the_judge_sees_a_hang_and_a_clean_status():
    assert "the job hung" in judged("sleep 60", deadline=0.2)
    found = judged("true")
    assert "status was 0" in found
    assert "rank 0 reported nothing" in found
    assert "left behind" not in found


def test_the_judge_sees_leftovers(monkeypatch):
    monkeypatch.setattr(campaign, "GRACE", 0.2)
    listen = (
        "import os, socket, time; s = socket.socket(socket.AF_UNIX); s.bind(chr(0) + 'stray'); "
        "os.fork() or time.sleep(60)"
    )
    found = judged(f'touch /dev/shm/a "$TMPDIR/b"; {sys.executable} -c "{listen}"')
    for leftover in ("file /dev/shm/a", "file $TMPDIR/b", "left behind: process", "@stray"):
        assert leftover in found


@pytest.mark.parametrize(("library", "is_ours"), [("libmpi.so.12", False), ("team.so", True)])
def test_the_judge_sets_apart_only_a_crash_inside_mpich(library, is_ours):
    plan = replace(KILL, hosts="1+1", ranks=2, victim=1, hidden=True)
    output = "Caught signal 11 (Segmentation fault at address 0x110)\n==== backtrace ====\n"
    output += "".join(f" /lib/{name}(+0x1)\n" for name in ("libucs.so.0", "libc.so.6", library))
    assert ("rank 0 reported nothing" in complaints(plan, Record([], 1, [], output))) == is_ours


def test_the_judge_sees_a_wrong_result():
    def command_of(*arguments):
        command, env = campaign.command_of(*arguments)
        command.insert(command.index("-m"), JOBS / "sabotaged.py")
        return command, env | {"SABOTAGE": "wrong"}

    assert "got a wrong result" in str(complaints(KILL, campaign.run(KILL, command_of=command_of)))


@pytest.mark.parametrize(
    ("ending", "complaint"),
    [
        ("PeerLostError: it needs rank 1 (pid 5 on a)", None),
        ("PeerLostError: it needs rank 0 (pid 4 on a)", "blamed the wrong rank"),
        ("TimeoutError: it waits for rank 1 (pid 5 on a)", "ended in the wrong way"),
        ("finished", "ended in the wrong way"),
    ],
)
def test_the_judge_wants_the_right_error_and_rank(ending, complaint):
    events = [(0, "ready", "4"), (1, "ready", "5"), (1, "aim", "here"), (0, "end", ending)]
    found = complaints(KILL, Record(events, 9, []))
    assert found == [f"rank 0 {complaint}: {ending}"] * bool(complaint)


def test_a_short_soak_stays_flat():
    command, env = ("-m", "mpi4py", SOAK, "--scale", "0.002"), {"UCX_RCACHE_ENABLE": "no"}
    output = succeeded(mpirun(4, *command, env=env, deadline=300))
    assert output.count("flat: ") == 5
    assert "'mpi': 0" in output


def test_the_soak_sees_leaks():
    arguments = JOBS / "sabotaged.py", SOAK, "calls", "--scale", "0.001"
    job = mpirun(1, *arguments, env={"SABOTAGE": "leak", "PYTHONPATH": campaign.PYTHONPATH})
    assert job.returncode == 1
    for measure in ("descriptors", "threads", "mappings", "python_blocks", "malloc_kib"):
        assert f"{measure} grew" in job.stdout

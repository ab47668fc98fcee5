"""Decides whether a run of the campaign ended as it must."""

import re
from dataclasses import dataclass

MPIS_OWN = re.compile(r"file .*/(mpich_|sm_segment\.|ompi\.|prte\.|prterun\.|pmix)")
# Waits that cannot know which rank they lack.
FOR_NO_ONE = re.compile(r"waiting for (any rank|all \d+ ranks)")
# When UCX refuses a send to a dead rank, MPICH 5.0 writes to the request that it did not make.
MPICH_CRASH = re.compile(
    r"Caught signal 11 .* at address 0x\w{1,3}\)\n==== backtrace.*\n"
    r"(?:.*/libucs\.so.*\n)+.*/libc\.so.*\n.*/libmpi\.so"
)


def mpich_crashes(plan, output):
    """Survivors that MPICH itself took, as it would under plain mpi4py."""
    return len(MPICH_CRASH.findall(output)) if plan.fault == "kill" and plan.hosts else 0


@dataclass
class Record:
    events: list  # each is a rank, a kind and a text
    status: int | None  # None if the job outlasted its deadline
    leftovers: list
    output: str = ""

    def texts(self, wanted):
        return {rank: text for rank, kind, text in self.events if kind == wanted}

    def blamed_by(self, rank):
        """By their pids, since the result of a Split numbers its ranks afresh."""
        pids = re.findall(r"rank \d+ \(pid (\d+) ", self.texts("end").get(rank, ""))
        return {other for other, pid in self.texts("ready").items() if pid in pids}

    def seconds_to_notice(self, victim):
        """From the fault until the last survivor had its error, or None if none did."""
        aimed, ends = self.texts("time of aim").get(victim), self.texts("time of end")
        ends.pop(victim, None)
        return max(ends.values()) - aimed if aimed and ends else None

    def timed_out_before_the_fault(self):
        first = next((event for event in self.events if event[1] in ("aim", "end")), None)
        return bool(first) and re.match("TimeoutError|.*SDMACOLL_SILENCE", first[2]) is not None


def blames_the_fault(plan, record, rank, seen=frozenset()):
    """Of a silent fault, a rank may know only that it lacks a rank that was held up in turn."""
    ending = record.texts("end").get(rank, "")
    blamed = record.blamed_by(rank) - seen - {rank}
    if blamed & plan.culprits(rank) or (plan.is_silent and FOR_NO_ONE.search(ending)):
        return True
    return plan.is_silent and any(
        blames_the_fault(plan, record, other, seen | {rank}) for other in blamed
    )


def complaint_of(plan, record, rank):
    ending = record.texts("end").get(rank)
    if ending is None:
        # Open MPI itself aborts a rank that finds one of MPI's own sockets closed.
        was_spared = plan.hidden and "error occurred in Socket closed" not in record.output
        was_spared &= len(plan.must_report - record.texts("end").keys()) > mpich_crashes(
            plan, record.output
        )
        return "reported nothing" if was_spared and rank in plan.must_report else None
    kind = ending.partition(":")[0]
    if kind == "WrongResult":
        return f"got a wrong result: {ending}"
    if rank == plan.victim and plan.fault == "raise":
        return None if kind == "Injected" else f"lost its own exception: {ending}"
    if kind != "PeerLostError" and not (kind == "TimeoutError" and plan.is_silent):
        return f"ended in the wrong way: {ending}"
    # Open MPI's launcher resumes a stopped rank in order to end it.
    if rank == plan.victim and plan.fault in ("stop", "stop, resume"):
        return None
    return None if blames_the_fault(plan, record, rank) else f"blamed the wrong rank: {ending}"


def complaints(plan, record):
    found = []
    if record.status is None:
        found.append("the job hung")
    if record.status == 0:
        found.append("the job's status was 0")
    if not record.texts("aim"):
        found.append("the fault was never injected")
    expected = {"staged": "shm", "hosts": plan.network}.get(plan.path, plan.path)
    if other := set(record.texts("path").values()) - {expected}:
        found.append(f"the job used {other.pop()}")
    for rank in range(plan.ranks):
        if complaint := complaint_of(plan, record, rank):
            found.append(f"rank {rank} {complaint}")
    return found + [f"left behind: {left}" for left in record.leftovers if not MPIS_OWN.match(left)]

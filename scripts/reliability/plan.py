"""What a seed of the campaign stands for."""

import random
from dataclasses import dataclass

# Every 5 * 7 * 3 seeds in a row have each combination, except that only test hosts have a link.
PATHS = ["shm", "staged", "sdma", "ucx", "hosts"]
FAULTS = ["kill", "raise", "stop", "kill", "raise", "stop, resume", "cut"]
POINTS = ["mid-call", "between calls", "set-up"]
LAYOUTS = {2: ["1+1"], 3: ["2+1", "1+2", "1+1+1"], 4: ["2+2", "3+1"]}


@dataclass(frozen=True)
class Plan:
    seed: int
    path: str
    fault: str
    point: str
    mpi: str
    network: str
    ranks: int
    hosts: str | None
    victim: int  # for a cut, its host is cut off
    step: int  # of the program, from which the victim looks for such a point. 0 is Comm(...)
    hidden: bool  # the launcher hears of no death until all survivors have reported
    tidy: bool  # communicators and windows are in `with` blocks

    @classmethod
    def of(cls, seed):
        choose = random.Random(seed)
        fault, point = FAULTS[seed % len(FAULTS)], POINTS[seed % len(POINTS)]
        path = "hosts" if fault == "cut" else PATHS[seed % len(PATHS)]
        ranks = choose.choice([2, 2, 3, 3, 4])
        silent = fault not in ("kill", "raise")
        first = point == "set-up" and choose.random() < 0.25
        return cls(
            seed,
            path,
            fault,
            point,
            mpi="openmpi" if seed % 11 == 10 else "mpich",
            network="mpi" if path == "hosts" and seed // 2 % 2 else "ucx",
            ranks=ranks,
            hosts=choose.choice(LAYOUTS[ranks]) if path == "hosts" else None,
            victim=choose.randrange(ranks),
            step=0 if first else choose.randrange(1, 60),
            hidden=silent or first or choose.random() < 0.9,
            tidy=silent or point == "set-up" or choose.random() < 0.5,
        )

    def __str__(self):
        where = (
            f"hosts {self.hosts} over {self.network}"
            if self.hosts
            else f"{self.ranks} ranks on {self.path}"
        )
        return (
            f"seed {self.seed}: {self.fault}, rank {self.victim}, {self.point}, {where}, {self.mpi}"
        )

    @property
    def is_silent(self):
        """Only a timeout can tell such a fault from a slow rank. Before their first communicator,
        ranks have nothing but MPI to watch each other with, which reports no death."""
        is_unseen = self.fault == "kill" and self.network == "mpi"
        return self.fault not in ("kill", "raise") or self.step == 0 or is_unseen

    @property
    def must_report(self):
        silenced = self.fault in ("kill", "stop")
        return {rank for rank in range(self.ranks) if rank != self.victim or not silenced}

    def host_of(self, rank):
        counts = map(int, self.hosts.split("+"))
        return [f"host{n}" for n, count in enumerate(counts, 1) for _ in range(count)][rank]

    def culprits(self, rank):
        """The ranks that the fault takes from `rank`."""
        if self.fault != "cut":
            return {self.victim}
        cut_off = {r for r in range(self.ranks) if self.host_of(r) == self.host_of(self.victim)}
        return set(range(self.ranks)) - cut_off if rank in cut_off else cut_off

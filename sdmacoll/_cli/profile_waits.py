"""Finds who waited for whom in blocking collectives, from the times at which ranks entered them.

A rank has waited until the last entry that came before its own return. Ranks compare their times
after every so many calls on a communicator, and the rest at exit.
"""

from array import array
from collections import Counter
from time import monotonic
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from .._api.comm import Comm

Site = tuple[str, str, str, int]  # a call, its path, and the file and line that made it
Key = tuple[int, int, int]  # the waiter's site, the late rank in COMM_WORLD, and that rank's site

_COMPARED_AT_ONCE = 1024
_CLOCK_SLACK = 0.1  # of a call's time
_LABEL = "the profiler's comparison of times"


class Summary(NamedTuple):
    """Of one rank."""

    sites: dict[int, Site]
    seconds: Counter[Key]
    # For each communicator, by its serial number: the rows that are not compared yet.
    rest: dict[int, NDArray[np.float64]]


class Waits:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.numbers: dict[Site, int] = {}
        self.seconds: Counter[Key] = Counter()
        self.entries: list[Entries] = []

    def summary(self, now: float) -> Summary:
        """All ranks have just left a barrier."""
        sites = {number: site for site, number in self.numbers.items()}
        return Summary(sites, self.seconds, {it.serial: it.take(now) for it in self.entries})


class Entries:
    """One rank's on one communicator: rows of entry, return, site and rank."""

    def __init__(self, comm: Comm, waits: Waits) -> None:
        connection = comm._connected()
        self.serial, self._waits, self._rows = connection.serial, waits, array("d")
        self._shares_clock = len(connection.machines) == 1
        waits.entries.append(self)

    def add(self, comm: Comm, began: float, ended: float, site: Site) -> None:
        numbers = self._waits.numbers
        number = numbers.get(site) or numbers.setdefault(site, crc32(repr(site).encode()))
        self._rows.extend((began, ended, number, self._waits.rank))
        if len(self._rows) == 4 * _COMPARED_AT_ONCE:
            calls = comm._connected().calls
            calls.share(_LABEL, None, np.zeros(comm.size))  # so that clocks can be set
            everyone = np.empty((comm.size, _COMPARED_AT_ONCE, 4))
            calls.share(_LABEL, self.take(monotonic()), everyone)
            self._waits.seconds.update(waits_of(everyone[comm.rank], everyone))

    def take(self, now: float) -> NDArray[np.float64]:
        rows, self._rows = np.array(self._rows).reshape(-1, 4), array("d")
        if not self._shares_clock:
            rows[:, :2] -= now
            # The clocks agree only roughly, so the entry that ended a wait may seem to follow it.
            rows[:, 1] += _CLOCK_SLACK * (rows[:, 1] - rows[:, 0])
        return rows


def waits_of(own: NDArray[np.float64], everyone: NDArray[np.float64]) -> Counter[Key]:
    entries = np.where(everyone[:, :, 0] <= own[:, 1], everyone[:, :, 0], -np.inf)
    last = everyone[entries.argmax(axis=0), np.arange(len(own))]
    seconds: Counter[Key] = Counter()
    for (began, _, site, _), (came, _, theirs, late) in zip(
        own.tolist(), last.tolist(), strict=True
    ):
        if came > began:
            seconds[int(site), int(late), int(theirs)] += came - began
    return seconds


def all_waits(summaries: list[Summary]) -> Counter[Key]:
    seconds: Counter[Key] = Counter()
    by_communicator: dict[int, list[NDArray[np.float64]]] = {}
    for summary in summaries:
        seconds.update(summary.seconds)
        for serial, rows in summary.rest.items():
            by_communicator.setdefault(serial, []).append(rows)
    for parts in by_communicator.values():
        everyone = np.stack([rows[: min(map(len, parts))] for rows in parts])
        for own in everyone:
            seconds.update(waits_of(own, everyone))
    return seconds

"""A window's set-up."""

import operator
import zlib

from .._base.errors import MismatchError
from .._core.fallback import MpiWindow
from .._core.one_sided import WindowExecutor
from .._core.planner import Operation
from .._core.team import Team
from .._core.window import Tally, Window
from .._memory.memfile import require_memory
from .arrays import ArraySpec
from .connection import Connection

MOST_SIGNALS = 1 << 16


def open_window(
    connection: Connection, spec: ArraySpec, signals: int, timeout: float | None, tally: Tally
) -> Window:
    signals = operator.index(signals)
    if not 0 <= signals <= MOST_SIGNALS:
        raise ValueError(f"signals is {signals}, but a window has 0 to {MOST_SIGNALS}")
    boot, machine = connection.boot, connection.machine
    connection.calls.meet(Operation.NEW_WINDOW)
    dtype = str(spec.dtype)
    ours = f"dtype {dtype:.100} and signals={signals}", zlib.crc32(dtype.encode()), spec.size
    kinds, checksums, lengths = zip(*boot.share(ours), strict=True)
    for rank in range(boot.size):
        if (kinds[rank], checksums[rank]) != (kinds[0], checksums[0]):
            raise MismatchError(
                f"ranks disagree on a window: rank 0 asked for {kinds[0]}, but rank {rank} for "
                f"{kinds[rank]}. Only the shape may differ between ranks."
            )

    executor = fallback = None
    if machine:
        team = Team(
            "window",
            boot,
            machine.processes,
            machine.executor.team.transport.sibling(),
            signals,
            [length * spec.dtype.itemsize for length in lengths],
            timeout,
            machine.crowded,
            user_visible=True,
        )
        executor = WindowExecutor(team)
        memory = executor.local_bytes(spec.nbytes)
    else:
        boot.attempt("reserve memory", lambda: require_memory(spec.nbytes))
        fallback = MpiWindow(boot.comm, spec.nbytes, signals)
        memory = fallback.local
    local = spec.over(memory)
    return Window(local, boot.rank, list(lengths), signals, timeout, tally, executor, fallback)

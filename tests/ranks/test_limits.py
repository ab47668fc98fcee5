"""The highest tag and signal work, and the next is refused."""

import numpy as np
import pytest
from mpi4py import MPI

pytestmark = [pytest.mark.mpi, pytest.mark.host_memory, pytest.mark.any_route]


def test_the_highest_tag(comm):
    highest = 2**31 - 1
    ahead, behind = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    received, status = np.zeros(1, int), MPI.Status()
    for tag in (highest + 1, 2**32 + 5, 2**32 + MPI.ANY_TAG):
        for call in (comm.p2p.Send, comm.p2p.Irecv):
            with pytest.raises(ValueError, match=f"tag is {tag}, but tags are 0 to {highest}"):
                call(received, ahead, tag)
    comm.p2p.Sendrecv(np.array([comm.rank + 1]), ahead, highest, received, behind, highest, status)
    assert (received[0], status.tag) == (behind + 1, highest)


def test_the_most_signals(comm):
    ahead, behind = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    with pytest.raises(ValueError, match="signals is 65537, but a window has 0 to 65536"):
        comm.window(1, signals=65537)
    with comm.window(1, int, signals=65536) as win:
        win.put_signal(np.array([comm.rank + 1]), ahead, signal=65535)
        win.wait_signal(behind, 1, signal=65535)
        assert win.local[0] == behind + 1

"""A job of two ranks, each with a child of another user that tries that rank's sockets and files.

Without the right to change user, the child keeps ours: its sockets then only report another, and
of the files only the modes are checked.
"""

import contextlib
import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import mpi4py
import numpy as np
import pytest

mpi4py.rc(initialize=False, finalize=True)  # so that the child is forked before MPI starts
sys.path.insert(0, str(Path(__file__).parents[1]))
from mpi4py import MPI  # noqa: E402
from support.data import block, gathered  # noqa: E402

import sdmacoll  # noqa: E402
from sdmacoll import ucx  # noqa: E402
from sdmacoll._gpu.cache import cached  # noqa: E402
from sdmacoll._memory import handover  # noqa: E402

NOBODY = 65534
held = []  # sockets that stay open


def become_nobody():
    """It stays in our group, as colleagues on a cluster often are."""
    with contextlib.suppress(OSError):
        os.setuid(NOBODY)
    return os.geteuid()


def dial(name):
    caller = handover._new_socket()
    caller.connect(f"\0{name}")
    return caller


def pose_as_a_rank(name, secret, rank):
    held.extend([dial(name), dial(name)])  # one says nothing
    forged = os.memfd_create("forged")
    socket.send_fds(held[-1], [handover._GREETING.pack(secret.encode(), rank)], [forged])
    os.close(forged)


def fill_queue(name):
    with contextlib.suppress(BlockingIOError):
        for _ in range(2 * handover._BACKLOG):
            dial(name).close()
        raise AssertionError("the queue never filled")


def listen(name):
    held.append(handover._new_socket())
    held[-1].bind(f"\0{name}")
    held[-1].listen(0)


def descriptors_received():
    count = 0
    while held:
        with held.pop() as end, contextlib.suppress(BlockingIOError, ConnectionResetError):
            listens = end.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            count += len(socket.recv_fds(end.accept()[0] if listens else end, 64, 1)[1])
    return count


def openable(paths):
    def opens(path):
        with contextlib.suppress(PermissionError):
            os.close(os.open(path, os.O_RDONLY))
            return True

    return list(filter(opens, paths))


def plant(folder):
    return cached(folder, b"key", lambda: b"planted")


def serve(pipe):
    for function, arguments in iter(pipe.recv, None):
        pipe.send(function(*arguments))


def stranger(function, *arguments):
    PIPE.send((function, arguments))
    assert PIPE.poll(20)
    return PIPE.recv()


def gather(comm, path):
    recv = sdmacoll.empty(2 * 100_000, np.uint8)
    comm.Allgather(block(100_000, comm.rank), recv)
    assert np.array_equal(recv, gathered(block, 100_000, 2))
    assert comm.stats()[path] == 1


def after_opening(change):
    """Runs between a socket's opening and any rank's knowing of it."""
    real = handover._Mailbox.open
    return patch.object(handover._Mailbox, "open", lambda *given: change(*real(*given)))


def callers_who_come_first_change_nothing():
    def crowd(name, secret, gives):
        pose_as_a_rank(name, "0" * 32, 1 - WORLD.rank)
        stranger(pose_as_a_rank, name, secret, 1 - WORLD.rank)
        stranger(fill_queue, name)
        return name, secret, gives

    with after_opening(crowd):
        comm = sdmacoll.Comm(WORLD, timeout=20)
    gather(comm, "shm")
    assert stranger(descriptors_received) == descriptors_received() == 0


def a_listener_in_a_ranks_place_gets_nothing(is_full, complaint):
    def replace(name, secret, gives):
        stranger(listen, name + "-taken")
        if is_full:
            stranger(fill_queue, name + "-taken")
        return name + "-taken", secret, gives

    with (
        after_opening(replace),
        patch.object(handover, "_MOST_IDLE_TURNS", 3),
        pytest.raises(sdmacoll.Error, match=complaint),
    ):
        sdmacoll.Comm(WORLD, timeout=20, transport="shm")
    assert stranger(descriptors_received) == 0


def system_v_segments():
    rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines())
    return {row[1] for row in rows if row[4] == str(os.getpid())}


def our_memory_is_closed():
    of_mpi = system_v_segments()
    comm, endpoints = sdmacoll.Comm(WORLD, timeout=20, transport="ucx"), ucx.ApplicationContext()
    gather(comm, "ucx")
    assert endpoints.config
    assert system_v_segments() == of_mpi  # UCX would open them to our group
    with comm.window(10):
        process = Path("/proc", str(os.getpid()))
        links = {link: str(link.resolve()) for link in (process / "fd").iterdir()}
        ours = [link for link, name in links.items() if "memfd:sdmacoll" in name]
        of_ucx = [link for link, name in links.items() if "ucx_shm" in name]
        assert len(ours) >= 3  # two heaps and the window
        assert {link.stat().st_mode & 0o777 for link in ours + of_ucx} == {0o600}
        if IS_FOREIGN:
            assert stranger(openable, [*ours, *of_ucx, process / "mem"]) == []


def the_cache_is_private():
    with tempfile.TemporaryDirectory() as name:
        theirs, ours, link = (Path(name, part) for part in ("theirs", "ours", "link"))
        os.chmod(name, 0o1777)
        assert stranger(plant, theirs) == b"planted"
        stranger(os.symlink, theirs, link)
        planted = {path: path.read_bytes() for path in theirs.iterdir()}
        for folder in (theirs, link, ours):
            assert cached(folder, b"key", lambda: b"ours") == b"ours"
        assert {path: path.read_bytes() for path in theirs.iterdir()} == planted
        assert stranger(openable, [ours, *ours.iterdir()]) == []
        assert stranger(plant, ours) == b"planted"
        assert cached(ours, b"key", lambda: b"again") == b"ours"


def ranks_of_two_users_use_the_network():
    os.environ["SDMACOLL_NETWORK"] = "mpi"
    ours, warning = os.geteuid(), pytest.warns(RuntimeWarning, match="a peer runs as user")
    os.seteuid(NOBODY if WORLD.rank else ours)
    with contextlib.nullcontext() if WORLD.rank else warning:
        comm = sdmacoll.Comm(WORLD, timeout=20)
    os.seteuid(ours)
    gather(comm, "mpi")


def credentials_with_a_foreign_child(connection, real=handover._credentials):
    pid, uid = real(connection)
    return pid, uid + (pid in CHILDREN)


PIPE, their_end = multiprocessing.Pipe()
CHILD = multiprocessing.get_context("fork").Process(
    target=lambda: (PIPE.close(), serve(their_end)), daemon=True
)
CHILD.start()
their_end.close()
IS_FOREIGN = stranger(become_nobody) != os.geteuid()
if not IS_FOREIGN:
    handover._credentials = credentials_with_a_foreign_child
MPI.Init_thread()
WORLD = MPI.COMM_WORLD
CHILDREN = WORLD.allgather(CHILD.pid)

callers_who_come_first_change_nothing()
a_listener_in_a_ranks_place_gets_nothing(False, r"rank 0 could not .* a peer runs as user \d+")
a_listener_in_a_ranks_place_gets_nothing(True, r"ranks \[0, 1\] could not .* floods")
our_memory_is_closed()
if IS_FOREIGN:
    the_cache_is_private()
    ranks_of_two_users_use_the_network()
PIPE.send(None)
CHILD.join()
os.write(1, f"rank {WORLD.rank}: isolated\n".encode())

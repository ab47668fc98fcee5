"""Shows what scripts/hosts promises. The argument chooses what."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

from sdmacoll._ucx import library

world = MPI.COMM_WORLD


def bytes_received():
    return int(Path("/sys/class/net/eth0/statistics/rx_bytes").read_text())


def placement():
    host = socket.gethostname()
    hosts = world.allgather(host)
    assert world.Split_type(MPI.COMM_TYPE_SHARED).size == hosts.count(host)
    Path("/dev/shm", f"mark-{host}").touch()
    data = np.arange(100_000) * (world.rank == 0)
    world.Bcast(data)
    assert (data == np.arange(data.size)).all()
    assert len(list(Path("/dev/shm").glob("mark-*"))) == 1
    assert host == hosts[0] or bytes_received() > data.nbytes
    if world.rank == 0:
        print(*hosts)


def cut():
    if world.rank == 0:
        world.recv(source=1)
        subprocess.run(["cut-link", "host2"], check=True)
        request = world.issend("across", dest=1)
        time.sleep(0.1)
        assert not request.Test()
        subprocess.run(["mend-link", "host2"], check=True)
        request.Wait()
        subprocess.run(["cut-link", "host2"], check=True)
        world.Abort(7)
    world.send("ready", dest=0)
    world.recv(source=0)
    time.sleep(60)


def ucx():
    library.load()
    maps = Path("/proc/self/maps").read_text().split()
    print(*{word for word in maps if "libucp" in word})


def linger():
    print("started", flush=True)
    os.execvp("sleep", ["sleep", "60"])


globals()[sys.argv[1]]()

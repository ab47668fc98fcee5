"""Connections and peer processes on loopback, each with a deadline."""

import asyncio
import functools
import os
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from sdmacoll import ucx

from .launch import JOBS

HOST = "127.0.0.1"
LOOPBACK = {"UCX_NET_DEVICES": "lo"}
MODES = ["thread", "blocking", "polling"]
PEER = JOBS / "endpoint_peer.py"
UCXX = Path(sys.prefix, "ucxx")  # where `scripts/setup full` puts it
UCXX_PYTHON = UCXX / "bin" / "python"
OTHER_UCX = UCXX / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages" / "libucx"
LARGE = 300_000  # long enough to wait at the sender


def asynchronous(test):
    """Runs the test on a new loop, and fails it if anything raises in a callback."""

    async def guarded(*arguments, **options):
        problems = []
        asyncio.get_running_loop().set_exception_handler(lambda _, report: problems.append(report))
        await asyncio.wait_for(test(*arguments, **options), 60)
        assert not problems

    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(guarded(*arguments, **options))

    return run


def data(nbytes, turn=0):
    return np.random.default_rng([nbytes, turn]).integers(0, 256, nbytes, np.uint8)


def context(mode="blocking", **options):
    return ucx.ApplicationContext({"NET_DEVICES": "lo"}, mode, **options)


@contextmanager
def default_context():
    """Decorates a test that uses the package's functions."""
    with mock.patch.dict(os.environ, {"SDMACOLL_UCX_NET_DEVICES": "lo"}):
        try:
            yield
        finally:
            ucx.reset()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


@asynccontextmanager
async def connected(home=None, **options):
    """Yields the client's endpoint and the server's."""
    home = home or context()
    accepted = asyncio.Queue()
    listener = home.create_listener(accepted.put, host=HOST, **options)
    ends = await home.create_endpoint(HOST, listener.port, **options), await accepted.get()
    listener.close()
    try:
        yield ends
    finally:
        for end in ends:
            end.abort()


async def carries(sender, receiver, nbytes=LARGE):
    _, received = await asyncio.gather(sender.send(data(nbytes, 99)), receiver.recv())
    return np.array_equal(received, data(nbytes, 99))


@asynccontextmanager
async def started(*command, env=None):
    process = await asyncio.create_subprocess_exec(
        *map(str, command),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | LOOPBACK | {"UCX_LOG_FILE": "stderr"} | (env or {}),
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        process.stdin.close()
        await process.communicate()


async def port_of(server):
    return int((await server.stdout.readline()).split()[-1])

"""Endpoint scenarios that need a process of their own. It runs those named, and prints "passed"."""

import asyncio
import gc
import os
import pickle
import resource
import sys
from pathlib import Path

import numpy as np

from sdmacoll import ucx

HOST = "127.0.0.1"


async def echo(endpoint):
    await endpoint.send(await endpoint.recv())


async def visit(port, number, nbytes=64):
    endpoint = await ucx.create_endpoint(HOST, port, connect_timeout=30)
    sent = np.arange(nbytes // 8) + number
    await endpoint.send(sent)
    assert (await endpoint.recv()).tobytes() == sent.tobytes()
    await endpoint.close()


async def one_visit(number=0):
    listener = ucx.create_listener(echo, host=HOST)
    await visit(listener.port, number, 1 << 20)
    listener.close()


def copies_of_ucx():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[-1] for line in lines if "/libucp.so" in line}


def before_mpi():
    asyncio.run(one_visit())
    assert "mpi4py.MPI" not in sys.modules
    ours = copies_of_ucx()
    from mpi4py import MPI

    import sdmacoll
    from sdmacoll._gpu.errors import GpuError, NoGpuError

    assert MPI.COMM_WORLD.allreduce(1) == MPI.COMM_WORLD.size
    assert copies_of_ucx() == ours
    assert len(ours) == 1
    error = pickle.loads(pickle.dumps(NoGpuError("none")))
    assert all(isinstance(error, kind) for kind in (GpuError, sdmacoll.Error, MPI.Exception))
    assert str(error) == "none"
    asyncio.run(one_visit(1))


def beside_mpi():
    from mpi4py import MPI

    async def main():
        listener = ucx.create_listener(echo, host=HOST)
        ports = MPI.COMM_WORLD.allgather(listener.port)
        await visit(ports[MPI.COMM_WORLD.rank - 1], MPI.COMM_WORLD.rank, 1 << 20)
        barrier = MPI.COMM_WORLD.Ibarrier()
        while not barrier.Test():
            await asyncio.sleep(0.001)

    asyncio.run(main())
    assert len(copies_of_ucx()) == 1


def without_ucx():
    from sdmacoll._ucx import library

    library._SONAME = "libucp-absent.so.0"
    try:
        ucx.init()
    except OSError as error:
        print(error)


def forked():
    asyncio.run(one_visit())
    if (child := os.fork()) == 0:
        refusals = 0
        for call in (lambda: ucx.create_listener(echo, host=HOST), ucx.ApplicationContext):
            try:
                call()
            except RuntimeError as error:
                refusals += "spawn" in str(error)
        os._exit(2 - refusals)
    assert os.waitpid(child, 0)[1] == 0
    asyncio.run(one_visit(1))


async def crowd():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    present, everyone = [], asyncio.Event()

    async def echo_when_all_have_come(endpoint):
        present.append(endpoint)
        if len(present) == 200:
            everyone.set()
        await everyone.wait()
        await echo(endpoint)

    listener = ucx.create_listener(echo_when_all_have_come, host=HOST, connect_timeout=30)
    await asyncio.gather(*(visit(listener.port, number, 16384) for number in range(200)))
    assert len(present) == 200


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


async def flood():
    """With default settings. Unchecked, each of these would take 80 MiB or more."""

    async def pour(endpoint, count, nbytes):
        for _ in range(count):
            await endpoint.send(bytes(nbytes))

    accepted = asyncio.Queue()
    listener = ucx.create_listener(accepted.put, host=HOST)
    for count, nbytes in [(10**6, 8), (10**4, 100), (10**4, 8000)]:
        near, far = await ucx.create_endpoint(HOST, listener.port), await accepted.get()
        before = resident_bytes()
        pouring = asyncio.create_task(pour(near, count, nbytes))
        while not (pouring.done() or near._connection._window.is_holding):
            await asyncio.sleep(0.01)
        assert resident_bytes() - before < 40 << 20
        assert not pouring.done()
        pouring.cancel()
        await near.close()  # first, as UCX warns at exit of what was in flight at an abort
        await far.close()


async def churn():
    async def usage_after(rounds):
        for number in range(rounds):
            await visit(listener.port, number)
        await asyncio.sleep(0.1)
        gc.collect()
        return len(os.listdir("/proc/self/fd")), resident_bytes()

    listener = ucx.create_listener(echo, host=HOST)
    before, after = await usage_after(400), await usage_after(1000)
    print(f"descriptors and bytes: {before}, then {after}")
    assert after[0] <= before[0]
    assert after[1] - before[1] < 2 << 20


async def device():
    import cupy

    accepted = asyncio.Queue()
    listener = ucx.create_listener(accepted.put, host=HOST, remote_memory=True)
    near = await ucx.create_endpoint(HOST, listener.port, remote_memory=True)
    far = await accepted.get()
    for turn, count in enumerate([3, 100_000], 1):
        with cupy.cuda.Device(turn), cupy.cuda.Stream(non_blocking=True):
            source, target = cupy.empty(count, "int32"), cupy.empty(count + 1, "int32")
            for array in (target, source):
                array.fill(-1)
            source.fill(turn)  # still queued when the send begins
            await asyncio.gather(near.send(source), far.recv(target))
            assert cupy.asnumpy(target).tolist() == [turn] * count + [-1]
    values = np.arange(5000, dtype=np.uint8)
    await near.send_obj(cupy.asarray(values))
    received = await far.recv_obj(allocator=lambda nbytes: cupy.empty(nbytes, "uint8"))
    assert np.array_equal(cupy.asnumpy(received), values)
    await near.stream_send(cupy.asarray(values + 1))
    await far.stream_recv(received)
    assert np.array_equal(cupy.asnumpy(received), values + 1)
    remote = near.remote(far.register(np.zeros_like(values)).key)
    await remote.put(cupy.asarray(values + 2))
    await remote.get(received)
    assert np.array_equal(cupy.asnumpy(received), values + 2)
    for mistake, words in [
        (lambda: near.send(received[::2]), "C-contiguous"),
        (lambda: near.register(received), "only host memory"),
    ]:
        try:
            await mistake()
        except (TypeError, ValueError) as error:
            words = words if words not in str(error) else None
        assert words is None
    assert "mpi4py.MPI" not in sys.modules


for name in sys.argv[1:]:
    if work := globals()[name]():
        asyncio.run(work)
print("passed")

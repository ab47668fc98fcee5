"""`LIBRARY` runs an echo server, and `LIBRARY PORT` a client that checks one. It may be ucxx."""

import asyncio
import importlib
import sys

import numpy as np

library = importlib.import_module(sys.argv[1])


async def echo(endpoint):
    """An object comes back reversed, and then a message of its length on the next tag."""
    for tag in range(1000):
        first = await endpoint.recv_obj(tag=tag or None)
        await endpoint.send_obj(first[::-1], tag=tag or None)
        second = np.empty(len(first), np.uint8)
        await endpoint.recv(second, tag=tag + 1)
        await endpoint.send(~second)


async def serve():
    only_here = {"host": "127.0.0.1"} if library.__name__ == "sdmacoll.ucx" else {}
    listener = library.create_listener(echo, **only_here)
    print(listener.port, flush=True)
    await asyncio.to_thread(sys.stdin.read)


async def check(port):
    endpoint = await library.create_endpoint("127.0.0.1", port, connect_timeout=30)
    for tag, nbytes in enumerate([1, 8, 8191, 8192, 70_001, 3 << 20]):
        sent = np.random.default_rng(tag).integers(0, 256, nbytes, np.uint8)
        await endpoint.send_obj(sent, tag=tag or None)
        assert await endpoint.recv_obj(tag=tag or None) == sent[::-1].tobytes()
        await endpoint.send(sent, tag=tag + 1)
        answer = np.empty_like(sent)
        await endpoint.recv(answer)
        assert np.array_equal(answer, ~sent)
    await endpoint.close()
    print("checked")


library.init(progress_mode="blocking")
asyncio.run(check(int(sys.argv[2])) if sys.argv[2:] else serve())

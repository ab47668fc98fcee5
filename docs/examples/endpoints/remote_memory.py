"""Four clients draw tickets from a counter in the server's memory, and write into its slots."""

import asyncio

import numpy as np

from sdmacoll import ucx

table = np.zeros(5, np.int64)  # the counter, and then a slot for each ticket


async def share(endpoint):
    region = endpoint.register(table)
    await endpoint.send(region.key)
    await endpoint.recv()  # the client has finished
    await region.close()


async def client(port):
    endpoint = await ucx.create_endpoint("127.0.0.1", port, remote_memory=True)
    remote = endpoint.remote(await endpoint.recv())
    ticket = await remote.atomic_fetch_add(0, 1)
    await remote.put(np.array([100 + ticket]), offset=1 + ticket)
    await endpoint.send(b"done")
    await endpoint.close()


async def main():
    listener = ucx.create_listener(share, host="127.0.0.1", remote_memory=True)
    await asyncio.gather(*(client(listener.port) for _ in range(4)))
    listener.close()
    assert table.tolist() == [4, 100, 101, 102, 103]
    print(table)


asyncio.run(main())

"""One side of the echo benchmark: ``LIBRARY MODE`` serves, and ``LIBRARY MODE PORT`` measures.

It imports nothing of sdmacoll's but LIBRARY, so that the same code can time ucxx.
"""

import asyncio
import importlib
import sys
import time
from typing import Any

import numpy as np


async def serve(library: Any) -> None:
    async def echo(endpoint: Any) -> None:
        order = np.zeros(2, np.int64)
        while True:
            await endpoint.recv(order)
            nbytes, rounds = order.tolist()
            message = np.ones(nbytes, np.uint8)
            for _ in range(rounds):
                await endpoint.recv(message)
                await endpoint.send(message)

    only_here = {"host": "127.0.0.1"} if library.__name__ == "sdmacoll.ucx" else {}
    listener = library.create_listener(echo, **only_here)
    print(listener.port, flush=True)
    await asyncio.to_thread(sys.stdin.read)  # so that it ends with its parent


async def measure(library: Any, port: int) -> None:
    """For each line of input, `nbytes rounds`, print the seconds of one round trip."""
    endpoint = await library.create_endpoint("127.0.0.1", port)
    print("connected", flush=True)
    for sample, line in enumerate(sys.stdin):
        nbytes, rounds = map(int, line.split())
        sent = np.frombuffer(bytearray(np.random.default_rng(sample).bytes(nbytes)), np.uint8)
        echoed = ~sent
        await endpoint.send(np.array([nbytes, rounds + 1], np.int64))
        await endpoint.send(echoed)  # warms up, and leaves data that the check would refuse
        await endpoint.recv(echoed)
        start = time.perf_counter()
        for _ in range(rounds):
            await endpoint.send(sent)
            await endpoint.recv(echoed)
        seconds = (time.perf_counter() - start) / rounds
        if not np.array_equal(sent, echoed):
            raise SystemExit(f"the echo of {nbytes} bytes differs from what was sent")
        print(seconds, flush=True)


if __name__ == "__main__":
    module = importlib.import_module(sys.argv[1])
    module.init(progress_mode=sys.argv[2])
    asyncio.run(measure(module, int(sys.argv[3])) if sys.argv[3:] else serve(module))

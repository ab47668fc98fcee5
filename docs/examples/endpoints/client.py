"""Sends an array to server.py, and checks the answer."""

import argparse
import asyncio

import numpy as np

import sdmacoll.ucx as ucxx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=13337)
parser.add_argument("--bytes", type=int, default=2**30)
options = parser.parse_args()


async def main():
    array = np.tile(np.arange(251, dtype=np.uint8), options.bytes // 251 + 1)[: options.bytes]
    answer = np.empty_like(array)
    endpoint = await ucxx.create_endpoint(options.host, options.port)
    await endpoint.send(array)
    await endpoint.recv(answer)
    await endpoint.close()
    answer -= array
    assert answer.min() == answer.max() == 1
    print(f"{options.bytes} bytes came back incremented")


asyncio.run(main())

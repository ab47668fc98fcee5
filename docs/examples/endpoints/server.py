"""Receives an array, adds one to it, and sends it back. Start this first, and then client.py."""

import argparse
import asyncio

import numpy as np

import sdmacoll.ucx as ucxx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
parser.add_argument("--port", type=int, default=13337, help="0 takes any free port")
parser.add_argument("--bytes", type=int, default=2**30)
options = parser.parse_args()


async def main():
    async def increment(endpoint):
        try:
            array = np.empty(options.bytes, np.uint8)
            await endpoint.recv(array)
            array += 1
            await endpoint.send(array)
        finally:
            listener.close()

    listener = ucxx.create_listener(increment, options.port, host=options.host)
    print(f"Listening on port {listener.port}", flush=True)
    while not listener.closed:
        await asyncio.sleep(0.1)


asyncio.run(main())

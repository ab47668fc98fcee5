"""A listener and a client in one process. The client sends three arrays and gets them back."""

import argparse
import asyncio
import importlib

import numpy as np

from sdmacoll import ucx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--progress-mode", choices=["thread", "blocking", "polling"], default="thread")
parser.add_argument("--object-type", choices=["numpy", "cupy"], default="numpy")
parser.add_argument("--multi-buffer-transfer", action="store_true", help="send them in one call")
options = parser.parse_args()

xp = importlib.import_module(options.object_type)
to_host = getattr(xp, "asnumpy", np.asarray)
originals = [np.arange(count, dtype=np.int32) + count for count in (5, 500, 500_000)]


async def echo(endpoint):
    if options.multi_buffer_transfer:
        await endpoint.send_multi(await endpoint.recv_multi())
    else:
        for _ in originals:
            await endpoint.send(await endpoint.recv())


async def main():
    listener = ucx.create_listener(echo, host="127.0.0.1")
    endpoint = await ucx.create_endpoint("127.0.0.1", listener.port)
    arrays = [xp.asarray(original) for original in originals]
    if options.multi_buffer_transfer:
        await endpoint.send_multi(arrays)
        answers = [answer.view(np.int32) for answer in await endpoint.recv_multi()]
    else:
        answers = []
        for array in arrays:
            answer = xp.empty_like(array)
            await endpoint.send(array)
            await endpoint.recv(answer)
            answers.append(to_host(answer))
    await endpoint.close()
    listener.close()
    assert all(np.array_equal(*pair) for pair in zip(answers, originals, strict=True))
    print(f"{len(answers)} {options.object_type} arrays came back in {options.progress_mode} mode")


ucx.init(progress_mode=options.progress_mode)
asyncio.run(main())

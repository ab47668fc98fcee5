"""Under ucxx it prints its worker's address and serves. Given that address, sdmacoll floods it."""

import asyncio
import struct
import sys

COUNT, LAST, PORT, ADDRESS = 100, 1, 2, 3
WORD = struct.Struct("Q")


def message(turn):
    return bytes([turn]) * 1000


async def serve():
    import ucxx

    async def read_the_last_first(endpoint):
        await endpoint.recv(bytearray(1), tag=LAST)
        good = 0
        for turn in range(COUNT):
            await endpoint.recv(room := bytearray(1000))
            good += room == message(turn)
        await endpoint.send(WORD.pack(good))
        await endpoint.recv(bytearray(1))

    ucxx.init(progress_mode="blocking")
    print(bytes(ucxx.get_worker_address()).hex(), flush=True)
    await ucxx.recv(length := bytearray(WORD.size), ADDRESS)
    await ucxx.recv(packed := bytearray(WORD.unpack(length)[0]), ADDRESS)
    back = await ucxx.create_endpoint_from_worker_address(ucxx.get_ucx_address_from_buffer(packed))
    await back.send(b"which port?", PORT, force_tag=True)
    await ucxx.recv(port := bytearray(WORD.size), PORT)
    (number,) = WORD.unpack(port)
    await read_the_last_first(await ucxx.create_endpoint("127.0.0.1", number, connect_timeout=30))
    await asyncio.to_thread(sys.stdin.read)


async def check(packed):
    from sdmacoll import ucx

    ucx.init(max_unread=100_000)
    theirs, ours = ucx.get_ucx_address_from_buffer(packed, check=False), ucx.get_worker_address()
    direct = await ucx.create_endpoint_from_worker_address(theirs)
    await direct.send(WORD.pack(ours.length), ADDRESS, force_tag=True)
    await direct.send(ours, ADDRESS, force_tag=True)
    assert bytes(await ucx.recv(None, PORT)) == b"which port?"
    accepted = asyncio.Queue()
    listener = ucx.create_listener(accepted.put, host="127.0.0.1", connect_timeout=30)
    await direct.send(WORD.pack(listener.port), PORT, force_tag=True)
    endpoint = await accepted.get()
    for turn in range(COUNT):
        await endpoint.send(message(turn))
    assert endpoint._connection._window._ceiling > 100_000  # it was held, and then let go on
    await endpoint.send(b"!", tag=LAST)
    assert WORD.unpack(await endpoint.recv()) == (COUNT,)
    await endpoint.send(b"!")
    await endpoint.close()
    print("checked")


asyncio.run(check(bytes.fromhex(sys.argv[1])) if sys.argv[1:] else serve())

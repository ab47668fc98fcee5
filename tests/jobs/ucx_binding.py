"""One-sided operations between two workers, through native/ucx_user.pyx: `TRANSPORTS`."""

import ctypes
import select
import sys

import numpy as np
import ucx_user

from sdmacoll._ucx import abi
from sdmacoll._ucx.context import Context, Memory
from sdmacoll._ucx.remote_operations import METHODS, UPDATES, Extent
from sdmacoll._ucx.worker import RemoteKey, Worker

context = Context(["rma", "atomics", "wakeup"], {"TLS": sys.argv[1]})
assert {name.split("/")[0] for name in context.transports()} == {sys.argv[1]}
assert context.memory_types() == ["host"]
origin, target = Worker(context), Worker(context)
endpoint = origin.connect(target.address(), False)
owned = np.zeros(4096, np.uint8)

for turn, address in enumerate([0, owned.ctypes.data]):
    memory = Memory(context, 4096, address)
    local = np.frombuffer((ctypes.c_char * 4096).from_address(memory.address), np.uint8)
    key = RemoteKey(endpoint, memory.pack())
    assert ucx_user.is_mapped(key, memory.address) == (sys.argv[1] == "posix" and not address)
    sent, back = np.random.default_rng(turn).integers(0, 256, (2, 4096), np.uint8)
    assert ucx_user.copy(key, target, sent, memory.address, True) == 0
    assert ucx_user.copy(key, target, back, memory.address, False) == 0
    assert local.tobytes() == sent.tobytes() == back.tobytes()
    for dtype in map(np.dtype, ["u4", "u8"]):
        words = local.view(dtype)
        for index, method in enumerate(METHODS):
            old = int(words[index])
            step = Extent(memory.address, 4096, dtype).atomic(method, index, 0x5A5A + index, old)
            operands = (old, step.value) if step.update == "compare_swap" else (step.value, 0)
            where = step.width, memory.address + step.start
            code = abi.ATOMICS[step.update]
            outcome = ucx_user.atomic(key, target, code, *operands, *where, step.fetches)
            assert outcome == (0, old if step.fetches else 0)
            assert words[index] == UPDATES[step.update](old, step.value, old)

ucx_user.arm(target)
assert not select.select([target], [], [], 0)[0]
assert ucx_user.signal(target) == 0
assert select.select([target], [], [], 10)[0]
context.close()
print("passed on", abi.path())

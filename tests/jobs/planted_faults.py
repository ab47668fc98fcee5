"""Misuses the compiled code on purpose, for scripts/sanitize to see that the fault is reported."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sdmacoll._memory.arenas import own_heap
from sdmacoll._transport.shm.copy import LocalCopy
from sdmacoll._transport.shm.reduce import reduce_arrays


def overflow():
    """The copy kernel reads past the end of its source."""
    source = np.lib.stride_tricks.as_strided(np.zeros(8192, np.uint8), (8192 + 256,))
    LocalCopy([np.empty_like(source)], source, streamed=1).run()


def undefined():
    """No arena holds offset 0, which has no highest bit."""
    own_heap().address_of(0)


def race():
    """Two threads reduce into one array."""
    source, target = np.ones((2, 1 << 20), np.uint8)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: reduce_arrays((0, 0), [source, source], [target]), range(20)))


if __name__ == "__main__":
    globals()[sys.argv[1]]()

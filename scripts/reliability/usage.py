"""What a process holds, and whether that has grown."""

import ctypes
import gc
import os
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Usage(NamedTuple):
    descriptors: int
    threads: int
    mappings: int
    python_blocks: int
    malloc_kib: int
    shared_kib: int  # in the memory files that it has open
    private_kib: int  # resident
    mapped_kib: int

    @classmethod
    def settled(cls, comm):
        """Collective. Peers' windows and communicators go only when all ranks have dropped them."""
        for _ in range(2):
            gc.collect()
            comm.Barrier()
        usage = cls.now()
        comm.Barrier()
        return usage

    @classmethod
    def now(cls):
        fill_numpys_cache()
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        status = dict(
            line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines()
        )
        return cls(
            descriptors=len(os.listdir("/proc/self/fd")),
            threads=int(status["Threads"]),
            mappings=Path("/proc/self/maps").read_text().count("\n"),
            python_blocks=sys.getallocatedblocks(),
            malloc_kib=malloc_bytes(libc) >> 10,
            shared_kib=memory_file_bytes() >> 10,
            private_kib=int(status["RssAnon"].split()[0]),
            mapped_kib=int(status["VmSize"].split()[0]),
        )


# Caches and pools make the last six wander.
SLACK = Usage(0, 0, 8, 500, 512, 16 << 10, 512, 64 << 10)
# MPICH takes 2 MiB at a time for its own objects. That may come at any time, whereas a leak shows
# between all samples.
ONE_STEP = Usage(0, 0, 0, 0, 4 << 10, 0, 4 << 10, 0)


def fill_numpys_cache():
    """NumPy keeps a few freed blocks of each size below 1 KiB, which would pass for a slow leak."""
    for nbytes in range(1024):
        blocks = [np.empty(nbytes, np.uint8) for _ in range(8)]
        blocks.clear()


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def malloc_bytes(libc):
    libc.mallinfo2.restype = MallocInfo
    counts = libc.mallinfo2().counts
    return counts[4] + counts[7]  # hblkhd and uordblks


def memory_file_bytes():
    files = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:sdmacoll" in os.readlink(link):
                files[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(files.values())


def growths(samples):
    found = []
    for field, values, slack, step in zip(
        Usage._fields, zip(*samples, strict=True), SLACK, ONE_STEP, strict=True
    ):
        largest = max(0, *(after - before for before, after in pairwise(values)))
        if values[-1] - values[0] - min(largest, step) > slack:
            found.append(f"{field} grew from {values[0]} to {values[-1]}")
    return found

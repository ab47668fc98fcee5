"""Runs `[-m] PROGRAM ARGUMENT...` over an Allreduce that is "wrong" or has a "leak": $SABOTAGE."""

import mmap
import os
import runpy
import sys
import threading

import sdmacoll

leaked = []


def allreduce(self, sendbuf, recvbuf, op, real=sdmacoll.Comm.Allreduce):
    real(self, sendbuf, recvbuf, op)
    if os.environ["SABOTAGE"] == "wrong":
        recvbuf[-1:] ^= 1
    else:
        leaked.extend([os.dup(0), mmap.mmap(-1, 1), bytes(200_000)])
        leaked.append([object() for _ in range(100)])
        threading.Thread(target=threading.Event().wait, daemon=True).start()


sdmacoll.Comm.Allreduce = allreduce
is_module = sys.argv[1] == "-m"
del sys.argv[: 1 + is_module]
(runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")

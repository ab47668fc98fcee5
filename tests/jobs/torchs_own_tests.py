"""Runs torch's distributed_test.py on CPU ranks: `torchs_own_tests.py BACKEND [NAME...]`.

It prints a line for each test. Ranks are forked, since importing torch for each would take an hour.
"""

import multiprocessing
import os
import sys
import tempfile
import unittest
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

import sdmacoll.torch  # noqa: F401

RANKS, DEADLINE, SKIPPED = 3, 60, 77


class AlsoGloo(str):
    """So that the tests which are only for Gloo run too."""

    def __eq__(self, other):
        return other in ("gloo", str.__str__(self)[:])

    def __ne__(self, other):
        return not self == other

    def __hash__(self):
        return hash("gloo")


def load_tests(backend):
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    from torch.testing._internal.distributed import distributed_test as module

    module.BACKEND = AlsoGloo(backend)
    return module, type("Tests", (module.DistributedTest._DistTestBase, module.TestDistBackend), {})


def run_rank(tests, name, rank, store, backend):
    test = tests(name)
    test.rank, test.file_name = rank, store
    torch.manual_seed(0)
    dist.init_process_group(backend, test.init_method, timedelta(seconds=20), RANKS, rank)
    test._barrier()
    try:
        getattr(tests, name)(test)
    except (unittest.SkipTest, SystemExit):
        sys.exit(SKIPPED)
    test._barrier()
    dist.destroy_process_group()


def verdict(module, tests, name, backend):
    if getattr(getattr(tests, name), "__unittest_skip__", False):
        return "skipped"
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TEMP_DIR=folder):
        for part in ("barrier", "test_dir", "init_dir"):
            os.mkdir(f"{folder}/{part}")
        module.INIT_METHOD = f"file://{folder}/init_dir/store"
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=run_rank, args=(tests, name, rank, f"{folder}/store", backend)
            )
            for rank in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(0 if any(it.exitcode == 1 for it in ranks) else DEADLINE)
            rank.kill()
            rank.join()
    codes = {rank.exitcode for rank in ranks}
    return "passed" if codes == {0} else "skipped" if SKIPPED in codes else "failed"


def main(backend, *names):
    torch.set_num_threads(1)
    module, tests = load_tests(backend)
    for name in names or [name for name in dir(tests) if name.startswith("test_")]:
        print(name, verdict(module, tests, name, backend), flush=True)


main(*sys.argv[1:])

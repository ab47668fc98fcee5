"""Times torch.distributed's calls over sdmacoll and over Gloo, interleaved, on one machine.

Run `scripts/setup full`, and then `.venv/bin/mpirun -np 2 .venv/bin/python -m mpi4py
scripts/compare_gloo.py`. Sizes are each rank's input, in float32. Gloo uses the loopback interface.
"""

import os
from argparse import ArgumentParser
from itertools import repeat

import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI

import sdmacoll.torch
from sdmacoll._base.sizes import format_bytes
from sdmacoll._cli import common, timing
from sdmacoll._cli.workloads import Workload

ALLOCATORS = {
    "torch": lambda count, dtype: torch.empty(count, dtype=torch.uint8).numpy(),
    "shared": sdmacoll.empty,
}


class AllGather(Workload):
    def __init__(self, group, nbytes, allocate):
        super().__init__(MPI.COMM_WORLD, [nbytes] * group.size(), allocate)
        self.group = group
        self.tensors = [torch.from_numpy(a.view(np.float32)) for a in (self.output, self.input)]

    def run(self, times):
        group, (output, source) = self.group, self.tensors
        for _ in repeat(None, times):
            dist.all_gather_single(output, source, group)


class AllReduce(Workload):
    def __init__(self, group, nbytes, allocate):
        super().__init__(MPI.COMM_WORLD, [nbytes], allocate, sent=0)
        self.group, self.tensor = group, torch.from_numpy(self.output.view(np.float32))
        self.ramp = torch.arange(len(self.tensor)) % 1021

    def run(self, times):
        group, tensor = self.group, self.tensor
        for _ in repeat(None, times):
            dist.all_reduce(tensor, group=group)

    def refill(self):
        self.tensor.copy_(self.ramp + self.comm.rank)

    def spoil(self):
        pass

    def first_error(self):
        """Sums of sums overflow, so the call that is checked is one more."""
        self.refill()
        self.run(1)
        expected = self.ramp * self.comm.size + sum(range(self.comm.size))
        return None if torch.equal(self.tensor, expected.float()) else "the sums are wrong"


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="4k,64k,1M,16M")
    parser.add_argument("--samples", type=common.positive, default=11)
    options = parser.parse_args()
    sizes = [common.positive(text) for text in options.sizes.split(",")]
    if any(nbytes % 4 for nbytes in sizes):
        parser.error("sizes must be multiples of 4")

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    sdmacoll.torch.init_process_group()
    ours, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    contenders = [(gloo, "torch"), (ours, "torch"), (ours, "shared")]
    with sdmacoll.Comm(MPI.COMM_WORLD) as comm:
        common.say_facts(common.describe_run(comm) | {"torch": torch.__version__})
        common.say(f"\n{'':26}{'Gloo':>12}{'sdmacoll':>20}{'on empty() tensors':>20}   (us)")
        for name, make in {"all_reduce": AllReduce, "all_gather_single": AllGather}.items():
            for nbytes in sizes:
                workloads = [make(group, nbytes, ALLOCATORS[kind]) for group, kind in contenders]
                theirs, *times = timing.medians(comm, workloads, options.samples, touch=False)
                cells = "".join(f"{1e6 * time:12.1f}{theirs / time:7.1f}x" for time in times)
                common.say(f"{name:<17}{format_bytes(nbytes):>9}{1e6 * theirs:12.1f}{cells}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

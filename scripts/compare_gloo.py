"""Times torch.distributed's calls over sdmacoll and over Gloo, interleaved, on one machine.

It is one of the jobs of compare.py: `compare.py --peers gloo` runs it alone. Sizes are each
rank's input, in float32. Gloo uses the loopback interface.
"""

import json
import os
from argparse import ArgumentParser
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI

import sdmacoll.torch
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
    parser.add_argument("--sizes", required=True)
    parser.add_argument("--samples", type=common.positive, required=True)
    parser.add_argument("--json", type=Path, required=True)
    options = parser.parse_args()
    sizes = [common.positive(text) for text in options.sizes.split(",")]
    if any(nbytes % 4 for nbytes in sizes):
        parser.error("sizes must be multiples of 4")

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    sdmacoll.torch.init_process_group()
    ours, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    contenders = [(gloo, "torch"), (ours, "torch"), (ours, "shared")]
    results = []
    with sdmacoll.Comm(MPI.COMM_WORLD) as comm:
        for name, make in {"all_reduce": AllReduce, "all_gather_single": AllGather}.items():
            for nbytes in sizes:
                workloads = [make(group, nbytes, ALLOCATORS[kind]) for group, kind in contenders]
                theirs, *times = timing.medians(comm, workloads, options.samples, touch=False)
                numpy, shared = ({"seconds": time, "ratio": theirs / time} for time in times)
                case = {"operation": name, "bytes": nbytes, "mpi_seconds": theirs}
                results.append(case | {"numpy": numpy, "shared": shared})
    dist.destroy_process_group()
    if MPI.COMM_WORLD.rank == 0:  # in the form of `bench --json`
        job = {"MPI": f"Gloo of torch {torch.__version__}", "results": results}
        options.json.write_text(json.dumps(job))


if __name__ == "__main__":
    main()

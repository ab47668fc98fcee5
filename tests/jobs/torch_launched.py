"""Training under torch's launchers and ours: `torch_launched.py NAME [ARGUMENT...]`."""

import os
import signal
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.sockets import listening_sockets
from support.training import STEPS, check, make_model, sharded, train

import sdmacoll.torch

torch.set_num_threads(1)
MINUTE = timedelta(seconds=60)


def report(text):
    os.write(1, f"rank {os.environ['RANK']}: {text}\n".encode())


def train_both_ways():
    share = dist.get_rank(), dist.get_world_size()
    model = make_model()
    model[0].bias.data += share[0]  # until rank 0's arrives
    check(train(torch.nn.parallel.DistributedDataParallel(model), share, workers=0))
    model = sharded(init_device_mesh("cpu", (share[1],)))
    gather = sdmacoll.torch.use_all_gather(model)
    check(train(model, share, workers=0))
    return gather.stats()


def sums(group=None, turn=0):
    dist.all_reduce(total := torch.arange(5) * (dist.get_rank() + 1) + turn, group=group)
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    assert torch.equal(total, sum(torch.arange(5) * (rank + 1) + turn for rank in ranks))


def paths(counts):
    return " ".join(name for name, count in counts.items() if count >= STEPS)


def trains():
    assert "mpi4py.MPI" not in sys.modules
    dist.init_process_group("sdmacoll", timeout=MINUTE)
    train_both_ways()
    last_two = dist.new_group(range(dist.get_world_size())[-2:])
    if last_two != dist.GroupMember.NON_GROUP_MEMBER:
        sums(last_two)
    report(f"trained over {paths(dist.group.WORLD.stats())}")
    dist.destroy_process_group()


def restarts():
    """torchrun's store keeps the keys of the earlier groups, and of the earlier workers."""
    for turn in range(2):
        time.sleep(0.2 * ((int(os.environ["RANK"]) + turn) % 2))
        sdmacoll.torch.init_process_group(timeout=MINUTE)
        sums(turn=turn)
        dist.destroy_process_group()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(3)
    report("started again")


def beside_gloo():
    dist.init_process_group("gloo", timeout=MINUTE)
    report(f"gathered over {paths(train_both_ways())}")
    dist.destroy_process_group()


def report_loss(call):
    with pytest.raises(RuntimeError, match="rank 1") as caught:
        call()
    report(caught.value)


def loses_rank_1():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which torchrun sends when it sees the death
    dist.init_process_group("sdmacoll")
    sums()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    report_loss(sums)
    report_loss(dist.new_group)


def fails_before_new_groups():
    sdmacoll.torch.init_process_group()
    if dist.get_rank() == 1:
        raise KeyError("no such sample")
    report_loss(dist.new_group)
    report_loss(lambda: dist.new_group(backend="gloo"))
    os._exit(1)


def refused():
    with pytest.raises(RuntimeError) as caught:
        dist.init_process_group("sdmacoll", timeout=MINUTE)
    report(caught.value)


def spawns():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(spawned, [f"file://{folder}/store"], nprocs=2)


def spawned(rank, address):
    with pytest.raises(sdmacoll.Error, match="was spawned"):
        sdmacoll.torch.init_process_group()
    os.environ["RANK"] = str(rank)
    dist.init_process_group("sdmacoll", address, MINUTE, world_size=2, rank=rank)
    sums()
    report(f"summed over {[name for name, count in dist.group.WORLD.stats().items() if count]}")
    dist.destroy_process_group()


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return index + 10 * ("mpi4py.MPI" in sys.modules)


def listening_ports():
    links = {os.path.realpath(path).rpartition("/")[2] for path in Path("/proc/self/fd").iterdir()}
    return {place for inode, place in listening_sockets().items() if f"socket:[{inode}]" in links}


def under_mpirun():
    from mpi4py import MPI

    sdmacoll.Comm(MPI.COMM_WORLD).Free()
    before = listening_ports()  # those of MPI, and of UCX between hosts
    with mock.patch.dict(os.environ, WORLD_SIZE="9"), pytest.raises(sdmacoll.Error, match="is 9"):
        sdmacoll.torch.init_process_group()
    sdmacoll.torch.init_process_group("cpu:sdmacoll,cuda:sdmacoll", timeout=MINUTE)
    assert listening_ports() == before
    sums(dist.new_group(backend="gloo"))
    report(" ".join(os.environ[name] for name in ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))
    dist.destroy_process_group()


def loads_data():
    sdmacoll.torch.init_process_group(timeout=MINUTE)
    for method in ("spawn", "forkserver"):
        loader = torch.utils.data.DataLoader(
            Samples(), num_workers=1, multiprocessing_context=method, timeout=200
        )
        assert [int(sample) for sample in loader] == [0, 1]
    sums()
    report("loaded")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

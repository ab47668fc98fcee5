"""The manual's blocks that need torch, each followed by a step of training."""

import pytest
import torch
import torch.distributed as dist
from support.manual import blocks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sdmacoll.torch

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4))

    def forward(self, batch):
        return self.layers(batch)


@pytest.mark.parametrize("code", blocks("torch"))
def test_block(world, carried, monkeypatch, code):
    # The group is there already, and stands in for NCCL's, which needs a GPU.
    monkeypatch.setattr(sdmacoll.torch, "init_process_group", lambda backend=None: None)
    names = {"sdmacoll": sdmacoll, "torch": torch, "dist": dist, "model": (model := Model())}
    names |= {"DistributedDataParallel": DistributedDataParallel, "fully_shard": fully_shard}
    exec(code, names)
    names["model"](torch.full((4,), 1.0 + world.rank())).sum().backward()
    assert (model.layers[1].bias.grad == 1).all()
    carried(world, 1)

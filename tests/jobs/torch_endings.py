"""Rank 1 raises in the middle of training, while rank 0's DDP waits for its gradients."""

import torch

import sdmacoll.torch

sdmacoll.torch.init_process_group()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
for step in range(4):
    loss = model(torch.ones(3)).sum()
    if step == 3 and torch.distributed.get_rank() == 1:
        raise ValueError("a bad batch")
    loss.backward()

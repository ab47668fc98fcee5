"""Hugging Face's accelerate. It takes the process group that it finds.

mpirun -np 2 python with_accelerate.py     # or torchrun, or accelerate launch
"""

import torch
from accelerate import Accelerator

import sdmacoll.torch

sdmacoll.torch.init_process_group()
accelerator = Accelerator(cpu=not torch.cuda.is_available())

torch.manual_seed(0)
model, inputs = torch.nn.Linear(4, 1), torch.randn(64, 4)
model, optimizer, batches = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(inputs, 8)
)
for batch in batches:
    accelerator.backward((model(batch) - batch.sum(1, keepdim=True)).square().mean())
    optimizer.step()
    optimizer.zero_grad()

weights = accelerator.gather(model.module.weight.detach())
assert (weights == weights[0]).all()
accelerator.print(f"{len(weights)} ranks agree: {torch.distributed.group.WORLD.stats()}")

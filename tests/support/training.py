"""A small model, and the parameters that one process reaches by training on whole batches."""

import functools
import gc

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

STEPS, BATCH = 20, 8


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 5))


def batches(workers):
    inputs = torch.randn(STEPS * BATCH, 7, generator=torch.Generator().manual_seed(1))
    data = TensorDataset(inputs, inputs[:, :5].sin())
    gc.collect()  # a forked worker hangs if it collects a Gloo group that an earlier test dropped
    return DataLoader(data, BATCH, num_workers=workers, timeout=30 * workers)


def train(model, share=(0, 1), step=None, workers=1):
    """Returns the parameters. This rank takes part `share[0]` of `share[1]` of each batch."""
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.5)
    device = next(model.parameters()).device
    for batch in batches(workers):
        inputs, targets = (tensor.chunk(share[1])[share[0]].to(device) for tensor in batch)
        if step:
            step(inputs, targets)
        else:
            mse_loss(model(inputs).float(), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


@functools.cache
def reference():
    trained = train(make_model(), workers=0)
    assert all(
        (a - b).abs().max() > 0.03 for a, b in zip(trained, make_model().parameters(), strict=True)
    )
    return trained


def check(parameters, part=slice(None), tolerance=1e-5):
    torch.testing.assert_close(
        parameters, reference()[part], rtol=0, atol=tolerance, check_device=False
    )


def sharded(mesh, **options):
    model = make_model()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, **options)
    return model

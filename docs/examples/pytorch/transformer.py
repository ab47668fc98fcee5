"""Trains a small transformer to continue arithmetic sequences, with DDP or FSDP2.

mpirun -np 2 python transformer.py --backend sdmacoll --parallel fsdp2
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sdmacoll.torch

TOKENS, LENGTH, BATCH = 64, 16, 4


class Transformer(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.tokens = nn.Embedding(TOKENS, width)
        self.positions = nn.Embedding(LENGTH, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, TOKENS))

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        hidden = self.tokens(tokens) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden).flatten(0, 1).clone()


def distribute(model, options):
    if options.parallel == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh)
    if options.backend == "sdmacoll":
        sdmacoll.torch.use_all_gather(model)  # optional: peers then write parameters in place
    return model


def train(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, foreach=True)
    random = torch.Generator().manual_seed(dist.get_rank())
    seconds = []
    for step in range(1, steps + 1):
        start, stride = torch.randint(TOKENS, (2, BATCH, 1), generator=random)
        text = (start + (1 + stride % 2) * torch.arange(LENGTH + 1)) % TOKENS
        began = time.perf_counter()
        loss = nn.functional.cross_entropy(model(text[:, :-1]), text[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
        if step in (1, steps) or step % 10 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            say(f"step {step}: loss {total / dist.get_world_size():.4f}")
    say(f"median step time: {1e3 * statistics.median(seconds):.1f} ms")


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["sdmacoll", "gloo"], default="sdmacoll")
    parser.add_argument("--parallel", choices=["ddp", "fsdp2"], default="ddp")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--threads", type=int, default=1, help="for each rank")
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    sdmacoll.torch.init_process_group(options.backend)
    train(distribute(Transformer(options.width, options.depth), options), options.steps)
    if options.backend == "sdmacoll":
        say(f"calls by path: {dist.group.WORLD.stats()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

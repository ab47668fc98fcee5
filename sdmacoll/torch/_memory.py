"""Tensors that peers can map."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._gpu import heap
from .._gpu.context import this_gpu
from .._memory import pool

_WORTH_MAPPING = 64 << 10  # bytes; below it, torch's allocator saves more than mapping does


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> torch.Tensor:
    shape = torch.Size(size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size)
    if min(shape, default=0) < 0:
        raise ValueError(f"shape {tuple(shape)} has a negative length")
    tensor = torch.empty(0, dtype=dtype, device=device)
    if tensor.is_cuda:
        this_gpu(tensor.device.index, "device")
        with torch.cuda.use_mem_pool(_heap_pool(), tensor.device):
            return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
    if not tensor.is_cpu:
        raise ValueError(f"device must be the CPU or a ROCm or CUDA GPU, not {tensor.device}")
    nbytes = math.prod(shape) * tensor.itemsize
    memory = torch.from_numpy(np.asarray(pool.allocate(nbytes)))
    # A storage of the exact length, since torch.save writes all of it.
    return tensor.set_(memory.untyped_storage()[:nbytes], 0, shape)


def staging(count: int, like: torch.Tensor) -> torch.Tensor:
    """A flat tensor for one call."""
    worth_it = like.is_cpu and count * like.itemsize >= _WORTH_MAPPING
    return (empty if worth_it else torch.empty)(count, dtype=like.dtype, device=like.device)


@functools.cache
def heap_allocator() -> Any:
    """torch's caching allocator takes its segments from this, and so keeps track of streams."""
    this_gpu()
    names = "sdmacoll_heap_allocate", "sdmacoll_heap_free"
    return torch.cuda.memory.CUDAPluggableAllocator(heap.__file__, *names).allocator()


@functools.cache
def _heap_pool() -> torch.cuda.MemPool:
    with torch.cuda.device(this_gpu().ordinal):
        return torch.cuda.MemPool(heap_allocator())

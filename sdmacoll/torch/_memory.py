"""Tensors that peers can map."""

import math
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch

from .._gpu.context import this_gpu
from .._memory import pool

_WORTH_MAPPING = 64 << 10  # bytes; below it, torch's allocator saves more than mapping does


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> torch.Tensor:
    """Like `torch.empty`, in memory that peers can map, so collectives write it directly.

    This is a local call. The tensor is freed like any other, but cannot grow.
    """
    shape = torch.Size(size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size)
    if min(shape, default=0) < 0:
        raise ValueError(f"shape {tuple(shape)} has a negative length")
    tensor = torch.empty(0, dtype=dtype, device=device)
    nbytes = math.prod(shape) * tensor.itemsize
    if tensor.is_cpu:
        memory = torch.from_numpy(np.asarray(pool.allocate(nbytes)))
    elif tensor.is_cuda:
        memory = _gpu_bytes(nbytes, tensor.device)
    else:
        raise ValueError(f"device must be the CPU or a ROCm or CUDA GPU, not {tensor.device}")
    # A storage of the exact length, since torch.save writes all of it.
    return tensor.set_(memory.untyped_storage()[:nbytes], 0, shape)


def staging(count: int, like: torch.Tensor) -> torch.Tensor:
    """A flat tensor for one call."""
    worth_it = like.is_cpu and count * like.itemsize >= _WORTH_MAPPING
    return (empty if worth_it else torch.empty)(count, dtype=like.dtype, device=like.device)


def _gpu_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    """As in torch's own allocator, the block is reused in the order of the current stream."""
    stream = SimpleNamespace(ptr=torch.cuda.current_stream(device).cuda_stream)
    block = this_gpu(device.index, "device").allocate_shared(nbytes, stream)
    interface = {"version": 2, "shape": (nbytes,), "typestr": "|u1", "data": (block.address, False)}
    exporter = SimpleNamespace(block=block, __cuda_array_interface__=interface)
    return torch.as_tensor(exporter, device=device)

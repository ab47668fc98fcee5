"""The public functions, and the backend's registration.

They import the rest only when they are called, since that starts MPI: a DataLoader's spawned
workers import the main script again, and are no ranks.
"""

import multiprocessing
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from .._base.installation import check_installation
from .._base.launchers import launched
from ._quirks import allow_monitored_barrier, device_map_of

if TYPE_CHECKING:
    from ._fsdp import AllGather

NAME = "sdmacoll"
DEVICES = ["cpu", "cuda"]


def init_process_group(backend: str = NAME, *, timeout: timedelta | None = None) -> None:
    """Start torch.distributed on the ranks of MPI.COMM_WORLD, with no address or port to set, or
    else on those that RANK and WORLD_SIZE name, as torchrun's do.

    `backend` may also name one of torch's own, such as "gloo" or "nccl".
    """
    if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
        raise ValueError(f"timeout must be a datetime.timedelta above 0, not {timeout!r}")
    if dist.is_initialized():
        raise ValueError("torch.distributed is running already; destroy_process_group() ends it")
    _start_mpi()
    from ._startup import start_default_group

    start_default_group(backend, timeout)


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> torch.Tensor:
    """Like `torch.empty`, in memory that peers can map, so collectives write it directly.

    This is a local call. The tensor is freed like any other. On the CPU it cannot grow.
    """
    _start_mpi()
    from . import _memory

    return _memory.empty(*size, dtype=dtype, device=device)


def use_all_gather(
    model: torch.nn.Module, *, timeout: timedelta = default_pg_timeout
) -> "AllGather":
    """Gather the parameters of every `fully_shard` module in `model` into tensors that peers map.

    `timeout` applies where the module's own group is of another backend.
    """
    _start_mpi()
    from . import _fsdp

    return _fsdp.use_all_gather(model, timeout)


def _create(options: Any, backend_options: object) -> dist.ProcessGroup:
    device_map = device_map_of(sys._getframe(1))
    _start_mpi()
    from ._startup import create_group

    return create_group(options, {key: name for key, name in device_map.items() if name != NAME})


def _start_mpi() -> None:
    """Even a process that no MPI launcher started has an MPI, for its requests and datatypes."""
    if f"{__package__}._memory" not in sys.modules:
        check_installation(alone=bool(multiprocessing.parent_process()) or launched()[1] == 1)


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=DEVICES)
allow_monitored_barrier(NAME)

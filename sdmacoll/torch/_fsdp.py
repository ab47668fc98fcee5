"""Moves FSDP2's parameter gather onto sdmacoll, whatever backend does the rest."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._group import Group
from ._memory import empty
from ._startup import twin_of


class AllGather:
    """What FSDP2's `set_custom_all_gather` takes."""

    def __init__(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._twins: dict[dist.ProcessGroup, Group] = {}  # ours, for a group of another backend
        self._used: set[Group] = set()
        self._options = dist.distributed_c10d.AllgatherOptions()

    def stats(self) -> dict[str, int]:
        """The calls on the groups that have gathered, by their path."""
        counts: Counter[str] = Counter()
        for group in self._used:
            counts.update(group.stats())
        return dict(counts)

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return empty(size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        ours = group if type(group) is Group else self._twin(group)
        self._used.add(ours)
        self._options.asyncOp = async_op
        work = ours.all_gather_single(output_tensor, input_tensor, self._options)
        return work if async_op else None

    def _twin(self, group: dist.ProcessGroup) -> Group:
        """A group's ranks all reach its first gather, so that can make it."""
        if group not in self._twins:
            self._twins[group] = twin_of(group, self._timeout)
        return self._twins[group]


def use_all_gather(model: torch.nn.Module, timeout: timedelta) -> AllGather:
    from torch.distributed.fsdp import FSDPModule  # slow to import

    sharded: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not sharded:
        raise ValueError(
            f"this {type(model).__name__} has no FSDP2 module; apply fully_shard before this call"
        )
    gather = AllGather(timeout)
    for module in sharded:
        module.set_custom_all_gather(gather)
    return gather

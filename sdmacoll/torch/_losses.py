"""Notices a rank that has failed, while a group is made or the store is awaited."""

from collections.abc import Sequence

import torch.distributed as dist

from .._base.errors import Error
from ._group import Group


def find_loss(ranks: Sequence[int], doing: str) -> Error | None:
    """Among those ranks of the default group, if that is ours. Asking an off-node rank connects to
    it, so of those only neighbours are watched, and the others learn when these fail in turn."""
    if not isinstance(default := dist.group.WORLD, Group):
        return None
    team = default.comm._connected().queues.collectives.team
    own = ranks.index(team.rank)
    for index, rank in enumerate(ranks):
        is_watched = team.processes[rank].heap or abs(index - own) in (1, len(ranks) - 1)
        if index != own and is_watched and (loss := team.failure_of(rank, doing)) is not None:
            return loss
    return None

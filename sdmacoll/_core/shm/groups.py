"""The shape of a communicator's combining tree, from where its ranks run."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ..._base.topology import Place

FEWEST_RANKS = 8  # by the cost model, a tree gains little below this
MOST_READ_FLAT = 20 << 10  # bytes of headers; also by the cost model
MOST_LEVELS = 12
# The arrivals at a node take turns, so fewer meet where its line has far to travel.
_MOST_IN_CACHE, _MOST_BETWEEN_CACHES = 8, 4


class Node(NamedTuple):
    owner: int  # the rank whose memory has it
    level: int
    arrivals: int


def _leaves(places: Sequence[Place]) -> list[int]:
    """The ranks, with those that share a cache as neighbours."""
    return sorted(range(len(places)), key=places.__getitem__)


def positions(places: Sequence[Place]) -> list[int]:
    """Each rank's among the leaves."""
    return sorted(range(len(places)), key=_leaves(places).__getitem__)


def paths_to_root(places: Sequence[Place]) -> list[list[Node]] | None:
    """For each rank, the nodes at which it may arrive. None means no tree."""
    if len(places) < FEWEST_RANKS:
        return None
    paths: list[list[Node]] = [[] for _ in places]
    subtrees = [[rank] for rank in _leaves(places)]
    # First the ranks of an L3 cache meet, then the caches of a socket, and then the sockets.
    for depth, most in ((3, _MOST_IN_CACHE), (1, _MOST_BETWEEN_CACHES), (0, _MOST_BETWEEN_CACHES)):
        domains = [list(run) for _, run in groupby(subtrees, lambda it: places[it[0]][:depth])]  # noqa: B023
        subtrees = [_join(domain, most, paths) for domain in domains]
    return paths if max(map(len, paths)) <= MOST_LEVELS else None


def _join(subtrees: list[list[int]], most: int, paths: list[list[Node]]) -> list[int]:
    """Adds nodes until they are one tree, and returns its ranks."""
    while len(subtrees) > 1:
        count = -(-len(subtrees) // most)
        ends = [len(subtrees) * index // count for index in range(count + 1)]
        families = [subtrees[ends[index] : ends[index + 1]] for index in range(count)]
        subtrees = [[rank for child in family for rank in child] for family in families]
        for family, ranks in zip(families, subtrees, strict=True):
            node = Node(ranks[0], len(paths[ranks[0]]), len(family))
            for rank in ranks if len(family) > 1 else ():
                paths[rank].append(node)
    return subtrees[0]

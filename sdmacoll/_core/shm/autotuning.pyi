from collections.abc import Iterable
from enum import IntEnum

class Question(IntEnum):
    ROUTE = 0
    DIRECT_STORES = 1
    STAGING_STORES = 2

def choices(costs: Iterable[tuple[float, float]]) -> list[bool]: ...

class Autotuner:
    def settled(self) -> set[Question]: ...

from .processes import Process

class Part:
    offset: int
    def __init__(self, nbytes: int, ranks: int) -> None: ...

class Parts:
    sizes: list[int]
    def address(self, rank: int) -> int: ...

def join_parts(
    own: Part, processes: list[Process], offsets: list[int], rank: int, first: int
) -> tuple[Parts, Parts]: ...
def reclaim() -> int: ...

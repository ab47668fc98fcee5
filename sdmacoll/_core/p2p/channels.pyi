from ..._memory.parts import Parts
from ..._memory.processes import Machine
from ..._memory.segment import Segment
from ..._transport.contract import Transport

class Channels:
    @staticmethod
    def part_bytes(transport: Transport, on_node_ranks: int) -> int: ...
    def __init__(
        self, machine: Machine, transport: Transport, segment: Segment | Parts
    ) -> None: ...

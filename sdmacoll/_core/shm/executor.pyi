from ..._memory.parts import Parts
from ..._memory.processes import Machine
from ..._memory.segment import Segment
from ..._transport.contract import Transport
from ..collective.fifo import CollectiveQueue

class ShmExecutor(CollectiveQueue):
    @staticmethod
    def part_bytes(transport: Transport, size: int) -> int: ...
    def __init__(
        self, machine: Machine, transport: Transport, segment: Segment | Parts
    ) -> None: ...
    def barriers_on_tree(self) -> int: ...

"""Sets up the sdma transport."""

from ..._base.bootstrap import Bootstrap
from ..._memory.processes import Process
from .transport import SdmaTransport


def connect(boot: Bootstrap, processes: list[Process]) -> SdmaTransport:
    return SdmaTransport(boot.rank, [process.name for process in processes])

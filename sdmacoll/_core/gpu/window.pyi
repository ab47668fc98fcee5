from ..._base.bootstrap import Bootstrap
from ..._gpu.heap import Block
from ..runtime.team import Team
from .context import GpuContext

class GpuWindow:
    block: Block
    def __init__(
        self, boot: Bootstrap, team: Team, context: GpuContext, sizes: list[int], signals: int
    ) -> None: ...

from ..._base.bootstrap import Bootstrap
from ..._gpu.heap import Block
from ..runtime.team import Team
from .context import Crew

class GpuWindow:
    block: Block
    def __init__(
        self, boot: Bootstrap, team: Team, crew: Crew, sizes: list[int], signals: int
    ) -> None: ...

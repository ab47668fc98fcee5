from ..._base.bootstrap import Bootstrap
from ..runtime.team import Team
from .context import GpuContext

class GpuCollectives:
    context: GpuContext
    def __init__(self, boot: Bootstrap, team: Team, context: GpuContext) -> None: ...
    def finish(self) -> None: ...

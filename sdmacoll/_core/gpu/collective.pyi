from ..._base.bootstrap import Bootstrap
from ..runtime.team import Team
from .context import Crew

class GpuCollectives:
    crew: Crew
    def __init__(self, boot: Bootstrap, team: Team, crew: Crew) -> None: ...
    def finish(self) -> None: ...

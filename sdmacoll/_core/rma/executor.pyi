import numpy as np
from numpy.typing import NDArray

from ..runtime.team import Team

class WindowExecutor:
    def __init__(self, team: Team) -> None: ...
    @property
    def team(self) -> Team: ...
    def local_bytes(self, nbytes: int) -> NDArray[np.uint8]: ...

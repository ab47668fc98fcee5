from collections.abc import Callable
from enum import IntEnum

from ..._base.blocking import Testable
from ..._base.errors import Error

WARN_AFTER_SECONDS: float

def stall_warning(what: str, remedy: str = ...) -> str: ...

class Pace(IntEnum):
    STEADY = 0
    DROWSY = 1
    WAKEFUL = 2

def set_own_core(has_one: bool) -> None: ...
def wait_until(
    test: Callable[[], bool],
    what: str,
    timeout: float | None,
    find_loss: Callable[[], Error | None] | None = None,
    pace: Pace = ...,
) -> None: ...
def wait_request(
    request: Testable,
    what: str,
    timeout: float | None,
    find_loss: Callable[[], Error | None] | None = None,
    pace: Pace = ...,
) -> None: ...

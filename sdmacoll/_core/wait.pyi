from collections.abc import Callable

from .._base.blocking import Testable

WARN_AFTER_SECONDS: float

def wait_until(
    test: Callable[[], bool],
    what: str,
    timeout: float | None,
    lookout: Callable[[], None] | None = None,
) -> None: ...
def wait_request(
    request: Testable,
    what: str,
    timeout: float | None,
    lookout: Callable[[], None] | None = None,
) -> None: ...

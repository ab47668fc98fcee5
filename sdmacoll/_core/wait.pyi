from collections.abc import Callable

from mpi4py import MPI

WARN_AFTER_SECONDS: float

def wait_until(
    test: Callable[[], bool],
    what: str,
    timeout: float | None,
    lookout: Callable[[], None] | None = None,
) -> None: ...
def wait_request(
    request: MPI.Request,
    what: str,
    timeout: float | None,
    lookout: Callable[[], None] | None = None,
) -> None: ...

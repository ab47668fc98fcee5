"""What SDMACOLL_LOG=debug shows. Each communicator asks once, so its calls test only a flag."""

import logging

from . import settings

_log = logging.getLogger("sdmacoll")


def is_wanted() -> bool:
    """If so, lines reach the program's handlers, or standard error where it has none."""
    if not settings.LOG.get():
        return False
    _log.setLevel(logging.DEBUG)
    if not _log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
        _log.addHandler(handler)
    return True


def write(rank: int, text: str) -> None:
    _log.debug("rank %d: %s", rank, text)

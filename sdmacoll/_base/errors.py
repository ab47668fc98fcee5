"""The exceptions."""

import builtins

from mpi4py import MPI


class Error(MPI.Exception):
    """A communication failure. Bad arguments raise Python's built-in exceptions instead."""

    __module__ = "sdmacoll"
    _ERROR_CLASS = MPI.ERR_OTHER

    def __init__(self, message: str) -> None:
        super().__init__(self._ERROR_CLASS)
        self._message = message

    def Get_error_string(self) -> str:
        return self._message

    def __str__(self) -> str:
        return self._message

    def __repr__(self) -> str:
        return f"sdmacoll.{type(self).__name__}({self._message!r})"

    def __reduce__(self) -> tuple[type["Error"], tuple[str]]:
        return type(self), (self._message,)


class MismatchError(Error):
    """Ranks disagree on the call that they are making."""

    __module__ = "sdmacoll"


class TimeoutError(Error, builtins.TimeoutError):
    """A wait outlasted its timeout."""

    __module__ = "sdmacoll"


class PeerLostError(Error):
    """A rank that this one needs has ended, left or failed."""

    __module__ = "sdmacoll"


class TruncationError(Error):
    """A message is longer than its receive buffer. Programs know it by its class, as in MPI."""

    _ERROR_CLASS = MPI.ERR_TRUNCATE


class SetupError(Error):
    """The system refused something during collective set-up. Every rank raises it."""

"""The exceptions."""

import builtins
from typing import Any

from mpi4py import MPI


class _Explained(MPI.Exception):
    def __init__(self, message: str, error_class: int) -> None:
        super().__init__(error_class)
        self._message = message

    def Get_error_string(self) -> str:
        return self._message

    def __str__(self) -> str:
        return self._message

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._message!r})"


class Error(_Explained):
    """A communication failure. Bad arguments raise Python's built-in exceptions instead."""

    __module__ = "sdmacoll"
    _ERROR_CLASS = MPI.ERR_OTHER

    def __init__(self, message: str) -> None:
        super().__init__(message, self._ERROR_CLASS)

    def __repr__(self) -> str:
        return f"sdmacoll.{super().__repr__()}"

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


class _BadArgument(_Explained):
    """One that mpi4py leaves MPI to refuse, so that programs catch it as an MPI.Exception."""

    def __init__(self, error_class: int, message: str) -> None:
        super().__init__(message, error_class)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.error_code, self._message)


class MpiValueError(_BadArgument, ValueError):
    pass


class MpiTypeError(_BadArgument, TypeError):
    pass


MpiValueError.__name__, MpiTypeError.__name__ = "ValueError", "TypeError"  # for messages

"""The errors of endpoints. Each has ucxx's name, and is also the built-in error that fits it."""


class UCXError(Exception):
    """The base of all the others."""


class UCXCanceledError(UCXError, ConnectionError):
    """An operation cannot end, because its connection or its context has."""


class UCXCloseError(UCXCanceledError, ConnectionAbortedError):
    """This side closed or aborted."""


class UCXConnectionResetError(UCXCanceledError, ConnectionResetError):
    """The peer closed or died."""


class UCXEndpointTimeoutError(UCXConnectionResetError):
    """The peer stopped answering UCX."""


class UCXNotConnectedError(UCXError, ConnectionRefusedError):
    """No connection was made."""


class UCXUnreachableError(UCXNotConnectedError):
    """Nobody is at the address, or no transport leads there."""


class UCXTimedOutError(UCXError, TimeoutError):
    """The peer did not greet in time."""


class UCXBusyError(UCXError, OSError):
    """The port is in use."""


class UCXMessageTruncatedError(UCXError, ValueError):
    """The message is longer than the buffer."""


class UCXExceedsLimitError(UCXError, ValueError):
    """A receive would allocate more than `max_message_size`."""


class UCXInvalidAddrError(UCXError, ValueError):
    """The bytes are not a worker's address."""


class UCXConfigError(UCXError, ValueError):
    """A context cannot have these options."""


class UCXInvalidParamError(UCXConfigError):
    """UCX refuses an option's value."""


class StateError(UCXError, RuntimeError):
    """The call does not fit what was done before it. ucxx raises a bare UCXError."""


UCXCanceled = UCXCanceledError
UCXMsgTruncated = UCXMessageTruncatedError


class _NeverRaised(UCXError):
    """Stands for ucxx's other errors, so that an `except` clause which lists one still runs."""


UCXAlreadyExistsError = UCXBufferTooSmallError = UCXFirstEndpointFailureError = _NeverRaised
UCXFirstLinkFailureError = UCXIOError = UCXLastEndpointFailureError = _NeverRaised
UCXLastLinkFailureError = UCXNoDeviceError = UCXNoElemError = UCXNoMemoryError = _NeverRaised
UCXNoMessageError = UCXNoProgressError = UCXNoResourceError = _NeverRaised
UCXNotImplementedError = UCXOutOfRangeError = UCXRejectedError = _NeverRaised
UCXShmemSegmentError = UCXSomeConnectsFailedError = UCXUnsupportedError = _NeverRaised

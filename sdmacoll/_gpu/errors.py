"""What can go wrong with a GPU."""

from .._base.failure import Failure


class GpuError(Failure):
    """The GPU runtime refused a call."""


class NoGpuError(GpuError):
    """This process has no usable GPU runtime, or no device."""


class CompileError(GpuError):
    """The kernels cannot be compiled."""


class QueueError(GpuError):
    """An engine cannot give a working queue."""

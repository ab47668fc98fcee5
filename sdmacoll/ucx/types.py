"""The values that endpoints take and return, besides buffers."""

from ._mailbox import TagProbeResult
from ._tags import Tag
from ._worker_address import UCXAddress

__all__ = ["Tag", "TagProbeResult", "UCXAddress"]

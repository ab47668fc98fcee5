from ..runtime.progress_queue import ProgressQueue
from .channels import Channels

class Messenger(ProgressQueue):
    def __init__(self, channels: Channels) -> None: ...

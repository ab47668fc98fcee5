from ..runtime.progress_queue import Lane
from .channels import Channels

class Messenger(Lane):
    def __init__(self, channels: Channels) -> None: ...

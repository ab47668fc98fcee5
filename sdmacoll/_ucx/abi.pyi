CANCELED: int
TOO_LONG: int
BUSY: int
PEER_SILENT: int
FEATURES: dict[str, int]
ATOMICS: dict[str, int]

class UcxError(OSError):
    status: int

def status_text(status: int) -> str: ...
def version() -> tuple[int, int, int]: ...
def path() -> str: ...

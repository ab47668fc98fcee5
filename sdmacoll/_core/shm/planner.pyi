from enum import IntEnum

HEADER_SLOTS: int

class Offer(IntEnum):
    INLINE = 1
    SEND_MAPPED = 2
    RECV_MAPPED = 4

cdef enum:
    CACHE_LINE = 64
    LINE_PAIR = 128  # what the adjacent-line prefetcher shares between cores

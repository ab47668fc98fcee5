cdef void wake_net_proxies() noexcept nogil

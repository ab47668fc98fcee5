cdef void leave_callback_lock() noexcept nogil
cdef void retake_callback_lock() noexcept nogil

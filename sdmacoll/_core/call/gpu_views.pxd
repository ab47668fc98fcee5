cdef object view_known_array(memory, str role, order)

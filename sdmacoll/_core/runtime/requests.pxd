from ..._base.native cimport u64
from .progress_queue cimport ProgressQueue, Task


cdef int open_request(Task task, u64 nbytes) except -1
cdef object hand_over(Task task)
cdef int detach(Task task) except -1
cdef int check_status(status) except -1
cdef int step_back(ProgressQueue queue) except -1

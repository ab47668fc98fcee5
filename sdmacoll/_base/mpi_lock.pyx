"""Lets go of old MPICH's global lock inside its callbacks.

Up to 3.4a2, from which Cray's descends, MPICH holds that lock while it polls a generalised request,
and at the start of MPI_Finalize. Our callbacks may wait there for a thread that is itself waiting
to enter MPI. Elsewhere these do nothing.
"""

import re

from mpi4py import MPI

from .mpi_library import address_in_mpi

ctypedef void (*Function)() noexcept nogil

cdef object old = re.search(
    r"(?:MPICH Version:|ANL base)\s*3\.(?:[0-3]\b|4a[12])", MPI.Get_library_version())
cdef Function leave = <Function><size_t>(address_in_mpi("MPIR_Ext_cs_exit") if old else 0)
cdef Function retake = <Function><size_t>address_in_mpi("MPIR_Ext_cs_enter")


cdef void leave_callback_lock() noexcept nogil:
    if leave != NULL:
        leave()


cdef void retake_callback_lock() noexcept nogil:
    if leave != NULL:
        retake()

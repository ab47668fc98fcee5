"""As in a CuPy that finds no RCCL."""

available = False

"""The one op that MPI lacks."""


class Average:
    """The sum, divided once by the number of ranks. It is for floats and complex numbers."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "sdmacoll.AVG"

    def __reduce__(self) -> str:
        return "AVG"  # copies are the same object


AVG = Average()

"""One-sided collectives for mpi4py programs: ``comm = sdmacoll.Comm(MPI.COMM_WORLD)``."""

from typing import TYPE_CHECKING

from ._api.install import install
from ._base.average import AVG
from ._base.installation import get_include

__version__ = "0.1.0"
__all__ = [
    "AVG",
    "Comm",
    "Error",
    "MismatchError",
    "PeerLostError",
    "TimeoutError",
    "empty",
    "get_include",
    "install",
    "shared_arrays",
    "zeros",
]

if TYPE_CHECKING:
    from ._api.arrays import empty, shared_arrays, zeros
    from ._api.comm import Comm
    from ._base.errors import Error, MismatchError, PeerLostError, TimeoutError
else:

    def __getattr__(name: str) -> object:
        # Importing mpi4py's MPI starts MPI, so that waits until a name is used.
        if name not in __all__:
            raise AttributeError(f"module 'sdmacoll' has no attribute {name!r}")
        from ._base.installation import check_installation

        check_installation()
        from ._api import arrays, comm
        from ._base import errors

        for module in (errors, arrays, comm):
            globals().update({key: value for key, value in vars(module).items() if key in __all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

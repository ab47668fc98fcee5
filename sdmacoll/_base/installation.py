"""Finds the installed files, and explains an incomplete installation."""

import importlib
import importlib.util
import sys
from contextlib import nullcontext
from pathlib import Path

from .launchers import hiding_launcher, is_torchrun_worker


def native_sources() -> Path:
    """The folder that holds `include` and `kernels`: inside a wheel, beside a checkout."""
    package = Path(__file__).resolve().parents[1]
    shipped = package / "_csrc"
    return shipped if shipped.is_dir() else package.parent / "csrc"


def get_include() -> str:
    """Return the folder that holds sdmacoll/*.h, for a compiler's -I option."""
    return str(native_sources() / "include")


def check_installation(alone: bool = False) -> None:
    """Start MPI, or raise ImportError if it or the compiled core is missing. A process that is
    `alone` has an MPI job of its own, whatever started its parent."""
    if importlib.util.find_spec("sdmacoll._core.dispatch.calls") is None:
        checkout = Path(__file__).parents[2]
        raise ImportError(
            f"sdmacoll's compiled core is not built in {checkout} for this Python. Run "
            f"`scripts/demo` there, which builds it into .venv, or `{sys.executable} -m pip "
            f'install -e "{checkout}[mpich]"`. If sdmacoll is installed already, leave that '
            "directory: it hides the installed package."
        )
    try:
        with hiding_launcher() if alone or is_torchrun_worker() else nullcontext():
            importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"sdmacoll needs mpi4py and an MPI library ({str(error).splitlines()[0]}). On a "
            f"cluster, load its MPI module. Elsewhere, run `{sys.executable} -m pip install "
            "mpi4py mpich`."
        ) from None


def check_torch() -> None:
    remedy = f'run `{sys.executable} -m pip install "torch>=2.11"`'
    if importlib.util.find_spec("torch") is None:
        raise ImportError(f"sdmacoll.torch needs PyTorch; {remedy}")
    torch = importlib.import_module("torch")
    if torch.__version__ < (2, 11) or not torch.distributed.is_available():
        raise ImportError(
            f"sdmacoll.torch needs PyTorch 2.11 or later with torch.distributed, but this is "
            f"{torch.__version__}; {remedy}"
        )

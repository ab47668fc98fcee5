"""UCX's options in the environment: UCX_* for the process, and SDMACOLL_UCX_* for us alone."""

import os
from collections.abc import Mapping

OWN_PREFIX = "SDMACOLL_UCX_"


def own_options() -> dict[str, str]:
    return {
        name.removeprefix(OWN_PREFIX): value
        for name, value in os.environ.items()
        if name.startswith(OWN_PREFIX) and value
    }


def unless_in_environment(options: Mapping[str, str]) -> dict[str, str]:
    """The same options, with the value of any variable that is set."""
    return {
        name: os.environ.get(OWN_PREFIX + name) or os.environ.get(f"UCX_{name}") or value
        for name, value in options.items()
    }

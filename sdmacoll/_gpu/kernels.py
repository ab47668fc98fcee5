"""Compiles and loads the shipped kernels, once for each device."""

import threading
from collections.abc import Mapping
from types import MappingProxyType

from .._base import settings
from . import program
from .cache import cached
from .compiler import Compiler, find_compiler
from .discovery import load, on_device

_lock = threading.Lock()
_loaded: dict[int, Mapping[str, int]] = {}
_images: list[bytes] = []  # HIP may go on reading an image after it has loaded it


def kernels(device: int) -> Mapping[str, int]:
    """Every kernel's function handle, by name.

    All are loaded by the first call, since loading one later would wait for those that spin.
    """
    runtime = load()
    with _lock:
        if device not in _loaded:
            compiler = find_compiler(runtime.vendor, runtime.library, runtime.version)
            source = program.source()
            _images.append(image(compiler, source, runtime.architecture(device)))
            with on_device(runtime, device):
                module = runtime.module_load(_images[-1])
                names = program.kernel_names(source)
                functions = {name: runtime.module_function(module, name) for name in names}
            _loaded[device] = MappingProxyType(functions)
        return _loaded[device]


def are_loaded(device: int) -> bool:
    return device in _loaded


def image(compiler: Compiler, source: str, architecture: str) -> bytes:
    key = "\0".join([compiler.identity(), *compiler.options(architecture), source])
    return cached(
        settings.CACHE.get(), key.encode(), lambda: compiler.compile(source, architecture)
    )

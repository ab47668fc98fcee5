"""hiprtc and nvrtc, whose interfaces differ in little but their prefix."""

import ctypes
import os
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from . import libraries, remedies
from .errors import CompileError

_PREFIX = {"amd": "hiprtc", "nvidia": "nvrtc"}
_OUTPUT = {"amd": "Code", "nvidia": "CUBIN"}  # not PTX, which an older driver would refuse
_LOG_CHARACTERS = 2000


def signatures(vendor: str) -> dict[str, list[Any]]:
    """The parameters of each function that we call. All return an int."""
    strings = POINTER(c_char_p)
    calls: dict[str, list[Any]] = {
        "Version": [POINTER(c_int), POINTER(c_int)],
        "CreateProgram": [POINTER(c_void_p), c_char_p, c_char_p, c_int, strings, strings],
        "CompileProgram": [c_void_p, c_int, strings],
        "DestroyProgram": [POINTER(c_void_p)],
    }
    for part in ("ProgramLog", _OUTPUT[vendor]):
        calls[f"Get{part}Size"] = [c_void_p, POINTER(c_size_t)]
        calls[f"Get{part}"] = [c_void_p, c_char_p]
    return {_PREFIX[vendor] + name: parameters for name, parameters in calls.items()}


class Compiler:
    def __init__(self, vendor: str, library: str) -> None:
        self.vendor = vendor
        self.library = library
        self._functions = ctypes.CDLL(library)
        for name, parameters in signatures(vendor).items():
            if not hasattr(self._functions, name):
                raise OSError(f"{library} lacks {name}, so it is too old")
            getattr(self._functions, name).argtypes = parameters
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        self.version = (major.value, minor.value)
        if vendor == "nvidia" and "/" in library:
            # nvrtc opens this by name, and a wheel's folder is not on the search path.
            builtins = f"libnvrtc-builtins.so.{major.value}.{minor.value}"
            with suppress(OSError):
                ctypes.CDLL(str(Path(library).with_name(builtins)))

    def identity(self) -> str:
        """Differs between releases. hiprtc's own version number does not, so the files count."""
        paths = libraries.mapped(f"lib{_PREFIX[self.vendor]}")
        files = sorted((os.path.basename(path), os.path.getsize(path)) for path in paths)
        return f"{self.vendor} {self.version} {files}"

    def options(self, architecture: str) -> list[str]:
        if self.vendor == "amd":
            return [f"--offload-arch={architecture}", "-std=c++17", "-O2"]
        return [f"--gpu-architecture={architecture}", "--std=c++17"]

    def compile(self, source: str, architecture: str) -> bytes:
        options = [option.encode() for option in self.options(architecture)]
        program = c_void_p()
        self._call("CreateProgram", byref(program), source.encode(), b"sdmacoll.cu", 0, None, None)
        try:
            try:
                array = (c_char_p * len(options))(*options)
                self._call("CompileProgram", program, len(options), array)
            except CompileError as error:
                log = self._fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
                raise CompileError(
                    f"cannot compile the kernels for {architecture}: {error}. "
                    f"{remedies.COMPILER[self.vendor]}\n{log[:_LOG_CHARACTERS]}"
                ) from None
            return self._fetch(_OUTPUT[self.vendor], program)
        finally:
            self._call("DestroyProgram", byref(program))

    def _fetch(self, part: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._call(f"Get{part}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        if size.value:
            self._call(f"Get{part}", program, buffer)
        return buffer.raw[: size.value]

    def _call(self, name: str, *arguments: object) -> None:
        name = _PREFIX[self.vendor] + name
        if code := getattr(self._functions, name)(*arguments):
            raise CompileError(f"{name} of {self.library} gave error {code}")


def find_compiler(vendor: str, runtime_library: str, runtime_version: tuple[int, int]) -> Compiler:
    failures = []
    for name in libraries.hiprtc(runtime_library) if vendor == "amd" else libraries.nvrtc():
        try:
            compiler = Compiler(vendor, name)
        except OSError as error:
            failures.append(str(error))
            continue
        if vendor == "amd" or compiler.version[0] <= runtime_version[0]:
            return compiler
        failures.insert(
            0, f"{name} is for CUDA {compiler.version[0]}, the driver for {runtime_version[0]}"
        )
    raise CompileError(f"no kernel compiler is usable: {failures[0]}. {remedies.COMPILER[vendor]}")

"""Builds the Cython core. It needs a C++17 compiler, and neither MPI nor a GPU toolkit."""

import copy
import functools
import gc
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.modified import newer_group

NETWORK = ["csrc/host/net_worker.cpp", "csrc/host/net_region.cpp"]
CPP_SOURCES = {
    "sdmacoll._core.gpu.net_proxy": ["csrc/host/net_proxy.cpp", "csrc/host/decoder.cpp", *NETWORK],
    "sdmacoll._transport.net.networks": [
        *NETWORK,
        "csrc/host/net_mpi.cpp",
        "csrc/host/net_ucx.cpp",
    ],
    "sdmacoll._transport.net.transport": NETWORK,
    "sdmacoll._transport.shm.copy": ["csrc/host/copy.cpp"],
    "sdmacoll._transport.shm.reduce": [
        "csrc/host/reduce.cpp",
        "csrc/host/reduce_avx2.cpp",
        "csrc/host/reduce_avx512.cpp",
    ],
    "sdmacoll._transport.sdma.transport": [
        "csrc/host/decoder.cpp",
        "csrc/host/software_engine.cpp",
    ],
}
# It overrides Python's own level, but not the user's.
LEVEL = [] if "-O" in os.environ.get("CXXFLAGS", "") else ["-O2"]
FLAGS = [
    "-std=c++17",
    *LEVEL,
    "-g0",
    "-fno-plt",
    "-pthread",
    "-ffp-contract=off",  # a fused multiply-add would round differently from one CPU to the next
    "-Wno-all",  # Python's -Wall takes time, and reports the habits of generated code
    "-Wno-sign-compare",
]
# Cython marks what runs once, at import. It is a sixth of the code, and not worth optimising.
RUN_ONCE = ("CYTHON_SMALL_CODE", "__attribute__((cold,optimize(0)))")
# Before NumPy 2.3, the default target lacks memory handlers.
NUMPY_API = [
    ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
    ("NPY_TARGET_VERSION", "NPY_1_23_API_VERSION"),
]
HEADER_FOLDERS = ["csrc/include", "csrc/host"]
# Parsing these is half the cost of compiling a typical module, so they are precompiled.
COMMON_HEADERS = """Python.h algorithm atomic cmath deque ios list map memory mutex string thread
    unordered_map unordered_set vector"""
FEWEST_TO_PRECOMPILE_FOR = 4
# Cython generates this module, with the helpers that each of the others would have a copy of.
SHARED_UTILITY = Path("sdmacoll/_base/cython_utility.cpp")
DIRECTIVES = {
    "language_level": 3,
    "auto_pickle": False,
    "binding": False,  # plain C methods, which the interpreter calls fastest
    "cdivision": True,
    "embedsignature": True,
    "embedsignature.format": "clinic",
}


def check_build_tools() -> None:
    compiler = (os.environ.get("CXX") or sysconfig.get_config_var("CXX")).split()[0]
    if not shutil.which(compiler):
        lacking, debian, red_hat = f"a C++17 compiler, and {compiler} is missing", "g++", "gcc-c++"
    elif not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file():
        lacking, debian, red_hat = "Python's headers", "python3-dev", "python3-devel"
    else:
        return
    sys.exit(
        f"Building sdmacoll needs {lacking}: run `apt-get install {debian}` or "
        f"`dnf install {red_hat}`, or install a wheel."
    )


def module_of(source: Path) -> str:
    return ".".join(source.with_suffix("").parts)


def extension(source: Path) -> Extension:
    return Extension(
        module_of(source),
        [str(source), *CPP_SOURCES.get(module_of(source), [])],
        language="c++" if source.suffix == ".pyx" else None,  # Cython refuses one for its module
        include_dirs=[*HEADER_FOLDERS, numpy.get_include()],
        define_macros=[*NUMPY_API, RUN_ONCE],
        extra_compile_args=[*FLAGS],
        extra_link_args=["-pthread", "-ldl"],
    )


@functools.cache
def headers_of(source: Path) -> set[Path]:
    """Ours that it includes, directly or not."""
    names = re.findall(r'#\s*include ["<]([\w/]+\.h)', source.read_text("utf-8"))
    places = (Path(folder, name) for name in names for folder in [source.parent, *HEADER_FOLDERS])
    direct = {place for place in places if place.parts[0] == "csrc" and place.is_file()}
    return direct.union(*map(headers_of, direct))


class BuildWithKernelSources(build_py):
    """Kernels are compiled on the user's machine, so their sources go into the wheel."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            shipped = Path(self.build_lib, "sdmacoll", "_csrc")
            shutil.rmtree(shipped, ignore_errors=True)  # a stale kernel would be compiled too
            for folder in ("include", "kernels"):
                shutil.copytree(Path("csrc", folder), shipped / folder)


class BuildQuickly(build_ext):
    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        self.generate_cpp()
        for ext in self.extensions:
            headers = set().union(*(headers_of(Path(source)) for source in ext.sources))
            ext.depends = sorted(map(str, headers))
        # So that no core is left alone with a long one at the end.
        self.extensions.sort(key=lambda ext: -len(ext.sources))
        due = list(filter(self.is_due, self.extensions))
        if len(due) >= FEWEST_TO_PRECOMPILE_FOR and (header := self.precompile()):
            for ext in due:
                ext.extra_compile_args += ["-include", str(header)]
        super().build_extensions()

    def generate_cpp(self) -> None:
        """Only a build needs it, so an sdist or the metadata takes no time."""
        gc.set_threshold(200_000)  # or Cython spends a fifth of its time walking its syntax trees
        generated = cythonize(
            self.extensions,
            build_dir="build/cython",
            nthreads=os.cpu_count() if multiprocessing.get_start_method() == "fork" else 0,
            shared_utility_qualified_name=module_of(SHARED_UTILITY),
            compiler_directives=DIRECTIVES,
        )
        sources = {ext.name: ext.sources for ext in generated}
        for ext in self.extensions:
            ext.sources = sources[ext.name]

    def is_due(self, ext: Extension) -> bool:
        return self.force or newer_group(ext.sources + ext.depends, self.get_ext_fullpath(ext.name))

    def precompile(self) -> Path | None:
        compiler = self.compiler.compiler_so_cxx
        if any("ccache" in word for word in compiler):  # it would then cache nothing
            return None
        header = Path(self.build_temp, "common.h")
        header.parent.mkdir(parents=True, exist_ok=True)
        includes = "".join(f"#include <{name}>\n" for name in COMMON_HEADERS.split())
        header.write_text(f"#define PY_SSIZE_T_CLEAN\n{includes}")
        folders = [f"-I{folder}" for folder in self.include_dirs]
        command = [*compiler, *folders, *FLAGS, "-x", "c++-header", header, "-o", f"{header}.gch"]
        try:
            subprocess.run(command, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):  # the build itself will say what is wrong
            return None
        return header

    def build_extension(self, ext: Extension) -> None:
        """Extensions that share a C++ source must not write its object file at the same time."""
        private = copy.copy(self)
        private.build_temp = os.path.join(self.build_temp, ext.name)
        build_ext.build_extension(private, ext)


check_build_tools()
setup(
    cmdclass={"build_py": BuildWithKernelSources, "build_ext": BuildQuickly},
    ext_modules=list(map(extension, [SHARED_UTILITY, *sorted(Path("sdmacoll").rglob("*.pyx"))])),
)

"""Builds the Cython core. It needs a C++17 compiler, and neither MPI nor a GPU toolkit."""

import copy
import multiprocessing
import os
import shutil
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

NETWORK = ["csrc/host/wire.cpp", "csrc/host/zone.cpp"]
CPP_SOURCES = {
    "sdmacoll._core.gpu.bridge": ["csrc/host/bridge.cpp", "csrc/host/decoder.cpp", *NETWORK],
    "sdmacoll._gpu.proxy_thread": ["csrc/host/decoder.cpp", "csrc/host/proxy_engine.cpp"],
    "sdmacoll._transport.ucx.transport": NETWORK,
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
# A fused multiply-add would round differently from one CPU to the next.
EXTRA_FLAGS = {"sdmacoll._transport.shm.reduce": ["-ffp-contract=off"]}
# It overrides Python's own level, but not the user's.
LEVEL = [] if "-O" in os.environ.get("CXXFLAGS", "") else ["-O2"]
FLAGS = ["-std=c++17", *LEVEL, "-g0", "-fno-plt", "-pthread", "-Wno-unused"]


def extension(source: Path) -> Extension:
    name = ".".join(source.with_suffix("").parts)
    return Extension(
        name,
        [str(source), *CPP_SOURCES.get(name, [])],
        language="c++",
        include_dirs=["csrc/include", "csrc/host", numpy.get_include()],
        depends=sorted(map(str, Path("csrc").rglob("*.h"))),
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=[*FLAGS, *EXTRA_FLAGS.get(name, [])],
        extra_link_args=["-pthread", "-ldl"],
    )


class BuildWithKernelSources(build_py):
    """Kernels are compiled on the user's machine, so their sources go into the wheel."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            shipped = Path(self.build_lib, "sdmacoll", "_csrc")
            shutil.rmtree(shipped, ignore_errors=True)  # a stale kernel would be compiled too
            for folder in ("include", "kernels"):
                shutil.copytree(Path("csrc", folder), shipped / folder)


class BuildApart(build_ext):
    """Extensions that share a C++ source must not write its object file at the same time."""

    def build_extension(self, ext: Extension) -> None:
        private = copy.copy(self)
        private.build_temp = os.path.join(self.build_temp, ext.name)
        build_ext.build_extension(private, ext)


setup(
    cmdclass={"build_py": BuildWithKernelSources, "build_ext": BuildApart},
    ext_modules=cythonize(
        [extension(source) for source in sorted(Path("sdmacoll").rglob("*.pyx"))],
        build_dir="build/cython",
        nthreads=os.cpu_count() if multiprocessing.get_start_method() == "fork" else 0,
        compiler_directives={
            "language_level": 3,
            "auto_pickle": False,
            "binding": False,  # plain C methods, which the interpreter calls fastest
            "cdivision": True,
            "embedsignature": True,
            "embedsignature.format": "clinic",
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)

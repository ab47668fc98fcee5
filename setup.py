"""Builds the Cython core. It needs a C++17 compiler, and neither MPI nor a GPU toolkit."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

CPP_SOURCES = {
    "sdmacoll._transport.shm.copy": ["csrc/host/copy.cpp"],
    "sdmacoll._transport.sdma.transport": [
        "csrc/host/decoder.cpp",
        "csrc/host/software_engine.cpp",
    ],
}


def extension(source: Path) -> Extension:
    name = ".".join(source.with_suffix("").parts)
    return Extension(
        name,
        [str(source), *CPP_SOURCES.get(name, [])],
        language="c++",
        include_dirs=["csrc/include", "csrc/host", numpy.get_include()],
        depends=sorted(map(str, Path("csrc").rglob("*.h"))),
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=["-std=c++17", "-O2", "-g0", "-fno-plt", "-pthread", "-Wno-unused"],
        extra_link_args=["-pthread"],
    )


setup(
    ext_modules=cythonize(
        [extension(source) for source in sorted(Path("sdmacoll").rglob("*.pyx"))],
        build_dir="build/cython",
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

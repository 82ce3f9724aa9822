"""Builds the C extension; everything else is in pyproject.toml."""

from glob import glob

import numpy
from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "neuronpar._core",
            sources=sorted(glob("csrc/core/*.c") + glob("csrc/python/*.c")),
            depends=sorted(glob("csrc/core/*.h") + glob("csrc/python/*.h")),
            include_dirs=["csrc", numpy.get_include()],
            define_macros=[
                ("Py_LIMITED_API", "0x030A0000"),
                ("_GNU_SOURCE", "1"),
                ("_FILE_OFFSET_BITS", "64"),
            ],
            # A fused multiply-add rounds once, so contraction would make results depend on the CPU.
            extra_compile_args=[
                "-std=c11",
                "-O3",
                "-g0",
                "-pthread",
                "-fvisibility=hidden",
                "-ffp-contract=off",
            ],
            extra_link_args=["-pthread"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)

"""Builds the compiled kernel. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

RECORDS = Path("daemon/walferry/records")

setup(
    ext_modules=[
        Extension(
            "walferry.records._kernel",
            sources=[str(RECORDS / "_kernel.pyx")],
            depends=sorted(str(part) for part in RECORDS.glob("kernel/*.pxi")),
            extra_compile_args=["-O2", "-g0", "-fpeel-loops"],
            # Cython adds a traceback to each function, which makes the smallest look too large to inline.
            define_macros=[("CYTHON_INLINE", "inline __attribute__((always_inline))")],
        )
    ]
)

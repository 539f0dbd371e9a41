"""Fuzzes the kernel, built in a scratch folder with GCC's address and undefined-behaviour sanitizers."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"]


def build(scratch):
    package = scratch / "walferry"
    shutil.copytree(
        ROOT / "daemon/walferry", package, ignore=shutil.ignore_patterns("*.so", "*.c", "__pycache__")
    )
    kernel = package / "records/_kernel"
    subprocess.run([sys.executable, "-m", "cython", f"{kernel}.pyx"], check=True)
    headers = f"-I{sysconfig.get_path('include')}"
    library = f"{kernel}{sysconfig.get_config_var('EXT_SUFFIX')}"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Og", "-g1", *SANITIZERS, headers, f"{kernel}.c", "-o", library],
        check=True,
    )


def main():
    parser = argparse.ArgumentParser(prog="make fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cases", type=int, default=500_000, help="after the warm-up (default: %(default)s)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="walferry-fuzz-") as scratch:
        print("Building the kernel with sanitizers", flush=True)
        build(Path(scratch))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([scratch, str(ROOT)]),
            "PYTHONMALLOC": "malloc",  # Python's own allocator would hide overruns
            "LD_PRELOAD": subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip(),
            # The interpreter frees little at exit, so leaks are measured as growth instead.
            "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=16:malloc_context_size=5",
        }
        command = [sys.executable, "-m", "tests.fuzz.sanitized", str(arguments.seed), str(arguments.cases)]
        return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())

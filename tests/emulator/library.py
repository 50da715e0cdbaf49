"""Builds the native part of the emulator, once for each version of it and of torch, and loads it."""

import ctypes
import functools
import hashlib
import importlib.machinery
import os
import subprocess
from pathlib import Path

COMPILER = os.environ.get("CXX", "g++")
TORCH = Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent

_SOURCES = Path(__file__).parent / "native"
_BUILDS = Path(__file__).parents[2] / "build" / "emulator"


def build():
    from filelock import FileLock

    inputs = [*sorted(_SOURCES.iterdir()), TORCH / "version.py"]
    digest = hashlib.sha256(b"".join([bytes(TORCH), *(file.read_bytes() for file in inputs)])).hexdigest()[:16]
    library, partial = _BUILDS / f"{digest}.so", _BUILDS / f"{digest}.partial"
    _BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(_BUILDS / "lock"):
        if not library.exists():
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", TORCH / "include"]
            links = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([COMPILER, *flags, _SOURCES / "emulator.cpp", *links, "-o", partial], check=True)
            partial.rename(library)
    return library


@functools.cache
def load():
    native = ctypes.CDLL(str(build()))
    native.emulator_allocated.restype = native.emulator_peak.restype = ctypes.c_int64
    native.emulator_configure.argtypes = [ctypes.c_int, ctypes.c_int64]
    native.emulator_resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    native.emulator_set_default_generator.argtypes = [ctypes.c_int, ctypes.c_void_p]
    return native

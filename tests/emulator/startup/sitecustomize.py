"""Turns the emulator on when this process imports torch. Python runs this file as it starts, in place of any other."""

import importlib.machinery
import os
import sys
from contextlib import contextmanager


@contextmanager
def _adding_the_device():
    from tests.emulator import library

    library.load()  # torch looks up its CUDA hooks once, as it is imported
    yield
    from tests.emulator import torch_cuda

    torch_cuda.install()


@contextmanager
def _keeping_portable_kernels():
    """With a GPU bitsandbytes would load its CUDA library. It would also compile its portable kernels, in vain."""
    from unittest import mock

    with mock.patch("torch.cuda.is_available", lambda: False), mock.patch("torch.compile", lambda kernel, **_: kernel):
        yield


_AROUND_IMPORT = {"torch": _adding_the_device, "bitsandbytes": _keeping_portable_kernels}


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in _AROUND_IMPORT or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_emulated(module):
            with _AROUND_IMPORT[name]():
                execute(module)

        spec.loader.exec_module = execute_emulated
        return spec


if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    sys.meta_path.insert(0, _Finder)

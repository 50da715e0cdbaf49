"""Runs a test that is marked `gpu` in a second pytest process, which has emulated GPUs.

The emulator must be loaded before torch, and would then turn every other test of its process into one on a GPU.
"""

import contextlib
import functools
import multiprocessing
import os

import pytest

from distrain.runtime.environment import variables_set
from tests import emulator

_GPUS = 2


class EmulatedTest(pytest.Item):
    """Stands for a test in this process, and takes on its outcome in the other."""

    @classmethod
    def in_place_of(cls, test):
        item = cls.from_parent(test.parent, name=test.name)
        item.reportinfo = test.reportinfo
        item.own_markers.extend(test.own_markers)
        return item

    def runtest(self):
        process, connection = _started()
        try:
            connection.send(os.fspath(self.config.rootpath / self.nodeid))
            outcome, text = connection.recv()
        except BaseException:  # it died, or its time is up
            process.kill()
            _started.cache_clear()
            raise
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)


@functools.cache
def _started():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=[theirs])
    with variables_set(emulator.environment(_GPUS)):
        process.start()
    return process, ours


def stop():
    if _started.cache_info().currsize:
        process, connection = _started()
        connection.close()
        process.join()


def _serve(connection):
    os.environ.pop("PYTEST_ADDOPTS", None)  # those options are for the process that reports
    with contextlib.suppress(EOFError):
        while True:
            connection.send(_run(connection.recv()))


class _Recorder:
    def __init__(self):
        self.reports = []

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    pytest_collectreport = pytest_runtest_logreport


def _run(test):
    recorder = _Recorder()
    quietly = ["-p", "no:terminal", "-p", "no:cacheprovider", "-o", "addopts=", "--import-mode=importlib"]
    status = pytest.main([test, *quietly], plugins=[recorder])
    for report in recorder.reports:
        if report.failed:
            return "failed", "\n".join([report.longreprtext, report.capstdout, report.capstderr])
        if report.skipped:
            return "skipped", report.longrepr[2].removeprefix("Skipped: ")
    return ("passed", "") if status == pytest.ExitCode.OK else ("failed", f"pytest ended with {status!r}")

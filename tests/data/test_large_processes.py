"""A process that is too large to fork still tokenizes, and training does not make one so large."""

import ctypes
import errno
import mmap
import multiprocessing
import os
import platform

import psutil
import pytest
import torch

from distrain.cli import main
from tests.support.ranks import Ranks
from tests.support.runs import Trial

pytestmark = pytest.mark.slow
MANY = [{"prompt": f"Question {number} " * 20, "completion": "the answer"} for number in range(2000)]


def rows_beside_an_untouched_heap(bench, name):
    """Neighbouring mappings merge into one, which Linux by default refuses to fork if it is larger than memory."""
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    heap = [mmap.mmap(-1, memory // 4 // 2**21 * 2**21, flags=mmap.MAP_PRIVATE) for _ in range(6)]
    try:
        return bench.rows(name, workers=2)
    finally:
        for part in heap:
            part.close()


def test_a_process_that_is_larger_than_memory_tokenizes(bench):
    name = bench.write("a.jsonl", MANY)
    assert rows_beside_an_untouched_heap(bench, name) == bench.rows(name, cache_dir="elsewhere")


def test_no_worker_is_left_when_only_some_could_start(bench, monkeypatch):
    fork, calls, children = os.fork, [], multiprocessing.active_children()

    def fork_once():
        calls.append(None)
        if len(calls) > 1:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        return fork()

    monkeypatch.setattr(os, "fork", fork_once)
    name = bench.write("a.jsonl", MANY)
    assert bench.rows(name, workers=3) == bench.rows(name, cache_dir="elsewhere")
    assert len(calls) == 2 and set(multiprocessing.active_children()) <= set(children)


def is_on_the_heap(size):
    sbrk = ctypes.CDLL(None).sbrk
    sbrk.restype, tensor = ctypes.c_void_p, torch.empty(size, dtype=torch.uint8)
    return tensor.data_ptr() < sbrk(0)


def note_the_heap(_):
    return {"on_the_heap": is_on_the_heap(512 << 20)}


def heap_after_training(words):
    return [main(words), is_on_the_heap(900 << 20)]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_large_tensors_go_on_the_heap_during_steps_only(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), callbacks=[f"{__file__}:note_the_heap"])
    assert Ranks(1, heap_after_training, trial.words(), env={"CUDA_VISIBLE_DEVICES": ""}).results() == [[0, False]]
    assert any(line.get("on_the_heap") for line in trial.lines())

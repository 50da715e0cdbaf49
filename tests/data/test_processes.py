"""Workers and ranks: they share the work, and nobody waits for one that has failed or died."""

import multiprocessing
import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest

from distrain import UserError
from distrain.data import prepare_corpus, workers
from distrain.data.encode.encoder import RecordEncoder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]

DEADLINE = 40
FORK = multiprocessing.get_context("fork")
MANY = [{"prompt": f"Question {number} " * 20, "completion": "the answer"} for number in range(2000)]


def wait_for(condition):
    end = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


@pytest.fixture
def start_rank(bench):
    """Starts a rank that calls `on_batch(file name)` before each batch. Gives its process, and a way to its result."""
    started = []

    def work(train, rank, on_batch, keys, results):
        encode = RecordEncoder.encode

        def watched(self, batch, names):
            on_batch(batch[0][1].path.name)
            return encode(self, batch, names)

        RecordEncoder.encode = watched
        try:
            results.put(bench.rows_of(prepare_corpus(bench.recipe(train, **keys), bench.limits(), rank=rank, ranks=2)))
        except Exception as error:
            results.put(f"{type(error).__name__}: {error}")

    def start(train, rank, on_batch, **keys):
        results = FORK.Queue()
        started.append(FORK.Process(target=work, args=(train, rank, on_batch, keys, results)))
        started[-1].start()
        return started[-1], lambda: results.get(timeout=DEADLINE)

    yield start
    for process in started:
        process.kill()
        process.join()


def test_workers_give_the_same_rows_and_the_first_mistake(bench):
    name = bench.write("a.jsonl", MANY)
    assert bench.rows(name, workers=2) == bench.rows(name, workers=1, cache_dir="elsewhere")
    bench.write(name, Path(name).read_text() + '{"prompt": 1.5, "completion": ""}\n' + Path(name).read_text() + "{")
    with pytest.raises(UserError, match="line 2001: field 'prompt'"):
        bench.corpus(name, workers=2)


def test_slow_ranks_share_the_files_and_tokenize_each_once(bench, start_rank):
    for name in "ab":
        bench.write(f"d/{name}.txt", f"File {name}")

    def until_both_are_busy(name):
        Path(f"{name}.{os.getpid()}.busy").touch()
        wait_for(lambda: len(list(Path().glob("*.busy"))) >= 2)

    ranks = [start_rank("d", rank, until_both_are_busy) for rank in range(2)]
    assert [result() for _, result in ranks] == [bench.rows("d", cache_dir="elsewhere")] * 2
    assert sorted(path.name[0] for path in Path().glob("*.busy")) == ["a", "b"]


@pytest.mark.parametrize(("failure", "told"), [(UserError, "UserError: broken"), (MemoryError, "RunError: .*rank 0")])
def test_a_failure_ends_a_rank_that_is_busy_with_another_file(bench, start_rank, failure, told):
    bench.write("d/a.txt", "Short")
    bench.write("d/b.txt", "word " * 1_000_000)  # at a few seconds a batch, this would outlast the deadline

    def fail_on_a(name):
        Path(f"{name}.busy").touch()
        if name == "a.txt":
            wait_for(Path("b.txt.busy").exists)
            raise failure("broken")
        time.sleep(1.5)

    _, first = start_rank("d", 0, fail_on_a)
    wait_for(Path("a.txt.busy").exists)
    _, second = start_rank("d", 1, fail_on_a)
    assert first() == f"{failure.__name__}: broken"
    assert re.match(told, second())


def test_an_earlier_starts_failure_is_forgotten(bench, start_rank):
    def fail(_):
        raise OSError("passing trouble")

    name = bench.write("a.txt", "Some text")
    assert "passing trouble" in start_rank(name, 0, fail)[1]()
    assert start_rank(name, 0, print)[1]() == bench.rows(name)


def test_a_killed_ranks_file_is_taken_over_and_its_workers_end(bench, start_rank):
    def hang_in_a_worker(_):
        if multiprocessing.parent_process().pid != test_pid:
            Path("busy").touch()
            time.sleep(DEADLINE)

    test_pid, name = os.getpid(), bench.write("a.jsonl", MANY)
    victim, _ = start_rank(name, 0, hang_in_a_worker, workers=2)
    wait_for(Path("busy").exists)
    workers = psutil.Process(victim.pid).children()
    _, survivor = start_rank(name, 1, len)
    os.kill(victim.pid, signal.SIGKILL)
    assert len(survivor()) == len(MANY)
    assert len(workers) == 2
    wait_for(lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers))
    assert not list(Path("cache/partial").iterdir())


@pytest.mark.parametrize(
    ("own", "launcher", "quota", "expected"),
    [(64, 64, "max 100000", 8), (8, 64, "max 100000", 8), (16, 16, "max 100000", 2), (64, 64, "1600000 100000", 2)],
)
def test_eight_ranks_share_the_cores_that_they_may_use(tmp_path, monkeypatch, own, launcher, quota, expected):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(workers, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(launcher if pid else own)))
    assert workers.usable_cores(8) == expected

"""Kills ranks at random moments, again and again, and checks that each run still ends bit-equal to an unbroken one.

    python -m benchmarks.soak [--kills 200] [--seed 0] [ENGINE ...]

Two ranks train a tiny MoE model, save at every step with `checkpoint.keep=1`, and mirror to an S3 server on loopback.
So most kills land in a save, a pruning or an upload. Each SIGKILL goes to one rank or to both, and one in four also
takes the run's folder. After each, neither the folder nor the mirror may have gone back a step.
"""

import argparse
import json
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import xxhash

from tests.support import s3, tiny
from tests.support.runs import Trial, assert_same_run

ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
KEYS = {"checkpoint__every": 1, "checkpoint__keep": 1, "train__eval_every": 3, "train__global_batch_size": 3}
KEYS |= {"train__steps": 1_000_000, "data__shuffle": True}
DEADLINE = 900  # for a machine that is busy with other work


class Soak:
    """One engine's run, with what it must not lose."""

    def __init__(self, trial: Trial, bucket: s3.Bucket, draw: random.Random) -> None:
        self.trial, self.bucket, self.draw = trial, bucket, draw
        self.saved = self.copied = 0
        self.run_id: str | None = None
        self.seconds_to_start = 1.0
        self.counts: Counter[str] = Counter()

    def kill_once(self) -> None:
        began, started = time.monotonic(), self.trial.start(2)
        if self.draw.random() < 0.2:  # while it starts, or fetches the copy
            time.sleep(self.draw.uniform(0, self.seconds_to_start))
        else:
            started.wait_until(lambda: time.sleep(0.02) or "tokens/s" in started.output, DEADLINE)
            self.seconds_to_start = time.monotonic() - began
            time.sleep(self.draw.uniform(0, self.seconds_to_start / 2))
            resumed = started.output.partition("resuming from ")[2].partition("\n")[0].rpartition("step-")[2]
            assert int(resumed or 0) >= max(self.saved, self.copied), f"it went back:\n{started.output}"
        assert all(process.is_alive() for process in started.processes), started.output
        assert "warning" not in started.output, started.output
        started.signal(signal.SIGKILL, self.draw.choice([[0], [1], [0, 1]]))
        time.sleep(0.1)  # a survivor may go on with its part of a save; then it is ended, as a launcher would end it
        started.kill()
        self.counts["kills"] += 1
        self.check_folder()
        self.check_copy()
        if self.draw.random() < 0.25:
            shutil.rmtree(self.trial.out, ignore_errors=True)
            self.saved = 0
            self.counts["with the folder lost"] += 1

    def check_folder(self) -> None:
        newest = max(self.trial.checkpoints(), default=0)
        assert newest >= self.saved, "a checkpoint was lost"
        self.saved = newest
        self.counts["in a save, pruning or fetch"] += any(self.trial.out.glob("checkpoints/.unfinished-*"))

    def check_copy(self) -> None:
        whole = self.bucket.steps("run")
        assert max(whole, default=0) >= self.copied, "the mirror lost a checkpoint"
        begun = {key.split("/")[2] for key in self.bucket.keys("run/checkpoints/")}
        self.counts["in an upload or a pruning of the mirror"] += len(begun) > len(whole)
        if whole:
            self.copied, folder = whole[-1], f"run/checkpoints/step-{whole[-1]}"
            manifest = json.loads(self.bucket.get(f"{folder}/manifest.json"))
            found = {name: xxhash.xxh3_64_hexdigest(self.bucket.get(f"{folder}/{name}")) for name in manifest["files"]}
            assert found == manifest["files"], "the mirror's newest checkpoint is not whole"
            assert self.run_id in (None, manifest["run_id"]), "the run began again"
            self.run_id = manifest["run_id"]


def soak(engine: str, kills: int, seed: int, server: s3.S3, scratch: Path) -> str:
    keys, bucket = KEYS | {"layout__engine": engine}, server.new_bucket()
    model = tiny.save_model(scratch / "model", "qwen2_moe", num_hidden_layers=1)
    killed = Trial(scratch / f"{engine}-killed", model, **keys, checkpoint__mirror=bucket.url)
    run = Soak(killed, bucket, random.Random(f"{engine} {seed}"))
    for _ in range(kills):
        run.kill_once()
    last = max(run.saved, run.copied) + 3
    unbroken = Trial(scratch / f"{engine}-unbroken", model, **keys, train__stop_at_step=last)
    unbroken.start(2, checkpoint__every=None).results(DEADLINE)
    killed.start(2, train__stop_at_step=last).results(DEADLINE)
    assert_same_run(killed, unbroken, exactly=True)
    run.check_copy()
    assert run.copied == last and bucket.get("run/metrics.jsonl") == (killed.out / "metrics.jsonl").read_bytes()
    return f"{engine}: bit-equal at step {last} after " + ", ".join(f"{n} {what}" for what, n in run.counts.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", metavar="ENGINE", default=ENGINES)
    parser.add_argument("--kills", type=int, default=200, help="for each engine")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, s3.S3() as server:
        os.environ.update(server.environment, XDG_CACHE_HOME=scratch)
        for engine in args.engines:
            print(soak(engine, args.kills, args.seed, server, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()

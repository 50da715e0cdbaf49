"""Kills ranks at random moments, again and again, and checks that each run still ends bit-equal to an unbroken one.

    python -m benchmarks.soak [--kills 50] [ENGINE ...]

Two ranks train a tiny MoE model and save at every step with `checkpoint.keep=1`, so most kills land in a save or a
pruning. Each SIGKILL goes to one rank or to both.
"""

import argparse
import random
import signal
import tempfile
import time
from pathlib import Path

from tests.support import tiny
from tests.support.runs import Trial, assert_same_run

ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
KEYS = {"checkpoint__every": 1, "checkpoint__keep": 1, "train__eval_every": 3, "train__global_batch_size": 3}


def kill_once(trial: Trial, draw: random.Random) -> bool:
    """Returns whether the kill met a save or a pruning half done."""
    ranks = trial.start(2)
    if draw.random() < 0.1:
        time.sleep(draw.uniform(0, 1))  # while it starts
    else:
        ranks.wait_until(lambda: "tokens/s" in ranks.output)
        time.sleep(draw.uniform(0, 0.25))
    ranks.signal(signal.SIGKILL, draw.choice([[0], [1], [0, 1]]))
    time.sleep(0.1)  # a survivor may go on with its part of a save; then it is ended, as a launcher would end it
    ranks.kill()
    return any(trial.out.glob("checkpoints/.unfinished-*"))


def soak(engine: str, kills: int, scratch: Path) -> str:
    keys = KEYS | {"layout__engine": engine, "train__steps": 1_000_000, "data__shuffle": True}
    model, draw = tiny.save_model(scratch / "model", "qwen2_moe", num_hidden_layers=1), random.Random(0)
    killed, half_done, saved = Trial(scratch / f"{engine}-killed", model, **keys), 0, 0
    for _ in range(kills):
        half_done += kill_once(killed, draw)
        newest = max(killed.checkpoints(), default=0)
        assert newest >= saved, "a checkpoint was lost"
        saved = newest
    last = {"train__stop_at_step": saved + 3}
    unbroken = Trial(scratch / f"{engine}-unbroken", model, **keys).train(2, checkpoint__every=None, **last)
    assert_same_run(killed.train(2, **last), unbroken, exactly=True)
    return f"{engine}: bit-equal at step {saved + 3} after {kills} kills, {half_done} of them in a save or a pruning"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", metavar="ENGINE", default=ENGINES)
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for engine in args.engines:
            print(soak(engine, args.kills, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()

"""Sequence packing against the padded path, for small models with attention sinks and with gated-delta layers.

python -m benchmarks.packing [key=value ...]

Both train on the same rows of very unequal length, a step of each in turn. On a CPU it counts the process's CPU time.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from distrain import load_recipe
from distrain.checkpoint.format import Progress
from distrain.runtime.world import join
from distrain.training import setup
from distrain.training.loop import training_steps
from distrain.training.sources import CorpusSource
from tests.support import tiny

STEPS, ROWS_A_STEP, SHORTEST, LONGEST = 3, 16, 16, 1024
_SIZES = {"vocab_size": 2048, "hidden_size": 256, "num_hidden_layers": 4, "head_dim": 64, "num_key_value_heads": 2}
MODELS = {
    "gpt_oss": {"num_attention_heads": 6, "intermediate_size": 256, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_5_text": {"num_attention_heads": 4, "intermediate_size": 768}
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
}


def steps_of(kind: str, rows: Path, overrides: list[str]) -> Iterator[Any]:
    recipe = {
        "model": {"path": str(rows.parent / kind)},
        "data": {"train": str(rows), "cache_dir": str(rows.parent / "cache"), "max_length": LONGEST},
        "train": {"steps": STEPS + 1, "global_batch_size": ROWS_A_STEP},
    }
    job = setup.prepare(load_recipe(recipe, overrides), world := join(1))
    return training_steps(setup.build(job, setup.plan(job, world), world), CorpusSource(job), job.schedule, Progress())


def timed(steps: Iterator[Any]) -> tuple[float, float]:
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    started = clock()
    loss = next(steps).metrics["loss"]
    return clock() - started, loss


def main() -> None:
    lengths = np.exp(np.random.default_rng(0).uniform(*np.log([SHORTEST, LONGEST]), (STEPS + 1) * ROWS_A_STEP))
    with tempfile.TemporaryDirectory() as folder:
        rows = tiny.write_jsonl(Path(folder, "rows.jsonl"), tiny.make_rows(lengths.astype(int).tolist()))
        for kind, sizes in MODELS.items():
            torch.manual_seed(0)
            config = AutoConfig.for_model(kind, **_SIZES, **sizes)
            AutoModelForCausalLM.from_config(config).save_pretrained(Path(folder, kind))
            sides = [steps_of(kind, rows, [*sys.argv[1:], f"layout.kernels.batches={on}"]) for on in ("true", "false")]
            _, *pairs = ([timed(side) for side in sides] for _ in range(STEPS + 1))  # the first warms up
            packed, padded = (statistics.mean(seconds for seconds, _ in side) for side in zip(*pairs, strict=True))
            apart = max(abs(ours / theirs - 1) for (_, ours), (_, theirs) in pairs)
            print(f"{kind}: {packed:.2f} s a step packed, {padded:.2f} padded, {padded / packed:.2f}x", end="; ")
            print(f"losses within {apart:.0e}", flush=True)


if __name__ == "__main__":
    main()

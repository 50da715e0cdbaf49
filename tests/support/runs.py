"""Runs of distrain as a user makes them, and what they leave."""

import json

import pytest
import torch
from safetensors.torch import load_file

from distrain.cli import main
from tests.support import oracle, tiny
from tests.support.ranks import Ranks

RATE = 0.01
EPS = 1e-4  # with Adam's usual 1e-8, rounding decides the sign of a full-size step wherever a gradient is zero


def as_overrides(keys):
    return [f"{key.replace('__', '.')}={json.dumps(value, default=str)}" for key, value in keys.items()]


class Trial:
    """A recipe file in its own folder. Keywords are overrides, with `__` for the dot: `train__steps=3`."""

    def __init__(self, folder, model, rows=None, **keys):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.model, self.rows = folder, model, rows or tiny.make_rows()
        self.data = tiny.write_jsonl(folder / "rows.jsonl", self.rows)
        self.out, self.file, self.keys = folder / "run", folder / "recipe.json", keys
        recipe = {
            "output_dir": self.out,
            "model": {"path": model},
            "data": {"train": self.data, "eval": self.data, "shuffle": False},
            "train": {"global_batch_size": len(self.rows), "steps": 3, "precision": "fp32"},
            "optim": {"lr": RATE, "eps": EPS, "schedule": "constant"},
            "checkpoint": {"every_epoch": False},
        }
        self.file.write_text(json.dumps(recipe, default=str))

    def words(self, *flags, **keys):
        return [str(self.file), *flags, *as_overrides(self.keys | keys)]

    def start(self, ranks, *flags, env=None, **keys):
        return Ranks(ranks, main, self.words(*flags, **keys), env=env)

    def train(self, ranks=1, *flags, env=None, **keys):
        """One rank without an engine of its own runs in this process."""
        if ranks == 1 and not env and not any("engine" in key or "deepspeed" in key for key in self.keys | keys):
            assert main(self.words(*flags, **keys)) == 0
        else:
            started = self.start(ranks, *flags, env=env, **keys)
            started.results()
            self.output = started.output
        return self

    def refusal(self, capsys, *flags, **keys):
        capsys.readouterr()
        assert main(self.words(*flags, **keys)) == 2
        error = capsys.readouterr().err
        assert "Traceback" not in error
        return error

    def lines(self):
        path = self.out / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def steps(self):
        return [line for line in self.lines() if "loss" in line]

    def evaluations(self):
        return [line for line in self.lines() if "eval_loss" in line]

    def status(self):
        return json.loads((self.out / "status.json").read_text())

    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in (self.out / "checkpoints").glob("step-*"))

    def weights(self):
        (file,) = (self.out / "final").glob("*.safetensors")
        return load_file(file)

    def batches(self, size=None, steps=3):
        size = size or len(self.rows)
        return [[self.rows[(step * size + i) % len(self.rows)] for i in range(size)] for step in range(steps)]

    def manifest(self, step):
        return json.loads((self.out / "checkpoints" / f"step-{step}" / "manifest.json").read_text())

    def saved_state(self, step=None):
        """Every tensor of a checkpoint, put together by the format's description alone."""
        step = step or self.checkpoints()[-1]
        folder = self.out / "checkpoints" / f"step-{step}"
        shards = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
        return {
            key: torch.cat(
                [shards[file][key] for file, *_ in sorted(entry["pieces"], key=lambda piece: piece[1])]
            ).view(entry["shape"])
            for key, entry in self.manifest(step)["tensors"].items()
        }


def assert_like_oracle(trial, model, figures, tolerance=2e-4):
    """`model` is the oracle's after its training, which gave `figures`."""
    assert len(trial.steps()) == len(figures)
    for line, expected in zip(trial.steps(), figures, strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=tolerance)
    assert trial.evaluations()[-1]["eval_loss"] == pytest.approx(oracle.evaluate(model, trial.rows), rel=tolerance)
    assert trial.evaluations()[-1]["eval_tokens"] == oracle.targets_in(trial.rows)
    if (trial.out / "final" / "config.json").exists():
        result = oracle.load(trial.out / "final", type(model))
        torch.testing.assert_close(result.state_dict(), model.state_dict(), atol=tolerance, rtol=0)


def assert_same_run(found, expected, *, exactly):
    """The same steps, each once, and the same master weights and optimizer state at the end."""
    timed = ("step_time", "tokens_per_s", "peak_memory_gib", "mfu", "expert_load")
    assert len(found.lines()) == len(expected.lines())
    for pair in zip(found.lines(), expected.lines(), strict=True):
        ours, theirs = ({key: value for key, value in line.items() if key not in timed} for line in pair)
        assert ours == (theirs if exactly else pytest.approx(theirs, rel=2e-4, abs=1e-6))
    torch.testing.assert_close(found.saved_state(), expected.saved_state(), atol=0 if exactly else 2e-4, rtol=0)

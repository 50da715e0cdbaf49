"""The runs of distrain that a check of one architecture makes, through the public commands, and its verdicts."""

import contextlib
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from distrain.cli import main

TOLERANCE = 1e-3


class Verdict(Exception):
    """Ends a check early. Its arguments are the verdict and the reason."""


@contextlib.contextmanager
def stock(verdict: str, doing: str) -> Iterator[None]:
    """Turns an error into a verdict."""
    try:
        yield
    except Verdict:
        raise
    except Exception as error:
        raise Verdict(verdict, f"{doing}: {type(error).__name__}: {' '.join(str(error).split())[:400]}") from error


def require_close(what: str, found: float, expected: float) -> None:
    if not math.isclose(found, expected, rel_tol=TOLERANCE):
        raise Verdict("wrong", f"{what} is {found:.6f}, where stock code gives {expected:.6f}")


class Runs:
    """A recipe for one step on all the rows, at a learning rate of almost 0, into `folder`/full."""

    def __init__(self, folder: Path, rows: list[dict[str, Any]], model: dict[str, Any], **data: Any) -> None:
        self.folder, file = folder, folder / "rows.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        recipe = {
            "output_dir": str(folder / "full"),
            "model": model,
            "data": {"train": str(file), "eval": str(file), "cache_dir": str(folder / "cache"), "workers": 1} | data,
            "train": {"steps": 1, "global_batch_size": len(rows), "precision": "fp32"},
            "optim": {"name": "sgd", "lr": 1e-12, "schedule": "constant"},
            "moe": {"balance": "none"},
        }
        (folder / "recipe.json").write_text(json.dumps(recipe))

    def command(self, *words: str) -> None:
        said = io.StringIO()
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            status = main([words[0], str(self.folder / "recipe.json"), *words[1:]])
        if status:
            (self.folder / "failure.log").write_text(said.getvalue())
            reason = said.getvalue().strip().splitlines()[-1].replace(f"{self.folder}/", "")
            raise Verdict("refused" if status == 2 else "crashed", f"{words[0]}: {reason[:300]}")

    def lines(self, run: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / run / "metrics.jsonl").read_text().splitlines()]

    def train_lora(self, *overrides: str) -> list[dict[str, Any]]:
        """One large step into `folder`/lora. Returns its line and that of the evaluation after it."""
        keys = (f"output_dir={self.folder / 'lora'}", "model.lora.rank=2", "optim.name=adamw", "optim.lr=0.02")
        self.command("train", *keys, *overrides)
        return self.lines("lora")

    def require_result_to_be_the_base(self, base: Path) -> None:
        final = self.folder / "full" / "final"
        before, after = (load_file(folder / "model.safetensors") for folder in (base, final))
        with stock("wrong", "the result is not the base"):
            assert before.keys() == after.keys(), sorted(before.keys() ^ after.keys())[:3]
            torch.testing.assert_close(after, before, atol=1e-7, rtol=0)
            before, after = (json.loads((folder / "config.json").read_text()) for folder in (base, final))
            assert before == after, [key for key in before | after if before.get(key) != after.get(key)]

    def batches(self) -> str:
        batches = json.loads((self.folder / "full" / "status.json").read_text())["setup"]["kernels"]["batches"]
        return "padded" if "padded" in batches else "packed"

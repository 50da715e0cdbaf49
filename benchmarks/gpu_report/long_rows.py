"""The report's measurements of long rows: what each `layout` key saves in memory, and costs in time."""

from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_report.checks import layout_keys, on_ranks
from benchmarks.gpu_report.runner import Result, is_rehearsal
from tests.support import tiny
from tests.support.runs import Trial

SETTINGS = {
    "recompute=true": {"recompute": True},
    "recompute=selective": {"recompute": "selective"},
    "tiles": {"recompute": True, "tile_tokens": 4096},
    "offload": {"recompute": True, "offload_activations": True},
    "tiles and offload": {"recompute": True, "tile_tokens": 4096, "offload_activations": True},
}
_MOST_LEFT = 0.7
_SHORT_ROW = 64  # its peak stands for all that is not activations


def one_rank(folder: Path) -> Result:
    return _compared(folder, {name: (1, keys) for name, keys in SETTINGS.items()})


def context_parallel(folder: Path) -> Result:
    """Both runs have two ranks, so the second rank of the first has no row."""
    runs = {f"context_parallel={size}": (2, {"context_parallel": size, "recompute": False}) for size in (1, 2)}
    return _compared(folder, runs)


def _compared(folder: Path, runs: dict[str, tuple[int, dict[str, Any]]]) -> Result:
    """The last run must need well under what the first does. A rehearsal's rows are too short to show that."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive the forks that follow
    hidden, row = (128, 256) if is_rehearsal() else (1024, 32768)
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": 8, "head_dim": 64}
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 64, "max_position_embeddings": row}
    model = tiny.save_model(folder / "model", "llama", initializer_range=0.02, **sizes, **heads)
    rest = _last_step(folder / "short", model, _SHORT_ROW, *next(iter(runs.values())))["peak_memory_gib"]
    steps = [_last_step(folder / str(index), model, row, *run) for index, run in enumerate(runs.values())]
    peaks = [step["peak_memory_gib"] - rest for step in steps]
    assert all(abs(step["loss"] / steps[0]["loss"] - 1) < 1e-2 for step in steps), steps
    each = map("{} {:.2f} GiB, {:.2f} s".format, runs, peaks, [step["step_time"] for step in steps])
    summary = f"a rank's activations and a step's time at {row:,} tokens: {'; '.join(each)}"
    assert peaks[-1] < _MOST_LEFT * peaks[0] or is_rehearsal(), summary
    return {"summary": summary}


def _last_step(folder: Path, model: Path, row: int, ranks: int, layout: dict[str, Any]) -> dict[str, Any]:
    keys = layout_keys(layout) | {"data__eval": None, "data__max_length": row}
    trial = Trial(folder, model, tiny.make_rows([row]), train__steps=2, optim__lr=1e-4, **keys)
    on_ranks(ranks, trial.words(train__precision="auto" if torch.cuda.is_available() else "fp32"))
    return trial.steps()[-1]

"""The curves as CSV: a row for each step of each run."""

import csv
import io
from collections.abc import Sequence

from distrain.commands.plot.axes import positions
from distrain.commands.plot.curves import Curves


def table(runs: Sequence[Curves], axis: str | None = None) -> bytes:
    """With an `axis`, the column `x` has each step's place on it."""
    found = {key for run in runs for scalars in run.by_step.values() for key in scalars}
    keys = sorted(found, key=lambda key: (key != "loss", key))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["run", "step", *(["x"] if axis else []), *map(_as_text, keys)])
    for run in runs:
        name = _as_text(run.name)
        places = positions(run, axis, runs) if axis else None
        for step, scalars in run.by_step.items():
            writer.writerow([name, step, *([places[step]] if places else []), *map(scalars.get, keys)])
    return text.getvalue().encode()


def _as_text(cell: str) -> str:
    """A spreadsheet runs `=1+1` and `@SUM(A1)`, and makes numbers of `1e-4` and `007`, unless a quote comes first."""
    return cell if cell[:1].isalpha() else f"'{cell}"

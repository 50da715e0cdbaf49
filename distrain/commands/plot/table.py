"""The curves as CSV: a row for each step of each run."""

import csv
import io
from collections.abc import Sequence

from distrain.commands.plot.curves import Curves


def table(runs: Sequence[Curves]) -> bytes:
    found = {key for run in runs for scalars in run.by_step.values() for key in scalars}
    keys = sorted(found, key=lambda key: (key != "loss", key))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["run", "step", *map(_as_text, keys)])
    for run in runs:
        name = _as_text(run.name)
        writer.writerows([name, step, *map(scalars.get, keys)] for step, scalars in run.by_step.items())
    return text.getvalue().encode()


def _as_text(cell: str) -> str:
    """A spreadsheet runs `=1+1` and `@SUM(A1)`, and makes numbers of `1e-4` and `007`, unless a quote comes first."""
    return cell if cell[:1].isalpha() else f"'{cell}"

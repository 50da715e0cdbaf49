"""Reads metrics.jsonl back, also while a run is writing it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrain.errors import UserError


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, text in enumerate(file, start=1):
            if not text.strip():
                continue
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                if number > 1 and not text.endswith("\n"):
                    return  # the run is in the middle of this line, or was killed there
                line = None
            if not isinstance(line, dict) or type(line.get("step")) is not int:
                raise UserError(f"{path}, line {number}, is not a JSON object with an integer step. Fix or remove it.")
            yield line


def scalars_of(line: dict[str, Any]) -> dict[str, float]:
    """The line's numbers, without its step. A skipped step has no loss."""
    return {key: value for key, value in line.items() if key != "step" and isinstance(value, int | float)}

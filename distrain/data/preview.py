"""Shows rows to a person."""

import io
import json
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

from distrain.data.prompt_examples import PromptRow
from distrain.data.row import IGNORE_INDEX, Row

_PERCENTILES = (0, 50, 90, 99, 100)
_SHOWN_CHARACTERS = 200  # of a prompt's column
_SHOWN_TOKENS = 600  # of a longer row, the middle is left out


def describe_lengths(lengths: np.ndarray, of_rows: int) -> str:
    values = np.percentile(lengths, _PERCENTILES, method="nearest")
    names = ("min", "p50", "p90", "p99", "max")
    figures = ", ".join(f"{name} {int(value):,}" for name, value in zip(names, values, strict=True))
    sample = f" (from a sample of {len(lengths):,})" if len(lengths) < of_rows else ""
    return f"{of_rows:,} rows; length percentiles in tokens: {figures}{sample}"


def as_json(row: Row, is_pair: bool) -> dict[str, Any]:
    line: dict[str, Any] = {"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}
    if is_pair:
        line["rejected_start"] = int(row.starts[1])
    if isinstance(row, PromptRow):
        line["columns"] = json.loads(json.dumps(_columns(row), default=str))
    return line | _images_as_json(row) | {name: np.asarray(value).tolist() for name, value in row.fields.items()}


def show_rows(rows: list[tuple[str, Row]], tokenizer: Any, stream: TextIO, are_pairs: bool = False) -> None:
    """Each row comes with its origin, which may be empty."""
    from rich.console import Console
    from rich.text import Text

    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # a terminal that is not UTF-8 still gets the rest
    console = Console(file=stream, soft_wrap=True)
    in_colour = console.color_system is not None and not console.no_color
    if rows and isinstance(rows[0][1], PromptRow):
        console.print(Text("The model learns from its own answers to these prompts. Its rewards get their columns."))
    elif rows:
        console.print(Text(f"Learned tokens are {'green' if in_colour else 'within ⟦ ⟧'}."))
    titled = [(f"row {number}", origin, row) for number, (origin, row) in enumerate(rows, 1)]
    if are_pairs:
        titled = [(f"{title}, {name}", origin, side) for title, origin, row in titled for name, side in _sides(row)]
    for title, origin, row in titled:
        facts = [f"{len(row):,} tokens", *_learned(row), *_numbers(row), *filter(None, [origin])]
        console.print(Text(f"\n{title}: {', '.join(facts)}", style="bold"))
        text = Text()
        for piece, learned in _runs_with_images(row, tokenizer):
            text.append(piece if in_colour or not learned else f"⟦{piece}⟧", style="green" if learned else "dim")
        console.print(text)
        for name, value in _columns(row).items():
            console.print(Text(f"{name}: {value}"[:_SHOWN_CHARACTERS].replace("\x1b", "␛"), style="cyan"))


def _columns(row: Row) -> dict[str, Any]:
    return {name: row.columns[name] for name in row.other_columns} if isinstance(row, PromptRow) else {}


def _learned(row: Row) -> list[str]:
    return [] if isinstance(row, PromptRow) else [f"{row.learned:,} learned"]


def _numbers(row: Row) -> Iterator[str]:
    for name in row.fields if row.learned else ():
        values = row.learned_values(name, 0)
        yield (
            f"{name} {values[0]:g}" if values.min() == values.max() else f"{name} {values.min():g} to {values.max():g}"
        )


def _sides(pair: Row) -> list[tuple[str, Row]]:
    parts = {"chosen": slice(pair.starts[1]), "rejected": slice(pair.starts[1], None)}
    return [(name, _part_of(pair, part)) for name, part in parts.items()]


def _part_of(row: Row, tokens: slice) -> Row:
    start, end, _ = tokens.indices(len(row))
    images = tuple(image.moved(-start) for image in row.images if start <= image.start < end)
    return Row(row.input_ids[tokens], row.labels[tokens], fields=row.fields, images=images)


def _images_as_json(row: Row) -> dict[str, Any]:
    """Each image's path, or null if the row embeds it, and the range of its tokens."""
    images = [
        {"path": None if image.file.is_embedded else image.file.as_value(), "start": image.start, "end": image.end}
        for image in row.images
    ]
    return {"images": images} if images else {}


def _runs_with_images(row: Row, tokenizer: Any) -> list[tuple[str, bool]]:
    runs, done = [], 0
    for image in row.images:
        runs += _runs(_part_of(row, slice(done, image.start)), tokenizer) if image.start > done else []
        name = "embedded" if image.file.is_embedded else image.file.name.replace("\x1b", "␛")
        runs.append((f"[image {name}: {image.end - image.start:,} tokens]", False))
        done = image.end
    return runs + (_runs(_part_of(row, slice(done, None)), tokenizer) if done < len(row) else [])


def _runs(row: Row, tokenizer: Any) -> list[tuple[str, bool]]:
    """The row's text, in stretches that are all learned or all not."""
    half = _SHOWN_TOKENS // 2
    if len(row) > _SHOWN_TOKENS + half:
        head, tail = (_part_of(row, part) for part in (slice(half), slice(-half, None)))
        gap = (f" [… {len(row) - 2 * half:,} tokens …] ", False)
        return [*_runs(head, tokenizer), gap, *_runs(tail, tokenizer)]
    learned = row.labels != IGNORE_INDEX
    runs, shown = [], ""
    for end in [*(np.flatnonzero(np.diff(learned)) + 1).tolist(), len(row)]:
        text = _decode(row.input_ids[:end].tolist(), tokenizer)  # from the start, or a leading space would be lost
        runs.append((text[len(shown) :].replace("\x1b", "␛"), bool(learned[end - 1])))
        shown = text.rstrip("\ufffd")
    return runs


def _decode(ids: list[int], tokenizer: Any) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)

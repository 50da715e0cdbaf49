"""The words by which files, folders and columns name a split."""

import re
from typing import Any

HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")  # in the order in which data.eval takes one
SPLIT_COLUMN = re.compile(r"(data_?|dataset_)?(split|partition)(_name)?|set|subset|fold")
HELD_OUT_FLAG = re.compile(r"is_(test|eval|validation)|(is_)?(held|hold)_?out")

_SPLITS = {split: split for split in ("train", *HELD_OUT_SPLITS)}
_SPLITS |= {"training": "train", "testing": "test", "evaluation": "eval", "holdout": "test", "heldout": "test"}


def split_named(word: str) -> str | None:
    """`train` or one of `HELD_OUT_SPLITS`, if a word in lower case names one."""
    return _SPLITS.get(word.removesuffix("set"))


def split_in_cell(column: str, value: Any) -> str | None:
    """The split that a cell such as `Test` or `train_sft` names. `column` is in lower case."""
    text = str(value).strip().lower()
    if HELD_OUT_FLAG.fullmatch(column):
        return "test" if text in ("true", "yes", "1") else None
    # Only a column that is plainly about splits may add words: a `subset` may be `test_generation`.
    return split_named(re.split(r"[\W_]", text)[0] if "split" in column else text)

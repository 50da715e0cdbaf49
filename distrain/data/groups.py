"""A group is the rows that must stay on one side of a held-out split. Its key is a 64-bit hash of what they share."""

import re
from collections.abc import Iterable

import numpy as np
import xxhash
from numpy.typing import ArrayLike

HEAD_TOKENS = 4096  # a document is known by its start, so that a corpus in one file keeps its key as it grows
# One example, or one document of running text. Its start and size count a source's examples, or its tokens.
MEMBER = np.dtype([("key", "<u8"), ("start", "<i8"), ("size", "<i8")])
_WHITESPACE = b" \t\r\n"
_UP_TO_A_BREAK = re.compile(r".*[\n?:.!]", re.DOTALL)


def members(keys: np.ndarray | list[int], starts: ArrayLike, sizes: ArrayLike) -> np.ndarray:
    found = np.empty(len(keys), MEMBER)
    found["key"], found["start"], found["size"] = np.asarray(keys, np.uint64), starts, sizes
    return found


def group_of_texts(texts: Iterable[str]) -> int:
    """The key of a record's texts. Whitespace is left out, so the same words as a chat or as fields are copies."""
    return xxhash.xxh3_64_intdigest("".join(texts).encode(errors="replace").translate(None, _WHITESPACE))


def group_of_ids(ids: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(ids, "<i4").data)


def group_of_shared_start(start: str) -> int:
    """The key of a pair of whole texts. Their answers may begin alike, so a last unfinished sentence is left out."""
    prompt = _UP_TO_A_BREAK.match(start)
    return group_of_texts([prompt[0] if prompt and 2 * prompt.end() > len(start) else start])

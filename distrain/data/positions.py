"""Where a run is in each source, as the JSON that a checkpoint holds."""

from collections.abc import Mapping
from typing import Any


def positions_of_a_branch(saved: Mapping[str, Any], cursor: int) -> dict[str, Any]:
    """The positions that a branch starts with. `cursor` is its own count of rows at that start."""
    return dict(saved) | {"since": cursor}

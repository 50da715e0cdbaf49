"""Where the recipes, DeepSpeed configs and launch files that ship with distrain are."""

from pathlib import Path
from typing import Literal


def bundled(folder: Literal["recipes", "ds_configs", "launch"]) -> Path:
    """A wheel holds these folders inside the package; a checkout holds them beside it."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder

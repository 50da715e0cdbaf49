"""Which run a checkpoint or a run folder belongs to, and what that run was started with."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from distrain.checkpoint import migrate
from distrain.runtime.files import json_object_in, write_json
from distrain.runtime.run_folder import RunFolder


@dataclass(frozen=True)
class Identity:
    """What a later start is compared with. Each manifest holds it, and the run folder too, which outlasts them."""

    run_id: str
    recipe: dict[str, Any]  # its shareable form
    unset: list[str]  # the keys that the user left to their defaults, and that keep their values at a resume
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the data, tokenizer and models as they were loaded
    inputs: dict[str, str] = field(default_factory=dict)  # of the local files and the code that its keys name

    @classmethod
    def within(cls, keys: dict[str, Any]) -> "Identity":
        return cls(**{each.name: keys[each.name] for each in fields(cls)})

    @classmethod
    def of_run(cls, run: RunFolder) -> "Identity | None":
        """As of the run's latest start."""
        run_id = run.status().get("run_id", "")
        with suppress(KeyError):
            identity = cls.within(json_object_in(run.identity_file))
            if identity.run_id == run_id:
                return identity
        keys = recipe_in(run)
        return cls(run_id, *migrate.saved_recipe(keys, run)) if keys else None

    def write(self, run: RunFolder) -> None:
        write_json(run.identity_file, asdict(self))


def recipe_in(run: RunFolder) -> dict[str, Any]:
    """The keys of its saved recipe, as they are stored. Empty if that file is missing, damaged or the user's own."""
    keys = json_object_in(run.recipe_file)
    return keys if keys.keys() >= {"model", "data", "slurm"} else {}

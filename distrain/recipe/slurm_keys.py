"""The recipe's `slurm` keys. The docstrings are the text of docs/reference.md."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from distrain.recipe.section import Count, Section, Texts


def _minutes_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


class SlurmConfig(Section):
    """The Slurm job that `distrain submit` asks for."""

    gpus_per_node: Count = 8
    """GPUs to request per node, with one rank each. 0 runs one CPU rank per node."""
    partition: str | None = None
    """The partition."""
    account: str | None = None
    """The account to charge."""
    time: Annotated[str, BeforeValidator(_minutes_as_text)] | None = None
    """The time limit, as sbatch reads it. The job saves before it and requeues itself."""
    setup: Texts = ()
    """Shell lines to run first, such as `module load cuda`. They never reach a tracker or a checkpoint."""
    args: Texts = ()
    """More sbatch options. They win over the keys above, and over distrain's own options."""

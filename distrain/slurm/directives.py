"""The `#SBATCH` lines of a script. sbatch reads them with its own quoting rules, not the shell's."""

import re
from pathlib import Path

from distrain.errors import UserError


def header(options: list[str]) -> list[str]:
    return [f"#SBATCH {_directive(option)}" for option in options]


def log_pattern(folder: Path) -> str:
    if "\\" in str(folder):
        raise UserError(f"Slurm cannot write a log under {folder}, because of the backslash. Set another output_dir.")
    return str(folder).replace("%", "%%") + "/%j.log"


def _directive(option: str) -> str:
    """`--name=value` or `--name value`; the value stays one word, whatever it holds."""
    if re.search(r"[\x00-\x1f]", option):
        raise UserError(f"sbatch cannot take a line break or control character, as in {option!r}. Remove it.")
    named = re.fullmatch(r"(--?[\w-]+(?:=| +|$))(.*)", option)
    name, value = named.groups() if named else ("", option)
    if re.fullmatch(r"[\w@%+=:,./-]*", value):
        return option
    return name + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'

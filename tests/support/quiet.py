"""Runs a command, and fails if it prints a warning."""

import io
import warnings
from contextlib import redirect_stderr, redirect_stdout

from distrain.cli import main

_HIDDEN_FROM_USERS = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)


def run_without_warning(words):
    """Returns what it printed. Libraries' warnings count too."""
    with io.StringIO() as output, warnings.catch_warnings(record=True) as caught:
        with redirect_stdout(output), redirect_stderr(output):
            status = main([str(word) for word in words])
        said = output.getvalue()
    assert status == 0, said
    found = [line for line in said.splitlines() if line.startswith("warning: ")]
    found += [str(warning.message) for warning in caught if not issubclass(warning.category, _HIDDEN_FROM_USERS)]
    assert not found, f"distrain {' '.join(map(str, words))} warns: {found}"
    return said

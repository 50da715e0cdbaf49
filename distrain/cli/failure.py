"""Says why a command failed."""

import sys

from distrain.errors import UserError


def report(error: BaseException) -> int:
    if not isinstance(error, UserError):
        raise error
    print(f"error: {error}", file=sys.stderr)
    return 2

"""The two kinds of failure that distrain explains itself, without a traceback."""


class UserError(Exception):
    """A mistake in the user's input. The message names the cause and the fix; commands exit with status 2."""


class RunError(Exception):
    """A run that cannot go on, for a known reason such as a full disk; commands exit with status 1."""

"""The work behind each command other than training. `cli/` only parses their arguments."""

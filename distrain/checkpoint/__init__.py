"""The one checkpoint format, for all engines. docs/checkpoints.md describes it."""

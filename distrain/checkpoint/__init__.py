"""The one checkpoint format, for all engines. docs/checkpoints.md describes it."""

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
MODEL_FOLDER = "model"
NOTES = "distrain.json"  # in a model's folder: what stock formats have no place for

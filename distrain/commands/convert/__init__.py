"""From a TrainingArguments JSON to a Python recipe."""

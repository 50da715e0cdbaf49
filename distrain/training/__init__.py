"""A training run: start-up, the loop, loading batches, resuming and reporting."""

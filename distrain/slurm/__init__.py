"""Slurm batch scripts that save a checkpoint before the time limit and requeue themselves."""

"""Running under Slurm: ranks finding each other, and batch scripts that save and requeue themselves."""

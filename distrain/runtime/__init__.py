"""The process and its machine: ranks, hardware, seeds, signals, logging and files."""

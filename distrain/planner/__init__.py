"""Estimates memory, traffic and time, and chooses the layout. It loads no weight."""

"""Faster replacements for parts of a stock model. `registry.py` lists them; each is checked at start-up."""

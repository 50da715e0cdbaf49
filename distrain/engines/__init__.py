"""Engines own the whole update: backward, reduction, clipping, the finite check and the step.

No code outside this package branches on the engine.
"""

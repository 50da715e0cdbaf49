"""Finds and wraps the parts of any transformers model: decoder layers, linear layers, MoE blocks and routers."""

"""Optimizers, the learning-rate schedule and the fp16 loss scale."""

"""Draws tokens with noise that is a pure function of a request's key, the sample's number and the position.

It is the Gumbel-max method in two stages: first a block of the vocabulary, then a token in it. That is exact, and needs
a few hundred random numbers for a token, so the host makes them and every device gets the same. One number and the
cumulative distribution would do too, but there a rounding error in any logit moves all the tokens after it.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional as F

from distrain.data.micro_batch import send
from distrain.rollouts.drafts import Draft
from distrain.runtime.seeds import derive

_BLOCK = 256  # tokens


def draw(probabilities_BV: torch.Tensor, drafts: Sequence[Draft]) -> torch.Tensor:
    """Each draft's next token. The probabilities need not add up to 1."""
    rows, vocabulary = probabilities_BV.shape
    blocks = math.ceil(vocabulary / _BLOCK)
    if vocabulary % _BLOCK:
        probabilities_BV = F.pad(probabilities_BV, (0, blocks * _BLOCK - vocabulary))
    probabilities_BKC = probabilities_BV.view(rows, blocks, _BLOCK)
    seeds = [derive(each.request.key, each.number, each.request.position + len(each.ids)) for each in drafts]
    noise = send(_exponential_noise(seeds, _BLOCK + blocks), probabilities_BV.device)
    block_B = (probabilities_BKC.sum(2) / noise[:, _BLOCK:]).argmax(1)
    probabilities_BC = probabilities_BKC.gather(1, block_B[:, None, None].expand(rows, 1, _BLOCK))[:, 0]
    return block_B * _BLOCK + (probabilities_BC / noise[:, :_BLOCK]).argmax(1)


def _exponential_noise(seeds: Sequence[int], count: int) -> np.ndarray:
    """A row of positive numbers for each seed, from the SplitMix64 generator."""
    bits = np.array(seeds, np.uint64)[:, None] + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(
        0x9E3779B97F4A7C15
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2**52
    return (-np.log(uniform)).astype(np.float32)


def nucleus(probabilities_BV: torch.Tensor, top_p: float) -> torch.Tensor:
    """Zero but for the fewest likeliest tokens that together reach `top_p`, and any that tie with the last."""
    if probabilities_BV.is_cpu:  # numpy sorts some twenty times as fast
        ascending_BV = torch.from_numpy(np.sort(probabilities_BV.numpy()))
    else:
        ascending_BV = probabilities_BV.sort().values
    left_out_B1 = (ascending_BV[:, :-1].cumsum(1) <= 1 - top_p).sum(1, keepdim=True)
    return probabilities_BV * (probabilities_BV >= ascending_BV.gather(1, left_out_B1))

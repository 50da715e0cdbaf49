"""Drawn tokens follow the model's distribution, and their noise is a function of the request alone."""

import math

import pytest
import torch

from distrain.commands.generate import generate
from distrain.rollouts.drafts import Draft
from distrain.rollouts.draws import draw, nucleus
from distrain.rollouts.requests import Request
from tests.support import oracle, tiny

DRAWS, CHANCE = 6000, 1e-4


def chance_of(tokens, probabilities):
    """The p-value of Pearson's chi-squared test. Tokens that are expected fewer than five times are one class."""
    found, expected = torch.bincount(tokens, minlength=len(probabilities)), probabilities.double() * len(tokens)
    assert not found[expected == 0].any()
    is_common = expected >= 5
    found, expected = (torch.cat([each[is_common], each[~is_common].sum()[None]]) for each in (found, expected))
    statistic = ((found - expected).square() / expected)[expected > 0]
    return torch.special.gammaincc(torch.tensor((len(statistic) - 1) / 2).double(), statistic.sum() / 2).item()


def drawn(probabilities, drafts):
    return draw(probabilities.expand(len(drafts), -1).contiguous(), drafts)


def draft(key=0, number=0, position=0):
    return Draft(Request([1], 1, key, position=position), number, 1)


@pytest.mark.parametrize("varied", ["key", "number", "position"])
def test_draws_follow_the_distribution_across_blocks_of_the_vocabulary(varied):
    logits = 2 * torch.randn(700, generator=torch.Generator().manual_seed(0))
    logits[::7] = -math.inf
    tokens = drawn(logits.softmax(0), [draft(**{varied: value}) for value in range(DRAWS)])
    assert chance_of(tokens, logits.softmax(0)) > CHANCE
    assert chance_of(tokens, (logits / 1.1).softmax(0)) < 1e-6  # so the test would see a wrong temperature


def test_neighbouring_samples_and_positions_are_independent():
    even = torch.full((6,), 1 / 6)
    first = drawn(even, [draft(key) for key in range(2000)])
    for others in ({"number": 1}, {"position": 1}):
        second = drawn(even, [draft(key, **others) for key in range(2000)])
        assert chance_of(6 * first + second, torch.full((36,), 1 / 36)) > CHANCE


def test_rounding_tips_hardly_any_draw():
    random = torch.Generator().manual_seed(0)
    logits, drafts = torch.randn(5000, generator=random), [draft(key) for key in range(1000)]
    moved = logits + 1e-3 * torch.randn(5000, generator=random)
    assert (drawn(logits.softmax(0), drafts) != drawn(moved.softmax(0), drafts)).sum() <= 5


@pytest.mark.parametrize(("top_p", "kept"), [(1e-9, 1), (0.5, 1), (0.51, 2), (0.8, 3), (0.99, 4)])
def test_top_p_keeps_the_fewest_tokens_that_reach_it(top_p, kept):
    probabilities = torch.tensor([[0.0625, 0.5, 0.1875, 0.25]])
    assert nucleus(probabilities, top_p)[0].nonzero()[:, 0].tolist() == sorted([1, 3, 2, 0][:kept])


@pytest.mark.slow
@pytest.mark.parametrize("top_p", [1, 0.8])
def test_two_generated_tokens_follow_the_models_joint_distribution(tmp_path, top_p):
    folder = tiny.save_text_model(tmp_path, initializer_range=0.5, eos_token_id=None)
    model, prompt, size = oracle.load(folder), [40, 41, 42], 259
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, first] for first in range(size)])).logits[:, -2:] / 0.7
    ordered, order = logits.softmax(2).sort(descending=True)
    kept = torch.zeros_like(ordered).scatter(2, order, ordered * (ordered.cumsum(2) - ordered < top_p))
    kept /= kept.sum(2, keepdim=True)
    samples = generate(folder, [{"input_ids": prompt}], 2, 3000, 0.7, top_p)
    first, second = torch.tensor([sample.ids for sample in samples]).T
    assert chance_of(first * size + second, (kept[0, 0, :, None] * kept[:, 1]).flatten()) > CHANCE
    expected = torch.stack([logits[0, 0].log_softmax(0)[first], logits[:, 1].log_softmax(1)[first, second]], 1)
    torch.testing.assert_close(torch.tensor([sample.logprobs for sample in samples]), expected, atol=1e-3, rtol=0)

"""What a run's recipe leaves unset keeps the value that the run started with."""

import pytest

from distrain.recipe import load_recipe
from distrain.recipe.saved import as_started, changes, saved_form, unset_keys

KEYS = {"model": {"path": "base"}, "data": {"train": "rows.jsonl"}}


def resumed(then, now, **other_defaults):
    """What a resume would refuse, if the `optim` keys had other defaults when the run started."""
    started = load_recipe(KEYS, then)
    before = saved_form(started)
    before["optim"] |= other_defaults
    return changes(before, saved_form(as_started(load_recipe(KEYS, now), before, unset_keys(started))))


@pytest.mark.parametrize("now", [[], ["optim.warmup_steps=null"]])
def test_a_default_that_has_changed_is_kept(now):
    assert resumed([], now, eps=1e-6, betas=[0.9, 0.999], warmup_steps=5) == []


def test_a_key_that_is_set_to_the_new_default_is_a_change():
    assert resumed([], ["optim.eps=1e-8"], eps=1e-6) == ["optim.eps: was 1e-06, is 1e-08"]


def test_a_key_that_was_set_and_is_removed_is_a_change():
    assert resumed(["optim.lr=0.5"], []) == ["optim.lr: was 0.5, is 0.0001"]

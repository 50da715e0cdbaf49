"""A run goes on with a number of ranks that its `layout` keys do not divide."""

import json

import pytest

from distrain import load_recipe
from distrain.engines.layout import candidates, fitted_to_ranks
from tests.support.runs import Trial, assert_same_run

KEYS = ("shard_ranks", "expert_parallel", "context_parallel")


@pytest.mark.parametrize(
    ("asked", "ranks", "fitted"),
    [
        ((16, 8, 4), 32, (16, 8, 4)),
        ((16, 8, 4), 24, (24, 8, 4)),
        ((16, 8, 4), 4, (4, 4, 4)),
        ((None, 8, 4), 6, (None, 2, 2)),
        ((4, 2, 2), 1, (None, None, None)),
        ((1, 1, 1), 3, (1, 1, 1)),
    ],
    ids=str,
)
def test_each_group_is_fitted_to_the_ranks(asked, ranks, fitted):
    layout = dict(zip(KEYS, asked, strict=True))
    recipe = fitted_to_ranks(load_recipe({"model": {"path": "m"}, "data": {"train": "d"}, "layout": layout}), ranks)
    assert tuple(getattr(recipe.layout, key) for key in KEYS) == fitted and candidates(recipe, ranks)


@pytest.mark.slow
def test_a_resume_does_without_the_groups_that_a_new_run_is_refused_for(tmp_path, model_of, capsys):
    groups = {f"layout__{key}": 2 for key in KEYS}
    trial = Trial(tmp_path / "resumed", model_of("qwen3_moe"))
    assert "layout.expert_parallel=null" in trial.refusal(capsys, layout__expert_parallel=2)
    trial.train(2, train__stop_at_step=1, **groups).train(**groups)
    assert_same_run(trial, Trial(tmp_path / "unbroken", model_of("qwen3_moe")).train(), exactly=False)
    notes = " ".join(trial.status()["setup"]["notes"])
    assert all(f"layout.{key}=2 does not suit 1 rank" in notes for key in KEYS)


@pytest.mark.slow
def test_a_resume_passes_over_the_batch_sizes_of_a_deepspeed_file(tmp_path, model_of):
    config = {"zero_optimization": {"stage": 1}, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}
    (tmp_path / "zero.json").write_text(json.dumps(config))  # for two ranks
    trial = Trial(tmp_path, model_of("llama"), train__global_batch_size=4).train(train__stop_at_step=1)
    assert trial.train(layout__deepspeed=tmp_path / "zero.json").status()["status"] == "finished"

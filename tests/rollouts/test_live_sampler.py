"""Sampling from the weights in training gives the same draws on any layout, and gathers a sharded model once."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import distrain
from distrain.models import loading
from distrain.models.spec import ModelSpec
from distrain.models.stats import ModelStats
from distrain.planner.peak_memory import Machine
from distrain.planner.sampling import beside_weights
from distrain.rollouts import memory
from distrain.rollouts.caches import CacheSize
from tests.support import gpu, oracle, tiny
from tests.support.ranks import Ranks
from tests.support.runs import Trial, as_overrides

slow = pytest.mark.slow
PROMPTS = ["A question that is rather long", "Why?", "x"]
LORA = {"model__lora__rank": 4}
WIDE = {"hidden_size": 256, "intermediate_size": 256}  # so that a CPU multiplies by oneDNN


class _Gathers(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "gather" in str(func) and "c10d" in str(func)
        return func(*args, **(kwargs or {}))


def _step_and_sample(trial, keys, has_room=True, new_tokens=8):
    """Samples after a step, the trainer's log-probabilities of them, and the gathers of a short and a longer call."""
    if not has_room:
        memory._MOST_FOR_WEIGHTS = 0
    with distrain.Trainer(distrain.load_recipe(trial.file, as_overrides(keys))) as trainer:
        trainer.step(trial.rows)
        samples, gathers = trainer.generate(PROMPTS, new_tokens, n=3, temperature=1), []
        for count in (1, 3):
            with _Gathers() as counted:
                trainer.generate("One prompt for two ranks", count)
            gathers.append(counted.count)
        scores = trainer.logprobs([each.row for each in samples])
        trainer.step(trial.rows)  # the engine is as it was
        return samples, scores, gathers


def assert_on_policy(samples, scores, tolerance=1e-4):
    found = torch.tensor([logprob for each in samples for logprob in each.logprobs])
    torch.testing.assert_close(found, torch.cat(scores), atol=tolerance, rtol=0)


@slow
@pytest.mark.parametrize(
    ("kind", "keys", "layout", "has_room"),
    [
        ("llama", LORA, {"layout__engine": "fsdp"}, True),
        ("lfm2", {}, {"layout__engine": "zero3"}, True),
        ("llama", {}, {"layout__engine": "zero3"}, False),
        ("qwen3_moe", {}, {"layout__engine": "fsdp", "layout__expert_parallel": 2}, True),
    ],
    ids=["fsdp-lora", "zero3-hybrid", "zero3-too-large", "expert-parallel"],
)
def test_two_sharded_ranks_draw_what_one_does(tmp_path, kind, keys, layout, has_room):
    model = tiny.save_text_model(tmp_path / "model", kind, eos_token_id=list(range(2, 40)))
    expected, scores, _ = _step_and_sample(Trial(tmp_path / "one", model), keys)
    assert_on_policy(expected, scores)
    started = Ranks(2, _step_and_sample, Trial(tmp_path / "two", model), keys | layout, has_room)
    for samples, scores, (in_short, in_longer) in started.results():
        assert [each.ids for each in samples] == [each.ids for each in expected]
        assert_on_policy(samples, scores)
        assert in_short > 2 and (in_longer == in_short) == has_room


@slow
@pytest.mark.parametrize(
    ("kind", "keys", "new_tokens", "tolerance"),
    [
        ("llama", LORA, 8, 1e-4),
        ("llama", LORA | {"model__quantize": "nf4"}, 128, 1e-4),
        ("llama", LORA | {"train__precision": "bf16"}, 128, 0.15),
        ("qwen3_moe", LORA | {"model__lora__experts": True, "model__quantize": "int8"}, 8, 1e-4),
        ("qwen3", {"train__precision": "bf16"}, 8, 0.15),
    ],
    ids=["lora", "qlora-packed", "lora-bf16-packed", "quantized-experts", "working-weights"],
)
def test_the_sampler_sees_the_update(tmp_path, kind, keys, new_tokens, tolerance):
    model = tiny.save_text_model(tmp_path / "model", kind, **WIDE, eos_token_id=list(range(2, 20)))
    samples, scores, _ = _step_and_sample(Trial(tmp_path, model), keys, new_tokens=new_tokens)
    assert_on_policy(samples, scores, tolerance)
    before = [oracle.logprobs_in_generate(oracle.load(model), samples[0].row["input_ids"][:30], samples[0].ids)]
    with pytest.raises(AssertionError):
        assert_on_policy(samples[:1], before, 2 * tolerance)


def test_rows_follow_from_the_memory(model_of):
    stats = ModelStats(loading.starting_model(ModelSpec(distrain.ModelConfig(path=str(model_of("llama")))), 0, None))
    plans = [
        beside_weights(stats, CacheSize(((2**15, None),)), Machine("cuda", 1, 1, gib << 30, "bf16"))
        for gib in (1, 40, 80)
    ]
    none, some, more = (plan.most_rows(4000) for plan in plans)
    assert none == 1 and 50 < some < more / 2 and plans[2].most_rows(8000) < 0.6 * more
    assert 0.95 * plans[2].free < plans[2].peak(10**6, 4000) <= plans[2].free


def _syncs_of_sampling(trial, keys):
    with distrain.Trainer(distrain.load_recipe(trial.file, as_overrides(keys))) as trainer:
        trainer.generate(PROMPTS, 2)
        with gpu.host_syncs() as places:
            samples = trainer.generate(PROMPTS, 12, n=3, temperature=1, top_p=0.9)
        return places, samples, trainer.logprobs([each.row for each in samples])


@pytest.mark.gpu
def test_a_token_costs_one_host_sync(tmp_path):
    model = tiny.save_text_model(tmp_path / "model", "gemma3_text", eos_token_id=list(range(2, 30)))
    keys = LORA | {"train__precision": "bf16"}
    ((places, samples, scores),) = Ranks(1, _syncs_of_sampling, Trial(tmp_path, model), keys).results()
    assert_on_policy(samples, scores, 0.15)
    in_prefills = len(PROMPTS)  # there the cache's one sliding layer also sends the size of its window
    assert gpu.by_file(places) <= Counter(
        {gpu.USUAL_WAIT: 11 + in_prefills, "transformers/cache_utils.py": in_prefills}
    )

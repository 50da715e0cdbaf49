"""The seam between the language model and an objective, and ranks agreeing on their kernels."""

import os
from dataclasses import replace

import pytest
import torch

from distrain import load_recipe
from distrain.cli import main
from distrain.kernels import registry
from distrain.kernels.base import Unsupported
from distrain.objectives.causal_lm import CausalLM
from distrain.runtime.hardware import default_device
from distrain.runtime.world import World
from distrain.training import setup
from tests.support import oracle
from tests.support.ranks import Ranks
from tests.support.runs import RATE, Trial, assert_like_oracle

slow = pytest.mark.slow


def started(trial, **keys):
    world, words = World(default_device()), trial.words(**keys)
    job = setup.prepare(load_recipe(words[0], words[1:]), world)
    built = setup.build(job, setup.plan(job, world), world)
    engine, loader = built.engine, built.loader
    return job, engine, next(loader.micro_batches(loader.load(job.corpus.train, job.corpus.train.pick(0, 4))))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion on a GPU ends the process's CUDA context")
def test_scaling_the_fused_cross_entropy_afterwards_is_an_error_not_a_wrong_gradient(tmp_path, model_of, monkeypatch):
    _, engine, batch = started(Trial(tmp_path, model_of("llama")))
    loss = CausalLM.loss
    monkeypatch.setattr(CausalLM, "loss", lambda *given: (0.5 * (found := loss(*given))[0], found[1]))
    with pytest.raises(RuntimeError, match="scaled after"):
        engine.accumulate(batch, None, 1.0, last=True)


@torch.no_grad()
def test_pefts_switch_disables_the_adapters(tmp_path, model_of):
    job, engine, batch = started(Trial(tmp_path, model_of("qwen3_moe")), model__lora={"rank": 2, "experts": True})
    model = engine.objective.language_model
    base = model.predict(batch).log_probs
    for tensor in job.lazy_model.trainable.values():
        tensor.normal_()
    assert not torch.allclose(model.predict(batch).log_probs, base)
    for layer in model.modules():
        if hasattr(layer, "lora_A"):
            layer.enable_adapters(False)
    torch.testing.assert_close(model.predict(batch).log_probs, base)


def train_with_a_faulty_kernel_on_each_rank(words):
    def fail(*_):
        raise Unsupported(f"a fault on rank {os.environ['RANK']}")

    faulty = ["experts", "head"][int(os.environ["RANK"])]
    registry.KERNELS = [replace(kernel, check=fail) if kernel.part == faulty else kernel for kernel in registry.KERNELS]
    return main(words)


@slow
def test_ranks_that_fail_different_checks_take_the_kernels_that_all_passed(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("qwen3_moe"), optim__name="sgd", moe__balance="none")
    Ranks(2, train_with_a_faulty_kernel_on_each_rank, trial.words()).results()
    got = trial.status()["setup"]
    assert [got["kernels"][part] for part in ("batches", "experts", "head")] == ["flat", "stock", "stock"]
    assert all(any(f"a fault on rank {rank}" in note for note in got["notes"]) for rank in (0, 1))
    model = oracle.load(trial.model)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(), [RATE] * 3, sgd=True))
